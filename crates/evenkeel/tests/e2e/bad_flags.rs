//! A component that cannot start, does not last or ignores a setting fails `up` at once and by name.

use evenkeel_config::Component::{self, *};
use evenkeel_lab::Init;

use crate::harness::{Node, expect, finish};

/// Runs `up` with `--foo=lish` on the component. Its timeout is far beyond the harness's own.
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

/// `settings` are on line 3, and have the field at `path` below the component.
#[track_caller]
fn up_fails_for_an_unknown_field(node: &Node, component: Component, settings: &str, path: &str) {
    let config = format!("components:\n  {component}:\n    {settings}\n");
    let words = [
        &format!("{component} does not know the field"),
        &format!("cluster.yaml:3, components.{component}.{path}"),
        "rolled back",
    ];
    expect(node.run(&format!("{} --timeout 1h", node.up_command(&config))), 1, &words);
    node.await_status("the node to be healthy", |status| status.healthy);
    // Nor does a component complain of what we have rendered.
    assert!(!node.sh("evenkeel status --local").contains("does not know"));
}

pub fn a_misspelt_field_is_rolled_back(node: &Node) {
    up_fails_for_an_unknown_field(node, Kubelet, "config: {systemReserverd: {memory: 1Gi}}", "config.systemReserverd");
    node.sh("! grep systemReserverd /var/lib/evenkeel/config/kubelet.json");
}

/// It needs containerd 2, as earlier ones do not complain.
pub fn a_misspelt_field_of_each_component_is_rolled_back(node: &Node) {
    for (component, settings, path) in [
        (KubeProxy, "config: {nftables: {syncPeriode: 5s}}", "config.nftables.syncPeriode"),
        (KubeScheduler, "config: {profiles: [{schedulername: a}]}", "config.profiles.0.schedulername"),
        (Containerd, "config: {debug: {levle: info}}", "config.debug.levle"),
        (
            Containerd,
            "config: {plugins: {io.containerd.cri.v1.runtime: {cni: {dir: a}}}}",
            "config.plugins.io.containerd.cri.v1.runtime.cni.dir",
        ),
        (
            KubeApiserver,
            "config: {auditPolicy: {rules: [{level: None, verb: [get]}]}}",
            "config.auditPolicy.rules.0.verb",
        ),
        (Etcd, "env: {ETCD_QUOTA_BYTES: 1}", "env.ETCD_QUOTA_BYTES"),
    ] {
        up_fails_for_an_unknown_field(node, component, settings, path);
    }
}

#[test]
fn up_names_a_component_that_fails_and_needs_no_reset() {
    up_names_these_and_needs_no_reset(&[Etcd, KubeApiserver]);
}

#[test]
#[ignore = "a long variation: every component"]
fn up_names_each_component_that_fails() {
    up_names_these_and_needs_no_reset(&[
        Etcd,
        Containerd,
        KubeApiserver,
        KubeControllerManager,
        KubeScheduler,
        KubeProxy,
    ]);
}

fn up_names_these_and_needs_no_reset(components: &[Component]) {
    let node = Node::boot(Init::Systemd);
    // With the kubelet last, the node still has a pod to run when the next `up` is disturbed.
    for component in components.iter().copied().chain([Kubelet]) {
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
    node.check();
}
