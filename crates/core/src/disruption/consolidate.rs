//! Proposes the moves that lower the bill.
//!
//! The nodes are dealt into neighbourhoods, the most wasteful first, and the cheapest packing of each is
//! sought as a whole. Nodes that share no replacement in it make moves of their own.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use super::neighbourhood::{Neighbourhood, Place, Supply};
use super::repack::{Packing, Problem, Role, repack};
use super::scene::{Hindrance, Scene, Site};
use super::zones::Balance;
use super::{Allowance, Proposal, eviction_cost, fleet_offers};
use crate::capacity::Offer;
use crate::cluster::Name;
use crate::drain::Cause;
use crate::fleet::{Group, Stage};
use crate::price::Price;
use crate::scale_down::Remark;
use crate::time::Wake;

const MAX_NODES: usize = 48;
const MAX_PODS: usize = 720;
/// A search takes no further neighbourhood after this many tries of a pod on a node. It counts work and
/// not time, so that the same cluster always gets the same plan.
const WORK_LIMIT: usize = 20_000_000;
/// Judging a pod with `fit` takes about as long as this many such tries.
const FIT_WORK: usize = 8;
/// A quick look finds nearly every saving that there is, and a thorough one then makes the most of it.
const QUICK_STEPS_PER_NODE: usize = 30;
const THOROUGH_STEPS_PER_NODE: usize = 250;
/// A smaller neighbourhood is searched as long as one of this many nodes.
const FEWEST_NODES: usize = 5;

/// Which of a node's hindrances keep it out of a search.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heed {
    All,
    /// All but disruption budgets and rollouts.
    Lasting,
    /// All but what its pods are.
    AllButPods,
}

impl Heed {
    fn minds(self, hindrance: &Hindrance) -> bool {
        match self {
            Heed::All => true,
            Heed::Lasting => !hindrance.is_passing(),
            Heed::AllButPods => !matches!(hindrance, Hindrance::Pod(..)),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// Enough to tell whether there is a saving.
    Quick,
    /// A thorough look where a quick one finds a saving.
    AsNeeded,
    Thorough,
}

pub(super) struct Search {
    pub heed: Heed,
    pub effort: Effort,
    /// Groups in dry run take part.
    pub shadow: bool,
    /// How many neighbourhoods an earlier search has found nothing in.
    pub skip: usize,
    /// It stops once it has found moves for this many nodes.
    pub enough: usize,
}

#[derive(Default)]
pub(super) struct Findings {
    /// The best first.
    pub proposals: Vec<Proposal>,
    /// Why nodes were left out.
    pub remarks: BTreeMap<Name, Remark>,
    /// Some nodes were left out for a reason that is likely to pass.
    pub has_passing_hindrance: bool,
    /// If it has stopped short of the last neighbourhood, how many it has been through.
    pub stopped_at: Option<usize>,
    pub work: usize,
    /// When a pod becomes cheaper to evict.
    pub wake: Wake,
}

/// Whether consolidation may remove the node at all.
pub(super) fn is_candidate(scene: &Scene<'_>, site: &Site<'_>) -> bool {
    site.group.consolidates(&scene.inputs.fleet.settings)
        && site.member.stage == Stage::Ready
        && scene.inputs.down.movable.contains(&site.node.name)
}

/// Plays the moves that it proposes on the scene's board.
pub(super) fn search(scene: &mut Scene<'_>, allowance: Option<&Allowance>, search: &Search) -> Findings {
    let mut findings = Findings::default();
    let offers = offers(scene, search.shadow);
    let most_nodes = (search.enough.saturating_mul(2)).clamp(4, 12).min(scene.quota.nodes as usize);
    let neighbourhoods = neighbourhoods(scene, allowance, search.shadow, &mut findings);
    for (number, slots) in neighbourhoods.iter().enumerate().skip(search.skip) {
        let found: usize = findings.proposals.iter().map(|proposal| proposal.nodes.len()).sum();
        if findings.work > WORK_LIMIT || found >= search.enough {
            findings.stopped_at = Some(number);
            break;
        }
        let sources = unhindered(scene, slots, search.heed, &mut findings);
        if sources.is_empty() {
            continue;
        }
        let mut next: Vec<_> =
            (0..scene.spare.len()).filter_map(|group| scene.next_offer(&offers, group)).collect();
        next.extend(fleet_offers::for_saving(scene, &sources, search.shadow));
        let neighbourhood = Neighbourhood::for_saving(scene, &sources, Supply { offers: &next, most_nodes });
        findings.work += neighbourhood.work * FIT_WORK;
        let Some(packing) =
            best_packing(&neighbourhood.problem, sources.len(), search.effort, &mut findings.work)
        else {
            continue;
        };
        let mut parts = parts(&neighbourhood, &packing);
        // A group at its minimum can give a node up only once another move has brought it one.
        parts.sort_by_key(|part| part.opened.is_empty());
        for part in parts {
            let played = scene.attempt(|scene| play(scene, &neighbourhood, &packing, &part, &offers));
            findings.proposals.extend(played);
        }
    }
    let per_node = |proposal: &Proposal| proposal.gain / proposal.nodes.len() as f64;
    findings.proposals.sort_by(|a, b| per_node(b).total_cmp(&per_node(a)));
    findings
}

fn best_packing(problem: &Problem, nodes: usize, effort: Effort, work: &mut usize) -> Option<Packing> {
    let mut found = repack(problem, nodes.max(FEWEST_NODES) * QUICK_STEPS_PER_NODE);
    *work += found.work;
    if effort == Effort::Thorough || (effort == Effort::AsNeeded && found.gain > 0.0) {
        let again = repack(problem, nodes.max(FEWEST_NODES) * THOROUGH_STEPS_PER_NODE);
        *work += again.work;
        if again.gain > found.gain {
            found = again;
        }
    }
    found.best
}

/// What may be bought from the groups that have no fleet.
pub(super) fn offers<'a>(scene: &Scene<'a>, shadow: bool) -> Vec<Offer<'a>> {
    let inputs = scene.inputs;
    let mut offers = inputs.fleet.offers(inputs.judge.now);
    offers.retain(|offer| may_buy(scene, &inputs.fleet.groups[offer.group], shadow));
    offers
}

