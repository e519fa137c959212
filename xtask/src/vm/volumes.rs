//! What a lab host's kernel may not allow: project quotas, and resizing a file system that is in use.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{IMAGE, Vm};

/// Each names a class, its claim and its pod. The first is on the root disk, which has no quotas.
const KINDS: [&str; 3] = ["image", "ext4-quota", "xfs-quota"];

pub fn limit_and_expand(vm: &mut Vm) -> Result<()> {
    let guest = vm.on()?;
    guest.sh("truncate -s 400M ext4 xfs; mkdir -p /srv/{ext4,xfs}-quota
        mkfs.ext4 -q -O quota,project ext4; mount -o loop,prjquota ext4 /srv/ext4-quota
        mkfs.xfs -q xfs; mount -o loop,prjquota xfs /srv/xfs-quota")?;
    guest.until(&format!("echo '{}' | evenkeel kubectl apply -f -", KINDS.map(objects).join("\n")))?;
    let write = |kind: &str, mib: u32| {
        format!("evenkeel kubectl exec {kind} -- busybox dd if=/dev/zero of=/data/file bs=1M count={mib} conv=fsync")
    };
    let fails = |write: String| format!("{{ {write} 2>&1 || true; }} | grep -E 'No space left|uota exceeded'");
    for kind in KINDS {
        guest.until(&write(kind, 9))?;
        guest.sh(&fails(write(kind, 11)))?;
        let larger = json!({"spec": {"resources": {"requests": {"storage": "40Mi"}}}});
        guest.sh(&format!("evenkeel kubectl patch pvc {kind} -p '{larger}'"))?;
    }
    for kind in KINDS {
        guest.until(&format!(
            "evenkeel kubectl get pvc {kind} -o jsonpath={{.status.capacity.storage}} | grep -x 40Mi"
        ))?;
        guest.sh(&write(kind, 38))?;
        guest.sh(&fails(write(kind, 42)))?;
    }
    let images = guest.sh("dirname /srv/*/*.img")?;
    ensure!(images == "/srv/image", "the images are in {images}");
    guest.sh(&format!("evenkeel kubectl delete pod,pvc {}", KINDS.join(" ")))?;
    guest.until("! ls -d /srv/*/pvc-* && ! losetup | grep pvc-")?;
    guest.sh("umount /srv/*-quota; rm ext4 xfs").map(drop)
}

/// A class, a claim of it, and a pod that has the volume at `/data`.
pub fn objects(kind: &str) -> String {
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": kind, "annotations": {"evenkeel/folder": format!("/srv/{kind}")}},
        "provisioner": "evenkeel/local",
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": true,
    });
    let resources = json!({"requests": {"storage": "10Mi"}});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": kind, "resources": resources});
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": kind}, "spec": spec});
    let mount = json!({"name": "data", "mountPath": "/data"});
    let spec = json!({
        "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "user", "image": IMAGE, "args": ["sleep", "99999"], "volumeMounts": [mount]}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": kind}}],
    });
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": kind}, "spec": spec});
    format!("{class}\n{claim}\n{pod}")
}
