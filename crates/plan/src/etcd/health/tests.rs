//! The health check, check by check. The member is `a` on n1, and the others are `b` on n2 and `c` on n3.

use evenkeel_api::etcd::local_member::LocalMember;

use super::*;

struct Watch {
    check: Check,
    history: HealthHistory,
    repair: EtcdRepair,
    /// What each voter's hash would be. Absent: it is silent.
    values: Vec<(&'static str, Option<u32>)>,
    rounds: u32,
}

fn answer(id: &str) -> Option<Answer> {
    Some(Answer { id: id.into(), has_leader: true, serves: true, size: 1 << 20, ..Answer::default() })
}

fn listed(ids: &[&str]) -> Option<Vec<Listed>> {
    Some(ids.iter().map(|id| Listed { id: (*id).into(), voter: true }).collect())
}

fn hashes(values: &[(&str, Option<u32>)]) -> Hashes {
    let hash = |value| Hash { revision: 9, value, ..Hash::default() };
    Hashes {
        voters: values.iter().map(|(id, value)| ((*id).into(), value.map(hash))).collect(),
        silent: values.iter().filter(|(_, value)| value.is_none()).map(|(id, _)| (*id).into()).collect(),
    }
}

impl Watch {
    fn healthy() -> Self {
        let other = |(id, node): (&str, &str)| Other {
            node: node.into(),
            id: id.into(),
            answer: answer(id),
            ..Other::default()
        };
        let check = Check {
            local_member: LocalMember::restored("a".into()),
            process: Process { pid: Some(10), ..Process::default() },
            disk: Disk { has_log: true, has_database: true, free: 1 << 40 },
            answer: answer("a"),
            others: [("b", "n2"), ("c", "n3")].map(other).into(),
            listed: listed(&["a", "b", "c"]),
            ..Check::default()
        };
        let values = vec![("a", Some(1)), ("b", Some(1)), ("c", Some(1))];
        let mut watch =
            Self { check, history: HealthHistory::default(), repair: EtcdRepair::default(), values, rounds: 0 };
        assert_eq!(watch.checks(1).condition, Condition::Healthy);
        watch
    }

    fn again(&mut self) -> Finding {
        let is_due = self.history.wants_hashes(&self.check, &self.repair);
        self.check.hashes = is_due.then(|| hashes(&self.values));
        self.rounds += u32::from(is_due);
        let settings = Settings { repair: &self.repair, node: "n1", backup: Some(Path::new("/backups/newest")) };
        judge(&self.check, &mut self.history, &settings)
    }

    fn checks(&mut self, count: u32) -> Finding {
        let each = (0..count).map(|_| {
            self.check.at += self.repair.check_every.0;
            self.again()
        });
        each.collect::<Vec<_>>().pop().unwrap()
    }

    fn crashes(&mut self, count: u32, exit_cause: ExitCause) -> Finding {
        self.check.answer = None;
        let each = (0..count).map(|_| {
            self.check.process =
                Process { pid: None, cpu_ticks: 0, exits: self.check.process.exits + 1, exit_cause: Some(exit_cause) };
            self.checks(1)
        });
        each.collect::<Vec<_>>().pop().unwrap()
    }

