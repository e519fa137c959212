use evenkeel_api::membership::ControlPlane;
use serde_json::json;

use super::*;
use crate::network::peers::tests::announcement_of;

fn at(host: u8, port: u16) -> SocketAddr {
    ([192, 0, 2, host], port).into()
}

/// Of the host 192.0.2.1, which is a controller if it has any etcd member.
pub(super) fn ports(cluster: &Cluster, members: &[(&str, u16)]) -> Option<ServedPorts> {
    let plane = ControlPlane { api: at(1, 6443), etcd: at(1, 2379), etcd_peer: at(1, 2380) };
    let control_plane = (!members.is_empty()).then_some(plane);
    let endpoints = Endpoints { node_api: at(1, 6442), kubelet: at(1, 10250), control_plane };
    let member =
        |(name, port): &(&str, u16)| (name.parse().unwrap(), Sockets { client: at(1, *port), peer: at(1, port + 1) });
    let mut identity = Identity::new("n1", at(1, 0).ip());
    let mut pods = vec!["10.244.0.0/16".parse().unwrap()];
    if let Some(range) = IpFamily::V6.first_range(&cluster.network.pod_cidrs) {
        identity.secondary_address = "2001:db8::1".parse().ok();
        pods.push(range);
    }
    ServedPorts::of(cluster, &identity, &pods, &endpoints, &members.iter().map(member).collect())
}

pub(super) fn dual_stack() -> Cluster {
    let mut cluster = Cluster::default();
    cluster.network.pod_cidrs = ["10.244.0.0/16", "fd00:244::/56"].map(|range| range.parse().unwrap()).into();
    cluster
}

pub(super) fn controllers(hosts: &[u8]) -> BTreeSet<IpAddr> {
    hosts.iter().map(|host| at(*host, 0).ip()).collect()
}

pub(super) fn nodes(hosts: &[u8]) -> Announcements {
    let node = |host| {
        let addresses = [format!("192.0.2.{host}"), format!("2001:db8::{host}")];
        json!({"status": {"addresses": addresses.map(|address| json!({"type": "InternalIP", "address": address}))}})
    };
    hosts.iter().map(|host| (format!("n{host}"), announcement_of(&node(*host)))).collect()
}

fn described(desired: &DesiredRules) -> Vec<String> {
    desired.rules.iter().map(ToString::to_string).collect()
}

#[test]
fn a_controller_opens_each_port_only_to_those_who_call_it() {
    let ports = ports(&Cluster::default(), &[("etcd", 2379), ("etcd-calico", 2479)]).unwrap();
    assert_eq!(
        described(&ports.rules(&controllers(&[2]), Some(&nodes(&[1, 2, 3])))),
        [
            "all ports from 10.244.0.0/16 to 0.0.0.0/0",
            "forwarding from 10.244.0.0/16 to 0.0.0.0/0",
            "port 2379/tcp from 192.0.2.2/32 to 0.0.0.0/0",
            "port 2380/tcp from 192.0.2.2/32 to 0.0.0.0/0",
            "port 2479/tcp from 192.0.2.2/31 to 0.0.0.0/0",
            "port 2480/tcp from 192.0.2.2/32 to 0.0.0.0/0",
            "port 6442/tcp from 0.0.0.0/0 to 192.0.2.1/32",
            "port 6443/tcp from 0.0.0.0/0 to 192.0.2.1/32",
            "port 10250/tcp from 192.0.2.2/31 to 0.0.0.0/0",
            "port 8472/udp from 192.0.2.2/31 to 0.0.0.0/0",
        ]
    );
}

#[test]
fn a_node_that_an_earlier_release_made_opens_no_port_to_anyone() {
    let ports = ports(&Cluster::default(), &[("etcd", 2379)]).unwrap().without_anyone();
    let rules = described(&ports.rules(&controllers(&[2]), Some(&nodes(&[1, 2]))));
    assert!(rules.iter().all(|rule| !rule.contains("from 0.0.0.0/0")), "{rules:?}");
    for port in [6442, 6443] {
        assert!(rules.contains(&format!("port {port}/tcp from 192.0.2.2/32 to 0.0.0.0/0")), "{rules:?}");
    }
}

#[test]
fn a_worker_follows_the_config() {
    let mut cluster = Cluster::default();
    cluster.agent.metrics_port = Some(9444);
    cluster.network.provider = Provider::None;
    assert_eq!(
        described(&ports(&cluster, &[]).unwrap().rules(&controllers(&[9]), Some(&nodes(&[1])))),
        [
            "all ports from 10.244.0.0/16 to 0.0.0.0/0",
            "forwarding from 10.244.0.0/16 to 0.0.0.0/0",
            "forwarding from 192.0.2.9/32 to 10.244.0.0/16",
            "port 6442/tcp from 0.0.0.0/0 to 192.0.2.1/32",
            "port 9444/tcp from 192.0.2.9/32 to 0.0.0.0/0",
            "port 10250/tcp from 192.0.2.9/32 to 0.0.0.0/0",
        ]
    );
    cluster.network.manage_firewall = false;
    assert_eq!(ports(&cluster, &[]), None);
}

