//! The autoscaler as one state machine.
//!
//! [`Engine::step`] looks at the cluster and returns [`Effect`]s. Whoever drives the Engine carries
//! them out side by side, and hands each [`Outcome`] to [`Engine::settle`].

mod alerts;
mod answers;
mod attachments;
mod bill;
mod catalogues;
mod cloud_view;
mod drains;
mod effect;
mod engine;
mod growth;
mod inbox;
mod inquiries;
mod node_list;
mod node_writes;
mod nominations;
mod orders;
mod plans;
mod preview;
mod promises;
mod reap;
mod refusals;
mod resize;
mod restorations;
mod saver;
mod shadow;
mod stuck;
mod sweeps;
mod waiting;

pub use alerts::{missing_nodes, no_such_group};
pub use answers::{Answer, Refusal, explain_pod};
pub use attachments::{Abandon, Abandoning, Attach};
pub use bill::{GroupBill, bills};
pub use effect::{Effect, Outcome, Poll};
pub use engine::{Engine, Round, Settled};
pub use inbox::HookCompletion;
pub use inquiries::{Inquiry, Reply};
pub use node_list::{NodeSummary, describe_node, list_nodes};
pub use nominations::{NOMINATOR, Nomination};
pub use orders::FleetLaunch;
pub use plans::{Plans, Snapshot};
pub use preview::Preview;
pub use reap::{Reap, Reaping};
pub use resize::Resize;
pub use stuck::{MAX_NAMED_PODS, StuckPod};
pub use waiting::{WaitingPods, waiting_pods};
