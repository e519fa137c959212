//! Each component's flags, environment and files.
//!
//! The fingerprints are pinned too: when one changes, an upgrade of evenkeel restarts that component.

use std::{collections::BTreeMap, fmt::Write};

use evenkeel_api::{
    etcd::local_member::{LocalMember, Permission},
    layout::Layout,
    membership::{AddedMember, Identity, Role},
};
use evenkeel_config::{Cluster, Component, Secret, Version};
use evenkeel_pki::{CertificateAuthority, Secrets, SymmetricKey};
use evenkeel_plan::{
    components::render::{ClusterContext, Inputs, Rendered, render},
    host::platform::Platform,
    membership::admission::config_for,
    network::ranges::Ranges,
};
use insta::assert_snapshot;

use crate::fixtures::{DEFAULTS, FEATURES, VERSIONS, Versions, assets, control_plane, diff, identity, load, socket};

/// Every node has the same name and address, so that a diff shows only what follows from its role.
const NODE: u8 = 1;
const OTHER_CONTROLLER: u8 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    FirstController,
    JoinedController,
    Worker,
}

#[derive(Clone)]
struct Case {
    kind: Kind,
    yaml: &'static str,
    versions: Versions,
    platform: Platform,
    identity: Identity,
}

impl Case {
    fn new(kind: Kind) -> Self {
        let platform = Platform {
            systemd: true,
            can_lower_oom_score: true,
            owns_conntrack: true,
            resolv_conf: Some("/etc/resolv.conf".into()),
            dns_settings: Default::default(),
            resolvers: vec![[192, 0, 2, 53].into()],
            mtu: 1500,
            mtus: BTreeMap::new(),
            iptables: true,
            disk_bytes: 40 << 30,
            memory_bytes: 8 << 30,
            pid_limit: 1 << 16,
            containerd: Default::default(),
        };
        Self { kind, yaml: DEFAULTS, versions: VERSIONS, platform, identity: identity(NODE) }
    }

    fn with_config(kind: Kind, yaml: &'static str) -> Self {
        Self { yaml, ..Self::new(kind) }
    }

    fn with_versions(kind: Kind, versions: Versions) -> Self {
        Self { versions, ..Self::new(kind) }
    }

    fn text(&self) -> String {
        let mut config = load(self.yaml).config;
        let secrets = placeholder_secrets(&config.cluster);
        let place = place(self.kind, &config.cluster, &secrets);
        config.cluster = config_for(place.role, &config.cluster);
        let ranges = Ranges::of(&config.cluster.network).unwrap();
        let paths = config.nodes.first().map(|node| node.paths.clone()).unwrap_or_default();
        let mut assets = assets(self.versions);
        if place.role == Role::Worker {
            assets = assets.for_worker();
        }
        let inputs = Inputs {
            config: &config,
            document: if config.nodes.is_empty() { None } else { Some(0) },
            node_id: "node-id",
            identity: &self.identity,
            platform: &self.platform,
            layout: &Layout::new(&paths),
            assets: &assets,
            secrets: if place.role == Role::Controller { Some(&secrets) } else { None },
            place: &place,
            ranges: &ranges,
            pod_subnet: ranges.first_subnets()[0],
            secondary_pod_subnet: ranges.first_subnets().get(1).copied(),
            pause_image: "example.com/pause:1",
        };
        let rendered = render(&inputs).unwrap();

        let mut text = show_processes(&rendered) + &show_files(&rendered) + &show_rest(&rendered);
        text = text.replace(secrets.service_account.active.expose(), "<service account key>\n");
        text = text.replace(&secrets.service_account_verifiers().unwrap(), "<service account public key>\n");
        for (name, asset) in assets.files() {
            text = text.replace(&asset.sha256.to_string(), &format!("<{name} {}>", asset.version));
        }
        text
    }

    fn diff_from(&self, base: &Self) -> String {
        diff(&base.text(), &self.text())
    }
}