#[test]
fn no_node_loses_its_rules_while_the_nodes_are_unknown() {
    let ports = ports(&Cluster::default(), &[]).unwrap();
    let present = ports.rules(&controllers(&[]), Some(&nodes(&[7]))).rules;
    assert_eq!(ports.rules(&controllers(&[]), None).in_place_of(&present, &[]), present);
    assert_eq!(ports.rules(&controllers(&[]), Some(&nodes(&[]))).in_place_of(&present, &[]).len(), present.len() - 2);
}

#[test]
fn a_port_that_the_operator_names_is_opened_to_the_nodes_alone_even_before_those_are_known() {
    let ports = ports(&Cluster::default(), &[("etcd", 2379)]).unwrap();
    let present = ports.rules(&controllers(&[]), None).rules;
    let named = Vec::from_iter(parse_ports("22,6443:6500,http"));
    let rules = ports.rules(&controllers(&[2]), None).in_place_of(&present, &named);
    assert_eq!(
        Vec::from_iter(rules.iter().map(ToString::to_string).filter(|rule| rule.starts_with("port 644"))),
        ["port 6442/tcp from 0.0.0.0/0 to 192.0.2.1/32", "port 6443/tcp from 192.0.2.2/32 to 192.0.2.1/32"]
    );
}

#[test]
fn a_node_can_claim_a_few_single_addresses_and_no_more() {
    let addresses = ["0.0.0.0/0", "192.0.2.7", "192.0.2.8", "fd00::1", "fd00::2"];
    let mut node = json!({
        "metadata": {"annotations": {"flannel.alpha.coreos.com/public-ip": "198.51.100.7"}},
        "status": {"addresses": addresses.map(|address| json!({"type": "InternalIP", "address": address}))},
    });
    let claimed = |node: &_| Vec::from_iter(announcement_of(node).host_addresses().iter().map(ToString::to_string));
    assert_eq!(claimed(&node), ["192.0.2.7", "fd00::1", "198.51.100.7"]);
    node["metadata"]["annotations"]["flannel.alpha.coreos.com/public-ip"] = "0.0.0.0".into();
    assert_eq!(claimed(&node), ["192.0.2.7", "fd00::1"]);
}

#[test]
fn the_second_family_has_the_same_rules_but_for_etcd_the_node_api_and_the_tunnel() {
    let mut cluster = dual_stack();
    cluster.network.vxlan.direct_routing = true;
    let mut desired = ports(&cluster, &[("etcd", 2379)]).unwrap().rules(&controllers(&[2]), Some(&nodes(&[1, 2])));
    let narrowed = desired.in_place_of(&BTreeSet::new(), &[6443..=6443]);
    assert!(narrowed.iter().all(|rule| rule.family() == IpFamily::of_range(rule.to)), "{narrowed:?}");
    desired.rules.retain(|rule| rule.family() == IpFamily::V6);
    assert_eq!(
        described(&desired),
        [
            "all ports from fd00:244::/56 to ::/0",
            "forwarding from 2001:db8::2/128 to fd00:244::/56",
            "forwarding from fd00:244::/56 to ::/0",
            "forwarding from fe80::/10 to fd00:244::/56",
            "port 6443/tcp from ::/0 to 2001:db8::1/128",
            "port 10250/tcp from 2001:db8::2/128 to ::/0",
        ]
    );
}

#[test]
fn the_ranges_that_the_config_lets_in_are_opened_too() {
    let mut cluster = Cluster::default();
    cluster.network.allowed_source_ranges = ["198.51.100.9/24", "2001:db8::/32"].map(|it| it.parse().unwrap()).into();
    cluster.etcd.allowed_source_ranges = vec!["198.51.100.7/32".parse().unwrap()];
    let mut rules = described(&ports(&cluster, &[("etcd", 2379)]).unwrap().rules(&controllers(&[]), None));
    rules.retain(|rule| rule.contains("198.51.100") || rule.contains("::"));
    assert_eq!(
        rules,
        [
            "forwarding from 198.51.100.0/24 to 10.244.0.0/16",
            "port 2379/tcp from 198.51.100.7/32 to 0.0.0.0/0",
            "port 2380/tcp from 198.51.100.7/32 to 0.0.0.0/0",
            "port 8472/udp from 198.51.100.0/24 to 0.0.0.0/0",
        ]
    );
}

#[test]
fn a_callback_is_open_to_the_controllers_alone() {
    assert_eq!(
        described(&DesiredRules::for_callback(&[at(9, 6442)], &[at(1, 6442)], Some(8472))),
        ["port 6442/tcp from 192.0.2.9/32 to 0.0.0.0/0", "port 8472/udp from 192.0.2.9/32 to 0.0.0.0/0"]
    );
}
