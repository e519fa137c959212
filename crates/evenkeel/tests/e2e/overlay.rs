//! Pods on different hosts reach each other, in flannel's format, whatever is done to the hosts.

use std::net::{IpAddr, SocketAddr, TcpListener};

use evenkeel_lab::{Families, Init, Spec};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    harness::{Node, TOOLS, expect},
    pod_network::{HOST_PORT, source_seen_by},
    pod_network_ipv6::advertise_router,
    scenario::scenarios,
    wait::recovers,
};

/// The shared cluster's. It is dual-stack, and its underlay has an MTU of 1400.
pub const CONFIG: &str = r#"network:
  serviceCIDRs: [10.96.0.0/12, "fd00:96::/112"]
  flannel: {"Network": "10.1.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00:244::/56", "Backend": {"Type": "vxlan"}}
"#;

const ANNOTATION: &str = "flannel.alpha.coreos.com";
/// All that the overlay puts on a host, without what differs when the device is made again.
const LIST_OVERLAY: &str =
    "{ ip -brief link show flannel.1; ip -4 -brief address show flannel.1; cat /sys/class/net/flannel.1/mtu
    ip route show dev flannel.1; ip -4 neighbour show dev flannel.1; bridge fdb show dev flannel.1
    ip -6 -brief address show flannel.1 scope global; ip -6 route show dev flannel.1 root fd00:244::/56
    ip -6 neighbour show dev flannel.1 nud permanent
    cat /run/flannel/subnet.env; nft list table ip evenkeel; nft list table ip6 evenkeel; } | sort";

/// A pod on each of some nodes, behind the Service `mesh`. Each serves its name and a large file, also on a host port.
pub struct Mesh<'a> {
    admin: &'a Node,
    /// Each pod's addresses, in the order of the nodes.
    pods: Vec<Vec<IpAddr>>,
}

impl<'a> Mesh<'a> {
    pub fn start(admin: &'a Node, nodes: &[&'a Node]) -> Self {
        let script = "hostname > /tmp/index.html; busybox seq 20000 > /tmp/large; exec httpd -f -p 8080 -h /tmp";
        let pods = nodes.iter().map(|node| {
            let mut pod = pod(&format!("mesh-{}", node.name()), BUSYBOX, script);
            pod["metadata"]["labels"] = json!({"app": "mesh"});
            pod["spec"]["nodeName"] = node.name().into();
            pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 8080, "hostPort": HOST_PORT}]);
            pod
        });
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "mesh", "labels": {"app": "mesh"}},
            "spec": {"selector": {"app": "mesh"}, "ports": [{"port": 80, "targetPort": 8080}]},
        });
        let items: Vec<_> = pods.chain([service]).collect();
        admin.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        admin.until("evenkeel kubectl wait pods -l app=mesh --for condition=Ready --timeout 20s");
        let addresses = |node: &Node| {
            let listed = admin.kubectl(&format!("get pod mesh-{} -o 'jsonpath={{.status.podIPs[*].ip}}'", node.name()));
            listed.split(' ').map(|address| address.parse::<IpAddr>().unwrap()).collect()
        };
        Self { admin, pods: nodes.iter().map(|node| addresses(node)).collect() }
    }

    /// Waits until a script succeeds in the pod on `node`.
    #[track_caller]
    pub fn within(&self, node: &Node, script: &str) -> String {
        self.admin.recovers(&format!("evenkeel kubectl exec mesh-{} -- sh -ec '{script}'", node.name()))
    }

    /// In each family, with packets as large as the pod's MTU, which must be `mtu`.
    #[track_caller]
    pub fn reaches_all_from(&self, node: &Node, mtu: u16) {
        let mut script = "cat /sys/class/net/eth0/mtu".to_owned();
        for peer in self.pods.iter().flatten() {
            let payload = mtu - if peer.is_ipv4() { 28 } else { 48 };
            let server = SocketAddr::new(*peer, 8080);
            script += &format!(
                "
                busybox ping -c 1 -W 2 -s {payload} {peer} > /dev/null
                busybox timeout 10 wget -qO- \"http://{server}/large\" | busybox cmp - /tmp/large"
            );
        }
        assert_eq!(self.within(node, &script), mtu.to_string());
    }
}

