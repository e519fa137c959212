use evenkeel_api::{
    inspection::{Backups, CertificateInfo, Contact, Dates, DiskTest, PathTest, PortTest, TunnelTest},
    membership::{ControlPlane, Endpoints, Role},
};
use evenkeel_config::{Addon, COREDNS, Cluster, Sha256};
use serde_json::{Value, json};

use super::*;

fn node(name: &str, examination: Examination) -> ExaminedNode {
    ExaminedNode { name: name.into(), answered_ms: examination.clock_ms, examination: Ok(examination) }
}

fn judged(nodes: &[ExaminedNode]) -> Vec<String> {
    let symptoms = judge(&DoctorInput { nodes, preflight: &[], is_node: false, etcd: &[] });
    symptoms.iter().map(|Symptom { severity, topic, node, .. }| format!("{severity} {topic} {node}")).collect()
}

fn path(to: &str, [node_api, kubelet]: [bool; 2], tunnel: Option<(Option<u32>, bool)>) -> PathTest {
    let endpoint = |(port, is_open)| PortTest { of: "it".into(), port, is_open };
    let tunnel = tunnel.map(|(largest_answered, host_answers)| TunnelTest {
        port: 8472,
        mtu: 1450,
        largest_answered,
        host_answers,
    });
    PathTest { to: to.into(), endpoints: [(6442, node_api), (10250, kubelet)].map(endpoint).into(), tunnel }
}

fn with(path: PathTest) -> Examination {
    Examination { paths: vec![path], ..Examination::default() }
}

#[test]
fn a_closed_port_is_blocked_only_if_its_own_host_reaches_it() {
    let n1 = node("n1", with(path("n2", [true, false], None)));
    let n2 = |kubelet| node("n2", with(path("n2", [true, kubelet], None)));
    assert_eq!(judged(&[n1.clone(), n2(true)]), ["failure port n1"]);
    assert_eq!(judged(&[n1, n2(false)]), [""; 0]);
}

#[test]
fn a_host_that_is_off_is_named_once() {
    let n1 = node("n1", with(path("n2", [false; 2], Some((None, false)))));
    let off = ExaminedNode { name: "n2".into(), answered_ms: 0, examination: Err("no answer".into()) };
    assert_eq!(judged(&[n1.clone(), off]), ["failure agent n2"]);
    assert_eq!(judged(&[n1]), ["failure port n1"]);
}

#[test]
fn a_tunnel_is_judged_by_its_largest_ping_if_pings_pass_at_all() {
    let of = |largest, host| judged(&[node("n1", with(path("n2", [true; 2], Some((largest, host)))))]).concat();
    assert_eq!([of(Some(1450), false), of(Some(1200), true)], ["", "failure mtu n1"]);
    assert_eq!([of(None, true), of(None, false)], ["failure port n1", "warning port n1"]);
}

#[test]
fn disks_and_clocks_go_from_a_warning_to_a_failure() {
    let disk = |free_mib: u64, sync_ms| {
        let disk = DiskTest { free_bytes: free_mib << 20, total_bytes: 1 << 40, sync_ms, ..DiskTest::default() };
        judged(&[node("n1", Examination { disks: vec![disk], ..Examination::default() })]).concat()
    };
    assert_eq!([disk(5000, Some(19.0)), disk(5000, Some(21.0))], ["", "warning disk n1"]);
    assert_eq!([disk(4000, None), disk(2000, None)], ["warning disk n1", "failure disk n1"]);
    let clock = |answered_ms| judged(&[ExaminedNode { answered_ms, ..node("n1", Examination::default()) }]).concat();
    assert_eq!([1999, -2001, i64::MIN].map(clock), ["", "warning clock n1", "failure clock n1"]);
}

#[test]
fn a_certificate_is_late_halfway_from_its_renewal_to_its_end_and_backups_after_two_intervals() {
    let name = String::new();
    let subject = String::new();
    let expires_at = 3000;
    let renews_at = Some(2000);
    let certificate = CertificateInfo { name, subject, ca: None, expires_at, renews_at, warned_of_after: None };
    let dates =
        Dates { certificates: vec![certificate], backups: Some(Backups { every: 1000, newest: Some(900), since: 0 }) };
    let at = |now: i64| {
        judged(&[node("n", Examination { clock_ms: now * 1000, dates: dates.clone(), ..Examination::default() })])
    };
    assert_eq!([at(2500).concat(), at(2501).concat()], ["", "warning certificate n"]);
    assert_eq!(at(3001), ["failure certificate n", "warning backup n"]);
}

