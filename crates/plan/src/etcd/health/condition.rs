//! A member's condition, as `status` shows it.

use std::fmt;

use evenkeel_api::etcd::Cause;

use super::Obstacle;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    Healthy,
    #[default]
    Starting,
    /// A learner.
    CatchingUp,
    Slow,
    /// It answers, and knows no leader.
    CutOff,
    /// It neither answers nor uses any CPU. The supervisor restarts it.
    Hung,
    /// By the operator.
    Stopped,
    /// For a reason that a rebuild cannot cure.
    Failing(Obstacle),
    /// The members' hashes differ, and no majority settles it.
    Disputed,
    /// It has not failed enough checks for a verdict.
    Suspect(Cause),
    Broken(Cause),
    Vacant,
    Retired,
}

impl Condition {
    /// Whether it is known to need a repair or a person, even if its process answers. A busy host causes none of these.
    pub fn is_faulty(self) -> bool {
        matches!(self, Self::Disputed | Self::Suspect(_) | Self::Broken(_))
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Healthy => f.write_str("healthy"),
            Self::Starting => f.write_str("starting"),
            Self::CatchingUp => f.write_str("catching up"),
            Self::Slow => f.write_str("slow"),
            Self::CutOff => f.write_str("cut off: it knows no leader"),
            Self::Hung => f.write_str("hung: it neither answers nor uses any CPU"),
            Self::Stopped => f.write_str("stopped"),
            Self::Failing(obstacle) => write!(f, "failing: {obstacle}"),
            Self::Disputed => f.write_str("disputed: the members' data differs, and no majority settles it"),
            Self::Suspect(cause) => write!(f, "suspect: {cause}"),
            Self::Broken(cause) => write!(f, "broken: {cause}"),
            Self::Vacant => f.write_str("vacant: it waits to be added as a learner"),
            Self::Retired => f.write_str("retired"),
        }
    }
}
