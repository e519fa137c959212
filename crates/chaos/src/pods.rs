//! A pod on each node, with a Service and a host port, and the check that these and CoreDNS have come back.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::status::Status;
use evenkeel_lab::{Host, Lab};
use evenkeel_plan::kubernetes::views::Pod;
use serde::Deserialize;
use serde_json::json;

use crate::{inspect, schedule::Nodes};

/// Of the namespace and of the objects in it, which every run on a lab shares.
const NAME: &str = "chaos";
const PORT: u16 = 8080;
const HOST_PORT: u16 = 18080;
const MANIFEST: &str = "/root/chaos-pods.json";
const ANSWERS_WITHIN: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct List {
    items: Vec<Pod>,
}

/// The pods run `evenkeel helper serve`, which answers with the pod's name. Every node has that image.
pub fn deploy(controller: &Host) -> Result<()> {
    let status: Status = inspect::json(controller, "status --local")?;
    let image = status.images.context("the node has not built its images")?.helper;
    let metadata = json!({"name": NAME, "namespace": NAME});
    let labels = json!({"k8s-app": NAME});
    let ports = json!([{"containerPort": PORT, "hostPort": HOST_PORT}]);
    let pod = json!({
        // So a full disk does not evict it.
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": NAME, "image": image, "args": ["serve"], "ports": ports}],
    });
    let items = json!([
        {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": NAME, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}},
        },
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": {"selector": labels, "ports": [{"port": PORT}], "ipFamilyPolicy": "PreferDualStack"},
        },
        {
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": metadata,
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
        },
    ]);
    controller.write(MANIFEST, json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string())?;
    controller.run(["evenkeel", "kubectl", "apply", "-f", MANIFEST])?.success().map(drop)
}

/// Succeeds if the pods are Ready, and each node reaches the Service, and every pod at its address and its host port,
/// in each family that they have.
pub fn check(lab: &Lab, nodes: &Nodes) -> Result<()> {
    let controller = inspect::controllers(lab, nodes)?.into_iter().next().context("there is no controller")?;
    let kubectl = "kubectl --request-timeout 10s get";
    let pods: List = inspect::json(&controller, &format!("{kubectl} pods -A -l 'k8s-app in (kube-dns,{NAME})'"))?;
    let find_service =
        format!("exec evenkeel {kubectl} service -n {NAME} {NAME} -o 'jsonpath={{.spec.clusterIPs[*]}}'");
    let mut targets = Vec::new();
    for address in controller.sh(&find_service)?.success()?.split_whitespace() {
        targets.push((SocketAddr::new(address.parse()?, PORT), NAME));
    }
    ensure!(!targets.is_empty(), "the Service {NAME} has no address");

    let hosts = nodes.keys().map(|number| lab.host(*number)).collect::<Result<Vec<_>>>()?;
    for host in &hosts {
        let (name, addresses) = server_on(&host.name(), &pods.items)?;
        for address in addresses {
            let of_host: IpAddr =
                if address.is_ipv4() { host.ipv4_address().into() } else { host.ipv6_address().into() };
            targets.extend([((address, PORT).into(), name), ((of_host, HOST_PORT).into(), name)]);
        }
    }
    for host in &hosts {
        for (target, name) in &targets {
            let called = host.on_network(|| call(*target, name))?;
            called.with_context(|| format!("{} does not reach {name} at {target}", host.name()))?;
        }
    }
    Ok(())
}

/// The name and addresses of our pod on the node, if all of the node's pods are Ready.
fn server_on<'a>(node: &str, pods: &'a [Pod]) -> Result<(&'a str, Vec<IpAddr>)> {
    let mut server = None;
    for pod in pods.iter().filter(|pod| pod.spec.node_name == node) {
        let name = pod.metadata.name.as_str();
        ensure!(!pod.is_terminating(), "{name} on {node} is Terminating");
        // A ReplicaSet replaces a pod that has ended, and leaves the object.
        if pod.has_finished() {
            continue;
        }
        ensure!(pod.is_ready(), "{name} on {node} is {} and not Ready", pod.status.phase);
        if pod.metadata.namespace.as_deref() == Some(NAME) && !pod.status.pod_ips.is_empty() {
            let addresses = pod.status.pod_ips.iter().map(|address| address.ip.parse::<IpAddr>());
            server = Some((name, addresses.collect::<Result<Vec<_>, _>>()?));
        }
    }
    server.with_context(|| format!("the DaemonSet {NAME} has no pod on {node}"))
}

fn call(target: SocketAddr, name: &str) -> Result<()> {
    let mut stream = TcpStream::connect_timeout(&target, ANSWERS_WITHIN)?;
    stream.set_read_timeout(Some(ANSWERS_WITHIN))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    ensure!(answer.contains(name), "the answer is {answer:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn pod(namespace: &str, phase: &str, ready: &str) -> Value {
        json!({
            "metadata": {"name": format!("{namespace}-a"), "namespace": namespace},
            "spec": {"nodeName": "n1"},
            "status": {"phase": phase, "podIPs": [{"ip": "10.244.0.2"}, {"ip": "fd00:244::2"}], "conditions": [{"type": "Ready", "status": ready}]},
        })
    }

    fn verdict(node: &str, other: Value) -> String {
        let pods: Vec<Pod> = serde_json::from_value(json!([pod(NAME, "Running", "True"), other])).unwrap();
        server_on(node, &pods).map_or_else(|error| error.to_string(), |(name, address)| format!("{name} {address:?}"))
    }

    #[test]
    fn a_pod_that_is_missing_stuck_or_not_ready_has_not_come_back() {
        let dns = |phase, ready| pod("kube-system", phase, ready);
        assert_eq!(verdict("n1", dns("Running", "True")), "chaos-a [10.244.0.2, fd00:244::2]");
        assert_eq!(verdict("n1", dns("Failed", "False")), "chaos-a [10.244.0.2, fd00:244::2]");
        assert_eq!(verdict("n1", dns("Running", "False")), "kube-system-a on n1 is Running and not Ready");
        assert_eq!(verdict("n2", dns("Running", "True")), "the DaemonSet chaos has no pod on n2");
        let mut deleted = dns("Failed", "False");
        deleted["metadata"]["deletionTimestamp"] = json!("2027-01-01T00:00:00Z");
        assert_eq!(verdict("n1", deleted), "kube-system-a on n1 is Terminating");
    }
}
