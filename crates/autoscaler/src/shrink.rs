//! Carries out a scale-down plan, and keeps the drains under way in step with the config.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use slipway_agent::kubernetes::NodeEdit;
use slipway_agent::{Subject, View, decision};
use slipway_api::pb;
use slipway_api::trace::Span;
use slipway_core::cluster::Node;
use slipway_core::drain::{Reason, Record, node_protection};
use slipway_core::fleet::{Group, HandsOff, taints};
use slipway_core::scale_down::Stay;
use slipway_core::taint::Taint;
use slipway_core::time::Timestamp;
use tokio::sync::watch;

use crate::control::{Control, Done, Plans};
use crate::drain::{Drain, Ending, Outcome};
use crate::registration::possible_nodes;

/// After a taint is written, the index is given this long to show it before it is written again.
const MARK_PAUSE: Duration = Duration::from_millis(300);

impl Control {
    pub fn shrink(&mut self, view: &View<'_>, plans: &Plans) {
        let Plans { fleet, down, .. } = plans;
        for memory in self.memory.groups.values_mut() {
            memory
                .instances
                .iter_mut()
                .for_each(|(id, sighting)| sighting.unneeded_since = down.unneeded.get(id).copied());
        }
        self.supervise(view, plans);
        let group = |name: &str| fleet.groups.iter().find(|group| group.name == name);
        for (node, stay) in down
            .stays
            .iter()
            .filter(|(_, stay)| {
                matches!(stay, Stay::Blocked(..) | Stay::NoPlace(_) | Stay::Unneeded(_) | Stay::Protected(_))
            })
            .take(200)
        {
            self.agent.decide(decision(format!("node/{node}"), "Keep", stay));
        }

        // A drain that the index does not show yet is missing from this plan's budgets and limits.
        let may_begin = self.agent.has_fresh_view() && self.save_error.is_none();
        let is_current = may_begin
            && self.marking.is_empty()
            && self
                .drains
                .keys()
                .all(|name| view.cluster.nodes.get(name).is_none_or(|node| Record::of(node).is_some()));
        for removal in down.removals.iter().filter(|_| is_current) {
            let dry_run = group(&removal.record.group).is_none_or(|group| group.dry_run);
            self.agent.decide(pb::Decision {
                dry_run,
                ..decision(format!("node/{}", removal.node.name), "Drain", &removal.record.reason)
            });
            if !dry_run {
                self.start_drain(view, &removal.node, Some(removal.record.clone()));
            }
        }
        for (group, node) in down
            .retirements
            .iter()
            .filter(|_| is_current)
            .filter_map(|(name, node)| Some((group(name)?, node)))
        {
            self.agent.decide(pb::Decision {
                dry_run: group.dry_run,
                ..decision(
                    format!("node/{}", node.name),
                    "Retire",
                    "its group has more headroom than it needs",
                )
            });
            if let Some(policy) = group.spec.headroom.as_ref().filter(|_| !group.dry_run) {
                self.memory.groups.entry(group.cloud.name.clone()).or_default().retired_at = Some(view.now);
                self.mark(node, Some(taints::stamped(taints::RETIRING, policy.taint_effect, view.now)));
            }
        }
        for (group, instance) in down
            .strays
            .iter()
            .filter(|_| may_begin)
            .filter_map(|(name, instance)| Some((group(name)?, instance)))
        {
            let why = format!("the instance {instance} was launched for us and never registered");
            self.agent.decide(pb::Decision {
                dry_run: group.dry_run,
                ..decision(format!("nodegroup/{}", group.name), "Terminate", why)
            });
            if !group.dry_run {
                self.reap(group, instance, view.now);
            }
        }
    }

    /// Resumes the drains that an earlier leader began, and stops those that an operator wants stopped.
    /// This needs nothing from AWS.
    pub fn resume_drains(&mut self, view: &View<'_>) {
        for (node, record) in view
            .cluster
            .nodes
            .values()
            .filter(|node| !node.deleting)
            .filter_map(|node| Some((node, Record::of(node)?)))
        {
            self.start_drain(view, node, None);
            let protection = node_protection(node).map(|annotation| Stay::Protected(annotation).to_string());
            if let Some((why, drain)) = self
                .pauses
                .covers(&record.group)
                .then(|| HandsOff::Paused.to_string())
                .or(protection)
                .or(record.objection(&view.desired.config).map(str::to_owned))
                .zip(self.drains.get(&node.name))
            {
                drain.send_replace(Some(why));
            }
        }
    }

    /// Calls off the drains and retirements that are no longer wanted.
    fn supervise(&mut self, view: &View<'_>, plans: &Plans) {
        let is_live = |group: &&Group| !group.dry_run && group.hands_off.is_none();
        let in_headroom_group: HashSet<&str> =
            (plans.fleet.groups.iter().filter(is_live).filter(|group| group.spec.headroom.is_some()))
                .flat_map(|group| group.cloud.instances.iter().map(|instance| instance.id.as_str()))
                .collect();
        for node in view.cluster.nodes.values() {
            let is_reclaimed = plans.up.reclaim.contains(&node.name);
            if node.taint(taints::RETIRING).is_some()
                && (is_reclaimed
                    || !node.instance.as_deref().is_some_and(|id| in_headroom_group.contains(id)))
            {
                self.agent.decide(decision(
                    format!("node/{}", node.name),
                    "Reclaim",
                    if is_reclaimed { "demand has returned" } else { "no headroom policy is acting on it" },
                ));
                self.mark(node, None);
            }
            let is_allowed = |record: &Record| record.objection(&view.desired.config).is_none();
            let Some(record) = Record::of(node).filter(is_allowed) else { continue };
            let is_needed =
                is_reclaimed || (record.may_be_reclaimed() && plans.up.wanted.contains(&node.name));
            let why_not =
                match plans.fleet.groups.iter().find(|group| group.cloud.name == record.auto_scaling_group) {
                    None => Some("its Auto Scaling group has gone".to_owned()),
                    Some(group)
                        if record.reason == Reason::AboveMaxSize && group.size() <= group.spec.max_size =>
                    {
                        Some("its group is within maxSize".to_owned())
                    }
                    Some(group) => group
                        .hands_off
                        .as_ref()
                        .map(ToString::to_string)
                        .or(is_needed.then(|| "new pods need the node".to_owned())),
                };
            if let Some((why, drain)) = why_not.zip(self.drains.get(&node.name)) {
                drain.send_replace(Some(why));
            }
        }
    }

