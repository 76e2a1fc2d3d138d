//! Which nodes count as outdated or aged.

use slipway_core::autoscale::{Inquiry, Outcome, Reply, list_nodes};
use slipway_core::cloud::{InstanceDetails, Market};

use crate::rig::Rig;
use crate::world::needs;

fn busy(settings: &str) -> Rig {
    let (mut rig, nodes) = Rig::new(1, "pricePerHour: 1", settings);
    rig.world.pods("web", 1, needs(3000, 64), Some(&nodes[0]));
    rig.step();
    rig
}

/// For each node, the word for what is outdated.
fn outdated(rig: &mut Rig) -> Vec<&'static str> {
    rig.poll();
    let round = rig.step();
    let group = &round.plans.fleet.groups[0];
    group.members.iter().map(|member| group.outdated(member).map_or("", |why| why.word())).collect()
}

fn change_template(rig: &mut Rig) {
    rig.world.pass(60);
    rig.world.launch_of("main").template = "version 2".into();
    rig.world.cloud("main").instances[0].outdated = true;
}

#[test]
fn a_change_of_the_template_or_the_type_outdates_a_node_until_it_is_taken_back() {
    let mut rig = busy("");
    change_template(&mut rig);
    assert_eq!(outdated(&mut rig), ["template"]);
    rig.world.launch_of("main").template.clear();
    assert_eq!(outdated(&mut rig), [""]);
    rig.world.launch_of("main").types[0].name = "larger".into();
    assert_eq!(outdated(&mut rig), ["type"]);
}

#[test]
fn an_edit_of_the_groups_labels_outdates_nothing() {
    let mut rig = busy("disruption: {replaceOutdated: true}");
    let tag = "k8s.io/cluster-autoscaler/node-template/label/team";
    rig.world.cloud("main").tags.insert(tag.into(), "web".into());
    rig.world.launch_of("main").labels.insert("tier".into(), "front".into());
    assert_eq!(outdated(&mut rig), [""]);
}

#[test]
fn a_node_that_was_asked_for_after_the_change_is_current_whatever_aws_says_of_it() {
    let mut rig = busy("");
    change_template(&mut rig);
    outdated(&mut rig);
    rig.world.pass(60);
    rig.world.pods("more", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    rig.world.launch("main", "a");
    rig.world.cloud("main").instances[1].outdated = true;
    assert_eq!(outdated(&mut rig), ["template", ""]);
}

#[test]
fn a_new_image_behind_a_parameter_outdates_a_node_once_ec2_knows_the_instance() {
    let mut rig = busy("");
    rig.world.launch_of("main").parameter_images = vec!["ami-2".into()];
    assert_eq!(outdated(&mut rig), [""]);

    let id = rig.world.cloud("main").instances[0].id.clone();
    let old = InstanceDetails::new(id.clone(), Market::OnDemand, Some("ami-1".into()));
    for (found, word) in [(vec![], ""), (vec![old], "image")] {
        assert_eq!(std::mem::take(&mut rig.inquiries), [Inquiry::Instances(vec![id.clone()])]);
        rig.settle(Outcome::Answered(Reply::Instances(Ok(found))));
        rig.world.pass(2);
        assert_eq!(outdated(&mut rig), [word]);
    }
    rig.world.launch_of("main").parameter_images = vec!["ami-1".into()];
    assert_eq!(outdated(&mut rig), [""]);
}

#[test]
fn the_list_of_nodes_shows_both_and_only_the_switches_make_moves() {
    for (disruption, is_aged, why) in [
        ("", false, None),
        ("maxNodeAge: 2h", false, None),
        ("maxNodeAge: 1m", true, Some("it is older than 1m")),
        ("replaceOutdated: true", false, Some("its group's launch template has changed")),
    ] {
        let mut rig = busy(&format!("disruption: {{{disruption}}}"));
        change_template(&mut rig);
        rig.poll();
        let round = rig.step();
        let node = list_nodes(&round.plans, &rig.world.cluster, rig.world.now).remove(0);
        assert_eq!((node.outdated.is_some(), node.is_aged), (true, is_aged), "{disruption}");
        let proposed = rig.world.judge(|judge| slipway_core::disruption::proposals(&round.plans, judge));
        assert_eq!(proposed.first().and_then(|proposal| proposal.why.as_deref()), why);
    }
}
