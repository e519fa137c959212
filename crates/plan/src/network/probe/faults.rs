//! What the probe's measurements mean, and on which node a fault is reported.

use std::{net::IpAddr, time::Duration};

use evenkeel_api::{
    network_probe::{Flows, PathMeasurement},
    status::FaultKind,
};
use evenkeel_config::IpFamily;

use crate::network::dns::Reply;

/// kube-proxy refuses a Service with no endpoint, and can take a minute to notice that an API server is back.
const ENDPOINT_RETURNS_WITHIN: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeFault {
    pub kind: FaultKind,
    pub message: String,
}

impl ProbeFault {
    fn other(message: String) -> Self {
        Self { kind: FaultKind::Other, message }
    }

    /// For a fault in the second of a node's two families.
    pub fn in_family(self, family: IpFamily) -> Self {
        Self { message: format!("in {family}, {}", self.message), ..self }
    }
}

/// The outcome of a connection or a question. Of several tries the least counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    Right,
    /// What came instead.
    Wrong(String),
    Refused,
    Silent,
}

impl Answer {
    pub fn is_right(&self) -> bool {
        *self == Self::Right
    }

    pub fn of_dns(message: &[u8], question: &[u8], wanted: IpAddr) -> Self {
        match Reply::read(message, question) {
            Some(reply) if reply.addresses.contains(&wanted) => Self::Right,
            Some(reply) => Self::Wrong(reply.to_string()),
            None => Self::Wrong("a broken message".into()),
        }
    }
}

/// The fault that connections to the Service `kubernetes` show, while an API server is ready. `failing_for` is how
/// long they have failed with one ready.
pub fn of_service(address: IpAddr, from_pod: &Answer, from_host: &Answer, failing_for: Duration) -> Option<ProbeFault> {
    let service = format!("the Service kubernetes at {address}");
    let message = match (from_pod, from_host) {
        (Answer::Right, Answer::Right) => None,
        (Answer::Refused, Answer::Refused) if failing_for < ENDPOINT_RETURNS_WITHIN => None,
        (Answer::Right, _) => Some(format!("the host cannot reach {service}, although pods can")),
        (_, Answer::Right) => Some(format!("pods cannot reach {service}, although the host can")),
        _ => Some(format!("pods cannot reach {service}, nor can the host, although the API server is ready")),
    };
    message.map(ProbeFault::other)
}

