//! Scheduled backups: what they are called, when one is due, and which may be deleted.
//!
//! The names of the files are the whole record, so the schedule survives a restart with no state of its own.

use std::{
    fmt,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use evenkeel_api::{
    etcd::{EtcdMemberState, local_member::Permission},
    layout::Layout,
    node_state::NodeState,
};
use evenkeel_config::{EtcdCluster, Recipient, Snapshots};

const LONGEST_RETRY: Duration = Duration::from_mins(15);

/// The end of the year 9999.
const LAST_TIME: u64 = 253_402_300_799;

/// In the state directory.
pub const DEFAULT_DIRECTORY: &str = "snapshots";

pub fn directory(layout: &Layout, settings: &Snapshots) -> PathBuf {
    settings.directory.clone().unwrap_or_else(|| layout.state.join(DEFAULT_DIRECTORY))
}

/// A backup holds all of these or fails, so that a partial one never displaces a whole one.
pub fn clusters(node: &NodeState) -> Vec<EtcdCluster> {
    let running = node.generations.running_generation();
    let datastores = running.config.cluster.etcd.datastores.keys().map(|name| EtcdCluster::Datastore(*name));
    [EtcdCluster::Main].into_iter().chain(datastores).collect()
}

/// `evenkeel-TIME-NODE-CLUSTER_ID-NODE_ID.backup`, with `.age` after it if it is encrypted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// In Unix seconds.
    pub at: i64,
    pub node: String,
    /// The first characters of the two IDs.
    cluster_id: String,
    node_id: String,
    pub is_encrypted: bool,
}

impl Name {
    pub fn new(at: i64, node: &str, cluster_id: &str, node_id: &str) -> Self {
        let node = node.chars().take(63).collect();
        Self { at, node, cluster_id: short(cluster_id), node_id: short(node_id), is_encrypted: false }
    }

    /// The name of a backup that `node` makes at this time.
    pub fn by(node: &NodeState, at: i64) -> Self {
        Self::new(at, &node.identity.name, &node.cluster_id, &node.id)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let plain = text.strip_suffix(".age").unwrap_or(text);
        let (time, rest) = plain.strip_prefix("evenkeel-")?.strip_suffix(".backup")?.split_once('-')?;
        let (rest, node_id) = rest.rsplit_once('-')?;
        let (node, cluster_id) = rest.rsplit_once('-')?;
        let [year, month, hour, minute, second] = [0..4, 4..6, 6..11, 11..13, 13..16].map(|range| time.get(range));
        let time = humantime::parse_rfc3339(&format!("{}-{}-{}:{}:{}", year?, month?, hour?, minute?, second?)).ok()?;
        let at = time.duration_since(UNIX_EPOCH).ok()?.as_secs().try_into().ok()?;
        let name = Self::new(at, node, cluster_id, node_id).encrypted(plain != text);
        let is_ours = name.to_string() == text && !text.contains(char::is_control);
        if is_ours { Some(name) } else { None }
    }

    pub fn encrypted(self, is_encrypted: bool) -> Self {
        Self { is_encrypted, ..self }
    }

    pub fn is_of_cluster(&self, cluster_id: &str) -> bool {
        self.cluster_id == short(cluster_id)
    }

    pub fn has_maker_of(&self, other: &Self) -> bool {
        (&self.cluster_id, &self.node_id) == (&other.cluster_id, &other.node_id)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, node, cluster_id, node_id, is_encrypted } = self;
        let time = timestamp(*at).replace(['-', ':'], "");
        let ending = if *is_encrypted { ".age" } else { "" };
        write!(f, "evenkeel-{time}-{node}-{cluster_id}-{node_id}.backup{ending}")
    }
}

fn short(id: &str) -> String {
    id.chars().filter(char::is_ascii_alphanumeric).take(8).collect()
}

/// Unix seconds in the form of RFC 3339.
pub fn timestamp(at: i64) -> String {
    let seconds = u64::try_from(at).unwrap_or(0).min(LAST_TIME);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

/// The newest backup by the maker of `next`. A later one was dated by a clock that was wrong then or is wrong now.
pub fn latest<'a>(found: &'a [Name], next: &Name) -> Option<&'a Name> {
    found.iter().filter(|name| name.has_maker_of(next) && name.at <= next.at).max()
}

/// How long until `next`, which is dated now, is due. A controller's first backup is due at once.
pub fn wait(every: Duration, found: &[Name], next: &Name) -> Duration {
    let Some(last) = latest(found, next) else { return Duration::ZERO };
    every.saturating_sub(Duration::from_secs(next.at.abs_diff(last.at)))
}

/// Soon at first, for an etcd that is still starting. Later seldom, because each try may read the whole database.
pub fn retry_after(failures: u32, every: Duration) -> Duration {
    Duration::from_secs(2 << failures.min(10)).min(every).min(LONGEST_RETRY)
}

/// The backups that can be deleted now that `verified` is safe: only older ones, and only by the same node.
pub fn surplus<'a>(found: &'a [Name], verified: &Name, keep: u32) -> Vec<&'a Name> {
    let mut older: Vec<_> = found.iter().filter(|name| name.has_maker_of(verified) && name.at < verified.at).collect();
    older.sort();
    older.truncate(older.len().saturating_sub(keep.saturating_sub(1) as usize));
    older
}

