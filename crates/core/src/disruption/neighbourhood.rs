//! A part of the cluster, put as a problem for `repack`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::eviction_cost::{self, Surroundings};
use super::repack::{Bin, Item, Kind, Packing, Problem, Role};
use super::scene::Scene;
use crate::capacity::Offer;
use crate::cloud::Market;
use crate::cluster::{HOSTNAME_LABEL, Name, Node, Pod, Resources, ZONE_LABEL};
use crate::fit::{Probe, Slot};
use crate::fleet::Shape;
use crate::scale_up::classes::{Class, classify};
use crate::scale_up::offers::dimensions;
use crate::spec::Expander;

/// Beside its own nodes, a neighbourhood has at most this many that only take pods,
const MAX_HOSTS: usize = 64;
/// of which each kind of pod chooses this many.
const HOSTS_PER_KIND: usize = 6;
/// A fleet has other sizes to offer where so many of one are not enough.
const COPIES_IN_A_FLEET: usize = 3;

/// What a bin stands for.
#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    Existing(usize),
    New(Offer<'a>),
}

impl Place<'_> {
    fn is_same_offer(&self, other: &Place<'_>) -> bool {
        matches!((self, other), (Place::New(ours), Place::New(theirs)) if std::ptr::eq(ours.shape, theirs.shape))
    }
}

pub(super) struct Neighbourhood<'a> {
    pub problem: Problem,
    /// By bin.
    pub places: Vec<Place<'a>>,
    /// By item.
    pub pods: Vec<Arc<Pod>>,
    /// How many times a pod was judged against a node.
    pub work: usize,
}

/// Pods that are alike, on nodes that are alike to them.
struct Cohort {
    class: Class,
    /// The slot of its sample.
    home: usize,
    probe: Probe,
}

/// What may be bought for a neighbourhood.
#[derive(Clone, Copy)]
pub(super) struct Supply<'m, 'a> {
    /// One for each group, or a few for a fleet.
    pub offers: &'m [Offer<'a>],
    pub most_nodes: usize,
}

impl<'a> Neighbourhood<'a> {
    /// The `sources` may stay or go.
    pub fn for_saving(scene: &mut Scene<'a>, sources: &[usize], supply: Supply<'_, 'a>) -> Neighbourhood<'a> {
        let mut places: Vec<_> = sources.iter().map(|slot| Place::Existing(*slot)).collect();
        for offer in supply.offers {
            let most = if offer.offering.is_some() { COPIES_IN_A_FLEET } else { supply.most_nodes };
            let copies = most.min(scene.quota.allows(offer.group, offer.footprint()) as usize);
            places.extend(std::iter::repeat_n(Place::New(*offer), copies));
        }
        let mut neighbourhood = Neighbourhood::new(scene, sources, places);
        neighbourhood.problem.max_opened = supply.most_nodes;
        neighbourhood.put_prices(scene, sources);
        neighbourhood
    }

    /// The `sources` go in any case.
    pub fn for_emptying(
        scene: &mut Scene<'a>,
        sources: &[usize],
        replacements: &[usize],
    ) -> Neighbourhood<'a> {
        let mut neighbourhood = Neighbourhood::new(
            scene,
            sources,
            replacements.iter().map(|slot| Place::Existing(*slot)).collect(),
        );
        for (item, pod) in neighbourhood.problem.items.iter().zip(&neighbourhood.pods) {
            // No price is at stake, so any measure of size will do.
            neighbourhood.problem.kinds[item.kind].worth = pod.needs.requests.weight().max(1) as f64 / 1000.0;
        }
        neighbourhood
    }

    /// By a pod's UID, the slot of each guest of a node that is on the board.
    pub fn existing_places(&self, packing: &Packing) -> BTreeMap<Name, usize> {
        let mut planned = BTreeMap::new();
        for (pod, bin) in self.pods.iter().zip(&packing.guest_of) {
            if let Some(Place::Existing(slot)) = bin.map(|bin| self.places[bin]) {
                planned.insert(pod.uid.clone(), slot);
            }
        }
        planned
    }

