//! Renders a node without its host, with placeholders for what only the host or the cluster knows.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use evenkeel_api::{
    assets::{Arch, Asset, AssetSet, Binary},
    etcd::local_member::LocalMember,
    layout::Layout,
    membership::{Identity, Role},
    node_state::generations::Generation,
};
use evenkeel_config::{Component, Config, IpFamily, Node, NodeRole, PLACEHOLDER, Problem, Secret, Sha256, Version};
use evenkeel_pki::{CertificateAuthority, Error, Secrets};

use super::{ClusterContext, Inputs, Rendered, distinct, render, reserved_paths};
use crate::{addons::built_in, host::platform::Platform, network::ranges::Ranges};

/// Renders a node before it has binaries or keys, to find mistakes and the ports while nothing is touched.
pub fn preview(
    config: &Config,
    document: Option<usize>,
    identity: &Identity,
    role: Role,
) -> Result<Rendered, Vec<Problem>> {
    preview_with(Side { config, document, assets: None }, identity, role, &mut Secrets::generate(0).map_err(problems)?)
}

/// `secrets` gain the CAs that the config calls for.
pub fn preview_with(
    side: Side,
    identity: &Identity,
    role: Role,
    secrets: &mut Secrets,
) -> Result<Rendered, Vec<Problem>> {
    with_placeholders(side, identity, role, secrets, render)?
}

/// The mistakes that only rendering finds, for every node of the config.
pub fn try_render(config: &Config) -> Vec<Problem> {
    // What `config show` has hidden is checked once the real value is restored.
    let mut config = config.clone();
    let is_hidden = |key: &Secret| key.expose() == PLACEHOLDER;
    config.cluster.certificates.cas.retain(|_, own| !own.key.as_ref().is_some_and(is_hidden));
    config.cluster.keys.service_account.take_if(|key| is_hidden(key));
    let config = &config;
    let blank = Node::default();
    let on_node = |document: Option<usize>| {
        let node = document.map_or(&blank, |index| &config.nodes[index]);
        let network = &config.cluster.network;
        let identity = Identity {
            name: node.name.clone().unwrap_or("node".into()),
            address: node.address.unwrap_or(placeholder_address(network.primary_family())),
            secondary_address: node.secondary_address.or(network.secondary_family().map(placeholder_address)),
        };
        preview(config, document, &identity, node.role.map_or(Role::Controller, Role::from)).err()
    };
    // The cluster's own settings need a controller, which none of the documents may be.
    let has_controller = config.nodes.iter().any(|node| node.role != Some(NodeRole::Worker));
    let mut documents: Vec<_> = (0..config.nodes.len()).map(Some).collect();
    if !has_controller {
        documents.push(None);
    }
    let on_nodes = documents.into_iter().filter_map(on_node);
    let of_add_ons = built_in::problems(&config.cluster);
    distinct(on_nodes.flatten().chain(of_add_ons).chain(reserved_paths::problems(config)))
}

/// An address that is reserved for documentation.
pub fn placeholder_address(family: IpFamily) -> IpAddr {
    match family {
        IpFamily::V4 => Ipv4Addr::new(192, 0, 2, 1).into(),
        IpFamily::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    }
}

fn problems(error: Error) -> Vec<Problem> {
    vec![match error {
        Error::Unfit(name, why) => {
            Problem::new(format!("certificates.authorities.{name}"), format!("it {why}")).hint(why.hint())
        }
        Error::ServiceAccountKey => Problem::new("keys.serviceAccount", error.to_string())
            .hint("`openssl pkcs8 -topk8 -nocrypt` converts one, and `evenkeel certs generate` makes one"),
        other => Problem::new("", other.to_string()),
    }]
}

pub(super) fn with_placeholders<T>(
    side: Side,
    identity: &Identity,
    role: Role,
    secrets: &mut Secrets,
    work: impl FnOnce(&Inputs) -> T,
) -> Result<T, Vec<Problem>> {
    let cluster = &side.config.cluster;
    let ranges = Ranges::of(&cluster.network).map_err(|problem| vec![problem])?;
    let asset = Asset { sha256: Sha256([0; 32]), size: 0, version: Version::new(1, 34, 0) };
    let binaries = Binary::ALL.map(|binary| (binary, asset.clone())).into();
    let assets = AssetSet {
        arch: Arch::HOST,
        kubernetes: asset.version,
        binaries,
        cni_plugins: BTreeMap::new(),
        extras: Vec::new(),
        releases: BTreeMap::new(),
    };
    secrets.complete(cluster, 0).and_then(|_| secrets.seed(cluster)).map_err(problems)?;
    let mut local_members = BTreeMap::from([(Component::Etcd, LocalMember::bootstrap())]);
    if cluster.etcd.auxiliaries_until.is_some() {
        local_members.extend(Component::AUXILIARIES.map(|member| (member, LocalMember::default())));
    }
    let subnets = ranges.first_subnets();
    Ok(work(&Inputs {
        config: side.config,
        document: side.document,
        node_id: "node",
        identity,
        platform: &Platform {
            systemd: true,
            can_lower_oom_score: true,
            owns_conntrack: true,
            resolv_conf: None,
            dns_settings: Default::default(),
            resolvers: Vec::new(),
            mtu: 1500,
            mtus: BTreeMap::new(),
            iptables: true,
            disk_bytes: 40 << 30,
            memory_bytes: 8 << 30,
            pid_limit: 1 << 16,
            containerd: Default::default(),
        },
        layout: &Layout::new(&side.node().map(|node| node.paths.clone()).unwrap_or_default()),
        assets: side.assets.unwrap_or(&assets),
        secrets: (role == Role::Controller).then_some(secrets),
        place: &ClusterContext {
            role,
            cluster_id: "cluster".into(),
            trust: CertificateAuthority::ALL.map(|ca| (ca, String::new())).into(),
            epoch: 1,
            local_members,
            voters: Vec::new(),
            votes: true,
            others: Vec::new(),
            reserves_memory: true,
        },
        pod_subnet: subnets[0],
        secondary_pod_subnet: subnets.get(1).copied(),
        ranges: &ranges,
        pause_image: "pause",
    }))
}

/// A node's config and binaries.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub config: &'a Config,
    pub document: Option<usize>,
    pub assets: Option<&'a AssetSet>,
}

impl<'a> Side<'a> {
    pub fn of(generation: &'a Generation) -> Self {
        Self { config: &generation.config, document: generation.document, assets: generation.assets.as_ref() }
    }

    /// For a config whose first document is the node's.
    pub fn alone(config: &'a Config, assets: Option<&'a AssetSet>) -> Self {
        Self { config, document: Some(0), assets }
    }

    pub fn node(self) -> Option<&'a Node> {
        self.config.nodes.get(self.document?)
    }
}
