//! The volume recycler.

mod local;

use evenkeel_config::Component::KubeControllerManager;
use serde_json::{Value, json};

use crate::{cluster::Cluster, harness::Node};

fn host_path(name: &str, host: Option<&Node>) -> Value {
    let rule = host.map(|node| json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name()]}));
    let affinity = rule.map(|rule| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}));
    json!({"hostPath": {"path": format!("/srv/{name}")}, "nodeAffinity": affinity})
}

#[track_caller]
fn await_phase(admin: &Node, volume: &str, phase: &str) {
    admin.recovers(&format!(
        "evenkeel kubectl get pv {volume} -o jsonpath={{.status.phase}} | tee /dev/stderr | grep -x {phase}"
    ));
}

#[track_caller]
fn use_and_release(admin: &Node, name: &str, spec: Value) {
    bind(admin, name, spec);
    admin.kubectl(&format!("delete pvc {name}"));
}

/// Makes a volume to be recycled, and a claim of the same name.
#[track_caller]
fn bind(admin: &Node, name: &str, mut spec: Value) {
    let size = json!({"storage": "1Mi"});
    let modes = json!(["ReadWriteOnce"]);
    spec["capacity"] = size.clone();
    spec["accessModes"] = modes.clone();
    spec["persistentVolumeReclaimPolicy"] = "Recycle".into();
    let claim =
        json!({"accessModes": modes, "resources": {"requests": size}, "storageClassName": "", "volumeName": name});
    let object = |kind, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    admin.apply_after_fault(&format!(
        "{}\n{}",
        object("PersistentVolume", spec),
        object("PersistentVolumeClaim", claim)
    ));
    await_phase(admin, name, "Bound");
}

fn fill(node: &Node, name: &str) {
    node.sh(&format!(
        "mkdir -p /srv/{name}/.hidden/deep; cd /srv/{name}; touch file .hidden/deep/file
        chown -R 7 .; chmod -R 0 .hidden"
    ));
}

pub fn a_released_volume_is_emptied_and_no_link_is_followed(node: &Node) {
    fill(node, "used");
    node.sh(
        "mkdir /srv/outside; touch /srv/outside/file; ln -s /srv/outside /srv/used/link; ln -s ../outside /srv/used/up",
    );
    use_and_release(node, "used", host_path("used", None));
    await_phase(node, "used", "Available");
    assert_eq!(node.sh("ls -A /srv/used; ls /srv/outside"), "file");
    node.kubectl("delete pv used");
}

/// The recycler watches its pod so, and waits for an hour if that fails.
pub fn a_watch_that_names_no_version_starts_on_a_quiet_resource(node: &Node) {
    for (turn, resource) in ["services", "namespaces", "serviceaccounts"].iter().enumerate() {
        node.kubectl(&format!("annotate --overwrite configmap kube-root-ca.crt turn={turn}"));
        let events = node.kubectl(&format!("get --raw '/api/v1/{resource}?watch=1&timeoutSeconds=4'"));
        assert!(events.starts_with(r#"{"type":"ADDED""#), "{events}");
    }
}

/// The lab has no NFS server, so the pod gets no further than its node.
pub fn an_nfs_volume_gets_our_template_which_goes_with_the_controller_manager(node: &Node) {
    use_and_release(node, "shared", json!({"nfs": {"server": "127.0.0.1", "path": "/export"}}));
    let fields = "{.spec.nodeName} {.spec.containers[0].image} {.spec.volumes[0].nfs.path}";
    node.until(&format!(
        "evenkeel kubectl -n kube-system get pod recycler-for-shared -o jsonpath='{fields}' |
        grep -x 'n1 localhost/evenkeel/helper:local /export'"
    ));
    node.kubectl("patch pv shared -p '{\"spec\": {\"persistentVolumeReclaimPolicy\": \"Retain\"}}'");
    node.kubectl("delete pv shared");
    node.kubectl("-n kube-system delete pod recycler-for-shared --force --ignore-not-found");

    let path = node.flag(KubeControllerManager, "--pv-recycler-pod-template-filepath-nfs").unwrap();
    let path = path.replace("self", &node.pid(KubeControllerManager).to_string());
    assert_eq!(node.sh(&format!("stat -L -c %a {path}; grep -c evenkeel/volume-host {path}")), "600\n1");
    node.sh("evenkeel stop kube-controller-manager");
    let copies = "grep -rls 'schedulingGates.*volume-host' /var/lib/evenkeel/config /run/evenkeel/agent /tmp || true";
    assert_eq!(node.sh(&format!("{copies}; find /proc/[0-9]*/fd -lname '/memfd:evenkeel*' 2> /dev/null || true")), "");
    node.sh("evenkeel start kube-controller-manager");
}

pub fn only_the_volumes_host_is_scrubbed_also_after_a_failover(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    let leader = || {
        let holder = "-n kube-system get lease kube-controller-manager -o jsonpath={.spec.holderIdentity}";
        cluster.named(admin.kubectl(holder).split('_').next().unwrap())
    };
    let first = leader();
    for (name, host) in [("before", cluster.node(2)), ("after", cluster.node(3))] {
        for node in members.iter() {
            fill(node, name);
        }
        use_and_release(admin, name, host_path(name, Some(host)));
        await_phase(admin, name, "Available");
        for node in &members {
            assert_eq!(
                node.sh(&format!("ls -A /srv/{name}")).is_empty(),
                node.name() == host.name(),
                "{}",
                node.name()
            );
        }
        first.sh("evenkeel stop kube-controller-manager");
    }
    assert_ne!(leader().name(), first.name());
    first.sh("evenkeel start kube-controller-manager");
}

pub fn a_volume_whose_host_is_unknown_fails_with_an_event(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    for node in members.iter() {
        fill(node, "lost");
    }
    use_and_release(admin, "lost", host_path("lost", None));
    await_phase(admin, "lost", "Failed");
    admin.recovers("evenkeel kubectl events --for pv/lost | grep 'nothing says which node holds it'");
    for node in members.iter() {
        node.sh("test -e /srv/lost/file");
    }

    let affinity = &host_path("lost", Some(members[1]))["nodeAffinity"];
    admin.kubectl(&format!("patch pv lost -p '{}'", json!({"spec": {"nodeAffinity": affinity}})));
    await_phase(admin, "lost", "Available");
    assert_eq!(members[1].sh("ls -A /srv/lost"), "");
}

/// The controller manager fills in one shared template for them all.
pub fn volumes_that_are_released_together_are_each_scrubbed_on_their_own_host(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    let volumes: Vec<_> = (0..6).map(|number| (format!("many-{number}"), members[number % members.len()])).collect();
    for (name, host) in &volumes {
        for node in members.iter() {
            fill(node, name);
        }
        bind(admin, name, host_path(name, Some(host)));
    }
    admin.kubectl("delete pvc --all --wait=false");
    for (name, host) in &volumes {
        await_phase(admin, name, "Available");
        let emptied = members.iter().filter(|node| node.sh(&format!("ls -A /srv/{name}")).is_empty());
        assert_eq!(Vec::from_iter(emptied.map(|node| node.name())), [host.name()], "{name}");
    }
}
