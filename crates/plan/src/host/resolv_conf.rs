//! A host's `resolv.conf`, and what pods can use of it.

use std::net::IpAddr;

use evenkeel_config::{IpFamily, Network, Provider};

/// The C libraries read no more, and the kubelet passes no more on.
pub const MAX_NAMESERVERS: usize = 3;
pub const NO_POD_RESOLVER: &str =
    "the host names no resolver that a pod can reach, so pods will resolve only the cluster's own names";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResolvConf {
    /// As written, because a link-local address comes with its interface.
    pub nameservers: Vec<String>,
    pub search: Vec<String>,
    options: Vec<String>,
    /// It has something that the host's C library copes with, and the kubelet does not.
    misleads_kubelet: bool,
}

impl ResolvConf {
    pub fn parse(text: &str) -> Self {
        let mut conf = Self::default();
        let mut domain = None;
        for line in text.lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            match words.next() {
                Some("nameserver") => match words.next() {
                    Some(server) => conf.nameservers.push(server.into()),
                    // The kubelet would start no pod at all.
                    None => conf.misleads_kubelet = true,
                },
                Some("search") => {
                    let (domains, garbled): (Vec<_>, Vec<_>) = words.partition(|domain| domain.is_ascii());
                    conf.search = domains.into_iter().filter_map(search_domain).collect();
                    conf.misleads_kubelet |= !garbled.is_empty();
                }
                Some("domain") => domain = words.next().filter(|domain| domain.is_ascii()).and_then(search_domain),
                Some("options") => conf.options.extend(words.filter(|option| option.is_ascii()).map(String::from)),
                _ => {}
            }
        }
        // The kubelet ignores this older way to write a search list.
        if conf.search.is_empty() && domain.is_some() {
            conf.search.extend(domain);
            conf.misleads_kubelet = true;
        }
        conf
    }

    /// A resolver on loopback is a stub, which inside a pod would be the pod itself.
    pub fn has_stub(&self) -> bool {
        self.nameservers.iter().any(|server| server.parse().is_ok_and(|address: IpAddr| address.is_loopback()))
    }

    /// The resolvers that a pod with an address of their family can reach, in their order.
    pub fn candidates(&self) -> Vec<IpAddr> {
        let mut resolvers = Vec::new();
        for address in self.nameservers.iter().filter_map(|server| candidate(server)) {
            if !resolvers.contains(&address) {
                resolvers.push(address);
            }
        }
        resolvers
    }

    /// The resolvers that this cluster's pods use, in their order.
    pub fn pod_resolvers(&self, network: &Network) -> Vec<IpAddr> {
        for_pods(&self.candidates(), network)
    }

    /// A file for the kubelet to read instead, if pods would not resolve with this one as the host does.
    /// `cluster_dns` is present if it can resolve for pods that reach none of the host's resolvers.
    pub fn for_kubelet(&self, network: &Network, cluster_dns: Option<IpAddr>) -> Option<String> {
        let usable = self.pod_resolvers(network);
        if let Some(cluster_dns) = cluster_dns.filter(|_| usable.is_empty() && !self.nameservers.is_empty()) {
            // It comes last, because pods on the host's network can use the others. Any other pod fails at those at once.
            let first = self.nameservers.iter().take(MAX_NAMESERVERS - 1).cloned();
            return Some(self.with_servers(first.chain([cluster_dns.to_string()])));
        }
        let is_passed_on = |address: &IpAddr| {
            let mut passed_on = self.nameservers.iter().take(MAX_NAMESERVERS);
            passed_on.any(|server| candidate(server) == Some(*address))
        };
        if !self.misleads_kubelet && usable.iter().take(MAX_NAMESERVERS).all(is_passed_on) {
            return None;
        }
        // Pods on the host's network can use the others.
        let is_usable = |server: &str| candidate(server).is_some_and(|address| usable.contains(&address));
        let others = self.nameservers.iter().filter(|server| !is_usable(server)).cloned();
        Some(self.with_servers(usable.iter().map(ToString::to_string).chain(others).take(MAX_NAMESERVERS)))
    }

    fn with_servers(&self, servers: impl Iterator<Item = String>) -> String {
        let mut text: String = servers.map(|server| format!("nameserver {server}\n")).collect();
        for (key, values) in [("search", &self.search), ("options", &self.options)] {
            if !values.is_empty() {
                text += &format!("{key} {}\n", values.join(" "));
            }
        }
        text
    }
}

fn search_domain(word: &str) -> Option<String> {
    Some(word.trim_end_matches('.')).filter(|domain| !domain.is_empty()).map(String::from)
}

fn candidate(server: &str) -> Option<IpAddr> {
    let address = server.parse::<IpAddr>().ok()?.to_canonical();
    // A node routes to an IPv4 link-local address, as clouds expect, but never to an IPv6 one.
    let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    (!address.is_loopback() && !address.is_unspecified() && !is_link_local).then_some(address)
}