    /// Every bin is fixed and free of charge, and no item has a home.
    fn new(scene: &mut Scene<'a>, sources: &[usize], mut places: Vec<Place<'a>>) -> Neighbourhood<'a> {
        let cohorts = cohorts(scene, sources);
        let mut work = 0;
        let hosts = hosts(scene, &cohorts, sources, &places, &mut work);
        places.extend(hosts.into_iter().map(Place::Existing));
        for place in &places {
            if let Place::Existing(slot) = place {
                scene.clear_fillers(*slot);
            }
        }

        let samples: Vec<Class> =
            cohorts.iter().map(|cohort| Class { pods: Vec::new(), ..cohort.class.clone() }).collect();
        let dimensions = dimensions(&samples);
        let amounts = |resources: &Resources| dimensions.iter().map(|name| resources.get(name)).collect();
        let (mut kinds, mut items, mut pods) = (Vec::new(), Vec::new(), Vec::new());
        for (kind, cohort) in cohorts.iter().enumerate() {
            kinds.push(Kind {
                size: amounts(&cohort.class.sample.needs.requests),
                worth: 0.0,
                allowed: allowed(scene, cohort, &places),
                clashes: Vec::new(),
            });
            items.extend(cohort.class.pods.iter().map(|_| Item { kind, home: None }));
            pods.extend(cohort.class.pods.iter().cloned());
        }
        note_clashes(scene, &cohorts, &mut kinds);
        let bin = |place: &Place<'_>| Bin {
            role: Role::Fixed,
            free: amounts(&slot_at(scene, place).free),
            price: 0.0,
            closing_cost: 0.0,
            group: None,
        };
        let bins = places.iter().map(bin).collect();
        work += kinds.len() * places.len();
        let problem = Problem { kinds, items, bins, surplus: Vec::new(), max_opened: 0 };
        Neighbourhood { problem, places, pods, work }
    }

    fn put_prices(&mut self, scene: &Scene<'a>, sources: &[usize]) {
        let fleet = scene.inputs.fleet;
        for (index, place) in self.places.iter().enumerate() {
            let (earlier, rest) = self.problem.bins.split_at_mut(index);
            let bin = &mut rest[0];
            match *place {
                Place::New(_) if index > 0 && place.is_same_offer(&self.places[index - 1]) => {
                    let twin = &earlier[index - 1];
                    (bin.role, bin.price, bin.group) = (twin.role, twin.price, twin.group);
                }
                Place::New(offer) => {
                    bin.price = price_of_purchase(scene, &offer);
                    (bin.role, bin.group) = (Role::Spare { make: index }, Some(offer.group));
                }
                Place::Existing(slot) => {
                    let Some(site) = scene.sites.get(&slot) else { continue };
                    if index < sources.len() {
                        bin.role = Role::Candidate;
                    } else if scene.is_idle(slot) {
                        bin.role = Role::Spare { make: index };
                    } else {
                        continue;
                    }
                    (bin.price, bin.group) =
                        (fleet.tariff(site.group).of_member(site.member).per_hour, Some(site.index));
                }
            }
        }
        let surplus = scene.spare.iter().zip(&fleet.groups);
        self.problem.surplus = surplus.map(|(spare, group)| spare.count(group.cloud.unit()).into()).collect();

        let homes: HashMap<&Name, usize> =
            (0..).zip(sources).map(|(bin, slot)| (&scene.node(*slot).name, bin)).collect();
        for (item, pod) in self.problem.items.iter_mut().zip(&self.pods) {
            item.home = pod.node.as_ref().and_then(|node| homes.get(node)).copied();
        }
        self.put_worths(scene);
        self.put_eviction_costs(scene, sources);
    }

    /// A pod is worth its share of the node on which that share is cheapest.
    fn put_worths(&mut self, scene: &Scene<'a>) {
        let Problem { kinds, items, bins, .. } = &mut self.problem;
        let mut offered: Vec<usize> =
            (0..bins.len()).filter(|bin| matches!(self.places[*bin], Place::New(_))).collect();
        offered.dedup_by_key(|bin| bins[*bin].role);
        for (item, pod) in items.iter().zip(&self.pods) {
            let kind = &mut kinds[item.kind];
            if kind.worth > 0.0 {
                continue;
            }
            let homes = offered.iter().copied().filter(|bin| kind.allowed[*bin]).chain(item.home);
            let share =
                |bin: usize| pod.needs.requests.share_of(&slot_at(scene, &self.places[bin]).node.allocatable);
            kind.worth = homes.map(|bin| bins[bin].price * share(bin)).fold(f64::MAX, f64::min).max(1e-9);
        }
    }

    fn put_eviction_costs(&mut self, scene: &Scene<'a>, sources: &[usize]) {
        let Problem { kinds, items, bins, .. } = &mut self.problem;
        let mut worths_by_group: HashMap<Option<usize>, (f64, f64)> = HashMap::new();
        for item in items.iter() {
            let (sum, count) =
                worths_by_group.entry(item.home.and_then(|home| bins[home].group)).or_default();
            *sum += kinds[item.kind].worth;
            *count += 1.0;
        }
        for (item, pod) in items.iter().zip(&self.pods) {
            let Some((home, site)) =
                item.home.and_then(|home| Some((home, scene.sites.get(&sources[home])?)))
            else {
                continue;
            };
            let (sum, count) = worths_by_group[&bins[home].group];
            let around = Surroundings {
                usual_worth: sum / count,
                node_price: bins[home].price,
                youth: site.group.scale_down.unneeded_time,
                now: scene.inputs.judge.now,
            };
            bins[home].closing_cost += eviction_cost::of_pod(pod, kinds[item.kind].worth, &around);
        }
    }
}

