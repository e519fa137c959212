//! Where a node stands with its cluster, as the node itself sees it: joining, a member, or out.

use std::net::{IpAddr, SocketAddr};

use evenkeel_config::{Component, Node};
use serde::{Deserialize, Serialize};

use crate::{
    diagnose::Diagnosis,
    node_api::{Milestone, Ticket},
    node_state::{Generation, NodeState},
    render::{self, Place},
    rollout::Goal,
    roster::{Controller, Endpoints, Maintenance, Member, Phase, Profile, Role, Share},
    status::Progress,
    supervise::Exit,
};

/// In a row, of one component.
pub const FALSE_STARTS_END_A_JOIN: u32 = 2;
pub const JOIN_AGAIN: &str = "remove the cause and run `evenkeel join` again; no reset is needed";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum Standing {
    /// The ticket is kept only for as long as this lasts.
    Joining {
        ticket: Ticket,
    },
    /// The join has failed for good, and the cluster is being asked to undo it.
    GivingUp {
        failure: Diagnosis,
    },
    /// The join has been undone. Nothing on the host matters to anyone.
    Undone {
        failure: Diagnosis,
    },
    Member,
    Removed,
    /// The host is a copy of the node, which runs on another.
    Duplicate {
        failure: Diagnosis,
    },
}

/// What the cluster says to a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Heard {
    Share(Box<Share>),
    /// It has been removed, or was never admitted.
    Out,
    /// Another host runs this node.
    Duplicate(Diagnosis),
}

impl NodeState {
    pub fn is_joining(&self) -> bool {
        matches!(self.standing, Standing::Joining { .. } | Standing::GivingUp { .. })
    }

    /// A join's failure is told only once the join is undone, and then its cause and not what the undoing broke.
    pub fn failure_to_tell(&self, latest: Option<Diagnosis>) -> Option<Diagnosis> {
        match &self.standing {
            Standing::Undone { failure } => Some(failure.clone()),
            _ => latest.filter(|_| !self.is_joining()),
        }
    }

    pub fn is_out(&self) -> bool {
        matches!(self.standing, Standing::Undone { .. } | Standing::Removed | Standing::Duplicate { .. })
    }

    /// Absent: it is not out.
    pub fn why_out(&self) -> Option<Diagnosis> {
        match &self.standing {
            Standing::Duplicate { failure } => Some(failure.clone()),
            _ => self.is_out().then(removed),
        }
    }

    /// The cluster has given it a subnet, or it needs none given because it is the founder.
    pub fn is_admitted(&self) -> bool {
        self.share.is_some() || self.inherited.is_none()
    }

    pub fn is_sole_controller(&self) -> bool {
        self.role == Role::Controller && self.standing == Standing::Member && self.other_controllers().next().is_none()
    }

    /// It is the whole cluster.
    pub fn is_alone(&self) -> bool {
        self.standing == Standing::Member && self.share.as_ref().is_none_or(|share| share.nodes == 1)
    }

    /// Whether the cluster's config is this node's to write.
    pub fn publishes(&self) -> bool {
        let is_settled = |goal: Goal| goal.settled == self.desired.number;
        self.is_alone() && !self.is_rolling() && (!self.desired.is_followed || self.goal().is_some_and(is_settled))
    }

    /// It is a controller that others may turn to.
    pub fn serves(&self) -> bool {
        self.role == Role::Controller
            && self.standing == Standing::Member
            && self.share.as_ref().is_none_or(|share| share.me.phase.serves())
    }

