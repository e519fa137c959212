//! Finds the rule that drops the probe's packets, by the kernel's own trace of them.

use std::net::IpAddr;

use evenkeel_api::diagnosis::printable;
use evenkeel_config::IpFamily;

/// It exists only during a trace, because tracing slows every packet.
pub const TABLE: &str = "inet evenkeel-trace";

/// The transaction that has the kernel trace the probe's packets, and a sample of the tunnel's.
pub fn table(probe: &[IpAddr], api_service: Option<IpAddr>, tunnel_port: u16) -> String {
    let rule = |packets: String| format!("\t\t{packets} limit rate 100/second meta nftrace set 1\n");
    // Before the chains of priority `raw`, which can drop too.
    let chain = |hook: &str, rules: String| {
        format!("\tchain {hook} {{\n\t\ttype filter hook {hook} priority -350;\n{rules}\t}}\n")
    };
    let tunnel = rule(format!("udp dport {tunnel_port}"));
    let with = |field: &str, address: &IpAddr| rule(format!("{} {field} {address}", IpFamily::of(*address).nft_name()));
    let of_probe: String = probe.iter().flat_map(|address| [with("saddr", address), with("daddr", address)]).collect();
    let arriving = of_probe + &tunnel;
    let sent = probe.iter().chain(&api_service).map(|address| with("daddr", address)).collect::<String>() + &tunnel;
    format!("table {TABLE} {{\n{}{}}}\n", chain("prerouting", arriving), chain("output", sent))
}

/// The rule or policy that drops a packet, if that is what a line of `nft monitor trace` reports.
pub fn dropped_by(line: &str) -> Option<String> {
    let words: Vec<_> = line.split_whitespace().collect();
    let ["trace", "id", _, family, table, chain, rest @ ..] = &words[..] else { return None };
    // kube-proxy rejects only what has no endpoint, so its rule is never the cause.
    if *table == "kube-proxy" || chain.starts_with("KUBE-") {
        return None;
    }
    // Most firewalls have such a rule, and it drops the late replies to tries that were given up.
    if line.contains(" ct state invalid ") {
        return None;
    }
    let chain = format!("the nftables chain {family} {table} {chain}");
    let culprit = match rest {
        ["policy" | "verdict", "drop", ..] => format!("the policy of {chain}"),
        ["rule", rule @ .., "(verdict", "drop)"] => format!("the rule `{}` in {chain}", without_counter(rule)),
        [.., "(verdict", "drop)"] => format!("a rule in {chain}"),
        _ => return None,
    };
    Some(printable(&culprit))
}

/// The counts would make each trace's result another.
fn without_counter(rule: &[&str]) -> String {
    let counter = rule.windows(5).position(|words| matches!(words, ["counter", "packets", _, "bytes", _]));
    match counter {
        Some(at) => [&rule[..at], &rule[at + 5..]].concat().join(" "),
        None => rule.join(" "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_or_a_policy_that_drops_is_named() {
        let named = |rest: &str| dropped_by(&format!("trace id 7f4a6a31 {rest}"));
        assert_eq!(
            named("inet fault forward rule udp dport 53 counter packets 9 bytes 0 drop (verdict drop)").unwrap(),
            "the rule `udp dport 53 drop` in the nftables chain inet fault forward"
        );
        assert_eq!(named("inet fault post policy drop ").unwrap(), "the policy of the nftables chain inet fault post");
        for harmless in [
            "ip filter FORWARD policy accept ",
            "ip filter FORWARD rule jump drop (verdict jump drop-all)",
            "inet firewalld filter_FORWARD rule ct state invalid drop (verdict drop)",
            "ip kube-proxy reject-chain rule reject (verdict drop)",
            "ip fault forward packet: iif \"cni0\" udp dport 53",
            "",
        ] {
            assert_eq!(named(harmless), None, "{harmless}");
        }
    }
}