impl Drop for Mesh<'_> {
    fn drop(&mut self) {
        self.admin.run("evenkeel kubectl delete pods,services -l app=mesh --wait=false");
    }
}

/// The counts of IP fragments that the hosts have made.
fn fragments(nodes: &[&Node]) -> Vec<String> {
    let column = "awk '/^Ip:/ { if (at) print $at; else for (i = 1; i <= NF; i++) if ($i == \"FragCreates\") at = i }'";
    nodes.iter().map(|node| node.sh(&format!("{column} /proc/net/snmp; grep Ip6FragCreates /proc/net/snmp6"))).collect()
}

pub fn pods_reach_each_other_across_hosts(cluster: &Cluster) {
    let nodes = cluster.members();
    let mesh = Mesh::start(cluster.admin(), &nodes);
    assert!(mesh.pods.iter().all(|addresses| addresses.len() == 2), "{:?}", mesh.pods);
    let before = fragments(&nodes);
    for (index, node) in nodes.iter().enumerate() {
        mesh.reaches_all_from(node, 1350);
        let own = format!("mesh-{}", node.name());
        let another = format!("busybox timeout 5 wget -qO- http://mesh | busybox grep -vx {own}");
        assert!(mesh.within(node, &another).starts_with("mesh-n"));

        for next in &mesh.pods[(index + 1) % nodes.len()] {
            node.until(&curl(*next, 8080));
        }
        for address in node.host.addresses() {
            assert_eq!(cluster.outside().until(&curl(address, HOST_PORT)), own);
        }
    }
    assert_eq!(fragments(&nodes), before, "full-size packets must fit the underlay");

    let last = nodes[nodes.len() - 1];
    let outside = &cluster.outside().host;
    for (far, own) in outside.addresses().into_iter().zip(last.host.addresses()) {
        let listener = outside.on_network(|| TcpListener::bind((far, 0))).unwrap().unwrap();
        assert_eq!(source_seen_by(&listener, mesh.admin, &format!("mesh-{}", last.name())), own);
    }

    last.sh("iptables-nft -P FORWARD DROP; ip6tables-nft -P FORWARD DROP");
    mesh.reaches_all_from(last, 1350);
    mesh.reaches_all_from(nodes[0], 1350);
    last.sh("iptables-nft -P FORWARD ACCEPT; ip6tables-nft -P FORWARD ACCEPT");
}

pub fn curl(address: IpAddr, port: u16) -> String {
    format!("curl -gsSf --max-time 5 'http://{}/'", SocketAddr::new(address, port))
}

fn node_object(admin: &Node, node: &Node) -> Value {
    admin.await_json(&format!("evenkeel kubectl get node {} -o json", node.name()))
}

fn mac(node: &Node) -> String {
    node.sh("cat /sys/class/net/flannel.1/address")
}

/// The network address of the node's pod subnet.
fn gateway(node: &Node) -> String {
    node.sh("sed -n 's|^FLANNEL_SUBNET=\\(.*\\)\\.1/24$|\\1.0|p' /run/flannel/subnet.env")
}

/// The same for IPv6, which ends with `::`.
fn ipv6_network(node: &Node) -> String {
    node.sh("sed -n 's|^FLANNEL_IPV6_SUBNET=\\(.*\\)1/64$|\\1|p' /run/flannel/subnet.env")
}

