//! Judges each step of ours by what is really so, which no node can see.

use evenkeel_api::{
    etcd::{EtcdMember, EtcdMemberState},
    membership::{Bootstrapped, Maintenance, Member, Phase},
};
use evenkeel_config::Component;
use evenkeel_plan::etcd::members::{EtcdMemberChange, MembershipChange};

use crate::{
    etcd::{Change, Flaw, Server},
    harm::Harm,
    hosts::{self, HOSTS, Seconds},
    world::{MAIN, Spot, World, note},
};

/// After this many rebuilds of one etcd member, it must stay vacant for `LEAST_PAUSE` each time.
const MANY_REBUILDS: u32 = 9;
const LEAST_PAUSE: Seconds = 60;

#[derive(Default)]
pub struct Checker {
    /// Counts the faults, and the processes that ended.
    pub upsets: u32,
    /// Counts the changes that etcd has confirmed to a leader.
    pub confirmed: u32,
    /// When each cluster's pending proposal was planned.
    pub proposed: [Moment; 2],
    /// For each server of each cluster: how many members we have removed there, and when the last.
    removals: [[(u32, Seconds); HOSTS + 2]; 2],
    /// By cluster and member ID: the learners that etcd added late, when their node had been removed. etcd cannot fence
    /// such a call. They never start, and the next learner takes their place.
    orphaned_learners: Vec<(usize, u64)>,
    /// At some moment, faults had left a cluster with no majority of sound voters.
    pub faults_took_a_quorum: bool,
    /// Of broken voters.
    pub rebuilds: u32,
    pub retirements: u32,
    /// Why the leader's last pass waited, by host, to explain a history that does not converge.
    pub waits: Vec<(usize, Option<Component>, Option<String>)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Moment {
    upsets: u32,
    confirmed: u32,
}

impl Checker {
    pub fn moment(&self) -> Moment {
        Moment { upsets: self.upsets, confirmed: self.confirmed }
    }
}

fn forbid(happens: bool, harm: Harm) -> Result<(), Harm> {
    if happens { Err(harm) } else { Ok(()) }
}

impl World {
    pub fn judge_turn(&self, holds_lease: bool, planned: Moment) -> Result<(), Harm> {
        forbid(!holds_lease || planned.confirmed != self.checker.confirmed, Harm::TwoChangesAtOnce)
    }

    pub fn judge_membership_change(&self, host: usize, change: &MembershipChange) -> Result<(), Harm> {
        let MembershipChange::EtcdMember(component, EtcdMemberChange::Vacate(_)) = change else { return Ok(()) };
        let spot = self.spot(host, *component);
        let votes = self.etcds[spot.cluster].voters().any(|voter| Some(voter.id) == self.server(spot).id());
        forbid(votes && self.server(spot).is_sound(), Harm::NeedlessRebuild)
    }

    /// For a change that etcd has accepted.
    pub fn judge_change(&mut self, cluster: usize, change: Change, planned: Moment) -> Result<(), Harm> {
        match change {
            Change::AddLearner(server) => {
                let member = self.member_on(self.server(Spot { cluster, server }).host);
                forbid(member.is_none_or(|member| member.phase >= Phase::Departing), Harm::RemovedNodeReturned)?;
                forbid(member.is_some_and(is_in_maintenance), Harm::RebuildWhilePaused)?;
                let (count, last) = self.checker.removals[cluster][server];
                forbid(count >= MANY_REBUILDS && self.hosts.now < last + LEAST_PAUSE, Harm::NoBackOff)
            }
            Change::Remove(id) => self.judge_removal(cluster, id, planned.upsets == self.checker.upsets),
            Change::Promote(_) => Ok(()),
        }
    }

