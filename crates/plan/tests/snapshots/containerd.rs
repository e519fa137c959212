//! containerd's files for each of its releases, on a host where other software has left settings for it.

use std::{collections::BTreeMap, fmt::Write, path::Path};

use evenkeel_api::{
    assets::{AssetSet, Binary},
    layout::Layout,
    membership::Role,
};
use evenkeel_config::Version;
use evenkeel_pki::CertificateAuthority;
use evenkeel_plan::{
    components::render::{ClusterContext, Inputs, Rendered, render},
    host::{
        containerd::{ContainerdFacts, DropIn, DropInState, HostDirectory},
        platform::Platform,
    },
    network::ranges::Ranges,
};
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::fixtures::{DEFAULTS, VERSIONS, Versions, assets, identity, load};

const RELEASES: [(u32, u32); 7] = [(1, 6), (1, 7), (2, 0), (2, 1), (2, 2), (2, 3), (2, 4)];
const RUNTIME: &str = "io.containerd.cri.v1.runtime";
const IMAGES: &str = "io.containerd.cri.v1.images";

const CONFIG: &str = r#"
components:
  containerd:
    config: {metrics: {address: "127.0.0.1:1338"}}
registries:
  docker.io:
    mirrors: ["https://mirror.example.com:5000"]
  mirror.example.com:5000: {username: puller, password: placeholder}
"#;

/// The keys that NVIDIA's toolkit sets when it finds no config to follow.
const NVIDIA: &str = r#"
version = 2
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
containerd.default_runtime_name = "nvidia"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
runtime_engine = ""
runtime_root = ""
options.BinaryName = "/usr/local/nvidia/toolkit/nvidia-container-runtime"
"#;

/// Its mirrors are not in the order of their names.
const PEERS: &str = r#"
[host."http://192.0.2.1:30021"]
capabilities = ["pull", "resolve"]
dial_timeout = "200ms"
[host."http://192.0.2.1:30021".header]
Authorization = "Basic theirs"
[host."http://192.0.2.1:30020"]
ca = "peers.crt"
"#;

fn drop_in(name: &str, content: &str) -> DropIn {
    let path = Path::new("/etc/containerd/conf.d").join(name);
    DropIn { path, stamp: name.into(), content: Ok(content.into()), state: DropInState::Works }
}

fn with_drop_in(content: &str) -> ContainerdFacts {
    ContainerdFacts { drop_ins: vec![drop_in("a.toml", content)], ..ContainerdFacts::default() }
}

fn busy_host() -> ContainerdFacts {
    let binaries = ["crun", "nvidia-container-runtime", "runsc", "containerd-shim-runsc-v1"];
    let peers = HostDirectory { files: ["hosts.toml".into()].into(), hosts: Some(Ok(PEERS.into())) };
    ContainerdFacts {
        drop_ins: vec![drop_in("99-nvidia.toml", NVIDIA)],
        registries: [("_default".into(), peers)].into(),
        binaries: binaries.map(|name| (name, Path::new("/usr/bin").join(name))).into(),
        has_another: false,
    }
}

fn worker((major, minor): (u32, u32), yaml: &str, containerd: ContainerdFacts) -> Rendered {
    worker_with(&assets(Versions { containerd: Version::new(major, minor, 0), ..VERSIONS }), yaml, containerd)
}

fn worker_with(assets: &AssetSet, yaml: &str, containerd: ContainerdFacts) -> Rendered {
    let config = load(yaml).config;
    let ranges = Ranges::of(&config.cluster.network).unwrap();
    let inputs = Inputs {
        config: &config,
        document: None,
        node_id: "node-id",
        identity: &identity(1),
        platform: &Platform {
            systemd: true,
            can_lower_oom_score: true,
            owns_conntrack: true,
            resolv_conf: None,
            dns_settings: Default::default(),
            resolvers: Vec::new(),
            mtu: 1500,
            mtus: BTreeMap::new(),
            iptables: true,
            disk_bytes: 40 << 30,
            memory_bytes: 8 << 30,
            pid_limit: 1 << 16,
            containerd,
        },
        layout: &Layout::new(&Default::default()),
        assets,
        secrets: None,
        place: &ClusterContext {
            role: Role::Worker,
            cluster_id: "cluster-id".into(),
            trust: CertificateAuthority::ALL.map(|ca| (ca, String::new())).into(),
            epoch: 1,
            local_members: BTreeMap::new(),
            voters: Vec::new(),
            votes: false,
            others: Vec::new(),
            reserves_memory: true,
        },
        ranges: &ranges,
        pod_subnet: ranges.first_subnets()[0],
        secondary_pod_subnet: None,
        pause_image: "example.com/pause:1",
    };
    render(&inputs).unwrap()
}

