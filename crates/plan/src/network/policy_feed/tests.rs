use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use evenkeel_api::network_policy::{Change, FeedRequest, Kind, NamespacedName, Pod, PolicySpec};

use super::{
    follower::{Follower, Update},
    store::{Answer, Entry, KEPT_DELETIONS, PAGE_BYTES, Store},
};

fn name(name: &str) -> NamespacedName {
    NamespacedName { namespace: "shop".into(), name: name.into() }
}

fn policy() -> Entry {
    Entry::new(&Change::Policy(name("deny"), Some(PolicySpec::default())))
}

fn pod(pod: &str, uid: &str) -> Entry {
    Entry::new(&Change::Pod(name(pod), Some(Pod { uid: uid.into(), ..Pod::default() })))
}

/// With one policy, and all kinds listed at this revision.
fn store(id: u64, pods: Vec<Entry>, revision: u64) -> Store {
    let mut store = Store::new(id);
    let listed_at = Instant::now();
    store.replace(Kind::NetworkPolicy, vec![policy()], revision, listed_at);
    store.replace(Kind::Namespace, Vec::new(), revision, listed_at);
    store.replace(Kind::Pod, pods, revision, listed_at);
    store
}

/// After every list so far.
fn soon() -> Instant {
    Instant::now() + Duration::from_secs(1)
}

/// Pods of which four fill a page.
fn large_pods(count: usize) -> Vec<Entry> {
    (0..count).map(|number| pod(&format!("large-{number}"), &"u".repeat(PAGE_BYTES / 4))).collect()
}

#[derive(Default)]
struct Node {
    follower: Follower,
    /// The UID of each pod.
    pods: BTreeMap<String, String>,
    snapshots: usize,
    changes: usize,
}

impl Node {
    fn ask(&self, store: &Store) -> Answer {
        store.answer(&self.follower.request(), soon())
    }

    /// Returns whether that completed an update.
    fn take(&mut self, answer: Answer) -> bool {
        let page = match answer {
            Answer::Page(page) | Answer::Unchanged(page) => page,
            other => panic!("{other:?}"),
        };
        let sent = serde_json::to_string(&page).unwrap();
        let Some(update) = self.follower.accept(serde_json::from_str(&sent).unwrap()) else { return false };
        self.apply(&serde_json::from_str(&serde_json::to_string(&update).unwrap()).unwrap());
        true
    }

    fn apply(&mut self, update: &Update) {
        if update.is_snapshot {
            self.pods.clear();
            self.snapshots += 1;
        }
        let apply = |change| {
            self.changes += 1;
            match change {
                Change::Pod(name, Some(pod)) => drop(self.pods.insert(name.name, pod.uid)),
                Change::Pod(name, None) => drop(self.pods.remove(&name.name)),
                _ => {}
            }
        };
        update.for_each_change(apply).unwrap();
    }

    fn catch_up(&mut self, store: &Store) {
        while !self.take(self.ask(store)) {}
    }

    fn following(store: &Store) -> Self {
        let mut node = Self::default();
        node.catch_up(store);
        node.changes = 0;
        node
    }

    fn shows(&self) -> String {
        Vec::from_iter(self.pods.iter().map(|(name, uid)| format!("{name}={uid}"))).join(" ")
    }
}

#[test]
fn after_its_snapshot_a_node_gets_only_the_last_change_of_what_has_changed() {
    let mut store = store(1, vec![pod("a", "1"), pod("b", "1"), pod("c", "1")], 10);
    let mut node = Node::following(&store);
    assert!(!store.update(pod("a", "1"), 11));
    assert!(!store.update(pod("on-the-host", "1").deleted(), 12));
    assert!(matches!(node.ask(&store), Answer::Unchanged(_)));
    assert!(store.update(pod("a", "2"), 13) && store.update(pod("a", "3"), 14));
    assert!(store.update(pod("b", "1").deleted(), 15));
    node.catch_up(&store);
    assert_eq!((node.shows().as_str(), node.changes, node.snapshots), ("a=3 c=1", 2, 1));
}

