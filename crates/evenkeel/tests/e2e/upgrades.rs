//! A cluster of Kubernetes 1.32 or 1.33 and etcd 3.4 gets Kubernetes 1.34, etcd 3.5, and another evenkeel.

use std::collections::BTreeSet;

use evenkeel_api::{
    assets::Arch,
    rollout::{State, view::NodeProgress},
};
use evenkeel_assets::releases;
use evenkeel_config::{
    Artifact,
    Component::{self, *},
    Version,
};
use evenkeel_lab::{Init, Running, Share, Spec};
use serde_json::json;

use crate::{
    assets::{Server, digest},
    certificates,
    changes::removals,
    cluster::Cluster,
    fixtures::{BUSYBOX, assert_kept, start_writers, web},
    harness::{BUNDLE, CONFIG, Node, TOOLS, await_output, expect, finish, provided},
    key_rotation,
    rolling::finish_rollout,
    rollouts,
    scenario::scenarios,
};

pub const OLDER_BUNDLE: &str = "/lab/1.33.bundle";
const OLDEST_BUNDLE: &str = "/lab/1.32.bundle";
const STORE: &str = "/var/lib/evenkeel/assets/sha256";
/// 1.32 serves its validating admission policies on request, and 1.34 only its mutating ones.
const BETA_API: &str = "admissionregistration.k8s.io/v1beta1";

fn hosts_with_older_bundles(hosts: u8) -> Spec {
    let shares = vec![
        Share::read_only(provided("EVENKEEL_TEST_BUNDLE_1_32"), OLDEST_BUNDLE),
        Share::read_only(provided("EVENKEEL_TEST_BUNDLE_1_33"), OLDER_BUNDLE),
    ];
    Spec { hosts, init: Init::Systemd, shares, ..Spec::default() }
}

fn cluster_on_1_32() -> Cluster {
    let cluster = Cluster::boot(hosts_with_older_bundles(2));
    let config = json!({"components": {"kube-apiserver": {"args": {"--runtime-config": format!("{BETA_API}=true")}}}});
    cluster.node(1).host.write(CONFIG, config.to_string()).unwrap();
    cluster.node(1).sh(&format!("evenkeel up --bundle {OLDEST_BUNDLE} -c cluster.yaml"));
    with_a_worker_and_web(cluster, 1)
}

fn three_controllers_on_1_33() -> Cluster {
    let cluster = Cluster::boot(hosts_with_older_bundles(4));
    cluster.node(1).sh(&format!("evenkeel up --bundle {OLDER_BUNDLE}"));
    with_a_worker_and_web(cluster, 3)
}

/// `web` runs on every node, and a budget keeps one of its pods at least.
fn with_a_worker_and_web(cluster: Cluster, controllers: usize) -> Cluster {
    let cluster = cluster.grown_to(controllers, 1);
    let admin = cluster.node(1);
    admin.await_taints("");
    // A pod that ends must outlast its place among the Service's endpoints.
    admin.apply(&web(BUSYBOX, controllers as u8 + 1).replace("GracePeriodSeconds: 1", "GracePeriodSeconds: 3"));
    admin.kubectl("create poddisruptionbudget web --selector app=web --min-available 1");
    admin.kubectl("rollout status deploy/web --timeout 4m");
    cluster
}

#[test]
fn a_controller_and_a_worker_are_upgraded_and_changed() {
    scenarios!(
        cluster_on_1_32(),
        a_missing_step_and_a_removed_api_are_named_beforehand,
        one_command_leads_from_1_32_to_1_34,
        rollouts::what_a_live_cluster_cannot_take_is_refused,
        long(removals::a_flag_travels_with_its_file_and_undo_rolls_back_every_phase),
        long(rollouts::a_write_that_fails_is_the_reason_for_waiting),
        long(evenkeel_is_upgraded_and_no_component_restarts),
        key_rotation::the_key_is_rotated,
        certificates::renewing_restarts_only_kubelets,
        certificates::a_user_gets_credentials_that_expire,
    );
}

#[test]
#[ignore = "a long variation: three controllers, and upgrades that fail or must wait"]
fn three_controllers_and_a_worker_are_upgraded() {
    scenarios!(
        three_controllers_on_1_33(),
        a_failure_past_the_point_of_no_return_halts,
        a_broken_kubelet_is_rolled_back_and_the_control_plane_stays,
        a_budget_holds_the_kubelets_up_until_it_is_eased,
        a_broken_evenkeel_is_rolled_back,
        evenkeel_is_upgraded_and_no_component_restarts,
    );
}

