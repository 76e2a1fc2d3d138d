//! The NodeGroup: one Auto Scaling group, and how it is scaled.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Disruption, FleetSpec, Policy};
use crate::names::{self, Verdict};
use crate::quantity::Quantity;
use crate::schema::{Labels, Reader, above_zero, between, fraction, record};
use crate::taint::{Taint, TaintEffect};

record! {
    /// One Auto Scaling group.
    pub struct NodeGroupSpec {
        /// The group's name in AWS. The instance type comes from its launch template, unless there is a `fleet`.
        auto_scaling_group: String => auto_scaling_group_name,
        /// The fewest nodes. The Auto Scaling group's own minimum also holds.
        min_size: u32 = "0",
        /// The most nodes. The Auto Scaling group's own maximum also holds.
        max_size: u32,
        /// What one node costs. It wins over AWS's prices and all of `pricing`.
        price_per_hour: Option<f64> => between(0.0, 1e6),
        /// For the `priority` expander: the highest wins.
        priority: i32 = "0",
        /// Record decisions for this group and carry out none.
        dry_run: bool = "false",
        /// What AWS cannot tell about a new node. It wins over the group's tags.
        template: NodeTemplate,
        /// Overrides the group's `autoscaling-options` tags and the Autoscaler's settings.
        scale_down: GroupScaleDown,
        /// Scale on utilisation and keep spare room, as Escalator does.
        headroom: Option<Headroom>,
        /// A Canary that must find each new node healthy before workloads may use it.
        canary: Option<String> => names::object,
        /// Each switch overrides the Autoscaler's. Its budgets count this group's nodes, and the Autoscaler's bind too.
        disruption: Disruption,
        /// Choose each new node's instance type, zone and market, and attach it to the Auto Scaling group.
        fleet: Option<FleetSpec>,
    }
    checked by check_group
}

impl NodeGroupSpec {
    pub fn is_dry_run(&self, settings: &super::AutoscalerSpec) -> bool {
        self.dry_run || settings.dry_run
    }

    pub(crate) fn policy(&self, settings: &super::AutoscalerSpec) -> Policy {
        self.disruption.over(&settings.disruption)
    }

    pub fn may_scale_down(&self, settings: &super::AutoscalerSpec) -> bool {
        self.scale_down.enabled.unwrap_or(settings.scale_down.enabled)
    }
}

fn auto_scaling_group_name(name: &str) -> Verdict {
    names::not_blank(name)?;
    if name.len() > 255 || name.contains(['\n', '\r', '\t']) {
        return Err("an Auto Scaling group's name is one line of at most 255 characters".into());
    }
    Ok(())
}

fn check_group(spec: &NodeGroupSpec, at: &mut Reader) {
    if at.sound(&["minSize", "maxSize"]) && spec.min_size > spec.max_size {
        at.problem_at("minSize", format!("{} is above maxSize ({})", spec.min_size, spec.max_size));
    }
    if spec.fleet.is_some() && spec.price_per_hour.is_some() {
        at.problem_at(
            "pricePerHour",
            "a fleet's nodes differ in price; give theirs in the Autoscaler's pricing",
        );
    }
}

record! {
    #[derive(Default)]
    pub struct NodeTemplate {
        /// Labels that a new node registers with.
        labels: Labels => names::label_value,
        /// Taints that it registers with and keeps.
        taints: Vec<Taint>,
        /// Its allocatable amounts, by resource name, taken exactly as given.
        resources: BTreeMap<String, Quantity>,
    }
}

record! {
    #[derive(Default)]
    pub struct GroupScaleDown {
        /// Whether nodes of this group may be removed.
        enabled: Option<bool>,
        /// How long a node must be unneeded before it goes.
        unneeded_time: Option<Duration>,
        /// How long a node must be unready before it goes.
        unready_time: Option<Duration>,
        /// A node may go while its requests are below this share of it.
        utilization_threshold: Option<f64> => fraction,
        /// The same for nodes with GPUs or other accelerators, which are judged on those alone.
        gpu_utilization_threshold: Option<f64> => fraction,
        /// Leave DaemonSet pods out of utilisation.
        ignore_daemon_sets_utilization: Option<bool>,
    }
}

record! {
    pub struct Headroom {
        /// Grow when requests exceed this share of the untainted nodes, back down to it. May exceed 100.
        scale_up_percent: u32 => between(1, 10_000),
        /// Below this, taint nodes at the slow rate.
        slow_removal_below_percent: u32 => above_zero,
        /// Below this, taint nodes at the fast rate.
        fast_removal_below_percent: u32 => above_zero,
        /// Nodes tainted per interval at the slow rate.
        slow_removal_rate: u32 = "1",
        /// Nodes tainted per interval at the fast rate.
        fast_removal_rate: u32 = "2",
        /// The interval of both rates.
        removal_interval: Duration = "1m" => above_zero,
        /// After growing, neither taint nor remove nodes for this long.
        scale_up_cool_down: Duration = "2m",
        /// A tainted node goes after this long, once it is empty.
        soft_delete_grace_period: Duration = "1m",
        /// A tainted node goes after this long even if it is not empty. Protection annotations still win.
        hard_delete_grace_period: Duration => above_zero,
        /// The effect of the taint. `NoExecute` waits while a pod on the node is protected or has a disruption budget.
        taint_effect: TaintEffect = "NoSchedule",
        /// Add nodes for a pod that fits no existing node, whatever the utilisation.
        scale_on_starve: bool = "true",
        /// At the minimum size, add a node when one is older than this, so that the old one is retired.
        max_node_age: Option<Duration> => above_zero,
    }
    checked by check_headroom
}

fn check_headroom(policy: &Headroom, at: &mut Reader) {
    let mut order = |low: &str, high: &str, holds: bool, relation: &str| {
        if at.sound(&[low, high]) && !holds {
            at.problem_at(low, format!("must be {relation} {high}"));
        }
    };
    let (fast, slow) = (policy.fast_removal_below_percent, policy.slow_removal_below_percent);
    order("fastRemovalBelowPercent", "slowRemovalBelowPercent", fast < slow, "below");
    order("slowRemovalBelowPercent", "scaleUpPercent", slow < policy.scale_up_percent, "below");
    order(
        "slowRemovalRate",
        "fastRemovalRate",
        policy.slow_removal_rate <= policy.fast_removal_rate,
        "at most",
    );
    let (soft, hard) = (policy.soft_delete_grace_period, policy.hard_delete_grace_period);
    order("softDeleteGracePeriod", "hardDeleteGracePeriod", soft < hard, "below");
}
