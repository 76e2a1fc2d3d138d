//! What Slipway needs of a cloud, and knows of a scaling group.

mod fleet;

pub use fleet::*;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::ids::ScalingGroupName;
use crate::interruption::Hook;
use crate::schema::Labels;
use crate::taint::Taint;
use crate::time::Timestamp;

/// A read may not show a write that was made less than this long before.
pub(crate) const AWS_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct ScalingGroup {
    pub name: String,
    /// These three count capacity units, which are instances unless the group uses weights.
    pub min: u32,
    pub max: u32,
    pub desired: u32,
    pub zones: Vec<String>,
    pub instances: Vec<Instance>,
    pub tags: BTreeMap<String, String>,
    pub suspended: Vec<String>,
    pub protects_new_instances: bool,
    /// What it would launch, or why that cannot be told.
    pub launch: Result<Arc<Launch>, String>,
}

impl ScalingGroup {
    /// The instances that count towards the desired capacity.
    pub fn live(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| instance.state == Lifecycle::Live)
    }

    pub fn live_units(&self) -> u32 {
        self.live().map(|instance| instance.weight).sum()
    }

    /// Desired capacity for which there is no instance. One in an unknown state still fills its place.
    pub fn missing_units(&self) -> u32 {
        let fills_its_place = |instance: &&Instance| match &instance.state {
            Lifecycle::Live => true,
            Lifecycle::Terminating => false,
            Lifecycle::Other(state) => {
                !["Warmed", "Standby", "Detach", "Terminating"].iter().any(|word| state.contains(word))
            }
        };
        self.desired.saturating_sub(
            self.instances.iter().filter(fills_its_place).map(|instance| instance.weight).sum(),
        )
    }

    /// The units of the smallest instance that it could launch.
    pub fn unit(&self) -> u32 {
        let weights =
            self.launch.iter().flat_map(|launch| &launch.types).map(|instance_type| instance_type.weight);
        weights.min().or(self.live().map(|instance| instance.weight).min()).unwrap_or(1).max(1)
    }

    /// Whether it belongs to an EKS managed node group.
    pub fn is_managed(&self) -> bool {
        self.tags.contains_key("eks:nodegroup-name")
    }

    pub fn is_suspended(&self, process: &str) -> bool {
        self.suspended.iter().any(|suspended| suspended == process)
    }

    pub fn instance(&self, id: &str) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.id == id)
    }
}

/// What AWS said of a group.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Look {
    pub group: ScalingGroupName,
    /// When the call began. Answers are put in order by it, so it must not follow the wall clock.
    pub asked_at: Instant,
    pub found: Option<ScalingGroup>,
}

impl Look {
    pub fn new(group: ScalingGroupName, asked_at: Instant, found: Option<ScalingGroup>) -> Look {
        Look { group, asked_at, found }
    }

    /// The group as it is once `instance` has been terminated, at `at`.
    pub(crate) fn without(mut self, instance: &str, decrement: bool, at: Instant) -> Look {
        if let Some(group) = &mut self.found {
            if decrement && let Some(ended) = group.instance(instance) {
                group.desired = group.desired.saturating_sub(ended.weight);
            }
            group.instances.retain(|other| other.id != instance);
        }
        Look { asked_at: at, ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub id: String,
    pub zone: String,
    pub instance_type: String,
    pub state: Lifecycle,
    pub weight: u32,
    pub protected: bool,
    /// Launched from an earlier version of the group's template.
    pub outdated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    /// Pending or in service.
    Live,
    Terminating,
    /// On standby, in a warm pool, detaching, or in a state that is not known: never counted or terminated.
    Other(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    /// Changes when another kind of machine would be launched.
    pub fingerprint: String,
    pub region: String,
    pub types: Vec<InstanceType>,
    pub disk_bytes: Option<i64>,
    /// From an EKS managed node group, or from what the image is.
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// The managed node group's own tags, which EKS does not copy to the Auto Scaling group.
    pub tags: BTreeMap<String, String>,
    /// EKS is updating the managed node group.
    pub is_updating: bool,
    /// The market of all its instances, if they are all bought in the same one.
    pub market: Option<Market>,
    /// How it divides its instances between the markets, if it uses both.
    pub mix: Option<Mix>,
    /// Changes with the launch template or its version, and with nothing else.
    pub template: String,
    /// The images that the template's SSM parameters name now.
    pub parameter_images: Vec<String>,
    /// Why those parameters cannot be read.
    pub parameter_error: Option<String>,
    /// `None` if it has a launch configuration.
    pub blueprint: Option<Blueprint>,
}

/// How a group divides its capacity between the markets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mix {
    /// The units that are always on demand.
    pub on_demand_base: u32,
    /// Of the units above those.
    pub on_demand_percent: u32,
}

impl Mix {
    pub fn new(on_demand_base: u32, on_demand_percent: u32) -> Mix {
        Mix { on_demand_base, on_demand_percent }
    }
}

/// What EC2 knows of an instance and its group does not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InstanceDetails {
    pub id: String,
    pub market: Market,
    pub image: Option<String>,
}

impl InstanceDetails {
    pub fn new(id: String, market: Market, image: Option<String>) -> InstanceDetails {
        InstanceDetails { id, market, image }
    }
}

/// One price of AWS's, in USD an hour.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quote {
    pub instance_type: String,
    /// `None` if the price holds in all zones.
    pub zone: Option<String>,
    pub per_hour: f64,
}

impl Quote {
    pub fn new(instance_type: String, zone: Option<String>, per_hour: f64) -> Quote {
        Quote { instance_type, zone, per_hour }
    }
}