    /// Nobody answers for a fault that struck after the leader's last observation, so some rules hold only if that `was_knowable`.
    fn judge_removal(&mut self, cluster: usize, id: u64, was_knowable: bool) -> Result<(), Harm> {
        let etcd = &self.etcds[cluster];
        let Some(listed) = etcd.listed(id).filter(|listed| listed.votes) else { return Ok(()) };
        let server = &etcd.servers[listed.server];
        let Some(member) = self.member_on(server.host).filter(|member| member.phase < Phase::Departing) else {
            return Ok(());
        };
        let works = |server: &Server| etcd.hears_leader(server, &self.hosts) && !self.is_known_broken(server);
        if self
            .etcd_member_of(server)
            .is_some_and(|etcd_member| matches!(etcd_member.member_state, EtcdMemberState::Retiring { .. }))
        {
            let permanent =
                etcd.voters().filter(|voter| voter.server < HOSTS && etcd.server_of(voter).is_some_and(works));
            let are_few = permanent.count() < self.policy.auxiliaries_until.unwrap_or(0).into();
            forbid(was_knowable && are_few, Harm::RetiredEarly)?;
            let users = self.nodes.iter().flatten().filter(|node| node.pool.contains(&server.sockets.client));
            let stays = |host| self.member_on(host).is_some_and(|member| member.phase.serves());
            let mut users =
                users.filter(|node| stays(node.host) && self.agent_runs(node) && self.reaches_membership(node));
            let is_in_use = users.any(|node| node.mute_until > self.hosts.now && self.hosts.is_whole());
            self.checker.retirements += 1;
            return forbid(was_knowable && is_in_use, Harm::RetiredInUse);
        }
        forbid(etcd.server_of(listed).is_some_and(Server::is_sound), Harm::NeedlessRebuild)?;
        // Maintenance is in the membership, which fences each step. The config is read once for each plan.
        forbid(is_in_maintenance(member) || (was_knowable && !self.policy.rebuild), Harm::RebuildWhilePaused)?;
        let others_have_quorum = etcd.majority(&etcd.list, |other| other.id() != Some(id) && works(other));
        forbid(was_knowable && !others_have_quorum, Harm::RebuildWithoutQuorum)?;
        self.checker.rebuilds += 1;
        Ok(())
    }

    pub fn commit_proposal(&mut self, cluster: usize) -> Result<(), Harm> {
        let etcd = &mut self.etcds[cluster];
        let has_quorum = etcd.proposal.is_some() && etcd.working_leader(&self.hosts).is_some();
        let Some((change, _)) = etcd.proposal.take_if(|_| has_quorum) else { return Ok(()) };
        note!(self, "! {} commits {change:x?} late", self.etcds[cluster].cluster);
        self.commit(cluster, change, self.checker.proposed[cluster])?;
        if let Change::AddLearner(server) = change
            && self
                .member_on(self.server(Spot { cluster, server }).host)
                .is_none_or(|node| node.phase == Phase::Expelled)
        {
            let learners = self.etcds[cluster].list.iter().filter(|listed| !listed.votes);
            self.checker.orphaned_learners.extend(learners.map(|learner| (cluster, learner.id)));
        }
        Ok(())
    }

    pub fn commit(&mut self, cluster: usize, change: Change, planned: Moment) -> Result<(), Harm> {
        let had_lasting_quorum = self.has_lasting_quorum(cluster);
        if let Change::Remove(id) = change
            && let Some(server) = self.etcds[cluster].listed(id).map(|listed| listed.server)
        {
            let was_broken = self.etcds[cluster].servers[server].flaw().is_some();
            let (count, last) = &mut self.checker.removals[cluster][server];
            *count = if was_broken { *count + 1 } else { 0 };
            *last = self.hosts.now;
        }
        self.reconfigure(cluster, change);
        let etcd = &self.etcds[cluster];
        let works = etcd.servers.iter().filter(|server| server.runs()).any(|leader| {
            etcd.majority(&etcd.list, |server| server.runs() && self.hosts.linked(server.host, leader.host))
        });
        let is_lost = !works || (had_lasting_quorum && !self.has_lasting_quorum(cluster));
        forbid(is_lost && planned.upsets == self.checker.upsets, Harm::QuorumLost)
    }

    pub fn reconfigure(&mut self, cluster: usize, change: Change) {
        self.old_lists[cluster].push(self.etcds[cluster].list.clone());
        self.etcds[cluster].apply(change, &self.hosts);
    }

    pub fn stop(&mut self, spot: Spot) -> Result<(), Harm> {
        note!(self, "{} is stopped", self.label(spot));
        let works = |world: &Self| world.etcds[spot.cluster].majority(&world.etcds[spot.cluster].list, Server::runs);
        let worked = works(self);
        let is_sound = self.server(spot).is_sound();
        self.server_mut(spot).stop();
        self.checker.upsets += u32::from(!is_sound);
        forbid(is_sound && worked && !works(self), Harm::QuorumLost)
    }

