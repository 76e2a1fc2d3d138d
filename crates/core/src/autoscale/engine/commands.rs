//! What an operator asks of the Engine between two steps.

use super::{Engine, Round};
use crate::autoscale::answers::{Inspection, explain_instance};
use crate::autoscale::inquiries::Inquiries;
use crate::autoscale::{Answer, Plans, Preview, Refusal};
use crate::decision::{Action, Decision, Subject};
use crate::drain::Record;
use crate::gate::Judge;
use crate::time::Timestamp;

impl Engine {
    pub fn preview(&self, plans: &Plans) -> Preview {
        Preview {
            groups: self.cloud.groups().clone(),
            memory: self.memory.clone(),
            hindsight: self.hindsight(),
            inquiries: Inquiries::default(),
            cost_now: plans.fleet.cost(),
        }
    }

    /// Drops what the NodeGroup's nodes have taught, and all that holds it back. The round's wake is moved
    /// to now, so that the next step plans without them and saves that.
    pub fn forget(
        &mut self,
        name: &str,
        author: &str,
        round: &mut Round,
        now: Timestamp,
    ) -> Result<Answer, Refusal> {
        let group = round.plans.group(name).ok_or_else(|| Refusal::NoSuchGroup(name.to_owned()))?;
        self.memory_of(&group.cloud.name).forget();
        self.refusals.forget_group(name);
        self.mover.hurry();
        let why = format!("{author} had its learned shape and its back-off dropped");
        round.effects.push(Decision::act(Subject::group(name), Action::Forget, why).into());
        round.wake.at(now);
        Ok(Answer::new(
            "Forgotten",
            format!("{name} starts afresh: its learned shape and its back-off are dropped."),
        ))
    }

    pub fn explain_node(&self, node: &str, plans: &Plans, judge: &Judge<'_>) -> Result<Answer, Refusal> {
        match Inspection::new(node, plans, judge) {
            Ok(found) => Ok(found.explain(plans, &self.drains)),
            Err(refusal) => explain_instance(node, plans).ok_or(refusal),
        }
    }

    /// The same procedure as any drain, without the wait or the search for other places. Its effects are
    /// added to the round's.
    pub fn request_drain(
        &mut self,
        node: &str,
        author: &str,
        dry_run: bool,
        round: &mut Round,
        judge: &Judge<'_>,
    ) -> Result<Answer, Refusal> {
        let found = Inspection::new(node, &round.plans, judge)?;
        let node = &*found.node.name;
        if self.drains.contains(node) || Record::of(found.node).is_some() {
            return Ok(found.explain(&round.plans, &self.drains));
        }
        let (group, record) = found.request(author, &round.plans, &self.drains, judge)?;
        if let Some(stay) = found.obstacle(group) {
            return Ok(found.blocked(stay));
        }
        let afterwards =
            if record.decrement { "" } else { " Its group is at its minimum, so AWS will replace it." };
        if dry_run {
            return Ok(found.answer("Drainable", format!("{node} can be drained.{afterwards}")));
        }
        if group.dry_run {
            return Ok(found.blocked("its group is in dry run"));
        }
        if let Some(why) = self.saver.trouble() {
            return Ok(found.blocked(format!("the autoscaler {why}")));
        }
        round
            .effects
            .push(Decision::conclusion(Subject::node(found.node), Action::Drain, &record.reason).into());
        round.effects.push(self.drains.begin(found.node, record, None, judge));
        Ok(found.answer("Draining", format!("{node} is being drained.{afterwards}")))
    }
}
