//! Whether etcd has finished its move to a new minor version.

use anyhow::{Context, Result, ensure};
use evenkeel_config::Version;
use serde::Deserialize;

use crate::clients::{Clients, RequestContext, https_client};

#[derive(Deserialize)]
struct Versions {
    etcdserver: Version,
    etcdcluster: Version,
}

/// etcd raises its cluster version some seconds after its last member has restarted. Until then the data is that of
/// the old minor version, and the minor version after the new one must not be started on it.
pub async fn require_raised_cluster_version(clients: &Clients) -> Result<()> {
    const WHAT: &str = "read etcd's cluster version";
    let etcd = clients.access.etcd.as_ref().context("this node has no access to etcd")?;
    let request = https_client(&etcd.trust, &etcd.login)?.get(format!("https://{}/version", etcd.any_voter));
    let Versions { etcdserver, etcdcluster } = request.send().await.failed_to(WHAT)?.json().await.failed_to(WHAT)?;
    ensure!(etcdcluster.same_minor(etcdserver), "etcd {etcdserver} still has the cluster version {etcdcluster}");
    Ok(())
}
