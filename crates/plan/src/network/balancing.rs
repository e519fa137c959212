//! The balancer's decisions: where a new connection goes, and when old ones are cut.

use std::{net::SocketAddr, time::Duration};

use evenkeel_api::balancer::{Backends, FORMAT};

/// How long an etcd member that still takes connections may fail its checks before its clients are moved.
pub const ETCD_GRACE: Duration = Duration::from_secs(3);
/// Longer, because an API server fails its checks until it has been moved from a frozen etcd member.
pub const API_GRACE: Duration = Duration::from_secs(10);
/// How long clients with nowhere else to go wait for a silent host. Their connections outlive a short break.
const SILENCE_GRACE: Duration = Duration::from_secs(15);
/// After an outage of all servers one recovers first. That is no reason to leave the others.
const HEAD_START: Duration = Duration::from_millis(1500);
/// How long the node's own etcd member must have been ready before connections are brought to it.
const SETTLED: Duration = Duration::from_secs(1);
/// The same for one whose clients have been cut before, so that they do not move back and forth on an overloaded host.
const SETTLED_AGAIN: Duration = Duration::from_secs(60);
/// A connection that has carried nothing for so long, to a member that is ready, has no request under way.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Unchecked,
    Ready,
    /// The answer to a check is overdue.
    Slow,
    /// It takes connections, but fails its check.
    Unready(String),
    /// Its host cannot be reached, or does not answer at all.
    Gone(String),
    /// Its host refuses the connection.
    Refused,
}

impl Health {
    fn is_absent(&self) -> bool {
        matches!(self, Self::Gone(_) | Self::Refused)
    }
}

/// What is known of a server. Times are on a clock that stands still while the balancer gets no CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendState {
    pub address: SocketAddr,
    pub is_local: bool,
    /// A server that has left the list gets no new connections, and is watched until the old ones end.
    pub is_listed: bool,
    pub health: Health,
    /// When it last became ready, or ceased to be.
    pub since: Duration,
    /// Its clients have been cut at some time, because it was lost or abandoned.
    pub has_failed_clients: bool,
    gone_since: Option<Duration>,
}

