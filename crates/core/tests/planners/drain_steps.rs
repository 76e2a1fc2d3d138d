//! A drain's tasks, with the test as the API server and AWS.

use std::sync::Arc;
use std::time::{Duration, Instant};

use slipway_core::cloud::{CloudError, Look};
use slipway_core::cluster::{Attachment, Claim, OwnerRef};
use slipway_core::drain::{ANNOTATION, Drain, Ending, LOAD_BALANCER_LABEL, Reason, Reply, Step, Task};
use slipway_core::fleet::Pauses;
use slipway_core::ids::ScalingGroupName;
use slipway_core::node_change::NodeChange;
use slipway_core::scale_down::record;
use slipway_core::spec::Kind;
use slipway_core::time::{Timestamp, elapsed};
use slipway_core::trace::Context;

use crate::world::{World, needs};

struct Rig {
    world: World,
    node: String,
    drain: Drain,
    refuses_evictions: bool,
    /// The answers to the next calls to terminate, last first.
    terminations: Vec<CloudError>,
    /// Each task but the waits.
    done: Vec<String>,
}

impl Rig {
    /// A node with one pod. With `resumed`, an earlier leader has come as far as that step.
    fn new(reason: Reason, resumed: Option<Step>, settings: &str) -> Rig {
        let mut world = World::default();
        world.put(Kind::Autoscaler, "default", &format!("drain: {{{settings}}}"));
        world.group("main", 4, 16, "");
        let node = world.launch("main", "a");
        if resumed != Some(Step::Terminating) {
            world.pods("web", 1, needs(100, 64), Some(&node));
        }
        let group = world.fleet().groups.remove(0);
        let mut record = record(&group, &group.members[0], reason, true, world.now);
        let start = if resumed.is_some() { Drain::resume } else { Drain::begin };
        if let Some(step) = resumed {
            record.step = step;
            world.node(&node).annotations.insert(ANNOTATION.into(), serde_json::to_string(&record).unwrap());
        }
        let drain =
            start(&world.cluster.nodes[node.as_str()], record, &world.cluster, Context::derived(None, ""));
        Rig { world, node, drain, refuses_evictions: false, terminations: Vec::new(), done: Vec::new() }
    }

    fn next(&self, is_view_fresh: bool) -> Task {
        self.world.judge(|judge| self.drain.next(judge, is_view_fresh))
    }

    fn perform(&mut self, task: Task) {
        let world = &mut self.world;
        let name = match &task {
            Task::EditNode(NodeChange::Advance { step, .. }) => format!("{step:?}"),
            Task::EditNode(_) => "Mark".to_owned(),
            Task::Evict(evictions) => format!("Evict {}", evictions.len()),
            other => format!("{other:?}"),
        };
        let reply = match task {
            Task::ReadNode => Reply::Node(Some(Box::new(world.node(&self.node).clone()))),
            Task::ReadPods => Reply::Pods(world.cluster.pods.values().cloned().collect()),
            Task::ReadGroup => {
                let found = Some(world.cloud("main").clone());
                Reply::Group(Box::new(Look::new(ScalingGroupName::new("main"), Instant::now(), found)))
            }
            Task::ReadPauses => Reply::Pauses(Pauses::default()),
            Task::ReadNodesOfInstance => Reply::NodesOfInstance(Vec::new()),
            Task::EditNode(change) => Reply::Edited(change),
            Task::Evict(evictions) => {
                let result = if self.refuses_evictions { Err("no budget".to_owned()) } else { Ok(()) };
                world.cluster.pods.retain(|_, _| self.refuses_evictions);
                Reply::Evicted(evictions.into_iter().map(|eviction| (eviction.pod, result.clone())).collect())
            }
            Task::Terminate => match self.terminations.pop() {
                Some(error) => Reply::Terminated(Err(error), Instant::now()),
                None => Reply::Terminated(Ok(()), Instant::now()),
            },
            Task::Wait(until) => {
                world.now = until;
                return self.drain.settle(Reply::Waited, until);
            }
            other => panic!("{other:?}"),
        };
        self.done.push(name);
        self.drain.settle(reply, self.world.now);
    }

    fn run_until(&mut self, name: &str) {
        while self.done.last().is_none_or(|last| last != name) {
            self.perform(self.next(true));
        }
    }

    fn finish(&mut self) -> Ending {
        loop {
            match self.next(true) {
                Task::Finish(ending) => return ending,
                task => self.perform(task),
            }
        }
    }

    fn count(&self, name: &str) -> usize {
        self.done.iter().filter(|done| *done == name).count()
    }

    fn seconds(&self) -> u64 {
        elapsed(Timestamp::default(), self.world.now).as_secs()
    }
}

