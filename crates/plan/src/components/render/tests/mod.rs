mod dual_stack;
mod etcd;
mod kube_proxy;

use std::{net::Ipv4Addr, path::Path, sync::LazyLock};

use evenkeel_config::Arg;
use serde_json::{Value, json};

use super::*;
use crate::membership::admission;

fn with_placeholders<T>(config: &Config, role: Role, work: impl FnOnce(&Inputs) -> T) -> Result<T, Vec<Problem>> {
    let side = super::preview::Side { config, document: None, assets: None };
    // A process's fingerprint covers the CAs that it trusts.
    static SECRETS: LazyLock<Secrets> = LazyLock::new(|| Secrets::generate(0).unwrap());
    preview::with_placeholders(side, &identity(), role, &mut SECRETS.clone(), work)
}

fn identity() -> Identity {
    Identity::new("n1", Ipv4Addr::new(192, 0, 2, 10))
}

fn config(yaml: &str) -> Config {
    let text = format!("apiVersion: evenkeel/v1\nkind: Cluster\n{yaml}\n");
    evenkeel_config::load("test.yaml", text.as_bytes(), &|_| Err(std::io::ErrorKind::NotFound.into())).unwrap().config
}

fn rendered(yaml: &str) -> Rendered {
    let config = config(yaml);
    preview(&config, (!config.nodes.is_empty()).then_some(0), &identity(), Role::Controller).unwrap()
}

fn args(rendered: &Rendered, component: Component, flag: &str) -> Vec<String> {
    let values = rendered.processes[&component].args.iter().filter_map(|arg| arg.strip_prefix(&format!("{flag}=")));
    values.map(String::from).collect()
}

fn file<'a>(rendered: &'a Rendered, name: &str) -> &'a str {
    &rendered.files[&Path::new("/var/lib/evenkeel/config").join(name)].content
}

/// The components whose fingerprint differs from that of the defaults.
fn restarted_by(yaml: &str) -> Vec<Component> {
    let changed = config(yaml);
    let document = (!changed.nodes.is_empty()).then_some(0);
    let compare = |inputs: &Inputs| {
        let before = render(inputs).unwrap();
        let after = render(&Inputs { config: &changed, document, ..*inputs }).unwrap();
        Component::ALL
            .into_iter()
            .filter(|c| before.processes[c].fingerprint != after.processes[c].fingerprint)
            .collect()
    };
    with_placeholders(&Config::default(), Role::Controller, compare).unwrap()
}

const NODE: &str = "---\napiVersion: evenkeel/v1\nkind: Node\n";

#[test]
fn a_change_restarts_only_what_reads_it_at_start() {
    use Component::*;
    assert_eq!(restarted_by("components: {kubelet: {config: {maxPods: 20}}}"), [Kubelet]);
    assert_eq!(restarted_by("components: {etcd: {env: {GOGC: '50'}}}"), [Etcd]);
    assert_eq!(restarted_by("components: {kubelet: {env: {GOGC: '50'}}}"), []);
    assert_eq!(restarted_by("components: {etcd: {args: {--listen-client-urls: 'https://0.0.0.0:2479'}}}"), [Etcd]);
    assert_eq!(restarted_by("registries: {r.test: {username: u, password: p}}"), [Containerd]);
    for harmless in [
        "name: other",
        "api: {extraNames: [api.test]}",
        "certificates: {lifetime: 48h}",
        "registries: {docker.io: {mirrors: ['https://m.test']}}",
        &format!("{NODE}labels: {{a: b}}\ntaints: [{{key: a, effect: NoSchedule}}]"),
    ] {
        assert_eq!(restarted_by(harmless), [], "{harmless}");
    }
}

#[test]
fn only_the_kubelets_serving_certificate_takes_a_restart_to_renew() {
    let processes = rendered("").processes;
    let restarted = processes
        .iter()
        .flat_map(|(name, spec)| spec.restarts_with.iter().map(move |certificate_spec| (*name, *certificate_spec)));
    assert_eq!(Vec::from_iter(restarted), [(Component::Kubelet, "kubelet-server")]);
}

