mod auxiliaries;
mod datastores;
mod rebuilds;

use evenkeel_api::etcd::{Cause, MemberReport, ReportedState, member_name};

use super::*;
use crate::etcd::members::{executor::plan_still_holds, timers::MemberTimers};

const ETCD: Component = Component::Etcd;
const NOTHING: [&str; 0] = [];

impl World {
    fn etcd_member(&mut self, node: &str, component: Component) -> &mut EtcdMember {
        self.member(node).etcd_members.get_mut(&component).unwrap()
    }

    fn sockets(&mut self, node: &str, component: Component) -> Sockets {
        let port = match component {
            Component::Auxiliary(number) => u16::from(number) * 10_000 + 2379,
            Component::Datastore(_) => 2479,
            _ => 2379,
        };
        let at = |port| SocketAddr::from((self.membership.members[node].identity.address, port));
        Sockets { client: at(port), peer: at(port + 1) }
    }

    fn say(&mut self, node: &str, component: Component, claim: ReportedState) {
        let reports = [(component, MemberReport { sockets: self.sockets(node, component), claim })].into();
        apply_reports(&mut self.membership, node, &reports, &self.policy, self.now);
    }

    fn id_of(&mut self, node: &str, component: Component) -> String {
        self.etcd_member(node, component).member_state.id().unwrap().into()
    }

    fn peer_at(&mut self, node: &str, component: Component) -> &mut Peer {
        let url = self.sockets(node, component).peer_url();
        let mut peers = self.datastores.iter_mut().chain([&mut self.etcd]).flat_map(|etcd| &mut etcd.peers);
        peers.find(|peer| peer.peer_urls.contains(&url)).unwrap()
    }

    /// The member goes on answering only if it has merely diverged.
    fn fail(&mut self, node: &str, component: Component, cause: Cause) {
        let id = self.id_of(node, component);
        self.peer_at(node, component).silence = LONG.filter(|_| cause != Cause::Diverged);
        self.say(node, component, ReportedState::Broken { id, cause });
    }

    /// The node starts the member that it was assigned.
    fn start_member(&mut self, node: &str, component: Component) {
        let id = self.id_of(node, component);
        let peer = self.peer_at(node, component);
        peer.name = member_name(node, component);
        peer.silence = None;
        self.say(node, component, ReportedState::Holds { id });
    }

    fn fill(&mut self, node: &str, component: Component) {
        self.say(node, component, ReportedState::Ready);
        self.settle();
        self.start_member(node, component);
        self.settle();
        assert!(matches!(self.etcd_member(node, component).member_state, EtcdMemberState::Voting { .. }));
    }

    fn join(&mut self, number: u8) {
        let node = format!("n{number}");
        self.prepare_joiner(number);
        self.start(&node);
        self.set(&node, Phase::Verified);
        while self.member(&node).phase != Phase::Member {
            self.step().unwrap();
        }
    }

    fn is_at_rest(&self) -> bool {
        self.decision() == Decision::Rest && !has_work(&self.membership, &self.policy)
    }
}

#[test]
fn the_first_etcd_member_comes_from_its_first_report_and_a_repeated_report_changes_nothing() {
    let mut world = World::with_voters(1);
    world.member("n1").etcd_members.clear();
    assert_eq!(list_endpoints(&world.membership, EtcdCluster::Main), [("10.0.0.1:2379".parse().unwrap(), None)]);
    world.say("n1", ETCD, ReportedState::Ready);
    assert!(world.member("n1").etcd_members.is_empty());
    world.say("n1", ETCD, ReportedState::Holds { id: "1".into() });
    let converged = world.membership.clone();
    world.etcd_member("n1", ETCD).waiting = Some("a wait that is over".into());
    world.say("n1", ETCD, ReportedState::Holds { id: "1".into() });
    assert_eq!(world.membership, converged);
    assert!(world.is_at_rest() && clusters_to_list(&world.membership, &world.policy).is_empty());
    assert_eq!(list_endpoints(&world.membership, EtcdCluster::Main)[0].1.as_deref(), Some("1"));
}

#[test]
fn workers_joiners_and_other_components_have_no_etcd_members() {
    let mut world = World::with_voters(1);
    world.add(2, Role::Worker, Phase::Member);
    world.add(3, Role::Controller, Phase::Prepared);
    let before = world.membership.clone();
    for (node, component) in [("n2", ETCD), ("n3", ETCD), ("n1", Component::Kubelet)] {
        world.say(node, component, ReportedState::Holds { id: "7".into() });
    }
    assert_eq!(world.membership, before);
}

