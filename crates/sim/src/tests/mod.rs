#![allow(clippy::unwrap_used)]

mod commands;
mod learning;
mod runs;
mod traces;
mod world;
