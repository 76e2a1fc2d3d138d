//! Whether a pod may start.

mod admission;
mod adoption;
mod app;
mod assessor;
pub mod attempt;
mod attribution;
mod check_pod;
mod comparison;
mod custom_owner;
mod digest;
mod enforcement;
mod findings;
mod identity;
mod image;
pub mod job_template;
mod ledger;
mod lineage;
pub mod momentary;
mod naming;
mod owner;
mod preview;
pub mod promotion;
mod release;
mod revision_index;
mod run;
mod soak;
mod standing;
mod strategy;
mod survey;
pub mod template;
mod verdict;
mod whole_release;

pub use admission::{Objection, Update};
pub use assessor::Assessor;
pub use comparison::Difference;
pub use custom_owner::UnreadOwner;
pub use digest::template_digest;
pub use enforcement::{EnforcedGate, Enforcement, Enforcements, Lapse};
pub use findings::{Findings, Trouble, TroubleKind};
pub use identity::{Identity, MAX_NAME_CHARS};
pub use image::{ImageName, base_name, is_same_image, tag_and_digest};
pub use ledger::Revision;
pub use lineage::{Lineage, UnknownOwner, lineage};
pub use naming::{RevisionFilter, for_one_verdict, rivals_for_name};
pub use owner::{Owner, Readiness, Release};
pub use preview::{Blueprint, Preview};
pub use release::Grant;
pub use revision_index::RevisionIndex;
pub use run::{AGENT, Action, Run, RunRole, RunState};
pub use soak::Soak;
pub use standing::{Milestone, Standing};
pub use strategy::pods_stopped;
pub use survey::{Survey, Usage};
pub use verdict::{Assessment, Hold, Judge, MAX_NAMED_CHECKS, Revisions, Scope, Verdict};

/// The scheduling gate.
pub const GATE: &str = "slipway.dev/checks";
/// A namespace label; with the value `enabled` it turns the webhook on.
pub const NAMESPACE_LABEL: &str = "slipway.dev/gate";
pub const CONDITION: &str = "slipway.dev/ChecksPassed";
/// A pod annotation: the node that is kept for it during a permit hold.
pub const RESERVED_NODE: &str = "slipway.dev/reserved-node";
/// A label on the Jobs of `job` checks: the revision under test.
pub const CHECK_JOB_LABEL: &str = "slipway.dev/check-of";
/// How the names of those Jobs begin. The chart lets only the agent make such a Job.
pub const CHECK_JOB_PREFIX: &str = "slipway-check-";
