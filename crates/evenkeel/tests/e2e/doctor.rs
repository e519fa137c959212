//! Faults that `doctor` must name, and the other ways to inspect a cluster.

mod objects;

use std::net::{TcpListener, UdpSocket};

use evenkeel_lab::{Init, SWITCH, Spec};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fixtures::{BUSYBOX, pod},
    harness::{Node, STATE, TOOLS, await_output, expect, scenarios},
    protection,
    wait::{eventually, recovers, require},
};

const PLANTED: [&str; 4] = ["planted-registry-word", "planted-in-the-environment", "planted-in-a-file", "planted-url"];

fn config(more: &str) -> String {
    let [registry, environment, file, url] = PLANTED;
    format!(
        "agent: {{metricsPort: 9444, logFormat: json}}
etcd: {{snapshots: {{every: 10s}}}}
registries: {{images.invalid: {{username: ada, password: {registry}}}}}
components: {{kubelet: {{env: {{MY_TOKEN: {environment}, OTHER: 'https://ada:{url}@proxy.invalid'}}}}}}
host: {{files: {{/etc/example: {{content: {file}}}}}}}
{more}"
    )
}

#[test]
fn doctor_names_each_fault_of_a_controller_and_a_worker() {
    let spec = Spec { hosts: 2, init: Init::Systemd, disk_gib: Some(8), ..Spec::default() };
    scenarios!(
        Cluster::create(spec, &config("")),
        a_blank_host_is_told_of_a_taken_port_a_slow_disk_and_a_dead_resolver,
        a_read_only_directory_for_tools_is_named_before_anything_is_changed,
        a_sound_cluster_has_no_failure,
        metrics_and_their_rules_pass_promtool,
        logs_come_as_json_and_from_another_node,
        the_log_level_changes_in_a_running_agent,
        a_blocked_port_and_a_black_hole_are_named,
        a_wrong_clock_and_late_certificates_are_named,
        a_crashing_component_is_named,
        objects::a_webhook_that_fails_closed_is_named_once,
        long(objects::what_refuses_the_pods_of_a_workload_is_named),
        long(objects::what_blocks_discovery_or_a_namespace_is_named),
        objects::pods_that_lack_a_volume_are_named,
        objects::a_dead_node_is_one_failure_and_its_pods_are_named,
        a_support_bundle_has_every_node_and_no_secret,
        a_kubeconfig_is_merged,
        pods_resolve_as_the_host_does_or_doctor_says_that_they_do_not,
        a_disk_that_fills_is_named,
        stale_backups_are_named,
        protection::etcd_outlasts_a_writer_that_keeps_its_disk_full,
        long(a_change_that_one_node_cannot_write_names_its_setting),
        a_failed_add_on_is_one_failure,
        a_removed_node_says_so,
        a_dns_loop_is_named,
    );
}

/// Waits until `accepts` takes the command's findings, and returns them.
#[track_caller]
fn await_findings(node: &Node, command: &str, what: &str, accepts: impl Fn(&[Value]) -> bool) -> Value {
    recovers(what, || {
        let finished = node.run(&format!("{command} -o json"));
        let report: Value = serde_json::from_str(&finished.stdout).map_err(|_| finished.to_string())?;
        assert_eq!(finished.status, i32::from(report["ok"] == false), "{finished}");
        let findings = &report["findings"];
        if accepts(findings.as_array().unwrap()) { Ok(findings.clone()) } else { Err(finished.to_string()) }
    })
}

/// `kind` is a severity, a topic and a node.
fn fits(finding: &Value, kind: &str, words: &[&str]) -> bool {
    let of = ["severity", "topic", "node"].map(|key| finding[key].as_str().unwrap()).join(" ");
    of == kind && words.iter().all(|word| finding.to_string().contains(word))
}

/// Waits until the command has one finding of that severity, topic and node, with all of the words.
#[track_caller]
fn await_finding(node: &Node, command: &str, kind: &str, words: &[&str]) {
    await_findings(node, command, kind, |findings| findings.iter().any(|finding| fits(finding, kind, words)));
}

/// Waits until `doctor` has just one failure, of that topic and node. Returns all findings.
#[track_caller]
fn await_only_failure(node: &Node, kind: &str, words: &[&str]) -> Value {
    let kind = format!("failure {kind}");
    await_findings(node, "evenkeel doctor", &kind, |findings| {
        let failures: Vec<_> = findings.iter().filter(|finding| finding["severity"] == "failure").collect();
        matches!(failures[..], [only] if fits(only, &kind, words))
    })
}

