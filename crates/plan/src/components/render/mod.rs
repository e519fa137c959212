//! Renders a node's files and process specs from the config and the node's facts.

mod apiserver;
mod balancer;
mod containerd;
mod controllers;
pub mod credentials;
mod draft;
mod etcd;
mod host;
mod kubelet;
mod overrides;
mod pod_network;
pub mod preview;
mod proxy;
mod reservations;
mod reserved_paths;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use evenkeel_api::{
    assets::{Asset, AssetSet, Binary},
    etcd::{
        Sockets,
        local_member::{LocalMember, Permission},
    },
    layout::Layout,
    membership::{ControlPlane, Endpoints, Identity, Role},
    node_state::NodeState,
};
use evenkeel_config::{Cluster, Component, Config, EtcdCluster, IpFamily, Node, Problem, Version};
use evenkeel_pki::{CertificateAuthority, CertificateSpec, Secrets};
use ipnet::IpNet;

pub(crate) use self::overrides::layers_of;
pub use self::{
    host::TOOL_HEAD,
    preview::{preview, preview_with, try_render},
};
use super::supervise;
use crate::{
    host::{checks::Port, platform::Platform},
    network::ranges::Ranges,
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
    /// Absent on a worker.
    pub secrets: Option<&'a Secrets>,
    pub place: &'a ClusterContext,
    pub ranges: &'a Ranges,
    pub pod_subnet: IpNet,
    /// A node of a cluster that is gaining a family has none until it has registered again.
    pub secondary_pod_subnet: Option<IpNet>,
    pub pause_image: &'a str,
}

/// What rendering needs to know about the node's place in the cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterContext {
    pub role: Role,
    pub cluster_id: String,
    /// The certificates that a worker trusts, in PEM. A controller has them in its secrets.
    pub trust: BTreeMap<CertificateAuthority, String>,
    pub epoch: u32,
    /// The etcd members that this node runs, or has run.
    pub local_members: BTreeMap<Component, LocalMember>,
    /// The client address of each voter on another controller.
    pub voters: Vec<(Component, SocketAddr)>,
    /// This node is a controller that serves, so its own voters may get requests.
    pub votes: bool,
    /// The other controllers that serve.
    pub others: Vec<ControlPlane>,
    pub reserves_memory: bool,
}

impl Inputs<'_> {
    /// The primary family's first.
    pub fn pod_subnets(&self) -> Vec<IpNet> {
        [self.pod_subnet].into_iter().chain(self.secondary_pod_subnet).collect()
    }

    /// Every certificate of the CA that is to be trusted, in PEM.
    pub fn trusted(&self, ca: CertificateAuthority) -> Result<String, evenkeel_pki::Error> {
        let missing = || evenkeel_pki::Error::Missing(ca.file_stem());
        match self.secrets {
            Some(secrets) => secrets.trusted(ca),
            None => self.place.trust.get(&ca).cloned().ok_or_else(missing),
        }
    }

    /// The pod ranges in which this node has a subnet. While a family is added, the config is ahead of the node.
    fn own_pod_ranges(&self) -> Vec<IpNet> {
        let families = self.pod_subnets().into_iter().map(IpFamily::of_range);
        families.filter_map(|family| self.ranges.pod_range(family)).collect()
    }

    /// The Node's addresses: one for each family in which it has a pod subnet.
    fn node_ips(&self) -> Vec<IpAddr> {
        let families = Vec::from_iter(self.own_pod_ranges().into_iter().map(IpFamily::of_range));
        let secondary = self.identity.secondary_address.filter(|address| families.contains(&IpFamily::of(*address)));
        [self.identity.address].into_iter().chain(secondary).collect()
    }

    fn node(&self) -> Option<&Node> {
        self.config.nodes.get(self.document?)
    }

    fn asset(&self, binary: Binary) -> Result<&Asset, Problem> {
        let missing = || Problem::new("assets", format!("the assets hold no {}", binary.name()));
        self.assets.binaries.get(&binary).ok_or_else(missing)
    }

    fn binary(&self, binary: Binary) -> Result<PathBuf, Problem> {
        Ok(self.layout.asset(self.asset(binary)?.sha256, binary.name()))
    }
}

/// It has no `Debug`, because files hold keys.
#[derive(Default)]
pub struct Rendered {
    /// If the node does not reserve memory yet, the bytes that pods will lose once it does.
    pub unreserved_memory: Option<u64>,
    pub files: BTreeMap<PathBuf, File>,
    /// Those of `files` that are outside our directories, or may be.
    pub managed_files: BTreeMap<PathBuf, ManagedFile>,
    /// Files that must not exist.
    pub absent: Vec<PathBuf>,
    /// From each link to its target.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// By the name of their files in the `pki` directory.
    pub certificate_specs: BTreeMap<String, CertificateSpec>,
    pub processes: BTreeMap<Component, ProcessSpec>,
    pub endpoints: BTreeMap<ClientEndpoint, SocketAddr>,
    /// Where each etcd member of this node listens.
    pub etcd_members: BTreeMap<Component, Sockets>,
    /// The labels that the Node gets for what the host has.
    pub node_labels: BTreeMap<String, String>,
    /// About what is left out, such as a drop-in of containerd's.
    pub warnings: Vec<String>,
}