impl BackendState {
    pub fn new(address: SocketAddr, now: Duration) -> Self {
        Self {
            address,
            is_local: false,
            is_listed: true,
            health: Health::Unchecked,
            since: now,
            has_failed_clients: false,
            gone_since: None,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.health == Health::Ready
    }

    pub fn observe(&mut self, health: Health, now: Duration) {
        if health == Health::Slow && matches!(self.health, Health::Unready(_)) {
            return;
        }
        if self.is_ready() != (health == Health::Ready) || self.health == Health::Unchecked {
            self.since = now;
        }
        self.gone_since = match health {
            Health::Gone(_) => self.gone_since.or(Some(now)),
            _ => None,
        };
        self.health = health;
    }

    fn rank(&self) -> u8 {
        match self.health {
            Health::Ready => 0,
            Health::Unchecked | Health::Slow => 1,
            // It may have started this instant, and asking this host costs no time.
            Health::Gone(_) | Health::Refused if self.is_local => 1,
            Health::Unready(_) => 2,
            Health::Gone(_) | Health::Refused => 3,
        }
    }
}

/// The servers to try for the connection with the number `turn`, best first. None that is listed is left out, because
/// a check can be out of date, or fail for a reason that the client does not mind.
pub fn candidates(servers: &[BackendState], turn: usize) -> Vec<SocketAddr> {
    let preference = |server: &&BackendState| (server.rank(), !server.is_local);
    let mut listed: Vec<_> = servers.iter().filter(|server| server.is_listed).collect();
    listed.sort_by_key(preference);
    for equals in listed.chunk_by_mut(|one, other| preference(one) == preference(other)) {
        equals.rotate_left(turn % equals.len());
    }
    listed.iter().map(|server| server.address).collect()
}

/// Whether the clients of a server that is there but not ready would be better off elsewhere.
pub fn should_abandon(server: &BackendState, servers: &[BackendState], grace: Duration, now: Duration) -> bool {
    let lasted = |server: &BackendState| now.saturating_sub(server.since);
    matches!(server.health, Health::Slow | Health::Unready(_))
        && lasted(server) >= grace
        && servers.iter().any(|other| other.is_listed && other.is_ready() && lasted(other) >= HEAD_START)
}

/// Whether an etcd member that has left the list should have its connections cut. Its clients never leave by
/// themselves, and it may be about to be removed, or hold wrong data.
pub fn should_cut_unlisted(server: &BackendState, servers: &[BackendState]) -> bool {
    !server.is_listed && servers.iter().any(|other| other.is_listed && other.is_ready())
}

/// Whether the check that has just ended is a reason to cut the server's connections.
pub fn is_lost(server: &BackendState, servers: &[BackendState], now: Duration) -> bool {
    let has_alternative = servers.iter().any(|other| other.is_listed && !other.health.is_absent());
    server.health == Health::Refused
        || server.gone_since.is_some_and(|since| has_alternative || now.saturating_sub(since) >= SILENCE_GRACE)
}

/// Whether the quiet connections to another node's etcd member should be cut, so that they return to the node's own.
///
/// An API server has one for each kind of resource, over 60. If they are left with another host and that host dies,
/// all repeat their TLS handshakes at once, and no request is served until they have.
pub fn should_move_to_local(server: &BackendState, servers: &[BackendState], now: Duration) -> bool {
    let has_settled = |local: &BackendState| {
        let needed = if local.has_failed_clients { SETTLED_AGAIN } else { SETTLED };
        now.saturating_sub(local.since) >= needed
    };
    !server.is_local
        && server.is_ready()
        && servers.iter().any(|local| local.is_local && local.is_listed && local.is_ready() && has_settled(local))
}

/// Whether cutting a connection would break only watches, which their clients resume.
pub fn is_quiet(last_used: Duration, now: Duration) -> bool {
    now.saturating_sub(last_used) > QUIET
}

/// Reads the balancer's file, or says why it is of no use.
pub fn parse(bytes: &[u8]) -> Result<Backends, String> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u32,
    }
    let damaged = |error| format!("it is damaged: {error}");
    match serde_json::from_slice(bytes).map_err(damaged)? {
        Versioned { format: FORMAT } => serde_json::from_slice(bytes).map_err(damaged),
        Versioned { format } => Err(format!("it has format {format}, and this binary reads format {FORMAT}")),
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn unready() -> Health {
        Unready("no leader".into())
    }

    fn gone() -> Health {
        Gone("no answer".into())
    }

    /// Servers on the ports 0, 1 and so on. The first is local.
    fn servers<const N: usize>(healths: [Health; N]) -> Vec<BackendState> {
        let server = |(port, health)| BackendState {
            health,
            is_local: port == 0,
            ..BackendState::new(([192, 0, 2, 1], port).into(), at(0))
        };
        (0..).zip(healths).map(server).collect()
    }

    fn order(servers: &[BackendState], turn: usize) -> Vec<u16> {
        candidates(servers, turn).iter().map(SocketAddr::port).collect()
    }

    #[test]
    fn a_ready_local_server_is_always_first() {
        assert!((0..4).all(|turn| order(&servers([Ready, Ready, Ready]), turn)[0] == 0));
    }

    #[test]
    fn the_other_ready_servers_take_even_turns() {
        let servers = servers([Slow, Ready, gone(), Ready]);
        assert_eq!([0, 1, 2].map(|turn| order(&servers, turn)), [[1, 3, 0, 2], [3, 1, 0, 2], [1, 3, 0, 2]]);
    }

    #[test]
    fn with_none_ready_all_are_tried_and_the_likeliest_first() {
        assert_eq!(order(&servers([unready(), gone(), unready(), Slow]), 0), [3, 0, 2, 1]);
        assert_eq!(order(&servers([gone(), gone(), unready(), Unchecked]), 0), [0, 3, 2, 1]);
        assert_eq!(order(&servers([Refused, Refused, unready(), Unchecked]), 0), [0, 3, 2, 1]);
    }

    #[test]
    fn a_server_that_left_the_list_is_neither_tried_nor_an_alternative() {
        let mut servers = servers([unready(), Ready]);
        servers[1].is_listed = false;
        assert_eq!(order(&servers, 0), [0]);
        assert!(!should_abandon(&servers[0], &servers, ETCD_GRACE, at(60)));
    }

    #[test]
    fn a_server_is_abandoned_once_its_trouble_has_lasted_whatever_form_it_takes() {
        let mut servers = servers([Ready, Ready]);
        assert!(!should_abandon(&servers[0], &servers, ETCD_GRACE, at(60)));
        servers[0].observe(Slow, at(60));
        servers[0].observe(unready(), at(61));
        servers[0].observe(Slow, at(62));
        assert_eq!(servers[0].health, unready());
        assert!(!should_abandon(&servers[0], &servers, ETCD_GRACE, at(62)));
        assert!(should_abandon(&servers[0], &servers, ETCD_GRACE, at(63)));
    }

    #[test]
    fn an_outage_of_all_servers_cuts_nothing_even_as_it_ends() {
        let mut servers = servers([unready(), unready()]);
        assert!(!should_abandon(&servers[0], &servers, ETCD_GRACE, at(60)));
        servers[1].observe(Ready, at(60));
        assert!(!should_abandon(&servers[0], &servers, ETCD_GRACE, at(61)));
        assert!(should_abandon(&servers[0], &servers, ETCD_GRACE, at(62)));
    }

    #[test]
    fn an_api_server_keeps_its_clients_while_it_is_moved_from_a_frozen_etcd_member() {
        let servers = servers([unready(), Ready]);
        assert!(!should_abandon(&servers[0], &servers, API_GRACE, at(9)));
        assert!(should_abandon(&servers[0], &servers, API_GRACE, at(10)));
    }

    #[test]
    fn a_server_is_lost_at_once_if_it_refuses_or_another_is_there() {
        for (own, other, lost) in [
            (Refused, gone(), true),
            (gone(), Ready, true),
            (gone(), Slow, true),
            (gone(), unready(), true),
            (gone(), Unchecked, true),
            (gone(), gone(), false),
            (gone(), Refused, false),
            (unready(), Ready, false),
        ] {
            let mut servers = servers([Ready, other]);
            servers[0].observe(own, at(60));
            assert_eq!(is_lost(&servers[0], &servers, at(60)), lost, "{servers:?}");
        }
    }

    #[test]
    fn with_nowhere_else_to_go_only_a_long_unbroken_silence_cuts() {
        let mut servers = servers([Ready, Ready]);
        servers[1].is_listed = false;
        let mut lost_after = |health, seconds| {
            servers[0].observe(health, at(seconds));
            is_lost(&servers[0], &servers, at(seconds))
        };
        assert!(!lost_after(gone(), 10));
        assert!(!lost_after(unready(), 12));
        assert!(!lost_after(gone(), 60));
        assert!(!lost_after(gone(), 74));
        assert!(lost_after(gone(), 75));
    }

    #[test]
    fn connections_move_only_from_a_ready_server_to_a_local_one_that_has_settled() {
        let mut servers = servers([Unchecked, Ready, Slow]);
        let leaving = |servers: &[BackendState], now| {
            [0, 1, 2].map(|index| should_move_to_local(&servers[index], servers, at(now)))
        };
        assert_eq!(leaving(&servers, 9), [false; 3]);
        servers[0].observe(Ready, at(10));
        assert_eq!(leaving(&servers, 10), [false; 3]);
        assert_eq!(leaving(&servers, 11), [false, true, false]);
        servers[0].is_listed = false;
        assert_eq!(leaving(&servers, 11), [false; 3]);
    }

    #[test]
    fn a_server_that_has_failed_its_clients_gets_them_back_only_after_an_unbroken_minute() {
        let mut servers = servers([Ready, Ready]);
        servers[0].has_failed_clients = true;
        servers[0].observe(Slow, at(50));
        servers[0].observe(Ready, at(51));
        assert!(!should_move_to_local(&servers[1], &servers, at(110)));
        assert!(should_move_to_local(&servers[1], &servers, at(111)));
    }

    #[test]
    fn a_newer_format_is_named_and_not_called_damaged() {
        assert_eq!(parse(br#"{"format": 2}"#).unwrap_err(), "it has format 2, and this binary reads format 1");
        assert!(parse(br#"{"format": 1}"#).unwrap_err().starts_with("it is damaged: missing field `api`"));
    }
}
