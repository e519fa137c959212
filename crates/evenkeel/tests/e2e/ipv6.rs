//! A controller and a worker whose hosts have no IPv4 address.

use evenkeel_lab::{Families, Init, Spec};

use crate::{
    cluster::{Cluster, TIMEOUT},
    harness::scenarios,
    moving, pod_network_ipv6,
    policy_health::{self, DenyAll},
    servers,
};

#[test]
fn two_hosts_with_only_ipv6_are_a_cluster() {
    let spec = Spec { hosts: 2, init: Init::Systemd, families: Families::Ipv6, ..Spec::default() };
    let config = format!("network: {{{}}}", Families::Ipv6.network_settings());
    scenarios!(
        Cluster::create(spec, &config),
        a_worker_joins_under_deny_all,
        // Pods, Services, DNS and host ports.
        servers::deploy,
        nodes_pods_and_services_have_only_ipv6,
        // Masquerade too.
        pod_network_ipv6::the_pod_network_works_and_is_repaired,
        long(pod_network_ipv6::the_links_are_repaired),
        doctor_finds_no_failure,
        both_hosts_come_back_from_a_power_cut,
        policy_health::deny_all_fails_no_check_and_doctor_names_it,
        long(policy_health::deny_all_holds_up_no_rollout_and_no_boot),
        long(moving::a_worker_follows_its_ipv6_address),
        reset_leaves_only_the_hosts_own_network,
    );
}

fn a_worker_joins_under_deny_all(cluster: &Cluster) {
    let _policies = DenyAll::apply(cluster.node(1));
    cluster.node(2).join(&cluster.token(""));
}

fn nodes_pods_and_services_have_only_ipv6(cluster: &Cluster) {
    let admin = cluster.node(1);
    let of_nodes =
        admin.kubectl(r#"get nodes -o 'jsonpath={.items[*].status.addresses[?(@.type=="InternalIP")].address}'"#);
    assert_eq!(of_nodes, "fd00:77::1 fd00:77::2");
    for (query, prefix) in [
        ("get pods -A -o 'jsonpath={..podIPs[*].ip}'", "fd00:244:"),
        ("get services -A -o 'jsonpath={..clusterIPs[*]}'", "fd00:96:"),
    ] {
        let addresses = admin.kubectl(query);
        assert!(addresses.split(' ').all(|address| address.starts_with(prefix)), "{addresses}");
    }
    // The tunnel's headers take 70 bytes.
    assert_eq!(admin.kubectl("exec ds/server-n2 -- cat /sys/class/net/eth0/mtu"), "1430");
    admin.until(
        "evenkeel kubectl exec ds/server-n2 -- sh -c \\
            'busybox timeout 10 wget -qO- http://server-n1/large | busybox cmp - /tmp/large'",
    );
}

fn doctor_finds_no_failure(cluster: &Cluster) {
    for number in [1, 2] {
        cluster.node(number).until("evenkeel doctor");
    }
}

fn both_hosts_come_back_from_a_power_cut(cluster: &Cluster) {
    for number in [1, 2] {
        cluster.node(number).host.power_off().unwrap();
    }
    for number in [2, 1] {
        cluster.node(number).host.power_on().unwrap();
    }
    servers::await_sound(cluster);
}

fn reset_leaves_only_the_hosts_own_network(cluster: &Cluster) {
    let worker = cluster.node(2);
    worker.sh(&format!("evenkeel leave --yes {TIMEOUT}; evenkeel reset --yes"));
    let left = "{ ip -brief link; ip -6 route show table all; ip -6 rule; nft list ruleset; } |
        { grep -iE 'cni0|flannel|evenkeel|kube|fd00:(244|96):' || true; }";
    assert_eq!(worker.sh(left), "");
    assert_eq!(worker.sh("cat /proc/sys/net/ipv6/conf/all/forwarding"), "0");
    worker.sh("ip -6 route show default | grep fd00:77::fe");
}
