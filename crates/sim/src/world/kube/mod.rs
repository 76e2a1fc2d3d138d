//! Kubernetes: an API server, and the parts that work on what it holds.

pub mod api;
pub mod controllers;
pub mod copy;
mod deployment;
pub mod filter;
pub mod kubelets;
pub mod scheduler;
mod score;
mod template;
