//! Whether kube-proxy's rules are damaged, and what is done about it.
//!
//! kube-proxy never reads its rules back, and nothing but a restart makes it write all of them at once. The kernel
//! does not tell its changes from those of others, so only a state that it never leaves behind counts as damage.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_config::IpFamily;
use serde::Deserialize;

pub const TABLE: &str = "kube-proxy";
/// Ends the name of the chain of the one Service that every cluster has.
const API_SERVICE: &str = "-default/kubernetes/tcp/https";
/// The most restarts within [`RESTART_WINDOW`], against a program that keeps flushing the rules.
pub const RESTARTS: usize = 6;
pub const RESTART_WINDOW: Duration = Duration::from_secs(60);
pub const COPIES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Nftables,
    /// Also `ipvs`, which has the same top-level chains.
    Iptables,
}

impl Mode {
    /// From the process's arguments. `read` gives a file's content.
    pub fn of(args: &[&str], read: impl Fn(&str) -> String) -> Option<Self> {
        #[derive(Deserialize)]
        struct Config {
            mode: String,
        }
        let words: Vec<_> = args.iter().flat_map(|arg| arg.splitn(2, '=')).collect();
        let value = |flag| words.windows(2).rfind(|pair| pair[0] == flag).map(|pair| pair[1]);
        let name = match value("--config") {
            Some(path) => serde_json::from_str::<Config>(&read(path)).ok()?.mode,
            None => value("--proxy-mode")?.into(),
        };
        Some(if name == "nftables" { Self::Nftables } else { Self::Iptables })
    }