pub fn the_overlay_is_in_flannels_format(cluster: &Cluster) {
    let admin = cluster.admin();
    let nodes = cluster.members();
    for node in &nodes {
        let object = node_object(admin, node);
        let mac = mac(node);
        let gateway = gateway(node);
        let address = node.host.address();
        let ipv6 = ipv6_network(node);
        assert_eq!(object["spec"]["podCIDRs"], json!([format!("{gateway}/24"), format!("{ipv6}/64")]));
        for (key, value) in [
            ("backend-type", "vxlan".into()),
            ("backend-data", format!(r#"{{"VNI":1,"VtepMAC":"{mac}"}}"#)),
            ("public-ip", address.to_string()),
            ("kube-subnet-manager", "true".into()),
        ] {
            assert_eq!(object["metadata"]["annotations"][format!("{ANNOTATION}/{key}")], value);
        }
        let subnet = format!("FLANNEL_SUBNET={}1/24", gateway.strip_suffix('0').unwrap());
        let of_ipv6 = format!("FLANNEL_IPV6_NETWORK=fd00:244::/56\nFLANNEL_IPV6_SUBNET={ipv6}1/64");
        assert_eq!(
            node.sh("cat /run/flannel/subnet.env"),
            format!("FLANNEL_NETWORK=10.1.0.0/16\n{subnet}\n{of_ipv6}\nFLANNEL_MTU=1350\nFLANNEL_IPMASQ=true")
        );
        let addresses = [format!("inet {gateway}/32"), format!("inet6 {ipv6}/128")];
        let device = ["mtu 1350", "vxlan id 1 ", "dstport 8472", "nolearning", &addresses[0], &addresses[1]];
        expect(node.run("ip -details address show flannel.1"), 0, &device);
        for other in nodes.iter().filter(|other| other.name() != node.name()) {
            other.until(&format!(
                "ip route | grep '^{gateway}/24 via {gateway} dev flannel.1 onlink'
                ip -6 route | grep '^{ipv6}/64 via fe80::.* dev flannel.1'
                ip neighbour | grep '^{gateway} dev flannel.1 lladdr {mac} PERMANENT'
                bridge fdb | grep '^{mac} dev flannel.1 dst {address} self permanent'"
            ));
        }
    }
}

pub fn the_overlay_is_repaired(cluster: &Cluster) {
    let nodes = cluster.members();
    let admin = cluster.admin();
    let peer = nodes[0];
    let node = nodes[nodes.len() - 1];
    let gateway = gateway(peer);
    let ipv6 = ipv6_network(peer);
    let mac = mac(peer);
    // The pods of an earlier scenario may still be going, and their rules with them.
    node.recovers(&format!("! {{ {LIST_OVERLAY}; }} | grep 'dport {HOST_PORT}'"));
    let whole = node.sh(LIST_OVERLAY);
    let await_whole = |what: &str| {
        recovers(what, || match node.run(LIST_OVERLAY).stdout {
            now if now.trim() == whole => Ok(()),
            now => Err(format!("it was\n{whole}\nand is\n{now}")),
        });
    };
    for damage in [
        "ip link delete flannel.1",
        "ip link set flannel.1 down",
        "ip link set flannel.1 mtu 1000 address 02:00:00:00:00:01",
        "ip -4 address flush dev flannel.1",
        &format!("ip route delete {gateway}/24"),
        &format!("ip route replace {gateway}/24 dev eth0"),
        &format!("ip neighbour delete {gateway} dev flannel.1"),
        &format!("bridge fdb delete {mac} dev flannel.1"),
        &format!("bridge fdb replace {mac} dev flannel.1 dst {}", cluster.outside().host.address()),
        "ip route add 10.1.200.0/24 dev flannel.1",
        "ip -6 address flush dev flannel.1 scope global",
        "ip -6 neighbour flush dev flannel.1 nud permanent",
        &format!("ip -6 route replace {ipv6}/64 dev eth0"),
        "nft delete table ip evenkeel",
        "nft delete table ip6 evenkeel",
        "rm -r /run/flannel; ip link delete flannel.1",
    ] {
        node.sh(damage);
        await_whole(damage);
    }
    node.recovers(&format!("{TOOLS}/busybox ping -c 1 -W 2 {gateway}; {TOOLS}/busybox ping -c 1 -W 2 {ipv6}"));

    admin.kubectl(&format!("annotate node {} {ANNOTATION}/public-ip-", node.name()));
    let public_ip = format!("{ANNOTATION}/public-ip: {}$", node.host.address());
    admin.recovers(&format!("evenkeel kubectl get node {} -o yaml | grep '{public_ip}'", node.name()));

    // One Node claims a peer's MAC, and one is sound. The second's route shows when the first has been seen.
    let stranger = |name: &str, subnet: &str, mac: &str| {
        let annotations = json!({
            format!("{ANNOTATION}/backend-type"): "vxlan",
            format!("{ANNOTATION}/backend-data"): json!({"VNI": 1, "VtepMAC": mac}).to_string(),
            format!("{ANNOTATION}/public-ip"): cluster.outside().host.address(),
        });
        let metadata = json!({"name": name, "annotations": annotations});
        let spec = json!({"podCIDR": subnet, "unschedulable": true});
        admin.apply_after_fault(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec}).to_string(),
        );
    };
    stranger("a-copy", "10.1.201.0/24", &mac);
    stranger("sound", "10.1.202.0/24", "02:00:00:00:00:02");
    node.recovers("ip route | grep ^10.1.202.0/24");
    let with_strangers = node.sh(LIST_OVERLAY);
    admin.kubectl("delete node a-copy sound");
    assert!(whole.lines().all(|line| with_strangers.contains(line)), "{with_strangers}");
    assert!(!with_strangers.contains("10.1.201."), "{with_strangers}");
    await_whole("the departed Nodes' entries to go");
}

