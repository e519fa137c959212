//! One seed, one history: a cluster is built, struck by faults, and left to repair.

use evenkeel_config::Config;
use fastrand::Rng;

use crate::{
    faults::Event::{self, *},
    harm::{Harm, Safeguard},
    hosts::{self, HOSTS, Seconds},
    world::{World, note},
};

const TICK: Seconds = 2;
/// Longer than the longest pause between rebuilds, and a learner's longest timeout.
const REPAIRS_WITHIN: Seconds = 3600;
/// How long a cluster without a quorum is watched, to see that nothing is touched.
const VIGIL: Seconds = 30;

/// A few kinds of fault that come often meet each other more than all kinds that come seldom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Theme {
    Anything,
    Joins,
    Leaves,
    Corruption,
    Divergence,
    Partitions,
    Auxiliaries,
    Datastore,
    Operator,
    BadDisk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Converged,
    /// The faults themselves took the quorum.
    QuorumDestroyed,
    /// The faults destroyed a quorum, a step that was under way made a new one, and the cluster does not build on it.
    LeftToTheOperator,
    Harmed(Harm),
}

pub struct History {
    pub end: End,
    pub rebuilds: u32,
    pub retirements: u32,
    pub trace: Vec<String>,
}

const EVERY_EVENT: &[Event] = &[
    Join,
    Leave,
    Remove,
    Stay,
    Maintenance,
    RebuildsOff,
    RemoveByHand,
    KillAgent,
    MuteAgent,
    KillEtcd,
    Freeze,
    PowerCut,
    Destroy,
    GarbleDatabase,
    GarbleLog,
    AlterValue,
    Wipe,
    WipeUnderProcess,
    FullDisk,
    TakenPort,
    Isolate,
    CutOneLink,
    StaleReads,
];

impl Theme {
    pub fn of(seed: u64) -> Self {
        use Theme::*;
        // Its histories are by far the longest.
        if seed % 100 == 99 {
            return BadDisk;
        }
        [
            Anything,
            Joins,
            Leaves,
            Corruption,
            Partitions,
            Auxiliaries,
            Datastore,
            Operator,
            Divergence,
            Anything,
            Anything,
        ][seed as usize % 11]
    }

    fn events(self) -> &'static [Event] {
        match self {
            Self::Anything => EVERY_EVENT,
            Self::Joins => &[Join, Join, Join, KillEtcd, Freeze, PowerCut, Isolate, Wipe, GarbleLog, Remove],
            Self::Leaves => {
                &[Leave, Remove, Remove, Remove, Join, Freeze, Freeze, TakenPort, Isolate, WipeUnderProcess, Destroy]
            }
            Self::Corruption => {
                &[GarbleDatabase, GarbleLog, AlterValue, AlterValue, Wipe, WipeUnderProcess, KillAgent, Freeze, Join]
            }
            Self::Divergence => &[AlterValue, AlterValue, Join, Join, KillAgent, KillAgent, Wipe, Isolate],
            Self::Partitions => &[Isolate, CutOneLink, StaleReads, FullDisk, RemoveByHand, Wipe, Join],
            Self::Auxiliaries => &[Join, Join, MuteAgent, Freeze, TakenPort, Wipe, PowerCut, Leave],
            Self::Datastore => &[Join, Join, Wipe, GarbleDatabase, RemoveByHand, PowerCut, Leave],
            Self::Operator => &[Maintenance, RebuildsOff, RemoveByHand, RemoveByHand, Wipe, Remove, Leave, Stay],
            Self::BadDisk => &[BadDisk],
        }
    }

    /// How many controllers there are before the first fault.
    fn controllers(self, rng: &mut Rng) -> usize {
        match self {
            Self::Joins | Self::Datastore => rng.usize(1..=2),
            Self::Auxiliaries => 2,
            Self::Divergence => rng.usize(2..=3),
            Self::BadDisk => 3,
            _ => [1, 2, 3, 3, 3, 3, 4, 5][rng.usize(..8)],
        }
    }
}

