//! Follows a fleet's instances from the request until they are in their group, and labels their nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Engine;
use crate::autoscale::attachments::Destination;
use crate::autoscale::node_writes::Purpose;
use crate::autoscale::sweeps::Pace;
use crate::autoscale::{Abandon, Abandoning, Effect, FleetLaunch, Plans, Snapshot};
use crate::cloud::{ATTACH_TAG, CloudError, FleetReply, LAUNCH_TAG, Life, TaggedInstance};
use crate::config::Config;
use crate::decision::{Action, Alert, Decision, Subject};
use crate::fleet::GroupMemory;
use crate::node_change::NodeChange;
use crate::offering::{Scope, Setbacks, Unattached, quota_class};
use crate::text::{count, list};
use crate::time::{Timestamp, Wake, after, elapsed};

/// EC2 lists a new instance within this time. One that it does not list after that has gone.
const LISTED_WITHIN: Duration = Duration::from_secs(5 * 60);

/// The name of the NodeGroup that has this Auto Scaling group.
fn node_group_of<'c>(config: &'c Config, scaling_group: &str) -> Option<&'c String> {
    let mut groups = config.node_groups.iter();
    groups.find(|(_, object)| object.spec.auto_scaling_group == scaling_group).map(|(name, _)| name)
}

fn subject_of(config: &Config, scaling_group: &str) -> Subject {
    node_group_of(config, scaling_group).map_or(Subject::Autoscaler, |name| Subject::group(name))
}

/// Stops following an unattached instance. The known size is forgotten too, so that the change which is
/// about to show is not taken for somebody else's.
fn let_go(memory: &mut GroupMemory, instance: &str) -> Option<Unattached> {
    let launched = memory.unattached.remove(instance)?;
    memory.desired = None;
    Some(launched)
}

impl Engine {
    /// Comes before the plans, and drops from the memory what has come to an end.
    pub(super) fn review_launches(&mut self, now: Timestamp) {
        self.orders.review(&mut self.memory, self.sweeps.swept_at(), now);
        let mut attached = Vec::new();
        for (name, memory) in self.memory.iter_mut().filter(|(_, memory)| !memory.unattached.is_empty()) {
            let Some(group) = self.cloud.groups().get(name) else { continue };
            for instance in &group.instances {
                if let_go(memory, &instance.id).is_some() {
                    attached.push(instance.id.clone());
                }
            }
        }
        if !attached.is_empty() {
            self.effects.push(Effect::Untag(attached));
        }
        self.attachments.forget_others(&self.memory);
    }

    /// What has been launched is attached whatever has become of its NodeGroup, and during a pause.
    pub(super) fn tend_launches(
        &mut self,
        plans: &Plans,
        snapshot: Snapshot<'_>,
        wake: &mut Wake,
    ) -> Vec<Alert> {
        let (judge, now) = (snapshot.judge, snapshot.judge.now);
        self.effects.extend(self.orders.replay(&plans.fleet, self.sweeps.swept_at(), now));
        let fleets = plans.fleet.groups.iter().filter(|group| group.is_fleet() && !group.dry_run);
        let mut groups: BTreeSet<String> = fleets.map(|group| group.cloud.name.clone()).collect();
        let (mut pace, mut alerts) = (Pace::Idle, Vec::new());
        for (name, memory) in self.memory.iter_mut().filter(|(_, memory)| memory.is_launching()) {
            groups.insert(name.clone());
            let node_group = node_group_of(judge.config, name);
            let cluster = snapshot.is_fresh.then_some(judge.cluster);
            self.effects.extend(self.attachments.next(
                &Destination { name, node_group, memory, cluster },
                now,
                wake,
            ));

            let ids = || memory.unattached.keys();
            let is_urgent = self.orders.are_in_doubt() || ids().any(|id| !self.attachments.has_started(id));
            pace = if is_urgent || matches!(pace, Pace::Urgent) { Pace::Urgent } else { Pace::Watchful };
            let refused: Vec<_> =
                ids().filter_map(|id| Some((id, self.attachments.trouble(id, now)?))).collect();
            if let Some((_, why)) = refused.first() {
                let ids = list(&Vec::from_iter(refused.iter().map(|(id, _)| id)), 3);
                let message = format!("cannot attach {ids} to {name}, and keeps any that has a Node: {why}");
                alerts.push(Alert::new(subject_of(judge.config, name), message));
                let reason = format!("an instance cannot be attached: {why}");
                memory.back_off(reason, &plans.fleet.settings.scale_up, now);
            }
        }
        self.effects.extend(self.sweeps.begin(groups, pace, now, wake));
        if matches!(pace, Pace::Urgent)
            && let Some(error) = self.sweeps.error()
        {
            alerts.push(Alert::new(
                Subject::Aws,
                format!("does not list the instances that are to be attached: {error}"),
            ));
        }
        self.label_nodes(plans, now);
        alerts
    }

    fn label_nodes(&mut self, plans: &Plans, now: Timestamp) {
        for group in plans.fleet.groups.iter().filter(|group| group.is_fleet() && group.is_live()) {
            for (member, node) in group.nodes() {
                let labels = group.missing_labels(member, node);
                if !labels.is_empty() && self.node_writes.begin(&node.name, Purpose::Label, now) {
                    self.effects
                        .push(Effect::EditNode { node: node.clone(), change: NodeChange::Label(labels) });
                }
            }
        }
    }

