//! What a node reports about itself on request, beyond its status. Each part is a message of the node API.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use evenkeel_config::{Component, IpFamily, Sha256};
use evenkeel_pki::{CertificateAuthority, Details};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    eviction::eviction_threshold,
    layout,
    membership::{Controller, Endpoints, Member, Role},
    status::Status,
};

/// All that it takes to reach a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contact {
    pub name: String,
    pub role: Role,
    pub key: Sha256,
    pub endpoints: Endpoints,
    /// Absent if the contact comes from a node's membership view, which lacks other nodes' subnets.
    pub pod_subnet: Option<IpNet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_pod_subnet: Option<IpNet>,
}

impl From<&Member> for Contact {
    fn from(member: &Member) -> Self {
        let Member { identity, role, key, profile, pod_subnet, secondary_pod_subnet, .. } = member.clone();
        Self {
            name: identity.name,
            role,
            key,
            endpoints: profile.endpoints,
            pod_subnet: Some(pod_subnet),
            secondary_pod_subnet,
        }
    }
}

impl From<&Controller> for Contact {
    fn from(Controller { name, key, endpoints, .. }: &Controller) -> Self {
        Self {
            name: name.clone(),
            role: Role::Controller,
            key: *key,
            endpoints: *endpoints,
            pod_subnet: None,
            secondary_pod_subnet: None,
        }
    }
}

/// The times that must be watched: when certificates expire, and how old the backups are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dates {
    pub certificates: Vec<CertificateInfo>,
    /// Absent on a node that makes no backups.
    pub backups: Option<Backups>,
}

/// `every` is in seconds, and the others are in Unix time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backups {
    pub every: i64,
    /// The newest of this node's own backups on its disk.
    pub newest: Option<i64>,
    /// When the node became a controller.
    pub since: i64,
}

impl Dates {
    pub fn next_expiry(&self) -> Option<&CertificateInfo> {
        self.certificates.iter().min_by_key(|certificate| certificate.expires_at)
    }
}

impl Backups {
    /// Two intervals are allowed, because a backup may be under way, or may have failed once.
    pub fn are_stale(&self, now: i64) -> bool {
        const LEAST_AGE: i64 = 60;
        now.saturating_sub(self.newest.unwrap_or(self.since)) > self.every.saturating_mul(2).max(LEAST_AGE)
    }
}

/// What a host has measured, with no judgement.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Examination {
    /// Unix time, read last.
    pub clock_ms: i64,
    /// Absent while no agent answers.
    pub status: Option<Status>,
    pub dates: Dates,
    pub disks: Vec<DiskTest>,
    pub resolvers: Vec<ResolverTest>,
    /// What the node's probe gets for the name of a Service. Absent if it has no probe.
    #[serde(default)]
    pub cluster_dns: Option<DnsAnswer>,
    /// Empty if the host's resolvers or cluster DNS answer nothing, so that there is nothing to compare.
    #[serde(default)]
    pub lookups: Vec<LookupTest>,
    /// All of the host's resolvers are on loopback or not of the primary family, and there is no relay to them.
    #[serde(default)]
    pub lacks_pod_resolver: bool,
    /// The line in which a CoreDNS on this node has reported a loop.
    pub dns_loop: Option<String>,
    /// One leads to the node itself, and shows which of its ports are open at all.
    pub paths: Vec<PathTest>,
    /// Why a part of the above is missing.
    pub gaps: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiskTest {
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// The mean time of a small write and its sync. Only etcd's disk is measured.
    pub sync_ms: Option<f64>,
    /// Largest first. They are searched for only on a disk that is nearly full.
    pub users: Vec<DiskUser>,
    /// The search timed out, so there may be larger ones.
    pub has_more_users: bool,
}

