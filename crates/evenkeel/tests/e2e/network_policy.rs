//! Generated NetworkPolicies on two dual-stack nodes, against the reference evaluator.

#[path = "../../../plan/src/network/policy/tests/generate.rs"]
mod generate;

use std::net::{IpAddr, SocketAddr};

use evenkeel_api::network_policy::Protocol;
use evenkeel_plan::network::policy::{
    explain::Objects,
    reference::{self, Connection},
};
use fastrand::Rng;
use serde_json::{Value, json};

use self::generate::{LABEL_KEYS, NAMESPACES, PORTS, container_ports, labels, pick, policy};
use crate::{
    cluster::Cluster,
    fixtures::{self, BUSYBOX},
    harness::{Node, expect},
    policy_probes::{Probe, Prober},
    wait::{eventually, require},
};

const POLICY_SETS: usize = 40;
const PODS: [&str; 3] = ["a", "b", "c"];
/// The pod that also has a Service and a host port, both to its port 80.
const EXPOSED: (&str, &str) = ("policy-y", "b");
const HOST_PORT: u16 = 18_080;

/// A probe, and the address and port at which it ends up.
type Route = (Probe, SocketAddr);

/// Needs a healthy dual-stack cluster of two or more nodes, and leaves no policy or pod in it.
pub fn scenarios(cluster: &Cluster) {
    let admin = cluster.admin();
    let mut rng = Rng::with_seed(1);
    let _cleanup = Cleanup(admin);
    let pods = start_pods(cluster, &mut rng);
    let mut prober = Prober::default();
    for pod in &pods {
        let node = cluster.named(pod["spec"]["nodeName"].as_str().unwrap());
        for address in addresses(&pod["status"]["podIPs"]) {
            prober.add(node, address, &PORTS);
        }
    }
    let routes = routes(admin, &pods);
    let all_addresses = Vec::from_iter(pods.iter().flat_map(|pod| addresses(&pod["status"]["podIPs"])));
    assert_eq!(all_addresses.len(), 18, "each pod must have an address in both families");

    let mut objects = read_objects(admin);
    await_agreement(&mut prober, &routes, &objects.cluster, "no policy");
    let mut denied = 0;
    for set in 0..POLICY_SETS {
        let slots = NAMESPACES.iter().cycle().take(4).enumerate();
        let policies = slots.map(|(slot, namespace)| policy(&mut rng, namespace, &format!("p{slot}"), &all_addresses));
        let manifest = list(policies.collect());
        admin.host.write("/root/policies.json", manifest.to_string()).unwrap();
        admin.kubectl(if set == 0 { "create -f policies.json" } else { "replace -f policies.json" });
        for policy in manifest["items"].as_array().unwrap() {
            objects.add("NetworkPolicy", policy).unwrap();
        }
        denied += await_agreement(&mut prober, &routes, &objects.cluster, &format!("set {set}: {manifest}"));
        if set % 8 == 7 {
            relabel(admin, &mut rng);
            objects = read_objects(admin);
            await_agreement(&mut prober, &routes, &objects.cluster, &format!("new labels under set {set}: {manifest}"));
        }
    }
    let all = POLICY_SETS * routes.len();
    assert!((all / 10..all * 9 / 10).contains(&denied), "{denied} of {all} probes were denied");

    explain_names_the_policy(admin);
    for namespace in NAMESPACES {
        admin.kubectl(&format!("delete networkpolicies --all -n {namespace}"));
    }
    await_agreement(&mut prober, &routes, &read_objects(admin).cluster, "the policies' removal");
}

/// A failure must not leave policies to the later scenarios.
struct Cleanup<'a>(&'a Node);

impl Drop for Cleanup<'_> {
    fn drop(&mut self) {
        let namespaces = NAMESPACES.join(" ");
        let _ = self.0.host.sh(&format!(
            "for namespace in {namespaces}; do
                evenkeel kubectl delete networkpolicies,pods --all -n $namespace --timeout 2m &
            done
            wait
            evenkeel kubectl delete namespace {namespaces} --wait=false"
        ));
    }
}

fn list(items: Vec<Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

fn addresses(entries: &Value) -> Vec<IpAddr> {
    entries.as_array().unwrap().iter().map(|entry| entry["ip"].as_str().unwrap().parse().unwrap()).collect()
}

/// Nine pods, by turns on the first node and on the last.
fn start_pods(cluster: &Cluster, rng: &mut Rng) -> Vec<Value> {
    let admin = cluster.admin();
    let members = cluster.members();
    let nodes = [members[0].name(), members[members.len() - 1].name()];
    assert_ne!(nodes[0], nodes[1]);
    let mut namespaces = Vec::new();
    let mut pods = Vec::new();
    for namespace in NAMESPACES {
        let metadata = json!({"name": namespace, "labels": labels(rng)});
        namespaces.push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
        for name in PODS {
            let mut pod = fixtures::pod(name, BUSYBOX, "exec sleep 3600");
            pod["metadata"] = json!({"namespace": namespace, "name": name, "labels": labels(rng)});
            pod["metadata"]["labels"]["policy-test"] = name.into();
            pod["spec"]["nodeName"] = nodes[pods.len() % 2].as_str().into();
            let mut ports = container_ports(rng);
            if (namespace, name) == EXPOSED {
                ports.retain(|port| port["protocol"] != "TCP");
                ports.push(json!({"name": "tcp", "containerPort": 80, "hostPort": HOST_PORT}));
            }
            pod["spec"]["containers"][0]["ports"] = ports.into();
            pods.push(pod);
        }
    }
    pods.push(json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": EXPOSED.0, "name": "front"},
        "spec": {
            "ipFamilyPolicy": "RequireDualStack",
            "selector": {"policy-test": EXPOSED.1},
            "ports": [{"port": 8080, "targetPort": 80}],
        },
    }));
    admin.apply(&list(namespaces).to_string());
    admin.apply(&list(pods).to_string());
    admin.recovers("evenkeel kubectl wait pods -A -l policy-test --for condition=Ready --timeout 30s");
    let started: Value = admin.json("evenkeel kubectl get pods -A -l policy-test -o json");
    started["items"].as_array().unwrap().clone()
}