    pub(super) fn launched(
        &mut self,
        launch: &FleetLaunch,
        result: Result<FleetReply, CloudError>,
        config: &Config,
        now: Timestamp,
    ) {
        let (token, selection) = (&launch.request.token, &launch.request.selection);
        let reply = match result {
            Ok(reply) => reply,
            Err(CloudError::Refused(why)) => FleetReply::refusal(&why),
            Err(CloudError::Throttled(_) | CloudError::Unknown(_)) => return self.orders.lose(token, now),
        };
        let Some(memory) = self.memory.get_mut(launch.group.as_str()) else { return };
        let Some(order) = memory.orders.extract_if(.., |order| order.request.token == *token).next() else {
            return;
        };
        memory.desired = None;
        let settings = &config.settings().scale_up;
        for (id, instance_type) in reply.instances.iter().filter(|(id, _)| !order.found.contains(*id)) {
            let (zone, market) = (selection.zone.clone(), selection.market);
            memory.unattached.insert(
                id.clone(),
                Unattached { instance_type: instance_type.clone(), zone, market, since: now },
            );
        }
        let quota = Setbacks { memory, settings, now }.take_reply(&order, &reply);
        if let Some(why) = quota {
            let scope = Scope::of_quota(selection.market, quota_class(selection.planned_type()));
            self.share_quota(scope, &why, settings, now);
        }
        if !reply.instances.is_empty() {
            self.effects.extend(self.orders.announce(token).map(Effect::from));
        }
        if reply.instances.len() < order.request.count as usize {
            let why =
                reply.errors.first().map_or_else(|| "it gave no reason".to_owned(), ToString::to_string);
            let reason = format!(
                "AWS launched {} of {} ({} {} in {}): {why}",
                reply.instances.len(),
                count(order.request.count as usize, "instance"),
                selection.market.as_str(),
                list(&selection.types, 3),
                selection.zone
            );
            self.record(Decision::act(
                Subject::NodeGroup(launch.node_group.clone()),
                Action::BackOff,
                reason,
            ));
        }
    }

    pub(super) fn swept(
        &mut self,
        result: Result<Vec<TaggedInstance>, CloudError>,
        config: &Config,
        now: Timestamp,
    ) {
        let Some(sweep) = self.sweeps.end(result.as_ref().err(), now) else { return };
        let mut attached = Vec::new();
        for name in &sweep.groups {
            let Some(memory) = self.memory.get_mut(name) else { continue };
            let instances = match &result {
                Ok(instances) => instances,
                Err(CloudError::Refused(why)) => {
                    memory.stock.listing_error = Some(why.clone());
                    continue;
                }
                Err(CloudError::Throttled(_) | CloudError::Unknown(_)) => continue,
            };
            memory.stock.listing_error = None;
            let own: Vec<_> = instances.iter().filter(|it| it.tags.get(ATTACH_TAG) == Some(name)).collect();
            let is_unlisted = |(id, launched): &(&String, &Unattached)| {
                sweep.began >= after(launched.since, LISTED_WITHIN) && own.iter().all(|it| it.id != **id)
            };
            let gone: Vec<String> =
                memory.unattached.iter().filter(is_unlisted).map(|(id, _)| id.clone()).collect();
            for id in gone {
                let_go(memory, &id);
            }
            for instance in own {
                self.note_tagged(name, instance, &mut attached, config, now);
            }
        }
        if !attached.is_empty() {
            self.effects.push(Effect::Untag(attached));
        }
    }

    fn note_tagged(
        &mut self,
        group: &str,
        instance: &TaggedInstance,
        attached: &mut Vec<String>,
        config: &Config,
        now: Timestamp,
    ) {
        let TaggedInstance { id, instance_type, zone, market, life, tags } = instance;
        let memory = self.memory.entry(group.to_owned()).or_default();
        let order = memory.orders.iter_mut().find(|order| tags.get(LAUNCH_TAG) == Some(&order.request.token));
        let is_ordered = order.is_some();
        if let Some(order) = order {
            order.found.insert(id.clone());
            self.effects.extend(self.orders.announce(&order.request.token).map(Effect::from));
        }
        let is_in_group = self.cloud.groups().get(group).is_some_and(|group| group.instance(id).is_some());
        match life {
            Life::Ended(why) => {
                let was_awaited = let_go(memory, id).is_some_and(|it| elapsed(it.since, now) < LISTED_WITHIN);
                if (was_awaited || is_ordered) && !is_in_group {
                    let reason = format!("{id} ended before it was attached: {why}");
                    Setbacks { memory, settings: &config.settings().scale_up, now }.give_up(*market, reason);
                }
            }
            Life::Pending | Life::Started if is_in_group => attached.push(id.clone()),
            Life::Pending | Life::Started => {
                let (instance_type, zone) = (instance_type.clone(), zone.clone());
                let is_stray = !is_ordered && !memory.unattached.contains_key(id);
                memory.unattached.entry(id.clone()).or_insert(Unattached {
                    instance_type,
                    zone,
                    market: *market,
                    since: now,
                });
                if *life == Life::Started {
                    self.attachments.note_start(id);
                }
                if is_stray {
                    let why = format!("the instance {id} was launched for {group} and is not in it");
                    self.record(Decision::act(subject_of(config, group), Action::Attach, why));
                }
            }
        }
    }

    pub(super) fn abandoned(
        &mut self,
        abandon: &Abandon,
        verdict: Option<Abandoning>,
        config: &Config,
        now: Timestamp,
    ) {
        self.attachments.abandoned(abandon, now);
        let (group, id) = (abandon.group.as_str(), abandon.instance.as_str());
        match verdict {
            Some(Abandoning::Terminate) => {
                let_go(self.memory_of(group), id);
                let why = format!("the instance {id} has no Node and cannot be attached: {}", abandon.reason);
                self.record(Decision::act(subject_of(config, group), Action::Terminate, why));
            }
            Some(Abandoning::IsInAGroup) => {
                let_go(self.memory_of(group), id);
                self.effects.push(Effect::Untag(vec![id.to_owned()]));
            }
            Some(Abandoning::Keep) | None => {}
        }
    }
}
