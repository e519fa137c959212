//! What is using a disk, and whose it is.

use std::path::{Path, PathBuf};

use evenkeel_api::{
    inspection::DiskUser,
    layout::{KUBELET_ROOT, Layout},
};
use serde_json::Value;

use crate::kubernetes::drain::full_name;

/// How many users of a disk are named.
pub const MOST_USERS: usize = 5;
const POD_LOGS: &str = "/var/log/pods";

/// What is smaller is counted with its directory.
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
pub fn owners(path: &Path, pods: &[Value], volumes: &[Value]) -> Vec<String> {
    let mut owners = Vec::new();
    let mut claims = Vec::new();
    for volume in volumes.iter().filter(|volume| is_of_volume(path, volume)) {
        let claim = &volume["spec"]["claimRef"];
        if let (Some(namespace), Some(name)) = (claim["namespace"].as_str(), claim["name"].as_str()) {
            owners.push(format!("the claim {namespace}/{name}"));
            claims.push((namespace, name));
        }
    }
    for pod in pods {
        let metadata = &pod["metadata"];
        let uid = metadata["uid"].as_str().unwrap_or("no uid");
        let is_its_own = path.starts_with(pods_directory().join(uid))
            || (path.starts_with(POD_LOGS) && path.to_string_lossy().contains(uid));
        let uses_it = |volume: &Value| {
            let claim = metadata["namespace"].as_str().zip(volume["persistentVolumeClaim"]["claimName"].as_str());
            is_within(path, &volume["hostPath"]["path"]) || claim.is_some_and(|claim| claims.contains(&claim))
        };
        if is_its_own || pod["spec"]["volumes"].as_array().into_iter().flatten().any(uses_it) {
            owners.push(format!("the pod {}", full_name(pod)));
        }
    }
    owners
}

fn is_of_volume(path: &Path, volume: &Value) -> bool {
    let is_named_after_it = volume["metadata"]["name"].as_str().is_some_and(|name| {
        name.starts_with("pvc-") && path.file_name().is_some_and(|own| own.to_string_lossy().starts_with(name))
    });
    is_named_after_it
        || is_within(path, &volume["spec"]["local"]["path"])
        || is_within(path, &volume["spec"]["hostPath"]["path"])
}

/// A pod that mounts the whole host, as an exporter of metrics does, would be named for every file.
fn is_within(path: &Path, directory: &Value) -> bool {
    directory
        .as_str()
        .is_some_and(|directory| directory.starts_with('/') && directory != "/" && path.starts_with(directory))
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
    use serde_json::json;

    use super::*;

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
        let of = |path: &str| owners(Path::new(path), &pods, &volumes).join(", ");
        assert_eq!(of("/v/pvc-1"), "the claim shop/data, the pod shop/db");
        assert_eq!(of("/var/lib/kubelet/pods/uid-cache"), "the pod shop/cache");
        assert_eq!(of("/var/log/pods/shop_cache_uid-cache"), "the pod shop/cache");
        assert_eq!(of("/srv/out/large"), "the pod shop/writer");
        assert_eq!(of("/srv/outside"), "");
    }
}
