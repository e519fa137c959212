//! What counts as a repair, for the operator who wants to know how often something undoes the agent's work.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
};

use crate::components::render::File;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repair {
    /// A rendered or stored file, the agent's binary or its unit.
    File,
    Mode,
    /// The store had lost a binary or a built-in image.
    Asset,
    /// One of an add-on's objects.
    Addon,
    /// nftables rules: ours, kube-proxy's or those of host ports.
    Rules,
    /// A link, an address or a route of the pod network, or a pod's attachment to it.
    Network,
    /// What containerd keeps: its database, an image or a layer.
    Runtime,
    /// A file in which the kubelet or a CNI plugin keeps its state.
    Checkpoint,
}

impl Repair {
    pub const ALL: [Self; 8] =
        [Self::File, Self::Mode, Self::Asset, Self::Addon, Self::Rules, Self::Network, Self::Runtime, Self::Checkpoint];

    /// The reason of its Events.
    pub fn reason(self) -> &'static str {
        match self {
            Self::File => "FileRepaired",
            Self::Mode => "ModeRepaired",
            Self::Asset => "AssetRepaired",
            Self::Addon => "AddonRepaired",
            Self::Rules => "RulesRepaired",
            Self::Network => "NetworkRepaired",
            Self::Runtime => "RuntimeRepaired",
            Self::Checkpoint => "CheckpointRepaired",
        }
    }
}

evenkeel_api::shown_in_lower_case!(Repair);

/// The files as they were last put in place. To write one of them again is a repair, and any other write is a change.
#[derive(Default)]
pub struct Placed(BTreeMap<PathBuf, u64>);

impl Placed {
    pub fn of(files: &BTreeMap<PathBuf, File>) -> Self {
        Self(files.iter().map(|(path, file)| (path.clone(), fingerprint(file))).collect())
    }

    pub fn has(&self, path: &Path, file: &File) -> bool {
        self.0.get(path) == Some(&fingerprint(file))
    }
}

fn fingerprint(file: &File) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&file.content, file.mode).hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_or_changed_file_is_no_repair() {
        let file = |content: &str, mode| File { content: content.into(), mode };
        let placed = Placed::of(&[("/a".into(), file("one", 0o600))].into());
        let has = |path: &str, content, mode| placed.has(path.as_ref(), &file(content, mode));
        assert!(has("/a", "one", 0o600));
        assert_eq!([has("/b", "one", 0o600), has("/a", "two", 0o600), has("/a", "one", 0o644)], [false; 3]);
    }
}
