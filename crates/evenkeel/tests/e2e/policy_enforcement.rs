//! NetworkPolicies fail closed: when pods start, when a node boots, and while an agent or a controller is away.
//!
//! They run on the workers n4 and n5 of the dual-stack cluster. A pod's own count of the pings that have reached it shows
//! whether even one packet got through.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use evenkeel_api::{
    network_policy::{FeedRequest, Page},
    node_api::{Code, NETWORK_POLICIES},
};
use evenkeel_lab::Running;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{
    caller::Caller,
    cluster::{Cluster, TIMEOUT},
    fixtures::{BUSYBOX, pod},
    harness::{CONFIG, Node, await_output, finish, scenarios},
    network_repairs::repairs,
    policy_enforcement,
    scenario::runs_long,
    wait::{recovers, require},
};

/// It has no policy.
const OPEN: &str = "policy-open";
/// It denies everything, but what [`allowances`] lets in.
const CLOSED: &str = "policy-closed";
const HOST_PORT: u16 = 8093;
const SERVE: &str = "hostname > /tmp/index.html; exec httpd -f -p 8080 -h /tmp";
const HAS_RULES: &str = "nft list map inet evenkeel-policy ingress-ip | grep jump";
const HAS_NO_TABLES: &str = "tables=$(nft list tables); [[ $tables != *evenkeel-policy* ]]";

#[derive(Clone, Copy)]
struct Pod(&'static str, &'static str);

/// The policies allow the friends, and no stranger.
const FRIENDS: [Pod; 2] = [Pod(OPEN, "friend-n4"), Pod(OPEN, "friend-n5")];
const STRANGERS: [Pod; 2] = [Pod(OPEN, "stranger-n4"), Pod(OPEN, "stranger-n5")];
/// On n4.
const SERVER: Pod = Pod(CLOSED, "server");

pub fn scenarios(cluster: &Cluster) {
    scenarios!(
        *cluster,
        long(policy_enforcement::a_node_that_was_off_at_the_first_policy_lets_nothing_through_when_it_boots),
        policy_enforcement::the_first_policy_holds_for_a_pod_that_is_made_with_it,
        policy_enforcement::policies_hold_through_services_and_host_ports_and_probes_pass,
        policy_enforcement::pods_that_send_from_their_first_instruction_get_nothing_through,
        policy_enforcement::a_forged_source_address_is_dropped,
        long(policy_enforcement::a_reused_address_inherits_nothing),
        policy_enforcement::rules_stay_while_the_agent_is_away_and_are_taken_over_without_a_gap,
        long(policy_enforcement::a_label_change_arrives_through_another_controller),
        policy_enforcement::damaged_rules_come_back,
        long(policy_enforcement::rules_outlast_the_bridge_and_a_flush_with_no_agent_and_no_controller),
        policy_enforcement::a_worker_learns_only_what_policies_select_by,
        long(policy_enforcement::policies_can_be_turned_off_and_on),
        policy_enforcement::the_last_policy_takes_the_rules_with_it,
    );
}

impl Pod {
    fn manifest(self, node: &str, script: &str) -> Value {
        let Self(namespace, name) = self;
        manifest(namespace, name, node, script)
    }

    fn command(self, script: &str) -> String {
        format!("evenkeel kubectl exec -n {} {} -- sh -c '{script}'", self.0, self.1)
    }

    #[track_caller]
    fn sh(self, cluster: &Cluster, script: &str) -> String {
        cluster.node(1).recovers(&self.command(script))
    }

    /// IPv4 first.
    #[track_caller]
    fn addresses(self, cluster: &Cluster) -> Vec<IpAddr> {
        let query = "-o 'jsonpath={.status.podIPs[*].ip}'";
        parse_addresses(
            &cluster.node(1).until(&format!("evenkeel kubectl get pod -n {} {} {query} | grep .", self.0, self.1)),
        )
    }

