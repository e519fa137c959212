//! Our rules in firewalld: two policies of our own, which hold in whatever zones the operator uses.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_config::IpFamily;

use super::{Chain, DesiredRules, NamedPorts, Port, Rule, parse_ports, parse_range};
use crate::network::{routing::anywhere, ruleset};

pub const POLICIES: [Policy; 2] = [
    Policy { name: "evenkeel", chain: Chain::Input, egress_zone: "HOST" },
    Policy { name: "evenkeel-forward", chain: Chain::Forward, egress_zone: "ANY" },
];
/// Above zero, a policy comes after the rules of the zones, so that what the operator denies there stays denied.
const PRIORITY: u16 = 30000;
const RICH_RULE: &str = "rich-rule";
/// An ipset can have more entries than one command takes, or adds before its timeout.
const VALUES_AT_ONCE: usize = 200;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub name: &'static str,
    chain: Chain,
    egress_zone: &'static str,
}

impl Policy {
    fn selector(self) -> String {
        format!("--policy={}", self.name)
    }

    fn share_of(self, rules: &BTreeSet<Rule>) -> impl Iterator<Item = &Rule> {
        rules.iter().filter(move |rule| rule.chain == self.chain)
    }

    /// The content of its file in the permanent config.
    pub fn file(self, rules: &BTreeSet<Rule>) -> String {
        let mut lines = String::new();
        for rule in self.share_of(rules) {
            lines += &format!("  <rule {}><{}/></rule>\n", family_attribute(rule.family()), elements(rule).join("/><"));
        }
        let egress_zone = self.egress_zone;
        format!(
            r#"<?xml version="1.0" encoding="utf-8"?>
<policy priority="{PRIORITY}" target="CONTINUE">
  <description>Written by evenkeel, which undoes changes to it.</description>
  <ingress-zone name="ANY"/>
  <egress-zone name="{egress_zone}"/>
{lines}</policy>
"#
        )
    }
}

fn family_attribute(family: IpFamily) -> &'static str {
    if family == IpFamily::V4 { r#"family="ipv4""# } else { r#"family="ipv6""# }
}

