//! A recorded workload: a CSV file with one pod in each row, as in Alibaba's `cluster-trace-gpu-v2023`.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use slipway_core::text::quote;

use super::table::{self, Error, Layout};
use super::{G5_4XLARGE, G5_8XLARGE, G5_12XLARGE, G5_48XLARGE, M5_4XLARGE, M5_12XLARGE, plain, with_gpus};
use crate::scenario::{Action, App, Scenario};

const MAX_PODS: usize = 200_000;
const LONGEST: Duration = Duration::from_secs(366 * 86_400);
/// The bill runs on for this long after the last deletion, while the last nodes go.
const TAIL: Duration = Duration::from_secs(3600);
/// No amount in a row is larger, so that no sum of them overflows.
const MAX_AMOUNT: u64 = 1 << 24;

const COLUMNS: [&str; 5] = ["cpu_milli", "memory_mib", "num_gpu", "creation_time", "deletion_time"];

#[derive(Debug, PartialEq)]
struct Row {
    cpu_milli: u64,
    memory_mib: u64,
    gpus: u64,
    created: u64,
    deleted: u64,
}

fn row(cells: [&str; 5]) -> Result<Row, String> {
    let number = |column: usize, most: u64| {
        let (name, text) = (COLUMNS[column], cells[column]);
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

/// Each pod is wanted from its creation to its deletion, and is replaced if it is evicted.
pub fn scenario(seed: u64, file: impl Read) -> Result<Scenario, Error> {
    let rows = table::read(file, &Layout { columns: COLUMNS, noun: "pods", most: MAX_PODS }, row)?;
    let first = rows.iter().map(|row| row.created).min().ok_or(Error::Empty("pods"))?;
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
