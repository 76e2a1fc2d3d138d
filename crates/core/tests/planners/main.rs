//! The planners, on plain data.
#![allow(clippy::unwrap_used)]

mod checkpoints;
mod drain_rules;
mod drain_steps;
mod engine;
mod growth;
mod proofs;
mod settings;
mod settling;
mod shrinking;
mod verdicts;
mod world;
