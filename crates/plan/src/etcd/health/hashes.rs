//! Compares the members' hashes, and says when that is worth its cost.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_config::EtcdRepair;

use super::Check;

/// Hashing holds up a member's writes, for about a second per gigabyte, and every voter's health check asks for it.
/// So the pause grows with the work: on average a member hashes no more than this many bytes per second.
const BYTES_PER_SECOND: u64 = 5_000_000;
const CHECKS_BETWEEN_ROUNDS: u32 = 3;

/// One round of hashing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hashes {
    /// From a proven member list, each with its hash if it gave one after serving a linearizable read.
    pub voters: BTreeMap<String, Option<Hash>>,
    /// The voters that gave no answer to anything.
    pub silent: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hash {
    pub revision: i64,
    pub compacted: i64,
    /// etcd's releases differ in what they hash.
    pub version: String,
    pub value: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HashAgreement {
    Clear,
    Doubted,
    Outvoted,
    Disputed,
}

/// What the rounds have shown of one member.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Comparisons {
    /// When the last round ended, and who the other voters were.
    last: Option<(Duration, BTreeSet<String>)>,
    /// Rounds in a row in which no majority had its hash, or after which an alarm was still raised.
    unsettled: u32,
    outvoted: u32,
    disputed: u32,
    /// The voters when a difference was first left undecided. One that joins later is a copy of the leader, right or
    /// wrong, so it cannot decide it.
    witnesses: Option<BTreeSet<String>>,
    had_alarm: bool,
}

enum Outcome {
    Confirmed,
    Outvoted,
    Disputed,
    Unknown,
}

impl Hash {
    fn is_comparable(&self, other: &Self) -> bool {
        (self.revision, self.compacted, &self.version) == (other.revision, other.compacted, &other.version)
    }
}

impl Hashes {
    pub(super) fn is_unanimous(&self) -> bool {
        let running: Vec<_> = self.voters.iter().filter(|(id, _)| !self.silent.contains(*id)).collect();
        running.len() > self.voters.len() / 2 && running.iter().all(|(_, hash)| hash.is_some() && *hash == running[0].1)
    }

    /// Every voter that answers has given a hash, those are a majority, and they agree. Hashes from different
    /// releases of etcd are not compared.
    pub(crate) fn voters_agree(&self) -> bool {
        let all = || self.voters.values().flatten();
        all().count() == self.voters.len() - self.silent.len()
            && all().count() * 2 > self.voters.len()
            && all().all(|one| all().all(|other| one == other || one.version != other.version))
    }

    fn outcome(&self, id: &str, witnesses: Option<&BTreeSet<String>>) -> Outcome {
        let Some(Some(own)) = self.voters.get(id) else { return Outcome::Unknown };
        let all = || self.voters.iter().filter_map(|(id, hash)| Some((id, hash.as_ref()?)));
        let comparable = || all().filter(|(_, hash)| hash.is_comparable(own));
        let has_majority = |hash: &Hash, witnesses: Option<&BTreeSet<String>>| {
            let agreeing = || all().filter(|(_, other)| *other == hash);
            let most_of = |witnesses: &BTreeSet<String>| {
                agreeing().filter(|(id, _)| witnesses.contains(*id)).count()
                    > witnesses.len().min(self.voters.len()) / 2
            };
            agreeing().count() > self.voters.len() / 2 && witnesses.is_none_or(most_of)
        };
        if comparable().all(|(_, hash)| hash == own) {
            return if has_majority(own, None) { Outcome::Confirmed } else { Outcome::Unknown };
        }
        match comparable().find(|(_, hash)| has_majority(hash, witnesses)) {
            Some((_, hash)) if hash == own => Outcome::Confirmed,
            Some(_) => Outcome::Outvoted,
            None => Outcome::Disputed,
        }
    }
}

impl Comparisons {
    /// A new process has read its files afresh.
    pub(super) fn restart(&mut self) {
        self.last = None;
        self.unsettled = 0;
    }

