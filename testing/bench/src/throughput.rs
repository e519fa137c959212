//! One TCP stream between pods on two nodes, against the same over a VXLAN link that is made by hand.

use anyhow::{Context, Result};
use evenkeel_lab::Host;
use serde_json::json;

use crate::{
    Setup, cluster, eventually,
    report::{Limit, Row, median},
};

const SECONDS: u32 = 2;

pub fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.fresh_lab(4)?;
    let controller = lab.host(1)?;
    let worker = lab.host(2)?;
    cluster::form(&controller, &[], Some(&worker))?;
    let pods = [End::pod(&controller, &worker)?, End::pod(&controller, &controller)?];
    let mtu = pods[0].mtu()?;
    let link = |one: &Host, other: &Host| anyhow::Ok([End::by_hand(one, other, mtu)?, End::by_hand(other, one, mtu)?]);
    // The link on the nodes pays for kube-proxy and connection tracking too, which tells their cost from the overlay's.
    let sides = [link(&lab.host(3)?, &lab.host(4)?)?, pods, link(&worker, &controller)?];
    let mut rates = [const { Vec::new() }; 3];
    for run in 1..=usize::from(setup.runs_or(9)) {
        for (side, rates) in sides.iter().zip(&mut rates) {
            rates.push(gigabits(side)?);
        }
        let [bare, overlay, on_nodes] = rates.each_ref().map(|rates| rates[run - 1]);
        eprintln!("throughput, run {run}: overlay {overlay:.2}, on the nodes {on_nodes:.2}, bare {bare:.2} Gbit/s");
    }
    let [bare, overlay, on_nodes] = rates;
    Ok(vec![
        Row::median("pod to pod, over the overlay", &overlay, " Gbit/s"),
        Row::median("over a hand-made VXLAN link between the same nodes", &on_nodes, " Gbit/s"),
        Row::median("over one between bare hosts", &bare, " Gbit/s"),
        Row::goal("against the link on the nodes", median(&overlay) / median(&on_nodes), "", Limit::AtLeast(0.95)),
        Row::goal("against the link on bare hosts", median(&overlay) / median(&bare), "", Limit::AtLeast(0.95)),
    ])
}

pub fn gigabits([sender, receiver]: &[End; 2]) -> Result<f64> {
    let server = receiver.host.spawn(["sh", "-c", &receiver.inside("iperf3 --server --one-off --forceflush")])?;
    eventually("iperf3", || server.stdout().contains("listening").then_some(()).with_context(|| server.stderr()))?;
    let client = format!("iperf3 --client {} --time {SECONDS} --connect-timeout 5000 --json", receiver.address);
    let report = cluster::json(&sender.host, &sender.inside(&client))?;
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    let bits = bits.with_context(|| format!("iperf3 measured nothing: {}", report["error"]))?;
    server.wait()?;
    Ok(bits / 1e9)
}

/// A network namespace in a host, by the path at which it is mounted.
pub struct End {
    host: Host,
    namespace: String,
    pub address: String,
}

impl End {
    /// Starts a pod in the namespace `default`, with the name of its node.
    pub fn pod(controller: &Host, node: &Host) -> Result<Self> {
        let status = cluster::json(node, "evenkeel status --local -o json")?;
        let image = status["images"]["helper"].as_str().context("`status` names no helper image")?;
        let name = node.name();
        let placed = json!({"spec": {"nodeName": node.name()}});
        let pod = cluster::json(
            controller,
            &format!(
                "evenkeel kubectl wait --for=create serviceaccount/default --timeout=2m >&2
                 evenkeel kubectl run {name} --image {image} --overrides '{placed}' -- serve >&2
                 evenkeel kubectl wait --for=condition=Ready pod/{name} --timeout=2m -o json"
            ),
        )?;
        let address = pod["status"]["podIP"].as_str().context("the pod has no address")?;
        let has_address = |namespace: &&str| {
            node.sh(&format!("nsenter --net={namespace} ip address show to {address}"))
                .is_ok_and(|shown| !shown.stdout.is_empty())
        };
        let namespaces = node.sh("grep ' nsfs ' /proc/self/mounts | cut -d ' ' -f 2")?.success()?;
        let namespace = namespaces.lines().find(has_address).context("no namespace has the pod's address")?;
        Ok(Self { host: node.clone(), namespace: namespace.into(), address: address.into() })
    }

    fn by_hand(host: &Host, peer: &Host, mtu: u64) -> Result<Self> {
        let [own, peer] = [host, peer].map(|host| host.ipv4_address().octets()[3]);
        host.sh(&format!("set -- {own} {peer} {mtu}\n{}", include_str!("hand-made-vxlan.sh")))?.success()?;
        Ok(Self { host: host.clone(), namespace: "/run/netns/pod".into(), address: format!("10.200.{own}.2") })
    }

    fn mtu(&self) -> Result<u64> {
        let links = cluster::json(&self.host, &self.inside("ip -json link show eth0"))?;
        links[0]["mtu"].as_u64().context("the pod's link has no MTU")
    }

    /// Sockets that the work opens stay in the namespace.
    pub fn on_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        self.host.on_named_network(self.namespace.rsplit('/').next().unwrap_or_default(), work)
    }

    fn inside(&self, command: &str) -> String {
        format!("exec nsenter --net={} {command}", self.namespace)
    }
}