#[test]
fn disk_pressure_that_has_passed_ends_well_within_the_confirm_timeout() {
    let kubelet: Value = serde_json::from_str(file(&rendered("name: any"), "kubelet.json")).unwrap();
    let period = humantime::parse_duration(kubelet["evictionPressureTransitionPeriod"].as_str().unwrap()).unwrap();
    assert!(period < evenkeel_api::status::CONFIRM_TIMEOUT / 4);
}

#[test]
fn overrides_remove_repeat_and_layer() {
    let node = format!("{NODE}components: {{kubelet: {{config: {{maxPods: 7, failSwapOn: null}}}}}}");
    let out = rendered(&format!(
        "components:\n  kube-apiserver: {{args: {{--profiling: null, --api-audiences: [a, b]}}, config: {{v: 2}}}}\n  \
         kubelet: {{config: {{maxPods: 5, evictionHard: {{memory.available: 1Gi}}}}}}\n{node}"
    ));
    assert!(args(&out, Component::KubeApiserver, "--profiling").is_empty());
    assert_eq!(args(&out, Component::KubeApiserver, "--api-audiences"), ["a", "b"]);
    assert_eq!(args(&out, Component::KubeApiserver, "--v"), ["2"]);
    let kubelet: Value = serde_json::from_str(file(&out, "kubelet.json")).unwrap();
    assert_eq!([&kubelet["maxPods"], &kubelet["failSwapOn"]], [&json!(7), &Value::Null]);
    assert_eq!(
        [&kubelet["evictionHard"]["memory.available"], &kubelet["evictionHard"]["nodefs.available"]],
        ["1Gi", "2048Mi"]
    );
}

#[test]
fn audit_logs_that_the_operator_keeps_are_not_deleted_for_their_age() {
    let age = |given| {
        let out = rendered(&format!("components: {{kube-apiserver: {{args: {{{given}}}}}}}"));
        args(&out, Component::KubeApiserver, "--audit-log-maxage").concat()
    };
    assert_eq!(["", "--audit-log-maxbackup: 0", "--audit-log-maxbackup: null"].map(age), ["366", "0", "0"]);
    assert_eq!(age("--audit-log-maxbackup: 20, --audit-log-maxage: 30"), "30");
}

#[test]
fn the_schedulers_profiling_flag_says_what_its_file_does() {
    let flag = |yaml| args(&rendered(yaml), Component::KubeScheduler, "--profiling");
    assert_eq!(flag(""), ["false"]);
    assert_eq!(flag("components: {kube-scheduler: {config: {enableProfiling: true}}}"), ["true"]);
    assert_eq!(flag("components: {kube-scheduler: {config: {enableProfiling: null}}}"), ["true"]);
}

#[test]
fn adding_an_admission_plugin_keeps_node_restriction() {
    let plugins = |given| {
        args(
            &rendered(&format!("components: {{kube-apiserver: {{args: {{{given}}}}}}}")),
            Component::KubeApiserver,
            "--enable-admission-plugins",
        )
    };
    assert_eq!(plugins("--enable-admission-plugins: AlwaysPullImages"), ["AlwaysPullImages", "NodeRestriction"]);
    assert!(plugins("--disable-admission-plugins: NodeRestriction").is_empty());
    assert!(plugins("--disable-admission-plugins: [NodeRestriction, LimitRanger]").is_empty());
}