/// Those of the candidates that pods use: the primary family's, which every pod has even while a family is added.
/// The relay reaches the others. Another CNI has no relay, so there the second family stands in.
pub fn for_pods(candidates: &[IpAddr], network: &Network) -> Vec<IpAddr> {
    let of_family = |family| Vec::from_iter(candidates.iter().copied().filter(|found| IpFamily::of(*found) == family));
    let primary = of_family(network.primary_family());
    match network.secondary_family() {
        Some(secondary) if primary.is_empty() && network.provider == Provider::None => of_family(secondary),
        _ => primary,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_servers(servers: &str) -> ResolvConf {
        ResolvConf::parse(&String::from_iter(servers.split(' ').map(|server| format!("nameserver {server}\n"))))
    }

    #[test]
    fn pods_get_each_ipv4_resolver_once_and_no_stub() {
        let all = of_servers("127.0.0.53 ::1 0.0.0.0 fe80::1%eth0 2001:db8::1 ::ffff:192.0.2.1 192.0.2.1 169.254.0.2");
        assert_eq!(
            all.pod_resolvers(&Network::default()),
            [IpAddr::from([192, 0, 2, 1]), IpAddr::from([169, 254, 0, 2])]
        );
        assert!(all.has_stub() && of_servers("2001:db8::1").pod_resolvers(&Network::default()).is_empty());
    }

    #[test]
    fn pods_use_the_primary_family_and_the_other_only_where_no_relay_can_reach_it() {
        let used = |servers, ranges: &[&str], provider| {
            let pod_cidrs = ranges.iter().map(|range| range.parse().unwrap()).collect();
            let resolvers = of_servers(servers).pod_resolvers(&Network { pod_cidrs, provider, ..Network::default() });
            Vec::from_iter(resolvers.iter().map(ToString::to_string))
        };
        let (ipv4, ipv6) = ("10.244.0.0/16", "fd00:244::/56");
        let mixed = "192.0.2.1 ::1 fe80::1 fe80::2%eth0 2001:db8::1";
        assert_eq!(used(mixed, &[ipv6], Provider::Vxlan), ["2001:db8::1"]);
        assert_eq!(used(mixed, &[ipv4, ipv6], Provider::Vxlan), ["192.0.2.1"]);
        assert_eq!(used(mixed, &[ipv6, ipv4], Provider::None), ["2001:db8::1"]);
        assert_eq!(used("192.0.2.1", &[ipv6, ipv4], Provider::Vxlan), [""; 0]);
        assert_eq!(used("192.0.2.1", &[ipv6, ipv4], Provider::None), ["192.0.2.1"]);
        assert_eq!(used("192.0.2.1", &[ipv6], Provider::None), [""; 0]);
    }

    #[test]
    fn comments_and_line_ends_are_no_part_of_an_address() {
        let conf =
            ResolvConf::parse("# nameserver 192.0.2.9\r\n nameserver\t192.0.2.1 # lan\r\nnameserver 192.0.2.2;x");
        assert_eq!(conf.nameservers, ["192.0.2.1", "192.0.2.2"]);
    }

    #[test]
    fn the_kubelet_gets_another_file_only_if_it_would_lose_a_resolver_that_pods_can_reach() {
        let crowded =
            of_servers("2001:db8::1 fe80::1%eth0 2001:db8::3 192.0.2.1").for_kubelet(&Network::default(), None);
        assert_eq!(crowded.unwrap(), "nameserver 192.0.2.1\nnameserver 2001:db8::1\nnameserver fe80::1%eth0\n");
        for sound in ["2001:db8::1 192.0.2.1", "192.0.2.1 192.0.2.2 192.0.2.3 192.0.2.4", "::1 ::2 ::3 ::4"] {
            assert_eq!(of_servers(sound).for_kubelet(&Network::default(), None), None, "{sound}");
        }
    }

    #[test]
    fn a_pod_that_can_reach_no_resolver_of_the_host_falls_back_on_cluster_dns() {
        let rewritten = |servers| of_servers(servers).for_kubelet(&Network::default(), Some([10, 96, 0, 10].into()));
        assert_eq!(
            rewritten("::1 127.0.0.1 ::3").unwrap(),
            "nameserver ::1\nnameserver 127.0.0.1\nnameserver 10.96.0.10\n"
        );
        assert_eq!(rewritten("::1 192.0.2.1"), None);
    }

    #[test]
    fn what_the_kubelet_would_misread_is_rewritten() {
        let rewritten = |more: &str| {
            ResolvConf::parse(&format!("nameserver 192.0.2.1\n{more}")).for_kubelet(&Network::default(), None)
        };
        assert_eq!(rewritten("nameserver\noptions edns0").unwrap(), "nameserver 192.0.2.1\noptions edns0\n");
        for search in ["domain a.test.", "search a.test \u{fffd}"] {
            assert_eq!(rewritten(search).unwrap(), "nameserver 192.0.2.1\nsearch a.test\n");
        }
        assert_eq!(rewritten("domain a.test\nsearch a.test b.test"), None);
    }
}
