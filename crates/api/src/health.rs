//! What needs attention in a cluster. The server judges by this for `slipway status`, the console and
//! Notifiers, and the CLI does so itself only for a server that is too old to.

use slipway_core::spec::Kind;
use slipway_core::text::count;

use crate::json::word;
use crate::pb::{self, AgentType, status::Detail};

/// `untaken_verdicts` counts those that no pod has taken up. The count of approvals is left at zero.
pub fn judge(
    agents: Vec<pb::Agent>,
    resources: &[pb::Resource],
    untaken_verdicts: usize,
) -> pb::GetHealthResponse {
    let mut alerts = alerts(&agents, resources);
    if untaken_verdicts > 0 {
        let verdicts = count(untaken_verdicts, "verdict");
        let message = format!("no pod has taken up {verdicts}; see `slipway get approvals`");
        // A verdict may rightly come before its rollout.
        alerts.push(pb::Alert { advisory: true, ..pb::Alert::new("approvals", message) });
    }
    let leaders = || connected(&agents).map(|(_, state)| state).filter(|state| state.leader);
    let held_pods = leaders().find_map(|state| state.held_pods);
    let bill = leaders().find_map(|state| state.bill.clone());
    let healthy = alerts.iter().all(|alert| alert.advisory);
    pb::GetHealthResponse { healthy, alerts, agents, held_pods, bill, approvals: 0 }
}

/// The alerts first, and then the notes.
pub fn alerts(agents: &[pb::Agent], resources: &[pb::Resource]) -> Vec<pb::Alert> {
    let mut alerts = Vec::new();
    if agents.is_empty() && resources.is_empty() {
        alerts.push(pb::Alert::new("cluster", "has no objects and no agents; check --cluster"));
    }
    alerts.extend(absences(agents, resources));
    alerts.extend(of_agents(agents));
    alerts.extend(of_notifiers(resources));
    alerts.sort_by(|a, b| (a.advisory, &a.subject, &a.message).cmp(&(b.advisory, &b.subject, &b.message)));
    alerts.dedup();
    alerts
}

impl pb::Agent {
    pub fn leads(&self) -> bool {
        self.connected && self.state.as_ref().is_some_and(|state| state.leader)
    }
}

fn connected(agents: &[pb::Agent]) -> impl Iterator<Item = (AgentType, &pb::AgentState)> {
    agents
        .iter()
        .filter(|agent| agent.connected)
        .filter_map(|agent| Some((agent.r#type(), agent.state.as_ref()?)))
}

/// Of the agents that have work and no leader.
pub fn absences(agents: &[pb::Agent], resources: &[pb::Resource]) -> Vec<pb::Alert> {
    let mut alerts = Vec::new();
    for (agent_type, kinds) in [
        (AgentType::Scheduler, [Kind::Gate, Kind::Check].as_slice()),
        (AgentType::Autoscaler, &[Kind::NodeGroup]),
        (AgentType::Canary, &[Kind::Canary]),
    ] {
        let is_stored = |kind: &&Kind| resources.iter().any(|resource| resource.kind() == (**kind).into());
        let has_leader = connected(agents).any(|(own_type, state)| own_type == agent_type && state.leader);
        if let Some(kind) = kinds.iter().find(is_stored)
            && !has_leader
        {
            let message = format!("has no connected leader, and there is a {kind} for it");
            alerts.push(pb::Alert::new(format!("agent/{}", agent_type.name()), message));
        }
    }
    alerts
}

/// What the connected agents say themselves.
pub fn of_agents(agents: &[pb::Agent]) -> Vec<pb::Alert> {
    let mut alerts = Vec::new();
    for (agent_type, state) in connected(agents) {
        for pb::Rejection { kind, name, resource_version, reason } in &state.rejections {
            let message = format!(
                "version {resource_version} is rejected by the {} agent: {reason}",
                agent_type.name()
            );
            alerts.push(pb::Alert::new(format!("{}/{name}", word("Kind", *kind).to_lowercase()), message));
        }
        alerts.extend(state.alerts.iter().cloned());
    }
    alerts
}

pub fn of_notifiers(resources: &[pb::Resource]) -> Vec<pb::Alert> {
    let mut alerts = Vec::new();
    for resource in resources {
        let Some(Detail::Notifier(status)) =
            resource.status.as_ref().and_then(|status| status.detail.as_ref())
        else {
            continue;
        };
        let subject = format!("notifier/{}", resource.meta().name);
        if !status.failure.is_empty() {
            let waiting = count(status.waiting as usize, "message");
            alerts.push(pb::Alert::new(&subject, format!("cannot deliver {waiting}: {}", status.failure)));
        }
        if status.dropped > 0 {
            let message =
                format!("has given up {}: {}", count(status.dropped as usize, "message"), status.drop_reason);
            alerts.push(pb::Alert { advisory: true, ..pb::Alert::new(subject, message) });
        }
    }
    alerts
}
