//! Auxiliary members and further etcd clusters, on controllers that have no pod network.

use std::{collections::BTreeMap, fs};

use evenkeel_config::{Component, EtcdCluster};
use evenkeel_lab::{Init, Spec};
use evenkeel_pki::CertificateAuthority;
use evenkeel_testkit::etcd_writers;
use serde_json::Value;

use crate::{
    cluster::{Cluster, TIMEOUT},
    fixtures::{assert_kept, start_writers},
    harness::{Node, STATE, expect, finish, scenarios},
    moving,
    wait::{recovers, require},
};

const AUXILIARIES: [&str; 2] = ["n1-auxiliary-1", "n1-auxiliary-2"];
const CALICO: &str = "calico: {clientPort: 6666, peerPort: 6667, service: {address: 10.96.0.11}}";
const EVENTS: &str = "events: {clientPort: 2479, peerPort: 2480, kubernetesEvents: true}";
const SERVICE: &str = "10.96.0.11";
const KEPT: &str = "kept-in-the-datastore";

fn config(datastores: &[&str]) -> String {
    format!("network: {{provider: none}}\netcd: {{auxiliariesUntil: 3, datastores: {{{}}}}}\n", datastores.join(", "))
}

fn create(hosts: u8, datastores: &[&str]) -> Cluster {
    Cluster::create(Spec { hosts, init: Init::Systemd, ..Spec::default() }, &config(datastores))
}

#[test]
fn auxiliaries_bridge_the_way_to_three_controllers_and_a_datastore_is_kept_like_the_main_etcd() {
    scenarios!(
        create(3, &[CALICO]),
        a_datastore_starts_with_no_pod_network_and_is_published,
        writes_go_on_when_the_second_controller_dies,
        the_auxiliaries_retire_when_the_third_has_joined,
        long(a_broken_member_of_a_datastore_is_rebuilt),
        a_datastore_is_in_the_backup,
        a_reset_leaves_nothing_of_a_datastore,
    );
}

#[test]
#[ignore = "a long variation: events, changes to a datastore, and a crash in the retirement"]
fn datastores_change_and_retirement_outlasts_a_crash() {
    scenarios!(
        create(3, &[CALICO, EVENTS]),
        the_service_follows_the_config,
        events_have_a_datastore_of_their_own,
        retirement_resumes_after_the_agents_are_killed,
    );
}

#[test]
#[ignore = "a long variation: it needs a cluster whose auxiliaries have not retired"]
fn the_first_host_leaves_with_its_auxiliaries_and_a_host_that_moves_with_them_is_recovered() {
    let cluster = create(2, &[CALICO]);
    let first = cluster.node(1);
    let second = cluster.node(2);
    first.recovers(&format!("{} put key {KEPT}", calico_client(first, SERVICE)));
    join(&cluster, 2);
    await_endpoints(first, 2);
    first.sh(&format!("evenkeel leave --yes {TIMEOUT}"));
    // Its own auxiliaries are being added by now, and a learner has no name until it has started.
    for member in second.etcd_members() {
        assert!(member.name.starts_with("n2") || (member.name.is_empty() && !member.voter), "{member:?}");
    }
    // It is now the first host of a cluster that has to grow again.
    await_voters(second, &["n2", "n2-auxiliary-1", "n2-auxiliary-2"]);
    await_endpoints(second, 1);
    assert_eq!(second.recovers(&format!("{} get key --print-value-only", calico_client(second, SERVICE))), KEPT);
    second.recovers("evenkeel kubectl create configmap after-the-leave");

    // No quorum is left to tell etcd of a new address.
    moving::renumber(second);
    second.recovers("(evenkeel status --local 2>&1 || true) | tee /dev/stderr | grep 'evenkeel etcd recover'");
    second.sh(&format!("evenkeel etcd recover --yes {TIMEOUT}"));
    second.kubectl("get configmap after-the-leave");
    assert_eq!(second.recovers(&format!("{} get key --print-value-only", calico_client(second, SERVICE))), KEPT);
    second.recovers(&format!("test -s {STATE}/etcd-auxiliary-1/set-aside/*/snap/db"));
}

#[track_caller]
fn join(cluster: &Cluster, number: usize) {
    cluster.node(number).join(&cluster.token("--role controller"));
}

/// An `etcdctl` command with nothing but what the Secret holds.
#[track_caller]
fn calico_client(node: &Node, address: &str) -> String {
    node.recovers(
        "for key in etcd-ca etcd-cert etcd-key; do
            evenkeel kubectl -n kube-system get secret calico-etcd-secrets -o jsonpath={.data.$key} | base64 -d > $key
        done",
    );
    format!("{STATE}/bin/etcdctl --endpoints https://{address}:6666 --cacert etcd-ca --cert etcd-cert --key etcd-key")
}

#[track_caller]
fn await_endpoints(node: &Node, count: usize) {
    let addresses = "-n kube-system get endpointslice calico-etcd -o 'jsonpath={..addresses[0]}'";
    node.recovers(&format!("test $(evenkeel kubectl {addresses} | tee /dev/stderr | wc -w) = {count}"));
}

