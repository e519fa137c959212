//! The agent, and the processes that it keeps running.

use std::{
    net::TcpListener,
    time::{Duration, Instant},
};

use evenkeel_config::Component::{self, *};
use evenkeel_lab::{Init, Signal};

use crate::{
    harness::{Node, Status, await_output, expect, finish},
    wait::{eventually, recovers, require},
};

pub fn the_agent_is_killed_and_restarted_unnoticed(node: &Node) {
    let before = node.status();
    // curl, because kubectl would retry a failed request.
    let curl = node.curl_as_admin();
    let mut requests = node.start(&format!(
        "until test -e enough; do {curl} -o /dev/null https://n1:6443/api/v1/namespaces; echo answered; done"
    ));
    for command in ["kill -9 $(systemctl show --value -p MainPID evenkeel)", "systemctl restart evenkeel"] {
        let agent = node.status().agent.pid;
        let answered = requests.stdout().lines().count();
        node.sh(command);
        node.await_status("a new agent", |now| now.agent.pid != agent && now.healthy);
        node.check();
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
    node.recovers(&format!("! ps -p {}", pids.join(",")));
}

/// They were adopted in the scenario before, so the agent is not their parent.
pub fn killed_components_come_back(node: &Node) {
    signal_and_await_successors(node, "KILL", &Component::ALL);
    assert!(node.status().components.iter().all(|component| component.restarts > 0));
    node.await_recovery();
}

/// One for each kind of health check.
pub fn frozen_components_come_back(node: &Node) {
    signal_and_await_successors(node, "STOP", &[Etcd, Containerd, KubeProxy]);
    node.await_recovery();
}

pub fn the_other_components_come_back_when_frozen(node: &Node) {
    for components in [&[KubeApiserver][..], &[Balancer], &[KubeControllerManager, KubeScheduler, Kubelet]] {
        signal_and_await_successors(node, "STOP", components);
    }
    node.await_recovery();
}

pub fn the_operator_overrules_the_agent(node: &Node) {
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
    expect(node.run("evenkeel check -o json"), 1, &[r#""ok": false"#]);
    node.sh("evenkeel start kube-scheduler");
    assert!(node.status().of(KubeScheduler).healthy);
    expect(node.run("evenkeel restart kublet"), 2, &["kubelet"]);
}

pub fn the_whole_node_stops_and_starts(node: &Node) {
    node.sh("evenkeel stop");
    assert!(node.status().components.iter().all(|component| component.state == "stopped"));
    let names = Component::ALL.map(Component::name).join("|");
    assert_eq!(node.sh(&format!("ps -eo args | {{ grep -E '^[^ ]*/(evenkeel )?({names})( |$)' || true; }}")), "");
    node.sh("evenkeel start");
    assert!(node.status().components.iter().all(|component| component.healthy));
    node.await_recovery();
}

pub fn a_component_that_keeps_failing_backs_off(node: &Node) {
    node.sh("evenkeel stop kube-scheduler");
    let intruder = node.host.on_network(|| TcpListener::bind("0.0.0.0:10259")).unwrap().unwrap();
    let failures = || node.sh("grep -c 'address already in use' /var/log/evenkeel/kube-scheduler.log || true");
    expect(node.run("evenkeel start kube-scheduler"), 1, &["kube-scheduler", "address already in use"]);

    // Each pause is at least 250 ms and twice the least of the one before. A slow machine only adds to that.
    let start = Instant::now();
    let first = failures().parse::<u32>().unwrap();
    recovers("four more tries", || require(failures().parse::<u32>().unwrap() >= first + 4, "too few"));
    assert!(start.elapsed() >= Duration::from_millis(500 + 1000 + 2000), "{:?}", start.elapsed());
    node.await_status("the pause to show", |now| now.of(KubeScheduler).state == "backoff");

    drop(intruder);
    node.await_recovery();
}

pub fn logs_are_shown_followed_and_rotated(node: &Node) {
    let log = "/var/log/evenkeel/containerd.log";
    assert_eq!(node.sh("evenkeel logs kubelet -n 3 | wc -l"), "3");
    node.until("diff <(evenkeel logs agent -n 2) <(tail -n 2 /var/log/evenkeel/agent.log)");
    expect(node.run("evenkeel logs nonsense"), 2, &["kube-apiserver"]);

    let before = node.status();
    let follower = node.start("evenkeel logs containerd -f");
    let await_line = |line: &str| await_output(&follower, line);
    await_line("level=");
    node.sh(&format!("echo before rotation >> {log}"));
    await_line("before rotation");
    node.sh(&format!("seq -f %01000g 11000 >> {log}"));
    node.until(&format!("test $(stat -c %s {log}) -lt 1000000"));
    node.until(&format!("grep -q 'before rotation' {log}.1; test $(stat -c %s {log}.1) -gt 10485760"));

    // containerd logs the probe pod. It must do so at the start of the emptied file, and not after a hole.
    node.sh(&format!("evenkeel check; grep -q RunPodSandbox {log}; test $(stat -c %s {log}) -lt 1000000"));
    node.sh(&format!("echo after rotation >> {log}"));
    await_line("after rotation");
    assert_eq!(node.restarted_since(&before), []);
}

pub fn status_can_be_watched(node: &Node) {
    let watch = node.start("evenkeel status --watch -o json");
    let await_proxy = |state: &str| {
        eventually(&format!("the watch to show kube-proxy {state}"), || {
            let printed = watch.stdout();
            let latest: Status =
                serde_json::from_str(printed.lines().last().unwrap_or("")).map_err(|_| watch.stderr())?;
            if latest.of(KubeProxy).state == state { Ok(()) } else { Err(printed) }
        })
    };
    await_proxy("running");
    node.sh("evenkeel stop kube-proxy");
    await_proxy("stopped");
    node.sh("evenkeel start kube-proxy");
    await_proxy("running");
}

pub fn check_fails_when_only_real_work_shows_the_fault(node: &Node) {
    node.block_dns();
    let refusal = node.run("evenkeel check");
    node.unblock();
    expect(refusal, 1, &["DNS"]);
    node.check();
}

#[test]
fn without_systemd_the_agent_is_detached_and_outlives_the_waiting() {
    let node = Node::boot(Init::Plain);
    expect(node.run(&format!("{} --timeout 1s", node.up_command(""))), 1, &["timed out", "evenkeel status"]);

    let mut up = node.start("evenkeel up");
    await_output(&up, "assets");
    up.signal(Signal::INT).unwrap();
    assert_ne!(finish(up).status, 0);
    node.await_recovery();

    let before = node.status();
    assert_eq!(
        node.sh(&format!("ps -o ppid=,sid= -p {} | xargs", before.agent.pid)),
        format!("1 {}", before.agent.pid)
    );
    node.kill(before.agent.pid);
    expect(node.run("evenkeel status"), 1, &["evenkeel up"]);
    expect(node.run("evenkeel up"), 0, &["no systemd", "reboot"]);
    assert_eq!(node.restarted_since(&before), []);
}
