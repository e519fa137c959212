//! The DNS relay: how CoreDNS reaches a controller's resolvers that are on loopback or not of the primary family.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use evenkeel_config::{COREDNS, Cluster, Provider};
use ipnet::IpNet;

use super::overlay::gateway;

/// Not 53, which a resolver such as dnsmasq holds on every address.
const PORT: u16 = 6440;
const HEADER: usize = 12;
const IS_REPLY: u8 = 0x80;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;

/// With another CNI the host has no address in the pod range that we know.
pub fn is_possible(cluster: &Cluster) -> bool {
    cluster.network.provider == Provider::Vxlan && cluster.has_addon(COREDNS)
}

/// Where a controller relays, if CoreDNS can use none of its `pod_resolvers` directly. The controller and whoever
/// configures CoreDNS decide this from the same values.
pub fn address(cluster: &Cluster, pod_resolvers: &[IpAddr], cluster_dns: IpAddr, subnet: IpNet) -> Option<SocketAddr> {
    let is_needed = pod_resolvers.iter().all(|resolver| *resolver == cluster_dns);
    (is_needed && is_possible(cluster)).then(|| (gateway(subnet), PORT).into())
}

/// The host's resolvers but for cluster DNS, which would loop. With none listed, the C library asks on loopback.
pub fn upstreams(mut of_host: Vec<SocketAddr>, cluster_dns: IpAddr) -> Vec<SocketAddr> {
    if of_host.is_empty() {
        return vec![(Ipv4Addr::LOCALHOST, 53).into()];
    }
    of_host.retain(|resolver| resolver.ip().to_canonical() != cluster_dns);
    of_host
}

/// Answering a reply could start an endless exchange.
pub fn is_query(message: &[u8]) -> bool {
    message.len() >= HEADER && message[2] & IS_REPLY == 0
}

pub fn is_reply_to(query: &[u8], message: &[u8]) -> bool {
    message.len() >= HEADER && message[2] & IS_REPLY != 0 && query.starts_with(&message[..2])
}

/// After any other reply, the C library asks its next resolver.
pub fn is_final(reply: &[u8]) -> bool {
    reply.get(3).is_some_and(|flags| matches!(flags & 0xf, 0 | NO_SUCH_NAME))
}

pub fn server_failure(query: &[u8]) -> Vec<u8> {
    let mut reply = query.to_vec();
    if let [_, _, kind, code, ..] = &mut reply[..] {
        *kind |= IS_REPLY;
        *code = SERVER_FAILURE;
    }
    reply
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::dns::question;

    const CLUSTER_DNS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10));

    #[test]
    fn a_controller_relays_only_if_pods_can_use_none_of_its_resolvers() {
        let mut cluster = Cluster::default();
        let relay = |cluster: &Cluster, resolvers: &[IpAddr]| {
            address(cluster, resolvers, CLUSTER_DNS, "10.244.1.0/24".parse().unwrap()).map(|at| at.to_string())
        };
        assert_eq!(relay(&cluster, &[]).unwrap(), "10.244.1.1:6440");
        assert!(relay(&cluster, &[CLUSTER_DNS]).is_some());
        assert_eq!(relay(&cluster, &[[192, 0, 2, 1].into()]), None);
        cluster.network.provider = Provider::None;
        assert_eq!(relay(&cluster, &[]), None);
    }

    #[test]
    fn in_an_ipv6_cluster_the_relay_is_at_the_ipv6_gateway() {
        let relay =
            address(&Cluster::default(), &[], "fd00:96::a".parse().unwrap(), "fd00:244:0:1::/64".parse().unwrap());
        assert_eq!(relay.unwrap().to_string(), "[fd00:244:0:1::1]:6440");
    }

    #[test]
    fn nothing_is_relayed_back_to_cluster_dns() {
        let stub = SocketAddr::from(([127, 0, 0, 53], 53));
        assert_eq!(upstreams(vec![(CLUSTER_DNS, 53).into(), stub], CLUSTER_DNS), [stub]);
        assert_eq!(upstreams(vec![(CLUSTER_DNS, 53).into()], CLUSTER_DNS), []);
    }

    #[test]
    fn a_failure_is_a_reply_that_is_not_final_and_no_query() {
        let query = question("a.test", evenkeel_config::IpFamily::V4).unwrap();
        let failure = server_failure(&query);
        assert!(is_query(&query) && !is_query(&failure) && !is_query(&query[..11]));
        assert!(is_reply_to(&query, &failure) && !is_reply_to(&query, &query) && !is_final(&failure));
    }
}
