use std::{net::SocketAddr, time::Duration};

use evenkeel_api::{
    membership::{AddedMember, ControlPlane, Endpoints, Identity, Profile, Removed},
    node_api::{Change, Heartbeat, Milestone, NodeRequest, OfferRequest, ProbeRequest, TokenSecret},
    record::generations::{Head, Spec},
};
use evenkeel_config::{Component, Node, Secret};
use evenkeel_pki::{CertificateAuthority, Secrets};
use serde_json::json;

use super::*;
use crate::{
    node::preflight::tests::{DUAL_STACK, cluster_with},
    rollout::generation::tests::running,
};

/// The node `nNUMBER` at 192.0.2.NUMBER.
pub fn member(number: u8, role: Role, phase: Phase) -> Member {
    let identity = Identity::new(format!("n{number}"), [192, 0, 2, number]);
    Member {
        id: format!("{number:032x}"),
        role,
        key: Sha256([number; 32]),
        phase,
        pod_subnet: IpNet::new_assert([10, 244, number - 1, 0].into(), 24),
        secondary_pod_subnet: None,
        profile: profile_at(&identity, role),
        identity,
        admitted_at: number.into(),
        token: None,
        added_member: None,
        etcd_members: Default::default(),
        maintenance: Maintenance::Off,
        waiting: None,
        has_lost_address: false,
        is_behind: false,
        rollout_progress: Default::default(),
    }
}

pub fn membership_of(members: impl IntoIterator<Item = Member>) -> Membership {
    Membership {
        members: members.into_iter().map(|member| (member.id.clone(), member)).collect(),
        ..Membership::default()
    }
}

fn profile_at(identity: &Identity, role: Role) -> Profile {
    let at = |port| SocketAddr::from((identity.address, port));
    let control_plane = ControlPlane { api: at(6443), etcd: at(2379), etcd_peer: at(2380) };
    let control_plane = (role == Role::Controller).then_some(control_plane);
    let endpoints = Endpoints { node_api: at(6442), kubelet: at(10250), control_plane };
    Profile { endpoints, labels: BTreeMap::new(), taints: Vec::new(), resolvers: Vec::new() }
}

fn token_secret() -> TokenSecret {
    TokenSecret { id: "t".into(), secret: Secret::new("s") }
}

struct World {
    membership: Membership,
    generation: u64,
    config: Config,
    node_objects: BTreeMap<String, Vec<IpNet>>,
}

impl World {
    fn new() -> Self {
        let mut config = Config::default();
        config.cluster.api.extra_names = ["K8s.example.com", "*.api.example.com", "192.0.2.100"].map(Into::into).into();
        let membership = membership_of([member(1, Role::Controller, Phase::Member)]);
        Self { membership, generation: 1, config, node_objects: BTreeMap::new() }
    }

    fn admit(&mut self, joiner: &Member) -> Result<Member, Refusal> {
        let application = application(joiner);
        let ranges = Ranges::of(&self.config.cluster.network).unwrap();
        let context = AdmissionContext {
            generation: self.generation,
            config: self.config.clone(),
            ranges,
            node_objects: self.node_objects.clone().into(),
        };
        let before = self.membership.clone();
        let applicant = Applicant { application: &application, role: joiner.role, key: joiner.key };
        let admitted = admit(&mut self.membership, applicant, &context, 0);
        assert_eq!(admitted.is_err(), self.membership == before);
        admitted.map(|()| self.membership.members[&joiner.id].clone())
    }

    #[track_caller]
    fn refuses(&mut self, role: Role, change: impl FnOnce(&mut Member), words: &str) {
        let mut joiner = member(2, role, Phase::Admitted);
        change(&mut joiner);
        let message = self.admit(&joiner).unwrap_err().diagnosis.message;
        assert!(message.contains(words), "{message}");
    }

    fn say(&mut self, who: &Member, profile: Option<Profile>, reached: Option<Milestone>) -> Result<Phase, Refusal> {
        sync(&mut self.membership, who.key, &Heartbeat { profile, reached, ..Heartbeat::default() }, &self.config)?;
        Ok(self.membership.members[&who.id].phase)
    }
}

