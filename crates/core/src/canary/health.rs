//! From probes to a verdict.

use serde::{Deserialize, Serialize};

use crate::text::{printable, shorten};

/// What `slipway probe` answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub node: String,
    pub targets: Vec<TargetResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetResult {
    pub target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Report {
    /// An address may have passed to a pod on another node, so the answer must name the right one.
    pub fn judge(&self, node: &str) -> Result<(), String> {
        let first_error =
            self.targets.iter().find_map(|result| Some((&result.target, result.error.as_ref()?)));
        let failure = if self.node != node {
            format!("the answer came from the node {}", self.node)
        } else if let Some((target, error)) = first_error {
            format!("{target}: {error}")
        } else {
            return Ok(());
        };
        Err(shorten(&printable(&failure), 300))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Unknown,
    Healthy,
    Unhealthy(String),
}

#[derive(Clone, Debug, Default)]
pub struct Probes {
    pub health: Health,
    failures: u32,
}

impl Probes {
    pub fn resume(health: Health) -> Probes {
        Probes { health, failures: 0 }
    }

    /// The cause stays that of the failure that tipped the verdict, so that it is written once.
    pub fn record(&mut self, result: Result<(), String>, threshold: u32) {
        match result {
            Ok(()) => *self = Probes::resume(Health::Healthy),
            Err(cause) => {
                self.failures = self.failures.saturating_add(1);
                if self.failures >= threshold && !matches!(self.health, Health::Unhealthy(_)) {
                    self.health = Health::Unhealthy(cause);
                }
            }
        }
    }

    /// Failures of a pod that has gone say nothing of its successor.
    pub fn interrupt(&mut self) {
        self.failures = 0;
    }
}

/// The type of the Node condition that carries a Canary's verdict.
pub fn condition_type(canary: &str) -> String {
    format!("canary.slipway.dev/{canary}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_count_only_in_a_row_and_one_success_clears_them() {
        let mut probes = Probes::default();
        let mut step = |passed: bool| {
            probes.record(if passed { Ok(()) } else { Err("down".into()) }, 2);
            probes.health.clone()
        };
        let seen = [false, true, false, true, false, false, true].map(&mut step);
        let (healthy, unhealthy) = (Health::Healthy, Health::Unhealthy("down".into()));
        assert_eq!(
            seen,
            [
                Health::Unknown,
                healthy.clone(),
                healthy.clone(),
                healthy.clone(),
                healthy.clone(),
                unhealthy,
                healthy
            ]
        );
    }

    #[test]
    fn an_answer_from_another_node_is_a_failure() {
        assert!(Report { node: "b".into(), targets: vec![] }.judge("a").is_err());
    }
}
