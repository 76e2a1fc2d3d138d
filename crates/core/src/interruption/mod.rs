//! Instances that AWS is about to take back: its notices, what a group remembers of them, and how
//! often the group has been interrupted.

mod doom;
mod history;
mod notice;

pub use doom::Doom;
pub(crate) use doom::{Doomed, doomed_nodes, forget_past, note_handler_taints, take_notice};
pub use history::Interruption;
pub use notice::{Hook, Kind, Notice, Unreadable, read_message};
