//! Our rules in ufw. They are ordinary ones after the operator's, and are told from those by their comment.

use std::collections::BTreeSet;

use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::{Chain, DesiredRules, NamedPorts, Port, Rule, parse_ports, parse_range};
use crate::network::routing::anywhere;

/// Not `evenkeel`, which an operator may have given rules of their own.
const COMMENT: &str = "managed-by-evenkeel";

/// The rules in ufw's `user.rules` and `user6.rules`.
#[derive(Debug, Default)]
pub struct UserRules {
    ours: BTreeSet<Rule>,
    /// What the operator's rules match, whatever they do with it.
    theirs: BTreeSet<Rule>,
    named_ports: Vec<NamedPorts>,
    /// The destinations of the operator's rules for forwarding.
    named_destinations: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Add(Rule),
    Delete(Rule),
}

impl UserRules {
    pub fn parse(text: &str) -> Self {
        let our_comment = format!(" comment={}", hex::encode(COMMENT));
        let mut found = Self::default();
        for tuple in text.lines().filter_map(|line| line.strip_prefix("### tuple ### ")) {
            if tuple.ends_with(&our_comment) {
                found.ours.extend(parse_tuple(tuple));
                continue;
            }
            found.theirs.extend(parse_tuple(tuple));
            match Vec::from_iter(tuple.split(' ').filter(|word| !word.starts_with("comment=")))[..] {
                [action, _, _, to, ..] if action.starts_with("route:") => {
                    found.named_destinations.extend(parse_range(to))
                }
                [_, "tcp" | "any", ports, .., direction] if direction.starts_with("in") => {
                    found.named_ports.extend(parse_ports(ports))
                }
                _ => {}
            }
        }
        found
    }

    pub fn forwards_pods(&self) -> bool {
        self.ours.iter().any(|rule| rule.chain == Chain::Forward)
    }

    /// Additions come first, so that a range can replace another without a gap.
    pub fn changes(&self, desired: &DesiredRules) -> Vec<Change> {
        let mut wanted = desired.in_place_of(&self.ours, &self.named_ports);
        let names_pods = self.named_destinations.iter().any(|to| desired.pods.iter().any(|pods| pods.contains(to)));
        for pods in desired.pods.iter().copied() {
            // ufw sees a NodePort or a host port only after DNAT, and no rule of its own can match on that.
            let to_pods = Rule::forward(anywhere(IpFamily::of_range(pods)), pods);
            if names_pods {
                wanted.remove(&to_pods);
            } else {
                wanted.retain(|rule| rule.to != pods);
                wanted.insert(to_pods);
            }
        }
        // ufw would put ours in the place of a rule with the same match, even of one that denies.
        let missing = wanted.difference(&self.ours).filter(|rule| !self.theirs.contains(rule));
        missing.copied().map(Change::Add).chain(self.ours.difference(&wanted).copied().map(Change::Delete)).collect()
    }
}

/// Absent for a rule that matches on more than ours do, such as an interface.
fn parse_tuple(tuple: &str) -> Option<Rule> {
    let words: Vec<_> = tuple.split(' ').filter(|word| !word.starts_with("comment=")).collect();
    // A rule that names an application has two more words before its direction.
    let [action, protocol, port, to, "any", from, .., "in"] = words[..] else { return None };
    let chain = if action.starts_with("route:") { Chain::Forward } else { Chain::Input };
    let port = if (protocol, port) == ("any", "any") { None } else { Some(Port::parse(protocol, port)?) };
    Some(Rule { port, chain, from: parse_range(from)?, to: parse_range(to)? })
}

impl Change {
    pub fn rule(self) -> Rule {
        let (Self::Add(rule) | Self::Delete(rule)) = self;
        rule
    }

    /// The arguments for `ufw`. With `any` in place of 0.0.0.0/0 or ::/0 it would add a rule in each family.
    pub fn arguments(self) -> String {
        let (verb, Rule { port, chain, from, to }) = match self {
            Self::Add(rule) => ("allow", rule),
            Self::Delete(rule) => ("delete allow", rule),
        };
        let route = if chain == Chain::Forward { "route " } else { "" };
        let port = port.map(|Port { protocol, number }| format!(" port {number} proto {protocol}")).unwrap_or_default();
        format!("{route}{verb} from {from} to {to}{port} comment {COMMENT}")
    }
}