/// From the interruption queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    pub body: String,
    /// The handle by which it is deleted from the queue.
    pub receipt: String,
}

impl Message {
    pub fn new(body: String, receipt: String) -> Message {
        Message { body, receipt }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Market {
    OnDemand,
    Spot,
}

impl Market {
    pub fn as_str(self) -> &'static str {
        match self {
            Market::OnDemand => "on-demand",
            Market::Spot => "spot",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InstanceType {
    pub name: String,
    pub vcpus: i64,
    pub memory_mib: i64,
    /// By resource name.
    pub accelerators: BTreeMap<String, i64>,
    /// Other extended resources, which add nothing to its price.
    pub devices: BTreeMap<String, i64>,
    /// If the launch template turns some of `vcpus` off, how many are left.
    pub enabled_vcpus: Option<i64>,
    /// As Kubernetes names it: `amd64` or `arm64`.
    pub architecture: String,
    pub network_interfaces: i64,
    pub addresses_per_interface: i64,
    /// How many EBS volumes it can attach besides its root disk.
    pub volume_limit: Option<u32>,
    pub weight: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LaunchFailure {
    pub at: Timestamp,
    pub message: String,
}

impl LaunchFailure {
    pub(crate) fn is_spot_quota(&self) -> bool {
        self.message.to_lowercase().replace(' ', "").contains("maxspotinstancecountexceeded")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CloudError {
    #[error("throttled: {0}")]
    Throttled(String),
    /// The cloud answered and did nothing.
    #[error("{0}")]
    Refused(String),
    /// A write may or may not have happened.
    #[error("{0}")]
    Unknown(String),
}

pub type Call<'a, T> = Pin<Box<dyn Future<Output = Result<T, CloudError>> + Send + 'a>>;

/// Tags that a group must all have. A tag without a value may have any.
pub type TagFilter = Vec<(String, Option<String>)>;

/// Reads may be retried inside. Writes never are: none of them can be made conditional.
pub trait Cloud: Send + Sync + 'static {
    /// The groups of these names that exist, each with what it would launch.
    fn describe<'a>(&'a self, names: &'a [String]) -> Call<'a, Vec<ScalingGroup>>;

    /// One group, as quickly as can be: what it would launch may come from the last `describe`.
    fn refresh<'a>(&'a self, name: &'a str) -> Call<'a, Option<ScalingGroup>>;

    /// The name and maximum of each group with these tags.
    fn discover<'a>(&'a self, tags: &'a TagFilter) -> Call<'a, Vec<(String, u32)>>;

    /// The latest launch that failed after `since`.
    fn launch_failure<'a>(&'a self, group: &'a str, since: Timestamp) -> Call<'a, Option<LaunchFailure>>;

    fn set_desired<'a>(&'a self, group: &'a str, units: u32) -> Call<'a, ()>;

    fn terminate<'a>(&'a self, instance: &'a str, decrement: bool) -> Call<'a, ()>;

    /// The prices that it has for these instance types.
    fn quotes<'a>(&'a self, _market: Market, _types: &'a [String]) -> Call<'a, Vec<Quote>> {
        unsupported("prices")
    }

    /// An instance that it does not know yet is left out.
    fn instance_details<'a>(&'a self, _ids: &'a [String]) -> Call<'a, Vec<InstanceDetails>> {
        unsupported("details of instances")
    }

    /// The name of each of these instances' groups, for those that have one.
    fn groups_of<'a>(&'a self, _ids: &'a [String]) -> Call<'a, Vec<String>> {
        unsupported("a way to find an instance's group")
    }

    /// Waits a while for messages. One that is not deleted comes again.
    fn receive<'a>(&'a self, _queue: &'a str) -> Call<'a, Vec<Message>> {
        unsupported("queues")
    }

    fn delete_message<'a>(&'a self, _queue: &'a str, _receipt: &'a str) -> Call<'a, ()> {
        unsupported("queues")
    }

    /// Lets the instance's termination go on.
    fn complete_hook<'a>(&'a self, _group: &'a str, _instance: &'a str, _hook: &'a Hook) -> Call<'a, ()> {
        unsupported("lifecycle hooks")
    }

    fn catalogue<'a>(&'a self, _query: &'a CatalogueQuery) -> Call<'a, Catalogue> {
        unsupported("fleets")
    }

    /// A request that it has had before launches nothing more.
    fn launch<'a>(&'a self, _request: &'a FleetRequest) -> Call<'a, FleetReply> {
        unsupported("fleets")
    }

    /// The instances whose [`ATTACH_TAG`] names one of these groups. A very new one may be left out.
    fn tagged_instances<'a>(&'a self, _groups: &'a [String]) -> Call<'a, Vec<TaggedInstance>> {
        unsupported("fleets")
    }

    /// Raises the group's desired capacity by as many.
    fn attach<'a>(&'a self, _group: &'a str, _instances: &'a [String]) -> Call<'a, ()> {
        unsupported("fleets")
    }

    /// Takes the [`ATTACH_TAG`] off.
    fn untag<'a>(&'a self, _instances: &'a [String]) -> Call<'a, ()> {
        unsupported("fleets")
    }

    /// Terminates an instance that is in no group.
    fn terminate_unattached<'a>(&'a self, _instance: &'a str) -> Call<'a, ()> {
        unsupported("fleets")
    }
}

fn unsupported<'a, T>(what: &'static str) -> Call<'a, T> {
    Box::pin(async move { Err(CloudError::Refused(format!("this cloud does not have {what}"))) })
}