    /// In both families.
    #[track_caller]
    fn pings_received(self, cluster: &Cluster) -> u64 {
        let statistics = self.sh(cluster, "cat /proc/net/snmp /proc/net/snmp6");
        let fields = |start: &str| {
            let lines = statistics.lines().filter(|line| line.starts_with(start));
            Vec::from_iter(lines.map(|line| Vec::from_iter(line.split_whitespace())))
        };
        let (ipv4, ipv6) = (fields("Icmp: "), fields("Icmp6InEchos"));
        let column = ipv4[0].iter().position(|name| *name == "InEchos").unwrap();
        ipv4[1][column].parse::<u64>().unwrap() + ipv6[0][1].parse::<u64>().unwrap()
    }

    /// Pings twenty times a second, until the file `/tmp/stop` exists, and at most for five minutes.
    fn keep_pinging(self, cluster: &Cluster, target: IpAddr) -> Running {
        let script = format!(
            "busybox rm -f /tmp/stop; busybox ping -q -i 0.05 -w 300 {target} & echo pinging
            while [ ! -e /tmp/stop ] && kill -0 $!; do busybox usleep 200000; done; kill $!"
        );
        let running = cluster.node(1).start(&self.command(&script));
        await_output(&running, "pinging");
        running
    }

    fn stop_pinging(self, cluster: &Cluster, mut running: Running) {
        assert!(!running.has_ended().unwrap(), "the pings have ended early: {}", running.stderr());
        self.sh(cluster, "busybox touch /tmp/stop");
        finish(running);
    }

    /// Those of the targets that answer it.
    #[track_caller]
    fn reaches(self, cluster: &Cluster, targets: &[SocketAddr]) -> Vec<SocketAddr> {
        answering(&self.sh(cluster, &calls("busybox timeout 2 wget -qO-", targets)))
    }

    #[track_caller]
    fn await_reaching(self, cluster: &Cluster, targets: &[SocketAddr]) {
        await_all(self.1, targets, || self.reaches(cluster, targets));
    }
}

fn manifest(namespace: &str, name: &str, node: &str, script: &str) -> Value {
    let mut pod = pod(name, BUSYBOX, script);
    pod["metadata"]["namespace"] = namespace.into();
    pod["metadata"]["labels"] = json!({"role": name.split('-').next()});
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["automountServiceAccountToken"] = false.into();
    pod
}

fn policy(name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": CLOSED});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
}

/// The friends may do anything to the server, and the outside host may use its named port.
fn allowances(cluster: &Cluster) -> Value {
    let friends = json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"role": "friend"}}});
    let block = |address: IpAddr| json!({"ipBlock": {"cidr": IpNet::from(address)}});
    let outside = Vec::from_iter(cluster.outside().host.addresses().into_iter().map(block));
    let ingress = json!([{"from": [friends]}, {"from": outside, "ports": [{"port": "http"}]}]);
    policy("allow", json!({"podSelector": {"matchLabels": {"role": "server"}}, "ingress": ingress}))
}

#[track_caller]
fn apply(cluster: &Cluster, items: impl IntoIterator<Item = Value>) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)});
    cluster.node(1).apply_after_fault(&list.to_string());
}

#[track_caller]
fn await_pods(cluster: &Cluster, namespace: &str, which: &str, state: &str) {
    cluster.node(1).recovers(&format!("evenkeel kubectl wait pods -n {namespace} {which} --for {state} --timeout 20s"));
}

#[track_caller]
fn await_ready(cluster: &Cluster, Pod(namespace, name): Pod) {
    await_pods(cluster, namespace, name, "condition=Ready");
}

#[track_caller]
fn await_completed(cluster: &Cluster, namespace: &str, role: &str) {
    await_pods(cluster, namespace, &format!("-l role={role}"), "'jsonpath={.status.phase}=Succeeded'");
}

