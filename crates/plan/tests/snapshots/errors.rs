//! Config mistakes, a component's failure, and preflight findings.

use std::{fmt::Write, time::Duration};

use evenkeel_api::{
    layout::{DEFAULT_STATE, Layout},
    membership::Role,
};
use evenkeel_config::{Component, Config, Paths};
use evenkeel_plan::{
    components::{
        failure::{component_failure, describe_exit},
        render::{preview, try_render},
        supervise::Exit,
    },
    host::facts::{Cgroups, Disk, Facts, Holder, Interface, KernelFeature, Listener, Route},
    node::preflight::{self, Needs},
};
use insta::assert_snapshot;

use crate::fixtures::{DEFAULTS, identity, load, show_diagnosis, show_problems, try_load};

fn load_errors(yaml: &str) -> String {
    let mut text = String::new();
    for problem in try_load(yaml).err().unwrap() {
        writeln!(text, "{problem}").unwrap();
    }
    text
}

#[test]
fn config_with_bad_syntax() {
    assert_snapshot!(load_errors("kind: Cluster\napi:\n  extraNames: [a.example.com\nname: shop\n"));
}

#[test]
fn config_with_wrong_keys_and_values() {
    let yaml = "\
kind: Cluster
kubernetes: {version: 1.20.0}
netwrok: {}
network:
  provider: calico
  podCIDRs: [10.96.0.0/16]
host:
  files:
    /etc/motd: {contentFile: missing.txt}
---
kind: Node
name: Not_A_Name
address: 192.0.2
";
    assert_snapshot!(load_errors(yaml));
}

#[test]
fn config_that_cannot_be_rendered() {
    let yaml = "\
components:
  etcd:
    args: {--data-dir: /data}
  kube-apiserver:
    args: {--secure-port: 10259}
  kube-controller-manager:
    args: {--secure-port: high}
  kubelet:
    config: {cgroupDriver: cgroupfs}
addons:
  coredns:
    values: {upstream: [192.0.2.53]}
";
    let loaded = load(yaml);
    assert_snapshot!(show_problems(try_render(&loaded.config), &loaded.origins));
}

fn failure(yaml: &str, component: Component, exit: Exit, log: &str) -> String {
    let loaded = load(yaml);
    let rendered = preview(&loaded.config, None, &identity(1), Role::Controller).unwrap();
    let settings = &rendered.processes[&component].settings;
    let message = describe_exit(component, exit, Some(Duration::from_millis(200)));
    show_diagnosis(&component_failure(component, message, log, settings, &loaded.origins))
}

#[test]
fn component_rejects_a_flag() {
    let yaml = "components:\n  kubelet:\n    args:\n      --v: 2\n      --foo: bar\n";
    let log = "Error: unknown flag: --foo\nUsage:\n  kubelet [flags]\n";
    assert_snapshot!(failure(yaml, Component::Kubelet, Exit::Status(1), log));
}

#[test]
fn component_panics() {
    let log = "opening the database\npanic: bad page\n\ngoroutine 1 [running]:\nmain.run()\n";
    assert_snapshot!(failure(DEFAULTS, Component::Etcd, Exit::Signal(6), log));
}

fn good_host() -> Facts {
    let interface = Interface {
        name: "eth0".into(),
        up: true,
        mtu: 1500,
        addresses: vec!["192.0.2.1/24".parse().unwrap()],
        ..Interface::default()
    };
    let controllers = ["cpu", "cpuset", "memory", "pids"].map(String::from).into();
    let disk = Disk { mount_point: "/var".into(), free_bytes: 50 << 30, shared: true, ..Disk::default() };
    Facts {
        privileged: true,
        host_name: "n1".into(),
        kernel_release: "6.1.0-18-amd64".into(),
        cgroups: Cgroups { v2: true, writable: true, controllers, has_pods: false },
        memory_bytes: 4 << 30,
        binaries: [("nft".into(), Ok("nftables v1.0.6".into()))].into(),
        interfaces: vec![interface],
        routes: vec![route("0.0.0.0/0", "eth0")],
        resolvers: vec![[192, 0, 2, 53].into()],
        disks: [(DEFAULT_STATE.into(), disk)].into(),
        ..Facts::default()
    }
}

fn route(destination: &str, interface: &str) -> Route {
    Route { destination: destination.parse().unwrap(), interface: Some(interface.into()), ..Route::default() }
}

fn findings(facts: &Facts) -> String {
    let config = Config::default();
    let rendered = preview(&config, None, &identity(1), Role::Controller).unwrap();
    let needs = Needs {
        identity: identity(1),
        ports: rendered.ports(),
        network: config.cluster.network,
        overlay_interface: None,
        layout: Layout::new(&Paths::default()),
        etcd_members: vec![Component::Etcd],
        claims: None,
        own_pids: Vec::new(),
    };
    let mut text = String::new();
    for finding in preflight::judge(facts, &needs) {
        let severity = if finding.fatal { "failure" } else { "warning" };
        writeln!(text, "{severity}: {}\n  fix: {}", finding.message, finding.fix).unwrap();
    }
    text
}

#[test]
fn preflight_without_root() {
    assert_snapshot!(findings(&Facts { privileged: false, ..good_host() }));
}

#[test]
fn preflight_with_many_faults() {
    let mut facts = good_host();
    assert_eq!(findings(&facts), "");
    facts.kernel_release = "5.4.0-150-generic".into();
    facts.missing_features.insert(KernelFeature::Overlay);
    facts.cgroups.controllers.remove("memory");
    facts.memory_bytes = 1 << 30;
    facts.binaries.insert("mount".into(), Err("it is not installed".into()));
    facts.firewalls.push("ufw".into());
    facts.resolvers.clear();
    facts.routes.push(route("10.244.0.0/24", "tun0"));
    facts.kubelets.push(Holder { pid: 70, session: 70, name: "kubelet".into() });
    let nginx = Holder { pid: 80, session: 80, name: "nginx".into() };
    facts.listeners.push(Listener { address: "0.0.0.0:6443".parse().unwrap(), holder: Some(nginx) });
    for disk in facts.disks.values_mut() {
        disk.free_bytes = 1 << 30;
    }
    assert_snapshot!(findings(&facts));
}
