//! The simulator: a seeded cluster and cloud drive the autoscaler's real Engine on a virtual clock, and an
//! independent checker judges all that it does. It reaches no network.

mod agenda;
mod agent;
mod checker;
mod commands;
mod fault;
mod journal;
mod meter;
mod planted;
mod run;
mod scenario;
#[cfg(test)]
mod tests;
mod workloads;
mod world;

use std::process::ExitCode;

use clap::Parser;
use slipway_core::text::printable;

fn main() -> ExitCode {
    match commands::Arguments::parse().run(&mut std::io::stdout().lock()) {
        Ok(commands::Verdict::Passed) => ExitCode::SUCCESS,
        Ok(commands::Verdict::Failed) => ExitCode::FAILURE,
        Err(commands::Error::Output(error)) if error.kind() == std::io::ErrorKind::BrokenPipe => {
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {}", printable(&error.to_string()));
            ExitCode::from(2)
        }
    }
}
