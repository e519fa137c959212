//! Carries out rollouts: the leader's part, and each node's.

pub mod agent_upgrade;
pub mod assignment;
pub mod coordinator;
mod etcd_version;
mod generations;
pub mod record;
pub mod registration;
pub mod routes;
mod secrets_rewrite;
