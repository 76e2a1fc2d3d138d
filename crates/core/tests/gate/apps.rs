//! Apps: which workloads a Gate covers, and which of them share a run.

use slipway_core::gate::{AGENT, Action, Revision, Run, RunState};
use slipway_core::spec::Kind;
use slipway_core::time::Timestamp;

use crate::stage::{App, Stage, app, labels};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn part(name: &'static str, image: &str, more: &[(&str, &str)]) -> App {
    App { labels: labels(&[&[("tier", name)], more].concat()), ..app(name, image) }
}

/// The revisions of the app `store`, newest first, with their runs of the check `a`.
#[derive(Default)]
struct Store(Vec<Revision>);

impl Store {
    /// Returns the lead of the new revision's run.
    fn add(&mut self, name: &'static str, image: &str, app_version: Option<&str>) -> String {
        self.add_decided(name, image, app_version, None)
    }

    /// The same, with a verdict that was given before its pods came.
    fn add_decided(
        &mut self,
        name: &'static str,
        image: &str,
        app_version: Option<&str>,
        verdict: Option<Action>,
    ) -> String {
        let mut more = vec![("slipway.dev/app", "store")];
        more.extend(app_version.map(|version| ("slipway.dev/app-version", version)));
        let mut stage = Stage::new();
        stage.gate("all", "checks: [a]");
        stage.deploy(&part(name, image, &more));
        let mut revision = stage.revision(name).clone();
        if let Some(action) = verdict {
            revision.decide("a", action, "", "someone", NOW).unwrap();
        }
        for changed in revision.join_round("a", &self.0, NOW) {
            let known = self.0.iter_mut().find(|known| known.id == changed.id).unwrap();
            *known = changed;
        }
        self.0.insert(0, revision);
        self.run(0).lead.clone()
    }

    fn run(&self, place: usize) -> &Run {
        &self.0[place].runs["a"]
    }

    fn set_all(&mut self, state: RunState) {
        for revision in &mut self.0 {
            revision.runs.get_mut("a").unwrap().finish(state, "", AGENT, NOW);
        }
    }
}

#[test]
fn workloads_that_arrive_together_share_a_run_and_a_later_one_only_if_its_version_is_the_same() {
    let mut store = Store::default();
    let lead = store.add("web", "web:1", None);
    assert_eq!(store.add("cart", "cart:7", None), lead);
    store.set_all(RunState::Passed);
    assert_eq!(store.add("mail", "mail:1", None), lead);
    assert_eq!(store.run(0).state, RunState::Passed);
    assert_ne!(store.add("search", "search:3", None), lead);
    assert_eq!(store.run(0).state, RunState::Pending);
}

#[test]
fn a_given_version_decides_whenever_its_workloads_come() {
    let mut store = Store::default();
    let lead = store.add("web", "web:1", Some("spring"));
    assert_ne!(store.add("mail", "mail:1", Some("summer")), lead);
    store.set_all(RunState::Passed);
    assert_eq!(store.add("cart", "cart:7", Some("spring")), lead);
}

#[test]
fn new_code_under_an_old_version_does_not_inherit_its_pass() {
    let mut store = Store::default();
    let old = store.add("web", "web:1", Some("same"));
    store.add("cart", "cart:1", Some("same"));
    store.set_all(RunState::Passed);
    let new = store.add("web", "web:2", Some("same"));
    assert_ne!(new, old);
    assert_eq!(store.add("cart", "cart:2", Some("same")), new);
    assert_eq!(store.run(0).state, RunState::Pending);
}

#[test]
fn a_mended_workload_takes_along_those_that_waited_with_it() {
    let mut store = Store::default();
    store.add("web", "web:1", None);
    store.add("cart", "cart:1", None);
    store.set_all(RunState::Failed);
    let lead = store.add("web", "web:2", None);
    assert_eq!((&store.run(1).lead, store.run(1).state), (&lead, RunState::Pending));
    assert_eq!(store.run(2).state, RunState::Failed);
}

#[test]
fn a_no_wins_over_an_early_approval_whichever_workload_comes_first() {
    for verdicts in [[Action::Reject, Action::Approve], [Action::Approve, Action::Reject]] {
        let mut store = Store::default();
        store.add_decided("web", "web:1", Some("spring"), Some(verdicts[0]));
        store.add_decided("cart", "cart:2", Some("spring"), Some(verdicts[1]));
        assert!(store.run(0).is_rejected() && store.run(1).is_rejected(), "{verdicts:?}");
    }
}

#[test]
fn after_a_rejection_the_mended_app_is_decided_on_anew_without_the_rejected_image() {
    for early in [None, Some(Action::Approve)] {
        let mut store = Store::default();
        store.add_decided("web", "web:1", None, Some(Action::Reject));
        store.add("cart", "cart:1", None);
        store.add_decided("web", "web:2", None, early);
        let expected = if early.is_none() { RunState::Pending } else { RunState::Failed };
        assert_eq!([store.run(1).state, store.run(2).state], [expected, RunState::Failed]);
    }
}

#[test]
fn a_tag_inherits_no_pass_if_it_is_latest_or_if_its_app_has_gone() {
    for (tag, is_present) in [("latest", true), ("1.0", false)] {
        let mut store = Store::default();
        let old = store.add("web", &format!("web:{tag}"), None);
        store.set_all(RunState::Passed);
        for owner in store.0[0].owners.values_mut() {
            owner.is_present = is_present;
        }
        assert_ne!(store.add("cart", &format!("cart:{tag}"), None), old, "{tag}");
    }
}

#[test]
fn a_gate_covers_the_apps_that_it_lists_under_any_of_their_names() {
    for key in ["slipway.dev/app", "keptn.sh/app", "app.kubernetes.io/part-of"] {
        let mut stage = Stage::new();
        stage.gate("some", "apps: [store, lone], checks: [a]");
        stage.deploy(&part("web", "web:1", &[(key, "store")]));
        stage.deploy(&part("blog", "blog:1", &[(key, "news")]));
        stage.deploy(&part("lone", "lone:1", &[]));
        assert_eq!(["web", "blog", "lone"].map(|name| stage.runs(name)), [false, true, false], "{key}");
    }
}

#[test]
fn annotations_name_post_checks_and_a_task_for_before_and_after_runs_twice() {
    let mut stage = Stage::new();
    stage.put(Kind::Check, "a.post", "external: {}");
    let keptn = [
        ("keptn.sh/pre-deployment-tasks", "a"),
        ("keptn.sh/post-deployment-tasks", "a"),
        ("keptn.sh/post-deployment-evaluations", "b"),
    ];
    stage.deploy(&App { annotations: labels(&keptn), ..part("web", "web:1", &[]) });
    stage.decide("web", Action::Approve, "a");
    stage.edit_pod("web", |pod| pod.ready = true);
    assert_eq!(Vec::from_iter(stage.revision("web").runs.keys()), ["a", "a.post", "b"]);

    stage.deploy(&App {
        annotations: labels(&[("slipway.dev/post-checks", "post")]),
        ..part("cart", "cart:1", &[])
    });
    assert!(stage.runs("cart"));
    stage.edit_pod("cart", |pod| pod.ready = true);
    assert_eq!(Vec::from_iter(stage.revision("cart").runs.keys()), ["post"]);
}
