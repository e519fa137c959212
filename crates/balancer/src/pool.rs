//! The servers behind one port, and what is known of each.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    mem::{Discriminant, discriminant},
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use evenkeel_api::balancer;
use evenkeel_plan::network::balancing::{self, BackendState, Health};
use tokio::{
    sync::{Notify, watch},
    task::spawn_local,
};

use crate::{
    check, clock,
    files::{Credentials, ErrorLog},
    probe::{Clients, Kind},
};

/// How many connections move back to the local server in one tick, so that their handshakes do not delay requests.
const MOVES_PER_TICK: u8 = 6;

pub struct Pool {
    pub kind: Kind,
    own_address: SocketAddr,
    servers: RefCell<BTreeMap<SocketAddr, Rc<Server>>>,
    listed: RefCell<Option<balancer::Pool>>,
    credentials: RefCell<Credentials>,
    list_log: RefCell<ErrorLog>,
    credentials_log: RefCell<ErrorLog>,
    now: Cell<Duration>,
    turn: Cell<usize>,
    /// How many more connections may move to the local server in this tick.
    moves_left: Cell<u8>,
}

pub struct Server {
    pub address: SocketAddr,
    state: RefCell<BackendState>,
    logged: Cell<Discriminant<Health>>,
    /// Connections made before this moment are cut. Each connection holds a receiver.
    cut: watch::Sender<Instant>,
    /// Wakes the checks, which are rare while the server has no clients.
    pub got_client: Notify,
    /// Wakes the connections at each tick at which they should go to the node's own server.
    move_to_local: Notify,
    /// Whether the move has been logged since the server last had no clients.
    logged_move: Cell<bool>,
}

impl Server {
    fn new(address: SocketAddr, now: Duration) -> Self {
        Self {
            address,
            state: RefCell::new(BackendState::new(address, now)),
            logged: Cell::new(discriminant(&Health::Unchecked)),
            cut: watch::Sender::new(Instant::now()),
            got_client: Notify::new(),
            move_to_local: Notify::new(),
            logged_move: Cell::new(false),
        }
    }

    pub fn has_clients(&self) -> bool {
        self.cut.receiver_count() > 0
    }

    pub fn is_ready(&self) -> bool {
        self.state.borrow().is_ready()
    }

    /// Counts a new connection as a client for as long as the future lives. It ends when the connection is to be cut.
    pub fn track_client(&self) -> impl Future<Output = ()> + use<> {
        if !self.has_clients() {
            self.got_client.notify_one();
            self.logged_move.set(false);
        }
        let made = Instant::now();
        let mut cut = self.cut.subscribe();
        async move { drop(cut.wait_for(|before| made < *before).await) }
    }

    fn cut_clients(&self, made_before: Instant) {
        self.state.borrow_mut().has_failed_clients |= self.has_clients();
        self.cut.send_modify(|before| *before = made_before.max(*before));
    }
}

impl Pool {
    pub fn new(kind: Kind, own_address: SocketAddr) -> Self {
        Self {
            kind,
            own_address,
            servers: RefCell::default(),
            listed: RefCell::default(),
            credentials: RefCell::default(),
            list_log: RefCell::default(),
            credentials_log: RefCell::default(),
            now: Cell::default(),
            // Nodes that start together should not all choose the same server.
            turn: Cell::new(std::process::id() as usize),
            moves_left: Cell::default(),
        }
    }

    /// Applies the current server list, and cuts the connections to servers that have been unready for too long.
    ///
    /// etcd connections also leave a member that is no longer listed, and move back to the local member. API server
    /// connections stay, because they carry sessions that nobody resumes, such as `exec`.
    pub fn tick(self: &Rc<Self>, listed: Option<&balancer::Pool>) {
        self.now.set(self.now.get() + clock::TICK);
        if let Some(listed) = listed {
            self.list_log.borrow_mut().ok_or_log(self.follow(listed));
        }
        if let Some(listed) = &*self.listed.borrow() {
            let refreshed = self.credentials.borrow_mut().refresh(listed);
            let context = || format!("waiting for the files with which each {} is checked", self.kind);
            self.credentials_log.borrow_mut().ok_or_log(refreshed.with_context(context));
        }
        let states = self.states();
        let grace = match self.kind {
            Kind::Api => balancing::API_GRACE,
            Kind::Etcd => balancing::ETCD_GRACE,
        };
        self.moves_left.set(MOVES_PER_TICK);
        for server in self.servers.borrow().values().filter(|server| server.has_clients()) {
            if balancing::should_abandon(&server.state.borrow(), &states, grace, self.now.get()) {
                tracing::warn!("{} {} is still not ready: moving its clients", self.kind, server.address);
                server.cut_clients(Instant::now());
            } else if matches!(self.kind, Kind::Etcd) && balancing::should_cut_unlisted(&server.state.borrow(), &states)
            {
                tracing::info!("{} {} has left the list: moving its clients", self.kind, server.address);
                server.cut_clients(Instant::now());
            } else if matches!(self.kind, Kind::Etcd)
                && balancing::should_move_to_local(&server.state.borrow(), &states, self.now.get())
            {
                if !server.logged_move.replace(true) {
                    tracing::info!("moving the clients of {} {} to this node's own", self.kind, server.address);
                }
                server.move_to_local.notify_waiters();
            }
        }
    }