/// A group that is growing for something else is left out, since its new nodes could not be told apart.
pub(super) fn may_buy(scene: &Scene<'_>, group: &Group, shadow: bool) -> bool {
    group.unlaunched == 0 && !scene.inputs.up.growth.contains_key(&group.name) && (shadow || !group.dry_run)
}

/// A node that is to be dealt into a neighbourhood.
struct Wasteful {
    group: usize,
    waste: f64,
    slot: usize,
}

/// The nodes of a group stay together, since they are the likeliest to take each other's pods.
fn neighbourhoods(
    scene: &Scene<'_>,
    allowance: Option<&Allowance>,
    shadow: bool,
    findings: &mut Findings,
) -> Vec<Vec<usize>> {
    let balances: Vec<_> = (0..scene.spare.len()).map(|group| Balance::of(scene, group)).collect();
    let mut nodes = Vec::new();
    for (&slot, site) in &scene.sites {
        let is_free = scene.open.contains(&slot) && !scene.needed.contains(&slot) && !scene.is_idle(slot);
        if !is_free || !is_candidate(scene, site) || (site.group.dry_run && !shadow) {
            continue;
        }
        match allowance.and_then(|allowance| standstill(scene, site, allowance, &mut findings.wake)) {
            Some(remark) => {
                findings.remarks.insert(site.node.name.clone(), remark);
            }
            None if !balances[site.index].can_spare_one_in(&site.member.instance.zone) => {
                let why = "another zone has more nodes, and AWS would balance them; suspend AZRebalance";
                findings.remarks.insert(site.node.name.clone(), Remark::new("ZoneBalance", why));
            }
            None => nodes.push(Wasteful { group: site.index, waste: waste(scene, slot, site), slot }),
        }
    }
    nodes.sort_by(|a, b| a.group.cmp(&b.group).then(b.waste.total_cmp(&a.waste)).then(a.slot.cmp(&b.slot)));

    let mut dealt: Vec<(f64, Vec<usize>)> = Vec::new();
    let mut pods = 0;
    for Wasteful { waste, slot, .. } in nodes {
        let own = scene.board.slots()[slot].pods.iter().filter(|pod| pod.is_workload()).count();
        match dealt.last_mut() {
            Some((total, slots)) if slots.len() < MAX_NODES && pods + own <= MAX_PODS => {
                *total += waste;
                slots.push(slot);
                pods += own;
            }
            Some(_) | None => {
                dealt.push((waste, vec![slot]));
                pods = own;
            }
        }
    }
    dealt.sort_by(|a, b| b.0.total_cmp(&a.0));
    dealt.into_iter().map(|(_, slots)| slots).collect()
}

/// What keeps the node's whole group from being consolidated for a good while.
fn standstill(scene: &Scene<'_>, site: &Site<'_>, allowance: &Allowance, wake: &mut Wake) -> Option<Remark> {
    if allowance.is_frozen(site.index, Cause::Consolidation) {
        return Some(Remark::frozen());
    }
    let setback = site.group.memory.consolidation_setback.as_ref()?;
    (!wake.reached(setback.until, scene.inputs.judge.now)).then(|| Remark::paused(setback))
}

/// The price of what is not requested.
fn waste(scene: &Scene<'_>, slot: usize, site: &Site<'_>) -> f64 {
    let (free, all) = (&scene.board.slots()[slot].free, &site.node.allocatable);
    let share = free.cpu as f64 / all.cpu.max(1) as f64 + free.memory as f64 / all.memory.max(1) as f64;
    scene.inputs.fleet.tariff(site.group).of_member(site.member).per_hour * share / 2.0
}

