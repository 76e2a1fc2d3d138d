//! `make bench`: each workload beside its target. A miss is printed, and is no failure.
#![allow(clippy::unwrap_used)]

mod bill;
mod console;
mod gate;
mod history;
mod managed_groups;
mod planners;
mod report;
mod resident;
mod scaling;
mod shelf;
mod streams;
mod workloads;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use report::Report;

type Bench = fn(&mut Report);

const BENCHES: [(&str, Bench); 15] = [
    ("reaction", scaling::reaction),
    ("burst", scaling::burst),
    ("burst-unguided", scaling::burst_unguided),
    ("anti-affinity", scaling::anti_affinity),
    ("resident", resident::run),
    ("large", planners::large),
    ("variety", planners::variety),
    ("consolidation", planners::consolidation),
    ("shrink", bill::shrink),
    ("days", bill::days),
    ("gate", gate::run),
    ("history", history::run),
    ("managed-groups", managed_groups::run),
    ("streams", streams::run),
    ("console", console::run),
];

/// Runs the benchmarks through the real binary and the sandbox.
#[derive(Parser)]
struct Arguments {
    /// Which to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(BENCHES.map(|(name, _)| name)))]
    names: Vec<String>,
    /// Runs one case of the planners alone, in a process of its own so that its memory can be told
    #[arg(long, hide = true, num_args = 1..)]
    case: Vec<String>,
}

fn main() {
    let Arguments { names, case } = Arguments::parse();
    if !case.is_empty() {
        return planners::run_case(&case);
    }
    // For a thousand subscribers.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let mut report = Report::default();
    for (name, bench) in
        BENCHES.into_iter().filter(|(name, _)| names.is_empty() || names.iter().any(|given| given == name))
    {
        eprintln!("{name}...");
        bench(&mut report);
    }
    println!("{report}");
}
