//! A dual-stack cluster serves in both families.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
};

const NODE_PORT: u16 = 30046;

fn service(name: &str, mut spec: Value, node_port: Option<u16>) -> Value {
    spec["selector"] = json!({"dual": "server"});
    spec["ports"] = json!([{"port": 80, "targetPort": 8080, "nodePort": node_port}]);
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "labels": {"dual": "service"}}, "spec": spec})
}

/// n4 and n5 are workers.
pub fn pods_services_dns_and_node_ports_have_both_families(cluster: &Cluster) {
    let admin = cluster.node(1);
    let on = |node: &str, role: &str, script: &str| {
        let mut pod = pod(&format!("dual-{role}"), BUSYBOX, script);
        pod["metadata"]["labels"] = json!({"dual": role});
        pod["spec"]["nodeName"] = node.into();
        pod
    };
    let items = [
        on("n4", "server", "echo dual > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"),
        on("n5", "client", "exec sleep 1000"),
        service("dual", json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack"}), Some(NODE_PORT)),
        service("only-ipv6", json!({"ipFamilies": ["IPv6"]}), None),
    ];
    admin.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    admin.until("evenkeel kubectl wait pods -l dual --for condition=Ready --timeout 20s");
    let one_of_each = |query: &str| {
        let addresses: Vec<IpAddr> = admin.kubectl(query).split(' ').map(|text| text.parse().unwrap()).collect();
        assert!(matches!(addresses[..], [IpAddr::V4(_), IpAddr::V6(_)]), "{query}: {addresses:?}");
        addresses
    };
    let of_pod = one_of_each("get pod dual-server -o 'jsonpath={.status.podIPs[*].ip}'");
    let of_service = one_of_each("get service dual -o 'jsonpath={.spec.clusterIPs[*]}'");
    let of_node = one_of_each(r#"get node n4 -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}'"#);
    assert_eq!(of_node, cluster.node(4).host.addresses());

    let at =
        |addresses: &[IpAddr], port| Vec::from_iter(addresses.iter().map(|ip| SocketAddr::new(*ip, port).to_string()));
    let in_cluster = [at(&of_pod, 8080), at(&of_service, 80)].concat();
    let mut script = String::new();
    for target in in_cluster.iter().map(String::as_str).chain(["dual", "only-ipv6"]) {
        script += &format!("busybox timeout 5 wget -qO- \"http://{target}\" | busybox grep -x dual\n");
    }
    for (record, address) in ["a", "aaaa"].into_iter().zip(&of_service) {
        script +=
            &format!("busybox nslookup -type={record} dual.default.svc.cluster.local | busybox grep -F {address}\n");
    }
    admin.until(&format!("evenkeel kubectl exec dual-client -- sh -exc '{script}'"));

    // n2 has to pass the connection on, and n4 has the pod.
    let node_ports = [2, 4].map(|number| at(&cluster.node(number).host.addresses(), NODE_PORT)).concat();
    for (caller, targets) in [(cluster.node(3), in_cluster), (cluster.outside(), node_ports)] {
        for target in targets {
            assert_eq!(caller.until(&format!("curl -sSf --max-time 5 'http://{target}'")), "dual");
        }
    }
    admin.kubectl("delete pods,services -l dual --wait=false");
}
