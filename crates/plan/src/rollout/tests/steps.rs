//! Upgrades that go through several releases.

use evenkeel_api::{
    assets::{AssetRequest, AssetSet, Binary, Release, Source},
    rollout::{
        Backup, Part, State, Step,
        messages::{AssignmentRequest, Target},
    },
};
use evenkeel_config::{Artifact, Download, Version};

use super::model::{Cluster, Fault, asset, binaries};
use crate::rollout::{
    assignment::assign,
    generation::tests::running,
    refusals, skew,
    steps::{self, intermediates},
};

/// From the versions of Kubernetes, etcd and containerd, with spaces between them.
fn set(versions: &str) -> AssetSet {
    let words: Vec<_> = versions.split(' ').collect();
    let mut set = binaries(words[1], words[0]);
    set.binaries.insert(Binary::Containerd, asset(words[2]));
    set
}

fn versions(set: &AssetSet) -> String {
    let main = [Binary::KubeApiserver, Binary::Etcd, Binary::Containerd];
    main.map(|binary| set.version_of(binary).unwrap().to_string()).join(" ")
}

/// The steps, each checked against the skew rules.
fn arrange(from: &AssetSet, to: &AssetSet, supplies: &[&str]) -> Vec<Step> {
    let supplies: Vec<_> = supplies.iter().map(|it| Step { source: Source::Upstream, assets: set(it) }).collect();
    let steps = steps::arrange((&Source::Packages, from), (&Source::Upstream, to), &supplies).unwrap();
    assert_eq!(skew::refusal_on_the_way(from, &steps, to, std::iter::empty()), None);
    steps
}

fn way(from: &str, to: &str, supplies: &[&str]) -> Vec<String> {
    arrange(&set(from), &set(to), supplies).iter().map(|step| versions(&step.assets)).collect()
}

/// Begins an upgrade to this minor version of Kubernetes, through all before it.
fn upgrade(cluster: &mut Cluster, minor: u32) {
    let supplies: Vec<_> = (33..minor).map(|minor| format!("1.{minor}.1 3.5.32 2.3.0")).collect();
    let to = set(&format!("1.{minor}.1 3.5.32 2.3.0"));
    let from = cluster.specs[&cluster.membership.basis()].assets.clone().unwrap();
    let steps = arrange(&from, &to, &Vec::from_iter(supplies.iter().map(String::as_str)));
    cluster.apply(|target| *target = Target { assets: to, steps, ..target.clone() });
}

fn phases(cluster: &Cluster) -> Vec<String> {
    cluster.rollout().phases.iter().map(ToString::to_string).collect()
}

#[test]
fn the_releases_on_the_way_are_those_that_upstream_asks_for() {
    for (from, to, wanted) in [
        ("1.33.0 3.5.32 2.2.0", "1.34.0 3.6.0 2.3.0", ""),
        ("1.35.0 3.6.0 2.3.0", "1.33.0 3.4.0 1.6.0", ""),
        ("1.32.3 3.5.0 2.3.0", "1.35.0 3.5.0 2.3.0", "Kubernetes 1.33, Kubernetes 1.34"),
        ("1.98.0 3.8.0 2.9.0", "1.100.0 3.10.0 2.11.0", "Kubernetes 1.99, etcd 3.9, containerd 2.10"),
        ("1.33.0 3.5.31 2.3.0", "1.33.0 3.6.0 2.3.0", "etcd 3.5.32 or a later 3.5"),
        ("1.33.0 3.4.23 2.3.0", "1.33.0 3.7.0 2.3.0", "etcd 3.5.32 or a later 3.5, etcd 3.6.11 or a later 3.6"),
        ("1.33.0 3.5.0 2.1.9", "1.33.0 3.5.0 2.3.4", "containerd 2.2"),
        ("1.33.0 3.5.0 1.6.20", "1.33.0 3.5.0 2.0.1", ""),
        ("1.33.0 3.5.0 1.6.20", "1.33.0 3.5.0 2.2.0", "containerd 2.0, containerd 2.1"),
        ("1.33.0 3.5.0 1.7.0", "1.33.0 3.5.0 2.3.4", ""),
        ("1.33.0 3.5.0 1.6.20", "1.33.0 3.5.0 2.4.0", "containerd 1.7, containerd 2.3"),
    ] {
        let found: Vec<_> = intermediates(&set(from), &set(to)).iter().map(ToString::to_string).collect();
        assert_eq!(found.join(", "), wanted, "from {from} to {to}");
    }
}

