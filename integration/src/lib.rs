//! The sandbox: real Postgres, etcd, Kubernetes control plane and `slipway` processes on loopback,
//! with moto as AWS. Only the machines are simulated.
//!
//! Its API blocks and panics, as a test's steps should: a panic names what failed and keeps the logs.
#![allow(clippy::unwrap_used)]

pub mod aws;
pub mod chaos;
pub mod chart;
pub mod console;
pub mod fault_proxy;
pub mod fleet_model;
pub mod history;
pub mod host;
mod kubelets;
pub mod kubernetes;
pub mod machines;
mod notices;
pub mod objects;
pub mod postgres;
pub mod relay;
pub mod replay;
pub mod rollouts;
mod sandbox;
pub mod server;
pub mod showcase;
pub mod sightings;
pub mod silencer;
pub mod story;
mod wait;

pub use sandbox::{AgentProcess, Sandbox};
pub use wait::{PATIENCE, eventually, until};
