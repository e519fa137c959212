//! A web server on each of two nodes, which shows whether the cluster works with no help from evenkeel's own checks.

use std::net::SocketAddr;

use serde_json::json;

use crate::{cluster::Cluster, fixtures::BUSYBOX, wait::recovers};

pub const HOST_PORT: u16 = 8090;
const NODES: [usize; 2] = [1, 2];

/// Gives `nN` a DaemonSet and a Service, both `server-nN`. The pod answers with its node's name, and at `/large` with 48 KiB.
#[track_caller]
pub fn deploy(cluster: &Cluster) {
    let mut items = Vec::new();
    for node in NODES.map(|number| format!("n{number}")) {
        let metadata = json!({"name": format!("server-{node}")});
        let labels = json!({"app": "server", "node": node});
        let container = json!({
            "name": "server",
            "image": BUSYBOX,
            "command": ["sh", "-c", format!("echo {node} > /tmp/index.html; busybox seq 9999 > /tmp/large; exec httpd -f -p 8080 -h /tmp")],
            "ports": [{"containerPort": 8080, "hostPort": HOST_PORT}],
        });
        let pod = json!({
            "nodeSelector": {"kubernetes.io/hostname": node},
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        });
        items.push(json!({
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": metadata,
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
        }));
        items.push(json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": {"selector": labels, "ports": [{"port": 80, "targetPort": 8080}]},
        }));
    }
    cluster.node(1).apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    await_sound(cluster);
}

#[track_caller]
pub fn pod_on(cluster: &Cluster, number: usize) -> String {
    let name = "-o 'jsonpath={.items[0].metadata.name}'";
    cluster.node(1).recovers(&format!("evenkeel kubectl get pods -l app=server,node=n{number} {name}"))
}

/// One try: both pods call both Services by name, and both hosts call both Services and both host ports.
pub fn work(cluster: &Cluster) -> Result<(), String> {
    let run = |number, script: &str| cluster.node(number).run(script).success().map_err(|error| error.to_string());
    let kubectl = "timeout 10 evenkeel kubectl";
    let listed = run(1, &format!("{kubectl} get services server-n1 server-n2 -o 'jsonpath={{..spec.clusterIP}}'"))?;
    let mut from_a_pod = Vec::new();
    let mut from_a_host = Vec::new();
    for (number, service) in NODES.into_iter().zip(listed.split_whitespace()) {
        from_a_pod.push(format!("test $(busybox timeout 2 wget -qO- http://server-n{number}) = n{number}"));
        let service = service.parse().map_err(|_| format!("`{service}` is no address"))?;
        for address in [SocketAddr::new(service, 80), SocketAddr::new(cluster.node(number).host.address(), HOST_PORT)] {
            from_a_host.push(format!("curl -sSf --max-time 2 'http://{address}' | grep -x n{number}"));
        }
    }
    for number in NODES {
        run(number, &from_a_host.join("\n"))?;
        run(1, &format!("{kubectl} exec ds/server-n{number} -- sh -ec '{}'", from_a_pod.join("; ")))?;
    }
    Ok(())
}

#[track_caller]
pub fn await_sound(cluster: &Cluster) {
    recovers("the servers to work", || work(cluster));
    cluster.await_healthy();
}