#[test]
#[ignore = "a long variation: a second upgrade across two minor versions"]
fn an_upgrade_in_steps_outlives_its_command_and_a_power_cut() {
    let node = Node::boot_with(hosts_with_older_bundles(1));
    node.sh(&format!("evenkeel up --bundle {OLDEST_BUNDLE}"));
    node.kubectl("create secret generic kept --from-literal key=value");
    let upgrade = node.start(&format!("evenkeel upgrade --bundle {OLDER_BUNDLE} --bundle {BUNDLE}"));
    await_output(&upgrade, "phase 2 of 7");
    await_output(&upgrade, "phase 3 of 7");
    node.host.power_off().unwrap();
    assert_ne!(finish(upgrade).status, 0);
    node.host.power_on().unwrap();

    for phase in 3..7 {
        node.await_rollout("the next phase", |view| view.rollout.iter().any(|rollout| rollout.phase >= phase));
    }
    node.await_rollout("its end", |view| view.rollout.iter().any(|rollout| rollout.state == State::Done));
    node.await_recovery();
    assert_minors(&[&node], &[KubeApiserver, KubeControllerManager, KubeScheduler, Kubelet, KubeProxy], "1.34");
    assert_eq!(node.kubectl("get secret kept -o jsonpath={.data.key}"), "dmFsdWU=");
}

/// An entry for `assets.programs`.
#[track_caller]
fn binary(admin: &Node, file: &str) -> serde_json::Value {
    json!({"url": format!("file://{file}"), "sha256": admin.sh(&format!("sha256sum {file} | cut -c -64"))})
}

#[track_caller]
fn newer_etcd(admin: &Node) -> serde_json::Value {
    json!({"kind": "Cluster", "assets": {"programs": {"etcd": binary(admin, &format!("{TOOLS}/etcd-3.5.tar"))}}})
}

/// The minor version that the running process reports, such as `1.34`.
#[track_caller]
fn minor(node: &Node, component: Component) -> String {
    node.sh(&format!("/proc/{}/exe --version | grep -oP '\\d+\\.\\d+' | sed -n 1p", node.pid(component)))
}

#[track_caller]
fn assert_minors(nodes: &[&Node], components: &[Component], wanted: &str) {
    for (node, component) in nodes.iter().flat_map(|node| components.iter().map(move |component| (node, *component))) {
        assert_eq!(minor(node, component), wanted, "{component} on {}", node.name());
    }
}

/// Calls `web` from the worker's host. A pod that has just ended may still be chosen, so each call gets a few tries.
fn start_web_client(cluster: &Cluster) -> Running {
    let address = cluster.node(1).kubectl("get service web -o jsonpath={.spec.clusterIP}");
    let worker = *cluster.members().last().unwrap();
    let call = format!("curl -sf --max-time 2 http://{address}");
    worker.recovers(&call);
    worker.start(&format!(
        "for round in $(seq 4000); do {} || echo no answer at $(date +%T); sleep 0.5; done",
        [call.as_str(); 6].join(" || ")
    ))
}

/// Runs `change` under a load of writes to etcd and requests to `web`.
fn under_load(cluster: &Cluster, change: impl FnOnce()) {
    let controllers = cluster.controllers();
    let writers = start_writers(&controllers);
    let client = start_web_client(cluster);
    await_output(&client, "web-");
    change();
    writers.await_more().unwrap();
    assert_kept(&writers.stop(), &controllers);
    assert_eq!(client.stdout().lines().find(|line| line.contains("no answer")), None);
}

#[track_caller]
fn assert_control_plane_is_new(cluster: &Cluster) {
    let controllers = cluster.controllers();
    assert_minors(&controllers, &[Etcd], "3.5");
    assert_minors(&controllers, &[KubeApiserver, KubeControllerManager, KubeScheduler], "1.34");
}

#[track_caller]
fn assert_all_is_new(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    assert_control_plane_is_new(cluster);
    assert_minors(&members, &[Kubelet, KubeProxy], "1.34");
    assert_eq!(admin.kubectl("get nodes -o jsonpath={..spec.unschedulable}"), "");
    for node in members {
        node.recovers(&format!("test $(ls {STORE}/*/kubelet | wc -l) = 1"));
    }
    expect(admin.run(&format!("evenkeel upgrade --bundle {OLDER_BUNDLE}")), 2, &["cannot go back"]);
}

