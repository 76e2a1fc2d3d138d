//! The leader's look at every pod: what is to be recorded, which checks are to run, and what is wrong.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::adoption::{Candidate, idle_workloads};
use super::owner::{ANY_JOB, runs_to_completion};
use super::soak::{self, Past, Sample};
use super::{
    Assessment, Assessor, Enforcement, Enforcements, Findings, Grant, Judge, Lineage, Owner, Preview,
    Readiness, Revision, RunRole, TroubleKind, UnreadOwner, Verdict,
};
use crate::cluster::{Phase, Pod};
use crate::schema::Labels;
use crate::time::{Timestamp, Wake, after, show};

const READY_TIMEOUT: Duration = Duration::from_secs(600);

/// What the pods of one revision are doing with it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// The revision as its pods show it, which [`Revision::observe`] merges into the stored record.
    pub sighting: Revision,
    /// The checks that should be running.
    pub running: BTreeSet<String>,
    /// The lineage of one of its pods, or the default if it has none left.
    pub lineage: Lineage,
}

/// All that the store lacks, in the order in which it is to be told. Nothing in it counts as done
/// until the store shows it, so the next survey names it again.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// By revision.
    pub usage: BTreeMap<String, Usage>,
    /// By revision and owner.
    pub grants: BTreeMap<(String, String), Grant>,
    /// Revisions, each with a failed post-check that revokes it.
    pub revocations: BTreeSet<(String, String)>,
    /// The namespaces in which all that could be adopted has been.
    pub enforcements: Vec<Enforcement>,
    /// Those that have a record and no longer exist.
    pub gone_namespaces: Vec<String>,
    pub findings: Findings,
    pub wake: Wake,
    pub taken_at: Timestamp,
}

/// Pods of one controller that are judged alike.
struct Group<'a> {
    assessment: Rc<Assessment>,
    pods: Vec<&'a Arc<Pod>>,
}

impl Survey {
    /// `preflights` count as pods that wait.
    pub fn take<'a>(
        assessor: &mut Assessor<'a>,
        records: &'a Enforcements,
        preflights: &[Preview],
    ) -> Survey {
        Survey::default().next(assessor, records, preflights)
    }

    /// The survey that follows this one. A break in a soak that this one saw counts even if the store never
    /// heard of it.
    pub fn next<'a>(
        &self,
        assessor: &mut Assessor<'a>,
        records: &'a Enforcements,
        preflights: &[Preview],
    ) -> Survey {
        let judge = assessor.judge;
        let survey = Survey { taken_at: judge.now, ..Survey::default() };
        let mut surveyor = Surveyor { judge, records, survey, unsettled: BTreeSet::new() };
        let groups = surveyor.group_pods(assessor);
        let changed = surveyor.changed_enforcements();

        // Adoption comes first: a check that is recorded as required can no longer be adopted.
        for group in &groups {
            surveyor.adopt_running(group);
        }
        surveyor.adopt_idle(&changed);
        for group in &groups {
            surveyor.note_pods(group);
        }
        for Preview { pod, assessment } in preflights {
            surveyor.note_waiting(pod, assessment);
        }
        for group in &groups {
            surveyor.note_lateness(group);
        }
        surveyor.note_absent_owners();
        surveyor.note_soaks(&groups, self);

        let Surveyor { mut survey, unsettled, .. } = surveyor;
        survey.enforcements = changed.into_values().collect();
        survey.enforcements.retain(|record| !unsettled.contains(&record.namespace));
        let is_gone = |name: &&String| !judge.cluster.namespaces.contains_key(name.as_str());
        survey.gone_namespaces = records.keys().filter(is_gone).cloned().collect();
        survey
    }

    /// Whether it has a waiting pod's checks running. If not, that pod calls for a new survey.
    pub fn provides_for(&self, assessment: &Assessment) -> bool {
        let usage = self.usage.get(&assessment.revision_id);
        let owner = usage.and_then(|usage| usage.sighting.owners.get(&assessment.lineage.owner));
        let mut due = assessment.needs.iter().chain(audited(assessment)).peekable();
        due.peek().is_none()
            || (owner.is_some() && due.all(|check| usage.is_some_and(|usage| usage.running.contains(check))))
    }
}

fn audited(assessment: &Assessment) -> impl Iterator<Item = &String> {
    assessment.checks.iter().filter(|(_, role)| **role == RunRole::Audit).map(|(check, _)| check)
}

struct Surveyor<'a> {
    judge: Judge<'a>,
    records: &'a Enforcements,
    survey: Survey,
    /// Namespaces in which something is yet to be adopted, or may be.
    unsettled: BTreeSet<String>,
}

