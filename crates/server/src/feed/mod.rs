//! The change stream. One reader per replica follows each cluster's log; subscribers pull from it
//! at their own pace, and one that falls behind reads Postgres for itself.

mod cursor;
mod hub;
mod interest;
mod listener;
mod subscriber;

pub use hub::Hub;
pub use interest::Interest;
pub use listener::listen;
pub use subscriber::{Item, subscribe};
