//! What the chart `slipway` runs besides the server and the agents: the keeper of its Secrets, and the
//! way out of a cluster.

pub mod keeper;
pub mod uninstall;