fn application(of: &Member) -> Application {
    Application {
        token_secret: token_secret(),
        id: of.id.clone(),
        identity: of.identity.clone(),
        profile: of.profile.clone(),
        generation: Some(1),
    }
}

#[test]
fn a_node_object_with_a_wide_subnet_takes_all_within_it() {
    let mut world = World::new();
    for (name, subnet) in [("wide", "10.244.0.7/22"), ("within", "10.244.1.0/24"), ("last", "10.244.4.255/32")] {
        world.node_objects.insert(name.into(), vec![subnet.parse().unwrap()]);
    }
    let joiner = world.admit(&member(9, Role::Worker, Phase::Admitted)).unwrap();
    assert_eq!(joiner.pod_subnet.to_string(), "10.244.5.0/24");
}

#[test]
fn a_joiner_gets_a_subnet_that_no_member_and_no_node_object_has() {
    let mut world = World::new();
    world.config.cluster.network.pod_cidrs = vec!["10.244.0.0/22".parse().unwrap()];
    world.node_objects.insert("stranger".into(), vec!["10.244.1.128/25".parse().unwrap()]);
    let mut subnet =
        |number| world.admit(&member(number, Role::Worker, Phase::Admitted)).map(|new| new.pod_subnet.to_string());
    assert_eq!([subnet(5).unwrap(), subnet(6).unwrap()], ["10.244.2.0/24", "10.244.3.0/24"]);
    assert!(subnet(7).unwrap_err().diagnosis.message.starts_with("no pod subnet is free"));
}

#[test]
fn a_join_can_be_repeated_but_a_key_serves_one_node_and_never_returns() {
    let mut world = World::new();
    let joiner = member(2, Role::Worker, Phase::Admitted);
    let admitted = world.admit(&joiner).unwrap();
    assert_eq!((admitted.phase, admitted.token.as_deref()), (Phase::Admitted, Some("t")));
    assert_eq!(admitted_before(&world.membership, &application(&joiner), joiner.key), Ok(Some(&admitted)));
    let other = member(3, Role::Worker, Phase::Admitted);
    assert_eq!(admitted_before(&world.membership, &application(&other), joiner.key).unwrap_err().code, Code::Conflict);
    assert_eq!(member_with(&world.membership, other.key).unwrap_err().code, Code::Unknown);

    let Member { id, identity, role, key, .. } = world.membership.members.remove(&joiner.id).unwrap();
    world.membership.removed.insert(id.clone(), Removed { id, identity, role, key, at: 0, keep_until: 0 });
    assert_eq!(admitted_before(&world.membership, &application(&other), key).unwrap_err().code, Code::Removed);
    assert_eq!(world.admit(&Member { key: other.key, ..joiner.clone() }).unwrap_err().code, Code::Removed);
    assert!(world.admit(&Member { id: other.id, key: other.key, ..joiner }).is_ok(), "its name and address are free");
}

#[test]
fn nobody_gets_a_name_or_an_address_that_is_taken_or_reserved() {
    let mut world = World::new();
    world.node_objects.insert("leftover".into(), Vec::new());
    let long = "a".repeat(64);
    for (names, words) in [
        (&["n1"][..], "already has a node named n1"),
        (&["leftover"], "which is no member"),
        (&["localhost", "a.localhost", "kubernetes", "kubernetes.default.svc", "a.b.svc.cluster.local"], "is reserved"),
        (&["k8s.example.com", "a.api.example.com"], "api.extraNames"),
        (&["", "N2", "a b", "a/b", "*.a", "10.96.0.1", &long], "is not a host name"),
    ] {
        for name in names {
            world.refuses(Role::Worker, |joiner| joiner.identity.name = name.to_string(), words);
        }
    }
    for (addresses, words) in [
        (&["192.0.2.1"][..], "n1 already has the address"),
        (&["192.0.2.100"], "api.extraNames"),
        (&["10.96.0.1", "10.244.9.9"], "the cluster's range"),
        (&["127.0.0.2", "0.0.0.0", "224.0.0.1", "169.254.0.9", "255.255.255.255"], "cannot be reached"),
    ] {
        for address in addresses {
            let move_there = |joiner: &mut Member| {
                joiner.identity.address = address.parse().unwrap();
                joiner.profile = profile_at(&joiner.identity, Role::Worker);
            };
            world.refuses(Role::Worker, move_there, words);
        }
    }
    world.refuses(Role::Worker, |joiner| joiner.id = "../cluster".into(), "is not a node's ID");
    world.refuses(Role::Worker, |joiner| joiner.id = format!("{:032x}", 1), "already has this node's ID");
}

