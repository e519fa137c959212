//! Which symptom can be the effect of which, so that one cause is one finding.

use std::collections::BTreeSet;

use evenkeel_api::{diagnosis::printable, status::FaultKind};
use evenkeel_config::Component;

use super::{NodeSymptom, Severity, Symptom};
use crate::{
    components::supervise::needs,
    node::conditions::{BACKUPS, ROUTING, VERIFICATION},
};

/// What a symptom is about. It can be the effect only of a kind that is listed earlier, or of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    FullDisk,
    FailingDisk,
    Preflight,
    Clock,
    LostQuorum,
    /// No other node answers.
    Isolated,
    NoAnswer {
        is_voter: bool,
    },
    NoAgent,
    Stopped(BTreeSet<Component>),
    EtcdAdvice,
    /// The number is how many others it needs, so those sort before it.
    Component(usize, Component),
    DnsLoop,
    /// A condition that depends on nothing outside its node.
    LocalCondition,
    Route {
        peer: String,
    },
    /// `spared` is smaller the more ports are closed, so that the widest block sorts first.
    Path {
        spared: usize,
        from: String,
        peer: String,
        ports: BTreeSet<u16>,
    },
    Mtu,
    /// An object in the cluster. The errors that it causes have one of `names`.
    Blocker {
        backend: Option<String>,
        names: Vec<String>,
        refuses_probe: bool,
    },
    /// `was_ready`: only its pods are missing.
    Addon {
        was_ready: bool,
        is_dns: bool,
    },
    AwaitsCni,
    WaitingAddon,
    PodNetwork,
    /// A condition that needs the API or other nodes.
    Condition,
    WaitingComponent,
    /// NetworkPolicies keep CoreDNS from its clients or its resolvers.
    DnsPolicy,
    DnsAnswers,
    Resolver,
    Namespace,
    PodsOnDeadNode,
    /// Each as `NAMESPACE/NAME`.
    PodsCannotStart(Vec<String>),
    /// What a node says of a pod of its own.
    StuckPod,
    Certificate,
    Voter(String),
    LowSpace,
    StaleBackups,
    /// A condition that health does not depend on, or something that could not be measured.
    Background,
    Other,
}

/// A symptom with the name of its node.
pub(super) type Located = (String, NodeSymptom);

/// Lists each effect under its first cause. Nothing that was measured is left out.
pub(super) fn fold(mut all: Vec<Located>) -> Vec<Symptom> {
    all.sort_by(|(_, one), (_, other)| (one.severity, &one.kind).cmp(&(other.severity, &other.kind)));
    let mut findings: Vec<Symptom> = Vec::new();
    // For each symptom so far, the finding that it is part of.
    let mut finding_of: Vec<usize> = Vec::new();
    for effect in &all {
        let (node, symptom) = effect;
        let cause = printable(&symptom.cause);
        let Some((_, &index)) = all.iter().zip(&finding_of).find(|(earlier, _)| explains(earlier, effect)) else {
            finding_of.push(findings.len());
            let NodeSymptom { severity, topic, .. } = *symptom;
            let fix = printable(&symptom.fix);
            findings.push(Symptom { severity, topic, node: node.clone(), cause, fix, effects: Vec::new() });
            continue;
        };
        finding_of.push(index);
        let finding = &mut findings[index];
        let line = format!("{node}: {cause}");
        if (&finding.node, &finding.cause) != (node, &cause) && !finding.effects.contains(&line) {
            finding.effects.push(line);
        }
    }
    findings.sort();
    findings
}

