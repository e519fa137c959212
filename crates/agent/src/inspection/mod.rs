//! Looks at this host, for a command that runs on it or for a controller that asks. None of it needs the agent.

mod dates;
mod disk_usage;
mod evidence;
mod examination;
mod logs;
pub(crate) mod routes;

pub use self::{
    dates::{certificates, dates, leaves},
    disk_usage::name_owners,
    evidence::{Evidence, evidence, redactor},
    examination::{clock_ms, examine},
    logs::read_log,
};