#[test]
fn etcd_and_containerd_move_beside_kubernetes_and_no_later() {
    let supplies = ["1.35.2 3.5.33 2.2.5", "1.35.1 3.5.30 2.1.9", "1.36.1 3.6.14 1.7.30"];
    assert_eq!(
        way("1.34.3 3.5.30 2.1.9", "1.37.0 3.6.14 2.3.4", &supplies),
        ["1.35.2 3.5.33 2.2.5", "1.36.1 3.6.14 2.3.4"]
    );
    assert_eq!(
        way("1.34.3 3.4.23 2.1.9", "1.34.3 3.7.1 2.2.5", &supplies),
        ["1.34.3 3.5.33 2.1.9", "1.34.3 3.6.14 2.1.9"]
    );
    // 1.36 must wait for containerd 2.
    assert_eq!(
        way("1.35.0 3.5.33 1.6.20", "1.37.0 3.5.33 2.3.4", &supplies),
        ["1.35.0 3.5.33 1.7.30", "1.36.1 3.5.33 2.3.4"]
    );
}

#[test]
fn a_step_changes_no_other_binary_and_none_that_is_the_same_at_both_ends() {
    let mut from = set("1.33.0 3.5.32 2.3.0");
    let mut to = set("1.35.0 3.5.32 2.3.0").with_agent(Some(&asset("0.2.0")));
    for end in [&mut from, &mut to] {
        end.binaries.insert(Binary::KubeProxy, asset("1.33.7"));
    }
    let steps = arrange(&from, &to, &["1.34.1 3.4.0 1.6.0"]);
    let found = [Binary::Kubelet, Binary::KubeProxy, Binary::Coredns, Binary::Etcd, Binary::Evenkeel];
    let found = found.map(|binary| steps[0].assets.version_of(binary).unwrap().to_string());
    assert_eq!(found, ["1.34.1", "1.33.7", "1.33.0", "3.5.32", "0.2.0"]);
}

#[test]
fn only_a_source_with_a_choice_of_versions_is_asked() {
    let releases = intermediates(&set("1.33.0 3.5.0 2.1.0"), &set("1.35.0 3.6.0 2.3.0"));
    let asked = |source, etcd: Option<Download>| {
        let mut request = AssetRequest::new(source);
        request.binaries.extend(etcd.map(|own| (Artifact::Etcd, own)));
        Vec::from_iter(releases.iter().map(|release| release.request(&request).is_some()))
    };
    let by_url = Download { url: "file:///etcd.tar".parse().ok(), ..Download::default() };
    let by_version = Download { version: "3.6".parse().ok(), ..Download::default() };
    assert_eq!(asked(Source::Upstream, None), [true, true, true]);
    assert_eq!(asked(Source::Upstream, Some(by_url)), [true, false, true]);
    assert_eq!(asked(Source::Packages, None), [true, false, false]);
    assert_eq!(asked(Source::Packages, Some(by_version.clone())), [true, true, false]);
    assert_eq!(asked(Source::Bundle { location: "/b".into(), sha256: None }, Some(by_version)), [false; 3]);

    let requests = Vec::from_iter(releases.iter().filter_map(|it| it.request(&AssetRequest::new(Source::Upstream))));
    assert_eq!(requests[0].kubernetes, "1.34".parse().ok());
    assert_eq!(requests[2].binaries[&Artifact::Containerd].version, "2.2".parse().ok());
}

