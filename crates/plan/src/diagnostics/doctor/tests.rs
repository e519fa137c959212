use std::net::IpAddr;

use evenkeel_api::{
    addons::State,
    inspection::{
        Backups, CertificateInfo, Contact, Dates, DiskTest, DnsAnswer, LookupTest, PathTest, PodRoute, PortTest,
        TunnelTest,
    },
    membership::{ControlPlane, Endpoints, Role},
    status::{ComponentState, ConditionState, ConditionStatus, Status},
};
use evenkeel_config::{Addon, COREDNS, Cluster, Component, IpFamily, Sha256};
use serde_json::{Value, json};

use super::*;
use crate::{network::routing::Lookup, node::status::tests::healthy};

fn node(name: &str, examination: Examination) -> ExaminedNode {
    ExaminedNode { name: name.into(), answered_ms: examination.clock_ms, examination: Ok(examination) }
}

fn judged(nodes: &[ExaminedNode]) -> Vec<String> {
    let symptoms = judge(&DoctorInput { nodes, ..DoctorInput::default() });
    symptoms.iter().map(|Symptom { severity, topic, node, .. }| format!("{severity} {topic} {node}")).collect()
}

fn path(to: &str, [node_api, kubelet]: [bool; 2], tunnel: Option<(Option<u32>, bool)>) -> PathTest {
    let endpoint = |(port, is_open)| PortTest { of: "it".into(), port, is_open };
    let tunnel = tunnel.map(|(largest_answered, host_answers)| TunnelTest {
        family: IpFamily::V4,
        port: 8472,
        mtu: 1450,
        largest_answered,
        host_answers,
        route: None,
    });
    PathTest {
        to: to.into(),
        endpoints: [(6442, node_api), (10250, kubelet)].map(endpoint).into(),
        tunnel,
        secondary_tunnel: None,
    }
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
    let at = |name, answered_ms| ExaminedNode { answered_ms, ..node(name, Examination::default()) };
    let clock = |answered_ms| judged(&[at("n1", 0), at("n2", answered_ms)]).concat();
    assert_eq!([1999, -2001, i64::MIN].map(clock), ["", "warning clock n2", "failure clock n2"]);
    assert_eq!(judged(&[at("n1", 0), at("n2", 900_000), at("n3", 900_100)]), ["failure clock n1"]);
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
        judge(&DoctorInput { nodes, etcd: &etcd, ..DoctorInput::default() }).first().map(|symptom| symptom.severity)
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
        secondary_pod_subnet: None,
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
    let at = |certificate: &CertificateInfo, now| services::expiry(certificate, now).map(|sign| sign.severity);
    assert_eq!([at(&own, 2000), at(&own, 2001)], [None, Some(Severity::Warning)]);
    assert_eq!([at(&sent, 2001), at(&sent, 3001)], [None, Some(Severity::Failure)]);
}

