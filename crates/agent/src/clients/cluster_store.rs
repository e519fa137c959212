//! A controller's access to the cluster record in etcd: cached reads, compare-and-swap writes, and a shared watch.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Once, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::{
    assets::AssetSet,
    layout::Layout,
    membership::{Member, Membership, MembershipView, Role},
    node_api::Refusal,
    record::{
        Entries, Write,
        generations::CLUSTER,
        membership::{self, GUARD_DIRECTORY},
        news::News,
    },
};
use evenkeel_config::{Cluster, Sha256};
use evenkeel_pki::{NodeKey, Secrets};
use evenkeel_plan::{
    membership::admission::{self, RateLimit},
    recovery::regression::Revisions,
};
use evenkeel_transport::Refuse;
use futures::StreamExt;
use tokio::{
    sync::{Mutex, MutexGuard, watch},
    time::{sleep, timeout},
};

use super::{SharedClients, etcd::Etcd, shared_read::SharedRead};
use crate::{
    runtime::leader::faults::{self, Faults},
    server::routes,
};

/// After this, a caller is better off with another controller.
const ETCD_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// How long a change waits in a queue that makes progress. It is shorter than a caller's timeout.
const LONGEST_QUEUE: Duration = Duration::from_secs(20);
/// Bounds how long an edit that did not write the guard key, such as one by hand, stays unseen.
const REREAD_AFTER: Duration = Duration::from_secs(30);
const WATCH_LASTS: Duration = Duration::from_secs(10);
const REWATCH_AFTER: Duration = Duration::from_millis(500);

/// What this node needs of its own state to work as a controller.
#[derive(Clone, PartialEq)]
pub struct StoreContext {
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
pub struct ClusterStore(Arc<Inner>);

struct Inner {
    clients: SharedClients,
    layout: Layout,
    store_context: watch::Sender<Option<Arc<StoreContext>>>,
    snapshot: SharedRead<Arc<Snapshot>>,
    /// The last snapshot that could be read, however old.
    latest: watch::Sender<Option<Arc<Snapshot>>>,
    /// Starts the one task that watches etcd for all who wait.
    watching: Once,
    /// Serializes this controller's own changes, so that they do not fail each other's comparisons.
    changing: Mutex<()>,
    rate_limit: std::sync::Mutex<RateLimit>,
    revisions: watch::Sender<Option<Revisions>>,
    faults: Faults,
}

/// The membership, and the entries that it was read from.
pub struct Snapshot {
    pub membership: Arc<Membership>,
    entries: Entries,
    news: News,
    /// When all entries were last read.
    read_at: Instant,
}

impl Snapshot {
    pub fn has_reached(&self, worker: &Member, known_revision: i64) -> bool {
        self.news.has_reached(worker, known_revision, &self.entries, &self.membership)
    }
}

impl ClusterStore {
    pub fn new(clients: SharedClients, layout: Layout) -> Self {
        let (store_context, snapshot, latest, changing, rate_limit, revisions, faults) = Default::default();
        let watching = Once::new();
        Self(Arc::new(Inner {
            clients,
            layout,
            store_context,
            snapshot,
            latest,
            watching,
            changing,
            rate_limit,
            revisions,
            faults,
        }))
    }

    /// Without a context, this node does not work as a controller, and its routes refuse.
    pub fn set(&self, store_context: Option<StoreContext>) {
        if self.0.store_context.borrow().as_deref() != store_context.as_ref() {
            self.0.store_context.send_replace(store_context.map(Arc::new));
        }
    }

    pub fn store_context(&self) -> Result<Arc<StoreContext>> {
        self.0.store_context.borrow().clone().context("this node is not working as a controller")
    }

    pub fn clients(&self) -> &SharedClients {
        &self.0.clients
    }

    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub fn faults(&self) -> &Faults {
        &self.0.faults
    }

    /// Every route of the node API but a node's own status.
    pub fn router(&self) -> axum::Router {
        routes::router(self.clone()).merge(faults::router(self.clone()))
    }

    /// It holds every change that was complete before the call.
    pub async fn membership(&self) -> Result<Arc<Membership>> {
        Ok(self.snapshot().await?.membership.clone())
    }

    /// While the membership stays the same, this costs etcd one small read for all who ask at the same time.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        in_time(self.0.snapshot.get(|earlier| self.read(earlier))).await
    }

    /// Tells a membership that cannot be decoded from an etcd that does not answer.
    pub async fn is_membership_damaged(&self) -> Result<bool> {
        Ok(membership::read(&in_time(read_whole(&self.etcd()?)).await?).is_err())
    }

