//! A fleet's requests: each is carried out once, whatever AWS answers.

use slipway_core::autoscale::{Abandoning, Attach, Effect, FleetLaunch, Outcome};
use slipway_core::cloud::{ATTACH_TAG, CloudError, LAUNCH_TAG, Life};
use slipway_core::cluster::{Needs, Node, ZONE_LABEL};
use slipway_core::fleet::Pauses;

use crate::shop::{Shop, described, launches};
use crate::world::{needs, one_per_node};

const SOLD_OUT: &str = "InsufficientInstanceCapacity";

/// Three pods that each need a small node in the zone `a`, and the request for them.
fn ordered(fleet: &str) -> (Shop, FleetLaunch) {
    let mut shop = Shop::new(fleet, "", "");
    let node_selector = [(ZONE_LABEL.into(), "a".into())].into();
    shop.rig.world.pods(
        "web",
        3,
        Needs { node_selector, anti_affinity: one_per_node("web"), ..needs(1000, 512) },
        None,
    );
    let [launch] = &shop.launches()[..] else { panic!("there is not one request") };
    (shop, launch.clone())
}

fn lose(shop: &mut Shop, launch: &FleetLaunch) {
    let result = Err(CloudError::Unknown("timed out".into()));
    shop.rig.settle(Outcome::Launched { launch: Box::new(launch.clone()), result });
}

fn attachment(effects: &[Effect]) -> Option<Attach> {
    effects.iter().find_map(|effect| match effect {
        Effect::Attach(attach) => Some(attach.clone()),
        _ => None,
    })
}

#[test]
fn a_request_names_the_templates_version_and_has_the_groups_tags_and_its_own() {
    let (shop, FleetLaunch { request, .. }) = ordered("");
    assert_eq!((request.template_id.as_str(), request.version, request.count), ("lt-1", 7, 3));
    let tags = [(ATTACH_TAG, "main"), (LAUNCH_TAG, &request.token), ("team", "shop")];
    assert_eq!(request.tags, tags.map(|(key, value)| (key.to_owned(), value.to_owned())).into());
    assert!(shop.saved.contains(&request.token));
}

#[test]
fn nothing_is_launched_until_the_request_has_been_saved() {
    let mut shop = Shop::new("", "", "");
    shop.run();
    shop.rig.world.pods("web", 1, needs(1000, 512), None);
    assert!(launches(shop.rig.step_unsaved().effects).is_empty());
    assert!(launches(shop.rig.settle(Outcome::Saved(Err("denied".into())))).is_empty());
    let later: Vec<_> = (0..60).flat_map(|_| launches(shop.run_after(1))).collect();
    assert_eq!(described(&later), "1 on-demand c5.large");
}

#[test]
fn a_request_that_may_not_have_arrived_is_sent_again_unchanged_by_whoever_leads() {
    for is_restarted in [false, true] {
        let (mut shop, launch) = ordered("");
        if is_restarted {
            shop.restart();
        } else {
            lose(&mut shop, &launch);
        }
        shop.rig.world.launch_of("main").blueprint.as_mut().unwrap().version = 8;
        let again: Vec<_> = (0..10).flat_map(|_| launches(shop.run_after(1))).map(|it| it.request).collect();
        assert_eq!(again, [launch.request]);
    }
}

#[test]
fn instances_whose_reply_was_lost_are_found_by_their_tag_and_not_asked_for_again() {
    let (mut shop, launch) = ordered("");
    shop.launch(&launch, 3);
    shop.restart();
    let effects: Vec<_> = (0..10).flat_map(|_| shop.run_after(1)).collect();
    assert_eq!(attachment(&effects).unwrap().instances, ["i-1", "i-2", "i-3"]);
    assert!(launches(effects).is_empty());
}

#[test]
fn an_old_token_is_not_used_again() {
    let (mut shop, launch) = ordered("");
    shop.rig.world.pass(6 * 60);
    shop.restart();
    let later: Vec<_> = (0..90).flat_map(|_| launches(shop.run_after(1))).collect();
    assert_eq!(described(&later), "3 on-demand c5.large");
    assert_ne!(later[0].request.token, launch.request.token);
}

#[test]
fn an_instance_that_no_memory_has_is_attached_and_then_loses_its_tag() {
    let (mut shop, launch) = ordered("");
    shop.launch(&launch, 1);
    shop.rig.world.cluster.pods.clear();
    shop.saved = "{}".to_owned();
    shop.restart();
    let attach = attachment(&shop.run()).unwrap();
    assert_eq!(attach.instances, ["i-1"]);
    shop.attach("i-1");
    shop.rig.settle(Outcome::Attached { attach, result: Ok(()) });
    assert!(shop.run_after(1).iter().any(|effect| matches!(effect, Effect::Untag(ids) if *ids == ["i-1"])));
}