#[test]
fn a_worker_tries_only_the_apis_of_controllers() {
    let at = |port: u16| std::net::SocketAddr::from(([192, 0, 2, 1], port));
    let ports = |role, control_plane, is_itself| {
        let endpoints = Endpoints { node_api: at(1), kubelet: at(2), control_plane };
        let peer = Contact {
            name: String::new(),
            role,
            key: Sha256([0; 32]),
            endpoints,
            pod_subnet: None,
            secondary_pod_subnet: None,
        };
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

fn with_status(name: &str, change: impl FnOnce(&mut Status)) -> ExaminedNode {
    let mut status = healthy();
    change(&mut status);
    node(name, Examination { status: Some(status), ..Examination::default() })
}

fn fail(status: &mut Status, name: &str, stage: Option<&str>, reason: &str) {
    status.healthy &= stage.is_none();
    status.conditions.push(ConditionStatus {
        name: name.into(),
        stage: stage.map(String::from),
        state: ConditionState::Retrying,
        reason: Some(reason.into()),
        hint: None,
        kind: None,
    });
}

fn set_state(status: &mut Status, name: Component, state: ComponentState) {
    status.healthy = false;
    let component = status.components.iter_mut().find(|component| component.name == name).unwrap();
    component.state = state;
    component.healthy = false;
}

fn silent(name: &str) -> ExaminedNode {
    ExaminedNode { name: name.into(), answered_ms: 0, examination: Err("no answer".into()) }
}

#[test]
fn a_failed_add_on_is_one_failure_for_all_controllers_and_its_dependents() {
    let controller = |name| {
        with_status(name, |status| {
            status.addons.insert("db".into(), State::Failed.because("no such chart"));
            status.addons.insert("shop".into(), State::Waiting.because("for db"));
            fail(status, "addon/db", None, "no such chart");
        })
    };
    assert_eq!(judged(&["n1", "n2", "n3"].map(controller)), ["failure addon n1"]);
}

#[test]
fn a_failing_disk_explains_its_own_node_and_no_other() {
    let n1 = with_status("n1", |status| set_state(status, Component::KubeProxy, ComponentState::Backoff));
    let n2 = with_status("n2", |status| {
        fail(status, "disks", Some("core"), "the disk of /var is read-only");
        fail(status, "files", Some("core"), "cannot write");
        set_state(status, Component::Containerd, ComponentState::Backoff);
        set_state(status, Component::Kubelet, ComponentState::Waiting);
    });
    let nodes = &[n1, n2];
    assert_eq!(judged(nodes), ["failure disk n2", "failure component n1"]);
    assert_eq!(judge(&DoctorInput { nodes, ..DoctorInput::default() })[0].effects.len(), 3);
}

#[test]
fn a_stopped_api_server_explains_its_dependents_and_the_workers() {
    let n1 = with_status("n1", |status| {
        set_state(status, Component::KubeApiserver, ComponentState::Stopped);
        set_state(status, Component::KubeScheduler, ComponentState::Backoff);
    });
    let n2 = with_status("n2", |status| fail(status, "node", Some("core"), "connection refused"));
    assert_eq!(judged(&[n1, n2]), ["failure component n1"]);
}

#[test]
fn a_dead_worker_does_not_hide_a_fault_of_another_nodes_pod_network() {
    let probing = |reason| with_status("n1", |status| fail(status, "network-probe", Some("add-ons"), reason));
    assert_eq!(judged(&[probing("pods cannot reach pods on n2"), silent("n2")]), ["failure agent n2"]);
    let both = judged(&[probing("pods get no answer from cluster DNS"), silent("n2")]);
    assert_eq!(both, ["failure network n1", "failure agent n2"]);
}

#[test]
fn a_host_that_hears_from_no_other_is_one_failure() {
    assert_eq!(judged(&[with_status("n1", |_| ()), silent("n2"), silent("n3")]), ["failure agent n1"]);
}

#[test]
fn a_lost_tunnel_is_named_once_and_a_diverted_route_instead_of_its_port() {
    let lost = |to, route| {
        let mut path = path(to, [true; 2], Some((None, true)));
        path.tunnel.as_mut().unwrap().route = Some(route);
        with(path)
    };
    let of = |route| judged(&[node("n1", lost("n2", PodRoute::Tunnel)), node("n2", lost("n1", route))]);
    assert_eq!(of(PodRoute::Tunnel), ["failure port n1"]);
    assert_eq!(of(PodRoute::Diverted("table 52".into())), ["failure network n2"]);
}

#[test]
fn both_lookups_of_a_tunnelled_packet_are_judged() {
    let by = |interface: &str, table| {
        (IpAddr::from([192, 0, 2, 1]), Some(Lookup { interface: interface.into(), table, source: None }))
    };
    let diverted = PodRoute::Diverted("routing table 52 sends packets for 192.0.2.1 out of vpn".into());
    assert_eq!(pod_route("vx", false, by("vx", 254), by("eth0", 254)), PodRoute::Tunnel);
    assert_eq!(pod_route("vx", true, by("eth0", 254), by("eth0", 254)), PodRoute::Direct);
    assert_eq!(pod_route("vx", false, by("eth0", 254), by("eth0", 254)), PodRoute::Missing);
    assert_eq!(pod_route("vx", false, by("vpn", 52), by("eth0", 254)), diverted);
    assert_eq!(pod_route("vx", false, by("vx", 254), by("vpn", 52)), diverted);
}

#[test]
fn pods_answers_are_judged_by_the_hosts() {
    use DnsAnswer::*;
    let at = |first: u8, last: u8| Addresses(vec![IpAddr::from([first, 0, 0, last])]);
    let of = |of_host, of_pod, search_domain: Option<&str>| {
        let lookup =
            LookupTest { name: "a.test".into(), of_host, of_pod, search_domain: search_domain.map(String::from) };
        let examination = Examination { lookups: vec![lookup], ..Examination::default() };
        judged(&[node("n1", examination.clone()), node("n2", examination)]).concat()
    };
    for (of_host, of_pod) in
        [(at(10, 1), at(10, 1)), (at(1, 1), at(1, 2)), (NoAddress, NoAddress), (ServerFailure, Silent)]
    {
        assert_eq!(of(of_host, of_pod, None), "");
    }
    assert_eq!(of(at(10, 1), at(10, 2), None), "warning dns n1");
    assert_eq!(of(at(1, 1), at(1, 2), Some("wild.test")), "failure dns n1");
    for (of_host, of_pod) in [(at(10, 1), NoAddress), (at(10, 1), Silent), (NoAddress, ServerFailure)] {
        assert_eq!(of(of_host, of_pod, None), "failure dns n1");
    }
}

#[test]
fn silent_cluster_dns_is_a_failure_before_the_nodes_probe_says_so_and_no_second_one_after() {
    let mut status = healthy();
    let of = |status: &Status| {
        let cluster_dns = Some(DnsAnswer::Silent);
        judged(&[node("n1", Examination { cluster_dns, status: Some(status.clone()), ..Examination::default() })])
    };
    assert_eq!(of(&status), ["failure dns n1"]);
    fail(&mut status, "network-probe", Some("add-ons"), "pods get no answer from cluster DNS");
    assert_eq!(of(&status), ["failure network n1"]);
}

#[test]
fn a_stuck_pod_explains_no_other_fault_and_one_with_a_finalizer_is_a_warning() {
    let n1 = with_status("n1", |status| {
        fail(status, "pods", Some("core"), "the pod a/b is stuck in Terminating");
        fail(status, "overlay", Some("core"), "no device");
        status.warnings.push("the pod a/c waits for the finalizer a.test/hold".into());
    });
    assert_eq!(judged(&[n1]), ["failure component n1", "failure pod n1", "warning pod n1"]);
}

#[test]
fn a_second_family_is_judged_while_the_first_passes() {
    let of = |primary, largest_answered, route| {
        let mut path = path("n2", [true; 2], Some((primary, true)));
        let first = path.tunnel.clone().unwrap();
        path.secondary_tunnel =
            Some(TunnelTest { family: IpFamily::V6, largest_answered, route: Some(route), ..first });
        judged(&[node("n1", with(path))]).concat()
    };
    assert_eq!(of(Some(1450), Some(1450), PodRoute::Tunnel), "");
    assert_eq!(of(Some(1450), None, PodRoute::Tunnel), "warning network n1");
    assert_eq!(of(Some(1450), None, PodRoute::Missing), "failure network n1");
    assert_eq!(of(None, None, PodRoute::Tunnel), "failure port n1");
}

#[test]
fn the_mtu_that_is_advised_allows_for_the_underlays_family() {
    let advice = |family| {
        let mut path = path("n2", [true; 2], Some((Some(1300), true)));
        path.tunnel.as_mut().unwrap().family = family;
        judge(&DoctorInput { nodes: &[node("n1", with(path))], ..DoctorInput::default() }).remove(0).fix
    };
    assert!(advice(IpFamily::V4).ends_with("1350") && advice(IpFamily::V6).ends_with("1370"));
}

#[test]
fn a_policy_that_cuts_coredns_off_is_named_and_the_network_is_not_blamed() {
    let names = || vec!["kube-system/deny-all".to_owned()];
    let of = |dns_policies, cluster_dns| {
        let of_host = DnsAnswer::Addresses(vec![[192, 0, 2, 1].into()]);
        let lookup = LookupTest { name: "a.test".into(), of_host, of_pod: DnsAnswer::Silent, search_domain: None };
        let status = Some(Status { dns_policies, ..healthy() });
        let found = Examination { status, cluster_dns, lookups: vec![lookup], ..Examination::default() };
        let nodes = &[node("n1", found.clone()), node("n2", found)];
        let symptoms = judge(&DoctorInput { nodes, ..DoctorInput::default() });
        Vec::from_iter(symptoms.iter().map(|symptom| format!("{}: {}", symptom.severity, symptom.cause)))
    };
    let silent = || Some(DnsAnswer::Silent);
    assert_eq!(
        of(DnsPolicies { ingress: names(), admits_none: true, egress: names() }, silent()),
        ["warning: no pod can reach CoreDNS, because of the NetworkPolicy kube-system/deny-all"]
    );
    assert_eq!(of(DnsPolicies { ingress: names(), ..DnsPolicies::default() }, silent()), [""; 0]);
    assert_eq!(
        of(DnsPolicies { egress: names(), ..DnsPolicies::default() }, None),
        [
            "warning: for a.test, pods get no answer, and CoreDNS's egress is limited by the NetworkPolicy kube-system/deny-all"
        ]
    );
}

#[test]
fn a_full_disk_explains_only_a_condition_of_that_kind() {
    let of = |kind| {
        let mut n1 = with_status("n1", |status| {
            fail(status, "disks", Some("core"), "in any words");
            status.conditions.last_mut().unwrap().kind = Some(kind);
        });
        n1.examination.as_mut().unwrap().disks = vec![DiskTest { total_bytes: 1 << 40, ..DiskTest::default() }];
        judged(&[n1]).len()
    };
    assert_eq!([FaultKind::DiskFull, FaultKind::NoInodes].map(of), [1, 2]);
}