#[track_caller]
fn await_doctor(node: &Node, kind: &str, words: &[&str]) {
    await_finding(node, "evenkeel doctor", kind, words);
}

fn a_blank_host_is_told_of_a_taken_port_a_slow_disk_and_a_dead_resolver(cluster: &Cluster) {
    let host = cluster.node(2);
    let taken = host.host.on_network(|| TcpListener::bind("0.0.0.0:10250")).unwrap().unwrap();
    await_doctor(host, "failure host n2", &["port 10250"]);
    drop(taken);
    // The limit is that of a cgroup of this command's own, on the host's own disk.
    let throttled = r#"disk=$(mountpoint -d /); cd /sys/fs/cgroup
        if cd blkio 2>/dev/null; then mkdir -p slow; echo "$disk 5" >slow/blkio.throttle.write_iops_device
        else echo +io >cgroup.subtree_control; mkdir -p slow; echo "$disk wiops=5" >slow/io.max; fi
        echo $$ >slow/cgroup.procs; evenkeel doctor"#;
    await_finding(host, throttled, "warning disk n2", &["is slow", "paths.etcd"]);

    let dead = format!("the resolver {SWITCH}:53 does not answer");
    expect(host.run("evenkeel doctor"), 0, &[&dead, "open the way to it", "Failures: 0"]);
    let resolver = host.lab.on_switch(|| UdpSocket::bind((SWITCH, 53))).unwrap().unwrap();
    resolver.set_nonblocking(true).unwrap();
    let mut doctor = host.start("evenkeel doctor");
    let mut query = [0; 512];
    eventually("doctor to end", || {
        while let Ok((length, from)) = resolver.recv_from(&mut query) {
            resolver.send_to(&query[..length], from).unwrap();
        }
        require(doctor.has_ended().unwrap(), "it runs")
    });
    assert!(!expect(doctor.wait().unwrap(), 0, &[]).stdout.contains(&dead));
}

fn a_read_only_directory_for_tools_is_named_before_anything_is_changed(cluster: &Cluster) {
    let host = cluster.node(2);
    let up = host.up_command("tools: {install: {kubectl: {}}}\nhost: {files: {/usr/lib/lab.conf: {content: a}}}");
    let on_read_only_usr = format!("unshare -m sh -ec 'mount --rbind /usr /usr; mount -o remount,bind,ro /usr; {up}'");
    let words = ["nothing was changed", "set tools.folder", "/usr/lib/lab.conf cannot be written", "host.files"];
    expect(host.run(&on_read_only_usr), 1, &words);
}

fn a_sound_cluster_has_no_failure(cluster: &Cluster) {
    cluster.node(2).join(&cluster.token(""));
    assert!(cluster.node(1).until("evenkeel doctor").contains("Hosts examined: 2. Failures: 0."));
    assert!(cluster.node(2).until("evenkeel doctor").contains("Hosts examined: 1. Failures: 0."));
    cluster.node(1).until("test -n \"$(ls /var/lib/evenkeel/snapshots)\"");
    let watch = cluster.node(1).start("evenkeel status --watch");
    for words in [
        "nothing is known to be wrong",
        "workers     n2",
        "kube-proxy",
        "none is under way",
        "coredns",
        "n1 (leader)",
        "last backup 0 min ago",
        "next expiry",
    ] {
        await_output(&watch, words);
    }
    let on_terminal = cluster.node(1).start("script -qc 'stty cols 60 rows 30; evenkeel status --watch' /dev/null");
    await_output(&on_terminal, "n1 (leader)");
    let screen = on_terminal.stdout();
    assert!(screen.contains('\x1b'), "it is not drawn in place: {screen}");
    assert!(screen.lines().all(|line| console::measure_text_width(line.trim_end()) <= 60), "{screen}");
    cluster.node(1).sh("evenkeel stop kube-apiserver");
    await_output(&watch, "WRONG       n1: kube-apiserver is stopped");
    cluster.node(1).recovers("evenkeel start");
    cluster.await_healthy();
    // They go stale while the other scenarios run.
    cluster.node(1).sh("cd /var/lib/evenkeel; mount -o bind,ro snapshots snapshots");
}

