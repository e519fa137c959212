//! How a config that is given to `up` becomes a generation.

use std::{collections::BTreeMap, net::IpAddr};

use evenkeel_api::{
    assets::{AssetRequest, AssetSet, Source},
    membership::Identity,
    node_state::{
        NodeState,
        addresses::ConfiguredMove,
        generations::{Generation, Proposal, request, source_in},
    },
};
use evenkeel_config::{Cluster, Config, Version};
use ipnet::IpNet;

use crate::membership::admission;

/// The request for binaries that `config` makes, if it differs from `old_request`, which `old_config` made.
///
/// With no other version asked for, the cluster keeps the `running` Kubernetes, and the other releases among its
/// `assets`. Only a bundle says for itself what it holds.
pub(super) fn changed_request(
    old_config: &Config,
    old_request: &AssetRequest,
    config: &Config,
    source: Option<Source>,
    running: Option<Version>,
    assets: Option<&AssetSet>,
) -> Option<AssetRequest> {
    let newly_named = source_in(config).filter(|source| source_in(old_config).as_ref() != Some(source));
    let mut asked = request(config, source.or(newly_named).unwrap_or_else(|| old_request.source.clone()));
    let pinned = |request: &AssetRequest| request.clone().or_running(running);
    if pinned(&asked).asks_the_same(&pinned(old_request)) {
        return None;
    }
    match assets {
        Some(assets) => asked = asked.keeping(old_request, assets),
        // The fetch for the old request has not ended.
        None if asked.source == old_request.source => asked.kept = old_request.kept.clone(),
        None => {}
    }
    if matches!(asked.source, Source::Bundle { .. }) { Some(asked) } else { Some(pinned(&asked)) }
}

