//! The `slipway` binary: arguments, logging, and the wiring of the server, the agents and the CLI.

mod args;
mod cli;
mod daemon;
mod failure;
mod otlp;

use std::process::ExitCode;

use args::{ChartCommand, Command};

fn main() -> ExitCode {
    let arguments = args::parse();
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let mut runtime = match arguments.command {
        Command::Server(_) | Command::Agent(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let result =
        runtime.enable_all().build().map_err(|error| anyhow::Error::from(error).into()).and_then(|runtime| {
            let result = runtime.block_on(async {
                let exporter = otlp::Exporter::start(arguments.command.service());
                let result = async {
                    match arguments.command {
                        Command::Server(server) => Ok(daemon::server(server).await?),
                        Command::Agent(agent) => Ok(daemon::agent(agent, arguments.connection).await?),
                        Command::Probe(probe) => Ok(daemon::probe(probe).await?),
                        Command::Chart(ChartCommand::Keep(flags)) => {
                            Ok(daemon::keeper(*flags, arguments.connection).await?)
                        }
                        Command::Chart(ChartCommand::Specs { file }) => {
                            cli::apply_chart_specs(file, &arguments.connection).await
                        }
                        Command::Client(command) => cli::run(command, arguments.connection).await,
                    }
                }
                .await;
                exporter.flush().await;
                result
            });
            // A name lookup that hangs must not keep the process.
            runtime.shutdown_background();
            result
        });
    result.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
