//! What goes wrong, and what an operator asks for.

use std::rc::Rc;

use evenkeel_api::{
    membership::Phase,
    node_api::{self, NodeRequest},
};
use evenkeel_plan::membership::departure;
use fastrand::Rng;

use crate::{
    checker::is_in_maintenance,
    etcd::{Change, Death, Flaw, Server},
    harm::Harm,
    hosts::{self, HOSTS, Seconds},
    world::{MAIN, Spot, World, note},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Join,
    Leave,
    /// Without a drain.
    Remove,
    Stay,
    Maintenance,
    RebuildsOff,
    RemoveByHand,
    KillAgent,
    MuteAgent,
    KillEtcd,
    Freeze,
    PowerCut,
    /// The host never comes back.
    Destroy,
    GarbleDatabase,
    GarbleLog,
    AlterValue,
    Wipe,
    WipeUnderProcess,
    /// Whatever is written there is soon garbled.
    BadDisk,
    FullDisk,
    TakenPort,
    Isolate,
    CutOneLink,
    StaleReads,
}

/// What may happen at present, and what has yet to wear off.
#[derive(Default)]
pub struct Faults {
    pub events: &'static [Event],
    /// How many more there will be.
    pub left: u32,
    /// In percent: the chance of an event in each tick and after each step.
    pub rate: u32,
    /// In percent: the chance of a crash, a stall or a delay wherever one is possible.
    pub mishaps: u32,
    pub reads_are_stale: bool,
    pub is_destroyed: [bool; HOSTS],
    bad_disk: Option<Spot>,
    /// Each with its host and its end.
    lasting: Vec<(Event, usize, Seconds)>,
}

impl Event {
    fn lasts(self) -> bool {
        use Event::*;
        !matches!(
            self,
            RemoveByHand | KillEtcd | Destroy | GarbleDatabase | GarbleLog | AlterValue | Wipe | WipeUnderProcess
        )
    }
}

impl Faults {
    pub fn is_calm(&self) -> bool {
        self.left == 0 && self.mishaps == 0 && self.lasting.is_empty()
    }

    pub fn strikes(&self, rng: &mut Rng) -> bool {
        self.mishaps > 0 && rng.u32(..100) < self.mishaps
    }

    /// Slow catching up must not be taken for failure.
    pub fn snapshot_time(&self, rng: &mut Rng) -> Seconds {
        if self.strikes(rng) { rng.u32(..90) } else { 0 }
    }
}

impl World {
    pub fn advance_faults(&mut self) {
        while let Some(at) = self.faults.lasting.iter().position(|(.., end)| *end <= self.hosts.now) {
            let (event, host, _) = self.faults.lasting.swap_remove(at);
            note!(self, "! the end of {event:?} on {}", hosts::name(host));
            match event {
                Event::PowerCut => self.hosts.is_off[host] = self.faults.is_destroyed[host],
                Event::FullDisk => self.hosts.disk_is_full[host] = false,
                Event::TakenPort => self.hosts.is_misconfigured[host] = false,
                Event::Isolate | Event::CutOneLink => self.hosts.repair_links(),
                Event::StaleReads => self.faults.reads_are_stale = false,
                Event::BadDisk => self.faults.bad_disk = None,
                Event::RebuildsOff => self.set_rebuilds(true),
                _ => {}
            }
        }
        let is_exposed = |spot: &Spot| self.server(*spot).is_sound() && self.server(*spot).index() > 0;
        if let Some(spot) = self.faults.bad_disk.filter(is_exposed).filter(|_| self.rng.bool()) {
            self.spoil(spot, Flaw::GarbledDatabase);
            self.checker.upsets += 1;
        }
    }

    pub fn strike_between_steps(&mut self, leader: usize) -> Result<(), Harm> {
        if let Some(mut node) = self.nodes[leader].take() {
            self.is_killed_here(&mut node);
            self.nodes[leader] = Some(node);
        }
        self.perhaps_strike()
    }

    pub fn perhaps_strike(&mut self) -> Result<(), Harm> {
        if self.faults.left == 0 || self.rng.u32(..100) >= self.faults.rate {
            return Ok(());
        }
        self.faults.left -= 1;
        let event = self.faults.events[self.rng.usize(..self.faults.events.len())];
        let is_target = |host: &usize| {
            !self.faults.is_destroyed[*host] && self.member_on(*host).is_none() == (event == Event::Join)
        };
        let targets: Vec<_> = (0..HOSTS).filter(is_target).collect();
        let Some(host) = self.rng.choice(targets) else { return Ok(()) };
        self.strike(event, host)?;
        // A leader that goes straight on meets a cluster that has already reacted.
        self.run_etcds(0)
    }