#[test]
fn a_joiner_with_an_outdated_config_starts_again() {
    World { generation: 2, ..World::new() }.refuses(Role::Worker, |_| (), "config has changed");
}

#[test]
fn a_profile_must_fit_the_role_and_the_address() {
    let mut world = World::new();
    world.refuses(Role::Controller, |joiner| joiner.role = Role::Worker, "a worker cannot have a control plane");
    world.refuses(Role::Worker, |joiner| joiner.role = Role::Controller, "a controller must have a control plane");
    world.refuses(Role::Worker, |joiner| joiner.profile.endpoints.kubelet.set_ip([192, 0, 2, 1].into()), "the kubelet");
    let many = (0..2000).map(|number| (format!("label-{number}"), String::new()));
    world.refuses(Role::Worker, |joiner| joiner.profile.labels.extend(many), "more than 16 KiB");

    let first_controller = member(1, Role::Controller, Phase::Member);
    let mut hidden = first_controller.profile.clone();
    hidden.endpoints.control_plane.as_mut().unwrap().etcd_peer.set_ip([127, 0, 0, 1].into());
    world.say(&first_controller, Some(hidden.clone()), None).unwrap();
    world.refuses(Role::Controller, |_| (), "the etcd peer port of n1 is at 127.0.0.1:2380");
    world.admit(&member(2, Role::Worker, Phase::Admitted)).unwrap();
    world.say(&first_controller, Some(first_controller.profile.clone()), None).unwrap();
    assert!(world.say(&first_controller, Some(hidden), None).is_err(), "it is no longer alone");
}

#[test]
fn a_new_address_is_checked_as_at_a_join() {
    let mut world = World::new();
    let worker = member(2, Role::Worker, Phase::Member);
    world.membership.members.insert(worker.id.clone(), worker.clone());
    let taken = member(1, Role::Controller, Phase::Member).identity.address;
    let mut move_to = |address: std::net::IpAddr, with_profile: bool| {
        let profile = with_profile.then(|| profile_at(&Identity { address, ..worker.identity.clone() }, worker.role));
        let heartbeat = Heartbeat { address: Some(address), profile, ..Heartbeat::default() };
        let refusal = sync(&mut world.membership, worker.key, &heartbeat, &world.config).err();
        assert_eq!(world.membership.members[&worker.id] == worker, refusal.is_some());
        refusal.map(|refusal| refusal.diagnosis.message).unwrap_or_default()
    };
    assert!(move_to(taken, true).contains("already has the address"));
    assert!(move_to([10, 96, 0, 1].into(), true).contains("range for Services"));
    assert!(move_to([192, 0, 2, 100].into(), true).contains("the API server's"));
    assert!(move_to([192, 0, 2, 77].into(), false).contains("other nodes look for it at 192.0.2.77"));
    assert_eq!(move_to([192, 0, 2, 77].into(), true), "");
}

#[test]
fn two_nodes_can_swap_their_addresses() {
    let mut world = World::new();
    let [one, other] = [2, 3].map(|number| member(number, Role::Worker, Phase::Member));
    world.membership.members.extend([&one, &other].map(|member| (member.id.clone(), member.clone())));
    let moves = |member: &Member, address| {
        let profile = Some(profile_at(&Identity { address, ..member.identity.clone() }, member.role));
        Heartbeat { address: Some(address), profile, ..Heartbeat::default() }
    };
    let mut say =
        |member: &Member, heartbeat| sync(&mut world.membership, member.key, &heartbeat, &world.config).is_ok();
    assert!(!say(&one, moves(&one, other.identity.address)));
    assert!(say(&one, Heartbeat { refused_address: Some(other.identity.address), ..Heartbeat::default() }));
    assert!(say(&other, moves(&other, one.identity.address)) && say(&one, moves(&one, other.identity.address)));
    assert!(!say(&other, moves(&other, other.identity.address)), "the first is no longer adrift");
}

