//! The node API's routes and messages. Bodies are JSON, and a refusal is a [`Refusal`].
//!
//! A caller is known by the key that it proved in the TLS handshake, looked up in the membership.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use evenkeel_config::{Component, Config, Secret};
use evenkeel_pki::{CertificateAuthority, Sealed};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    addons::Statuses,
    assets::AssetSet,
    diagnosis::Diagnosis,
    etcd::MemberReport,
    membership::{Controller, Identity, Maintenance, Phase, Profile, Role},
    rollout::progress::RolloutReport,
};

/// Raised whenever a node needs something of another that an earlier evenkeel does not do.
pub const VERSION: u32 = 2;
/// The oldest version that this evenkeel works with.
pub const OLDEST_VERSION: u32 = 1;

/// With a token. POST [`OfferRequest`] gives an [`Offer`], and changes nothing.
pub const OFFER: &str = "/v1/join/offer";
/// With a token. POST [`JoinDryRun`] gives a [`Diagnosis`] for each obstacle to the join, and changes nothing.
pub const JOIN_DRY_RUN: &str = "/v1/join/rehearse";
/// With a token. POST [`Application`] admits the caller's key and gives its `MembershipView`. It can be repeated.
pub const JOIN: &str = "/v1/join";
/// With the key of a file from `site build`. POST `Claim` gives a token, once any earlier node of that host is removed.
pub const SITE_TOKEN: &str = "/v1/join/site";
/// Served by such a file while it waits, and never by an agent. GET says whether the cluster has answered it.
pub const ROLL_CALL: &str = "/v1/roll-call";

/// For any member. POST [`Heartbeat`] gives its `MembershipView`.
pub const SYNC: &str = "/v1/sync";
/// For any member. POST `null` repairs its Node object, and gives `Option<Registered>`.
pub const NODE: &str = "/v1/node";
/// For a worker. POST its public keys in PEM, by the certificate's name, gives the certificates in PEM by the same names.
/// While it has no Node the answer is a conflict, which [`NODE`] ends.
pub const CERTIFICATES: &str = "/v1/certificates";
/// For any member. POST [`ProbeRequest`] runs a pod on the caller's node, and gives `null` once that has done its work.
pub const PROBE: &str = "/v1/probe";
/// On every node, for a node whose Node announces its key. POST `PathRequest` gives `Option<PathMeasurement>`.
pub const PATH: &str = "/v1/path";
/// For any member. GET `ASSETS/SHA256` gives one of the cluster's binaries, and takes a `Range`.
pub const ASSETS: &str = "/v1/assets";
/// For any member. GET gives an [`Overview`].
pub const OVERVIEW: &str = "/v1/overview";
/// For any member. GET lists each node's `Contact`. Without a quorum it gives the last that the controller knew.
pub const DIRECTORY: &str = "/v1/directory";
/// For any member. GET gives the `Inventory` of local volumes. A worker gets only its own part.
pub const VOLUMES: &str = "/v1/volumes";
/// For any member. POST `FeedRequest` gives the next `Page` of NetworkPolicies, and of what they select by.
pub const NETWORK_POLICIES: &str = "/v1/network-policies";
/// POST [`NodeRequest`] gives its [`Outcome`] so far. It can be repeated. A worker can request only for itself.
pub const NODE_REQUEST: &str = "/v1/wish";

