use std::collections::BTreeSet;

use super::*;

fn nodes(controllers: u8, workers: u8) -> Nodes {
    let role = |host| if host <= controllers { Role::Controller } else { Role::Worker };
    (1..=controllers + workers).map(|host| (host, role(host))).collect()
}

fn rounds(seed: u64, nodes: Nodes) -> Vec<Round> {
    Schedule::new(seed, nodes, &Kind::ALL).take(300).collect()
}

fn kinds(rounds: &[Round]) -> BTreeSet<Kind> {
    rounds.iter().flat_map(|round| &round.events).map(|event| event.fault.kind()).collect()
}

#[test]
fn a_seed_gives_one_schedule_with_every_kind() {
    let first = rounds(1, nodes(3, 1));
    assert_eq!(first, rounds(1, nodes(3, 1)));
    assert_ne!(first, rounds(2, nodes(3, 1)));
    assert_eq!(kinds(&first), Kind::ALL.into());
}

/// The end-to-end test runs these two rounds, and this finds a change to them with no cluster.
#[test]
fn the_short_run_hits_the_pods_as_well_as_etcd() {
    let rounds = Vec::from_iter(Schedule::new(59, nodes(3, 0), &Kind::ALL).take(2));
    let drawn = kinds(&rounds);
    assert!(drawn.is_superset(&[Kind::Corruption, Kind::FlushRules, Kind::DeleteBridge].into()), "{drawn:?}");
    assert!(!drawn.contains(&Kind::Membership) && !drawn.contains(&Kind::Rollout), "these take long: {drawn:?}");
    let mut events = rounds.iter().flat_map(|round| &round.events);
    assert!(events.any(|event| matches!(event.fault, Fault::PowerCut { damage: Some(_) })));
}

#[test]
fn only_the_chosen_kinds_are_drawn_and_a_schedule_with_none_to_draw_ends() {
    let chosen = [Kind::Freeze, Kind::OneWay];
    assert_eq!(kinds(&Vec::from_iter(Schedule::new(1, nodes(3, 0), &chosen).take(20))), chosen.into());
    assert_eq!(Schedule::new(1, nodes(1, 0), &[Kind::Corruption, Kind::Membership]).next(), None);
}

#[test]
fn a_majority_of_the_voters_always_keeps_its_data() {
    for shape in [nodes(1, 1), nodes(2, 1), nodes(3, 1), nodes(5, 0)] {
        let mut before = shape.clone();
        for round in rounds(3, shape) {
            let voters = before.values().filter(|role| **role == Role::Controller).count();
            let is_lost = |event: &&Event| match event.fault {
                Fault::Operation(Operation::Leave) => before[&event.host] == Role::Controller,
                fault => fault.kind() == Kind::Corruption,
            };
            assert!(voters - round.events.iter().filter(is_lost).count() > voters / 2, "{round:?}");
            before = round.nodes;
        }
    }
}

#[test]
fn a_node_that_left_joins_in_the_next_round_with_its_role() {
    let all = rounds(4, nodes(3, 1));
    let returns: Vec<_> = all.windows(2).filter(|pair| !pair[0].is_whole).collect();
    assert!(returns.len() > 10);
    for pair in returns {
        assert_eq!((pair[0].nodes.len(), &pair[1].nodes), (3, &nodes(3, 1)));
        assert!(matches!(pair[1].events[0].fault, Fault::Operation(Operation::Join(_))));
    }
}

#[test]
fn a_stretch_never_parts_a_leaving_from_the_return() {
    let range = |first, most| Schedule::new(4, nodes(3, 1), &Kind::ALL).range(first, most);
    let all = rounds(4, nodes(3, 1));
    assert_eq!(Vec::from_iter(range(1, None).take(all.len())), all);
    let leaving = all.iter().find(|round| !round.is_whole).unwrap().number;
    assert_eq!(Vec::from_iter(range(leaving, Some(1)).map(|round| round.number)), [leaving, leaving + 1]);
    assert_eq!(range(leaving + 1, Some(1)).next().unwrap().number, leaving + 2);
}

#[test]
fn nothing_is_done_inside_a_host_that_is_off() {
    for round in rounds(5, nodes(3, 1)) {
        for cut in round.events.iter().filter(|event| event.fault.kind() == Kind::PowerCut) {
            let inside = round
                .events
                .iter()
                .filter(|event| *event != cut && event.host == cut.host && event.fault.needs_power());
            let mut times = inside.flat_map(|event| [event.start, event.end]);
            assert!(times.all(|time| time < cut.start || time > cut.end), "{round:?}");
        }
    }
}