#[test]
fn an_instance_is_attached_only_once_it_runs_and_as_far_as_the_group_has_room() {
    let (mut shop, launch) = ordered("");
    shop.reply(&launch, 3, "");
    shop.instances[0].life = Life::Pending;
    let attach = attachment(&shop.run_after(1)).unwrap();
    assert_eq!(attach.instances, ["i-2", "i-3"]);

    let mut live = shop.rig.world.cloud("main").clone();
    live.max = 1;
    assert_eq!(attach.check(Some(&live)).unwrap(), ["i-2"]);
    live.desired = 1;
    assert!(attach.check(Some(&live)).unwrap_err().to_string().contains("at its maximum of 1"));
}

#[test]
fn the_rest_of_a_partial_success_is_planned_again_at_once_on_another_type() {
    let (mut shop, launch) = ordered("");
    shop.reply(&launch, 1, SOLD_OUT);
    assert_eq!(shop.order(), "2 on-demand m5.large");
}

#[test]
fn a_stock_out_bars_the_offer_for_longer_each_time() {
    let only = "requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [c5.large]}]";
    let (mut shop, mut launch) = ordered(only);
    for minutes in [3, 6, 12] {
        shop.reply(&launch, 0, SOLD_OUT);
        assert!(launches(shop.run_after(minutes * 60 - 1)).is_empty());
        let explanation = shop.rig.explain_pod("web");
        assert!(explanation.contains(SOLD_OUT), "{explanation}");
        shop.restart();
        assert!(shop.launches().is_empty(), "the bar has been saved");
        launch = launches(shop.run_after(1)).remove(0);
    }
}

#[test]
fn spot_that_is_sold_out_or_over_its_quota_falls_back_to_on_demand() {
    let (mut shop, launch) = ordered("markets: [spot, on-demand]");
    shop.reply(&launch, 0, "MaxSpotInstanceCountExceeded");
    assert_eq!(shop.order(), "3 on-demand c5.large");

    let (mut shop, mut launch) = ordered("markets: [spot, on-demand]");
    let mut rounds = 0;
    while described(std::slice::from_ref(&launch)).contains("spot") {
        shop.reply(&launch, 0, SOLD_OUT);
        launch = shop.launches().remove(0);
        rounds += 1;
    }
    assert_eq!((described(&[launch]).as_str(), rounds), ("3 on-demand c5.large", 1));
}

#[test]
fn a_call_that_is_refused_whole_is_reported_and_not_repeated_for_each_type() {
    let (mut shop, launch) = ordered("");
    let result = Err(CloudError::Refused("CreateFleet: UnauthorizedOperation: not allowed".into()));
    shop.rig.settle(Outcome::Launched { launch: Box::new(launch), result });
    assert!((0..60).all(|_| launches(shop.run_after(1)).is_empty()));
    let alerts = shop.rig.alerts();
    assert!(alerts.contains("UnauthorizedOperation"), "{alerts}");
}

#[test]
fn an_instance_that_cannot_be_attached_is_ended_only_if_it_has_no_node() {
    let (mut shop, launch) = ordered("");
    shop.reply(&launch, 3, "");
    shop.register("i-1");
    let mut abandoned = Vec::new();
    for _ in 0..200 {
        for effect in shop.run_after(1) {
            match effect {
                Effect::Attach(attach) => {
                    shop.rig
                        .settle(Outcome::Attached { attach, result: Err(CloudError::Refused("no".into())) });
                }
                Effect::Abandon(abandon) => {
                    shop.instances.retain(|instance| instance.id != abandon.instance.as_str());
                    abandoned.push(abandon.clone());
                    shop.rig.settle(Outcome::Abandoned { abandon, verdict: Some(Abandoning::Terminate) });
                }
                _ => {}
            }
        }
    }
    assert_eq!(Vec::from_iter(abandoned.iter().map(|it| it.instance.as_str())), ["i-2", "i-3"]);
    let alerts = shop.rig.alerts();
    assert!(alerts.contains("cannot attach i-1 to main"), "{alerts}");

    let (abandon, unpaused) = (&abandoned[0], Pauses::default());
    let node = Node::clone(&shop.rig.world.cluster.nodes["i-1"]);
    assert_eq!(abandon.check(&[], &[], &unpaused), Abandoning::Terminate);
    assert_eq!(abandon.check(&[], &[node], &unpaused), Abandoning::Keep);
    assert_eq!(abandon.check(&["other".into()], &[], &unpaused), Abandoning::IsInAGroup);
}

#[test]
fn a_dry_run_launches_nothing() {
    let mut shop = Shop::new("", "dryRun: true", "");
    shop.rig.world.pods("web", 1, needs(1000, 512), None);
    assert_eq!(shop.order(), "");
}