#[test]
fn a_quorum_takes_more_than_half() {
    let of = |health: &[bool]| {
        let name = String::new();
        let id = String::new();
        let member = EtcdMemberInfo { name, id, voter: true, leader: false, healthy: true };
        let etcd: Vec<_> = health.iter().map(|&healthy| EtcdMemberInfo { healthy, ..member.clone() }).collect();
        let nodes = &[node("n1", Examination::default())];
        judge(&DoctorInput { nodes, preflight: &[], is_node: false, etcd: &etcd })
            .first()
            .map(|symptom| symptom.severity)
    };
    assert_eq!([of(&[]), of(&[true])], [None, None]);
    assert_eq!([of(&[true, true, false]), of(&[true, false])], [Some(Severity::Warning), Some(Severity::Failure)]);
}

#[test]
fn a_node_tries_a_bounded_number_of_workers_and_every_controller() {
    let at = ([192, 0, 2, 1], 1).into();
    let contact = |number: u8| Contact {
        name: number.to_string(),
        role: if number == 10 { Role::Controller } else { Role::Worker },
        key: Sha256([0; 32]),
        endpoints: Endpoints { node_api: at, kubelet: at, control_plane: None },
        pod_subnet: None,
    };
    let all: Vec<_> = (0..20).map(contact).collect();
    let names = |is_asking| Vec::from_iter(peers_of("17", &all, is_asking).into_iter().map(|peer| peer.name));
    assert_eq!((names(false).join(" "), names(true).len()), ("17 18 19 0 1 2 3 4 5 10".into(), 20));
}

#[test]
fn a_ca_is_warned_of_by_the_host_that_asks_and_fails_on_any() {
    let name = String::new();
    let subject = String::new();
    let warned_of_after = Some(2000);
    let own = CertificateInfo { name, subject, ca: None, expires_at: 3000, renews_at: None, warned_of_after };
    let sent: CertificateInfo = serde_json::from_value(json!(own)).unwrap();
    let at = |certificate: &CertificateInfo, now| services::expiry(certificate, now).map(|sign| sign.0);
    assert_eq!([at(&own, 2000), at(&own, 2001)], [None, Some(Severity::Warning)]);
    assert_eq!([at(&sent, 2001), at(&sent, 3001)], [None, Some(Severity::Failure)]);
}

#[test]
fn a_worker_tries_only_the_apis_of_controllers() {
    let at = |port: u16| std::net::SocketAddr::from(([192, 0, 2, 1], port));
    let ports = |role, control_plane, is_itself| {
        let endpoints = Endpoints { node_api: at(1), kubelet: at(2), control_plane };
        let peer = Contact { name: String::new(), role, key: Sha256([0; 32]), endpoints, pod_subnet: None };
        Vec::from_iter(super::paths::endpoints(role, &peer, is_itself).into_iter().map(|(_, at)| at.port()))
    };
    let plane = Some(ControlPlane { api: at(3), etcd: at(4), etcd_peer: at(5) });
    assert_eq!(ports(Role::Worker, plane, false), [1, 3]);
    assert_eq!(ports(Role::Controller, plane, false), [1, 2, 3, 4, 5]);
    assert_eq!(ports(Role::Controller, None, false), [1, 2]);
    assert_eq!(ports(Role::Worker, None, true), [1, 2]);
    assert!(ports(Role::Worker, None, false).is_empty());
}

#[test]
fn only_upstreams_that_take_plain_dns_are_tried() {
    let named = |upstreams: Value| {
        let values = [("upstreams".to_owned(), upstreams)].into_iter().collect();
        let addons = [(COREDNS.to_owned(), Addon { values, ..Addon::default() })].into();
        let found = named_resolvers(&Cluster { addons, ..Cluster::default() });
        found.map(|found| Vec::from_iter(found.iter().map(ToString::to_string)).join(" "))
    };
    assert_eq!(named(json!([])), None);
    let mixed = json!(["192.0.2.1", "192.0.2.2:5353", "tls://192.0.2.3"]);
    assert_eq!(named(mixed).unwrap(), "192.0.2.1:53 192.0.2.2:5353");
}

#[test]
fn a_loop_is_quoted_without_its_link() {
    assert_eq!(loop_in("[FATAL] plugin/loop: Loop detected, see the manual\nmore").unwrap(), "Loop detected");
    assert_eq!(loop_in("[INFO] all is well"), None);
}
