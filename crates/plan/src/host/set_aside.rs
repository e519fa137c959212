//! The copies that are kept of an etcd member's earlier data, and of whatever else a repair has replaced.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
    time::SystemTime,
};

use evenkeel_api::layout::{CONTAINERD_STATE, KUBELET_ROOT, Layout};

/// Holds the copies that are not etcd's. Its parent may be shared with other software.
pub const COPIES: &str = "evenkeel-set-aside";
const COPIES_OF_ONE_PATH: u32 = 2;
const COPIES_IN_ALL: u32 = 128;

/// Where a damaged file or directory goes: to `copies/NUMBER-TIME/relative`.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    pub copies: PathBuf,
    pub relative: PathBuf,
}

impl Place {
    /// Each of these directories may be a mount, and a rename cannot leave one.
    pub fn of(layout: &Layout, path: &Path) -> Self {
        let roots = [layout.containerd_root(), KUBELET_ROOT.into(), CONTAINERD_STATE.into(), layout.state.clone()];
        let root = roots.into_iter().find(|root| path.starts_with(root) && path != root);
        let root = root.unwrap_or_else(|| layout.state.clone());
        let below = path.strip_prefix(&root).unwrap_or(path);
        let relative = below.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        Self { copies: root.join(COPIES), relative }
    }

    /// For a directory on a disk of its own, below one of those.
    pub fn beside(path: &Path) -> Option<Self> {
        Some(Self { copies: path.parent()?.join(COPIES), relative: path.file_name()?.into() })
    }
}

/// Names are `NUMBER-TIME`. The number orders them, because a clock can go back. Any other name is the operator's.
fn number(name: &str) -> Option<u64> {
    let (number, time) = name.split_once('-')?;
    let is_a_time = time.replace(|c: char| c.is_ascii_digit(), "0") == "00000000T000000Z";
    if is_a_time { number.parse().ok() } else { None }
}

/// Those of `names` that are ours, oldest first.
pub fn in_order<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<&'a String> {
    let mut ours: Vec<_> = names.into_iter().filter(|name| number(name).is_some()).collect();
    ours.sort_by_key(|name| number(name));
    ours
}

pub fn next_name<'a>(names: impl IntoIterator<Item = &'a String>, now: SystemTime) -> String {
    let time = humantime::format_rfc3339_seconds(now.max(SystemTime::UNIX_EPOCH)).to_string();
    let last = names.into_iter().filter_map(|name| number(name)).max().unwrap_or(0);
    format!("{}-{}", last.saturating_add(1), time.replace(['-', ':'], ""))
}

/// The copies to delete. The newest is always kept.
pub fn surplus<'a>(names: impl IntoIterator<Item = &'a String>, keep: u32) -> Vec<&'a String> {
    let mut all = in_order(names);
    all.truncate(all.len().saturating_sub(keep.max(1) as usize));
    all
}

/// The entries of [`COPIES`] to delete after one was added. `has_same_path` picks the copies of what that one holds.
pub fn surplus_of_repairs(names: &BTreeSet<String>, has_same_path: impl Fn(&str) -> bool) -> Vec<&String> {
    let mut old = surplus(names.iter().filter(|name| has_same_path(name)), COPIES_OF_ONE_PATH);
    let oldest = surplus(names.iter().filter(|name| !old.contains(name)), COPIES_IN_ALL);
    old.extend(oldest);
    old
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_is_known_by_its_number_and_outlasts_any_bound() {
        let names = ["9-20270101T000000Z", "10-19700101T000000Z", "2-20260101T000000Z", "notes"].map(String::from);
        let now = humantime::parse_rfc3339("2026-12-25T10:00:00Z").unwrap();
        assert_eq!(next_name(&names, now), "11-20261225T100000Z");
        assert_eq!(surplus(&names, 2), [&names[2]]);
        assert_eq!(surplus(&names, 0), [&names[2], &names[0]]);
        assert!(surplus(&names, 3).is_empty());
    }

    #[test]
    fn a_copy_stays_in_the_directory_that_may_be_its_mount() {
        let layout = Layout { state: "/data".into(), etcd: "/data/etcd".into() };
        for (path, root, relative) in [
            ("/data/containerd/bolt/meta.db", "/data/containerd", "bolt/meta.db"),
            ("/data/containerd", "/data", "containerd"),
            ("/var/lib/kubelet/cpu_manager_state", KUBELET_ROOT, "cpu_manager_state"),
            ("/var/lib/cni/results/a", "/data", "var/lib/cni/results/a"),
        ] {
            let place = Place { copies: Path::new(root).join(COPIES), relative: relative.into() };
            assert_eq!(Place::of(&layout, path.as_ref()), place);
        }
    }

    #[test]
    fn copies_of_different_paths_are_bounded_too() {
        let names = (1..=COPIES_IN_ALL + 1).map(|number| format!("{number}-20270101T000000Z")).collect();
        assert_eq!(surplus_of_repairs(&names, |_| false), ["1-20270101T000000Z"]);
    }

    #[test]
    fn an_operators_copy_is_never_surplus() {
        let names = ["1-copy", "2026-01-01", "3-20270101T000000Z.kept", "4-20270101T000000Z"].map(String::from);
        assert_eq!(in_order(&names), [&names[3]]);
    }
}
