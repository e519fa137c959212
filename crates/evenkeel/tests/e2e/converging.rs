//! No change, no action; and what has drifted is repaired.

use std::{collections::BTreeSet, thread, time::Duration};

use crate::harness::{Node, STATE};

/// `find`'s starting points for the files that evenkeel writes, which leaves out what etcd and containerd write,
/// and the backups that come by the clock.
pub const OUR_FILES: &str = "/var/lib/evenkeel /run/evenkeel /etc/cni /opt/cni \
    $(find /etc/systemd -name evenkeel.service) \
    \\( -path /var/lib/evenkeel/etcd -o -name snapshots -type d -o -name containerd -type d \\) -prune -o";

/// Each lasting process, each file of ours with the time of its last change, and each line of the agent's log.
fn snapshot(node: &Node) -> BTreeSet<String> {
    let status = node.status();
    let supervised = status.components.iter().map(|component| format!("{} {:?}", component.name, component.pid));
    // Only a container's first process leads a session: httpd forks for every readiness probe.
    let seen = node.sh(&format!(
        "ps -o pid=,sid=,comm= -C coredns,httpd | awk '$1 == $2' || true
        find {OUR_FILES} ! -type d -printf '%p %i %m %s %C@\\n'
        grep -nv 'saved the backup' /var/log/evenkeel/agent.log"
    ));
    seen.lines()
        .map(|line| line.trim().into())
        .chain(supervised)
        .chain([format!("agent {}", status.agent.pid)])
        .collect()
}

/// What a node runs and has written, to show later that it has done nothing.
pub struct Baseline<'a> {
    node: &'a Node,
    before: BTreeSet<String>,
}

impl<'a> Baseline<'a> {
    pub fn of(node: &'a Node) -> Self {
        let before = snapshot(node);
        assert!(before.iter().any(|line| line.contains("ca.crt")), "{before:#?}");
        Self { node, before }
    }

    #[track_caller]
    pub fn assert_after(&self, what: &str) {
        let now = snapshot(self.node);
        let gone = Vec::from_iter(self.before.difference(&now));
        let new = Vec::from_iter(now.difference(&self.before));
        assert!(gone.is_empty() && new.is_empty(), "{} after {what}\ngone: {gone:#?}\nnew: {new:#?}", self.node.name());
    }
}

pub fn a_second_up_changes_nothing(node: &Node) {
    let baseline = Baseline::of(node);
    for binary in [" coredns", " httpd"] {
        assert!(baseline.before.iter().any(|line| line.ends_with(binary)), "{:#?}", baseline.before);
    }
    node.up("");
    baseline.assert_after("the same command");
    node.sh("evenkeel up");
    baseline.assert_after("`up` with no arguments");
}

pub fn a_quiet_minute_changes_nothing(node: &Node) {
    let baseline = Baseline::of(node);
    // The minute is the claim itself, not a wait for something.
    thread::sleep(Duration::from_secs(60));
    baseline.assert_after("a quiet minute");
}

pub fn drifted_content_is_repaired_with_no_command(node: &Node) {
    let before = node.status();
    node.sh(&format!(
        "sha256sum $(find {STATE}/config -type f) {STATE}/pki/ca.crt /etc/cni/net.d/* /opt/cni/bin/loopback > sums
        for file in $(find {STATE}/config -type f) /etc/cni/net.d/*; do echo '# edited' >> $file; done
        rm {STATE}/pki/ca.crt /opt/cni/bin/loopback"
    ));
    node.recovers("sha256sum --check --quiet sums");
    node.recovers(r#"evenkeel metrics | grep 'evenkeel_repairs_total{kind="file"} [1-9]'"#);
    node.await_recovery();
    assert_eq!(node.restarted_since(&before), [], "they run with the right files already");
}

pub fn drifted_modes_are_repaired_but_not_in_volumes_or_images(node: &Node) {
    node.kubectl("exec deploy/web -- sh -c 'echo data > /data/file'");
    let others = format!(
        "/var/lib/kubelet/pods/*/volumes/*empty-dir/data/file $(find {STATE}/containerd -name busybox -type f)"
    );
    let ours =
        format!("{STATE}/pki {STATE}/config {STATE}/assets {STATE}/etcd {STATE}/node {STATE}/*.json /var/log/evenkeel");
    node.sh(&format!(
        "find {STATE} -maxdepth 0 -printf '%m %p\\n' > modes
        find {ours} ! -type l -printf '%m %p\\n' >> modes
        chmod -R a+rwx {ours}
        chmod 777 {STATE} {others}"
    ));
    node.recovers("diff modes <(cut -d ' ' -f 2 modes | xargs stat -c '%a %n')");
    node.up("");
    assert_eq!(node.sh(&format!("stat -c %a {others} | sort -u")), "777");
    node.await_web();
}