#[test]
fn a_worker_has_a_privileged_label_only_by_the_clusters_document() {
    let mut world = World::new();
    let worker = member(3, Role::Worker, Phase::Admitted);
    world.admit(&worker).unwrap();
    let labelled = |key: &str| Profile { labels: [(key.into(), "a".into())].into(), ..worker.profile.clone() };
    let restricted = "pci.node-restriction.kubernetes.io/zone";
    for key in ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master", restricted] {
        world.refuses(Role::Worker, |joiner| joiner.profile.labels = labelled(key).labels, "cannot give itself");
        assert!(world.say(&worker, Some(labelled(key)), None).is_err());
    }
    world.say(&worker, Some(labelled("node-role.kubernetes.io/worker")), None).unwrap();
    world.config.nodes.push(Node { name: Some("n3".into()), labels: labelled(restricted).labels, ..Node::default() });
    world.say(&worker, Some(labelled(restricted)), None).unwrap();
    assert_eq!(world.membership.members[&worker.id].profile, labelled(restricted));
}

#[test]
fn a_controller_is_verified_only_in_its_own_member_id_and_never_promotes_itself() {
    let mut world = World::new();
    let joiner = member(2, Role::Controller, Phase::Admitted);
    world.admit(&joiner).unwrap();
    let verified =
        |added_member: Option<&str>| Some(Milestone::Verified { added_member: added_member.map(Into::into) });
    let prepared = Some(Milestone::Prepared);
    let milestones = [verified(None), prepared.clone(), verified(None)];
    assert_eq!(
        milestones.map(|milestone| world.say(&joiner, None, milestone).unwrap()),
        [Phase::Admitted, Phase::Prepared, Phase::Prepared]
    );
    world.membership.members.get_mut(&joiner.id).unwrap().added_member =
        Some(AddedMember { id: "b".into(), initial_cluster: "".into() });
    let milestones = [verified(Some("a")), verified(Some("b")), verified(Some("b")), prepared, Some(Milestone::GaveUp)];
    assert_eq!(
        milestones.map(|milestone| world.say(&joiner, None, milestone).unwrap()),
        [Phase::Prepared, Phase::Verified, Phase::Verified, Phase::Verified, Phase::Departing]
    );
}

#[test]
fn a_verified_worker_is_a_member_and_can_no_longer_give_up() {
    let mut world = World::new();
    let joiner = member(2, Role::Worker, Phase::Admitted);
    world.admit(&joiner).unwrap();
    let milestones = [Milestone::Prepared, Milestone::Verified { added_member: None }, Milestone::GaveUp];
    let phases = milestones.map(|milestone| world.say(&joiner, None, Some(milestone)).unwrap());
    assert_eq!(phases, [Phase::Admitted, Phase::Member, Phase::Member]);
    assert_eq!(world.membership.members[&joiner.id].token, None);
}

#[test]
fn a_nodes_own_subnet_is_adopted_only_if_it_is_free() {
    let worker = member(2, Role::Worker, Phase::Member);
    let ranges = Ranges::of(&Default::default()).unwrap();
    let mut membership = membership_of([member(1, Role::Controller, Phase::Member), worker.clone()]);
    let subnets = ["10.244.0.0/24", "10.244.8.0/23", "10.1.0.0/24", "10.244.9.0/24"];
    let adopted =
        subnets.map(|subnet| adopt_subnets(&mut membership, &worker.id, &[subnet.parse().unwrap()], &ranges).is_ok());
    assert_eq!(adopted, [false, false, false, true]);
    assert_eq!(membership.members[&worker.id].pod_subnet.to_string(), subnets[3]);
}