    /// Starts a drain with `record`, or without one resumes the drain that the node shows.
    pub fn start_drain(&mut self, view: &View<'_>, node: &Arc<Node>, record: Option<Record>) {
        if self.drains.contains_key(&node.name) {
            return;
        }
        let (abort, aborted) = watch::channel(None);
        self.drains.insert(node.name.clone(), abort);
        let judged = view
            .cluster
            .pods
            .values()
            .filter(|pod| pod.node.as_ref() == Some(&node.name))
            .map(|pod| pod.uid.clone())
            .collect();
        let drain = Drain {
            agent: self.agent.clone(),
            access: self.cloud.access.clone(),
            node: node.clone(),
            judged,
            aborted,
            span: Span::new("drain", None),
        };
        // Its record is on the Node, so it need not wait for the memory to be saved.
        self.tasks.spawn(async move { Done::Drained(drain.run(record).await) });
    }

    pub fn drained(&mut self, Outcome { node, record, ending, span }: Outcome, now: Timestamp) {
        self.drains.remove(&node.name);
        let Some(record) = record else { return };
        let memory = self.memory.groups.entry(record.auto_scaling_group).or_default();
        memory.instances.entry(record.instance).and_modify(|sighting| {
            (sighting.unneeded_since, sighting.leaving) = (None, matches!(ending, Ending::Removed(_)))
        });
        let (action, is_failure, message) = match ending {
            Ending::Removed(look) => {
                memory.shrank_at = Some(now);
                self.cloud.take(*look);
                ("ScaleDown", false, format!("removed, because {}", record.reason))
            }
            Ending::CalledOff(why) => ("DrainUndone", false, why),
            Ending::Failed(why) => {
                memory.drain_failed_at = Some(now);
                ("ScaleDownFailed", true, why)
            }
        };
        self.agent.event(Subject::node(&node), is_failure, action, &message);
        let span = span.failed(is_failure.then_some(&message));
        self.agent.record_span(decision(format!("node/{}", node.name), action, message), span);
    }

    /// Sets the retirement taint, or lifts it.
    fn mark(&mut self, node: &Arc<Node>, taint: Option<Taint>) {
        if !self.marking.insert(node.name.clone()) {
            return;
        }
        let (agent, node, is_lifting) = (self.agent.clone(), node.clone(), taint.is_none());
        let write = async move {
            let edit = |live: &Node| {
                let Some(taint) = &taint else {
                    return Ok(NodeEdit { remove_taints: vec![taints::RETIRING], ..Default::default() });
                };
                if let Some(annotation) = node_protection(live) {
                    anyhow::bail!("the node is protected by {annotation}");
                }
                Ok(NodeEdit { add_taint: Some(taint.clone()), ..Default::default() })
            };
            if let Err(error) = async {
                agent.confirm_lease().await?;
                agent.kube.edit_node(&node, edit).await
            }
            .await
            {
                tracing::warn!(node = %node.name, "cannot change the node's taints: {error:#}");
            }
            tokio::time::sleep(MARK_PAUSE).await;
            Done::Marked(node.name.clone())
        };
        if is_lifting {
            self.tasks.spawn(write);
        } else {
            self.queued.push(Box::pin(write));
        }
    }

    fn reap(&mut self, group: &Group, instance: &str, now: Timestamp) {
        let memory = self.memory.groups.entry(group.cloud.name.clone()).or_default();
        memory.reaped_at = Some(now);
        memory.instances.entry(instance.to_owned()).and_modify(|sighting| sighting.leaving = true);

        let node_group = group.name.clone();
        let (agent, access, name, instance) =
            (self.agent.clone(), self.cloud.access.clone(), group.cloud.name.clone(), instance.to_owned());
        self.queued.push(Box::pin(async move {
            let _turn = access.lock(&name).await;
            let found = access.look(&name).await.found;
            let weight = found
                .as_ref()
                .and_then(|group| group.live().find(|live| live.id == instance))
                .map(|live| live.weight);
            let known = agent.view(|view| view.cluster.nodes.clone());
            // The plan has weighed the Nodes without a provider id that it knew of.
            let is_news = |node: &Node| !node.anonymous || !known.contains_key(&node.name);
            let nodes = possible_nodes(&agent, &instance).await;
            let is_unregistered = nodes.as_ref().is_ok_and(|nodes| !nodes.iter().any(is_news));
            if nodes.is_ok() && !is_unregistered {
                let why = format!("the instance {instance} has registered after all");
                agent.decide(decision(format!("nodegroup/{node_group}"), "Keep", why));
            }
            if let Some((group, weight)) = found.zip(weight)
                && is_unregistered
                && crate::pause::current(&agent).await.is_ok_and(|pauses| !pauses.covers(&node_group))
                && agent.confirm_lease().await.is_ok()
                && let Err(error) =
                    access.cloud.terminate(&instance, group.desired >= group.min + weight).await
            {
                tracing::warn!(instance, "cannot terminate: {error}");
            }
            Done::Looked(access.look(&name).await)
        }));
    }
}
