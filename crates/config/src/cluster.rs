//! The `Cluster` document.

use std::{collections::BTreeMap, net::Ipv4Addr, time::Duration};

use ipnet::{IpNet, Ipv4Net};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    Addon, Components, Etcd, Host, ImageArchive, IpFamily, OwnKeys, Recycler, Secret, Sha256, Span, Tools, VersionSpec,
    schema,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Cluster {
    /// Names the cluster in the exported kubeconfig.
    pub name: String,
    /// Which Kubernetes to run.
    pub kubernetes: Kubernetes,
    /// The API server's names, and the node API's port.
    pub api: Api,
    /// The pod and Service networks.
    pub network: Network,
    /// Flags, config and environment variables for each component.
    pub components: Components,
    /// Members, repair, backups and extra datastores.
    pub etcd: Etcd,
    /// Certificate lifetime, and your own CAs.
    pub certificates: Certificates,
    /// Your own keys, instead of those that evenkeel would generate.
    pub keys: OwnKeys,
    /// Where binaries and image archives come from.
    pub assets: Assets,
    /// Settings for each image registry or chart repository, by its host (with the port, if it has one).
    pub registries: BTreeMap<String, Registry>,
    /// Charts and manifests, by name. `coredns` and `local-storage` are built in.
    pub addons: BTreeMap<String, Addon>,
    /// Files and static pods to put on the hosts.
    pub host: Host,
    /// Command-line tools to install on the hosts.
    pub tools: Tools,
    pub recycler: Recycler,
    /// The metrics and the log of evenkeel's agent.
    pub agent: Agent,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            name: "evenkeel".into(),
            kubernetes: Kubernetes::default(),
            api: Api::default(),
            network: Network::default(),
            components: Components::default(),
            etcd: Etcd::default(),
            certificates: Certificates::default(),
            keys: OwnKeys::default(),
            assets: Assets::default(),
            registries: BTreeMap::new(),
            addons: BTreeMap::new(),
            host: Host::default(),
            tools: Tools::default(),
            recycler: Recycler::default(),
            agent: Agent::default(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Agent {
    /// The port on which each node serves `/metrics`, over plain HTTP and without authentication. Default: no metrics.
    pub metrics_port: Option<u16>,
    /// The format of the agent's log.
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    /// One object for each line, with `time`, `level` and `message`.
    Json,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    /// A release such as 1.36.2, or 1.36 for its newest patch. Default: the source's. The cluster keeps the release that
    /// it got, until you upgrade it.
    pub version: Option<VersionSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Api {
    /// Extra DNS names and addresses for the API server's certificate.
    pub extra_names: Vec<String>,
    /// The port of the node API, which agents use to talk to each other and hosts use to join.
    #[serde(rename = "nodeAPIPort")]
    pub node_api_port: u16,
}

impl Default for Api {
    fn default() -> Self {
        Self { extra_names: Vec::new(), node_api_port: 6442 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = schema::add_flannel_keys)]
pub struct Network {
    /// `vxlan` is the built-in pod network. Use `none` to bring your own CNI.
    pub provider: Provider,
    pub vxlan: Vxlan,
    /// The pods' address range, or one of each family for dual-stack. The first one's family is the primary one.
    #[serde(rename = "podCIDRs")]
    #[schemars(with = "Vec<schema::Cidr>")]
    pub pod_cidrs: Vec<IpNet>,
    /// The prefix length of a node's subnet in each pod range. One that is left out is 24 for IPv4, and 64 for IPv6.
    #[serde(rename = "nodeCIDRMaskSizes")]
    pub node_cidr_mask_sizes: Vec<u8>,
    /// The Services' address ranges. The first is of the primary family, and cluster DNS is its tenth address.
    #[serde(rename = "serviceCIDRs")]
    #[schemars(with = "Vec<schema::Cidr>")]
    pub service_cidrs: Vec<IpNet>,
    /// The DNS suffix of Services.
    pub cluster_domain: String,
    /// `false` turns kube-proxy off, for a CNI that serves Services itself. It needs `provider: none`. Default: `true`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kube_proxy: Option<bool>,
    /// Open what each node needs in its host's firewalld or ufw. Default: true.
    #[serde(skip_serializing_if = "is_true")]
    pub manage_firewall: bool,
    /// Keep testing that pods reach Services, cluster DNS and pods on other nodes. Default: true.
    #[serde(skip_serializing_if = "is_true")]
    pub probe: bool,
    /// Enforce NetworkPolicies. With `provider: none` that is up to your CNI. Default: true.
    #[serde(skip_serializing_if = "is_true")]
    pub policy: bool,
    /// Ranges outside the cluster that may send packets to pods and Services through a node, or into the tunnel.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Cidr>")]
    pub allowed_source_ranges: Vec<IpNet>,
}

fn is_true(value: &bool) -> bool {
    *value
}

impl Default for Network {
    fn default() -> Self {
        Self {
            provider: Provider::Vxlan,
            vxlan: Vxlan::default(),
            pod_cidrs: vec![Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16).into()],
            node_cidr_mask_sizes: vec![24],
            service_cidrs: vec![Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12).into()],
            cluster_domain: "cluster.local".into(),
            kube_proxy: None,
            manage_firewall: true,
            probe: true,
            policy: true,
            allowed_source_ranges: Vec::new(),
        }
    }
}

impl Network {
    /// The family of the nodes' main addresses, and of a Service that asks for none.
    pub fn primary_family(&self) -> IpFamily {
        self.pod_cidrs.first().copied().map_or(IpFamily::V4, IpFamily::of_range)
    }

    /// The families of the pods' addresses, the primary one first.
    pub fn families(&self) -> Vec<IpFamily> {
        self.pod_cidrs.iter().copied().map(IpFamily::of_range).collect()
    }

    /// The second family of a dual-stack cluster.
    pub fn secondary_family(&self) -> Option<IpFamily> {
        self.pod_cidrs.get(1).copied().map(IpFamily::of_range)
    }

    /// The prefix length of a node's subnet in each pod range.
    pub fn node_prefixes(&self) -> Vec<u8> {
        let given = |index: usize| self.node_cidr_mask_sizes.get(index).copied();
        let families = self.families().into_iter().enumerate();
        families.map(|(index, family)| given(index).unwrap_or(family.default_node_prefix())).collect()
    }

    pub fn enforces_policy(&self) -> bool {
        self.policy && self.provider == Provider::Vxlan
    }

    pub fn runs_kube_proxy(&self) -> bool {
        self.kube_proxy != Some(false)
    }

    /// The UDP port on which nodes reach each other's pods. With another provider we use none.
    pub fn vxlan_port(&self) -> Option<u16> {
        (self.provider == Provider::Vxlan).then_some(self.vxlan.port)
    }
}

/// The VXLAN settings of the built-in pod network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Vxlan {
    /// The VXLAN network identifier. The device is called `flannel.VNI`.
    pub vni: u32,
    /// The UDP port, on every node.
    pub port: u16,
    /// The MTU of the path between the nodes, if it is less than their interfaces'. Pods get 50 less, or 70 over IPv6.
    pub mtu: Option<u16>,
    /// Route to nodes on the same segment without a tunnel.
    pub direct_routing: bool,
}

impl Default for Vxlan {
    fn default() -> Self {
        Self { vni: 1, port: 8472, mtu: None, direct_routing: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    /// The built-in pod network.
    Vxlan,
    /// Bring your own CNI.
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Certificates {
    /// How long a certificate is valid. It is renewed after two thirds of that time.
    pub lifetime: Span,
    /// Your own CAs, instead of those that evenkeel would generate.
    #[serde(rename = "authorities")]
    pub cas: BTreeMap<CaName, OwnCa>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CaName {
    Kubernetes,
    Etcd,
    FrontProxy,
    KubeletServing,
    NodeApi,
}

/// A root CA or an intermediate CA.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = schema::add_ca_file_keys)]
pub struct OwnCa {
    /// The CA's certificate, in PEM. The rest of its chain may follow, but is not trusted.
    pub certificate: Option<String>,
    /// The CA's private key, as PKCS #8 in PEM.
    #[schemars(with = "Option<String>")]
    pub key: Option<Secret>,
}

impl Default for Certificates {
    fn default() -> Self {
        Self { lifetime: Span(Duration::from_secs(8760 * 3600)), cas: BTreeMap::new() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Assets {
    /// Where binaries come from. `--source` and `--bundle` override it.
    pub source: Option<SourceName>,
    /// A mirror of the upstream hosts: `https://HOST/PATH` is fetched from `MIRROR/HOST/PATH`.
    pub mirror: Option<Url>,
    /// Overrides the download of single binaries.
    #[serde(rename = "programs")]
    pub binaries: BTreeMap<Artifact, Download>,
    /// Container image archives, under names of your choice. Every node imports them.
    pub images: BTreeMap<String, ImageArchive>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SourceName {
    /// Each project's official release, checked against a pinned digest or its published checksum.
    Upstream,
    /// conda-forge's and the host's apt packages, unpacked and never installed.
    Packages,
}

/// One upstream download. Some hold several binaries: etcd brings etcdctl, and containerd its shim and ctr.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Artifact {
    Etcd,
    Containerd,
    Runc,
    CniPlugins,
    Coredns,
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Kubelet,
    KubeProxy,
    Kubectl,
    Helm,
    Crictl,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Download {
    /// The URL of the binary, or of an archive that holds it. Default: upstream's URL, or the mirror's.
    pub url: Option<Url>,
    /// The download's digest. Required with `url`. Default: the pinned one, or the checksum that the project publishes.
    pub sha256: Option<Sha256>,
    /// A release, or a minor version for its newest patch. Default: the one that the cluster runs, or evenkeel's default.
    pub version: Option<VersionSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = schema::add_file_keys)]
pub struct Registry {
    /// Mirrors to try, in order, before the registry itself. Put a mirror's CA and credentials under its own host.
    pub mirrors: Vec<Url>,
    /// The PEM certificates of a private CA.
    pub ca: Option<String>,
    /// The user name for basic authentication.
    #[schemars(with = "Option<schema::Text>")]
    pub username: Option<String>,
    /// The password for basic authentication.
    #[schemars(with = "Option<schema::Text>")]
    pub password: Option<Secret>,
    /// A PEM client certificate.
    pub certificate: Option<String>,
    /// The client certificate's PEM key.
    #[schemars(with = "Option<String>")]
    pub key: Option<Secret>,
    /// Talk to the registry itself without TLS.
    pub plain_http: bool,
}
