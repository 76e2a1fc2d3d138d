//! Random sequences of what release teams do, against the model.

use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree;
use slipway_core::cluster::Pod;
use slipway_core::gate::{Action, Identity};
use slipway_core::time::Timestamp;

use crate::model::{CHECKS, Gate, Model, Sighting, TIERS, Word};
use crate::property::{check, runner};
use crate::stage::{Fault, Stage, app};

const IMAGES: [Word; 3] = ["shop:1", "shop:2", "shop:3"];
const SEQUENCES: u32 = 500;
const STEPS: usize = 40;

#[derive(Clone, Debug)]
enum Step {
    Deploy(Word, Word),
    Scale(Word, u32),
    Verdict(Action, Word, Word),
    PutGate(Word, Gate),
    /// As with a new annotation.
    ApplyGateAgain(Word),
    DeleteGate(Word),
    Bypass(bool),
    SetInPlace {
        tier: Word,
        image: Word,
        has_webhook: bool,
    },
    StopAgent,
    StartAgent,
}

fn step() -> impl Strategy<Value = Step> {
    let (tier, image, check) = (|| select(&TIERS), || select(&IMAGES), || select(&CHECKS));
    let name = || select(&["first", "second"]);
    let gate = (proptest::option::of(tier()), subsequence(CHECKS.to_vec(), 0..=CHECKS.len()), weighted(0.8))
        .prop_map(|(tier, checks, enforces)| Gate { tier, checks: checks.into_iter().collect(), enforces });
    let action = prop_oneof![3 => Just(Action::Approve), 2 => select(Action::ALL)];
    prop_oneof![
        5 => (tier(), image()).prop_map(|(tier, image)| Step::Deploy(tier, image)),
        3 => (tier(), 0..3u32).prop_map(|(tier, replicas)| Step::Scale(tier, replicas)),
        5 => (action, image(), check()).prop_map(|(action, image, check)| Step::Verdict(action, image, check)),
        4 => (name(), gate).prop_map(|(name, gate)| Step::PutGate(name, gate)),
        1 => name().prop_map(Step::ApplyGateAgain),
        1 => name().prop_map(Step::DeleteGate),
        1 => weighted(0.3).prop_map(Step::Bypass),
        1 => (tier(), image(), any::<bool>())
            .prop_map(|(tier, image, has_webhook)| Step::SetInPlace { tier, image, has_webhook }),
        1 => Just(Step::StopAgent),
        2 => Just(Step::StartAgent),
    ]
}

fn sequences() -> impl Strategy<Value = Vec<Step>> {
    vec(step(), STEPS)
}

struct Play {
    stage: Stage,
    model: Model,
    started: BTreeSet<String>,
}

fn word(words: [Word; 3], text: &str) -> Word {
    words.into_iter().find(|word| *word == text).unwrap()
}

fn tier_and_image(pod: &Pod) -> (Word, Word) {
    (word(TIERS, &pod.labels["tier"]), word(IMAGES, &pod.containers[0].image))
}

fn revision_id(image: Word) -> String {
    let version = image.rsplit(':').next().unwrap().to_owned();
    Identity { namespace: "shop".into(), workload: "shop".into(), version, images: vec![image.into()] }.id("")
}

impl Play {
    fn put_gate(&mut self, name: Word, gate: Gate) {
        let selector = gate.tier.map(|tier| format!("selector: {{matchLabels: {{tier: {tier}}}}},"));
        let mode = if gate.enforces { "enforce" } else { "audit" };
        self.stage
            .gate(name, &format!("{} mode: {mode}, checks: {:?}", selector.unwrap_or_default(), gate.checks));
        self.model.gates.insert(name, gate);
    }

    fn give(&mut self, action: Action, image: Word, check: Word) {
        let run = self.stage.revisions.get(&revision_id(image)).and_then(|revision| revision.runs.get(check));
        let was_cleared = run.is_some_and(|run| run.state.clears());
        if self.stage.decide_by_id(&revision_id(image), action, check).is_err() {
            return;
        }
        match action {
            Action::Approve | Action::Override if was_cleared => {}
            Action::Approve | Action::Override => {
                self.model.rejected.remove(&(image, check));
                self.model.approved.insert((image, check));
            }
            Action::Retry => _ = self.model.rejected.remove(&(image, check)),
            Action::Reject => self.model.say_no(image, check),
            Action::Revoke => {
                self.model.say_no(image, check);
                self.model.revoke(image);
            }
        }
    }

    fn set_in_place(&mut self, tier: Word, image: Word, has_webhook: bool) -> Result<(), String> {
        let Some(before) = self.stage.pod(tier).filter(|pod| pod.node.is_some()) else { return Ok(()) };
        let mut after = (**before).clone();
        Arc::make_mut(&mut after.containers)[0].image = image.into();
        if has_webhook && after != **before {
            let is_refused = self.stage.judge(|judge| judge.object_to_image_change(before, &after).is_some());
            if is_refused || self.stage.is_agent_down {
                return Ok(());
            }
            if !self.stage.is_bypassed && !self.model.may_start(tier, image) {
                return Err(format!("admission let {image} be set on a pod of {tier}"));
            }
        }
        self.stage.set_image_in_place(tier, image);
        Ok(())
    }

