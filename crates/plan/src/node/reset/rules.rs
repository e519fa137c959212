//! Which packet rules a node leaves behind. portmap shares its chains with Podman and nerdctl, so ours are told from
//! theirs by the pod's address.

use std::{collections::BTreeSet, net::SocketAddr};

use evenkeel_config::IpFamily;
use ipnet::IpNet;

use crate::{
    network::{guard, open_chain, policy, probe::trace, ruleset, table_name},
    node::claims::Claims,
};

const PROXY_TABLES: [&str; 2] = ["ip kube-proxy", "ip6 kube-proxy"];
const PORTMAP_TABLES: [&str; 2] = ["ip cni_hostport", "ip6 cni_hostport"];
/// iptables-nft makes them for portmap, and never removes them.
const IPTABLES_NAT_TABLES: [&str; 2] = ["ip nat", "ip6 nat"];
pub const PORTMAP_CHAIN_PREFIX: &str = "CNI-HOSTPORT-";

/// The `nft` commands that remove our rules from this listing. Without claims, only what bears our name goes.
pub fn nft_commands(listing: &str, claims: Option<&Claims>) -> Vec<String> {
    let chains = ruleset::parse(listing);
    let mut commands = Vec::new();
    for table in ruleset::tables(listing) {
        let chains: Vec<_> = chains.iter().filter(|chain| chain.table == table).collect();
        let rules = || chains.iter().flat_map(|chain| chain.rules.iter().map(move |rule| (chain, rule)));
        let is_new = claims.is_some_and(|claims| !claims.earlier_tables.contains(&table));
        let is_ours = |text: &str| claims.is_some_and(|claims| names_a_pod(text, claims));
        let is_portmaps = PORTMAP_TABLES.contains(&table.as_str());
        let removes_table = if is_portmaps {
            // Only the rules of single pods have comments.
            is_new && rules().all(|(_, rule)| is_ours(&rule.text) || !rule.text.contains("comment"))
        } else if IPTABLES_NAT_TABLES.contains(&table.as_str()) {
            is_new && rules().next().is_none() && chains.iter().all(|chain| chain.hook.is_some())
        } else {
            is_our_table(&table) || claims.is_some() && PROXY_TABLES.contains(&table.as_str())
        };
        if removes_table {
            commands.push(format!("delete table {table}"));
        } else if is_portmaps {
            commands.extend(rules().filter(|(_, rule)| is_ours(&rule.text)).map(|(chain, rule)| chain.delete(rule)));
        } else {
            commands.extend(chains.iter().filter(|chain| chain.forwards()).flat_map(|chain| open_chain(chain, &[])));
        }
    }
    commands
}

fn is_our_table(table: &str) -> bool {
    IpFamily::ALL.into_iter().any(|family| table == table_name(family))
        || [guard::TABLE, trace::TABLE].contains(&table)
        || table.split_once(' ').is_some_and(|name| policy::TABLES.contains(&name))
}

/// From the output of `iptables -t nat -S` or of its IPv6 twin, the input for `iptables-restore --noflush` that removes our host ports.
pub fn portmap_script(listing: &str, claims: &Claims) -> Option<String> {
    fn chain_of(line: &str) -> Option<&str> {
        line.strip_prefix("-A ")?.split(' ').next()
    }
    let declared = |prefix| {
        listing
            .lines()
            .filter_map(|line| line.strip_prefix("-N "))
            .filter(move |name: &&str| name.starts_with::<&str>(prefix))
    };
    let is_ours = |name: &&str| listing.lines().any(|line| chain_of(line) == Some(name) && names_a_pod(line, claims));
    let (mut to_remove, theirs): (BTreeSet<_>, BTreeSet<_>) = declared("CNI-DN-").partition(is_ours);
    if theirs.is_empty() {
        to_remove.extend(declared(PORTMAP_CHAIN_PREFIX));
    }
    let jumps = listing.lines().filter(|line| {
        line.rsplit_once(" -j ").is_some_and(|(_, target)| to_remove.contains(target))
            && chain_of(line).is_some_and(|chain| !to_remove.contains(chain))
    });
    let lines: Vec<_> = jumps
        .map(|line| line.replacen("-A", "-D", 1))
        .chain(["-F", "-X"].iter().flat_map(|verb| to_remove.iter().map(move |chain| format!("{verb} {chain}"))))
        .collect();
    (!lines.is_empty()).then(|| format!("*nat\n{}\nCOMMIT\n", lines.join("\n")))
}

