//! Whether a node of one group would do for a node of another, wherever it is.

use std::collections::BTreeSet;

use super::shape::TYPE_LABELS;
use super::{Group, Shape};
use crate::cluster::{HOSTNAME_LABEL, Resources};
use crate::spec::{Expander, ScaleUp};
use crate::taint::Taint;

/// Prices differ a little by zone. Past this ratio, as between Spot and on-demand, the cheaper group is meant.
const MAX_PRICE_RATIO: f64 = 1.25;

/// Labels that tell groups or instances apart without making their nodes any different.
const NAMING_LABELS: [&str; 13] = [
    HOSTNAME_LABEL,
    "eks.amazonaws.com/nodegroup",
    "eks.amazonaws.com/nodegroup-image",
    "eks.amazonaws.com/sourceLaunchTemplateId",
    "eks.amazonaws.com/sourceLaunchTemplateVersion",
    "alpha.eksctl.io/instance-id",
    "alpha.eksctl.io/nodegroup-name",
    "kops.k8s.io/instancegroup",
    "k8s.amazonaws.com/eniConfig",
    "cluster-name",
    "nodegroup-name",
    "nodegroup",
    "lifecycle",
];

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Difference<'a> {
    #[error("the label {0}")]
    Label(&'a str),
    #[error("the taint {0}")]
    Taint(&'a Taint),
    #[error("the amount of {0}")]
    Amount(&'a str),
    #[error("priority")]
    Priority,
    #[error("price")]
    Price,
}

#[derive(Clone, Copy)]
struct Side<'a> {
    group: &'a Group,
    shape: &'a Shape,
}

impl Side<'_> {
    /// The text without this group's names and zone.
    fn anonymous(&self, text: &str) -> String {
        let managed_name = self.group.cloud.tags.get("eks:nodegroup-name");
        let names =
            [&self.group.cloud.name, &self.group.name, &self.shape.zone].into_iter().chain(managed_name);
        names.fold(text.to_owned(), |text, name| text.replace(name.as_str(), ""))
    }

    fn is_named_by(&self, key: &str, value: &str) -> bool {
        let last_part = key.rsplit('/').next().unwrap_or(key);
        [last_part, value].iter().any(|text| !text.is_empty() && self.anonymous(text).is_empty())
    }

    /// Whether it matters that `other` does not show something that this side has. What only real nodes
    /// show is not known of a group that has had none.
    fn is_missed_in(&self, other: &Side<'_>) -> bool {
        other.group.is_observed() || !self.group.is_observed()
    }
}

/// The first thing that is known of both and sets them apart.
pub(crate) fn difference<'a>(
    ours: (&'a Group, &'a Shape),
    theirs: (&'a Group, &'a Shape),
    settings: &ScaleUp,
) -> Option<Difference<'a>> {
    let [ours, theirs] = [ours, theirs].map(|(group, shape)| Side { group, shape });
    let keys: BTreeSet<&String> =
        [ours, theirs].iter().flat_map(|side| side.shape.slot.node.labels.keys()).collect();
    let mut keys = keys.into_iter().filter(|key| !settings.balancing_ignore_labels.contains(key));
    if let Some(key) = keys.find(|key| differ_in_label(&ours, &theirs, key)) {
        return Some(Difference::Label(key));
    }
    for (one, other) in [(ours, theirs), (theirs, ours)] {
        let (own, others) = (&one.shape.slot, &other.shape.slot);
        let extra_taint = own.node.taints.iter().find(|taint| !others.node.taints.contains(taint));
        if let Some(taint) = extra_taint
            && one.is_missed_in(&other)
        {
            return Some(Difference::Taint(taint));
        }
        // An estimate of what is free is too rough to set against a real node.
        let odd_amount = if one.shape.learned == other.shape.learned {
            odd_amount(&own.free, &others.free)
        } else {
            odd_amount(&own.node.capacity, &others.node.capacity)
        };
        if let Some(name) = odd_amount {
            return Some(Difference::Amount(name));
        }
    }
    let (ours, theirs) = (ours.group, theirs.group);
    if settings.expanders.contains(&Expander::Priority) && ours.spec.priority != theirs.spec.priority {
        return Some(Difference::Priority);
    }
    (ours.price.max(theirs.price) > ours.price.min(theirs.price) * MAX_PRICE_RATIO)
        .then_some(Difference::Price)
}

fn differ_in_label(ours: &Side<'_>, theirs: &Side<'_>, key: &str) -> bool {
    if NAMING_LABELS.contains(&key) || key.ends_with("/zone") || key.ends_with("/zone-id") {
        return false;
    }
    match (ours.shape.slot.node.label(key), theirs.shape.slot.node.label(key)) {
        (Some(own), Some(other)) if own == other => false,
        (Some(own), Some(other)) => {
            TYPE_LABELS.contains(&key) || ours.anonymous(own) != theirs.anonymous(other)
        }
        (Some(value), None) => ours.is_missed_in(theirs) && !ours.is_named_by(key, value),
        (None, Some(value)) => theirs.is_missed_in(ours) && !theirs.is_named_by(key, value),
        (None, None) => false,
    }
}

/// The first resource of `ours` from which `theirs` is more than 5% away.
fn odd_amount<'a>(ours: &'a Resources, theirs: &Resources) -> Option<&'a str> {
    let mut amounts = ours.iter();
    amounts.find(|(name, amount)| (amount - theirs.get(name)).abs() > amount.abs() / 20).map(|(name, _)| name)
}