/// Whether downloads or package managers read this environment variable.
pub fn is_needed_for_fetching(name: &str) -> bool {
    let name = name.to_uppercase();
    ["PATH", "HOME", "APT_CONFIG", "CONDARC", "MAMBARC", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"]
        .contains(&name.as_str())
        || name.ends_with("_PROXY")
        || ["SSL_CERT_", "CONDA_", "MAMBA_"].iter().any(|prefix| name.starts_with(prefix))
}

/// The generation that the proposal results in. It keeps the present number if nothing that matters differs.
pub fn next_generation(node: &NodeState, mut proposal: Proposal) -> Generation {
    let now = &node.generations.desired;
    if !node.cluster.is_alone() {
        // A file with a Node document alone says nothing about the cluster.
        let given = &proposal.config.cluster;
        let given = if *given == Cluster::default() { &now.config.cluster } else { given };
        proposal.config.cluster = admission::config_for(node.role, given);
    }
    let running = node
        .generations
        .runnable()
        .map(|(_, assets)| assets.kubernetes)
        .or(node.etcd.bootstrapped.map(|data| data.kubernetes));
    let Proposal { config, document, origins, source } = proposal;
    let changed =
        |running, assets| changed_request(&now.config, &now.request, &config, source.clone(), running, assets);
    let (request, assets) = match changed(running, now.assets.as_ref()) {
        None => (now.request.clone(), now.assets.clone()),
        Some(pinned) if node.is_bootstrapped() => (pinned, None),
        // Until the bootstrap, the cluster has no version to keep.
        Some(pinned) => (changed(None, None).unwrap_or(pinned), None),
    };
    let next = Generation { config, document, origins, request, assets, ..now.clone() };
    if (&next.config, next.document, &next.request) == (&now.config, now.document, &now.request) {
        return next;
    }
    if !node.cluster.is_alone() {
        return Generation { serial: node.generations.next_serial(), ..next };
    }
    let rejected = node.generations.rejected.as_ref().map_or(0, |rejected| rejected.number);
    let newest = node.cluster.goal().map_or(0, |goal| goal.newest);
    Generation {
        number: now.number.max(rejected).max(newest) + 1,
        serial: node.generations.next_serial(),
        is_followed: false,
        ..next
    }
}

/// Stores what `up` asks for. The name and the pod subnets can change only until etcd is bootstrapped.
pub fn accept(
    node: &mut NodeState,
    next: Generation,
    identity: &Identity,
    first_subnets: &[IpNet],
    environment: BTreeMap<String, String>,
) {
    if !node.is_bootstrapped() {
        node.identity = identity.clone();
        node.pod_subnet = first_subnets.first().copied().unwrap_or(node.pod_subnet);
        node.secondary_pod_subnet = first_subnets.get(1).copied();
    }
    let is_configured = next.node().is_some_and(|document| document.address.is_some() || document.interface.is_some())
        && next.serial != node.generations.desired.serial;
    node.cluster.clear_duplicate();
    if next.assets.is_none() {
        node.fetch_environment = environment;
    }
    node.generations.begin_local_change(next);
    if is_configured && identity.address != node.identity.address {
        move_as_configured(node, identity.address);
    }
    node.identity.address = identity.address;
    node.identity.secondary_address = identity.secondary_address;
    node.held.clear();
}

/// Moves the node to the address that its desired generation asks for, and notes the way back.
pub fn move_as_configured(node: &mut NodeState, to: IpAddr) {
    let Generation { epoch, number, serial, .. } = node.generations.desired;
    // A rollback returns to the last good generation, however many moves have been tried since.
    let good = node.generations.last_good.as_ref().map_or(0, |good| good.serial);
    let unconfirmed = node.addresses.configured_move.filter(|earlier| earlier.epoch == epoch && earlier.serial > good);
    let from = unconfirmed.map_or(node.identity.address, |earlier| earlier.from);
    node.addresses.configured_move = Some(ConfiguredMove { from, epoch, number, serial });
    node.addresses.lost.clear();
    node.identity.address = to;
}

#[cfg(test)]
pub(crate) mod tests {
    use evenkeel_api::{
        assets::{Arch, Asset, Binary},
        diagnosis::Diagnosis,
        node_state::{NodeCredentials, local_etcd::DataVersions},
    };
    use evenkeel_config::{Component, Node, Origin, Origins, Sha256};
    use evenkeel_pki::NodeKey;

    use super::*;
    use crate::{
        membership::join_state::tests,
        rollout::{node_rollback, refusals},
    };

    fn proposal(change: impl FnOnce(&mut Config)) -> Proposal {
        let mut config = Config::default();
        change(&mut config);
        Proposal { config, document: None, origins: Origins::default(), source: None }
    }

    fn assets(etcd: Version) -> AssetSet {
        let binaries = [(Binary::Etcd, Asset { sha256: Sha256([0; 32]), size: 1, version: etcd })].into();
        AssetSet {
            arch: Arch::Amd64,
            kubernetes: Version::new(1, 34, 3),
            binaries,
            cni_plugins: BTreeMap::new(),
            extras: Vec::new(),
            releases: BTreeMap::new(),
        }
    }

    pub fn running() -> NodeState {
        let mut first = Generation::first(Proposal { source: Some(Source::Packages), ..proposal(|_| ()) }, None);
        first.assets = Some(assets(Version::new(3, 5, 1)));
        let key = NodeKey::generate().unwrap();
        let credentials =
            NodeCredentials { id: "node".into(), key, cluster_id: "cluster".into(), trust: BTreeMap::new() };
        let identity = Identity::new("n1", [192, 0, 2, 1]);
        let mut node = NodeState::new(credentials, identity, "10.244.0.0/24".parse().unwrap(), first);
        node.etcd.bootstrapped = DataVersions::of(&assets(Version::new(3, 5, 1)));
        node.generations.last_good = Some(node.generations.desired.clone());
        node
    }

    #[test]
    fn the_same_config_on_other_lines_is_no_new_generation() {
        let state = running();
        assert_eq!(next_generation(&state, proposal(|_| ())), state.generations.desired);
        let origins = Origins([("name".into(), Origin { file: "a".into(), line: 3 })].into());
        assert_eq!(next_generation(&state, Proposal { origins, ..proposal(|_| ()) }).number, 1);
    }

    #[test]
    fn etcds_peer_address_is_fixed_because_the_member_list_holds_it() {
        let state = running();
        let urls = evenkeel_config::Arg(vec!["https://192.0.2.1:2480".into()]);
        let next = next_generation(
            &state,
            proposal(|config| {
                config
                    .cluster
                    .components
                    .entry(Component::Etcd)
                    .or_default()
                    .args
                    .insert("--listen-peer-urls".into(), urls);
            }),
        );
        assert!(refusals::of_local_change(&state, &next, &state.identity, true)[0].message.contains("192.0.2.1:2480"));
    }

    #[test]
    fn up_moves_a_node_unless_the_address_is_the_clusters_or_most_voters_would_move() {
        let mut state = running();
        let next = next_generation(
            &state,
            Proposal {
                document: Some(0),
                ..proposal(|config| config.nodes.push(Node { interface: Some("eth1".into()), ..Node::default() }))
            },
        );
        let at = |address: [u8; 4]| Identity::new("n1", address);
        let moved = at([198, 51, 100, 1]);
        assert_eq!(refusals::of_local_change(&state, &next, &moved, true), []);
        assert!(
            refusals::of_local_change(&state, &next, &at([10, 244, 0, 1]), true)[0].message.contains("10.244.0.0/16")
        );

        let mut auxiliaries = state.clone();
        auxiliaries.etcd.local_members.insert(Component::AUXILIARIES[0], Default::default());
        assert!(refusals::of_local_change(&auxiliaries, &next, &moved, true)[0].message.contains("quorum"));
        assert_eq!(refusals::of_local_change(&auxiliaries, &next, &moved, false), []);

        accept(&mut state, next, &moved, &running().pod_subnets(), BTreeMap::new());
        assert_eq!(state.identity, moved);
        assert_eq!(state.addresses.configured_move.unwrap().from, running().identity.address);
    }

    #[test]
    fn a_node_among_others_changes_only_its_own_document() {
        let mut state = running();
        state.generations.desired.config.cluster.name = "shared".into();
        state.cluster.membership_view = Some(tests::membership_view(&state, evenkeel_api::membership::Phase::Member));
        let own = next_generation(&state, proposal(|config| config.nodes.push(Node::default())));
        assert_eq!(
            (own.config.cluster.name.as_str(), refusals::of_local_change(&state, &own, &state.identity, true)),
            ("shared", vec![])
        );
        let renamed = next_generation(&state, proposal(|config| config.cluster.name = "other".into()));
        assert_eq!(refusals::of_local_change(&state, &renamed, &state.identity, true).len(), 1);
        let moved = next_generation(&state, Proposal { source: Some(Source::Upstream), ..proposal(|_| ()) });
        assert_eq!(refusals::of_local_change(&state, &moved, &state.identity, true).len(), 1);
    }

    #[test]
    fn a_change_keeps_the_source_and_the_version() {
        let state = running();
        let renamed = next_generation(&state, proposal(|config| config.cluster.name = "other".into()));
        assert_eq!((renamed.number, &renamed.assets), (2, &state.generations.desired.assets));
        let mirrored =
            next_generation(&state, proposal(|config| config.cluster.assets.mirror = "http://m.test".parse().ok()));
        assert_eq!(
            (mirrored.request.source, mirrored.request.kubernetes),
            (Source::Packages, Some(Version::new(1, 34, 3).into()))
        );
        assert_eq!(mirrored.assets, None);
    }

    #[test]
    fn a_value_that_was_rolled_back_stays_hidden_in_the_logs() {
        let mut state = running();
        let config = crate::rollout::diff::tests::config("components: {etcd: {env: {ETCD_MAX_WALS: tiger}}}").config;
        let next = next_generation(&state, proposal(|given| *given = config));
        accept(&mut state, next, &running().identity, &running().pod_subnets(), BTreeMap::new());
        assert!(node_rollback::roll_back(&mut state, 2, Diagnosis::new("bad")));
        let redactor = crate::diagnostics::redaction::Redactor::of(&state, None).unwrap();
        assert_eq!(redactor.clean(r#"invalid value "tiger""#), r#"invalid value "(hidden)""#);
    }

    #[test]
    fn a_rolled_back_number_is_not_used_again() {
        let mut state = running();
        let change = || proposal(|config| config.cluster.name = "other".into());
        assert!(!node_rollback::roll_back(&mut state, 1, Diagnosis::new("bad")));
        let next = next_generation(&state, change());
        accept(&mut state, next, &running().identity, &running().pod_subnets(), BTreeMap::new());
        assert!(!node_rollback::roll_back(&mut state, 1, Diagnosis::new("stale")));
        assert!(node_rollback::roll_back(&mut state, 2, Diagnosis::new("bad")));
        assert_eq!(state.generations.desired, running().generations.desired);
        assert_eq!(next_generation(&state, change()).number, 3);
    }

    #[test]
    fn the_versions_hold_through_a_fetch_that_never_ended_on_a_node_that_never_worked() {
        let mut state = running();
        state.generations.last_good = None;
        let mirror = |url: &str| proposal(|config| config.cluster.assets.mirror = url.parse().ok());
        state.generations.desired = next_generation(&state, mirror("http://dead.test"));
        let request = next_generation(&state, mirror("http://m.test")).request;
        assert_eq!(request.kubernetes, Some(Version::new(1, 34, 3).into()));
        assert!(refusals::refuse_assets(&state, &assets(Version::new(3, 4, 23))).is_some());
    }

    #[test]
    fn ranges_and_minor_versions_are_fixed_by_bootstrap() {
        let mut state = running();
        let next = next_generation(
            &state,
            proposal(|config| {
                config.cluster.network.pod_cidrs = vec!["10.1.0.0/16".parse().unwrap()];
                config.cluster.kubernetes.version = Some(Version::new(1, 35, 0).into());
            }),
        );
        let paths: Vec<_> = refusals::of_local_change(&state, &next, &state.identity, true)
            .into_iter()
            .map(|problem| problem.path)
            .collect();
        assert_eq!(paths, ["network.podCIDRs", "kubernetes.version"]);
        assert!(refusals::refuse_assets(&state, &assets(Version::new(3, 6, 0))).is_some());
        assert!(refusals::refuse_assets(&state, &assets(Version::new(3, 5, 9))).is_none());
        state.etcd.bootstrapped = None;
        assert!(refusals::of_local_change(&state, &next, &state.identity, true).is_empty());
    }
}
