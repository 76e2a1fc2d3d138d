//! The simulator: a seeded cluster and cloud drive the autoscaler's real Engine on a virtual clock, and an
//! independent checker judges all that it does. It reaches no network.

mod agenda;
mod agent;
mod checker;
pub mod commands;
mod fault;
mod journal;
mod meter;
mod planted;
mod run;
pub mod savings;
mod scenario;
#[cfg(test)]
mod tests;
mod workloads;
mod world;