fn parse_addresses(listed: &str) -> Vec<IpAddr> {
    listed.split_whitespace().map(|address| address.parse().unwrap()).collect()
}

fn at(addresses: Vec<IpAddr>, port: u16) -> Vec<SocketAddr> {
    addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect()
}

/// A script that calls all targets at once, and prints those that answer.
fn calls(client: &str, targets: &[SocketAddr]) -> String {
    let call = |target| format!("({client} \"http://{target}\" > /dev/null 2>&1 && echo \"{target}\" || true) & ");
    targets.iter().map(call).collect::<String>() + "wait"
}

fn answering(printed: &str) -> Vec<SocketAddr> {
    printed.lines().map(|target| target.parse().unwrap()).collect()
}

#[track_caller]
fn host_reaches(host: &Node, targets: &[SocketAddr]) -> Vec<SocketAddr> {
    answering(&host.sh(&calls("curl -gsf --max-time 2", targets)))
}

#[track_caller]
fn await_all(caller: &str, targets: &[SocketAddr], reached: impl Fn() -> Vec<SocketAddr>) {
    recovers(&format!("{caller} to reach {targets:?}"), || {
        let reached = reached();
        require(reached.len() == targets.len(), format!("it reaches {reached:?}"))
    });
}

/// A script that pings each target twice, all at once.
fn pings(targets: &[IpAddr]) -> String {
    targets.iter().map(|target| format!("busybox ping -q -c 2 -i 0.2 -W 1 {target} & ")).collect::<String>() + "wait"
}

#[track_caller]
fn dropped(node: &Node, reason: &str) -> u64 {
    let metric = format!("evenkeel_network_policy_dropped_packets_total{{reason=\"{reason}\"}}");
    node.recovers(&format!("evenkeel metrics | grep -F '{metric}'")).rsplit(' ').next().unwrap().parse().unwrap()
}

#[track_caller]
fn await_drops(node: &Node, reason: &str, before: u64) {
    recovers(&format!("a drop for {reason}"), || require(dropped(node, reason) > before, "none is counted"));
}

#[track_caller]
fn assert_only_friends_reach_the_server(cluster: &Cluster) {
    let server = at(SERVER.addresses(cluster), 8080);
    FRIENDS[1].await_reaching(cluster, &server);
    assert_eq!(STRANGERS[0].reaches(cluster, &server), []);
}

/// Makes the namespaces and the first stranger, and waits until no worker has rules.
fn prepare(cluster: &Cluster) -> Pod {
    let witness = STRANGERS[0];
    let namespace = |name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
    let mut may_forge = witness.manifest("n4", SERVE);
    may_forge["spec"]["containers"][0]["securityContext"] = json!({"capabilities": {"add": ["NET_ADMIN"]}});
    apply(cluster, [namespace(OPEN), namespace(CLOSED), may_forge]);
    await_ready(cluster, witness);
    for number in [4, 5] {
        cluster.node(number).until(HAS_NO_TABLES);
    }
    witness
}

fn deny_all() -> Value {
    policy("deny", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}))
}

fn a_node_that_was_off_at_the_first_policy_lets_nothing_through_when_it_boots(cluster: &Cluster) {
    let (witness, early) = (prepare(cluster), Pod(CLOSED, "early"));
    let booting = cluster.node(5);
    let mut sender = early.manifest("n5", &format!("busybox ping -q -i 0.1 -w 900 {}", witness.addresses(cluster)[0]));
    sender["spec"]["restartPolicy"] = "Always".into();
    apply(cluster, [sender]);
    recovers("a ping with no policy", || require(witness.pings_received(cluster) > 0, "none has come"));

    booting.host.power_off().unwrap();
    apply(cluster, [deny_all()]);
    let before = witness.pings_received(cluster);
    let controllers = [1, 2, 3].map(|number| cluster.node(number));
    for controller in controllers {
        controller.block("input", &format!("ip saddr {} tcp dport 6442", booting.host.address()));
    }
    booting.host.power_on().unwrap();
    let restarts = "-o 'jsonpath={.status.containerStatuses[0].restartCount}'";
    cluster.node(1).recovers(&format!("evenkeel kubectl get pod -n {CLOSED} early {restarts} | grep -vx 0"));
    await_drops(booting, "source", 0);
    let status = booting.run("evenkeel status --local -o json").stdout;
    for controller in controllers {
        controller.unblock();
    }
    assert!(status.contains("whether there are NetworkPolicies"), "{status}");
    await_drops(booting, "egress", 0);
    assert_eq!(witness.pings_received(cluster), before);
    cluster.node(1).kubectl(&format!("delete pod -n {CLOSED} early"));
    cluster.node(1).kubectl(&format!("delete networkpolicy -n {CLOSED} deny"));
    cluster.await_healthy();
}

