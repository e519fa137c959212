use evenkeel_api::{
    membership::{Identity, Maintenance, Phase},
    node_api::{Code, NodeInfo},
};
use evenkeel_config::{CaName, NodeRole, OwnCa, Secret};
use evenkeel_pki::{CertificateAuthority, Secrets};

use super::{
    bootstrap::{Peer, PeerAnswer},
    claim::Claim,
    deploy::{Comparison, DeployStep, FoundNode, Lead, Stage, Survey},
    *,
};
use crate::{
    certificates,
    membership::admission::tests::{member, membership_of},
};

fn identity(number: u8) -> Identity {
    Identity::new(format!("n{number}"), [192, 0, 2, number])
}

/// n1 to n3 are controllers and n4 a worker, listed in reverse.
fn site() -> Config {
    let node = |number| {
        let role = Some(if number < 4 { NodeRole::Controller } else { NodeRole::Worker });
        Node { name: Some(identity(number).name), address: Some(identity(number).address), role, ..Node::default() }
    };
    let signer = Secrets::generate(0).unwrap().ca(CertificateAuthority::NodeApi).unwrap().active.clone();
    let mut cluster = Cluster::default();
    let own = OwnCa { certificate: Some(signer.certificate), key: Some(signer.key) };
    cluster.certificates.cas.insert(CaName::NodeApi, own);
    cluster.keys.hosts = Some(Secret::new("the key of all the hosts of this site"));
    Config { cluster, nodes: (1..=4).rev().map(node).collect() }
}

#[test]
fn the_first_host_is_the_first_controller_by_name() {
    let order = |config: &Config| {
        Vec::from_iter(hosts(config).unwrap().iter().map(|host| format!("{} {}", host.label(), host.role)))
    };
    let mut config = site();
    config.nodes[3].role = None;
    assert_eq!(order(&config), ["n2 controller", "n3 controller", "n1 worker", "n4 worker"]);
    assert_eq!(implied_controller(&config, &hosts(&config).unwrap()), None);
    for node in &mut config.nodes {
        node.role = None;
    }
    assert_eq!(order(&config)[..2], ["n1 controller", "n2 worker"]);
    assert!(implied_controller(&config, &hosts(&config).unwrap()).is_some());
    for node in &mut config.nodes {
        node.role = Some(NodeRole::Worker);
    }
    assert!(hosts(&config).is_err());
}

#[test]
fn up_bootstraps_a_site_with_roles_only_on_its_first_host() {
    let mut config = site();
    assert_eq!(
        [0, 1, 2, 3].map(|document| may_bootstrap_as(&config, Some(document)).is_ok()),
        [false, false, false, true]
    );
    for node in &mut config.nodes {
        node.role = None;
    }
    assert_eq!(may_bootstrap_as(&config, Some(0)), Ok(()));
}

#[test]
fn only_the_first_host_is_given_the_sites_secrets() {
    let config = site();
    let instructions_for_hosts = bootstrap::instructions_for_hosts(&config, &hosts(&config).unwrap(), None).unwrap();
    let texts =
        Vec::from_iter(instructions_for_hosts.iter().map(|instructions| serde_json::to_string(instructions).unwrap()));
    let counts = |words| Vec::from_iter(texts.iter().map(|text| text.matches(words).count()));
    assert_eq!((counts("BEGIN PRIVATE KEY"), counts("all the hosts")), (vec![2, 1, 1, 1], vec![1, 0, 0, 0]));
    let shared = serde_json::to_string(
        &hosts(&config).unwrap()[3].view_of(&Loaded { config: config.clone(), ..Loaded::default() }),
    );
    assert!(!shared.as_ref().unwrap().contains("PRIVATE") && !shared.unwrap().contains("all the hosts"));

    let mut unready = Config { cluster: Cluster::default(), ..config };
    unready.nodes[0].address = None;
    assert_eq!(bootstrap::instructions_for_hosts(&unready, &hosts(&unready).unwrap(), None).unwrap_err().len(), 2);
}

