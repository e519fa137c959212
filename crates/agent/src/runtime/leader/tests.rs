use std::sync::{Mutex, MutexGuard, mpsc::channel};

use anyhow::bail;
use evenkeel_plan::node::conditions::Affects;
use futures::FutureExt;
use tokio::{sync::watch, time::timeout};

use super::{faults::Faults, *};
use crate::runtime::{
    reconciler::Waker,
    registry::{AwaitedBy, Handle, Registry},
};

#[derive(Default)]
struct State {
    has_work: bool,
    is_leaving: bool,
    is_unreadable: bool,
    refuses_leases: bool,
    another_leads: bool,
    log: Vec<&'static str>,
}

#[derive(Clone, Default)]
struct FakeCluster {
    state: Arc<Mutex<State>>,
    revision: watch::Sender<i64>,
    faults: Arc<Faults>,
}

struct LogsDrop(FakeCluster, &'static str);

impl Drop for LogsDrop {
    fn drop(&mut self) {
        self.0.state().log.push(self.1);
    }
}

impl FakeCluster {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Returns what the leader does within a second of the change.
    async fn after(&self, change: fn(&mut State)) -> Vec<&'static str> {
        change(&mut self.state());
        self.revision.send_modify(|revision| *revision += 1);
        sleep(Duration::from_millis(1100)).await;
        std::mem::take(&mut self.state().log)
    }
}

impl Cluster for FakeCluster {
    type Lease = LogsDrop;

    fn node_id(&self) -> Result<String> {
        Ok("me".into())
    }

    fn faults(&self) -> &Faults {
        &self.faults
    }

    fn may_lead(&self, _: &Membership) -> Result<bool> {
        Ok(!self.state().is_leaving)
    }

    async fn membership(&self) -> Result<Arc<Membership>> {
        if self.state().is_unreadable {
            bail!("no quorum");
        }
        Ok(Arc::new(Membership { revision: *self.revision.borrow(), ..Membership::default() }))
    }

    async fn newer_than(&self, revision: i64, limit: Duration) {
        let _ = timeout(limit, self.revision.subscribe().wait_for(|now| *now > revision)).await;
    }

    async fn prune(&self, _: &Membership) -> Result<()> {
        Ok(())
    }

    async fn take_lease(&self, _: &str) -> Result<Option<LogsDrop>> {
        let mut state = self.state();
        if state.refuses_leases {
            bail!("no space");
        }
        if state.another_leads {
            return Ok(None);
        }
        state.log.push("take");
        Ok(Some(LogsDrop(self.clone(), "release")))
    }

    async fn keep_lease(&self, _: &LogsDrop) {
        while !self.state().another_leads {
            sleep(Duration::from_millis(500)).await;
        }
    }
}

async fn run_duty(cluster: &FakeCluster) {
    cluster.state().log.push("start");
    let _running = LogsDrop(cluster.clone(), "stop");
    std::future::pending().await
}

/// A leader with two duties, of which only the second ever has work.
fn start() -> (FakeCluster, Handle<Leader<FakeCluster>>) {
    let cluster = FakeCluster::default();
    let idle = Duty::<FakeCluster> {
        name: "idle",
        has_work: |_, _| async { Ok(false) }.boxed(),
        run: |term| run_duty(term.cluster).boxed(),
    };
    let busy = Duty::<FakeCluster> {
        name: "busy",
        has_work: |cluster, _| async { Ok(cluster.state().has_work) }.boxed(),
        ..idle
    };
    let leader = Leader { cluster: cluster.clone(), duties: vec![idle, busy] };
    let handle = Registry::new(Waker(channel().0)).start("leader", Affects::NOTHING, AwaitedBy::Nothing, leader);
    handle.set_input(Some(()));
    (cluster, handle)
}

const BEGIN: [&str; 3] = ["take", "start", "start"];
const END: [&str; 3] = ["stop", "stop", "release"];

#[tokio::test(start_paused = true)]
async fn the_lease_is_held_only_while_a_duty_has_work_and_then_all_duties_run() {
    let (cluster, _leader) = start();
    assert!(cluster.after(|_| ()).await.is_empty());
    assert_eq!(cluster.after(|state| state.has_work = true).await, BEGIN);
    assert_eq!(cluster.after(|state| state.has_work = false).await, END);
}

#[tokio::test(start_paused = true)]
async fn a_lost_lease_stops_the_duties_until_it_is_free_again() {
    let (cluster, _leader) = start();
    cluster.after(|state| state.has_work = true).await;
    assert_eq!(cluster.after(|state| state.another_leads = true).await, END);
    // An expired lease does not change the membership.
    cluster.state().another_leads = false;
    sleep(Duration::from_secs(1)).await;
    assert_eq!(cluster.state().log, BEGIN);
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_membership_does_not_end_a_term_and_leaving_does() {
    let (cluster, _leader) = start();
    cluster.after(|state| state.has_work = true).await;
    assert!(cluster.after(|state| state.is_unreadable = true).await.is_empty());
    assert!(cluster.after(|state| state.is_unreadable = false).await.is_empty());
    assert_eq!(cluster.after(|state| state.is_leaving = true).await, END);
}

#[tokio::test(start_paused = true)]
async fn pausing_the_leader_gives_the_lease_up() {
    let (cluster, leader) = start();
    cluster.after(|state| state.has_work = true).await;
    leader.set_input(None);
    assert_eq!(cluster.after(|_| ()).await, END);
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_cannot_be_taken_is_a_fault_until_it_can() {
    let (cluster, leader) = start();
    cluster.state().refuses_leases = true;
    assert!(cluster.after(|state| state.has_work = true).await.is_empty());
    assert_eq!(leader.progress(), Progress::Retrying("no space".into()));
    assert_eq!(cluster.faults.first().as_deref(), Some("cannot take the leader's lease: no space"));
    assert_eq!(cluster.after(|state| state.refuses_leases = false).await, BEGIN);
    assert_eq!(cluster.faults.first(), None);
}