/// `cause` sorts before `effect`, so a warning never explains a failure.
fn explains((at, cause): &Located, (node, effect): &Located) -> bool {
    use Kind::*;
    let is_same_node = at == node;
    if is_same_node && cause.cause == effect.cause {
        return true;
    }
    let is_failure = cause.severity == Severity::Failure;
    let breaks_host = is_failure && is_same_node && matches!(cause.kind, FullDisk | FailingDisk | Preflight);
    let is_node_fault = is_failure && cause.kind.is_fault_of_a_node();
    let breaks_node = is_node_fault && is_same_node;
    let breaks_cluster = is_failure && cause.kind.affects_control_plane();
    let is_named = || effect.cause.split([' ', ',', ':', ';']).any(|word| word == at);
    match (&cause.kind, &effect.kind) {
        (FullDisk, FailingDisk) => is_same_node && effect.fault == Some(FaultKind::DiskFull),
        (FullDisk, LowSpace) | (FailingDisk, Preflight) => is_same_node,
        (StaleBackups, Background) => is_same_node && effect.is_of_condition(BACKUPS),
        (LostQuorum, Isolated | NoAnswer { is_voter: true } | EtcdAdvice) | (Isolated, NoAnswer { .. }) => true,
        (LostQuorum, Stopped(stopped)) => stopped.iter().any(|component| component.is_etcd()),
        (LostQuorum, Component(_, component)) => needs_or_is(*component, |need| need.is_etcd()),
        (EtcdAdvice, Component(_, component)) => is_same_node && needs_or_is(*component, |need| need.is_etcd()),
        (Stopped(stopped), Component(_, component)) => {
            is_same_node && needs_or_is(*component, |need| stopped.contains(&need))
        }
        (Component(_, broken), Component(_, component)) => is_same_node && needs(*component).contains(broken),
        (_, Isolated | NoAgent | EtcdAdvice | Component(..)) => breaks_host,

        (Route { peer }, Route { peer: other }) => is_same_node || peer == other,
        (Route { .. }, Path { peer, .. }) => is_same_node || at == peer,
        (Path { peer, ports, .. }, Path { peer: other, ports: others, .. }) => {
            others.is_subset(ports) && [at, peer].iter().any(|end| *end == node || *end == other)
        }
        (NoAnswer { .. }, Path { peer, .. }) => at == peer,
        (Route { .. }, LocalCondition) => is_same_node && effect.is_of_condition(ROUTING),
        (Route { peer } | Path { peer, .. }, PodNetwork | Condition | WaitingComponent | DnsAnswers | Background) => {
            is_failure && (is_same_node || peer == node)
        }

        (Blocker { backend: Some(backend), .. }, Blocker { backend: Some(other), .. }) => backend == other,
        (Blocker { names, refuses_probe, .. }, Addon { .. } | Condition | Namespace | Background) => {
            names.iter().any(|name| effect.cause.contains(name))
                || (*refuses_probe && effect.is_of_condition(VERIFICATION))
        }
        (DnsLoop, DnsLoop | Addon { is_dns: true, .. } | PodNetwork | Condition | DnsAnswers) => true,
        (Addon { .. }, WaitingAddon) | (Addon { is_dns: false, .. }, AwaitsCni) => is_failure,
        (AwaitsCni, AwaitsCni | Addon { .. } | WaitingAddon) => true,
        (Addon { is_dns: true, .. }, PodNetwork | Condition | DnsAnswers) => is_failure,
        (_, Addon { was_ready: true, .. }) => is_node_fault || breaks_cluster,
        (_, Addon { .. } | WaitingAddon) => effect.severity == Severity::Warning && breaks_cluster,

        (Mtu, PodNetwork) => effect.fault == Some(FaultKind::LargePackets),
        (PodNetwork, PodNetwork) => is_named() || cause.cause == effect.cause,
        (PodNetwork | Condition | LocalCondition, Condition | WaitingComponent | DnsAnswers | Background) => {
            is_failure && is_same_node
        }
        (_, LocalCondition) => breaks_node,
        (_, PodNetwork) => breaks_node || (is_node_fault && is_named()),
        (_, Condition | WaitingComponent | Background) => {
            breaks_node || breaks_cluster || (is_node_fault && is_named())
        }

        (DnsPolicy, DnsPolicy) => cause.fix == effect.fix,
        (Mtu, Mtu) | (DnsAnswers, DnsAnswers | Resolver) => true,
        (_, DnsAnswers) => breaks_node || breaks_cluster,
        (Resolver, Resolver) => cause.cause == effect.cause,
        // A node whose agent answers is not dead, and its pods run again once its own fault is fixed.
        (NoAnswer { .. }, PodsOnDeadNode) => false,
        (PodsCannotStart(pods), StuckPod) => pods.iter().any(|pod| effect.cause.contains(&format!("{pod} "))),
        (_, PodsOnDeadNode | StuckPod) => breaks_node,
        (Clock, Certificate) => is_failure && is_same_node,
        (Certificate, Certificate) => cause.fix == effect.fix && (is_same_node || cause.cause == effect.cause),
        (_, Voter(voter)) => is_node_fault && at == voter,
        _ => false,
    }
}

fn needs_or_is(component: Component, is_broken: impl Fn(Component) -> bool) -> bool {
    is_broken(component) || needs(component).iter().copied().any(is_broken)
}

impl Kind {
    fn is_fault_of_a_node(&self) -> bool {
        use Kind::*;
        matches!(
            self,
            FullDisk | FailingDisk | Preflight | NoAnswer { .. } | NoAgent | Stopped(_) | EtcdAdvice | Component(..)
        )
    }

    fn affects_control_plane(&self) -> bool {
        let is_control_plane = |component: &Component| {
            use Component::*;
            component.is_etcd() || matches!(component, KubeApiserver | KubeControllerManager | KubeScheduler)
        };
        match self {
            Self::LostQuorum | Self::Isolated | Self::NoAnswer { is_voter: true } | Self::EtcdAdvice => true,
            Self::Stopped(components) => components.iter().any(is_control_plane),
            Self::Component(_, component) => is_control_plane(component),
            _ => false,
        }
    }
}
