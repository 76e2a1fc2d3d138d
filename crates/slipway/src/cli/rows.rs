//! Each listed thing as a row of a table and as a value for scripts.

use serde_json::{Value as Json, json};
use slipway_api::convert;
use slipway_api::json::{to_full_json, word};
use slipway_api::pb::{self, status::Detail};
use slipway_core::spec::{
    AutoscalerSpec, CanarySpec, CheckKind, CheckSpec, GateSpec, NodeGroupSpec, NotifierSpec, Spec,
};
use slipway_core::text::{count, list, shorten};
use slipway_core::time::show;

use super::output::{age, manifest};
use crate::args::{Format, Listed};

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

pub struct Columns {
    pub all: &'static [&'static str],
    /// How many of them are shown without `-o wide`.
    pub narrow: usize,
}

pub fn columns(what: Listed) -> Columns {
    let (all, narrow): (&[&str], _) = match what {
        Listed::Nodegroups => (
            &[
                "NAME",
                "MIN",
                "MAX",
                "DESIRED",
                "READY",
                "STARTING",
                "DRAINING",
                "STATE",
                "AUTO SCALING GROUP",
                "TYPE",
                "MARKET",
                "USD/H",
                "SOURCE",
            ],
            8,
        ),
        Listed::Autoscalers => (&["NAME", "DRY RUN", "EXPANDERS", "UNNEEDED TIME", "PREWARM"], 5),
        Listed::Checks => (&["NAME", "TYPE", "INTERVAL", "TIMEOUT", "AFTER", "TARGET"], 5),
        Listed::Gates => (
            &["NAME", "MODE", "NAMESPACES", "CHECKS", "HELD", "UNCHECKED", "UNENFORCED IN", "UNCHECKED PODS"],
            7,
        ),
        Listed::Canaries => (
            &[
                "NAME",
                "NAMESPACE",
                "EXPECTED",
                "READY",
                "FAILING",
                "UNCOVERED",
                "PROBLEM",
                "FAILING NODES",
                "UNCOVERED NODES",
            ],
            7,
        ),
        Listed::Notifiers => (&["NAME", "FORMAT", "EVENTS", "WAITING", "DELIVERED", "PROBLEM", "TARGET"], 6),
        Listed::All => (&["KIND", "NAME", "VERSION", "CHANGED", "BY", "SOURCE"], 5),
        Listed::Nodes => (
            &[
                "NAME", "GROUP", "TYPE", "ZONE", "MARKET", "USD/H", "REQUESTS", "AGE", "CANARY", "STAYS",
                "INSTANCE", "REASON",
            ],
            10,
        ),
        Listed::Runs => (
            &[
                "NAMESPACE",
                "WORKLOAD",
                "VERSION",
                "CHECK",
                "STATE",
                "AGE",
                "MESSAGE",
                "ROLE",
                "ATTEMPTS",
                "DECIDED BY",
                "RELEASED",
                "REVISION",
            ],
            7,
        ),
        Listed::Approvals => (
            &[
                "CLUSTER",
                "NAMESPACE",
                "WORKLOAD",
                "VERSION",
                "CHECK",
                "STATE",
                "AGE",
                "IMAGES",
                "OWNERS",
                "REVISION",
                "DECIDED BY",
                "REASON",
            ],
            10,
        ),
        Listed::Decisions => {
            (&["AGE", "SUBJECT", "ACTION", "COUNT", "REASON", "AGENT", "TRACE", "DETAILS"], 5)
        }
        Listed::Agents => (&["TYPE", "INSTANCE", "ROLE", "CONFIG", "SEEN", "VERSION", "REVISION"], 5),
        Listed::Clusters => (&["NAME", "REVISION", "UID"], 3),
    };
    Columns { all, narrow }
}

