//! A NodeGroup's `fleet`: the instance types, zones and markets that it may buy.

use crate::cloud::Market;
use crate::cluster::{NodeOperator, NodeRequirement};
use crate::names::{self, Verdict};
use crate::offering::labels::{self, CAPACITY_TYPE, INSTANCE_TYPE};
use crate::quantity::Quantity;
use crate::schema::{Reader, choice, record};
use crate::text::{nearest, quote};

const MAX_REQUIREMENTS: usize = 100;
const MAX_VALUES: usize = 1000;

record! {
    #[non_exhaustive]
    pub struct FleetSpec {
        /// All must hold for an instance type, zone and market. With none, any type of the image's architecture is allowed.
        requirements: Vec<FleetRequirement>,
        /// Where to buy. With none it is `on-demand`, or what a requirement on `karpenter.sh/capacity-type` allows.
        markets: Vec<FleetMarket>,
        /// The most vCPUs that the group's nodes have together.
        max_cpu: Option<Quantity>,
        /// The most memory that they have together.
        max_memory: Option<Quantity>,
    }
    checked by check_fleet
}

choice! {
    #[non_exhaustive]
    pub enum FleetMarket { OnDemand = "on-demand", Spot = "spot" }
}

choice! {
    #[non_exhaustive]
    pub enum FleetOperator {
        In = "In",
        NotIn = "NotIn",
        Exists = "Exists",
        DoesNotExist = "DoesNotExist",
        Gt = "Gt",
        Lt = "Lt",
    }
}

record! {
    #[non_exhaustive]
    pub struct FleetRequirement {
        /// A label that follows from the instance type, the zone or the market.
        key: String => known_key,
        /// How to compare it.
        operator: FleetOperator,
        /// At least one for `In` and `NotIn`, and one whole number for `Gt` and `Lt`.
        values: Vec<String> => names::label_value,
    }
    checked by check_requirement
}

fn known_key(key: &str) -> Verdict {
    if labels::requirable().any(|known| known == key) {
        return Ok(());
    }
    let last_part = |key: &str| key.rsplit('/').next().unwrap_or_default().to_owned();
    let same_name = labels::requirable().find(|known| last_part(known) == last_part(key));
    let suggestion = same_name.or_else(|| nearest(key, labels::requirable())).unwrap_or_default();
    Err(format!(
        "{} does not follow from an instance's type, zone or market; the nearest that does is {suggestion}. Your own \
         labels go in template.labels",
        quote(key)
    ))
}

fn check_requirement(requirement: &FleetRequirement, at: &mut Reader) {
    let FleetRequirement { key, operator, values } = requirement;
    if !at.sound(&["operator", "values"]) {
        return;
    }
    let is_number = |value: &String| value.parse::<i64>().is_ok();
    let (is_right, needs) = match operator {
        FleetOperator::In | FleetOperator::NotIn => (!values.is_empty(), "needs at least one value"),
        FleetOperator::Exists | FleetOperator::DoesNotExist => (values.is_empty(), "takes no values"),
        FleetOperator::Gt | FleetOperator::Lt => {
            (values.len() == 1 && values.iter().all(is_number), "needs one whole number")
        }
    };
    let is_market = |value: &&String| FleetMarket::ALL.iter().any(|market| market.as_str() == *value);
    if !is_right {
        at.problem_at("values", format!("the operator {operator} {needs}"));
    } else if values.len() > MAX_VALUES {
        at.problem_at("values", format!("holds more than {MAX_VALUES} values"));
    } else if key == CAPACITY_TYPE
        && let Some(odd) = values.iter().find(|value| !is_market(value))
    {
        at.problem_at("values", format!("{} is not one of on-demand, spot", quote(odd)));
    }
}

fn check_fleet(spec: &FleetSpec, at: &mut Reader) {
    if spec.requirements.len() > MAX_REQUIREMENTS {
        at.problem_at("requirements", format!("holds more than {MAX_REQUIREMENTS} requirements"));
    } else if at.sound(&["requirements", "markets"]) && spec.allowed_markets().is_empty() {
        at.problem_at("markets", format!("the requirement on {CAPACITY_TYPE} allows none of them"));
    }
}

impl FleetRequirement {
    pub(crate) fn for_nodes(&self) -> NodeRequirement {
        let operator = match self.operator {
            FleetOperator::In => NodeOperator::In,
            FleetOperator::NotIn => NodeOperator::NotIn,
            FleetOperator::Exists => NodeOperator::Exists,
            FleetOperator::DoesNotExist => NodeOperator::DoesNotExist,
            FleetOperator::Gt => NodeOperator::Gt,
            FleetOperator::Lt => NodeOperator::Lt,
        };
        NodeRequirement { key: self.key.clone(), operator, values: self.values.clone() }
    }
}

impl FleetSpec {
    pub fn allowed_markets(&self) -> Vec<Market> {
        let on_market = self.requirements.iter().filter(|requirement| requirement.key == CAPACITY_TYPE);
        let on_market: Vec<_> = on_market.map(FleetRequirement::for_nodes).collect();
        let mut markets = Vec::new();
        for (listed, market) in [(FleetMarket::OnDemand, Market::OnDemand), (FleetMarket::Spot, Market::Spot)]
        {
            let is_implied = self.markets.is_empty() && (market == Market::OnDemand || !on_market.is_empty());
            if (is_implied || self.markets.contains(&listed))
                && on_market.iter().all(|requirement| requirement.matches(Some(market.as_str())))
            {
                markets.push(market);
            }
        }
        markets
    }

    /// The only instance types that it allows, if it lists them.
    pub(crate) fn listed_types(&self) -> Vec<String> {
        let lists_types = |requirement: &&FleetRequirement| {
            requirement.key == INSTANCE_TYPE && requirement.operator == FleetOperator::In
        };
        self.requirements.iter().find(lists_types).map(|list| list.values.clone()).unwrap_or_default()
    }
}
