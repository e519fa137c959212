//! `doctor`'s symptoms, the page of `status --watch`, and the metrics.

use std::fmt::Write;

use evenkeel_api::{
    addons,
    diagnosis::Diagnosis,
    etcd::{Cause, Rebuild},
    inspection::{
        Backups, CertificateInfo, Dates, DiskTest, Examination, PathTest, PortTest, ResolverTest, TunnelTest,
    },
    membership::Role,
    node_api::EtcdMemberInfo,
    rollout::{
        self,
        view::{NodeProgress, NodeRolloutInfo, RolloutInfo, View},
    },
    status::{Agent, ComponentState, ComponentStatus, MemberStatus, Stage, StageState, Status},
};
use evenkeel_config::Component;
use evenkeel_plan::diagnostics::{
    dashboard::{self, DashboardData, Row},
    doctor::{self, DoctorInput, ExaminedNode},
    metrics,
};
use insta::assert_snapshot;

use crate::fixtures::identity;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const NOW: i64 = 1_800_000_000;

fn running(name: Component) -> ComponentStatus {
    ComponentStatus { name, state: ComponentState::Running, healthy: true, pid: Some(100), restarts: 0, reason: None }
}

fn healthy_status() -> Status {
    Status {
        healthy: true,
        node: identity(1),
        role: Role::Controller,
        agent: Agent { pid: 1, version: "1.2.3".into(), node_api: 1, repairs: [("file".into(), 3)].into() },
        generation: 4,
        serial: 0,
        renewing: false,
        changing: false,
        rejected: None,
        kubernetes: Some("1.34.3".into()),
        api: None,
        images: None,
        awaits_cni: false,
        dns_policies: Default::default(),
        verifying: None,
        stages: vec![Stage { name: "core".into(), state: StageState::Done, reason: None }],
        conditions: Vec::new(),
        components: vec![running(Component::Etcd), running(Component::KubeApiserver), running(Component::Kubelet)],
        etcd: Vec::new(),
        addons: [("coredns".into(), addons::State::Ready.into())].into(),
        warnings: Vec::new(),
    }
}

fn unhealthy_status() -> Status {
    let mut status = healthy_status();
    status.healthy = false;
    status.components[2] = ComponentStatus {
        state: ComponentState::Backoff,
        healthy: false,
        restarts: 5,
        reason: Some("kubelet exited (status 1)".into()),
        ..running(Component::Kubelet)
    };
    status.stages.push(Stage { name: "network".into(), state: StageState::Pending, reason: None });
    status.etcd.push(MemberStatus {
        name: Component::Etcd,
        condition: "healthy".into(),
        advice: None,
        rebuilds: vec![Rebuild { at: NOW - DAY, cause: Cause::Damaged, member: "a1".into() }],
        set_aside: Vec::new(),
    });
    status.addons.insert("shop".into(), addons::State::Failed.because("its chart is missing"));
    status.warnings.push("the disk is slow".into());
    status
}

fn dates(certificate_expiry: i64, newest_backup: i64) -> Dates {
    let ca = CertificateInfo {
        name: "ca".into(),
        subject: "kubernetes".into(),
        ca: None,
        expires_at: NOW + 3000 * DAY,
        renews_at: None,
        warned_of_after: Some(NOW + 2000 * DAY),
    };
    let kubelet = CertificateInfo {
        name: "kubelet".into(),
        subject: "system:node:n1".into(),
        ca: Some(evenkeel_pki::CertificateAuthority::Kubernetes),
        expires_at: certificate_expiry,
        renews_at: Some(certificate_expiry - 120 * DAY),
        warned_of_after: None,
    };
    let backups = Backups { every: 6 * HOUR, newest: Some(newest_backup), since: NOW - 100 * DAY };
    Dates { certificates: vec![ca, kubelet], backups: Some(backups) }
}

fn healthy_etcd() -> Vec<EtcdMemberInfo> {
    let mut members = Vec::new();
    for node in 1..=3 {
        let name = identity(node).name;
        members.push(EtcdMemberInfo { name, id: format!("a{node}"), voter: true, leader: node == 1, healthy: true });
    }
    members
}

