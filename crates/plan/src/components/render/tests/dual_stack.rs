//! Clusters with IPv6, and the steps by which a running one gains it.

use super::*;

const DUAL_STACK: &str =
    "network: {podCIDRs: [10.244.0.0/16, 'fd00:244::/56'], serviceCIDRs: [10.96.0.0/12, 'fd00:96::/112']}";
const IPV6_ONLY: &str = "network: {podCIDRs: ['fd00:244::/56'], serviceCIDRs: ['fd00:96::/112']}";
const FURTHER_RANGE: &str = "network: {serviceCIDRs: [10.96.0.0/12, 10.112.0.0/16]}";

fn ipv6_address() -> IpAddr {
    "2001:db8::10".parse().unwrap()
}

fn dual_stack_identity() -> Identity {
    Identity { secondary_address: Some(ipv6_address()), ..identity() }
}

fn rendered_as(identity: &Identity, yaml: &str) -> Rendered {
    with_placeholders(&config(yaml), Role::Controller, |inputs| render(&Inputs { identity, ..*inputs }).unwrap())
        .unwrap()
}

fn restarted(before: &Rendered, after: &Rendered) -> Vec<Component> {
    let has_changed = |name: &Component| before.processes[name].fingerprint != after.processes[name].fingerprint;
    before.processes.keys().copied().filter(has_changed).collect()
}

#[test]
fn the_control_plane_follows_the_config_and_the_nodes_components_follow_its_subnets() {
    use Component::*;
    let identity = &dual_stack_identity();
    let with_one_subnet =
        |inputs: &Inputs| render(&Inputs { identity, secondary_pod_subnet: None, ..*inputs }).unwrap();
    let before = rendered_as(&super::identity(), "");
    let between = with_placeholders(&config(DUAL_STACK), Role::Controller, with_one_subnet).unwrap();
    let after = rendered_as(identity, DUAL_STACK);
    assert_eq!(restarted(&before, &between), [KubeApiserver, KubeControllerManager]);
    assert_eq!(restarted(&between, &after), [Kubelet, KubeProxy]);
    assert_eq!([&before, &between, &after].map(|out| out.processes[&Kubelet].defers_renewal), [false, true, false]);

    for (component, flag, value) in [
        (KubeApiserver, "--service-cluster-ip-range", "10.96.0.0/12,fd00:96::/112"),
        (KubeControllerManager, "--cluster-cidr", "10.244.0.0/16,fd00:244::/56"),
        (KubeControllerManager, "--node-cidr-mask-size", ""),
        (KubeControllerManager, "--node-cidr-mask-size-ipv4", "24"),
        (KubeControllerManager, "--node-cidr-mask-size-ipv6", "64"),
        (Kubelet, "--node-ip", "192.0.2.10,2001:db8::10"),
        (KubeProxy, "--cluster-cidr", "10.244.0.0/16,fd00:244::/56"),
        (KubeProxy, "--nodeport-addresses", "192.0.2.10/32,2001:db8::10/128"),
    ] {
        assert_eq!(args(&after, component, flag).concat(), value, "{component} {flag}");
    }
    for name in ["kube-apiserver", "kubelet-server"] {
        assert!(after.certificate_specs[name].names.contains("2001:db8::10"), "{name}");
    }
}

#[test]
fn a_proxy_causes_no_restart_for_a_second_address_nor_of_a_kubelet_before_its_drain() {
    let proxy = "components: {kubelet: &a {env: {HTTPS_PROXY: 'http://p.test'}}, etcd: *a}";
    let with_one_subnet = |identity: &Identity| {
        let render_as = |inputs: &Inputs| render(&Inputs { identity, secondary_pod_subnet: None, ..*inputs }).unwrap();
        with_placeholders(&config(&format!("{DUAL_STACK}\n{proxy}")), Role::Controller, render_as).unwrap()
    };
    let between = with_one_subnet(&dual_stack_identity());
    assert_eq!(restarted(&with_one_subnet(&identity()), &between), []);
    assert!(!restarted(&rendered_as(&identity(), proxy), &between).contains(&Component::Kubelet));
}

