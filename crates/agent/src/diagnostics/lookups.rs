//! Asks the host's resolvers and cluster DNS for the same names, in the primary family.

use std::{io, net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result};
use evenkeel_api::{
    inspection::{DnsAnswer, LookupTest, ResolverTest},
    membership::Role,
    node_state::NodeState,
};
use evenkeel_config::{COREDNS, IpFamily, Network};
use evenkeel_host::{probe, resolver};
use evenkeel_plan::{diagnostics::doctor, network::ranges::Ranges};

const ANSWERS_WITHIN: Duration = Duration::from_millis(1500);
/// CoreDNS waits two seconds for each dead upstream before it asks the next.
const RESOLVES_WITHIN: Duration = Duration::from_secs(6);

/// Any answer counts. A resolver needs no other for this name.
fn answers(address: SocketAddr) -> io::Result<bool> {
    Ok(resolver::ask(address, "localhost", IpFamily::V4, ANSWERS_WITHIN)? != DnsAnswer::Silent)
}

/// Tests the resolvers that CoreDNS can forward to. A worker cannot: its config lacks the add-ons' values.
pub(super) fn test_resolvers(node: Option<&NodeState>, network: &Network) -> Result<Vec<ResolverTest>> {
    if node.is_some_and(|node| node.role == Role::Worker) {
        return Ok(Vec::new());
    }
    let named = node.and_then(|node| doctor::named_resolvers(&node.generations.running_generation().config.cluster));
    let of_host =
        || resolver::conf_for_pods(network).1.pod_resolvers(network).into_iter().map(|ip| (ip, 53).into()).collect();
    let addresses: Vec<SocketAddr> = named.unwrap_or_else(of_host);
    let ask = |address| Ok(ResolverTest { address, answers: answers(address)? });
    addresses.into_iter().map(ask).collect::<io::Result<_>>().context("cannot ask a resolver")
}

/// The probe's answer for the name of a Service, if there is a probe, and the comparison of outside names.
pub(super) fn test(node: &NodeState) -> Result<(Option<DnsAnswer>, Vec<LookupTest>)> {
    let cluster = &node.generations.running_generation().config.cluster;
    let Some(ranges) = Ranges::of(&cluster.network).ok().filter(|_| cluster.has_addon(COREDNS)) else {
        return Ok((None, Vec::new()));
    };
    let cluster_dns = SocketAddr::from((ranges.dns_service(), 53));
    let (service, _) = ranges.probed_service(cluster);
    let ask = || resolver::ask(cluster_dns, &service, ranges.primary_family(), RESOLVES_WITHIN);
    let of_probe = probe::within(ask)?.transpose()?;
    if !of_probe.clone().map_or_else(ask, Ok)?.is_final() {
        return Ok((of_probe, Vec::new()));
    }
    Ok((of_probe, compare(cluster_dns, &cluster.network)?))
}

fn compare(cluster_dns: SocketAddr, network: &Network) -> Result<Vec<LookupTest>> {
    let mut of_host = Vec::new();
    for address in resolver::of_host() {
        if answers(address)? {
            of_host.push(address);
        }
    }
    if of_host.is_empty() {
        return Ok(Vec::new());
    }
    let search = resolver::conf_for_pods(network).1.search;
    let names = doctor::names_to_compare(&search, &network.cluster_domain);
    thread::scope(|scope| {
        let start = |(name, search)| {
            let of_host = &of_host;
            scope.spawn(move || look_up(name, search, of_host, cluster_dns))
        };
        let running: Vec<_> = names.into_iter().map(start).collect();
        running.into_iter().filter_map(|lookup| lookup.join().ok()).collect::<io::Result<_>>()
    })
    .context("cannot compare the answers of DNS")
}

fn look_up(
    name: String,
    search: Vec<String>,
    resolvers: &[SocketAddr],
    cluster_dns: SocketAddr,
) -> io::Result<LookupTest> {
    let mut of_host = DnsAnswer::Silent;
    for address in resolvers {
        if !of_host.is_final() {
            of_host = resolver::ask(*address, &name, IpFamily::of(cluster_dns.ip()), ANSWERS_WITHIN)?;
        }
    }
    // With `ndots:5`, a pod tries the search list before the name itself.
    for domain in search {
        match ask_as_pod(cluster_dns, &format!("{name}.{domain}"))? {
            of_pod @ DnsAnswer::Addresses(_) => {
                return Ok(LookupTest { name, of_host, of_pod, search_domain: Some(domain) });
            }
            DnsAnswer::Silent => break,
            _ => {}
        }
    }
    Ok(LookupTest { of_pod: ask_as_pod(cluster_dns, &name)?, name, of_host, search_domain: None })
}

/// With another CNI there is no probe, and CoreDNS gives the host the same answers as it gives a pod.
fn ask_as_pod(cluster_dns: SocketAddr, name: &str) -> io::Result<DnsAnswer> {
    let ask = || resolver::ask(cluster_dns, name, IpFamily::of(cluster_dns.ip()), RESOLVES_WITHIN);
    probe::within(ask)?.unwrap_or_else(ask)
}