#[test]
fn probes_ports_and_clients_follow_overrides() {
    let out = rendered(
        "components:\n  kube-apiserver: {args: {--secure-port: 7443}}\n  kubelet: {config: {healthzPort: 11248}}\n  \
         etcd: {args: {--advertise-client-urls: 'https://192.0.2.10:2479'}}\n  kube-proxy: {args: {--healthz-bind-address: 127.0.0.2}}",
    );
    let probed = |component| out.address_of(component).unwrap().to_string();
    assert_eq!(
        [probed(Component::Etcd), probed(Component::Kubelet), probed(Component::KubeProxy)],
        ["192.0.2.10:2479", "127.0.0.1:11248", "127.0.0.2:10256"]
    );
    assert_eq!(args(&out, Component::Etcd, "--listen-client-urls"), ["https://192.0.2.10:2479,https://127.0.0.1:2479"]);
    assert!(file(&out, "balancer.json").contains("127.0.0.1:7443"));
    assert!(file(&out, "kubelet.kubeconfig").contains("https://127.0.0.1:6444"));
    let mut ports: Vec<_> = out.ports().iter().map(|port| port.address.port()).collect();
    ports.sort_unstable();
    ports.dedup();
    assert_eq!(ports, [2380, 2479, 6442, 6444, 6445, 6446, 7443, 10249, 10250, 10256, 10257, 10259, 11248]);
}

#[test]
fn overrides_that_cannot_work_are_refused_together() {
    let mut config = Config::default();
    for (component, flag, value) in [
        (Component::Etcd, "--data-dir", "/data"),
        (Component::KubeApiserver, "--secure-port", "10259"),
        (Component::KubeControllerManager, "--secure-port", "high"),
        (Component::Kubelet, "--healthz-port", "0"),
    ] {
        config.cluster.components.entry(component).or_default().args.insert(flag.into(), Arg(vec![value.into()]));
    }
    let paths: Vec<_> = try_render(&config).into_iter().map(|problem| problem.path).collect();
    let expected = [
        "components.etcd.args.--data-dir",
        "components.kube-controller-manager.args.--secure-port",
        "components.kubelet",
        "components",
    ];
    assert_eq!(paths, expected);
}

#[test]
fn no_secret_is_an_argument_and_every_file_with_one_is_private() {
    let out = rendered("registries: {r.test: {username: u, password: hunter2}}");
    assert!(!format!("{:?}", out.processes).contains("hunter2"));
    let open: Vec<_> = out.files.iter().filter(|(_, file)| file.mode != 0o600).map(|(path, _)| path).collect();
    assert_eq!(open, [Path::new(evenkeel_api::layout::CNI_CONFIG)]);
}

#[test]
fn mirrors_keep_their_order_and_use_their_own_settings() {
    let mut config = config("registries: {docker.io: {mirrors: ['https://z.test:5000', 'https://a.test/v2/hub']}}");
    config.cluster.registries.entry("z.test:5000".into()).or_default().ca = Some("PEM".into());
    let out = preview(&config, None, &identity(), Role::Controller).unwrap();
    assert_eq!(
        file(&out, "registries/docker.io/hosts.toml"),
        r#"server = "https://registry-1.docker.io"

[host."https://z.test:5000"]
capabilities = ["pull", "resolve"]
ca = "/var/lib/evenkeel/config/registries/z.test:5000/ca.crt"

[host."https://a.test/v2/hub"]
capabilities = ["pull", "resolve"]
override_path = true
"#
    );
}

#[test]
fn files_and_flags_follow_the_version_of_each_binary() {
    let newer = |inputs: &Inputs| {
        let mut assets = inputs.assets.clone();
        assets.binaries.get_mut(&Binary::Containerd).unwrap().version = Version::new(2, 1, 9);
        assets.binaries.get_mut(&Binary::Etcd).unwrap().version = Version::new(3, 6, 0);
        render(&Inputs { assets: &assets, ..*inputs }).unwrap()
    };
    let out = with_placeholders(&Config::default(), Role::Controller, newer).unwrap();
    let containerd: toml::Value = toml::from_str(file(&out, "containerd.toml")).unwrap();
    assert_eq!(containerd["version"].as_integer(), Some(3));
    assert_eq!(
        containerd["plugins"]["io.containerd.cri.v1.images"]["pinned_images"]["sandbox"].as_str(),
        Some("pause")
    );
    assert_eq!(args(&out, Component::Etcd, "--watch-progress-notify-interval"), ["5s"]);
    for (minor, patch, interval) in [(4, 30, "1s"), (4, 31, "5s"), (5, 12, "1s"), (5, 13, "5s")] {
        let older = |inputs: &Inputs| {
            let mut assets = inputs.assets.clone();
            assets.binaries.get_mut(&Binary::Etcd).unwrap().version = Version::new(3, minor, patch);
            render(&Inputs { assets: &assets, ..*inputs }).unwrap()
        };
        let out = with_placeholders(&Config::default(), Role::Controller, older).unwrap();
        assert_eq!(args(&out, Component::Etcd, "--experimental-watch-progress-notify-interval"), [interval]);
    }
    assert!(file(&rendered(""), "containerd.toml").contains("sandbox_image = \"pause\""));
}