#[test]
fn every_step_is_recorded_first_and_the_termination_follows_live_reads() {
    let mut rig = Rig::new(Reason::Unneeded, None, "settleTime: 7s");
    let Ending::Removed(look) = rig.finish() else { panic!("{:?}", rig.done) };
    assert_eq!(
        rig.done.join(", "),
        "Mark, ReadPods, Evicting, ReadPods, Evict 1, ReadPods, Detaching, ReadPods, Evict 0, ReadGroup, \
         ReadPauses, Terminating, ReadPods, ReadNodesOfInstance, Terminate"
    );
    assert_eq!(rig.seconds(), 7);
    let group = look.found.unwrap();
    assert_eq!((group.desired, group.instances.len()), (0, 0));
}

#[test]
fn an_empty_node_leaves_its_load_balancers_the_settle_time_before_it_is_ended() {
    let mut rig = Rig::new(Reason::Empty, None, "settleTime: 30s");
    rig.world.cluster.pods.clear();
    let Task::EditNode(mark) = rig.next(true) else { panic!("the marks come first") };
    let now = rig.world.now;
    let edit = mark.edit(rig.world.node(&rig.node), now).unwrap();
    assert_eq!(edit.labels, [(LOAD_BALANCER_LABEL, Some("slipway".to_owned()))]);
    rig.run_until("Terminate");
    assert_eq!(rig.seconds(), 30);
}

#[test]
fn each_reason_treats_a_pod_that_will_not_leave_as_its_terms_say() {
    for (reason, is_evicted, ending) in [
        (Reason::Empty, false, "CalledOff"),
        (Reason::Retired, false, "CalledOff"),
        (Reason::Unneeded, true, "Failed"),
        (Reason::AboveMaxSize, true, "Failed"),
        (Reason::FailedProof, true, "Failed"),
        (Reason::Requested("ops".into()), true, "Failed"),
        (Reason::Deadline, true, "Removed"),
        (Reason::Unready, false, "Removed"),
    ] {
        let mut rig = Rig::new(reason.clone(), None, "settleTime: 0s, maxEvictionTime: 40s");
        rig.refuses_evictions = true;
        assert!(format!("{:?}", rig.finish()).starts_with(ending), "{reason:?}");
        assert_eq!(rig.count("Evict 1") > 0, is_evicted, "{reason:?}");
        assert_eq!(rig.seconds(), if is_evicted { 40 } else { 0 }, "{reason:?}");
    }
}

#[test]
fn the_grace_period_is_capped_only_where_it_is_longer() {
    for (own, expected) in [(600, Some(Duration::from_secs(45))), (30, None)] {
        let mut rig = Rig::new(Reason::Unneeded, None, "maxGracePeriod: 45s");
        Arc::make_mut(rig.world.cluster.pods.values_mut().next().unwrap()).grace = Duration::from_secs(own);
        rig.run_until("Evicting");
        rig.run_until("ReadPods");
        let Task::Evict(evictions) = rig.next(true) else { panic!("{:?}", rig.done) };
        assert_eq!(evictions[0].grace, expected);
    }
}

#[test]
fn a_pod_that_lands_just_before_the_call_keeps_the_instance() {
    let mut rig = Rig::new(Reason::Unneeded, None, "");
    rig.run_until("Terminating");
    rig.world.pods("late", 1, needs(100, 64), Some(&rig.node));
    assert!(matches!(rig.finish(), Ending::Failed(why) if why.contains("landed")));
    assert_eq!(rig.count("Terminate"), 0);
}

#[test]
fn a_stale_view_evicts_and_terminates_nothing() {
    for step in ["Evicting", "Detaching", "Evict 0", "ReadNodesOfInstance"] {
        let mut rig = Rig::new(Reason::Unneeded, None, "");
        rig.run_until(step);
        assert_eq!(rig.next(false), Task::Wait(Timestamp::MAX), "{step}");
    }
}

#[test]
fn a_call_that_may_have_landed_is_not_repeated_or_called_off_while_aws_may_lag() {
    let mut rig = Rig::new(Reason::Unneeded, None, "");
    rig.terminations.push(CloudError::Unknown("no reply".into()));
    rig.run_until("Terminate");
    rig.drain.call_off("it is paused".into());
    while rig.seconds() < 14 {
        rig.perform(rig.next(true));
    }
    rig.world.cloud("main").instances.clear();
    assert!(matches!(rig.finish(), Ending::Removed(_)));
    assert_eq!(rig.count("Terminate"), 1);
}

