//! Our directories and their modes.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use evenkeel_api::layout::{self, DISK_RESERVE, Layout};
use evenkeel_config::Component;

/// Each directory with its mode, parents first. Some are world-searchable, because a pod's user must reach its root
/// file system.
pub fn all(layout: &Layout) -> Vec<(PathBuf, u32)> {
    let run = PathBuf::from(layout::RUN);
    let logs = PathBuf::from(layout::LOGS);
    vec![
        (layout::DEFAULT_STATE.into(), 0o711),
        (layout.state.clone(), 0o711),
        (layout::IMAGES.into(), 0o700),
        (layout.node_directory(), 0o700),
        (layout.copies(), 0o700),
        (layout.pki(), 0o700),
        (layout.rendered(), 0o700),
        (layout.static_pods(), 0o700),
        (layout.links(), 0o700),
        (layout.state.join("agent"), 0o700),
        (layout.etcd.clone(), 0o700),
        (run.clone(), 0o711),
        (run.join("agent"), 0o700),
        (run.join("processes"), 0o700),
        (logs.clone(), 0o700),
        (logs.join("audit"), 0o700),
    ]
}

/// The directories below which every directory is 0700 and every file 0600, whoever made it.
pub fn private_trees(layout: &Layout, members: &BTreeSet<Component>) -> Vec<PathBuf> {
    let fixed = [layout.node_directory(), layout.copies(), layout.pki(), layout.rendered(), layout::LOGS.into()];
    fixed.into_iter().chain(of_etcd(layout, members)).collect()
}

/// Our directories in each member's data directory, which may itself be shared with others.
pub fn of_etcd(layout: &Layout, members: &BTreeSet<Component>) -> Vec<PathBuf> {
    let own = |member: &Component| ["member", DISK_RESERVE].map(|name| layout.etcd_directory(*member).join(name));
    members.iter().flat_map(own).collect()
}

/// containerd reads whatever is in here, so all that was not rendered is removed.
pub fn registries(layout: &Layout) -> PathBuf {
    layout.rendered().join("registries")
}

/// A directory as it was found.
pub struct ObservedDirectory {
    pub path: PathBuf,
    /// It is a link or a mount point.
    pub leads_elsewhere: bool,
    pub names: BTreeSet<String>,
}

/// All other directories lie within ours.
pub fn could_be_shared(layout: &Layout, path: &Path) -> bool {
    [&layout.state, &layout.etcd, Path::new(layout::LOGS)].contains(&path)
}

/// Whether the operator has pointed us at a directory that others use too. Its mode and owner are then not ours to set,
/// and what we keep in it is private by itself. `members` are those that have ever had a directory here.
pub fn is_shared(layout: &Layout, members: &BTreeSet<Component>, directory: &ObservedDirectory) -> bool {
    let is_moved =
        [&layout.state, &layout.etcd].contains(&&directory.path) && !directory.path.starts_with(layout::DEFAULT_STATE);
    let is_ours = |name: &String| {
        let entry = directory.path.join(name);
        [layout::IMAGES.as_ref(), layout::LOCATION_FILE.as_ref(), layout.etcd.as_path()].contains(&entry.as_path())
            || members.iter().any(|member| layout.etcd_directory(*member) == entry)
            || name == "lost+found"
            || name.ends_with(".evenkeel-new")
            || (directory.path == layout.state && is_state_entry(layout, name))
            || (directory.path == layout.etcd && ETCD_ENTRIES.contains(&name.as_str()))
            || (directory.path.as_path() == layout::LOGS && is_log(name, members))
    };
    could_be_shared(layout, &directory.path)
        && (is_moved || directory.leads_elsewhere)
        && !directory.names.iter().all(is_ours)
}

/// A second copy of the claims, which proves that the kubelet's directory is ours even if the state directory is
/// damaged or gone.
pub const SPARE_COPY: &str = "/var/lib/kubelet/evenkeel-claims.json";

pub const POD_LOGS: [&str; 2] = ["/var/log/pods", "/var/log/containers"];
/// Where every CNI runtime on the host keeps the result of each attachment.
pub const CNI_RESULTS: &str = "/var/lib/cni/results";
/// Where every containerd on the host keeps its shims' sockets.
pub const SHIM_SOCKETS: &str = "/run/containerd/s";

pub const ETCD_ENTRIES: [&str; 5] = ["member", layout::UNFINISHED, layout::SET_ASIDE, layout::RECOVERY, DISK_RESERVE];

/// The names that are ours in a state directory that was moved, and that others may therefore share.
pub fn state_entries(layout: &Layout) -> BTreeSet<String> {
    let paths = [
        layout.node_directory(),
        layout.claims_file(),
        layout.state.join(layout::RECOVERY),
        layout.copies(),
        layout.links(),
        layout.pki(),
        layout.rendered(),
        layout.containerd_root(),
        layout.agent_binary(),
        layout.store(),
        layout.bundles(),
        layout.state.join("snapshots"),
        layout.state.join(super::set_aside::COPIES),
    ];
    let first_name = |path: &PathBuf| Some(path.strip_prefix(&layout.state).ok()?.iter().next()?.to_str()?.to_owned());
    paths.iter().filter_map(first_name).collect()
}

fn finished_name(name: &str) -> &str {
    name.strip_prefix('.').and_then(|name| name.strip_suffix(".evenkeel-new")).unwrap_or(name)
}

/// One of our entries in a state directory, or a half-written one.
pub fn is_state_entry(layout: &Layout, name: &str) -> bool {
    state_entries(layout).contains(finished_name(name))
}

/// The log directory may be a link to a place where others log too.
pub fn is_log(name: &str, etcd_members: &BTreeSet<Component>) -> bool {
    let Some((writer, age)) = finished_name(name).split_once(".log") else { return false };
    (writer == "agent" || Component::ALL.iter().chain(etcd_members).any(|component| component.to_string() == writer))
        && (age.is_empty() || age.strip_prefix('.').is_some_and(|age| age.parse::<u32>().is_ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_moved_or_linked_directory_with_anothers_entries_is_shared() {
        let layout = Layout { state: "/data".into(), etcd: "/data/etcd".into() };
        let shared = |path: &str, leads_elsewhere, names: &[&str]| {
            is_shared(
                &layout,
                &["etcd-events".parse().unwrap()].into(),
                &ObservedDirectory {
                    path: path.into(),
                    leads_elsewhere,
                    names: names.iter().map(|name| (*name).into()).collect(),
                },
            )
        };
        assert!(!shared("/data", false, &["pki", "etcd", "lost+found"]));
        assert!(shared("/data", false, &["pki", "photos"]));
        assert!(!shared("/data", false, &["pki", "etcd-events"]));
        assert!(shared("/data", false, &["pki", "etcd-backups"]));
        assert!(!shared(layout::LOGS, true, &["etcd.log", "etcd-events.log"]));
        assert!(!shared(layout::LOGS, false, &["nginx"]));
        assert!(shared(layout::LOGS, true, &["etcd.log", "nginx"]));
        assert!(!shared("/data/pki", true, &["anything"]));
    }
}
