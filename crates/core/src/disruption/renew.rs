//! Proposes the moves that replace outdated and aged nodes, each by nodes of its own group.

use std::collections::{BTreeMap, BTreeSet};

use super::scene::{Scene, Site, sites};
use super::{Allowance, Inputs, Proposal, consolidate, fleet_offers};
use crate::capacity::Offer;
use crate::cluster::Name;
use crate::drain::Cause;
use crate::fleet::{Group, Stage};
use crate::scale_down::Remark;
use crate::time::{Wake, after, show};

/// A group's new type may be much smaller than its old one.
const MAX_REPLACEMENTS: usize = 8;
/// One plan plays out this many nodes at most.
const MAX_TRIES: usize = 100;

/// A node that its group's settings want replaced.
#[derive(Clone)]
pub(super) struct Due<'a> {
    pub site: Site<'a>,
    pub cause: Cause,
    pub why: String,
}

/// The oldest first.
pub(super) fn due_nodes<'a>(inputs: Inputs<'a>, wake: &mut Wake) -> Vec<Due<'a>> {
    let mut due = Vec::new();
    for site in sites(inputs) {
        let policy = site.group.spec.policy(&inputs.fleet.settings);
        let outdated = if policy.replace_outdated { site.group.outdated(site.member) } else { None };
        if let Some(why) = outdated {
            due.push(Due { site, cause: Cause::Outdated, why: why.to_string() });
        } else if let Some(age) = policy.max_node_age
            && wake.reached(after(site.node.created, age), inputs.judge.now)
        {
            due.push(Due { site, cause: Cause::Aged, why: format!("it is older than {}", show(age)) });
        }
    }
    due.sort_by_key(|due| (due.site.node.created, &due.site.node.name));
    due
}

#[derive(Default)]
pub(super) struct Findings {
    pub proposals: Vec<Proposal>,
    /// Why each of the other nodes is not replaced now.
    pub remarks: BTreeMap<Name, Remark>,
    pub wake: Wake,
}

/// Without an allowance it proposes what would be done in the end, budgets and set-backs aside.
pub(super) fn propose<'a>(
    scene: &mut Scene<'a>,
    due: &[Due<'a>],
    mut allowance: Option<Allowance>,
    shadow: bool,
) -> Findings {
    let mut findings = Findings::default();
    let offers = consolidate::offers(scene, shadow);
    let mut on_trial: BTreeSet<usize> = BTreeSet::new();
    for (index, group) in scene.inputs.fleet.groups.iter().enumerate() {
        if group.memory.moves.iter().any(|under_way| under_way.is_trial) {
            on_trial.insert(index);
        }
    }
    let mut tries = 0;
    for Due { site, cause, why } in due {
        let is_movable =
            scene.inputs.down.movable.contains(&site.node.name) && site.member.stage == Stage::Ready;
        if !is_movable || (site.group.dry_run && !shadow) {
            continue;
        }
        let Some(slot) = scene.slot_of(site) else { continue };
        let wait = match &allowance {
            Some(_) if on_trial.contains(&site.index) => {
                Some(Remark::new("Queued", "another node is tried first"))
            }
            Some(allowance) => reason_to_wait(scene, site, *cause, allowance, &mut findings.wake),
            None => None,
        };
        let outcome = match wait {
            Some(remark) => Err(remark),
            None if tries == MAX_TRIES => Err(Remark::queued()),
            None => match scene.hindrances(slot).first() {
                Some(hindrance) => Err(hindrance.remark()),
                None => {
                    tries += 1;
                    if site.group.is_fleet() && consolidate::may_buy(scene, site.group, shadow) {
                        let offers = Vec::from_iter(fleet_offers::for_renewal(scene, site, slot));
                        replace(scene, site, slot, *cause, &offers)
                    } else {
                        replace(scene, site, slot, *cause, &offers)
                    }
                }
            },
        };
        match outcome {
            Ok(proposal) => {
                if proposal.is_trial {
                    on_trial.insert(site.index);
                }
                if let Some(allowance) = &mut allowance {
                    allowance.promise(site.index);
                }
                findings.proposals.push(Proposal { why: Some(why.clone()), ..proposal });
            }
            Err(remark) => {
                let text = format!("it is to be replaced, as {why}, but {}", remark.text);
                findings.remarks.insert(site.node.name.clone(), Remark::new(remark.word, text));
            }
        }
    }
    findings
}

