//! Starts and stops the pods that are bound, and collects those whose Node has gone.

use std::time::Duration;

use slipway_core::cluster::{Name, Phase, Pod};
use slipway_core::time::{Timestamp, after};

use super::api::{Api, Change};
use super::controllers::{Controllers, app_of};
use crate::agenda::Agenda;
use crate::fault::Outage;
use crate::world::env::Env;
use crate::world::machines::Machines;

/// How soon a kubelet that is down is looked at again.
const RETRY: Duration = Duration::from_secs(10);
const GARBAGE_COLLECTION: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
enum Duty {
    Start,
    Finish,
    Stop,
}

#[derive(Default)]
pub struct Kubelets {
    duties: Agenda<(Name, Duty)>,
}

impl Kubelets {
    pub fn next_due(&self) -> Option<Timestamp> {
        self.duties.next_due()
    }

    pub fn observe(&mut self, change: &Change, api: &Api, controllers: &Controllers, now: Timestamp) {
        match change {
            Change::Pod { old, new: Some(pod) } if pod.node.is_some() => {
                self.plan(old.as_deref(), pod, controllers, now);
            }
            Change::Node { old: Some(node), new: None } => {
                for pod in api.pods().values().filter(|pod| pod.node.as_ref() == Some(&node.name)) {
                    self.duties.add(after(now, GARBAGE_COLLECTION), (pod.uid.clone(), Duty::Stop));
                }
            }
            Change::Pod { .. } | Change::Node { .. } | Change::Controller { .. } | Change::Budget { .. } => {}
        }
    }

    fn plan(&mut self, old: Option<&Pod>, pod: &Pod, controllers: &Controllers, now: Timestamp) {
        let behaviour = controllers.behaviour(pod);
        let mut add = |delay: Option<Duration>, duty| {
            self.duties.add(after(now, delay.unwrap_or_default()), (pod.uid.clone(), duty));
        };
        if old.is_none_or(|old| old.node.is_none()) {
            add(behaviour.map(|behaviour| behaviour.start_time), Duty::Start);
        }
        let has_just_started =
            pod.phase == Phase::Running && old.is_some_and(|old| old.phase == Phase::Pending);
        let run_time = behaviour.and_then(|behaviour| behaviour.run_time);
        if has_just_started && run_time.is_some() {
            add(run_time, Duty::Finish);
        }
        if pod.deleted.is_some() && old.is_some_and(|old| old.deleted.is_none()) {
            add(behaviour.map(|behaviour| behaviour.stop_time), Duty::Stop);
        }
    }

    pub fn run(&mut self, api: &mut Api, machines: &Machines, env: &Env) {
        let now = env.now;
        while let Some((uid, duty)) = self.duties.take_due(now) {
            let Some(pod) = api.pods().get(&uid) else { continue };
            let Some(node) = pod.node.as_ref().and_then(|node| api.node(node)) else {
                api.remove_pod(&uid);
                continue;
            };
            match duty {
                _ if !machines.is_kubelet_up(&node.name) => self.duties.add(after(now, RETRY), (uid, duty)),
                Duty::Start | Duty::Finish if pod.deleted.is_some() => {}
                Duty::Start if env.has(&Outage::PodsStayUnready(app_of(pod).to_owned())) => {
                    if pod.phase == Phase::Pending {
                        api.edit_pod(&uid, |pod| pod.phase = Phase::Running);
                    }
                    self.duties.add(after(now, RETRY), (uid, duty));
                }
                Duty::Start => api.edit_pod(&uid, |pod| (pod.phase, pod.ready) = (Phase::Running, true)),
                Duty::Finish => {
                    api.edit_pod(&uid, |pod| (pod.phase, pod.has_succeeded) = (Phase::Finished, true))
                }
                Duty::Stop => api.remove_pod(&uid),
            }
        }
    }
}
