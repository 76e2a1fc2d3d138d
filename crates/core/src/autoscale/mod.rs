//! The autoscaler as one state machine.
//!
//! [`Engine::step`] looks at the cluster and returns [`Effect`]s. Whoever drives the Engine carries
//! them out side by side, and hands each [`Outcome`] to [`Engine::settle`].

mod alerts;
mod answers;
mod cloud_view;
mod drains;
mod effect;
mod engine;
mod growth;
mod node_writes;
mod plans;
mod preview;
mod reap;
mod resize;
mod saver;
mod shadow;

pub use alerts::no_such_group;
pub use answers::{Answer, Refusal, explain_pod};
pub use effect::{Effect, Outcome, Poll};
pub use engine::{Engine, Round, Settled};
pub use plans::{Plans, Snapshot};
pub use preview::Preview;
pub use reap::{Reap, Reaping};
pub use resize::Resize;
