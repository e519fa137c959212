//! Every fault that the lab can cause is repaired or reported, and never silent. The table is in `testing/testkit`.

use std::fmt::Display;

use evenkeel_testkit::faults::{self, Fault, Outcome};
use serde_json::json;

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    healing,
    network_repairs::repairs,
    scenario::run_closures,
    servers,
    wait::{eventually, recovers, require},
};

#[test]
#[ignore = "a long variation: half of the table of faults"]
fn no_fault_between_nodes_is_silent() {
    none_is_silent(&healing::cluster(1, 1), faults::between_nodes());
}

#[test]
#[ignore = "a long variation: half of the table of faults"]
fn no_fault_within_a_node_is_silent() {
    none_is_silent(&healing::cluster(3, 0), faults::within_a_node());
}

/// The rows that are quick, and that no other scenario causes.
pub fn no_quick_fault_is_silent(cluster: &Cluster) {
    for fault in faults::all().iter().filter(|fault| fault.is_quick) {
        eprintln!("fault: {}", fault.name);
        is_not_silent(cluster, fault);
    }
}

/// Otherwise every repair would pass.
pub fn the_workload_notices_a_fault(cluster: &Cluster) {
    cluster.node(2).block_dns();
    let verdict = servers::work(cluster);
    cluster.node(2).unblock();
    assert!(verdict.is_err_and(|why| why.contains("exec ds/server-n")));
    servers::await_sound(cluster);
}

fn none_is_silent(cluster: &Cluster, faults: Vec<Fault>) {
    let rows = faults.iter().map(|fault| (fault.name, move |cluster: &Cluster| is_not_silent(cluster, fault)));
    run_closures(cluster, &Vec::from_iter(rows));
}

fn is_not_silent(cluster: &Cluster, fault: &Fault) {
    let lab = &cluster.node(1).lab;
    let mut undo = Undo { cluster, fault: Some(fault) };
    let count = || fault.counted_as.map(|kind| repairs(cluster.node(2), kind));
    let counted_before = count();
    fault.cause(lab).unwrap();
    match fault.outcome {
        Outcome::Repaired => recovers(&format!("a repair after {}", fault.name), || {
            fault.check_repair(lab).map_err(text)?;
            require(counted_before.is_none() || count() > counted_before, "no repair is counted")?;
            works_and_is_healthy(cluster)
        }),
        Outcome::Reported(words) => await_failure(cluster, "evenkeel status", words),
        Outcome::Diagnosed(words) => await_failure(cluster, "evenkeel doctor", words),
    }
    undo.fault = None;
    if fault.undo(lab).unwrap() {
        recovers(&format!("health to return after {}", fault.name), || works_and_is_healthy(cluster));
    }
}

/// Keeps a row that fails from failing the later ones.
struct Undo<'a> {
    cluster: &'a Cluster,
    fault: Option<&'a Fault>,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.fault.map(|fault| fault.undo(&self.cluster.node(1).lab)) {
            eprintln!("cannot undo the fault: {error:#}");
        }
    }
}

#[track_caller]
fn await_failure(cluster: &Cluster, command: &str, words: &[&str]) {
    eventually(&format!("`{command}` to fail and say {words:?}"), || {
        let finished = cluster.node(1).run(command);
        require(finished.status == 1 && words.iter().all(|word| finished.stdout.contains(word)), finished)
    });
}

/// `status` is asked first because that is cheap, and again because a fault may have taken effect meanwhile.
fn works_and_is_healthy(cluster: &Cluster) -> Result<(), String> {
    let is_healthy = || cluster.node(1).run("evenkeel status").success().map(drop).map_err(text);
    is_healthy()?;
    a_new_pod_works(cluster)?;
    servers::work(cluster)?;
    is_healthy()
}

/// It is written to the API, starts on n2, writes to its disk, and fetches many full-sized packets from n1 by name.
fn a_new_pod_works(cluster: &Cluster) -> Result<(), String> {
    let script =
        "until busybox timeout 3 wget -qO /data/copy http://server-n1/large; do sleep 1; done; test -s /data/copy";
    let mut new = pod("new", BUSYBOX, script);
    new["metadata"] = json!({"generateName": "new-"});
    new["spec"]["nodeName"] = json!("n2");
    new["spec"]["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    new["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    let controller = cluster.node(1);
    controller.host.write("/root/new-pod.json", new.to_string()).map_err(text)?;
    let run = "pod=$(timeout 10 evenkeel kubectl create -f new-pod.json -o name)
        trap 'timeout 10 evenkeel kubectl delete $pod --wait=false' EXIT
        evenkeel kubectl wait $pod --for 'jsonpath={.status.phase}=Succeeded' --timeout 30s";
    controller.run(run).success().map(drop).map_err(text)
}

fn text(error: impl Display) -> String {
    format!("{error:#}")
}
