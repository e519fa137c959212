//! The rounds of faults that follow from a seed. A correct cluster can recover from any of them by itself.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt, ops::RangeInclusive, time::Duration};

use evenkeel_api::membership::Role;
use evenkeel_config::Component;
use evenkeel_lab::Loss;
use fastrand::Rng;

use crate::fault::{Corruption, Event, Fault, Kind, Operation, Process};

/// Each node's role, by its host's number.
pub type Nodes = BTreeMap<u8, Role>;

const FAULTS_IN_A_ROUND: RangeInclusive<usize> = 9..=14;
const STARTS_MS: RangeInclusive<u64> = 0..=14_000;
/// From less than an election to more than a lease.
const LENGTHS_MS: RangeInclusive<u64> = 500..=16_000;
/// Few kinds on few hosts cannot fill a round.
const DRAWS: usize = 100;
const ON_WORKERS: [Component; 4] =
    [Component::Balancer, Component::Containerd, Component::Kubelet, Component::KubeProxy];
const CHANGED_BY_ROLLOUTS: [Component; 4] =
    [Component::Etcd, Component::KubeApiserver, Component::KubeScheduler, Component::Kubelet];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Round {
    pub number: u32,
    /// In the order of their starts.
    pub events: Vec<Event>,
    /// The cluster after the round.
    pub nodes: Nodes,
    /// No node is still to join again.
    pub is_whole: bool,
}

impl fmt::Display for Round {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "round {}", self.number)?;
        self.events.iter().try_for_each(|event| write!(formatter, "\n  {event}"))
    }
}

/// An endless sequence of rounds.
pub struct Schedule {
    random: Rng,
    kinds: Vec<Kind>,
    nodes: Nodes,
    absent: Option<(u8, Role)>,
    rounds: u32,
}

impl Schedule {
    pub fn new(seed: u64, nodes: Nodes, kinds: &[Kind]) -> Self {
        let weighted = Kind::ALL.into_iter().filter(|kind| kinds.contains(kind));
        let kinds = weighted.flat_map(|kind| std::iter::repeat_n(kind, weight(kind))).collect();
        Self { random: Rng::with_seed(seed), kinds, nodes, absent: None, rounds: 0 }
    }

    /// At most `most` rounds, from `first` on. It neither begins nor ends while a node is still to join again.
    pub fn range(self, first: u32, most: Option<u32>) -> impl Iterator<Item = Round> {
        let mut was_whole = true;
        let mut count = 0;
        let with_start = self.map(move |round| (std::mem::replace(&mut was_whole, round.is_whole), round));
        let chosen = with_start.skip_while(move |(starts_whole, round)| round.number < first || !starts_whole);
        let is_wanted = move |(starts_whole, _): &(bool, Round)| {
            count += 1;
            !starts_whole || most.is_none_or(|most| count <= most)
        };
        chosen.take_while(is_wanted).map(|(_, round)| round)
    }

    fn draw(&mut self) -> Option<Event> {
        let kind = *self.random.choice(&self.kinds)?;
        let needs_controller = matches!(kind, Kind::Corruption | Kind::Rollout);
        let hosts = self.nodes.iter().filter(|(_, role)| !needs_controller || **role == Role::Controller);
        let mut hosts: Vec<_> = hosts.map(|(host, _)| *host).collect();
        let can_hit_a_joiner = matches!(kind, Kind::PowerCut | Kind::Partition | Kind::OneWay | Kind::PacketLoss);
        if can_hit_a_joiner && let Some((joiner, _)) = self.absent {
            hosts.push(joiner);
        }
        let host = self.random.choice(hosts)?;
        let fault = self.fault(kind, host)?;
        // A command starts early, so that the other faults fall into its work.
        let start = if let Fault::Operation(_) = fault { Duration::ZERO } else { self.time(STARTS_MS) };
        let end = if fault.lasts() { start + self.time(LENGTHS_MS) } else { start };
        Some(Event { host, fault, start, end })
    }

    fn fault(&mut self, kind: Kind, host: u8) -> Option<Fault> {
        Some(match kind {
            Kind::Kill => Fault::Kill(self.process(host)?),
            Kind::Freeze => Fault::Freeze { process: self.process(host)?, thaws: self.random.u8(..3) > 0 },
            Kind::PowerCut => {
                Fault::PowerCut { damage: if self.random.bool() { Some(self.random.u64(..)) } else { None } }
            }
            Kind::Partition => Fault::Partition,
            Kind::OneWay => Fault::Loss(self.loss(host, 100)),
            Kind::PacketLoss => {
                let percent = self.random.u8(5..=60);
                Fault::Loss(self.loss(host, percent))
            }
            Kind::FullDisk => Fault::FullDisk,
            Kind::Corruption => Fault::Corruption(self.random.choice([
                Corruption::GarbledDatabase,
                Corruption::GarbledLog,
                Corruption::AlteredValue,
                Corruption::DeletedDirectory,
            ])?),
            Kind::FlushRules => Fault::FlushRules,
            Kind::DeleteBridge => Fault::DeleteBridge,
            Kind::Membership => Fault::Operation(Operation::Leave),
            Kind::Rollout => Fault::Operation(Operation::Rollout {
                component: self.random.choice(CHANGED_BY_ROLLOUTS)?,
                is_bad: self.random.bool(),
            }),
        })
    }

