//! `etcdctl` command lines for a controller's shell, with the API server's credentials.

use std::net::SocketAddr;

use anyhow::Result;
use evenkeel_chaos::{etcdctl, processes};
use evenkeel_config::Component;
use evenkeel_lab::Host;

/// Uses the API server's endpoint, which is the node's balancer.
pub fn through_balancer(controller: &Host) -> Result<String> {
    etcdctl::command(controller, &processes::flag(controller, Component::KubeApiserver, "--etcd-servers")?)
}

/// Talks to the controller's own member, which need not be running yet.
pub fn to_local_member(controller: &Host) -> Result<String> {
    etcdctl::command(controller, &local_url(controller))
}

pub(crate) fn local_url(controller: &Host) -> String {
    format!("https://{}", SocketAddr::new(controller.address(), 2379))
}
