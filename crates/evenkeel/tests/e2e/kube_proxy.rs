//! kube-proxy is turned off, for a CNI that serves Services itself. A few nftables rules stand in for that CNI.

use evenkeel_config::Component::KubeProxy;
use evenkeel_lab::Init;
use serde_json::Value;

use crate::{
    addons::own_cni,
    harness::{CONFIG, Node, STATE, expect, finish, scenarios},
    rolling::finish_rollout,
};

const CNI_MUST_SERVE: &str = "the CNI must serve Services";
const IPTABLES_RULES: &str = "iptables-nft-save; iptables-legacy-save";

/// The stored config, with kube-proxy on or off.
fn config(node: &Node, is_on: bool) -> Value {
    let shown = node.sh("evenkeel config show --show-secrets");
    let mut config: Value = serde_saphyr::from_multiple(&shown).unwrap().remove(0);
    config["network"]["kubeProxy"] = is_on.into();
    config
}

/// Serves the Services of the API and of cluster DNS, as soon as CoreDNS has an address.
fn serve_services(node: &Node) {
    node.sh(&format!(
        "nft add table ip services
        nft 'add chain ip services prerouting {{ type nat hook prerouting priority -110; }}'
        nft add rule ip services prerouting ip daddr 10.96.0.1 tcp dport 443 dnat to {}:6443",
        node.host.address()
    ));
    let dns = node.recovers(
        "evenkeel kubectl -n kube-system get endpointslices -l kubernetes.io/service-name=kube-dns \
            -o 'jsonpath={.items[0].endpoints[0].addresses[0]}' | grep .",
    );
    node.sh(&format!("nft add rule ip services prerouting ip daddr 10.96.0.10 udp dport 53 dnat to {dns}:53"));
}

#[track_caller]
fn assert_off(node: &Node) {
    let status = node.status();
    assert!(status.healthy && status.components.iter().all(|component| component.name != KubeProxy), "{status:?}");
    let found = node.sh(&format!("ps -e -o comm=; nft list tables; {IPTABLES_RULES}; ls {STATE}/config"));
    assert!(!found.contains("kube-proxy") && !found.contains("KUBE-SERVICES"), "{found}");
}

pub fn what_cannot_work_is_refused(node: &Node) {
    let mut built_in = config(node, false);
    built_in["network"]["provider"] = "vxlan".into();
    expect(node.try_with("apply", &built_in.to_string()), 2, &["network.kubeProxy", "`provider: none`"]);
    let mut with_settings = config(node, false);
    with_settings["components"]["kube-proxy"]["args"]["--v"] = "2".into();
    expect(node.try_with("apply", &with_settings.to_string()), 2, &["components.kube-proxy", "turned off"]);
}

pub fn it_is_turned_off_and_on_again(node: &Node) {
    let before = node.status();
    let off = config(node, false).to_string();
    node.host.write(CONFIG, &off).unwrap();
    expect(finish_rollout(node.start("evenkeel apply -c cluster.yaml")), 2, &["it removes kube-proxy", "--yes"]);
    node.sh("nft list table ip kube-proxy");

    serve_services(node);
    node.roll_out(&off);
    assert_off(node);
    for component in node.status().components {
        assert_eq!(component.pid, before.of(component.name).pid, "{} was restarted", component.name);
    }
    expect(node.run("evenkeel restart kube-proxy"), 2, &["turned off", "network.kubeProxy"]);
    // Rules of that name are now another kube-proxy's, such as one in a DaemonSet.
    node.sh("nft add table ip kube-proxy; evenkeel check; evenkeel status; nft delete table ip kube-proxy");
    let report: Value = serde_json::from_str(&node.run("evenkeel doctor -o json").stdout).unwrap();
    assert!(!report["findings"].as_array().unwrap().iter().any(|it| it.to_string().contains("kube-proxy")), "{report}");

    node.sh("nft delete table ip services");
    expect(node.try_with("apply", &config(node, true).to_string()), 0, &["removed:   nothing"]);
    assert!(node.status().of(KubeProxy).healthy);
    node.sh("nft list table ip kube-proxy");
}

#[test]
#[ignore = "a long variation: it waits for probes to fail, and for a rollback"]
fn a_cluster_is_created_without_kube_proxy() {
    let node = Node::boot(Init::Plain).with_busybox();
    let mut config = own_cni();
    config["network"]["kubeProxy"] = false.into();
    let up = node.start(&format!("{} --vanilla", node.up_command(&config.to_string())));
    serve_services(&node);
    expect(finish(up), 0, &[]);
    assert_off(&node);
    node.sh("test ! -e /var/log/evenkeel/kube-proxy.log");
    scenarios!(
        node,
        a_cni_that_serves_no_service_is_reported,
        turning_it_off_with_nothing_in_its_place_is_rolled_back,
        the_rules_of_the_iptables_mode_go_too,
    );
}

fn a_cni_that_serves_no_service_is_reported(node: &Node) {
    node.sh("nft delete table ip services");
    expect(node.run("evenkeel check"), 1, &[CNI_MUST_SERVE]);
    node.until(&format!("{{ evenkeel doctor || true; }} | grep -F '{CNI_MUST_SERVE}'"));
    expect(node.run("evenkeel status"), 1, &[]);
    serve_services(node);
    node.await_recovery();
}

fn turning_it_off_with_nothing_in_its_place_is_rolled_back(node: &Node) {
    node.roll_out(&config(node, true).to_string());
    node.sh("nft delete table ip services");
    expect(node.try_with("apply", &config(node, false).to_string()), 1, &[CNI_MUST_SERVE, "rolled back"]);
    node.await_recovery();
    assert!(node.status().of(KubeProxy).healthy);
}

fn the_rules_of_the_iptables_mode_go_too(node: &Node) {
    let off = config(node, false).to_string();
    let mut iptables = config(node, true);
    iptables["components"]["kube-proxy"]["args"]["--proxy-mode"] = "iptables".into();
    node.roll_out(&iptables.to_string());
    node.until(&format!("({IPTABLES_RULES}) | grep KUBE-SERVICES"));
    for flush in ["iptables -t nat -F", "iptables -F"] {
        let pid = crate::network_repairs::await_watched_kube_proxy(node);
        node.sh(flush);
        node.await_status("a new kube-proxy", |now| now.of(KubeProxy).pid.is_some_and(|new| new != pid));
        node.recovers("iptables -t nat -S KUBE-SERVICES | grep -e -A; iptables -S KUBE-FORWARD | grep -e -A");
    }
    node.await_recovery();
    serve_services(node);
    node.roll_out(&off);
    assert_off(node);
}
