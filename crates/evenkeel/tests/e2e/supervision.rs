//! The agent, and the processes that it keeps running.

use std::{
    net::TcpListener,
    time::{Duration, Instant},
};

use evenkeel_config::Component::{self, *};
use evenkeel_lab::{Init, Signal};

use crate::harness::{Node, eventually, expect, finish, scenarios};

#[test]
fn components_outlive_the_agent_and_come_back() {
    let node = Node::running(Init::Systemd, "");
    scenarios!(
        node,
        the_agent_is_killed_and_restarted_unnoticed,
        killed_components_come_back,
        frozen_components_come_back,
        the_operator_overrules_the_agent,
        a_component_that_keeps_failing_backs_off,
        logs_are_shown_followed_and_rotated,
        check_fails_when_only_real_work_shows_the_fault,
    );
}

#[test]
#[ignore = "a long variation: every component is killed and frozen in turn"]
fn each_killed_or_frozen_component_comes_back() {
    let node = Node::running(Init::Systemd, "");
    for component in Component::ALL {
        signal_and_await_successors(&node, "KILL", &[component]);
        signal_and_await_successors(&node, "STOP", &[component]);
    }
    node.await_working();
}

fn the_agent_is_killed_and_restarted_unnoticed(node: &Node) {
    let before = node.status();
    // curl, because kubectl would retry a failed request.
    let curl = node.curl_as_admin();
    let mut requests = node.start(&format!(
        "until test -e enough; do {curl} -o /dev/null https://n1:6443/api/v1/namespaces; echo answered; done"
    ));
    for command in ["kill -9 $(systemctl show --value -p MainPID evenkeel)", "systemctl restart evenkeel"] {
        let (agent, answered) = (node.status().agent.pid, requests.stdout().lines().count());
        node.sh(command);
        node.await_status("a new agent", |now| now.agent.pid != agent && now.healthy);
        node.sh("evenkeel check");
        assert_eq!(node.restarted_since(&before), [], "after {command}");
        assert!(!requests.has_ended().unwrap(), "a request failed: {}", requests.stderr());
        assert!(requests.stdout().lines().count() > answered);
    }
    node.sh("touch enough");
    expect(finish(requests), 0, &[]);
}

fn signal_and_await_successors(node: &Node, signal: &str, components: &[Component]) {
    let before = node.await_status("the node to be healthy", |now| now.healthy);
    let pids: Vec<_> = components.iter().map(|name| before.of(*name).pid.unwrap().to_string()).collect();
    node.sh(&format!("kill -{signal} {}", pids.join(" ")));
    node.await_status(&format!("successors of {components:?}"), |now| {
        now.healthy && components.iter().all(|name| now.of(*name).pid != before.of(*name).pid)
    });
    node.until(&format!("! ps -p {}", pids.join(",")));
}

/// They were adopted in the scenario before, so the agent is not their parent.
fn killed_components_come_back(node: &Node) {
    signal_and_await_successors(node, "KILL", &[KubeApiserver]);
    signal_and_await_successors(node, "KILL", &Component::ALL);
    assert!(node.status().components.iter().all(|component| component.restarts > 0));
    node.await_working();
}

/// One for each kind of health check.
fn frozen_components_come_back(node: &Node) {
    signal_and_await_successors(node, "STOP", &[Etcd, Containerd, KubeProxy]);
    node.await_working();
}

fn the_operator_overrules_the_agent(node: &Node) {
    let before = node.status();
    node.sh("evenkeel restart kube-proxy");
    assert_eq!(node.restarted_since(&before), [KubeProxy]);
    assert!(node.status().of(KubeProxy).healthy);

    node.sh("evenkeel stop kube-scheduler");
    let agent = node.status().agent.pid;
    node.sh("systemctl restart evenkeel");
    let status = node.await_status("a new agent", |now| now.agent.pid != agent && now.of(Kubelet).healthy);
    assert_eq!((&*status.of(KubeScheduler).state, status.of(KubeScheduler).pid), ("stopped", None));
    expect(node.run("evenkeel status"), 1, &["kube-scheduler", "stopped"]);
    expect(node.run("evenkeel check"), 1, &["kube-scheduler"]);
    node.sh("evenkeel start kube-scheduler");
    assert!(node.status().of(KubeScheduler).healthy);

    node.sh("evenkeel stop");
    assert!(node.status().components.iter().all(|component| component.state == "stopped"));
    let names = Component::ALL.map(Component::name).join("|");
    assert_eq!(node.sh(&format!("ps -eo args | {{ grep -E '^[^ ]*/({names})( |$)' || true; }}")), "");
    node.sh("evenkeel start");
    assert!(node.status().components.iter().all(|component| component.healthy));
    node.await_working();
    expect(node.run("evenkeel restart kublet"), 2, &["kubelet"]);
}

