//! When each part of a node came up, and which of them the whole had to wait for.

use std::{collections::BTreeMap, fmt, time::Duration};

use evenkeel_api::status::{StageState, Status};
use evenkeel_config::Component;

use crate::components::supervise::needs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Milestone {
    AgentAnswers,
    Assets,
    Started(Component),
    Healthy(Component),
    Core,
    Verified,
    Addons,
}

/// When each milestone was first seen, since the command began.
#[derive(Default)]
pub struct Timeline(BTreeMap<Milestone, Duration>);

#[derive(Debug, PartialEq)]
pub struct Row {
    pub milestone: Milestone,
    pub at: Duration,
    /// For a milestone on the critical path, the time since the previous one on that path.
    pub cost: Option<Duration>,
}

impl Milestone {
    fn waits_for(self, other: Self) -> bool {
        use Milestone::*;
        match (self, other) {
            (Started(Component::KubeProxy), Healthy(Component::Kubelet)) => true,
            (Started(component), Healthy(need)) => needs(component).contains(&need),
            (Healthy(component), Started(same)) => component == same,
            (Assets | Started(_), AgentAnswers) | (Started(_) | Core, Assets) => true,
            (Core, Healthy(_)) | (Verified, Core) | (Addons, Verified) => true,
            _ => false,
        }
    }
}

impl Timeline {
    pub fn note(&mut self, milestone: Milestone, at: Duration) {
        self.0.entry(milestone).or_insert(at);
    }

    pub fn record_status(&mut self, status: &Status, at: Duration) {
        let is_done = |name| status.stages.iter().any(|stage| stage.name == name && stage.state == StageState::Done);
        self.note(Milestone::AgentAnswers, at);
        for (stage, milestone) in [("assets", Milestone::Assets), ("core", Milestone::Core)] {
            if is_done(stage) {
                self.note(milestone, at);
            }
        }
        for component in &status.components {
            if component.pid.is_some() {
                self.note(Milestone::Started(component.name), at);
            }
            if component.healthy {
                self.note(Milestone::Healthy(component.name), at);
            }
        }
    }

    /// Sorted by time. The critical path leads back from the last milestone, always to its latest prerequisite.
    pub fn rows(&self) -> Vec<Row> {
        let mut rows: Vec<_> =
            self.0.iter().map(|(milestone, at)| Row { milestone: *milestone, at: *at, cost: None }).collect();
        rows.sort_by_key(|row| (row.at, row.milestone));
        let mut on_path = rows.len().checked_sub(1);
        while let Some(index) = on_path {
            let Row { milestone, at, .. } = rows[index];
            on_path = rows.iter().rposition(|other| other.at <= at && milestone.waits_for(other.milestone));
            rows[index].cost = Some(at - on_path.map_or(Duration::ZERO, |before| rows[before].at));
        }
        rows
    }
}

impl fmt::Display for Milestone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AgentAnswers => f.write_str("the agent answers"),
            Self::Assets => f.write_str("the assets are in place"),
            Self::Started(component) => write!(f, "{component} has started"),
            Self::Healthy(component) => write!(f, "{component} is healthy"),
            Self::Core => f.write_str("the core stage is done"),
            Self::Verified => f.write_str("the node is verified"),
            Self::Addons => f.write_str("the add-ons are ready"),
        }
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Component::*;

    use super::{Milestone::*, *};

    #[test]
    fn the_critical_path_takes_the_latest_prerequisite_and_adds_up_to_the_whole() {
        let mut timeline = Timeline::default();
        let seen = [
            (AgentAnswers, 1),
            (Started(Etcd), 2),
            (Started(Containerd), 2),
            (Assets, 3),
            (Healthy(Etcd), 4),
            (Healthy(Containerd), 5),
            (Started(KubeApiserver), 5),
            (Healthy(KubeApiserver), 8),
            (Core, 8),
            (Verified, 10),
            (Healthy(Etcd), 11),
        ];
        for (milestone, at) in seen {
            timeline.note(milestone, Duration::from_secs(at));
        }
        let path: Vec<_> =
            timeline.rows().into_iter().filter_map(|row| Some((row.milestone, row.cost?.as_secs()))).collect();
        let wanted = [
            (AgentAnswers, 1),
            (Started(Etcd), 1),
            (Healthy(Etcd), 2),
            (Started(KubeApiserver), 1),
            (Healthy(KubeApiserver), 3),
            (Core, 0),
            (Verified, 2),
        ];
        assert_eq!(path, wanted);
    }
}