fn metrics_and_their_rules_pass_promtool(cluster: &Cluster) {
    let node = cluster.node(1);
    let page = node
        .until(&format!("curl -sSf http://10.77.0.1:9444/metrics | tee page; {TOOLS}/promtool check metrics <page"));
    assert!(page.contains("evenkeel_component_restarts_total{component=\"etcd\"} 0\n"), "{page}");
    assert!(page.contains("evenkeel_repairs_total{kind=\"file\"} 0\n"), "{page}");
    assert!(page.contains("evenkeel_condition_failing{condition=\"overlay\"} 0\n"), "{page}");
    node.until("curl -sSf http://10.77.0.2:9444/metrics | grep -x 'evenkeel_node_healthy 1'");
    let rules = node.sh(&format!("evenkeel metrics --rules | tee rules.yaml; {TOOLS}/promtool check rules rules.yaml"));
    let printed = node.sh("evenkeel metrics");
    let names = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("evenkeel_"));
    assert!(names.clone().count() > 9);
    for name in names {
        assert!(printed.contains(&format!("# TYPE {name} ")), "no metric is called {name}");
    }
}

fn logs_come_as_json_and_from_another_node(cluster: &Cluster) {
    let controller = cluster.node(1);
    let worker = cluster.node(2);
    let line: Value = controller.await_json("evenkeel logs agent --node n2 -n 1");
    assert!(["time", "level", "message"].iter().all(|key| line[key].is_string()), "{line}");
    let follower = controller.start("evenkeel logs kube-proxy --node n2 -f");
    for mark in ["the first mark", "the second mark"] {
        worker.sh(&format!("printf '\\033[2J{mark}\\n' >>/var/log/evenkeel/kube-proxy.log"));
        await_output(&follower, mark);
    }
    assert_eq!(follower.stdout().matches(" [2Jthe first mark").count(), 1);
    expect(controller.run("evenkeel logs etcd --node n2"), 1, &["has no log"]);
    expect(controller.run("evenkeel logs etcd --node n9"), 2, &["there is no node n9"]);
    expect(worker.run("evenkeel logs etcd --node n1"), 1, &["only a controller"]);
}

