//! A CSV file of instance types, for a day that is run on one fleet in place of a few groups.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use slipway_core::cloud::Market;
use slipway_core::text::quote;

use super::table::{self, Error, Layout};
use crate::fault::Fault;
use crate::scenario::{Action, FleetPool, Machine, Pool, Scenario, Ware};

const LAYOUT: Layout<7> = Layout {
    columns: [
        "instance_type",
        "arch",
        "vcpu",
        "memory_mib",
        "on_demand_usd_h",
        "spot_saving_pct",
        "spot_interruption",
    ],
    noun: "instance types",
    most: 5000,
};
/// As AWS's Spot Instance Advisor writes them.
const INTERRUPTION_BANDS: [&str; 5] = ["<5%", "5-10%", "10-15%", "15-20%", ">20%"];
/// Far more often than AWS reports for any pool, so that a day has some.
const BETWEEN_INTERRUPTIONS: Duration = Duration::from_secs(2 * 3600);

fn number(column: &str, text: &str, least: f64, most: f64) -> Result<f64, String> {
    match text.replace(',', ".").parse::<f64>() {
        Ok(number) if (least..=most).contains(&number) => Ok(number),
        Ok(_) | Err(_) => Err(format!("{column} is {}; write a number from {least} to {most}", quote(text))),
    }
}

fn whole_number(column: &str, text: &str) -> Result<i64, String> {
    match text.strip_suffix(".0").unwrap_or(text).parse() {
        Ok(number @ 1..=100_000_000) => Ok(number),
        Ok(_) | Err(_) => {
            Err(format!("{column} is {}; write a whole number above 0, in digits alone", quote(text)))
        }
    }
}

/// The types that Karpenter's guide starts with: c, m and r of the third generation and later, for amd64.
fn is_usual(name: &str, architecture: &str) -> bool {
    let generation = name.strip_prefix(['c', 'm', 'r']).and_then(|rest| rest.chars().next()?.to_digit(10));
    architecture == "amd64" && generation > Some(2)
}

fn row([name, architecture, vcpus, memory, price, saving, band]: [&str; 7]) -> Result<Option<Ware>, String> {
    if !is_usual(name, architecture) || price.is_empty() {
        return Ok(None);
    }
    let machine = Machine {
        name: name.to_owned().into(),
        vcpus: whole_number("vcpu", vcpus)?,
        memory_gib: whole_number("memory_mib", memory)? >> 10,
        gpus: 0,
        price: number("on_demand_usd_h", price, 0.0001, 10_000.0)?,
    };
    let saving = if saving.is_empty() {
        0.0
    } else {
        number("spot_saving_pct", saving.trim_end_matches('%'), 0.0, 99.0)?
    };
    let interruption_band = match INTERRUPTION_BANDS.iter().position(|known| *known == band) {
        Some(band) => band as u32,
        None if band.is_empty() => INTERRUPTION_BANDS.len() as u32 - 1,
        None => {
            return Err(format!(
                "spot_interruption is {}; write one of {}",
                quote(band),
                INTERRUPTION_BANDS.join(", ")
            ));
        }
    };
    let spot_price = (saving > 0.0).then_some(machine.price * (1.0 - saving / 100.0));
    Ok(Some(Ware { machine, spot_price, interruption_band }))
}

/// Puts one fleet of the file's types in place of the scenario's groups, with the first group's template.
pub fn use_as_fleet(scenario: &mut Scenario, file: impl Read, markets: &[Market]) -> Result<(), Error> {
    let mut wares: Vec<Ware> = table::read(file, &LAYOUT, row)?.into_iter().flatten().collect();
    wares.sort_by(|a, b| a.machine.name.cmp(&b.machine.name));
    wares.dedup_by(|a, b| a.machine.name == b.machine.name);
    if wares.is_empty() {
        return Err(Error::Empty("amd64 types of the families c, m and r with a price"));
    }
    let fleet = Some(Arc::new(FleetPool { wares, markets: markets.to_vec() }));
    scenario.pools = vec![Pool { name: "fleet".to_owned(), fleet, ..scenario.pools[0].clone() }];
    let mut time = BETWEEN_INTERRUPTIONS;
    while markets.contains(&Market::Spot) && time < scenario.length {
        scenario.at(time, Action::Strike(Fault::SpotInterruption));
        time += BETWEEN_INTERRUPTIONS;
    }
    Ok(())
}