#[test]
fn a_component_with_a_proxy_reaches_the_cluster_without_it() {
    let out = rendered("components: {containerd: {env: {https_proxy: 'http://p.test', no_proxy: corp.test}}}");
    let direct = "corp.test,192.0.2.10,n1,10.244.0.0/16,10.96.0.0/12,.svc,.cluster.local";
    assert_eq!(out.processes[&Component::Containerd].env["NO_PROXY"], direct);
}

fn other(last: u8) -> ControlPlane {
    let at = |port| SocketAddr::from(([192, 0, 2, last], port));
    ControlPlane { api: at(6443), etcd: at(2379), etcd_peer: at(2380) }
}

fn placed(role: Role, change: impl FnOnce(&mut ClusterContext)) -> (Rendered, Rendered) {
    placed_under(&Config::default(), role, change)
}

fn placed_under(config: &Config, role: Role, change: impl FnOnce(&mut ClusterContext)) -> (Rendered, Rendered) {
    let both = |inputs: &Inputs| {
        let mut place = inputs.place.clone();
        change(&mut place);
        (render(inputs).unwrap(), render(&Inputs { place: &place, ..*inputs }).unwrap())
    };
    with_placeholders(config, role, both).unwrap()
}

#[test]
fn a_join_changes_the_backends_and_no_process() {
    let (before, after) = placed(Role::Controller, |place| {
        place.others = vec![other(11)];
        place.voters = vec![(Component::Etcd, other(11).etcd)];
    });
    assert_eq!(before.processes, after.processes);
    let backends: Value = serde_json::from_str(file(&after, "balancer.json")).unwrap();
    assert_eq!(backends["api"]["servers"], json!(["127.0.0.1:6443", "192.0.2.11:6443"]));
    assert_eq!(backends["etcd"]["servers"], json!(["192.0.2.10:2379", "192.0.2.11:2379"]));
}

#[test]
fn a_joiner_never_bootstraps_etcd_and_its_learner_gets_no_requests() {
    let added_member = |id: &str, peers: &str| {
        Some(evenkeel_api::membership::AddedMember { id: id.into(), initial_cluster: peers.into() })
    };
    let joiner = |added_member| {
        placed(Role::Controller, |place| {
            place.local_members = [(Component::Etcd, LocalMember { added_member, ..LocalMember::default() })].into()
        })
        .1
    };
    for out in [joiner(None), joiner(added_member("a", "x"))] {
        assert_eq!(args(&out, Component::Etcd, "--initial-cluster-state"), ["existing"]);
        assert!(!file(&out, "balancer.json").contains(":2379"));
    }
    let fingerprint = |id, peers| joiner(added_member(id, peers)).processes[&Component::Etcd].fingerprint.clone();
    assert_eq!(fingerprint("a", "x"), fingerprint("a", "x,y"));
    assert_ne!(fingerprint("a", "x"), fingerprint("b", "x"));
}

