//! The planners, on plain data.
#![allow(clippy::unwrap_used)]

mod balancing;
mod checkpoints;
mod drain_rules;
mod drain_steps;
mod engine;
mod growth;
mod learning;
mod own_work;
mod prewarming;
mod proofs;
mod protection;
mod refusals;
mod rig;
mod settings;
mod settling;
mod shrinking;
mod stuck;
mod trials;
mod verdicts;
mod world;