fn the_first_policy_holds_for_a_pod_that_is_made_with_it(cluster: &Cluster) {
    let witness = prepare(cluster);
    let before = witness.pings_received(cluster);
    apply(cluster, [deny_all(), manifest(CLOSED, "first", "n5", &pings(&witness.addresses(cluster)))]);
    await_completed(cluster, CLOSED, "first");
    let log = cluster.node(1).kubectl(&format!("logs -n {CLOSED} first"));
    assert_eq!(log.matches("2 packets transmitted").count(), 2, "{log}");
    assert_eq!(witness.pings_received(cluster), before);
}

fn policies_hold_through_services_and_host_ports_and_probes_pass(cluster: &Cluster) {
    let mut server = SERVER.manifest("n4", SERVE);
    server["metadata"]["annotations"] = json!({"note": "only-for-its-own-node"});
    let container = &mut server["spec"]["containers"][0];
    container["env"] = json!([{"name": "PASSWORD", "value": "only-for-its-own-node"}]);
    container["ports"] = json!([{"name": "http", "containerPort": 8080, "hostPort": HOST_PORT}]);
    container["readinessProbe"] = json!({"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 10});
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "server", "namespace": CLOSED},
        "spec": {
            "ipFamilyPolicy": "RequireDualStack",
            "selector": {"role": "server"},
            "ports": [{"port": 80, "targetPort": "http"}],
        },
    });
    let callers = [(FRIENDS[0], "n4"), (FRIENDS[1], "n5"), (STRANGERS[1], "n5")];
    let callers = callers.map(|(pod, node)| pod.manifest(node, SERVE));
    apply(cluster, [allowances(cluster), server, service].into_iter().chain(callers));
    // No policy allows the kubelet's probe.
    await_ready(cluster, SERVER);
    await_pods(cluster, OPEN, "--all", "condition=Ready");

    let of_service =
        cluster.node(1).kubectl(&format!("get service -n {CLOSED} server -o 'jsonpath={{.spec.clusterIPs[*]}}'"));
    let in_cluster = [at(SERVER.addresses(cluster), 8080), at(parse_addresses(&of_service), 80)].concat();
    let host_ports = at(cluster.node(4).host.addresses(), HOST_PORT);
    let all = [&in_cluster[..], &host_ports[..]].concat();
    FRIENDS[0].await_reaching(cluster, &all);
    // At another node's host port it would arrive from its node's address.
    FRIENDS[1].await_reaching(cluster, &in_cluster);
    await_all("the outside host", &host_ports, || host_reaches(cluster.outside(), &host_ports));

    let before = dropped(cluster.node(4), "ingress");
    for stranger in STRANGERS {
        assert_eq!(stranger.reaches(cluster, &all), [], "{}", stranger.1);
    }
    assert_eq!(host_reaches(cluster.node(3), &all), []);
    assert_eq!(SERVER.reaches(cluster, &at(FRIENDS[0].addresses(cluster), 8080)), []);
    await_drops(cluster.node(4), "ingress", before);
    // The verification's pod and the network probe are new links, and must get through.
    cluster.node(4).check();
}

