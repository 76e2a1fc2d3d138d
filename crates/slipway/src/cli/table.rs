//! Tables, kept within a terminal's width unless `-o wide` is given.

use comfy_table::{ColumnConstraint, ContentArrangement, Table, Width};
use slipway_core::text::printable;

use super::output::say;
use crate::args::Format;
use crate::failure::Result;

const WIDTH: u16 = 120;
const GAP: u16 = 3;
/// Used where the usual gap would make the table too wide.
const NARROW_GAP: u16 = 2;
/// Names are never cut, so a table of very long ones is wider, and its prose gets this much.
const LEAST_CUT_WIDTH: u16 = 12;
const LEAST_WRAPPED_WIDTH: u16 = 40;

/// What becomes of text that does not fit.
#[derive(Clone, Copy)]
pub enum Overflow {
    Keep,
    /// These columns end in an ellipsis, so that each row stays one line.
    Cut(&'static [&'static str]),
    /// The last column goes on in further lines.
    Wrap,
}

impl Overflow {
    pub fn unless_wide(self, format: Format) -> Overflow {
        if format == Format::Wide { Overflow::Keep } else { self }
    }
}

/// Aligned lines, the header first.
pub fn table(header: &[&str], rows: &[Vec<String>], overflow: Overflow) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.set_content_arrangement(ContentArrangement::Disabled).set_truncation_indicator("…");
    let cell = |text: &String| if text.is_empty() { "-".to_owned() } else { printable(text) };
    for row in rows {
        let mut row = comfy_table::Row::from(row.iter().take(header.len()).map(cell).collect::<Vec<_>>());
        if matches!(overflow, Overflow::Cut(_)) {
            row.max_height(1);
        }
        table.add_row(row);
    }
    let mut widths = table.column_max_content_widths();
    let gap = match overflow {
        Overflow::Cut(_) if excess(&widths, GAP) > 0 => NARROW_GAP,
        Overflow::Keep | Overflow::Cut(_) | Overflow::Wrap => GAP,
    };
    let words = rows.iter().filter_map(|row| row.last()).flat_map(|text| text.split(' '));
    let longest_word = words.map(|word| word.chars().count()).max().unwrap_or(0);
    narrow(&mut widths, gap, header, overflow, longest_word.min(WIDTH.into()) as u16);
    for (column, width) in table.column_iter_mut().zip(widths) {
        column.set_padding((0, gap));
        if !matches!(overflow, Overflow::Keep) {
            column.set_constraint(ColumnConstraint::Absolute(Width::Fixed(width.saturating_add(gap))));
        }
        if matches!(overflow, Overflow::Cut(_)) {
            // No cell holds a newline, so text is cut where the column ends and not at the word before.
            column.set_delimiter('\n');
        }
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

fn excess(widths: &[u16], gap: u16) -> usize {
    let total: usize = widths.iter().map(|width| usize::from(*width) + usize::from(gap)).sum();
    total.saturating_sub(usize::from(WIDTH + gap))
}

/// Takes from the widest of the columns that may give, until the table fits or none has more to give.
fn narrow(widths: &mut [u16], gap: u16, header: &[&str], overflow: Overflow, longest_word: u16) {
    let least = |column: usize| match overflow {
        Overflow::Cut(names) if names.contains(&header[column]) => {
            LEAST_CUT_WIDTH.max(header[column].len().try_into().unwrap_or(u16::MAX))
        }
        Overflow::Wrap if column + 1 == header.len() => LEAST_WRAPPED_WIDTH.max(longest_word),
        Overflow::Keep | Overflow::Cut(_) | Overflow::Wrap => u16::MAX,
    };
    for _ in 0..excess(widths, gap) {
        let giving = widths.iter_mut().enumerate().filter(|(column, width)| **width > least(*column));
        let Some((_, widest)) = giving.max_by_key(|(_, width)| **width) else { return };
        *widest -= 1;
    }
}

pub fn print_table(header: &[&str], rows: &[Vec<String>], overflow: Overflow) -> Result {
    table(header, rows, overflow).iter().try_for_each(say)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(name: &str, overflow: Overflow) -> Vec<String> {
        table(
            &["NAME", "REASON"],
            &[vec![name.to_owned(), "läng word ".repeat(30).trim().to_owned()]],
            overflow,
        )
    }

    #[test]
    fn prose_is_cut_to_one_line_of_120_columns() {
        let lines = lines("web", Overflow::Cut(&["REASON"]));
        assert_eq!((lines.len(), lines[1].chars().count()), (2, 120));
        assert!(lines[1].ends_with('…'));
    }

    #[test]
    fn a_name_is_never_cut() {
        let name = "n".repeat(200);
        assert!(lines(&name, Overflow::Cut(&["REASON"]))[1].starts_with(&name));
        assert!(lines(&name, Overflow::Wrap)[1].starts_with(&name));
    }

    #[test]
    fn a_name_within_wrapped_text_stays_whole() {
        let node = "ip-192-168-101-102.ap-southeast-2.compute.internal";
        let rows = [vec!["n".repeat(90), format!("is short of ready nodes: {node} is not ready")]];
        assert!(table(&["NAME", "REASON"], &rows, Overflow::Wrap).iter().any(|line| line.contains(node)));
    }

    #[test]
    fn wrapped_and_wide_text_loses_no_word() {
        let wrapped = lines("web", Overflow::Wrap);
        assert!(wrapped.iter().all(|line| line.chars().count() <= 120));
        assert_eq!(wrapped.join(" ").matches("läng").count(), 30);
        assert_eq!(lines("web", Overflow::Wrap.unless_wide(Format::Wide))[1].matches("läng").count(), 30);
    }
}
