//! What a node stores about itself, and how a new config becomes a generation.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use evenkeel_config::{Cluster, Component, Config, Node, Origins, Secret, Sha256, SourceName, Version};
use evenkeel_pki::{Authority, NodeKey, Sealed};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{
    admission,
    assets::{AssetRequest, AssetSet, ExtraRequest, Program, Source},
    diagnose::Diagnosis,
    holding::Holding,
    identity::Identity,
    preflight::Facts,
    rollout::{Failure, Keys, following::Following},
    roster::{Role, Share},
    standing::Standing,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeState {
    pub id: String,
    pub cluster_id: String,
    pub identity: Identity,
    /// Where its address was last seen. If that goes, the node takes the interface's next one.
    pub interface: Option<String>,
    pub role: Role,
    /// By it the cluster knows this node, whatever becomes of its certificates.
    pub key: NodeKey,
    /// The certificates of the authorities that it trusts, in PEM.
    pub trust: BTreeMap<Authority, String>,
    pub standing: Standing,
    /// What it last heard of the roster. It boots from this, with no other node in reach.
    pub share: Option<Share>,
    /// Node APIs that a token has named, to try until the roster has been heard again.
    pub leads: Vec<SocketAddr>,
    /// The generation that it was given when it joined. The founder has none.
    pub inherited: Option<u64>,
    /// The etcd members that it keeps.
    pub holdings: BTreeMap<Component, Holding>,
    /// Present once etcd has answered, and on a controller that joined. The cluster is then never founded again.
    pub founded: Option<DataVersions>,
    pub pod_subnet: Ipv4Net,
    pub desired: Generation,
    /// The newest generation that passed verification.
    pub last_good: Option<Generation>,
    /// The newest generation, if it was rolled back.
    pub rejected: Option<Rejection>,
    /// Components that the operator stopped.
    pub held: BTreeSet<Component>,
    /// What downloads need from the shell that `up` ran in, such as its proxy.
    pub fetch_environment: BTreeMap<String, String>,
    #[serde(default)]
    pub following: Following,
    /// The certificates that the operator has asked to have issued again, by their digests.
    #[serde(default)]
    pub worn_leaves: BTreeSet<Sha256>,
    /// False on a node that once offered its pods all memory, until they fit beside the reservation.
    #[serde(default)]
    pub reserves_memory: bool,
    /// The secrets of the latest changes that were rolled back. The logs may still quote them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected_secrets: Vec<Secret>,
    /// The `Receipt` that came with its share. A running agent has a newer one, which is not worth a write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Sealed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Generation {
    /// Raised by each restore. Generations are ordered by it first.
    pub epoch: u32,
    /// The cluster's. A change to this node's own document alone leaves it as it is, unless the node is alone.
    pub number: u64,
    /// This node's own count of what it has tried.
    #[serde(default)]
    pub serial: u64,
    /// It came from the cluster, and was not made on this node.
    #[serde(default)]
    pub is_followed: bool,
    /// Absent: those that the node has.
    pub keys: Option<Keys>,
    pub config: Config,
    /// Which of the config's Node documents is this node's.
    pub document: Option<usize>,
    pub origins: Origins,
    pub request: AssetRequest,
    /// What the request came to. It is kept, so that a newer evenkeel with newer defaults changes nothing.
    pub assets: Option<AssetSet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    pub number: u64,
    #[serde(default)]
    pub serial: u64,
    pub diagnosis: Diagnosis,
}

/// The versions that wrote the cluster's data. Another minor version may change it in ways that cannot be undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataVersions {
    pub etcd: Version,
    pub kubernetes: Version,
}

impl DataVersions {
    pub fn of(assets: &AssetSet) -> Option<Self> {
        let kubernetes = assets.version_of(Program::KubeApiserver).unwrap_or(assets.kubernetes);
        Some(Self { etcd: assets.version_of(Program::Etcd)?, kubernetes })
    }

    pub fn same_minors(self, other: Self) -> bool {
        self.etcd.same_minor(other.etcd) && self.kubernetes.same_minor(other.kubernetes)
    }
}

/// What a node is given once, and keeps for life.
pub struct Birth {
    pub id: String,
    pub key: NodeKey,
    pub cluster_id: String,
    pub trust: BTreeMap<Authority, String>,
}

/// What one `up` asks for.
#[derive(Clone, Debug)]
pub struct Proposal {
    pub config: Config,
    pub document: Option<usize>,
    pub origins: Origins,
    /// From the command line.
    pub source: Option<Source>,
}

impl Generation {
    pub fn node(&self) -> Option<&Node> {
        self.config.nodes.get(self.document?)
    }

