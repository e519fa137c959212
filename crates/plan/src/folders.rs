//! Our folders and their modes.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use evenkeel_config::Component;

use crate::{
    claims::ETCD_ENTRIES,
    disk_reserve,
    layout::{self, Layout},
    reset::{is_log, is_state_entry},
};

/// Each folder with its mode, parents first. Some can be passed through, because pods' users must reach their roots.
pub fn all(layout: &Layout) -> Vec<(PathBuf, u32)> {
    let (run, logs) = (PathBuf::from(layout::RUN), PathBuf::from(layout::LOGS));
    vec![
        (layout::DEFAULT_STATE.into(), 0o711),
        (layout.state.clone(), 0o711),
        (layout::IMAGES.into(), 0o700),
        (layout.node_folder(), 0o700),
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

/// The folders below which every folder is 0700 and every file 0600, whoever made it.
pub fn private_trees(layout: &Layout, members: &BTreeSet<Component>) -> Vec<PathBuf> {
    let fixed = [layout.node_folder(), layout.copies(), layout.pki(), layout.rendered(), layout::LOGS.into()];
    fixed.into_iter().chain(of_etcd(layout, members)).collect()
}

/// Our folders in each member's data folder, which may itself be shared with others.
pub fn of_etcd(layout: &Layout, members: &BTreeSet<Component>) -> Vec<PathBuf> {
    let own = |member: &Component| ["member", disk_reserve::FOLDER].map(|name| layout.etcd_folder(*member).join(name));
    members.iter().flat_map(own).collect()
}

/// containerd reads whatever is in here, so all that was not rendered is removed.
pub fn registries(layout: &Layout) -> PathBuf {
    layout.rendered().join("registries")
}

/// A folder as it was found.
pub struct Found {
    pub path: PathBuf,
    /// It is a link or a mount point.
    pub leads_elsewhere: bool,
    pub names: BTreeSet<String>,
}

/// All other folders lie within ours.
pub fn could_be_shared(layout: &Layout, path: &Path) -> bool {
    [&layout.state, &layout.etcd, Path::new(layout::LOGS)].contains(&path)
}

/// Whether the operator has pointed us at a folder that others use too. Its mode and owner are then not ours to set,
/// and what we keep in it is private by itself. `members` are those that have ever had a folder here.
pub fn is_shared(layout: &Layout, members: &BTreeSet<Component>, folder: &Found) -> bool {
    let is_moved =
        [&layout.state, &layout.etcd].contains(&&folder.path) && !folder.path.starts_with(layout::DEFAULT_STATE);
    let is_ours = |name: &String| {
        let entry = folder.path.join(name);
        [layout::IMAGES.as_ref(), layout::LOCATION_FILE.as_ref(), layout.etcd.as_path()].contains(&entry.as_path())
            || members.iter().any(|member| layout.etcd_folder(*member) == entry)
            || name == "lost+found"
            || name.ends_with(".evenkeel-new")
            || (folder.path == layout.state && is_state_entry(layout, name))
            || (folder.path == layout.etcd && ETCD_ENTRIES.contains(&name.as_str()))
            || (folder.path.as_path() == layout::LOGS && is_log(name, members))
    };
    could_be_shared(layout, &folder.path) && (is_moved || folder.leads_elsewhere) && !folder.names.iter().all(is_ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_moved_or_linked_folder_with_anothers_entries_is_shared() {
        let layout = Layout { state: "/data".into(), etcd: "/data/etcd".into() };
        let shared = |path: &str, leads_elsewhere, names: &[&str]| {
            is_shared(
                &layout,
                &["etcd-events".parse().unwrap()].into(),
                &Found { path: path.into(), leads_elsewhere, names: names.iter().map(|name| (*name).into()).collect() },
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