/// What a restore tells the operator of the backups that the restored retention will delete. `next` is dated now.
pub fn restore_consequences(
    settings: &Snapshots,
    found: &[Name],
    next: &Name,
    location: impl Fn(&Name) -> String,
) -> Vec<String> {
    let keep = settings.keep;
    let surplus = surplus(found, next, keep);
    if !settings.enabled || surplus.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![format!("The backup's config keeps {keep} backups, so the next scheduled one deletes these:")];
    lines.extend(surplus.into_iter().map(|name| format!("  {}", location(name))));
    lines
}

/// Whom a scheduled backup is encrypted to. One that stays on the host is not encrypted, as the keys
/// that it holds are on the same host.
pub fn recipients(settings: &Snapshots, leaves_host: bool) -> Result<Vec<Recipient>, &'static str> {
    match &settings.encrypt_to[..] {
        _ if !leaves_host => Ok(Vec::new()),
        [] if !settings.allow_unencrypted => {
            Err("it would leave the host unencrypted; set `encryptTo` or `allowUnencrypted` in etcd.snapshots")
        }
        keys => keys.iter().map(|key| key.parse()).collect(),
    }
}

/// Why a member's data cannot be trusted for a backup, as far as the node knows.
pub fn unfit_reason(permission: Permission, member_state: Option<&EtcdMemberState>) -> Option<&'static str> {
    match (permission, member_state) {
        (_, Some(EtcdMemberState::Broken { .. })) => Some("is broken"),
        (Permission::Voting, None | Some(EtcdMemberState::Voting { .. } | EtcdMemberState::Bootstrapping)) => None,
        _ => Some("is not a voter"),
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::etcd::Cause;

    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    fn own(at: i64) -> Name {
        Name::new(at, "cp-1.lab", "0123456789ab", "fedcba987654")
    }

    #[test]
    fn only_a_name_that_we_would_write_is_ours() {
        let text = "evenkeel-20260101T000001Z-cp-1.lab-01234567-fedcba98.backup";
        assert_eq!((own(1_767_225_601).to_string(), Name::parse(text)), (text.into(), Some(own(1_767_225_601))));
        assert!(Name::parse(&format!("{text}.age")).unwrap().is_encrypted);
        let others = [format!("{text}.keep"), format!("old-{text}"), text.replace("0101T", "1301T")];
        for other in others.into_iter().chain([text.replace("98.", "98 (copy)."), text.replace("2026", "é26")]) {
            assert_eq!(Name::parse(&other), None, "{other}");
        }
    }

    #[test]
    fn the_first_comes_at_once_and_the_next_follows_the_last() {
        assert_eq!(wait(HOUR, &[], &own(1060)), Duration::ZERO);
        assert_eq!(wait(HOUR, &[own(2000), own(1000)], &own(2600)), Duration::from_mins(50));
        assert_eq!(wait(HOUR, &[own(2000)], &own(9000)), Duration::ZERO);
    }

    #[test]
    fn neither_a_wrong_clock_nor_anothers_backup_puts_one_off() {
        assert_eq!(wait(HOUR, &[own(1000), own(999_999)], &own(9000)), Duration::ZERO);
        assert_eq!(wait(HOUR, &[Name::new(8999, "cp-1.lab", "0123456789ab", "other")], &own(9000)), Duration::ZERO);
    }

    #[test]
    fn retention_takes_only_older_ones_of_the_same_maker() {
        let others = [Name::new(1, "cp-1.lab", "0123456789ab", "other"), Name::new(1, "x", "other", "fedcba987654")];
        let found: Vec<_> = [3, 1, 9, 2, 4].map(own).into_iter().chain(others).collect();
        assert_eq!(surplus(&found, &own(4), 2), [&own(1), &own(2)]);
        assert_eq!(surplus(&found, &own(4), 0), [&own(1), &own(2), &own(3)]);
        assert!(surplus(&found, &own(4), 4).is_empty());
    }

    #[test]
    fn one_that_leaves_is_encrypted_unless_that_is_waived() {
        let key = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p";
        let mut settings = Snapshots::default();
        assert!(recipients(&settings, true).is_err());
        settings.allow_unencrypted = true;
        assert_eq!(recipients(&settings, true), Ok(vec![]));
        settings.encrypt_to.push(key.into());
        assert_eq!(recipients(&settings, true), Ok(vec![key.parse().unwrap()]));
        assert_eq!(recipients(&settings, false), Ok(vec![]));
    }

    #[test]
    fn only_a_voter_with_nothing_against_it_is_backed_up() {
        let voting = EtcdMemberState::Voting { id: "a".into() };
        let broken = EtcdMemberState::Broken { id: "a".into(), cause: Cause::Diverged };
        assert_eq!(unfit_reason(Permission::Voting, Some(&voting)), None);
        assert_eq!(unfit_reason(Permission::Voting, Some(&broken)), Some("is broken"));
        assert_eq!(unfit_reason(Permission::Learning, None), Some("is not a voter"));
    }
}