/// Waits until these are all of the main etcd's members, and each is a healthy voter.
#[track_caller]
fn await_voters(node: &Node, wanted: &[&str]) {
    recovers("etcd's voters", || {
        let members = node.etcd_members();
        let is_there =
            |name: &&str| members.iter().any(|member| member.name == *name && member.voter && member.healthy);
        require(members.len() == wanted.len() && wanted.iter().all(is_there), format!("{members:?}"))
    });
}

fn a_datastore_starts_with_no_pod_network_and_is_published(cluster: &Cluster) {
    let node = cluster.node(1);
    assert_eq!(node.sh("find /etc/cni -type f 2> /dev/null || true"), "");
    expect(node.run("evenkeel kubectl get nodes"), 0, &["NotReady"]);
    let client = calico_client(node, SERVICE);
    node.until(&format!("{client} put key {KEPT}"));
    assert_eq!(node.until(&format!("{client} get --prefix '' --keys-only")), "key");
    expect(node.run("evenkeel logs etcd-calico"), 0, &[":6666"]);

    let pki = format!("{STATE}/pki");
    let published = "--cert etcd-cert --key etcd-key";
    let main = format!("--cert {pki}/agent-etcd-client.crt --key {pki}/agent-etcd-client.key");
    for (ca, port, own, other) in [("datastore-calico", 6666, published, &*main), ("etcd", 2379, &main, published)] {
        let curl = |login| format!("curl -sS --cacert {pki}/{ca}-ca.crt {login} https://n1:{port}/version");
        node.until(&curl(own));
        assert_ne!(node.run(&curl(other)).status, 0, "port {port} took the other etcd's client");
    }
}

fn writes_go_on_when_the_second_controller_dies(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    await_voters(first, &["n1", AUXILIARIES[0], AUXILIARIES[1]]);
    first.recovers("{ evenkeel status || true; } 2>&1 | grep 'not highly available'");
    let before = first.status();
    join(cluster, 2);
    await_voters(first, &["n1", AUXILIARIES[0], AUXILIARIES[1], "n2"]);
    await_endpoints(first, 2);
    let restarted = first.restarted_since(&before);
    assert!(!restarted.iter().any(|name| name.is_etcd() || *name == Component::KubeApiserver), "{restarted:?}");

    second.host.power_off().unwrap();
    first.recovers(
        "evenkeel kubectl create configmap without-the-second --dry-run=client -o yaml | evenkeel kubectl apply -f -",
    );
    second.host.power_on().unwrap();
    second.recovers("evenkeel kubectl get configmap without-the-second");
    // That answer may have come from the first controller's API server.
    second.await_status("its API server to be healthy", |status| status.of(Component::KubeApiserver).healthy);
    await_voters(first, &["n1", AUXILIARIES[0], AUXILIARIES[1], "n2"]);
}

fn the_auxiliaries_retire_when_the_third_has_joined(cluster: &Cluster) {
    let first = cluster.node(1);
    let all = [1, 2, 3].map(|number| cluster.node(number));
    let term = || {
        let status: Value = first.await_json(&format!("{} endpoint status -w json", first.etcdctl()));
        status[0]["Status"]["raftTerm"].as_u64().unwrap()
    };
    let writers = start_writers(&all[..2]);
    let first_term = term();
    join(cluster, 3);
    await_retirement(cluster);
    writers.await_more().unwrap();
    assert_kept(&writers.stop(), &all);

    let failed = most_failed_in_a_row(first);
    let elections = term() - first_term;
    eprintln!("at most {failed} writes failed in a row, in {elections} elections");
    // An attempt outlasts an election, so each costs one at most. So does the move away from each auxiliary.
    assert!(
        failed <= elections + AUXILIARIES.len() as u64,
        "{failed} writes failed in a row, in {elections} elections"
    );
}

#[track_caller]
fn await_retirement(cluster: &Cluster) {
    let first = cluster.node(1);
    await_voters(first, &["n1", "n2", "n3"]);
    first.recovers(&format!("! ls -d {STATE}/etcd-auxiliary-* && ! pgrep -af 'name=n1-auxiliar[y]'"));
    recovers("the warning to go", || {
        let warnings = first.overview()?.warnings;
        if warnings.is_empty() { Ok(()) } else { Err(warnings.join("; ")) }
    });
}

/// Each writer numbers its keys, so a gap is a run of writes that failed.
fn most_failed_in_a_row(node: &Node) -> u64 {
    let keys = node.recovers(&format!("{} get --prefix {} --keys-only", node.etcdctl(), etcd_writers::PREFIX));
    let mut writers = BTreeMap::<_, Vec<u64>>::new();
    for (writer, number) in keys.lines().filter_map(|key| key.rsplit_once('/')) {
        writers.entry(writer).or_default().push(number.parse().unwrap());
    }
    for numbers in writers.values_mut() {
        numbers.sort_unstable();
    }
    writers.values().flat_map(|numbers| numbers.windows(2)).map(|pair| pair[1] - pair[0] - 1).max().unwrap()
}

