#![allow(clippy::unwrap_used)]

mod commands;
mod fleets;
mod interruptions;
mod learning;
mod moves;
mod renewals;
mod runs;
mod stories;
mod traces;
mod world;
