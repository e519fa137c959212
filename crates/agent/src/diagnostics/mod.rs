//! Inspects this host, for a local command or for a controller that asks. The inspection needs no running agent.

pub mod cluster_objects;
pub mod dates;
mod disk_usage;
pub mod evidence;
mod examination;
mod logs;
mod lookups;
pub mod metrics;
pub mod overview;
pub mod policy_objects;
pub mod routes;

pub use self::{
    dates::{certificate_specs, certificates, dates},
    disk_usage::name_owners,
    evidence::{Evidence, evidence, redactor},
    examination::{clock_ms, examine},
    logs::read_log,
};
pub use crate::addons::content::ContentSecrets;
