//! Turns the plan for growth into requests, and what AWS makes of those into memory.

use super::Engine;
use crate::autoscale::resize::may_withdraw;
use crate::autoscale::{Effect, Plans, Resize, growth};
use crate::cloud::{CloudError, LaunchFailure, Look, Market};
use crate::config::Config;
use crate::decision::{Action, Decision, Subject};
use crate::fleet::Group;
use crate::gate::Judge;
use crate::ids::ScalingGroupName;
use crate::node_change::NodeChange;
use crate::offering::{Scope, Setbacks, quota_class};
use crate::scale_up::Growth;
use crate::spec::ScaleUp;
use crate::time::{Timestamp, Wake};

/// One step records why this many kinds of pod get no node.
const MAX_UNPLACED: usize = 100;

impl Engine {
    pub(super) fn grow(&mut self, plans: &Plans, judge: &Judge<'_>, wake: &mut Wake) {
        for group in plans.fleet.groups.iter().filter(|group| group.is_live()) {
            // The size that a launch has led to is not known well enough to be set.
            let must_wait = !group.is_fleet() && group.memory.is_launching();
            if must_wait || self.cloud.is_resizing(&group.cloud.name) {
                continue;
            }
            match plans.up.growth.get(&group.name).filter(|growth| !growth.now().is_empty()) {
                Some(growth) => self.request(plans, group, growth, judge, wake),
                None if group.is_fleet() => {}
                None => self.withdraw(group),
            }
        }
        let unplaced = plans.shadow.as_ref().unwrap_or(&plans.up).unplaced.iter().take(MAX_UNPLACED);
        self.effects.extend(unplaced.filter_map(growth::no_scale_up).map(Effect::from));
    }

    fn request(&mut self, plans: &Plans, group: &Group, growth: &Growth, judge: &Judge<'_>, wake: &mut Wake) {
        let (units, now) = (growth.now().len() as u32 * group.cloud.unit(), judge.now);
        let to = group.units() + units;
        if !group.is_fleet() && self.resizes.may_be_above(group, to, now, wake) {
            return;
        }
        let (decision, request) = growth::scale_up(&plans.fleet, group, growth, judge);
        let memory = self.memory.entry(group.cloud.name.clone()).or_default();
        if !growth.causes.is_empty() {
            memory.grew_for_demand_at = Some(now);
        }
        memory.requests.push((units, request));
        if !group.is_fleet() {
            memory.request(units, to, growth.now(), now);
            return self.resize(group, to, decision);
        }
        memory.request(units, to, &[], now);
        let selections = &growth.selections[..growth.now().len()];
        for launch in self.orders.place(group, selections, decision, memory, now) {
            self.saver.hold(launch);
        }
    }

    fn withdraw(&mut self, group: &Group) {
        let memory = self.memory_of(&group.cloud.name);
        if memory.failing && memory.owed > 0 && may_withdraw(&group.cloud) {
            let floor = group.cloud.live_units().max(group.cloud.min);
            let to = group.cloud.desired.saturating_sub(memory.owed).max(floor);
            memory.desired = Some(to);
            let why = format!("AWS cannot deliver, so the desired capacity goes back to {to}");
            self.resize(group, to, Decision::act(Subject::group(&group.name), Action::Withdraw, why));
        }
    }

    fn resize(&mut self, group: &Group, to: u32, announcement: Decision) {
        self.cloud.begin_resize(&group.cloud, to);
        self.saver.hold(Effect::Resize(self.resizes.begin(group, to, announcement)));
    }

    /// Follows each node that was launched for a trace until it is Ready.
    pub(super) fn trace_boots(&mut self, plans: &Plans, judge: &Judge<'_>) {
        for group in &plans.fleet.groups {
            for (member, node) in group.nodes() {
                let Some(request) = &member.sighting.request else { continue };
                if !node.ready {
                    continue;
                }
                self.memory_of(&group.cloud.name).booted(&member.instance.id);
                self.record(growth::boot(group, &member.instance, node, request));
                if !judge.config.canaries.is_empty() {
                    let change = NodeChange::Trace(request.traces.clone());
                    self.saver.hold(Effect::EditNode { node: node.clone(), change });
                }
            }
        }
    }

    pub(super) fn launch_failed(
        &mut self,
        group: &ScalingGroupName,
        failure: &LaunchFailure,
        config: &Config,
        now: Timestamp,
    ) {
        let Some(cloud) = self.cloud.groups().get(group.as_str()).cloned() else { return };
        let settings = &config.settings().scale_up;
        let memory = self.memory_of(group.as_str());
        if memory.stock.assortment.is_some() {
            // AWS has failed to replace an instance from the template, which says nothing of other types.
            memory.failing = true;
        } else {
            memory.activity_failed(&failure.message, &cloud.zones, settings, now);
        }
        if failure.is_spot_quota() {
            let first_type = cloud.launch.iter().flat_map(|launch| &launch.types).next();
            let class = quota_class(first_type.map_or("", |machine| &machine.name));
            let why = format!("{group} has run into the quota for Spot instances");
            self.share_quota(Scope::of_quota(Market::Spot, class), &why, settings, now);
        }
    }

    /// A quota is the account's, so each other group would only fail in its turn.
    pub(super) fn share_quota(&mut self, quota: Scope, why: &str, settings: &ScaleUp, now: Timestamp) {
        for group in self.cloud.groups().values() {
            let memory = self.memory.entry(group.name.clone()).or_default();
            let market = group.launch.as_ref().ok().and_then(|launch| launch.market);
            if memory.stock.assortment.is_some() {
                Setbacks { memory, settings, now }.bar_for_fault(quota.clone(), why.to_owned());
            } else if market == Some(Market::Spot) && quota.market == market {
                memory.back_off(why.to_owned(), settings, now);
            }
        }
    }

    pub(super) fn resized(
        &mut self,
        resize: &Resize,
        look: Look,
        error: Option<CloudError>,
        config: &Config,
        now: Timestamp,
    ) {
        if !matches!(error, Some(CloudError::Refused(_) | CloudError::Throttled(_))) {
            self.resizes.may_have_set(resize, now);
        }
        let Some(error) = error else {
            self.cloud.resized(look);
            self.effects.extend(self.resizes.succeeded(&resize.group).map(Effect::from));
            return;
        };
        self.resizes.failed(&resize.group);
        let desired = self.cloud.resize_failed(look);
        let memory = self.memory_of(resize.group.as_str());
        memory.resize_failed(desired, resize.from.saturating_sub(resize.to));
        if let CloudError::Refused(why) = error {
            memory.owed = 0;
            memory.back_off(why, &config.settings().scale_up, now);
        }
    }
}
