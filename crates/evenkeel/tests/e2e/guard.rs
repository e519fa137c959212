//! Only the cluster gets into the tunnel, to pods and to etcd. n1 to n3 are controllers, and n4 and n5 workers.

use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    harness::{Node, expect},
    wait::{eventually, require},
};

/// Further addresses of the outside host, which the cluster's config lets in.
pub const ALLOWED_SOURCES: &str = r#"[10.77.0.66/32, "fd00:77::66/128"]"#;
const ALLOWED: [&str; 2] = ["10.77.0.66", "fd00:77::66"];
pub const METRICS_PORT: u16 = 9444;
const TABLE: &str = "inet evenkeel-guard";
const POD_PORT: u16 = 8099;
const NODE_PORT: u16 = 30099;
/// The exit statuses of `curl`.
const REFUSED: i32 = 7;
const TIMED_OUT: i32 = 28;

/// A web server on this node. The Service `guarded` leads to that of n4.
struct Server<'a> {
    node: &'a Node,
    addresses: Vec<IpAddr>,
    /// Runs the command that follows in the pod's network namespace.
    enter: String,
}

impl<'a> Server<'a> {
    fn start(admin: &Node, node: &'a Node) -> Self {
        let name = format!("guarded-{}", node.name());
        let mut pod = pod(&name, BUSYBOX, &format!("hostname > /tmp/index.html; exec httpd -f -p {POD_PORT} -h /tmp"));
        pod["metadata"]["labels"] = json!({"app": "guarded", "node": node.name()});
        pod["spec"]["nodeName"] = node.name().into();
        admin.apply(&pod.to_string());
        let pid = node.until(&format!("pgrep -o -f '^httpd -f -p {POD_PORT}'"));
        let listed =
            admin.until(&format!("evenkeel kubectl get pod {name} -o 'jsonpath={{.status.podIPs[*].ip}}' | grep ."));
        Self { node, addresses: parse_addresses(&listed), enter: format!("nsenter -t {pid} -n") }
    }

    /// How many datagrams have come to a port at which nothing listens.
    fn stray_datagrams(&self) -> u32 {
        let count =
            "awk '/^Udp: [0-9]/ { n += $3 } /^Udp6NoPorts/ { n += $2 } END { print n }' /proc/net/snmp /proc/net/snmp6";
        self.node.sh(&format!("{} {count}", self.enter)).parse().unwrap()
    }

    #[track_caller]
    fn await_stray_datagrams(&self, count: u32) {
        eventually("the allowed datagrams, and no other", || {
            let found = self.stray_datagrams();
            require(found == count, format!("{found} have come, and not {count}"))
        });
    }
}

fn parse_addresses(list: &str) -> Vec<IpAddr> {
    list.split_whitespace().map(|address| address.parse().unwrap()).collect()
}

/// Gives the outside host the addresses of [`ALLOWED`], from which it sends only when it is told to.
struct AllowedAddresses<'a>(&'a Node);

impl<'a> AllowedAddresses<'a> {
    fn add(outside: &'a Node) -> Self {
        let [ipv4, ipv6] = ALLOWED;
        outside
            .sh(&format!("ip address add {ipv4}/24 dev eth0; ip address add {ipv6}/64 dev eth0 nodad preferred_lft 0"));
        Self(outside)
    }
}

impl Drop for AllowedAddresses<'_> {
    fn drop(&mut self) {
        let [ipv4, ipv6] = ALLOWED;
        self.0.run(&format!("ip address delete {ipv4}/24 dev eth0; ip address delete {ipv6}/64 dev eth0"));
    }
}

/// Does the work, and waits until the node's metrics have counted a further packet that was kept from `target`.
#[track_caller]
fn assert_counted(node: &Node, target: &str, work: impl FnOnce()) {
    let url = format!("http://{}/metrics", SocketAddr::new(node.host.address(), METRICS_PORT));
    let sample = format!("evenkeel_guard_dropped_packets_total{{to=\"{target}\"}} ");
    let read = format!("curl -sSf --max-time 10 {url} | grep -F '{sample}' | cut -d ' ' -f 2 | grep .");
    let before = node.until(&read);
    work();
    node.until(&format!("test $({read}) -gt {before}"));
}

/// The IPv4 address of the node's end of the tunnel, which is in its pod subnet.
fn tunnel_address(node: &Node) -> String {
    node.sh("ip -4 -brief address show flannel.1 | awk '{ print $3 }' | cut -d / -f 1")
}

pub fn the_tunnel_takes_packets_only_from_members(cluster: &Cluster) {
    let [admin, worker] = [1, 4].map(|number| cluster.node(number));
    let outside = cluster.outside();
    let _allowed = AllowedAddresses::add(outside);
    let [sender, target] = [admin, worker].map(|node| Server::start(admin, node));
    let mac = worker.sh("cat /sys/class/net/flannel.1/address");
    let source = tunnel_address(cluster.node(5));
    // One datagram to the target's pod, in a tunnel of the sender's own and with a source of n5's.
    let send = |local: &str, remote: &str| {
        let pod = target.addresses[0];
        format!(
            "bash -ec 'ip link add own type vxlan id 1 local {local} remote {remote} dstport 8472
            ip link set own up; ip address add {source}/32 dev own
            ip neighbour add {pod} lladdr {mac} dev own; ip route add {pod} dev own src {source}
            echo > /dev/udp/{pod}/9; ip link delete own'"
        )
    };
    let address = worker.host.address().to_string();
    let before = target.stray_datagrams();
    assert_counted(worker, "tunnel", || drop(outside.sh(&send(&outside.host.address().to_string(), &address))));
    for (remote, drops) in [(address.clone(), admin), (tunnel_address(worker), worker), (tunnel_address(admin), admin)]
    {
        let script = format!("{} {}", sender.enter, send(&sender.addresses[0].to_string(), &remote));
        assert_counted(drops, "tunnel", || drop(admin.sh(&script)));
    }
    outside.sh(&send(ALLOWED[0], &address));
    target.await_stray_datagrams(before + 1);
}

