//! The cluster record, filled with this crate's example nodes.

mod large;

use evenkeel_api::{
    membership::{Membership, Phase, Role},
    record::{
        Entries, Entry, Error, Publication, Write,
        generations::{CLUSTER, GENERATIONS, Head, KEPT_GENERATIONS, Spec},
        membership, update,
    },
};
use evenkeel_config::Node;
use evenkeel_pki::Secrets;

use crate::{membership::admission::tests::member, rollout::generation::tests::running};

/// etcd, as far as the record uses it.
struct Store {
    entries: Entries,
    revision: i64,
    secrets: Secrets,
}

impl Store {
    fn bootstrapped() -> Self {
        let mut store = Self { entries: Entries::new(), revision: 0, secrets: Secrets::generate(0).unwrap() };
        assert_eq!(store.publish(&first_controller()).unwrap(), 4);
        store
    }

    fn commit(&mut self, writes: Vec<Write>) -> bool {
        let revision_of = |key| self.entries.get(key).map_or(0, |entry: &Entry| entry.revision);
        if writes.iter().any(|write| revision_of(&write.key) != write.seen_revision) {
            return false;
        }
        self.revision += 1;
        for Write { key, value, .. } in writes {
            match value {
                Some(value) => self.entries.insert(key, Entry { value, revision: self.revision }),
                None => self.entries.remove(&key),
            };
        }
        true
    }

    fn publish(&mut self, publication: &Publication) -> Result<usize, Error> {
        let writes = update(&self.entries, publication, &self.secrets)?;
        assert!(self.commit(writes.clone()));
        Ok(writes.len())
    }

    fn membership(&self) -> Result<Membership, Error> {
        let read = self.entries.range(membership::KEYS.start.to_owned()..membership::KEYS.end.to_owned());
        let read: Entries = read.map(|(key, entry)| (key.clone(), entry.clone())).collect();
        assert!(read.keys().all(|key| !key.starts_with(GENERATIONS)));
        membership::read(&read)
    }

    fn writes_to(&self, change: impl FnOnce(&mut Membership)) -> Vec<Write> {
        let before = self.membership().unwrap();
        let mut after = self.membership().unwrap();
        change(&mut after);
        membership::change(&self.entries, &before, &after).unwrap()
    }

    fn writes_to_add(&self, number: u8) -> Vec<Write> {
        let joiner = member(number, Role::Controller, Phase::Admitted);
        self.writes_to(|membership| drop(membership.members.insert(joiner.id.clone(), joiner)))
    }
}

fn first_controller() -> Publication {
    let me = member(1, Role::Controller, Phase::Member);
    let generation = running().generations.desired;
    let last_good = Some(generation.clone());
    Publication { cluster_id: "c".into(), me, generation, last_good, publishes: true }
}

fn changed() -> Publication {
    let mut changed = first_controller();
    changed.generation.number += 1;
    changed
}

#[test]
fn the_record_is_written_once_and_shows_no_config() {
    let mut store = Store::bootstrapped();
    assert_eq!((store.publish(&first_controller()).unwrap(), store.writes_to(|_| ())), (0, Vec::new()));
    assert!(store.entries.values().all(|entry| !String::from_utf8_lossy(&entry.value).contains("cluster.local")));
    assert_eq!(Vec::from_iter(store.membership().unwrap().members.into_values()), [first_controller().me]);
    let stranger = Publication { cluster_id: "other".into(), ..first_controller() };
    assert!(matches!(store.publish(&stranger), Err(Error::OtherCluster { .. })));
}

#[test]
fn old_generations_go_but_never_the_last_good_one() {
    let mut store = Store::bootstrapped();
    let mut publication = first_controller();
    for number in (1..=30).chain([30]) {
        publication.generation.number = number;
        store.publish(&publication).unwrap();
    }
    assert_eq!(store.entries.keys().filter(|key| key.starts_with(GENERATIONS)).count(), KEPT_GENERATIONS + 1);
    assert!(store.entries.contains_key("/evenkeel/generations/0000000001-0000000001"));
}

