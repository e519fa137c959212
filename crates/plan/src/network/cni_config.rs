//! Which file in the CNI config directory gives new pods their network.
//!
//! containerd takes the first by name. One that comes before ours can be a meta-plugin such as Multus, which calls ours, or
//! the remains of another pod network. Only a new pod can tell them apart, so the node is verified again for each.

use std::path::{Path, PathBuf};

use evenkeel_api::{
    diagnosis::printable,
    layout::{CNI_CONFIG, CNI_CONFIG_DIR},
    status::Progress,
};

/// Another's config, which containerd uses in place of ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignConfig {
    pub path: PathBuf,
    pub content: Vec<u8>,
}

impl ForeignConfig {
    /// Adds the file's name to the reason why a verification has not passed.
    pub fn name_in(&self, verification: Progress) -> Progress {
        let path = printable(&self.path.to_string_lossy());
        let with_name = |reason| format!("{reason}; new pods get their network from {path}, which is not evenkeel's");
        match verification {
            Progress::Working(reason) => Progress::Working(with_name(reason)),
            Progress::Retrying(reason) => Progress::Retrying(with_name(reason)),
            other => other,
        }
    }
}

pub fn is_config(path: &Path) -> bool {
    path.extension().is_some_and(|kind| kind == "conf" || kind == "conflist" || kind == "json")
}

/// The config that containerd takes, if that comes before ours. `names` are those of the files in the directory.
pub fn ahead_of_ours(names: impl IntoIterator<Item = impl AsRef<Path>>) -> Option<PathBuf> {
    let paths = names.into_iter().map(|name| Path::new(CNI_CONFIG_DIR).join(name));
    paths.filter(|path| is_config(path) && path.as_path() < Path::new(CNI_CONFIG)).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_config_before_ours_counts() {
        let harmless = ["00-old.conflist.bak", "10-evenkeel.conflist", "10-flannel.conflist", "87-podman.conflist"];
        assert_eq!(ahead_of_ours(harmless), None);
        let names = ["10-calico.conflist", "05-cilium.conf", "10-evenkeel.conflist"];
        assert_eq!(ahead_of_ours(names), Some("/etc/cni/net.d/05-cilium.conf".into()));
    }

    #[test]
    fn the_file_is_named_only_until_a_pod_has_worked() {
        let foreign = ForeignConfig { path: "/etc/cni/net.d/00-multus.conf".into(), content: Vec::new() };
        assert_eq!(foreign.name_in(Progress::Done(())), Progress::Done(()));
        let expected = "no pod; new pods get their network from /etc/cni/net.d/00-multus.conf, which is not evenkeel's";
        assert_eq!(foreign.name_in(Progress::Retrying("no pod".into())), Progress::Retrying(expected.into()));
    }
}