#[test]
fn a_worker_is_offered_only_its_own_settings() {
    let membership = World::new().membership;
    let secrets = Secrets::generate(0).unwrap();
    let generation = running().generations.desired;
    let env = |value: &str| json!({"env": {"A": value}});
    let config = json!({
        "cluster": {"components": {"etcd": env("hidden"), "kubelet": env("shown")}, "assets": {"mirror": "https://hidden.test"}},
        "nodes": [
            {"name": "n1", "components": {"kubelet": env("hidden")}},
            {"name": "edge", "address": "192.0.2.2", "components": {"kube-apiserver": env("hidden")}},
            {"name": "spare"},
        ],
    });
    let spec = Spec {
        config: serde_json::from_value(config).unwrap(),
        request: generation.request,
        assets: generation.assets,
        origins: Default::default(),
        given: Default::default(),
        replaced: Vec::new(),
        steps: Vec::new(),
        keys: None,
        made: None,
    };
    let head = Head { id: "c".into(), epoch: 1, generation: 1, last_good: Some(1), worked: Vec::new() };
    let ask = |role, name: &str, host: u8| {
        let offer_request =
            OfferRequest { token_secret: token_secret(), name: name.into(), addresses: vec![[192, 0, 2, host].into()] };
        offer(&membership, (role, Sha256([2; 32])), &offer_request, (&head, &spec), &secrets, 0)
    };
    let [by_address, as_first_controller] = [ask(Role::Worker, "n2", 2).unwrap(), ask(Role::Worker, "n1", 1).unwrap()];
    assert_eq!((by_address.config.nodes[0].name.as_deref(), as_first_controller.config.nodes.len()), (Some("edge"), 0));
    assert!(!json!([by_address, as_first_controller]).to_string().contains("hidden"));
    assert!(by_address.config.cluster.components.contains_key(&Component::Kubelet));
    assert!(!by_address.trust.contains_key(&CertificateAuthority::Etcd) && by_address.assets.binaries.is_empty());
    assert_eq!(ask(Role::Worker, "spare", 2).unwrap_err().code, Code::Conflict);

    let whole = ask(Role::Controller, "n9", 9).unwrap();
    assert_eq!((&whole.config.cluster, whole.trust.len()), (&spec.config.cluster, 5));
    let etcd = [Role::Controller, Role::Worker].map(|role| binary_named(role, &whole.assets, Sha256([0; 32])));
    assert_eq!(etcd, [Some("etcd".into()), None]);
}

#[test]
fn a_worker_gets_the_settings_that_it_needs_and_no_others() {
    let digest = "0".repeat(64);
    let needed = json!({
        "name": "east",
        "api": {"extraNames": ["k8s.test"]},
        "network": {"vxlan": {"mtu": 1400}},
        "components": {"kubelet": {"args": {"--v": ["2"]}}},
        "certificates": {"lifetime": "30d"},
        "registries": {"registry.test": {"username": "ada", "password": "needed"}},
        "host": {"files": {"/etc/all": {"content": "a"}}},
        "tools": {"install": {"jq": {"sha256": digest}}},
        "agent": {"metricsPort": 9000},
    });
    let mut whole = needed.clone();
    whole["components"]["kube-apiserver"] = json!({"env": {"A": "secret"}});
    whole["certificates"]["authorities"] = json!({"etcd": {"key": "secret"}});
    whole["host"]["files"]["/etc/controllers"] = json!({"content": "secret", "role": "controller"});
    whole["host"]["staticPods"] = json!({"kms": {"manifest": "secret", "role": "controller"}});
    whole["tools"]["install"]["jq"]["url"] = json!("https://secret.test/jq");
    whole["tools"]["install"]["etcdctl"] = json!({});
    whole["etcd"] = json!({"auxiliariesUntil": 3});
    whole["keys"] = json!({"encryption": "secret"});
    whole["assets"] = json!({"mirror": "https://secret.test"});
    whole["addons"] = json!({"shop": {"values": {"password": "secret"}}});
    whole["recycler"] = json!({"image": "secret"});
    let [needed, whole] = [needed, whole].map(|json| serde_json::from_value::<evenkeel_config::Cluster>(json).unwrap());
    assert_eq!(config_for(Role::Worker, &whole), needed);
    assert_eq!(config_for(Role::Controller, &whole), whole);
}