    pub(super) fn is_due(&self, check: &Check, repair: &EtcdRepair, size: u64) -> bool {
        let has_alarm = check.has_corruption_alarm();
        if check.others.is_empty() && !has_alarm {
            return false;
        }
        let Some((at, others)) = &self.last else { return true };
        let since = check.at.saturating_sub(*at);
        // A change of voters is the last chance to see that etcd's leader differs, before a new member copies its data.
        if *others != sound_others(check) || (has_alarm && !self.had_alarm) {
            return true;
        }
        let every = repair.check_every.0;
        let work = size.saturating_mul(check.others.len() as u64 + 1);
        let pause = Duration::from_secs(work / BYTES_PER_SECOND);
        // A compaction spoils a round now and then. What a few quick ones have not settled is left to the slow ones.
        let is_pressing = (1..=repair.failed_checks.saturating_mul(CHECKS_BETWEEN_ROUNDS)).contains(&self.unsettled);
        let interval = match (is_pressing, self.outvoted) {
            (true, 1..) => every,
            (true, 0) => every.max(pause / 10),
            (false, _) => every.saturating_mul(CHECKS_BETWEEN_ROUNDS).max(pause),
        };
        since >= interval
    }

    pub(super) fn record(&mut self, check: &Check, repair: &EtcdRepair) {
        let (Some(hashes), Some(id)) = (&check.hashes, check.local_member.id()) else { return };
        // From its verdict on it is stopped, and only a rebuild lifts that.
        if repair.rebuild && self.agreement(repair.failed_checks.max(1)) == HashAgreement::Outvoted {
            return;
        }
        let outcome = hashes.outcome(id, self.witnesses.as_ref());
        self.last = Some((check.at, sound_others(check)));
        self.had_alarm = check.has_corruption_alarm();
        let is_settled = matches!(outcome, Outcome::Confirmed) && !self.had_alarm;
        self.unsettled = if is_settled { 0 } else { self.unsettled.saturating_add(1) };
        match outcome {
            Outcome::Confirmed => {
                self.outvoted = 0;
                self.disputed = 0;
                self.witnesses = None;
            }
            Outcome::Outvoted => {
                self.outvoted = self.outvoted.saturating_add(1);
                self.disputed = 0;
            }
            Outcome::Disputed => {
                self.outvoted = 0;
                self.disputed = self.disputed.saturating_add(1);
                self.witnesses.get_or_insert_with(|| hashes.voters.keys().cloned().collect());
            }
            Outcome::Unknown => {}
        }
    }

    pub(super) fn agreement(&self, limit: u32) -> HashAgreement {
        match self.outvoted {
            0 if self.disputed >= limit => HashAgreement::Disputed,
            0 => HashAgreement::Clear,
            rounds if rounds < limit => HashAgreement::Doubted,
            _ => HashAgreement::Outvoted,
        }
    }
}

fn sound_others(check: &Check) -> BTreeSet<String> {
    check.others.iter().filter(|other| !other.is_broken).map(|other| other.id.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn voters_agree_only_if_they_were_compared() {
        let own = Hash { revision: 9, compacted: 4, version: "3.5.16".into(), value: 1 };
        let beside = |third: Option<Hash>, silent: &[&str]| {
            let voters = [("a", Some(own.clone())), ("b", Some(own.clone())), ("c", third)];
            let voters = voters.map(|(id, hash)| (id.to_owned(), hash)).into();
            Hashes { voters, silent: silent.iter().map(ToString::to_string).collect() }.voters_agree()
        };
        assert!(beside(Some(own.clone()), &[]) && beside(None, &["c"]));
        assert!(beside(Some(Hash { version: "3.6.4".into(), value: 2, ..own.clone() }), &[]));
        assert!(!beside(None, &[]) && !beside(Some(Hash { value: 2, ..own.clone() }), &[]));
        assert!(!beside(Some(Hash { compacted: 8, ..own.clone() }), &[]));
    }
}
