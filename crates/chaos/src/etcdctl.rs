//! `etcdctl` command lines for a controller's shell, with the API server's credentials.

use anyhow::Result;
use evenkeel_config::Component::KubeApiserver;
use evenkeel_lab::Host;

use crate::{damage::layout, processes};

pub fn command(controller: &Host, endpoints: &str) -> Result<String> {
    let etcdctl = layout().links().join("etcdctl");
    Ok(format!("{} --endpoints {endpoints} {}", etcdctl.display(), credentials(controller)?))
}

/// The options that name the CA, the certificate and the key. `curl` takes the same ones.
pub fn credentials(controller: &Host) -> Result<String> {
    let file = |flag| processes::flag(controller, KubeApiserver, flag);
    Ok(format!(
        "--cacert {} --cert {} --key {}",
        file("--etcd-cafile")?,
        file("--etcd-certfile")?,
        file("--etcd-keyfile")?
    ))
}
