//! The command line, and what each command prints.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use serde_json::Value as Json;
use slipway_core::cloud::Market;
use slipway_core::document;
use slipway_core::schema::describe;
use slipway_core::spec::{DEFAULT_CLUSTER, Draft, Kind};
use slipway_core::text::count;

use crate::planted::{Bug, Planted};
use crate::run::{Run, run};
use crate::scenario::Scenario;
use crate::workloads::faults::Extra;
use crate::workloads::{ci, faults, instance_types, shrink, trace, web};

/// A failure shows this many of the lines that led to it.
const CONTEXT: usize = 40;
const SEEDS_FOR_A_BUG: u64 = 50;

/// Runs the autoscaler's Engine against a simulated cluster and cloud.
///
/// With no command it runs web and ci with and without --consolidate, shrink, faults plain, with
/// disruption and with fleets too, and planted. It exits with 1 if a rule is broken or a planted
/// bug is missed, and with 2 on bad input.
#[derive(Parser)]
#[command(name = "slipway-sim", version)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// A day of web services whose load swings fourfold, with rollouts
    Web(Day),
    /// A day of CI Jobs in bursts
    Ci(Day),
    /// 400 pods are cut to 160, with consolidation on and no limit on drains
    Shrink(Common),
    /// The pods of a CSV file
    Trace {
        /// With the columns cpu_milli, memory_mib, num_gpu, creation_time and deletion_time
        path: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// A small cluster under overlapping faults, for many seeds
    Faults(Faults),
    /// Shows that the checker catches each planted bug
    Planted,
}

#[derive(Args)]
struct Common {
    /// The same seed gives the same run
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// A file with an Autoscaler object, in place of the default settings
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Turn consolidation on, with the timers of a user who minds the bill
    #[arg(long, conflicts_with = "file")]
    consolidate: bool,
    /// Print the timeline of faults, decisions and acts
    #[arg(long, conflicts_with = "json")]
    timeline: bool,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Parser)]
struct Day {
    /// About how many cores the pods ask for at the peak
    #[arg(long, default_value_t = 2400, value_parser = value_parser!(u32).range(16..=12_000))]
    cores: u32,
    /// How many hours to measure, from midnight; web first runs for one more, to fill the cluster
    #[arg(long, default_value_t = 24, value_parser = value_parser!(u32).range(1..=24 * 7))]
    hours: u32,
    /// Run on one fleet of this CSV file's instance types, in place of three groups
    #[arg(long, value_name = "FILE")]
    types: Option<PathBuf>,
    /// Let that fleet buy Spot instances, of which one is interrupted every two hours
    #[arg(long, requires = "types")]
    spot: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Parser)]
struct Faults {
    /// Run this seed alone, whatever --seeds says
    #[arg(long)]
    seed: Option<u64>,
    /// Run the seeds from 1 to this
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u64).range(1..=1_000_000))]
    seeds: u64,
    /// How many faults to try in each
    #[arg(long, default_value_t = faults::USUAL_COUNT, value_parser = value_parser!(u32).range(0..=2000))]
    count: u32,
    /// Have more of these among the faults
    #[arg(long, value_delimiter = ',')]
    with: Vec<Extra>,
    /// Plant a bug
    #[arg(long)]
    plant: Option<Bug>,
    /// Print the timeline of faults, decisions and acts
    #[arg(long, requires = "seed")]
    timeline: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {why}", path.display())]
    File { path: PathBuf, why: String },
    #[error("{0}")]
    Specs(String),
    #[error("cannot print: {0}")]
    Output(#[from] std::io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Passed,
    Failed,
}

fn in_file(path: &Path, why: impl ToString) -> Error {
    Error::File { path: path.to_owned(), why: why.to_string() }
}

impl Arguments {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict, Error> {
        let commands = match self.command {
            Some(command) => vec![command],
            None => vec![
                Command::Web(Day::parse_from(["web"])),
                Command::Ci(Day::parse_from(["ci"])),
                Command::Web(Day::parse_from(["web", "--consolidate"])),
                Command::Ci(Day::parse_from(["ci", "--consolidate"])),
                Command::Shrink(Day::parse_from(["shrink"]).common),
                Command::Faults(Faults::parse_from(["faults"])),
                Command::Faults(Faults::parse_from(["faults", "--with", "disruption"])),
                Command::Faults(Faults::parse_from(["faults", "--with", "disruption,fleets"])),
                Command::Planted,
            ],
        };
        let mut verdict = Verdict::Passed;
        for command in commands {
            verdict = verdict.max(command.run(out)?);
        }
        Ok(verdict)
    }
}

impl Command {
    fn run(self, out: &mut impl Write) -> Result<Verdict, Error> {
        match self {
            Command::Web(day) => day.play("web", web::scenario(day.common.seed, day.cores, day.hours), out),
            Command::Ci(day) => day.play("ci", ci::scenario(day.common.seed, day.cores, day.hours), out),
            Command::Shrink(common) => common.play("shrink", shrink::scenario(common.seed), out),
            Command::Trace { path, common } => {
                let file = File::open(&path).map_err(|error| in_file(&path, error))?;
                let scenario = trace::scenario(common.seed, file).map_err(|error| in_file(&path, error))?;
                common.play("trace", scenario, out)
            }
            Command::Faults(faults) => faults.play(out),
            Command::Planted => catch_planted_bugs(out),
        }
    }
}

