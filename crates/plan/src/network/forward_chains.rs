//! Lets the pods' packets through the forward chains of others whose policy is drop.

use evenkeel_config::IpFamily;
use ipnet::IpNet;

use super::ruleset::Chain;

/// Marks the rules that we add to chains of others.
const RULE_COMMENT: &str = "evenkeel-pods";

/// The `nft` commands that make a forward chain pass `pods`, or that take our rules out when there are no ranges.
///
/// A packet must pass every table's forward chain, so an accept in our own table cannot overrule a drop policy such as
/// Docker's. Our rules go last, where they replace only the policy, and are plain enough for iptables-nft to list.
pub fn open_chain(chain: &Chain, pods: &[IpNet]) -> Vec<String> {
    let mut wanted = Vec::new();
    for range in pods {
        let family = IpFamily::of_range(*range);
        if chain.drops && chain.sees(family) {
            wanted.extend(["saddr", "daddr"].map(|side| format!("{} {side} {range} ", family.nft_name())));
        }
    }
    let found: Vec<_> = chain.rules.iter().filter(|rule| rule.text.contains(RULE_COMMENT)).collect();
    // A saved and restored rule comes back with a counter, so only its match is compared.
    if found.len() == wanted.len() && found.iter().zip(&wanted).all(|(rule, matcher)| rule.text.starts_with(matcher)) {
        return Vec::new();
    }
    let additions = wanted.iter().map(|matcher| format!("add rule {chain} {matcher}accept comment \"{RULE_COMMENT}\""));
    found.iter().map(|rule| chain.delete(rule)).chain(additions).collect()
}

/// The same as [`open_chain`] for legacy iptables: from the output of `-S FORWARD`, the commands' arguments.
pub fn open_legacy_chain(listing: &str, pods: Option<IpNet>) -> Vec<String> {
    let drops = listing.lines().any(|line| line == "-P FORWARD DROP");
    let rule = |side, pods| format!("FORWARD {side} {pods} -m comment --comment {RULE_COMMENT} -j ACCEPT");
    let mut wanted = Vec::new();
    if let Some(pods) = pods
        && drops
    {
        wanted.extend([rule("-s", pods), rule("-d", pods)]);
    }
    let ours = listing.lines().filter(|line| line.contains(RULE_COMMENT));
    let found: Vec<_> = ours.filter_map(|line| Some(line.strip_prefix("-A ")?.replace('"', ""))).collect();
    if found == wanted {
        return Vec::new();
    }
    found.iter().map(|rule| format!("-D {rule}")).chain(wanted.iter().map(|rule| format!("-A {rule}"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::ruleset;

    /// A dual-stack cluster's.
    fn pods() -> [IpNet; 2] {
        ["10.244.0.0/16", "fd00:244::/56"].map(|range| range.parse().unwrap())
    }

    fn chain(policy: &str, rules: &str) -> Chain {
        let listing = format!(
            "table ip filter {{\n\tchain FORWARD {{ # handle 1\n\t\ttype filter hook forward priority filter; \
             policy {policy};\n\t\tjump DOCKER # handle 2\n{rules}\t}}\n}}\n"
        );
        ruleset::parse(&listing).remove(0)
    }

    const OURS: &str = "\t\tip saddr 10.244.0.0/16 accept comment \"evenkeel-pods\" # handle 7\n\
                        \t\tip daddr 10.244.0.0/16 counter accept comment \"evenkeel-pods\" # handle 8\n";

    #[test]
    fn only_a_chain_that_drops_is_opened_and_only_once() {
        assert!(open_chain(&chain("accept", ""), &pods()).is_empty());
        assert_eq!(
            open_chain(&chain("drop", ""), &pods()),
            [
                "add rule ip filter FORWARD ip saddr 10.244.0.0/16 accept comment \"evenkeel-pods\"",
                "add rule ip filter FORWARD ip daddr 10.244.0.0/16 accept comment \"evenkeel-pods\""
            ]
        );
        assert!(open_chain(&chain("drop", OURS), &pods()).is_empty());
    }

    #[test]
    fn a_chain_gets_the_ranges_of_the_families_that_it_sees() {
        let commands = |table: &str| open_chain(&Chain { table: table.into(), ..chain("drop", "") }, &pods());
        assert_eq!(
            commands("ip6 filter"),
            [
                "add rule ip6 filter FORWARD ip6 saddr fd00:244::/56 accept comment \"evenkeel-pods\"",
                "add rule ip6 filter FORWARD ip6 daddr fd00:244::/56 accept comment \"evenkeel-pods\""
            ]
        );
        assert_eq!([commands("inet filter").len(), commands("bridge filter").len()], [4, 0]);
    }

    #[test]
    fn closing_a_chain_removes_our_rules_alone() {
        assert_eq!(
            open_chain(&chain("drop", OURS), &[]),
            ["delete rule ip filter FORWARD handle 7", "delete rule ip filter FORWARD handle 8"]
        );
    }

    #[test]
    fn a_legacy_chain_is_opened_once_and_closed_again() {
        let mut listing = "-P FORWARD DROP\n-A FORWARD -j DOCKER\n".to_owned();
        let added = open_legacy_chain(&listing, Some(pods()[0]));
        assert_eq!(added.len(), 2);
        listing += &added.join("\n");
        assert!(open_legacy_chain(&listing, Some(pods()[0])).is_empty());
        assert_eq!(open_legacy_chain(&listing, None), [added[0].replace("-A", "-D"), added[1].replace("-A", "-D")]);
    }
}