fn file<'a>(rendered: &'a Rendered, name: &str) -> &'a str {
    &rendered.files[&Path::new("/var/lib/evenkeel/config").join(name)].content
}

fn config(rendered: &Rendered) -> Value {
    toml::from_str(file(rendered, "containerd.toml")).unwrap()
}

#[test]
fn each_release() {
    for (major, minor) in RELEASES {
        let rendered = worker((major, minor), CONFIG, busy_host());
        assert!(rendered.warnings.is_empty(), "{:?}", rendered.warnings);
        let mut text = String::new();
        for name in
            ["containerd.toml", "registries/docker.io/hosts.toml", "registries/mirror.example.com:5000/hosts.toml"]
        {
            writeln!(text, "## {name}\n{}", file(&rendered, name)).unwrap();
        }
        writeln!(text, "## labels\n{:#?}", rendered.node_labels).unwrap();
        assert_snapshot!(format!("release_{major}_{minor}"), text);
    }
}

#[test]
fn version_4_has_both_sockets_and_the_operators_keys_in_its_plugins() {
    let config = config(&worker((2, 3), CONFIG, ContainerdFacts::default()));
    let address = |server: &str| config["plugins"][format!("io.containerd.server.v1.{server}")]["address"].clone();
    let socket = "/run/evenkeel/containerd/containerd.sock";
    assert_eq!(config["version"], 4);
    assert_eq!(["grpc", "ttrpc", "metrics"].map(address), [socket, &format!("{socket}.ttrpc"), "127.0.0.1:1338"]);
    assert!(["grpc", "ttrpc", "metrics"].iter().all(|table| config.get(table).is_none()), "{config}");
}

#[test]
fn a_login_goes_to_its_own_host_alone_and_after_the_mirrors_of_certs_d() {
    let rendered = worker((2, 1), CONFIG, busy_host());
    assert!(!file(&rendered, "containerd.toml").contains("configs"));
    let text = file(&rendered, "registries/docker.io/hosts.toml");
    let hosts: Value = toml::from_str(text).unwrap();
    let login = json!({"Authorization": "Basic cHVsbGVyOnBsYWNlaG9sZGVy"});
    assert_eq!(hosts["host"]["https://mirror.example.com:5000"]["header"], login);
    assert_eq!(text.matches("cHVsbGVy").count(), 1, "{text}");
    assert_eq!(hosts["host"]["http://192.0.2.1:30020"]["ca"], "/etc/containerd/certs.d/_default/peers.crt");
    assert!([":30021", ":30020", ":5000"].map(|port| text.find(port).unwrap()).is_sorted(), "{text}");
}

#[test]
fn certs_d_neither_exposes_a_login_nor_replaces_every_server() {
    let yaml = "registries: {r.test: {username: u, password: p}}";
    let with = |release, directory: &str, text: &str| {
        let found = HostDirectory { files: ["hosts.toml".into()].into(), hosts: Some(Ok(text.into())) };
        let facts = ContainerdFacts { registries: [(directory.into(), found)].into(), ..ContainerdFacts::default() };
        file(&worker(release, yaml, facts), "registries/r.test/hosts.toml").to_owned()
    };
    for release in [(1, 7), (2, 1)] {
        let plain = with(release, "other.test", "");
        for (directory, text) in [
            ("r.test", "server = 'http://r.test'"),
            ("r.test", "[host.'http://r.test']"),
            ("r.test", "skip_verify = true"),
            ("_default", "skip_verify = true"),
            ("_default", "server = 'https://cache.test'\nheader.Authorization = 'theirs'"),
        ] {
            assert_eq!(with(release, directory, text), plain, "{directory}: {text}");
        }
    }
}

#[test]
fn beside_another_containerd_a_drop_in_gives_ours_no_address_or_directory() {
    let text = r#"
        debug.address = "/run/containerd/debug.sock"
        metrics.address = "127.0.0.1:1338"
        plugins."io.containerd.snapshotter.v1.overlayfs".root_path = "/srv/snapshots"
    "#;
    for release in [(2, 1), (2, 3)] {
        for has_another in [false, true] {
            let rendered = worker(release, DEFAULTS, ContainerdFacts { has_another, ..with_drop_in(text) });
            let config = file(&rendered, "containerd.toml");
            assert_eq!(["debug.sock", ":1338", "/srv/snapshots"].map(|word| config.contains(word)), [!has_another; 3]);
            assert_eq!(rendered.warnings.concat().contains("root_path"), has_another);
        }
    }
}