fn a_component_that_keeps_failing_backs_off(node: &Node) {
    node.sh("evenkeel stop kube-scheduler");
    let intruder = node.host.on_network(|| TcpListener::bind("0.0.0.0:10259")).unwrap().unwrap();
    let failures = || node.sh("grep -c 'address already in use' /var/log/evenkeel/kube-scheduler.log || true");
    expect(node.run("evenkeel start kube-scheduler"), 1, &["kube-scheduler", "address already in use"]);

    // Each pause is at least 250 ms and twice the least of the one before. A slow machine only adds to that.
    let (start, first) = (Instant::now(), failures().parse::<u32>().unwrap());
    eventually("four more tries", || (failures().parse::<u32>().unwrap() >= first + 4).then_some(()).ok_or("too few"));
    assert!(start.elapsed() >= Duration::from_millis(500 + 1000 + 2000), "{:?}", start.elapsed());
    node.await_status("the pause to show", |now| now.of(KubeScheduler).state == "backoff");

    drop(intruder);
    node.await_working();
}

fn logs_are_shown_followed_and_rotated(node: &Node) {
    let log = "/var/log/evenkeel/containerd.log";
    assert_eq!(node.sh("evenkeel logs kubelet -n 3 | wc -l"), "3");
    assert_eq!(node.sh("evenkeel logs agent -n 2"), node.sh("tail -n 2 /var/log/evenkeel/agent.log"));
    expect(node.run("evenkeel logs nonsense"), 2, &["kube-apiserver"]);

    let before = node.status();
    let follower = node.start("evenkeel logs containerd -f");
    let await_line = |line: &str| {
        eventually(line, || follower.stdout().contains(line).then_some(()).ok_or_else(|| follower.stderr()));
    };
    await_line("level=");
    node.sh(&format!("echo before rotation >> {log}"));
    await_line("before rotation");
    node.sh(&format!("seq -f %01000g 11000 >> {log}"));
    node.until(&format!("test $(stat -c %s {log}) -lt 1000000"));
    node.sh(&format!("grep -q 'before rotation' {log}.1; test $(stat -c %s {log}.1) -gt 10485760"));

    // containerd logs the probe pod. It must do so at the start of the emptied file, and not after a hole.
    node.sh(&format!("evenkeel check; grep -q RunPodSandbox {log}; test $(stat -c %s {log}) -lt 1000000"));
    node.sh(&format!("echo after rotation >> {log}"));
    await_line("after rotation");
    assert_eq!(node.restarted_since(&before), []);
}

fn check_fails_when_only_real_work_shows_the_fault(node: &Node) {
    // Every process stays healthy, but no pod gets an answer from CoreDNS.
    node.sh("nft 'add table ip fault; add chain ip fault out { type filter hook postrouting priority 0; }'
        nft add rule ip fault out meta l4proto '{ tcp, udp }' th dport '{ 53, 1053, 5353 }' drop");
    let refusal = node.run("evenkeel check");
    node.sh("nft delete table ip fault");
    expect(refusal, 1, &["DNS"]);
    node.sh("evenkeel check");
}

#[test]
fn without_systemd_the_agent_is_detached_and_outlives_the_waiting() {
    let node = Node::boot(Init::Plain);
    expect(node.run(&format!("{} --timeout 1s", node.up_command(""))), 1, &["timed out", "evenkeel status"]);

    let mut up = node.start("evenkeel up");
    eventually("`up` to show progress", || up.stderr().contains("assets").then_some(()).ok_or_else(|| up.stderr()));
    up.signal(Signal::INT).unwrap();
    assert_ne!(finish(up).status, 0);
    node.await_working();

    let before = node.status();
    assert_eq!(
        node.sh(&format!("ps -o ppid=,sid= -p {} | xargs", before.agent.pid)),
        format!("1 {}", before.agent.pid)
    );
    node.sh(&format!("kill -9 {}", before.agent.pid));
    expect(node.run("evenkeel status"), 1, &["evenkeel up"]);
    expect(node.run("evenkeel up"), 0, &["no systemd", "reboot"]);
    assert_eq!(node.restarted_since(&before), []);
}
