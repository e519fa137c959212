//! One controller, as its cluster grows to 5,000 Nodes of which 1,000 have an agent.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::node_api::NodeInfo;
use evenkeel_testkit::usage::{self, Usage};

use crate::{
    agents::{Agents, Counts},
    ground::Ground,
    overlay_host,
    place::Place,
    print,
};

/// How many Nodes there are beside the controller's and one host's, and how many of them have an agent.
const SIZES: [(u16, u16); 2] = [(500, 100), (5000, 1000)];
const JOINING_AT_ONCE: u16 = 100;
/// Longer than a long poll, and than the pause of any task that writes.
const IDLE: Duration = Duration::from_secs(65);

pub fn measure(ground: &Ground) -> Result<()> {
    let agents = Agents::prepare(ground)?;
    let counts = Arc::<Counts>::default();
    let host = [Place::host(1)];
    overlay_host::build(ground, &host)?;
    let mut objects = 0;
    let mut joined = 0;
    for (nodes, with_agents) in SIZES {
        println!("One controller, {nodes} Nodes and {with_agents} agents");
        ground.in_crowd(ground.api.create_all((objects..nodes - with_agents).map(Place::object), true))?;
        objects = nodes - with_agents;
        while joined < with_agents {
            let woken = counts.woken.load(Relaxed);
            let repeated = counts.repeated.load(Relaxed);
            let start = Instant::now();
            ground.in_crowd(agents.join((joined + 1..=joined + JOINING_AT_ONCE).map(Place::agent), &counts))?;
            joined += JOINING_AT_ONCE;
            eprintln!("  {joined} agents after another {:.1?}", start.elapsed());
            let woken = counts.woken.load(Relaxed) - woken;
            if joined == with_agents {
                print("the last 100 joins, all at once", start.elapsed().as_secs_f64(), "s");
                print("  long polls of the others that they ended", woken as f64, "");
                print("  requests that were made again", (counts.repeated.load(Relaxed) - repeated) as f64, "");
            }
            ensure!(woken < usize::from(JOINING_AT_ONCE), "{JOINING_AT_ONCE} joins have ended {woken} long polls");
        }
        list_nodes(ground, with_agents)?;

        let start = Instant::now();
        let peers = usize::from(nodes) + 1;
        let hosts = overlay_host::start(ground, &host)?;
        overlay_host::await_peers(ground, &hosts, peers)?;
        print("a node's overlay: from its start until it has every route", start.elapsed().as_secs_f64(), "s");
        let cost = overlay_host::cost_of_a_change(ground, &hosts, peers)?;
        print("  its CPU time for one Node that comes or goes", cost.as_secs_f64() * 1e3, "ms");
        let before = overlay_host::usage(ground, &hosts)?;
        stay_idle(ground)?;
        print_usage("a node's overlay", before, overlay_host::usage(ground, &hosts)?);
        overlay_host::stop(ground, hosts)?;
        // So that its next start is that of a new node.
        ground.crowd.sh(&format!("ip -netns {} link delete flannel.1", host[0].name()))?.success()?;
    }
    Ok(())
}

fn list_nodes(ground: &Ground, agents: u16) -> Result<()> {
    let start = Instant::now();
    let listed = ground.controller.sh("evenkeel node list -o json")?;
    print("`node list`, which asks every agent", start.elapsed().as_secs_f64(), "s");
    let nodes: Vec<NodeInfo> = serde_json::from_str(&listed.stdout).with_context(|| listed.to_string())?;
    let answers = nodes.iter().filter(|node| node.answers).count();
    ensure!(answers == usize::from(agents) + 1, "only {answers} nodes have answered the controller");
    Ok(())
}

fn stay_idle(ground: &Ground) -> Result<()> {
    let before = by_name(ground)?;
    let watch = format!("timeout {} etcdctl watch --prefix / --write-out fields || test $? = 124", IDLE.as_secs());
    let watched = ground.controller.sh(&watch)?.success()?;
    for (name, after) in by_name(ground)? {
        if ["evenkeel", "etcd", "kube-apiserver"].contains(&name.as_str()) {
            print_usage(&name, before.get(&name).copied().unwrap_or_default(), after);
        }
    }
    let keys = watched.lines().filter_map(|line| line.strip_prefix("\"Key\" : \"")?.strip_suffix('"'));
    // Upstream's own leases show that the watch has worked.
    let (leases, others): (Vec<_>, Vec<_>) = keys.partition(|key| key.contains("leases/"));
    ensure!(!leases.is_empty(), "the watch of etcd has seen nothing");
    print("idle: writes to etcd, other than of leases", others.len() as f64, "");
    others.iter().take(10).for_each(|key| println!("    {key}"));
    let ours = leases.iter().chain(&others).filter(|key| key.starts_with("/evenkeel/") || key.contains("/agent-"));
    ensure!(ours.count() == 0, "the idle cluster has written to its record, or to the Node of an agent");
    Ok(())
}

fn by_name(ground: &Ground) -> Result<BTreeMap<String, Usage>> {
    Ok(usage::by_name(usage::processes(&ground.controller)?.into_values()))
}

fn print_usage(what: &str, before: Usage, after: Usage) {
    print(&format!("idle: {what}, PSS"), after.pss_mib, "MiB");
    print("  its CPU", 100.0 * after.cpu.saturating_sub(before.cpu).div_duration_f64(IDLE), "% of a core");
}
