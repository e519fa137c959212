//! The leader's loop. It can be killed, or stand still, between any two of its steps.

use std::{rc::Rc, time::Duration};

use evenkeel_api::membership::{Membership, Phase};
use evenkeel_config::EtcdCluster;
use evenkeel_plan::{
    etcd::{
        members::{self, Action, Agent, MemberTimers, Need, Reconfigure},
        repair,
    },
    membership::departure::{self, NodeAction},
};

use crate::{
    checker::Moment,
    etcd::Change,
    harm::Harm,
    hosts::{self, HOSTS, Seconds},
    world::{MAIN, World, note, place_of},
};

const LEASE_LASTS: Seconds = 10;
const STEPS_IN_A_TICK: usize = 3;

#[derive(Clone, Copy)]
pub struct Lease {
    host: usize,
    granted: u32,
    ends: Seconds,
}

#[derive(Default)]
pub struct Term {
    /// Tells its lease from any other.
    granted: u32,
    memory: MemberTimers,
    silent_since: [Option<Seconds>; HOSTS],
    stalled_until: Seconds,
    /// How far it had come when it stalled.
    membership: Option<Rc<Membership>>,
    plan: Option<Plan>,
}

struct Plan {
    membership: Rc<Membership>,
    needs: Vec<Need>,
    made: Moment,
}

impl Term {
    pub fn has_plan(&self) -> bool {
        self.plan.is_some()
    }
}

impl World {
    pub fn expire_lease(&mut self) {
        let now = self.hosts.now;
        let has_quorum = self.etcds[MAIN].working_leader(&self.hosts).is_some();
        let Some(lease) = self.lease else { return };
        let is_refreshed = self.terms[lease.host].as_ref().is_some_and(|term| term.stalled_until <= now)
            && self.nodes[lease.host].as_ref().is_some_and(|node| self.reaches_membership(node));
        // A new leader gives every lease its full time again.
        let ends = if is_refreshed || !has_quorum { now + LEASE_LASTS } else { lease.ends };
        self.lease = (now < ends).then_some(Lease { ends, ..lease });
    }

    pub fn run_leader(&mut self, host: usize) -> Result<(), Harm> {
        for _ in 0..STEPS_IN_A_TICK {
            let Some(mut term) = self.term_of(host)? else { break };
            let has_acted = self.pass(host, &mut term)?;
            self.terms[host] = Some(term);
            if !has_acted {
                break;
            }
            self.strike_between_steps(host)?;
        }
        Ok(())
    }

    /// Takes, keeps or gives up the lease. Gives the term if the leader can work now.
    fn term_of(&mut self, host: usize) -> Result<Option<Box<Term>>, Harm> {
        let is_anothers = self.lease.is_some_and(|lease| lease.host != host);
        let Some(node) = self.nodes[host].as_ref().filter(|_| !is_anothers || self.terms[host].is_some()) else {
            return Ok(None);
        };
        let is_stalled = self.terms[host].as_ref().is_some_and(|term| term.stalled_until > self.hosts.now);
        if !is_stalled && !node.state.serves() {
            self.terms[host] = None;
            self.lease.take_if(|lease| lease.host == host);
            return Ok(None);
        }
        if is_stalled || !self.agent_runs(node) || !self.reaches_membership(node) {
            return Ok(None);
        }
        // It does what it was about to do before it notices anything else.
        if let Some(term) = self.terms[host].take_if(|term| term.plan.is_some()) {
            return Ok(Some(term));
        }
        let is_member = self.membership.members.get(&node.state.id).is_some_and(|me| me.phase == Phase::Member);
        let auxiliary_leads = host == 0 && self.etcds[MAIN].leader >= Some(HOSTS);
        let is_called_for = is_member && (auxiliary_leads || self.has_work());
        match self.terms[host].take() {
            Some(term) if self.holds_lease(&term) && is_called_for => return Ok(Some(term)),
            Some(term) if self.holds_lease(&term) => self.lease = None,
            None if is_called_for => {
                self.commit_proposal(MAIN)?;
                note!(self, "{} is the leader", hosts::name(host));
                self.lease = Some(Lease { host, granted: self.events, ends: self.hosts.now + LEASE_LASTS });
                return Ok(Some(Box::new(Term { granted: self.events, ..Term::default() })));
            }
            _ => {}
        }
        Ok(None)
    }

    pub fn has_work(&self) -> bool {
        departure::has_work(&self.membership) || repair::has_work(&self.membership, &self.policy)
    }

    fn holds_lease(&self, term: &Term) -> bool {
        self.lease.is_some_and(|lease| lease.granted == term.granted)
    }

    /// Whether it has changed anything.
    fn pass(&mut self, host: usize, term: &mut Term) -> Result<bool, Harm> {
        if term.plan.is_none() {
            self.do_actions(host)?;
            let membership = term.membership.take().unwrap_or_else(|| self.membership.clone());
            if self.stalls(host, term) {
                term.membership = Some(membership);
                return Ok(false);
            }
            term.plan = self.plan(host, term, membership);
            if term.plan.is_some() && self.stalls(host, term) {
                return Ok(false);
            }
        }
        let Some(Plan { membership, needs, made }) = term.plan.take() else { return Ok(false) };
        let mut refusing = None;
        for Need { node, next, .. } in needs {
            let (Ok(action), planned) = (next, &membership.members[&node]) else { break };
            let outcome = match &action {
                Action::Membership(entry) => {
                    let mut present = (*self.membership).clone();
                    if !entry.apply(planned, &mut present) {
                        return Ok(false);
                    }
                    note!(self, "> {}: {action}", planned.identity.name);
                    self.judge_entry(hosts::of(planned), entry)?;
                    return self.write_membership(present).map(|()| true);
                }
                Action::Etcd { cluster, .. } if refusing == Some(*cluster) => continue,
                Action::Etcd { cluster, change: Reconfigure::Promote(_), .. } if !self.may_promote(host, *cluster) => {
                    continue;
                }
                Action::Etcd { cluster, at, change } => {
                    if !members::may_reconfigure(self.holds_lease(term), &membership, &self.membership, &self.policy) {
                        return Ok(false);
                    }
                    refusing = Some(*cluster);
                    let cluster = place_of(*cluster);
                    note!(self, "> {}: {action}", planned.identity.name);
                    self.judge_turn(self.holds_lease(term), made)?;
                    self.call(host, cluster, *at, change, made)?
                }
            };
            match outcome {
                Ok(()) => return Ok(true),
                Err(refusal) => note!(self, "  but etcd says: {refusal}"),
            }
        }
        Ok(false)
    }

