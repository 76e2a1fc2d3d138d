//! Kubernetes resource quantities: `500m`, `2`, `16Gi`, `1e3`.

use std::str::FromStr;

use crate::text::quote;

/// A non-negative amount, in thousandths, rounded up as Kubernetes does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(u128);

/// Amounts are capped here, so that sums over a whole cluster stay far from overflow.
const LARGEST: u128 = 1 << 52;

impl Quantity {
    pub fn millis(self) -> i64 {
        self.0.min(LARGEST) as i64
    }

    pub fn units(self) -> i64 {
        self.0.div_ceil(1000).min(LARGEST) as i64
    }
}

impl FromStr for Quantity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text)
            .map(Quantity)
            .ok_or_else(|| format!("{} is not a quantity; write it like 2, 500m or 16Gi", quote(text)))
    }
}

fn parse(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return None;
    }
    // The suffix multiplies by 2 to the power of `twos`, and by 10 to the power of `tens`.
    let (twos, tens): (u32, i32) = match suffix {
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        "" => (0, 0),
        "k" => (0, 3),
        "M" => (0, 6),
        "G" => (0, 9),
        "T" => (0, 12),
        "P" => (0, 15),
        "E" => (0, 18),
        "Ki" => (10, 0),
        "Mi" => (20, 0),
        "Gi" => (30, 0),
        "Ti" => (40, 0),
        "Pi" => (50, 0),
        "Ei" => (60, 0),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into()),
    };
    // Long multiplication from the last digit, since a quantity may have any number of them.
    let mut digits = whole.bytes().chain(fraction.bytes()).rev().map(|digit| u128::from(digit - b'0'));
    let mut place = tens + 3 - i32::try_from(fraction.len()).ok()?;
    let (mut millis, mut carry, mut has_remainder) = (0u128, 0, false);
    while let Some(digit) = digits.next().or((carry > 0).then_some(0)) {
        carry += digit << twos;
        match u32::try_from(place) {
            Ok(place) => {
                millis = millis.saturating_add(10u128.saturating_pow(place).saturating_mul(carry % 10))
            }
            Err(_) => has_remainder |= carry % 10 != 0,
        }
        (carry, place) = (carry / 10, place + 1);
    }
    Some(millis.saturating_add(has_remainder.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_gives_its_amount() {
        for (text, millis) in [
            ("2", 2000),
            ("500m", 500),
            ("0.1", 100),
            (".5", 500),
            ("1e3", 1_000_000),
            ("1.5Ki", 1_536_000),
            ("1n", 1),
        ] {
            assert_eq!(text.parse::<Quantity>().unwrap().millis(), millis, "{text}");
        }
        assert_eq!("16Gi".parse::<Quantity>().unwrap().units(), 16 << 30);
        assert_eq!("100m".parse::<Quantity>().unwrap().units(), 1);
        assert_eq!("9e999".parse::<Quantity>().unwrap().units(), 1 << 52);
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", ".", "-1", "1.2.3", "16GB", "1 Gi", "Gi", "1e", "1K"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }
}
