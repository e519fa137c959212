//! Cluster DNS: which resolvers and names to test, and what the answers and CoreDNS's log mean.

use std::net::{IpAddr, SocketAddr};

use evenkeel_api::{
    inspection::{DnsAnswer, Examination, LookupTest},
    network_probe::DnsPolicies,
};
use evenkeel_config::{COREDNS, Cluster};

use super::{Kind, NodeSymptom, Topic, failure, listed, warning};

const UPSTREAMS: &str = "addons.coredns.values.upstreams";
/// Reserved by RFC 2606, and in the public DNS.
const OUTSIDE_NAME: &str = "example.com";
/// Bounds the questions.
const SEARCH_DOMAINS: usize = 3;

/// An outside name with the search list that a pod tries for it, and the host's own domains.
pub fn names_to_compare(search: &[String], cluster_domain: &str) -> Vec<(String, Vec<String>)> {
    let is_outside = |domain: &&String| !format!(".{domain}").ends_with(&format!(".{cluster_domain}"));
    let search: Vec<_> = search.iter().filter(is_outside).take(SEARCH_DOMAINS).cloned().collect();
    let mut names = vec![(OUTSIDE_NAME.to_owned(), search.clone())];
    names.extend(search.into_iter().filter(|domain| domain != OUTSIDE_NAME).map(|domain| (domain, Vec::new())));
    names
}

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

/// A warning, because it can be meant.
pub(super) fn cut_off(policies: &DnsPolicies) -> Option<NodeSymptom> {
    let cause = format!("no pod can reach CoreDNS, because of {}", named(&policies.ingress));
    let fix = "unless that is meant, allow ingress to the pods k8s-app=kube-dns in kube-system, at UDP and TCP port 53";
    policies.admits_none.then(|| warning(Topic::Dns, cause, fix).of(Kind::DnsPolicy))
}

fn named(policies: &[String]) -> String {
    format!("the {} {}", if policies.len() == 1 { "NetworkPolicy" } else { "NetworkPolicies" }, listed(policies))
}

pub(super) fn judge(found: &Examination, policies: &DnsPolicies) -> Vec<NodeSymptom> {
    let looping = found.dns_loop.iter().map(|line| {
        let fix = format!("set {UPSTREAMS} to resolvers outside the cluster, and not on loopback");
        failure(Topic::Dns, format!("CoreDNS forwards to itself: {line}"), fix).of(Kind::DnsLoop)
    });
    let dead = found.resolvers.iter().filter(|resolver| !resolver.answers).map(|resolver| {
        let fix = format!("open the way to it, or name another in {UPSTREAMS}, or else in /etc/resolv.conf");
        warning(Topic::Dns, format!("the resolver {} does not answer", resolver.address), fix).of(Kind::Resolver)
    });
    let mut symptoms = Vec::from_iter(looping.chain(dead));
    // Otherwise the questions were not a pod's, and so say nothing of what pods get.
    if policies.ingress.is_empty() {
        for lookup in &found.lookups {
            let difference = difference(lookup, found.lacks_pod_resolver);
            symptoms.extend(difference.map(|symptom| by_egress_policy(lookup, policies).unwrap_or(symptom)));
        }
        symptoms.extend(found.cluster_dns.as_ref().and_then(without_services));
    }
    symptoms
}

/// CoreDNS has had no answer from its resolvers, and a policy limits where it may send.
fn by_egress_policy(lookup: &LookupTest, policies: &DnsPolicies) -> Option<NodeSymptom> {
    if policies.egress.is_empty() || !matches!(lookup.of_pod, DnsAnswer::ServerFailure | DnsAnswer::Silent) {
        return None;
    }
    let cause = format!(
        "for {}, pods get {}, and CoreDNS's egress is limited by {}",
        lookup.name,
        describe(&lookup.of_pod),
        named(&policies.egress)
    );
    let fix = "unless that is meant, allow egress from the pods k8s-app=kube-dns in kube-system to their resolvers";
    Some(warning(Topic::Dns, cause, fix).of(Kind::DnsPolicy))
}

/// The node's own probe finds the same a little later, and then names the cause.
fn without_services(answer: &DnsAnswer) -> Option<NodeSymptom> {
    if matches!(answer, DnsAnswer::Addresses(_)) {
        return None;
    }
    let cause = format!("pods get {} from cluster DNS for the Service kubernetes", describe(answer));
    let fix = "run `evenkeel doctor` again in 30 s: the node's own probe looks for the cause";
    Some(failure(Topic::Dns, cause, fix).of(Kind::DnsAnswers))
}

fn difference(lookup: &LookupTest, lacks_pod_resolver: bool) -> Option<NodeSymptom> {
    use DnsAnswer::*;
    let LookupTest { name, of_host, of_pod, search_domain } = lookup;
    let is_failure = match (of_host, of_pod) {
        (Addresses(host), Addresses(pod)) if host.iter().any(|address| pod.contains(address)) => return None,
        (Addresses(_), Addresses(_)) if search_domain.is_some() => true,
        // A public name can have other addresses at each question.
        (Addresses(host), Addresses(pod)) if host.iter().chain(pod).all(is_public) => return None,
        // The host goes on to the search list too.
        (NoAddress, Addresses(_)) if search_domain.is_some() => return None,
        (Addresses(_) | NoAddress, Addresses(_)) | (NoAddress, Refused) | (Refused, ServerFailure | Silent) => false,
        (Addresses(_), _) | (NoAddress, ServerFailure | Silent) => true,
        _ => return None,
    };
    let mut cause = format!("for {name}, pods get {} and the host gets {}", describe(of_pod), describe(of_host));
    let fix = if let Some(domain) = search_domain {
        cause += &format!(": pods first try {name}.{domain}, which has an address");
        format!("remove the wildcard from {domain}, or that domain from the search list in /etc/resolv.conf")
    } else if lacks_pod_resolver && !of_pod.is_final() {
        cause += "; each of the host's resolvers is on loopback or not of the cluster's primary family, where pods cannot reach it";
        format!("set {UPSTREAMS} to a resolver with an address of that family, or add one to /etc/resolv.conf")
    } else {
        format!(
            "CoreDNS asks {UPSTREAMS}, or else the resolvers of the longest-serving controller: see that pods can \
             reach those, and that they are the right ones; `evenkeel kubectl -n kube-system logs deploy/coredns` \
             has its errors"
        )
    };
    Some(failure(Topic::Dns, cause, fix).failure_if(is_failure).of(Kind::DnsAnswers))
}

fn is_public(address: &IpAddr) -> bool {
    let is_local = match address {
        IpAddr::V4(address) => address.is_private() || address.is_link_local() || address.is_documentation(),
        IpAddr::V6(address) => {
            let is_documentation = address.segments().starts_with(&[0x2001, 0xdb8]);
            address.is_unique_local() || address.is_unicast_link_local() || is_documentation
        }
    };
    !is_local && !address.is_loopback() && !address.is_unspecified()
}

fn describe(answer: &DnsAnswer) -> String {
    match answer {
        DnsAnswer::Addresses(addresses) => listed(&Vec::from_iter(addresses.iter().map(ToString::to_string))),
        DnsAnswer::NoAddress => "the answer that it has no address".into(),
        DnsAnswer::Refused => "REFUSED".into(),
        DnsAnswer::ServerFailure => "SERVFAIL".into(),
        DnsAnswer::Silent => "no answer".into(),
    }
}
