//! What keeps a large roster cheap: reading only what has changed, and waking only whom it concerns.

use std::time::Duration;

use super::*;
use crate::{
    departure::Chore,
    node_api::Sync,
    record::news::{self, News},
    renewal::Renewal,
    roster::Maintenance,
};

type Edit = fn(&mut Roster);

fn id(number: u8) -> String {
    format!("{number:032x}")
}

fn add(roster: &mut Roster, number: u8, role: Role) {
    roster.members.insert(id(number), member(number, role, Phase::Member));
}

fn maintain(roster: &mut Roster, number: u8) {
    roster.members.get_mut(&id(number)).unwrap().maintenance = Maintenance::On;
}

fn remove(roster: &mut Roster, number: u8) {
    roster.members.get_mut(&id(number)).unwrap().phase = Phase::Expelled;
    assert!(Chore::ShutOut.finish(&id(number), roster, Duration::ZERO, 0));
}

fn give_turn(roster: &mut Roster, number: u8) {
    roster.changes.renewal = Some(Renewal { node: id(number), since: 0 });
}

impl Store {
    /// The controllers 1 and 2, and the workers 3 and 4.
    fn of_four() -> Self {
        let mut store = Self::founded();
        store.edit(|roster| add(roster, 2, Role::Controller));
        store.edit(|roster| [3, 4].into_iter().for_each(|number| add(roster, number, Role::Worker)));
        store.edit(|roster| roster.marks.entry(id(3)).or_default().labels.extend(["a".into()]));
        store
    }

    fn edit(&mut self, edit: Edit) {
        let (found, before) = self.read();
        let mut after = before.clone();
        edit(&mut after);
        assert!(self.commit(roster::change(&found, &before, &after).unwrap()));
    }

    fn select(&self, is_wanted: impl Fn(&str, &Entry) -> bool) -> Entries {
        self.entries.clone().into_iter().filter(|(key, entry)| is_wanted(key, entry)).collect()
    }

    fn read(&self) -> (Entries, Roster) {
        let found = self.select(|key, _| roster::KEYS.contains(&key) || key == CLUSTER);
        (found.clone(), roster::read(&found).unwrap())
    }

    fn update(&self, earlier: &Entries) -> Option<Entries> {
        let written = self.select(|key, it| roster::KEYS.contains(&key) && it.revision > roster::revision(earlier));
        let count = self.select(|key, _| roster::KEYS.contains(&key)).len();
        roster::brought_up_to_date(earlier, written, count, &self.select(|key, _| key == CLUSTER))
    }
}

#[test]
fn reading_only_what_has_changed_gives_the_same_roster_or_none() {
    let edits: [(Edit, bool); 5] = [
        (|roster| add(roster, 5, Role::Worker), true),
        (|roster| maintain(roster, 4), true),
        (|roster| give_turn(roster, 3), true),
        // As many keys come as go.
        (|roster| remove(roster, 4), false),
        (|roster| roster.generation += 1, false),
    ];
    let mut store = Store::of_four();
    for (edit, is_enough) in edits {
        let (earlier, before) = store.read();
        assert_eq!(store.update(&earlier), None, "the guard has not moved on");
        store.edit(edit);
        let (found, after) = store.read();
        assert_eq!(store.update(&earlier), is_enough.then(|| found.clone()));
        assert_eq!(roster::read_again(&found, Some((&earlier, &before))).unwrap(), after);
    }
}

#[test]
fn an_entry_that_is_damaged_in_place_is_not_taken_from_an_earlier_reading() {
    let (earlier, before) = Store::of_four().read();
    let mut found = earlier.clone();
    found.get_mut(&format!("{PREFIX}nodes/{}", id(3))).unwrap().value.pop();
    assert!(matches!(roster::read_again(&found, Some((&earlier, &before))), Err(Error::Unreadable { .. })));
}

#[test]
fn a_worker_is_woken_for_its_own_share_and_not_for_another_worker() {
    // With whether it ends a wait, and whether it is told of at once if it came between two waits.
    let edits: [(Edit, [bool; 2]); 11] = [
        (|roster| add(roster, 5, Role::Worker), [false, false]),
        (|roster| maintain(roster, 4), [false, false]),
        (|roster| remove(roster, 4), [false, false]),
        (|roster| give_turn(roster, 4), [false, true]),
        (|roster| give_turn(roster, 3), [true, true]),
        (|roster| maintain(roster, 3), [true, true]),
        (|roster| remove(roster, 3), [true, true]),
        (|roster| add(roster, 5, Role::Controller), [true, true]),
        (|roster| remove(roster, 2), [true, true]),
        (|roster| roster.generation += 1, [true, true]),
        (|roster| roster.changes.attempt += 1, [true, true]),
    ];
    for (index, (edit, expected)) in edits.into_iter().enumerate() {
        let mut store = Store::of_four();
        let (_, before) = store.read();
        let told = before.share_of(&before.members[&id(3)]);
        store.edit(edit);
        let (found, after) = store.read();
        let news = News::of(&found, &after);
        let has_reached = |heard| news.has_reached(&told.me, heard, &found, &after);
        assert_eq!([news.outdates(&told, &after), !has_reached(told.revision)], expected, "edit {index}");
        assert!(has_reached(after.revision) && !has_reached(after.revision + 1));
    }
}

#[test]
fn a_controller_and_a_refused_worker_hear_of_every_change() {
    let [controller, worker] = [Role::Controller, Role::Worker].map(|role| member(2, role, Phase::Member));
    let whole = Sync { profile: Some(worker.profile.clone()), ..Sync::default() };
    assert!(news::follows_all(&controller, &whole) && news::follows_all(&worker, &Sync::default()));
    assert!(!news::follows_all(&worker, &whole));
}