/// The columns that may be cut short, because no command takes their text.
pub fn prose_columns(what: Listed) -> &'static [&'static str] {
    match what {
        Listed::Nodegroups => &["STATE"],
        Listed::Checks => &["AFTER"],
        Listed::Gates => &["NAMESPACES", "CHECKS", "UNENFORCED IN"],
        Listed::Canaries => &["PROBLEM"],
        Listed::Notifiers => &["EVENTS", "PROBLEM"],
        Listed::Nodes => &["GROUP"],
        Listed::Runs => &["MESSAGE"],
        Listed::Approvals => &["IMAGES", "OWNERS"],
        Listed::Decisions => &["REASON"],
        Listed::Autoscalers | Listed::All | Listed::Agents | Listed::Clusters => &[],
    }
}

macro_rules! cells {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

fn target(check: &CheckSpec) -> String {
    match check.kind() {
        Some(CheckKind::Http(http)) => http.url.clone(),
        Some(CheckKind::Grpc(grpc)) => grpc.address.clone(),
        Some(CheckKind::Prometheus(query)) => format!("{} {}", shorten(&query.query, 80), query.condition),
        Some(CheckKind::External(external)) => external.approvers.join(","),
        Some(CheckKind::Window(window)) => window.time_zone.clone(),
        Some(CheckKind::Canary(canary)) => canary.name.clone(),
        Some(CheckKind::Promoted(from)) => format!("{} in {}", show(from.soak), from.cluster),
        _ => String::new(),
    }
}

/// What has been reported of an object. A stale report counts as none.
struct Reported {
    detail: Option<Detail>,
    /// Why there is no detail, if there is none.
    silence: &'static str,
}

impl Reported {
    fn of(resource: &pb::Resource) -> Reported {
        match &resource.status {
            Some(status) if status.stale => Reported { detail: None, silence: "its agent has gone silent" },
            status => Reported {
                detail: status.as_ref().and_then(|status| status.detail.clone()),
                silence: "no agent has reported",
            },
        }
    }

    /// Without a report the cell is empty, since a 0 would be taken for a fact.
    fn number(&self, count: u32) -> String {
        if self.detail.is_some() { count.to_string() } else { String::new() }
    }
}

/// A row with the columns of `what`.
pub fn resource(resource: &pb::Resource, what: Listed) -> Item {
    let (meta, kind) = (resource.meta(), word("Kind", resource.kind));
    let cells = if what == Listed::All {
        cells![kind, meta.name, meta.resource_version(), age(meta.updated_at), meta.updated_by, meta.source]
    } else {
        cells_by_kind(resource)
    };
    Item::new(format!("{kind}/{}", meta.name), manifest(resource), cells)
}

fn cells_by_kind(resource: &pb::Resource) -> Vec<String> {
    let (meta, reported) = (resource.meta(), Reported::of(resource));
    match convert::kind(resource.kind).and_then(|kind| Spec::from_json(kind, &resource.json()).ok()) {
        None => cells![meta.name, "(needs a later slipway)"],
        Some(Spec::NodeGroup(spec)) => node_group_cells(meta, &spec, &reported),
        Some(Spec::Autoscaler(spec)) => autoscaler_cells(meta, &spec),
        Some(Spec::Check(spec)) => check_cells(meta, &spec),
        Some(Spec::Gate(spec)) => gate_cells(meta, &spec, &reported),
        Some(Spec::Notifier(spec)) => notifier_cells(meta, &spec, &reported),
        Some(Spec::Canary(spec)) => canary_cells(meta, &spec, &reported),
    }
}

fn node_group_cells(meta: &pb::Metadata, spec: &NodeGroupSpec, reported: &Reported) -> Vec<String> {
    let status = match reported.detail.clone() {
        Some(Detail::NodeGroup(status)) => status,
        _ => pb::NodeGroupStatus { message: reported.silence.into(), ..Default::default() },
    };
    let state = format!("{}{}", if status.dry_run { "dry run: " } else { "" }, status.message);
    let types = match &status.fleet {
        Some(fleet) => format!("fleet of {}", count(fleet.instance_types as usize, "type")),
        None => status.shapes.first().map(|shape| list(&shape.instance_types, 3)).unwrap_or_default(),
    };
    let price = match spec.fleet {
        Some(_) => String::new(),
        None => price(spec.price_per_hour.unwrap_or(status.price_per_hour), status.price_basis == "modelled"),
    };
    cells![
        meta.name,
        spec.min_size,
        spec.max_size,
        reported.number(status.desired),
        reported.number(status.ready),
        reported.number(status.starting),
        reported.number(status.draining),
        state,
        spec.auto_scaling_group,
        types,
        status.market,
        price,
        meta.source
    ]
}

fn autoscaler_cells(meta: &pb::Metadata, spec: &AutoscalerSpec) -> Vec<String> {
    let mut expanders: Vec<_> = spec.scale_up.expanders.iter().map(|expander| expander.as_str()).collect();
    if expanders.is_empty() {
        expanders.push("lowest-cost");
    }
    cells![
        meta.name,
        spec.dry_run,
        expanders.join(","),
        show(spec.scale_down.unneeded_time),
        count(spec.prewarm.max_nodes as usize, "node")
    ]
}

fn check_cells(meta: &pb::Metadata, spec: &CheckSpec) -> Vec<String> {
    cells![
        meta.name,
        spec.type_name(),
        show(spec.interval),
        spec.run_limit().map(show).unwrap_or_default(),
        spec.after.join(","),
        target(spec)
    ]
}

fn gate_cells(meta: &pb::Metadata, spec: &GateSpec, reported: &Reported) -> Vec<String> {
    let status = match reported.detail.clone() {
        Some(Detail::Gate(status)) => status,
        _ => Default::default(),
    };
    let namespaces = match (spec.namespaces.is_empty(), spec.namespace_selector.is_empty()) {
        (true, true) => "(all)".to_owned(),
        (true, false) => "(by label)".to_owned(),
        (false, true) => spec.namespaces.join(","),
        (false, false) => format!("{} (by label)", spec.namespaces.join(",")),
    };
    cells![
        meta.name,
        spec.mode,
        namespaces,
        spec.checks.join(","),
        reported.number(status.held_pods),
        reported.number(status.unchecked_pods),
        status.unenforced_namespaces.join(","),
        status.unchecked_pod_names.join(",")
    ]
}

fn notifier_cells(meta: &pb::Metadata, spec: &NotifierSpec, reported: &Reported) -> Vec<String> {
    let status = match reported.detail.clone() {
        Some(Detail::Notifier(status)) => status,
        _ => Default::default(),
    };
    let events: Vec<_> = spec.events.iter().map(|event| event.as_str()).collect();
    let secret = spec.url_from_secret.as_ref().map(|name| format!("the secret {name}"));
    cells![
        meta.name,
        spec.format,
        if events.is_empty() { "(all)".to_owned() } else { events.join(",") },
        status.waiting,
        age(status.delivered_at),
        if status.failure.is_empty() { status.drop_reason } else { status.failure },
        spec.url.clone().or(secret).unwrap_or_default()
    ]
}

fn canary_cells(meta: &pb::Metadata, spec: &CanarySpec, reported: &Reported) -> Vec<String> {
    let status = match reported.detail.clone() {
        Some(Detail::Canary(status)) => status,
        _ => pb::CanaryStatus { problem: reported.silence.into(), ..Default::default() },
    };
    let notes = |notes: &[pb::NodeNote]| {
        notes.iter().map(|note| format!("{} ({})", note.node, note.cause)).collect::<Vec<_>>().join(", ")
    };
    let problem = if status.problem.is_empty() { &status.url_failure } else { &status.problem };
    cells![
        meta.name,
        spec.namespace,
        reported.number(status.expected),
        reported.number(status.ready),
        reported.number(status.failing),
        reported.number(status.uncovered),
        problem,
        notes(&status.failing_nodes),
        notes(&status.uncovered_nodes)
    ]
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

/// Up to its first dot, which is enough for `explain` and `drain`.
pub fn short_name(node: &str) -> &str {
    node.split('.').next().unwrap_or(node)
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
        if format == Format::Wide { &node.name } else { short_name(&node.name) },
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
