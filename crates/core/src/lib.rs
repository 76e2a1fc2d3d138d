//! Slipway's decisions, as synchronous functions of plain data: specs and their validation, a
//! compact model of a cluster, `fit`, and the planners. Nothing here does I/O or reads a clock.

pub mod annotations;
pub mod autoscale;
pub mod canary;
pub mod capacity;
pub mod cloud;
pub mod cluster;
pub mod config;
pub mod decision;
pub mod disruption;
pub mod document;
pub mod drain;
pub mod fit;
pub mod fleet;
pub mod gate;
pub mod ids;
pub mod import;
pub mod interruption;
pub mod names;
pub mod node_change;
pub mod notify;
pub mod offering;
pub mod price;
#[cfg(test)]
#[path = "../tests/parsers/property.rs"]
mod property;
pub mod quantity;
pub mod scale_down;
pub mod scale_up;
pub mod schema;
pub mod selector;
pub mod spec;
pub mod taint;
pub mod text;
pub mod time;
pub mod trace;
