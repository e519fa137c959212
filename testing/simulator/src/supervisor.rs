//! Starts and stops one etcd member, as its `LocalMember` allows.

use evenkeel_api::etcd::local_member::Permission;
use evenkeel_plan::etcd::{
    data_directory::{self, Preparation},
    health::{ExitCause, Obstacle},
    local_members,
};

use crate::{
    etcd::{Death, FirstStart},
    harm::{Harm, Safeguard},
    hosts::Seconds,
    node::Node,
    world::{Spot, World, note},
};

const FROZEN_AFTER: Seconds = 12;

impl World {
    pub fn supervise(&mut self, node: &mut Node, at: usize) -> Result<(), Harm> {
        // In the end the operator starts what has exited during a maintenance.
        let now = self.hosts.now;
        let is_paused = node.state.cluster.is_in_maintenance() && !self.faults.is_calm();
        let supervised = &mut node.supervised[at];
        let spot = self.spot(node.host, supervised.component);
        let Some(local_member) = node.state.etcd.local_members.get(&supervised.component) else { return Ok(()) };
        if let Some(death) = self.server_mut(spot).death.take() {
            note!(self, "{} has ended: {death:?}", self.label(spot));
            supervised.starts_at = now + (1 << supervised.exits.min(6)) / 2;
            supervised.exits += 1;
            supervised.exit_cause = Some(self.exit_cause_of(death));
        }
        let added_member = local_member.added_member.as_ref().map(|added_member| &added_member.id);
        let has_new_member_id = added_member != supervised.started_with.as_ref();
        let finding = node.findings.get(&supervised.component);
        let is_wrong = finding.is_some_and(|finding| finding.stop)
            || local_members::outvoted(&node.state, supervised.component).is_some();
        let is_barred = !local_member.may_run() || is_wrong;
        let has_verdict = finding.is_some_and(|finding| finding.verdict.is_some());
        if has_verdict && !self.keeps(Safeguard::DataStaysUntilAdded) {
            self.drop_data(spot)?;
        }
        match self.server(spot).process {
            Some(_) if is_barred || has_new_member_id => self.stop(spot),
            Some(process) if !is_paused && process.frozen_since.is_some_and(|since| now >= since + FROZEN_AFTER) => {
                self.server_mut(spot).die(Death::Killed);
                Ok(())
            }
            None if local_member.permission == Permission::Retired => self.drop_data(spot),
            None if has_new_member_id && !is_barred => {
                supervised.started_with = added_member.cloned();
                supervised.exits = 0;
                supervised.exit_cause = None;
                self.start(node, spot)
            }
            None if !is_barred && (!is_paused || supervised.exits == 0) && supervised.starts_at <= now => {
                self.start(node, spot)
            }
            _ => Ok(()),
        }
    }

    fn start(&mut self, node: &mut Node, spot: Spot) -> Result<(), Harm> {
        let component = self.server(spot).component;
        match data_directory::prepare(node.local_member_mut(component).past(), self.server(spot).found()) {
            Preparation::Refuse if self.keeps(Safeguard::LogRequired) => return Ok(()),
            Preparation::None | Preparation::Refuse => {}
            _ if !self.keeps(Safeguard::FreshDirectory) => {}
            Preparation::Archive | Preparation::SetAside | Preparation::Discard => self.drop_data(spot)?,
        }
        if self.is_killed_here(node) {
            return Ok(());
        }
        node.local_member_mut(component).prepared();
        if self.is_killed_here(node) {
            return Ok(());
        }
        let local_member = node.local_member_mut(component);
        let flags = match &local_member.added_member {
            _ if local_member.bootstraps() || !self.keeps(Safeguard::FirstControllerOnly) => FirstStart::New,
            added_member => FirstStart::Existing {
                initial_cluster: added_member.as_ref().map_or("", |added_member| &added_member.initial_cluster),
            },
        };
        note!(self, "{} starts", self.label(spot));
        let snapshot_takes = self.faults.snapshot_time(&mut self.rng);
        self.etcds[spot.cluster].start(spot.server, flags, snapshot_takes, &self.hosts)
    }

    fn exit_cause_of(&self, death: Death) -> ExitCause {
        match death {
            Death::OnData(_) => ExitCause::Damaged,
            Death::NoSpace if !self.keeps(Safeguard::FullDiskIsNotDamage) => ExitCause::Damaged,
            Death::Removed => ExitCause::Removed,
            Death::OtherMembers => ExitCause::StaleInitialCluster,
            Death::Killed => ExitCause::Blocked(Obstacle::Unknown),
            Death::NoSpace => ExitCause::Blocked(Obstacle::FullDisk),
            Death::PortTaken => ExitCause::Blocked(Obstacle::TakenPort),
            Death::NoPeerAnswers => ExitCause::Blocked(Obstacle::NoPeer),
        }
    }
}
