//! A cluster on hosts with Debian's firewalld and ufw.

use std::net::{SocketAddr, TcpListener};

use evenkeel_lab::{Families, Init, Share, Spec};
use serde_json::json;

use crate::{
    built_files,
    cluster::{Cluster, TIMEOUT},
    fixtures::BUSYBOX,
    harness::{Node, await_output, expect, finish, provided, scenarios},
    pod_network::{HOST_PORT, source_seen_by},
};

const ARCHIVE: &str = "/lab/firewalls.tar";
const NODE_PORT: u16 = 30080;

/// What the packages' own scripts would do. Root needs no polkit. The wrappers log each command.
const INSTALL: &str = r#"
    tar -xf /lab/firewalls.tar -C / --keep-directory-symlink --no-overwrite-dir
    cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw/
    grep -q ^messagebus: /etc/passwd || echo 'messagebus:x:991:65534::/:/usr/sbin/nologin' >> /etc/passwd
    rm -f /usr/share/dbus-1/system-services/org.freedesktop.PolicyKit1.service
    mkdir -p /usr/local/sbin
    for real in /usr/sbin/ufw /usr/bin/firewall-cmd; do
        printf '#!/bin/sh\necho "$*" >> /root/commands\nexec %s "$@"\n' $real > /usr/local/sbin/${real##*/}
        chmod +x /usr/local/sbin/${real##*/}
    done
    systemctl daemon-reload
"#;

struct Firewall {
    /// Turns it on, with rules of the operator's.
    start: &'static str,
    /// Prints all of its rules.
    list: &'static str,
}

/// The operator has a saved port and two ipsets, and adds [`UNSAVED_RULES`], which a reload drops.
const FIREWALLD: Firewall = Firewall {
    start: "systemctl reload-or-restart dbus
        sed 's|</zone>|<port port=\"7001\" protocol=\"tcp\"/>&|' /usr/lib/firewalld/zones/public.xml \
            > /etc/firewalld/zones/public.xml
        echo '<ipset type=\"hash:ip\"/>' > /etc/firewalld/ipsets/bans.xml
        echo '<ipset type=\"hash:ip\"><option name=\"timeout\" value=\"3600\"/></ipset>' \
            > /etc/firewalld/ipsets/timed.xml
        systemctl enable --now firewalld",
    list: "firewall-cmd --list-all-zones; firewall-cmd --list-all-policies; find /etc/firewalld -type f | sort
        iptables -t mangle -S; firewall-cmd --direct --get-all-rules; nft list set inet firewalld bans",
};
const UNSAVED_RULES: &str = "firewall-cmd --add-port=7002/tcp
    firewall-cmd --ipset=bans --add-entry=192.0.2.7; firewall-cmd --ipset=timed --add-entry=192.0.2.8
    firewall-cmd --direct --add-chain ipv4 filter bans
    firewall-cmd --direct --add-rule ipv4 filter bans 0 -s 192.0.2.9 -m comment --comment 'a ban' -j DROP
    iptables -t mangle -F INPUT; iptables -t mangle -A INPUT -s 192.0.2.1 -j ACCEPT";

/// The operator has followed an earlier manual, and one of these rules is the same as one of ours.
const UFW: Firewall = Firewall {
    start: "ufw allow 7001/tcp; ufw allow from 10.244.0.0/16; ufw --force enable; systemctl enable --now ufw",
    list: "ufw status; iptables -S ufw-user-input; iptables -S ufw-user-forward",
};

/// Two hosts with both firewalls installed and off, and one outside. They have IPv6, whether or not the cluster does.
fn hosts() -> Cluster {
    let shares = vec![Share::read_only(provided("EVENKEEL_TEST_FIREWALLS"), ARCHIVE)];
    let cluster =
        Cluster::boot(Spec { hosts: 3, init: Init::Systemd, shares, families: Families::Dual, ..Spec::default() });
    on_both(&cluster, INSTALL, INSTALL);
    cluster
}

/// Runs a script on each of the two hosts at once.
#[track_caller]
fn on_both(cluster: &Cluster, on_first: &str, on_second: &str) {
    for running in [cluster.node(1).start(on_first), cluster.node(2).start(on_second)] {
        expect(finish(running), 0, &[]);
    }
}

impl Firewall {
    /// A script that saves the present rules, for [`Self::unchanged`].
    fn remember(&self) -> String {
        format!("{{ {}; }} > rules", self.list)
    }

    fn unchanged(&self) -> String {
        format!("{{ {}; }} | diff rules -", self.list)
    }

    fn start_and_remember(&self) -> String {
        format!("{}; {}", self.start, self.remember())
    }
}

/// n1 has firewalld, which is turned on after `up`. n2 has ufw, which is on before `join`.
#[test]
fn two_controllers_work_behind_firewalld_and_ufw() {
    let cluster = hosts();
    let first = cluster.node(1);
    let second = cluster.node(2);
    let ufw = second.start(&UFW.start_and_remember());
    first.up(&format!("network: {{{}}}", Families::Dual.network_settings()));
    expect(finish(ufw), 0, &[]);
    while_the_agents_are_frozen(&[first], || {
        first.sh(&format!("{}; {UNSAVED_RULES}; {}", FIREWALLD.start, FIREWALLD.remember()));
    });
    cluster.outside().until("curl -ksS --max-time 2 https://10.77.0.1:6443/livez");
    let join = second.join(&cluster.token("--role controller"));
    assert!(!join.stderr.contains("ufw"), "{join}");
    deploy_probes(first);
    scenarios!(
        cluster,
        all_traffic_of_the_cluster_passes,
        ipv6_passes_too,
        nothing_else_is_open,
        a_converged_node_runs_no_firewall_command,
        the_operators_unsaved_rules_have_survived,
        the_rules_outlast_reloads_and_restarts_with_no_agent,
        deleted_rules_come_back,
        long(what_the_operator_has_narrowed_is_not_widened),
        reset_leaves_each_firewall_as_it_was,
    );
}

/// etcd has no quorum until n1 lets n2's new address in, so the membership cannot tell n1 of that address.
#[test]
#[ignore = "a long variation: another cluster, in which a controller moves"]
fn one_of_two_controllers_moves_behind_firewalld_and_ufw() {
    let cluster = hosts();
    on_both(&cluster, UFW.start, FIREWALLD.start);
    let [first, second] = [1, 2].map(|number| cluster.node(number));
    first.up("");
    second.join(&cluster.token("--role controller"));
    second.host.write("/root/node.yaml", "{kind: Node, address: 10.77.0.102}").unwrap();
    let moved = second.run(&format!("ip address add 10.77.0.102/24 dev eth0; evenkeel up -c node.yaml {TIMEOUT}"));
    expect(moved, 0, &["n2 (10.77.0.102)"]);
    first.recovers(&format!("{} member list | grep -F https://10.77.0.102:2380", first.etcdctl()));
    cluster.await_healthy();
}

/// n1 has ufw and n2 has firewalld, both from the start.
#[test]
#[ignore = "long variations: a worker, direct routes, a reboot, two rollouts and a departure"]
fn a_controller_and_a_worker_with_direct_routes_work_behind_ufw_and_firewalld() {
    let cluster = hosts();
    on_both(&cluster, &UFW.start_and_remember(), &FIREWALLD.start_and_remember());
    cluster.node(2).sh(&format!("firewall-cmd --set-default-zone=drop; {}", FIREWALLD.remember()));
    // The worker is not among those whom the operator lets reach the API.
    cluster.node(1).sh(&format!("ufw allow from 192.0.2.0/24 to any port 6443; {}", UFW.remember()));
    cluster.node(1).up("network: {vxlan: {directRouting: true}}");
    cluster.node(2).join(&cluster.token(""));
    deploy_probes(cluster.node(1));
    scenarios!(
        cluster,
        probes_answer,
        the_rules_outlast_a_reboot,
        one_setting_leaves_the_firewalls_to_the_operator,
        a_node_that_leaves_loses_its_rules,
    );
}

#[test]
#[ignore = "a long variation: another cluster, from built files"]
fn built_files_find_each_other_behind_firewalld_and_ufw() {
    let cluster = hosts();
    let first = cluster.node(1);
    let second = cluster.node(2);
    on_both(&cluster, &FIREWALLD.start_and_remember(), &UFW.start_and_remember());
    built_files::build(&cluster, json!({}), (2, 2), "");
    for (host, firewall) in [(first, FIREWALLD), (second, UFW)] {
        expect(host.run("dash node.sh --timeout 1s"), 1, &["nothing was changed"]);
        host.sh(&firewall.unchanged());
    }

    let interrupted = second.start("exec dash node.sh");
    await_output(&interrupted, "waiting");
    drop(interrupted);
    second.until("! ss -Hltn 'sport = 6442' | grep .");
    second.sh(&format!("ufw status | grep evenkeel; evenkeel reset --yes; {}", UFW.unchanged()));

    on_both(&cluster, "dash node.sh", "dash node.sh");
    assert_eq!(cluster.voters().len(), 2);
}

fn while_the_agents_are_frozen(nodes: &[&Node], work: impl FnOnce()) {
    let agents: Vec<_> = nodes.iter().map(|node| (node, node.status().agent.pid)).collect();
    for (node, pid) in &agents {
        node.sh(&format!("kill -STOP {pid}"));
    }
    work();
    // This fails if the work had to wait for systemd's watchdog to start another agent.
    for (node, pid) in &agents {
        node.sh(&format!("kill -CONT {pid}"));
    }
}

/// A pod on each node that answers with the node's name, at a host port and behind a NodePort.
fn deploy_probes(admin: &Node) {
    admin.apply(&format!(
        "apiVersion: apps/v1
kind: DaemonSet
metadata: {{name: probe}}
spec:
  selector: {{matchLabels: {{app: probe}}}}
  template:
    metadata: {{labels: {{app: probe}}}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: probe
        image: {BUSYBOX}
        command: [sh, -c, 'echo $NODE > /tmp/index.html; exec httpd -f -p 8080 -h /tmp']
        env: [{{name: NODE, valueFrom: {{fieldRef: {{fieldPath: spec.nodeName}}}}}}]
        ports: [{{containerPort: 8080, hostPort: {HOST_PORT}}}]
---
apiVersion: v1
kind: Service
metadata: {{name: probe}}
spec:
  type: NodePort
  ipFamilyPolicy: PreferDualStack
  selector: {{app: probe}}
  ports: [{{port: 80, targetPort: 8080, nodePort: {NODE_PORT}}}]
"
    ));
}

/// A script that prints a field of the probe on this node.
fn probe_field(node: &Node, field: &str) -> String {
    let name = node.name();
    format!(
        "evenkeel kubectl get pods -l app=probe --field-selector spec.nodeName={name} -o jsonpath={{.items[0].{field}}}"
    )
}

fn probes_answer(cluster: &Cluster) {
    let admin = cluster.node(1);
    for (node, peer) in [(admin, cluster.node(2)), (cluster.node(2), admin)] {
        let address = node.host.address();
        let peer_name = peer.name();
        // A pod reaches the other pod, cluster DNS, and a port of its own host that is open to nobody else.
        let peer_pod = admin.recovers(&format!(
            "peer=$({}); test -n \"$peer\"
            evenkeel kubectl exec $({}) -- busybox timeout 8 sh -ec \"
                wget -qO- http://$peer:8080 | busybox grep -x {peer_name}
                wget -qO- http://probe
                wget -qO- http://{address}:10256/livez\" >&2
            echo $peer",
            probe_field(peer, "status.podIP"),
            probe_field(node, "metadata.name"),
        ));
        node.until(&format!("curl -sSf --max-time 2 http://{peer_pod}:8080 | grep -x {peer_name}"));
        let get = |port: u16| format!("curl -sSf --max-time 2 http://{address}:{port}");
        cluster.outside().until(&format!(
            "{} | grep -x {}
            for try in $(seq 12); do {}; done > answers; grep -x n1 answers; grep -x n2 answers",
            get(HOST_PORT),
            node.name(),
            get(NODE_PORT),
        ));
    }
}

fn all_traffic_of_the_cluster_passes(cluster: &Cluster) {
    probes_answer(cluster);
    let admin = cluster.node(1);
    let outside = &cluster.outside().host;
    for node in [admin, cluster.node(2)] {
        let listener = outside.on_network(|| TcpListener::bind((outside.address(), 0))).unwrap().unwrap();
        let pod = admin.sh(&probe_field(node, "metadata.name"));
        assert_eq!(source_seen_by(&listener, admin, &pod), node.host.address());
    }
    // It tries every port between the two, in both directions, and the tunnel.
    let report = admin.until("evenkeel doctor");
    assert!(report.contains("Hosts examined: 2. Failures: 0.") && !report.contains("firewall"), "{report}");
}

fn ipv6_passes_too(cluster: &Cluster) {
    let admin = cluster.node(1);
    for (node, peer) in [(admin, cluster.node(2)), (cluster.node(2), admin)] {
        let at = |node: &Node, port| SocketAddr::from((node.host.ipv6_address(), port));
        admin.recovers(&format!(
            "evenkeel kubectl exec $({}) -- busybox timeout 8 wget -qO- http://[$({})]:8080 | grep -x {}",
            probe_field(node, "metadata.name"),
            probe_field(peer, "status.podIPs[1].ip"),
            peer.name(),
        ));
        cluster.outside().until(&format!(
            "curl -sSf --max-time 2 http://{} | grep -x {}
            for try in $(seq 12); do curl -sSf --max-time 2 http://{}; done > answers; grep -x n1 answers; grep -x n2 answers",
            at(node, HOST_PORT),
            node.name(),
            at(node, NODE_PORT),
        ));
        // The kubelet's port is for the nodes alone.
        let connect = format!("timeout 1 bash -c '< /dev/tcp/{}/10250'", node.host.ipv6_address());
        peer.until(&connect);
        assert_ne!(cluster.outside().run(&connect).status, 0);
    }
}

/// Waits until, of these ports on the two hosts, `caller` reaches just the `open` ones.
#[track_caller]
fn await_open(caller: &Node, ports: &str, open: &str) {
    caller.until(&format!(
        r#"for host in n1 n2; do for port in {ports}; do
            {{ timeout 1 bash -c "< /dev/tcp/10.77.0.${{host#n}}/$port" 2> /dev/null && echo $host:$port; }} &
        done; done | sort | xargs | tee /dev/stderr | grep -x '{open}'"#
    ));
}

fn nothing_else_is_open(cluster: &Cluster) {
    await_open(cluster.outside(), "2379 2380 6442 6443 10250 10256", "n1:6442 n1:6443 n2:6442 n2:6443");
    assert_eq!(
        cluster.node(1).sh("firewall-cmd --policy=evenkeel --list-rich-rules | grep udp"),
        r#"rule family="ipv4" source address="10.77.0.2/32" port port="8472" protocol="udp" accept"#
    );
    assert_eq!(
        cluster.node(2).sh("ufw status | grep udp | tr -s ' '"),
        "8472/udp ALLOW 10.77.0.1 # managed-by-evenkeel"
    );
}

/// `check` makes each reconciler run.
fn a_converged_node_runs_no_firewall_command(cluster: &Cluster) {
    let script = "grep -e 'comment managed-by-evenkeel' -e --check-config commands; : > commands; touch since
        evenkeel check
        find /etc/firewalld /etc/ufw -newer since | cat commands - > traces; cat traces; test ! -s traces";
    on_both(cluster, script, script);
}

fn the_operators_unsaved_rules_have_survived(cluster: &Cluster) {
    let first = cluster.node(1);
    first.sh("grep 'reloaded firewalld' /var/log/evenkeel/agent.log");
    expect(first.run("firewall-cmd --list-ports; iptables -t mangle -S"), 0, &["7001/tcp 7002/tcp", "192.0.2.1"]);
    let entries = "firewall-cmd --ipset=bans --get-entries; nft list set inet firewalld timed";
    expect(first.run(entries), 0, &["192.0.2.7", "192.0.2.8"]);
    expect(first.run("firewall-cmd --direct --get-all-rules"), 0, &["bans 0 -s 192.0.2.9", "'a ban' -j DROP"]);
    assert_eq!(first.sh("iptables -S bans | grep -c 192.0.2.9"), "1");
}

fn the_rules_outlast_reloads_and_restarts_with_no_agent(cluster: &Cluster) {
    let first = cluster.node(1);
    // firewalld is about to flush portmap's rules.
    first.until(&format!("nft list table ip evenkeel | grep 'dport {HOST_PORT}'"));
    while_the_agents_are_frozen(&[first, cluster.node(2)], || {
        on_both(cluster, "firewall-cmd --reload", "ufw reload");
        probes_answer(cluster);
        on_both(cluster, "systemctl restart firewalld; firewall-cmd --state", "systemctl restart ufw; ufw status");
        probes_answer(cluster);
    });
    first.sh(UNSAVED_RULES);
}

fn deleted_rules_come_back(cluster: &Cluster) {
    let rich_rule =
        "--policy=evenkeel-forward --query-rich-rule='rule family=ipv4 source address=10.244.0.0/16 accept'";
    let file = "/etc/firewalld/policies/evenkeel.xml";
    on_both(
        cluster,
        &format!("firewall-cmd {}; rm {file}", rich_rule.replace("query", "remove")),
        "ufw delete allow from 10.77.0.1 to any port 8472 proto udp comment managed-by-evenkeel | grep 'Rule deleted'",
    );
    cluster.node(1).until(&format!("grep 8472 {file}; firewall-cmd {rich_rule}"));
    cluster.node(2).until("iptables -S ufw-user-input | grep 8472");
}

/// The operator allows the API, and in ufw the pods, from an office that the outside host is not in.
fn what_the_operator_has_narrowed_is_not_widened(cluster: &Cluster) {
    let rich_rule = "rich-rule='rule family=ipv4 source address=192.0.2.0/24 service name=kube-apiserver accept'";
    let ufw = |verb: &str| {
        format!("ufw {verb} from 192.0.2.0/24 to any port 6443; ufw route {verb} from 192.0.2.0/24 to 10.244.0.0/16")
    };
    let ports = format!("6442 6443 {HOST_PORT}");
    on_both(cluster, &format!("firewall-cmd --add-{rich_rule}"), &ufw("allow"));
    await_open(cluster.outside(), &ports, &format!("n1:6442 n1:{HOST_PORT} n2:6442"));
    for node in [cluster.node(1), cluster.node(2)] {
        await_open(node, "6443", "n1:6443 n2:6443");
    }
    on_both(cluster, &format!("firewall-cmd --remove-{rich_rule}"), &ufw("delete allow"));
    await_open(cluster.outside(), "6443", "n1:6443 n2:6443");
}

fn reset_leaves_each_firewall_as_it_was(cluster: &Cluster) {
    let [on_first, on_second] =
        [FIREWALLD, UFW].map(|firewall| format!("evenkeel reset --yes; {}", firewall.unchanged()));
    on_both(cluster, &on_first, &on_second);
}

fn the_rules_outlast_a_reboot(cluster: &Cluster) {
    for node in [cluster.node(1), cluster.node(2)] {
        node.host.power_off().unwrap();
        node.host.power_on().unwrap();
    }
    cluster.node(1).recovers("ufw status | grep -x 'Status: active'");
    cluster.node(2).recovers("firewall-cmd --state");
    cluster.await_healthy();
    probes_answer(cluster);
}

fn one_setting_leaves_the_firewalls_to_the_operator(cluster: &Cluster) {
    let admin = cluster.node(1);
    let worker = cluster.node(2);
    let apply = |manage: bool| {
        let config = json!({"network": {"manageFirewall": manage, "vxlan": {"directRouting": true}}});
        admin.host.write("/root/changed.yaml", config.to_string()).unwrap();
        admin.sh(&format!("evenkeel apply -c changed.yaml --yes {TIMEOUT}"));
    };
    // The operator opens everything first.
    let trusted = "--zone=trusted --add-source=10.77.0.0/24 --add-source=10.244.0.0/16";
    let ufw_policies = |policy: &str| format!("ufw default {policy} incoming; ufw default {policy} routed");
    on_both(cluster, &ufw_policies("allow"), &format!("firewall-cmd {trusted}"));
    apply(false);
    admin.until("! ufw status | grep evenkeel");
    worker.until("! { firewall-cmd --get-policies; ls /etc/firewalld/policies; } | grep evenkeel");
    assert!(admin.until("evenkeel doctor").contains("ufw is active and network.manageFirewall is false"));
    probes_answer(cluster);

    apply(true);
    on_both(cluster, &ufw_policies("deny"), &format!("firewall-cmd {}", trusted.replace("add", "remove")));
    probes_answer(cluster);
}

fn a_node_that_leaves_loses_its_rules(cluster: &Cluster) {
    let admin = cluster.node(1);
    admin.sh("ufw status | grep -F 10.77.0.2");
    cluster.node(2).sh(&format!("evenkeel leave --yes {TIMEOUT}; evenkeel reset --yes; {}", FIREWALLD.unchanged()));
    admin.until("! ufw status | grep -F 10.77.0.2");
    // A firewall that is off has our rules removed too.
    admin.sh(&format!("ufw disable; evenkeel reset --yes; ufw --force enable; {}", UFW.unchanged()));
}