impl<'a> Surveyor<'a> {
    fn group_pods(&self, assessor: &mut Assessor<'a>) -> Vec<Group<'a>> {
        let mut groups: HashMap<*const Assessment, Group<'a>> = HashMap::new();
        for pod in self.judge.cluster.pods.values() {
            let is_alive = pod.phase != Phase::Finished && pod.deleted.is_none();
            if pod.is_mirror() || !(is_alive || pod.has_succeeded) {
                continue;
            }
            let assessment = assessor.assess(pod);
            if !assessment.revision_id.is_empty() || !assessment.gates.is_empty() {
                let key = Rc::as_ptr(&assessment);
                groups.entry(key).or_insert_with(|| Group { assessment, pods: Vec::new() }).pods.push(pod);
            }
        }
        let mut groups: Vec<Group<'a>> = groups.into_values().collect();
        groups.sort_by_cached_key(|group| group.pods.iter().map(|pod| pod.uid.clone()).min());
        groups
    }

    fn changed_enforcements(&self) -> Enforcements {
        let mut changed = Enforcements::new();
        for (name, namespace) in &self.judge.cluster.namespaces {
            let record = self.records.get(&**name);
            let present = self.judge.enforcement(name, namespace, record);
            if record != Some(&present) && !self.judge.is_exempt(name) {
                changed.insert(name.to_string(), present);
            }
        }
        changed
    }

    fn waits(&self, pod: &Pod) -> bool {
        pod.is_waiting() && (pod.is_gated() || self.judge.is_permit(pod))
    }

    /// Whether it runs, or will with no further word from the gate.
    fn is_past_holding(&self, pod: &Pod) -> bool {
        !pod.has_succeeded && !self.waits(pod)
    }

    fn stored(&self, assessment: &Assessment) -> Option<&'a Revision> {
        self.judge.revisions.get(&assessment.revision_id).map(|revision| &**revision)
    }

    fn adopt_running(&mut self, group: &Group<'a>) {
        for pod in &group.pods {
            if self.is_past_holding(pod) {
                self.adopt(&Candidate::running(pod, &group.assessment), pod, &group.assessment);
            }
        }
    }

    fn adopt_idle(&mut self, changed: &Enforcements) {
        if changed.is_empty() {
            return;
        }
        for (controller, workload) in idle_workloads(self.judge.cluster) {
            if changed.contains_key(&*workload.namespace) {
                let Preview { pod, assessment } =
                    self.judge.preview_controller(controller, workload, &Labels::new());
                self.adopt(&Candidate::idle(&pod, &assessment, workload), &pod, &assessment);
            }
        }
    }

    fn adopt(&mut self, candidate: &Candidate<'_>, pod: &Pod, assessment: &Assessment) {
        if matches!(assessment.lineage.unread_owner, Some(UnreadOwner::Pending(_))) {
            self.unsettled.insert(pod.namespace.to_string());
            return;
        }
        if assessment.needs.is_empty() || assessment.verdict == Verdict::Passed {
            return;
        }
        let key = (assessment.revision_id.clone(), assessment.lineage.owner.clone());
        let stored = self.stored(assessment);
        if self.survey.grants.contains_key(&key)
            || stored.is_some_and(|revision| !revision.has_room_for(&key.1))
            || !self.judge.may_adopt(candidate, self.records.get(&*pod.namespace))
        {
            return;
        }
        let mut grant = self.judge.draft_grant(pod, assessment);
        grant.release.is_adoption = true;
        grant.revocations = stored.map_or(0, |revision| revision.revocations);
        self.survey.grants.insert(key, grant);
        self.unsettled.insert(pod.namespace.to_string());
        self.usage(assessment);
    }

    /// Until its adoption is recorded, nothing else is said of a revision.
    fn is_being_adopted(&self, assessment: &Assessment) -> bool {
        let id = &assessment.revision_id;
        let grants = self.survey.grants.range((id.clone(), String::new())..);
        grants.take_while(|((other, _), _)| other == id).any(|(_, grant)| grant.release.is_adoption)
    }

    fn usage(&mut self, assessment: &Assessment) -> &mut Usage {
        let (stored, cluster) = (self.stored(assessment), &self.judge.scope.cluster);
        self.survey.usage.entry(assessment.revision_id.clone()).or_insert_with(|| {
            let lineage = assessment.lineage.clone();
            let identity = stored.map_or(&lineage.identity, |stored| &stored.identity).clone();
            let mut sighting =
                Revision::with_template(cluster, identity, &assessment.template, Timestamp::UNIX_EPOCH);
            sighting.image.clone_from(&lineage.image);
            sighting.app = lineage.keptn_app.clone().unwrap_or_default();
            sighting.app_version = lineage.app_version.clone().unwrap_or_default();
            sighting.traceparent = lineage.traceparent.clone().unwrap_or_default();
            Usage { sighting, running: BTreeSet::new(), lineage }
        })
    }

