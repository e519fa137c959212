//! Reboots and power cuts.

use std::{thread, time::Duration};

use evenkeel_lab::Init;

use crate::{
    harness::{Node, await_file, finish},
    wait::recovers,
};

const CA: &str = "/var/lib/evenkeel/pki/ca.crt";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[test]
fn up_survives_power_cuts_at_random_moments() {
    cut_the_power_during_up(1, Init::Systemd);
}

#[test]
#[ignore = "a long variation: another seed, and no systemd"]
fn up_survives_power_cuts_without_systemd() {
    cut_the_power_during_up(2, Init::Plain);
}

/// Cuts once in each part of `up`, a seeded time after that part began, so that a slow machine misses none of them.
fn cut_the_power_during_up(seed: u64, init: Init) {
    let mut random = fastrand::Rng::with_seed(seed);
    let node = Node::boot(init);
    let mut first_ca = None;
    let mut assert_same_ca = || {
        if let Ok(ca) = node.host.read_to_string(CA) {
            assert_eq!(first_ca.get_or_insert_with(|| ca.clone()), &ca, "seed {seed}");
        }
    };
    for (milestone, longest) in [
        ("/var/lib/evenkeel", 2000),
        (CA, 1000),
        ("/run/evenkeel/processes/kube-apiserver", 4000),
        ("/run/evenkeel/processes/kubelet", 3000),
    ] {
        let mut up = node.start(&node.up_command(""));
        await_file(&node, &mut up, milestone);
        let delay = Duration::from_millis(random.u64(..longest));
        thread::sleep(delay);
        // In the instant of the cut, `up` can see systemd die before it dies itself.
        let ended_by_itself = up.has_ended().unwrap();
        node.host.power_off().unwrap();
        let up = finish(up);
        eprintln!("seed {seed}: cut {delay:?} after {milestone} appeared; `up` had status {}", up.status);
        assert!(up.status == 0 || !ended_by_itself, "seed {seed}: {up}");
        assert_same_ca();
        node.host.power_on().unwrap();
    }
    node.up("");
    node.check();
    assert_same_ca();
    assert_eq!(Some(node.kubectl("get configmap kube-root-ca.crt -o 'jsonpath={.data.ca\\.crt}'") + "\n"), first_ca);
}

/// After `outage` the node works again with no command typed, and has its CA and its data.
pub fn comes_back_with_its_data(node: &Node, state: &str, outage: fn(&Node)) {
    node.kubectl("create secret generic kept --from-literal key=value");
    node.sh(&format!("cp {state}/pki/ca.crt first-ca.crt"));
    outage(node);
    node.await_recovery();
    node.sh(&format!("cmp {state}/pki/ca.crt first-ca.crt"));
    assert_eq!(node.sh("evenkeel kubectl get secret kept -o jsonpath={.data.key} | base64 -d"), "value");
}

pub fn reboot(node: &Node) {
    let first_boot = node.host.read(BOOT_ID).unwrap();
    // The reboot ends the command too.
    node.run("systemctl reboot");
    recovers("the next boot", || match node.host.read(BOOT_ID) {
        Ok(boot) if boot != first_boot => Ok(()),
        other => Err(format!("{:?}", other.map(String::from_utf8))),
    });
}

pub fn a_power_cut_that_empties_and_cuts_off_files_loses_nothing(node: &Node) {
    node.deploy_web_after_fault();
    node.kubectl("exec deploy/web -- sh -c 'echo kept > /data/file'");
    comes_back_with_its_data(node, "/var/lib/evenkeel", cut_the_power_and_damage_files);
    node.await_web();
    assert_eq!(node.kubectl("exec deploy/web -- cat /data/file"), "kept");
}

/// A lab's power cut keeps the page cache, so this does by hand what a real one does to files.
fn cut_the_power_and_damage_files(node: &Node) {
    let files = node
        .sh("find /var/lib/evenkeel/pki /var/lib/evenkeel/config /etc/cni/net.d /opt/cni/bin -type f | sort
        find /var/lib/evenkeel/assets -name kube-scheduler -o -name pause.tar");
    node.host.power_off().unwrap();
    for (index, file) in files.lines().enumerate() {
        let content = node.host.read(file).unwrap();
        // Three ways, so that a certificate and its key also differ in their damage.
        let kept = [0, content.len() / 2, content.len().saturating_sub(10)][index % 3];
        node.host.write(file, &content[..kept]).unwrap();
    }
    node.host.power_on().unwrap();
}
