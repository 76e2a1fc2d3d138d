//! Keeps each fleet's catalogue of instance types and subnets fresh.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Effect, Inquiry};
use crate::cloud::{Catalogue, CatalogueQuery, CloudError};
use crate::fleet::{Fleet, Group, Memory};
use crate::text::digest;
use crate::time::{Timestamp, Wake, after, backoff};

/// Types are added seldom, but which subnet of a zone has the most room changes.
const LIFE: Duration = Duration::from_secs(15 * 60);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);

#[derive(Default)]
struct Reading {
    /// The digest of what the read under way is for.
    under_way: Option<String>,
    /// The catalogue at hand, if there is one, was read for something else.
    is_awaited: bool,
    failures: u32,
    not_before: Timestamp,
}

/// By Auto Scaling group.
#[derive(Default)]
pub(super) struct Catalogues(BTreeMap<String, Reading>);

/// The query, and a digest of all that its answer depends on.
fn query(group: &Group) -> Option<(CatalogueQuery, String)> {
    let (types, launch) = (group.spec.fleet.as_ref()?.listed_types(), group.cloud.launch.as_ref().ok()?);
    let subnets = &launch.blueprint.as_ref().filter(|blueprint| !blueprint.subnets.is_empty())?.subnets;
    let key = digest([&launch.fingerprint, &subnets.join(" "), &types.join(" ")], 16);
    Some((CatalogueQuery { group: group.cloud.name.clone(), types }, key))
}

impl Catalogues {
    pub fn ask(&mut self, fleet: &Fleet, now: Timestamp, wake: &mut Wake) -> Vec<Effect> {
        let is_a_fleet =
            |name: &String| fleet.groups.iter().any(|group| group.cloud.name == *name && group.is_fleet());
        self.0.retain(|name, reading| reading.under_way.is_some() || is_a_fleet(name));
        let mut effects = Vec::new();
        for group in &fleet.groups {
            let Some((query, key)) = query(group) else { continue };
            let read_at =
                group.memory.stock.read.as_ref().filter(|(read, _)| *read == key).map(|(_, at)| *at);
            let reading = self.0.entry(query.group.clone()).or_default();
            let is_due = read_at.is_none_or(|at| wake.reached(after(at, LIFE), now));
            if is_due && reading.under_way.is_none() && wake.reached(reading.not_before, now) {
                reading.under_way = Some(key);
                reading.is_awaited = read_at.is_none() && reading.failures == 0;
                effects.push(Effect::Inquire(Inquiry::Catalogue(query)));
            }
        }
        effects
    }

    pub fn are_awaited(&self) -> bool {
        self.0.values().any(|reading| reading.is_awaited)
    }

    /// The last catalogue outlasts an error.
    pub fn settle(
        &mut self,
        group: &str,
        result: Result<Catalogue, CloudError>,
        memory: &mut Memory,
        now: Timestamp,
    ) {
        let Some(Reading { under_way: Some(key), failures, .. }) = self.0.remove(group) else { return };
        let Some(stock) = memory.get_mut(group).map(|memory| &mut memory.stock) else { return };
        match result {
            Ok(catalogue) => {
                if stock.catalogue.as_deref() != Some(&catalogue) {
                    stock.catalogue = Some(Arc::new(catalogue));
                }
                (stock.read, stock.error) = (Some((key, now)), None);
            }
            Err(error) => {
                stock.error = Some(error.to_string());
                let not_before = after(now, backoff(FIRST_PAUSE, LONGEST_PAUSE, failures));
                let failures = failures.saturating_add(1);
                self.0.insert(group.to_owned(), Reading { failures, not_before, ..Reading::default() });
            }
        }
    }
}
