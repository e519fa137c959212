//! Cluster DNS: which resolvers to test, and what their silence and CoreDNS's log mean.

use std::net::{IpAddr, SocketAddr};

use evenkeel_api::inspection::Examination;
use evenkeel_config::{COREDNS, Cluster};

use super::{NodeSymptom, Topic, failure, warning};

/// The config's upstreams that take plain DNS. `None` if it names no upstream, so CoreDNS asks the host's.
pub fn named_resolvers(cluster: &Cluster) -> Option<Vec<SocketAddr>> {
    let named = cluster.addons.get(COREDNS)?.values.get("upstreams")?.as_array().filter(|named| !named.is_empty())?;
    let plain = |text: &str| text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53))).ok();
    Some(named.iter().filter_map(|upstream| plain(upstream.as_str()?)).collect())
}

/// CoreDNS's report of a forwarding loop, if this part of its log has one.
pub fn loop_in(log: &str) -> Option<String> {
    let (_, report) = log.split_once("plugin/loop: ")?;
    report.lines().next()?.split(", see ").next().map(String::from)
}

pub(super) fn judge(found: &Examination) -> Vec<NodeSymptom> {
    let upstreams = "addons.coredns.values.upstreams";
    let looping = found.dns_loop.iter().map(|line| {
        let cause = format!("CoreDNS forwards to itself: {line}");
        failure(Topic::Dns, cause, format!("set {upstreams} to resolvers outside the cluster, and not on loopback"))
    });
    let dead = found.resolvers.iter().filter(|resolver| !resolver.answers).map(|resolver| {
        let cause = format!("the resolver {} does not answer, and pods ask it for outside names", resolver.address);
        warning(Topic::Dns, cause, format!("open the way to it, correct /etc/resolv.conf, or set {upstreams}"))
    });
    looping.chain(dead).collect()
}
