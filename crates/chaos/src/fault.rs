//! What can happen to a host.

use std::{fmt, str::FromStr, time::Duration};

use evenkeel_api::{layout::BRIDGE, membership::Role};
use evenkeel_config::Component;
use evenkeel_lab::Loss;
use serde::{Serialize, Serializer};

/// The faults that the operator can choose among, and by which they are counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Kill,
    Freeze,
    PowerCut,
    Partition,
    OneWay,
    PacketLoss,
    FullDisk,
    Corruption,
    FlushRules,
    DeleteBridge,
    /// A node leaves, and joins again in the next round.
    Membership,
    Rollout,
}

impl Kind {
    pub const ALL: [Self; 12] = [
        Self::Kill,
        Self::Freeze,
        Self::PowerCut,
        Self::Partition,
        Self::OneWay,
        Self::PacketLoss,
        Self::FullDisk,
        Self::Corruption,
        Self::FlushRules,
        Self::DeleteBridge,
        Self::Membership,
        Self::Rollout,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::Freeze => "freeze",
            Self::PowerCut => "power-cut",
            Self::Partition => "partition",
            Self::OneWay => "one-way",
            Self::PacketLoss => "packet-loss",
            Self::FullDisk => "full-disk",
            Self::Corruption => "corruption",
            Self::FlushRules => "flush-rules",
            Self::DeleteBridge => "delete-bridge",
            Self::Membership => "membership",
            Self::Rollout => "rollout",
        }
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|kind| kind.name() == text);
        found.ok_or_else(|| format!("choose among {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    Agent,
    Component(Component),
}

/// What happens to an etcd member's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Corruption {
    GarbledDatabase,
    GarbledLog,
    AlteredValue,
    DeletedDirectory,
}

/// A command of the operator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Join(Role),
    Leave,
    Rollout { component: Component, is_bad: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill(Process),
    Freeze {
        process: Process,
        thaws: bool,
    },
    /// `damage` seeds the choice of files that are found empty or cut off afterwards.
    PowerCut {
        damage: Option<u64>,
    },
    Partition,
    Loss(Loss),
    FullDisk,
    Corruption(Corruption),
    FlushRules,
    DeleteBridge,
    Operation(Operation),
}

impl Fault {
    pub fn kind(self) -> Kind {
        match self {
            Self::Kill(_) => Kind::Kill,
            Self::Freeze { .. } => Kind::Freeze,
            Self::PowerCut { .. } => Kind::PowerCut,
            Self::Partition => Kind::Partition,
            Self::Loss(Loss { percent: 100.., .. }) => Kind::OneWay,
            Self::Loss(_) => Kind::PacketLoss,
            Self::FullDisk => Kind::FullDisk,
            Self::Corruption(_) => Kind::Corruption,
            Self::FlushRules => Kind::FlushRules,
            Self::DeleteBridge => Kind::DeleteBridge,
            Self::Operation(Operation::Rollout { .. }) => Kind::Rollout,
            Self::Operation(_) => Kind::Membership,
        }
    }

    /// Whether the schedule also ends it.
    pub fn lasts(self) -> bool {
        matches!(
            self,
            Self::Freeze { thaws: true, .. } | Self::PowerCut { .. } | Self::Partition | Self::Loss(_) | Self::FullDisk
        )
    }

    pub fn needs_power(self) -> bool {
        !matches!(self, Self::Partition | Self::Loss(_))
    }
}

/// One fault on one host. Times count from the start of its round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub host: u8,
    pub fault: Fault,
    pub start: Duration,
    /// The same as `start` for a fault that does not last.
    pub end: Duration,
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Agent => formatter.write_str("agent"),
            Self::Component(component) => component.fmt(formatter),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let side = |host: Option<u8>| host.map_or("all".into(), |host| format!("n{host}"));
        match *self {
            Self::Kill(process) => write!(formatter, "{process} is killed"),
            Self::Freeze { process, .. } => write!(formatter, "{process} is frozen"),
            Self::PowerCut { damage: None } => write!(formatter, "the power is cut"),
            Self::PowerCut { damage: Some(_) } => write!(formatter, "the power is cut, with empty and cut-off files,"),
            Self::Partition => write!(formatter, "it is partitioned"),
            Self::Loss(Loss { from, to, percent }) => {
                write!(formatter, "{percent}% of the packets from {} to {} are lost", side(from), side(to))
            }
            Self::FullDisk => write!(formatter, "the disk is full"),
            Self::Corruption(Corruption::GarbledDatabase) => write!(formatter, "etcd's database is garbled"),
            Self::Corruption(Corruption::GarbledLog) => write!(formatter, "etcd's log is garbled"),
            Self::Corruption(Corruption::AlteredValue) => write!(formatter, "a value in etcd's database is altered"),
            Self::Corruption(Corruption::DeletedDirectory) => write!(formatter, "etcd's directory is deleted"),
            Self::FlushRules => write!(formatter, "nftables' rules are flushed"),
            Self::DeleteBridge => write!(formatter, "{BRIDGE} is deleted"),
            Self::Operation(Operation::Join(role)) => write!(formatter, "it joins as a {role}"),
            Self::Operation(Operation::Leave) => write!(formatter, "it leaves"),
            Self::Operation(Operation::Rollout { component, is_bad }) => {
                write!(formatter, "a {} flag for {component} is applied", if is_bad { "bad" } else { "good" })
            }
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:4.1} s  n{}: {}", self.start.as_secs_f64(), self.host, self.fault)?;
        if self.fault.lasts() {
            write!(formatter, " for {:.1} s", self.end.saturating_sub(self.start).as_secs_f64())?;
        }
        Ok(())
    }
}
