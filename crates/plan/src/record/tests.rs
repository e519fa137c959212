mod large;

use evenkeel_config::Node;

use super::{
    generations::{GENERATIONS, KEPT_GENERATIONS, Spec},
    *,
};
use crate::{
    admission::tests::member,
    node_state::tests::running,
    roster::{Phase, Role, Roster},
};

/// etcd, as far as the record uses it.
struct Store {
    entries: Entries,
    revision: i64,
    secrets: Secrets,
}

impl Store {
    fn founded() -> Self {
        let mut store = Self { entries: Entries::new(), revision: 0, secrets: Secrets::generate(0).unwrap() };
        assert_eq!(store.publish(&founder()).unwrap(), 4);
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

    fn roster(&self) -> Result<Roster, Error> {
        let read = self.entries.range(roster::KEYS.start.to_owned()..roster::KEYS.end.to_owned());
        let read: Entries = read.map(|(key, entry)| (key.clone(), entry.clone())).collect();
        assert!(read.keys().all(|key| !key.starts_with(GENERATIONS)));
        roster::read(&read)
    }

    fn writes_to(&self, change: impl FnOnce(&mut Roster)) -> Vec<Write> {
        let (before, mut after) = (self.roster().unwrap(), self.roster().unwrap());
        change(&mut after);
        roster::change(&self.entries, &before, &after).unwrap()
    }

    fn writes_to_add(&self, number: u8) -> Vec<Write> {
        let joiner = member(number, Role::Controller, Phase::Admitted);
        self.writes_to(|roster| drop(roster.members.insert(joiner.id.clone(), joiner)))
    }
}

fn founder() -> Publication {
    let (me, generation) = (member(1, Role::Controller, Phase::Member), running().desired);
    let last_good = Some(generation.clone());
    Publication { cluster_id: "c".into(), me, generation, last_good, publishes: true }
}

fn changed() -> Publication {
    let mut changed = founder();
    changed.generation.number += 1;
    changed
}

#[test]
fn the_record_is_written_once_and_shows_no_config() {
    let mut store = Store::founded();
    assert_eq!((store.publish(&founder()).unwrap(), store.writes_to(|_| ())), (0, Vec::new()));
    assert!(store.entries.values().all(|entry| !String::from_utf8_lossy(&entry.value).contains("cluster.local")));
    assert_eq!(Vec::from_iter(store.roster().unwrap().members.into_values()), [founder().me]);
    let stranger = Publication { cluster_id: "other".into(), ..founder() };
    assert!(matches!(store.publish(&stranger), Err(Error::OtherCluster { .. })));
}

#[test]
fn old_generations_go_but_never_the_last_good_one() {
    let (mut store, mut publication) = (Store::founded(), founder());
    for number in (1..=30).chain([30]) {
        publication.generation.number = number;
        store.publish(&publication).unwrap();
    }
    assert_eq!(store.entries.keys().filter(|key| key.starts_with(GENERATIONS)).count(), KEPT_GENERATIONS + 1);
    assert!(store.entries.contains_key("/evenkeel/generations/0000000001-0000000001"));
}

#[test]
fn of_two_changes_to_the_same_roster_only_the_first_takes_effect() {
    let mut store = Store::founded();
    let (first, second) = (store.writes_to_add(2), store.writes_to_add(3));
    let generation = update(&store.entries, &changed(), &store.secrets).unwrap();
    assert_eq!([first, second, generation].map(|writes| store.commit(writes)), [true, false, false]);
    assert_eq!(store.roster().unwrap().revision, store.revision);

    let mut store = Store::founded();
    let join = store.writes_to_add(2);
    store.publish(&changed()).unwrap();
    assert!(!store.commit(join));
}

#[test]
fn only_the_one_member_publishes_and_a_removed_founder_does_not_return() {
    let mut store = Store::founded();
    assert_eq!(store.publish(&Publication { publishes: false, ..changed() }).unwrap(), 0);
    assert!(store.commit(store.writes_to_add(2)));
    assert_eq!(store.publish(&changed()).unwrap(), 0);
    assert!(store.commit(store.writes_to(|roster| drop(roster.members.remove(&founder().me.id)))));
    assert_eq!(store.publish(&changed()).unwrap(), 0);
    store.entries.remove(CLUSTER);
    assert!(matches!(store.publish(&changed()), Err(Error::Missing(_))));
    store.entries.clear();
    assert!(matches!(store.roster(), Err(Error::Missing(_))));
}

#[test]
fn the_founders_document_is_published_under_its_name() {
    let (mut store, mut publication) = (Store::founded(), changed());
    (publication.generation.config.nodes, publication.generation.document) = (vec![Node::default()], Some(0));
    publication.last_good = Some(publication.generation.clone());
    assert_eq!([store.publish(&publication).unwrap(), store.publish(&publication).unwrap()], [3, 0]);
    let key = Head::read(&store.entries, "c").unwrap().last_good_key().unwrap();
    assert_eq!(Spec::read(&store.entries, &key, &store.secrets).unwrap().config.nodes[0].name.as_deref(), Some("n1"));
}

#[test]
fn marks_are_stored_with_their_member_and_go_with_it() {
    let (mut store, id) = (Store::founded(), founder().me.id);
    let marks = crate::node_object::Marks { labels: ["zone".into()].into(), ..Default::default() };
    assert!(store.commit(store.writes_to(|roster| drop(roster.marks.insert(id.clone(), marks.clone())))));
    assert_eq!(store.roster().unwrap().marks_of(&id), marks);
    assert!(store.commit(store.writes_to(|roster| roster.members.clear())));
    assert!(store.roster().unwrap().marks.is_empty());
}

#[test]
fn an_entry_that_cannot_be_read_is_never_taken_for_absent() {
    let mut store = Store::founded();
    let own = format!("/evenkeel/nodes/{}", founder().me.id);
    for key in [CLUSTER, &own, "/evenkeel/removed/x", "/evenkeel/tokens/x", roster::GUARD] {
        for value in ["", "{", "{}", r#"{"format":0}"#, r#"{"format":2}"#] {
            let sound = store.entries.clone();
            store.entries.insert(key.into(), Entry { value: value.into(), revision: 1 });
            let error = store.publish(&changed()).unwrap_err();
            assert!(error.to_string().starts_with(key), "{error}");
            assert_eq!(matches!(error, Error::Newer { .. }), value.contains('2'));
            assert_eq!(store.roster().is_err(), key != CLUSTER);
            store.entries = sound;
        }
    }
    store.entries.insert("/evenkeel/steward/holder".into(), Entry { value: "n1".into(), revision: 1 });
    assert!(store.roster().is_ok());
    store.entries.insert("/evenkeel/nodes/copy".into(), store.entries[&own].clone());
    assert!(store.roster().is_err());
}

#[test]
fn a_founded_datastore_is_stored_with_the_roster() {
    let mut store = Store::founded();
    let before = store.roster().unwrap();
    let mut after = before.clone();
    after.founded.insert("events".into(), crate::roster::Founded { by: "n1".into(), at: 7 });
    assert!(store.commit(roster::change(&store.entries, &before, &after).unwrap()));
    assert_eq!(store.roster().unwrap().founded, after.founded);
}