#[test]
fn a_worker_gets_no_control_plane_and_no_key() {
    use Component::*;
    let (_, out) = placed(Role::Worker, |place| place.others = vec![other(11)]);
    assert_eq!(Vec::from_iter(out.processes.keys().copied()), [Balancer, Containerd, Kubelet, KubeProxy]);
    assert_eq!(Vec::from_iter(out.certificate_specs.keys()), ["kube-proxy", "kubelet", "kubelet-server"]);
    assert!(out.files.values().all(|file| !file.content.contains("PRIVATE KEY")));
    assert_eq!(out.endpoints().unwrap().control_plane, None);
}

#[test]
fn a_host_file_restarts_only_what_names_it_and_add_ons_restart_nothing() {
    let fingerprints = |content: &str| {
        let host = format!("host: {{files: {{/etc/oidc.crt: {{content: {content}}}}}}}");
        let config =
            config(&format!("{host}\ncomponents: {{kube-apiserver: {{args: {{--oidc-ca-file: /etc/oidc.crt}}}}}}"));
        placed_under(&config, Role::Controller, |_| ()).0.processes
    };
    let one = fingerprints("one");
    let other = fingerprints("other");
    assert_eq!(
        Vec::from_iter(one.keys().filter(|component| one[component] != other[component])),
        [&Component::KubeApiserver]
    );
    assert_eq!(restarted_by("addons: {coredns: {enabled: false}}\ntools: {install: {kubectl: {}}}"), []);
    assert_eq!(restarted_by("recycler: {image: r.test/helper:1}"), [Component::KubeControllerManager]);
}

#[test]
fn a_worker_is_given_no_add_on_and_no_controller_s_file() {
    let files = "{/etc/a: {content: s3cret, role: controller}, /etc/b: {content: shared}}";
    let cluster =
        config(&format!("addons: {{coredns: {{values: {{image: s3cret}}}}}}\nhost: {{files: {files}}}")).cluster;
    let given = json!(admission::config_for(Role::Worker, &cluster)).to_string();
    assert!(given.contains("shared") && !given.contains("s3cret"), "{given}");
}

#[test]
fn memory_and_pids_are_reserved_by_role_and_host_size_unless_the_operator_reserves_them() {
    let reserved = |yaml: &str, role, memory_gib: u64| {
        let on_this_host = |inputs: &Inputs| {
            let platform =
                Platform { memory_bytes: memory_gib << 30, pid_limit: memory_gib << 13, ..inputs.platform.clone() };
            render(&Inputs { platform: &platform, ..*inputs }).unwrap()
        };
        let rendered = with_placeholders(&config(yaml), role, on_this_host).unwrap();
        let kubelet: Value = serde_json::from_str(file(&rendered, "kubelet.json")).unwrap();
        let reserved = &kubelet["kubeReserved"];
        let threshold = &kubelet["evictionHard"]["memory.available"];
        json!([reserved["memory"], threshold, reserved["pid"], kubelet["podPidsLimit"]])
    };
    assert_eq!(reserved("", Role::Controller, 1), json!(["512Mi", "100Mi", "2048", 3072]));
    assert_eq!(reserved("", Role::Controller, 16), json!(["2406Mi", "256Mi", "6553", 62259]));
    assert_eq!(reserved("", Role::Worker, 1), json!(["256Mi", "100Mi", "2048", 3072]));
    assert_eq!(reserved("", Role::Worker, 256), json!(["4096Mi", "512Mi", "104857", 996147]));

    let with = |settings: &str| reserved(&format!("components: {{kubelet: {settings}}}"), Role::Worker, 16);
    assert_eq!(with("{config: {kubeReserved: {memory: 1Gi}, podPidsLimit: -1}}"), json!(["1Gi", "100Mi", "6553", -1]));
    assert_eq!(with("{config: {systemReserved: {memory: 15Gi}}}"), json!([null, "100Mi", "6553", 62259]));
    assert_eq!(with("{args: {system-reserved: 'memory=1Gi,pid=9'}}"), json!([null, "100Mi", null, null]));
    assert_eq!(with("{config: {kubeReservedCgroup: /own}}"), json!([null, "100Mi", null, null]));
}
