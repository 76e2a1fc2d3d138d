//! `slipway plan`: the planners, run on a copy of the config and of the memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use slipway_agent::{Request, View};
use slipway_api::pb::{self, Finding};
use slipway_core::cloud::ScalingGroup;
use slipway_core::config::Config;
use slipway_core::fleet::{Fleet, Memory, Pauses, Survey};
use slipway_core::gate::Judge;
use slipway_core::scale_down::{self, Stay};
use slipway_core::scale_up::{self, Demand};
use slipway_core::text::count;
use tonic::Status;

use crate::control::{Control, Done};

fn proposed(view: &View<'_>, resources: &[pb::Resource]) -> Result<Config, Status> {
    let mut config = view.desired.config.clone();
    for resource in resources {
        let manifest = resource
            .draft()
            .finish()
            .map_err(|problems| Status::invalid_argument(slipway_core::schema::describe(&problems)))?;
        config.put(manifest.key.kind, &manifest.key.name, &manifest.json, Default::default());
    }
    Ok(config)
}

impl Control {
    /// Answers beside the loop, since a proposed group may have to be looked up in AWS first.
    pub fn preview(&mut self, view: &View<'_>, live: &Fleet, resources: &[pb::Resource], request: Request) {
        let config = match proposed(view, resources) {
            Ok(config) => config,
            Err(status) => return request.reply(Err(status)),
        };
        let (agent, access, pauses) = (self.agent.clone(), self.cloud.access.clone(), self.pauses.clone());
        let (mut groups, memory) = (self.cloud.groups.clone(), self.memory.groups.clone());
        let cost_now =
            live.groups.iter().fold(0.0, |cost, group| cost + group.price * f64::from(group.size()));
        self.tasks.spawn(async move {
            let names = config.node_groups.values().map(|group| group.spec.auto_scaling_group.clone());
            let found = access
                .cloud
                .describe(&names.filter(|name| !groups.contains_key(name)).collect::<Vec<_>>())
                .await;
            request.reply(found.map_err(|error| Status::unavailable(error.to_string())).map(|found| {
                groups.extend(found.into_iter().map(|group| (group.name.clone(), Arc::new(group))));
                agent.view(|view| outline(view, &config, &groups, memory, &pauses, cost_now))
            }));
            Done::Nothing
        });
    }
}

fn outline(
    view: &View<'_>,
    config: &Config,
    cloud: &BTreeMap<String, Arc<ScalingGroup>>,
    mut memory: Memory,
    pauses: &Pauses,
    cost_now: f64,
) -> pb::Answer {
    let judge = Judge { config, ..view.judge };
    let fleet = Survey { config, cloud, cluster: view.cluster, pauses, now: view.now }.fleet(&mut memory);
    let up = scale_up::plan(
        view.cluster,
        &fleet,
        &Demand::gather(view.cluster, &fleet.settings, &judge, view.now),
        true,
        view.now,
    );
    let down = scale_down::plan(&fleet, &judge, &up.in_use());

    let missing =
        config.node_groups.iter().filter(|(_, group)| !cloud.contains_key(&group.spec.auto_scaling_group));
    let mut findings: Vec<_> = missing
        .map(|(name, _)| Finding::new(format!("nodegroup/{name}"), "its Auto Scaling group does not exist"))
        .collect();
    let (mut then, mut added, mut removed) = (0.0, 0, 0);
    for group in &fleet.groups {
        let growth = up.growth.get(&group.name);
        let (more, dry_run) = (
            growth.map_or(0, |growth| growth.zones.len()),
            if group.dry_run { ", if it were not in dry run" } else { "" },
        );
        findings.extend(growth.map(|growth| {
            Finding::new(format!("nodegroup/{}", group.name), format!("would {growth}{dry_run}"))
        }));
        let mut fewer = 0;
        for (member, node) in group.nodes() {
            let is_leaving = |stay: &&Stay| {
                down.unneeded.contains_key(&member.instance.id)
                    || matches!(stay, Stay::Removed(_) | Stay::Draining(..) | Stay::Retiring(..))
            };
            if let Some(stay) =
                down.stays.get(&node.name).filter(|stay| is_leaving(stay) && !up.reclaim.contains(&node.name))
            {
                findings.push(Finding::new(format!("node/{}", node.name), stay));
                fewer += 1;
            }
        }
        then += group.price * (group.size() as usize + more - fewer) as f64;
        (added, removed) = (added + more, removed + fewer);
    }
    for (unplaced, first) in
        up.unplaced.iter().filter_map(|unplaced| Some((unplaced, unplaced.pods.first()?))).take(100)
    {
        let reasons: Vec<_> = unplaced.reasons.iter().map(|(group, why)| format!("{group}: {why}")).collect();
        findings.push(Finding::new(
            format!("pod/{first}"),
            format!("no node for {} like it ({})", count(unplaced.pods.len(), "pod"), reasons.join("; ")),
        ));
    }
    let summary = format!(
        "The autoscaler would add {} and remove {removed}. The groups cost {cost_now:.2} an hour now, and would cost {then:.2}.",
        count(added, "node")
    );
    pb::Answer {
        state: if added + removed == 0 { "Settled" } else { "Changes" }.to_owned(),
        summary,
        findings,
        ..Default::default()
    }
}
