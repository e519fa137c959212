//! A cluster without kube-proxy: when its rules go, and what the operator is told.

use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_config::{Component, Network};

use crate::network::ruleset;

/// The likeliest reason why a pod reaches no Service in such a cluster.
pub const CNI_MUST_SERVE: &str = "kube-proxy is turned off (network.kubeProxy), so the CNI must serve Services";

/// What is to become of kube-proxy's rules on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    InUse,
    /// They would send traffic to pods that are long gone, and let a verification pass without the CNI.
    Remove,
}

/// `None` while a kube-proxy that is to stop could still write rules.
pub fn rules(is_rendered: bool, is_running: bool) -> Option<Rules> {
    match (is_rendered, is_running) {
        (true, _) => Some(Rules::InUse),
        (false, true) => None,
        (false, false) => Some(Rules::Remove),
    }
}

/// From the output of `nft list tables` and of `iptables-save`. The latter shows the modes `iptables` and `ipvs`.
pub fn has_rules(nft_tables: &str, iptables: &str) -> bool {
    ruleset::tables(nft_tables).any(|table| table.ends_with(" kube-proxy"))
        || iptables.lines().any(|line| line.starts_with(":KUBE-SERVICES "))
}

/// Refuses to start, stop or restart a kube-proxy that the cluster does not have.
pub fn refuse_command(component: Component, network: &Network) -> Option<Diagnosis> {
    if component != Component::KubeProxy || network.runs_kube_proxy() {
        return None;
    }
    let diagnosis = Diagnosis::new("kube-proxy is turned off in this cluster");
    Some(diagnosis.hint("to turn it on, set `network.kubeProxy: true` and run `evenkeel apply`"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        host::checks::Finding,
        node::preflight::{judge, tests::good_host},
        rollout::diff::{summary, tests::config},
    };

    const OFF: &str = "network: {provider: none, kubeProxy: false}";

    #[test]
    fn the_rules_go_only_after_the_process() {
        assert_eq!([rules(true, true), rules(true, false)], [Some(Rules::InUse); 2]);
        assert_eq!([rules(false, true), rules(false, false)], [None, Some(Rules::Remove)]);
    }

    #[test]
    fn the_rules_of_each_mode_are_seen() {
        assert!(has_rules("table ip nat\ntable ip6 kube-proxy\n", ""));
        assert!(has_rules("", "*nat\n:KUBE-SERVICES - [0:0]\nCOMMIT\n"));
        assert!(!has_rules("table ip evenkeel\n", "*filter\n:KUBE-FIREWALL - [0:0]\nCOMMIT\n"));
    }

    #[test]
    fn turning_it_off_is_a_removal_and_turning_it_on_is_none() {
        let removed = |old, new| {
            let new = config(new);
            summary::of_configs(&config(old).config, &new.config, &new.origins).removed
        };
        assert_eq!(removed("network: {provider: none}", OFF), ["kube-proxy, and its rules for Services"]);
        assert_eq!(removed(OFF, "network: {provider: none, kubeProxy: true}"), [""; 0]);
        // A file that merely lacks the key must not start kube-proxy unasked.
        assert_eq!(removed(OFF, "network: {provider: none}"), ["network.kubeProxy (was false)"]);
    }

    #[test]
    fn its_needs_are_no_obstacle_to_a_host_without_it() {
        let (mut facts, mut needs) = good_host();
        facts.kernel_release = "5.10.0".into();
        facts.binaries.insert("nft".into(), Ok("nftables v0.9.8 (E.D.S.)".into()));
        let count = |findings: Vec<Finding>| findings.iter().filter(|it| it.message.contains("kube-proxy")).count();
        assert_eq!(count(judge(&facts, &needs)), 2);
        needs.network = config(OFF).config.cluster.network;
        assert_eq!(count(judge(&facts, &needs)), 0);
    }
}