fn the_log_level_changes_in_a_running_agent(cluster: &Cluster) {
    let worker = cluster.node(2);
    let debug_lines = || worker.sh(r#"grep '"level":"debug"' /var/log/evenkeel/agent.log || true"#);
    assert_eq!(debug_lines(), "");

    worker.sh("evenkeel logs agent --level debug");
    worker.check();
    assert!(debug_lines().contains(r#""reconciler":"verification""#), "{}", debug_lines());

    worker.sh("evenkeel logs agent --level info");
    let before = debug_lines();
    worker.check();
    assert_eq!(debug_lines(), before);
    expect(worker.run("evenkeel logs kubelet --level debug"), 2, &["only the agent's log level"]);
}

fn a_blocked_port_and_a_black_hole_are_named(cluster: &Cluster) {
    let controller = cluster.node(1);
    let worker = cluster.node(2);
    worker.block("input", "iifname eth0 meta l4proto { tcp, udp } th dport { 8472, 10250 }");
    await_only_failure(controller, "port n1", &["allow TCP port 10250 from n1 to n2", "allow UDP port 8472"]);
    await_doctor(worker, "failure port n2", &["allow UDP port 8472 between n2 and n1"]);
    worker.unblock();
    worker.block("input", "iifname eth0 udp dport 8472 meta length > 1365");
    await_doctor(controller, "failure mtu n1", &["vanish", "network.vxlan.mtu to 1365"]);
    worker.unblock();
}

fn a_wrong_clock_and_late_certificates_are_named(cluster: &Cluster) {
    let at = |offset: &str| format!("DONT_FAKE_MONOTONIC=1 faketime -f {offset} evenkeel doctor");
    await_finding(cluster.node(1), &at("+2h"), "failure clock n2", &["behind that of n1", "NTP"]);
    await_finding(cluster.node(1), &at("+350d"), "warning certificate n1", &["kube-apiserver expires", "certs renew"]);
}

fn a_crashing_component_is_named(cluster: &Cluster) {
    let controller = cluster.node(1);
    let worker = cluster.node(2);
    worker.sh("evenkeel stop kubelet");
    await_doctor(controller, "failure component n2", &["kubelet is stopped", "`evenkeel start` on n2"]);
    let taken = worker.host.on_network(|| TcpListener::bind("0.0.0.0:10250")).unwrap().unwrap();
    expect(worker.run("evenkeel start kubelet"), 1, &[]);
    await_doctor(controller, "failure component n2", &["kubelet keeps crashing", "logs kubelet --node n2"]);
    drop(taken);
    worker.recovers("evenkeel start");
}

fn a_support_bundle_has_every_node_and_no_secret(cluster: &Cluster) {
    let node = cluster.node(1);
    let stored: Value = node.json("cat /var/lib/evenkeel/node/secrets.json");
    let key = |pointer: &str| stored.pointer(pointer).unwrap().as_str().unwrap();
    let signer = key("/authorities/kubernetes/active/key");
    let token = cluster.token("");
    let of_account = node.kubectl("create token default");
    let mut secrets = vec![key("/atRest/active/key"), signer.lines().nth(1).unwrap(), &token, &of_account];
    secrets.extend(PLANTED);
    // The last one is leaked only as the password in a URL.
    let leak = format!("{signer}\n{}\nhttps://ada:{}@host\nthe last line\n", secrets[..7].join(" \n"), PLANTED[3]);
    for host in [node, cluster.node(2)] {
        host.host.write("/var/log/evenkeel/leaky.log", &leak).unwrap();
    }
    expect(node.run("evenkeel support-bundle --output support.tar.gz"), 0, &["2 of 2 nodes"]);
    expect(node.run("evenkeel support-bundle --output support.tar.gz"), 2, &["exists"]);
    assert_eq!(node.sh("stat -c %a support.tar.gz; tar xf support.tar.gz"), "600");
    for (file, words) in [
        ("cluster/doctor.txt", "Hosts examined: 2"),
        ("nodes/n1/config.yaml", "images.invalid"),
        ("nodes/n1/logs/etcd.log", "raft"),
        ("nodes/n2/logs/leaky.log", "the last line"),
        ("nodes/n2/network/routes", "flannel.1"),
        ("nodes/n2/rendered/kubelet.json", "clusterDNS"),
        ("nodes/n2/status.json", "kube-proxy"),
    ] {
        node.sh(&format!("grep -q '{words}' evenkeel-support/{file}"));
    }
    let all = node.sh("tar -xOf support.tar.gz");
    for secret in secrets.iter() {
        assert!(!all.contains(secret), "it holds {secret}");
    }

    cluster.node(2).sh("nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; }
        add rule ip wall in iifname eth0 tcp dport 6442 reject with tcp reset'");
    expect(node.run("evenkeel support-bundle --output part.tar.gz"), 0, &["n2 is left out", "1 of 2 nodes"]);
    node.sh("tar tf part.tar.gz evenkeel-support/nodes/{n1/status.json,n2/unreachable.txt}");
    cluster.node(2).sh("nft delete table ip wall");
}

fn a_kubeconfig_is_merged(cluster: &Cluster) {
    let node = cluster.node(1);
    let kubectl = "/var/lib/evenkeel/bin/kubectl";
    node.sh(&format!("{kubectl} config set-context work; evenkeel kubeconfig --merge; {kubectl} get node n2"));
    assert_eq!(node.sh(&format!("{kubectl} config get-contexts -o name")), "evenkeel-n1\nwork");
}

fn a_disk_that_fills_is_named(cluster: &Cluster) {
    let worker = cluster.node(2);
    worker.sh("fallocate -l $(($(df --output=avail -m / | tail -n 1) - 1200))M ballast");
    await_doctor(cluster.node(1), "warning disk n2", &["nearly full", "/root/ballast (", "free some space"]);
    worker.sh("rm ballast");
}

fn stale_backups_are_named(cluster: &Cluster) {
    await_doctor(cluster.node(1), "warning backup n1", &["stale: the newest is from", "etcd snapshot save"]);
    cluster.node(1).sh("umount /var/lib/evenkeel/snapshots");
}

/// Waits until pods get that address for example.com: on the worker through cluster DNS, and on the controller with its
/// own settings.
#[track_caller]
fn await_pods_answer(node: &Node, address: &str) {
    let script = format!(
        "ask() {{ for server in $(busybox awk '/^nameserver/ {{print $2}}' /etc/resolv.conf); do
            busybox timeout 2 busybox nslookup -type=a example.com. $server | busybox grep {address} && return
        done; }}
        until ask; do sleep 1; done"
    );
    for (name, host, policy) in [("by-coredns", "n2", "ClusterFirst"), ("by-node", "n1", "Default")] {
        let mut asking = pod(name, BUSYBOX, &script);
        asking["spec"]["dnsPolicy"] = policy.into();
        asking["spec"]["nodeName"] = host.into();
        node.apply_after_fault(&asking.to_string());
        node.await_success(name);
        node.kubectl(&format!("delete pod {name}"));
    }
}

/// The bundle's own CoreDNS is the host's resolver, once on its address and once on loopback.
fn pods_resolve_as_the_host_does_or_doctor_says_that_they_do_not(cluster: &Cluster) {
    let node = cluster.node(1);
    let own = node.host.address().to_string();
    let serve = |address: &str, answer: &str| {
        let corefile = format!(".:53 {{\nbind {address}\nhosts /dev/null {{\n{answer} example.com\nttl 1\n}}\n}}\n");
        node.host.write(format!("/root/{address}.conf"), corefile).unwrap();
        node.start(&format!("exec {STATE}/assets/sha256/*/coredns -conf {address}.conf"))
    };
    let use_resolvers = |resolvers: &[&str]| {
        node.sh(&format!("printf 'nameserver %s\\n' {} >/etc/resolv.conf", resolvers.join(" ")));
        node.recovers("evenkeel up");
    };
    let for_pods = serve(&own, "192.0.2.44");
    let _stub = serve("127.0.0.99", "192.0.2.45");

    use_resolvers(&["2001:db8::1", "2001:db8::2", "fe80::3%eth0", &own]);
    await_pods_answer(node, "192.0.2.44");

    use_resolvers(&["127.0.0.99", &own]);
    await_doctor(node, "warning dns n1", &["example.com, pods get 192.0.2.44 and the host gets 192.0.2.45"]);
    drop(for_pods);
    await_only_failure(node, "dns n1", &["the host gets 192.0.2.45", "addons.coredns.values.upstreams"]);

    // Pods can reach neither of these, so the controller relays.
    use_resolvers(&["2001:db8::1", "127.0.0.99"]);
    await_pods_answer(node, "192.0.2.45");
    node.recovers("evenkeel doctor");
}

fn a_change_that_one_node_cannot_write_names_its_setting(cluster: &Cluster) {
    cluster.node(2).sh("mkdir -p /srv/tools; mount -t tmpfs -o ro none /srv/tools");
    let with_tools = config("tools: {folder: /srv/tools, install: {ctr: {}}}");
    let failed = expect(cluster.node(1).try_with("apply", &with_tools), 1, &["tools.folder, /srv/tools"]);
    assert!(!failed.stderr.contains("did not work within"), "{failed}");
    cluster.await_healthy();
}

fn a_failed_add_on_is_one_failure(cluster: &Cluster) {
    let node = cluster.node(1);
    let service = |name: &str| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {}});
    let addons = json!({
        "portless": {"manifests": service("portless").to_string()},
        "later": {"manifests": service("later").to_string(), "dependsOn": ["portless"]},
    });
    expect(node.try_with("apply", &config(&format!("addons: {addons}"))), 1, &["the add-on portless has failed"]);
    await_only_failure(node, "addon n1", &["portless has failed", "the add-on later is not ready"]);
}

