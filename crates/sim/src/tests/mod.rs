#![allow(clippy::unwrap_used)]

mod commands;
mod runs;
mod traces;
mod world;
