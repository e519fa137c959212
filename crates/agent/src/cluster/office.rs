//! A controller's way to the cluster record.

use std::{
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Once, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_config::{Cluster, Sha256};
use evenkeel_pki::{NodeKey, Secrets};
use evenkeel_plan::{
    admission::{self, Pace},
    assets::AssetSet,
    layout::Layout,
    node_api::Refusal,
    record::{
        Entries, Write,
        generations::CLUSTER,
        news::News,
        roster::{self as stored, GUARD_FOLDER},
    },
    recovery::regression::Revisions,
    roster::{Member, Role, Roster, Share},
};
use evenkeel_wire::Refuse;
use futures::StreamExt;
use tokio::{
    sync::{Mutex, MutexGuard, watch},
    time::{sleep, timeout},
};

use super::{
    shared::SharedRead,
    steward::faults::{self, Faults},
};
use crate::{clients::SharedClients, etcd::Etcd};

/// After this, a caller is better off with another controller.
const ETCD_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// For a change in a queue that moves. It is shorter than a caller's patience.
const LONGEST_QUEUE: Duration = Duration::from_secs(20);
/// Bounds how long an edit that went around the guard stays unseen.
const REREAD_AFTER: Duration = Duration::from_secs(30);
const WATCH_LASTS: Duration = Duration::from_secs(10);
const REWATCH_AFTER: Duration = Duration::from_millis(500);

/// What this node brings to its work as a controller.
#[derive(Clone, PartialEq)]
pub struct Charter {
    pub node_id: String,
    pub node_api: SocketAddr,
    pub epoch: u32,
    pub key: NodeKey,
    pub secrets: Secrets,
    pub cluster: Cluster,
    pub assets: AssetSet,
    pub generation: u64,
}

#[derive(Clone)]
pub struct Office(Arc<Inner>);

struct Inner {
    clients: SharedClients,
    layout: Layout,
    charter: watch::Sender<Option<Arc<Charter>>>,
    snapshot: SharedRead<Arc<Snapshot>>,
    /// The last that could be read, which may be long ago.
    latest: watch::Sender<Option<Arc<Snapshot>>>,
    /// Starts the one task that watches etcd for all who wait.
    watching: Once,
    /// Spares this controller's own changes from failing each other's comparisons.
    changing: Mutex<()>,
    pace: std::sync::Mutex<Pace>,
    revisions: watch::Sender<Option<Revisions>>,
    faults: Faults,
}

/// The roster, and the entries that it was read from.
pub(super) struct Snapshot {
    pub roster: Arc<Roster>,
    entries: Entries,
    news: News,
    /// When all entries were last read.
    read_at: Instant,
}

impl Snapshot {
    pub fn has_reached(&self, worker: &Member, heard: i64) -> bool {
        self.news.has_reached(worker, heard, &self.entries, &self.roster)
    }
}

impl Office {
    pub fn new(clients: SharedClients, layout: Layout) -> Self {
        let (charter, snapshot, latest, changing, pace, revisions, faults) = Default::default();
        let watching = Once::new();
        Self(Arc::new(Inner {
            clients,
            layout,
            charter,
            snapshot,
            latest,
            watching,
            changing,
            pace,
            revisions,
            faults,
        }))
    }

    /// Without a charter, this node is no controller and the office is closed.
    pub fn set(&self, charter: Option<Charter>) {
        if self.0.charter.borrow().as_deref() != charter.as_ref() {
            self.0.charter.send_replace(charter.map(Arc::new));
        }
    }

    pub fn charter(&self) -> Result<Arc<Charter>> {
        self.0.charter.borrow().clone().context("this node is not working as a controller")
    }

    pub fn clients(&self) -> &SharedClients {
        &self.0.clients
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub(super) fn faults(&self) -> &Faults {
        &self.0.faults
    }

    /// Every route of the node API but a node's own status.
    pub fn router(&self) -> axum::Router {
        super::routes::router(self.clone()).merge(faults::router(self.clone()))
    }

    /// It holds every change that was complete before the call.
    pub async fn roster(&self) -> Result<Arc<Roster>> {
        Ok(self.snapshot().await?.roster.clone())
    }

    /// While the roster stays the same, this costs etcd one small read for all who ask at the same time.
    pub(super) async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        in_time(self.0.snapshot.get(|earlier| self.read(earlier))).await
    }

    /// Tells a roster that cannot be decoded from an etcd that does not answer.
    pub(super) async fn is_roster_damaged(&self) -> Result<bool> {
        Ok(stored::read(&in_time(read_whole(&self.etcd()?)).await?).is_err())
    }

    /// As of the last snapshot.
    pub(super) fn revisions(&self) -> Result<Revisions> {
        (*self.0.revisions.borrow()).context("etcd has not been read yet")
    }

    async fn read(&self, earlier: Option<Arc<Snapshot>>) -> Result<Arc<Snapshot>> {
        let etcd = self.etcd()?;
        let (guard, revision) = etcd.list_with_revision(GUARD_FOLDER).await?;
        let snapshot = self.bring_up_to_date(&etcd, earlier, stored::revision(&guard)).await?;
        self.0.revisions.send_modify(|read| {
            *read = Some(Revisions::after_reading(*read, fastrand::u64(..), snapshot.roster.epoch, revision));
        });
        Ok(snapshot)
    }

    /// `changed_at` is the revision of the roster's last change.
    async fn bring_up_to_date(
        &self,
        etcd: &Etcd,
        earlier: Option<Arc<Snapshot>>,
        changed_at: i64,
    ) -> Result<Arc<Snapshot>> {
        let earlier = earlier.filter(|earlier| earlier.read_at.elapsed() < REREAD_AFTER);
        let mut updated = None;
        if let Some(earlier) = earlier {
            if changed_at == earlier.roster.revision {
                return Ok(earlier);
            }
            let (written, count) = etcd.written_after(stored::KEYS, earlier.roster.revision).await?;
            let head = etcd.one(CLUSTER).await?;
            updated = stored::brought_up_to_date(&earlier.entries, written, count, &head).zip(Some(earlier.read_at));
        }
        let (entries, read_at) = match updated {
            Some(updated) => updated,
            None => (read_whole(etcd).await?, Instant::now()),
        };
        let latest = self.0.latest.borrow().clone();
        let roster = stored::read_again(&entries, latest.as_ref().map(|latest| (&latest.entries, &*latest.roster)))?;
        let snapshot =
            Arc::new(Snapshot { news: News::of(&entries, &roster), roster: roster.into(), entries, read_at });
        self.0.latest.send_replace(Some(snapshot.clone()));
        Ok(snapshot)
    }

    /// Who a caller was when the roster could last be read. It is for explaining a lost quorum, never for granting.
    pub(super) fn last_known_role(&self, key: Sha256) -> Option<Role> {
        let is_own = self.charter().is_ok_and(|charter| charter.key.digest().is_ok_and(|own| own == key));
        let roster = self.last_known_roster();
        let member = roster.as_ref().and_then(|roster| admission::member_with(roster, key).ok());
        member.map(|member| member.role).or(is_own.then_some(Role::Controller))
    }

    pub(super) fn last_known_roster(&self) -> Option<Arc<Roster>> {
        self.0.latest.borrow().as_ref().map(|latest| latest.roster.clone())
    }

    /// Stores what `decide` makes of the roster. It decides again if another change came between.
    pub async fn change<T>(&self, mut decide: impl FnMut(&mut Roster) -> Result<T, Refusal>) -> Result<T, Refuse> {
        let _turn = self.turn().await?;
        loop {
            let before = self.snapshot().await?;
            let mut after = Roster::clone(&before.roster);
            let decided = decide(&mut after).map_err(Refuse)?;
            if self.commit(&before, &after).await? {
                return Ok(decided);
            }
        }
    }

    /// Waits for this controller's earlier changes, for as long as the roster shows that they get somewhere.
    /// Whoever has the turn must wait for nothing but etcd.
    pub(super) async fn turn(&self) -> Result<MutexGuard<'_, ()>> {
        let revision = || self.0.latest.borrow().as_ref().map(|latest| latest.roster.revision);
        let (mut queued, began) = (pin!(self.0.changing.lock()), Instant::now());
        loop {
            let before = revision();
            match in_time(async { Ok(queued.as_mut().await) }).await {
                Err(_) if revision() != before => {}
                turn => return turn,
            }
            ensure!(began.elapsed() < LONGEST_QUEUE, "this controller has too many changes to make");
        }
    }

    /// As `change`, at a member's request. One that changes nothing is not counted against its pace.
    pub(super) async fn change_for<T>(
        &self,
        asker: &Member,
        mut decide: impl FnMut(&mut Roster) -> Result<T, Refusal>,
    ) -> Result<T, Refuse> {
        let mut is_counted = false;
        let paced = |roster: &mut Roster| {
            let before = roster.clone();
            let decided = decide(roster)?;
            if !is_counted && *roster != before {
                self.count_change(asker)?;
                is_counted = true;
            }
            Ok(decided)
        };
        self.change(paced).await
    }

    pub(super) fn count_change(&self, asker: &Member) -> Result<(), Refusal> {
        self.0.pace.lock().unwrap_or_else(PoisonError::into_inner).allow(asker, Instant::now())
    }

    /// False: the roster is no longer as in `before`, and nothing was written.
    pub(super) async fn commit(&self, before: &Snapshot, after: &Roster) -> Result<bool> {
        self.commit_with(before, after, Vec::new()).await
    }

    /// As `commit`, with further writes in the same transaction.
    pub(super) async fn commit_with(&self, before: &Snapshot, after: &Roster, mut writes: Vec<Write>) -> Result<bool> {
        writes.extend(stored::change(&before.entries, &before.roster, after)?);
        if writes.is_empty() {
            return Ok(true);
        }
        let written = in_time(self.etcd()?.commit(writes)).await?;
        if !written && self.snapshot().await?.roster.revision == before.roster.revision {
            // An entry that was edited by hand fails the comparison, and the guard does not show it.
            self.0.snapshot.forget().await;
        }
        Ok(written)
    }

    /// Returns once the roster has changed since `revision`, or else after `patience`.
    pub async fn newer_than(&self, revision: i64, patience: Duration) {
        self.until(patience, |latest| latest.roster.revision > revision).await;
    }

    /// Returns once a worker has something to hear that it was not `told`, or else after `patience`.
    pub(super) async fn news_for(&self, told: &Share, patience: Duration) {
        self.until(patience, |it| it.roster.revision > told.revision && it.news.outdates(told, &it.roster)).await;
    }

    async fn until(&self, patience: Duration, is_there: impl Fn(&Snapshot) -> bool) {
        self.0.watching.call_once(|| drop(tokio::spawn(self.clone().keep_watch())));
        let _ = timeout(patience, self.0.latest.subscribe().wait_for(|it| it.as_deref().is_some_and(&is_there))).await;
    }

    async fn keep_watch(self) {
        loop {
            // A watch on a member that has vanished stays silent, so each is replaced after a while. An error is
            // not reported here: whoever waits reads the roster afterwards, and meets it then.
            if timeout(WATCH_LASTS, self.watch()).await.is_ok() {
                sleep(REWATCH_AFTER).await;
            }
        }
    }

    async fn watch(&self) -> Result<()> {
        // Watching from the roster's own revision would have etcd search all of its history since then.
        let mut changes = self.etcd()?.watch(GUARD_FOLDER).await?;
        self.snapshot().await?;
        while changes.next().await.transpose()?.is_some() {
            // The watch also speaks up after a compaction, so only a read says what the revision is.
            self.snapshot().await?;
        }
        Ok(())
    }

    pub(super) fn etcd(&self) -> Result<Etcd> {
        Ok(self.0.clients.get()?.etcd()?.clone())
    }
}

async fn read_whole(etcd: &Etcd) -> Result<Entries> {
    let mut entries = Entries::new();
    // The head is read second, so that a change between the two reads shows. One made by hand shows for good.
    for _ in 0..3 {
        entries = etcd.range(stored::KEYS).await?;
        entries.extend(etcd.one(CLUSTER).await?);
        if !stored::is_torn(&entries) {
            break;
        }
    }
    Ok(entries)
}

pub(super) async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| anyhow!("etcd has not answered within {} s", ETCD_ANSWERS_WITHIN.as_secs());
    timeout(ETCD_ANSWERS_WITHIN, work).await.map_err(late)?
}
