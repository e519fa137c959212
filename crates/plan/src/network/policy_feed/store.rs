//! A controller's log of changes, from which it answers every node.
//!
//! Each object is in the log once, at its last change. Read from its start, the log is therefore a snapshot.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    time::{Duration, Instant},
};

use evenkeel_api::network_policy::{Change, FeedRequest, Kind, NamespacedName, Page, Position};
use serde_json::value::RawValue;

pub(super) const PAGE_BYTES: usize = 256 << 10;
/// A node that has missed more deletions gets a snapshot.
pub(super) const KEPT_DELETIONS: usize = 2048;

/// How long changes gather before a node gets them. Each answer costs a TLS handshake, so it grows with the cluster.
pub fn batch_interval(nodes: usize) -> Duration {
    Duration::from_millis(nodes.clamp(20, 1000) as u64)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key(Kind, NamespacedName);

impl Key {
    fn deletion(&self) -> Change {
        let Self(kind, name) = self.clone();
        match kind {
            Kind::NetworkPolicy => Change::Policy(name, None),
            Kind::Namespace => Change::Namespace(name.name, None),
            Kind::Pod => Change::Pod(name, None),
        }
    }
}

/// A change in the form in which it is sent.
pub struct Entry {
    key: Key,
    /// Absent: the object is gone.
    json: Option<Box<str>>,
}

impl Entry {
    pub fn new(change: &Change) -> Self {
        let (kind, name, exists) = match change {
            Change::Policy(name, policy) => (Kind::NetworkPolicy, name.clone(), policy.is_some()),
            Change::Pod(name, pod) => (Kind::Pod, name.clone(), pod.is_some()),
            Change::Namespace(name, labels) => {
                (Kind::Namespace, NamespacedName { namespace: String::new(), name: name.clone() }, labels.is_some())
            }
        };
        Self { key: Key(kind, name), json: exists.then(|| json(change)) }
    }

    pub fn deleted(self) -> Self {
        Self { json: None, ..self }
    }
}

fn json(change: &Change) -> Box<str> {
    // Only a map with keys other than text could fail. The copy is allocated at its exact size.
    serde_json::to_string(change).unwrap_or_default().as_str().into()
}

/// A kind that has been listed, and watched since.
#[derive(Clone, Copy)]
struct Synced {
    revision: u64,
    list_began: Instant,
}

pub struct Store {
    id: u64,
    log: BTreeMap<u64, Box<str>>,
    last_sequence: u64,
    /// Where in the log each object is.
    objects: BTreeMap<Key, u64>,
    deletions: VecDeque<u64>,
    last_dropped_deletion: u64,
    synced: BTreeMap<Kind, Synced>,
}

#[derive(Debug)]
pub enum Answer {
    Page(Page),
    /// The caller has everything. It gets this empty page if nothing changes for a while.
    Unchanged(Page),
    /// This kind has yet to be listed.
    NotSynced(Kind),
    /// The caller may know more of these kinds than the store does. A list that begins after its request settles that.
    MustList(Vec<Kind>),
}

impl Store {
    /// `id` is random, so that no position in another log is taken for one in this.
    pub fn new(id: u64) -> Self {
        Self {
            id,
            log: BTreeMap::new(),
            last_sequence: 0,
            objects: BTreeMap::new(),
            deletions: VecDeque::new(),
            last_dropped_deletion: 0,
            synced: BTreeMap::new(),
        }
    }

    /// It changes when the last policy is deleted, and pods and namespaces are forgotten.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn has_policies(&self) -> bool {
        self.objects.first_key_value().is_some_and(|(Key(kind, _), _)| *kind == Kind::NetworkPolicy)
    }

    fn needed_kinds(&self) -> &'static [Kind] {
        if self.has_policies() { &[Kind::NetworkPolicy, Kind::Namespace, Kind::Pod] } else { &[Kind::NetworkPolicy] }
    }

    /// Takes in a consistent list. Only what differs enters the log.
    pub fn replace(&mut self, kind: Kind, entries: Vec<Entry>, revision: u64, list_began: Instant) {
        if !self.needed_kinds().contains(&kind) {
            return;
        }
        let listed = BTreeSet::from_iter(entries.iter().map(|entry| &entry.key));
        let gone = self.objects.keys().filter(|key| key.0 == kind && !listed.contains(key));
        let gone = Vec::from_iter(gone.map(|key| Entry { key: key.clone(), json: None }));
        for entry in entries.into_iter().chain(gone) {
            self.record(entry);
        }
        self.synced.insert(kind, Synced { revision, list_began });
        self.forget_without_policies();
    }

    /// Takes in an event of a watch. Returns whether it is news to the nodes.
    pub fn update(&mut self, entry: Entry, revision: u64) -> bool {
        let Some(synced) = self.synced.get_mut(&entry.key.0) else { return false };
        synced.revision = revision;
        let is_news = self.record(entry);
        self.forget_without_policies();
        is_news
    }

    /// The watch of this kind has failed, so nothing is served until it has been listed again.
    pub fn mark_stale(&mut self, kind: Kind) {
        self.synced.remove(&kind);
    }

    fn record(&mut self, Entry { key, json: new }: Entry) -> bool {
        if self.objects.get(&key).and_then(|sequence| self.log.get(sequence)) == new.as_ref() {
            return false;
        }
        if let Some(sequence) = self.objects.remove(&key) {
            self.log.remove(&sequence);
        }
        self.last_sequence += 1;
        match new {
            Some(new) => {
                self.log.insert(self.last_sequence, new);
                self.objects.insert(key, self.last_sequence);
            }
            None => {
                self.log.insert(self.last_sequence, json(&key.deletion()));
                self.deletions.push_back(self.last_sequence);
            }
        }
        if self.deletions.len() > KEPT_DELETIONS
            && let Some(oldest) = self.deletions.pop_front()
        {
            self.log.remove(&oldest);
            self.last_dropped_deletion = oldest;
        }
        true
    }

    fn forget_without_policies(&mut self) {
        if !self.has_policies() && !self.log.is_empty() {
            let mut synced = std::mem::take(&mut self.synced);
            synced.retain(|kind, _| *kind == Kind::NetworkPolicy);
            *self = Self { synced, ..Self::new(self.id.wrapping_add(1)) };
        }
    }

    pub fn answer(&self, request: &FeedRequest, asked_at: Instant) -> Answer {
        if let Some(kind) = self.needed_kinds().iter().find(|kind| !self.synced.contains_key(kind)) {
            // Listing the pods can take longer than starting one.
            let is_news = *kind != Kind::NetworkPolicy && !request.has_policies;
            return if is_news { Answer::Page(notice_of_policies()) } else { Answer::NotSynced(*kind) };
        }
        match request.position.filter(|position| self.can_continue(position)) {
            Some(position) if position.sequence == self.last_sequence && request.is_up_to_date => {
                Answer::Unchanged(self.page(position, false))
            }
            Some(position) => Answer::Page(self.page(position, false)),
            None => {
                let doubtful = self.kinds_that_may_lag(request, asked_at);
                if !doubtful.is_empty() {
                    return Answer::MustList(doubtful);
                }
                Answer::Page(self.page(Position { log: self.id, sequence: 0, snapshot_at: self.last_sequence }, true))
            }
        }
    }

    /// What was deleted before a snapshot began is not in it, so its reader misses nothing with that deletion.
    fn can_continue(&self, position: &Position) -> bool {
        position.log == self.id
            && position.sequence <= self.last_sequence
            && position.sequence.max(position.snapshot_at) >= self.last_dropped_deletion
    }

    /// Waiting for the caller's revision would not do: after a restore of etcd, that may never come.
    fn kinds_that_may_lag(&self, request: &FeedRequest, asked_at: Instant) -> Vec<Kind> {
        let may_lag = |kind: Kind, synced: &Synced| match &request.revisions {
            _ if synced.list_began >= asked_at => false,
            Some(known) => known.get(&kind).is_some_and(|known| *known > synced.revision),
            // A node that has booted lets all its pods connect if it hears of no policy.
            None => !self.has_policies(),
        };
        self.synced.iter().filter(|(kind, synced)| may_lag(**kind, synced)).map(|(kind, _)| *kind).collect()
    }

    fn page(&self, after: Position, begins_snapshot: bool) -> Page {
        let mut changes = Vec::new();
        let mut bytes = 0;
        let mut sequence = self.last_sequence;
        for (next, change) in self.log.range((Bound::Excluded(after.sequence), Bound::Unbounded)) {
            if bytes >= PAGE_BYTES {
                sequence = next - 1;
                break;
            }
            bytes += change.len();
            changes.push(&**change);
        }
        let revisions = self.synced.iter().map(|(kind, synced)| (*kind, synced.revision));
        Page {
            position: Some(Position { sequence, ..after }),
            has_policies: self.has_policies(),
            begins_snapshot,
            revisions: (sequence == self.last_sequence).then(|| revisions.collect()),
            changes: RawValue::from_string(format!("[{}]", changes.join(","))).unwrap_or_default(),
        }
    }
}

fn notice_of_policies() -> Page {
    Page { position: None, has_policies: true, begins_snapshot: false, revisions: None, changes: Box::default() }
}