    /// Its tables in each family.
    pub fn tables(self) -> &'static [&'static str] {
        match self {
            Self::Nftables => &[TABLE],
            Self::Iptables => &["nat", "filter"],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ObservedTable {
    /// A table that is deleted and made again gets another.
    pub handle: u64,
    pub chains: BTreeMap<String, ObservedChain>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ObservedChain {
    pub has_hook: bool,
    pub rules: u32,
    /// The rules and map elements that jump to it.
    pub references: u32,
}

impl ObservedTable {
    /// From the output of `iptables -S`.
    pub fn of_iptables(listing: &str) -> Self {
        let mut table = Self::default();
        for line in listing.lines().filter_map(|line| line.strip_prefix("-A ")) {
            let chain = line.split(' ').next().unwrap_or_default();
            table.chains.entry(chain.into()).or_default().rules += 1;
            if let Some((_, target)) = line.rsplit_once(" -j ") {
                table.chains.entry(target.into()).or_default().references += 1;
            }
        }
        table
    }

    pub fn rules(&self) -> u32 {
        self.chains.values().map(|chain| chain.rules).sum()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Damage {
    Deleted(&'static str),
    /// As by a saved ruleset, whose rules are out of date.
    Replaced(&'static str),
    Flushed(String),
    Unreachable(String),
}

impl Damage {
    pub fn describe(&self, family: IpFamily) -> String {
        let nft_family = family.nft_name();
        let chain = if family == IpFamily::V4 { "chain" } else { "IPv6 chain" };
        match self {
            Self::Deleted(table) => format!("the table {nft_family} {table} was deleted"),
            Self::Replaced(table) => format!("the table {nft_family} {table} was replaced"),
            Self::Flushed(name) => format!("kube-proxy's {chain} {name} lost its rules"),
            Self::Unreachable(name) => format!("a jump to kube-proxy's {chain} {name} was deleted"),
        }
    }
}

/// `handle` is the one that the first of the mode's tables had when it was last found sound.
pub fn damage(mode: Mode, tables: &BTreeMap<&str, ObservedTable>, handle: Option<u64>) -> Option<Damage> {
    let name = mode.tables()[0];
    let Some(table) = tables.get(name) else { return Some(Damage::Deleted(name)) };
    if handle.is_some_and(|handle| handle != table.handle) {
        return Some(Damage::Replaced(name));
    }
    if mode == Mode::Iptables {
        let required = [("nat", "KUBE-SERVICES", 2), ("nat", "KUBE-POSTROUTING", 1), ("filter", "KUBE-FORWARD", 1)];
        return required.into_iter().find_map(|(table, name, references)| {
            let chain = tables.get(table).and_then(|table| table.chains.get(name)).copied().unwrap_or_default();
            shortfall(name, chain, 1, references)
        });
    }
    table.chains.iter().find_map(|(name, &chain)| match name.as_str() {
        "services" => shortfall(name, chain, 2, 2),
        "masquerading" => shortfall(name, chain, 1, 1),
        _ if chain.has_hook || chain.references > 0 => shortfall(name, chain, 1, 0),
        // Only the map of all Services leads there.
        _ if name.starts_with("service-") && name.ends_with(API_SERVICE) && chain.rules > 0 => {
            Some(Damage::Unreachable(name.clone()))
        }
        // kube-proxy flushes a chain that it no longer uses, and deletes it later.
        _ => None,
    })
}

fn shortfall(name: &str, chain: ObservedChain, rules: u32, references: u32) -> Option<Damage> {
    if chain.rules < rules {
        return Some(Damage::Flushed(name.into()));
    }
    (chain.references < references).then(|| Damage::Unreachable(name.into()))
}

/// Whether the last copy of the table is loaded, to serve until kube-proxy has written its rules again.
///
/// A damaged table may be newer than the copy, and so is replaced only if no restart is about to repair it.
pub fn loads_copy(damage: &Damage, has_written: bool, can_restart: bool) -> bool {
    matches!(damage, Damage::Deleted(_)) || (has_written && !can_restart)
}

/// The least time between two readings of this many rules, which bounds their cost while Services keep changing.
pub fn reading_interval(rules: u32) -> Duration {
    Duration::from_secs(1) + Duration::from_millis(1) * rules
}

/// The time within which at most [`COPIES`] copies are taken, because each runs `nft`.
pub fn copy_window(rules: u32) -> Duration {
    reading_interval(rules) * 120
}

#[cfg(test)]
mod tests {
    use super::*;

    const API: &str = "service-2QRHZV4L-default/kubernetes/tcp/https";

    /// The damage of a sound table after these chains got these numbers of rules and references.
    fn after(changes: &[(&str, u32, u32)]) -> Option<Damage> {
        let sound =
            [("nat-output", 1, 0), ("services", 2, 2), ("masquerading", 3, 1), ("reject-chain", 1, 0), (API, 2, 1)];
        let chain = |&(name, rules, references): &(&str, u32, u32)| {
            (name.to_owned(), ObservedChain { has_hook: name == "nat-output", rules, references })
        };
        let table = ObservedTable { handle: 7, chains: sound.iter().chain(changes).map(chain).collect() };
        damage(Mode::Nftables, &[(TABLE, table)].into(), Some(7))
    }

    #[test]
    fn what_kube_proxy_itself_leaves_behind_is_no_damage() {
        assert_eq!(after(&[]), None);
        assert_eq!(after(&[("service-A-default/gone/tcp/", 0, 0), (API, 0, 0)]), None);
    }

    #[test]
    fn a_flushed_chain_a_flushed_map_and_a_deleted_jump_are_damage() {
        for (name, references) in [("nat-output", 0), ("services", 2), ("service-A-default/web/tcp/", 1)] {
            assert_eq!(after(&[(name, 0, references)]), Some(Damage::Flushed(name.into())));
        }
        assert_eq!(after(&[(API, 2, 0)]), Some(Damage::Unreachable(API.into())));
        assert_eq!(after(&[("services", 2, 1)]), Some(Damage::Unreachable("services".into())));
    }

    #[test]
    fn a_table_that_was_deleted_is_damage_even_if_another_took_its_place() {
        assert_eq!(damage(Mode::Nftables, &BTreeMap::new(), None), Some(Damage::Deleted(TABLE)));
        let other = [(TABLE, ObservedTable { handle: 8, ..ObservedTable::default() })].into();
        assert_eq!(damage(Mode::Nftables, &other, Some(7)), Some(Damage::Replaced(TABLE)));
    }

    #[test]
    fn a_flush_of_either_table_of_iptables_is_damage() {
        let nat = "-A PREROUTING -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES\n-A KUBE-SERVICES -j KUBE-NODEPORTS\n\
                   -A POSTROUTING -j KUBE-POSTROUTING\n-A KUBE-POSTROUTING -j MASQUERADE --random-fully\n";
        let filter = "-P FORWARD ACCEPT\n-A FORWARD -j KUBE-FORWARD\n-A KUBE-FORWARD -j ACCEPT\n";
        let judge = |nat, filter| {
            let tables = [("nat", ObservedTable::of_iptables(nat)), ("filter", ObservedTable::of_iptables(filter))];
            damage(Mode::Iptables, &tables.into(), None)
        };
        assert_eq!(judge(nat, filter), None);
        assert_eq!(judge("-N KUBE-SERVICES\n", filter), Some(Damage::Flushed("KUBE-SERVICES".into())));
        assert_eq!(judge(nat, ""), Some(Damage::Flushed("KUBE-FORWARD".into())));
    }

    #[test]
    fn the_mode_is_that_of_the_config_file_or_of_the_last_flag() {
        let mode = |args| Mode::of(args, |_| r#"{"mode": "ipvs"}"#.into());
        assert_eq!(mode(&["--proxy-mode=iptables", "--proxy-mode", "nftables"]), Some(Mode::Nftables));
        assert_eq!(mode(&["--config=/a", "--proxy-mode=nftables"]), Some(Mode::Iptables));
        assert_eq!(mode(&[""]), None);
    }

    #[test]
    fn damage_names_its_family() {
        assert_eq!(Damage::Deleted(TABLE).describe(IpFamily::V4), "the table ip kube-proxy was deleted");
        assert_eq!(Damage::Deleted(TABLE).describe(IpFamily::V6), "the table ip6 kube-proxy was deleted");
    }

    #[test]
    fn the_copy_replaces_a_table_only_when_kube_proxy_cannot() {
        let flushed = Damage::Flushed("services".into());
        assert!(loads_copy(&Damage::Deleted(TABLE), false, true));
        assert!(loads_copy(&flushed, true, false));
        assert!(!loads_copy(&flushed, true, true) && !loads_copy(&flushed, false, false));
    }
}