/// From each pod to each other pod, to the Service, and to the host port if that is on its node.
fn routes(admin: &Node, pods: &[Value]) -> Vec<Route> {
    let is_exposed = |pod: &&Value| pod["metadata"]["namespace"] == EXPOSED.0 && pod["metadata"]["name"] == EXPOSED.1;
    let exposed = pods.iter().find(is_exposed).unwrap();
    let service: Value = admin.json(&format!("evenkeel kubectl get service front -n {} -o json", EXPOSED.0));
    let service_addresses: Vec<IpAddr> = serde_json::from_value(service["spec"]["clusterIPs"].clone()).unwrap();
    let mut routes = Vec::new();
    for (family, service_address) in service_addresses.into_iter().enumerate() {
        let address = |pod: &Value, kind: &str| addresses(&pod["status"][kind])[family];
        for client in pods {
            let from = address(client, "podIPs");
            for server in pods.iter().filter(|server| *server != client) {
                for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
                    let ends = PORTS.map(|port| SocketAddr::new(address(server, "podIPs"), port));
                    routes.extend(ends.map(|to| (Probe { from, to, protocol }, to)));
                }
            }
            let mut fronts = vec![SocketAddr::new(service_address, 8080)];
            if client["spec"]["nodeName"] == exposed["spec"]["nodeName"] {
                fronts.push(SocketAddr::new(address(exposed, "hostIPs"), HOST_PORT));
            }
            let end = SocketAddr::new(address(exposed, "podIPs"), 80);
            routes.extend(fronts.into_iter().map(|to| (Probe { from, to, protocol: Protocol::Tcp }, end)));
        }
    }
    routes
}

fn read_objects(admin: &Node) -> Objects {
    let all: Value = admin.await_json("evenkeel kubectl get networkpolicies,namespaces,pods -A -o json");
    let mut objects = Objects::default();
    for object in all["items"].as_array().unwrap() {
        objects.add(object["kind"].as_str().unwrap(), object).unwrap();
    }
    objects
}

/// Changes the labels of a namespace and of its pods.
fn relabel(admin: &Node, rng: &mut Rng) {
    let namespace = pick(rng, &NAMESPACES);
    for objects in [format!("namespace {namespace}"), format!("pods -n {namespace} a b")] {
        let new = labels(rng);
        let change = |key: &str| new[key].as_str().map_or(format!("{key}-"), |value| format!("{key}={value}"));
        admin.kubectl(&format!("label --overwrite {objects} {}", LABEL_KEYS.map(change).join(" ")));
    }
}

/// Waits for a round in which just those probes get through that the reference allows. Returns how many it denies.
#[track_caller]
fn await_agreement(prober: &mut Prober, routes: &[Route], reference: &reference::Cluster, context: &str) -> usize {
    let is_allowed = |(probe, end): &Route| {
        let (from, to) = (reference.end_at(probe.from), reference.end_at(end.ip()));
        reference.judge(&Connection { from, to, protocol: probe.protocol, port: end.port() }).is_allowed()
    };
    let expected = Vec::from_iter(routes.iter().map(is_allowed));
    let probes = Vec::from_iter(routes.iter().map(|(probe, _)| *probe));
    eventually(&format!("the probes to agree with {context}"), || {
        let arrived = prober.round(&probes, &expected);
        let wrong = (0..probes.len()).filter(|index| arrived[*index] != expected[*index]);
        let wrong = Vec::from_iter(wrong.map(|index| format!("{:?} arrived: {}", probes[index], arrived[index])));
        require(wrong.is_empty(), format!("{} differ:\n{}", wrong.len(), wrong[..wrong.len().min(30)].join("\n")))
    });
    expected.iter().filter(|allowed| !**allowed).count()
}

fn explain_names_the_policy(admin: &Node) {
    let (namespace, name) = EXPOSED;
    let policy = |name: &str, spec: Value| {
        let metadata = json!({"namespace": namespace, "name": name});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
    };
    let from_a = json!({"from": [{"podSelector": {"matchLabels": {"policy-test": "a"}}}], "ports": [{"port": "tcp"}]});
    admin.kubectl(&format!("delete networkpolicies --all -n {namespace}"));
    admin.apply(&policy("from-a", json!({"podSelector": {}, "ingress": [from_a]})).to_string());

    let explain = |question: &str| admin.run(&format!("evenkeel network explain -n {namespace} {question}"));
    expect(explain("a service/front:8080"), 0, &["allowed: policy-y/a", "allowed by policy-y/from-a"]);
    let denied = expect(explain(&format!("c {namespace}/{name}:80 -o json")), 0, &[]);
    let denied: Value = serde_json::from_str(&denied.stdout).unwrap();
    assert_eq!(denied["allowed"], false);
    assert_eq!(denied["connections"].as_array().unwrap().len(), 2);
    assert_eq!(denied["connections"][1]["ingress"], json!({"reason": "denied", "policies": ["policy-y/from-a"]}));
    expect(explain("a nobody:80"), 2, &["there is no pod or Service policy-y/nobody"]);
}