#[test]
fn rights_follow_the_role_and_the_phase() {
    let node_request =
        |node: &str, id: Option<&str>| NodeRequest { node: node.into(), id: id.map(Into::into), change: Change::Stay };
    let rights_of = |role, phase| {
        let member = member(2, role, phase);
        assert!(authorization::may_request(&member, &node_request("n2", Some(&member.id))).is_ok());
        let others = [node_request("n1", None), node_request("n2", Some("other"))]
            .map(|node_request| authorization::may_request(&member, &node_request).is_ok());
        assert_eq!(others, [authorization::require_serving_controller(&member).is_ok(); 2]);
        (authorization::is_controller(&member).is_ok(), others[0])
    };
    assert_eq!(rights_of(Role::Worker, Phase::Member), (false, false));
    assert_eq!(
        [Phase::Admitted, Phase::Member, Phase::Departing].map(|phase| rights_of(Role::Controller, phase)),
        [(true, false), (true, true), (false, false)]
    );
    let images =
        ["localhost/evenkeel/helper:1a", "busybox", "localhost/evenkeel/helper:", "localhost/evenkeel/helper:1/x"];
    let may_run = |image: &str| {
        let order = ProbeRequest { image: image.into(), pod_network: true };
        authorization::may_probe(&member(2, Role::Worker, Phase::Admitted), &order).is_ok()
    };
    assert_eq!(images.map(may_run), [true, false, false, false]);
}

#[test]
fn a_worker_gets_only_its_three_certificates_and_none_once_it_departs() {
    let secrets = Secrets::generate(0).unwrap();
    let public_key = secrets.service_account_verifiers().unwrap();
    let ask = |phase, certificate_spec: &str, key: &str| {
        let worker = member(2, Role::Worker, phase);
        let keys = [(certificate_spec.into(), key.into())].into();
        let signed = authorization::certificates(&worker, &keys, &secrets, Duration::from_hours(1), 9999);
        signed
            .map(|signed| signed[certificate_spec].starts_with("-----BEGIN CERTIFICATE"))
            .map_err(|refusal| refusal.code)
    };
    for certificate_spec in ["kubelet", "kubelet-server", "kube-proxy"] {
        assert_eq!(ask(Phase::Draining, certificate_spec, &public_key), Ok(true));
    }
    assert_eq!(ask(Phase::Member, "kube-apiserver", &public_key), Err(Code::Forbidden));
    assert_eq!(ask(Phase::Departing, "kubelet", &public_key), Err(Code::Forbidden));
    assert_eq!(ask(Phase::Member, "kubelet", "no key"), Err(Code::Invalid));
}

#[test]
fn certificates_wait_for_the_node_but_a_renewal_not_for_the_api_server() {
    let codes = |phase| {
        let worker = member(2, Role::Worker, phase);
        [Some(true), Some(false), None].map(|exists| authorization::has_node(&worker, exists).err().map(|no| no.code))
    };
    assert_eq!(codes(Phase::Admitted), [None, Some(Code::Conflict), Some(Code::Unavailable)]);
    assert_eq!(codes(Phase::Member), [None, Some(Code::Conflict), None]);
}

#[test]
fn a_controller_reads_no_status_once_it_departs() {
    let phases = [Phase::Admitted, Phase::Draining, Phase::Departing, Phase::Expelled];
    let controllers: Vec<_> =
        (1..).zip(phases).map(|(number, phase)| member(number, Role::Controller, phase)).collect();
    let membership_view = membership_of(controllers.clone()).view_of(&controllers[0]);
    assert_eq!(Vec::from_iter(membership_view.status_readers()), [controllers[0].key, controllers[1].key]);
}

#[test]
fn joins_wait_until_the_cluster_has_settled_on_a_generation() {
    let evenkeel_api::node_state::generations::Generation { config, request, assets, origins, .. } =
        running().generations.desired;
    let spec = Spec {
        config,
        request,
        assets,
        origins,
        given: BTreeMap::new(),
        replaced: Vec::new(),
        steps: Vec::new(),
        keys: None,
        made: None,
    };
    let ask = |last_good: Option<u64>, is_rolling| {
        let head = Head { id: "c".into(), epoch: 1, generation: 2, last_good, worked: Vec::new() };
        spec_for_joiners(&head, last_good.map(|_| spec.clone()), is_rolling)
    };
    assert_eq!(ask(Some(2), false), Ok(spec.clone()));
    assert!(ask(Some(2), true).unwrap_err().contains("a rollout"));
    assert!(ask(Some(1), true).unwrap_err().contains("a rollout"));
    assert!(ask(Some(1), false).unwrap_err().contains("being verified"));
    assert!(ask(None, false).unwrap_err().contains("first node"));
}

