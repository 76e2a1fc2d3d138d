//! `slipway savings`.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};
use slipway_agent::kubernetes::Kube;
use slipway_autoscaler::census::{self, Census};
use slipway_core::config::{Config, Stamp};
use slipway_core::disruption::Obstacle;
use slipway_core::drain::Blocker;
use slipway_core::price::Price;
use slipway_core::spec::Kind;
use slipway_core::text::{count, list};
use slipway_sim::savings::{Report, estimate};

use super::files::Input;
use super::output::{note, print_value, say};
use super::table::{Overflow, table};
use crate::args::Format;
use crate::failure::{Exit, Failure, Result};

const HOURS_A_MONTH: f64 = 730.0;
/// Unless `-o wide` is given.
const SHOWN_MOVES: usize = 20;
const SHOWN_OBSTACLES: usize = 10;

pub async fn savings(input: Option<Input>, assume_role: Option<String>, format: Format) -> Result {
    let specs = specs(input)?;
    let kube = Kube::connect().await?;
    let options = slipway_aws::Options { assume_role, template_ttl: std::time::Duration::MAX };
    let cloud = slipway_aws::Aws::new(options).await.map_err(|why| Failure::new(Exit::Invalid, why))?;
    let Census { cluster, config, fleet, now, mut notes, .. } = census::take(&kube, &cloud, specs).await?;
    let report = tokio::task::spawn_blocking(move || estimate(cluster, &fleet, &config, now)).await;
    let report = report.map_err(anyhow::Error::from)?;
    notes.extend(limits(&report));
    if matches!(format, Format::Json | Format::Yaml) {
        return print_value(&to_json(&report, &notes), format);
    }
    for text in notes {
        note(format!("note: {text}"));
    }
    print_summary(&report)?;
    print_moves(&report, format)?;
    print_obstacles(&report.obstacles, format)
}

fn specs(input: Option<Input>) -> Result<Config> {
    let mut config = Config::default();
    let Some(input) = input else { return Ok(config) };
    input.check()?;
    let mut clusters = BTreeSet::new();
    for manifest in input.drafts.into_iter().filter_map(|draft| draft.manifest) {
        if matches!(manifest.key.kind, Kind::NodeGroup | Kind::Autoscaler) {
            config.put(manifest.key.kind, &manifest.key.name, &manifest.json, Stamp::default());
            clusters.insert(manifest.key.cluster);
        }
    }
    if clusters.len() > 1 {
        let clusters = list(&Vec::from_iter(clusters), 5);
        let why = format!("the specs are for the clusters {clusters}; give those of the kubeconfig's alone");
        return Err(Failure::new(Exit::Invalid, why));
    }
    Ok(config)
}

/// What keeps nodes, other than their pods.
fn limits(report: &Report) -> Vec<String> {
    let mut notes = Vec::new();
    for group in &report.groups {
        notes.extend(group.limit.as_ref().map(|limit| format!("{} {limit}", group.name)));
    }
    for node in report.left_alone.iter().take(SHOWN_OBSTACLES) {
        let price = node.price.unwrap_or_default();
        notes.push(format!("{}, at {price}, is left alone: {}", node.name, node.reason));
    }
    if report.left_alone.len() > SHOWN_OBSTACLES {
        notes.push(format!("in all, {} nodes are left alone", report.left_alone.len()));
    }
    notes
}

/// A sum that should be zero may be a hair below it and round to -0.0. Adding 0.0 drops that sign.
fn rounded(price: Price) -> f64 {
    slipway_agent::answers::rounded(price.per_hour)
}

fn shown(price: Price) -> String {
    super::rows::price(rounded(price), price.is_modelled())
}

fn remedy(blocker: &Blocker) -> String {
    let safe = r#"annotate it cluster-autoscaler.kubernetes.io/safe-to-evict: "true""#;
    match blocker {
        Blocker::Protected(annotation) => format!("remove the annotation {annotation}"),
        Blocker::NoController => format!("run it from a Deployment, or {safe}"),
        Blocker::MissingController(_) => "delete the pod, which nothing would replace".to_owned(),
        Blocker::CustomController(_) => {
            format!("set drain.skipNodesWithCustomControllerPods to false, or {safe}")
        }
        Blocker::TooFewReplicas { minimum, .. } => {
            format!("run {minimum} replicas, or lower drain.minReplicaCount")
        }
        Blocker::System => {
            "give it a PodDisruptionBudget, or set drain.skipNodesWithSystemPods to false".to_owned()
        }
        Blocker::LocalStorage(volume) => format!(
            "if that data can be lost, annotate it cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: {volume}"
        ),
        Blocker::ToleratesDrain => "narrow its tolerations to the taints that it needs".to_owned(),
        Blocker::Budget(budget) => {
            format!(
                "let {budget} allow one disruption, or set disruption.surge if it is a Deployment's only pod"
            )
        }
        Blocker::SeveralBudgets => "leave it one PodDisruptionBudget".to_owned(),
        Blocker::Gate(_) => "let its revision pass its checks".to_owned(),
    }
}