    pub fn is_in_maintenance(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.me.maintenance.pauses_repairs())
    }

    pub(crate) fn other_controllers(&self) -> impl Iterator<Item = &Controller> {
        self.share.iter().flat_map(|share| &share.controllers).filter(|controller| controller.id != self.id)
    }

    pub fn own_node_api(&self) -> SocketAddr {
        let running = self.running_generation();
        (self.identity.address, running.config.cluster.api.node_api_port).into()
    }

    /// By these it knows a controller's node API.
    pub fn pins(&self) -> Result<Vec<evenkeel_config::Sha256>, evenkeel_pki::Error> {
        let authority = evenkeel_pki::Authority::NodeApi;
        let missing = || evenkeel_pki::Error::Missing(authority.file_stem());
        evenkeel_pki::pins(self.trust.get(&authority).ok_or_else(missing)?)
    }

    /// The node APIs to try, best first. A controller that was still joining may be all that is left after a long stop.
    pub fn contacts(&self) -> Vec<SocketAddr> {
        let (mut serving, rest): (Vec<_>, Vec<_>) = self.other_controllers().partition(|other| other.phase.serves());
        // Each node begins elsewhere, so that no controller has them all.
        let turn = self.id.bytes().map(usize::from).sum::<usize>().checked_rem(serving.len());
        serving.rotate_left(turn.unwrap_or(0));
        let mut all = Vec::from_iter(self.serves().then(|| self.own_node_api()));
        all.extend(serving.into_iter().chain(rest).map(|other| other.endpoints.node_api));
        // It may have been promoted, and all others have left, before it heard of either.
        let promoted = (self.is_joining() && self.holding(Component::Etcd).seat.is_some()).then(|| self.own_node_api());
        for lead in self.leads.iter().copied().chain(promoted) {
            if !all.contains(&lead) {
                all.push(lead);
            }
        }
        all
    }

    pub fn place(&self) -> Place {
        let others = self.other_controllers().filter(|other| other.phase.serves() && !other.is_behind);
        Place {
            role: self.role,
            cluster_id: self.cluster_id.clone(),
            trust: self.trust.clone(),
            epoch: self.desired.epoch,
            holdings: self.holdings.clone(),
            voters: self.other_voters(),
            votes: self.serves(),
            others: others.filter_map(|other| other.endpoints.control_plane).collect(),
            reserves_memory: self.reserves_memory,
        }
    }

    /// Takes in what the cluster has said.
    pub fn hear(&mut self, heard: &Heard) {
        let share = match heard {
            _ if self.is_out() => return,
            Heard::Out => return self.standing = self.standing.once_out(),
            Heard::Duplicate(failure) => return self.stay_out_as_duplicate(failure.clone()),
            Heard::Share(share) => share,
        };
        // One controller can lag behind another, and a list with nobody to turn to would strand the node.
        let known = self.share.as_ref().map_or((0, 0), |known| (known.epoch, known.revision));
        let is_stale = (share.epoch, share.revision) < known || share.epoch < self.desired.epoch;
        if is_stale || share.me.id != self.id || !share.controllers.iter().any(|other| other.phase.serves()) {
            return;
        }
        if self.is_joining() {
            self.pod_subnet = share.me.pod_subnet;
            if share.me.phase.serves() {
                self.standing = Standing::Member;
            }
        }
        self.hear_of_posts(share);
        // Otherwise each change to one node would have every worker write its state.
        let heard = Share { keys: None, receipt: None, ..Share::clone(share) };
        let says_the_same =
            |known: &Share| Share { revision: heard.revision, nodes: heard.nodes, ..known.clone() } == heard;
        let is_news = match self.role {
            Role::Controller => self.share.as_ref() != Some(&heard),
            Role::Worker => !self.share.as_ref().is_some_and(says_the_same),
        };
        if is_news {
            self.share = Some(heard);
            self.receipt = share.receipt.clone();
        }
        self.leads.clear();
        self.tidy();
    }

    /// What the log should say of the change from `before`.
    pub fn news_since(&self, before: &Self) -> Vec<String> {
        let names = |node: &Self| {
            let all = node.share.iter().flat_map(|share| &share.controllers).filter(|other| other.phase.serves());
            all.map(|controller| controller.name.as_str()).collect::<Vec<_>>().join(", ")
        };
        let news = [
            (!before.is_admitted() && self.is_admitted(), format!("admitted, with the pod subnet {}", self.pod_subnet)),
            (before.is_joining() && self.standing == Standing::Member, format!("joined as a {}", self.role)),
            (!before.is_out() && self.is_out(), "this node is out of the cluster, so its components stop".into()),
            (!before.is_duplicate() && self.is_duplicate(), self.why_out().map(|why| why.message).unwrap_or_default()),
            (
                before.desired.epoch != self.desired.epoch,
                format!(
                    "the cluster was restored or recovered, and this node follows it into epoch {}",
                    self.desired.epoch
                ),
            ),
            (
                before.desired.serial != self.desired.serial,
                format!("the cluster has given up generation {}, so this node goes back", before.desired.number),
            ),
            (names(before) != names(self), format!("the controllers are {}", names(self))),
            (!before.is_in_maintenance() && self.is_in_maintenance(), "maintenance begins: repairs are paused".into()),
            (before.is_in_maintenance() && !self.is_in_maintenance(), "maintenance has ended".into()),
        ];
        news.into_iter().filter_map(|(happened, text)| happened.then_some(text)).collect()
    }

    pub fn give_up(&mut self, failure: Diagnosis) {
        if matches!(self.standing, Standing::Joining { .. }) {
            self.standing = Standing::GivingUp { failure };
        }
    }

    /// How far the join has come. `works` is true when all but the cluster's own part is verified.
    pub fn milestone(&self, can_start_etcd: bool, works: bool) -> Option<Milestone> {
        match self.standing {
            Standing::GivingUp { .. } => Some(Milestone::GaveUp),
            Standing::Joining { .. } if works => {
                Some(Milestone::Verified { seat: self.holding(Component::Etcd).seat.map(|seat| seat.id) })
            }
            Standing::Joining { .. } if can_start_etcd => Some(Milestone::Prepared),
            _ => None,
        }
    }

    /// Whether the cluster knows this node as it is, and counts it in. `talk` is how talking to the cluster goes.
    pub fn membership(&self, talk: &Progress, profile: Option<&Profile>) -> Progress {
        let me = self.share.as_ref().map(|share| &share.me);
        let waiting = me.and_then(|me| me.waiting.as_deref());
        match (&self.standing, talk) {
            (Standing::Removed, _) => Progress::Failed(removed()),
            (Standing::Undone { failure } | Standing::Duplicate { failure }, _) => Progress::Failed(failure.clone()),
            (Standing::GivingUp { failure, .. }, _) => {
                let held_up = talk.reason().or(waiting).map(|why| format!(" ({why})")).unwrap_or_default();
                Progress::Working(format!("undoing the join{held_up}, because {}", failure.message))
            }
            (_, Progress::Retrying(_) | Progress::Failed(_)) => talk.clone(),
            (Standing::Joining { .. }, _) => Progress::Working(match (me, waiting) {
                (_, Some(why)) => why.into(),
                (None, _) => "asking to be admitted".into(),
                (Some(_), _) => "waiting to be counted as a member".into(),
            }),
            _ if profile.is_none() => Progress::Pending,
            _ if me.map(|me| &me.profile) == profile => Progress::Done(()),
            _ => Progress::Working("telling the cluster of this node".into()),
        }
    }
}