#[test]
fn ssh_gets_an_ipv6_address_without_brackets() {
    for (written, target, port) in [
        ("2001:db8::1", "2001:db8::1", None),
        ("root@[2001:db8::1]", "root@2001:db8::1", None),
        ("ssh://root@[2001:db8::1]:2222", "root@2001:db8::1", Some("2222")),
        ("ssh://root@n1:2222", "ssh://root@n1:2222", None),
    ] {
        assert_eq!(ssh_destination(written), (target.to_owned(), port));
    }
}

#[test]
fn the_files_of_an_ipv6_site_find_each_other_over_ipv6() {
    let mut config = site();
    config.cluster.network.pod_cidrs = vec!["fd00:244::/56".parse().unwrap()];
    for (index, node) in config.nodes.iter_mut().enumerate() {
        node.address = format!("2001:db8::{}", 4 - index).parse().ok();
    }
    let worker = bootstrap::instructions_for_hosts(&config, &hosts(&config).unwrap(), None).unwrap().remove(3);
    let link = worker.link.unwrap();
    assert_eq!(link.controllers[0].to_string(), "[2001:db8::1]:6442");
    assert_eq!(link.claim.listed_at(&config).ok(), "[2001:db8::4]:6442".parse().ok());
    assert_eq!(worker.config.cluster.network.pod_cidrs, config.cluster.network.pod_cidrs);
}

#[test]
fn a_files_key_is_good_for_one_name_address_and_role_while_they_are_listed() {
    let mut config = site();
    let claim = Claim { identity: identity(4), role: Role::Worker };
    let key = claim.key(config.cluster.keys.hosts.as_ref().unwrap()).digest().unwrap();
    assert_eq!(key.to_string(), "09cb81f24dc4feed580d7c921efe04586e1c3ad8e69c233bc32912a5da18a32f");
    assert_eq!(
        (claim.check_key(&config.cluster, key), claim.listed_at(&config)),
        (Ok(()), Ok("192.0.2.4:6442".parse().unwrap()))
    );
    for other in [
        Claim { role: Role::Controller, ..claim.clone() },
        Claim { identity: Identity { name: "n1".into(), ..identity(4) }, ..claim.clone() },
        Claim { identity: Identity { name: "n4".into(), ..identity(1) }, ..claim.clone() },
    ] {
        assert!(other.check_key(&config.cluster, key).is_err() && other.listed_at(&config).is_err(), "{other:?}");
    }
    assert_eq!(claim.check_key(&Cluster::default(), key).unwrap_err().code, Code::Token);
    config.nodes[0] = Node { name: Some("n4".into()), ..Node::default() };
    assert!(claim.listed_at(&config).is_err());
}

#[test]
fn a_host_replaces_only_the_node_at_its_own_address_and_has_one_token() {
    let mut membership = membership_of([member(1, Role::Controller, Phase::Member)]);
    let claim = |identity| Claim { identity, role: Role::Controller };
    assert_eq!(claim(identity(1)).predecessor(&membership).unwrap().unwrap().node, "n1");
    assert_eq!(claim(identity(2)).predecessor(&membership), Ok(None));
    assert!(claim(Identity { name: "n1".into(), ..identity(2) }).predecessor(&membership).is_err());
    for attempt in 0..3 {
        claim::issue(&mut membership, &claim(identity(2)), Sha256([attempt; 32]), 0).unwrap();
    }
    assert_eq!(Vec::from_iter(membership.tokens.values().map(|token| (token.hash.0[0], token.uses))), [(2, Some(1))]);
}

