//! `make chaos`: one fault run for each seed, and a count of the faults that were survived.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use slipway_integration::chaos;

/// Keeps rollouts, verdicts and config changes going while parts fail, and checks the invariants.
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 10)]
    seeds: u64,
    /// The brief faults of each, which overlap
    #[arg(long, default_value_t = 30)]
    faults: u32,
    /// The faults of each that last for over a minute
    #[arg(long, default_value_t = 1)]
    long_faults: usize,
    /// Name each fault as it strikes
    #[arg(long)]
    verbose: bool,
}

fn main() -> ExitCode {
    let Arguments { seed, seeds, faults, long_faults, verbose } = Arguments::parse();
    let (mut struck, mut failed) = (BTreeMap::<String, u32>::new(), Vec::new());
    for seed in (seed..).take(seeds as usize) {
        let started = Instant::now();
        let tell = move |step: &str| {
            if verbose {
                println!("  {} {step}", jiff::Timestamp::now().strftime("%H:%M:%S%.3f"));
            }
        };
        // The thread's name is that of the folder in which a failure leaves its logs.
        let run = std::thread::Builder::new()
            .name(format!("chaos-{seed}"))
            .spawn(move || chaos::run(seed, faults, long_faults, tell));
        let Ok(Ok(report)) = run.map(|run| run.join()) else {
            failed.push(seed);
            continue;
        };
        println!(
            "seed {seed}: no violation in {:.0?}; {} writes acknowledged, {} pods started, {} instances came and went, status admitted a stall {} times, recovered in {:.0?}",
            started.elapsed(),
            report.acknowledged_writes,
            report.pods_started,
            report.instances_ended,
            report.stalls_admitted,
            report.recovery
        );
        for (fault, times) in report.faults {
            *struck.entry(fault).or_default() += times;
        }
    }
    println!("{} faults survived: {struck:?}", struck.values().sum::<u32>());
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("these seeds failed: {failed:?}");
    ExitCode::FAILURE
}