impl Standing {
    fn once_out(&self) -> Self {
        match self {
            Self::GivingUp { failure, .. } | Self::Undone { failure } => Self::Undone { failure: failure.clone() },
            Self::Joining { .. } => Self::Undone {
                failure: Diagnosis::new(
                    "the join was called off, by an operator or because this host was silent for too long",
                )
                .hint("run `evenkeel join` again"),
            },
            Self::Member | Self::Removed | Self::Duplicate { .. } => Self::Removed,
        }
    }
}

pub fn removed() -> Diagnosis {
    Diagnosis::new("this node has been removed from its cluster")
        .hint("`evenkeel reset` wipes the host, and then it can join or found one")
}

/// What a node tells the cluster of itself.
pub fn profile(generation: &Generation, endpoints: Endpoints, resolvers: &[IpAddr]) -> Profile {
    let Node { labels, taints, .. } = generation.node().cloned().unwrap_or_default();
    Profile { endpoints, labels, taints, resolvers: resolvers.to_vec() }
}

/// The profile with which a node applies, before it has keys to be rendered with.
pub fn first_profile(node: &NodeState) -> Option<Profile> {
    let Generation { config, document, .. } = &node.desired;
    let endpoints = render::preview(config, *document, &node.identity, node.role).ok()?.endpoints()?;
    Some(profile(&node.desired, endpoints, &[]))
}

/// Whether an exit looks like one that no retry can cure.
pub fn is_false_start(exit: Exit, was_healthy: bool, log: &str) -> bool {
    // With these, etcd says that the membership has moved on, or could not be read just then.
    const PASSING: [&str; 6] = [
        "permanently removed from the cluster",
        "error validating peerURLs",
        "member count is unequal",
        "cannot fetch cluster info",
        "could not retrieve cluster information",
        "has already been bootstrapped",
    ];
    matches!(exit, Exit::Status(_)) && !was_healthy && !PASSING.iter().any(|sign| log.contains(sign))
}

/// The founder's own entry in a new roster.
pub fn founding_member(node: &NodeState, profile: Profile) -> Result<Member, evenkeel_pki::Error> {
    Ok(Member {
        id: node.id.clone(),
        identity: node.identity.clone(),
        role: node.role,
        key: node.key.digest()?,
        phase: Phase::Member,
        pod_subnet: node.pod_subnet,
        profile,
        // Before all others, whatever the clocks say.
        admitted_at: 0,
        token: None,
        seat: None,
        posts: Default::default(),
        maintenance: Maintenance::Off,
        waiting: None,
        is_adrift: false,
        is_behind: false,
        course: Default::default(),
    })
}

#[cfg(test)]
pub(crate) mod tests {
    use evenkeel_config::Secret;

    use super::*;
    use crate::{
        node_state::tests::running,
        roster::{ControlPlane, Seat},
    };

