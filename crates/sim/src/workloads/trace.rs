//! A recorded workload: a CSV file with one pod in each row, as in Alibaba's `cluster-trace-gpu-v2023`.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use csv::{ReaderBuilder, StringRecord, Trim};
use slipway_core::text::{list, quote};

use super::{G5_4XLARGE, G5_8XLARGE, G5_12XLARGE, G5_48XLARGE, M5_4XLARGE, M5_12XLARGE, plain, with_gpus};
use crate::scenario::{Action, App, Scenario};

const MAX_BYTES: u64 = 64 << 20;
const MAX_PODS: usize = 200_000;
const LONGEST: Duration = Duration::from_secs(366 * 86_400);
/// The bill runs on for this long after the last deletion, while the last nodes go.
const TAIL: Duration = Duration::from_secs(3600);
/// No amount in a row is larger, so that no sum of them overflows.
const MAX_AMOUNT: u64 = 1 << 24;

const COLUMNS: [&str; 5] = ["cpu_milli", "memory_mib", "num_gpu", "creation_time", "deletion_time"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Unreadable(#[from] std::io::Error),
    #[error("{0}")]
    NotCsv(#[from] csv::Error),
    #[error("it is larger than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it has more than {MAX_PODS} pods")]
    TooManyPods,
    #[error("it has no pods")]
    NoPods,
    #[error("it spans more than a year; its times must be in seconds")]
    TooLong,
    #[error("its header lacks {0}")]
    NoColumn(String),
    #[error("its header names {0} twice")]
    RepeatedColumn(&'static str),
    #[error("line {line}: {problem}")]
    Row { line: u64, problem: String },
}

#[derive(Debug, PartialEq)]
struct Row {
    cpu_milli: u64,
    memory_mib: u64,
    gpus: u64,
    created: u64,
    deleted: u64,
}

/// Where each of `COLUMNS` is.
fn positions(header: &StringRecord) -> Result<[usize; 5], Error> {
    let (mut positions, mut missing) = ([0; 5], Vec::new());
    for (position, column) in positions.iter_mut().zip(COLUMNS) {
        let mut found = (0..header.len()).filter(|at| header[*at].eq_ignore_ascii_case(column));
        match (found.next(), found.next()) {
            (Some(at), None) => *position = at,
            (Some(_), Some(_)) => return Err(Error::RepeatedColumn(column)),
            (None, _) => missing.push(column),
        }
    }
    if missing.is_empty() { Ok(positions) } else { Err(Error::NoColumn(list(&missing, COLUMNS.len()))) }
}

fn row(record: &StringRecord, positions: [usize; 5]) -> Result<Row, String> {
    let number = |column: usize, most: u64| {
        let (name, text) = (COLUMNS[column], record.get(positions[column]).unwrap_or_default());
        // Some locales write two thousand as 2.000.
        let is_ambiguous = text.split_once('.').is_some_and(|(_, digits)| digits.len() == 3);
        match text.parse::<f64>() {
            Ok(number) if number > most as f64 => {
                Err(format!("{name} is {}, which is above {most}", quote(text)))
            }
            Ok(number) if number >= 0.0 && number.fract() == 0.0 && !is_ambiguous => Ok(number as u64),
            Ok(_) | Err(_) => {
                Err(format!("{name} is {}; write a whole number, in digits alone", quote(text)))
            }
        }
    };
    let row = Row {
        cpu_milli: number(0, MAX_AMOUNT)?,
        memory_mib: number(1, MAX_AMOUNT)?,
        gpus: number(2, MAX_AMOUNT)?,
        created: number(3, u32::MAX.into())?,
        deleted: number(4, u32::MAX.into())?,
    };
    if row.deleted < row.created {
        return Err("deletion_time is before creation_time".to_owned());
    }
    Ok(row)
}

/// Whether a cell marks the row in which a spreadsheet has summed the others.
fn is_total(cell: &str) -> bool {
    let word = cell.trim_end_matches(':');
    ["total", "totals", "grand total", "sum"].iter().any(|mark| word.eq_ignore_ascii_case(mark))
}

fn rows(file: impl Read) -> Result<Vec<Row>, Error> {
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    // A spreadsheet may have put a title above the header, and chosen the delimiter by its locale.
    let is_header = |(_, line): &(usize, &str)| line.to_ascii_lowercase().contains(COLUMNS[0]);
    let (skipped, header) = text.split_inclusive('\n').enumerate().find(is_header).unwrap_or_default();
    let start: usize = text.split_inclusive('\n').take(skipped).map(str::len).sum();
    let delimiter = header.bytes().find(|byte| b",;\t|".contains(byte)).unwrap_or(b',');
    let mut reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .trim(Trim::All)
        .flexible(true)
        .from_reader(text[start..].as_bytes());
    let header = reader.headers()?.clone();
    let positions = positions(&header)?;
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
        if rows.len() == MAX_PODS {
            return Err(Error::TooManyPods);
        }
        rows.push(row(&record, positions).map_err(|problem| Error::Row { line, problem })?);
    }
    Ok(rows)
}

/// Each pod is wanted from its creation to its deletion, and is replaced if it is evicted.
pub fn scenario(seed: u64, file: impl Read) -> Result<Scenario, Error> {
    let rows = rows(file)?;
    let first = rows.iter().map(|row| row.created).min().ok_or(Error::NoPods)?;
    let time = |seconds: u64| Duration::from_secs(seconds - first);
    let length = time(rows.iter().map(|row| row.deleted).fold(first, u64::max));
    if length > LONGEST {
        return Err(Error::TooLong);
    }
    let machines = [M5_4XLARGE, M5_12XLARGE, G5_4XLARGE, G5_8XLARGE, G5_12XLARGE, G5_48XLARGE];
    let mut scenario = plain(seed, &machines, length + TAIL);
    for (number, row) in rows.iter().enumerate() {
        let app = App::new(format!("pod-{number}"), row.cpu_milli as i64, row.memory_mib as i64);
        let app = Arc::new(with_gpus(app, row.gpus as i64));
        scenario.at(time(row.created), Action::Scale(app.clone(), 1));
        scenario.at(time(row.deleted), Action::Delete(app));
    }
    Ok(scenario)
}
