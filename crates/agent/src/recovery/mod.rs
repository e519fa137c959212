//! Backups, and the agent's part in bringing a cluster back.
//!
//! A [`draft::Draft`] builds new etcd data beside the old, and changes nothing. Its [`handover::Handover`] is then
//! stored in one write, and whoever runs next finishes it: the command, its next run, or the agent at its start.
//! The agent uses both when etcd's revision has gone back. The `recovery` crate uses them for `etcd restore` and
//! `etcd recover`.

pub mod backup;
pub mod draft;
pub mod epoch;
pub mod handover;
pub mod receipts;
pub mod record_check;
pub mod regression;
pub mod scheduled_backups;

pub use self::{
    draft::ScratchEtcd,
    handover::{Handover, finish},
};
