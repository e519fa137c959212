//! Drives the real decisions about etcd through seeded histories of faults. See docs/simulator.md.
#![cfg(test)]

mod checker;
mod etcd;
mod faults;
mod harm;
mod health_check;
mod heartbeat;
mod history;
mod hosts;
mod leader;
mod node;
mod pass;
mod supervisor;
mod survey;
mod world;

use std::{collections::BTreeMap, ops::Range, thread};

use evenkeel_plan::etcd::members::Rule;

use crate::{
    harm::{Harm, Safeguard},
    history::{End, Theme},
};

const SEEDS: &str = "EVENKEEL_SIM_SEEDS";

#[derive(Debug, Default)]
struct Tally {
    /// The seeds that ended in each way.
    ends: BTreeMap<End, Vec<u64>>,
    rebuilds: u32,
    retirements: u32,
}

/// `EVENKEEL_SIM_SEEDS` names one seed, or a range such as `0..5000`.
fn seeds_or(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var(SEEDS) else { return default };
    let number = |text: &str| text.parse::<u64>().unwrap_or_else(|_| panic!("{SEEDS} is neither N nor FIRST..END"));
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

fn trace_of(seed: u64) -> String {
    history::run(seed, None, true).trace.join("\n")
}

fn run_all(seeds: Range<u64>, threads: usize) -> Tally {
    let run = |seed| {
        let history = std::panic::catch_unwind(|| history::run(seed, None, false));
        (seed, history.unwrap_or_else(|_| panic!("replay this with {SEEDS}={seed}")))
    };
    let mut tally = Tally::default();
    thread::scope(|scope| {
        let batches = (0..threads).map(|first| seeds.clone().skip(first).step_by(threads));
        let workers: Vec<_> = batches.map(|seeds| scope.spawn(move || seeds.map(run).collect::<Vec<_>>())).collect();
        for (seed, history) in workers.into_iter().flat_map(|worker| worker.join().unwrap()) {
            tally.ends.entry(history.end).or_default().push(seed);
            tally.rebuilds += history.rebuilds;
            tally.retirements += history.retirements;
        }
    });
    tally
}

fn assert_harmless(seeds: Range<u64>, threads: usize) {
    let count = seeds.clone().count();
    let tally = run_all(seeds.clone(), threads);
    for (end, seeds) in &tally.ends {
        println!("{:>7} {end:?}, as in {:?}", seeds.len(), &seeds[..seeds.len().min(12)]);
    }
    println!("{} rebuilds, {} retirements", tally.rebuilds, tally.retirements);
    if let Some((End::Harmed(harm), seeds)) = tally.ends.last_key_value() {
        panic!("{}\n{harm:?}; replay this with {SEEDS}={}", trace_of(seeds[0]), seeds[0]);
    }
    if count == 1 {
        println!("{}", trace_of(seeds.start));
    } else if count >= 500 {
        // Histories that all lose their quorum, or never repair anything, would pass and prove nothing.
        assert!(tally.ends[&End::Converged].len() > count / 2);
        assert!(tally.rebuilds as usize > count / 10 && tally.retirements as usize > count / 10);
    }
}

#[test]
fn no_history_comes_to_harm() {
    assert_harmless(seeds_or(0..500), 1);
}

#[test]
#[ignore = "takes minutes"]
fn none_of_a_hundred_thousand_histories_comes_to_harm() {
    assert_harmless(seeds_or(0..100_000), thread::available_parallelism().map_or(1, usize::from));
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..9 {
        assert_eq!(trace_of(seed), trace_of(seed));
        assert_eq!(history::run(seed, None, false).end, history::run(seed, None, true).end);
    }
}

/// What each safeguard prevents, and the theme in which that shows soonest.
fn purpose_of(safeguard: Safeguard) -> (Harm, Theme) {
    match safeguard {
        Safeguard::Cluster(rule) => match rule {
            Rule::OthersHaveQuorum => (Harm::RebuildWithoutQuorum, Theme::Corruption),
            Rule::QuorumRemains => (Harm::QuorumLost, Theme::Leaves),
            Rule::ProvenList => (Harm::NeedlessRebuild, Theme::Partitions),
            Rule::OneAtATime => (Harm::TwoChangesAtOnce, Theme::Joins),
            Rule::BootstrapOnce => (Harm::SecondBootstrap, Theme::Datastore),
            Rule::RemovedStaysOut => (Harm::RemovedNodeReturned, Theme::Operator),
            Rule::BackOff => (Harm::NoBackOff, Theme::BadDisk),
            Rule::Paused => (Harm::RebuildWhilePaused, Theme::Operator),
            Rule::LiveLearner => (Harm::QuorumLost, Theme::Joins),
            Rule::VotersAgree => (Harm::NeedlessRebuild, Theme::Divergence),
            Rule::EnoughPermanent => (Harm::RetiredEarly, Theme::Auxiliaries),
            Rule::Unused => (Harm::RetiredInUse, Theme::Auxiliaries),
        },
        Safeguard::LogRequired => (Harm::VoterForgot, Theme::Corruption),
        Safeguard::FirstControllerOnly => (Harm::SecondBootstrap, Theme::Joins),
        Safeguard::NewestView => (Harm::NeedlessRebuild, Theme::Joins),
        Safeguard::DataStaysUntilAdded => (Harm::VoterDataDropped, Theme::Corruption),
        Safeguard::FreshDirectory => (Harm::NoConvergence, Theme::Corruption),
        Safeguard::CutOffIsNotBroken => (Harm::NeedlessRebuild, Theme::Partitions),
        Safeguard::FullDiskIsNotDamage => (Harm::NeedlessRebuild, Theme::Partitions),
        Safeguard::MajorityOfHashes => (Harm::QuorumLost, Theme::Divergence),
    }
}

#[test]
fn each_safeguard_is_missed_when_it_is_left_out() {
    let mut unmissed = Vec::new();
    for safeguard in Safeguard::OF_THE_LEADER.map(Safeguard::Cluster).into_iter().chain(Safeguard::OF_A_NODE) {
        let (harm, theme) = purpose_of(safeguard);
        let is_harmed = |seed, left_out| history::run(seed, left_out, false).end == End::Harmed(harm);
        let mut seeds = (0..).filter(|seed| Theme::of(*seed) == theme).take(5000).enumerate();
        match seeds.find(|(_, seed)| is_harmed(*seed, Some(safeguard)) && !is_harmed(*seed, None)) {
            Some((tries, seed)) => println!("without {safeguard:?}: {harm:?} in history {}, seed {seed}", tries + 1),
            None => unmissed.push(safeguard),
        }
    }
    assert_eq!(unmissed, []);
}
