//! Where a canary belongs, what its objects must look like, and what its probes add up to.

mod coverage;
mod drift;
mod health;
mod objects;

pub use coverage::{Place, places};
pub use drift::drift;
pub use health::{Health, Probes, Report, TargetResult, condition_type};
pub use objects::{
    MADE_LABEL, NAME_LABEL, OWNER_LABEL, OWNER_VALUE, PORT_ANNOTATION, SELECTOR_ANNOTATIONS,
    TRACE_ANNOTATION, daemon_set, is_canary_pod, is_stuck, needs,
};
