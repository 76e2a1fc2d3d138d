//! What it takes to choose an instance, launch it beside a group and attach it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{InstanceType, Market};
use crate::schema::Labels;

/// Has the token of the request that launched the instance.
pub const LAUNCH_TAG: &str = "slipway:launch";
/// Names the instance's Auto Scaling group, until the instance has been attached to it.
pub const ATTACH_TAG: &str = "slipway:attach-to";

/// What a fleet's launches take from the Auto Scaling group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Blueprint {
    pub template_id: String,
    /// Never `$Latest` or `$Default`, so that a repeated request means the same.
    pub version: i64,
    pub subnets: Vec<String>,
    /// Those that the group gives to its instances.
    pub tags: BTreeMap<String, String>,
}

impl Blueprint {
    pub fn new(template_id: String, version: i64, subnets: Vec<String>) -> Blueprint {
        Blueprint { template_id, version, subnets, tags: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CatalogueQuery {
    /// The Auto Scaling group.
    pub group: String,
    /// The only instance types that are of interest. All are if it is empty.
    pub types: Vec<String>,
}

/// The instance types that can boot a group's image in its subnets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Catalogue {
    pub models: Vec<Arc<Model>>,
    /// By zone, the one with the most free addresses.
    pub subnets: BTreeMap<String, Subnet>,
}

impl Catalogue {
    pub fn new(models: Vec<Model>, subnets: BTreeMap<String, Subnet>) -> Catalogue {
        Catalogue { models: models.into_iter().map(Arc::new).collect(), subnets }
    }

    pub fn model(&self, instance_type: &str) -> Option<&Model> {
        self.models.iter().map(Arc::as_ref).find(|model| model.machine.name == instance_type)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subnet {
    pub id: String,
    pub zone_id: Option<String>,
}

impl Subnet {
    pub fn new(id: String, zone_id: Option<String>) -> Subnet {
        Subnet { id, zone_id }
    }
}

/// An instance type, with where and how it is sold.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Model {
    pub machine: InstanceType,
    /// Those that follow from the type. See [`crate::offering::labels`].
    pub labels: Arc<Labels>,
    pub zones: Vec<String>,
    pub markets: Vec<Market>,
}

impl Model {
    pub fn new(
        machine: InstanceType,
        labels: Arc<Labels>,
        zones: Vec<String>,
        markets: Vec<Market>,
    ) -> Model {
        Model { machine, labels, zones, markets }
    }
}

/// The node to launch: one of these types, in this zone and market.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Selection {
    /// The one that was planned comes first, and any other would do as well.
    pub types: Vec<String>,
    pub zone: String,
    pub market: Market,
}

impl Selection {
    pub fn planned_type(&self) -> &str {
        self.types.first().map_or("", String::as_str)
    }
}

/// All that one call of `CreateFleet` says. It is saved before the call, and repeated only as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FleetRequest {
    pub token: String,
    pub template_id: String,
    pub version: i64,
    pub subnet: String,
    pub selection: Selection,
    pub count: u32,
    /// For each instance.
    pub tags: BTreeMap<String, String>,
}

/// AWS answers with success even if it has launched too few instances, or none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FleetReply {
    /// By id, the type of each.
    pub instances: BTreeMap<String, String>,
    pub errors: Vec<FleetError>,
}

impl FleetReply {
    /// For a call that was refused whole, with a text like "CreateFleet: Code: message".
    pub(crate) fn refusal(text: &str) -> FleetReply {
        let detail = text.strip_prefix("CreateFleet: ").unwrap_or(text);
        let (code, message) = detail.split_once(": ").unwrap_or(("Refused", detail));
        let error = FleetError::new(code.to_owned(), message.to_owned(), None);
        FleetReply { errors: vec![error], ..FleetReply::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct FleetError {
    pub code: String,
    pub message: String,
    pub instance_type: Option<String>,
}

impl FleetError {
    pub fn new(code: String, message: String, instance_type: Option<String>) -> FleetError {
        FleetError { code, message, instance_type }
    }
}

/// An instance that has the [`ATTACH_TAG`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaggedInstance {
    pub id: String,
    pub instance_type: String,
    pub zone: String,
    pub market: Market,
    pub life: Life,
    pub tags: BTreeMap<String, String>,
}

impl TaggedInstance {
    pub fn new(
        id: String,
        instance_type: String,
        zone: String,
        market: Market,
        life: Life,
    ) -> TaggedInstance {
        TaggedInstance { id, instance_type, zone, market, life, tags: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Life {
    /// It cannot be attached yet.
    Pending,
    Started,
    /// With EC2's reason.
    Ended(String),
}
