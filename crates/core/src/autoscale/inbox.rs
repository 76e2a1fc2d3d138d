//! The interruption queue's messages, and the lifecycle hooks that they announce.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Effect;
use super::cloud_view::CloudView;
use crate::cloud::{CloudError, Message};
use crate::decision::{Action, Alert, Decision, Event, EventObject, Subject};
use crate::fleet::{Fleet, Memory};
use crate::gate::Judge;
use crate::ids::{InstanceId, ScalingGroupName};
use crate::interruption::{Hook, Notice, read_message, take_notice};
use crate::text::count;
use crate::time::{Timestamp, Wake, after, elapsed};

/// A notice for an instance that is not ours stays on the queue for this long. It may be for another
/// cluster that shares the queue, or for an instance that AWS has not listed yet.
const FOREIGN_LIFE: Duration = Duration::from_secs(5 * 60);
/// More than this are left on the queue, and come again.
const MAX_WAITING: usize = 1000;
const HOOK_RETRY: Duration = Duration::from_secs(5);
const NOTE_LIFE: Duration = Duration::from_secs(15 * 60);

/// Lets the termination of an instance go on.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HookCompletion {
    pub group: ScalingGroupName,
    pub instance: InstanceId,
    pub hook: Hook,
}

struct Letter {
    notices: Vec<Notice>,
    receipt: String,
}

/// What comes of one read of the queue.
pub(super) struct Received {
    /// The receipts of the messages that can be deleted at once.
    pub deletable: Vec<String>,
    pub needs_step: bool,
}

struct Trouble {
    count: usize,
    last: String,
    until: Timestamp,
}

#[derive(Default)]
pub(super) struct Inbox {
    waiting: Vec<Letter>,
    error: Option<CloudError>,
    unreadable: Option<Trouble>,
    refused_hooks: Option<Trouble>,
    /// By instance, when its hook may be completed again. `None` while a call is under way.
    completing: BTreeMap<InstanceId, Option<Timestamp>>,
}

fn note_trouble(trouble: &mut Option<Trouble>, last: String, now: Timestamp) {
    let count = trouble.as_ref().map_or(0, |trouble| trouble.count) + 1;
    *trouble = Some(Trouble { count, last, until: after(now, NOTE_LIFE) });
}

impl Inbox {
    /// Keeps the messages that may be about our instances until the next step opens them.
    pub fn receive(
        &mut self,
        result: Result<Vec<Message>, CloudError>,
        cloud: &CloudView,
        now: Timestamp,
    ) -> Received {
        let had_error = std::mem::replace(&mut self.error, result.as_ref().err().cloned());
        let (mut done, mut is_news) = (Vec::new(), had_error != self.error);
        for Message { body, receipt } in result.unwrap_or_default() {
            let notices = read_message(&body, now).unwrap_or_else(|why| {
                note_trouble(&mut self.unreadable, why.to_string(), now);
                is_news = true;
                Vec::new()
            });
            let is_ours = |notice: &Notice| {
                cloud.groups().values().any(|group| group.instance(&notice.instance).is_some())
            };
            if notices.iter().any(is_ours) || (!notices.is_empty() && !cloud.has_seen_all()) {
                is_news = true;
                if self.waiting.len() < MAX_WAITING {
                    self.waiting.push(Letter { notices, receipt });
                }
            } else if notices.iter().all(|notice| elapsed(notice.at, now) >= FOREIGN_LIFE) {
                done.push(receipt);
            }
        }
        Received { deletable: done, needs_step: is_news }
    }