fn a_missing_step_and_a_removed_api_are_named_beforehand(cluster: &Cluster) {
    let admin = cluster.node(1);
    let generation = admin.rollout().generation;
    let missing = ["evenkeel assets bundle --kubernetes 1.33 --output", "nothing was changed"];
    expect(admin.run(&format!("evenkeel upgrade --bundle {BUNDLE}")), 2, &missing);

    admin.kubectl(&format!("get --raw /apis/{BETA_API}/validatingadmissionpolicies"));
    let removed =
        format!("the API {BETA_API} validatingadmissionpolicies, which 1.34 no longer serves (requested on n1)");
    let upgrade = format!("evenkeel upgrade --bundle {BUNDLE} --bundle {OLDER_BUNDLE}");
    let plan = [
        "kubelet: 1.32.",
        "1. etcd (3.5.",
        "): point of no return once every etcd member",
        "2. API servers (1.33.",
        ", kubelet 1.33.",
        "5. API servers (1.34.",
        "This skips containerd 2.0",
        &removed,
    ];
    expect(admin.run(&format!("{upgrade} --dry-run")), 0, &plan);
    expect(admin.run(&upgrade), 2, &[&format!("it removes {removed}"), "--yes", "nothing was changed"]);
    assert_eq!(admin.rollout().generation, generation);
}

fn one_command_leads_from_1_32_to_1_34(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    assert_minors(&members, &[Kubelet], "1.32");
    assert_minors(&members, &[Containerd], "1.6");
    assert_minors(&[admin], &[Etcd], "3.4");
    under_load(cluster, || {
        let upgrade = admin.start(&format!("evenkeel upgrade --bundle {BUNDLE} --bundle {OLDER_BUNDLE} --yes"));
        let finished = expect(finish_rollout(upgrade), 0, &["n2: draining", "phase 7 of 7"]);
        let backups = finished.stderr.lines().filter(|line| line.starts_with("backup: "));
        assert_eq!(BTreeSet::from_iter(backups).len(), 2, "{finished}");
    });
    assert_all_is_new(cluster);
    assert!(members.iter().all(|node| minor(node, Containerd).starts_with("2.")));
    admin.sh("evenkeel rollout history | grep -E 'earlier( +1.33.[0-9]+){2} '");
    expect(
        admin.run(&format!("evenkeel kubectl get --raw /apis/{BETA_API}/validatingadmissionpolicies")),
        1,
        &["NotFound"],
    );
}

/// For a node whose source is that server's `mirror`. Only the plan is made, so scripts stand in for the binaries.
pub fn steps_come_from_a_mirror(server: &Server, node: &Node) {
    let running: Version = format!("{}.90", minor(node, Kubelet)).parse().unwrap();
    let [next, target] = [1, 2].map(|later| Version { minor: running.minor + later, ..running });
    let publish = |version: Version| {
        let script = format!("#!/bin/sh\necho Kubernetes v{version}\n");
        let put = |location: String, content: String| server.put(&format!("mirror/{location}"), content);
        let is_kubernetes = |artifact: &Artifact| releases::name(*artifact).starts_with("kube");
        for artifact in releases::ARTIFACTS.into_iter().filter(is_kubernetes) {
            put(releases::location(artifact, version, Arch::HOST), script.clone());
            put(releases::checksum_location(artifact, version, Arch::HOST), digest(script.as_bytes()));
        }
        put(releases::stable_location(version.into()), format!("v{version}"));
    };
    let upgrade = format!("evenkeel upgrade --kubernetes 1.{} --dry-run", target.minor);
    publish(target);
    expect(node.run(&upgrade), 1, &[&format!("must go through Kubernetes 1.{}", next.minor), "nothing was changed"]);
    publish(next);
    expect(node.run(&upgrade), 0, &[&format!("1. API servers ({next})"), &format!("4. API servers ({target})")]);
}

