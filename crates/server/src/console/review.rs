//! A revision and its checks, as the Approvals and Revision pages show them.

use slipway_api::json::word;
use slipway_api::pb;
use slipway_core::gate::{AGENT, Difference, Revision, Run, RunRole, RunState};
use slipway_core::text::{digest, list};

use super::frame::Link;
use super::links;
use super::wording::{Ago, Badge, Tone, sentence};

pub struct Review {
    pub cluster: String,
    pub revision: Revision,
    pub link: String,
    pub badge: Badge,
    pub since: Ago,
    /// Those that have pods of it.
    pub owners: Vec<String>,
    pub last_release: Option<LastRelease>,
    /// Its version, and its page.
    pub successor: Option<Link>,
    pub checks: Vec<Check>,
    /// Newest first.
    pub verdicts: Vec<Verdict>,
}

pub struct Verdict {
    pub badge: Badge,
    /// The check, who gave it, and why.
    pub text: String,
    pub at: Ago,
}

pub struct LastRelease {
    pub version: String,
    pub link: String,
    /// When it was released, or revoked.
    pub at: Ago,
    pub is_revoked: bool,
    pub differences: Vec<Difference>,
}

pub struct Check {
    /// For the element's id. It changes with the buttons, so that an update never swaps one under a finger.
    pub key: String,
    pub name: String,
    /// Its type, and what it does if that is not to hold pods.
    pub about: String,
    pub badge: Badge,
    pub message: String,
    /// Empty unless a person gave the verdict.
    pub decided_by: String,
    pub finished: Ago,
    pub attempts: u32,
    pub failures: u32,
    /// `Approve`, `Reject` or `Retry`.
    pub actions: Vec<String>,
    pub refusal: String,
}

impl From<pb::Review> for Review {
    fn from(review: pb::Review) -> Review {
        let pb::Review { cluster, revision, last_release, mut checks, verdicts, successor } = review;
        let revision = Revision::from(revision.unwrap_or_default());
        let last_release = last_release.map(Revision::from).map(|last| LastRelease {
            link: links::revision(&cluster, &last.id),
            at: last.released_at.or(last.release_revoked_at()).map(Ago::at).unwrap_or_default(),
            is_revoked: last.released_at.is_none(),
            differences: revision.differences_from(&last),
            version: last.identity.version,
        });
        let check = |run: &Run| check(&revision, run, checks.remove(&run.check).unwrap_or_default());
        Review {
            link: links::revision(&cluster, &revision.id),
            badge: standing(&revision),
            since: Ago::at(revision.created_at),
            owners: owners(&revision),
            checks: revision.runs.values().map(check).collect(),
            last_release,
            successor: successor.map(|newer| Link {
                href: links::revision(&cluster, &newer.id),
                text: newer.version,
                is_current: false,
            }),
            verdicts: verdicts.into_iter().map(|decision| verdict(decision, &revision)).collect(),
            cluster,
            revision,
        }
    }
}

fn owners(revision: &Revision) -> Vec<String> {
    let mut names = Vec::new();
    for (name, owner) in revision.owners.iter().filter(|(_, owner)| owner.is_present) {
        let is_exception = revision.awaits_release() && owner.needs.is_empty();
        names.push(if is_exception { format!("{name} (not held)") } else { name.clone() });
    }
    names
}

fn verdict(decision: pb::Decision, revision: &Revision) -> Verdict {
    let tone = match decision.action.as_str() {
        "Approve" | "Override" => Tone::Good,
        "Reject" | "Revoke" => Tone::Bad,
        _ => Tone::Plain,
    };
    let text = decision.reason.strip_prefix(&format!("{}: ", revision.identity)).unwrap_or(&decision.reason);
    Verdict {
        text: text.to_owned(),
        at: Ago::new(decision.last_at),
        badge: Badge::new(decision.action, tone),
    }
}

/// Where a revision stands, in a word or two.
pub fn standing(revision: &Revision) -> Badge {
    let failed = |role| revision.runs.values().any(|run| run.role == role && run.state.has_failed());
    match (revision.has_pods(), revision.released_at) {
        (false, Some(_)) => Badge::new("Released, no pods", Tone::Plain),
        (false, None) => Badge::new("No pods", Tone::Plain),
        (true, None) if revision.revocations > 0 && revision.awaits_release() => {
            Badge::new("Revoked: new pods are held", Tone::Bad)
        }
        (true, None) if revision.revocations > 0 => Badge::new("Revoked, but no check holds it", Tone::Bad),
        _ if revision.awaits_release() && revision.runs.values().any(Run::is_rejected) => {
            Badge::new("Held: rejected", Tone::Bad)
        }
        _ if revision.awaits_release() && failed(RunRole::Required) => {
            Badge::new("Held: a check failed", Tone::Bad)
        }
        _ if revision.awaits_release() => Badge::new("Held", Tone::Waiting),
        _ if failed(RunRole::Post) => Badge::new("Post-check failed", Tone::Bad),
        (true, Some(_)) => Badge::new("Released", Tone::Good),
        (true, None) => Badge::new("Not held", Tone::Plain),
    }
}

pub fn run_badge(run: &Run) -> Badge {
    let tone = if run.state.is_open() {
        Tone::Waiting
    } else if run.state.clears() {
        Tone::Good
    } else {
        Tone::Bad
    };
    let is_persons_no = run.is_rejected() && run.state == RunState::Failed;
    Badge::new(if is_persons_no { "Rejected" } else { run.state.as_str() }, tone)
}

fn check(revision: &Revision, run: &Run, review: pb::CheckReview) -> Check {
    let mut about = vec![if review.r#type.is_empty() { "no such Check" } else { &review.r#type }];
    match run.role {
        RunRole::Required => {}
        RunRole::Audit => about.push("holds nothing"),
        RunRole::Post => about.push("post-check"),
    }
    let partners = format!("also decides for {}", list(&review.shared_with, 8));
    if !review.shared_with.is_empty() {
        about.push(&partners);
    }
    let (mut badge, mut message) = (run_badge(run), run.message.clone());
    // A run that is still pending says what comes first. After that the agent only names the CLI's command.
    if review.r#type == "external" && run.state == RunState::Running {
        badge.text = "Waits for a person".to_owned();
        message.clear();
    }
    let actions: Vec<String> = review.actions.iter().map(|action| word("Action", *action)).collect();
    Check {
        key: digest([&revision.id, &run.check].into_iter().chain(&actions), 16),
        name: run.check.clone(),
        about: about.join(" · "),
        badge,
        message,
        decided_by: if run.decided_by == AGENT { String::new() } else { run.decided_by.clone() },
        finished: run.finished_at.map(Ago::at).unwrap_or_default(),
        attempts: run.attempts,
        failures: run.failures,
        actions,
        refusal: sentence(&review.refusal),
    }
}
