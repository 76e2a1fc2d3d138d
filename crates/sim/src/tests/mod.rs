//! Tests of the simulated world alone, of the Engine in it, and of the command line.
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