/// The longest-serving controller is never the first to change, and gets a feature gate that 1.34 no longer has.
fn a_failure_past_the_point_of_no_return_halts(cluster: &Cluster) {
    let admin = cluster.node(1);
    let gate = json!({"kube-apiserver": {"args": {"--feature-gates": "PodDisruptionConditions=true"}}});
    expect(admin.try_with("up", &json!({"kind": "Node", "components": gate}).to_string()), 0, &[]);
    let broken = "#!/bin/sh\ntest \"$1\" = --version && exec echo Kubernetes v1.34.3\necho I am broken >&2\nexit 1\n";
    admin.host.write("/root/kubelet", broken).unwrap();
    let mut config = newer_etcd(admin);
    config["assets"]["programs"]["kubelet"] = binary(admin, "/root/kubelet");
    under_load(cluster, || {
        let halted = admin.try_with(&format!("apply --bundle {BUNDLE}"), &config.to_string());
        expect(halted, 1, &["n1: kube-apiserver exited", "PodDisruptionConditions", "halted", "rollout resume"]);
    });
    admin.await_recovery();
    assert_minors(&[admin], &[KubeApiserver], "1.33");
    expect(admin.run("evenkeel status"), 1, &["halted"]);
    expect(admin.run("evenkeel rollout abort"), 1, &["point of no return"]);
    expect(admin.try_with("up", "kind: Node"), 0, &[]);
}

/// The halted rollout goes on to its kubelets.
fn a_broken_kubelet_is_rolled_back_and_the_control_plane_stays(cluster: &Cluster) {
    let admin = cluster.node(1);
    let members = cluster.members();
    let kubelets = || Vec::from_iter(members.iter().map(|node| node.pid(Kubelet)));
    let before = kubelets();
    under_load(cluster, || {
        let failed = finish_rollout(admin.start("evenkeel rollout resume"));
        expect(failed, 1, &["kubelet exited", "I am broken", "`kubelets and all else` was rolled back"]);
    });
    cluster.await_one_generation();
    assert_control_plane_is_new(cluster);
    assert_minors(&members, &[Kubelet, KubeProxy], "1.33");
    assert_eq!(kubelets().iter().zip(before).filter(|(now, before)| *now != before).count(), 1);
    assert_eq!(admin.kubectl("get nodes -o jsonpath={..spec.unschedulable}"), "");
}

fn a_budget_holds_the_kubelets_up_until_it_is_eased(cluster: &Cluster) {
    let admin = cluster.node(1);
    let demand = |pods: &str| admin.kubectl(&format!("patch pdb web -p '{{\"spec\": {{\"minAvailable\": {pods}}}}}'"));
    demand("\"100%\"");
    admin.recovers("evenkeel kubectl get pdb web -o jsonpath={.status.disruptionsAllowed} | grep -x 0");
    under_load(cluster, || {
        let apply = admin.start_with(&format!("apply --bundle {BUNDLE}"), &newer_etcd(admin).to_string());
        await_output(&apply, "budget");
        let held = admin.rollout().nodes.into_iter().find(|node| node.state == NodeProgress::Draining).unwrap();
        assert_minors(&[cluster.named(&held.name)], &[Kubelet], "1.33");
        demand("1");
        expect(finish_rollout(apply), 0, &[]);
    });
    assert_all_is_new(cluster);
}

/// The digest of each member's running agent.
fn agents(cluster: &Cluster) -> Vec<String> {
    let of = |node: &Node| node.recovers(&format!("sha256sum < /proc/{}/exe", node.status().agent.pid));
    cluster.members().into_iter().map(of).collect()
}

fn a_broken_evenkeel_is_rolled_back(cluster: &Cluster) {
    let admin = cluster.node(1);
    let before = cluster.processes();
    let old = agents(cluster);
    let broken = "#!/bin/sh\ntest \"$*\" = agent && exit 1\nexec evenkeel \"$@\"\n";
    admin.host.write("/root/broken", broken).unwrap();
    expect(admin.run("evenkeel upgrade --evenkeel /bin/true"), 2, &["cannot be the agent"]);
    expect(finish_rollout(admin.start("evenkeel upgrade --evenkeel broken")), 1, &["as the agent", "rolled back"]);
    cluster.await_one_generation();
    assert_eq!((agents(cluster), before.restarts()), (old, [].into()));
}

fn evenkeel_is_upgraded_and_no_component_restarts(cluster: &Cluster) {
    let admin = cluster.node(1);
    let before = cluster.processes();
    let new = admin.sh("cp $(command -v evenkeel) newer; echo another build >> newer; sha256sum < newer");
    expect(finish_rollout(admin.start("evenkeel upgrade --evenkeel newer")), 0, &["renders differently"]);
    for node in cluster.members() {
        node.recovers(&format!("sha256sum < /var/lib/evenkeel/agent/evenkeel | grep -x '{new}'"));
    }
    cluster.await_one_generation();
    assert!(agents(cluster).iter().all(|running| *running == new));
    assert_eq!(before.restarts(), [].into());
}