    fn take(&mut self, step: Step) -> Result<(), String> {
        match step {
            Step::Deploy(tier, image) => self.stage.deploy(&app(tier, image)),
            Step::Scale(tier, replicas) if self.stage.apps.contains_key(tier) => {
                self.stage.scale(tier, replicas)
            }
            Step::Scale(..) => {}
            Step::Verdict(action, image, check) => self.give(action, image, check),
            Step::PutGate(name, gate) => self.put_gate(name, gate),
            Step::ApplyGateAgain(name) => {
                if let Some(gate) = self.model.gates.get(name).cloned() {
                    self.put_gate(name, gate);
                }
            }
            Step::DeleteGate(name) => {
                self.stage.delete_gate(name);
                self.model.gates.remove(name);
            }
            Step::Bypass(is_on) => {
                self.stage.tick(2);
                self.stage.is_bypassed = is_on;
                self.stage.settle();
            }
            Step::SetInPlace { tier, image, has_webhook } => self.set_in_place(tier, image, has_webhook)?,
            Step::StopAgent => self.stage.is_agent_down = true,
            Step::StartAgent => self.stage.start_agent(),
        }
        Ok(())
    }

    fn show_model(&mut self) {
        let stage = &self.stage;
        let last_edit = stage.config.gates.values().map(|gate| gate.stamp.updated_at).max();
        let is_old = |time: Timestamp| Some(time) <= last_edit;
        let sighting = |pod: &Arc<Pod>| {
            let (tier, image) = tier_and_image(pod);
            let is_as_made =
                stage.apps[tier].images[0] == image && is_old(pod.created.max(pod.containers_written));
            Sighting { tier, image, predates_gates: is_as_made && self.started.contains(&pod.name) }
        };
        let pods: Vec<Sighting> = stage.cluster.pods.values().map(sighting).collect();
        let idle =
            stage.apps.values().filter(|app| app.replicas == 0 && app.kind != "Job").map(|app| Sighting {
                tier: app.name,
                image: word(IMAGES, &app.images[0]),
                predates_gates: is_old(stage.cluster.controllers[app.name].created),
            });
        self.model.look(&pods, &idle.collect::<Vec<_>>());
    }

    fn compare(&mut self) -> Result<(), String> {
        let stage = &self.stage;
        for pod in stage.cluster.pods.values() {
            let (tier, image) = tier_and_image(pod);
            let (runs, may_start) = (pod.node.is_some(), self.model.may_start(tier, image));
            if runs && self.started.insert(pod.name.clone()) && !may_start && !stage.is_bypassed {
                return Err(format!("{pod} started with {image}"));
            }
            if stage.is_agent_down {
                continue;
            }
            if !runs && self.model.must_start(tier, image) {
                return Err(format!("{pod} is held, though {image} has passed"));
            }
            let is_named =
                stage.survey.findings.unchecked.values().any(|pods| pods.contains(&pod.to_string()));
            let was_revoked =
                stage.revisions.get(&revision_id(image)).is_some_and(|found| found.revocations > 0);
            if runs && !may_start && !is_named && !was_revoked {
                return Err(format!("{pod} runs {image} unchecked, and is not named"));
            }
        }
        Ok(())
    }
}

fn play(steps: &[Step], fault: Option<Fault>) -> Result<(), String> {
    let mut play = Play { stage: Stage::new(), model: Model::default(), started: BTreeSet::new() };
    play.stage.fault = fault;
    for (index, step) in steps.iter().enumerate() {
        let at_step = |why| format!("at step {index}, {step:?}: {why}");
        play.take(step.clone()).map_err(at_step)?;
        if !play.stage.is_agent_down {
            play.show_model();
        }
        play.compare().map_err(at_step)?;
    }
    Ok(())
}

#[test]
fn no_sequence_starts_a_pod_that_the_model_holds_or_leaves_one_unnamed() {
    let count = std::env::var("SLIPWAY_GATE_SEQUENCES").map_or(SEQUENCES, |count| count.parse().unwrap());
    check(count, sequences(), |steps| assert_eq!(play(steps, None), Ok(())));
}

#[test]
fn the_model_catches_each_fault_that_is_put_back() {
    for fault in [Fault::ReleasesWholeRevisions, Fault::ReleasesInALapse, Fault::AdoptsAtRestart] {
        let mut runner = runner(SEQUENCES);
        let mut sequence = || sequences().new_tree(&mut runner).unwrap().current();
        let caught = (0..SEQUENCES).find_map(|_| play(&sequence(), Some(fault)).err());
        println!("{fault:?}: {}", caught.unwrap_or_else(|| panic!("{fault:?} went unnoticed")));
    }
}
