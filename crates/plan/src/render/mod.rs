//! From a config and a node's facts to its files and processes.

mod apiserver;
mod containerd;
mod controllers;
pub mod credentials;
mod draft;
mod etcd;
mod kubelet;
mod pod_network;
mod proxy;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use evenkeel_config::{Component, Config, Node, Problem, Sha256, Version};
use evenkeel_pki::{Credential, Leaf, Secrets};
use ipnet::Ipv4Net;

use crate::{
    assets::{Arch, Asset, AssetSet, Program},
    identity::Identity,
    layout::Layout,
    platform::Platform,
    preflight::Port,
    ranges::Ranges,
};

pub struct Inputs<'a> {
    pub config: &'a Config,
    /// Which of the config's Node documents is this node's.
    pub document: Option<usize>,
    pub node_id: &'a str,
    pub identity: &'a Identity,
    pub platform: &'a Platform,
    pub layout: &'a Layout,
    pub assets: &'a AssetSet,
    pub secrets: &'a Secrets,
    pub ranges: &'a Ranges,
    pub pod_subnet: Ipv4Net,
    pub pause_image: &'a str,
}

impl Inputs<'_> {
    fn node(&self) -> Option<&Node> {
        self.config.nodes.get(self.document?)
    }

    fn asset(&self, program: Program) -> Result<&Asset, Problem> {
        let missing = || Problem::new("assets", format!("the assets hold no {}", program.name()));
        self.assets.programs.get(&program).ok_or_else(missing)
    }

    fn program(&self, program: Program) -> Result<PathBuf, Problem> {
        Ok(self.layout.asset(self.asset(program)?.sha256, program.name()))
    }
}

/// It has no `Debug`, because files hold keys.
#[derive(Default)]
pub struct Rendered {
    pub files: BTreeMap<PathBuf, File>,
    /// Files that must not exist.
    pub absent: Vec<PathBuf>,
    /// From each link to its target.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// By the name of their files in the `pki` folder.
    pub leaves: BTreeMap<&'static str, Leaf>,
    pub processes: BTreeMap<Component, ProcessSpec>,
}