pub fn a_route_through_a_node_leads_to_no_pod(cluster: &Cluster) {
    let [admin, worker] = [1, 4].map(|number| cluster.node(number));
    let outside = cluster.outside();
    let _allowed = AllowedAddresses::add(outside);
    let target = Server::start(admin, worker);
    let ports = json!([{"port": POD_PORT, "nodePort": NODE_PORT}]);
    let selector = json!({"app": "guarded", "node": "n4"});
    let spec = json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack", "selector": selector, "ports": ports});
    let metadata = json!({"name": "guarded", "labels": {"app": "guarded"}});
    admin.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}).to_string());
    let services = parse_addresses(&admin.kubectl("get service guarded -o 'jsonpath={.spec.clusterIPs[*]}'"));
    let get = |address, port| format!("curl -sSf --max-time 1 http://{}", SocketAddr::new(address, port));

    for (family, gateway) in worker.host.addresses().into_iter().enumerate() {
        let through_another = cluster.node(5).host.addresses()[family];
        for node in [gateway, through_another] {
            assert_eq!(outside.until(&get(node, NODE_PORT)), "guarded-n4");
        }
        for address in [target.addresses[family], services[family]] {
            outside.sh(&format!("ip route add {address} via {gateway}"));
            assert_eq!(
                outside.until(&format!("{} --interface {}", get(address, POD_PORT), ALLOWED[family])),
                "guarded-n4"
            );
            assert_counted(worker, "routed", || drop(expect(outside.run(&get(address, POD_PORT)), TIMED_OUT, &[])));
            outside.sh(&format!("ip route delete {address}"));
        }
    }

    // Nor does it help to send from a node's pod subnet, as that node does with direct routing.
    let pod = target.addresses[0];
    let send = |source: &str| {
        format!(
            "ip address add {source}/32 dev lo; ip route add {pod} via {} src {source}
            bash -c 'echo > /dev/udp/{pod}/9'; ip route delete {pod}; ip address delete {source}/32 dev lo",
            worker.host.address()
        )
    };
    let before = target.stray_datagrams();
    assert_counted(worker, "routed", || drop(outside.sh(&send(&tunnel_address(cluster.node(5))))));
    outside.sh(&send(ALLOWED[0]));
    target.await_stray_datagrams(before + 1);
}

pub fn etcd_answers_only_controllers(cluster: &Cluster) {
    let [first, second, worker] = [1, 2, 4].map(|number| cluster.node(number));
    let outside = cluster.outside();
    let _allowed = AllowedAddresses::add(outside);
    let pods = [first, worker].map(|node| Server::start(first, node));
    for (server, port) in [(first, 2379), (second, 2379), (second, 2380)] {
        let call = format!("curl -sS --max-time 10 https://{}", SocketAddr::new(server.host.address(), port));
        // It gets as far as a certificate that it does not trust.
        expect(first.run(&call), 60, &[]);
        expect(outside.run(&format!("{call} --interface {}", ALLOWED[0])), 60, &[]);
        assert_counted(server, "etcd", || drop(expect(outside.run(&call), REFUSED, &[])));
        expect(worker.run(&call), REFUSED, &[]);
        for pod in &pods {
            expect(pod.node.run(&format!("{} {call}", pod.enter)), REFUSED, &[]);
        }
    }
    first.kubectl("delete pods,services -l app=guarded --wait=false");
}

pub fn the_rules_return_after_a_flush_even_while_the_api_is_away(cluster: &Cluster) {
    let worker = cluster.node(4);
    let list = format!("nft --stateless list table {TABLE}");
    let is_whole = format!("{list} | diff guard.nft -");
    worker.sh(&format!("{list} > guard.nft"));
    for damage in
        [format!("delete table {TABLE}"), format!("flush table {TABLE}"), format!("flush set {TABLE} nodes-ip")]
    {
        worker.sh(&format!("nft {damage}"));
        worker.until(&is_whole);
    }
    // Only what the agent has stored can tell its successor of n5.
    worker.block("output", "tcp dport 6443");
    worker.sh(&format!("systemctl stop evenkeel; nft delete table {TABLE}; systemctl start --no-block evenkeel"));
    worker.until(&is_whole);
    worker.unblock();
    cluster.await_healthy();
}

pub fn a_node_that_has_gone_is_shut_out(cluster: &Cluster) {
    let members = cluster.members();
    let gone: Vec<_> = (1..=5)
        .map(|number| cluster.node(number))
        .filter(|node| !members.iter().any(|it| it.name() == node.name()))
        .collect();
    assert_eq!(gone.len(), 2);
    let addresses = gone.iter().flat_map(|node| node.host.addresses());
    let patterns: String = addresses.map(|address| format!(" -e {address}")).collect();
    for member in members {
        member.until(&format!("nft list table {TABLE} > guard.nft; ! grep -wF{patterns} guard.nft"));
    }
}