#[test]
fn a_new_minor_version_drops_only_the_releases_that_are_too_old_for_it() {
    use Artifact::{Containerd, Etcd, Helm, Runc};
    let kept = |kubernetes: &str, own: Option<Artifact>| {
        let mut request = AssetRequest { kubernetes: kubernetes.parse().ok(), ..AssetRequest::new(Source::Upstream) };
        for (artifact, version) in [(Etcd, "3.5.21"), (Containerd, "2.1.9"), (Runc, "1.3.6"), (Helm, "3.19.0")] {
            request.kept.insert(artifact, Release { version: version.parse().unwrap(), sha256: None });
        }
        request.binaries.extend(own.map(|artifact| (artifact, Download::default())));
        steps::drop_outdated_releases(&mut request, &set("1.37.0 3.5.21 2.1.9"));
        Vec::from_iter(request.kept.into_keys())
    };
    assert_eq!(kept("1.34.3", None), [Etcd, Containerd, Runc, Helm]);
    assert_eq!(kept("1.35.0", None), [Containerd, Runc]);
    assert_eq!(kept("1.38.0", Some(Etcd)), [Etcd]);
    assert_eq!(kept("1.38.0", Some(Containerd)), [Containerd, Runc]);
    assert_eq!(kept("1.37.5", None), [Etcd, Containerd, Runc, Helm]);
}

#[test]
fn kubernetes_1_36_needs_containerd_2_in_a_new_cluster_too() {
    let mut node = running();
    node.etcd.bootstrapped = None;
    let refusal = |versions| refusals::refuse_assets(&node, &set(versions)).map(|refusal| refusal.message);
    assert_eq!(refusal("1.36.0 3.5.1 1.7.30").unwrap(), "Kubernetes 1.36.0 needs containerd 2, and this is 1.7.30");
    assert_eq!(["1.35.9 3.5.1 1.7.30", "1.99.0 3.9.0 4.0.0"].map(refusal), [None, None]);

    let unfit = set("1.36.0 3.5.1 1.7.30");
    assert_eq!(skew::refusals(&set("1.35.0 3.5.1 1.7.30"), &unfit, std::iter::empty()).len(), 1);
    let with_new_agent = unfit.clone().with_agent(Some(&asset("0.2.0")));
    assert!(skew::refusals(&unfit, &with_new_agent, std::iter::empty()).is_empty());
}

#[test]
fn one_rollout_goes_through_each_minor_version_with_a_backup_before_each() {
    let mut cluster = Cluster::with_workers(1);
    upgrade(&mut cluster, 35);
    let expected = [
        "API servers (1.34.1)",
        "controller managers and schedulers (1.34.1)",
        "kubelets and all else (containerd 2.3.0, kubelet 1.34.1)",
        "API servers (1.35.1)",
        "controller managers and schedulers (1.35.1)",
        "kubelets and all else (kubelet 1.35.1)",
    ];
    assert_eq!(phases(&cluster), expected);
    let one_way = Vec::from_iter(cluster.rollout().phases.iter().map(|phase| phase.one_way.is_some()));
    assert_eq!(one_way, [true, false, false, true, false, false]);

    cluster.run_until(|cluster| cluster.rollout().phase == 2);
    assert!(matches!(cluster.rollout().backup, Backup::Made(_)));
    cluster.run_until(|cluster| cluster.rollout().phase == 3);
    assert_eq!(cluster.rollout().backup, Backup::Due);
    (1..=4).for_each(|number| cluster.switch_off(number));
    (1..=4).for_each(|number| cluster.switch_on(number));
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::Done, vec![7; 4]));
}