/// Only the service account key is real, because rendering derives its public key.
fn placeholder_secrets(cluster: &Cluster) -> Secrets {
    let mut secrets = Secrets::generate(0).unwrap();
    secrets.complete(cluster, 0).unwrap();
    for (ca, keyring) in &mut secrets.cas {
        keyring.active.certificate = format!("<{ca} CA certificate>\n");
        keyring.active.key = Secret::new(format!("<{ca} CA key>\n"));
    }
    secrets.at_rest.active = SymmetricKey { name: "key-name".into(), key: Secret::new("<encryption key>") };
    secrets
}

fn place(kind: Kind, cluster: &Cluster, secrets: &Secrets) -> ClusterContext {
    let mut place = ClusterContext {
        role: if kind == Kind::Worker { Role::Worker } else { Role::Controller },
        cluster_id: "cluster-id".into(),
        trust: BTreeMap::new(),
        epoch: 1,
        local_members: BTreeMap::new(),
        voters: Vec::new(),
        votes: kind != Kind::Worker,
        others: Vec::new(),
        reserves_memory: true,
    };
    // Each etcd cluster's member, with its client and peer ports.
    let mut members = vec![(Component::Etcd, 2379, 2380)];
    for (name, datastore) in &cluster.etcd.datastores {
        members.push((Component::Datastore(*name), datastore.client_port, datastore.peer_port));
    }
    match kind {
        Kind::FirstController => {
            for (member, _, _) in members {
                place.local_members.insert(member, LocalMember::bootstrap());
            }
            if cluster.etcd.auxiliaries_until.is_some() {
                for member in Component::AUXILIARIES {
                    place.local_members.insert(member, added_member(format!("<the members when {member} was added>")));
                }
            }
        }
        Kind::JoinedController => {
            place.others.push(control_plane(OTHER_CONTROLLER));
            for (member, client_port, peer_port) in members {
                let own_peer = socket(NODE, peer_port);
                let other_peer = socket(OTHER_CONTROLLER, peer_port);
                place
                    .local_members
                    .insert(member, added_member(format!("n1=https://{own_peer},n2=https://{other_peer}")));
                place.voters.push((member, socket(OTHER_CONTROLLER, client_port)));
            }
        }
        Kind::Worker => {
            place.others.push(control_plane(OTHER_CONTROLLER));
            place
                .trust
                .insert(CertificateAuthority::Kubernetes, secrets.trusted(CertificateAuthority::Kubernetes).unwrap());
        }
    }
    place
}

fn added_member(initial_cluster: String) -> LocalMember {
    LocalMember {
        permission: Permission::Voting,
        added_member: Some(AddedMember { id: "a1".into(), initial_cluster }),
        ..LocalMember::default()
    }
}

fn show_processes(rendered: &Rendered) -> String {
    let mut text = String::new();
    for (component, process) in &rendered.processes {
        writeln!(text, "## process {component}").unwrap();
        writeln!(text, "{}", process.binary.display()).unwrap();
        for arg in &process.args {
            writeln!(text, "  {arg}").unwrap();
        }
        for (name, value) in &process.env {
            writeln!(text, "env {name}={value}").unwrap();
        }
        writeln!(text, "umask {:04o}", process.umask).unwrap();
        writeln!(text, "probe {:?}", process.probe).unwrap();
        for port in &process.ports {
            writeln!(text, "listens on {}, set by {}", port.address, port.setting.as_deref().unwrap_or("nothing"))
                .unwrap();
        }
        for certificate in &process.restarts_with {
            writeln!(text, "restarts when {certificate} is renewed").unwrap();
        }
        for content in &process.own_files {
            writeln!(text, "open file {content}").unwrap();
        }
        writeln!(text, "fingerprint {}\n", process.fingerprint).unwrap();
    }
    text
}

