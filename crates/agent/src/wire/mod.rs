//! Kubernetes objects as they arrive, with only the fields that Slipway reads.

mod controller;
mod interner;
mod manifest;
mod node;
mod pod;
#[cfg(test)]
mod properties;
mod storage;
mod template;

pub use controller::{Budget, Controller, ControllerRevision, CustomOwner, DaemonSet, PinnedTemplate};
pub use interner::Interner;
pub use manifest::blueprint;
pub use node::{Namespace, Node};
pub use pod::Pod;
pub use storage::{Attachment, Claim, CsiNode, StorageClass, Volume};

use std::borrow::Cow;
use std::fmt::Debug;

use kube::api::{ApiResource, ObjectMeta};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use slipway_core::autoscale::NOMINATOR;
use slipway_core::cluster::{Name, OwnerRef, qualified};
use slipway_core::schema::Labels;
use slipway_core::time::Timestamp;

/// Declares structs that are read from camel-case JSON in which any field may be missing.
macro_rules! lenient {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident $body:tt)+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $vis struct $name $body
    )+};
}
use lenient;

lenient! {
    pub struct Meta {
        pub name: String,
        pub namespace: String,
        pub uid: String,
        pub resource_version: String,
        generation: i64,
        labels: Labels,
        annotations: Labels,
        owner_references: Vec<Owner>,
        creation_timestamp: Option<Timestamp>,
        deletion_timestamp: Option<Timestamp>,
        managed_fields: Vec<Manager>,
    }

    struct Manager {
        manager: String,
        time: Option<Timestamp>,
        subresource: String,
        fields_v1: Option<Box<RawValue>>,
    }

    struct Owner {
        api_version: String,
        kind: String,
        name: String,
        uid: String,
        controller: bool,
    }

    struct Condition {
        r#type: String,
        status: String,
        reason: String,
        message: String,
        last_transition_time: Option<Timestamp>,
    }

    /// What every object has, however much else of it cannot be read.
    struct Identified {
        metadata: Identity,
    }

    struct Identity {
        name: String,
        namespace: String,
        uid: String,
        resource_version: String,
    }
}

impl Meta {
    /// For each client that set a field of this name: when it last changed any of its fields.
    fn writes_of(&self, field: &str) -> impl Iterator<Item = Timestamp> {
        let key = format!("\"f:{field}\"");
        let has_field = move |manager: &&Manager| {
            manager.subresource.is_empty()
                && manager.fields_v1.as_ref().is_some_and(|set| set.get().contains(&key))
        };
        self.managed_fields.iter().filter(has_field).filter_map(|manager| manager.time)
    }

    fn is_nominated_by_us(&self) -> bool {
        let has_field = |manager: &Manager| {
            manager.fields_v1.as_ref().is_some_and(|set| set.get().contains("\"f:nominatedNodeName\""))
        };
        self.managed_fields.iter().any(|manager| manager.manager == NOMINATOR && has_field(manager))
    }

    /// A time since which the object's containers, or its template's, have not changed.
    fn containers_written(&self) -> Timestamp {
        let writes = self.writes_of("containers").chain(self.writes_of("initContainers"));
        writes.chain(self.creation_timestamp).max().unwrap_or_default()
    }

    fn owner(&self) -> Option<OwnerRef> {
        let Owner { api_version, kind, name, uid, .. } =
            self.owner_references.iter().find(|owner| owner.controller)?.clone();
        Some(OwnerRef {
            api_version: api_version.into(),
            kind: kind.into(),
            name: name.into(),
            uid: uid.into(),
        })
    }
}

impl From<&Condition> for slipway_core::cluster::Condition {
    fn from(condition: &Condition) -> Self {
        Self {
            holds: condition.status == "True",
            reason: condition.reason.clone(),
            message: condition.message.clone(),
        }
    }
}

/// Keeps the keys that mean something to Slipway. Annotations can be most of an object's size.
fn ours(mut map: Labels) -> Labels {
    map.retain(|key, _| slipway_core::annotations::is_read(key));
    map
}

pub trait Wire: DeserializeOwned + Clone + Debug + Send + 'static {
    type Reduced: PartialEq + Send + Sync;

    fn meta(&self) -> &Meta;

    fn reduce(self, interner: &mut Interner) -> Self::Reduced;

    fn key(meta: &Meta) -> Name {
        if meta.namespace.is_empty() {
            meta.name.as_str().into()
        } else {
            qualified(&meta.namespace, &meta.name)
        }
    }

    /// The key, where the reduced object holds it too, so that it is in memory once.
    fn own_key(_reduced: &Self::Reduced) -> Option<Name> {
        None
    }

    /// The items of a list do not say what they are.
    fn set_kind(&mut self, _resource: &ApiResource) {}

    /// Its controlling owner, for the kinds whose owners may name checks.
    fn owner(_reduced: &Self::Reduced) -> Option<&OwnerRef> {
        None
    }

    /// Whether this change may call for a new node, which the autoscaler answers without delay.
    fn began_to_wait(_before: Option<&Self::Reduced>, _now: &Self::Reduced) -> bool {
        false
    }
}

/// An object as kube's watcher needs it. One that cannot be read does not fail its whole page.
#[derive(Clone, Debug)]
pub struct Watched<W> {
    meta: ObjectMeta,
    pub key: Name,
    pub wire: Result<W, String>,
}

impl<'de, W: Wire> Deserialize<'de> for Watched<W> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let wire = serde_json::from_str::<W>(raw.get()).map_err(|error| error.to_string());
        let meta = match &wire {
            Ok(wire) => Cow::Borrowed(wire.meta()),
            Err(_) => {
                let Identity { name, namespace, uid, resource_version } =
                    serde_json::from_str::<Identified>(raw.get()).map_err(serde::de::Error::custom)?.metadata;
                Cow::Owned(Meta { name, namespace, uid, resource_version, ..Meta::default() })
            }
        };
        let (key, resource_version) = (W::key(&meta), Some(meta.resource_version.clone()));
        Ok(Watched { meta: ObjectMeta { resource_version, ..Default::default() }, key, wire })
    }
}

impl<W> kube::Resource for Watched<W> {
    type DynamicType = ApiResource;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