    /// `fetched` is the request of an earlier `assets fetch`, which counts where nothing else names a source.
    pub fn first(proposal: Proposal, fetched: Option<AssetRequest>) -> Self {
        let named = proposal.source.clone().or(source_in(&proposal.config));
        let source = named.or(fetched.map(|request| request.source)).unwrap_or(Source::Upstream);
        let Proposal { config, document, origins, .. } = proposal;
        let (request, assets, keys) = (request(&config, source), None, None);
        Self { epoch: 1, number: 1, serial: 1, is_followed: false, keys, request, config, document, origins, assets }
    }
}

fn source_in(config: &Config) -> Option<Source> {
    config.cluster.assets.source.map(|name| match name {
        SourceName::Upstream => Source::Upstream,
        SourceName::Packages => Source::Packages,
    })
}

pub fn request(config: &Config, source: Source) -> AssetRequest {
    let (assets, kubernetes) = (&config.cluster.assets, config.cluster.kubernetes.version);
    let (mirror, programs) = (assets.mirror.clone(), assets.programs.clone());
    AssetRequest { source, kubernetes, mirror, programs, extras: ExtraRequest::all(&config.cluster) }
}

/// What a config asks for where `now` asked for `standing`. Absent: the same programs.
///
/// With no version asked for, the cluster keeps the `running` one. Only a bundle says for itself what it holds.
pub fn changed_request(
    (now, standing): (&Config, &AssetRequest),
    config: &Config,
    source: Option<Source>,
    running: Option<Version>,
) -> Option<AssetRequest> {
    let newly_named = source_in(config).filter(|source| source_in(now).as_ref() != Some(source));
    let asked = request(config, source.or(newly_named).unwrap_or_else(|| standing.source.clone()));
    let pinned =
        |request: &AssetRequest| AssetRequest { kubernetes: request.kubernetes.or(running), ..request.clone() };
    match &asked.source {
        _ if pinned(&asked) == pinned(standing) => None,
        Source::Bundle { .. } => Some(asked),
        _ => Some(pinned(&asked)),
    }
}

