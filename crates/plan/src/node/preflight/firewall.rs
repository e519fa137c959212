//! What the operator must still open in the host's firewall.

use std::collections::BTreeSet;

use evenkeel_config::Component;

use super::Needs;
use crate::host::{checks::Finding, facts::Facts};

/// No other node calls these.
const ONLY_CHECKED: [Component; 3] = [Component::KubeProxy, Component::KubeControllerManager, Component::KubeScheduler];

pub fn check(facts: &Facts, needs: &Needs) -> Vec<Finding> {
    facts.firewalls.iter().filter_map(|name| warning(name, needs)).collect()
}

fn warning(name: &str, needs: &Needs) -> Option<Finding> {
    let network = &needs.network;
    if network.manage_firewall {
        return (!needs.runs_pod_network()).then(|| {
            Finding::warning(
                format!("{name} is active, and evenkeel opens the node's ports in it but not those of your CNI"),
                "allow the CNI's tunnel or routing protocol between the nodes",
            )
        });
    }
    let mut numbers = BTreeSet::new();
    for port in &needs.ports {
        if !port.address.ip().is_loopback() && ONLY_CHECKED.iter().all(|component| component.name() != port.user) {
            numbers.insert(port.address.port());
        }
    }
    let mut open = Vec::from_iter(numbers.iter().map(|number| format!("{number}/tcp")));
    open.extend(network.vxlan_port().map(|number| format!("{number}/udp")));
    let pods = Vec::from_iter(network.pod_cidrs.iter().map(ToString::to_string));
    Some(Finding::warning(
        format!("{name} is active and network.manageFirewall is false, so it may block pods and other nodes"),
        format!(
            "remove that setting, or allow {} from the other nodes, and input from and forwarding for {}",
            open.join(", "),
            pods.join(", ")
        ),
    ))
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Provider;

    use super::*;
    use crate::node::preflight::tests::good_host;

    #[test]
    fn only_what_evenkeel_does_not_open_is_warned_of() {
        let (mut facts, mut needs) = good_host();
        facts.firewalls.push("ufw".into());
        assert_eq!(check(&facts, &needs), []);

        needs.network.manage_firewall = false;
        assert_eq!(
            check(&facts, &needs)[0].fix,
            "remove that setting, or allow 2379/tcp, 6443/tcp, 8472/udp from the other nodes, and input from and \
             forwarding for 10.244.0.0/16"
        );

        needs.network.manage_firewall = true;
        needs.network.provider = Provider::None;
        assert!(check(&facts, &needs)[0].message.ends_with("but not those of your CNI"));
    }
}
