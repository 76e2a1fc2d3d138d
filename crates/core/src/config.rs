//! The specs that an agent runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::gate::RevisionIndex;
use crate::schema::{Labels, describe};
use crate::selector::Selector;
use crate::spec::{AutoscalerSpec, CanarySpec, CheckSpec, GateSpec, Kind, NodeGroupSpec, Spec};
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stamp {
    pub version: u32,
    /// Empty unless one of the autoscaler's own sources defines the object.
    pub source: String,
    pub updated_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Object<T> {
    pub spec: Arc<T>,
    pub stamp: Stamp,
}

/// An object whose latest version could not be read.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejected {
    pub version: u32,
    pub reason: String,
    namespaces: Vec<String>,
    selector: Selector,
}

impl Rejected {
    /// For a Gate: whether it may cover this pod. A part of the scope that cannot be read covers all.
    pub fn may_cover(&self, namespace: &str, labels: &Labels) -> bool {
        (self.namespaces.is_empty() || self.namespaces.iter().any(|listed| listed == namespace))
            && self.selector.matches(labels)
    }
}

/// A rejected object's previous version, if there was one, stays in force beside its rejection.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub node_groups: BTreeMap<String, Object<NodeGroupSpec>>,
    pub autoscaler: Option<Object<AutoscalerSpec>>,
    pub checks: BTreeMap<String, Object<CheckSpec>>,
    pub gates: BTreeMap<String, Object<GateSpec>>,
    pub canaries: BTreeMap<String, Object<CanarySpec>>,
    pub rejected: BTreeMap<(Kind, String), Rejected>,
    /// An index of the revisions that are judged with this config. Without it they are searched one by one.
    pub revision_index: Option<Arc<RevisionIndex>>,
}

impl Config {
    /// Takes a stored spec whole, or rejects it whole. Returns whether it was taken.
    pub fn put(&mut self, kind: Kind, name: &str, json: &Json, stamp: Stamp) -> bool {
        let name = name.to_owned();
        let spec = match Spec::from_json(kind, json) {
            Ok(spec) => spec,
            Err(problems) => {
                let rejected = Rejected {
                    version: stamp.version,
                    reason: describe(&problems),
                    namespaces: Vec::deserialize(&json["namespaces"]).unwrap_or_default(),
                    selector: Selector::deserialize(&json["selector"]).unwrap_or_default(),
                };
                self.rejected.insert((kind, name), rejected);
                return false;
            }
        };
        self.rejected.remove(&(kind, name.clone()));
        match spec {
            Spec::NodeGroup(spec) => {
                self.node_groups.insert(name, Object { spec: spec.into(), stamp });
            }
            Spec::Autoscaler(spec) => self.autoscaler = Some(Object { spec: spec.into(), stamp }),
            Spec::Check(spec) => {
                self.checks.insert(name, Object { spec: spec.into(), stamp });
            }
            Spec::Gate(spec) => {
                self.gates.insert(name, Object { spec: spec.into(), stamp });
            }
            Spec::Canary(spec) => {
                self.canaries.insert(name, Object { spec: spec.into(), stamp });
            }
            // Only the server acts on Notifiers.
            Spec::Notifier(_) => {}
        }
        true
    }

    pub fn remove(&mut self, kind: Kind, name: &str) {
        self.rejected.remove(&(kind, name.to_owned()));
        match kind {
            Kind::NodeGroup => {
                self.node_groups.remove(name);
            }
            Kind::Autoscaler => self.autoscaler = None,
            Kind::Check => {
                self.checks.remove(name);
            }
            Kind::Gate => {
                self.gates.remove(name);
            }
            Kind::Canary => {
                self.canaries.remove(name);
            }
            Kind::Notifier => {}
        }
    }

    pub fn rejection(&self, kind: Kind, name: &str) -> Option<&Rejected> {
        self.rejected.iter().find(|((k, n), _)| *k == kind && n == name).map(|(_, rejected)| rejected)
    }

    /// A Check that may be run. An outdated one must not pass in place of its rejected successor.
    pub fn check(&self, name: &str) -> Result<&Arc<CheckSpec>, String> {
        match (self.rejection(Kind::Check, name), self.checks.get(name)) {
            (Some(rejected), _) => Err(format!("this agent cannot read the Check: {}", rejected.reason)),
            (None, Some(check)) => Ok(&check.spec),
            (None, None) => Err("there is no Check of that name".into()),
        }
    }

    /// The autoscaler's settings. While none can be read, defaults could be harmful, so nothing is done.
    pub fn settings(&self) -> Arc<AutoscalerSpec> {
        self.autoscaler.as_ref().map(|object| object.spec.clone()).unwrap_or_else(|| {
            let dry_run = self.rejected.keys().any(|(kind, _)| *kind == Kind::Autoscaler);
            Arc::new(AutoscalerSpec { dry_run, ..AutoscalerSpec::default() })
        })
    }
}
