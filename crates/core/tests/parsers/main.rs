//! Examples and seeded properties of the parsers and importers. `SLIPWAY_PROPERTY_SEED` picks another seed.
#![allow(clippy::unwrap_used)]

mod checks;
mod delivery;
mod documents;
mod fleets;
mod imports;
mod property;
mod scalars;

use serde_json::Value as Json;
use slipway_core::schema::{Field, Reader, describe};

fn read<T: Field>(json: Json) -> Result<T, String> {
    Reader::read(Some(&(&json).into())).map_err(|problems| describe(&problems))
}

/// The value, if there is one. A refusal must say why.
fn accepted<T>(result: Result<T, String>) -> Option<T> {
    result.map_err(|why| assert!(!why.is_empty())).ok()
}