#[test]
fn the_first_host_bootstraps_only_with_a_majority_and_no_sign_of_a_cluster() {
    use PeerAnswer::*;
    let peer = |role| Peer { name: "peer".into(), role, node_api: ([192, 0, 2, 2], 6442).into(), key: Sha256([0; 32]) };
    let controller = peer(Role::Controller);
    let worker = peer(Role::Worker);
    let bootstraps = |of_controllers: &[PeerAnswer], of_worker, has_heard, is_forced| {
        let words =
            Vec::from_iter(of_controllers.iter().map(|word| (&controller, *word)).chain([(&worker, of_worker)]));
        bootstrap::obstacle(&words, has_heard, is_forced).is_none()
    };
    for enough in [&[NeverJoined][..], &[NeverJoined, Silent], &[NeverJoined, NeverJoined, Silent, Silent]] {
        assert!(bootstraps(enough, Silent, false, false), "{enough:?}");
        assert!(!bootstraps(enough, IsNode, false, false) && !bootstraps(enough, HasHeardOfCluster, false, false));
        assert!(!bootstraps(enough, Silent, true, false) && !bootstraps(enough, Silent, true, true));
    }
    assert_eq!([Silent, NeverJoined].map(|word| bootstraps(&[], word, false, false)), [false, true]);
    for too_few in [&[Silent][..], &[Silent, Silent], &[NeverJoined, Silent, Silent], &[NeverJoined, IsNode]] {
        assert!(
            !bootstraps(too_few, NeverJoined, false, false) && bootstraps(too_few, NeverJoined, false, true),
            "{too_few:?}"
        );
    }
}

fn survey(number: u8, stage: Option<Stage>) -> Survey {
    let role = if number < 4 { Role::Controller } else { Role::Worker };
    let node = stage.map(|stage| FoundNode { cluster_id: "ours".into(), role, stage, is_healthy: Some(true) });
    Survey { identity: identity(number), node, clock: 0 }
}

fn surveys(stages: [Option<Stage>; 4]) -> Vec<Survey> {
    (1..).zip(stages).map(|(number, stage)| survey(number, stage)).collect()
}

const MEMBER: Option<Stage> = Some(Stage::Member);

/// Each node with whether it is healthy.
fn cluster(nodes: &[(u8, bool)]) -> Comparison {
    let info = |(number, healthy): &(u8, bool)| NodeInfo {
        identity: identity(*number),
        role: Role::Worker,
        phase: Phase::Member,
        maintenance: Maintenance::Off,
        pod_subnet: Default::default(),
        secondary_pod_subnet: None,
        healthy: *healthy,
        answers: *healthy,
        awaits_cni: false,
        changing: false,
        transient: false,
        generation: None,
        kubernetes: None,
        reason: None,
    };
    let is_healthy = nodes.iter().all(|(_, healthy)| *healthy);
    let nodes = nodes.iter().map(info).collect();
    Comparison {
        nodes,
        is_healthy,
        is_rolling: false,
        changes: None,
        summary: Default::default(),
        fetches: false,
        has_leftovers: false,
    }
}

#[test]
fn deploy_bootstraps_only_where_no_host_is_a_node() {
    let skewed = |surveys: Vec<Survey>, offsets: [i64; 4]| {
        deploy::lead(&hosts(&site()).unwrap(), &surveys, &offsets).map_err(|all| all[0].0)
    };
    let joiner = || surveys([MEMBER, MEMBER, MEMBER, None]);
    assert_eq!(skewed(joiner(), [0, 0, 0, 600]), Err(3));
    assert_eq!(skewed(joiner(), [600; 4]), Ok(Lead::Controller(0)));
    let lead = |surveys| skewed(surveys, [0; 4]);
    assert_eq!(lead(surveys([None; 4])), Ok(Lead::FirstController(0)));
    assert_eq!(lead(surveys([None, Some(Stage::Bootstrapping), None, None])), Ok(Lead::FirstController(1)));
    assert_eq!(lead(surveys([None, MEMBER, MEMBER, MEMBER])), Ok(Lead::Controller(1)));
    assert_eq!(lead(surveys([None, None, None, MEMBER])), Err(3));
    assert_eq!(lead(surveys([None, Some(Stage::Joining), None, None])), Err(1));
    assert_eq!(lead(surveys([MEMBER, MEMBER, Some(Stage::Removed), None])), Err(2));
    let faults: [fn(&mut Survey); 4] = [
        |survey| survey.node.as_mut().unwrap().cluster_id = "other".into(),
        |survey| survey.node.as_mut().unwrap().role = Role::Controller,
        |survey| survey.identity.name = "other".into(),
        |survey| survey.identity.address = identity(1).address,
    ];
    for fault in faults {
        let mut all = surveys([MEMBER; 4]);
        fault(&mut all[3]);
        assert_eq!(lead(all), Err(3));
    }
}