/// For controllers. GET gives the cluster's `Secrets`.
pub const SECRETS: &str = "/v1/secrets";
/// For controllers. GET `CONTENT/SHA256` gives an add-on's stored content. POST digests makes the controller fetch those
/// from the others, and gives `null` once they are on its disk.
pub const CONTENT: &str = "/v1/content";
/// For controllers. GET lists [`TokenInfo`]. POST [`TokenRequest`] gives a token. DELETE `TOKENS/ID` revokes one.
pub const TOKENS: &str = "/v1/tokens";
/// For controllers. GET gives the rollout's `View`. POST a `RolloutRequest` begins one, and gives the same.
pub const ROLLOUT: &str = "/v1/rollout";
/// For controllers. POST `RolloutCommand` gives the rollout's `View`.
pub const STEER: &str = "/v1/rollout/steer";
/// For controllers. GET gives the read or write of etcd that the controller fails at, or `null`.
pub const FAULT: &str = "/v1/rollout/fault";
/// For controllers. GET gives the `Basis` of the next change.
pub const BASIS: &str = "/v1/rollout/basis";
/// For controllers. GET gives the `RequestedApis` of all API servers.
pub const DEPRECATED_APIS: &str = "/v1/rollout/deprecated-apis";
/// For controllers. GET lists `GenerationInfo`. GET `GENERATIONS/NUMBER` gives a `Spec` that has worked, without keys.
pub const GENERATIONS: &str = "/v1/generations";
/// For any member. POST `AssignmentRequest` gives its `Assignment`, and only that of the cluster's present goal.
pub const ASSIGNMENT: &str = "/v1/assignment";
/// For controllers, and served by workers too. GET gives the node's own Node document.
pub const DOCUMENT: &str = "/v1/document";
/// For controllers. GET lists [`EtcdMemberInfo`].
pub const ETCD_MEMBERS: &str = "/v1/etcd/members";
/// GET, by a controller, of another in any phase: the addresses of etcd that its balancer may use.
pub const ETCD_BACKENDS: &str = "/v1/etcd/backends";
/// For controllers, and served by workers too. GET gives the node's own `Status`.
pub const STATUS: &str = "/v1/status";
/// As [`STATUS`]. POST the `Contact`s to try gives an `Examination`.
pub const EXAMINATION: &str = "/v1/examination";
/// As [`STATUS`]. GET gives the node's part of a support bundle, as texts by their file names.
pub const EVIDENCE: &str = "/v1/evidence";
/// As [`STATUS`]. POST `LogRequest` gives a `LogPage`, or `null` if there is no such log.
pub const LOG: &str = "/v1/log";
/// As [`STATUS`]. POST a `Request` about a local volume gives its `Reply`.
pub const VOLUME: &str = "/v1/volume";
/// As [`STATUS`]. POST directories lists the volumes that are `Stored` in those, and in the ones that the node knows.
pub const STORED_VOLUMES: &str = "/v1/volume/stored";

/// For anyone, and served by workers too. GET gives the node's epoch. POST [`EpochAnnouncement`] says whether that
/// epoch is new to the node, which then looks for a controller of its own cluster at the announced address.
pub const EPOCH: &str = "/v1/epoch";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub code: Code,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
}

impl Refusal {
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { diagnosis: self.diagnosis.hint(hint), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    /// 400: the request cannot be understood.
    Invalid,
    /// 401: the token is unknown, expired, used or revoked.
    Token,
    /// 401: the caller's key is not in the membership.
    Unknown,
    /// 403: the caller's role does not allow it.
    Forbidden,
    /// 404.
    NotFound,
    /// 409: the cluster's state does not allow it.
    Conflict,
    /// 409: another host already runs the caller's node.
    Duplicate,
    /// 410: the caller has been removed from the cluster.
    Removed,
    /// 422: the work was done, and did not succeed.
    Failed,
    /// 429: the caller has failed too often, or asks too much.
    Throttled,
    /// 503: this controller cannot answer now. Try another, or try again later.
    #[serde(other)]
    Unavailable,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { code: self, diagnosis: Diagnosis::new(message) }
    }
}

