//! Runs one pass of the agent's executor against the model, one request at a time.
//!
//! The executor is a future. At each request it leaves a closure here and suspends, so that the rest of the world can
//! move on before the request is served, or the pass can be dropped.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use evenkeel_api::membership::{Member, Membership};
use evenkeel_config::{Component, EtcdCluster};
use evenkeel_plan::etcd::{
    health::Hashes,
    members::{
        Action, Agent, ClusterIo, Executor, MemberList, MembershipChange, PassOutcome, Reconfigure, list_endpoints,
    },
};

use crate::{
    checker::Moment,
    etcd::Change,
    harm::Harm,
    hosts::{self, HOSTS, Seconds},
    world::{World, note, place_of},
};

type IoResult<T> = Result<T, &'static str>;
type Finished = (Executor, IoResult<PassOutcome>);
type Request = Box<dyn FnOnce(&mut World, &mut PassState) -> Result<(), Harm>>;

pub struct Pass {
    future: Pin<Box<dyn Future<Output = Finished>>>,
    io: ModelIo,
    pub state: PassState,
}

/// What the model needs to know of the leader, to serve its requests and to judge them.
pub struct PassState {
    pub host: usize,
    pub lease: u32,
    /// For each host's agent.
    pub silent_since: [Option<Seconds>; HOSTS],
    pub rebuilds_were_on: bool,
    /// The leader is not blamed for faults after this.
    pub observed: Moment,
}

impl Pass {
    pub fn begin(mut executor: Executor, state: PassState, world: &World) -> Self {
        let io = ModelIo::default();
        let mut executors_io = io.clone();
        let membership = world.membership.clone();
        let policy = world.policy.clone();
        let future = Box::pin(async move {
            let outcome = executor.pass(&mut executors_io, &membership, &policy).await;
            (executor, outcome)
        });
        Self { future, io, state }
    }

    /// Serves the pending request, and runs the executor up to its next one or to its end.
    pub fn advance(&mut self, world: &mut World) -> Result<Option<Finished>, Harm> {
        if let Some(request) = self.io.0.request.take() {
            request(world, &mut self.state)?;
        }
        self.io.0.clock.set(world.hosts.now);
        self.io.0.unix_time.set(world.hosts.unix_time());
        match self.future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(finished) => Ok(Some(finished)),
            Poll::Pending => Ok(None),
        }
    }

    /// Whether time may pass before the pending request is served.
    pub fn may_stall(&self) -> bool {
        self.io.0.may_stall.get()
    }
}

#[derive(Clone, Default)]
struct ModelIo(Rc<Mailbox>);

#[derive(Default)]
struct Mailbox {
    request: RefCell<Option<Request>>,
    may_stall: Cell<bool>,
    clock: Cell<Seconds>,
    unix_time: Cell<i64>,
}

/// When a request is served.
#[derive(PartialEq)]
enum Timing {
    AfterAnyStall,
    /// etcd cannot make a change to its members depend on a lease or on a key. So no rule can cover a stall between
    /// the last checks and the call.
    AtOnce,
}

