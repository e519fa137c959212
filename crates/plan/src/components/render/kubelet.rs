//! The kubelet's flags and config file.

use std::net::{IpAddr, Ipv4Addr};

use evenkeel_api::{eviction::eviction_threshold, layout};
use evenkeel_pki::CertificateAuthority;
use serde_json::{Value, json};

use super::{ClientEndpoint, Inputs, Probe, comma_separated, credentials, draft::Draft, host, reservations};
use crate::{kubernetes::node_object, network::dns_relay};

/// The default is under /usr, which can be read-only.
pub(super) const VOLUME_PLUGINS: &str = "/var/lib/kubelet/volumeplugins";
const GIB: u64 = 1 << 30;

pub(super) fn render(draft: &mut Draft) -> Probe {
    // The kubelet serves a renewed certificate only to clients that send SNI, and the API server sends none
    // (Kubernetes #133001).
    draft.certificates_read_at_start.push("kubelet-server");
    let inputs = draft.inputs;
    // Its certificate gets the node's second address before the node is drained for its second subnet. Until 1.35, a
    // restart makes pods with a readiness probe unready for a moment, so it waits for that drain.
    draft.defers_renewal = inputs.own_pod_ranges().len() < inputs.ranges.pods.len();
    draft.reserve_flag("--config", "put the file's keys under config");
    draft.reserve_flag("--hostname-override", "set name in the Node document");
    draft.reserve_flag("--node-ip", "set address in the Node document");
    draft.reserve_flag("--root-dir", "storage add-ons expect /var/lib/kubelet; mount the disk there");
    let one_driver = "the kubelet and containerd must agree, so both follow the host's init; remove it";
    draft.reserve_flag("--cgroup-driver", one_driver);
    draft.reserve_key("/cgroupDriver", one_driver);
    draft.flag("--hostname-override", &inputs.identity.name);
    draft.flag("--node-ip", comma_separated(&inputs.node_ips()));
    let kubeconfig = draft.kubeconfig();
    draft.path_flag("--kubeconfig", kubeconfig);

    let mut defaults = defaults(inputs);
    let relayed_by = dns_relay::is_possible(&inputs.config.cluster).then(|| inputs.ranges.dns_service());
    if let Some(text) = inputs.platform.dns_settings.for_kubelet(&inputs.config.cluster.network, relayed_by) {
        let path = inputs.layout.rendered().join("resolv.conf");
        defaults["resolvConf"] = path.to_string_lossy().into();
        draft.out.private_file(path, text);
    }
    let any_address = inputs.ranges.primary_family().unspecified();
    if any_address.is_ipv6() {
        defaults["address"] = json!(any_address);
    }
    reservations::add(draft, &mut defaults);
    let mut config = draft.merged(defaults, None);
    draft.depends_on(&config.to_string());
    // Taints count only at registration, and the agent reconciles them afterwards, so a change needs no restart.
    if let Some(config) = config.as_object_mut()
        && let Some(node) = inputs.node().filter(|node| !node.taints.is_empty())
    {
        config.entry("registerWithTaints").or_insert(node.taints.iter().map(node_object::taint).collect());
    }
    let path = inputs.layout.rendered().join("kubelet.json");
    draft.path_flag("--config", &path);
    draft.out.private_file(path, format!("{config:#}\n"));

    let directory = draft.setting("--pod-manifest-path", Some("/staticPodPath"), inputs.layout.static_pods(), "a path");
    for problem in host::static_pods(inputs, &directory, draft.out) {
        draft.problem(problem);
    }

    let bind = draft.setting("--address", Some("/address"), any_address, "an IP address");
    let port = draft.setting("--port", Some("/port"), 10250, "a port");
    draft.listens((bind, port).into(), "--port");
    draft.opens(ClientEndpoint::Kubelet, (bind, port).into());
    let read_only = draft.setting("--read-only-port", Some("/readOnlyPort"), 0, "a port");
    draft.listens((bind, read_only).into(), "--read-only-port");
    let localhost = IpAddr::V4(Ipv4Addr::LOCALHOST);
    let bind = draft.setting("--healthz-bind-address", Some("/healthzBindAddress"), localhost, "an IP address");
    let port = draft.setting("--healthz-port", Some("/healthzPort"), 10248, "a port");
    Probe::Http(draft.listens((bind, port).into(), "--healthz-port"), "/healthz")
}

fn defaults(inputs: &Inputs) -> Value {
    let layout = inputs.layout;
    let platform = inputs.platform;
    let evict_below = format!("{}Mi", eviction_threshold(platform.disk_bytes) >> 20);
    let collect_above = 100 - (10 * GIB * 100).div_ceil(platform.disk_bytes.max(1)).clamp(1, 15);
    // The kubelet starts no pod if the file that it is given does not exist.
    let resolvers = platform.resolv_conf.as_ref().map(|path| path.to_string_lossy()).unwrap_or_default();
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": credentials::certificate(layout, CertificateAuthority::Kubernetes.file_stem()).to_string_lossy()},
        },
        "authorization": {"mode": "Webhook"},
        "tlsCertFile": credentials::certificate(layout, "kubelet-server").to_string_lossy(),
        "tlsPrivateKeyFile": credentials::key(layout, "kubelet-server").to_string_lossy(),
        "containerRuntimeEndpoint": format!("unix://{}", layout::CONTAINERD_SOCKET),
        "cgroupDriver": if platform.systemd { "systemd" } else { "cgroupfs" },
        // From 1.35 on the default is true.
        "failCgroupV1": false,
        "failSwapOn": false,
        "oomScoreAdj": if platform.can_lower_oom_score { -999 } else { 0 },
        "clusterDNS": [inputs.ranges.dns_service()],
        "clusterDomain": inputs.config.cluster.network.cluster_domain,
        "resolvConf": resolvers,
        // The kubelet would run iptables every minute, for chains that outlast a reset. See docs/cis.md.
        "makeIPTablesUtilChains": false,
        "serializeImagePulls": false,
        "staticPodPath": layout.static_pods().to_string_lossy(),
        "volumePluginDir": VOLUME_PLUGINS,
        "evictionHard": {
            "memory.available": "100Mi",
            "nodefs.available": evict_below,
            "nodefs.inodesFree": "5%",
            "imagefs.available": evict_below,
            "imagefs.inodesFree": "5%",
        },
        // With upstream's five minutes, a disk that was full for a moment fails a rollout and every probe.
        "evictionPressureTransitionPeriod": "20s",
        "imageGCHighThresholdPercent": collect_above,
        "imageGCLowThresholdPercent": collect_above - 5,
    })
}
