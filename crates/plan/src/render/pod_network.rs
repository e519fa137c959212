//! The CNI config of the built-in pod network.

use evenkeel_config::Provider;
use serde_json::json;

use super::{File, Inputs, Rendered};
use crate::layout;

/// Pods get the overlay's MTU from the start, so that none has to be made again when a second node joins.
const VXLAN_OVERHEAD: u32 = 50;

pub(super) fn render(inputs: &Inputs, out: &mut Rendered) {
    if inputs.config.cluster.network.provider == Provider::None {
        return out.absent.push(layout::CNI_CONFIG.into());
    }
    let bridge = json!({
        "type": "bridge",
        "bridge": layout::BRIDGE,
        "isDefaultGateway": true,
        "forceAddress": true,
        "hairpinMode": true,
        "mtu": inputs.platform.mtu.saturating_sub(VXLAN_OVERHEAD),
        "ipam": {
            "type": "host-local",
            // Volatile like the pods, so that a power cut leaks no address.
            "dataDir": format!("{}/ipam", layout::CONTAINERD_STATE),
            "ranges": [[{"subnet": inputs.pod_subnet}]],
        },
    });
    let host_ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    let list = json!({"cniVersion": "1.0.0", "name": "evenkeel", "plugins": [bridge, host_ports]});
    out.files.insert(layout::CNI_CONFIG.into(), File { content: format!("{list:#}\n"), mode: 0o644 });
}
