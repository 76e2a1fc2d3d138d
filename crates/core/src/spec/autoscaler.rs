//! The Autoscaler: one cluster's settings for adding, removing and draining nodes.

use std::time::Duration;

use super::{Disruption, NodeGroupSpec, Pricing};
use crate::names;
use crate::quantity::Quantity;
use crate::schema::{Field, Pattern, Reader, above_zero, between, choice, fraction, record};

record! {
    /// Cluster-wide settings of the autoscaler.
    pub struct AutoscalerSpec {
        /// Record decisions for every group and carry out none.
        dry_run: bool = "false",
        /// Caps on the whole cluster, nodes outside any group included.
        limits: Limits,
        /// When and where to add nodes.
        scale_up: ScaleUp,
        /// When to remove nodes.
        scale_down: ScaleDown,
        /// Which pods may be evicted, and how.
        drain: Drain,
        /// Booting nodes for pods whose checks are still running.
        prewarm: Prewarm,
        /// Settings for groups that come from flags, tags or the ConfigMap. Each is taken from the first matching rule that has it.
        group_rules: Vec<GroupRule>,
        /// When to move pods that are running well: for a lower bill, or off outdated and aged nodes.
        disruption: Disruption,
        /// What nodes cost, where that is not AWS's list price.
        pricing: Pricing,
    }
    checked by check_rule_count
}

/// Every plan tries each rule on each group.
const MAX_GROUP_RULES: usize = 100;

fn check_rule_count(spec: &AutoscalerSpec, at: &mut Reader) {
    if spec.group_rules.len() > MAX_GROUP_RULES {
        at.problem_at("groupRules", format!("holds more than {MAX_GROUP_RULES} rules"));
    }
}

record! {
    #[non_exhaustive]
    pub struct GroupRule {
        /// Matches anywhere in the Auto Scaling group's name, unless it is anchored with `^` and `$`.
        name_pattern: Pattern,
        /// As in a NodeGroup.
        priority: Option<i32>,
        /// As in a NodeGroup.
        price_per_hour: Option<f64> => between(0.0, 1e6),
    }
}

impl AutoscalerSpec {
    /// A group from one of the autoscaler's own sources, with what `groupRules` give it.
    pub fn with_group_rules(&self, group: &NodeGroupSpec) -> NodeGroupSpec {
        let rules =
            self.group_rules.iter().filter(|rule| rule.name_pattern.matches(&group.auto_scaling_group));
        NodeGroupSpec {
            priority: rules.clone().find_map(|rule| rule.priority).unwrap_or(group.priority),
            price_per_hour: rules.clone().find_map(|rule| rule.price_per_hour).or(group.price_per_hour),
            ..group.clone()
        }
    }
}

impl Default for AutoscalerSpec {
    fn default() -> Self {
        Self::read(None, &mut Reader::default())
    }
}

record! {
    pub struct Limits {
        /// The most nodes.
        max_nodes: Option<u32>,
        /// The most vCPUs.
        max_cpu: Option<Quantity>,
        /// The most memory.
        max_memory: Option<Quantity>,
    }
}

choice! {
    pub enum Expander {
        LowestCost = "lowest-cost",
        LeastWaste = "least-waste",
        MostPods = "most-pods",
        Priority = "priority",
    }
}

record! {
    pub struct ScaleUp {
        /// How to choose among groups. Each breaks the ties of the one before; the lowest cost breaks the last.
        expanders: Vec<Expander>,
        /// Spread new nodes evenly over groups whose nodes are alike.
        balance_similar_groups: bool = "false",
        /// More labels in which similar groups may differ.
        balancing_ignore_labels: Vec<String> => names::label_key,
        /// Pods below this priority cause no scale-up and keep no node.
        priority_cutoff: i32 = "-10",
        /// Plan once no new pod has been refused for this long, and at the latest after 20 times as long.
        batch_window: Duration = "25ms",
        /// A large plan for pods of many sizes is asked for in waves, each this share of the nodes still needed. `100` asks for all at once.
        wave_percent: u32 = "100" => between(10, 100),
        /// Pods younger than this cause no scale-up.
        new_pod_delay: Duration = "0s",
        /// How long a requested node may take to become ready.
        max_node_provision_time: Duration = "15m" => above_zero,
        /// How long a group is left out after a failed launch. It doubles with each further failure.
        initial_backoff: Duration = "5m" => above_zero,
        /// The longest that it is left out.
        max_backoff: Duration = "30m" => above_zero,
        /// Keys of taints that a node carries only while it starts.
        startup_taints: Vec<String> => names::label_key,
        /// Keys of taints that say something of one node and nothing of the next.
        status_taints: Vec<String> => names::label_key,
        /// Have kube-scheduler follow the plan for new nodes, by setting `status.nominatedNodeName` on waiting pods.
        nominate: bool = "true",
    }
}

record! {
    pub struct ScaleDown {
        /// Whether nodes may be removed.
        enabled: bool = "true",
        /// How long a node must be unneeded before it goes.
        unneeded_time: Duration = "10m",
        /// How long a node must be unready before it goes.
        unready_time: Duration = "20m",
        /// A node may go while its requests are below this share of it.
        utilization_threshold: f64 = "0.5" => fraction,
        /// The same for nodes with GPUs or other accelerators, which are judged on those alone.
        gpu_utilization_threshold: f64 = "0.5" => fraction,
        /// Leave DaemonSet pods out of utilisation.
        ignore_daemon_sets_utilization: bool = "false",
        /// A group does not shrink for this long after it grew.
        delay_after_add: Duration = "10m",
        /// Nor for this long after it lost a node.
        delay_after_delete: Duration = "0s",
        /// Nor for this long after a drain failed.
        delay_after_failure: Duration = "3m",
        /// The most empty nodes being removed at once.
        max_empty_bulk: u32 = "50" => above_zero,
        /// The most nodes with pods being drained at once.
        max_parallel_drains: u32 = "3" => above_zero,
        /// Nothing is removed while unready nodes exceed both this count and `maxUnreadyPercent`.
        ok_unready_count: u32 = "3",
        /// See `okUnreadyCount`.
        max_unready_percent: u32 = "45" => between(0, 100),
    }
}

record! {
    pub struct Drain {
        /// Keep a node that runs a pod of a ReplicaSet or ReplicationController with fewer replicas than this.
        min_replica_count: u32 = "0",
        /// Keep a node that runs a pod with a `hostPath` or an on-disk `emptyDir`.
        skip_nodes_with_local_storage: bool = "true",
        /// Keep a node that runs a kube-system pod that no disruption budget covers.
        skip_nodes_with_system_pods: bool = "true",
        /// Keep a node that runs a pod whose controller is not one of Kubernetes' own.
        skip_nodes_with_custom_controller_pods: bool = "true",
        /// The wait between tainting a node and judging its pods again.
        settle_time: Duration = "5s",
        /// How long to retry an eviction that a disruption budget refuses.
        max_eviction_time: Duration = "2m" => above_zero,
        /// Caps each pod's own grace period. Without it, pods get all the time that they ask for.
        max_grace_period: Option<Duration> => above_zero,
        /// The longest wait for volumes to detach.
        volume_detach_timeout: Duration = "2m",
    }
}

record! {
    pub struct Prewarm {
        /// The most nodes booted or kept for held pods. `0` turns pre-warming off.
        max_nodes: u32 = "10",
        /// A pod that has been held for longer no longer boots or keeps a node.
        max_hold: Duration = "30m",
    }
}