/// An address that other components or other nodes connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClientEndpoint {
    NodeApi,
    Metrics,
    Kubelet,
    Api,
    Etcd,
    EtcdPeer,
    /// The balancer's, on loopback.
    AnyApi,
    AnyEtcd,
    AnyEvents,
}

/// What happens if a file that is not ours is already at the path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagedFile {
    /// The other file is kept beside ours, and restored when ours is removed.
    Replaces,
    /// The other file stays, and ours is not written.
    Yields,
}

pub struct File {
    pub content: String,
    pub mode: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessSpec {
    pub binary: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub umask: u32,
    /// The content of private files that last exactly as long as the process. It opens them as [`own_file`] says.
    pub own_files: Vec<String>,
    /// A digest of all that the process reads only when it starts.
    pub fingerprint: String,
    /// Certificates that it would not reload before the old ones expire.
    pub restarts_with: Vec<&'static str>,
    /// Another restart is coming, and a renewed certificate waits for that unless the old one is about to expire.
    pub defers_renewal: bool,
    pub probe: Probe,
    pub ports: Vec<Port>,
    /// What the operator set, for finding the cause of a failure.
    pub settings: Vec<Setting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Etcd(EtcdCluster, SocketAddr),
    Cri,
    Http(SocketAddr, &'static str),
    Https(SocketAddr, &'static str),
}

impl Probe {
    pub fn address(self) -> Option<SocketAddr> {
        match self {
            Self::Etcd(_, address) | Self::Http(address, _) | Self::Https(address, _) => Some(address),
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

    pub fn every_certificate(&self) -> impl Iterator<Item = (&str, &CertificateSpec)> {
        self.certificate_specs.iter().map(|(name, spec)| (name.as_str(), spec))
    }

    /// Where a component answers on this node.
    pub fn address_of(&self, component: Component) -> Option<SocketAddr> {
        self.processes.get(&component)?.probe.address()
    }

    pub fn endpoint(&self, endpoint: ClientEndpoint) -> Option<SocketAddr> {
        self.endpoints.get(&endpoint).copied()
    }

    /// Where other nodes reach this one.
    pub fn endpoints(&self) -> Option<Endpoints> {
        let control_plane = || {
            let api = self.endpoint(ClientEndpoint::Api)?;
            let etcd = self.endpoint(ClientEndpoint::Etcd)?;
            let etcd_peer = self.endpoint(ClientEndpoint::EtcdPeer)?;
            Some(ControlPlane { api, etcd, etcd_peer })
        };
        let node_api = self.endpoint(ClientEndpoint::NodeApi)?;
        let kubelet = self.endpoint(ClientEndpoint::Kubelet)?;
        Some(Endpoints { node_api, kubelet, control_plane: control_plane() })
    }

    /// Every TCP address that the node listens on.
    pub fn ports(&self) -> Vec<Port> {
        let agent = |(endpoint, setting): (ClientEndpoint, &str)| {
            Some(Port { user: "the agent".into(), address: self.endpoint(endpoint)?, setting: Some(setting.into()) })
        };
        let own = [(ClientEndpoint::NodeApi, "api.nodeAPIPort"), (ClientEndpoint::Metrics, "agent.metricsPort")];
        let components = self.processes.values().flat_map(|process| process.ports.clone());
        components.chain(own.into_iter().filter_map(agent)).collect()
    }
}

/// The file descriptor on which a process finds [`ProcessSpec::own_files`] at this index.
pub fn own_file(index: usize) -> usize {
    100 + index
}

/// The etcd members that a node renders, the main one first. Its [`LocalMember`] says whether each may run.
pub fn etcd_members(cluster: &Cluster, place: &ClusterContext) -> Vec<Component> {
    if place.role == Role::Worker {
        return Vec::new();
    }
    let is_in_use = |member: &Component| {
        place.local_members.get(member).is_some_and(|local| local.permission != Permission::Retired)
    };
    let datastores = cluster.etcd.datastores.keys().copied().map(Component::Datastore);
    [Component::Etcd]
        .into_iter()
        .chain(Component::AUXILIARIES.into_iter().filter(is_in_use))
        .chain(datastores)
        .collect()
}

pub fn render(inputs: &Inputs) -> Result<Rendered, Vec<Problem>> {
    let mut out = Rendered::default();
    let mut problems = Vec::new();
    let address = inputs.identity.address;
    out.endpoints.insert(ClientEndpoint::NodeApi, (address, inputs.config.cluster.api.node_api_port).into());
    let agent = &inputs.config.cluster.agent;
    if let Some(port) = agent.metrics_port {
        out.endpoints.insert(ClientEndpoint::Metrics, (address, port).into());
    }
    if *agent != Default::default() {
        // The agent reads none of it. It is here so that a change shows in `diff`, and is rolled out.
        out.private_file(inputs.layout.rendered().join("agent.json"), format!("{:#}\n", serde_json::json!(agent)));
    }
    host::files(inputs, &mut out);
    let mut components = BTreeSet::from_iter(etcd_members(&inputs.config.cluster, inputs.place));
    components.extend(supervise::components(inputs.place.role));
    if !inputs.config.cluster.network.runs_kube_proxy() {
        components.remove(&Component::KubeProxy);
        problems.extend(proxy::render_off(inputs, &mut out));
    }
    for component in components {
        let mut draft = draft::Draft::new(component, inputs, &mut out, &mut problems);
        let probe = match component {
            Component::Balancer => balancer::render(&mut draft),
            Component::Etcd | Component::Auxiliary(_) | Component::Datastore(_) => etcd::render(&mut draft),
            Component::Containerd => containerd::render(&mut draft),
            Component::KubeApiserver => apiserver::render(&mut draft),
            Component::KubeControllerManager => controllers::manager(&mut draft),
            Component::KubeScheduler => controllers::scheduler(&mut draft),
            Component::Kubelet => kubelet::render(&mut draft),
            Component::KubeProxy => proxy::render(&mut draft),
        };
        draft.finish(probe);
    }
    balancer::backends(inputs, &mut out);
    pod_network::render(inputs, &mut out);
    host::tools(inputs, &mut out);
    if let Err(error) = credentials::render(inputs, &mut out) {
        problems.push(Problem::new("", error.to_string()));
    }
    let mut linked = vec![Binary::ContainerdShimRuncV2, Binary::Runc, Binary::Ctr];
    if inputs.place.role == Role::Controller {
        linked.extend([Binary::Etcdctl, Binary::Kubectl, Binary::Helm]);
    }
    for binary in linked {
        match inputs.binary(binary) {
            Ok(target) => drop(out.links.insert(inputs.layout.links().join(binary.name()), target)),
            Err(problem) => problems.push(problem),
        }
    }
    // The placeholder's major version is 1.
    if let Some(helm) = inputs.assets.version_of(Binary::Helm)
        && helm.major > 1
        && helm < Version::new(3, 17, 0)
    {
        problems
            .push(Problem::new("assets.programs.helm", format!("Helm {helm} is too old")).hint("use 3.17 or later"));
    }
    problems.extend(shared_ports(&out));
    if problems.is_empty() { Ok(out) } else { Err(distinct(problems)) }
}

/// A list, as the components' flags take it.
fn comma_separated(items: &[impl Display]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(",")
}

/// Removes duplicates. One mistake is found again for each member, address and node that it affects.
fn distinct(problems: impl IntoIterator<Item = Problem>) -> Vec<Problem> {
    let mut distinct = Vec::new();
    for problem in problems {
        if !distinct.contains(&problem) {
            distinct.push(problem);
        }
    }
    distinct
}

fn shared_ports(rendered: &Rendered) -> Vec<Problem> {
    let ports = rendered.ports();
    let overlap = |a: SocketAddr, b: SocketAddr| a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified();
    let mut problems = Vec::new();
    for (index, a) in ports.iter().enumerate() {
        for b in &ports[index + 1..] {
            if a.address.port() == b.address.port() && overlap(a.address, b.address) {
                let message = format!("{} and {} would both listen on port {}", a.user, b.user, a.address.port());
                let mut settings = [b, a].into_iter().filter_map(|port| port.setting.as_deref());
                let path = settings.find(|path| path.starts_with("etcd.datastores.")).unwrap_or("components");
                problems.push(Problem::new(path, message).hint("give one of them another port"));
            }
        }
    }
    problems
}

pub fn place(node: &NodeState) -> ClusterContext {
    let others = node.other_controllers().filter(|other| other.phase.serves() && !other.is_behind);
    ClusterContext {
        role: node.role,
        cluster_id: node.cluster_id.clone(),
        trust: node.trust.clone(),
        epoch: node.generations.desired.epoch,
        local_members: node.etcd.local_members.clone(),
        voters: node.other_voters(),
        votes: node.serves(),
        others: others.filter_map(|other| other.endpoints.control_plane).collect(),
        reserves_memory: node.reserves_memory,
    }
}
