//! Each listed thing as a row of a table and as a value for scripts.

macro_rules! cells {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

mod columns;
mod resources;

pub use columns::{Columns, columns, prose_columns};
pub use resources::resource;

use serde_json::{Value as Json, json};
use slipway_api::json::{to_full_json, word};
use slipway_api::pb;
use slipway_core::text::{count, list, short_node_name};

use super::output::age;
use crate::args::Format;

#[derive(Clone)]
pub struct Item {
    pub key: String,
    /// What must differ for a watch to print the item again.
    pub version: Json,
    pub value: Json,
    pub cells: Vec<String>,
}

impl Item {
    fn new(key: String, value: Json, cells: Vec<String>) -> Item {
        Item { key, version: value.clone(), value, cells }
    }

    pub fn deleted(mut self, columns: usize) -> Item {
        self.value["deleted"] = true.into();
        self.cells.truncate(columns - 1);
        self.cells.push("(deleted)".into());
        self
    }
}

pub fn runs(revision: &pb::Revision) -> Vec<Item> {
    let mut about = to_full_json(revision);
    if let Some(fields) = about.as_object_mut() {
        fields.remove("runs");
    }
    let item = |run: &pb::Run| {
        let mut value = to_full_json(run);
        value["revision"] = about.clone();
        let state = word("RunState", run.state);
        let role = word("RunRole", run.role);
        let since = age(run.finished_at.or(run.started_at).or(revision.created_at));
        let pb::Revision { namespace, workload, version, id, released_at, .. } = revision;
        Item::new(
            format!("{id}/{}", run.check),
            value,
            cells![
                namespace,
                workload,
                version,
                run.check,
                state,
                since,
                run.message,
                role,
                run.attempts,
                run.decided_by,
                age(*released_at),
                id
            ],
        )
    };
    revision.runs.iter().map(item).collect()
}

pub fn approval(approval: &pb::Approval) -> Item {
    let pb::Approval { namespace, workload, version, check, images, revision_id, decided_by, reason, .. } =
        approval;
    let state = match revision_id.is_empty() {
        true => format!("{}, not taken up by a pod", word("RunState", approval.state)),
        false => "Waiting".to_owned(),
    };
    let key = format!(
        "{}/{namespace}/{workload}/{version}/{check}/{revision_id}/{}",
        approval.cluster,
        images.join(",")
    );
    let since = age(approval.since);
    let cells = cells![
        approval.cluster,
        namespace,
        workload,
        version,
        check,
        state,
        since,
        list(images, 2),
        list(&approval.owners, 2),
        revision_id,
        decided_by,
        reason
    ];
    Item::new(key, to_full_json(approval), cells)
}

pub fn decision(decision: &pb::Decision) -> Item {
    let action = format!("{}{}", decision.action, if decision.dry_run { " (dry run)" } else { "" });
    let details: Vec<_> = decision.details.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let cells = cells![
        age(decision.last_at),
        decision.subject,
        action,
        decision.count,
        decision.reason,
        decision.agent().name(),
        decision.trace_id,
        details.join("; ")
    ];
    Item::new(format!("{}/{:?}", decision.subject, decision.first_at), to_full_json(decision), cells)
}

fn bar(share: f64) -> String {
    const CELLS: usize = 5;
    let full = ((share * CELLS as f64).round() as usize).min(CELLS);
    format!("{}{} {:.0}%", "█".repeat(full), "░".repeat(CELLS - full), share * 100.0)
}

/// A modelled price is marked with a tilde.
pub fn price(per_hour: f64, is_modelled: bool) -> String {
    format!("{}{per_hour:.3}", if is_modelled { "~" } else { "" })
}

pub fn node(node: &pb::NodeSummary, format: Format) -> Item {
    let canary = match node.canaries.values().min() {
        Some(true) => "healthy",
        Some(false) => "failing",
        None => "",
    };
    let cells = cells![
        if format == Format::Wide { &node.name } else { short_node_name(&node.name) },
        node.group,
        node.instance_type,
        node.zone,
        node.market,
        node.price_per_hour
            .map(|per_hour| price(per_hour, node.price_basis == "modelled"))
            .unwrap_or_default(),
        if node.allocatable.is_empty() { String::new() } else { bar(node.utilization) },
        age(node.created_at)
            + if node.aged { " aged" } else { "" }
            + if node.outdated.is_empty() { "" } else { " outdated" },
        canary,
        node.state,
        node.instance,
        node.reason
    ];
    Item::new(node.name.clone(), to_full_json(node), cells)
}

pub fn agent(agent: &pb::Agent) -> Item {
    let state = agent.state.clone().unwrap_or_default();
    let role = match (agent.connected, state.leader) {
        (false, _) => "disconnected",
        (true, true) => "leader",
        (true, false) => "standby",
    };
    let config = match (agent.behind, state.rejections.len()) {
        _ if agent.store_changed => "kept: the store has changed".to_owned(),
        (0, 0) => "current".to_owned(),
        (_, rejected @ 1..) => format!("rejects {}", count(rejected, "object")),
        (behind, 0) => format!("{behind} behind"),
    };
    let cells = cells![
        agent.r#type().name(),
        agent.instance,
        role,
        config,
        age(agent.last_seen),
        agent.version,
        state.store_revision
    ];
    Item {
        version: json!([role, config]),
        ..Item::new(format!("{}/{}", agent.r#type, agent.instance), to_full_json(agent), cells)
    }
}

pub fn cluster(cluster: &pb::Cluster) -> Item {
    Item::new(
        cluster.name.clone(),
        to_full_json(cluster),
        cells![cluster.name, cluster.store_revision, cluster.uid],
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_name_loses_its_domain_unless_the_table_is_wide() {
        let summary = pb::NodeSummary { name: "ip-10-0-0-1.ec2.internal".into(), ..Default::default() };
        assert_eq!(node(&summary, Format::Table).cells[0], "ip-10-0-0-1");
        assert_eq!(node(&summary, Format::Wide).cells[0], summary.name);
    }
}