fn unhindered(scene: &Scene<'_>, slots: &[usize], heed: Heed, findings: &mut Findings) -> Vec<usize> {
    let (mut sources, now) = (Vec::new(), scene.inputs.judge.now);
    for &slot in slots.iter().filter(|slot| !scene.needed.contains(slot)) {
        if let Some(hindrance) = scene.hindrances(slot).iter().find(|hindrance| heed.minds(hindrance)) {
            findings.has_passing_hindrance |= hindrance.is_passing();
            findings.remarks.insert(scene.node(slot).name.clone(), hindrance.remark());
            continue;
        }
        let (pods, youth) = (scene.movers(slot), scene.sites[&slot].group.scale_down.unneeded_time);
        for pod in &pods {
            findings.wake.reached(eviction_cost::end_of_youth(pod, youth), now);
        }
        // A node with nothing to move is the ordinary removal's.
        if !pods.is_empty() {
            sources.push(slot);
        }
    }
    sources
}

/// The bins that one move closes and opens.
#[derive(Default)]
struct Part {
    closed: Vec<usize>,
    opened: BTreeSet<usize>,
}

fn parts(neighbourhood: &Neighbourhood<'_>, packing: &Packing) -> Vec<Part> {
    let problem = &neighbourhood.problem;
    let mut links = Vec::new();
    for (item, host) in problem.items.iter().zip(&packing.guest_of) {
        if let (Some(home), Some(host)) = (item.home, *host)
            && matches!(problem.bins[host].role, Role::Spare { .. })
        {
            links.push((home, host));
        }
    }
    let mut sets = UnionFind::new(problem.bins.len());
    for &(home, host) in &links {
        sets.union(home, host);
    }
    let mut parts: BTreeMap<usize, Part> = BTreeMap::new();
    for (index, bin) in problem.bins.iter().enumerate() {
        if bin.role == Role::Candidate && !packing.is_open[index] {
            parts.entry(sets.find(index)).or_default().closed.push(index);
        }
    }
    for (_, host) in links {
        parts.entry(sets.find(host)).or_default().opened.insert(host);
    }
    parts.into_values().collect()
}

/// `None` if the part is not worth making by itself, or does not hold on the board.
fn play<'a>(
    scene: &mut Scene<'a>,
    neighbourhood: &Neighbourhood<'a>,
    packing: &Packing,
    part: &Part,
    offers: &[Offer<'a>],
) -> Option<Proposal> {
    let Neighbourhood { problem, places, pods, .. } = neighbourhood;
    let gain =
        part.closed.iter().map(|bin| problem.bins[*bin].price - problem.bins[*bin].closing_cost).sum::<f64>()
            - part.opened.iter().map(|bin| problem.bins[*bin].price).sum::<f64>();
    if gain <= 0.0 {
        return None;
    }
    let fleet = scene.inputs.fleet;
    let groups: BTreeSet<usize> = part.closed.iter().filter_map(|bin| problem.bins[*bin].group).collect();
    let balances: Vec<_> = groups.into_iter().map(|group| (group, Balance::of(scene, group))).collect();
    let (mut bought, mut new_slots) = (Vec::new(), BTreeMap::new());
    let (mut kept, mut price_of_kept) = (Vec::new(), Price::default());
    for &bin in &part.opened {
        match places[bin] {
            Place::New(offer) => {
                let offer =
                    if offer.offering.is_some() { offer } else { scene.next_offer(offers, offer.group)? };
                let slot = scene.buy(offer)?;
                bought.push((offer, slot));
                new_slots.insert(bin, slot);
            }
            Place::Existing(slot) => {
                let site = scene.sites[&slot];
                scene.spare[site.index].add(site.member.instance.weight);
                kept.push(site.node.name.clone());
                price_of_kept = price_of_kept.plus(fleet.tariff(site.group).of_member(site.member));
            }
        }
    }
    let slot_of = |bin: &usize| match places[*bin] {
        Place::Existing(slot) => Some(slot),
        Place::New(_) => new_slots.get(bin).copied(),
    };
    let sources: Vec<usize> = part.closed.iter().filter_map(slot_of).collect();
    let mut leaving = Vec::new();
    for slot in &sources {
        let site = scene.sites[slot];
        if scene.needed.contains(slot)
            || !scene.spare[site.index].take(site.member.instance.weight)
            || site.group.needs_for_its_base(site.member, &leaving)
        {
            return None;
        }
        leaving.push(site.member.instance.id.as_str());
    }
    if balances.iter().any(|(group, before)| Balance::without(scene, *group, &leaving).is_worse_than(before))
    {
        return None;
    }
    let hosts = pods.iter().zip(&packing.guest_of);
    let planned = hosts.filter_map(|(pod, host)| Some((pod.uid.clone(), slot_of(host.as_ref()?)?))).collect();
    let landings = scene.seat(&sources, &Vec::from_iter(new_slots.values().copied()), &planned)?;
    let proposal = Proposal::new(scene, Cause::Consolidation, &sources, &bought, &landings);
    Some(Proposal { gain, kept, saving: proposal.saving.minus(price_of_kept), ..proposal })
}