/// The secret part of a token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenSecret {
    pub id: String,
    pub secret: Secret,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OfferRequest {
    #[serde(rename = "ticket")]
    pub token_secret: TokenSecret,
    /// The cluster's Node document with this name or one of these addresses is the caller's.
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Offer {
    pub cluster_id: String,
    pub role: Role,
    /// The controller's clock, in Unix seconds.
    pub time: i64,
    pub epoch: u32,
    pub generation: u64,
    /// What this role needs of the cluster's config, with at most the caller's own Node document.
    pub config: Config,
    /// What this role needs of the cluster's binaries.
    pub assets: AssetSet,
    /// The certificates of the CAs that this role trusts, in PEM.
    pub trust: BTreeMap<CertificateAuthority, String>,
    /// Where each serving controller is, so that the caller can try those ports.
    pub controllers: Vec<Controller>,
    /// The firewall of the controller that answers may open etcd and the API to the caller only once that is admitted.
    #[serde(default)]
    pub has_managed_firewall: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Application {
    #[serde(rename = "ticket")]
    pub token_secret: TokenSecret,
    pub id: String,
    #[serde(flatten)]
    pub identity: Identity,
    pub profile: Profile,
    /// The generation of the [`Offer`] that the caller took its config from, if it did.
    pub generation: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinDryRun {
    pub application: Application,
    /// The caller listens at each of its endpoints, and answers with this.
    pub echo: String,
}

/// What a node reports with each long poll. A field that is absent leaves the stored value as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    /// The newest epoch that the node has adopted. Absent: the controller's.
    pub epoch: Option<u32>,
    pub profile: Option<Profile>,
    /// How far a join has come.
    pub reached: Option<Milestone>,
    /// Every etcd member that runs on a controller.
    #[serde(rename = "posts")]
    pub etcd_members: Option<BTreeMap<Component, MemberReport>>,
    /// The address that the node has now.
    pub address: Option<IpAddr>,
    /// Counts only together with `address`. Absent then: the node has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_address: Option<IpAddr>,
    /// Sent in place of `address`, once the controller has refused a heartbeat with that address.
    pub refused_address: Option<IpAddr>,
    /// Its part in rollouts.
    #[serde(rename = "course")]
    pub rollout_progress: Option<RolloutReport>,
    /// The node API's [`VERSION`] on that node.
    pub version: Option<u32>,
    /// The answer waits a while for a membership that is newer than this revision.
    pub newer_than: Option<i64>,
    /// The last receipt that a controller gave it.
    pub receipt: Option<Sealed>,
}

impl Heartbeat {
    /// Refuses a node that is too old, as unavailable: another controller may run an evenkeel as old as the node's.
    pub fn refuse_version(&self) -> Option<Refusal> {
        let version = self.version.filter(|version| *version < OLDEST_VERSION)?;
        let message = format!("this node speaks version {version} of the node API, and {OLDEST_VERSION} is the oldest");
        Some(Code::Unavailable.because(message).hint("remove the node, and join it again with the cluster's evenkeel"))
    }
}

/// A controller's claim of its epoch and address. It is not authenticated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EpochAnnouncement {
    pub epoch: u32,
    pub node_api: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Milestone {
    Prepared,
    /// A controller names the member ID with which its etcd runs, and the claim counts only for that ID.
    Verified {
        #[serde(rename = "seat")]
        added_member: Option<String>,
    },
    GaveUp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeRequest {
    /// The node's own helper image.
    pub image: String,
    /// False while the node awaits a CNI: the pod then runs on the host's network, and resolves nothing.
    #[serde(rename = "podNetwork")]
    pub pod_network: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRequest {
    /// The node's name.
    pub node: String,
    /// Once known, the node's ID, so that a repeated request cannot hit a new node of the same name.
    pub id: Option<String>,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    /// Without `drain`, pods are not evicted first and no budget protects them.
    Leave {
        drain: bool,
    },
    /// Cancels a removal while the node is still draining.
    Stay,
    Maintenance(bool),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub id: String,
    pub role: Role,
    /// What is still to happen. Absent: the request is complete.
    pub pending: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overview {
    /// Every member that is not joining, leaving or in maintenance is healthy, and so is every voter and add-on.
    pub healthy: bool,
    pub nodes: Vec<NodeInfo>,
    pub addons: Statuses,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    #[serde(flatten)]
    pub identity: Identity,
    pub role: Role,
    pub phase: Phase,
    pub maintenance: Maintenance,
    pub pod_subnet: IpNet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary_pod_subnet: Option<IpNet>,
    pub healthy: bool,
    /// Its agent has answered.
    pub answers: bool,
    /// It is not healthy, but only because no CNI is installed yet.
    pub awaits_cni: bool,
    /// It is applying a change, so its components may be restarting as planned.
    #[serde(default)]
    pub changing: bool,
    /// A planned restart, on this node or on another, could explain all that is wrong with it.
    #[serde(default)]
    pub transient: bool,
    pub generation: Option<u64>,
    /// Absent when its agent does not answer.
    pub kubernetes: Option<String>,
    /// What is wrong with it, or what it waits for.
    pub reason: Option<String>,
}

impl NodeInfo {
    pub fn pod_subnets(&self) -> Vec<IpNet> {
        std::iter::once(self.pod_subnet).chain(self.secondary_pod_subnet).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdMemberInfo {
    pub name: String,
    /// In hexadecimal, as etcdctl shows it.
    pub id: String,
    pub voter: bool,
    pub leader: bool,
    pub healthy: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenRequest {
    pub role: Role,
    pub ttl_seconds: u64,
    /// Absent: one for a controller, and any number for a worker.
    pub uses: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenInfo {
    pub id: String,
    pub role: Role,
    pub state: TokenState,
    /// In Unix seconds.
    pub expires_at: i64,
    /// Absent: any number.
    pub uses: Option<u32>,
    /// Joins that are complete or under way.
    pub used: u32,
    /// Joins that were admitted and then undone.
    pub abandoned: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenState {
    Valid,
    Expired,
    Used,
    Revoked,
    /// Too many of its joins were abandoned.
    Blocked,
}
