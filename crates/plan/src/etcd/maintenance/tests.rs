//! Three members' maintenance, step by step.

use super::*;

const MB: u64 = 1 << 20;

/// Member 1 leads. What a compaction leaves is `live`.
struct Cluster {
    members: Vec<(Option<Usage>, MaintenanceHistory)>,
    live: u64,
    free: [u64; 3],
    revision: i64,
    has_alarm: bool,
    seconds: u64,
}

impl Cluster {
    fn new(size: u64, in_use: u64, live: u64) -> Self {
        let member = |id| {
            (
                Some(Usage { id, size: size * MB, in_use: in_use * MB, is_leader: id == 1 }),
                MaintenanceHistory::default(),
            )
        };
        let members = [1, 2, 3].map(member).into();
        let has_alarm = size >= 1000;
        Self { members, live: live * MB, free: [9000 * MB; 3], revision: 1, has_alarm, seconds: 0 }
    }

    fn observe(&self, index: usize) -> Option<ObservedUsage> {
        let others = (0..3).filter(|other| *other != index).map(|other| (other as u64 + 1, self.members[other].0));
        Some(ObservedUsage {
            at: Duration::from_secs(self.seconds),
            own: self.members[index].0?,
            others: others.collect(),
            quota: 1000 * MB,
            free: self.free[index],
            revision: self.revision,
            has_quota_alarm: self.has_alarm,
            has_corruption_alarm: false,
        })
    }

    /// The steps taken, each with its member. All observe at the same moment, which is the worst case for taking turns.
    fn run(&mut self, seconds: u64) -> Vec<(u64, MaintenanceStep)> {
        let mut taken = Vec::new();
        for _ in 0..seconds / 5 {
            self.seconds += 5;
            let observations = [0, 1, 2].map(|index| self.observe(index));
            let before = taken.len();
            for ((usage, history), observed) in self.members.iter_mut().zip(observations) {
                let (Some(usage), Some(observed)) = (usage, observed) else { continue };
                let step = next_step(&observed, history);
                match step {
                    MaintenanceStep::Nothing => continue,
                    MaintenanceStep::Defragment => usage.size = usage.in_use,
                    MaintenanceStep::Reclaim { defragments: true } => {
                        (usage.size, usage.in_use) = (self.live, self.live)
                    }
                    MaintenanceStep::Reclaim { defragments: false } => {}
                    MaintenanceStep::LiftAlarm => self.has_alarm = false,
                }
                history.tried(step, &observed);
                taken.push((usage.id, step));
            }
            assert!(taken.len() <= before + 1, "two acted at once: {taken:?}");
        }
        taken
    }

    fn warning(&self, index: usize) -> String {
        warning(Component::Etcd, &self.observe(index).unwrap(), &self.members[index].1).unwrap_or_default()
    }
}

const RECLAIM: MaintenanceStep = MaintenanceStep::Reclaim { defragments: true };

#[test]
fn members_are_defragmented_one_at_a_time_and_the_leader_last() {
    assert_eq!(Cluster::new(400, 100, 100).run(3600), [2, 3, 1].map(|id| (id, MaintenanceStep::Defragment)));
}

#[test]
fn a_small_gain_is_not_worth_a_stall_unless_the_quota_is_near() {
    assert_eq!(Cluster::new(60, 1, 1).run(3600), []);
    assert_eq!(Cluster::new(700, 450, 450).run(3600), []);
    assert_eq!(Cluster::new(850, 600, 600).run(3600).len(), 3);
}

#[test]
fn nobody_is_defragmented_while_a_member_is_away() {
    let mut cluster = Cluster::new(400, 100, 100);
    cluster.members[2].0 = None;
    assert_eq!(cluster.run(3600), []);
}

#[test]
fn a_member_with_no_room_is_left_alone_and_holds_nobody_up_for_ever() {
    let mut cluster = Cluster::new(400, 100, 100);
    cluster.free[1] = 200 * MB;
    assert_eq!(cluster.run(3600), [3, 1].map(|id| (id, MaintenanceStep::Defragment)));
}

#[test]
fn a_full_quota_is_reclaimed_in_turn_and_the_leader_lifts_the_alarm() {
    let mut cluster = Cluster::new(1000, 1000, 100);
    assert_eq!(cluster.run(60), [(2, RECLAIM), (3, RECLAIM), (1, RECLAIM), (1, MaintenanceStep::LiftAlarm)]);
    assert_eq!(cluster.warning(0), "");
}

#[test]
fn a_full_quota_is_reclaimed_with_a_member_down() {
    let mut cluster = Cluster::new(1000, 1000, 100);
    cluster.members[1].0 = None;
    assert_eq!(cluster.run(300), [(3, RECLAIM), (1, RECLAIM), (1, MaintenanceStep::LiftAlarm)]);
}

#[test]
fn live_data_that_fills_the_quota_is_said_and_a_deletion_ends_it() {
    let mut cluster = Cluster::new(1000, 1000, 990);
    assert_eq!(cluster.run(500), [2, 3, 1].map(|id| (id, RECLAIM)));
    assert!(cluster.warning(0).contains("raise --quota-backend-bytes"));
    cluster.live = 500 * MB;
    cluster.revision = 2;
    assert_eq!(cluster.run(60).last(), Some(&(1, MaintenanceStep::LiftAlarm)));
}

#[test]
fn a_full_disk_is_not_defragmented_even_for_the_quota() {
    let mut cluster = Cluster::new(1000, 1000, 100);
    cluster.free[0] = 300 * MB;
    assert_eq!(cluster.run(300).last(), Some(&(1, MaintenanceStep::Reclaim { defragments: false })));
    assert!(cluster.warning(0).contains("no room"));
    cluster.free[0] = 9000 * MB;
    assert_eq!(cluster.run(60), [(1, RECLAIM), (1, MaintenanceStep::LiftAlarm)]);
}