fn show_files(rendered: &Rendered) -> String {
    let mut text = String::new();
    for (path, file) in &rendered.files {
        write!(text, "## file {}, mode {:04o}", path.display(), file.mode).unwrap();
        if let Some(on_conflict) = rendered.managed_files.get(path) {
            write!(text, ", on conflict: {on_conflict:?}").unwrap();
        }
        writeln!(text, "\n{}", file.content).unwrap();
    }
    for path in &rendered.absent {
        writeln!(text, "## no file {}\n", path.display()).unwrap();
    }
    text
}

fn show_rest(rendered: &Rendered) -> String {
    let mut text = String::from("## links\n");
    for (link, target) in &rendered.links {
        writeln!(text, "{} -> {}", link.display(), target.display()).unwrap();
    }
    text += "\n## endpoints\n";
    for (endpoint, address) in &rendered.endpoints {
        writeln!(text, "{endpoint:?} {address}").unwrap();
    }
    text += "\n## certificates\n";
    for (name, certificate_spec) in &rendered.certificate_specs {
        write!(
            text,
            "{name}: CA {}, {} h, CN={}",
            certificate_spec.ca,
            certificate_spec.lifetime.as_secs() / 3600,
            certificate_spec.common_name
        )
        .unwrap();
        for group in certificate_spec.organization.iter().chain(&certificate_spec.node_group) {
            write!(text, ", O={group}").unwrap();
        }
        if certificate_spec.client {
            text += ", client";
        }
        if !certificate_spec.names.is_empty() {
            write!(text, ", serves {:?}", certificate_spec.names).unwrap();
        }
        text += "\n";
    }
    text
}

#[test]
fn default_config() {
    let first = Case::new(Kind::FirstController);
    assert_snapshot!("first_controller", first.text());
    assert_snapshot!("joined_controller", Case::new(Kind::JoinedController).diff_from(&first));
    assert_snapshot!("worker", Case::new(Kind::Worker).text());
}

#[test]
fn most_features() {
    let first = Case::with_config(Kind::FirstController, FEATURES);
    let joined = Case::with_config(Kind::JoinedController, FEATURES);
    let worker = Case::with_config(Kind::Worker, FEATURES);
    assert_snapshot!("features_first_controller", first.text());
    assert_snapshot!("features_joined_controller", joined.diff_from(&first));
    assert_snapshot!("features_worker", worker.diff_from(&Case::new(Kind::Worker)));
}

#[test]
fn no_pod_network() {
    let case = Case::with_config(Kind::FirstController, "network: {provider: none}");
    assert_snapshot!(case.diff_from(&Case::new(Kind::FirstController)));
}

#[test]
fn no_kube_proxy() {
    let case = Case::with_config(Kind::Worker, "network: {provider: none, kubeProxy: false}");
    assert_snapshot!(case.diff_from(&Case::with_config(Kind::Worker, "network: {provider: none}")));
}

#[test]
fn small_host_without_systemd() {
    let base = Case::new(Kind::FirstController);
    let mut case = base.clone();
    case.platform = Platform {
        systemd: false,
        can_lower_oom_score: false,
        owns_conntrack: false,
        resolv_conf: None,
        dns_settings: Default::default(),
        resolvers: Vec::new(),
        iptables: false,
        disk_bytes: 8 << 30,
        memory_bytes: 2 << 30,
        ..case.platform
    };
    assert_snapshot!(case.diff_from(&base));
}

#[test]
fn older_kubernetes() {
    for minor in [32, 33] {
        let versions = Versions { kubernetes: Version::new(1, minor, 0), ..VERSIONS };
        for (kind, role) in [(Kind::FirstController, "controller"), (Kind::Worker, "worker")] {
            let case = Case::with_versions(kind, versions);
            assert_snapshot!(format!("kubernetes_1_{minor}_{role}"), case.diff_from(&Case::new(kind)));
        }
    }
}