fn names_a_pod(rule: &str, claims: &Claims) -> bool {
    let address_in = |word: &str| {
        let with_port = || word.parse::<SocketAddr>().ok().map(|socket| socket.ip());
        let with_length = || word.parse::<IpNet>().ok().map(|range| range.addr());
        word.parse().ok().or_else(with_port).or_else(with_length)
    };
    let mut addresses = rule.split(' ').filter_map(address_in);
    addresses.any(|address| claims.pod_ranges.iter().any(|range| range.contains(&address)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims() -> Claims {
        Claims {
            pod_ranges: ["10.244.0.0/16", "fd00:244::/56"].map(|range| range.parse().unwrap()).into(),
            ..Claims::default()
        }
    }

    fn table(name: &str, rules: &[&str]) -> String {
        let rules = rules.iter().zip(1..).map(|(rule, handle)| format!("\t\t{rule} # handle {handle}\n"));
        format!("table {name} {{ # handle 1\n\tchain c {{ # handle 1\n{}\t}}\n}}\n", rules.collect::<String>())
    }

    #[test]
    fn kube_proxys_tables_go_only_from_a_host_that_we_claimed() {
        let listing =
            ["ip evenkeel", "ip kube-proxy", "inet firewall", "ip nat"].map(|name| table(name, &["accept"])).concat();
        assert_eq!(nft_commands(&listing, Some(&claims())), ["delete table ip evenkeel", "delete table ip kube-proxy"]);
        assert_eq!(nft_commands(&listing, None), ["delete table ip evenkeel"]);
    }

    #[test]
    fn all_of_our_tables_go_and_none_that_only_resembles_them() {
        for name in ["ip6 evenkeel", "inet evenkeel-policy", "bridge evenkeel-policy", guard::TABLE, trace::TABLE] {
            assert_eq!(nft_commands(&table(name, &["accept"]), None), [format!("delete table {name}")]);
        }
        assert_eq!(nft_commands(&table("inet evenkeel-mine", &["accept"]), Some(&claims())), [""; 0]);
    }

    #[test]
    fn an_ipv6_host_port_is_known_by_its_pod() {
        let rules = ["tcp dport 81 dnat to [fd00:88::2]:80 comment \"b\"", "dnat to [fd00:244::5]:8080 comment \"a\""];
        let commands = nft_commands(&table(PORTMAP_TABLES[1], &rules), Some(&claims()));
        assert_eq!(commands, ["delete rule ip6 cni_hostport c handle 2"]);
        assert!(names_a_pod("-A CNI-DN-a -s fd00:244::5/128 -j CNI-HOSTPORT-SETMARK", &claims()));
    }

    #[test]
    fn portmaps_table_stays_while_another_runtime_uses_it() {
        let ours = "tcp dport 80 dnat to 10.244.0.5:8080 comment \"a\"";
        let theirs = "tcp dport 81 dnat to 10.88.0.2:80 comment \"b\"";
        let commands = |rules: &[&str]| nft_commands(&table(PORTMAP_TABLES[0], rules), Some(&claims()));
        assert_eq!(commands(&["jump hostports", ours]), ["delete table ip cni_hostport"]);
        assert_eq!(commands(&[theirs, ours]), ["delete rule ip cni_hostport c handle 2"]);
    }

    #[test]
    fn portmaps_shared_chains_go_with_their_last_user() {
        let ours = "-N CNI-DN-a\n-N CNI-HOSTPORT-DNAT\n-N DOCKER\n-A OUTPUT -j CNI-HOSTPORT-DNAT\n-A OUTPUT -j DOCKER\n\
                    -A CNI-DN-a -j DNAT --to-destination 10.244.0.5:8080\n-A CNI-HOSTPORT-DNAT -p tcp -j CNI-DN-a\n";
        assert_eq!(
            portmap_script(ours, &claims()).unwrap(),
            "*nat\n-D OUTPUT -j CNI-HOSTPORT-DNAT\n-F CNI-DN-a\n-F CNI-HOSTPORT-DNAT\n-X CNI-DN-a\n-X CNI-HOSTPORT-DNAT\nCOMMIT\n"
        );
        let shared = format!("{ours}-N CNI-DN-b\n-A CNI-DN-b -j DNAT --to-destination 10.88.0.2:80\n");
        assert_eq!(
            portmap_script(&shared, &claims()).unwrap(),
            "*nat\n-D CNI-HOSTPORT-DNAT -p tcp -j CNI-DN-a\n-F CNI-DN-a\n-X CNI-DN-a\nCOMMIT\n"
        );
        assert_eq!(portmap_script("-N DOCKER\n", &claims()), None);
    }
}