#[test]
fn a_node_fetches_every_step_beforehand_and_none_once_they_are_past() {
    let mut cluster = Cluster::with_workers(1);
    upgrade(&mut cluster, 35);
    cluster.settle();
    let worker = cluster.membership.members.values().last().unwrap();
    let steps = |generation| {
        let request = AssignmentRequest { generation, since: 1 };
        let secrets = cluster.secrets.as_ref().unwrap();
        let given = assign(worker, request, &cluster.specs[&generation], &cluster.specs[&7], secrets).unwrap();
        Vec::from_iter(given.steps.iter().map(|set| set.kubernetes.to_string()))
    };
    assert_eq!(steps(2), ["1.34.1"]);
    assert_eq!(steps(7), [""; 0]);
}

#[test]
fn a_failure_leaves_the_cluster_on_the_step_before_with_a_config_that_names_it() {
    let mut cluster = Cluster::with_workers(1);
    let first = cluster.specs.get_mut(&1).unwrap();
    first.config.cluster.kubernetes.version = "1.33".parse().ok();
    first.request.kubernetes = "1.33.0".parse().ok();
    cluster.host(3).fault = Some((5, Fault::Fails));
    upgrade(&mut cluster, 35);
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::RolledBack, vec![4; 4]));
    let left = &cluster.specs[&4];
    assert_eq!(left.config.cluster.kubernetes.version, "1.34".parse().ok());
    assert_eq!((left.request.kubernetes, &left.request.source), ("1.34.1".parse().ok(), &Source::Upstream));

    upgrade(&mut cluster, 35);
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.rollout().phases.len()), (State::Done, 3));
}

#[test]
fn a_release_with_no_pin_is_recorded_in_the_phase_of_its_binaries() {
    let mut cluster = Cluster::with_workers(0);
    let release = |version: &str| Release { version: version.parse().unwrap(), sha256: None };
    let releases = [(Artifact::Etcd, release("3.6.90")), (Artifact::Kubelet, release("1.34.90"))].into();
    cluster.apply(|target| target.assets = AssetSet { releases, ..binaries("3.6.90", "1.34.90") });
    cluster.settle();
    let after_etcd = cluster.specs[&2].assets.as_ref().unwrap();
    assert_eq!(after_etcd.releases, [(Artifact::Etcd, release("3.6.90"))].into());
}

#[test]
fn the_same_command_after_a_halt_finishes_the_halted_minor_version_first() {
    let mut cluster = Cluster::with_workers(1);
    cluster.host(2).fault = Some((2, Fault::Fails));
    upgrade(&mut cluster, 35);
    cluster.settle();
    assert_eq!(cluster.rollout().state, State::Halted);
    upgrade(&mut cluster, 35);
    assert_eq!(phases(&cluster)[..2], ["API servers", "controller managers and schedulers (1.34.1)"]);
    cluster.settle();
    assert_eq!(cluster.rollout().state, State::Done);
}

#[test]
fn the_api_servers_never_leave_an_offline_kubelet_more_than_three_behind() {
    let mut cluster = Cluster::with_workers(1);
    cluster.secrets = None;
    cluster.switch_off(4);
    upgrade(&mut cluster, 37);
    for phase in 1..=8 {
        cluster.run_until(|cluster| cluster.rollout().phase == phase);
    }
    cluster.settle();
    let phase = cluster.rollout().present().unwrap();
    assert_eq!((phase.part, phase.versions[&Binary::Kubelet]), (Part::Nodes, Version::new(1, 36, 1)));
    assert!(cluster.rollout().waiting.as_ref().unwrap().starts_with("n4 still runs the kubelet 1.33.0"));
    cluster.switch_on(4);
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::Done, vec![13; 4]));
}

#[test]
fn a_rollout_has_no_more_phases_than_the_record_keeps_generations() {
    let mut cluster = Cluster::with_workers(0);
    let step = |minor| Step { source: Source::Upstream, assets: set(&format!("1.{minor}.0 3.5.32 2.3.0")) };
    let order = cluster.order(|target| {
        target.steps = (34..40).map(step).collect();
        target.assets = step(40).assets;
    });
    let refusal = cluster.begin(&order).unwrap_err();
    assert_eq!(refusal.diagnosis.message, "this upgrade has 21 phases, and a rollout at most 19");
}
