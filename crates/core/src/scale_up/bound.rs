//! What CPU and memory would cost if pods and nodes could be cut at will.

/// CPU and memory.
pub type Amounts = [f64; 2];

/// Each pair of rates is what a unit of CPU and of memory cost on one mix of two kinds of node. No node
/// is cheaper than any pair makes it, so a demand costs what the dearest pair says.
pub struct Bound {
    rates: Vec<Amounts>,
}

impl Bound {
    /// Takes the room and the price of each kind of node.
    pub fn new(nodes: impl Iterator<Item = (Amounts, f64)>) -> Bound {
        let for_one_dollar = |(room, price): (Amounts, f64)| room.map(|amount| amount / price.max(1e-6));
        let mut points: Vec<Amounts> =
            nodes.map(for_one_dollar).filter(|[cpu, memory]| *cpu > 0.0 && *memory > 0.0).collect();
        points.sort_by(|a, b| b[0].total_cmp(&a[0]).then(b[1].total_cmp(&a[1])));

        // The convex hull, from the most CPU for the money to the most memory.
        let mut hull: Vec<Amounts> = Vec::new();
        for point in points {
            if hull.last().is_some_and(|last| point[1] <= last[1] * (1.0 + 1e-9)) {
                continue;
            }
            while let [.., before, last] = hull[..]
                && cost(rates_between(before, point), last) <= 1.0
            {
                hull.pop();
            }
            hull.push(point);
        }
        let mut rates: Vec<Amounts> = hull.windows(2).map(|pair| rates_between(pair[0], pair[1])).collect();
        rates.extend(hull.first().map(|most_cpu| [1.0 / most_cpu[0], 0.0]));
        rates.extend(hull.last().map(|most_memory| [0.0, 1.0 / most_memory[1]]));
        Bound { rates }
    }

    pub fn of(&self, demand: Amounts) -> f64 {
        self.rates.iter().map(|rates| cost(*rates, demand)).fold(0.0, f64::max)
    }

    /// By how much the bound of `demand` falls once `part` of it is housed.
    pub fn relief(&self, demand: Amounts, part: Amounts) -> f64 {
        self.of(demand) - self.of([0, 1].map(|side| (demand[side] - part[side]).max(0.0)))
    }
}

fn cost(rates: Amounts, amounts: Amounts) -> f64 {
    rates[0] * amounts[0] + rates[1] * amounts[1]
}

/// The rates at which `a` and `b` each cost one dollar.
fn rates_between(a: Amounts, b: Amounts) -> Amounts {
    let determinant = a[0] * b[1] - a[1] * b[0];
    [(b[1] - a[1]) / determinant, (a[0] - b[0]) / determinant]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_demand_costs_what_its_cheapest_mix_of_nodes_does() {
        let (compute, general, memory) = (([2.0, 4.0], 0.085), ([2.0, 8.0], 0.096), ([2.0, 16.0], 0.126));
        let (overpriced, twin) = (([2.0, 6.0], 0.095), ([4.0, 16.0], 0.192));
        let bound = Bound::new([memory, overpriced, compute, twin, general].into_iter());
        for (demand, expected) in [
            ([2.0, 1.0], 0.085),
            ([4.0, 12.0], 0.085 + 0.096),
            ([2.0, 8.0], 0.096),
            ([4.0, 24.0], 0.096 + 0.126),
            ([0.0, 32.0], 2.0 * 0.126),
        ] {
            assert!((bound.of(demand) - expected).abs() < 1e-9, "{demand:?}: {}", bound.of(demand));
        }
    }
}