fn pod_names(obstacle: &Obstacle) -> Vec<String> {
    obstacle.pods.iter().map(ToString::to_string).collect()
}

fn to_json(report: &Report, notes: &[String]) -> Json {
    let groups = report.groups.iter().map(|group| {
        json!({
            "name": group.name,
            "autoScalingGroup": group.auto_scaling_group,
            "nodesNow": group.nodes_now,
            "nodesPossible": group.nodes_possible,
            "nowPerHour": rounded(group.now),
            "possiblePerHour": rounded(group.possible),
            "priceBasis": group.now.plus(group.possible).basis.as_str(),
        })
    });
    let blockers = report.obstacles.iter().map(|obstacle| {
        json!({
            "pods": pod_names(obstacle),
            "perHour": rounded(obstacle.saving),
            "priceBasis": obstacle.saving.basis.as_str(),
            "reason": obstacle.blocker.to_string(),
            "remedy": remedy(&obstacle.blocker),
        })
    });
    json!({
        "nowPerHour": rounded(report.now),
        "possiblePerHour": rounded(report.possible),
        "priceBasis": report.now.plus(report.possible).basis.as_str(),
        "evictions": report.evictions,
        "settled": report.has_settled,
        "groups": groups.collect::<Vec<_>>(),
        "moves": report.moves,
        "blockers": blockers.collect::<Vec<_>>(),
        "notes": notes,
    })
}

fn print_summary(report: &Report) -> Result {
    let (now, possible) = (rounded(report.now), rounded(report.possible));
    let is_modelled = report.now.plus(report.possible).is_modelled();
    let remark = if is_modelled { " (modelled)" } else { "" };
    say(format!("The groups cost {now:.3} USD an hour now, and could cost {possible:.3}{remark}."))?;
    if possible > now {
        say("That is more, since waiting pods or a group's minimum call for more nodes.")?;
    }
    if possible < now {
        let (percent, monthly) = (100.0 * (now - possible) / now, (now - possible) * HOURS_A_MONTH);
        say(format!(
            "That is {percent:.0}% less, or {monthly:.0} USD a month, for {}.",
            count(report.evictions, "eviction")
        ))?;
    }
    if !report.has_settled {
        say("The cluster is too large to be played to the end, so more may be possible.")?;
    }
    if is_modelled {
        say("Prices with a ~ are modelled.")?;
    }
    let mut rows = Vec::new();
    for group in &report.groups {
        let (before, after) = (group.nodes_now.to_string(), group.nodes_possible.to_string());
        rows.push(vec![group.name.clone(), before, after, shown(group.now), shown(group.possible)]);
    }
    print_section(&["GROUP", "NODES NOW", "POSSIBLE", "USD/H NOW", "POSSIBLE"], &rows, Overflow::Keep)
}

fn print_moves(report: &Report, format: Format) -> Result {
    let most = if format == Format::Wide { usize::MAX } else { SHOWN_MOVES };
    let mut rows: Vec<_> = (1..)
        .zip(&report.moves)
        .take(most)
        .map(|(number, text)| vec![format!("{number}"), text.clone()])
        .collect();
    if report.moves.len() > most {
        rows.push(vec![String::new(), format!("and {} more; -o wide shows all", report.moves.len() - most)]);
    }
    print_section(&["STEP", "MOVE"], &rows, Overflow::Wrap.unless_wide(format))
}

fn print_obstacles(obstacles: &[Obstacle], format: Format) -> Result {
    let most = if format == Format::Wide { usize::MAX } else { SHOWN_OBSTACLES };
    let mut rows = Vec::new();
    for obstacle in obstacles.iter().take(most) {
        let text = format!("{}; {}", obstacle.blocker, remedy(&obstacle.blocker));
        rows.push(vec![shown(obstacle.saving), list(&pod_names(obstacle), 1), text]);
    }
    print_section(
        &["USD/H BLOCKED", "PODS", "WHY, AND WHAT WOULD UNBLOCK IT"],
        &rows,
        Overflow::Wrap.unless_wide(format),
    )
}

/// A blank line and a table, or nothing if there are no rows.
fn print_section(header: &[&str], rows: &[Vec<String>], overflow: Overflow) -> Result {
    if rows.is_empty() {
        return Ok(());
    }
    say("")?;
    table(header, rows, overflow).into_iter().try_for_each(say)
}
