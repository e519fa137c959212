//! The Kubernetes objects and chart values that evenkeel applies.

use std::{collections::BTreeMap, fmt::Write};

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState, Sockets},
    membership::{Endpoints, Maintenance, Member, Membership, Phase, Profile, Role},
};
use evenkeel_config::{COREDNS, Component, LOCAL_STORAGE, Sha256};
use evenkeel_plan::{
    addons::built_in,
    kubernetes::objects::{self, datastores, policy},
};
use insta::assert_snapshot;
use serde_json::Value;

use crate::fixtures::{DEFAULTS, FEATURES, control_plane, identity, load, socket};

fn controller(node: u8, phase: Phase) -> Member {
    let endpoints = Endpoints {
        node_api: socket(node, 6442),
        kubelet: socket(node, 10250),
        control_plane: Some(control_plane(node)),
    };
    let resolvers = vec![[192, 0, 2, 53].into()];
    Member {
        id: format!("id-{node}"),
        identity: identity(node),
        role: Role::Controller,
        key: Sha256([node; 32]),
        phase,
        pod_subnet: format!("10.244.{node}.0/24").parse().unwrap(),
        secondary_pod_subnet: None,
        profile: Profile { endpoints, labels: BTreeMap::new(), taints: Vec::new(), resolvers },
        admitted_at: node.into(),
        token: None,
        added_member: None,
        etcd_members: BTreeMap::new(),
        maintenance: Maintenance::Off,
        waiting: None,
        has_lost_address: false,
        is_behind: false,
        rollout_progress: Default::default(),
    }
}

fn membership(members: Vec<Member>) -> Membership {
    let mut membership = Membership::default();
    for member in members {
        membership.members.insert(member.id.clone(), member);
    }
    membership
}

fn show(objects: &[Value]) -> String {
    let mut text = String::new();
    for object in objects {
        writeln!(text, "{object:#}").unwrap();
    }
    text
}

#[test]
fn rbac() {
    assert_snapshot!(show(&objects::all()));
}

#[test]
fn probe_job() {
    let job = objects::probe("n1", "example.com/helper:1", "kubernetes.default.svc.cluster.local", false);
    assert_snapshot!(show(&[job]));
}

#[test]
fn policy_for_removed_nodes() {
    let members = membership(vec![controller(1, Phase::Member), controller(2, Phase::Expelled)]);
    assert_snapshot!(show(&policy::wanted(&members).unwrap()));
}

#[test]
fn datastore_service() {
    let cluster = load(FEATURES).config.cluster;
    let name = *cluster.etcd.datastores.keys().find(|name| name.to_string() == "calico").unwrap();
    let sockets = Sockets { client: socket(1, 6666), peer: socket(1, 6667) };
    let mut member = controller(1, Phase::Member);
    member
        .etcd_members
        .insert(Component::Datastore(name), EtcdMember::new(sockets, EtcdMemberState::Voting { id: "a1".into() }));
    let service = datastores::service(&membership(vec![member]), &cluster, name).unwrap();
    assert_snapshot!(show(&service));
}

#[test]
fn built_in_chart_values() {
    let mut text = String::new();
    for (case, yaml) in [("defaults", DEFAULTS), ("most features", FEATURES)] {
        let config = load(yaml).config;
        let mut member = controller(1, Phase::Member);
        if let Some(node) = config.nodes.first() {
            member.profile.taints = node.taints.clone();
        }
        let members = membership(vec![member]);
        for name in [COREDNS, LOCAL_STORAGE] {
            let given = config.cluster.addons.get(name).cloned().unwrap_or_default();
            let addon = built_in::complete(name, &given, &members, &config.cluster, "example.com/coredns:1").unwrap();
            writeln!(text, "## {name} in {}, {case}", addon.namespace.unwrap()).unwrap();
            writeln!(text, "{:#}\n", Value::Object(addon.values)).unwrap();
        }
    }
    assert_snapshot!(text);
}
