//! What can go wrong.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use slipway_core::cluster::Name;
use slipway_core::time::{Timestamp, after, elapsed, show};

/// One of the agent's watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watch {
    Pods,
    Nodes,
    /// Controllers and disruption budgets.
    Owners,
}

impl Watch {
    pub const ALL: [Watch; 3] = [Watch::Pods, Watch::Nodes, Watch::Owners];
}

/// A fault that lasts for a while.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outage {
    AwsThrottles,
    AwsLosesReplies,
    AwsReadsLag,
    AwsIsDown,
    ApiServerIsDown,
    ApiServerLosesReplies,
    SavesFail,
    WatchLags(Watch),
    WatchIsSilent(Watch),
    /// Of a pool, in one zone.
    StockOut(String, Name),
    /// This pool's new instances never register.
    BootsFail(String),
    /// This pool's new nodes register, and never get Ready.
    NodesStayUnready(String),
    /// This pool's new nodes get Ready, and are under disk pressure for good.
    DisksAreFull(String),
    NodeRefusesWrites(Name),
    /// This app's new pods run, and do not get Ready.
    PodsStayUnready(String),
    Paused,
    /// A fleet cannot have this instance type in any zone or market.
    SoldOut(String),
    SpotQuotaIsReached,
    /// A fleet gets half of the instances that it asks for.
    LaunchesFallShort,
    AttachmentsAreRefused,
}

/// A step in the life of a fleet's instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    Launch,
    Attachment,
}

/// Those that strike a node pick it at random.
#[derive(Clone, Debug)]
pub enum Fault {
    Outage(Outage, Duration),
    /// The agent dies after this many more effects have begun, or writes have been sent or made.
    Kill(u32),
    /// The same, counted from when it next begins such a call.
    KillAt(Milestone, u32),
    /// EC2 finds the instance unhealthy, and its group replaces it.
    InstanceDies,
    /// The kubelet stops, for a while or for good. EC2 finds nothing wrong.
    NodeFreezes(Option<Duration>),
    NodeRefusesWrites(Duration),
    Standby(Duration),
    Cordon(Duration),
    /// `slipway drain`.
    DrainIsRequested,
    /// Somebody adds to this pool's desired capacity.
    SizeIsRaised(String),
    InstanceRefresh(String),
    ManagedUpdate(String),
    /// AWS warns of it, twice, and takes the instance two minutes later.
    SpotInterruption,
    /// AWS recommends leaving an instance, and keeps it running.
    RebalanceRecommendation,
    /// Messages that are unreadable, late or for another cluster.
    QueueNoise,
    /// This pool's launch template gets a new version, which AWS rolls out to no instance.
    NewImage(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::Outage(outage, length) => write!(f, "{outage} for {}", show(*length)),
            Fault::Kill(_) | Fault::KillAt(..) => f.write_str("the agent is killed"),
            Fault::InstanceDies => f.write_str("an instance dies"),
            Fault::NodeFreezes(Some(length)) => write!(f, "a node freezes for {}", show(*length)),
            Fault::NodeFreezes(None) => f.write_str("a node freezes for good"),
            Fault::NodeRefusesWrites(length) => write!(f, "a node refuses writes for {}", show(*length)),
            Fault::Standby(length) => write!(f, "an instance is on standby for {}", show(*length)),
            Fault::Cordon(length) => write!(f, "a node is cordoned for {}", show(*length)),
            Fault::DrainIsRequested => f.write_str("an operator asks for a drain"),
            Fault::SizeIsRaised(pool) => write!(f, "an operator raises the size of {pool}"),
            Fault::InstanceRefresh(pool) => write!(f, "an instance refresh of {pool} begins"),
            Fault::ManagedUpdate(pool) => write!(f, "EKS begins to update {pool}"),
            Fault::SpotInterruption => f.write_str("an instance gets a Spot warning"),
            Fault::RebalanceRecommendation => f.write_str("an instance gets a rebalance recommendation"),
            Fault::QueueNoise => f.write_str("stray messages reach the queue"),
            Fault::NewImage(pool) => write!(f, "{pool} gets a new image"),
        }
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Outage::AwsThrottles => f.write_str("AWS throttles"),
            Outage::AwsLosesReplies => f.write_str("AWS loses replies"),
            Outage::AwsReadsLag => f.write_str("AWS's reads lag"),
            Outage::AwsIsDown => f.write_str("AWS is down"),
            Outage::ApiServerIsDown => f.write_str("the API server is down"),
            Outage::ApiServerLosesReplies => f.write_str("the API server loses replies"),
            Outage::SavesFail => f.write_str("saves fail"),
            Outage::WatchLags(watch) => write!(f, "the watch of {watch:?} lags"),
            Outage::WatchIsSilent(watch) => write!(f, "the watch of {watch:?} is silent"),
            Outage::StockOut(pool, zone) => write!(f, "{pool} has no capacity in {zone}"),
            Outage::BootsFail(pool) => write!(f, "new instances of {pool} do not register"),
            Outage::NodesStayUnready(pool) => write!(f, "new nodes of {pool} do not get Ready"),
            Outage::DisksAreFull(pool) => write!(f, "new nodes of {pool} are under disk pressure"),
            Outage::NodeRefusesWrites(node) => write!(f, "{node} refuses writes"),
            Outage::PodsStayUnready(app) => write!(f, "new pods of {app} do not get Ready"),
            Outage::Paused => f.write_str("the autoscaler is paused"),
            Outage::SoldOut(name) => write!(f, "{name} is sold out"),
            Outage::SpotQuotaIsReached => f.write_str("the quota for Spot instances is reached"),
            Outage::LaunchesFallShort => f.write_str("fleets get half of what they ask for"),
            Outage::AttachmentsAreRefused => f.write_str("AWS refuses to attach instances"),
        }
    }
}

/// Each outage, with its beginning and its end.
#[derive(Default)]
pub struct Outages(BTreeMap<Outage, Range<Timestamp>>);

impl Outages {
    /// One that is under way is lengthened.
    pub fn begin(&mut self, outage: Outage, length: Duration, now: Timestamp) {
        self.0.retain(|_, period| now < period.end);
        let period = self.0.entry(outage).or_insert(now..now);
        period.end = after(now, length).max(period.end);
    }

    /// For how long it has lasted, if it is under way.
    pub fn age(&self, outage: &Outage, now: Timestamp) -> Option<Duration> {
        let period = self.0.get(outage)?;
        (now < period.end).then(|| elapsed(period.start, now))
    }

    /// For how long the watch that has been silent longest has been so.
    pub fn longest_silence(&self, now: Timestamp) -> Duration {
        let silences =
            Watch::ALL.into_iter().filter_map(|watch| self.age(&Outage::WatchIsSilent(watch), now));
        silences.max().unwrap_or_default()
    }
}