#[test]
fn a_drop_in_of_version_2_adds_a_runtime_with_the_kubelets_cgroup_driver() {
    let config = config(&worker((2, 1), DEFAULTS, busy_host()));
    let containerd = &config["plugins"][RUNTIME]["containerd"];
    assert_eq!(containerd["default_runtime_name"], "nvidia");
    let options = json!({
        "BinaryName": "/usr/local/nvidia/toolkit/nvidia-container-runtime",
        "Root": "/run/evenkeel/containerd/runtimes/nvidia",
        "SystemdCgroup": true,
    });
    assert_eq!(containerd["runtimes"]["nvidia"], json!({"runtime_type": "io.containerd.runc.v2", "options": options}));
    assert_eq!(containerd["runtimes"]["runsc"], json!({"runtime_type": "io.containerd.runsc.v1"}));
}

#[test]
fn a_drop_in_cannot_change_what_the_node_depends_on_and_is_told_so() {
    let copy = r#"
        root = "/var/lib/containerd"
        disabled_plugins = ["io.containerd.snapshotter.v1.zfs"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "example.com/other:1"
        registry.config_path = "/srv/hosts"
    "#;
    let rendered = worker((2, 1), DEFAULTS, with_drop_in(copy));
    let config = config(&rendered);
    assert_eq!(config["root"], "/var/lib/evenkeel/containerd");
    assert_eq!(
        config["disabled_plugins"],
        json!(["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.zfs"])
    );
    assert_eq!(config["plugins"][IMAGES]["registry"]["config_path"], "/var/lib/evenkeel/config/registries:/srv/hosts");
    assert_eq!(rendered.warnings.len(), 1, "{:?}", rendered.warnings);
    assert!(["a.toml", "root", "pinned_images.sandbox"].iter().all(|word| rendered.warnings[0].contains(word)));
}

#[test]
fn a_drop_in_that_cannot_be_used_is_named_and_changes_nothing() {
    let plain = config(&worker((2, 1), DEFAULTS, ContainerdFacts::default()));
    for (content, words) in [
        ("version = 3\npassword = s3cret", "a.toml is left out: line 2"),
        ("version = 4", "config version 4"),
        ("list = [nan]", "cannot be used"),
        ("plugins = 7", "`plugins` must be a table"),
    ] {
        let rendered = worker((2, 1), DEFAULTS, with_drop_in(content));
        let warnings = rendered.warnings.join("\n");
        assert!(warnings.contains(words) && !warnings.contains("s3cret"), "{content}: {warnings}");
        assert_eq!(config(&rendered), plain, "{content}");
    }
}

#[test]
fn the_clusters_crictl_gets_our_socket_and_its_absence_a_warning() {
    let yaml = "tools: {install: {crictl: {}}}";
    let tool = Path::new("/usr/local/bin/crictl");
    let mut assets = assets(VERSIONS);
    assets.binaries.remove(&Binary::Crictl);
    let without = worker_with(&assets, yaml, ContainerdFacts::default());
    assert!(!without.files.contains_key(tool) && without.warnings.concat().contains("no crictl"));

    assets.binaries.insert(Binary::Crictl, assets.binaries[&Binary::Ctr].clone());
    let with = worker_with(&assets.for_worker(), yaml, ContainerdFacts::default());
    let script = &with.files[tool].content;
    assert!(
        script.contains("CONTAINER_RUNTIME_ENDPOINT='unix:///run/evenkeel/containerd/containerd.sock'"),
        "{script}"
    );
    assert!(script.contains("exec '/var/lib/evenkeel/bin/crictl'"), "{script}");
    assert!(with.links.contains_key(Path::new("/var/lib/evenkeel/bin/crictl")));
}

#[test]
fn the_operator_can_remove_a_runtime_and_its_label() {
    let yaml = format!(
        "components: {{containerd: {{config: {{plugins: {{{RUNTIME}: {{containerd: {{runtimes: {{crun: null}}}}}}}}}}}}}}"
    );
    let labels = worker((2, 1), &yaml, busy_host()).node_labels;
    assert_eq!(Vec::from_iter(labels.into_keys()), ["evenkeel/runtime-nvidia", "evenkeel/runtime-runsc"]);
}
