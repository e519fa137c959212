//! A power cut that leaves files empty or short, as a disk that ignores flushes does.

use anyhow::{Result, ensure};
use evenkeel_api::layout::{CNI_BIN, CNI_CONFIG_DIR, KUBELET_ROOT};
use evenkeel_lab::Host;
use fastrand::Rng;

use crate::damage::layout;

/// Of each group that a chaos run damages in one power cut.
const FILES_OF_A_GROUP: usize = 6;

/// All that a node keeps on its disk and can make again. Drawn from one list, the few databases would hardly ever be hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Certificates, configs, the CNI plugins and `node.json`.
    Evenkeel,
    /// Checkpoints, pods' directories and logs, but no volume that holds a pod's own data.
    Kubelet,
    CniResults,
    ContainerdDatabases,
    /// Images as they were pulled.
    Content,
    /// Unpacked layers, and containers' own.
    Snapshots,
    /// The rest of containerd's, such as each container's status.
    ContainerdRest,
}

impl Files {
    pub const ALL: [Self; 7] = [
        Self::Evenkeel,
        Self::Kubelet,
        Self::CniResults,
        Self::ContainerdDatabases,
        Self::Content,
        Self::Snapshots,
        Self::ContainerdRest,
    ];

    /// The arguments of `find` that select them.
    fn selection(self) -> String {
        let layout = layout();
        let [pki, rendered, node_file, containerd] =
            [layout.pki(), layout.rendered(), layout.node_file(), layout.containerd_root()]
                .map(|path| path.display().to_string());
        let databases = "-name 'meta*.db'";
        let content = "-path '*.content/blobs/*'";
        let snapshots = "-path '*/snapshots/*'";
        match self {
            // `node.json` cannot be derived, and comes back only from its copy, which is written first.
            Self::Evenkeel => format!("{pki} {rendered} {node_file} {CNI_CONFIG_DIR} {CNI_BIN}"),
            Self::Kubelet => format!("{KUBELET_ROOT} /var/log/pods -xdev ! -path '*~empty-dir/*'"),
            Self::CniResults => "/var/lib/cni".into(),
            Self::ContainerdDatabases => format!("{containerd} -maxdepth 2 {databases}"),
            Self::Content => format!("{containerd} {content}"),
            Self::Snapshots => format!("{containerd} {snapshots}"),
            Self::ContainerdRest => format!("{containerd} ! {databases} ! {content} ! {snapshots}"),
        }
    }

    fn list(self, host: &Host) -> Result<Vec<String>> {
        let listed = host.sh(&format!("find {} -type f -size +0 2>/dev/null | sort", self.selection()))?;
        Ok(listed.stdout.lines().map(String::from).collect())
    }
}

/// Cuts the power, and damages some files of about half of the groups.
pub(crate) fn with_some_files(host: &Host, seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let mut files = Vec::new();
    for group in draw_groups(&mut random) {
        files.extend(random.choose_multiple(group.list(host)?, FILES_OF_A_GROUP));
    }
    cut_and_truncate(host, &files, &mut random).map(drop)
}

/// Cuts the power, and damages every file of these groups. The host stays off.
pub fn with_all_files(host: &Host, groups: &[Files]) -> Result<()> {
    // So that the cut itself takes none of them away.
    host.run(["sync", "--file-system", "/"])?.success()?;
    let mut files = Vec::new();
    for group in groups {
        let listed = group.list(host)?;
        ensure!(!listed.is_empty(), "{} has no file of the group {group:?}", host.name());
        files.extend(listed);
    }
    ensure!(cut_and_truncate(host, &files, &mut Rng::with_seed(0))? > 0, "the files are gone from {}", host.name());
    Ok(())
}

/// Not all at once, because the repair of a database would hide what other damage does.
fn draw_groups(random: &mut Rng) -> Vec<Files> {
    Files::ALL.into_iter().filter(|group| *group == Files::Evenkeel || random.bool()).collect()
}

/// Returns how many of the files were still there after the cut.
fn cut_and_truncate(host: &Host, files: &[String], random: &mut Rng) -> Result<usize> {
    host.power_off()?;
    host.truncate(files, |length| if length == 0 || random.bool() { 0 } else { random.u64(..length) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_cuts_reach_every_group_and_some_spare_the_databases() {
        let cuts: Vec<_> = (0..20).map(|seed| draw_groups(&mut Rng::with_seed(seed))).collect();
        assert!(Files::ALL.iter().all(|group| cuts.iter().any(|cut| cut.contains(group))));
        assert!(cuts.iter().any(|cut| cut.contains(&Files::Snapshots) && !cut.contains(&Files::ContainerdDatabases)));
    }
}
