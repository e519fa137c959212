//! The work of `etcd restore` and `etcd recover`, which run in the command and not in the agent.
//!
//! A [`Draft`] makes the new data beside the old, and changes nothing. The [`Handover`] is then stored in one write,
//! after which whoever comes next completes it: the command, its next run, or the agent at its start.

pub mod backup;
mod draft;
pub mod epoch;
mod handover;
mod log;
pub mod receipts;
pub mod record_check;
pub mod regression;
mod revision;
pub mod scheduled_backups;
mod scratch_etcd;
mod survey;
mod volumes;

pub use self::{
    draft::{Draft, RestorePlan},
    handover::{Handover, finish, is_unfinished, is_unverified, note_verified, stop},
    scratch_etcd::{Private, ScratchEtcd},
    survey::Asker,
};
