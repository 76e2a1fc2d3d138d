//! The record of `slipway bypass`. It is a ConfigMap, so it needs neither the server nor an agent.

use std::collections::BTreeMap;
use std::convert::Infallible;

use k8s_openapi::api::core::v1::ConfigMap;
use slipway_core::time::Timestamp;

use crate::Agent;

pub const NAME: &str = "slipway-bypass";

/// Who threw the switch, and when.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Act {
    pub at: Timestamp,
    pub by: String,
}

/// The latest bypass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bypass {
    pub began: Act,
    pub ended: Option<Act>,
    pub reason: String,
}

impl Bypass {
    /// `None` also if the record does not say when it began, so that a damaged one opens no gate.
    pub fn read(map: Option<ConfigMap>) -> Option<Bypass> {
        let data = map?.data?;
        let text = |key: &str| data.get(key).cloned().unwrap_or_default();
        let ended = |at: &String| Act { at: at.parse().unwrap_or_default(), by: text("endedBy") };
        Some(Bypass {
            began: Act { at: text("beganAt").parse().ok()?, by: text("beganBy") },
            ended: data.get("endedAt").map(ended),
            reason: text("reason"),
        })
    }

    /// The ConfigMap's data, in which `None` removes a key.
    pub fn data(&self) -> BTreeMap<&'static str, Option<String>> {
        BTreeMap::from([
            ("beganAt", Some(self.began.at.to_string())),
            ("beganBy", Some(self.began.by.clone())),
            ("endedAt", self.ended.as_ref().map(|act| act.at.to_string())),
            ("endedBy", self.ended.as_ref().map(|act| act.by.clone())),
            ("reason", Some(self.reason.clone())),
        ])
    }

    pub fn is_on(&self) -> bool {
        self.ended.is_none()
    }
}

impl std::fmt::Display for Bypass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let show = |act: &Act| format!("by {} at {}", act.by, act.at.strftime("%Y-%m-%d %H:%M:%S UTC"));
        write!(f, "turned on {}", show(&self.began))?;
        if !self.reason.is_empty() {
            write!(f, " ({})", slipway_core::text::shorten(&self.reason, 500))?;
        }
        if let Some(act) = &self.ended {
            write!(f, ", and off {}", show(act))?;
        }
        Ok(())
    }
}

impl Agent {
    /// Keeps [`crate::View::bypass`] and the gate's verdict in step with the record.
    pub async fn follow_bypass(&self) -> Infallible {
        let take = |map| {
            *self.bypass.write() = Bypass::read(map);
            self.changes.send_modify(|_| {});
        };
        self.kube.follow_config_map(&self.namespace, NAME, take).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(data: &[(&str, &str)]) -> Option<Bypass> {
        let data = data.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Bypass::read(Some(ConfigMap { data: Some(data), ..Default::default() }))
    }

    #[test]
    fn a_damaged_record_is_never_on() {
        let began = ("beganAt", "2026-01-01T00:00:00Z");
        assert!(read(&[began]).is_some_and(|bypass| bypass.is_on()));
        assert!(read(&[began, ("endedAt", "soon")]).is_some_and(|bypass| !bypass.is_on()));
        assert_eq!((read(&[]), read(&[("beganAt", "yesterday")])), (None, None));
    }
}
