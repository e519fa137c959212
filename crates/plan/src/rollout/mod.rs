//! Moves a running cluster from one generation to another.
//!
//! A rollout is a list of legs, which the manual calls phases. Each leg is a whole generation, and the cluster settles
//! on it before the next begins. So a leg that fails always has one generation to go back to.
//!
//! ```text
//! a node hears the goal -> fetches it -> reports ready -> gets a turn -> tries it -> reports how that went
//! ```

pub mod advance;
pub mod assignment;
pub mod begin;
mod course;
pub mod following;
pub mod legs;
pub mod own_program;
pub mod plan_text;
pub mod proposal;
mod settings;
pub mod skew;
#[cfg(test)]
mod tests;
pub mod undo;
pub mod view;

use std::fmt;

use evenkeel_pki::{Keyring, SymmetricKey};
use serde::{Deserialize, Serialize};

pub use self::course::{Course, Effect, Failure, Ready, Report, Stage, Turn, hear, is_news};
use self::legs::Leg;
use crate::{diagnose::Diagnosis, recovery::regression::Regression, renewal::Renewal, roster::Roster};

/// The keys that encrypt Kubernetes Secrets.
pub type Keys = Keyring<SymmetricKey>;

/// What the roster knows of changes to the running cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Changes {
    /// The highest number that a rollout has taken. None is used twice.
    pub newest: u64,
    /// Raised whenever a rollout begins, turns back or tries again. Turns and failures count only within one.
    pub attempt: u64,
    /// The latest, which may have ended.
    pub rollout: Option<Rollout>,
    pub renewal: Option<Renewal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub regression: Option<Regression>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// Chosen by the command, so that it can repeat its request.
    pub id: String,
    pub from: u64,
    /// There is at least one, and the last is the target.
    pub legs: Vec<Leg>,
    /// The index of the one that is under way, or at which the rollout ended.
    pub leg: usize,
    pub state: State,
    pub is_paused: bool,
    /// The record has a generation for each leg.
    pub is_laid_out: bool,
    pub backup: Backup,
    /// Every Secret has been written with the new key.
    pub is_rewritten: bool,
    /// Whether a controller, and whether a worker, has passed a real trial of this leg.
    pub is_proven_on_controller: bool,
    pub is_proven_on_worker: bool,
    pub manner: Manner,
    /// Why it turned back or halted.
    pub failure: Option<Diagnosis>,
    pub waiting: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Running,
    Returning,
    /// It failed past a point of no return.
    Halted,
    Done,
    RolledBack,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Backup {
    Needless,
    Due,
    /// Where it is, with the node's name.
    Made(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Manner {
    /// How many workers change at once. Absent: a fifth of them.
    pub batch: Option<u16>,
    pub skips_drains: bool,
}

/// What every node is told of the changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Goal {
    /// What every node is to run, each in its turn.
    pub generation: u64,
    pub attempt: u64,
    /// The newest generation that has passed on the whole cluster.
    pub settled: u64,
    pub newest: u64,
    pub is_rolling: bool,
    pub is_halted: bool,
}

impl State {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::RolledBack)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "under way",
            Self::Returning => "being rolled back",
            Self::Halted => "halted",
            Self::Done => "done",
            Self::RolledBack => "rolled back",
        })
    }
}

impl Rollout {
    pub fn present(&self) -> Option<&Leg> {
        self.legs.get(self.leg)
    }

    pub fn target(&self) -> u64 {
        self.legs.last().map_or(self.from, |leg| leg.generation)
    }
}

impl Roster {
    /// The rollout, unless it has ended.
    pub fn rollout(&self) -> Option<&Rollout> {
        self.changes.rollout.as_ref().filter(|rollout| !rollout.state.has_ended())
    }

    fn rollout_mut(&mut self) -> Option<&mut Rollout> {
        self.changes.rollout.as_mut().filter(|rollout| !rollout.state.has_ended())
    }

    /// The leg that nodes are moving to, or were until the rollout halted.
    pub fn leg(&self) -> Option<&Leg> {
        self.rollout().filter(|rollout| rollout.is_laid_out && rollout.state != State::Returning)?.present()
    }

    pub fn goal(&self) -> Goal {
        Goal {
            generation: self.leg().map_or(self.generation, |leg| leg.generation),
            attempt: self.changes.attempt,
            settled: self.generation,
            newest: self.changes.newest.max(self.generation),
            is_rolling: self.rollout().is_some(),
            is_halted: self.halted_part().is_some(),
        }
    }

    /// The generation whose programs every node must have before the first one changes.
    pub fn destination(&self) -> u64 {
        self.leg().and(self.rollout()).map_or(self.generation, Rollout::target)
    }

    pub fn halted_part(&self) -> Option<legs::Part> {
        Some(self.rollout().filter(|rollout| rollout.state == State::Halted)?.present()?.part)
    }

    /// What a new rollout starts from. There is no way back from where one has halted.
    pub fn basis(&self) -> u64 {
        let is_halted = self.rollout().is_some_and(|rollout| rollout.state == State::Halted);
        if is_halted { self.goal().generation } else { self.generation }
    }
}
