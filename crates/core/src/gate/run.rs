//! One check of one revision, and what a person may do to it.

use crate::schema::choice;
use crate::time::Timestamp;

/// Who decides a run that no person did.
pub const AGENT: &str = "scheduler agent";

choice! {
    pub enum RunState {
        Pending = "Pending",
        Running = "Running",
        Passed = "Passed",
        Failed = "Failed",
        Error = "Error",
        NoData = "NoData",
        TimedOut = "TimedOut",
        Overridden = "Overridden",
        Adopted = "Adopted",
        Revoked = "Revoked",
    }
}

impl RunState {
    pub fn is_open(self) -> bool {
        matches!(self, RunState::Pending | RunState::Running)
    }

    /// Whether it counts as a pass.
    pub fn clears(self) -> bool {
        matches!(self, RunState::Passed | RunState::Overridden | RunState::Adopted)
    }

    pub fn has_failed(self) -> bool {
        !self.is_open() && !self.clears()
    }
}

choice! {
    /// Ordered from the one that matters most.
    pub enum RunRole { Required = "Required", Audit = "Audit", Post = "Post" }
}

choice! {
    pub enum Action { Approve = "approve", Reject = "reject", Retry = "retry", Override = "override", Revoke = "revoke" }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub check: String,
    pub state: RunState,
    pub role: RunRole,
    pub message: String,
    pub generation: u32,
    pub attempts: u32,
    pub failures: u32,
    pub consecutive_passes: u32,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub decided_by: String,
    /// Under `per: app`, the revision whose run stands for all that name it here. Otherwise empty.
    pub lead: String,
}

impl Run {
    pub fn pending(check: &str, role: RunRole) -> Run {
        Run {
            check: check.to_owned(),
            state: RunState::Pending,
            role,
            message: String::new(),
            generation: 1,
            attempts: 0,
            failures: 0,
            consecutive_passes: 0,
            started_at: None,
            finished_at: None,
            decided_by: String::new(),
            lead: String::new(),
        }
    }

    /// Whether it began at or after its revision's release, for pods that need more than the first ones
    /// did, and still holds them.
    pub fn holds_after(&self, released_at: Timestamp) -> bool {
        self.is_outstanding() && self.started_at >= Some(released_at)
    }

    /// Whether a person has said no, as opposed to a check that did not pass.
    pub fn is_rejected(&self) -> bool {
        self.state == RunState::Revoked || (self.state == RunState::Failed && self.decided_by != AGENT)
    }

    /// Whether it has ever held the revision, and has not been cleared.
    pub fn is_outstanding(&self) -> bool {
        self.role == RunRole::Required && !self.state.clears()
    }

    pub fn finish(&mut self, state: RunState, message: &str, by: &str, now: Timestamp) {
        self.state = state;
        self.message = message.to_owned();
        self.decided_by = by.to_owned();
        self.started_at.get_or_insert(now);
        self.finished_at = Some(now);
    }

    /// Applies a person's action. Repeating one changes nothing.
    pub fn decide(
        &mut self,
        action: Action,
        reason: &str,
        by: &str,
        released: bool,
        now: Timestamp,
    ) -> Result<(), String> {
        let (check, state) = (self.check.clone(), self.state);
        let next = match action {
            Action::Approve | Action::Override if state.clears() => return Ok(()),
            Action::Reject if state == RunState::Failed && self.is_rejected() => return Ok(()),
            Action::Retry if state.is_open() => return Ok(()),
            Action::Revoke if state == RunState::Revoked => return Ok(()),
            Action::Approve if state.is_open() => RunState::Passed,
            Action::Reject if state.is_open() || (state == RunState::Passed && !released) => RunState::Failed,
            Action::Reject if state == RunState::Failed => RunState::Failed,
            Action::Override => RunState::Overridden,
            Action::Revoke => RunState::Revoked,
            Action::Retry if state.has_failed() => {
                let message = format!("retried by {by}");
                *self = Run {
                    generation: self.generation.saturating_add(1),
                    message,
                    lead: self.lead.clone(),
                    ..Run::pending(&check, self.role)
                };
                return Ok(());
            }
            _ if state.clears() => {
                return Err(format!("{check} is already {state}; an admin can revoke that"));
            }
            _ => return Err(format!("{check} has already ended as {state}; retry it first")),
        };
        self.finish(next, reason, by, now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejecting_a_run_that_the_agent_has_failed_makes_it_a_rejection_once() {
        let (mut run, now) = (Run::pending("smoke", RunRole::Required), Timestamp::UNIX_EPOCH);
        run.finish(RunState::Failed, "HTTP 500", AGENT, now);
        for by in ["first", "second"] {
            run.decide(Action::Reject, "breaks checkout", by, false, now).unwrap();
            assert!(run.is_rejected());
            assert_eq!([&run.decided_by, &run.message], ["first", "breaks checkout"]);
        }
    }
}
