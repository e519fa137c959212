//! The leader's lease and loop, around the agent's own executor. The leader can stall or be killed during a pass.

use std::time::Duration;

use evenkeel_api::membership::Phase;
use evenkeel_plan::{
    etcd::members::{self, Executor, PassOutcome},
    membership::departure::{self, NodeAction},
};

use crate::{
    harm::Harm,
    hosts::{self, HOSTS, Seconds},
    pass::{Pass, PassState},
    world::{MAIN, World, note},
};

const LEASE_LASTS: Seconds = 10;
const STEPS_IN_A_TICK: usize = 3;

#[derive(Clone, Copy)]
pub struct Lease {
    host: usize,
    granted: u32,
    ends: Seconds,
}

/// One controller's time as the leader.
#[derive(Default)]
pub struct Term {
    /// Tells its lease from any other.
    granted: u32,
    executor: Executor,
    silent_since: [Option<Seconds>; HOSTS],
    stalled_until: Seconds,
    /// The pass in which it has stalled. That has the executor meanwhile.
    pass: Option<Pass>,
}

impl Term {
    pub fn is_in_pass(&self) -> bool {
        self.pass.is_some()
    }
}

impl World {
    pub fn expire_lease(&mut self) {
        let now = self.hosts.now;
        let has_quorum = self.etcds[MAIN].working_leader(&self.hosts).is_some();
        let Some(lease) = self.lease else { return };
        let is_refreshed = self.terms[lease.host].as_ref().is_some_and(|term| term.stalled_until <= now)
            && self.nodes[lease.host].as_ref().is_some_and(|node| self.reaches_membership(node));
        // A new leader of etcd gives every lease its full time again.
        let ends = if is_refreshed || !has_quorum { now + LEASE_LASTS } else { lease.ends };
        self.lease = (now < ends).then_some(Lease { ends, ..lease });
    }

    pub fn run_leader(&mut self, host: usize) -> Result<(), Harm> {
        for _ in 0..STEPS_IN_A_TICK {
            let Some(mut term) = self.term_of(host)? else { break };
            let has_acted = self.run_pass(host, &mut term)?;
            self.terms[host] = Some(term);
            if !has_acted {
                break;
            }
            self.strike_between_steps(host)?;
        }
        Ok(())
    }

    /// Takes, keeps or gives up the lease. Returns the term if the leader can work now.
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
        if let Some(term) = self.terms[host].take_if(|term| term.is_in_pass()) {
            return Ok(Some(term));
        }
        let is_member = self.membership.members.get(&node.state.id).is_some_and(|me| me.phase == Phase::Member);
        let auxiliary_leads = host == 0 && self.etcds[MAIN].leader >= Some(HOSTS);
        let is_needed = is_member && (auxiliary_leads || self.has_work());
        match self.terms[host].take() {
            Some(term) if self.holds_lease(term.granted) && is_needed => return Ok(Some(term)),
            Some(term) if self.holds_lease(term.granted) => self.lease = None,
            None if is_needed => {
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
        departure::has_work(&self.membership) || members::has_work(&self.membership, &self.policy)
    }

    pub fn holds_lease(&self, granted: u32) -> bool {
        self.lease.is_some_and(|lease| lease.granted == granted)
    }

    /// Begins or resumes a pass, and runs it until it ends or stalls. Returns whether it has changed anything.
    fn run_pass(&mut self, host: usize, term: &mut Term) -> Result<bool, Harm> {
        let mut pass = match term.pass.take() {
            Some(pass) => pass,
            None => {
                self.do_actions(host)?;
                self.checker.waits.clear();
                let state = PassState {
                    host,
                    lease: term.granted,
                    silent_since: term.silent_since,
                    rebuilds_were_on: self.policy.rebuild,
                    observed: self.checker.moment(),
                };
                Pass::begin(std::mem::take(&mut term.executor), state, self)
            }
        };
        loop {
            if let Some((executor, outcome)) = pass.advance(self)? {
                term.executor = executor;
                term.silent_since = pass.state.silent_since;
                return Ok(matches!(outcome, Ok(PassOutcome::Acted { .. })));
            }
            if pass.may_stall() && self.faults.strikes(&mut self.rng) {
                term.stalled_until = self.hosts.now + self.rng.u32(1..24);
                note!(self, "! the leader {} stalls until {} s", hosts::name(host), term.stalled_until);
                term.pass = Some(pass);
                return Ok(false);
            }
        }
    }

    /// Drains and the other node actions, which here only take time.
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
