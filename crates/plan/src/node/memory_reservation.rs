//! When a node that has offered its pods all memory may begin to reserve some.
//!
//! A kubelet that starts admits its pods again, and fails those that no longer fit. So the reservation waits for room.

use serde_json::Value;

use crate::storage::size::bytes;

/// Why the pods' memory cannot shrink by `reservation` bytes now. `used` is what they hold and cannot give back.
pub fn obstacle(node: &Value, pods: &[Value], used: u64, reservation: u64) -> Option<String> {
    let allocatable = bytes(&node["status"]["allocatable"]["memory"]).unwrap_or(0);
    let running = pods.iter().filter(|pod| !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")));
    let requested = running.map(|pod| request_of(&pod["spec"])).fold(0, u64::saturating_add);
    let excess = requested.max(used).saturating_add(reservation).saturating_sub(allocatable);
    if excess == 0 {
        return None;
    }
    Some(format!(
        "no memory is reserved for the node's own processes yet, because its pods request or use {} MiB too much; \
         move some away, or set `kubeReserved.memory` in the kubelet's config",
        excess.div_ceil(1 << 20)
    ))
}

/// At least what the kubelet counts for the pod.
fn request_of(spec: &Value) -> u64 {
    let request = |part: &Value| bytes(&part["resources"]["requests"]["memory"]).unwrap_or(0);
    let containers = |key: &str| spec[key].as_array().map(Vec::as_slice).unwrap_or_default();
    let (sidecars, one_at_a_time): (Vec<_>, Vec<_>) =
        containers("initContainers").iter().partition(|container| container["restartPolicy"] == "Always");
    let of_sidecars = sidecars.into_iter().map(request).fold(0, u64::saturating_add);
    let of_init = one_at_a_time.into_iter().map(request).max().unwrap_or(0);
    let of_main = containers("containers").iter().map(request).fold(0, u64::saturating_add);
    let of_containers = of_sidecars.saturating_add(of_main.max(of_init));
    let overhead = bytes(&spec["overhead"]["memory"]).unwrap_or(0);
    of_containers.max(request(spec)).saturating_add(overhead)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_reservation_waits_until_the_pods_fit_by_their_requests_and_by_their_use() {
        let node = json!({"status": {"allocatable": {"memory": "4194304Ki"}}});
        let container = |memory| json!({"resources": {"requests": {"memory": memory}}});
        let pod = |phase| {
            let spec =
                json!({"containers": [container("1Gi"), container("512Mi")], "initContainers": [container("1Gi")]});
            json!({"spec": spec, "status": {"phase": phase}})
        };
        let pods = [pod("Running"), pod("Pending"), pod("Succeeded")];
        assert_eq!(obstacle(&node, &pods, 0, GIB), None);
        assert!(obstacle(&node, &pods, 0, 2 * GIB).unwrap().contains("1024 MiB too much"));
        assert!(obstacle(&node, &[], 4 * GIB, GIB).is_some());
    }
}