/// Whether downloads or package managers read this environment variable.
pub fn is_needed_for_fetching(name: &str) -> bool {
    let name = name.to_uppercase();
    ["PATH", "HOME", "APT_CONFIG", "CONDARC", "MAMBARC", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"]
        .contains(&name.as_str())
        || name.ends_with("_PROXY")
        || ["SSL_CERT_", "CONDA_", "MAMBA_"].iter().any(|prefix| name.starts_with(prefix))
}

impl NodeState {
    /// A node that is to found a cluster.
    pub fn new(birth: Birth, identity: Identity, pod_subnet: Ipv4Net, desired: Generation) -> Self {
        let (Birth { id, key, cluster_id, trust }, (held, fetch_environment)) = (birth, Default::default());
        Self {
            id,
            cluster_id,
            identity,
            interface: None,
            role: Role::Controller,
            key,
            trust,
            standing: Standing::Member,
            share: None,
            leads: Vec::new(),
            inherited: None,
            holdings: [(Component::Etcd, Holding::founding())].into(),
            founded: None,
            pod_subnet,
            desired,
            last_good: None,
            rejected: None,
            held,
            fetch_environment,
            following: Following::default(),
            worn_leaves: BTreeSet::new(),
            reserves_memory: true,
            rejected_secrets: Vec::new(),
            receipt: None,
        }
    }

    /// The generation that the proposal comes to. It keeps the present number if nothing that matters differs.
    pub fn next_generation(&self, mut proposal: Proposal) -> Generation {
        let now = &self.desired;
        if !self.is_alone() {
            // A file with a Node document alone says nothing about the cluster.
            let given = &proposal.config.cluster;
            let given = if *given == Cluster::default() { &now.config.cluster } else { given };
            proposal.config.cluster = admission::config_for(self.role, given);
        }
        let running = self.runnable().map(|(_, assets)| assets.kubernetes).or(self.founded.map(|data| data.kubernetes));
        let Proposal { config, document, origins, source } = proposal;
        let changed = |running| changed_request((&now.config, &now.request), &config, source.clone(), running);
        // Until the founding, no version is the cluster's own.
        let changed = changed(running).map(|asked| changed(None).filter(|_| !self.is_founded()).unwrap_or(asked));
        let assets = now.assets.clone().filter(|_| changed.is_none());
        let request = changed.unwrap_or_else(|| now.request.clone());
        let next = Generation { config, document, origins, request, assets, ..now.clone() };
        if (&next.config, next.document, &next.request) == (&now.config, now.document, &now.request) {
            return next;
        }
        if !self.is_alone() {
            return Generation { serial: self.next_serial(), ..next };
        }
        let taken = self.rejected.iter().map(|rejected| rejected.number).chain(self.goal().map(|goal| goal.newest));
        Generation {
            number: taken.fold(now.number, u64::max) + 1,
            serial: self.next_serial(),
            is_followed: false,
            ..next
        }
    }

    pub(crate) fn next_serial(&self) -> u64 {
        let taken = self.rejected.iter().map(|rejected| rejected.serial).chain([self.following.last_serial]);
        taken.fold(self.desired.serial, u64::max) + 1
    }

    pub fn is_founded(&self) -> bool {
        self.founded.is_some() || self.inherited.is_some()
    }

    /// The generation to run now. While a new one's programs are fetched, the last good one carries on.
    pub fn runnable(&self) -> Option<(&Generation, &AssetSet)> {
        std::iter::once(&self.desired)
            .chain(&self.last_good)
            .find_map(|generation| Some((generation, generation.assets.as_ref()?)))
    }

    /// The runnable generation, or the desired one while none has its programs.
    pub fn running_generation(&self) -> &Generation {
        self.runnable().map_or(&self.desired, |(generation, _)| generation)
    }

    /// Takes up what an `up` asks for. The ranges and the name count only until etcd is founded.
    pub fn accept(
        &mut self,
        next: Generation,
        identity: &Identity,
        first_subnet: Ipv4Net,
        environment: BTreeMap<String, String>,
    ) {
        if !self.is_founded() {
            (self.identity, self.pod_subnet) = (identity.clone(), first_subnet);
        }
        self.identity.address = identity.address;
        // The agent looks for the original again.
        if self.is_duplicate() {
            self.standing = Standing::Member;
        }
        if next.assets.is_none() {
            self.fetch_environment = environment;
        }
        if next.serial != self.desired.serial {
            (self.rejected, self.following.trial) = (None, None);
        }
        self.desired = next;
        self.held.clear();
    }

    /// Fills in what the document leaves open, so that a new host name or default route does not change a founded node.
    pub fn keep_identity(&self, mut document: Node, facts: &Facts) -> Node {
        if self.is_founded() {
            document.name.get_or_insert_with(|| self.identity.name.clone());
            document.address.get_or_insert(self.successor_address(facts).unwrap_or(self.identity.address).into());
        }
        document
    }

    /// A change that has not passed verification, with a good generation to go back to.
    pub fn is_on_trial(&self) -> bool {
        self.last_good.as_ref().is_some_and(|good| good.serial != self.desired.serial)
    }

    /// Ends the trial of `serial` as failed, and says whether that was on trial. The node goes back to the last good
    /// generation, unless it has passed a point of no return.
    pub fn roll_back(&mut self, serial: u64, mut diagnosis: Diagnosis) -> bool {
        let Some(good) = self.last_good.clone().filter(|_| self.is_on_trial() && self.desired.serial == serial) else {
            return false;
        };
        if let Some(trial) = self.following.trial.take() {
            let (generation, attempt) = (trial.turn.generation, trial.turn.attempt);
            self.following.failure = Some(Failure { generation, attempt, diagnosis: diagnosis.clone() });
            if trial.is_crossed {
                self.last_good = Some(self.desired.clone());
                return true;
            }
        }
        diagnosis.details.push(format!("the change was rolled back: the node returns to generation {}", good.number));
        self.rejected = Some(Rejection { number: self.desired.number, serial, diagnosis });
        self.remember_secrets_beyond(&good.config);
        self.desired = good;
        self.tidy();
        true
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use evenkeel_config::Origin;

    use super::*;
    use crate::assets::{Arch, Asset};

    fn proposal(change: impl FnOnce(&mut Config)) -> Proposal {
        let mut config = Config::default();
        change(&mut config);
        Proposal { config, document: None, origins: Origins::default(), source: None }
    }

    fn assets(etcd: Version) -> AssetSet {
        let programs = [(Program::Etcd, Asset { sha256: Sha256([0; 32]), size: 1, version: etcd })].into();
        AssetSet {
            arch: Arch::Amd64,
            kubernetes: Version::new(1, 34, 3),
            programs,
            cni_plugins: BTreeMap::new(),
            extras: Vec::new(),
        }
    }

    pub fn running() -> NodeState {
        let mut first = Generation::first(Proposal { source: Some(Source::Packages), ..proposal(|_| ()) }, None);
        first.assets = Some(assets(Version::new(3, 5, 1)));
        let key = NodeKey::generate().unwrap();
        let birth = Birth { id: "node".into(), key, cluster_id: "cluster".into(), trust: BTreeMap::new() };
        let identity = Identity { name: "n1".into(), address: [192, 0, 2, 1].into() };
        NodeState {
            founded: DataVersions::of(&assets(Version::new(3, 5, 1))),
            last_good: Some(first.clone()),
            ..NodeState::new(birth, identity, "10.244.0.0/24".parse().unwrap(), first)
        }
    }

    #[test]
    fn the_same_config_on_other_lines_is_no_new_generation() {
        let state = running();
        assert_eq!(state.next_generation(proposal(|_| ())), state.desired);
        let origins = Origins([("name".into(), Origin { file: "a".into(), line: 3 })].into());
        assert_eq!(state.next_generation(Proposal { origins, ..proposal(|_| ()) }).number, 1);
    }

    #[test]
    fn etcds_peer_address_is_fixed_because_the_membership_holds_it() {
        let (state, urls) = (running(), evenkeel_config::Arg(vec!["https://192.0.2.1:2480".into()]));
        let next = state.next_generation(proposal(|config| {
            config
                .cluster
                .components
                .entry(Component::Etcd)
                .or_default()
                .args
                .insert("--listen-peer-urls".into(), urls);
        }));
        assert!(state.refusals(&next, &state.identity, true)[0].message.contains("192.0.2.1:2480"));
    }

    #[test]
    fn a_node_among_others_changes_only_its_own_document() {
        let mut state = running();
        state.desired.config.cluster.name = "shared".into();
        state.share = Some(crate::standing::tests::share(&state, crate::roster::Phase::Member));
        let own = state.next_generation(proposal(|config| config.nodes.push(Node::default())));
        assert_eq!((own.config.cluster.name.as_str(), state.refusals(&own, &state.identity, true)), ("shared", vec![]));
        let renamed = state.next_generation(proposal(|config| config.cluster.name = "other".into()));
        assert_eq!(state.refusals(&renamed, &state.identity, true).len(), 1);
        let moved = state.next_generation(Proposal { source: Some(Source::Upstream), ..proposal(|_| ()) });
        assert_eq!(state.refusals(&moved, &state.identity, true).len(), 1);
    }

    #[test]
    fn a_change_keeps_the_source_and_the_version() {
        let state = running();
        let renamed = state.next_generation(proposal(|config| config.cluster.name = "other".into()));
        assert_eq!((renamed.number, &renamed.assets), (2, &state.desired.assets));
        let mirrored =
            state.next_generation(proposal(|config| config.cluster.assets.mirror = "http://m.test".parse().ok()));
        assert_eq!(
            (mirrored.request.source, mirrored.request.kubernetes),
            (Source::Packages, Some(Version::new(1, 34, 3)))
        );
        assert_eq!(mirrored.assets, None);
    }

    #[test]
    fn a_value_that_was_rolled_back_stays_hidden_in_the_logs() {
        let mut state = running();
        let config = crate::difference::tests::config("components: {etcd: {env: {ETCD_MAX_WALS: tiger}}}").config;
        let next = state.next_generation(proposal(|given| *given = config));
        state.accept(next, &running().identity, running().pod_subnet, BTreeMap::new());
        assert!(state.roll_back(2, Diagnosis::new("bad")));
        let redactor = crate::redaction::Redactor::of(&state, None).unwrap();
        assert_eq!(redactor.clean(r#"invalid value "tiger""#), r#"invalid value "(hidden)""#);
    }

    #[test]
    fn a_rolled_back_number_is_not_used_again() {
        let mut state = running();
        let change = || proposal(|config| config.cluster.name = "other".into());
        assert!(!state.roll_back(1, Diagnosis::new("bad")));
        state.accept(state.next_generation(change()), &running().identity, running().pod_subnet, BTreeMap::new());
        assert!(!state.roll_back(1, Diagnosis::new("stale")));
        assert!(state.roll_back(2, Diagnosis::new("bad")));
        assert_eq!(state.desired, running().desired);
        assert_eq!(state.next_generation(change()).number, 3);
    }

    #[test]
    fn the_versions_hold_through_a_fetch_that_never_ended_on_a_node_that_never_worked() {
        let mut state = NodeState { last_good: None, ..running() };
        let mirror = |url: &str| proposal(|config| config.cluster.assets.mirror = url.parse().ok());
        state.desired = state.next_generation(mirror("http://dead.test"));
        assert_eq!(state.next_generation(mirror("http://m.test")).request.kubernetes, Some(Version::new(1, 34, 3)));
        assert!(state.refuse_assets(&assets(Version::new(3, 4, 23))).is_some());
    }

    #[test]
    fn ranges_and_minor_versions_are_fixed_by_founding() {
        let mut state = running();
        let next = state.next_generation(proposal(|config| {
            config.cluster.network.pod_cidrs = vec!["10.1.0.0/16".parse().unwrap()];
            config.cluster.kubernetes.version = Some(Version::new(1, 35, 0));
        }));
        let paths: Vec<_> =
            state.refusals(&next, &state.identity, true).into_iter().map(|problem| problem.path).collect();
        assert_eq!(paths, ["network.podCIDRs", "kubernetes.version"]);
        assert!(state.refuse_assets(&assets(Version::new(3, 6, 0))).is_some());
        assert!(state.refuse_assets(&assets(Version::new(3, 5, 9))).is_none());
        state.founded = None;
        assert!(state.refusals(&next, &state.identity, true).is_empty());
    }
}