    /// As of the last snapshot.
    pub fn revisions(&self) -> Result<Revisions> {
        (*self.0.revisions.borrow()).context("etcd has not been read yet")
    }

    async fn read(&self, earlier: Option<Arc<Snapshot>>) -> Result<Arc<Snapshot>> {
        let etcd = self.etcd()?;
        let (guard, revision) = etcd.list_with_revision(GUARD_DIRECTORY).await?;
        let snapshot = self.bring_up_to_date(&etcd, earlier, membership::revision(&guard)).await?;
        self.0.revisions.send_modify(|read| {
            *read = Some(Revisions::after_reading(*read, fastrand::u64(..), snapshot.membership.epoch, revision));
        });
        Ok(snapshot)
    }

    /// `changed_at` is the revision of the membership's last change.
    async fn bring_up_to_date(
        &self,
        etcd: &Etcd,
        earlier: Option<Arc<Snapshot>>,
        changed_at: i64,
    ) -> Result<Arc<Snapshot>> {
        let earlier = earlier.filter(|earlier| earlier.read_at.elapsed() < REREAD_AFTER);
        let mut updated = None;
        if let Some(earlier) = earlier {
            if changed_at == earlier.membership.revision {
                return Ok(earlier);
            }
            let (written, count) = etcd.written_after(membership::KEYS, earlier.membership.revision).await?;
            let head = etcd.one(CLUSTER).await?;
            let entries = membership::apply_changes(&earlier.entries, written, count, &head);
            updated = entries.map(|entries| (entries, earlier.read_at));
        }
        let (entries, read_at) = match updated {
            Some(updated) => updated,
            None => (read_whole(etcd).await?, Instant::now()),
        };
        let latest = self.0.latest.borrow().clone();
        let membership =
            membership::read_again(&entries, latest.as_ref().map(|latest| (&latest.entries, &*latest.membership)))?;
        let snapshot = Arc::new(Snapshot {
            news: News::of(&entries, &membership),
            membership: membership.into(),
            entries,
            read_at,
        });
        self.0.latest.send_replace(Some(snapshot.clone()));
        Ok(snapshot)
    }

    /// Who a caller was when the membership could last be read. It is for explaining a lost quorum, never for granting.
    pub fn last_known_role(&self, key: Sha256) -> Option<Role> {
        if let Some(membership) = self.last_known_membership()
            && let Ok(member) = admission::member_with(&membership, key)
        {
            return Some(member.role);
        }
        let own = self.store_context().ok()?.key.digest().ok()?;
        if own == key { Some(Role::Controller) } else { None }
    }

    pub fn last_known_membership(&self) -> Option<Arc<Membership>> {
        self.0.latest.borrow().as_ref().map(|latest| latest.membership.clone())
    }

    /// Stores what `decide` makes of the membership, unless it refuses. It decides again after a concurrent change.
    ///
    /// The outer error is etcd's, and the inner one is the refusal.
    pub async fn try_update<T, E>(
        &self,
        mut decide: impl FnMut(&mut Membership) -> Result<T, E>,
    ) -> Result<Result<T, E>> {
        let _turn = self.turn().await?;
        loop {
            let before = self.snapshot().await?;
            let mut after = Membership::clone(&before.membership);
            let decided = decide(&mut after);
            if decided.is_err() || self.commit(&before, &after).await? {
                return Ok(decided);
            }
        }
    }

    /// As `try_update`, for an edit that is never refused.
    pub async fn update<T>(&self, mut edit: impl FnMut(&mut Membership) -> T) -> Result<T> {
        let Ok(outcome) = self.try_update(|membership| Ok::<_, Infallible>(edit(membership))).await?;
        Ok(outcome)
    }

    /// As `try_update`, for a route: either error becomes the answer to the caller, with its causes as text.
    pub async fn change<T>(&self, decide: impl FnMut(&mut Membership) -> Result<T, Refusal>) -> Result<T, Refuse> {
        Ok(self.try_update(decide).await??)
    }