fn pods_that_send_from_their_first_instruction_get_nothing_through(cluster: &Cluster) {
    let targets = STRANGERS.map(|witness| witness.addresses(cluster)).concat();
    let received = || STRANGERS.map(|witness| witness.pings_received(cluster));
    let node = |number: usize| ["n4", "n5"][number % 2];
    let before = received();
    let starts = Vec::from_iter(0..if runs_long() { 50 } else { 10 });
    for batch in starts.chunks(25) {
        apply(cluster, batch.iter().map(|&n| manifest(CLOSED, &format!("sender-{n}"), node(n), &pings(&targets))));
        await_completed(cluster, CLOSED, "sender");
    }
    assert_eq!(received(), before);
    let logs = cluster.node(1).kubectl(&format!("logs -n {CLOSED} -l role=sender --tail -1"));
    assert_eq!(
        logs.matches("2 packets transmitted, 0 packets received").count(),
        starts.len() * targets.len(),
        "{logs}"
    );

    // Where no policy isolates it, such a pod's one try succeeds, and its pings are counted.
    let calls = at(targets.clone(), 8080).into_iter().map(|target| format!("wget -qO- \"http://{target}\" && "));
    let script = format!("{}({})", calls.collect::<String>(), pings(&targets));
    apply(cluster, (0..2).map(|n| manifest(OPEN, &format!("sender-{n}"), node(n), &script)));
    await_completed(cluster, OPEN, "sender");
    let after = received();
    assert!(after[0] > before[0] && after[1] > before[1], "{before:?}, and then {after:?}");
    for namespace in [OPEN, CLOSED] {
        cluster
            .node(1)
            .kubectl(&format!("delete --raw '/api/v1/namespaces/{namespace}/pods?labelSelector=role%3Dsender'"));
    }
}

fn a_forged_source_address_is_dropped(cluster: &Cluster) {
    let server = SERVER.addresses(cluster);
    let before = SERVER.pings_received(cluster);
    let drops = dropped(cluster.node(4), "source");
    // Its own pings go first, so that it knows the server's MAC address.
    let mut script = format!("{}\n", pings(&server));
    for friend in FRIENDS {
        for (forged, target) in friend.addresses(cluster).into_iter().zip(&server) {
            let range = IpNet::from(forged);
            script += &format!(
                "(busybox ip address add {range} dev lo
                while busybox ip address show dev lo | busybox grep -q tentative; do busybox usleep 10000; done
                busybox ping -q -c 2 -i 0.2 -W 1 -I {forged} {target}
                busybox ip address del {range} dev lo) &\n"
            );
        }
    }
    let printed = STRANGERS[0].sh(cluster, &(script + "wait"));
    assert_eq!(printed.matches("2 packets transmitted").count(), 6, "{printed}");
    assert_eq!(SERVER.pings_received(cluster), before);
    await_drops(cluster.node(4), "source", drops);

    for friend in FRIENDS {
        let before = SERVER.pings_received(cluster);
        friend.sh(cluster, &pings(&server));
        assert!(SERVER.pings_received(cluster) > before, "{}'s own pings do not arrive", friend.1);
    }
}

