//! A position as the opaque text that clients keep. Agents store it, so this form is fixed.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use slipway_core::time::Timestamp;

use crate::store::Position;

pub fn encode(position: Position) -> String {
    BASE64.encode(format!("1 {} {} {}", position.revision, position.mark, position.time.as_microsecond()))
}

pub fn decode(cursor: &str) -> Option<Position> {
    let text = String::from_utf8(BASE64.decode(cursor).ok()?).ok()?;
    let numbers: Vec<i64> = text.split(' ').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let [1, revision, mark, micros] = numbers[..] else { return None };
    Some(Position { revision, mark, time: Timestamp::from_microsecond(micros).ok()? })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::property::{check, check_mutants};

    #[test]
    fn a_stored_cursor_reads_back() {
        let position = Position { revision: 7, mark: -3, time: Timestamp::from_microsecond(5).unwrap() };
        assert_eq!(encode(position), "MSA3IC0zIDU");
        assert_eq!(decode("MSA3IC0zIDU"), Some(position));
        assert_eq!(decode("not a cursor"), None);
    }

    #[test]
    fn any_position_reads_back_and_so_does_whatever_a_damaged_cursor_gives() {
        let times = Timestamp::MIN.as_microsecond()..=Timestamp::MAX.as_microsecond();
        let positions = (any::<i64>(), any::<i64>(), times).prop_map(|(revision, mark, time)| Position {
            revision,
            mark,
            time: Timestamp::from_microsecond(time).unwrap(),
        });
        let reads_back = |position: &Position| assert_eq!(decode(&encode(*position)), Some(*position));
        check(1000, positions, reads_back);
        check_mutants(&["MSA3IC0zIDU", "1 7 -3 5"], |text| {
            decode(text).iter().chain(&decode(&BASE64.encode(text))).for_each(reads_back);
            assert!(text.contains("1 ") || decode(&BASE64.encode(text)).is_none());
        });
    }
}