#[test]
fn a_cluster_that_is_as_the_site_says_needs_no_step_and_a_node_goes_only_when_pruned() {
    let all = surveys([MEMBER; 4]);
    let mut found = cluster(&[(1, true), (2, true), (3, true), (4, true), (5, true)]);
    assert_eq!(deploy::to_change(&all, &found, false), Ok(vec![]));
    let removal = DeployStep::Remove { name: "n5".into(), drain: true };
    assert_eq!(
        deploy::to_change(&all, &found, true),
        Ok(vec![removal, DeployStep::Forget, DeployStep::Verify(vec![])])
    );
    found.nodes.pop();
    found.has_leftovers = true;
    assert_eq!(deploy::to_change(&all, &found, true), Ok(vec![DeployStep::Forget, DeployStep::Verify(vec![])]));
    found.nodes[1].healthy = false;
    assert_eq!(deploy::to_change(&all, &found, false), Ok(vec![DeployStep::Verify(vec![1])]));
}

#[test]
fn what_is_dead_goes_first_and_what_lives_goes_last() {
    let all = surveys([None, MEMBER, Some(Stage::Joining), None]);
    let found = Comparison { changes: Some("".into()), ..cluster(&[(1, false), (2, true), (5, true), (6, false)]) };
    let steps = deploy::to_change(&all, &found, true).unwrap();
    assert_eq!(
        Vec::from_iter(steps.iter().map(|step| step.describe(&hosts(&site()).unwrap(), 1))),
        [
            "remove the node n1, whose host is wiped",
            "drain and remove the node n6",
            "join n3 as a controller",
            "roll out the site's config",
            "join n1 as a controller, and n4 as a worker",
            "drain and remove the node n5",
            "empty the documents of removed nodes",
            "verify the cluster and its add-ons",
        ]
    );
}

#[test]
fn a_blank_host_never_replaces_a_node_that_may_be_alive() {
    let mut all = surveys([MEMBER, MEMBER, MEMBER, None]);
    let found = |healthy| cluster(&[(1, true), (2, true), (3, true), (4, healthy)]);
    assert!(deploy::to_change(&all, &found(true), true).is_err());
    let mut sick = found(false);
    sick.nodes[3].answers = true;
    assert!(deploy::to_change(&all, &sick, true).is_err());
    all[3].identity.address = identity(9).address;
    assert!(deploy::to_change(&all, &found(false), true).is_err());
}

#[test]
fn only_our_own_kubeconfig_is_replaced_and_only_when_it_is_outdated() {
    let secrets = Secrets::generate(0).unwrap();
    let file = |cluster, server| {
        let spec = certificates::user_certificate("a", &[], std::time::Duration::from_secs(900)).unwrap();
        let credential =
            spec.issue(&secrets.ca(CertificateAuthority::Kubernetes).unwrap().active, None, 10_000).unwrap();
        let access = evenkeel_pki::Access::Embedded { ca: "ca", credential: &credential };
        evenkeel_pki::kubeconfig(cluster, server, "admin", &access).to_string()
    };
    let may_replace = |found: &str| kubeconfig::may_replace(found, "ours");
    assert!(
        may_replace("")
            && may_replace(&file("ours", "a"))
            && !may_replace(&file("other", "a"))
            && !may_replace("notes")
    );
    let is_current = |server, now| kubeconfig::is_current(&file("ours", "a"), &file("ours", server), now);
    assert_eq!([is_current("a", 10_599), is_current("a", 10_600), is_current("b", 10_000)], [true, false, false]);
}