fn a_broken_member_of_a_datastore_is_rebuilt(cluster: &Cluster) {
    let node = cluster.node(3);
    let member = "etcd-calico".parse().unwrap();
    await_endpoints(node, 3);
    let own = calico_client(node, "n3");
    let read = || {
        let answer: Value = node.await_json(&format!("{own} get key -w json"));
        assert_eq!(answer["count"], 1, "{answer}");
        answer["header"]["member_id"].as_u64().unwrap()
    };
    let old = read();
    let before = node.status();
    let pid = node.pid(member);
    node.sh(&format!(
        "kill -STOP {pid}
        yes garbled | head -c 32768 > garbage || true
        dd if=garbage of={STATE}/etcd-calico/member/snap/db conv=notrunc status=none
        kill -KILL {pid}"
    ));
    assert_ne!(read(), old);
    node.sh(&format!("grep -q garbled {STATE}/etcd-calico/set-aside/*/snap/db"));
    await_endpoints(node, 3);
    assert!(!node.restarted_since(&before).contains(&Component::Etcd));
}

fn a_datastore_is_in_the_backup(cluster: &Cluster) {
    let node = cluster.node(2);
    let name = "calico".parse().unwrap();
    node.recovers("evenkeel etcd snapshot save backup");
    let scratch = tempfile::tempdir().unwrap();
    let backup = evenkeel_backup::open(&node.host.path("/root/backup"), None, scratch.path()).unwrap();
    let holds_it = |etcd| {
        let database = fs::read(&backup.databases[&etcd]).unwrap();
        database.windows(KEPT.len()).any(|bytes| bytes == KEPT.as_bytes())
    };
    assert_eq!([holds_it(EtcdCluster::Datastore(name)), holds_it(EtcdCluster::Main)], [true, false]);
    let ca = backup.secrets.trusted(CertificateAuthority::Datastore(name)).unwrap();
    assert_eq!(ca, cluster.node(1).host.read_to_string("/root/etcd-ca").unwrap());
}

fn a_reset_leaves_nothing_of_a_datastore(cluster: &Cluster) {
    let node = cluster.node(3);
    node.sh(&format!("mkdir -p {STATE}/etcd-copy/member; evenkeel reset --yes --delete-backups"));
    assert_eq!(
        node.sh(&format!("ls {STATE}; ls /var/log/evenkeel 2> /dev/null || true; pgrep -l etcd || true")),
        "etcd-copy\nimages"
    );
}

fn the_service_follows_the_config(cluster: &Cluster) {
    let node = cluster.node(1);
    let at = |address| config(&[&CALICO.replace(SERVICE, address), EVENTS]);
    node.recovers(&format!("{} put key {KEPT}", calico_client(node, SERVICE)));
    node.kubectl("create service clusterip squatter --clusterip 10.96.0.12 --tcp 80");
    expect(node.try_up(&at("10.96.0.12")), 1, &["default/squatter", "etcd.datastores.calico.service.address"]);
    node.up(&at("10.96.0.13"));
    assert_eq!(node.recovers(&format!("{} get key --print-value-only", calico_client(node, "10.96.0.13"))), KEPT);

    node.up(&config(&[EVENTS]));
    assert_eq!(node.kubectl("get services,endpointslices,secrets -A -l evenkeel/datastore -o name"), "");
    node.recovers(&format!("! pgrep -af 'data-dir={STATE}/etcd-calic[o]'"));
    node.up(&at(SERVICE));
    assert_eq!(node.recovers(&format!("{} get key --print-value-only", calico_client(node, SERVICE))), KEPT);
}

fn events_have_a_datastore_of_their_own(cluster: &Cluster) {
    let first = cluster.node(1);
    let second = cluster.node(2);
    let before = first.status();
    join(cluster, 2);
    let count = |etcdctl: String| {
        second.recovers(&format!("{etcdctl} get --prefix /registry/events/ --keys-only")).split_whitespace().count()
    };
    second.recovers("evenkeel kubectl get events -A | grep node/n2");
    assert_eq!(count(second.etcdctl()), 0);
    assert_ne!(count(second.etcdctl().replace(":6445", ":6447")), 0);
    assert!(!first.restarted_since(&before).contains(&Component::KubeApiserver));
}

fn retirement_resumes_after_the_agents_are_killed(cluster: &Cluster) {
    let first = cluster.node(1);
    let all = [1, 2, 3].map(|number| cluster.node(number));
    let etcdctl = first.etcdctl();
    let joining = all[2].start_join(&cluster.token("--role controller"));
    let left = || first.recovers(&format!("{etcdctl} member list")).matches("auxiliary").count();
    recovers("one auxiliary to go", || require(left() != 2, "both are still members"));
    let agent = "$(systemctl show --value -p MainPID evenkeel)";
    let signal = |name| {
        for node in all {
            node.sh(&format!("kill -{name} {agent}"));
        }
    };
    signal("STOP");
    let left = left();
    signal("KILL");
    assert_eq!(left, 1, "the retirement was over before the agents were killed");
    await_retirement(cluster);
    expect(finish(joining), 0, &[]);
}
