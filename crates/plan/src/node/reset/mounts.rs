//! Which mounts the kubelet and containerd made for pods.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use crate::host::facts::Mount;

/// The kinds of volume whose content the kubelet makes up, and that end with their pod.
const EPHEMERAL: [&str; 5] = ["configmap", "downward-api", "empty-dir", "projected", "secret"];

/// Where to look, with links resolved.
#[derive(Clone, Debug, Default)]
pub struct Roots {
    /// Absent when the directory is not ours.
    pub kubelet: Option<PathBuf>,
    /// The directories in `pods` that a kubelet made.
    pub pods: BTreeSet<String>,
    pub containerd_state: PathBuf,
    pub containerd_roots: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ephemeral,
    /// A persistent volume. Its data stays where it is.
    Volume,
}

/// The mounts to detach, each with all that is below it.
///
/// Mounts below are never listed themselves: one may be a propagated copy, and unmounting that would unmount the
/// original too.
pub fn to_detach<'a>(mounts: &'a [Mount], roots: &Roots) -> Vec<(&'a Mount, Kind)> {
    let is_copy = |mount: &Mount| {
        let shows_it = |other: &Mount| other.device == mount.device && mount.root.starts_with(&other.root);
        mounts.iter().any(|other| shows_it(other) && !roots.contain(&other.point))
    };
    let kind = |mount: &Mount| {
        // A volume in memory that is mounted nowhere else would take its data with it.
        roots.kind(mount).filter(|kind| *kind == Kind::Ephemeral || !is_in_memory(mount) || is_copy(mount))
    };
    let is_safe_to_detach = |top: &Mount| {
        let mut covered = mounts.iter().filter(|other| other.point.starts_with(&top.point));
        covered.all(|other| kind(other).is_some() || other.point != top.point && is_copy(other))
    };
    let mut ours: Vec<_> = mounts.iter().filter_map(|mount| Some((mount, kind(mount)?))).collect();
    let points: BTreeSet<&Path> = ours.iter().map(|(mount, _)| mount.point.as_path()).collect();
    ours.retain(|(mount, _)| {
        !mount.point.ancestors().skip(1).any(|above| points.contains(above)) && is_safe_to_detach(mount)
    });
    ours
}

/// Whether `path` is mounted on itself, as the kubelet does to its directory on a host whose root is not shared.
pub fn is_bound_to_itself(path: &Path, mounts: &[Mount]) -> bool {
    let Some(mount) = Mount::containing(path, mounts).filter(|mount| mount.point == path) else { return false };
    path.parent().and_then(|parent| Mount::containing(parent, mounts)).is_some_and(|below| {
        below.device == mount.device
            && path.strip_prefix(&below.point).is_ok_and(|rest| below.root.join(rest) == mount.root)
    })
}

fn is_in_memory(mount: &Mount) -> bool {
    ["tmpfs", "ramfs", "hugetlbfs"].contains(&mount.file_system.as_str())
}

impl Roots {
    fn contain(&self, path: &Path) -> bool {
        self.kubelet
            .iter()
            .chain([&self.containerd_state])
            .chain(&self.containerd_roots)
            .any(|root| path.starts_with(root))
    }