#[test]
fn a_throttled_call_is_made_six_times_and_a_refused_one_once() {
    for (error, calls) in [(CloudError::Throttled("no".into()), 6), (CloudError::Refused("no".into()), 1)] {
        let mut rig = Rig::new(Reason::Unneeded, None, "");
        rig.terminations = vec![error; 10];
        assert_eq!(rig.finish(), Ending::Failed("no".into()));
        assert_eq!(rig.count("Terminate"), calls);
    }
}

#[test]
fn a_new_leader_waits_out_the_lag_before_it_repeats_a_call() {
    let mut rig = Rig::new(Reason::Unneeded, Some(Step::Terminating), "");
    rig.run_until("Terminate");
    assert_eq!(rig.seconds(), 10);
}

#[test]
fn a_new_leader_undoes_only_an_unbegun_drain_that_rests_on_the_plan() {
    assert!(matches!(Rig::new(Reason::Unneeded, Some(Step::Settling), "").finish(), Ending::CalledOff(_)));
    assert!(matches!(Rig::new(Reason::Unneeded, Some(Step::Evicting), "").finish(), Ending::Removed(_)));
    assert!(matches!(Rig::new(Reason::AboveMaxSize, Some(Step::Settling), "").finish(), Ending::Removed(_)));
}

#[test]
fn a_volume_that_stays_attached_is_waited_for_until_the_detach_timeout() {
    let mut rig = Rig::new(Reason::Unneeded, None, "settleTime: 0s, volumeDetachTimeout: 75s");
    let cluster = &mut rig.world.cluster;
    Arc::make_mut(cluster.pods.values_mut().next().unwrap()).claims.push("default/data".into());
    let volume = Some("disk".into());
    cluster
        .claims
        .insert("default/data".into(), Arc::new(Claim { volume: volume.clone(), ..Claim::default() }));
    cluster.attachments.insert("a".into(), Arc::new(Attachment { node: rig.node.as_str().into(), volume }));
    assert!(matches!(rig.finish(), Ending::Removed(_)));
    assert_eq!(rig.seconds(), 75);
}

#[test]
fn no_decrement_is_made_that_would_leave_aws_an_unprotected_instance_to_end() {
    for is_protected in [false, true] {
        let mut rig = Rig::new(Reason::Unneeded, None, "");
        rig.world.launch("main", "a");
        let group = rig.world.cloud("main");
        (group.desired, group.instances[1].protected) = (1, is_protected);
        assert_eq!(matches!(rig.finish(), Ending::Removed(_)), is_protected);
        assert_eq!(rig.count("Terminate"), usize::from(is_protected));
    }
}

#[test]
fn an_instance_beyond_the_desired_capacity_goes_without_lowering_it_further() {
    let mut rig = Rig::new(Reason::Unneeded, None, "");
    rig.world.launch("main", "a");
    let group = rig.world.cloud("main");
    (group.min, group.desired, group.instances[1].protected) = (1, 1, true);
    let Ending::Removed(look) = rig.finish() else { panic!("{:?}", rig.done) };
    let group = look.found.unwrap();
    assert_eq!((group.desired, group.instances.len()), (1, 1));
}

#[test]
fn a_surge_ends_soon_if_the_replica_set_makes_no_successor() {
    let mut rig = Rig::new(Reason::Requested("consolidation".into()), None, "");
    let deployment = OwnerRef {
        api_version: "apps/v1".into(),
        kind: "Deployment".into(),
        name: "web".into(),
        uid: "d".into(),
    };
    let controllers = &mut rig.world.cluster.controllers;
    Arc::make_mut(controllers.get_mut("web").unwrap()).owner = Some(Arc::new(deployment));
    controllers.insert("d".into(), Arc::default());
    let release = serde_json::json!({
        "since": rig.world.now, "replicaSet": "web", "replicaSetUid": "web", "hash": "1", "addedSafeToEvict": false,
    });
    rig.world.annotate("web", "slipway.dev/surge", &release.to_string());
    rig.refuses_evictions = true;
    let Ending::Failed(why) = rig.finish() else { panic!("{:?}", rig.done) };
    assert!(why.contains("has not been created") && rig.seconds() < 40, "{why} after {}s", rig.seconds());
}

#[test]
fn a_group_that_has_come_down_to_min_size_during_a_drain_is_not_decremented() {
    let mut rig = Rig::new(Reason::Unneeded, None, "");
    rig.run_until("Detaching");
    rig.world.put(Kind::NodeGroup, "main", "autoScalingGroup: main, minSize: 1, maxSize: 5");
    let Ending::Failed(why) = rig.finish() else { panic!("{:?}", rig.done) };
    assert!(why.contains("minSize") && rig.count("Terminate") == 0, "{why}");
}
