//! Starts and stops one etcd member, as its holding allows.

use evenkeel_plan::{
    anchor::{Ending, Obstacle},
    etcd_data::{self, Preparation},
    holding::Right,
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
        // In the end the operator starts what has fallen during a maintenance.
        let (now, is_paused) = (self.hosts.now, node.state.is_in_maintenance() && !self.weather.is_calm());
        let keeper = &mut node.keepers[at];
        let spot = self.spot(node.host, keeper.component);
        let Some(holding) = node.state.holdings.get(&keeper.component) else { return Ok(()) };
        if let Some(death) = self.server_mut(spot).death.take() {
            note!(self, "{} has ended: {death:?}", self.label(spot));
            keeper.starts_at = now + (1 << keeper.exits.min(6)) / 2;
            (keeper.exits, keeper.ending) = (keeper.exits + 1, Some(self.ending_of(death)));
        }
        let seat = holding.seat.as_ref().map(|seat| &seat.id);
        let has_new_seat = seat != keeper.started_with.as_ref();
        let finding = node.findings.get(&keeper.component);
        let is_wrong = finding.is_some_and(|finding| finding.stop) || node.state.outvoted(keeper.component).is_some();
        let is_barred = !holding.may_run() || is_wrong;
        let has_verdict = finding.is_some_and(|finding| finding.verdict.is_some());
        if has_verdict && !self.keeps(Safeguard::DataStaysUntilSeated) {
            self.drop_data(spot)?;
        }
        match self.server(spot).process {
            Some(_) if is_barred || has_new_seat => self.stop(spot),
            Some(process) if !is_paused && process.frozen_since.is_some_and(|since| now >= since + FROZEN_AFTER) => {
                self.server_mut(spot).die(Death::Killed);
                Ok(())
            }
            None if holding.right == Right::Retired => self.drop_data(spot),
            None if has_new_seat && !is_barred => {
                (keeper.started_with, keeper.exits, keeper.ending) = (seat.cloned(), 0, None);
                self.start(node, spot)
            }
            None if !is_barred && (!is_paused || keeper.exits == 0) && keeper.starts_at <= now => {
                self.start(node, spot)
            }
            _ => Ok(()),
        }
    }

    fn start(&mut self, node: &mut Node, spot: Spot) -> Result<(), Harm> {
        let component = self.server(spot).component;
        match etcd_data::prepare(node.holding_mut(component).past(), self.server(spot).found()) {
            Preparation::Refuse if self.keeps(Safeguard::LogRequired) => return Ok(()),
            Preparation::None | Preparation::Refuse => {}
            _ if !self.keeps(Safeguard::FreshFolder) => {}
            Preparation::Shelve | Preparation::SetAside | Preparation::Discard => self.drop_data(spot)?,
        }
        if self.is_killed_here(node) {
            return Ok(());
        }
        node.holding_mut(component).prepared();
        if self.is_killed_here(node) {
            return Ok(());
        }
        let holding = node.holding_mut(component);
        let flags = match &holding.seat {
            _ if holding.founds() || !self.keeps(Safeguard::FounderOnly) => FirstStart::New,
            seat => FirstStart::Existing { initial_cluster: seat.as_ref().map_or("", |seat| &seat.initial_cluster) },
        };
        note!(self, "{} starts", self.label(spot));
        let snapshot_takes = self.weather.snapshot_time(&mut self.rng);
        self.etcds[spot.cluster].start(spot.server, flags, snapshot_takes, &self.hosts)
    }

    fn ending_of(&self, death: Death) -> Ending {
        match death {
            Death::OnData(_) => Ending::Damaged,
            Death::NoSpace if !self.keeps(Safeguard::FullDiskIsNotDamage) => Ending::Damaged,
            Death::Removed => Ending::Removed,
            Death::OtherMembers => Ending::StaleSeat,
            Death::Killed => Ending::Blocked(Obstacle::Unknown),
            Death::NoSpace => Ending::Blocked(Obstacle::FullDisk),
            Death::PortTaken => Ending::Blocked(Obstacle::TakenPort),
            Death::NoPeerAnswers => Ending::Blocked(Obstacle::NoPeer),
        }
    }
}
