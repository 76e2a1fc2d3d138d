//! Every offering that a fleet's requirements allow, with its price.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use super::Mould;
use super::labels::{CAPACITY_TYPE, HYPERVISOR, ZONE_ID};
use crate::cloud::{Catalogue, Market, Model};
use crate::cluster::{NodeRequirement, OS_LABEL, Resources, ZONE_LABEL};
use crate::fleet::Shape;
use crate::price::{self, Price, PriceList, Tariff};
use crate::spec::{FleetRequirement, FleetSpec, Pricing};

/// One instance type as a node.
#[derive(Debug)]
pub(crate) struct Size {
    pub model: Arc<Model>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub is_learned: bool,
}

/// One instance type in one zone and market.
#[derive(Debug)]
pub struct Offering {
    pub(crate) size: Arc<Size>,
    /// Its size's place among the assortment's.
    pub(super) size_index: usize,
    pub(super) zone: Arc<str>,
    pub(super) market: Market,
    pub(super) price: Price,
    is_special: bool,
    /// If its price is modelled while others in its market are not, the widest source of those.
    pub(super) priced_rivals: Option<price::Basis>,
    mould: Arc<Mould>,
    /// Few offerings are ever planned on, and a shape takes some kilobytes.
    shape: OnceLock<Box<Shape>>,
}

impl Offering {
    pub fn instance_type(&self) -> &str {
        &self.size.model.machine.name
    }

    pub fn zone(&self) -> &str {
        &self.zone
    }

    pub fn market(&self) -> Market {
        self.market
    }

    pub fn price(&self) -> Price {
        self.price
    }

    pub fn shape(&self) -> &Shape {
        self.shape.get_or_init(|| Box::new(self.mould.shape(&self.size, &self.zone, self.market)))
    }

    pub(crate) fn is_special(&self) -> bool {
        self.is_special
    }

    /// Whether the type has only a fraction of a GPU, which its node advertises as a whole one.
    pub(super) fn has_part_of_a_gpu(&self) -> bool {
        let machine = &self.size.model.machine;
        machine.name.starts_with('g') && machine.name.contains("f.") && !machine.accelerators.is_empty()
    }
}

/// All that an assortment is made from. It is kept for as long as that stays the same.
#[derive(Debug, PartialEq)]
pub(crate) struct Basis {
    pub spec: FleetSpec,
    pub catalogue: Arc<Catalogue>,
    /// Those of the catalogue that the group still has.
    pub zones: BTreeSet<String>,
    /// Of the template's types.
    pub architectures: BTreeSet<String>,
    pub mould: Arc<Mould>,
    /// Of the launch template and what the NodeGroup declares.
    pub fingerprint: String,
    /// By type, what real nodes have to allocate.
    pub seen: BTreeMap<String, Resources>,
    pub is_learned: bool,
    pub pricing: Pricing,
    pub prices: BTreeMap<Market, Arc<PriceList>>,
}

#[derive(Debug)]
pub struct Assortment {
    pub(crate) basis: Basis,
    pub(super) sizes: Vec<Arc<Size>>,
    /// The cheapest first.
    offerings: Vec<Offering>,
    by_type: HashMap<String, Vec<usize>>,
}

impl Assortment {
    pub(crate) fn new(basis: Basis, size_of: impl Fn(&Arc<Model>) -> Size, tariff: Tariff<'_>) -> Assortment {
        let requirements: Vec<_> = basis.spec.requirements.iter().map(FleetRequirement::for_nodes).collect();
        let (zones, markets) = (basis.allowed_zones(&requirements), basis.spec.allowed_markets());
        let (mut sizes, mut offerings) = (Vec::new(), Vec::new());
        let allowed = basis.catalogue.models.iter().filter(|model| basis.allows(model, &requirements));
        let usable = allowed.filter(|model| basis.architectures.contains(&model.machine.architecture));
        for size in usable.map(size_of).map(Arc::new) {
            let Model { machine, zones: sold_in, markets: sold_as, .. } = &*size.model;
            for zone in zones.iter().filter(|zone| sold_in.iter().any(|own| *own == ***zone)) {
                for &market in markets.iter().filter(|market| sold_as.contains(market)) {
                    offerings.push(Offering {
                        size: size.clone(),
                        size_index: sizes.len(),
                        zone: zone.clone(),
                        market,
                        price: tariff.of_machine(&machine.name, zone, market, Some(&size.capacity)),
                        is_special: is_special(&size.model),
                        priced_rivals: None,
                        mould: basis.mould.clone(),
                        shape: OnceLock::new(),
                    });
                }
            }
            sizes.push(size);
        }
        note_unpriced(&mut offerings);
        // At one price the larger comes first, and then the later generation, whose name sorts last.
        offerings.sort_by(|a, b| {
            (a.price.per_hour.total_cmp(&b.price.per_hour))
                .then_with(|| b.size.allocatable.cmp(&a.size.allocatable))
                .then_with(|| b.instance_type().cmp(a.instance_type()))
        });
        let mut by_type: HashMap<String, Vec<usize>> = HashMap::new();
        for (index, offering) in offerings.iter().enumerate() {
            by_type.entry(offering.instance_type().to_owned()).or_default().push(index);
        }
        Assortment { basis, sizes, offerings, by_type }
    }