/// It is dual-stack. The second host has no `iptables`, and has heard from its router before it joins.
#[test]
fn hosts_on_one_segment_need_no_tunnel() {
    let ranges = Families::Dual.network_settings();
    let config = format!("network: {{{ranges}, vxlan: {{vni: 7, port: 4789, directRouting: true}}}}");
    let spec = Spec { hosts: 2, init: Init::Systemd, families: Families::Dual, ..Spec::default() };
    let cluster = Cluster::create(spec, &config);
    let second = cluster.node(2);
    advertise_router(second);
    second.until(ADVERTISED_ROUTE);
    second.sh("mount --bind /dev/null $(realpath $(command -v iptables))");
    second.join(&cluster.token(""));
    scenarios!(
        cluster,
        hosts_that_forward_still_follow_their_router,
        pods_are_routed_directly,
        host_ports_answer_on_loopback_without_iptables,
        long(routes_are_repaired_while_the_api_is_away)
    );
}

const ADVERTISED_ROUTE: &str = "ip -6 route show default proto ra | grep eth0";

/// The first host was forwarding already when the advertisement came.
fn hosts_that_forward_still_follow_their_router(cluster: &Cluster) {
    for node in [cluster.node(1), cluster.node(2)] {
        node.sh(ADVERTISED_ROUTE);
        assert_eq!(node.sh("cd /proc/sys/net/ipv6/conf; cat all/forwarding cni0/accept_ra"), "1\n0");
    }
}

fn pods_are_routed_directly(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    let mesh = Mesh::start(first, &[first, second]);
    for (node, peer) in [(first, second), (second, first)] {
        mesh.reaches_all_from(node, 1450);
        let route = node.sh(&format!("ip route show {}/24", gateway(peer)));
        assert!(route.contains(&format!("via {} dev eth0", peer.host.address())), "{route}");
        let route = node.sh(&format!("ip -6 route show {}/64", ipv6_network(peer)));
        assert!(route.contains(&format!("via {} dev eth0", peer.host.ipv6_address())), "{route}");
        expect(node.run("ip -details link show flannel.7"), 0, &["vxlan id 7 ", "dstport 4789", "mtu 1450"]);
    }

    for address in second.host.addresses() {
        let fetch = format!("busybox timeout 5 wget -qO- \"http://{}/\"", SocketAddr::new(address, HOST_PORT));
        for node in [first, second] {
            assert_eq!(node.until(&curl(address, HOST_PORT)), "mesh-n2");
            assert_eq!(mesh.within(node, &fetch), "mesh-n2");
        }
    }
    let forwarded = format!("nft list table ip evenkeel | grep 'dport {HOST_PORT}'");
    second.sh(&forwarded);
    drop(mesh);
    second.until(&format!("! {forwarded}"));
}

