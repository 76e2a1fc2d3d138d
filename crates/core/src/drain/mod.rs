//! Emptying a node and ending its instance. Each step is recorded on the Node before it is taken, so
//! that whoever leads next can finish the drain or undo it.

mod cause;
mod facts;
mod next;
mod protection;
mod record;
mod rules;
pub mod surge;
mod terms;

pub use crate::annotations::EVICT_DAEMON;
pub(crate) use cause::Stored;
pub use cause::{Cause, Clearance};
pub use facts::{Drain, Reply};
pub use next::{Ending, Eviction, Task};
pub use protection::node_protection;
pub(crate) use protection::{protected_until, unreadable_protection};
pub use record::{ANNOTATION, LOAD_BALANCER_LABEL, Reason, Record, Step};
pub use rules::{Blocker, Fate, Rules};
pub use terms::{Terms, Workloads};