fn healthy_picture() -> DashboardData {
    let mut nodes = Vec::new();
    for node in 1..=4 {
        let role = if node <= 3 { Role::Controller } else { Role::Worker };
        nodes.push(Row::of(&identity(node).name, role, Ok(&healthy_status())));
    }
    DashboardData {
        nodes,
        etcd: healthy_etcd(),
        rollout: Some(View { generation: 4, rollout: None, nodes: Vec::new() }),
        dates: Some(dates(NOW + 300 * DAY, NOW - HOUR)),
        ..DashboardData::default()
    }
}

#[test]
fn watch_page_of_a_healthy_cluster() {
    assert_snapshot!(dashboard::draw(Some(&healthy_status()), &healthy_picture(), NOW, 80, 40));
}

#[test]
fn watch_page_during_a_halted_rollout() {
    let rollout = RolloutInfo {
        id: "a".into(),
        from: 4,
        to: 5,
        state: rollout::State::Halted,
        paused: false,
        phases: Vec::new(),
        phase: 0,
        backup: None,
        waiting: None,
        failure: Some(Diagnosis::new("etcd does not start on n3")),
    };
    let mut nodes = Vec::new();
    for (name, state) in [("n1", NodeProgress::Done), ("n2", NodeProgress::Ready), ("n3", NodeProgress::Failed)] {
        nodes.push(NodeRolloutInfo {
            name: name.into(),
            role: Role::Controller,
            generation: None,
            state,
            reason: None,
        });
    }
    let mut picture = healthy_picture();
    picture.rollout = Some(View { generation: 4, rollout: Some(rollout), nodes });
    picture.nodes[2].fault = Some("it does not answer".into());
    picture.etcd[2].healthy = false;
    picture.dates = Some(dates(NOW + DAY, NOW - 13 * HOUR));
    assert_snapshot!(dashboard::draw(Some(&unhealthy_status()), &picture, NOW, 80, 40));
}

#[test]
fn metrics_page() {
    assert_snapshot!(metrics::page(
        &unhealthy_status(),
        &dates(NOW + 300 * DAY, NOW - HOUR),
        &metrics::Drops::default()
    ));
}

fn path_to_n2(is_kubelet_open: bool, largest_ping: u32) -> PathTest {
    let node_api = PortTest { of: "the node API".into(), port: 6442, is_open: true };
    let kubelet = PortTest { of: "the kubelet".into(), port: 10250, is_open: is_kubelet_open };
    let tunnel = TunnelTest {
        family: evenkeel_config::IpFamily::V4,
        port: 8472,
        mtu: 1450,
        largest_answered: Some(largest_ping),
        host_answers: true,
        route: None,
    };
    PathTest { to: "n2".into(), endpoints: vec![node_api, kubelet], tunnel: Some(tunnel), secondary_tunnel: None }
}

#[test]
fn doctor_symptoms() {
    let now_ms = NOW * 1000;
    let disk = DiskTest {
        directory: "/var/lib/evenkeel".into(),
        free_bytes: 1 << 30,
        total_bytes: 40 << 30,
        sync_ms: Some(45.0),
        ..DiskTest::default()
    };
    let first = Examination {
        clock_ms: now_ms,
        status: Some(unhealthy_status()),
        dates: dates(NOW + DAY, NOW - 13 * HOUR),
        disks: vec![disk],
        resolvers: vec![ResolverTest { address: "192.0.2.53:53".parse().unwrap(), answers: false }],
        paths: vec![path_to_n2(false, 1200)],
        ..Examination::default()
    };
    let second = Examination { clock_ms: now_ms + 5000, paths: vec![path_to_n2(true, 1450)], ..Examination::default() };
    let nodes = [
        ExaminedNode { name: "n1".into(), answered_ms: now_ms, examination: Ok(first) },
        ExaminedNode { name: "n2".into(), answered_ms: now_ms, examination: Ok(second) },
        ExaminedNode { name: "n3".into(), answered_ms: now_ms, examination: Err("it does not answer".into()) },
    ];
    let mut etcd = healthy_etcd();
    etcd[2].healthy = false;

    let mut text = String::new();
    for symptom in doctor::judge(&DoctorInput { nodes: &nodes, is_node: true, etcd: &etcd, ..DoctorInput::default() }) {
        writeln!(text, "{} ({}) on {}: {}", symptom.severity, symptom.topic, symptom.node, symptom.cause).unwrap();
        writeln!(text, "  fix: {}", symptom.fix).unwrap();
        for effect in symptom.effects {
            writeln!(text, "  also on {effect}").unwrap();
        }
    }
    assert_snapshot!(text);
}