#[test]
fn a_voter_follows_its_nodes_address_and_a_learner_is_replaced() {
    let mut world = World::with_voters(3);
    world.member("n2").identity.address = [10, 0, 9, 2].into();
    world.say("n2", ETCD, ReportedState::Holds { id: "2".into() });
    assert!(has_work(&world.membership, &world.policy));
    assert_eq!(
        world.settle(),
        ["n2: moved the etcd voter 2 to https://10.0.9.2:2380", "n2: its etcd is listed at its new address"]
    );
    assert!(world.is_at_rest());

    world.fail("n3", ETCD, Cause::Wiped);
    world.settle();
    world.say("n3", ETCD, ReportedState::Ready);
    world.settle();
    world.member("n3").identity.address = [10, 0, 9, 3].into();
    world.say("n3", ETCD, ReportedState::Ready);
    let steps = world.settle();
    assert_eq!(steps[0], "n3: removed the etcd learner a1");
    assert_eq!(steps[2], "n3: added an etcd learner at https://10.0.9.3:2380");
}

#[test]
fn two_voters_can_swap_their_addresses() {
    let mut world = World::with_voters(3);
    let [second, third] = ["n2", "n3"].map(|node| world.member(node).identity.address);
    for (node, address, id) in [("n2", third, "2"), ("n3", second, "3")] {
        world.member(node).identity.address = address;
        world.say(node, ETCD, ReportedState::Holds { id: id.into() });
    }
    let steps = world.settle();
    assert!(steps[0].ends_with(":1") && world.is_at_rest(), "{steps:?}");
    assert_eq!(["n2", "n3"].map(|node| world.peer_at(node, ETCD).id), [2, 3]);
}

#[test]
fn the_only_voter_that_the_others_know_stays_until_they_know_another() {
    let mut world = World::with_voters(2);
    world.set("n2", Phase::Departing);
    let [staying, leaving] = ["n1", "n2"].map(|node| world.sockets(node, ETCD).client);
    world.agent("n1").sends_to = Some(vec![leaving]);
    assert_eq!(world.reason("n2"), Reason::OnlyKnownVoter);
    world.agent("n1").sends_to = Some(vec![staying, leaving]);
    assert_eq!(world.settle()[0], "n2: removed the etcd voter 2");
}

#[test]
fn a_plan_no_longer_holds_once_a_member_has_recovered() {
    let mut world = World::with_voters(3);
    world.fail("n3", ETCD, Cause::Damaged);
    let planned = world.membership.clone();
    world.etcd_member("n3", ETCD).waiting = Some("a reason does not count".into());
    assert!(plan_still_holds(&planned, &world.membership));
    world.say("n3", ETCD, ReportedState::Holds { id: "3".into() });
    assert!(!plan_still_holds(&planned, &world.membership));
    assert!(!MembershipChange::EtcdMember(ETCD, EtcdMemberChange::Vacate(None)).apply(
        &planned.members["n3"],
        0,
        &mut world.membership
    ));
}

#[test]
fn the_timers_measure_queueing_silence_and_steadiness() {
    let mut world = World::with_voters(3);
    let mut timers = MemberTimers::default();
    world.add(4, Role::Controller, Phase::Prepared);
    let observe = |timers: &mut MemberTimers, world: &World, second| {
        let clock = Duration::from_secs(second);
        let mut observed = timers.begin(&world.membership, &world.policy, world.agents.clone(), clock, 0);
        timers.add_list(&mut observed, world.etcd.clone(), &world.membership, clock);
        let etcd = &observed.etcd[&EtcdCluster::Main];
        let queued = observed.queued[&("n4".into(), ETCD)];
        (queued.as_secs(), etcd.steady_for.as_secs(), etcd.peers[2].silence.map(|silence| silence.as_secs()))
    };
    assert_eq!([10, 14].map(|second| observe(&mut timers, &world, second)), [(0, 0, None), (4, 4, None)]);
    world.kill("n3");
    assert_eq!([15, 17].map(|second| observe(&mut timers, &world, second)), [(5, 0, Some(0)), (7, 2, Some(2))]);
    timers.list_failed(EtcdCluster::Main);
    assert_eq!(observe(&mut timers, &world, 18), (8, 0, Some(3)));
}
