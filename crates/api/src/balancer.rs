//! What the agent tells the balancer.

use std::{net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;

/// The file that the balancer follows while it runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backends {
    pub format: u32,
    pub api: Pool,
    /// etcd's voters. Absent on a worker.
    pub etcd: Option<Pool>,
    /// The voters of the datastore that holds Kubernetes' events, if there is one.
    pub events: Option<Pool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub servers: Vec<SocketAddr>,
    /// This node's own server, which is used whenever it is ready. It is among `servers`.
    pub local: Option<SocketAddr>,
    /// The PEM files with which readiness is checked. They are replaced at renewal.
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}
