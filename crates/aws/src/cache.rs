//! What each group launches, as last looked up, and which groups are due for another look.
//!
//! `$Latest` and a managed group's taints can change with no sign on the Auto Scaling group. They rarely
//! do, so groups take turns to be read again, and calls at rest do not grow with the fleet.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use aws_sdk_autoscaling::types::AutoScalingGroup;
use slipway_core::cloud::CloudError;

use crate::groups;
use crate::launch::{Resolution, Resolved};

const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// What an Auto Scaling group itself says of its launches.
#[derive(Clone)]
pub struct Signs {
    pub name: String,
    definition: String,
    /// Of the launch template, among its instances.
    newest_version: Option<i64>,
}

impl Signs {
    pub fn of(group: &AutoScalingGroup) -> Signs {
        let definition = (
            group.launch_template(),
            group.mixed_instances_policy(),
            group.launch_configuration_name(),
            group.desired_capacity_type(),
            groups::tags(group),
            groups::instance_tags(group),
            groups::subnets(group),
        );
        let versions = group
            .instances()
            .iter()
            .filter_map(|instance| instance.launch_template()?.version()?.parse().ok());
        Signs {
            name: group.auto_scaling_group_name().unwrap_or_default().to_owned(),
            definition: format!("{definition:?}"),
            newest_version: versions.max(),
        }
    }
}

struct Entry {
    signs: Signs,
    resolution: Resolution,
    /// It stands in for an answer that could not be had, or will soon change, so it does not wait for its turn.
    is_makeshift: bool,
    read_at: Instant,
    wanted_at: Instant,
}

pub struct Cache {
    entries: HashMap<String, Entry>,
    turn: Duration,
    last_turn: Instant,
}

impl Cache {
    pub fn new(turn: Duration, now: Instant) -> Cache {
        Cache { entries: HashMap::new(), turn, last_turn: now }
    }

    pub fn get(&self, group: &str) -> Option<Resolution> {
        self.entries.get(group).map(|entry| entry.resolution.clone())
    }

    /// The names of the groups that are new, have changed or lack an answer, and of the one whose turn it is.
    pub fn due(&mut self, groups: &[Signs], now: Instant) -> HashSet<String> {
        let mut due = HashSet::new();
        let mut waiting = Vec::new();
        for signs in groups {
            let Some(entry) = self.entries.get_mut(&signs.name) else {
                due.insert(signs.name.clone());
                continue;
            };
            entry.wanted_at = now;
            let has_changed = entry.signs.definition != signs.definition
                || entry.signs.newest_version < signs.newest_version;
            if has_changed || entry.is_makeshift && now - entry.read_at >= self.turn {
                due.insert(signs.name.clone());
            } else {
                waiting.push((entry.read_at, &signs.name));
            }
        }
        if now - self.last_turn >= self.turn
            && let Some((_, stalest)) = waiting.into_iter().min()
        {
            due.insert(stalest.clone());
            self.last_turn = now;
        }
        self.entries.retain(|_, entry| now - entry.wanted_at < FORGET_AFTER);
        due
    }

    /// The last good answer outlasts any error, except a refusal of what the group has been changed to.
    pub fn record(&mut self, mut signs: Signs, found: Result<Resolved, CloudError>, now: Instant) {
        let last = self.entries.remove(&signs.name);
        let (resolution, is_makeshift) = match (found, last) {
            (Ok(resolved), _) => {
                signs.newest_version = signs.newest_version.max(resolved.versions.iter().copied().max());
                let is_makeshift = resolved.lacks_eks || resolved.launch.is_updating;
                (Ok(resolved), is_makeshift)
            }
            (Err(error), Some(last)) if last.resolution.is_ok() => {
                tracing::warn!("what the group {} launches cannot be read again: {error}", signs.name);
                let is_redefined = last.signs.definition != signs.definition;
                let is_behind =
                    is_redefined || last.is_makeshift || last.signs.newest_version < signs.newest_version;
                match error {
                    CloudError::Refused(_) if is_redefined => (Err(error.to_string()), true),
                    _ => (last.resolution, is_behind),
                }
            }
            (Err(error), _) => (Err(error.to_string()), true),
        };
        let entry = Entry { signs, resolution, is_makeshift, read_at: now, wanted_at: now };
        self.entries.insert(entry.signs.name.clone(), entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURN: Duration = Duration::from_secs(10);

    fn filled(count: usize) -> (Cache, Vec<Signs>, Instant) {
        let start = Instant::now();
        let mut cache = Cache::new(TURN, start);
        let signs = |n| Signs { name: format!("g{n}"), definition: "first".into(), newest_version: None };
        let groups: Vec<Signs> = (0..count).map(signs).collect();
        assert_eq!(cache.due(&groups, start).len(), count);
        for signs in &groups {
            cache.record(signs.clone(), Ok(Resolved { versions: vec![3], ..Resolved::default() }), start);
        }
        (cache, groups, start)
    }

    #[test]
    fn at_rest_one_group_is_read_in_each_turn_and_each_gets_its_turn() {
        let (mut cache, groups, start) = filled(60);
        let mut read = HashSet::new();
        for turn in 1..=60 {
            let now = start + TURN * turn;
            let due = cache.due(&groups, now);
            assert_eq!(due.len(), 1);
            assert!(cache.due(&groups, now + TURN / 2).is_empty());
            let signs = groups.iter().find(|signs| due.contains(&signs.name)).unwrap();
            cache.record(signs.clone(), Ok(Resolved::default()), now);
            read.extend(due);
        }
        assert_eq!(read.len(), 60);
    }

    #[test]
    fn a_changed_group_or_an_instance_of_a_newer_version_is_read_at_once() {
        let (mut cache, mut groups, start) = filled(3);
        groups[0].definition = "second".into();
        groups[1].newest_version = Some(4);
        groups[2].newest_version = Some(3);
        assert_eq!(cache.due(&groups, start), HashSet::from(["g0".to_owned(), "g1".to_owned()]));
    }

    #[test]
    fn the_last_answer_stands_unless_a_new_definition_is_refused() {
        let (mut cache, mut groups, start) = filled(3);
        groups[1].definition = "second".into();
        groups[2].definition = "second".into();
        cache.record(groups[0].clone(), Err(CloudError::Refused("no".into())), start);
        cache.record(groups[1].clone(), Err(CloudError::Throttled("later".into())), start);
        cache.record(groups[2].clone(), Err(CloudError::Refused("no".into())), start);
        assert_eq!(["g0", "g1", "g2"].map(|name| cache.get(name).unwrap().is_ok()), [true, true, false]);
        assert!(cache.due(&groups, start).is_empty());
        assert_eq!(cache.due(&groups, start + TURN).len(), 3);
    }
}
