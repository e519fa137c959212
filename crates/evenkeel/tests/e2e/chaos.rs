//! `evenkeel lab chaos`, which the machine runs against a lab's cluster.

use std::process::{Command, Output};

use evenkeel_lab::{Init, Spec};
use serde_json::Value;

use crate::{cluster::Cluster, doctor, harness::scenarios, scenario::runs_long};

fn chaos(cluster: &Cluster, options: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evenkeel"));
    command.args(["lab", "--name", cluster.node(1).lab.name().as_str(), "chaos"]).args(options.split(' '));
    let output = command.output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    output
}

#[test]
fn three_controllers_outlast_a_short_run_of_chaos() {
    let spec = Spec { hosts: 3, init: Init::Systemd, disk_gib: Some(6), ..Spec::default() };
    scenarios!(
        Cluster::create(spec, "").grown_to(3, 0),
        long(doctor::a_lost_quorum_is_named_and_can_be_watched),
        the_rounds_are_those_of_the_seed_and_nothing_is_lost
    );
}

fn the_rounds_are_those_of_the_seed_and_nothing_is_lost(cluster: &Cluster) {
    // Its rounds are short. The first hits etcd and the runtime's files, and the second the pod network.
    let rounds = if runs_long() { 2 } else { 1 };
    let options = format!("--seed 59 --rounds {rounds}");
    let planned = String::from_utf8(chaos(cluster, &format!("{options} --dry-run")).stdout).unwrap();
    let run = chaos(cluster, &format!("{options} --patience 5m -o json"));
    assert!(run.status.success());
    let said = String::from_utf8(run.stderr).unwrap();
    let report = serde_json::from_slice::<Value>(&run.stdout).unwrap();
    assert!(planned.lines().count() > 6 * rounds && planned.lines().all(|line| said.contains(line)), "{planned}");
    assert!(report["faults"].as_object().unwrap().len() >= 3 * rounds, "{report}");
    assert!(report["acknowledgedWrites"].as_u64().unwrap() > 0, "{report}");
}
