//! The changes of a revision that someone may want to hear of.

use crate::gate::{Revision, Run, RunRole, RunState};
use crate::spec::EventType;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct News {
    /// `ApprovalNeeded` stands for the start of any run, and is true only if its Check is `external`.
    pub event: EventType,
    pub revision: Revision,
    pub run: Option<Run>,
}

impl News {
    /// A run that an app shares is told of once, for its lead.
    pub fn between(before: Option<&Revision>, after: &Revision) -> Vec<News> {
        let news = |event, run: Option<&Run>| News { event, revision: after.clone(), run: run.cloned() };
        let mut all = Vec::new();
        for run in after.runs.values().filter(|run| run.lead.is_empty() || run.lead == after.id) {
            let earlier = before.and_then(|before| before.runs.get(&run.check));
            if earlier
                .is_some_and(|earlier| (earlier.state, earlier.generation) == (run.state, run.generation))
            {
                continue;
            }
            match (run.state, run.role) {
                (RunState::Running, _) => all.push(news(EventType::ApprovalNeeded, Some(run))),
                (state, RunRole::Post) if state.has_failed() => {
                    all.push(news(EventType::PostCheckFailed, Some(run)))
                }
                (state, _) if state.has_failed() => all.push(news(EventType::CheckFailed, Some(run))),
                _ => {}
            }
        }
        // A new Gate adopts all that runs, which is no news.
        let is_adopted =
            after.owners.values().flat_map(|owner| &owner.releases).any(|release| release.is_adoption)
                || after.runs.values().any(|run| run.state == RunState::Adopted)
                    && !after.is_released_by_owner;
        if after.released_at.is_some()
            && before.is_none_or(|before| before.released_at.is_none())
            && !is_adopted
        {
            all.push(news(EventType::Released, None));
        }
        all
    }
}