    pub fn now(&self) -> Duration {
        self.now.get()
    }

    /// Ends when a connection to `server` is to be cut, so that its client comes back to the node's own server.
    pub async fn should_move_to_local(&self, server: &Server, last_used: &Cell<Duration>) {
        loop {
            server.move_to_local.notified().await;
            if let Some(left) = self.moves_left.get().checked_sub(1)
                && balancing::is_quiet(last_used.get(), self.now.get())
            {
                return self.moves_left.set(left);
            }
        }
    }

    fn follow(self: &Rc<Self>, listed: &balancer::Pool) -> Result<()> {
        let kind = self.kind;
        ensure!(!listed.servers.is_empty(), "keeping the last list, as the new one has no {kind}");
        ensure!(
            !listed.servers.contains(&self.own_address),
            "keeping the last list, as the new one names the balancer"
        );
        if self.listed.borrow().as_ref() == Some(listed) {
            return Ok(());
        }
        tracing::info!("the {kind}s are {:?}", listed.servers);
        let mut servers = self.servers.borrow_mut();
        for &address in &listed.servers {
            servers.entry(address).or_insert_with(|| {
                let server = Rc::new(Server::new(address, self.now.get()));
                spawn_local(check::keep_checking(self.clone(), server.clone()));
                server
            });
        }
        for (address, server) in servers.iter() {
            let mut state = server.state.borrow_mut();
            state.is_listed = listed.servers.contains(address);
            state.is_local = listed.local == Some(*address);
        }
        self.listed.replace(Some(listed.clone()));
        Ok(())
    }

    fn states(&self) -> Vec<BackendState> {
        self.servers.borrow().values().map(|server| server.state.borrow().clone()).collect()
    }

    /// The servers to try for a new connection, best first.
    pub fn candidates(&self) -> Vec<SocketAddr> {
        balancing::candidates(&self.states(), self.turn.replace(self.turn.get().wrapping_add(1)))
    }

    pub fn server(&self, address: SocketAddr) -> Option<Rc<Server>> {
        self.servers.borrow().get(&address).cloned()
    }

    pub fn clients(&self) -> Option<Clients> {
        self.credentials.borrow().clients.clone()
    }

    /// Forgets the server if it has left the list and its last client has gone, and says whether it did.
    pub fn retire(&self, server: &Server) -> bool {
        let is_done = !server.state.borrow().is_listed && !server.has_clients();
        is_done && self.servers.borrow_mut().remove(&server.address).is_some()
    }

    /// Records the result of a check that began at `began`. Newer connections are not cut: they prove the result out of
    /// date.
    pub fn observe(&self, server: &Server, health: Health, began: Instant) {
        let message = match &health {
            // A busy machine is slow now and then, which is not worth logging.
            Health::Unchecked | Health::Slow => None,
            Health::Ready => Some("is ready".into()),
            Health::Unready(why) => Some(format!("is not ready: {why}")),
            Health::Gone(why) => Some(format!("is gone: {why}")),
            Health::Refused => Some("is gone: its host refuses connections".into()),
        };
        if let Some(message) = message
            && server.logged.replace(discriminant(&health)) != discriminant(&health)
        {
            tracing::info!("{} {} {message}", self.kind, server.address);
        }
        server.state.borrow_mut().observe(health, self.now.get());
        if balancing::is_lost(&server.state.borrow(), &self.states(), self.now.get()) {
            server.cut_clients(began);
        }
    }
}
