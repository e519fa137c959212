//! What is using a disk, and whose it is.

use std::path::{Path, PathBuf};

use evenkeel_api::{
    inspection::DiskUser,
    layout::{KUBELET_ROOT, Layout},
};

use crate::storage::objects::{Pod, PodVolume, Volume};

/// How many users of a disk are named.
pub const MOST_USERS: usize = 5;
const POD_LOGS: &str = "/var/log/pods";

/// A smaller file or directory is not named, and counts towards its parent.
pub fn least_bytes(used: u64) -> u64 {
    (used / 20).max(1 << 20)
}

/// Whether a directory has one owner, so that its parts are not named.
pub fn is_one_user(directory: &Path, layout: &Layout) -> bool {
    let is_volume = directory.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pvc-"));
    let is_of_a_pod = directory.parent().is_some_and(|parent| parent == POD_LOGS || parent == pods_directory());
    is_volume || is_of_a_pod || directory == layout.etcd || directory.parent() == Some(&layout.state)
}

fn pods_directory() -> PathBuf {
    Path::new(KUBELET_ROOT).join("pods")
}

/// The claims and the pods that keep data at `path`. `pods` are those of the node that has the path.
pub fn owners(path: &Path, pods: &[Pod], volumes: &[Volume]) -> Vec<String> {
    let claims: Vec<_> = volumes.iter().filter(|volume| is_of_volume(path, volume)).filter_map(Volume::claim).collect();
    let mut owners: Vec<_> = claims.iter().map(|(namespace, name)| format!("the claim {namespace}/{name}")).collect();
    for Pod { metadata, spec, .. } in pods {
        let namespace = metadata.namespace.as_deref().unwrap_or_default();
        let is_its_own = path.starts_with(pods_directory().join(&metadata.uid))
            || (path.starts_with(POD_LOGS) && path.to_string_lossy().contains(&metadata.uid));
        let mounts_it = spec.volumes.iter().any(|PodVolume { host_path, persistent_volume_claim, .. }| {
            host_path.as_ref().is_some_and(|source| is_within(path, &source.path))
                || persistent_volume_claim
                    .as_ref()
                    .is_some_and(|source| claims.contains(&(namespace, &source.claim_name)))
        });
        if is_its_own || mounts_it {
            owners.push(format!("the pod {namespace}/{}", metadata.name));
        }
    }
    owners
}

fn is_of_volume(path: &Path, volume: &Volume) -> bool {
    let name = &volume.metadata.name;
    let is_named_after_it =
        name.starts_with("pvc-") && path.file_name().is_some_and(|own| own.to_string_lossy().starts_with(name));
    is_named_after_it || volume.path().is_some_and(|directory| is_within(path, directory))
}

/// `/` does not count: a pod that mounts the whole host, as a metrics exporter does, would be named for every file.
fn is_within(path: &Path, directory: &str) -> bool {
    directory.starts_with('/') && directory != "/" && path.starts_with(directory)
}

/// One sentence that names each user.
pub fn describe(users: &[DiskUser]) -> String {
    const MOST_OWNERS: usize = 3;
    let describe = |user: &DiskUser| {
        let mut facts = vec![format!("{} MiB", user.bytes >> 20)];
        facts.extend(user.owners.iter().take(MOST_OWNERS).cloned());
        format!("{} ({})", user.path, facts.join(", "))
    };
    format!("its largest users are {}", users.iter().map(describe).collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::json_view::read_all;

    #[test]
    fn a_path_is_traced_to_its_claim_and_its_pods() {
        let pod = |name: &str, volume: Value| {
            let metadata = json!({"namespace": "shop", "name": name, "uid": format!("uid-{name}")});
            json!({"metadata": metadata, "spec": {"volumes": [volume]}})
        };
        let pods = [
            pod("db", json!({"persistentVolumeClaim": {"claimName": "data"}})),
            pod("cache", json!({"emptyDir": {}})),
            pod("writer", json!({"hostPath": {"path": "/srv/out"}})),
            pod("exporter", json!({"hostPath": {"path": "/"}})),
        ];
        let spec = json!({"claimRef": {"namespace": "shop", "name": "data"}, "local": {"path": "/v/pvc-1/data"}});
        let volumes = [json!({"metadata": {"name": "pvc-1"}, "spec": spec})];
        let of = |path: &str| owners(Path::new(path), &read_all(&pods), &read_all(&volumes)).join(", ");
        assert_eq!(of("/v/pvc-1"), "the claim shop/data, the pod shop/db");
        assert_eq!(of("/var/lib/kubelet/pods/uid-cache"), "the pod shop/cache");
        assert_eq!(of("/var/log/pods/shop_cache_uid-cache"), "the pod shop/cache");
        assert_eq!(of("/srv/out/large"), "the pod shop/writer");
        assert_eq!(of("/srv/outside"), "");
    }
}