    /// Puts the notices in the memory. Returns what to record, and the receipts of the messages to delete
    /// once that is saved. One for a group in dry run is left for the autoscaler that is in charge.
    pub fn open(
        &mut self,
        cloud: &CloudView,
        judge: &Judge<'_>,
        memory: &mut Memory,
    ) -> (Vec<Decision>, Vec<String>) {
        let (mut decisions, mut receipts, settings) = (Vec::new(), Vec::new(), judge.config.settings());
        for Letter { notices, receipt } in std::mem::take(&mut self.waiting) {
            let mut is_for_others = false;
            for notice in &notices {
                let mut groups = cloud.groups().values();
                let found = groups.find_map(|group| Some((group, group.instance(&notice.instance)?)));
                let mut specs = judge.config.node_groups.values().map(|object| &object.spec);
                let spec =
                    found.and_then(|(group, _)| specs.find(|spec| spec.auto_scaling_group == group.name));
                let dry_run = spec.is_none_or(|spec| spec.is_dry_run(&settings));
                is_for_others |= dry_run && elapsed(notice.at, judge.now) < FOREIGN_LIFE;
                let Some((group, instance)) = found else { continue };
                let (node, memory) =
                    (judge.cluster.find_node(&instance.id), memory.entry(group.name.clone()).or_default());
                let Some(message) =
                    take_notice(memory, instance, node.map(|node| &**node), notice, judge.now)
                else {
                    continue;
                };
                let name = node.map_or_else(|| instance.id.as_str().into(), |node| node.name.clone());
                let mut decision = Decision::conclusion(Subject::Node(name), Action::Interrupt, &message)
                    .in_dry_run(dry_run);
                if !dry_run && let Some(node) = node {
                    let (object, reason) = (EventObject::Node(node.clone()), Action::Interrupt.to_string());
                    decision.events.push(Event { object, is_warning: true, reason, message });
                }
                decisions.push(decision);
            }
            if !is_for_others {
                receipts.push(receipt);
            }
        }
        (decisions, receipts)
    }

    /// A hook is completed once its node has gone, which is the last step of a drain.
    pub fn complete_hooks(&mut self, fleet: &Fleet, judge: &Judge<'_>, wake: &mut Wake) -> Vec<Effect> {
        self.completing.retain(|_, again| again.is_none_or(|again| !wake.reached(again, judge.now)));
        let mut effects = Vec::new();
        for group in fleet.groups.iter().filter(|group| group.is_live()) {
            for (id, hook) in
                group.memory.doomed.iter().filter_map(|(id, doom)| Some((id, doom.hook.as_ref()?)))
            {
                let instance = InstanceId::new(id);
                if judge.cluster.find_node(id).is_none() && !self.completing.contains_key(&instance) {
                    self.completing.insert(instance.clone(), None);
                    let group = ScalingGroupName::new(&group.cloud.name);
                    effects.push(Effect::CompleteHook(HookCompletion {
                        group,
                        instance,
                        hook: hook.clone(),
                    }));
                }
            }
        }
        effects
    }

    /// A hook that AWS refuses to complete has ended already, or will at its own time-out.
    pub fn hook_completed(
        &mut self,
        completion: HookCompletion,
        result: Result<(), CloudError>,
        memory: &mut Memory,
        now: Timestamp,
    ) {
        self.completing.insert(completion.instance.clone(), Some(after(now, HOOK_RETRY)));
        match result {
            Ok(()) => {}
            Err(CloudError::Refused(why)) => note_trouble(&mut self.refused_hooks, why, now),
            Err(CloudError::Throttled(_) | CloudError::Unknown(_)) => return,
        }
        let doomed = memory.get_mut(completion.group.as_str()).map(|group| &mut group.doomed);
        if let Some(doom) = doomed.and_then(|doomed| doomed.get_mut(completion.instance.as_str())) {
            doom.hook = None;
        }
    }

    pub fn alerts(&mut self, now: Timestamp, wake: &mut Wake) -> Vec<Alert> {
        let mut alerts = Vec::new();
        if let Some(error) = &self.error {
            alerts.push(Alert::new(Subject::Aws, format!("the interruption queue cannot be read: {error}")));
        }
        let troubles = [
            (&mut self.unreadable, "message", "on the interruption queue could not be read"),
            (&mut self.refused_hooks, "lifecycle action", "could not be completed"),
        ];
        for (trouble, noun, what) in troubles {
            trouble.take_if(|trouble| wake.reached(trouble.until, now));
            if let Some(Trouble { count: number, last, .. }) = trouble {
                let message = format!("{} {what}; the last: {last}", count(*number, noun));
                alerts.push(Alert { subject: Subject::Aws, message, advisory: true });
            }
        }
        alerts
    }
}