pub fn run(seed: u64, left_out: Option<Safeguard>, is_traced: bool) -> History {
    let mut rng = Rng::with_seed(seed);
    let theme = Theme::of(seed);
    let mut config = Config::default();
    let etcd = &mut config.cluster.etcd;
    etcd.auxiliaries_until = (theme == Theme::Auxiliaries || rng.u8(..8) == 0).then(|| [2, 3, 3, 3][rng.usize(..4)]);
    if theme == Theme::Datastore || rng.u8(..6) == 0 {
        etcd.datastores.insert("events".parse().unwrap(), Default::default());
    }
    let is_strict = rng.u8(..4) > 0;
    let mut world = World::new(rng, config, is_strict, left_out);
    world.trace = is_traced.then(Vec::new);
    note!(world, "{theme:?}; {:?}; etcd's strict check: {is_strict}", world.policy);
    let end = live(&mut world, theme).unwrap_or_else(End::Harmed);
    for host in 0..HOSTS {
        note!(world, "in the end {} is {}", hosts::name(host), world.describe(host));
    }
    for cluster in 0..world.etcds.len() {
        note!(world, "{} lists {:x?}", world.etcds[cluster].cluster, world.etcds[cluster].list);
    }
    note!(world, "the leader's last reasons for waiting were {:?}", world.checker.waits);
    let rebuilds = world.checker.rebuilds;
    let retirements = world.checker.retirements;
    History { end, rebuilds, retirements, trace: world.trace.unwrap_or_default() }
}

fn live(world: &mut World, theme: Theme) -> Result<End, Harm> {
    world.bootstrap()?;
    (0..2).try_for_each(|_| world.tick(TICK))?;
    for host in 1..theme.controllers(&mut world.rng) {
        world.join(host)?;
    }
    // Some storms meet a cluster that is still being built.
    if theme == Theme::BadDisk || world.rng.u8(..4) > 0 {
        repair(world)?;
    }
    let rng = &mut world.rng;
    let left = if theme == Theme::BadDisk { 1 } else { rng.u32(1..=8) };
    let rate = [15, 30, 60][rng.usize(..3)];
    let mishaps = if theme == Theme::BadDisk { 0 } else { [0, 3, 12][rng.usize(..3)] };
    let faults = &mut world.faults;
    faults.events = theme.events();
    faults.left = left;
    faults.rate = rate;
    faults.mishaps = mishaps;
    if theme == Theme::Auxiliaries {
        world.strike(Join, 2)?;
    }
    // Mishaps go on for a while, so that they meet the repairs too.
    let mut aftermath = world.rng.u32(..12);
    while world.faults.left > 0 || aftermath > 0 {
        aftermath -= u32::from(world.faults.left == 0);
        world.perhaps_strike()?;
        world.tick(TICK)?;
    }
    world.faults.mishaps = 0;
    while !world.faults.is_calm() {
        world.tick(TICK)?;
    }
    note!(world, "the faults have stopped");
    repair(world)
}

fn repair(world: &mut World) -> Result<End, Harm> {
    let deadline = world.hosts.now + REPAIRS_WITHIN;
    let mut quiet_ticks = 0;
    let mut lost_at = None;
    let mut is_ours_to_keep = false;
    while !world.has_converged() {
        if world.quorums_survive() {
            lost_at = None;
            is_ours_to_keep = is_ours_to_keep || world.hides_nothing();
        } else if is_ours_to_keep {
            return Err(Harm::QuorumLost);
        } else if world.hosts.now >= *lost_at.get_or_insert(world.hosts.now) + VIGIL {
            return Ok(End::QuorumDestroyed);
        }
        if world.hosts.now > deadline {
            return if world.checker.faults_took_a_quorum {
                Ok(End::LeftToTheOperator)
            } else {
                Err(Harm::NoConvergence)
            };
        }
        let events = world.events;
        world.tidy_up()?;
        world.tick(TICK << (quiet_ticks / 4).min(4))?;
        quiet_ticks = if world.events == events { quiet_ticks + 1 } else { 0 };
    }
    Ok(End::Converged)
}