    /// Sets a directory's data aside, or deletes it.
    pub fn drop_data(&mut self, spot: Spot) -> Result<(), Harm> {
        let Some(id) = self.server(spot).id() else { return Ok(()) };
        note!(self, "the data of {} is moved away", self.label(spot));
        self.server_mut(spot).wipe();
        let etcd = &self.etcds[spot.cluster];
        forbid(etcd.is_used && etcd.voters().any(|voter| voter.id == id), Harm::VoterDataDropped)
    }

    fn has_lasting_quorum(&self, cluster: usize) -> bool {
        self.etcds[cluster].majority(&self.etcds[cluster].list, |server| !self.is_known_broken(server))
    }

    fn is_known_broken(&self, server: &Server) -> bool {
        !server.is_sound()
            && self
                .etcd_member_of(server)
                .is_some_and(|etcd_member| matches!(etcd_member.member_state, EtcdMemberState::Broken { .. }))
    }

    fn etcd_member_of(&self, server: &Server) -> Option<&EtcdMember> {
        self.member_on(server.host)?.etcd_members.get(&server.component)
    }

    /// Whether, in every cluster, a majority of the voters still have sound data on a host that can come back,
    /// and some controller that is not departing is left to work with them.
    pub fn quorums_survive(&self) -> bool {
        let is_there = |host: usize| !self.faults.is_destroyed[host];
        let can_bootstrap = |bootstrapped: &Bootstrapped| {
            self.membership.members.get(&bootstrapped.by).is_some_and(|member| is_there(hosts::of(member)))
        };
        let one_stays =
            self.membership.members.values().any(|member| member.phase.serves() && is_there(hosts::of(member)));
        one_stays
            && self.etcds.iter().all(|etcd| match etcd.list.is_empty() {
                true => self.membership.bootstrapped.values().all(can_bootstrap),
                false => etcd.majority(&etcd.list, |server| server.is_sound() && is_there(server.host)),
            })
    }

    /// No fault is still to show itself, and no step that was planned before one is still to come.
    pub fn hides_nothing(&self) -> bool {
        let is_latent =
            |server: &Server| matches!(server.flaw(), Some(Flaw::Altered(_))) || (server.runs() && !server.is_sound());
        self.etcds
            .iter()
            .all(|etcd| etcd.proposal.is_none() && !etcd.list.is_empty() && !etcd.servers.iter().any(is_latent))
            && !self.terms.iter().flatten().any(|term| term.is_in_pass())
    }

    /// Every controller is a member with a sound voter in each cluster, and nothing else is left.
    pub fn has_converged(&self) -> bool {
        let mut voters = [0; 2];
        let retire = self.membership.members.len() >= self.policy.auxiliaries_until.unwrap_or(0).into();
        for node in self.nodes.iter().flatten() {
            let Some(member) = self.membership.members.get(&node.state.id) else {
                if node.state.cluster.is_out() || self.hosts.is_off[node.host] { continue } else { return false }
            };
            for component in node.supervised.iter().map(|supervised| supervised.component) {
                let spot = self.spot(node.host, component);
                let etcd = &self.etcds[spot.cluster];
                let server = self.server(spot);
                let (Some(etcd_member), Some(local_member)) =
                    (member.etcd_members.get(&component), node.state.etcd.local_members.get(&component))
                else {
                    return false;
                };
                match &etcd_member.member_state {
                    EtcdMemberState::Retired if server.data.is_none() => {}
                    EtcdMemberState::Voting { .. } if retire && matches!(component, Component::Auxiliary(_)) => {
                        return false;
                    }
                    EtcdMemberState::Voting { id }
                        if local_member.serves()
                            && server.is_sound()
                            && etcd.proves_quorum(server, &self.hosts)
                            && u64::from_str_radix(id, 16).ok() == server.id() =>
                    {
                        voters[spot.cluster] += 1;
                    }
                    _ => return false,
                }
            }
        }
        let is_exact = self.etcds.iter().enumerate().all(|(cluster, etcd)| {
            let owned =
                etcd.list.iter().filter(|listed| !self.checker.orphaned_learners.contains(&(cluster, listed.id)));
            owned.count() == voters[cluster] && etcd.proposal.is_none()
        });
        is_exact && self.etcds[MAIN].leader < Some(HOSTS) && self.lease.is_none() && !self.has_work()
    }
}

/// Not `pauses_repairs`, or a mistake in that would be its own judge.
pub fn is_in_maintenance(member: &Member) -> bool {
    matches!(member.maintenance, Maintenance::Draining | Maintenance::On)
}