fn reason_to_wait(
    scene: &Scene<'_>,
    site: &Site<'_>,
    cause: Cause,
    allowance: &Allowance,
    wake: &mut Wake,
) -> Option<Remark> {
    let (group, now) = (site.group, scene.inputs.judge.now);
    let failure = group.memory.drain_failed_at.map(|at| after(at, group.scale_down.delay_after_failure));
    if let Some(setback) =
        group.memory.renewal_setback.as_ref().filter(|setback| !wake.reached(setback.until, now))
    {
        Some(Remark::paused(setback))
    } else if allowance.is_frozen(site.index, cause) {
        Some(Remark::frozen())
    } else if failure.is_some_and(|until| !wake.reached(until, now)) {
        Some(Remark::new("CoolingDown", "a drain has failed recently"))
    } else {
        (allowance.left_for_moves(site.index, cause) == 0).then(Remark::queued)
    }
}

/// Whether nodes of what the group launches now run workloads, and most of those are Ready.
fn is_edition_proven(scene: &Scene<'_>, group: &Group) -> bool {
    let (mut ready, mut unready) = (0, 0);
    for (member, node) in group.nodes().filter(|(member, _)| group.outdated(member).is_none()) {
        if member.stage != Stage::Ready {
            continue;
        }
        let Some(slot) = scene.board.find(&node.name) else { continue };
        let pods = scene.board.slots()[slot].pods.iter();
        for pod in pods.filter(|pod| pod.is_workload() && pod.node.as_ref() == Some(&node.name)) {
            if pod.ready {
                ready += 1;
            } else {
                unready += 1;
            }
        }
    }
    ready > unready
}

/// With the fewest new nodes that will do.
fn replace<'a>(
    scene: &mut Scene<'a>,
    site: &Site<'a>,
    slot: usize,
    cause: Cause,
    offers: &[Offer<'a>],
) -> Result<Proposal, Remark> {
    let group = site.group;
    if scene.needed.contains(&slot) {
        return Err(Remark::new("Wanted", "pods are expected on it"));
    }
    let is_trial = group.outdated(site.member).is_some() && !is_edition_proven(scene, group);
    let may_shrink = group.scale_down.enabled
        && group.spec.headroom.is_none()
        && scene.spare[site.index].covers(site.member.instance.weight);
    // A group that can neither shrink nor grow has AWS launch the next node once this one has gone.
    let is_whole = group.unlaunched == 0 && group.members.iter().all(|member| member.stage == Stage::Ready);
    let goes_first = may_shrink || (group.is_at_maximum() && is_whole);
    let fewest_new_nodes = usize::from(is_trial || !goes_first);
    for new_nodes in fewest_new_nodes..=MAX_REPLACEMENTS {
        let mut could_buy = true;
        let proposal = scene.attempt(|scene| {
            let mut bought = Vec::new();
            for _ in 0..new_nodes {
                let offer = scene.next_offer(offers, site.index);
                could_buy = offer.is_some();
                bought.push((offer?, scene.buy(offer?)?));
            }
            let slots: Vec<usize> = bought.iter().map(|(_, slot)| *slot).collect();
            scene.spare[site.index].take(site.member.instance.weight);
            let landings = scene.seat(&[slot], &slots, &BTreeMap::new())?;
            Some(Proposal::new(scene, cause, &[slot], &bought, &landings))
        });
        match proposal {
            Some(proposal) => return Ok(Proposal { is_trial, ..proposal }),
            None if could_buy => {}
            None => return Err(Remark::new("NoRoom", why_no_purchase(scene, group))),
        }
    }
    Err(Remark::new("NoPlace", "its pods fit neither the other nodes nor new ones of its group"))
}

fn why_no_purchase(scene: &Scene<'_>, group: &Group) -> String {
    if let Some(why) = &group.no_growth {
        format!("its group cannot grow: {why}")
    } else if group.unlaunched > 0 || scene.inputs.up.growth.contains_key(&group.name) {
        "its group is growing".to_owned()
    } else if let Some(shortage) = group.shortages(scene.inputs.judge.now).next() {
        format!("its fleet has no offer for it, and AWS is not asked for {shortage}")
    } else {
        "its group's maximum or a limit of the cluster leaves no room for a new node first".to_owned()
    }
}
