//! The gRPC API: the code generated from `proto/`, its conversion to `core`, and the client.

pub mod client;
pub mod convert;
pub mod health;
pub mod http;
pub mod json;
pub mod mirror;
pub mod net;
#[cfg(test)]
#[path = "../../core/tests/parsers/property.rs"]
mod property;
mod records;
pub mod timeline;
pub mod tls;
pub mod trace;

#[allow(clippy::all, clippy::unwrap_used)]
pub mod pb {
    tonic::include_proto!("slipway.v1");
}

/// The encoded `FileDescriptorSet` of the API.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest request that the server reads.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;
pub const MAX_PREFLIGHT_OBJECTS: usize = 1000;
pub const MAX_REPORTS_PER_CALL: usize = 500;
