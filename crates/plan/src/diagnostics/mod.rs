//! What `status`, `doctor`, the metrics and support bundles say.

pub mod dashboard;
pub mod disk_usage;
pub mod doctor;
pub mod metrics;
pub mod overview;
pub mod planned_restarts;
pub mod redaction;
pub mod timings;