fn read_settings(path: &Path) -> Result<Json, String> {
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(|error| error.to_string())?;
    file.take(document::MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| error.to_string())?;
    let documents = document::parse(&bytes).map_err(|error| format!("line {}: {error}", error.line))?;
    let [document] = &documents[..] else { return Err("it must hold one object, an Autoscaler".to_owned()) };
    let manifest = Draft::read(document, DEFAULT_CLUSTER).finish().map_err(|problems| describe(&problems))?;
    match manifest.key.kind {
        Kind::Autoscaler => Ok(manifest.json),
        other => Err(format!("it must hold an Autoscaler, not a {other}")),
    }
}

impl Day {
    fn play(&self, name: &str, mut scenario: Scenario, out: &mut impl Write) -> Result<Verdict, Error> {
        if let Some(path) = &self.types {
            let markets = if self.spot { &[Market::Spot, Market::OnDemand][..] } else { &[Market::OnDemand] };
            let file = File::open(path).map_err(|error| in_file(path, error))?;
            instance_types::use_as_fleet(&mut scenario, file, markets)
                .map_err(|error| in_file(path, error))?;
        }
        self.common.play(name, scenario, out)
    }
}

impl Common {
    fn play(&self, name: &str, mut scenario: Scenario, out: &mut impl Write) -> Result<Verdict, Error> {
        if let Some(path) = &self.file {
            scenario.settings = read_settings(path).map_err(|why| in_file(path, why))?;
            // Limits, a dry run or long timers rightly leave pods waiting and nodes idle.
            scenario.calm = Duration::ZERO;
        }
        if self.consolidate {
            scenario.settings = crate::workloads::thrifty_settings();
        }
        let began = Instant::now();
        let run = run(&scenario, Planted::default()).map_err(Error::Specs)?;
        if self.json {
            let mut report = serde_json::json!(run.figures);
            report["violation"] = run.violation.as_ref().map(ToString::to_string).into();
            writeln!(out, "{report}")?;
            return Ok(if run.violation.is_some() { Verdict::Failed } else { Verdict::Passed });
        }
        let verdict = print_timeline(&run, self.seed, self.timeline, out)?;
        writeln!(
            out,
            "{name}, seed {}, simulated in {:.1} s\n{}",
            self.seed,
            began.elapsed().as_secs_f64(),
            run.figures
        )?;
        Ok(verdict)
    }
}

/// Prints all of it, or else what led to a violation.
fn print_timeline(run: &Run, seed: u64, is_whole: bool, out: &mut impl Write) -> Result<Verdict, Error> {
    let lines = match (&run.violation, is_whole) {
        (_, true) => run.journal.timeline(),
        (Some(violation), false) => run.journal.last_lines_about(&violation.what, CONTEXT),
        (None, false) => Vec::new(),
    };
    for line in lines {
        writeln!(out, "{line}")?;
    }
    let Some(violation) = &run.violation else { return Ok(Verdict::Passed) };
    writeln!(
        out,
        "FAILED: {violation}\nTo see it all, run the same command with --seed {seed} --timeline\n"
    )?;
    Ok(Verdict::Failed)
}

impl Faults {
    fn play(&self, out: &mut impl Write) -> Result<Verdict, Error> {
        let seeds = self.seed.map_or(1..=self.seeds, |seed| seed..=seed);
        let (mut runs, mut struck, mut failed) = (0, 0, Vec::new());
        for seed in seeds {
            let run = run(&faults::scenario(seed, self.count, &self.with), Planted(self.plant))
                .map_err(Error::Specs)?;
            runs += 1;
            struck += run.faults();
            // One timeline is enough to begin with.
            if failed.is_empty() {
                print_timeline(&run, seed, self.timeline, out)?;
            }
            failed.extend(run.violation.map(|violation| (seed, violation)));
        }
        for (seed, violation) in &failed {
            writeln!(out, "seed {seed}: {violation}")?;
        }
        let (struck, violations) = (count(struck, "fault"), count(failed.len(), "violation"));
        writeln!(out, "faults: {struck} over {}, {violations}\n", count(runs, "seed"))?;
        Ok(if failed.is_empty() { Verdict::Passed } else { Verdict::Failed })
    }
}

fn catch_planted_bugs(out: &mut impl Write) -> Result<Verdict, Error> {
    let mut verdict = Verdict::Passed;
    for bug in Bug::value_variants() {
        let name = bug.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        match bug.first_catch(SEEDS_FOR_A_BUG, faults::USUAL_COUNT).map_err(Error::Specs)? {
            Some((seed, violation)) => writeln!(out, "{name}: caught with seed {seed}. {violation}")?,
            None => {
                writeln!(out, "{name}: MISSED by {SEEDS_FOR_A_BUG} seeds")?;
                verdict = Verdict::Failed;
            }
        }
    }
    Ok(verdict)
}
