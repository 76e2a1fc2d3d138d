//! One reading of a cluster and its groups, for a command that has no server or agent. It changes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail};
use slipway_agent::kubernetes::Kube;
use slipway_core::autoscale::{Effect, Engine, Outcome, Poll, Snapshot};
use slipway_core::cloud::{Cloud, Look, ScalingGroup, TagFilter};
use slipway_core::cluster::Cluster;
use slipway_core::config::{Config, Object, Stamp};
use slipway_core::decision::Subject;
use slipway_core::fleet::{Fleet, Memory, Pauses};
use slipway_core::gate::{Judge, Scope};
use slipway_core::ids::ScalingGroupName;
use slipway_core::import::ListedGroup;
use slipway_core::spec::{AutoscalerSpec, Disruption, Kind};
use slipway_core::text::{count, quote};
use slipway_core::time::Timestamp;

use crate::inquiries;

/// An instance's market decides which prices are asked for, so the answers come in rounds.
const MAX_ROUNDS: usize = 20;

#[non_exhaustive]
pub struct Census {
    pub cluster: Cluster,
    /// The given specs, with a NodeGroup for each other group that was found.
    pub config: Config,
    pub fleet: Fleet,
    pub now: Timestamp,
    /// What was left out, or could not be read.
    pub notes: Vec<String>,
}

pub async fn take(kube: &Kube, cloud: &dyn Cloud, mut config: Config) -> anyhow::Result<Census> {
    let cluster = slipway_agent::listing::read_cluster(kube).await?;
    let mut notes = Vec::new();
    let groups = find_groups(&cluster, cloud, &config, &mut notes).await?;
    for group in &groups {
        add_node_group(&mut config, group);
    }
    for (name, object) in &config.node_groups {
        if groups.iter().all(|group| group.name != object.spec.auto_scaling_group) {
            bail!(
                "the NodeGroup {name} names {}, which is no Auto Scaling group in this region",
                quote(&object.spec.auto_scaling_group)
            );
        }
    }
    if groups.is_empty() && cluster.nodes.is_empty() {
        bail!("the cluster has no nodes; name its groups with -f");
    }
    if groups.is_empty() {
        bail!(
            "none of the cluster's {} is in an Auto Scaling group of this AWS account and region",
            count(cluster.nodes.len(), "node")
        );
    }
    let now = Timestamp::now();
    let fleet = survey(&cluster, cloud, &config, groups, now, &mut notes).await;
    let outside = cluster.nodes.len() - fleet.groups.iter().map(|group| group.nodes().count()).sum::<usize>();
    if outside > 0 {
        notes.push(format!(
            "the cost leaves out {} in no Auto Scaling group, which may still take pods",
            count(outside, "node")
        ));
    }
    Ok(Census { cluster, config, fleet, now, notes })
}

/// The groups of the specs and of the nodes, and the empty groups that are tagged as the same cluster's.
async fn find_groups(
    cluster: &Cluster,
    cloud: &dyn Cloud,
    config: &Config,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<ScalingGroup>> {
    let mut names: BTreeSet<String> = Poll::of(config).groups.iter().map(ToString::to_string).collect();
    let instances: Vec<String> = cluster.nodes.values().filter_map(|node| node.instance.clone()).collect();
    match cloud.groups_of(&instances).await {
        Ok(found) => names.extend(found),
        Err(error) if names.is_empty() => {
            return Err(error).context("cannot find the nodes' Auto Scaling groups");
        }
        Err(error) => notes.push(format!("only the groups of the specs are counted ({error})")),
    }
    let describe = async |names: Vec<String>| {
        cloud.describe(&names).await.context("cannot read the Auto Scaling groups")
    };
    let mut groups = describe(names.iter().cloned().collect()).await?;
    let tags: BTreeSet<TagFilter> = groups.iter().filter_map(cluster_tag).collect();
    let mut siblings = BTreeSet::new();
    for tag in &tags {
        let found = cloud.discover(tag).await.context("cannot list the cluster's other groups")?;
        siblings.extend(found.into_iter().map(|(name, _)| name).filter(|name| !names.contains(name)));
    }
    // One with instances and no node here is a control plane's, or broken.
    let siblings = describe(siblings.into_iter().collect()).await?;
    groups.extend(siblings.into_iter().filter(|group| group.live().next().is_none()));
    Ok(groups)
}

/// The tag by which EKS, kOps or Cluster Autoscaler knows the groups of one cluster.
fn cluster_tag(group: &ScalingGroup) -> Option<TagFilter> {
    let names_a_cluster = |(key, value): &(&String, &String)| {
        let is_owned = *value == "owned" && key.starts_with("k8s.io/cluster-autoscaler/");
        *key == "eks:cluster-name" || key.starts_with("kubernetes.io/cluster/") || is_owned
    };
    let (key, value) = group.tags.iter().find(names_a_cluster)?;
    Some(vec![(key.clone(), Some(value.clone()))])
}

/// Gives a group that no spec names a NodeGroup within its own bounds, as if an agent had discovered it.
fn add_node_group(config: &mut Config, group: &ScalingGroup) {
    if config.node_groups.values().any(|object| object.spec.auto_scaling_group == group.name) {
        return;
    }
    let listed = ListedGroup { name: group.name.clone(), min_size: 0, max_size: group.max };
    let mut name = listed.name();
    while config.node_groups.contains_key(&name) {
        name.push_str("-2");
    }
    config.put(
        Kind::NodeGroup,
        &name,
        &listed.spec(),
        Stamp { source: "discovery".to_owned(), ..Stamp::default() },
    );
}

/// An Engine in dry run says what else it wants to know of AWS, and only that is asked.
async fn survey(
    cluster: &Cluster,
    cloud: &dyn Cloud,
    config: &Config,
    groups: Vec<ScalingGroup>,
    now: Timestamp,
    notes: &mut Vec<String>,
) -> Fleet {
    let spec = AutoscalerSpec {
        dry_run: true,
        disruption: Disruption::default(),
        ..AutoscalerSpec::clone(&config.settings())
    };
    let config = &Config {
        autoscaler: Some(Object { spec: Arc::new(spec), stamp: Stamp::default() }),
        ..config.clone()
    };
    let look =
        |group: ScalingGroup| Look::new(ScalingGroupName::new(&group.name), Instant::now(), Some(group));
    let mut engine = Engine::new(Memory::new());
    engine.settle(
        Outcome::Polled { looks: groups.into_iter().map(look).collect(), failures: Vec::new() },
        config,
        now,
    );
    let mut rounds = 0;
    loop {
        let round = {
            let (scope, revisions, canaries) = (&Scope::default(), &Default::default(), &Default::default());
            let judge = Judge {
                scope,
                config,
                revisions,
                canaries,
                cluster,
                gating_since: None,
                bypassed: false,
                now,
            };
            engine.step(Snapshot::new(&judge, &Pauses::default(), true))
        };
        let mut is_complete = true;
        for effect in round.effects {
            if let Effect::Inquire(inquiry) = effect
                && let Ok(outcome) = inquiries::ask(cloud, inquiry).await
            {
                engine.settle(outcome, config, now);
                is_complete = false;
            }
        }
        rounds += 1;
        if is_complete || rounds == MAX_ROUNDS {
            let of_aws = round.alerts.into_iter().filter(|alert| alert.subject == Subject::Aws);
            notes.extend(of_aws.map(|alert| format!("AWS {}", alert.message)));
            for group in &round.plans.fleet.groups {
                if let Err(why) = &group.cloud.launch {
                    notes.push(format!("no node of {} can be bought: {why}", group.name));
                }
            }
            return round.plans.fleet;
        }
    }
}
