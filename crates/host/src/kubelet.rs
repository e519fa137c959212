//! Finds the damaged files in the kubelet's directory that it does not write again by itself.

use std::{
    fs,
    path::{Path, PathBuf},
};

use evenkeel_plan::node::runtime_files::checkpoints::{CHECKPOINTS, is_whole};

use crate::{
    facts::names_in,
    mounts::{self, Mount},
};

/// The kubelet must not run. No volume is entered.
pub fn damaged_files(root: &Path, mounts: &[Mount]) -> Vec<PathBuf> {
    let entries = |directory: PathBuf| names_in(&directory).into_iter().map(move |name| directory.join(name));
    let mut files = Vec::from(CHECKPOINTS.map(|name| root.join(name)));
    let mut volumes = Vec::from_iter(entries(root.join("plugins/kubernetes.io/csi")).flat_map(entries));
    for pod in entries(root.join("pods")) {
        files.push(pod.join("userns"));
        volumes.extend(entries(pod.join("volumes/kubernetes.io~csi")));
    }
    for volume in volumes {
        // Without its file, the kubelet would take a volume that is mounted for one that needs no unmounting.
        let resolved = mounts::resolve(&volume);
        if !mounts.iter().any(|mount| mount.point.starts_with(&resolved)) {
            files.push(volume.join("vol_data.json"));
        }
    }
    files.retain(|path| fs::read(path).is_ok_and(|content| !is_whole(&content)));
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_are_found_and_nothing_in_or_beside_a_mounted_volume() {
        let directory = tempfile::tempdir().unwrap();
        let root = mounts::resolve(directory.path());
        let write = |(name, content): (&str, &str)| {
            let path = root.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, content).unwrap();
            path
        };
        let damaged = [
            ("cpu_manager_state", ""),
            ("pods/a/userns", "{\"uidM"),
            ("plugins/kubernetes.io/csi/driver/1/vol_data.json", ""),
            ("pods/a/volumes/kubernetes.io~csi/unmounted/vol_data.json", "\0\0"),
        ];
        for sound in [
            ("memory_manager_state", "{}"),
            ("pods/a/volumes/kubernetes.io~csi/mounted/vol_data.json", ""),
            ("pods/a/volumes/kubernetes.io~csi/unmounted/mount/vol_data.json", ""),
            ("pods/a/volumes/kubernetes.io~empty-dir/data/vol_data.json", ""),
        ] {
            write(sound);
        }
        let damaged = damaged.map(write);
        let mount = Mount { point: root.join("pods/a/volumes/kubernetes.io~csi/mounted/mount"), ..Mount::default() };
        assert_eq!(damaged_files(&root, &[mount]), damaged);
    }
}
