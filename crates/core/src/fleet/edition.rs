//! Which instances were launched from something other than what their group launches now.
//!
//! Only AWS's side counts: the launch template, the image and the instance type. An instance that we
//! asked for after the last change is current whatever AWS reports, so a replacement is never replaced in turn.

use super::{Group, GroupMemory, Member, Sighting};
use crate::cloud::{Instance, Launch};
use crate::cluster::Node;
use crate::spec::AutoscalerSpec;
use crate::text::digest;
use crate::time::{Timestamp, after};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Outdated {
    #[error("its group no longer launches its instance type")]
    InstanceType,
    #[error("its group's launch template has changed")]
    Template,
    #[error("its group's image has changed")]
    Image,
}

impl Outdated {
    /// One word, for tables and programs.
    pub fn word(self) -> &'static str {
        match self {
            Outdated::InstanceType => "type",
            Outdated::Template => "template",
            Outdated::Image => "image",
        }
    }
}

fn images_digest(launch: &Launch) -> String {
    digest(&launch.parameter_images, 8)
}

/// Comes before the arrivals are noted.
pub(super) fn note_change(memory: &mut GroupMemory, launch: &Launch, now: Timestamp) {
    let edition = digest([&launch.template, &images_digest(launch)], 8);
    if memory.edition != edition {
        (memory.edition, memory.edition_since) = (edition, Some(now));
        memory.renewal_setback = None;
    }
}

/// Notes what an instance was launched from, as soon as that is known to be what the group launches now.
pub(super) fn stamp(sighting: &mut Sighting, instance: &Instance, launch: &Launch, is_launched_since: bool) {
    if sighting.template.is_none() && (is_launched_since || !instance.outdated) {
        sighting.template = Some(launch.template.clone());
    }
    if sighting.images.is_none() && !launch.parameter_images.is_empty() {
        let is_untold = sighting.is_described && sighting.image.is_none();
        if is_launched_since || is_untold {
            sighting.images = Some(images_digest(launch));
        }
    }
}

impl Group {
    pub fn is_aged(&self, node: &Node, settings: &AutoscalerSpec, now: Timestamp) -> bool {
        self.spec.policy(settings).max_node_age.is_some_and(|age| now >= after(node.created, age))
    }

    fn may_be_of_its_fleet(&self, member: &Member) -> bool {
        let is_known = self.assortment().is_some() && member.sighting.market.is_some();
        self.is_fleet() && (!is_known || self.offering_of(member).is_some())
    }

    pub fn outdated(&self, member: &Member) -> Option<Outdated> {
        let (launch, sighting) = (self.cloud.launch.as_ref().ok()?, &member.sighting);
        let is_own_type = launch.types.iter().any(|machine| machine.name == member.instance.instance_type);
        if !is_own_type && !self.may_be_of_its_fleet(member) {
            return Some(Outdated::InstanceType);
        }
        if sighting.template.as_ref() != Some(&launch.template) {
            return Some(Outdated::Template);
        }
        let has_current_image =
            sighting.image.as_ref().is_some_and(|image| launch.parameter_images.contains(image));
        if launch.parameter_images.is_empty() || has_current_image {
            return None;
        }
        let has_changed = match &sighting.images {
            Some(images) => *images != images_digest(launch),
            None => sighting.image.is_some(),
        };
        has_changed.then_some(Outdated::Image)
    }
}