    fn owner(&mut self, assessment: &Assessment) -> &mut Owner {
        self.usage(assessment).sighting.owners.entry(assessment.lineage.owner.clone()).or_default()
    }

    /// A revision gets a record once a check applies to it.
    fn is_to_be_noted(&self, assessment: &Assessment) -> bool {
        // Until its owner has been read, it is not known whether it is to be adopted.
        let is_undecided = matches!(assessment.lineage.unread_owner, Some(UnreadOwner::Pending(_)))
            && assessment.verdict != Verdict::Released;
        !assessment.revision_id.is_empty()
            && !is_undecided
            && assessment.lineage.excess_of_checks().is_none()
            && (!assessment.checks.is_empty() || self.stored(assessment).is_some())
            && !self.is_being_adopted(assessment)
    }

    /// Notes that these checks should be running, each in the weightiest role that it is wanted for.
    fn note_runs<'c>(
        &mut self,
        checks: impl IntoIterator<Item = &'c String>,
        role: RunRole,
        assessment: &Assessment,
    ) {
        let usage = self.usage(assessment);
        for check in checks {
            if usage.sighting.runs.get(check).is_none_or(|run| role < run.role) {
                usage.sighting.expect(check, role);
            }
            usage.running.insert(check.clone());
        }
    }

    fn note_presence(&mut self, assessment: &Assessment) {
        self.note_runs(audited(assessment), RunRole::Audit, assessment);
        let owner = self.owner(assessment);
        owner.is_present = true;
        owner.post_checks.extend(assessment.post_checks.iter().cloned());
    }

    /// Records what holds the pod, and asks for its release if that has all passed.
    fn note_needs(&mut self, pod: &Pod, assessment: &Assessment) {
        self.owner(assessment).needs.extend(assessment.needs.iter().cloned());
        let revoking = self.note_revocations(assessment);
        for check in assessment.needs.difference(&revoking) {
            self.usage(assessment).sighting.expect(check, RunRole::Required);
        }
        if assessment.verdict == Verdict::Passed
            && let Some(grant) = self.judge.grant(pod, assessment)
        {
            self.survey.grants.entry((grant.revision_id.clone(), grant.owner.clone())).or_insert(grant);
        }
    }

    /// Returns the failed post-checks whose revocation is still due. That is what makes them required.
    fn note_revocations(&mut self, assessment: &Assessment) -> BTreeSet<String> {
        let runs = self.stored(assessment).into_iter().flat_map(|revision| revision.runs.values());
        let due =
            runs.filter(|run| run.role != RunRole::Required && assessment.revoked_by.contains(&run.check));
        let due: BTreeSet<String> = due.map(|run| run.check.clone()).collect();
        self.survey
            .revocations
            .extend(due.iter().map(|check| (assessment.revision_id.clone(), check.clone())));
        due
    }

    fn note_waiting(&mut self, pod: &Pod, assessment: &Assessment) {
        if self.is_to_be_noted(assessment) {
            self.note_presence(assessment);
            self.note_needs(pod, assessment);
            self.usage(assessment).running.extend(assessment.needs.iter().cloned());
        }
    }

    fn note_pods(&mut self, group: &Group<'a>) {
        let assessment = &*group.assessment;
        for pod in group.pods.iter().filter(|pod| !pod.has_succeeded) {
            self.survey.findings.note_coverage(&self.judge, pod, assessment);
        }
        if !self.is_to_be_noted(assessment) {
            return;
        }
        if let Some(pod) = group.pods.iter().find(|pod| self.waits(pod)) {
            self.note_waiting(pod, assessment);
        }
        let started: Vec<&Arc<Pod>> =
            group.pods.iter().copied().filter(|pod| self.is_past_holding(pod)).collect();
        if !started.is_empty() {
            self.note_started(&started, assessment);
        }
        let name = &assessment.lineage.owner;
        let mut owners = self.stored(assessment).into_iter().flat_map(|found| found.owners.keys());
        // A pod that had ended before its revision was recorded calls for no check.
        let is_recorded = owners.clone().any(|owner| owner == name);
        // A Job beside a service is likely its migration, and it is the service that is to be tested.
        let leaves_post_checks_to_others = name == ANY_JOB && owners.any(|owner| owner != name);
        if group.pods.iter().any(|pod| if pod.has_succeeded { is_recorded } else { pod.ready }) {
            self.owner(assessment).readiness = Readiness::Ready;
            if !leaves_post_checks_to_others {
                self.note_runs(&assessment.post_checks, RunRole::Post, assessment);
            }
        }
        self.note_revocations(assessment);
        for pod in group.pods.iter().filter(|pod| pod.node.is_some()) {
            self.survey.findings.note_post_checks(&self.judge, pod, assessment);
        }
    }

    /// Required checks are not run for these pods: a migration must not start for a version on its way out.
    fn note_started(&mut self, pods: &[&Arc<Pod>], assessment: &Assessment) {
        self.note_presence(assessment);
        if let Some(pod) = pods.iter().find(|pod| self.judge.can_hold(pod) || pod.checks_condition.is_some())
        {
            self.note_needs(pod, assessment);
        }
        if assessment.verdict == Verdict::Released
            && let Some(uid) = &assessment.lineage.controller
        {
            let controllers = &mut self.owner(assessment).controllers;
            if !controllers.iter().any(|known| **known == **uid) {
                controllers.push(uid.to_string());
            }
        }
        let is_revocation_due = self.survey.revocations.iter().any(|(id, _)| *id == assessment.revision_id);
        if !is_revocation_due {
            for pod in pods.iter().filter(|pod| pod.node.is_some()) {
                self.survey.findings.note_running(&self.judge, pod, assessment);
            }
        }
    }

    /// Marks an owner whose pods were let go, and of which none has been Ready in time.
    fn note_lateness(&mut self, group: &Group<'a>) {
        let assessment = &*group.assessment;
        let name = &assessment.lineage.owner;
        let Some(record) = self.stored(assessment).and_then(|revision| revision.owners.get(name)) else {
            return;
        };
        let passed_at =
            record.releases.iter().filter(|release| !release.is_adoption).map(|release| release.at).max();
        let is_awaited =
            assessment.needs.is_empty() && (passed_at.is_some() || !assessment.post_checks.is_empty());
        let started: Vec<&Arc<Pod>> =
            group.pods.iter().copied().filter(|pod| self.is_past_holding(pod)).collect();
        let Some(first_made) = started.iter().map(|pod| pod.created).min() else { return };
        let was_ready = record.is_present && record.readiness == Readiness::Ready;
        if !is_awaited || was_ready || self.owner(assessment).readiness == Readiness::Ready {
            return;
        }
        let limit = self.judge.gates_of(assessment).filter_map(|gate| gate.spec.ready_timeout).min();
        let limit = limit.or(assessment.lineage.progress_deadline).unwrap_or(READY_TIMEOUT);
        let deadline = after(first_made.max(passed_at.unwrap_or_default()), limit);
        if self.survey.wake.reached(deadline, self.judge.now) {
            self.owner(assessment).readiness = Readiness::Overdue;
            for pod in started {
                let message = format!("no pod has become Ready within {} of its release", show(limit));
                self.survey.findings.add(TroubleKind::NeverReady, message, pod, assessment);
            }
        }
    }

    fn note_soaks(&mut self, groups: &[Group<'a>], previous: &Survey) {
        let mut samples: HashMap<(&str, &str), Sample> = HashMap::new();
        for Group { assessment, pods } in groups {
            let owner = assessment.lineage.owner.as_str();
            let counts = |pod: &Pod| {
                if runs_to_completion(owner) { pod.has_succeeded } else { self.is_past_holding(pod) }
            };
            for pod in pods.iter().filter(|pod| counts(pod)) {
                samples.entry((&assessment.revision_id, owner)).or_default().add(pod);
            }
        }
        let now = self.judge.now;
        let deadlines = samples.values().filter_map(|sample| sample.start_deadline);
        self.survey.wake.merge(Wake(deadlines.filter(|deadline| *deadline > now).min()));
        for (id, usage) in &mut self.survey.usage {
            for (name, owner) in &mut usage.sighting.owners {
                let past = match previous.usage.get(id).and_then(|usage| usage.sighting.owners.get(name)) {
                    Some(seen) => Past { soak: seen.soak.as_ref(), seen_at: Some(previous.taken_at) },
                    None => {
                        let stored =
                            self.judge.revisions.get(id).and_then(|revision| revision.owners.get(name));
                        Past { soak: stored.and_then(|owner| owner.soak.as_ref()), seen_at: None }
                    }
                };
                let sample = samples.get(&(id.as_str(), name.as_str()));
                owner.soak = if runs_to_completion(name) {
                    soak::of_job(&past, sample, now)
                } else {
                    soak::of_service(&past, sample, now)
                };
            }
        }
    }

    fn note_absent_owners(&mut self) {
        for revision in self.judge.revisions_with_pods() {
            for (name, _) in revision.owners.iter().filter(|(_, owner)| owner.is_present) {
                let usage = self.survey.usage.entry(revision.id.clone()).or_insert_with(|| {
                    let (cluster, identity) = (&self.judge.scope.cluster, revision.identity.clone());
                    let sighting =
                        Revision::with_template(cluster, identity, &revision.template, Timestamp::UNIX_EPOCH);
                    Usage { sighting, running: BTreeSet::new(), lineage: Lineage::default() }
                });
                usage.sighting.owners.entry(name.clone()).or_default();
            }
        }
    }
}
