//! The gate's rules, with the real survey and the real records and no I/O.
#![allow(clippy::unwrap_used)]

mod admission;
mod adoption;
mod after_release;
mod apps;
mod model;
mod notifications;
mod owners;
mod promotion;
#[path = "../parsers/property.rs"]
mod property;
mod releases;
mod sequences;
mod stage;