#[test]
fn nothing_is_served_after_a_failed_watch_and_a_new_list_sends_only_what_differs() {
    let mut store = store(1, vec![pod("a", "1"), pod("b", "1")], 10);
    let mut node = Node::following(&store);
    store.mark_stale(Kind::Pod);
    assert!(matches!(node.ask(&store), Answer::NotSynced(Kind::Pod)));
    store.replace(Kind::Pod, vec![pod("a", "1"), pod("c", "1")], 20, Instant::now());
    node.catch_up(&store);
    assert_eq!((node.shows().as_str(), node.changes, node.snapshots), ("a=1 c=1", 2, 1));
}

#[test]
fn changes_during_a_snapshot_of_several_pages_are_not_missed() {
    let mut store = store(1, large_pods(10), 10);
    let mut node = Node::default();
    assert!(!node.take(node.ask(&store)));
    store.update(pod("large-0", "").deleted(), 11);
    store.update(pod("large-1", "new"), 12);
    store.update(pod("large-9", "").deleted(), 13);
    node.catch_up(&store);
    assert_eq!((node.pods.len(), node.pods["large-1"].as_str(), node.snapshots), (8, "new", 1));
}

#[test]
fn a_node_that_has_missed_too_many_deletions_gets_a_snapshot_and_can_finish_it() {
    let mut store = store(1, large_pods(10), 10);
    let mut node = Node::following(&store);
    store.update(pod("large-0", "").deleted(), 11);
    for _ in 0..KEPT_DELETIONS {
        store.update(pod("job", "1"), 12);
        store.update(pod("job", "1").deleted(), 12);
    }
    node.catch_up(&store);
    assert_eq!((node.pods.len(), node.snapshots), (9, 2));
}

#[test]
fn a_controller_that_is_behind_the_node_lists_before_it_answers() {
    let mut first = store(1, vec![pod("a", "1")], 10);
    let mut second = store(2, vec![pod("a", "1")], 10);
    first.update(pod("a", "2"), 11);
    let mut node = Node::following(&first);
    assert!(matches!(node.ask(&second), Answer::MustList(kinds) if kinds == [Kind::Pod]));
    second.update(pod("a", "2"), 11);
    node.catch_up(&second);
    assert_eq!((node.shows().as_str(), node.snapshots), ("a=2", 2));
}

#[test]
fn after_a_restore_a_list_that_began_after_the_request_is_believed() {
    let mut node = Node::following(&store(1, vec![pod("a", "new")], 500));
    let asked_at = Instant::now();
    let restored = store(2, vec![pod("a", "old")], 10);
    assert!(node.take(restored.answer(&node.follower.request(), asked_at)));
    assert_eq!(node.shows(), "a=old");
}

#[test]
fn a_node_that_has_booted_hears_of_no_policy_only_from_a_new_list() {
    let asked_at = Instant::now();
    let mut store = Store::new(1);
    store.replace(Kind::NetworkPolicy, Vec::new(), 10, Instant::now());
    assert!(matches!(store.answer(&FeedRequest::default(), soon()), Answer::MustList(_)));
    assert!(matches!(store.answer(&FeedRequest::default(), asked_at), Answer::Page(_)));
}

#[test]
fn pods_are_kept_only_while_there_is_a_policy_and_no_policy_is_sent_without_them() {
    let mut store = store(1, vec![pod("a", "1")], 10);
    let mut node = Node::following(&store);
    store.update(policy().deleted(), 11);
    assert!(!store.update(pod("b", "1"), 12));
    node.catch_up(&store);
    assert_eq!((node.shows().as_str(), node.changes), ("", 0));

    store.update(policy(), 13);
    assert!(!node.follower.has_policies());
    assert!(!node.take(node.ask(&store)));
    assert!(node.follower.has_policies(), "the node must close to new pods at once");
    store.replace(Kind::Namespace, Vec::new(), 13, Instant::now());
    assert!(matches!(node.ask(&store), Answer::NotSynced(Kind::Pod)));
    store.replace(Kind::Pod, vec![pod("b", "1")], 13, Instant::now());
    node.catch_up(&store);
    assert_eq!((node.shows().as_str(), node.changes), ("b=1", 2));
}