    fn may_promote(&self, host: usize, cluster: EtcdCluster) -> bool {
        members::may_promote(&self.hashes(host, &self.etcds[place_of(cluster)]), &self.policy)
    }

    fn stalls(&mut self, host: usize, term: &mut Term) -> bool {
        let stalls = self.weather.strikes(&mut self.rng);
        if stalls {
            term.stalled_until = self.hosts.now + self.rng.u32(1..24);
            note!(self, "! the leader {} stands still until {} s", hosts::name(host), term.stalled_until);
        }
        stalls
    }

    /// Absent: there is no step to take.
    fn plan(&mut self, host: usize, term: &mut Term, membership: Rc<Membership>) -> Option<Plan> {
        let now = self.hosts.now;
        let clock = Duration::from_secs(self.hosts.now.into());
        let agents = members::agents_to_ask(&membership, &self.policy).into_iter().map(|member| {
            let at = hosts::of(member);
            let is_in_reach = self.hosts.linked(host, hosts::of(member));
            let node = self.nodes[at].as_ref().filter(|it| is_in_reach && it.key == member.key && self.agent_runs(it));
            let since = &mut term.silent_since[at];
            *since = node.is_none().then_some(since.unwrap_or(now));
            let silence = since.map(|since| Duration::from_secs((now - since).into()));
            (member.id.clone(), Agent { silence, sends_to: node.map(|node| node.pool.clone()) })
        });
        let mut seen = term.memory.look(&membership, &self.policy, agents.collect(), clock, self.hosts.unix_time());
        for cluster in members::clusters_to_see(&membership, &self.policy) {
            match self.survey(host, cluster, &membership) {
                Some(etcd) => term.memory.add(&mut seen, etcd, &membership, clock),
                None => term.memory.miss(cluster),
            }
        }
        let needs = members::needs(&seen, &membership, &self.policy);
        self.checker.waits.clone_from(&needs);
        needs.first().is_some_and(|need| need.next.is_ok()).then(|| Plan {
            membership,
            needs,
            made: self.checker.moment(),
        })
    }

    fn call(
        &mut self,
        host: usize,
        cluster: usize,
        at: u64,
        order: &Reconfigure,
        planned: Moment,
    ) -> Result<Result<(), &'static str>, Harm> {
        let etcd = &mut self.etcds[cluster];
        let is_in_reach = |at: &usize| {
            let server = &etcd.servers[*at];
            self.hosts.linked(host, server.host) && etcd.proves_quorum(server, &self.hosts)
        };
        let Some(at) = etcd.listed(at).map(|listed| listed.server).filter(is_in_reach) else {
            return Ok(Err("nothing in time"));
        };
        let change = match order {
            Reconfigure::MoveLeader(restore_target) => return Ok(etcd.move_leader(at, *restore_target, &self.hosts)),
            Reconfigure::AddLearner(url) => {
                Change::AddLearner(etcd.servers.iter().position(|it| it.peer_url == *url).unwrap())
            }
            Reconfigure::Promote(id) => Change::Promote(*id),
            Reconfigure::RemoveLearner(id) | Reconfigure::RemoveVoter { id, .. } => Change::Remove(*id),
            Reconfigure::Update { .. } => unreachable!("no address changes here"),
        };
        // Raft drops a change while another is in the log.
        let verdict = etcd.check(at, change, &self.hosts).and(etcd.proposal.map_or(Ok(()), |_| Err("nothing in time")));
        if verdict.is_err() {
            return Ok(verdict);
        }
        self.judge_change(cluster, change, planned)?;
        if self.weather.strikes(&mut self.rng) {
            self.etcds[cluster].proposal = Some((change, self.hosts.now + self.rng.u32(1..20)));
            self.checker.proposed[cluster] = planned;
            return Ok(Err("nothing yet"));
        }
        self.checker.confirmed += 1;
        self.commit(cluster, change, planned).map(Ok)
    }

    /// Drains and their like, which here only take time.
    fn do_actions(&mut self, host: usize) -> Result<(), Harm> {
        for member in self.membership.clone().members.values() {
            let Some(action) = NodeAction::of(member).filter(|_| self.rng.u8(..3) == 0) else { continue };
            if action == NodeAction::DrainToLeave {
                let etcd = self.surveys_for(host, member);
                if departure::may_depart(member, &etcd, &self.membership).is_err() {
                    continue;
                }
            }
            let mut membership = (*self.membership).clone();
            if action.finish(&member.id, &mut membership, Duration::from_secs(1 << 24), self.hosts.unix_time()) {
                note!(self, "> {}: {}", member.identity.name, action.result());
                self.write_membership(membership)?;
            }
        }
        Ok(())
    }
}
