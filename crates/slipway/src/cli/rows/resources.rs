//! The row of a spec, with what its agent reports of it.

use slipway_api::convert;
use slipway_api::json::word;
use slipway_api::pb::{self, status::Detail};
use slipway_core::spec::{
    AutoscalerSpec, CanarySpec, CheckKind, CheckSpec, GateSpec, NodeGroupSpec, NotifierSpec, Spec,
};
use slipway_core::text::{count, list, shorten};
use slipway_core::time::show;

use super::{Item, price};
use crate::args::Listed;
use crate::cli::output::{age, manifest};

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
