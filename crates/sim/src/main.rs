//! The simulator's command line.

use std::process::ExitCode;

use clap::Parser;
use slipway_core::text::printable;
use slipway_sim::commands;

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