    fn endpoints(last: u8) -> Endpoints {
        let at = |port| SocketAddr::from(([192, 0, 2, last], port));
        let control_plane = Some(ControlPlane { api: at(6443), etcd: at(2379), etcd_peer: at(2380) });
        Endpoints { node_api: at(6442), kubelet: at(10250), control_plane }
    }

    /// What `node` is told beside one other controller.
    pub fn share(node: &NodeState, phase: Phase) -> Share {
        let me = Member { phase, ..founding_member(node, profile(&node.desired, endpoints(1), &[])).unwrap() };
        let other = Controller {
            id: "other".into(),
            name: "n2".into(),
            key: me.key,
            phase: Phase::Member,
            endpoints: endpoints(2),
            posts: Default::default(),
            is_behind: false,
        };
        Share {
            epoch: 1,
            revision: 5,
            controllers: vec![other],
            nodes: 2,
            ..crate::roster::Roster::default().share_of(&me)
        }
    }

    fn joiner() -> NodeState {
        let ticket = Ticket { id: "id".into(), secret: Secret::new("hunter2") };
        let standing = Standing::Joining { ticket };
        NodeState { standing, leads: vec![endpoints(9).node_api], inherited: Some(1), ..running() }
    }

    fn told(mut node: NodeState, phase: Phase, change: impl FnOnce(&mut Share)) -> NodeState {
        let mut share = share(&node, phase);
        change(&mut share);
        node.hear(&Heard::Share(share.into()));
        node
    }

    fn seat(id: &str) -> Option<Seat> {
        Some(Seat { id: id.into(), initial_cluster: String::new() })
    }

    #[test]
    fn a_member_has_forgotten_its_token_and_keeps_its_seat() {
        let seated = told(joiner(), Phase::Prepared, |share| share.me.seat = seat("a"));
        assert_eq!(
            (seated.place().votes, seated.contacts()),
            (false, vec![endpoints(2).node_api, endpoints(1).node_api])
        );
        let member = told(seated, Phase::Member, |_| ());
        assert!(!serde_json::to_string(&member).unwrap().contains("hunter2"));
        assert_eq!(member.holding(Component::Etcd).seat, seat("a"));
        assert_eq!(member.contacts(), [endpoints(1).node_api, endpoints(2).node_api]);
    }

    #[test]
    fn an_old_or_empty_list_leaves_the_last_good_one() {
        let node = told(running(), Phase::Member, |_| ());
        assert_eq!(told(node.clone(), Phase::Draining, |share| share.revision = 4), node);
        assert_eq!(told(node.clone(), Phase::Member, |share| share.controllers.clear()), node);
    }

    #[test]
    fn a_worker_stores_nothing_for_a_change_to_another_node() {
        let worker = told(NodeState { role: Role::Worker, ..running() }, Phase::Member, |_| ());
        let later = |share: &mut Share| (share.revision, share.nodes) = (9, 3);
        assert_eq!(told(worker.clone(), Phase::Member, later), worker);
        assert_eq!(told(worker, Phase::Draining, later).share.unwrap().revision, 9);
    }

    #[test]
    fn only_a_join_is_undone_and_nothing_brings_a_removed_node_back() {
        let [mut failed, mut member] = [joiner(), running()];
        for node in [&mut failed, &mut member] {
            node.give_up(Diagnosis::new("bad flag"));
            node.hear(&Heard::Out);
        }
        assert!(matches!(&failed.standing, Standing::Undone { failure } if failure.message == "bad flag"));
        assert_eq!(failed.failure_to_tell(Some(Diagnosis::new("etcd exited"))).unwrap().message, "bad flag");
        assert_eq!(told(member, Phase::Member, |_| ()).standing, Standing::Removed);
    }

    #[test]
    fn only_a_component_that_cannot_start_ends_a_join() {
        let flag = "unknown flag: --foo";
        assert!(is_false_start(Exit::Status(1), false, flag));
        assert!(!is_false_start(Exit::Signal(9), false, flag));
        assert!(!is_false_start(Exit::Status(1), true, "leaderelection lost"));
        assert!(!is_false_start(Exit::Status(1), false, "member count is unequal"));
    }

    #[test]
    fn a_join_is_not_done_before_the_cluster_says_so() {
        let done = |node: NodeState| {
            let profile = profile(&node.desired, endpoints(1), &[]);
            node.membership(&Progress::Pending, Some(&profile)).done().is_some()
        };
        assert!(!done(told(joiner(), Phase::Verified, |_| ())));
        assert!(done(told(joiner(), Phase::Member, |_| ())));
    }
}
