//! `slipway pause` and `resume`.

use slipway_agent::kubernetes::Kube;
use slipway_agent::shelf;
use slipway_api::pb::{AgentType, Kind};
use slipway_autoscaler::pause;
use slipway_core::text::{list, quote};

use super::output::{note, say};
use crate::args::{DEFAULT_NAMESPACE, Pause, Position};
use crate::failure::{Exit, Failure, Result};

/// A pause that is put where no agent looks would seem to have worked, so none is put there on a guess.
async fn find_namespace(kube: &Kube) -> Result<String> {
    let homes = match shelf::homes(kube, AgentType::Autoscaler).await {
        // The caller may lack the right to search every namespace, and still be able to read this one.
        Err(_) if shelf::has_run(kube, AgentType::Autoscaler, DEFAULT_NAMESPACE).await? => {
            vec![DEFAULT_NAMESPACE.into()]
        }
        homes => {
            homes.map_err(|error| error.context("cannot find the autoscaler agent; give --namespace"))?
        }
    };
    match homes.as_slice() {
        [only] => Ok(only.clone()),
        [] => Err(Failure::new(
            Exit::NotFound,
            "no autoscaler agent has run in this cluster; to pause one before it starts, give --namespace",
        )),
        _ => Err(Failure::new(
            Exit::Conflict,
            format!("autoscaler agents have run in {}; give --namespace", homes.join(" and ")),
        )),
    }
}

pub async fn set_pause(Pause { group, namespace }: Pause, position: Position) -> Result {
    let paused = position == Position::On;
    let kube = Kube::connect().await?;
    let namespace = match namespace {
        Some(given) => given,
        None => find_namespace(&kube).await?,
    };
    let pauses = pause::set(&kube, &namespace, group.as_deref(), paused).await?;
    if paused
        && let Some(group) = &group
        && let Some(known) =
            shelf::kept_names(&kube, AgentType::Autoscaler, &namespace, Kind::NodeGroup).await
        && !known.contains(group)
    {
        // It is paused all the same, since what the agent kept may be a moment behind.
        let known = list(&Vec::from_iter(known), 20);
        note(format!(
            "warning: the autoscaler knows no NodeGroup {}, so this stops nothing yet; it knows: {known}",
            quote(group)
        ));
    }
    if !shelf::has_run(&kube, AgentType::Autoscaler, &namespace).await? {
        note(format!("note: no autoscaler agent has run in the namespace {namespace}, so none may see this"));
    }
    let groups = Vec::from_iter(pauses.groups).join(", ");
    say(match (pauses.all, groups.is_empty()) {
        (true, _) => "The autoscaler is paused for every group.".to_owned(),
        (false, true) => "Nothing is paused.".to_owned(),
        (false, false) => format!("The autoscaler is paused for {groups}."),
    })
}