pub struct File {
    pub content: String,
    pub mode: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessSpec {
    pub program: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub umask: u32,
    /// A digest of all that the process reads only when it starts.
    pub fingerprint: String,
    /// Leaves that it would not pick up before the old ones expire.
    pub restarts_with: Vec<&'static str>,
    pub probe: Probe,
    pub ports: Vec<Port>,
    /// What the operator set, for finding the cause of a failure.
    pub settings: Vec<Setting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Etcd(SocketAddr),
    Cri,
    Http(SocketAddr, &'static str),
    Https(SocketAddr, &'static str),
}

impl Probe {
    pub fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Etcd(address) | Self::Http(address, _) | Self::Https(address, _) => Some(address),
            Self::Cri => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// Such as `components.kubelet.args`.
    pub section: String,
    /// Such as `--max-pods`.
    pub key: String,
    pub values: Vec<String>,
}

impl Rendered {
    fn private_file(&mut self, path: PathBuf, content: String) {
        self.files.insert(path, File { content, mode: 0o600 });
    }

    /// Where a component answers on this node.
    pub fn address_of(&self, component: Component) -> Option<SocketAddr> {
        self.processes.get(&component)?.probe.address()
    }
}

pub fn render(inputs: &Inputs) -> Result<Rendered, Vec<Problem>> {
    let mut out = Rendered::default();
    let mut problems = Vec::new();
    for component in Component::ALL {
        let mut draft = draft::Draft::new(component, inputs, &mut out, &mut problems);
        let probe = match component {
            Component::Etcd => etcd::render(&mut draft),
            Component::Containerd => containerd::render(&mut draft),
            Component::KubeApiserver => apiserver::render(&mut draft),
            Component::KubeControllerManager => controllers::manager(&mut draft),
            Component::KubeScheduler => controllers::scheduler(&mut draft),
            Component::Kubelet => kubelet::render(&mut draft),
            Component::KubeProxy => proxy::render(&mut draft),
        };
        draft.finish(probe);
    }
    pod_network::render(inputs, &mut out);
    problems.extend(credentials::render(inputs, &mut out).err().map(|error| Problem::new("", error.to_string())));
    for program in [Program::ContainerdShimRuncV2, Program::Runc, Program::Ctr, Program::Etcdctl, Program::Kubectl] {
        match inputs.program(program) {
            Ok(target) => drop(out.links.insert(inputs.layout.links().join(program.name()), target)),
            Err(problem) => problems.push(problem),
        }
    }
    problems.extend(shared_ports(&out));
    if problems.is_empty() { Ok(out) } else { Err(problems) }
}

/// Makes a renewed leaf a reason to restart, for the processes that would not pick it up in time.
pub fn with_leaves(
    mut processes: BTreeMap<Component, ProcessSpec>,
    leaves: &BTreeMap<&str, Credential>,
) -> BTreeMap<Component, ProcessSpec> {
    for process in processes.values_mut() {
        for leaf in process.restarts_with.iter().filter_map(|name| leaves.get(name)) {
            let both = format!("{}{}", process.fingerprint, leaf.certificate);
            process.fingerprint = hex::encode(ring::digest::digest(&ring::digest::SHA256, both.as_bytes()));
        }
    }
    processes
}

fn shared_ports(rendered: &Rendered) -> Vec<Problem> {
    let ports: Vec<_> = rendered.processes.values().flat_map(|process| &process.ports).collect();
    let pairs = ports.iter().enumerate().flat_map(|(index, a)| ports[index + 1..].iter().map(move |b| (a, b)));
    let overlap = |a: SocketAddr, b: SocketAddr| a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified();
    pairs
        .filter(|(a, b)| a.address.port() == b.address.port() && overlap(a.address, b.address))
        .map(|(a, b)| {
            let message = format!("{} and {} would both listen on port {}", a.component, b.component, a.address.port());
            Problem::new("components", message).hint("give one of them another port")
        })
        .collect()
}

/// Renders a node before it has programs or keys, to find mistakes and the ports while nothing is touched.
pub fn preview(config: &Config, document: Option<usize>, identity: &Identity) -> Result<Rendered, Vec<Problem>> {
    with_placeholders(config, document, identity, render)?
}

/// The mistakes that only rendering finds, for every node of the config.
pub fn trial(config: &Config) -> Vec<Problem> {
    let identity = Identity { name: "node".into(), address: Ipv4Addr::new(192, 0, 2, 1) };
    let documents = (0..config.nodes.len()).map(Some).chain(config.nodes.is_empty().then_some(None));
    let mut problems = Vec::new();
    for problem in documents.filter_map(|document| preview(config, document, &identity).err()).flatten() {
        if !problems.contains(&problem) {
            problems.push(problem);
        }
    }
    problems
}

fn with_placeholders<T>(
    config: &Config,
    document: Option<usize>,
    identity: &Identity,
    work: impl FnOnce(&Inputs) -> T,
) -> Result<T, Vec<Problem>> {
    let ranges = Ranges::of(&config.cluster.network).map_err(|problem| vec![problem])?;
    let asset = Asset { sha256: Sha256([0; 32]), size: 0, version: Version::new(1, 34, 0) };
    let paths = document.and_then(|index| config.nodes.get(index)).map(|node| node.paths.clone()).unwrap_or_default();
    Ok(work(&Inputs {
        config,
        document,
        node_id: "node",
        identity,
        platform: &Platform {
            systemd: true,
            cgroup_v2: true,
            can_lower_oom_score: true,
            owns_conntrack: true,
            resolv_conf: None,
            resolvers: Vec::new(),
            mtu: 1500,
            mtus: BTreeMap::new(),
            iptables: true,
            disk_bytes: 40 << 30,
        },
        layout: &Layout::new(&paths),
        assets: &AssetSet {
            arch: Arch::HOST,
            kubernetes: asset.version,
            programs: Program::ALL.map(|program| (program, asset.clone())).into(),
            cni_plugins: BTreeMap::new(),
        },
        secrets: &Secrets::generate(0).map_err(|error| vec![Problem::new("", error.to_string())])?,
        pod_subnet: ranges.first_subnet(),
        ranges: &ranges,
        pause_image: "pause",
    }))
}
