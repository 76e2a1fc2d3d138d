//! Operators' requests, answered from the plan that was just made.

use std::sync::Arc;

use slipway_agent::{Request, View, decision};
use slipway_api::pb::{self, Finding, agent_request, question::Question};
use slipway_core::cluster::Node;
use slipway_core::drain::{Fate, Reason, Record, Rules, node_protection};
use slipway_core::fleet::{Stage, taints};
use slipway_core::scale_down::{self, Stay};
use tonic::Status;

use crate::control::{Control, Plans};

fn answer(state: &str, summary: String, findings: Vec<Finding>) -> Result<pb::Answer, Status> {
    Ok(pb::Answer { state: state.to_owned(), summary, findings, ..Default::default() })
}

fn find<'v>(view: &View<'v>, name: &str) -> Result<&'v Arc<Node>, Status> {
    view.cluster.nodes.get(name).ok_or_else(|| Status::not_found(format!("there is no node {name}")))
}

/// Each pod of the node with its fate, in name order.
fn fates(view: &View<'_>, plans: &Plans, node: &Node) -> Vec<(String, Fate)> {
    let rules = Rules::new(&plans.fleet.settings, &view.judge);
    let pods = view.cluster.pods.values().filter(|pod| pod.node.as_ref() == Some(&node.name));
    let mut fates: Vec<_> = pods.map(|pod| (pod.to_string(), rules.fate(pod))).collect();
    fates.sort_by(|a, b| a.0.cmp(&b.0));
    fates
}

fn findings(fates: Vec<(String, Fate)>) -> Vec<Finding> {
    fates.into_iter().map(|(pod, fate)| Finding::new(format!("pod/{pod}"), fate)).collect()
}

impl Control {
    pub fn answer(&mut self, view: &View<'_>, plans: &Plans, request: Request) {
        let reply = match &request.body.clone() {
            Some(agent_request::Request::Question(pb::Question { question: Some(Question::Plan(plan)) })) => {
                return self.preview(view, &plans.fleet, &plan.resources, request);
            }
            Some(agent_request::Request::Question(pb::Question {
                question: Some(Question::ExplainNode(node)),
            })) => self.explain_node(view, plans, &node.name),
            Some(agent_request::Request::Question(pb::Question {
                question: Some(Question::ExplainPod(pod)),
            })) => explain_pod(view, plans, pod),
            Some(agent_request::Request::Drain(drain)) => {
                self.drain_on_request(view, plans, drain, &request.author)
            }
            _ => return request.decline(),
        };
        request.reply(reply);
    }

    fn explain_node(&self, view: &View<'_>, plans: &Plans, name: &str) -> Result<pb::Answer, Status> {
        let node = find(view, name)?;
        let pods = findings(fates(view, plans, node));
        match plans.down.stays.get(name) {
            Some(stay @ (Stay::Draining(..) | Stay::Removed(_))) if self.drains.contains_key(name) => {
                answer("Draining", format!("{name}: {stay}."), pods)
            }
            _ if self.drains.contains_key(name) => {
                answer("Draining", format!("{name}: it is being drained."), pods)
            }
            Some(Stay::Removed(reason)) => {
                answer("Stays", format!("{name} would go, because {reason}."), pods)
            }
            Some(stay) => answer("Stays", format!("{name} stays: {stay}."), pods),
            None => answer("Unmanaged", format!("{name} stays: it is in no NodeGroup."), Vec::new()),
        }
    }

    /// The same procedure as any drain, without the wait or the search for other places.
    fn drain_on_request(
        &mut self,
        view: &View<'_>,
        plans: &Plans,
        request: &pb::DrainNodeRequest,
        author: &str,
    ) -> Result<pb::Answer, Status> {
        let node = find(view, &request.node)?;
        if self.drains.contains_key(&node.name) || Record::of(node).is_some() {
            return self.explain_node(view, plans, &request.node);
        }
        let mut members = plans
            .fleet
            .groups
            .iter()
            .flat_map(|group| group.members.iter().map(move |member| (group, member)));
        let found = members.find(|(_, member)| node.instance.as_ref() == Some(&member.instance.id));
        let (group, member) =
            found.ok_or_else(|| Status::failed_precondition(format!("{} is in no NodeGroup", node.name)))?;
        let fates = fates(view, plans, node);
        let blocked = fates.iter().find_map(|(pod, fate)| {
            if let Fate::Block(blocker) = fate {
                Some(Stay::Blocked(pod.clone(), blocker.clone()))
            } else {
                None
            }
        });
        let obstacle = (group.hands_off.clone().map(Stay::HandsOff))
            .or(node_protection(node).map(Stay::Protected))
            .or(node.taint(taints::DRAINING).map(|_| Stay::OthersTaint))
            .or(group.cloud.is_suspended("Terminate").then_some(Stay::Suspended))
            .or(blocked);
        if let Some(why) = obstacle
            .map(|stay| stay.to_string())
            .or((group.dry_run && !request.dry_run).then(|| "its group is in dry run".to_owned()))
        {
            return answer("Blocked", format!("{} cannot be drained: {why}.", node.name), findings(fates));
        }
        let leaving = group.count(Stage::Draining) + 1;
        let decrement = group.size() >= group.spec.min_size + leaving
            && group.cloud.desired >= group.cloud.min + leaving * member.instance.weight;
        let afterwards = if decrement { "" } else { " Its group is at its minimum, so AWS will replace it." };
        if request.dry_run {
            return answer(
                "Drainable",
                format!("{} can be drained.{afterwards}", node.name),
                findings(fates),
            );
        }
        if let Some(why) = &self.save_error {
            return answer(
                "Blocked",
                format!("{} cannot be drained: the autoscaler {why}.", node.name),
                findings(fates),
            );
        }
        let record =
            scale_down::record(group, member, Reason::Requested(author.to_owned()), decrement, view.now);
        self.agent.decide(decision(format!("node/{}", node.name), "Drain", &record.reason));
        self.start_drain(view, node, Some(record));
        answer("Draining", format!("{} is being drained.{afterwards}", node.name), findings(fates))
    }
}

fn explain_pod(view: &View<'_>, plans: &Plans, named: &pb::ExplainPod) -> Result<pb::Answer, Status> {
    let pod = view.pod(named)?;
    let is_it = |other: &Arc<slipway_core::cluster::Pod>| other.uid == pod.uid;
    if let Some(unplaced) = plans.up.unplaced.iter().find(|unplaced| unplaced.pods.iter().any(is_it)) {
        let reasons =
            unplaced.reasons.iter().map(|(group, why)| Finding::new(format!("nodegroup/{group}"), why));
        return answer("NoNode", "No node or group can take the pod.".into(), reasons.collect());
    }
    let growing = plans.up.growth.iter().find(|(_, growth)| growth.pods.iter().any(is_it));
    match (plans.up.expected.get(&pod.uid), growing) {
        (Some(node), _) => answer("Expected", format!("There is room for the pod on {node}, or will be once that has started."), Vec::new()),
        (_, Some((group, growth))) if growth.later > 0 => answer("Expected", format!("A node of the group {group} is planned for the pod, now or in a later wave."), Vec::new()),
        (_, Some((group, _))) => answer("Expected", format!("A node of the group {group} is being requested for the pod."), Vec::new()),
        _ if pod.node.is_some() => answer("Placed", String::new(), Vec::new()),
        _ => answer("NoDemand", "The pod calls for no new node: it has room, is held past pre-warming, has another gate, or is below the priority cut-off.".into(), Vec::new()),
    }
}