    /// Waits for this controller's earlier changes, for as long as the membership shows that they make progress.
    /// Whoever has the turn must wait for nothing but etcd.
    pub async fn turn(&self) -> Result<MutexGuard<'_, ()>> {
        let revision = || self.0.latest.borrow().as_ref().map(|latest| latest.membership.revision);
        let mut queued = pin!(self.0.changing.lock());
        let began = Instant::now();
        loop {
            let before = revision();
            match in_time(async { Ok(queued.as_mut().await) }).await {
                Err(_) if revision() != before => {}
                turn => return turn,
            }
            ensure!(began.elapsed() < LONGEST_QUEUE, "this controller has too many changes to make");
        }
    }

    /// As `change`, at a member's request. One that changes nothing is not counted against its rate limit.
    pub async fn change_for<T>(
        &self,
        requester: &Member,
        mut decide: impl FnMut(&mut Membership) -> Result<T, Refusal>,
    ) -> Result<T, Refuse> {
        let mut is_counted = false;
        let rate_limited = |membership: &mut Membership| {
            let before = membership.clone();
            let decided = decide(membership)?;
            if !is_counted && *membership != before {
                self.count_change(requester)?;
                is_counted = true;
            }
            Ok(decided)
        };
        self.change(rate_limited).await
    }

    pub fn count_change(&self, requester: &Member) -> Result<(), Refusal> {
        self.0.rate_limit.lock().unwrap_or_else(PoisonError::into_inner).allow(requester, Instant::now())
    }

    /// False: the membership is no longer as in `before`, and nothing was written.
    pub async fn commit(&self, before: &Snapshot, after: &Membership) -> Result<bool> {
        self.commit_with(before, after, Vec::new()).await
    }

    /// As `commit`, with further writes in the same transaction.
    pub async fn commit_with(&self, before: &Snapshot, after: &Membership, mut writes: Vec<Write>) -> Result<bool> {
        writes.extend(membership::change(&before.entries, &before.membership, after)?);
        if writes.is_empty() {
            return Ok(true);
        }
        let written = in_time(self.etcd()?.commit(writes)).await?;
        if !written && self.snapshot().await?.membership.revision == before.membership.revision {
            // An entry that was edited by hand fails the comparison, and the guard does not show it.
            self.0.snapshot.forget().await;
        }
        Ok(written)
    }

    /// Returns once the membership has changed since `revision`, or else after `timeout`.
    pub async fn newer_than(&self, revision: i64, timeout: Duration) {
        self.until(timeout, |latest| latest.membership.revision > revision).await;
    }

    /// Returns once a worker's view differs from the one that was `sent`, or else after `timeout`.
    pub async fn news_for(&self, sent: &MembershipView, timeout: Duration) {
        self.until(timeout, |latest| {
            latest.membership.revision > sent.revision && latest.news.outdates(sent, &latest.membership)
        })
        .await;
    }

    async fn until(&self, limit: Duration, is_there: impl Fn(&Snapshot) -> bool) {
        self.0.watching.call_once(|| drop(tokio::spawn(self.clone().watch_forever())));
        let _ =
            timeout(limit, self.0.latest.subscribe().wait_for(|latest| latest.as_deref().is_some_and(&is_there))).await;
    }

    async fn watch_forever(self) {
        loop {
            // A watch on a member that has vanished stays silent, so each is replaced after a while. An error is
            // not reported here: whoever waits reads the membership afterwards, and gets the error then.
            if timeout(WATCH_LASTS, self.watch()).await.is_ok() {
                sleep(REWATCH_AFTER).await;
            }
        }
    }

    async fn watch(&self) -> Result<()> {
        // Watching from the membership's own revision would have etcd search all of its history since then.
        let mut changes = self.etcd()?.watch(GUARD_DIRECTORY).await?;
        self.snapshot().await?;
        while changes.next().await.transpose()?.is_some() {
            // The watch also fires after a compaction, so only a read says what the revision is.
            self.snapshot().await?;
        }
        Ok(())
    }

    pub fn etcd(&self) -> Result<Etcd> {
        Ok(self.0.clients.get()?.etcd()?.clone())
    }
}

async fn read_whole(etcd: &Etcd) -> Result<Entries> {
    let mut entries = Entries::new();
    // The head is read second, so that a change between the two reads shows. One made by hand shows for good.
    for _ in 0..3 {
        entries = etcd.range(membership::KEYS).await?;
        entries.extend(etcd.one(CLUSTER).await?);
        if !membership::is_torn(&entries) {
            break;
        }
    }
    Ok(entries)
}

#[derive(Debug, thiserror::Error)]
#[error("etcd has not answered within {} s", ETCD_ANSWERS_WITHIN.as_secs())]
pub struct EtcdTimeout;

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(ETCD_ANSWERS_WITHIN, work).await.map_err(|_| EtcdTimeout)?
}