/// The Services that are tested have only the primary family, so on a single node nothing else tests the second.
pub fn of_own_pods(from_host: &Answer) -> Option<ProbeFault> {
    (!from_host.is_right()).then(|| ProbeFault::other("the host cannot reach its own pods".into()))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsTarget {
    pub server: IpAddr,
    pub name: String,
    /// The right answer.
    pub address: IpAddr,
}

#[derive(Clone, Debug)]
pub struct DnsAnswers {
    pub udp: Answer,
    pub tcp: Answer,
}

impl DnsAnswers {
    pub fn are_right(&self) -> bool {
        self.udp.is_right() && self.tcp.is_right()
    }
}

/// Why a pod's questions failed. `accepts` is whether a pod can open a TCP connection, which the kernel answers even for
/// a server that hangs.
pub fn of_dns(target: &DnsTarget, pod: &DnsAnswers, host: &DnsAnswers, accepts: bool) -> ProbeFault {
    let DnsTarget { server, name, address } = target;
    let of_coredns = |what: String| ProbeFault { kind: FaultKind::CoreDns, message: format!("cluster DNS {what}") };
    if let (Answer::Wrong(answer), _) | (_, Answer::Wrong(answer)) = (&pod.udp, &pod.tcp) {
        return of_coredns(format!("answers {name} with {answer}, and not with {address}"));
    }
    let protocols = failed_protocols(pod.tcp.is_right(), pod.udp.is_right());
    let silence = format!("pods get no answer from cluster DNS at {server} over {protocols}");
    if (host.udp.is_right() && !pod.udp.is_right()) || (host.tcp.is_right() && !pod.tcp.is_right()) {
        ProbeFault::other(format!("{silence}, although the host does"))
    } else if accepts && !pod.udp.is_right() && !pod.tcp.is_right() {
        of_coredns(format!("at {server} accepts connections, but CoreDNS answers no question"))
    } else if [&pod.udp, &pod.tcp, &host.udp, &host.tcp].iter().all(|answer| **answer == Answer::Refused) {
        of_coredns(format!("at {server} refuses pods and the host, as when no CoreDNS is running"))
    } else {
        ProbeFault::other(format!("{silence}, nor does the host"))
    }
}

/// What became of the request that a peer measure the path from its side.
#[derive(Clone, Copy, Debug)]
pub enum PeerReport {
    Measured(PathMeasurement),
    /// It is starting, has no probe, or does not know of ours yet.
    Declined,
    /// Its node API does not answer.
    Silent {
        /// A third node reaches its probe, so it is running.
        others_reach_it: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathVerdict {
    Works,
    OwnFault(PathFault),
    /// The peer reports the fault, or is not running.
    NoOwnFault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathFault {
    /// With the flows that this node's pods could open.
    Outbound {
        flows: Flows,
        host_can: bool,
    },
    /// With the flows that the peer's pods could open.
    Inbound(Flows),
    LargePackets,
    NoTraffic,
}

/// Both nodes come to this with the same two measurements, so that at least one reports a fault. Both do only if
/// nothing tells them apart.
pub fn judge_path(own: &PathMeasurement, peer: &PeerReport) -> PathVerdict {
    use PathVerdict::{NoOwnFault, OwnFault, Works};
    if fails_to_forward(own) {
        let outbound = PathFault::Outbound { flows: own.from_pod, host_can: true };
        return OwnFault(if small_pass(own.from_pod) { PathFault::LargePackets } else { outbound });
    }
    let peer = match peer {
        PeerReport::Measured(peer) => peer,
        PeerReport::Silent { others_reach_it: true } if !any_passes(own) => return OwnFault(PathFault::NoTraffic),
        _ => return NoOwnFault,
    };
    if all_pass(own.from_pod) && all_pass(peer.from_pod) {
        Works
    } else if fails_to_forward(peer) || (own.reaches_others && !peer.reaches_others) {
        NoOwnFault
    } else if !any_passes(own) && !any_passes(peer) {
        OwnFault(PathFault::NoTraffic)
    } else if small_pass(own.from_pod) && small_pass(peer.from_pod) {
        OwnFault(PathFault::LargePackets)
    } else if !small_pass(peer.from_pod) {
        OwnFault(PathFault::Inbound(peer.from_pod))
    } else if peer.reaches_others && !own.reaches_others {
        OwnFault(PathFault::Outbound { flows: own.from_pod, host_can: false })
    } else {
        NoOwnFault
    }
}

impl PathFault {
    /// Whether only DNS is affected, of which a failed question to cluster DNS says more.
    pub fn is_of_dns_alone(self) -> bool {
        matches!(self, Self::Outbound { flows, .. } | Self::Inbound(flows) if flows.tcp && flows.udp)
    }

    pub fn describe(self, peer: &str, mtu: u16) -> ProbeFault {
        let protocols = |flows: Flows| {
            if flows.tcp && flows.udp { "UDP port 53, which DNS uses" } else { failed_protocols(flows.tcp, flows.udp) }
        };
        let message = match self {
            Self::Outbound { flows, host_can } => {
                let host = if host_can { "although the host can" } else { "nor can the host" };
                format!("pods cannot reach pods on {peer} over {}, {host}", protocols(flows))
            }
            Self::Inbound(flows) => {
                format!("pods on {peer} cannot reach this node's pods with new connections over {}", protocols(flows))
            }
            Self::LargePackets => {
                format!(
                    "packets as large as the pods' MTU, {mtu}, are lost between this node and {peer}, although small ones pass"
                )
            }
            Self::NoTraffic => {
                format!("no pod traffic passes between this node and {peer}, although {peer} is running")
            }
        };
        let kind = match self {
            Self::LargePackets => FaultKind::LargePackets,
            Self::NoTraffic => FaultKind::NoPodTraffic,
            Self::Outbound { .. } | Self::Inbound(_) => FaultKind::Other,
        };
        ProbeFault { kind, message }
    }
}

/// Some kind of flow works from the host and not from a pod, and forwarding is all that differs between the two.
fn fails_to_forward(measured: &PathMeasurement) -> bool {
    kinds(measured.from_host).into_iter().zip(kinds(measured.from_pod)).any(|(host, pod)| host && !pod)
}

fn any_passes(measured: &PathMeasurement) -> bool {
    measured.overlay_answers || kinds(measured.from_pod).contains(&true) || kinds(measured.from_host).contains(&true)
}

fn all_pass(flows: Flows) -> bool {
    small_pass(flows) && flows.full_size
}

fn small_pass(flows: Flows) -> bool {
    flows.tcp && flows.udp && flows.dns
}

fn kinds(flows: Flows) -> [bool; 4] {
    [flows.tcp, flows.udp, flows.dns, flows.full_size]
}

fn failed_protocols(tcp_works: bool, udp_works: bool) -> &'static str {
    match (tcp_works, udp_works) {
        (true, _) => "UDP",
        (_, true) => "TCP",
        _ => "TCP or UDP",
    }
}

/// Joins a round's faults, and what a trace has seen of their packets.
pub fn join(faults: &[ProbeFault], dropped_by: Option<&str>) -> ProbeFault {
    let message = Vec::from_iter(faults.iter().map(|fault| fault.message.as_str())).join("; ");
    match dropped_by {
        Some(rule) => {
            ProbeFault { kind: FaultKind::DroppedByRule, message: format!("{message}: {rule} drops the packets") }
        }
        None => ProbeFault { kind: faults.first().map_or(FaultKind::Other, |fault| fault.kind), message },
    }
}

pub fn fix(kind: Option<FaultKind>) -> &'static str {
    match kind {
        Some(FaultKind::DroppedByRule) => "let the pods' traffic through that chain",
        Some(FaultKind::LargePackets) => "set network.vxlan.mtu to the MTU of the path between the nodes",
        Some(FaultKind::CoreDns) => "`evenkeel kubectl -n kube-system logs deploy/coredns` may show why",
        Some(FaultKind::NoPodTraffic) => {
            "compare `ip rule` and `ip route` on both nodes, and look at the firewalls on and between them"
        }
        _ => "look at `nft list ruleset`, `iptables-legacy-save`, `ip rule` and `ip route` on this node",
    }
}

#[cfg(test)]
mod tests {
    use super::{Answer::*, PathVerdict::*, *};

    const ALL: Flows = Flows { tcp: true, udp: true, dns: true, full_size: true };
    const NONE: Flows = Flows { tcp: false, udp: false, dns: false, full_size: false };
    const SMALL: Flows = Flows { full_size: false, ..ALL };
    const ONLY_TCP: Flows = Flows { tcp: true, ..NONE };

    fn measured(from_pod: Flows, from_host: Flows) -> PathMeasurement {
        PathMeasurement { from_pod, from_host, overlay_answers: true, reaches_others: false }
    }

    fn cut_off() -> PathMeasurement {
        PathMeasurement { overlay_answers: false, ..measured(NONE, NONE) }
    }

    fn with_others(measured: PathMeasurement) -> PathMeasurement {
        PathMeasurement { reaches_others: true, ..measured }
    }

    fn verdicts(one: PathMeasurement, other: PathMeasurement) -> [PathVerdict; 2] {
        [judge_path(&one, &PeerReport::Measured(other)), judge_path(&other, &PeerReport::Measured(one))]
    }

    #[test]
    fn of_two_nodes_the_one_with_the_forward_rule_reports_it() {
        let inbound = |flows| OwnFault(PathFault::Inbound(flows));
        let outbound = OwnFault(PathFault::Outbound { flows: NONE, host_can: true });
        assert_eq!(verdicts(measured(ALL, ALL), measured(NONE, NONE)), [inbound(NONE), NoOwnFault]);
        assert_eq!(verdicts(measured(ALL, ALL), measured(ONLY_TCP, ONLY_TCP)), [inbound(ONLY_TCP), NoOwnFault]);
        assert_eq!(verdicts(measured(NONE, ALL), measured(ALL, ALL)), [outbound, NoOwnFault]);
        assert_eq!(verdicts(measured(NONE, ALL), measured(NONE, NONE)), [outbound, NoOwnFault], "it forwards nothing");
        assert_eq!(verdicts(measured(NONE, NONE), measured(NONE, NONE)), [inbound(NONE); 2], "both have the rule");
    }

    #[test]
    fn dns_that_is_dropped_only_between_nodes_is_named() {
        let [OwnFault(fault), NoOwnFault] = verdicts(measured(Flows { dns: false, ..ALL }, ALL), measured(ALL, ALL))
        else {
            panic!("the sending node must report it");
        };
        assert!(
            fault.is_of_dns_alone()
                && fault.describe("n2", 1450).message.contains("n2 over UDP port 53, which DNS uses")
        );
    }

    #[test]
    fn a_dead_path_is_reported_by_the_node_that_reaches_no_other_or_else_by_both() {
        let dead = OwnFault(PathFault::NoTraffic);
        assert_eq!(verdicts(cut_off(), with_others(cut_off())), [dead, NoOwnFault]);
        assert_eq!(verdicts(cut_off(), cut_off()), [dead; 2]);
        assert_eq!(verdicts(with_others(cut_off()), with_others(cut_off())), [dead; 2]);
        let narrow = measured(SMALL, SMALL);
        assert_eq!(verdicts(narrow, with_others(narrow)), [OwnFault(PathFault::LargePackets), NoOwnFault]);
    }

    #[test]
    fn a_peer_that_is_off_or_starting_is_no_fault_unless_others_reach_it() {
        for report in [PeerReport::Declined, PeerReport::Silent { others_reach_it: false }] {
            assert_eq!(judge_path(&cut_off(), &report), NoOwnFault);
        }
        let running = PeerReport::Silent { others_reach_it: true };
        assert_eq!(judge_path(&cut_off(), &running), OwnFault(PathFault::NoTraffic));
        assert_eq!(judge_path(&measured(ALL, ALL), &running), NoOwnFault, "only its node API is closed to us");
    }

    #[test]
    fn every_broken_path_is_reported_by_a_node_and_no_sound_one_is() {
        let of_bits = |bits: u16| {
            let bit = |at: u8| (bits >> at) & 1 == 1;
            let flows = |at| Flows { tcp: bit(at), udp: bit(at + 1), dns: bit(at + 2), full_size: bit(at + 3) };
            PathMeasurement { from_pod: flows(0), from_host: flows(4), overlay_answers: bit(8), reaches_others: bit(9) }
        };
        let all = Vec::from_iter((0..1024).map(of_bits));
        for (index, &one) in all.iter().enumerate() {
            for &other in &all[index..] {
                let is_reported = verdicts(one, other).iter().any(|verdict| matches!(verdict, OwnFault(_)));
                assert_eq!(is_reported, one.from_pod != ALL || other.from_pod != ALL, "{one:?} {other:?}");
            }
        }
    }

    #[test]
    fn dropped_questions_are_told_from_a_coredns_that_is_down() {
        let target = DnsTarget { server: [10, 96, 0, 10].into(), name: "k".into(), address: [10, 96, 0, 1].into() };
        let both = |answer: Answer| DnsAnswers { udp: answer.clone(), tcp: answer };
        let dropped = of_dns(&target, &DnsAnswers { udp: Silent, tcp: Right }, &both(Right), true);
        assert_eq!(
            dropped.message,
            "pods get no answer from cluster DNS at 10.96.0.10 over UDP, although the host does"
        );
        let unexplained = of_dns(&target, &both(Silent), &both(Silent), false).message;
        assert!(unexplained.ends_with("over TCP or UDP, nor does the host"), "{unexplained}");
        for (answer, accepts, words) in [
            (Silent, true, "CoreDNS answers no question"),
            (Refused, false, "no CoreDNS is running"),
            (Wrong("SERVFAIL".into()), true, "answers k with SERVFAIL, and not with 10.96.0.1"),
        ] {
            let ProbeFault { kind, message } = of_dns(&target, &both(answer.clone()), &both(answer), accepts);
            assert!(message.contains(words) && kind == FaultKind::CoreDns, "{message}");
        }
    }

    #[test]
    fn the_first_fault_gives_the_kind_unless_a_rule_was_found() {
        let faults = [PathFault::NoTraffic.describe("n2", 1450), of_own_pods(&Silent).unwrap().in_family(IpFamily::V6)];
        let joined = join(&faults, None);
        assert!(joined.message.ends_with("is running; in IPv6, the host cannot reach its own pods"), "{joined:?}");
        assert_eq!(
            [joined.kind, join(&faults, Some("a rule")).kind],
            [FaultKind::NoPodTraffic, FaultKind::DroppedByRule]
        );
    }

    #[test]
    fn a_service_may_lack_its_endpoint_for_a_while() {
        let fault = |pod, host| of_service([10, 96, 0, 1].into(), &pod, &host, Duration::ZERO);
        assert!(of_service([10, 96, 0, 1].into(), &Refused, &Refused, ENDPOINT_RETURNS_WITHIN).is_some());
        assert_eq!([fault(Right, Right), fault(Refused, Refused)], [None, None]);
        assert!(fault(Refused, Right).unwrap().message.ends_with("although the host can"));
        assert!(fault(Right, Silent).unwrap().message.starts_with("the host cannot"));
        assert!(fault(Silent, Silent).unwrap().message.contains("nor can the host"));
    }
}