fn a_removed_node_says_so(cluster: &Cluster) {
    let worker = cluster.node(2);
    cluster.node(1).sh("evenkeel node remove n2 --force --yes");
    await_only_failure(worker, "agent n2", &["has been removed", "evenkeel reset"]);
    let status =
        worker.recovers("{ evenkeel status || true; } | tee status; grep -q 'stopped, because .* removed' status");
    assert!(!status.contains("by the operator"), "{status}");
}

fn a_dns_loop_is_named(cluster: &Cluster) {
    let node = cluster.node(1);
    node.host.write("/root/loop.yaml", config("addons: {coredns: {values: {upstreams: [127.0.0.1]}}}")).unwrap();
    let _apply = node.start("evenkeel apply -c loop.yaml --yes");
    node.recovers("{ evenkeel doctor || true; } | grep -A 1 'CoreDNS forwards to itself' | grep 'not on loopback'");
}

/// For three controllers.
pub fn a_lost_quorum_is_named_and_can_be_watched(cluster: &Cluster) {
    let survivor = cluster.node(1);
    let others = [cluster.node(2), cluster.node(3)];
    for node in others.iter() {
        node.sh("evenkeel stop etcd");
    }
    let watch = survivor.start("evenkeel status --watch");
    await_doctor(survivor, "failure quorum n1", &["lost its quorum", "etcd recover"]);
    for words in [
        "the cluster does not answer",
        "WRONG       n2: ",
        "stopped by the operator",
        "controllers n1 DOWN; n2 DOWN; n3 DOWN",
    ] {
        await_output(&watch, words);
    }
    let pages = watch.stdout();
    assert!(pages.lines().all(|line| line.chars().count() <= 80) && !pages.contains('\x1b'), "{pages}");
    let starts = others.map(|node| node.start("evenkeel start"));
    cluster.await_healthy();
    drop(starts);
}