/// The flags of the processes whose names start with `prefix`, and their config files. Unlike all of the text, this is
/// the same for two versions that are rendered alike.
fn settings(versions: Versions, prefix: &str) -> String {
    let yaml = "etcd: {datastores: {events: {clientPort: 2479, peerPort: 2480, kubernetesEvents: true}}}";
    let text = Case { yaml, ..Case::with_versions(Kind::FirstController, versions) }.text();
    let mut settings = String::new();
    for section in text.split("## ") {
        let Some((heading, body)) = section.split_once('\n') else { continue };
        if heading.starts_with(&format!("process {prefix}")) {
            writeln!(settings, "## {heading}").unwrap();
            for line in body.lines().filter(|line| line.starts_with("  --") || line.starts_with("probe ")) {
                writeln!(settings, "{line}").unwrap();
            }
        } else if heading.contains(&format!("/config/{prefix}")) && heading.contains(".json") {
            write!(settings, "## {heading}\n{body}").unwrap();
        }
    }
    assert!(settings.contains("  --"), "no process is called {prefix}");
    settings
}

/// Each line has been checked against that version, as docs/upstream.md says. Do the same for a line that changes.
#[test]
fn newer_kubernetes() {
    let of = |minor| settings(Versions { kubernetes: Version::new(1, minor, 0), ..VERSIONS }, "kube");
    assert_snapshot!("kubernetes_1_37", of(37));
    for minor in [35, 36] {
        assert_snapshot!(format!("kubernetes_1_{minor}_against_1_37"), diff(&of(37), &of(minor)));
    }
    assert_eq!(of(99), of(37), "a version that is newer than any we know gets the newest rendering");
}

/// As [`newer_kubernetes`].
#[test]
fn newer_etcd() {
    let of = |major, minor, patch| settings(Versions { etcd: Version::new(major, minor, patch), ..VERSIONS }, "etcd");
    assert_snapshot!("etcd_3_7", of(3, 7, 1));
    assert_snapshot!("etcd_3_6_against_3_7", diff(&of(3, 7, 1), &of(3, 6, 14)));
    assert_snapshot!("etcd_3_5_against_3_7", diff(&of(3, 7, 1), &of(3, 5, 33)));
    assert_eq!([of(3, 99, 0), of(4, 0, 0)], [of(3, 7, 1), of(3, 7, 1)]);
}

/// Each side of the two releases from which the API server can ask etcd for a progress notification.
#[test]
fn older_etcd() {
    for (minor, patch) in [(4, 30), (4, 31), (5, 12), (5, 13)] {
        let versions = Versions { etcd: Version::new(3, minor, patch), ..VERSIONS };
        let case = Case::with_versions(Kind::FirstController, versions);
        assert_snapshot!(format!("etcd_3_{minor}_{patch}"), case.diff_from(&Case::new(Kind::FirstController)));
    }
}

#[test]
fn address_families() {
    const DUAL_STACK: &str =
        "network: {podCIDRs: [10.244.0.0/16, 'fd00:244::/56'], serviceCIDRs: [10.96.0.0/12, 'fd00:96::/112']}";
    const IPV6_ONLY: &str = "network: {podCIDRs: ['fd00:244::/56'], serviceCIDRs: ['fd00:96::/112']}";
    let ipv4 = Case::new(Kind::FirstController);
    let address = "2001:db8::1".parse().unwrap();

    let mut dual_stack = Case::with_config(Kind::FirstController, DUAL_STACK);
    dual_stack.identity.secondary_address = Some(address);
    assert_snapshot!("dual_stack", dual_stack.diff_from(&ipv4));

    let mut ipv6_only = Case::with_config(Kind::FirstController, IPV6_ONLY);
    ipv6_only.identity.address = address;
    assert_snapshot!("ipv6_only", ipv6_only.diff_from(&ipv4));
}

/// With a registry login, whose place in the file depends on the version.
#[test]
fn older_containerd() {
    let base = Case::with_config(Kind::Worker, FEATURES);
    for (major, minor) in [(1, 7), (2, 0)] {
        let mut case = base.clone();
        case.versions.containerd = Version::new(major, minor, 0);
        assert_snapshot!(format!("containerd_{major}_{minor}"), case.diff_from(&base));
    }
}