#[test]
fn of_two_changes_to_the_same_membership_only_the_first_takes_effect() {
    let mut store = Store::bootstrapped();
    let first = store.writes_to_add(2);
    let second = store.writes_to_add(3);
    let generation = update(&store.entries, &changed(), &store.secrets).unwrap();
    assert_eq!([first, second, generation].map(|writes| store.commit(writes)), [true, false, false]);
    assert_eq!(store.membership().unwrap().revision, store.revision);

    let mut store = Store::bootstrapped();
    let join = store.writes_to_add(2);
    store.publish(&changed()).unwrap();
    assert!(!store.commit(join));
}

#[test]
fn only_the_one_member_publishes_and_a_removed_first_controller_does_not_return() {
    let mut store = Store::bootstrapped();
    assert_eq!(store.publish(&Publication { publishes: false, ..changed() }).unwrap(), 0);
    assert!(store.commit(store.writes_to_add(2)));
    assert_eq!(store.publish(&changed()).unwrap(), 0);
    assert!(store.commit(store.writes_to(|membership| drop(membership.members.remove(&first_controller().me.id)))));
    assert_eq!(store.publish(&changed()).unwrap(), 0);
    store.entries.remove(CLUSTER);
    assert!(matches!(store.publish(&changed()), Err(Error::Missing(_))));
    store.entries.clear();
    assert!(matches!(store.membership(), Err(Error::Missing(_))));
}

#[test]
fn the_first_controllers_document_is_published_under_its_name() {
    let mut store = Store::bootstrapped();
    let mut publication = changed();
    publication.generation.config.nodes = vec![Node::default()];
    publication.generation.document = Some(0);
    publication.last_good = Some(publication.generation.clone());
    assert_eq!([store.publish(&publication).unwrap(), store.publish(&publication).unwrap()], [3, 0]);
    let key = Head::read(&store.entries, "c").unwrap().last_good_key().unwrap();
    assert_eq!(Spec::read(&store.entries, &key, &store.secrets).unwrap().config.nodes[0].name.as_deref(), Some("n1"));
}

#[test]
fn marks_are_stored_with_their_member_and_go_with_it() {
    let mut store = Store::bootstrapped();
    let id = first_controller().me.id;
    let marks = evenkeel_api::node_object::Marks { labels: ["zone".into()].into(), ..Default::default() };
    assert!(store.commit(store.writes_to(|membership| drop(membership.marks.insert(id.clone(), marks.clone())))));
    assert_eq!(store.membership().unwrap().marks_of(&id), marks);
    assert!(store.commit(store.writes_to(|membership| membership.members.clear())));
    assert!(store.membership().unwrap().marks.is_empty());
}

#[test]
fn an_entry_that_cannot_be_read_is_never_taken_for_absent() {
    let mut store = Store::bootstrapped();
    let own = format!("/evenkeel/nodes/{}", first_controller().me.id);
    for key in [CLUSTER, &own, "/evenkeel/removed/x", "/evenkeel/tokens/x", membership::GUARD] {
        for value in ["", "{", "{}", r#"{"format":0}"#, r#"{"format":2}"#] {
            let sound = store.entries.clone();
            store.entries.insert(key.into(), Entry { value: value.into(), revision: 1 });
            let error = store.publish(&changed()).unwrap_err();
            assert!(error.to_string().starts_with(key), "{error}");
            assert_eq!(matches!(error, Error::Newer { .. }), value.contains('2'));
            assert_eq!(store.membership().is_err(), key != CLUSTER);
            store.entries = sound;
        }
    }
    store.entries.insert("/evenkeel/steward/holder".into(), Entry { value: "n1".into(), revision: 1 });
    assert!(store.membership().is_ok());
    store.entries.insert("/evenkeel/nodes/copy".into(), store.entries[&own].clone());
    assert!(store.membership().is_err());
}

#[test]
fn a_bootstrapped_datastore_is_stored_with_the_membership() {
    let mut store = Store::bootstrapped();
    let before = store.membership().unwrap();
    let mut after = before.clone();
    after.bootstrapped.insert("events".into(), evenkeel_api::membership::Bootstrapped { by: "n1".into(), at: 7 });
    assert!(store.commit(membership::change(&store.entries, &before, &after).unwrap()));
    assert_eq!(store.membership().unwrap().bootstrapped, after.bootstrapped);
}