/// The node `nNUMBER`, with 2001:db8::NUMBER and the matching IPv6 subnet too.
fn dual_stack_member(number: u8, role: Role, phase: Phase) -> Member {
    let mut member = member(number, role, phase);
    member.identity.secondary_address = format!("2001:db8::{number}").parse().ok();
    member.secondary_pod_subnet = format!("fd00:244:0:{}::/64", number - 1).parse().ok();
    member
}

fn dual_stack_world() -> World {
    let mut world = World::new();
    world.config.cluster.network = cluster_with(DUAL_STACK).network;
    world.config.cluster.api.extra_names.push("2001:db8::100".into());
    world.membership = membership_of([dual_stack_member(1, Role::Controller, Phase::Member)]);
    world
}

#[test]
fn a_dual_stack_joiner_gets_a_free_subnet_of_each_family() {
    let mut world = dual_stack_world();
    world.node_objects.insert("stranger".into(), vec!["fd00:244:0:1::/64".parse().unwrap()]);
    let joiner = world.admit(&dual_stack_member(7, Role::Worker, Phase::Admitted)).unwrap();
    assert_eq!(json!(joiner.pod_subnets()), json!(["10.244.1.0/24", "fd00:244:0:2::/64"]));
}

#[test]
fn a_joiners_secondary_address_is_checked_as_its_first_is() {
    let mut world = dual_stack_world();
    for (address, words) in [
        ("2001:db8::1", "n1 already has the address"),
        ("2001:db8::100", "api.extraNames"),
        ("fd00:244::9", "range for pods"),
        ("fe80::2", "cannot be reached"),
        ("::ffff:192.0.2.1", "cannot be reached"),
        ("192.0.2.9", "is not an IPv6 address"),
        ("", "one address in each of the cluster's families"),
    ] {
        world.refuses(Role::Worker, |joiner| joiner.identity.secondary_address = address.parse().ok(), words);
    }
    let with_secondary = |joiner: &mut Member| joiner.identity.secondary_address = "2001:db8::2".parse().ok();
    World::new().refuses(Role::Worker, with_secondary, "one address in each of the cluster's families");
}

#[test]
fn two_nodes_can_swap_their_secondary_addresses_and_none_takes_anothers() {
    let mut world = dual_stack_world();
    let [one, other] = [2, 3].map(|number| dual_stack_member(number, Role::Worker, Phase::Member));
    world.membership.members.extend([&one, &other].map(|member| (member.id.clone(), member.clone())));
    let mut reports = |member: &Member, address: Option<_>, secondary_address| {
        let heartbeat = Heartbeat { address, secondary_address, ..Heartbeat::default() };
        sync(&mut world.membership, member.key, &heartbeat, &world.config).unwrap();
        world.membership.members[&member.id].identity.secondary_address
    };
    let [first, second] = [&one, &other].map(|member| member.identity.secondary_address);
    assert_eq!(reports(&one, None, None), first);
    assert_eq!(reports(&one, Some(one.identity.address), second), None);
    assert_eq!(reports(&other, Some(other.identity.address), first), first);
    assert_eq!(reports(&one, Some(one.identity.address), second), second);
}

#[test]
fn a_cluster_with_one_family_records_no_secondary_address() {
    let World { mut membership, config, .. } = World::new();
    let Member { id, key, identity, .. } = dual_stack_member(1, Role::Controller, Phase::Member);
    let Identity { address, secondary_address, .. } = identity;
    let heartbeat = Heartbeat { address: Some(address), secondary_address, ..Heartbeat::default() };
    sync(&mut membership, key, &heartbeat, &config).unwrap();
    assert_eq!(membership.members[&id].identity.secondary_address, None);
}

#[test]
fn an_adopted_subnet_replaces_only_that_of_its_family() {
    let World { mut membership, config, .. } = dual_stack_world();
    let id = member(1, Role::Controller, Phase::Member).id;
    let ranges = Ranges::of(&config.cluster.network).unwrap();
    adopt_subnets(&mut membership, &id, &["fd00:244:0:9::/64".parse().unwrap()], &ranges).unwrap();
    assert_eq!(json!(membership.members[&id].pod_subnets()), json!(["10.244.0.0/24", "fd00:244:0:9::/64"]));
}
