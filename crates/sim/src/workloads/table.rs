//! Reads the named columns of a CSV file, as people and spreadsheets save it.

use std::io::Read;

use csv::{ReaderBuilder, StringRecord, Trim};
use slipway_core::text::list;

const MAX_BYTES: u64 = 64 << 20;

pub struct Layout<const N: usize> {
    pub columns: [&'static str; N],
    /// What the rows are, in the plural.
    pub noun: &'static str,
    pub most: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Unreadable(#[from] std::io::Error),
    #[error("{0}")]
    NotCsv(#[from] csv::Error),
    #[error("it is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it has more than {0} {1}")]
    TooMany(usize, &'static str),
    #[error("it has no {0}")]
    Empty(&'static str),
    #[error("it spans more than a year; its times must be in seconds")]
    TooLong,
    #[error("its header lacks {0}")]
    NoColumn(String),
    #[error("its header names {0} twice")]
    RepeatedColumn(&'static str),
    #[error("line {line}: {problem}")]
    Row { line: u64, problem: String },
}

/// Where each of the columns is.
fn positions<const N: usize>(header: &StringRecord, columns: [&'static str; N]) -> Result<[usize; N], Error> {
    let (mut positions, mut missing) = ([0; N], Vec::new());
    for (position, column) in positions.iter_mut().zip(columns) {
        let mut found = (0..header.len()).filter(|at| header[*at].eq_ignore_ascii_case(column));
        match (found.next(), found.next()) {
            (Some(at), None) => *position = at,
            (Some(_), Some(_)) => return Err(Error::RepeatedColumn(column)),
            (None, _) => missing.push(column),
        }
    }
    if missing.is_empty() { Ok(positions) } else { Err(Error::NoColumn(list(&missing, N))) }
}

/// Whether a cell marks the row in which a spreadsheet has summed the others.
fn is_total(cell: &str) -> bool {
    let word = cell.trim_end_matches(':');
    ["total", "totals", "grand total", "sum"].iter().any(|mark| word.eq_ignore_ascii_case(mark))
}

/// `parse` is given each row's cells in the order of the layout's columns.
pub fn read<T, const N: usize>(
    file: impl Read,
    layout: &Layout<N>,
    parse: impl Fn([&str; N]) -> Result<T, String>,
) -> Result<Vec<T>, Error> {
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    // A spreadsheet may have put a title above the header, and chosen the delimiter by its locale.
    let is_header = |(_, line): &(usize, &str)| line.to_ascii_lowercase().contains(layout.columns[0]);
    let (skipped, header) = text.split_inclusive('\n').enumerate().find(is_header).unwrap_or_default();
    let start: usize = text.split_inclusive('\n').take(skipped).map(str::len).sum();
    let delimiter = header.bytes().find(|byte| b",;\t|".contains(byte)).unwrap_or(b',');
    let mut reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .trim(Trim::All)
        .flexible(true)
        .from_reader(text[start..].as_bytes());
    let header = reader.headers()?.clone();
    let positions = positions(&header, layout.columns)?;
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record?;
        let line = skipped as u64 + record.position().map_or(0, csv::Position::line);
        if record.iter().all(str::is_empty) || record.iter().any(is_total) {
            continue;
        }
        if record.iter().skip(header.len()).any(|field| !field.is_empty()) {
            return Err(Error::Row { line, problem: "it has more fields than the header".to_owned() });
        }
        if rows.len() == layout.most {
            return Err(Error::TooMany(layout.most, layout.noun));
        }
        let cells = positions.map(|at| record.get(at).unwrap_or_default());
        rows.push(parse(cells).map_err(|problem| Error::Row { line, problem })?);
    }
    Ok(rows)
}
