//! kube-proxy. Given a config file it ignores most flags, so it gets one or the other.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use evenkeel_config::{Component, Overrides, Problem};
use ipnet::IpNet;
use serde_json::json;

use super::{Inputs, Probe, Rendered, comma_separated, draft::Draft, layers_of};

/// The flags that still count beside a config file.
const BESIDE_A_FILE: [&str; 4] = ["--v", "--vmodule", "--logging-format", "--log-flush-frequency"];

/// In nftables mode a sync writes only what changed, so a ready pod need not wait a second for its traffic.
const MIN_SYNC_PERIOD: &str = "200ms";

const CONFIG_FILE: &str = "kube-proxy.json";

/// For a cluster without kube-proxy. Its certificate stays, because the agent and the balancer use it.
pub(super) fn render_off(inputs: &Inputs, out: &mut Rendered) -> Vec<Problem> {
    out.absent.extend([CONFIG_FILE, "kube-proxy.kubeconfig"].map(|name| inputs.layout.rendered().join(name)));
    let mut problems = Vec::new();
    for (path, overrides) in layers_of(Component::KubeProxy, inputs.config, inputs.document) {
        if overrides != Overrides::default() {
            let problem = Problem::new(path, "kube-proxy is turned off, so these settings would have no effect");
            problems.push(problem.hint("remove them, or remove network.kubeProxy"));
        }
    }
    problems
}

pub(super) fn render(draft: &mut Draft) -> Probe {
    let inputs = draft.inputs;
    let platform = draft.inputs.platform;
    draft.reserve_flag("--config", "put the file's keys under config");
    draft.reserve_flag("--hostname-override", "set name in the Node document");
    draft.flag("--hostname-override", &inputs.identity.name);
    let kubeconfig = draft.kubeconfig();
    let oom_score = if platform.can_lower_oom_score { -999 } else { 0 };
    let conntrack_per_core = if platform.owns_conntrack { 32768 } else { 0 };
    let pod_ranges = comma_separated(&inputs.own_pod_ranges());
    let node_port_addresses = node_port_addresses(draft);
    if draft.has_config() {
        refuse_ignored_flags(draft);
        let mut defaults = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": kubeconfig.to_string_lossy()},
            "bindAddress": inputs.identity.address,
            "mode": "nftables",
            "nftables": {"minSyncPeriod": MIN_SYNC_PERIOD},
            "clusterCIDR": pod_ranges,
            "oomScoreAdj": oom_score,
            "conntrack": {"maxPerCore": conntrack_per_core},
        });
        if let Some(addresses) = node_port_addresses {
            defaults["nodePortAddresses"] = json!(addresses);
        }
        let config = draft.json_file(CONFIG_FILE, &draft.merged(defaults, None));
        draft.path_flag("--config", config);
    } else {
        draft.path_flag("--kubeconfig", kubeconfig);
        // It binds nothing. Without it NodePorts are served at whatever address the Node had when kube-proxy started.
        draft.flag("--bind-address", inputs.identity.address);
        draft.flag("--proxy-mode", "nftables");
        // Despite its name, it counts in nftables mode too.
        draft.flag("--iptables-min-sync-period", MIN_SYNC_PERIOD);
        draft.flag("--cluster-cidr", pod_ranges);
        if let Some(addresses) = node_port_addresses {
            draft.flag("--nodeport-addresses", comma_separated(&addresses));
        }
        draft.flag("--oom-score-adj", oom_score);
        draft.flag("--conntrack-max-per-core", conntrack_per_core);
    }
    // Only in a config file do the defaults follow the family of `bindAddress`.
    let (loopback, any_address): (IpAddr, IpAddr) = if draft.has_config() && inputs.identity.address.is_ipv6() {
        (Ipv6Addr::LOCALHOST.into(), Ipv6Addr::UNSPECIFIED.into())
    } else {
        (Ipv4Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into())
    };
    listens(draft, "--metrics-bind-address", "/metricsBindAddress", (loopback, 10249).into());
    let health = listens(draft, "--healthz-bind-address", "/healthzBindAddress", (any_address, 10256).into());
    // /healthz also fails while the node is being deleted, which a restart does not fix.
    Probe::Http(health, "/livez")
}

/// In nftables mode, NodePorts are served at the node's addresses. `--bind-address` gives only one of them, and
/// kube-proxy reads the other from the Node when it starts, which may be before the kubelet has reported it.
fn node_port_addresses(draft: &Draft) -> Option<Vec<IpNet>> {
    let has_mode_flag = draft.given_flags().iter().any(|(flag, _)| flag == "--proxy-mode");
    let is_nftables = match draft.given_key("/mode") {
        Some((_, mode)) => mode == "nftables",
        None => !has_mode_flag || draft.given("--proxy-mode") == Some("nftables"),
    };
    let addresses = draft.inputs.node_ips();
    (is_nftables && addresses.len() > 1).then(|| addresses.into_iter().map(IpNet::from).collect())
}

fn refuse_ignored_flags(draft: &mut Draft) {
    for (_, path) in draft.given_flags().into_iter().filter(|(flag, _)| !BESIDE_A_FILE.contains(&flag.as_str())) {
        let problem = Problem::new(path, "kube-proxy ignores this flag when it has a config file");
        draft.problem(problem.hint("set it under config, or use args alone"));
    }
}

/// An address with or without a port. kube-proxy takes the empty text for its default.
struct Bind(Option<IpAddr>, Option<u16>);

impl std::str::FromStr for Bind {
    type Err = std::net::AddrParseError;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse::<SocketAddr>() {
            Ok(address) => Ok(Self(Some(address.ip()), Some(address.port()))),
            Err(_) if text.is_empty() => Ok(Self(None, None)),
            Err(_) => Ok(Self(Some(text.parse()?), None)),
        }
    }
}

fn listens(draft: &mut Draft, flag: &str, pointer: &str, default: SocketAddr) -> SocketAddr {
    let Bind(ip, port) = draft.setting(flag, Some(pointer), Bind(None, None), "an address, with or without a port");
    draft.listens((ip.unwrap_or(default.ip()), port.unwrap_or(default.port())).into(), flag)
}
