//! Which packet rules a node leaves behind. portmap shares its chains with Podman and nerdctl, so ours are told from
//! theirs by the pod's address.

use std::{collections::BTreeSet, net::Ipv4Addr};

use evenkeel_api::layout::NFT_TABLE;

use crate::{
    network::{open_chain, probe::trace, ruleset},
    node::claims::Claims,
};

const PROXY_TABLES: [&str; 2] = ["ip kube-proxy", "ip6 kube-proxy"];
const PORTMAP_TABLE: &str = "ip cni_hostport";
/// iptables-nft makes it for portmap, and never removes it.
const IPTABLES_NAT_TABLE: &str = "ip nat";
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
        let removes_table = match table.as_str() {
            // Only the rules of single pods have comments.
            PORTMAP_TABLE => is_new && rules().all(|(_, rule)| is_ours(&rule.text) || !rule.text.contains("comment")),
            IPTABLES_NAT_TABLE => is_new && rules().next().is_none() && chains.iter().all(|chain| chain.hook.is_some()),
            trace::TABLE => true,
            name => name == format!("ip {NFT_TABLE}") || claims.is_some() && PROXY_TABLES.contains(&name),
        };
        if removes_table {
            commands.push(format!("delete table {table}"));
        } else if table == PORTMAP_TABLE {
            commands.extend(rules().filter(|(_, rule)| is_ours(&rule.text)).map(|(chain, rule)| chain.delete(rule)));
        } else {
            commands
                .extend(chains.iter().filter(|chain| chain.forwards_ipv4()).flat_map(|chain| open_chain(chain, None)));
        }
    }
    commands
}

/// From the output of `iptables -t nat -S`, the input for `iptables-restore --noflush` that removes our host ports.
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
    let mut addresses = rule.split([' ', ':', '/']).filter_map(|word| word.parse::<Ipv4Addr>().ok());
    addresses.any(|address| claims.pod_ranges.iter().any(|range| range.contains(&address)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims() -> Claims {
        Claims { pod_ranges: ["10.244.0.0/16".parse().unwrap()].into(), ..Claims::default() }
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
    fn the_table_of_an_interrupted_trace_goes() {
        assert_eq!(nft_commands(&table(trace::TABLE, &["accept"]), None), ["delete table ip evenkeel-trace"]);
    }

    #[test]
    fn portmaps_table_stays_while_another_runtime_uses_it() {
        let ours = "tcp dport 80 dnat to 10.244.0.5:8080 comment \"a\"";
        let theirs = "tcp dport 81 dnat to 10.88.0.2:80 comment \"b\"";
        let commands = |rules: &[&str]| nft_commands(&table(PORTMAP_TABLE, rules), Some(&claims()));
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
