//! `slipway bypass`.

use slipway_agent::kubernetes::Kube;
use slipway_core::text::{count, printable};
use slipway_scheduler::bypass::{SCHEDULER, Switch};

use super::output::{note, say};
use crate::args::{Bypass, DEFAULT_NAMESPACE, Position};
use crate::failure::{Exit, Failure, Result};

/// In an emergency half is better than nothing, so a step that fails does not keep the next from being tried.
pub async fn bypass(Bypass { position, reason, namespace }: Bypass) -> Result {
    let switch = Switch::find(Kube::connect().await?, namespace, DEFAULT_NAMESPACE).await?;
    let on = position == Position::On;
    let namespace = &switch.namespace;
    let mut failures = Vec::new();
    let mut tell = |step: &str, result: anyhow::Result<Option<String>>| match result {
        // A closed terminal must not stop the steps either.
        Ok(Some(line)) => _ = say(printable(&line)),
        Ok(None) => {}
        Err(error) => failures.push(format!("cannot {step}: {error:#}")),
    };

    let recorded = switch.record(on, reason.unwrap_or_default()).await;
    let describe = |record: Option<_>| {
        record.map_or("There has been no bypass.".into(), |record| format!("The bypass was {record}."))
    };
    tell("record it", recorded.map(|record| Some(describe(record))));
    let verb = if on { "Suspended" } else { "Restored" };
    let changed = switch.suspend_admission(on).await;
    tell(
        "change the webhook and the policy",
        changed.map(|names| (!names.is_empty()).then(|| format!("{verb} {}.", names.join(" and ")))),
    );
    if on {
        let started = switch.start_scheduler().await.map(|is_installed| match is_installed {
            true => format!("The Deployment {namespace}/{SCHEDULER} places permit pods."),
            false => format!(
                "There is no PodTemplate {namespace}/{SCHEDULER}, so permit pods need a live scheduler agent."
            ),
        });
        tell("start the bypass scheduler", started.map(Some));
        tell(
            "free the gated pods",
            switch.free_pods().await.map(|pods| Some(format!("Freed {}.", count(pods, "gated pod")))),
        );
    } else {
        let stopped = switch.stop_scheduler().await;
        tell(
            "stop the bypass scheduler",
            stopped.map(|was_running| {
                was_running.then(|| format!("Deleted the Deployment {namespace}/{SCHEDULER}."))
            }),
        );
    }
    if switch.is_watched().await.is_ok_and(|is_watched| !is_watched) {
        note(format!(
            "note: no scheduler agent has run in the namespace {namespace}; if yours runs elsewhere, give --namespace"
        ));
    }
    if !failures.is_empty() {
        return Err(Failure { exit: Exit::Other, lines: failures });
    }
    say(match on {
        true => "No pod is held until `slipway bypass off`.",
        false => "Pods are held again. `slipway status` names those that ran unchecked.",
    })
}
