//! Shows the health check what a node can see of one member.

use std::time::Duration;

use evenkeel_api::{
    etcd::{Cause, local_member::Permission},
    membership::Phase,
};
use evenkeel_plan::etcd::{
    health::{self, Answer, Check, Condition, Disk, Finding, Hash, Hashes, Other, Process, Settings, voters},
    local_members,
};

use crate::{
    etcd::{Etcd, Flaw, Server},
    harm::Safeguard,
    hosts,
    node::Node,
    world::{Spot, World, note},
};

impl World {
    pub fn check_health(&mut self, node: &mut Node, at: usize) {
        let component = node.supervised[at].component;
        let spot = self.spot(node.host, component);
        if self.is_uneventful(node, at, spot) && self.rng.u8(..8) > 0 {
            return;
        }
        let mut check = self.check(node, at, spot);
        let supervised = &mut node.supervised[at];
        let repair = &self.config.cluster.etcd.repair;
        if supervised.history.wants_hashes(&check, repair) {
            check.hashes = Some(self.hashes(node.host, &self.etcds[spot.cluster]));
        }
        let settings = Settings { repair, node: hosts::name(node.host), backup: None };
        let mut finding = health::judge(&check, &mut supervised.history, &settings);
        finding.verdict = finding.verdict.take().or_else(|| self.rash_verdict(&check, &finding));
        if node.findings.get(&component).is_none_or(|known| known.condition != finding.condition) {
            note!(self, "{} is {}", self.label(spot), finding.condition);
        }
        let has_answered = finding.member.is_some() && finding.member != check.local_member.member;
        let is_news = has_answered || (finding.verdict.is_some() && node.state.cluster.is_joining());
        node.findings.insert(component, finding);
        if is_news && !self.is_killed_here(node) {
            local_members::record_findings(&mut node.state, &node.findings);
            self.etcds[spot.cluster].is_used |= has_answered;
            node.render_pool();
        }
    }

    /// Such checks would be most of the work and show the least, so most of them are left out.
    fn is_uneventful(&self, node: &Node, at: usize, spot: Spot) -> bool {
        let etcd = &self.etcds[spot.cluster];
        let server = self.server(spot);
        let supervised = &node.supervised[at];
        let local_member = node.state.etcd.local_members.get(&supervised.component);
        match node.findings.get(&supervised.component).map(|finding| finding.condition) {
            Some(Condition::Healthy) => {
                local_member.is_some_and(|local_member| local_member.member.is_some())
                    && server.is_sound()
                    && etcd.proves_quorum(server, &self.hosts)
                    && !etcd.servers.iter().any(|other| matches!(other.flaw(), Some(Flaw::Altered(_))))
            }
            Some(Condition::Retired) => {
                local_member.is_some_and(|local_member| local_member.permission == Permission::Retired)
            }
            _ => false,
        }
    }

    fn check(&self, node: &Node, at: usize, spot: Spot) -> Check {
        let etcd = &self.etcds[spot.cluster];
        let server = self.server(spot);
        let supervised = &node.supervised[at];
        let answer = self.answer(node.host, etcd, server);
        let serves = answer.as_ref().is_some_and(|answer| answer.serves);
        let mut others = Vec::new();
        let mut is_proven = false;
        for (client, other) in node
            .state
            .cluster
            .membership_view
            .iter()
            .flat_map(|membership_view| voters::beside(membership_view, supervised.component))
        {
            let Some(at) = etcd.server_at(client) else { continue };
            let answer = if serves { None } else { self.answer(node.host, etcd, &etcd.servers[at]) };
            is_proven |= answer.as_ref().is_some_and(|answer| answer.serves);
            others.push(Other { answer, ..other });
        }
        let list = || {
            etcd.list
                .iter()
                .map(|listed| health::Listed { id: format!("{:x}", listed.id), voter: listed.votes })
                .collect()
        };
        let pid = server.process.map(|process| process.pid);
        let has_log = server.found().log;
        let cpu_ticks = server.process.and_then(|process| process.frozen_since).unwrap_or(self.hosts.now).into();
        let is_full = self.hosts.disk_is_full[node.host] && self.keeps(Safeguard::FullDiskIsNotDamage);
        Check {
            at: Duration::from_secs(self.hosts.now.into()),
            local_member: node.state.etcd.local_member(supervised.component),
            paused: node.state.cluster.is_in_maintenance()
                || node.state.cluster.membership_view.as_ref().is_some_and(|view| view.me.phase >= Phase::Departing),
            process: Process { pid, cpu_ticks, exits: supervised.exits, exit_cause: supervised.exit_cause },
            disk: Disk { has_log, has_database: has_log, free: if is_full { 0 } else { 1 << 40 } },
            answer,
            others,
            listed: is_proven.then(list),
            hashes: None,
        }
    }

    fn answer(&self, asker: usize, etcd: &Etcd, server: &Server) -> Option<Answer> {
        let data = server.data.as_ref().filter(|_| server.answers() && self.hosts.linked(asker, server.host))?;
        Some(Answer {
            id: format!("{:x}", data.id),
            is_learner: data.view.iter().any(|listed| listed.id == data.id && !listed.votes),
            has_leader: etcd.hears_leader(server, &self.hosts),
            serves: etcd.proves_quorum(server, &self.hosts),
            committed: data.index,
            size: 1 << 20,
            has_corruption_alarm: false,
        })
    }

    pub fn hashes(&self, asker: usize, etcd: &Etcd) -> Hashes {
        let mut hashes = Hashes::default();
        for voter in etcd.voters() {
            let server =
                etcd.server_of(voter).filter(|server| server.answers() && self.hosts.linked(asker, server.host));
            let hash = server.filter(|server| etcd.proves_quorum(server, &self.hosts)).map(|server| {
                let value = if let Some(Flaw::Altered(value)) = server.flaw() { value } else { 0 };
                Hash { revision: etcd.commit as i64, value, ..Hash::default() }
            });
            hashes.silent.extend(server.is_none().then(|| format!("{:x}", voter.id)));
            hashes.voters.insert(format!("{:x}", voter.id), hash);
        }
        hashes
    }

    /// What a health check would find that lacked one of its rules.
    fn rash_verdict(&self, check: &Check, finding: &Finding) -> Option<(String, Cause)> {
        let cause = match (self.left_out?, finding.condition) {
            (Safeguard::CutOffIsNotBroken, Condition::CutOff) => Cause::Damaged,
            (Safeguard::MajorityOfHashes, Condition::Disputed) => Cause::Diverged,
            _ => return None,
        };
        Some((check.local_member.id()?.clone(), cause))
    }
}
