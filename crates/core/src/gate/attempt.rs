//! How attempts add up to the result of a run.

use serde_json::Value as Json;

use super::{AGENT, Revision, Run, RunState};
use crate::spec::{CheckSpec, Condition};
use crate::text::{count, shorten};
use crate::time::{Timestamp, after, show};

/// The result of one attempt: `Passed`, `Failed`, `Error`, `NoData` or `TimedOut`.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub state: RunState,
    pub message: String,
}

impl Outcome {
    pub fn new(state: RunState, message: impl Into<String>) -> Outcome {
        Outcome { state, message: message.into() }
    }

    pub fn error(message: impl Into<String>) -> Outcome {
        Outcome::new(RunState::Error, message)
    }

    pub fn of(passed: bool, message: impl Into<String>) -> Outcome {
        Outcome::new(if passed { RunState::Passed } else { RunState::Failed }, message)
    }
}

/// The first check that `spec` runs after and that has not passed.
pub fn blocker<'s>(spec: &'s CheckSpec, revision: &Revision) -> Option<&'s String> {
    spec.after.iter().find(|check| !revision.runs.get(*check).is_some_and(|run| run.state.clears()))
}

impl Run {
    pub fn start(&mut self, message: &str, now: Timestamp) {
        self.state = RunState::Running;
        self.message = message.to_owned();
        self.started_at.get_or_insert(now);
        self.finished_at = None;
    }

    pub fn deadline(&self, spec: &CheckSpec) -> Option<Timestamp> {
        Some(after(self.started_at?, spec.run_limit()?))
    }

    pub fn time_out(&mut self, spec: &CheckSpec, now: Timestamp) {
        let message =
            format!("no pass within {}; last: {}", show(spec.run_limit().unwrap_or_default()), self.message);
        self.finish(RunState::TimedOut, &message, AGENT, now);
    }

    pub fn record(&mut self, spec: &CheckSpec, outcome: Outcome, now: Timestamp) {
        self.attempts = self.attempts.saturating_add(1);
        if outcome.state == RunState::Passed {
            self.consecutive_passes += 1;
            let needed = spec.consecutive_passes;
            if self.consecutive_passes >= needed {
                self.finish(RunState::Passed, &outcome.message, AGENT, now);
            } else {
                let message = format!("{} of {needed} passes: {}", self.consecutive_passes, outcome.message);
                self.start(&message, now);
            }
        } else {
            self.consecutive_passes = 0;
            self.failures = self.failures.saturating_add(1);
            match spec.retry_limit() {
                Some(retries) if self.failures > retries => {
                    self.finish(outcome.state, &outcome.message, AGENT, now)
                }
                _ => self.start(&outcome.message, now),
            }
        }
    }
}

/// Judges the reply to an instant query. Every sample must meet the condition.
pub fn judge_query(reply: &Json, condition: Condition) -> Outcome {
    if reply["status"] != "success" {
        return Outcome::error(format!(
            "the query failed: {}",
            shorten(reply["error"].as_str().unwrap_or("this is no Prometheus reply"), 300)
        ));
    }
    let result = &reply["data"]["result"];
    let samples: Vec<&Json> = match reply["data"]["resultType"].as_str() {
        Some("scalar") => vec![&result[1]],
        Some("vector") => result.as_array().into_iter().flatten().map(|series| &series["value"][1]).collect(),
        _ => return Outcome::error("the query must give an instant vector or a scalar"),
    };
    let Some(values) =
        samples.iter().map(|sample| sample.as_str()?.parse().ok()).collect::<Option<Vec<f64>>>()
    else {
        return Outcome::error("the query gave a sample that is no number");
    };
    if let Some(value) = values.iter().find(|value| !value.is_nan() && !condition.holds(**value)) {
        return Outcome::of(false, format!("{value} is not {condition}"));
    }
    if values.iter().any(|value| value.is_nan()) {
        return Outcome::new(RunState::NoData, "no data: the result is NaN");
    }
    match values.as_slice() {
        [] => Outcome::new(RunState::NoData, "no data: the result is empty"),
        [value] => Outcome::of(true, format!("{value} is {condition}")),
        _ => Outcome::of(true, format!("all {} are {condition}", count(values.len(), "sample"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::gate::RunRole;
    use crate::schema::Reader;

    fn run(settings: &str, outcomes: &[RunState]) -> RunState {
        let yaml = format!("{{http: {{url: 'http://h'}}, {settings}}}");
        let spec: CheckSpec = Reader::read(crate::document::parse_str(&yaml).unwrap().first()).unwrap();
        let mut run = Run::pending("a", RunRole::Required);
        for &state in outcomes {
            run.record(&spec, Outcome::new(state, ""), Timestamp::UNIX_EPOCH);
        }
        run.state
    }

    #[test]
    fn passes_must_come_in_a_row_and_failures_use_up_retries() {
        use RunState::*;
        assert_eq!(run("consecutivePasses: 2", &[Passed, Error, Passed]), Running);
        assert_eq!(run("consecutivePasses: 2", &[Failed, Passed, Passed]), Passed);
        assert_eq!(run("retries: 1", &[Failed]), Running);
        assert_eq!(run("retries: 1", &[Failed, NoData]), NoData);
    }

    #[test]
    fn an_empty_result_and_nan_are_no_data() {
        let judge = |values: &[&str], condition: &str| {
            let result: Vec<_> = values.iter().map(|value| json!({"value": [0, value]})).collect();
            judge_query(
                &json!({"status": "success", "data": {"resultType": "vector", "result": result}}),
                condition.parse().unwrap(),
            )
            .state
        };
        assert_eq!(judge(&[], "< 1"), RunState::NoData);
        assert_eq!(judge(&["0", "NaN"], "< 1"), RunState::NoData);
        assert_eq!(judge(&["0", "+Inf"], "< 1"), RunState::Failed);
        let against_five =
            ["<5", "<=5", ">5", ">=5", "==5"].map(|condition| judge(&["5"], condition) == RunState::Passed);
        assert_eq!(against_five, [false, true, false, true, true]);
    }
}