/// As after the restore of a backup from before the second family.
#[test]
fn a_subnet_whose_family_the_config_lacks_changes_no_process() {
    let identity = &dual_stack_identity();
    let secondary_pod_subnet = "fd00:244::/64".parse().ok();
    let compare = |inputs: &Inputs| {
        restarted(&render(inputs).unwrap(), &render(&Inputs { identity, secondary_pod_subnet, ..*inputs }).unwrap())
    };
    assert_eq!(with_placeholders(&Config::default(), Role::Controller, compare).unwrap(), []);
}

#[test]
fn node_ports_keep_their_addresses_in_the_operators_own_mode() {
    let with = |settings| {
        rendered_as(&dual_stack_identity(), &format!("{DUAL_STACK}\ncomponents: {{kube-proxy: {settings}}}"))
    };
    let in_file = |settings| {
        serde_json::from_str::<Value>(file(&with(settings), "kube-proxy.json")).unwrap()["nodePortAddresses"].clone()
    };
    assert!(args(&with("{args: {--proxy-mode: iptables}}"), Component::KubeProxy, "--nodeport-addresses").is_empty());
    assert_eq!(in_file("{config: {mode: iptables}}"), Value::Null);
    assert_eq!(in_file("{config: {mode: nftables}}"), json!(["192.0.2.10/32", "2001:db8::10/128"]));
    assert_eq!(in_file("{config: {nodePortAddresses: ['::/0']}}"), json!(["::/0"]));
}

#[test]
fn an_ipv6_node_has_brackets_in_its_urls_and_reaches_the_cluster_without_a_proxy() {
    let proxy = "components: {kube-apiserver: {env: {HTTPS_PROXY: 'http://p.test'}}}";
    let out = rendered_as(&Identity::new("n1", ipv6_address()), &format!("{IPV6_ONLY}\n{proxy}"));
    assert_eq!(args(&out, Component::Etcd, "--initial-cluster"), ["n1=https://[2001:db8::10]:2380"]);
    assert_eq!(args(&out, Component::KubeControllerManager, "--node-cidr-mask-size"), ["64"]);
    assert_eq!(out.endpoints().unwrap().control_plane.unwrap().api.to_string(), "[2001:db8::10]:6443");
    assert!(out.certificate_specs["kube-apiserver"].names.contains("fd00:96::1"));
    assert_eq!(serde_json::from_str::<Value>(file(&out, "kubelet.json")).unwrap()["clusterDNS"], json!(["fd00:96::a"]));
    assert_eq!(
        out.processes[&Component::KubeApiserver].env["NO_PROXY"],
        "2001:db8::10,n1,fd00:244::/56,fd00:96::/112,.svc,.cluster.local,fc00::/7,2001:db8::/48"
    );
}

#[test]
fn a_further_service_range_restarts_nothing_and_needs_kubernetes_1_33() {
    assert_eq!(restarted(&rendered_as(&identity(), ""), &rendered_as(&identity(), FURTHER_RANGE)), []);
    let on_1_32 = |inputs: &Inputs| {
        let mut assets = inputs.assets.clone();
        assets.binaries.get_mut(&Binary::KubeApiserver).unwrap().version = Version::new(1, 32, 9);
        render(&Inputs { assets: &assets, ..*inputs }).err().unwrap()
    };
    let problems = with_placeholders(&config(FURTHER_RANGE), Role::Controller, on_1_32).unwrap();
    assert!(matches!(&problems[..], [one] if one.path == "network.serviceCIDRs"), "{problems:?}");
}

#[test]
fn a_mirror_at_an_ipv6_address_is_written_as_each_containerd_reads_it() {
    let config = config("registries: {docker.io: {mirrors: ['https://[2001:db8::5]:5000', 'https://a.test']}}");
    let hosts = |major| {
        let of_release = |inputs: &Inputs| {
            let mut assets = inputs.assets.clone();
            assets.binaries.get_mut(&Binary::Containerd).unwrap().version = Version::new(major, 7, 0);
            file(&render(&Inputs { assets: &assets, ..*inputs }).unwrap(), "registries/docker.io/hosts.toml").to_owned()
        };
        with_placeholders(&config, Role::Controller, of_release).unwrap()
    };
    let (old, new) = (hosts(1), hosts(2));
    assert!(new.contains(r#"[host."https://[2001:db8::5]:5000"]"#) && !old.contains("[host"), "{old}{new}");
    assert_eq!(toml::from_str::<toml::Table>(&old).unwrap(), toml::from_str::<toml::Table>(&new).unwrap());
}
