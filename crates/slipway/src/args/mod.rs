//! The command line.

mod client;
mod daemon;
#[cfg(test)]
mod reference;

pub use client::*;
pub use daemon::*;

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use slipway_core::names;
use slipway_core::spec::DEFAULT_CLUSTER;

/// Where the agents keep their state, unless they are told otherwise.
pub const DEFAULT_NAMESPACE: &str = "kube-system";

/// Decides when a Kubernetes pod may start, and has a healthy machine waiting for it.
#[derive(Parser)]
#[command(name = "slipway", version, after_help = crate::failure::EXIT_CODES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Client(ClientCommand),
    /// Run the server
    Server(Server),
    /// Run one of a cluster's agents
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Run the server of a canary pod
    Probe(Probe),
    /// What the chart `slipway` runs
    #[command(subcommand)]
    Chart(ChartCommand),
}

impl Command {
    /// The `service.name` of its spans.
    pub fn service(&self) -> &'static str {
        match self {
            Command::Client(_) | Command::Chart(_) => "slipway-cli",
            Command::Server(_) => "slipway-server",
            Command::Agent(AgentCommand::Scheduler(_)) => "slipway-scheduler",
            Command::Agent(AgentCommand::Autoscaler(_)) => "slipway-autoscaler",
            Command::Agent(AgentCommand::Canary(_)) | Command::Probe(_) => "slipway-canary",
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reaching the server")]
pub struct Connection {
    /// https://host:port, or http://host:port for a server run with --insecure
    #[arg(long, global = true, value_name = "URL", default_value = "127.0.0.1:7447")]
    pub server: String,
    /// The cluster's name on the server [default: default]
    #[arg(long, global = true, value_name = "NAME", value_parser = object_name)]
    pub cluster: Option<String>,
    /// A file that holds a bearer token
    #[arg(long, global = true, value_name = "PATH")]
    pub token_file: Option<PathBuf>,
    /// PEM certificates to trust, in place of the system's
    #[arg(long, global = true, value_name = "PATH")]
    pub ca_file: Option<PathBuf>,
}

impl Connection {
    pub fn cluster(&self) -> &str {
        self.cluster.as_deref().unwrap_or(DEFAULT_CLUSTER)
    }

    pub fn options(&self) -> slipway_api::client::Options {
        slipway_api::client::Options {
            server: self.server.clone(),
            token_file: self.token_file.clone(),
            ca_file: self.ca_file.clone(),
            trace: None,
        }
    }
}

fn object_name(text: &str) -> Result<String, String> {
    names::object(text).map(|()| text.to_owned())
}

fn namespace_name(text: &str) -> Result<String, String> {
    names::namespace(text).map(|()| text.to_owned())
}

fn duration(text: &str) -> Result<std::time::Duration, String> {
    slipway_core::time::parse_duration(text)
        .and_then(|duration| slipway_core::schema::above_zero(&duration).map(|()| duration))
}

fn with_variable(flag: clap::Arg) -> clap::Arg {
    if flag.is_hide_env_set() {
        return flag;
    }
    let Some(long) = flag.get_long() else { return flag };
    let name = format!("SLIPWAY_{}", long.to_uppercase().replace('-', "_"));
    let flag = flag.env(name).hide_env_values(true);
    if matches!(flag.get_action(), clap::ArgAction::SetTrue) {
        flag.value_parser(clap::builder::BoolishValueParser::new())
    } else {
        flag
    }
}

/// Gives every flag its `SLIPWAY_*` variable, so that none can be forgotten. Those that choose what is
/// deleted are marked `hide_env`, and get none.
fn with_variables(command: clap::Command) -> clap::Command {
    command.mut_args(with_variable).mut_subcommands(with_variables)
}

pub fn command() -> clap::Command {
    with_variables(Arguments::command())
}

/// A revision can be named by its id, by workload and version, or by an image, and variables may name
/// it a second way: a check's Job has those for the first two, and `SLIPWAY_IMAGE` is also the canary's
/// image. The command line wins, so the arguments are parsed again without the variables that compete.
fn settle_revision(matches: clap::ArgMatches) -> clap::ArgMatches {
    let Some((name, flags)) =
        matches.subcommand().filter(|(_, flags)| flags.ids().any(|id| id == "RevisionName"))
    else {
        return matches;
    };
    let is_typed = |flag: &str| {
        flags.ids().any(|id| id == flag) && flags.value_source(flag) == Some(ValueSource::CommandLine)
    };
    let conflict = |why| command().error(clap::error::ErrorKind::ArgumentConflict, why).exit();
    let is_named = ["namespace", "workload", "version", "image"].into_iter().any(is_typed);
    if is_named && is_typed("revision") {
        conflict(
            "--revision stands in place of --namespace, --workload, --version and --image; give one or the other",
        );
    }
    if is_typed("all") && ["workload", "version", "image", "revision"].into_iter().any(is_typed) {
        conflict("--all retries every revision, and can be narrowed only by --namespace");
    }
    let mut ignored_variables = Vec::new();
    if is_named {
        ignored_variables.push("revision");
    }
    if is_typed("image") {
        ignored_variables.extend(["workload", "version"]);
    } else if flags.contains_id("revision") || (flags.contains_id("workload") && flags.contains_id("version"))
    {
        ignored_variables.push("image");
    }
    let without_variables = |command: clap::Command| {
        ignored_variables.iter().fold(command, |command, id| command.mut_arg(id, |flag| flag.env(None)))
    };
    command().mut_subcommand(name, without_variables).get_matches()
}

pub fn parse() -> Arguments {
    Arguments::from_arg_matches(&settle_revision(command().get_matches()))
        .unwrap_or_else(|error| error.exit())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_command_line_is_well_formed() {
        super::command().debug_assert();
    }
}
