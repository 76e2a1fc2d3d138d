//! Makes a fleet's assortment from AWS's catalogue and from what the group's nodes have shown.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::shape::{Sources, capacity, estimate, smallest};
use super::{Group, Shape, Stage};
use crate::cloud::{Catalogue, Launch, Market, Model};
use crate::cluster::{CPU, EBS_DRIVER, MEMORY, Resources, STORAGE, accelerator_family};
use crate::offering::{Assortment, Basis, Mould, Size, labels};
use crate::price::Tariff;
use crate::spec::{NodeTemplate, Pricing};

const KUBELETS_MAX_PODS: i64 = 110;

/// A fleet's nodes differ in these, so what is declared of them is passed over.
pub(super) fn drop_sizes(declared: &mut NodeTemplate) {
    declared.resources.retain(|name, _| name != CPU && name != MEMORY && accelerator_family(name).is_none());
}

/// Why a fleet can launch nothing.
pub(super) fn obstacle(group: &Group) -> Option<String> {
    let (launch, stock) = (group.cloud.launch.as_ref().ok()?, &group.memory.stock);
    let Some(blueprint) = &launch.blueprint else {
        return Some("a fleet needs a launch template, and the group has a launch configuration".to_owned());
    };
    if blueprint.subnets.is_empty() {
        return Some("a fleet needs subnets, and the Auto Scaling group names none".to_owned());
    }
    if launch.types.iter().any(|machine| machine.weight != 1) {
        return Some("a fleet counts instances, and the Auto Scaling group has weights".to_owned());
    }
    if let Some(error) = &stock.listing_error {
        return Some(format!("a fleet must find its instances; allow ec2:DescribeInstances ({error})"));
    }
    match (group.assortment(), &stock.error) {
        (None, Some(error)) => Some(format!("AWS does not say what its fleet could launch ({error})")),
        (Some(assortment), _) if assortment.offerings().is_empty() => Some(format!(
            "fleet.requirements allow no {} type that is sold in {}{}",
            launch.types.first().map_or("", |machine| &machine.architecture),
            group.cloud.zones.join(", "),
            assortment.unmet_requirement().map(|key| format!("; see the one on {key}")).unwrap_or_default()
        )),
        (Some(assortment), _) if !has_a_type_within_limits(assortment) => {
            Some("fleet.maxCpu or fleet.maxMemory is less than any of its types has".to_owned())
        }
        (Some(_), _) | (None, None) => None,
    }
}

fn has_a_type_within_limits(assortment: &Assortment) -> bool {
    let spec = &assortment.basis.spec;
    assortment.offerings().iter().map(|offering| &offering.size.capacity).any(|capacity| {
        spec.max_cpu.is_none_or(|most| capacity.cpu <= most.millis())
            && spec.max_memory.is_none_or(|most| capacity.memory <= most.units())
    })
}

/// The template's shapes have learned from nodes of other types.
pub(super) fn drop_labels_of_other_types(shapes: &mut [Shape]) {
    for shape in shapes {
        Arc::make_mut(&mut shape.slot.node).labels.retain(|key, _| !key.starts_with(labels::INSTANCE_PREFIX));
    }
}

/// The last one is kept if nothing that it was made from has changed.
pub(super) fn assortment(group: &Group, sources: &Sources<'_>, pricing: &Pricing) -> Option<Arc<Assortment>> {
    let (spec, stock) = (group.spec.fleet.as_ref()?, &group.memory.stock);
    let (catalogue, blueprint) = (stock.catalogue.as_ref()?, sources.launch.blueprint.as_ref()?);
    let subnets = catalogue.subnets.iter().filter(|(_, subnet)| blueprint.subnets.contains(&subnet.id));
    let basis = Basis {
        spec: spec.clone(),
        catalogue: catalogue.clone(),
        zones: subnets.map(|(zone, _)| zone.clone()).collect(),
        architectures: sources.launch.types.iter().map(|machine| machine.architecture.clone()).collect(),
        mould: Arc::new(mould(sources, catalogue)),
        fingerprint: group.memory.fingerprint.clone(),
        seen: seen_sizes(group, sources),
        is_learned: sources.learned.is_some(),
        pricing: pricing.clone(),
        prices: group.memory.prices.clone(),
    };
    if let Some(last) = stock.assortment.as_ref().filter(|last| last.basis == basis) {
        return Some(last.clone());
    }
    let seen =
        if basis.is_learned || sources.outdated.is_none() { basis.seen.clone() } else { BTreeMap::new() };
    let shortfall = Shortfall::of(&seen, catalogue, sources.launch);
    let size_of = |model: &Arc<Model>| {
        let machine = &model.machine;
        let mut allocatable = sources.allocatable_of(machine);
        match seen.get(&machine.name) {
            Some(real) => lower_what_it_has(&mut allocatable, real),
            None => shortfall.apply(&mut allocatable),
        }
        Size {
            model: model.clone(),
            capacity: capacity(machine, sources.launch),
            allocatable,
            is_learned: sources
                .learned
                .is_some_and(|learned| learned.allocatable.contains_key(&machine.name)),
        }
    };
    Some(Arc::new(Assortment::new(basis, size_of, Tariff::new(group, pricing))))
}