impl DiskTest {
    pub fn is_nearly_full(&self) -> bool {
        self.free_bytes < eviction_threshold(self.total_bytes).saturating_mul(2)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResolverTest {
    pub address: SocketAddr,
    pub answers: bool,
}

/// One name from outside the cluster, as the host resolves it and as a pod does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LookupTest {
    pub name: String,
    pub of_host: DnsAnswer,
    pub of_pod: DnsAnswer,
    /// The search domain that gave the pod its answer. A pod tries those first, and the host the name as it is.
    pub search_domain: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DnsAnswer {
    Addresses(Vec<IpAddr>),
    /// There is no such name, or it has no address of the family that was asked for.
    NoAddress,
    Refused,
    ServerFailure,
    Silent,
}

impl DnsAnswer {
    /// After any other answer, a client asks its next resolver.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Addresses(_) | Self::NoAddress)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathTest {
    pub to: String,
    #[serde(rename = "doors")]
    pub endpoints: Vec<PortTest>,
    /// Absent with another network provider.
    pub tunnel: Option<TunnelTest>,
    /// The same for the pods' second family, if both nodes have it.
    #[serde(default, rename = "secondaryTunnel", skip_serializing_if = "Option::is_none")]
    pub secondary_tunnel: Option<TunnelTest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortTest {
    /// Such as "the kubelet".
    pub of: String,
    pub port: u16,
    pub is_open: bool,
}

/// Pings to the other node's end of the overlay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TunnelTest {
    /// Of the pings.
    #[serde(default = "ipv4")]
    pub family: IpFamily,
    pub port: u16,
    /// The overlay's, which is the size of the largest ping.
    pub mtu: u32,
    pub largest_answered: Option<u32>,
    /// If the node's own address answers no ping either, that proves nothing about the tunnel.
    pub host_answers: bool,
    /// Absent if it is not known.
    #[serde(default)]
    pub route: Option<PodRoute>,
}

fn ipv4() -> IpFamily {
    IpFamily::V4
}

/// How the kernel sends packets to another node's pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PodRoute {
    Tunnel,
    /// To the other node's address, with no tunnel.
    Direct,
    /// By a route that is not the overlay's, which the text describes.
    Diverted(String),
    Missing,
}

/// One of a node's logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Log {
    Agent,
    Component(Component),
}

impl Log {
    pub fn file(self) -> PathBuf {
        match self {
            Self::Agent => layout::AGENT_LOG.into(),
            Self::Component(component) => layout::component_log(component),
        }
    }
}

impl FromStr for Log {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "agent" => Ok(Self::Agent),
            name => name.parse().map(Self::Component).map_err(|error| format!("{error}, agent")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogRequest {
    pub log: Log,
    /// The `end` of an earlier page. Without it, the log is read from the start.
    pub after: Option<u64>,
    pub last_lines: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPage {
    pub text: String,
    pub end: u64,
}

impl LogPage {
    /// Removes control characters, so that another node cannot send escape sequences to the administrator's terminal.
    pub fn without_control_characters(self) -> Self {
        Self { text: self.text.replace(|c: char| c.is_control() && !['\n', '\t'].contains(&c), " "), ..self }
    }
}

pub const DAY: i64 = 24 * 3600;
/// Getting a new certificate from another department can take months.
const CA_EXPIRY_WARNING: i64 = 365 * DAY;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateInfo {
    /// The name of its file, without the extension.
    pub name: String,
    pub subject: String,
    /// The CA that has signed it. Absent for a CA.
    #[serde(rename = "authority")]
    pub ca: Option<CertificateAuthority>,
    /// This and `renews_at` are in Unix seconds. A CA is never renewed.
    pub expires_at: i64,
    pub renews_at: Option<i64>,
    /// Only for a CA. It is not sent: all nodes have the same CAs, so each host judges by its own copy.
    #[serde(skip)]
    pub warned_of_after: Option<i64>,
}

impl CertificateInfo {
    pub fn of(name: String, ca: Option<CertificateAuthority>, details: &Details) -> Self {
        Self {
            name,
            subject: details.subject.clone(),
            ca,
            expires_at: details.not_after,
            renews_at: ca.is_some().then(|| details.renews_at()),
            warned_of_after: ca.is_none().then(|| warned_of_after(details)),
        }
    }
}

/// A year before a CA expires, or when the last third of a shorter life begins.
pub fn warned_of_after(details: &Details) -> i64 {
    details.not_after - CA_EXPIRY_WARNING.min((details.not_after - details.not_before) / 3)
}

/// A large file or directory. A directory does not count the bytes of other entries in the list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiskUser {
    pub path: String,
    pub bytes: u64,
    /// Such as "the claim default/data".
    pub owners: Vec<String>,
}