    fn lose_quorum(&mut self) {
        self.check.listed = None;
        self.check.others[0].answer = None;
        let answers = self.check.answer.iter_mut().chain(&mut self.check.others[1].answer);
        answers.for_each(|answer| (answer.has_leader, answer.serves) = (false, false));
    }
}

fn verdict(cause: Cause) -> Option<(String, Cause)> {
    Some(("a".into(), cause))
}

fn hint(finding: Finding) -> String {
    finding.advice.unwrap().hint.unwrap()
}

#[test]
fn crashes_on_its_data_are_a_verdict_after_the_set_number_of_checks() {
    let mut watch = Watch::healthy();
    watch.repair.failed_checks = 5;
    assert_eq!(watch.crashes(4, ExitCause::Damaged).condition, Condition::Suspect(Cause::Damaged));
    let finding = watch.crashes(1, ExitCause::Damaged);
    assert_eq!((finding.verdict, finding.stop, finding.advice), (verdict(Cause::Damaged), false, None));

    watch.check.process.pid = Some(11);
    watch.check.answer = answer("a");
    assert_eq!(watch.checks(1).verdict, None, "it has recovered");
}

#[test]
fn one_crash_or_a_slow_start_is_no_verdict() {
    let mut watch = Watch::healthy();
    watch.crashes(1, ExitCause::Damaged);
    assert_eq!(watch.checks(100).verdict, None);
    let mut watch = Watch::healthy();
    watch.crashes(2, ExitCause::Damaged);
    watch.check.process.pid = Some(11);
    assert_eq!(watch.checks(100).verdict, None);
}

#[test]
fn a_member_that_runs_for_a_moment_between_crashes_is_caught() {
    let mut watch = Watch::healthy();
    for pid in 11..13 {
        assert_eq!(watch.crashes(1, ExitCause::Damaged).verdict, None);
        watch.check.process.pid = Some(pid);
        watch.check.answer = answer("a");
        watch.checks(3);
    }
    assert_eq!(watch.crashes(1, ExitCause::Damaged).verdict, verdict(Cause::Damaged));
}

#[test]
fn checks_in_quick_succession_count_once() {
    let mut watch = Watch::healthy();
    watch.check.disk.has_log = false;
    watch.checks(1);
    assert!((0..50).all(|_| watch.again().verdict.is_none()));
    assert_eq!(watch.checks(2).verdict, verdict(Cause::Wiped));
}

#[test]
fn what_a_rebuild_cannot_cure_is_never_a_verdict() {
    for obstacle in [Obstacle::BadFlag, Obstacle::TakenPort, Obstacle::FullDisk, Obstacle::Host, Obstacle::Unknown] {
        let finding = Watch::healthy().crashes(50, ExitCause::Blocked(obstacle));
        assert_eq!((finding.condition, finding.verdict), (Condition::Failing(obstacle), None));
    }
    let mut watch = Watch::healthy();
    watch.check.disk = Disk { has_log: false, has_database: false, free: 4096 };
    let finding = watch.crashes(50, ExitCause::Damaged);
    assert_eq!((finding.condition, finding.is_fit), (Condition::Failing(Obstacle::FullDisk), false));
}

#[test]
fn silence_is_slowness_or_a_hang_and_never_a_verdict() {
    let mut watch = Watch::healthy();
    watch.check.answer = None;
    for _ in 0..50 {
        watch.check.process.cpu_ticks += 1;
        assert_eq!(watch.checks(1).condition, Condition::Slow);
    }
    assert_eq!(watch.checks(50), Finding { condition: Condition::Hung, is_fit: true, ..Finding::default() });
}

#[test]
fn a_member_that_is_cut_off_from_a_working_cluster_needs_nothing() {
    let mut watch = Watch::healthy();
    watch.check.answer = Some(Answer { id: "a".into(), ..Answer::default() });
    let finding = watch.checks(50);
    assert_eq!((finding.condition, finding.verdict, finding.advice), (Condition::CutOff, None, None));
}

#[test]
fn only_a_proven_list_shows_a_removal() {
    let mut watch = Watch::healthy();
    watch.check.listed = None;
    assert_eq!(watch.crashes(50, ExitCause::Removed).verdict, None);
    watch.check.listed = listed(&["b", "c"]);
    assert_eq!(watch.checks(2).verdict, None);
    assert_eq!(watch.checks(1).verdict, verdict(Cause::Removed));
}

#[test]
fn the_directory_of_an_earlier_member_is_no_data_of_this_one() {
    assert_eq!(Watch::healthy().crashes(3, ExitCause::Removed).verdict, verdict(Cause::Wiped));
    let mut watch = Watch::healthy();
    watch.check.answer = answer("old");
    assert_eq!(watch.checks(3).verdict, verdict(Cause::Wiped));
}

#[test]
fn a_learner_that_cannot_start_under_its_member_id_gets_another() {
    let mut watch = Watch::healthy();
    watch.check.local_member.permission = Permission::Learning;
    assert_eq!(watch.crashes(9, ExitCause::Blocked(Obstacle::NoPeer)).verdict, None);
    assert_eq!(watch.crashes(3, ExitCause::StaleInitialCluster).verdict, verdict(Cause::StaleInitialCluster));
    watch.check.local_member.member = Some("d".into());
    watch.check.listed = listed(&["b", "c", "d"]);
    assert_eq!(watch.checks(9).condition, Condition::Starting, "its forerunner's exits are not its own");
}

#[test]
fn an_outvoted_member_is_stopped_until_it_is_replaced() {
    let mut watch = Watch::healthy();
    watch.values[0].1 = Some(2);
    assert_eq!(watch.checks(4).condition, Condition::Suspect(Cause::Diverged));
    assert_eq!(watch.checks(1).verdict, verdict(Cause::Diverged));
    watch.check.process.pid = None;
    watch.check.answer = None;
    assert!(watch.checks(50).stop);
    watch.check.local_member = LocalMember::default();
    assert_eq!(watch.checks(1), Finding { condition: Condition::Vacant, is_fit: true, ..Finding::default() });
}

#[test]
fn without_a_majority_of_all_voters_nobody_is_outvoted() {
    for values in [[Some(1), Some(2), Some(3)], [Some(1), Some(2), None]] {
        let mut watch = Watch::healthy();
        watch.values = ["a", "b", "c"].into_iter().zip(values).collect();
        let finding = watch.checks(50);
        assert_eq!((finding.condition, &finding.verdict, finding.stop), (Condition::Disputed, &None, false));
        assert!(hint(finding).contains("`evenkeel etcd restore /backups/newest`"));
    }
}

#[test]
fn a_copy_of_the_leader_does_not_settle_a_dispute() {
    let mut watch = Watch::healthy();
    watch.values = vec![("a", Some(1)), ("b", Some(2)), ("c", None)];
    watch.checks(3);
    watch.values[2] = ("d", Some(2));
    assert_eq!(watch.checks(50).condition, Condition::Disputed);
}

#[test]
fn most_of_those_who_were_there_settle_a_dispute_after_a_join_too() {
    let mut watch = Watch::healthy();
    watch.values = vec![("a", Some(1)), ("b", Some(2)), ("c", None)];
    watch.checks(3);
    watch.values = vec![("a", Some(1)), ("b", Some(2)), ("c", Some(2)), ("d", Some(2))];
    assert_eq!(watch.checks(50).condition, Condition::Broken(Cause::Diverged));
}

#[test]
fn hashes_at_another_revision_compaction_or_version_show_nothing() {
    let changes: [fn(&mut Hash); 3] = [|own| own.revision += 1, |own| own.compacted += 1, |own| own.version.push('1')];
    for change in changes {
        let Watch { mut check, mut history, repair, .. } = Watch::healthy();
        let round = check.hashes.insert(hashes(&[("a", Some(2)), ("b", Some(1)), ("c", Some(1))]));
        change(round.voters.get_mut("a").unwrap().as_mut().unwrap());
        let settings = Settings { repair: &repair, node: "n1", backup: None };
        assert!((0..9).all(|_| judge(&check, &mut history, &settings).condition == Condition::Healthy));
    }
}

#[test]
fn a_gigabyte_is_hashed_a_few_times_an_hour_and_at_once_after_a_restart() {
    let mut watch = Watch::healthy();
    watch.check.answer.as_mut().unwrap().size = 1 << 30;
    watch.checks(1800);
    assert_eq!(watch.rounds, 6);
    watch.check.process.pid = Some(11);
    watch.checks(2);
    assert_eq!(watch.rounds, 7);
}

#[test]
fn an_alarm_is_lifted_once_no_running_voter_differs_from_a_majority() {
    let mut check = Watch::healthy().check;
    check.answer.as_mut().unwrap().has_corruption_alarm = true;
    let mut lifts = |values: [Option<u32>; 3]| {
        check.hashes = Some(hashes(&Vec::from_iter(["a", "b", "c"].into_iter().zip(values))));
        may_lift_alarm(&check)
    };
    assert!(lifts([Some(1), Some(1), Some(1)]) && lifts([Some(1), None, Some(1)]));
    assert!(!lifts([Some(1), Some(2), Some(1)]) && !lifts([Some(1), Some(2), None]) && !lifts([Some(1), None, None]));
}

#[test]
fn with_two_of_three_broken_each_node_names_the_survivor() {
    let mut broken = Watch::healthy();
    broken.lose_quorum();
    assert!(hint(broken.crashes(3, ExitCause::Damaged)).ends_with("run `evenkeel etcd recover` on n3"));
    broken.check.others[1].answer = None;
    assert!(hint(broken.checks(1)).ends_with("run `evenkeel etcd restore /backups/newest`"));

    let mut survivor = Watch::healthy();
    survivor.lose_quorum();
    survivor.check.others[1].answer = None;
    assert_eq!(survivor.checks(2).advice, None, "it may be an election");
    let expected = "bring etcd on n2 and n3 back; if that cannot be done, run `evenkeel etcd recover` on n1";
    assert_eq!(hint(survivor.checks(1)), expected);
}

#[test]
fn a_survivor_that_was_restarted_names_itself_once_the_silence_has_lasted() {
    let mut watch = Watch::healthy();
    watch.lose_quorum();
    watch.check.process.pid = Some(11);
    watch.check.answer = None;
    watch.check.others[1].answer = None;
    assert_eq!(watch.checks(15).advice, None);
    assert!(hint(watch.checks(1)).ends_with("run `evenkeel etcd recover` on n1"));
}

#[test]
fn the_only_member_is_never_stopped_and_its_newest_backup_is_named() {
    let mut watch = Watch::healthy();
    watch.check.others.clear();
    watch.check.disk.has_log = false;
    let finding = watch.checks(3);
    assert!(!finding.stop && hint(finding).contains("put its data directory back"));
    assert!(hint(watch.crashes(3, ExitCause::Damaged)).contains("`evenkeel etcd restore /backups/newest`"));
}

#[test]
fn maintenance_and_a_setting_hold_back_every_verdict() {
    let mut watch = Watch::healthy();
    watch.check.paused = true;
    let finding = watch.crashes(50, ExitCause::Damaged);
    assert_eq!((finding.condition, finding.is_fit), (Condition::Stopped, false));

    let mut watch = Watch::healthy();
    watch.repair.rebuild = false;
    watch.values[0].1 = Some(2);
    let finding = watch.checks(50);
    assert_eq!((finding.condition, finding.verdict, finding.stop), (Condition::Broken(Cause::Diverged), None, false));
}
