//! How many more nodes may be had.

/// CPU and memory, as they count against limits.
pub type Footprint = [i64; 2];

#[derive(Clone, Debug)]
pub struct Quota {
    pub by_group: Vec<u32>,
    pub footprint_by_group: Vec<Footprint>,
    pub nodes: u32,
    pub footprint: Footprint,
}

impl Quota {
    /// With no limit but these numbers of nodes.
    pub fn of_groups(by_group: Vec<u32>) -> Quota {
        let footprint = [i64::MAX; 2];
        Quota { footprint_by_group: vec![footprint; by_group.len()], by_group, nodes: u32::MAX, footprint }
    }

    pub fn allows(&self, group: usize, footprint: Footprint) -> u32 {
        let mut allowed = self.nodes.min(self.by_group[group]);
        for (side, each) in footprint.into_iter().enumerate() {
            let left = self.footprint[side].min(self.footprint_by_group[group][side]);
            if left < each.max(1).saturating_mul(allowed.into()) {
                allowed = u32::try_from(left.max(0) / each.max(1)).unwrap_or(allowed);
            }
        }
        allowed
    }

    pub fn refund(&mut self, group: usize, footprint: Footprint) {
        self.by_group[group] += 1;
        self.nodes = self.nodes.saturating_add(1);
        self.add_footprint(group, footprint, 1);
    }

    pub fn spend(&mut self, group: usize, footprint: Footprint, nodes: u32) {
        self.by_group[group] -= nodes;
        self.nodes -= nodes;
        self.add_footprint(group, footprint, -i64::from(nodes));
    }

    fn add_footprint(&mut self, group: usize, footprint: Footprint, times: i64) {
        for left in [&mut self.footprint, &mut self.footprint_by_group[group]] {
            for (left, each) in left.iter_mut().zip(footprint) {
                *left = left.saturating_add(each * times);
            }
        }
    }
}