    /// The cheapest first.
    pub fn offerings(&self) -> &[Offering] {
        &self.offerings
    }

    pub fn type_count(&self) -> usize {
        self.by_type.len()
    }

    pub(crate) fn types(&self) -> impl Iterator<Item = &str> {
        self.by_type.keys().map(String::as_str)
    }

    pub fn find(&self, instance_type: &str, zone: &str, market: Market) -> Option<&Offering> {
        let mut of_type = self.by_type.get(instance_type)?.iter().map(|index| &self.offerings[*index]);
        of_type.find(|offering| offering.market == market && offering.zone() == zone)
    }

    /// The key of the first requirement that, with those before it, leaves no type or no zone.
    pub(crate) fn unmet_requirement(&self) -> Option<&str> {
        let (basis, given) = (&self.basis, &self.basis.spec.requirements);
        let requirements: Vec<_> = given.iter().map(FleetRequirement::for_nodes).collect();
        let leaves_nothing = |last: &usize| {
            let so_far = &requirements[..=*last];
            let is_usable = |model: &&Arc<Model>| basis.architectures.contains(&model.machine.architecture);
            basis.allowed_zones(so_far).is_empty()
                || !basis.catalogue.models.iter().filter(is_usable).any(|model| basis.allows(model, so_far))
        };
        (0..given.len()).find(leaves_nothing).map(|at| given[at].key.as_str())
    }

    pub(crate) fn subnet_in(&self, zone: &str) -> Option<&str> {
        Some(&self.basis.catalogue.subnets.get(zone)?.id)
    }
}

/// Machines with accelerators are scarce, bare metal is slow to boot, and not every image boots on Xen.
fn is_special(Model { machine, labels, .. }: &Model) -> bool {
    !machine.accelerators.is_empty()
        || machine.name.contains(".metal")
        || labels.get(HYPERVISOR).is_some_and(|name| name == "xen")
}

fn note_unpriced(offerings: &mut [Offering]) {
    let mut sources: BTreeMap<Market, price::Basis> = BTreeMap::new();
    for offering in offerings.iter().filter(|offering| !offering.price.is_modelled()) {
        let source = sources.entry(offering.market).or_default();
        *source = offering.price.basis.max(*source);
    }
    for offering in offerings.iter_mut().filter(|offering| offering.price.is_modelled()) {
        offering.priced_rivals = sources.get(&offering.market).copied();
    }
}

impl Basis {
    fn allowed_zones(&self, requirements: &[NodeRequirement]) -> Vec<Arc<str>> {
        let is_allowed = |zone: &&String| {
            let id = self.catalogue.subnets.get(*zone).and_then(|subnet| subnet.zone_id.as_deref());
            requirements.iter().all(|requirement| match requirement.key.as_str() {
                ZONE_LABEL => requirement.matches(Some(zone)),
                ZONE_ID => requirement.matches(id),
                _ => true,
            })
        };
        self.zones.iter().filter(is_allowed).map(|zone| zone.as_str().into()).collect()
    }

    fn allows(&self, model: &Model, requirements: &[NodeRequirement]) -> bool {
        requirements.iter().all(|requirement| match requirement.key.as_str() {
            ZONE_LABEL | ZONE_ID | CAPACITY_TYPE => true,
            OS_LABEL => requirement.matches(self.mould.labels.get(OS_LABEL).map(String::as_str)),
            key => requirement.matches(model.labels.get(key).map(String::as_str)),
        })
    }
}
