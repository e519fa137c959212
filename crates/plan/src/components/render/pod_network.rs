//! The CNI config of the built-in pod network.

use evenkeel_api::layout;
use evenkeel_config::Provider;
use serde_json::json;

use super::{File, Inputs, Rendered};
use crate::network::{
    host_ports::{CNI_NETWORK, leases_directory},
    node_subnets,
    overlay::pod_mtu,
};

pub(super) fn render(inputs: &Inputs, out: &mut Rendered) {
    let network = &inputs.config.cluster.network;
    let platform = inputs.platform;
    if network.provider == Provider::None {
        out.absent.push(layout::CNI_CONFIG.into());
        return;
    }
    let chosen_mtu = inputs.node().and_then(|node| platform.mtus.get(node.overlay_interface.as_ref()?));
    let mtu = pod_mtu(&network.vxlan, *chosen_mtu.unwrap_or(&platform.mtu), inputs.ranges.primary_family());
    let subnets = node_subnets(inputs.ranges, &inputs.pod_subnets());
    // The plugin gives a pod a default route in each family, and skips duplicate address detection.
    let bridge = json!({
        "type": "bridge",
        "bridge": layout::BRIDGE,
        "isDefaultGateway": true,
        "forceAddress": true,
        "hairpinMode": true,
        "mtu": mtu,
        "ipam": {
            "type": "host-local",
            // Volatile like the pods, so that a power cut leaks no address.
            "dataDir": leases_directory(),
            "ranges": Vec::from_iter(subnets.iter().map(|subnet| json!([{"subnet": subnet}]))),
        },
    });
    let mut plugins = vec![bridge];
    if platform.iptables {
        plugins.push(json!({"type": "portmap", "capabilities": {"portMappings": true}}));
    }
    let list = json!({"cniVersion": "1.0.0", "name": CNI_NETWORK, "plugins": plugins});
    out.files.insert(layout::CNI_CONFIG.into(), File { content: format!("{list:#}\n"), mode: 0o644 });
}