impl Scene<'_> {
    /// Whether the node is empty and will go unless it is given pods.
    pub(super) fn is_idle(&self, slot: usize) -> bool {
        let unneeded = &self.inputs.down.unneeded;
        !self.needed.contains(&slot)
            && self.sites.get(&slot).is_some_and(|site| unneeded.contains_key(&site.member.instance.id))
    }
}

/// At its dearest, and with what it costs to make a purchase at all.
fn price_of_purchase(scene: &Scene<'_>, offer: &Offer<'_>) -> f64 {
    let (fleet, now) = (scene.inputs.fleet, scene.inputs.judge.now);
    let group = &fleet.groups[offer.group];
    let with_margin = |price: f64, may_be_spot| price + eviction_cost::of_purchase(price, may_be_spot);
    match offer.offering {
        Some(offering) => {
            let dearest = group.dearest_for(offering, now) * group.risk_of(offering);
            with_margin(offer.price, offering.market() == Market::Spot).max(with_margin(dearest, false))
        }
        None => {
            let dearest = fleet.tariff(group).of_dearest_in(&offer.shape.zone).per_hour * group.risk();
            with_margin(dearest, group.may_launch_spot())
        }
    }
}

fn slot_at<'s>(scene: &'s Scene<'_>, place: &Place<'s>) -> &'s Slot {
    match place {
        Place::Existing(slot) => &scene.board.slots()[*slot],
        Place::New(offer) => &offer.shape.slot,
    }
}

/// Whether where the pod goes matters to its own or to others' rules beyond one node.
pub(super) fn minds_its_zone(pod: &Pod) -> bool {
    let needs = &pod.needs;
    let terms = needs.affinity.iter().chain(&needs.anti_affinity).map(|term| &term.topology_key);
    terms.chain(needs.spread.iter().map(|spread| &spread.topology_key)).any(|key| key != HOSTNAME_LABEL)
}

fn group_priority(scene: &Scene<'_>, slot: usize) -> i32 {
    scene.sites.get(&slot).map_or(i32::MIN, |site| site.group.spec.priority)
}

fn cohorts(scene: &mut Scene<'_>, sources: &[usize]) -> Vec<Cohort> {
    let pods: Vec<Arc<Pod>> = sources.iter().flat_map(|slot| scene.movers(*slot)).collect();
    let mut cohorts = Vec::new();
    for class in classify(&scene.board, &pods, &scene.inputs.demand.bans) {
        let mut parts: BTreeMap<_, (usize, Vec<Arc<Pod>>)> = BTreeMap::new();
        for pod in class.pods {
            let Some(home) = pod.node.as_deref().and_then(|node| scene.board.find(node)) else { continue };
            let node = scene.node(home);
            let zone = if minds_its_zone(&pod) { node.label(ZONE_LABEL).map(str::to_owned) } else { None };
            let key = (zone, pod.needs.liking(node), group_priority(scene, home));
            parts.entry(key).or_insert((home, Vec::new())).1.push(pod);
        }
        for (home, pods) in parts.into_values() {
            let sample = pods[0].clone();
            let before = scene.board.checkpoint();
            scene.board.remove(&sample, home);
            let probe = Probe::new(&scene.board, &sample);
            scene.board.rollback(before);
            cohorts.push(Cohort { class: Class { sample, pods, ban: None }, home, probe });
        }
    }
    cohorts
}

