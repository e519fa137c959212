//! What keeps a large membership cheap: reading only what has changed, and waking only whom it concerns.

use std::time::Duration;

use super::*;
use crate::membership::departure::NodeAction;
use evenkeel_api::{
    membership::Maintenance,
    node_api::Heartbeat,
    record::{
        PREFIX,
        news::{self, News},
    },
    rollout::Renewal,
};

type Edit = fn(&mut Membership);

fn id(number: u8) -> String {
    format!("{number:032x}")
}

fn add(membership: &mut Membership, number: u8, role: Role) {
    membership.members.insert(id(number), member(number, role, Phase::Member));
}

fn maintain(membership: &mut Membership, number: u8) {
    membership.members.get_mut(&id(number)).unwrap().maintenance = Maintenance::On;
}

fn remove(membership: &mut Membership, number: u8) {
    membership.members.get_mut(&id(number)).unwrap().phase = Phase::Expelled;
    assert!(NodeAction::ShutOut.finish(&id(number), membership, Duration::ZERO, 0));
}

fn give_turn(membership: &mut Membership, number: u8) {
    membership.changes.renewal = Some(Renewal { node: id(number), since: 0 });
}

impl Store {
    /// The controllers 1 and 2, and the workers 3 and 4.
    fn of_four() -> Self {
        let mut store = Self::bootstrapped();
        store.edit(|membership| add(membership, 2, Role::Controller));
        store.edit(|membership| [3, 4].into_iter().for_each(|number| add(membership, number, Role::Worker)));
        store.edit(|membership| membership.marks.entry(id(3)).or_default().labels.extend(["a".into()]));
        store
    }

    fn edit(&mut self, edit: Edit) {
        let (found, before) = self.read();
        let mut after = before.clone();
        edit(&mut after);
        assert!(self.commit(membership::change(&found, &before, &after).unwrap()));
    }

    fn select(&self, is_wanted: impl Fn(&str, &Entry) -> bool) -> Entries {
        self.entries.clone().into_iter().filter(|(key, entry)| is_wanted(key, entry)).collect()
    }

    fn read(&self) -> (Entries, Membership) {
        let found = self.select(|key, _| membership::KEYS.contains(&key) || key == CLUSTER);
        (found.clone(), membership::read(&found).unwrap())
    }

    fn update(&self, earlier: &Entries) -> Option<Entries> {
        let written =
            self.select(|key, it| membership::KEYS.contains(&key) && it.revision > membership::revision(earlier));
        let count = self.select(|key, _| membership::KEYS.contains(&key)).len();
        membership::apply_changes(earlier, written, count, &self.select(|key, _| key == CLUSTER))
    }
}

#[test]
fn reading_only_what_has_changed_gives_the_same_membership_or_none() {
    let edits: [(Edit, bool); 5] = [
        (|membership| add(membership, 5, Role::Worker), true),
        (|membership| maintain(membership, 4), true),
        (|membership| give_turn(membership, 3), true),
        // As many keys come as go.
        (|membership| remove(membership, 4), false),
        (|membership| membership.generation += 1, false),
    ];
    let mut store = Store::of_four();
    for (edit, is_enough) in edits {
        let (earlier, before) = store.read();
        assert_eq!(store.update(&earlier), None, "the guard has not moved on");
        store.edit(edit);
        let (found, after) = store.read();
        assert_eq!(store.update(&earlier), is_enough.then(|| found.clone()));
        assert_eq!(membership::read_again(&found, Some((&earlier, &before))).unwrap(), after);
    }
}

#[test]
fn an_entry_that_is_damaged_in_place_is_not_taken_from_an_earlier_reading() {
    let (earlier, before) = Store::of_four().read();
    let mut found = earlier.clone();
    found.get_mut(&format!("{PREFIX}nodes/{}", id(3))).unwrap().value.pop();
    assert!(matches!(membership::read_again(&found, Some((&earlier, &before))), Err(Error::Unreadable { .. })));
}

#[test]
fn a_worker_is_woken_for_its_own_view_and_not_for_another_worker() {
    // With whether it ends a wait, and whether it is told of at once if it came between two waits.
    let edits: [(Edit, [bool; 2]); 11] = [
        (|membership| add(membership, 5, Role::Worker), [false, false]),
        (|membership| maintain(membership, 4), [false, false]),
        (|membership| remove(membership, 4), [false, false]),
        (|membership| give_turn(membership, 4), [false, true]),
        (|membership| give_turn(membership, 3), [true, true]),
        (|membership| maintain(membership, 3), [true, true]),
        (|membership| remove(membership, 3), [true, true]),
        (|membership| add(membership, 5, Role::Controller), [true, true]),
        (|membership| remove(membership, 2), [true, true]),
        (|membership| membership.generation += 1, [true, true]),
        (|membership| membership.changes.attempt += 1, [true, true]),
    ];
    for (index, (edit, expected)) in edits.into_iter().enumerate() {
        let mut store = Store::of_four();
        let (_, before) = store.read();
        let told = before.view_of(&before.members[&id(3)]);
        store.edit(edit);
        let (found, after) = store.read();
        let news = News::of(&found, &after);
        let has_reached = |heard| news.has_reached(&told.me, heard, &found, &after);
        assert_eq!([news.outdates(&told, &after), !has_reached(told.revision)], expected, "edit {index}");
        assert!(has_reached(after.revision) && !has_reached(after.revision + 1));
    }
}

#[test]
fn a_controller_and_a_refused_worker_learn_of_every_change() {
    let [controller, worker] = [Role::Controller, Role::Worker].map(|role| member(2, role, Phase::Member));
    let whole = Heartbeat { profile: Some(worker.profile.clone()), ..Heartbeat::default() };
    assert!(news::follows_all(&controller, &whole) && news::follows_all(&worker, &Heartbeat::default()));
    assert!(!news::follows_all(&worker, &whole));
}