    pub fn strike(&mut self, event: Event, host: usize) -> Result<(), Harm> {
        let supervised = self.nodes[host].iter().flat_map(|node| &node.supervised);
        let spots: Vec<_> = supervised.map(|supervised| self.spot(host, supervised.component)).collect();
        let spot = self.rng.choice(spots).unwrap_or(Spot { cluster: MAIN, server: host });
        let now = self.hosts.now;
        let longest = if self.rng.u8(..4) == 0 { 80 } else { 24 };
        let end = now + if event == Event::BadDisk { 400 } else { self.rng.u32(2..longest) };
        note!(self, "! {event:?}: {}", self.label(spot));
        match event {
            Event::Join if self.cluster_store().is_some() => return self.join(host),
            Event::Join => return Ok(()),
            Event::Leave => return self.node_request(host, node_api::Change::Leave { drain: true }),
            Event::Remove => return self.node_request(host, node_api::Change::Leave { drain: false }),
            Event::Stay => return self.node_request(host, node_api::Change::Stay),
            Event::Maintenance => self.node_request(host, node_api::Change::Maintenance(true))?,
            Event::RebuildsOff => self.set_rebuilds(false),
            Event::RemoveByHand => self.remove_by_hand(spot),
            Event::KillAgent => self.kill_agent(host, end),
            Event::MuteAgent => self.nodes[host].iter_mut().for_each(|node| node.mute_until = end),
            Event::KillEtcd => self.server_mut(spot).die(Death::Killed),
            Event::Freeze => {
                self.server_mut(spot).process.iter_mut().for_each(|process| process.frozen_since = Some(now))
            }
            Event::PowerCut | Event::Destroy => {
                self.faults.is_destroyed[host] = event == Event::Destroy;
                self.hosts.is_off[host] = true;
                self.servers_on(host).for_each(|server| server.stop());
                self.kill_agent(host, now);
            }
            Event::GarbleDatabase => self.spoil(spot, Flaw::GarbledDatabase),
            Event::GarbleLog => self.spoil(spot, Flaw::GarbledLog),
            Event::AlterValue => self.spoil(spot, Flaw::Altered(self.events)),
            Event::Wipe => self.server_mut(spot).wipe(),
            Event::WipeUnderProcess if self.server(spot).process.is_none() => self.server_mut(spot).wipe(),
            Event::WipeUnderProcess => self.server_mut(spot).is_unlinked = true,
            Event::BadDisk => self.faults.bad_disk = Some(spot),
            Event::FullDisk => self.hosts.disk_is_full[host] = true,
            Event::TakenPort => {
                self.hosts.is_misconfigured[host] = true;
                self.server_mut(spot).die(Death::Killed);
            }
            Event::Isolate => (0..HOSTS).for_each(|other| self.hosts.cut(host, other)),
            Event::CutOneLink => self.hosts.cut(host, self.rng.usize(..HOSTS)),
            Event::StaleReads => self.faults.reads_are_stale = true,
        }
        self.checker.upsets += 1;
        self.checker.faults_took_a_quorum |= !self.quorums_survive();
        self.faults.lasting.extend(event.lasts().then_some((event, host, end)));
        Ok(())
    }

    /// Once the faults are over, the operator ends each maintenance, and removes the hosts that are gone.
    pub fn tidy_up(&mut self) -> Result<(), Harm> {
        let one_is_gone = self.membership.members.values().any(|member| self.faults.is_destroyed[hosts::of(member)]);
        for member in self.membership.clone().members.values() {
            let host = hosts::of(member);
            if self.faults.is_destroyed[host] && member.phase < Phase::Departing {
                self.node_request(host, node_api::Change::Leave { drain: false })?;
            } else if member.phase == Phase::Draining && one_is_gone {
                self.node_request(host, node_api::Change::Stay)?;
            } else if is_in_maintenance(member) {
                self.node_request(host, node_api::Change::Maintenance(false))?;
            }
        }
        Ok(())
    }

    /// A host on which a command would get an answer.
    fn cluster_store(&self) -> Option<usize> {
        let mut nodes = self.nodes.iter().flatten();
        nodes
            .find(|node| self.agent_runs(node) && node.state.serves() && self.reaches_membership(node))
            .map(|node| node.host)
    }

    fn node_request(&mut self, host: usize, change: node_api::Change) -> Result<(), Harm> {
        let (Some(cluster_store), Some(member)) = (self.cluster_store(), self.member_on(host).cloned()) else {
            return Ok(());
        };
        let node_request = NodeRequest { node: member.identity.name.clone(), id: None, change };
        let etcd = if departure::needs_etcd(&node_request, &self.membership) {
            self.surveys_for(cluster_store, &member)
        } else {
            Vec::new()
        };
        let mut membership = (*self.membership).clone();
        if departure::grant(&node_request, &etcd, &mut membership).is_err() || membership.members[&member.id] == member
        {
            return Ok(());
        }
        note!(self, "{} is allowed {}", hosts::name(host), departure::describe(change));
        self.write_membership(membership)
    }

    fn set_rebuilds(&mut self, are_on: bool) {
        Rc::make_mut(&mut self.config).cluster.etcd.repair.rebuild = are_on;
        self.policy.rebuild = are_on;
    }

    fn kill_agent(&mut self, host: usize, back_at: Seconds) {
        self.nodes[host].iter_mut().for_each(|node| node.kill_agent(back_at));
        self.terms[host] = None;
    }

    fn spoil(&mut self, spot: Spot, flaw: Flaw) {
        self.server_mut(spot).data.iter_mut().for_each(|data| data.flaw = data.flaw.or(Some(flaw)));
    }

    fn remove_by_hand(&mut self, spot: Spot) {
        let (etcd, Some(id)) = (&self.etcds[spot.cluster], self.server(spot).id()) else { return };
        let leader = etcd.leader.filter(|_| etcd.proposal.is_none() && etcd.working_leader(&self.hosts).is_some());
        // Nobody would find the cluster again if it lost the only voter that the nodes have heard of.
        let is_known = |server: &Server| {
            let node = self.nodes[server.host].as_ref();
            node.is_some_and(|node| node.state.serves() && node.state.etcd.local_member(server.component).serves())
        };
        let one_remains = etcd.voters().any(|other| other.id != id && etcd.server_of(other).is_some_and(is_known));
        if one_remains && leader.is_some_and(|leader| etcd.check(leader, Change::Remove(id), &self.hosts).is_ok()) {
            self.reconfigure(spot.cluster, Change::Remove(id));
        }
    }
}