/// The roomiest of the other nodes, so that every kind of pod has some.
fn hosts(
    scene: &Scene<'_>,
    cohorts: &[Cohort],
    sources: &[usize],
    places: &[Place<'_>],
    work: &mut usize,
) -> BTreeSet<usize> {
    let is_taken =
        |slot: usize| places.iter().any(|place| matches!(place, Place::Existing(taken) if *taken == slot));
    let slots = scene.board.slots();
    let mut others: Vec<usize> =
        scene.open.iter().copied().filter(|slot| !sources.contains(slot) && !is_taken(*slot)).collect();
    if others.len() <= MAX_HOSTS {
        return others.into_iter().collect();
    }
    others.sort_by_cached_key(|slot| {
        (Reverse(slots[*slot].free.cpu.min(slots[*slot].free.memory >> 21)), *slot)
    });
    let mut chosen = BTreeSet::new();
    for cohort in cohorts {
        let fitting = others.iter().inspect(|_| *work += 1).filter(|slot| cohort.probe.fits(&slots[**slot]));
        chosen.extend(fitting.take(HOSTS_PER_KIND.min(MAX_HOSTS - chosen.len())));
    }
    for slot in others {
        if chosen.len() == MAX_HOSTS {
            break;
        }
        chosen.insert(slot);
    }
    chosen
}

/// A pod is not moved to a node that it likes less, nor to a new one of a group that the user likes less.
/// One that minds its zone stays in it, which leaves every count by zone as it was.
fn allowed(scene: &Scene<'_>, cohort: &Cohort, places: &[Place<'_>]) -> Vec<bool> {
    let (pod, home, fleet) = (&cohort.class.sample, scene.node(cohort.home), scene.inputs.fleet);
    let is_as_good = |node: &Node| {
        pod.needs.liking(node) >= pod.needs.liking(home)
            && (!minds_its_zone(pod) || node.label(ZONE_LABEL) == home.label(ZONE_LABEL))
    };
    let heeds_priority = fleet.settings.scale_up.expanders.contains(&Expander::Priority);
    let mut by_shape: HashMap<*const Shape, bool> = HashMap::new();
    let takes_it = |place: &Place<'_>| match place {
        Place::Existing(slot) => {
            cohort.probe.fits(&scene.board.slots()[*slot]) && is_as_good(scene.node(*slot))
        }
        Place::New(offer) => *by_shape.entry(offer.shape).or_insert_with(|| {
            let is_demoted = fleet.groups[offer.group].spec.priority < group_priority(scene, cohort.home);
            !(heeds_priority && is_demoted)
                && is_as_good(&offer.shape.slot.node)
                && cohort.probe.check_new(scene.board.cluster, &offer.shape.slot).is_ok()
        }),
    };
    places.iter().map(takes_it).collect()
}

fn note_clashes(scene: &Scene<'_>, cohorts: &[Cohort], kinds: &mut [Kind]) {
    for (a, Cohort { class, .. }) in cohorts.iter().enumerate() {
        let spreads_over_nodes =
            class.sample.needs.spread.iter().any(|spread| spread.topology_key == HOSTNAME_LABEL);
        if !class.may_clash() && !spreads_over_nodes {
            continue;
        }
        for (b, other) in cohorts.iter().enumerate() {
            let is_sibling = other.class.sample.owner == class.sample.owner;
            if class.shuns(&other.class, scene.board.cluster) || (spreads_over_nodes && is_sibling) {
                kinds[a].clashes.push(b);
                kinds[b].clashes.push(a);
            }
        }
    }
}