/// The parts of a rule, which read the same in XML and in a rich rule.
fn elements(rule: &Rule) -> Vec<String> {
    let mut elements = Vec::new();
    for (side, range) in [("source", rule.from), ("destination", rule.to)] {
        if range.prefix_len() > 0 {
            elements.push(format!(r#"{side} address="{range}""#));
        }
    }
    if let Some(Port { protocol, number }) = rule.port {
        elements.push(format!(r#"port port="{number}" protocol="{protocol}""#));
    }
    elements.push("accept".into());
    elements
}

fn rich_rule(rule: &Rule) -> String {
    format!("rule {} {}", family_attribute(rule.family()), elements(rule).join(" "))
}

/// Absent for a rule that we would not have written.
fn parse_rich_rule(text: &str, chain: Chain) -> Option<Rule> {
    let value = |key: &str| text.split_once(&format!(" {key}=\""))?.1.split('"').next();
    let family = IpFamily::ALL.into_iter().find(|family| text.contains(family_attribute(*family)))?;
    let range = |key| value(key).and_then(parse_range).unwrap_or(anywhere(family));
    let port = value("protocol").zip(value("port")).and_then(|(protocol, number)| Port::parse(protocol, number));
    let rule = Rule { port, chain, from: range("source address"), to: range("destination address") };
    (rich_rule(&rule) == text).then_some(rule)
}

/// One setting of a zone or a policy: the name in `--add-NAME`, and its value unless it is a switch.
type Setting = (&'static str, Option<String>);

/// firewalld's runtime config, by the option that selects each zone, policy or ipset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Runtime(BTreeMap<String, BTreeSet<Setting>>);

impl Runtime {
    /// From the output of `--list-all-zones` and of `--list-all-policies`.
    pub fn parse(zones: &str, policies: &str) -> Self {
        let mut runtime = Self::default();
        for (kind, listing) in [("zone", zones), ("policy", policies)] {
            for section in listing.split("\n\n") {
                let Some(name) = section.split_whitespace().next() else { continue };
                runtime.0.insert(format!("--{kind}={name}"), parse_settings(section));
            }
        }
        runtime
    }

    pub fn add_ipset<'a>(&mut self, name: &str, entries: impl Iterator<Item = &'a str>) {
        let settings = entries.map(|entry| ("entry", Some(entry.to_owned())));
        self.0.insert(format!("--ipset={name}"), settings.collect());
    }

    /// How many of [`POLICIES`] are loaded. Only a reload adds or removes one.
    pub fn loaded_policies(&self) -> usize {
        POLICIES.iter().filter(|policy| self.0.contains_key(&policy.selector())).count()
    }

    /// Our rules after the change.
    pub fn rules_for(&self, desired: &DesiredRules, named: &[NamedPorts]) -> BTreeSet<Rule> {
        let mut present = BTreeSet::new();
        for policy in POLICIES {
            let values = self.0.get(&policy.selector()).into_iter().flatten().filter_map(|(_, value)| value.as_ref());
            present.extend(values.filter_map(|text| parse_rich_rule(text, policy.chain)));
        }
        desired.in_place_of(&present, named)
    }

    /// This config, with exactly these rules in our policies.
    pub fn with_rules(&self, rules: &BTreeSet<Rule>) -> Self {
        let mut changed = self.clone();
        for policy in POLICIES {
            let rich_rules = policy.share_of(rules).map(|rule| (RICH_RULE, Some(rich_rule(rule))));
            let zones = [("ingress-zone", Some("ANY".into())), ("egress-zone", Some(policy.egress_zone.into()))];
            changed.0.insert(policy.selector(), rich_rules.chain(zones).collect());
        }
        changed
    }

    /// The arguments of the `firewall-cmd` commands that make each part as `wanted` has it, additions first.
    pub fn commands_for(&self, wanted: &Self) -> Vec<Vec<String>> {
        // One command takes any number of values, but only of one option.
        let mut options: BTreeMap<_, Vec<String>> = BTreeMap::new();
        for (selector, present) in &self.0 {
            let Some(wanted) = wanted.0.get(selector) else { continue };
            let additions = wanted.difference(present).map(|setting| ("add", setting));
            let removals = present.difference(wanted).map(|setting| ("remove", setting));
            for (verb, (name, value)) in additions.chain(removals) {
                // These belong to one zone at most, so they are moved.
                let verb = match (verb, *name) {
                    ("add", "interface" | "source") => "change",
                    ("remove", "interface" | "source") => continue,
                    _ => verb,
                };
                let value = value.as_ref().map(|value| format!("={value}")).unwrap_or_default();
                options.entry((verb, selector, *name)).or_default().push(format!("--{verb}-{name}{value}"));
            }
        }
        let mut commands = Vec::new();
        for ((_, selector, _), values) in options {
            for chunk in values.chunks(VALUES_AT_ONCE) {
                commands.push([selector].into_iter().chain(chunk).cloned().collect());
            }
        }
        commands
    }
}

/// The addresses and ranges in the output of `nft list set`.
pub fn set_elements(listing: &str) -> impl Iterator<Item = &str> {
    let list = listing.split_once("elements = {").and_then(|(_, rest)| rest.split('}').next()).unwrap_or_default();
    list.split(',').filter(|element| !element.contains(" . ")).filter_map(|element| element.split_whitespace().next())
}

fn parse_settings(section: &str) -> BTreeSet<Setting> {
    const LISTS: [&str; 9] = [
        "interface",
        "source",
        "service",
        "port",
        "protocol",
        "source-port",
        "icmp-block",
        "ingress-zone",
        "egress-zone",
    ];
    const SWITCHES: [&str; 3] = ["forward", "masquerade", "icmp-block-inversion"];
    let mut settings = BTreeSet::new();
    for line in section.lines() {
        // Rich rules and forward ports have a line each.
        if let Some(value) = line.strip_prefix('\t') {
            let name = if value.starts_with("rule ") { RICH_RULE } else { "forward-port" };
            settings.insert((name, Some(value.trim().to_owned())));
            continue;
        }
        let Some((key, values)) = line.trim().split_once(": ") else { continue };
        if let Some(name) = LISTS.into_iter().find(|name| key.strip_suffix('s') == Some(name)) {
            settings.extend(values.split_whitespace().map(|value| (name, Some(value.to_owned()))));
        } else if let Some(name) = SWITCHES.into_iter().find(|name| *name == key && values == "yes") {
            settings.insert((name, None));
        }
    }
    settings
}

/// The ports that the operator's active zones and policies name, from firewalld's rules as `nft --handle list table` or
/// `iptables-save` prints them. Unlike in its config, services are resolved to their ports there.
pub fn named_ports(listing: &str) -> Vec<NamedPorts> {
    let chains = ruleset::parse(listing);
    let of_nftables = chains.iter().flat_map(|chain| chain.rules.iter().map(|rule| (&*chain.name, &*rule.text)));
    let of_iptables = listing.lines().filter_map(|line| line.strip_prefix("-A ")?.split_once(' '));
    let mut named = Vec::new();
    for (chain, rule) in of_nftables.chain(of_iptables) {
        let is_input = chain.trim_start_matches("filter_").starts_with("IN_");
        let is_ours = chain.replace("policy_", "").ends_with("IN_evenkeel_allow");
        let ports = rule.split_once("tcp dport ").or(rule.split_once("tcp --dport "));
        if let Some((_, rest)) = ports.filter(|_| is_input && !is_ours) {
            named.extend(rest.split(' ').take(1).flat_map(parse_ports));
        }
    }
    named
}

/// Whether firewalld keeps its own rules in iptables, going by the output of `iptables-save`.
pub fn uses_iptables(saved: &str) -> bool {
    saved.contains(":INPUT_direct ")
}

/// Whether a reload has flushed other programs' rules, going by the output of `iptables-save` before and after it.
/// Where firewalld keeps its own rules there, the earlier ones must not come back.
pub fn has_flushed_iptables(before: &str, after: &str) -> bool {
    let kept: BTreeSet<_> = after.lines().collect();
    !uses_iptables(before) && before.lines().any(|line| line.starts_with("-A ") && !kept.contains(line))
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Cluster;

    use super::*;
    use crate::network::firewall::tests::{controllers, dual_stack, nodes, ports};

    const POLICIES_LISTED: &str = "evenkeel (active)
  priority: 30000
  ingress-zones: ANY
  egress-zones: HOST
  ports: 99/tcp
  masquerade: no
  rich rules: \n\trule family=\"ipv4\" source address=\"10.244.0.0/16\" accept
\trule family=\"ipv4\" source address=\"192.0.2.9/32\" port port=\"8472\" protocol=\"udp\" accept
\trule family=\"ipv4\" source address=\"192.0.2.66\" drop

evenkeel-forward (active)
  ingress-zones: ANY
  egress-zones: ANY
  rich rules: \n\trule family=\"ipv4\" source address=\"10.244.0.0/16\" accept

";

    fn commands(desired: &DesiredRules) -> Vec<String> {
        let runtime = Runtime::parse("", POLICIES_LISTED);
        assert_eq!(runtime.loaded_policies(), POLICIES.len());
        let wanted = runtime.with_rules(&runtime.rules_for(desired, &[]));
        assert!(wanted.commands_for(&wanted.with_rules(&wanted.rules_for(desired, &[]))).is_empty());
        runtime.commands_for(&wanted).concat()
    }

    #[test]
    fn our_policies_get_exactly_our_rules() {
        let ports = ports(&Cluster::default(), &[]).unwrap();
        let of_node = r#"--remove-rich-rule=rule family="ipv4" source address="192.0.2.9/32" port port="8472" protocol="udp" accept"#;
        let mut expected = vec![
            "--policy=evenkeel",
            r#"--add-rich-rule=rule family="ipv4" destination address="192.0.2.1/32" port port="6442" protocol="tcp" accept"#,
            "--policy=evenkeel",
            "--remove-port=99/tcp",
            "--policy=evenkeel",
            r#"--remove-rich-rule=rule family="ipv4" source address="192.0.2.66" drop"#,
        ];
        assert_eq!(commands(&ports.rules(&controllers(&[]), None)), expected);
        expected.push(of_node);
        assert_eq!(commands(&ports.rules(&controllers(&[]), Some(&nodes(&[])))), expected);
    }

    #[test]
    fn rules_of_both_families_are_read_as_they_were_written() {
        let desired = ports(&dual_stack(), &[("etcd", 2379)]).unwrap().rules(&controllers(&[2]), Some(&nodes(&[2])));
        for rule in &desired.rules {
            assert_eq!(parse_rich_rule(&rich_rule(rule), rule.chain), Some(*rule));
        }
        let api = r#"<rule family="ipv6"><destination address="2001:db8::1/128"/><port port="6443" protocol="tcp"/>"#;
        assert!(POLICIES[0].file(&desired.rules).contains(api));
    }

    #[test]
    fn a_file_has_the_rules_of_its_chain() {
        let rules = ports(&Cluster::default(), &[]).unwrap().rules(&controllers(&[]), None).rules;
        let rule_lines = |policy: Policy| {
            Vec::from_iter(
                policy.file(&rules).lines().filter_map(|line| line.strip_prefix("  <rule ")).map(String::from),
            )
        };
        let from_pods = r#"family="ipv4"><source address="10.244.0.0/16"/><accept/></rule>"#;
        let node_api =
            r#"family="ipv4"><destination address="192.0.2.1/32"/><port port="6442" protocol="tcp"/><accept/></rule>"#;
        assert_eq!(POLICIES.map(rule_lines), [vec![from_pods, node_api], vec![from_pods]]);
    }

    #[test]
    fn what_a_reload_has_changed_is_put_back() {
        let before = "public (default, active)\n  interfaces: eth1\n  services: http\n  ports: 1/tcp 2/udp\n  \
                      masquerade: yes\n  forward-ports: \n\tport=1:proto=tcp:toport=2:toaddr=\n\nwork\n  interfaces: \n";
        let after = "public (default)\n  interfaces: \n  services: http ssh\n  masquerade: no\n\n\
                     work (active)\n  interfaces: eth1\n\nnew\n  ports: 3/tcp\n";
        let commands = Runtime::parse(after, "").commands_for(&Runtime::parse(before, ""));
        assert_eq!(
            Vec::from_iter(commands.iter().map(|words| words.join(" "))),
            [
                "--zone=public --add-forward-port=port=1:proto=tcp:toport=2:toaddr=",
                "--zone=public --add-masquerade",
                "--zone=public --add-port=1/tcp --add-port=2/udp",
                "--zone=public --change-interface=eth1",
                "--zone=public --remove-service=ssh",
            ]
        );
    }

    #[test]
    fn the_entries_of_an_ipset_are_put_back() {
        let listing = "set a {\n\telements = { 192.0.2.7, 192.0.2.8,\n\t\t192.0.2.9 timeout 1h expires 5m }\n}";
        let mut before = Runtime::default();
        before.add_ipset("a", set_elements(listing));
        let mut after = Runtime::default();
        after.add_ipset("a", "192.0.2.8".lines());
        assert_eq!(after.commands_for(&before), [["--ipset=a", "--add-entry=192.0.2.7", "--add-entry=192.0.2.9"]]);
    }

    #[test]
    fn named_ports_are_found_with_either_backend() {
        let chain = |name: &str, rule: &str| format!("\tchain {name} {{ # handle 1\n\t\t{rule} # handle 2\n\t}}\n");
        let table = [
            chain("filter_IN_work_allow", "ip saddr 198.51.100.0/24 tcp dport 6000-7000 accept"),
            chain("filter_IN_work_deny", "udp dport 1 drop"),
            chain("filter_IN_policy_evenkeel_allow", "tcp dport 2 accept"),
            chain("filter_FWD_work_allow", "tcp dport 3 accept"),
        ];
        assert_eq!(named_ports(&table.concat()), [6000..=7000]);
        let saved = "-A IN_work_allow -p tcp -m tcp --dport 6443 -j ACCEPT\n-A IN_evenkeel_allow -p tcp -m tcp --dport 2 -j ACCEPT";
        assert_eq!(named_ports(saved), [6443..=6443]);
    }

    #[test]
    fn iptables_is_restored_only_if_it_lost_rules_that_are_not_firewallds() {
        let before = ":INPUT ACCEPT [1:2]\n-A INPUT -j DOCKER\n";
        assert!(has_flushed_iptables(before, ":INPUT ACCEPT [3:4]\n"));
        assert!(!has_flushed_iptables(before, ":INPUT ACCEPT [3:4]\n-A INPUT -j DOCKER\n"));
        assert!(!has_flushed_iptables(&format!(":INPUT_direct - [0:0]\n{before}"), ""));
    }
}
