//! Files and directories that are deleted, damaged or take no writes while a node runs.

use super::{Action, Fault, delete_the_server, kubectl, script, script_on, then};

const STATE: &str = "/var/lib/evenkeel";
const CONTAINERD_RUN: &str = "/run/evenkeel/containerd";
const SPARE_CLAIMS: &str = "/var/lib/kubelet/evenkeel-claims.json";
const FOREIGN_CONFIG: &str = "/etc/cni/net.d/05-other.conflist";

pub fn faults() -> Vec<Fault> {
    [of_the_cni(), of_containerd(), of_the_host()].into_iter().flatten().collect()
}

fn of_the_cni() -> Vec<Fault> {
    let leases = format!("{CONTAINERD_RUN}/ipam/evenkeel");
    let foreign = r#"{"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "uninstalled"}]}"#;
    vec![
        Fault::repaired("the CNI's config and plugins are deleted", script("rm -r /etc/cni /opt/cni"))
            .counted_as("file"),
        Fault::reported(
            "an uninstalled CNI has left its config",
            &["cannot get a sandbox", "uninstalled"],
            script(format!("echo '{foreign}' > {FOREIGN_CONFIG}")),
            script(format!("rm {FOREIGN_CONFIG}")),
        )
        .quick(),
        Fault::reported(
            "the CNI plugins' mount is noexec",
            &["/opt/cni/bin is mounted noexec"],
            then(script("mount --bind -o noexec /opt/cni/bin /opt/cni/bin"), new_pod_on_n2()),
            then(script("umount --lazy /opt/cni/bin"), kubectl("delete pod waiting --wait=false")),
        ),
        Fault::repaired("the pods' leases are deleted", script(format!("cd {leases}; rm 10.* last_reserved_ip.0")))
            .repaired_when(script(format!("grep -E '^[0-9a-f]{{64}}' {leases}/10.*")))
            .counted_as("checkpoint"),
        Fault::repaired(
            "the pods' network namespaces are unmounted",
            then(script("umount /run/netns/*; rm /run/netns/*"), delete_the_server()),
        ),
    ]
}

fn of_containerd() -> Vec<Fault> {
    let root = format!("{STATE}/containerd");
    vec![
        Fault::repaired("containerd's socket is deleted", script(format!("rm {CONTAINERD_RUN}/containerd.sock")))
            .repaired_when(script(format!("test -S {CONTAINERD_RUN}/containerd.sock")))
            .counted_as("runtime")
            .quick(),
        Fault::repaired("the shims' sockets are deleted", script("rm -r /run/containerd; evenkeel restart containerd")),
        Fault::repaired(
            "containerd's snapshots are deleted",
            script(format!("rm -rf {root}/io.containerd.snapshotter.v1.overlayfs/snapshots")),
        )
        .counted_as("runtime"),
    ]
}

fn of_the_host() -> Vec<Fault> {
    vec![
        Fault::repaired(
            "the certificates and the links to binaries are deleted",
            script(format!("rm -r {STATE}/pki {STATE}/bin")),
        ),
        Fault::repaired("the spare copy of the claims is emptied", script(format!(": > {SPARE_CLAIMS}")))
            .repaired_when(script(format!("cmp {SPARE_CLAIMS} {STATE}/claims.json")))
            .counted_as("file"),
        Fault::repaired("the pods' logs are deleted", script("rm -r /var/log/pods /var/log/containers")),
        Fault::reported(
            "the directory of the pods' logs is read-only",
            &["is read-only"],
            script("mount --bind -o ro /var/log/pods /var/log/pods"),
            script("umount --lazy /var/log/pods"),
        ),
        Fault::reported(
            "/run is full",
            &["is full"],
            script("mount -o remount,size=64m /run; ! cat /dev/zero > /run/filler"),
            script("rm /run/filler; mount -o remount,size=50% /run"),
        ),
    ]
}

/// Not the server's successor, because a pod cannot end either without the plugins.
fn new_pod_on_n2() -> Action {
    let image = "$(evenkeel kubectl get pods -l app=server,node=n2 -o 'jsonpath={.items[0].spec.containers[0].image}')";
    let overrides = r#"{"spec": {"nodeName": "n2", "terminationGracePeriodSeconds": 1}}"#;
    script_on(
        1,
        format!("evenkeel kubectl run waiting --image {image} --overrides '{overrides}' --command -- sleep 999"),
    )
}
