//! The instructions in a built file, and when the first host may bootstrap the cluster.

use std::net::SocketAddr;

use evenkeel_api::membership::{Identity, Role};
use evenkeel_config::{CaName, Cluster, Config, IpFamily, Network, Node, Problem, Sha256, StoredContent};
use evenkeel_pki::{NodeKey, own_signer, pins};
use serde::{Deserialize, Serialize};

use super::{Binaries, Host, claim::Claim};

pub const FORMAT: u32 = 1;

/// All that one host needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostInstructions {
    pub format: u32,
    /// The whole site for the first host. For the others, only where the node is on its host.
    pub config: Config,
    /// Absent on all but the first host.
    #[serde(rename = "founding")]
    pub bootstrap: Option<Bootstrapping>,
    /// Absent where the site has one host.
    pub link: Option<Link>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bootstrapping {
    #[serde(rename = "programs")]
    pub binaries: Option<Binaries>,
    /// Every other host.
    pub peers: Vec<Peer>,
    /// The charts and manifests that the config names by digest.
    #[serde(default, skip_serializing_if = "StoredContent::is_empty")]
    pub content: StoredContent,
}

/// How a host finds its cluster, and proves itself to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    pub claim: Claim,
    pub key: NodeKey,
    pub node_api: SocketAddr,
    pub pins: Vec<Sha256>,
    /// The node APIs of the site's other controllers.
    pub controllers: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub name: String,
    pub role: Role,
    pub node_api: SocketAddr,
    /// The digest of the key in its file.
    pub key: Sha256,
}

/// One for each of the hosts, in their order.
pub fn instructions_for_hosts(
    config: &Config,
    hosts: &[Host],
    binaries: Option<Binaries>,
) -> Result<Vec<HostInstructions>, Vec<Problem>> {
    let links = if hosts.len() > 1 { links(config, hosts)? } else { Vec::new() };
    let peer = |Link { claim, key, node_api, .. }: &Link| {
        let key = key.digest().map_err(|error| vec![Problem::new("keys.hosts", error.to_string())])?;
        Ok(Peer { name: claim.identity.name.clone(), role: claim.role, node_api: *node_api, key })
    };
    let peers = links.iter().skip(1).map(peer).collect::<Result<_, Vec<_>>>()?;
    let mut bootstrap = Some(Bootstrapping { binaries, peers, content: StoredContent::new() });
    let mut links = links.into_iter();
    let mut in_order = config.clone();
    in_order.nodes.sort_by(|one, other| one.name.cmp(&other.name));
    let instructions = |host: &Host| {
        let Node { name, address, secondary_address, paths, .. } = config.nodes[host.document].clone();
        let cluster = Cluster { network: network_before_join(&config.cluster.network), ..Cluster::default() };
        let node = Node { name, address, secondary_address, paths, ..Node::default() };
        let place = || Config { cluster, nodes: vec![node] };
        let bootstrap = bootstrap.take();
        HostInstructions {
            format: FORMAT,
            config: if bootstrap.is_some() { in_order.clone() } else { place() },
            bootstrap,
            link: links.next(),
        }
    };
    Ok(hosts.iter().map(instructions).collect())
}

/// What a host must know of the network to wait for its cluster. The ranges say which families its addresses have.
fn network_before_join(site: &Network) -> Network {
    let mut network = Network { manage_firewall: site.manage_firewall, ..Network::default() };
    if site.families() != [IpFamily::V4] {
        network.pod_cidrs.clone_from(&site.pod_cidrs);
        network.node_cidr_mask_sizes.clone_from(&site.node_cidr_mask_sizes);
        network.service_cidrs.clone_from(&site.service_cidrs);
    }
    network
}

fn links(config: &Config, hosts: &[Host]) -> Result<Vec<Link>, Vec<Problem>> {
    let cluster = &config.cluster;
    let claim = |host: &Host| {
        let identity = Identity::new(host.name.clone()?, host.address?);
        Some(Claim { identity, role: host.role })
    };
    let mut problems = Vec::new();
    for host in hosts.iter().filter(|host| claim(host).is_none()) {
        let problem = Problem::new(format!("nodes.{}", host.document), "this Node has no `address`");
        problems.push(problem.hint("built files find each other by it"));
    }
    let ca = cluster.certificates.cas.get(&CaName::NodeApi);
    let pins = ca.and_then(|own| pins(&own_signer(own).ok()?.certificate).ok());
    let (Some(hosts_key), Some(pins)) = (&cluster.keys.hosts, pins) else {
        let message = "the site lacks keys.hosts or the node-api CA, by which its hosts know each other";
        let hint = "run `evenkeel certs generate`, and give the file that it writes with the rest of the site";
        problems.push(Problem::new("", message).hint(hint));
        return Err(problems);
    };
    if !problems.is_empty() {
        return Err(problems);
    }

    let node_api = |claim: &Claim| SocketAddr::from((claim.identity.address, cluster.api.node_api_port));
    let controllers: Vec<_> = hosts.iter().filter(|host| host.role == Role::Controller).filter_map(claim).collect();
    let link = |claim: Claim| Link {
        key: claim.key(hosts_key),
        node_api: node_api(&claim),
        pins: pins.clone(),
        controllers: controllers.iter().filter(|other| **other != claim).map(node_api).collect(),
        claim,
    };
    Ok(hosts.iter().filter_map(claim).map(link).collect())
}

/// What a peer answers when it is asked whether the cluster exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAnswer {
    /// It runs its file, is no node, and has had no answer from the cluster.
    NeverJoined,
    HasHeardOfCluster,
    /// Another key answers there, as an agent does.
    IsNode,
    Silent,
}

/// Why the first host must not bootstrap the cluster now, or `None` if it may. That host counts as one that never
/// joined.
///
/// `has_heard`: a controller of the site's cluster has answered it, now or earlier.
/// `is_forced`: the operator has given `--found`.
pub fn obstacle(answers: &[(&Peer, PeerAnswer)], has_heard: bool, is_forced: bool) -> Option<String> {
    if has_heard {
        return Some("the cluster exists, and its controllers do not answer now".into());
    } else if is_forced {
        return None;
    }
    let evidence = answers.iter().find_map(|(peer, answer)| match answer {
        PeerAnswer::IsNode => Some(format!("{} is a node already, or runs a file from other secrets", peer.name)),
        PeerAnswer::HasHeardOfCluster => Some(format!("{} has heard from the cluster", peer.name)),
        PeerAnswer::NeverJoined | PeerAnswer::Silent => None,
    });
    if let Some(evidence) = evidence {
        return Some(format!("{evidence}, so this host does not create a cluster; no controller answers it"));
    }
    let controllers = answers.iter().filter(|(peer, _)| peer.role == Role::Controller);
    let silent: Vec<_> =
        controllers.clone().filter(|(_, answer)| *answer == PeerAnswer::Silent).map(|(peer, _)| &*peer.name).collect();
    let listed = controllers.count() + 1;
    // A sole controller is its own majority, and would be one too when it is wiped and cut off.
    if listed == 1 && answers.iter().all(|(_, answer)| *answer == PeerAnswer::Silent) {
        return Some("one of the workers must say that it never joined a cluster; all are silent".into());
    }
    let answered = listed - silent.len();
    if 2 * answered > listed {
        return None;
    }
    let silent = silent.join(", ");
    Some(format!("most of the {listed} controllers must say that they never joined a cluster; silent: {silent}"))
}