/// A young node lacks the resources that its plugins have yet to advertise.
fn lower_what_it_has(amounts: &mut Resources, real: &Resources) {
    for (name, amount) in real.iter() {
        amounts.set(name, amount.min(amounts.get(name)));
    }
}

/// Nodes that are starting count too, or a pod that they disappoint would have another bought.
fn seen_sizes(group: &Group, sources: &Sources<'_>) -> BTreeMap<String, Resources> {
    let mut seen = sources.lesson().map(|lesson| lesson.allocatable.clone()).unwrap_or_default();
    for (member, node) in group.nodes() {
        if member.stage == Stage::Starting && !member.sighting.outdated {
            let known = seen.entry(member.instance.instance_type.clone());
            lower_what_it_has(known.or_insert_with(|| node.allocatable.clone()), &node.allocatable);
        }
    }
    seen
}

fn mould(sources: &Sources<'_>, catalogue: &Catalogue) -> Mould {
    let declared = sources.declared;
    let mut mould = Mould::default();
    let market_keys = labels::of_market(Market::OnDemand).map(|(key, _)| key);
    for (key, value) in sources.labels() {
        if accelerator_family(&key).is_some() && !declared.labels.contains_key(&key) {
            mould.accelerator_labels.insert(key, value);
        } else if !labels::OF_THE_TYPE.contains(&key.as_str()) && !market_keys.contains(&key.as_str()) {
            mould.labels.insert(key, value);
        }
    }
    (mould.accelerator_taints, mould.taints) = sources.taints().into_iter().partition(|taint| {
        accelerator_family(&taint.key).is_some() && declared.taints.iter().all(|own| own.key != taint.key)
    });
    mould.zone_labels = sources.lesson().map(|lesson| lesson.zone_labels.clone()).unwrap_or_default();
    for (zone, subnet) in &catalogue.subnets {
        let id = subnet.zone_id.clone().map(|id| (labels::ZONE_ID.to_owned(), id));
        mould.zone_labels.entry(zone.clone()).or_default().extend(id);
    }
    if let Some(learned) = sources.learned {
        mould.static_requests = learned.static_requests.clone();
        mould.attach_limits = learned.attach_limits.clone();
        mould.attach_limits.remove(EBS_DRIVER);
    }
    let controllers = sources.cluster.controllers.iter();
    let daemons: BTreeMap<_, _> =
        controllers.filter_map(|(uid, controller)| Some((uid, controller.daemon.as_ref()?))).collect();
    mould.daemons = daemons.into_iter().map(|(uid, template)| sources.real_daemon(uid, template)).collect();
    mould
}

/// By how much every type that has been seen has less than was estimated, as when the kubelet reserves more
/// than usual. Other types are taken to fall short too, or each would be tried in turn for a pod that fits none.
#[derive(Default)]
struct Shortfall {
    amounts: Resources,
    /// By resource, the same as a share of the estimate.
    shares: BTreeMap<&'static str, f64>,
    most_pods: Option<i64>,
}

impl Shortfall {
    fn of(seen: &BTreeMap<String, Resources>, catalogue: &Catalogue, launch: &Launch) -> Shortfall {
        let pair = |(name, real): (&String, &Resources)| {
            Some((estimate(&catalogue.model(name)?.machine, launch), real.clone()))
        };
        let pairs: Vec<(Resources, Resources)> = seen.iter().filter_map(pair).collect();
        let lack = |(estimated, real): &(Resources, Resources)| {
            let mut lack = estimated.clone();
            lack.subtract(real);
            lack.raise_to(&Resources::default());
            lack
        };
        let mut shortfall = Shortfall { amounts: smallest(pairs.iter().map(lack)), ..Shortfall::default() };
        for name in [CPU, MEMORY, STORAGE] {
            let shares =
                pairs.iter().map(|pair| lack(pair).get(name) as f64 / pair.0.get(name).max(1) as f64);
            shortfall.shares.insert(name, shares.reduce(f64::min).unwrap_or(0.0));
        }
        // A limit that the kubelet is given shows as one count on types that should differ, or as its default.
        let most = pairs.iter().map(|(_, real)| real.pods).max();
        let capped =
            pairs.iter().filter(|(estimated, real)| Some(real.pods) == most && real.pods < estimated.pods);
        let estimates: BTreeSet<i64> = capped.map(|(estimated, _)| estimated.pods).collect();
        if estimates.len() > 1 || (estimates.len() == 1 && most == Some(KUBELETS_MAX_PODS)) {
            shortfall.most_pods = most;
        }
        shortfall
    }

    /// A reserve may be fixed or grow with the machine. The milder reading is taken, since a shape that is
    /// too small is never put right.
    fn apply(&self, estimated: &mut Resources) {
        for (name, share) in &self.shares {
            let amount = estimated.get(name);
            estimated.set(name, amount - self.amounts.get(name).min((amount as f64 * share) as i64));
        }
        estimated.pods = estimated.pods.min(self.most_pods.unwrap_or(i64::MAX));
    }
}
