//! When a node that has offered its pods all memory may begin to reserve some.
//!
//! A kubelet that starts admits its pods again, and fails those that no longer fit. So the reservation waits for room.

use crate::{
    kubernetes::views::{Node, Pod, PodSpec, ResourceList},
    storage::size::bytes,
};

/// Why the pods' memory cannot shrink by `reservation` bytes now. `used` is their memory that cannot be reclaimed.
pub fn obstacle(node: &Node, pods: &[Pod], used: u64, reservation: u64) -> Option<String> {
    let allocatable = memory_in(&node.status.allocatable);
    let running = pods.iter().filter(|pod| !pod.has_finished());
    let requested = running.map(|pod| request_of(&pod.spec)).fold(0, u64::saturating_add);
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
fn request_of(pod: &PodSpec) -> u64 {
    let mut of_sidecars = 0_u64;
    let mut largest_init = 0;
    for container in &pod.init_containers {
        let request = memory_in(&container.resources.requests);
        if container.restart_policy == "Always" {
            of_sidecars = of_sidecars.saturating_add(request);
        } else {
            largest_init = request.max(largest_init);
        }
    }
    let requests = pod.containers.iter().map(|container| memory_in(&container.resources.requests));
    let of_main = requests.fold(0, u64::saturating_add);
    let of_containers = of_sidecars.saturating_add(of_main.max(largest_init));
    of_containers.max(memory_in(&pod.resources.requests)).saturating_add(memory_in(&pod.overhead))
}

fn memory_in(resources: &ResourceList) -> u64 {
    bytes(&resources.memory).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubernetes::views::tests::view;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_reservation_waits_until_the_pods_fit_by_their_requests_and_by_their_use() {
        let node = view(&json!({"status": {"allocatable": {"memory": "4194304Ki"}}}));
        let container = |memory| json!({"resources": {"requests": {"memory": memory}}});
        let pod = |phase| {
            let spec =
                json!({"containers": [container("1Gi"), container("512Mi")], "initContainers": [container("1Gi")]});
            view(&json!({"spec": spec, "status": {"phase": phase}}))
        };
        let pods = [pod("Running"), pod("Pending"), pod("Succeeded")];
        assert_eq!(obstacle(&node, &pods, 0, GIB), None);
        assert!(obstacle(&node, &pods, 0, 2 * GIB).unwrap().contains("1024 MiB too much"));
        assert!(obstacle(&node, &[], 4 * GIB, GIB).is_some());
    }
}
