use serde_json::json;

use super::*;

fn objects() -> Objects {
    let pod = |namespace: &str, name: &str, node: &str, addresses: &[&str]| {
        let ports = json!([{"name": "sql", "containerPort": 5432}]);
        json!({
            "metadata": {"namespace": namespace, "name": name, "labels": {"k8s-app": name}},
            "spec": {"nodeName": node, "hostNetwork": name == "exporter", "containers": [{"ports": ports}]},
            "status": {"podIPs": Vec::from_iter(addresses.iter().map(|ip| json!({"ip": ip})))},
        })
    };
    let node = |number: u8| {
        json!({
            "metadata": {"name": format!("n{number}")},
            "spec": {"podCIDRs": [format!("10.244.{number}.0/24")]},
            "status": {"addresses": [{"address": "a-name"}, {"address": format!("192.0.2.{number}")}]},
        })
    };
    let mut objects = Objects::default();
    for (namespace, name, address, endpoint, port) in
        [("shop", "orders", "10.96.0.7", "10.244.2.5", 5432), ("default", "kubernetes", "10.96.0.1", "192.0.2.1", 6443)]
    {
        let spec = json!({"clusterIPs": [address], "ports": [{"name": "main", "port": 443}]});
        objects.add("Service", &json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec})).unwrap();
        let slice = json!({
            "metadata": {"namespace": namespace, "labels": {"kubernetes.io/service-name": name}},
            "ports": [{"name": "main", "port": port}],
            "endpoints": [{"addresses": [endpoint]}, {"addresses": ["10.244.2.9"], "conditions": {"ready": false}}],
        });
        objects.add("EndpointSlice", &slice).unwrap();
    }
    let from_web = json!({"from": [{"podSelector": {"matchLabels": {"k8s-app": "web"}}}], "ports": [{"port": "sql"}]});
    let db = json!({"podSelector": {"matchLabels": {"k8s-app": "db"}}, "ingress": [from_web]});
    let deny = json!({"policyTypes": ["Egress"]});
    for (kind, object) in [
        ("Node", node(1)),
        ("Node", node(2)),
        ("Pod", pod("shop", "web", "n1", &["10.244.1.5", "fd00::1:5"])),
        ("Pod", pod("shop", "db", "n2", &["10.244.2.5", "fd00::2:5"])),
        ("Pod", pod("shop", "pending", "", &[])),
        ("Pod", pod("shop", "exporter", "n2", &["192.0.2.2"])),
        ("Pod", pod("kube-system", "kube-dns", "n1", &["10.244.1.2"])),
        ("NetworkPolicy", json!({"metadata": {"namespace": "shop", "name": "db"}, "spec": db})),
        ("NetworkPolicy", json!({"metadata": {"namespace": "kube-system", "name": "deny"}, "spec": deny})),
    ] {
        objects.add(kind, &object).unwrap();
    }
    objects
}

fn explain(from: &str, to: &str) -> Result<Explanation, String> {
    objects().explain(&from.parse()?, &to.parse()?, "shop", &Network::default()).map_err(|refusal| refusal.message)
}

fn reasons(from: &str, to: &str) -> Vec<(Reason, Reason)> {
    explain(from, to).unwrap().connections.iter().map(|it| (it.egress.reason, it.ingress.reason)).collect()
}

#[test]
fn the_answer_names_the_policy_that_allows_or_isolates() {
    assert_eq!(
        explain("web", "service/shop/orders:443").unwrap().text(),
        "allowed: shop/web (10.244.1.5) to shop/db (10.244.2.5), TCP port 5432
  egress:   no policy isolates shop/web
  ingress:  allowed by shop/db
"
    );
    assert_eq!(
        explain("2001:db8::1", "db:5432/UDP").unwrap().text(),
        "denied: 2001:db8::1 to shop/db (fd00::2:5), UDP port 5432
  egress:   no policy applies, as 2001:db8::1 is not a pod's
  ingress:  denied: shop/db is isolated by shop/db, and no rule there matches
"
    );
}

#[test]
fn pods_services_and_ports_are_found_by_name_or_by_number() {
    let allowed = (Reason::NotIsolated, Reason::Allowed);
    assert_eq!(reasons("pod/web", "shop/db:sql"), [allowed; 2]);
    for to in ["orders:main", "svc/orders:443/tcp", "10.96.0.7:443", "10.244.2.5:sql", "[fd00::2:5]:5432"] {
        assert_eq!(reasons("shop/web", to), [allowed], "{to}");
    }
    assert_eq!(reasons("10.244.1.5", "db:80"), [(Reason::NotIsolated, Reason::Denied)]);
}

#[test]
fn what_no_policy_can_forbid_is_allowed_and_no_more() {
    assert_eq!(reasons("db", "orders:443"), [(Reason::NotIsolated, Reason::SamePod)]);
    for own_node in ["exporter", "192.0.2.2", "10.244.2.1"] {
        assert_eq!(reasons(own_node, "db:80"), [(Reason::NotIsolated, Reason::OwnNode)]);
    }
    let from_another_node = explain("192.0.2.1", "db:80").unwrap();
    assert!(!from_another_node.allowed);
    assert_eq!(from_another_node.connections[0].from.address.to_string(), "10.244.1.0");
    assert_eq!(reasons("kube-system/kube-dns", "10.96.0.1:443"), [(Reason::ClusterDns, Reason::NotIsolated)]);
    assert_eq!(reasons("kube-system/kube-dns", "192.0.2.1:6443"), [(Reason::Denied, Reason::NotIsolated)]);
}

#[test]
fn a_question_with_no_answer_says_why() {
    for (from, to, expected) in [
        ("nobody", "db:80", "there is no pod shop/nobody"),
        ("web", "other/db:80", "there is no pod or Service other/db"),
        ("web", "svc/db:80", "there is no Service shop/db"),
        ("web", "pod/orders:443", "there is no pod shop/orders"),
        ("svc/orders", "db:80", "a Service opens no connections"),
        ("pending", "db:80", "has no address"),
        ("web", "orders:80", "has no such port"),
        ("web", "db:http", "has no port named `http`"),
        ("10.244.1.5", "[fd00::2:5]:80", "same family"),
        ("web", "db", "write TO:PORT"),
        ("web", "fd00::2:5", "write TO:PORT"),
        ("web", "db:0", "from 1 to 65535"),
        ("web", "db:65536", "from 1 to 65535"),
        ("web", "db:80/icmp", "tcp, udp or sctp"),
        ("a/b/c", "db:80", "write an address"),
        ("web", ":80", "write an address"),
    ] {
        let refusal = explain(from, to).unwrap_err();
        assert!(refusal.contains(expected), "{from} {to}: {refusal}");
    }
}