impl ModelIo {
    async fn request<T: 'static>(
        &self,
        timing: Timing,
        serve: impl FnOnce(&mut World, &mut PassState) -> Result<T, Harm> + 'static,
    ) -> T {
        let answer = Rc::new(Cell::new(None));
        let sender = answer.clone();
        self.0.may_stall.set(timing == Timing::AfterAnyStall);
        self.0.request.replace(Some(Box::new(move |world, state| {
            sender.set(Some(serve(world, state)?));
            Ok(())
        })));
        poll_fn(|_| answer.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl ClusterIo for ModelIo {
    type Error = &'static str;

    fn clock(&self) -> Duration {
        Duration::from_secs(self.0.clock.get().into())
    }

    fn unix_time(&self) -> i64 {
        self.0.unix_time.get()
    }

    async fn probe_agents(&mut self, _: &Membership, nodes: &[&Member]) -> IoResult<BTreeMap<String, Agent>> {
        let nodes: Vec<_> = nodes.iter().map(|member| (member.id.clone(), hosts::of(member), member.key)).collect();
        let probe = move |world: &mut World, state: &mut PassState| {
            // The settings are read only at the beginning of a pass.
            if state.rebuilds_were_on == world.policy.rebuild {
                state.observed = world.checker.moment();
            }
            let now = world.hosts.now;
            let mut agents = BTreeMap::new();
            for (id, host, key) in nodes {
                let answering = world.nodes[host]
                    .as_ref()
                    .filter(|node| world.hosts.linked(state.host, host) && node.key == key && world.agent_runs(node));
                let since = &mut state.silent_since[host];
                *since = if answering.is_some() { None } else { since.or(Some(now)) };
                let silence = since.map(|since| Duration::from_secs((now - since).into()));
                agents.insert(id, Agent { silence, sends_to: answering.map(|node| node.pool.clone()) });
            }
            Ok(agents)
        };
        Ok(self.request(Timing::AfterAnyStall, probe).await)
    }

    async fn list_members(&mut self, membership: &Membership, clusters: &[EtcdCluster]) -> Vec<IoResult<MemberList>> {
        let endpoints: Vec<_> =
            clusters.iter().map(|cluster| (*cluster, list_endpoints(membership, *cluster))).collect();
        self.request(Timing::AfterAnyStall, move |world, state| {
            let list = |(cluster, endpoints)| world.survey(state.host, cluster, endpoints).ok_or("no member answers");
            Ok(endpoints.into_iter().map(list).collect())
        })
        .await
    }

    async fn hash_voters(&mut self, etcd: &MemberList) -> Hashes {
        let cluster = place_of(etcd.cluster);
        self.request(Timing::AfterAnyStall, move |world, state| Ok(world.hashes(state.host, &world.etcds[cluster])))
            .await
    }

    async fn read_membership(&mut self) -> IoResult<Arc<Membership>> {
        Ok(self.request(Timing::AfterAnyStall, |world, _| Ok(world.membership.clone())).await)
    }

    async fn refresh_lease(&mut self, _: EtcdCluster, _: u64) -> IoResult<bool> {
        Ok(self.request(Timing::AtOnce, |world, state| Ok(world.holds_lease(state.lease))).await)
    }

    async fn reconfigure(&mut self, cluster: EtcdCluster, at: u64, change: &Reconfigure) -> IoResult<()> {
        let change = change.clone();
        self.request(Timing::AtOnce, move |world, state| {
            note!(world, "> {}", Action::Etcd { cluster, at, change: change.clone() });
            world.judge_turn(world.holds_lease(state.lease), state.observed)?;
            let answer = world.call_etcd(state, place_of(cluster), at, &change)?;
            if let Err(refusal) = answer {
                note!(world, "  but etcd says: {refusal}");
            }
            Ok(answer)
        })
        .await
    }

    async fn change_membership(&mut self, change: &MembershipChange, planned: &Member, epoch: u32) -> IoResult<bool> {
        let change = change.clone();
        let planned = planned.clone();
        let write = move |world: &mut World, _: &mut PassState| {
            let mut membership = (*world.membership).clone();
            if !change.apply(&planned, epoch, &mut membership) {
                return Ok(false);
            }
            note!(world, "> {}: {}", planned.identity.name, Action::from(change.clone()));
            world.judge_membership_change(hosts::of(&planned), &change)?;
            world.write_membership(membership)?;
            Ok(true)
        };
        Ok(self.request(Timing::AfterAnyStall, write).await)
    }

    /// No decision reads the reasons, so they are kept only for the trace.
    async fn record_wait(
        &mut self,
        member: &Member,
        component: Option<Component>,
        why: Option<String>,
    ) -> IoResult<()> {
        let wait = (hosts::of(member), component, why);
        let record = move |world: &mut World, _: &mut PassState| {
            world.checker.waits.push(wait);
            Ok(())
        };
        self.request(Timing::AtOnce, record).await;
        Ok(())
    }
}

impl World {
    fn call_etcd(
        &mut self,
        state: &PassState,
        cluster: usize,
        at: u64,
        call: &Reconfigure,
    ) -> Result<IoResult<()>, Harm> {
        let etcd = &mut self.etcds[cluster];
        let is_in_reach = |at: &usize| {
            let server = &etcd.servers[*at];
            self.hosts.linked(state.host, server.host) && etcd.proves_quorum(server, &self.hosts)
        };
        let Some(at) = etcd.listed(at).map(|listed| listed.server).filter(is_in_reach) else {
            return Ok(Err("nothing in time"));
        };
        let change = match call {
            Reconfigure::MoveLeader(id) => return Ok(etcd.move_leader(at, *id, &self.hosts)),
            Reconfigure::AddLearner(url) => {
                Change::AddLearner(etcd.servers.iter().position(|server| server.peer_url == *url).unwrap())
            }
            Reconfigure::Promote(id) => Change::Promote(*id),
            Reconfigure::RemoveLearner(id) | Reconfigure::RemoveVoter { id, .. } => Change::Remove(*id),
            Reconfigure::Update { .. } => unreachable!("no address changes here"),
        };
        if let Err(refusal) = etcd.check(at, change, &self.hosts) {
            return Ok(Err(refusal));
        }
        // Raft drops a change while another is in the log.
        if etcd.proposal.is_some() {
            return Ok(Err("nothing in time"));
        }
        self.judge_change(cluster, change, state.observed)?;
        if self.faults.strikes(&mut self.rng) {
            self.etcds[cluster].proposal = Some((change, self.hosts.now + self.rng.u32(1..20)));
            self.checker.proposed[cluster] = state.observed;
            return Ok(Err("nothing yet"));
        }
        self.checker.confirmed += 1;
        self.commit(cluster, change, state.observed).map(Ok)
    }
}
