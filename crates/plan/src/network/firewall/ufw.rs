//! Our rules in ufw. They are ordinary ones after the operator's, and are told from those by their comment.

use std::collections::BTreeSet;

use super::{ANYWHERE, Chain, DesiredRules, Port, Rule, parse_range};

const COMMENT: &str = "evenkeel";

/// The rules in ufw's `user.rules`.
#[derive(Debug, Default)]
pub struct UserRules {
    ours: BTreeSet<Rule>,
    /// What the operator's rules match, whatever they do with it.
    theirs: BTreeSet<Rule>,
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
            let rules = if tuple.ends_with(&our_comment) { &mut found.ours } else { &mut found.theirs };
            rules.extend(parse_tuple(tuple));
        }
        found
    }

    /// Additions come first, so that a range can replace another without a gap.
    pub fn changes(&self, desired: &DesiredRules) -> Vec<Change> {
        let mut wanted = desired.in_place_of(&self.ours);
        if let Some(pods) = desired.pods {
            // ufw sees a NodePort or a host port only after DNAT, and no rule of its own can match on that.
            wanted.retain(|rule| rule.to != pods);
            wanted.insert(Rule::forward(ANYWHERE, pods));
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
    /// The arguments for `ufw`. With `any` in place of 0.0.0.0/0 it would add an IPv6 rule too.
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

pub fn is_enabled(ufw_conf: &str) -> bool {
    let mut values = ufw_conf.lines().filter_map(|line| line.trim().strip_prefix("ENABLED="));
    values.next_back().is_some_and(|value| value.trim_matches(['"', '\'']).eq_ignore_ascii_case("yes"))
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Cluster;

    use super::*;
    use crate::network::firewall::tests::{nodes, ports};

    const PRESENT: &str = "\
### tuple ### allow tcp 22 0.0.0.0/0 any 0.0.0.0/0 OpenSSH - in
### tuple ### deny tcp 6442 192.0.2.1 any 0.0.0.0/0 in comment=6d696e65
### tuple ### allow udp 8472 0.0.0.0/0 any 192.0.2.2 in_eth1
### tuple ### allow any any 0.0.0.0/0 any 10.244.0.0/16 in
### tuple ### allow tcp 10250 0.0.0.0/0 any 192.0.2.2 in comment=6576656e6b65656c
-A ufw-user-input -p tcp --dport 10250 -s 192.0.2.2 -j ACCEPT
### tuple ### route:allow any any 0.0.0.0/0 any 10.244.0.0/16 in comment=6576656e6b65656c
### tuple ### allow tcp 10250 0.0.0.0/0 any 192.0.2.8/31 in comment=6576656e6b65656c
";

    fn commands(desired: &DesiredRules) -> Vec<String> {
        UserRules::parse(PRESENT).changes(desired).into_iter().map(Change::arguments).collect()
    }

    #[test]
    fn only_what_is_missing_is_added_and_never_over_a_rule_of_the_operator() {
        let mut cluster = Cluster::default();
        cluster.network.vxlan.direct_routing = true;
        assert_eq!(
            commands(&ports(&cluster, &[]).unwrap().rules(&[], Some(&nodes(&[2])))),
            [
                "route allow from 0.0.0.0/0 to 10.244.0.0/16 comment evenkeel",
                "allow from 192.0.2.2/32 to 0.0.0.0/0 port 8472 proto udp comment evenkeel",
                "delete allow from 192.0.2.8/31 to 0.0.0.0/0 port 10250 proto tcp comment evenkeel",
            ]
        );
    }

    #[test]
    fn closing_deletes_only_the_rules_with_our_comment() {
        assert_eq!(
            commands(&DesiredRules::default()),
            [
                "route delete allow from 10.244.0.0/16 to 0.0.0.0/0 comment evenkeel",
                "delete allow from 192.0.2.2/32 to 0.0.0.0/0 port 10250 proto tcp comment evenkeel",
                "delete allow from 192.0.2.8/31 to 0.0.0.0/0 port 10250 proto tcp comment evenkeel",
            ]
        );
    }

    #[test]
    fn the_setting_is_read_as_a_shell_would() {
        let texts = ["ENABLED=yes", "ENABLED=\"YES\"", "ENABLED=yes\nENABLED=no", "# ENABLED=yes", ""];
        assert_eq!(texts.map(is_enabled), [true, true, false, false, false]);
    }
}
