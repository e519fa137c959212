//! Random histories, in which the nodes, the leader and the operator act in any order.

use std::cell::RefCell;

use evenkeel_api::{
    node_state::NodeState,
    rollout::{State, messages::RolloutCommand},
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};

use super::model::{Cluster, Fault, upgrade};
use crate::{
    membership::admission::assets_for,
    rollout::{advance::has_work, begin::steer, view},
};

const NODES: u8 = 6;
const TARGETS: [(&str, &str); 4] =
    [("3.6.0", "1.34.0"), ("3.5.32", "1.34.1"), ("3.6.0", "1.33.0"), ("3.5.32", "1.33.1")];

#[derive(Clone, Debug)]
enum Event {
    /// The nodes whose bits are set take a step, and then the leader does.
    Round(u8),
    Off(u8),
    On(u8),
    /// For the generation that is the goal then.
    Break(u8, Fault),
    Repair,
    Steer(RolloutCommand),
    Upgrade(usize),
}

fn event() -> impl Strategy<Value = Event> {
    let fault = prop::sample::select(&[Fault::Unfit, Fault::Fails, Fault::FailsPastNoReturn, Fault::Hangs][..]);
    let command = prop::sample::select(
        &[RolloutCommand::Pause, RolloutCommand::Resume, RolloutCommand::Resume, RolloutCommand::Abort][..],
    );
    prop_oneof![
        80 => any::<(u8, u8)>().prop_map(|(some, more)| Event::Round(some | more)),
        2 => (1..=NODES).prop_map(Event::Off),
        8 => (1..=NODES).prop_map(Event::On),
        3 => (1..=NODES, fault).prop_map(|(number, fault)| Event::Break(number, fault)),
        1 => Just(Event::Repair),
        3 => command.prop_map(Event::Steer),
        3 => (0..TARGETS.len()).prop_map(Event::Upgrade),
    ]
}

fn play(cluster: &mut Cluster, event: Event) {
    let settled = cluster.membership.generation;
    let goal = cluster.membership.goal().generation;
    match event {
        Event::Round(bits) => {
            for number in (1..=NODES).filter(|number| bits >> number & 1 == 1) {
                cluster.step(number);
            }
            cluster.lead();
        }
        Event::Off(number) => cluster.switch_off(number),
        Event::On(number) => cluster.switch_on(number),
        Event::Break(number, fault) => cluster.host(number).fault = Some((goal, fault)),
        Event::Repair => cluster.hosts.values_mut().for_each(|host| host.fault = None),
        // The operator may be refused.
        Event::Steer(command) => _ = steer(&mut cluster.membership, command),
        Event::Upgrade(index) => _ = cluster.begin(&cluster.order(upgrade(TARGETS[index].0, TARGETS[index].1))),
    }
    cluster.check();
    assert!([settled, goal].contains(&cluster.membership.generation), "it has settled on what was not the goal");
    assert!(cluster.membership.generation >= settled);
}

fn converge(cluster: &mut Cluster) {
    (1..=NODES).map(Event::On).chain([Event::Repair]).for_each(|event| play(cluster, event));
    let is_there = |it: &Cluster| {
        let is_settled = |node: &NodeState| {
            node.generations.desired.number == it.membership.generation
                && !node.generations.is_unconfirmed()
                && node.generations.following.before.is_none()
        };
        it.membership.rollout().is_none()
            && !has_work(&it.membership)
            && it.hosts.values().all(|host| is_settled(&host.node))
    };
    for _ in 0..200 {
        if is_there(cluster) {
            return;
        }
        // A failure from before the repairs can still come to light.
        [Event::Steer(RolloutCommand::Resume), Event::Round(u8::MAX)]
            .into_iter()
            .for_each(|event| play(cluster, event));
    }
    panic!("stuck at {:#?}", view::of(&cluster.membership));
}

#[test]
fn any_history_keeps_the_invariants_and_ends_on_one_generation() {
    let mut start = Cluster::with_workers(NODES - 3);
    start.secrets = None;
    let config = Config { cases: 200, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let reached = RefCell::new(Vec::new());
    let outcome = runner.run(&(0..TARGETS.len(), prop::collection::vec(event(), 0..80)), |(first, events)| {
        let mut cluster = start.clone();
        [Event::Upgrade(first)].into_iter().chain(events).for_each(|event| play(&mut cluster, event));
        reached.borrow_mut().push(cluster.rollout().state);
        converge(&mut cluster);
        let settled = cluster.specs[&cluster.membership.generation].assets.as_ref().unwrap();
        for host in cluster.hosts.values() {
            prop_assert_eq!(&host.node.generations.desired.assets, &Some(assets_for(host.node.role, settled)));
        }
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    for state in [State::Running, State::RollingBack, State::Halted, State::Done, State::RolledBack] {
        assert!(reached.borrow().contains(&state), "no history leaves a rollout {state}");
    }
}

#[test]
fn an_upgrade_after_a_halt_finishes_the_api_servers_first() {
    let mut cluster = Cluster::with_workers(0);
    cluster.host(2).fault = Some((2, Fault::Fails));
    cluster.apply(upgrade("3.5.32", "1.34.0"));
    cluster.settle();
    cluster.apply(upgrade("3.5.32", "1.34.0"));
    cluster.settle();
    assert_eq!(cluster.rollout().state, State::Done);
}
