//! What users do during a fault run. Any of it may fail; only what was acknowledged is remembered.

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use reqwest::Method;
use serde_json::{Value as Json, json};

use super::stage::{NAMESPACE, Stage};
use crate::kubernetes::path;
use crate::objects::{deployment, merged, spec};

pub const APPS: [&str; 4] = ["gated-0", "gated-1", "permit-0", "permit-1"];
/// Two Checks that are always written together, each with the write's serial number.
pub const PAIR: [&str; 2] = ["left", "right"];
/// The serial number in a change that must be refused whole.
pub const REFUSED: u32 = 0;

#[derive(Clone, Debug)]
pub enum Write {
    Config { serial: u32 },
    Verdict { app: &'static str, version: u32, state: &'static str },
}

#[derive(Clone, Copy, Default)]
struct Version {
    number: u32,
    has_verdict: bool,
}

#[derive(Default)]
struct Log {
    acknowledged: Vec<Write>,
    serial: u32,
    /// By app.
    latest: [Version; APPS.len()],
    is_finishing: bool,
}

pub struct Traffic(Mutex<Log>);

fn container(version: u32) -> Json {
    json!({"containers": [{"name": "main", "image": format!("slow-to-stop:{version}"), "resources": {"requests": {"cpu": "1200m"}}}]})
}

impl Traffic {
    pub fn start(stage: &Stage) -> Traffic {
        for app in APPS {
            let scheduler = if app.starts_with("permit") { "slipway" } else { "default-scheduler" };
            let template = merged(container(1), json!({"schedulerName": scheduler}));
            stage.sandbox.kubernetes.create(deployment(NAMESPACE, app, 2, "", template));
        }
        let first = Version { number: 1, has_verdict: false };
        Traffic(Mutex::new(Log { latest: [first; APPS.len()], ..Log::default() }))
    }

    pub fn acknowledged(&self) -> Vec<Write> {
        self.0.lock().acknowledged.clone()
    }

    pub fn step(&self, stage: &Stage, random: &mut StdRng) {
        let (app, action, replicas) =
            (random.random_range(0..APPS.len()), random.random_range(0..10), random.random_range(0..=4));
        let is_decided = self.0.lock().latest[app].has_verdict;
        match action {
            0..=3 if !is_decided => _ = self.decide(stage, app, replicas > 0),
            0 | 1 => _ = self.roll_out(stage, app),
            2..=5 => _ = patch(stage, app, json!({"replicas": replicas})),
            6..=8 => self.change_config(stage),
            _ => {
                let half_bad = [
                    numbered(PAIR[0], REFUSED),
                    spec("Gate", "broken", "namespaces: [shop], checks: [no-such-check]"),
                ];
                assert_ne!(stage.cli("apply -f -", &half_bad.join("---\n")).code, 0);
            }
        }
    }

    fn roll_out(&self, stage: &Stage, app: usize) -> bool {
        let version = {
            let latest = &mut self.0.lock().latest[app];
            *latest = Version { number: latest.number + 1, has_verdict: false };
            latest.number
        };
        patch(stage, app, json!({"template": {"spec": container(version)}}))
    }

    /// A version gets one verdict, even if that fails: the failed call may still have been carried out.
    fn decide(&self, stage: &Stage, index: usize, approves: bool) -> bool {
        let (app, version) = (APPS[index], self.0.lock().latest[index].number);
        let (verb, state) = if approves { ("approve", "Passed") } else { ("reject", "Failed") };
        let is_acknowledged = stage
            .cli(&format!("{verb} sign-off -n {NAMESPACE} --workload {app} --version {version}"), "")
            .code
            == 0;
        let log = &mut *self.0.lock();
        log.latest[index].has_verdict = true;
        if is_acknowledged {
            log.acknowledged.push(Write::Verdict { app, version, state });
        }
        is_acknowledged
    }

    pub fn change_config(&self, stage: &Stage) {
        let serial = {
            let log = &mut *self.0.lock();
            log.serial += 1;
            log.serial
        };
        if stage.cli("apply -f -", &PAIR.map(|name| numbered(name, serial)).join("---\n")).code == 0 {
            self.0.lock().acknowledged.push(Write::Config { serial });
        }
    }

    /// Leaves every app with two replicas of an approved version. Returns those for which that has to be tried again.
    pub fn finish(&self, stage: &Stage) -> Vec<String> {
        if !std::mem::replace(&mut self.0.lock().is_finishing, true) {
            self.change_config(stage);
        }
        let approved_version = |app: usize| {
            let log = self.0.lock();
            let latest = log.latest[app].number;
            let approves_it = |write: &Write| match write {
                Write::Verdict { app: name, version, state: "Passed" } => {
                    *name == APPS[app] && *version == latest
                }
                _ => false,
            };
            log.acknowledged.iter().any(approves_it).then_some(latest)
        };
        let finish = |app: usize| match approved_version(app) {
            Some(version) => {
                patch(stage, app, json!({"replicas": 2, "template": {"spec": container(version)}}))
            }
            None => {
                self.roll_out(stage, app)
                    && self.decide(stage, app, true)
                    && patch(stage, app, json!({"replicas": 2}))
            }
        };
        (0..APPS.len()).filter(|app| !finish(*app)).map(|app| APPS[app].to_owned()).collect()
    }

    pub fn stop(&self, stage: &Stage) {
        for app in 0..APPS.len() {
            assert!(patch(stage, app, json!({"replicas": 0})));
        }
    }
}

fn numbered(name: &str, serial: u32) -> String {
    spec("Check", name, &format!("http: {{url: 'http://127.0.0.1:1', body: '{serial}'}}"))
}

fn patch(stage: &Stage, app: usize, spec: Json) -> bool {
    let path = format!("{}/{}", path("Deployment", NAMESPACE), APPS[app]);
    stage.sandbox.kubernetes.call(Method::PATCH, &path, Some(&json!({"spec": spec}))).is_ok()
}
