//! The `slipway` binary: arguments, logging, and the wiring of the server, the agents and the CLI.

mod args;
mod cli;
mod daemon;
mod failure;
mod otlp;

use std::process::ExitCode;

use args::{Arguments, ChartCommand, Command};

fn main() -> ExitCode {
    let arguments = args::parse();
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run(arguments: Arguments) -> failure::Result {
    let mut builder = match arguments.command {
        Command::Server(_) | Command::Agent(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build().map_err(anyhow::Error::from)?;
    let result = runtime.block_on(async {
        let exporter = otlp::Exporter::start(arguments.command.service());
        let result = dispatch(arguments).await;
        exporter.flush().await;
        result
    });
    // A name lookup that hangs must not keep the process.
    runtime.shutdown_background();
    result
}

async fn dispatch(Arguments { command, connection }: Arguments) -> failure::Result {
    match command {
        Command::Server(server) => Ok(daemon::server(server).await?),
        Command::Agent(agent) => Ok(daemon::agent(agent, connection).await?),
        Command::Probe(probe) => Ok(daemon::probe(probe).await?),
        Command::Chart(ChartCommand::Keep(flags)) => Ok(daemon::keeper(*flags, connection).await?),
        Command::Chart(ChartCommand::Specs { file }) => cli::apply_chart_specs(file, &connection).await,
        Command::Client(command) => cli::run(command, connection).await,
    }
}
