//! The commands for operators and pipelines.

mod admin;
mod apply;
mod bypass;
mod chart;
mod delete;
mod drain;
mod explain;
mod files;
mod folders;
mod get;
mod import;
mod output;
mod pause;
mod preflight;
mod rows;
mod savings;
mod status;
mod table;
mod uninstall;
mod verdicts;
mod wait;
mod waterfall;

pub use chart::apply_chart_specs;
pub use output::note;

use slipway_api::client::{Client, Options};
use slipway_api::pb::Action;
use slipway_api::trace::{Context, Span};
use tonic::{Response, Status};

use crate::args::{self, ClientCommand, Connection, Position};
use crate::failure::{Exit, Failure, Result};

/// A client of the server, and the cluster that the command is about.
struct Session {
    client: Client,
    cluster: String,
    is_cluster_given: bool,
}

impl Session {
    fn new(connection: &Connection, trace: Option<Context>) -> Result<Session> {
        let client = Client::new(&Options { trace, ..connection.options() })
            .map_err(|error| Failure::new(Exit::Invalid, error.to_string()))?;
        Ok(Session {
            client,
            cluster: connection.cluster().to_owned(),
            is_cluster_given: connection.cluster.is_some(),
        })
    }

    fn reply<T>(&self, result: std::result::Result<Response<T>, Status>) -> Result<T> {
        result.map(Response::into_inner).map_err(|status| Failure::of(&self.client, &status))
    }
}

/// Calls `page` with each token in turn, until there is no more or `limit` items have come. 0 is no limit.
async fn all_pages<T>(
    limit: usize,
    mut page: impl AsyncFnMut(String) -> Result<(Vec<T>, String)>,
) -> Result<Vec<T>> {
    let (mut items, mut token) = page(String::new()).await?;
    while !token.is_empty() && (limit == 0 || items.len() < limit) {
        let (more, next_token) = page(token).await?;
        items.extend(more);
        token = next_token;
    }
    if limit > 0 {
        items.truncate(limit);
    }
    Ok(items)
}

/// A command that changes something is traced, under the pipeline's `TRACEPARENT` if there is one.
pub async fn run(command: ClientCommand, connection: Connection) -> Result {
    let name = match &command {
        ClientCommand::Apply { .. } => "apply",
        ClientCommand::Delete(_) => "delete",
        ClientCommand::Rollback { .. } => "rollback",
        ClientCommand::Approve(_) => "approve",
        ClientCommand::Reject(_) => "reject",
        ClientCommand::Retry { .. } => "retry",
        ClientCommand::Override(_) => "override",
        ClientCommand::Revoke(_) => "revoke",
        _ => return dispatch(command, connection, None).await,
    };
    let span = Span::new(
        format!("slipway {name}"),
        std::env::var("TRACEPARENT").ok().and_then(|text| Context::parse(&text)),
    );
    let result = dispatch(command, connection, Some(span.context)).await;
    span.failed(result.as_ref().err().map(|failure| format!("{:?}", failure.exit))).emit();
    result
}

fn read_if_given(given: &args::Files, cluster: Option<&str>) -> Result<Option<files::Input>> {
    if given.files.is_empty() {
        return Ok(None);
    }
    files::Input::read(given, cluster).map(Some)
}

async fn dispatch(command: ClientCommand, connection: Connection, trace: Option<Context>) -> Result {
    let session = || Session::new(&connection, trace);
    let cluster = connection.cluster.as_deref();
    match command {
        ClientCommand::Apply { files, prune, dry_run } => {
            apply::apply(&session()?, files::Input::read_to_prune(&files, cluster, &prune.selector)?, dry_run)
                .await
        }
        ClientCommand::Diff { files, prune } => {
            apply::diff(&session()?, files::Input::read_to_prune(&files, cluster, &prune.selector)?).await
        }
        ClientCommand::Schema => output::print_value(&slipway_core::spec::json_schema(), args::Format::Json),
        ClientCommand::Validate(files) => apply::validate(files::Input::read(&files, cluster)?),
        ClientCommand::Import(files) => import::import(&files),
        ClientCommand::Delete(flags) => delete::delete(&session()?, flags, cluster).await,
        ClientCommand::History { object, output } => apply::history(&session()?, object, output.format).await,
        ClientCommand::Rollback { object, to } => apply::rollback(&session()?, object, to).await,
        ClientCommand::Get(get) => get::get(&session()?, &get).await,
        ClientCommand::Approve(verdict) => verdicts::decide(&session()?, Action::Approve, verdict).await,
        ClientCommand::Reject(verdict) => verdicts::decide(&session()?, Action::Reject, verdict).await,
        ClientCommand::Retry { verdict, all: true } => verdicts::retry_all(&session()?, verdict).await,
        ClientCommand::Retry { verdict, all: false } => {
            verdicts::decide(&session()?, Action::Retry, verdict).await
        }
        ClientCommand::Override(verdict) => verdicts::decide(&session()?, Action::Override, verdict).await,
        ClientCommand::Revoke(verdict) => verdicts::decide(&session()?, Action::Revoke, verdict).await,
        ClientCommand::Wait { revision, until, timeout } => {
            wait::wait(&session()?, revision, until, timeout).await
        }
        ClientCommand::Preflight { files, namespace, timeout } => {
            preflight::preflight(&session()?, &files, &namespace, timeout).await
        }
        ClientCommand::Explain { what, name, namespace, output } => {
            explain::explain(&session()?, what, name, namespace, output.format).await
        }
        ClientCommand::Plan { files, recursive, output } => {
            let input = read_if_given(&args::Files { files, recursive }, cluster)?;
            apply::plan(&session()?, input, output.format).await
        }
        ClientCommand::Savings { files, recursive, aws_assume_role_arn, output } => {
            let input = read_if_given(&args::Files { files, recursive }, cluster)?;
            savings::savings(input, aws_assume_role_arn, output.format).await
        }
        ClientCommand::Status(output) => status::status(&session()?, output.format).await,
        ClientCommand::Drain { node, dry_run, timeout } => {
            drain::drain(&session()?, node, dry_run, timeout).await
        }
        ClientCommand::Forget { group } => admin::forget(&session()?, group).await,
        ClientCommand::Pause(flags) => pause::set_pause(flags, Position::On).await,
        ClientCommand::Resume(flags) => pause::set_pause(flags, Position::Off).await,
        ClientCommand::Bypass(bypass) => bypass::bypass(bypass).await,
        ClientCommand::Uninstall(flags) => uninstall::uninstall(flags).await,
        ClientCommand::Token(command) => admin::token(&session()?, command).await,
        ClientCommand::Cluster(command) => admin::cluster(&session()?, command).await,
        ClientCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut args::command(), "slipway", &mut script);
            output::write(&String::from_utf8_lossy(&script))
        }
    }
}
