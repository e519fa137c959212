//! A component that cannot start, or does not last, fails `up` at once and by name.

use evenkeel_config::Component::{self, *};
use evenkeel_lab::Init;

use crate::harness::{Node, expect, finish};

/// Runs `up` with `--foo=lish` on the component. Its timeout is far beyond the harness's patience.
#[track_caller]
pub fn up_fails_for_a_bad_flag(node: &Node, component: Component) {
    let config =
        format!("apiVersion: evenkeel/v1\nkind: Cluster\ncomponents:\n  {component}:\n    args:\n      --foo: lish\n");
    let complaint = match component {
        Etcd | Containerd => "flag provided but not defined: -foo",
        _ => "unknown flag: --foo",
    };
    expect(
        node.run(&format!("{} --timeout 1h", node.up_command(&config))),
        1,
        &[&format!("{component} exited"), complaint, &format!("cluster.yaml:6, components.{component}.args")],
    );
}

#[test]
fn up_names_each_component_that_fails_and_needs_no_reset() {
    let node = Node::boot(Init::Systemd);
    // With the kubelet last, the node still has a pod to run when the next `up` is disturbed.
    for component in [Etcd, Containerd, KubeApiserver, KubeControllerManager, KubeScheduler, KubeProxy, Kubelet] {
        up_fails_for_a_bad_flag(&node, component);
    }

    let corrected = "kind: Cluster";
    // So that verification cannot end before the kill, however late that comes.
    node.block_dns();
    let up = node.start(&format!("{} --timeout 1h", node.up_command(corrected)));
    let status =
        node.await_status("the components to start", |now| now.of(Kubelet).healthy && now.of(KubeProxy).healthy);
    node.sh(&format!("kill -9 {}", status.of(KubeProxy).pid.unwrap()));
    expect(finish(up), 1, &["kube-proxy"]);
    node.unblock();

    node.up(corrected);
    node.sh("evenkeel check");
}