    fn kind(&self, mount: &Mount) -> Option<Kind> {
        let below = |root: &Path| -> Option<Vec<&str>> {
            mount.point.strip_prefix(root).ok()?.iter().map(|name| name.to_str()).collect()
        };
        if let Some(names) = below(&self.containerd_state) {
            return (!names.is_empty()).then_some(Kind::Ephemeral);
        }
        // A snapshotter's directory may be a disk of the operator's.
        if let Some(names) = self.containerd_roots.iter().find_map(|root| below(root)) {
            return matches!(names[..], ["tmpmounts", _, ..]).then_some(Kind::Ephemeral);
        }
        match below(self.kubelet.as_ref()?)?[..] {
            ["pods", pod, ..] if !self.pods.contains(pod) => None,
            ["pods", _, "volume-subpaths", _, _, _] => Some(Kind::Ephemeral),
            ["pods", _, "volumes", plugin, _] | ["pods", _, "volumes", plugin, _, "mount"] => {
                match plugin.split_once('~')? {
                    ("kubernetes.io", name) if EPHEMERAL.contains(&name) => {
                        is_in_memory(mount).then_some(Kind::Ephemeral)
                    }
                    _ => Some(Kind::Volume),
                }
            }
            ["plugins", "kubernetes.io", "csi", .., "globalmount"]
            | ["plugins", "kubernetes.io", _, "mounts" | "volumeDevices", _, ..] => Some(Kind::Volume),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(point: &str, file_system: &str, device: &str) -> Mount {
        Mount {
            point: point.into(),
            file_system: file_system.into(),
            device: device.into(),
            root: "/".into(),
            ..Mount::default()
        }
    }

    fn detached(mounts: &[Mount]) -> Vec<String> {
        let roots = Roots {
            kubelet: Some("/k".into()),
            pods: ["a".into()].into(),
            containerd_state: "/run/c".into(),
            containerd_roots: vec!["/c".into()],
        };
        let all = [&[mount("/", "ext4", "8:1"), mount("/mnt/memory", "tmpfs", "0:9")], mounts].concat();
        to_detach(&all, &roots).iter().map(|(mount, _)| mount.point.display().to_string()).collect()
    }

    #[test]
    fn what_was_mounted_for_pods_goes() {
        for mount in [
            mount("/run/c/task/k8s.io/1/rootfs", "overlay", "0:50"),
            mount("/c/tmpmounts/1", "overlay", "0:50"),
            mount("/k/pods/a/volumes/kubernetes.io~projected/token", "tmpfs", "0:50"),
            mount("/k/pods/a/volume-subpaths/data/app/0", "ext4", "8:1"),
            mount("/k/pods/a/volumes/kubernetes.io~csi/pv/mount", "xfs", "8:16"),
            mount("/k/pods/a/volumes/kubernetes.io~local-volume/pv", "tmpfs", "0:9"),
            mount("/k/plugins/kubernetes.io/csi/driver/1/globalmount", "xfs", "8:16"),
        ] {
            assert_eq!(detached(std::slice::from_ref(&mount)), [mount.point.display().to_string()]);
        }
    }

    #[test]
    fn what_an_operator_mounted_stays() {
        for mount in [
            mount("/k", "xfs", "8:16"),
            mount("/k/pods", "xfs", "8:16"),
            mount("/k/data", "ext4", "8:1"),
            mount("/kubelet/pods/a/volumes/kubernetes.io~secret/s", "tmpfs", "0:50"),
            mount("/k/pods/by-hand/volumes/kubernetes.io~csi/pv/mount", "ext4", "8:1"),
            mount("/k/pods/a/volumes/kubernetes.io~empty-dir/scratch", "ext4", "8:1"),
            mount("/k/pods/a/volumes/kubernetes.io~csi/pv/mount", "tmpfs", "0:50"),
            mount("/c/io.containerd.snapshotter.v1.zfs", "zfs", "0:50"),
            mount("/run/c", "tmpfs", "0:50"),
        ] {
            assert!(detached(std::slice::from_ref(&mount)).is_empty(), "{mount:?}");
        }
    }

    #[test]
    fn a_copy_goes_with_the_mount_above_it_and_the_only_mount_of_something_holds_that_in_place() {
        let top = "/k/pods/a/volume-subpaths/data/app/0";
        let with = |device| detached(&[mount(top, "ext4", "8:1"), mount(&format!("{top}/inner"), "tmpfs", device)]);
        assert_eq!(with("0:9"), [top]);
        assert!(with("0:50").is_empty());
        let rootfs = [mount("/run/c/rootfs", "overlay", "0:50"), mount("/run/c/rootfs/host", "ext4", "8:1")];
        assert_eq!(detached(&rootfs), ["/run/c/rootfs"]);
    }

    #[test]
    fn a_directory_bound_from_elsewhere_is_not_bound_to_itself() {
        let from = |root: &str| [mount("/", "ext4", "8:1"), Mount { root: root.into(), ..mount("/k", "ext4", "8:1") }];
        assert!(is_bound_to_itself(Path::new("/k"), &from("/k")));
        assert!(!is_bound_to_itself(Path::new("/k"), &from("/data/k")));
    }
}