/// As in upstream's conformance test, two pods have the same host port at different addresses.
fn host_ports_answer_on_loopback_without_iptables(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    let address = second.host.address().to_string();
    let server = |name: &str, ports: Value| {
        let mut server = pod(name, BUSYBOX, "hostname > /tmp/index.html; exec httpd -f -p 8080 -h /tmp");
        server["spec"]["nodeName"] = second.name().into();
        server["spec"]["containers"][0]["ports"] = ports;
        server
    };
    let at = |ip: &str, port: u16| json!([{"containerPort": 8080, "hostPort": port, "hostIP": ip}]);
    let pods =
        [server("inner", at("127.0.0.1", 8091)), server("outer", at(&address, 8091)), server("any", at("", 8092))];
    first.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}).to_string());
    let get = |node: &Node, target: &str| node.until(&format!("curl -sSf --max-time 5 {target}"));
    assert_eq!(get(second, "127.0.0.1:8091"), "inner");
    assert_eq!(get(second, &format!("--interface {address} 127.0.0.1:8091")), "inner");
    assert_eq!(get(second, "127.0.0.1:8092"), "any");
    for node in [first, second] {
        assert_eq!(get(node, &format!("{address}:8091")), "outer");
    }

    // Only the bridge routes loopback addresses, and a neighbour on it is kept from the kubelet's port there.
    assert_eq!(second.sh("cd /proc/sys/net/ipv4/conf; grep -lx 1 */route_localnet"), "cni0/route_localnet");
    let prefix = gateway(second).strip_suffix('0').unwrap().to_owned();
    second.sh(&format!(
        "ip netns add neighbour; ip link add near up master cni0 type veth peer name eth0 netns neighbour
        ip netns exec neighbour sh -ec 'echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet
            ip link set eth0 up; ip address add {prefix}250/24 dev eth0; ip route add 127.0.0.1 via {prefix}1'"
    ));
    let call = |target: &str| format!("ip netns exec neighbour curl -sSf --max-time 1 {target}");
    second.until(&call(&format!("{prefix}1:10256/livez")));
    let on_loopback = call("127.0.0.1:10248/healthz");
    expect(second.run(&on_loopback), 28, &[]);
    // Without the guard it would get there.
    let agent = second.status().agent.pid;
    second.sh(&format!("kill -STOP {agent}"));
    second.until(&format!("nft flush chain ip evenkeel loopback-guard; {on_loopback}"));
    second.sh(&format!("kill -CONT {agent}; ip link delete near; ip netns delete neighbour"));
    second.until("nft list chain ip evenkeel loopback-guard | grep drop");
    first.kubectl("delete pods inner outer any --wait=false");
}

fn routes_are_repaired_while_the_api_is_away(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    let subnet = format!("{}/24", gateway(first));
    let agent = second.status().agent.pid;
    first.host.power_off().unwrap();
    // Frozen first, so that only its successor can see the damage, and all of it.
    second.sh(&format!("kill -STOP {agent}; ip route delete {subnet}; ip link delete flannel.7; kill -9 {agent}"));
    second.recovers(&format!("ip route | grep ^{subnet}; ip link show flannel.7"));

    second.sh("evenkeel reset --yes");
    assert_eq!(second.sh("ip route show root 10.244.0.0/16; ip link show type vxlan; find /run -name 'flannel*'"), "");
    assert_eq!(second.sh("ip -6 route show root fd00:244::/56"), "");
    assert_eq!(second.sh("cd /proc/sys/net/ipv6/conf; cat all/forwarding eth0/accept_ra"), "0\n1");
}