/// Whether a setting in one of ufw's config files, such as `ENABLED` or `IPV6`, is on.
pub fn is_on(config: &str, setting: &str) -> bool {
    let mut values = config.lines().filter_map(|line| line.trim().strip_prefix(setting)?.strip_prefix('='));
    values.next_back().is_some_and(|value| value.trim_matches(['"', '\'']).eq_ignore_ascii_case("yes"))
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Cluster;

    use super::*;
    use crate::network::firewall::tests::{controllers, dual_stack, nodes, ports};

    const PRESENT: &str = "\
### tuple ### allow tcp 22 0.0.0.0/0 any 0.0.0.0/0 OpenSSH - in
### tuple ### allow tcp 6442,6443 0.0.0.0/0 any 198.51.100.0/24 in_eth0 comment=6576656e6b65656c
### tuple ### allow udp 8472 0.0.0.0/0 any 192.0.2.2 in_eth1
### tuple ### allow any any 0.0.0.0/0 any 10.244.0.0/16 in
### tuple ### allow tcp 10250 0.0.0.0/0 any 192.0.2.2 in comment=6d616e616765642d62792d6576656e6b65656c
-A ufw-user-input -p tcp --dport 10250 -s 192.0.2.2 -j ACCEPT
### tuple ### route:allow any any 0.0.0.0/0 any 10.244.0.0/16 in comment=6d616e616765642d62792d6576656e6b65656c
### tuple ### allow tcp 10250 0.0.0.0/0 any 192.0.2.8/31 in comment=6d616e616765642d62792d6576656e6b65656c
";

    fn commands(desired: &DesiredRules) -> Vec<String> {
        UserRules::parse(PRESENT).changes(desired).into_iter().map(Change::arguments).collect()
    }

    #[test]
    fn only_what_is_missing_is_added_and_never_over_a_rule_of_the_operator() {
        let mut cluster = Cluster::default();
        cluster.network.vxlan.direct_routing = true;
        assert_eq!(
            commands(&ports(&cluster, &[]).unwrap().rules(&controllers(&[]), Some(&nodes(&[2])))),
            [
                "route allow from 0.0.0.0/0 to 10.244.0.0/16 comment managed-by-evenkeel",
                "allow from 192.0.2.2/32 to 192.0.2.1/32 port 6442 proto tcp comment managed-by-evenkeel",
                "allow from 192.0.2.2/32 to 0.0.0.0/0 port 8472 proto udp comment managed-by-evenkeel",
                "delete allow from 192.0.2.8/31 to 0.0.0.0/0 port 10250 proto tcp comment managed-by-evenkeel",
            ]
        );
    }

    #[test]
    fn the_operators_rule_for_forwarding_to_pods_is_not_widened() {
        let desired = ports(&Cluster::default(), &[]).unwrap().rules(&controllers(&[]), None);
        let opens_pods = |tuple: &str| {
            let changes = UserRules::parse(&format!("### tuple ### {tuple}")).changes(&desired);
            changes.contains(&Change::Add(Rule::forward(anywhere(IpFamily::V4), desired.pods[0])))
        };
        assert!(!opens_pods("route:allow tcp 80 10.244.0.0/16 any 198.51.100.0/24 in"));
        assert!(opens_pods("route:allow any any 0.0.0.0/0 any 198.51.100.0/24 in_wg0!out_eth0"));
    }

    #[test]
    fn ipv6_rules_are_added_once_and_deleted_again() {
        let desired = ports(&dual_stack(), &[]).unwrap().rules(&controllers(&[]), Some(&nodes(&[2])));
        let present = UserRules::parse(
            "### tuple ### allow tcp 10250 ::/0 any 2001:db8::2 in comment=6d616e616765642d62792d6576656e6b65656c",
        );
        let in_ipv6 = |desired: &DesiredRules| {
            let changes = present.changes(desired).into_iter();
            Vec::from_iter(changes.filter(|it| it.rule().family() == IpFamily::V6).map(Change::arguments))
        };
        assert_eq!(
            in_ipv6(&desired),
            [
                "allow from fd00:244::/56 to ::/0 comment managed-by-evenkeel",
                "route allow from ::/0 to fd00:244::/56 comment managed-by-evenkeel",
                "route allow from fd00:244::/56 to ::/0 comment managed-by-evenkeel",
            ]
        );
        assert_eq!(
            in_ipv6(&DesiredRules::default()),
            ["delete allow from 2001:db8::2/128 to ::/0 port 10250 proto tcp comment managed-by-evenkeel"]
        );
    }

    #[test]
    fn closing_deletes_only_the_rules_with_our_comment() {
        assert_eq!(
            commands(&DesiredRules::default()),
            [
                "route delete allow from 10.244.0.0/16 to 0.0.0.0/0 comment managed-by-evenkeel",
                "delete allow from 192.0.2.2/32 to 0.0.0.0/0 port 10250 proto tcp comment managed-by-evenkeel",
                "delete allow from 192.0.2.8/31 to 0.0.0.0/0 port 10250 proto tcp comment managed-by-evenkeel",
            ]
        );
    }

    #[test]
    fn the_setting_is_read_as_a_shell_would() {
        let texts = ["ENABLED=yes", "ENABLED=\"YES\"", "ENABLED=yes\nENABLED=no", "# ENABLED=yes", ""];
        assert_eq!(texts.map(|text| is_on(text, "ENABLED")), [true, true, false, false, false]);
    }
}