    fn process(&mut self, host: u8) -> Option<Process> {
        let components = if self.is_controller(host) { &Component::ALL[..] } else { &ON_WORKERS };
        // Most can go wrong in the agent and in etcd, so they are drawn more often.
        let etcd = components.iter().filter(|component| component.is_etcd());
        let components = components.iter().chain(etcd).copied().map(Process::Component);
        self.random.choice(Vec::from_iter(components.chain([Process::Agent; 2])))
    }

    fn loss(&mut self, host: u8, percent: u8) -> Loss {
        let peers: Vec<_> = self.nodes.keys().copied().filter(|peer| *peer != host).collect();
        let peer = match self.random.choice(peers) {
            Some(peer) if self.random.bool() => Some(peer),
            _ => None,
        };
        let (from, to) = if self.random.bool() { (Some(host), peer) } else { (peer, Some(host)) };
        Loss { from, to, percent }
    }

    fn time(&mut self, milliseconds: RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.random.u64(milliseconds) / 100 * 100)
    }

    fn is_controller(&self, host: u8) -> bool {
        self.nodes.get(&host) == Some(&Role::Controller)
    }

    /// Lost data comes back only from a majority of sound voters, and only a controller of three or more can be spared.
    fn is_survivable(&self, event: &Event, others: &[Event]) -> bool {
        let costs_a_voter = |event: &Event| match event.fault {
            Fault::Corruption(_) => true,
            Fault::Operation(Operation::Leave) => self.is_controller(event.host),
            _ => false,
        };
        let controllers = self.nodes.values().filter(|role| **role == Role::Controller).count();
        !costs_a_voter(event) || (controllers >= 3 && !others.iter().any(costs_a_voter))
    }
}

fn weight(kind: Kind) -> usize {
    match kind {
        Kind::Kill => 16,
        Kind::Freeze => 10,
        Kind::PowerCut | Kind::Partition | Kind::OneWay | Kind::PacketLoss => 6,
        Kind::Corruption => 5,
        Kind::FullDisk | Kind::FlushRules | Kind::DeleteBridge => 3,
        Kind::Membership | Kind::Rollout => 1,
    }
}

/// Two faults that cannot both be carried out as they are written.
fn clash(one: &Event, other: &Event) -> bool {
    let falls_into_an_outage = |event: &Event, cut: &Event| {
        let is_off = |time| cut.fault.kind() == Kind::PowerCut && (cut.start..=cut.end).contains(&time);
        event.fault.needs_power() && (is_off(event.start) || is_off(event.end))
    };
    let is_the_same_again = match (one.fault, other.fault) {
        (Fault::Operation(_), Fault::Operation(_)) => return true,
        (Fault::PowerCut { .. }, Fault::PowerCut { .. }) => true,
        (Fault::Freeze { process, .. }, Fault::Freeze { process: second, .. }) => process == second,
        (first, second) => first == second,
    };
    one.host == other.host
        && (is_the_same_again || falls_into_an_outage(one, other) || falls_into_an_outage(other, one))
}

impl Iterator for Schedule {
    type Item = Round;

    fn next(&mut self) -> Option<Round> {
        let join = |(host, role)| Event {
            host,
            fault: Fault::Operation(Operation::Join(role)),
            start: Duration::ZERO,
            end: Duration::ZERO,
        };
        let mut events = Vec::from_iter(self.absent.map(join));
        let wanted = self.random.usize(FAULTS_IN_A_ROUND);
        for _ in 0..DRAWS {
            if events.len() < wanted
                && let Some(event) = self.draw()
                && self.is_survivable(&event, &events)
                && !events.iter().any(|other| clash(&event, other))
            {
                events.push(event);
            }
        }
        events.sort_by_key(|event| event.start);
        self.nodes.extend(self.absent.take());
        let leaver = events.iter().find(|event| event.fault == Fault::Operation(Operation::Leave));
        self.absent = leaver.and_then(|event| self.nodes.remove_entry(&event.host));
        self.rounds += 1;
        let round = Round { number: self.rounds, events, nodes: self.nodes.clone(), is_whole: self.absent.is_none() };
        if round.events.is_empty() { None } else { Some(round) }
    }
}
