//! `slipway chart specs`: the Helm hook that makes the chart's objects on the server equal to a file's.

use std::path::PathBuf;
use std::time::Duration;

use slipway_api::pb;
use tokio::time::Instant;

use super::files::Input;
use super::{Session, apply, delete, get};
use crate::args::{Connection, Files};
use crate::failure::{Exit, Result};

const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "slipway-chart");
/// Less than Helm waits for a hook by default, so that the cause is in the Job's log by then.
const PATIENCE: Duration = Duration::from_secs(240);

pub async fn apply_chart_specs(file: PathBuf, connection: &Connection) -> Result {
    let session = Session::new(connection, None)?;
    let labels = [(LABEL.0.to_owned(), LABEL.1.to_owned())];
    let mut input = Input::read(&Files { files: vec![file], recursive: false }, Some(connection.cluster()))?;
    input.check()?;
    let started = Instant::now();
    let owned = loop {
        // The server may still be starting, and `slipway chart keep` may be about to replace the token.
        match get::resources(&session, &session.cluster, None, &labels).await {
            Err(failure)
                if matches!(failure.exit, Exit::Unreachable | Exit::Denied)
                    && started.elapsed() < PATIENCE =>
            {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            listed => break listed?,
        }
    };
    if !input.drafts.is_empty() {
        input.prune_labels = labels.into();
        return apply::apply(&session, input, false).await;
    }
    // An empty input prunes nothing, so what the chart owned is deleted by name.
    let request = |resource: &pb::Resource| pb::DeleteRequest {
        cluster: session.cluster.clone(),
        kind: resource.kind,
        name: resource.meta().name.clone(),
        resource_version: None,
    };
    let objects = owned.iter().map(request).collect();
    delete::delete_all(&session, pb::DeleteAllRequest { objects, ignore_not_found: true, dry_run: false })
        .await
}
