//! A site's hosts, and how they become a cluster: over SSH, or each from a file of its own.

pub mod bootstrap;
pub mod claim;
pub mod deploy;
pub mod kubeconfig;
pub mod script;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use evenkeel_api::{assets::Source, membership::Role};
use evenkeel_config::{Cluster, Config, Loaded, Node, Origins, Problem, Sha256};
use serde::{Deserialize, Serialize};

use crate::membership::admission::{components_for, config_for};

/// A Node document of the site.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub document: usize,
    /// Only a site's one node can lack it.
    pub name: Option<String>,
    pub role: Role,
    pub address: Option<IpAddr>,
    /// For ssh.
    pub destination: Option<String>,
}

/// A file that travels with a command or in a built file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    pub sha256: Sha256,
    pub size: u64,
}

/// Where the cluster's binaries come from, if the operator's command says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Binaries {
    /// The host fetches them.
    From(Source),
    /// A bundle that is brought to the host.
    Brought(Payload),
}

impl Host {
    /// What messages call it.
    pub fn label(&self) -> &str {
        self.name.as_deref().or(self.destination.as_deref()).unwrap_or("node")
    }

    /// What this host is told of the site: its own document, and its role's part of the cluster's.
    pub fn view_of(&self, site: &Loaded) -> Loaded {
        let mut view = self.document_in(site);
        view.config.cluster = config_for(self.role, &site.config.cluster);
        view.origins.0.extend(site.origins.of_cluster().0);
        view
    }

    /// Its own document alone.
    pub fn document_in(&self, site: &Loaded) -> Loaded {
        let node = &site.config.nodes[self.document];
        let mut origins = Origins::default();
        origins.take_node(&site.origins, self.document, 0);
        let node = Node { components: components_for(self.role, &node.components), ..node.clone() };
        Loaded { config: Config { cluster: Cluster::default(), nodes: vec![node] }, origins, ..Loaded::default() }
    }
}

/// The controllers come first, each role by name. So the first host does not depend on the order of the documents.
pub fn hosts(config: &Config) -> Result<Vec<Host>, Problem> {
    let host = |(document, node): (usize, &Node)| Host {
        document,
        name: node.name.clone(),
        role: node.role.map_or(Role::Worker, Role::from),
        address: node.address,
        destination: node.ssh.clone().or(node.address.map(|address| address.to_string())).or(node.name.clone()),
    };
    let mut hosts: Vec<_> = config.nodes.iter().enumerate().map(host).collect();
    hosts.sort_by(|one, other| one.name.cmp(&other.name));
    if hosts.iter().all(|host| host.role == Role::Worker) {
        let unassigned = hosts.iter_mut().find(|host| config.nodes[host.document].role.is_none());
        let hint = "give one Node document, or three, `role: controller`";
        unassigned.ok_or_else(|| Problem::new("nodes.0", "the site has no controller").hint(hint))?.role =
            Role::Controller;
    }
    hosts.sort_by_key(|host| host.role == Role::Worker);
    Ok(hosts)
}

/// A destination as ssh takes it, and its port. ssh takes no brackets around an IPv6 address, and many of its releases
/// take no such address in a URL.
pub fn ssh_destination(written: &str) -> (String, Option<&str>) {
    let bare = written.strip_prefix("ssh://").unwrap_or(written);
    let Some((user, rest)) = bare.split_once('[') else { return (written.into(), None) };
    let Some((address, port)) = rest.split_once(']') else { return (written.into(), None) };
    (format!("{user}{address}"), port.trim_end_matches('/').strip_prefix(':'))
}

/// A new name could otherwise take the role from the host that has it.
pub fn implied_controller(config: &Config, hosts: &[Host]) -> Option<Problem> {
    let first = hosts.first().filter(|first| hosts.len() > 1 && config.nodes[first.document].role.is_none())?;
    let message = format!("no Node is a controller, so {} becomes one, as the first by name", first.label());
    Some(Problem::new(format!("nodes.{}", first.document), message).hint("give it `role: controller`"))
}

/// The document of the host that bootstraps the cluster.
pub fn first_document(config: &Config) -> Option<usize> {
    Some(hosts(config).ok()?.first()?.document)
}

/// `up` with a site on any host but its first would make a second cluster. A config without roles is no site.
pub fn may_bootstrap_as(config: &Config, document: Option<usize>) -> Result<(), Problem> {
    let has_roles = config.nodes.iter().any(|node| node.role.is_some());
    let Some(index) = document else { return Ok(()) };
    if !has_roles || document == first_document(config) {
        return Ok(());
    }
    Err(Problem::new(
        format!("nodes.{index}.role"),
        "only the first controller by name creates the cluster, and this host is another",
    )
    .hint("use `evenkeel join`, or `evenkeel site deploy` for the whole site"))
}