fn a_reused_address_inherits_nothing(cluster: &Cluster) {
    let (first, second) = (Pod(OPEN, "friend-first"), Pod(CLOSED, "second"));
    let node = cluster.node(4);
    apply(cluster, [first.manifest("n4", SERVE)]);
    await_ready(cluster, first);
    let address = first.addresses(cluster)[0];
    let server = &at(SERVER.addresses(cluster), 8080)[..1];
    first.await_reaching(cluster, server);
    let its_connections =
        format!("grep -E 'src={address} dst={} sport=[0-9]+ dport=8080' /proc/net/nf_conntrack", server[0].ip());
    node.sh(&its_connections);
    let pinging = STRANGERS[1].keep_pinging(cluster, address);
    recovers("a ping", || require(first.pings_received(cluster) > 0, "none has come"));

    cluster.node(1).kubectl(&format!("delete pod -n {OPEN} {}", first.1));
    // host-local hands out the address after the last one.
    let leases = "/run/evenkeel/containerd/ipam/evenkeel";
    let IpAddr::V4(reused) = address else { panic!("{address} is not IPv4") };
    let previous = Ipv4Addr::from_bits(reused.to_bits() - 1);
    node.until(&format!("test ! -e {leases}/{address}; printf {previous} > {leases}/last_reserved_ip.0"));
    let mut successor = second.manifest("n4", SERVE);
    successor["spec"]["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1});
    apply(cluster, [successor]);
    await_ready(cluster, second);
    assert_eq!(second.addresses(cluster)[0], address);

    assert_eq!(node.run(&its_connections).status, 1);
    assert_eq!(second.reaches(cluster, server), []);
    assert_eq!(second.pings_received(cluster), 0);
    STRANGERS[1].stop_pinging(cluster, pinging);
    cluster.node(1).kubectl(&format!("delete pod -n {CLOSED} {} --wait=false", second.1));
}

fn rules_stay_while_the_agent_is_away_and_are_taken_over_without_a_gap(cluster: &Cluster) {
    let node = cluster.node(4);
    let (stranger, witness) = (STRANGERS[0], FRIENDS[1]);
    let received = || [SERVER, witness].map(|pod| pod.pings_received(cluster));
    let before = received();
    let pinging = stranger.keep_pinging(cluster, SERVER.addresses(cluster)[0]);
    node.sh("systemctl stop evenkeel");
    assert_only_friends_reach_the_server(cluster);

    let target = witness.addresses(cluster);
    let call = format!("until busybox timeout 2 wget -qO- http://{}:8080; do sleep 1; done", target[0]);
    apply(cluster, [manifest(CLOSED, "late", "n4", &pings(&target)), manifest(OPEN, "late", "n4", &call)]);
    await_completed(cluster, CLOSED, "late");
    node.sh("systemctl start evenkeel");
    await_completed(cluster, OPEN, "late");
    node.await_status("the node to be healthy", |status| status.healthy);
    stranger.stop_pinging(cluster, pinging);
    assert_eq!(received(), before);
    assert_eq!(repairs(node, "rules"), 0);
}

fn a_label_change_arrives_through_another_controller(cluster: &Cluster) {
    // The server's node judges what comes from its own bridge.
    let (caller, server) = (STRANGERS[0], at(SERVER.addresses(cluster), 8080));
    let label = |role| cluster.node(1).kubectl(&format!("label pod -n {OPEN} {} role={role} --overwrite", caller.1));
    let polled = cluster.node(4).until("ss -Htn state established '( dport = :6442 )' | grep .");
    let is_polled = |node: &&Node| polled.contains(&node.node_api().to_string());
    let lost = Vec::from_iter([1, 2, 3].map(|number| cluster.node(number)).into_iter().filter(is_polled).take(2));
    assert!(!lost.is_empty(), "{polled}");
    for controller in &lost {
        controller.sh("systemctl stop evenkeel");
    }
    label("friend");
    caller.await_reaching(cluster, &server);
    label("stranger");
    recovers("the label to count", || require(caller.reaches(cluster, &server).is_empty(), "it still gets through"));
    for controller in &lost {
        controller.sh("systemctl start evenkeel");
    }
    cluster.await_healthy();
}

fn damaged_rules_come_back(cluster: &Cluster) {
    let node = cluster.node(4);
    for fault in [
        "nft delete table inet evenkeel-policy",
        "nft flush chain inet evenkeel-policy forward",
        "nft flush set bridge evenkeel-policy links-ip",
    ] {
        let before = repairs(node, "rules");
        node.sh(fault);
        recovers(&format!("a repair after `{fault}`"), || require(repairs(node, "rules") > before, "none is counted"));
    }
    assert_only_friends_reach_the_server(cluster);
}

fn rules_outlast_the_bridge_and_a_flush_with_no_agent_and_no_controller(cluster: &Cluster) {
    let node = cluster.node(4);
    node.sh("ip link delete cni0");
    assert_only_friends_reach_the_server(cluster);

    node.sh("systemctl stop evenkeel; nft flush ruleset");
    node.block("output", "tcp dport 6442");
    node.sh("systemctl start evenkeel");
    node.recovers(HAS_RULES);
    assert_only_friends_reach_the_server(cluster);
    node.unblock();
    node.await_recovery();
}

fn a_worker_learns_only_what_policies_select_by(cluster: &Cluster) {
    let controller = cluster.node(1);
    let answer = Caller::member(cluster.node(5)).post(controller, NETWORK_POLICIES, &FeedRequest::default());
    let changes: Vec<Value> = serde_json::from_str(answer.parsed::<Page>().changes.get()).unwrap();
    let is_server = |pod: &&Value| pod[0]["name"] == SERVER.1 && pod[1].is_object();
    let server = changes.iter().map(|change| &change["pod"]).find(is_server).unwrap();
    let expected = json!({
        "uid": controller.kubectl(&format!("get pod -n {CLOSED} server -o 'jsonpath={{.metadata.uid}}'")),
        "labels": {"role": "server"},
        "addresses": SERVER.addresses(cluster),
        "ports": [{"name": "http", "protocol": "TCP", "port": 8080}],
    });
    assert_eq!(server[1], expected);
    assert!(!answer.body.contains("only-for-its-own-node"));

    for user in ["system:node:n5 --as-group system:nodes", "system:kube-proxy"] {
        let allowed = controller.run(&format!("evenkeel kubectl auth can-i list pods -A --as {user}"));
        assert!(allowed.stdout.starts_with("no"), "{user}: {allowed}");
    }
    let stranger = Caller::stranger(cluster.outside());
    assert_eq!(stranger.post(controller, NETWORK_POLICIES, &FeedRequest::default()).refusal(), Code::Unknown);
}

fn policies_can_be_turned_off_and_on(cluster: &Cluster) {
    let admin = cluster.node(1);
    let on = admin.host.read_to_string(CONFIG).unwrap();
    admin.host.write("/root/no-policy.yaml", on.replace("network:\n", "network:\n  policy: false\n")).unwrap();
    admin.sh(&format!("evenkeel apply -c no-policy.yaml --yes {TIMEOUT}"));
    cluster.node(4).until(HAS_NO_TABLES);
    STRANGERS[0].await_reaching(cluster, &at(SERVER.addresses(cluster), 8080));
    admin.sh(&format!("evenkeel apply -c {CONFIG} --yes {TIMEOUT}"));
    cluster.node(4).until(HAS_RULES);
    assert_only_friends_reach_the_server(cluster);
}

fn the_last_policy_takes_the_rules_with_it(cluster: &Cluster) {
    let admin = cluster.node(1);
    admin.kubectl(&format!("delete networkpolicies -n {CLOSED} --all"));
    for number in 1..=5 {
        cluster.node(number).until(HAS_NO_TABLES);
    }
    let answer = Caller::member(cluster.node(5)).post(admin, NETWORK_POLICIES, &FeedRequest::default());
    assert_eq!(answer.parsed::<Page>().changes.get(), "[]");
    STRANGERS[1].await_reaching(cluster, &at(SERVER.addresses(cluster), 8080));
    // A pod with no controller would hold up a later drain.
    for namespace in [OPEN, CLOSED] {
        admin.kubectl(&format!("delete pods -n {namespace} --all"));
    }
    admin.kubectl(&format!("delete namespaces {OPEN} {CLOSED} --wait=false"));
}
