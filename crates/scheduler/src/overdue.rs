//! Notices pods that may start and do not, since Slipway's own write or bind has not gone through.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use slipway_api::pb;
use slipway_core::cluster::{Name, Pod};
use slipway_core::decision::Subject;
use slipway_core::text::{count, shorten};
use slipway_core::time::{Timestamp, Wake, after, show};

const PATIENCE: Duration = Duration::from_secs(30);

struct Wait {
    since: Timestamp,
    last_error: Option<String>,
}

/// By pod UID.
#[derive(Default)]
pub struct Overdue(HashMap<Name, Wait>);

impl Overdue {
    /// Takes all the pods that wait for nothing but Slipway, and returns an alert if any has for too long.
    pub fn update(&mut self, pods: &[&Arc<Pod>], now: Timestamp, wake: &mut Wake) -> Option<pb::Alert> {
        let mut before = std::mem::take(&mut self.0);
        let mut late = Vec::new();
        for pod in pods {
            let wait = before.remove(&pod.uid).unwrap_or(Wait { since: now, last_error: None });
            if wake.reached(after(wait.since, PATIENCE), now) {
                late.push(pod);
            }
            self.0.insert(pod.uid.clone(), wait);
        }
        let first = late.iter().min_by_key(|pod| (pod.created, &pod.uid))?;
        let others = match late.len() - 1 {
            0 => String::new(),
            more => format!(", like {}", count(more, "other pod")),
        };
        let message =
            format!("has been free to start for over {}{others}, but {}", show(PATIENCE), self.cause(first)?);
        Some(pb::Alert::new(Subject::pod(first), message))
    }

    pub fn note_error(&mut self, pod: &Pod, error: &str) {
        if let Some(wait) = self.0.get_mut(&pod.uid) {
            wait.last_error = Some(shorten(error, 500));
        }
    }

    /// Why a pod that may start has not. `None` for any other pod.
    pub fn cause(&self, pod: &Pod) -> Option<String> {
        Some(match &self.0.get(&pod.uid)?.last_error {
            Some(error) => format!("its gate cannot be removed: {error}"),
            None if pod.is_gated() => "its gate has not been removed yet".to_owned(),
            None => format!("the scheduler {} has not placed it yet", pod.scheduler),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_that_has_waited_without_a_break_is_reported() {
        let pod = Arc::new(Pod { scheduler: "slipway".into(), ..Pod::default() });
        let (mut overdue, mut wake) = (Overdue::default(), Wake::default());
        let at = |seconds| Timestamp::from_second(seconds).unwrap();
        assert_eq!(overdue.update(&[&pod], at(0), &mut wake), None);
        assert_eq!(wake.0, Some(at(30)));
        assert!(overdue.update(&[&pod], at(30), &mut wake).unwrap().message.contains("has not placed it"));
        assert_eq!(overdue.update(&[], at(31), &mut wake), None);
        assert_eq!(overdue.update(&[&pod], at(32), &mut wake), None);
    }
}
