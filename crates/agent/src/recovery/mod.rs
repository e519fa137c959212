//! The work of `etcd restore` and `etcd recover`, which run in the command and not in the agent.
//!
//! A [`Draft`] makes the new data beside the old, and changes nothing. The [`Handover`] is then stored in one write,
//! after which whoever comes next completes it: the command, its next run, or the agent at its start.

mod asking;
mod draft;
mod handover;
mod log;
mod revision;
mod volumes;
mod workshop;

pub use asking::Asker;
pub use draft::{Draft, Succession};
pub use handover::{Handover, finish, is_unfinished, is_unverified, note_verified, stop};
pub use workshop::{Private, Workshop};
