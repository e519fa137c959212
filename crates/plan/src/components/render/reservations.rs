//! The memory, the PIDs and the CPU that the kubelet keeps from pods.

use evenkeel_api::membership::Role;
use serde_json::{Value, json};

use super::draft::Draft;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// The kubelet's eviction threshold while no memory is reserved.
const LEAST_THRESHOLD: u64 = 100 * MIB;

/// Adds our reservations to the kubelet's defaults. A resource that the operator reserves is left to the operator,
/// because the kubelet adds all reservations up, and does not start if they exceed the host.
pub(super) fn add(draft: &mut Draft, defaults: &mut Value) {
    // With this cgroup, our figures could become limits on it.
    if draft.given_key("/kubeReservedCgroup").is_some() || draft.given("--kube-reserved-cgroup").is_some() {
        return;
    }
    let role = draft.inputs.place.role;
    let platform = draft.inputs.platform;
    // The memory manager's figure must equal the sum of the reservations and the eviction threshold.
    let has_memory_manager = draft.given_key("/reservedMemory").is_some() || draft.given("--reserved-memory").is_some();
    if !is_reserved_by_operator(draft, "memory") && !has_memory_manager {
        let threshold = (platform.memory_bytes / 64).clamp(LEAST_THRESHOLD, 512 * MIB);
        let reserved = reserved_memory(role, platform.memory_bytes);
        if draft.inputs.place.reserves_memory {
            defaults["kubeReserved"]["memory"] = mebibytes(reserved);
            defaults["evictionHard"]["memory.available"] = mebibytes(threshold);
        } else {
            draft.out.unreserved_memory = Some(reserved + threshold - LEAST_THRESHOLD);
        }
    }
    if needs_reserved_cpu(draft) {
        // The least, because the restarted kubelet fails the pods whose requests no longer fit.
        defaults["kubeReserved"]["cpu"] = json!("1m");
    }
    if !is_reserved_by_operator(draft, "pid") {
        let reserved = reserved_pids(role, platform.pid_limit);
        defaults["kubeReserved"]["pid"] = json!(reserved.to_string());
        defaults["evictionHard"]["pid.available"] = json!((reserved / 4).to_string());
        // One pod must not keep CoreDNS and all other pods from starting a thread.
        defaults["podPidsLimit"] = json!((platform.pid_limit - reserved) / 2);
    }
}

/// The static CPU manager does not start without any. It keeps a whole CPU for the pods that have none of their own.
fn needs_reserved_cpu(draft: &Draft) -> bool {
    let in_config = draft.given_key("/cpuManagerPolicy").is_some_and(|(_, policy)| policy == "static");
    let is_static = draft.given("--cpu-manager-policy").map_or(in_config, |policy| policy == "static");
    let names_cpus = draft.given_key("/reservedSystemCPUs").is_some() || draft.given("--reserved-cpus").is_some();
    is_static && !names_cpus && !is_reserved_by_operator(draft, "cpu")
}

fn is_reserved_by_operator(draft: &Draft, resource: &str) -> bool {
    let in_config = |key: &str| draft.given_key(&format!("/{key}/{resource}")).is_some();
    let in_flag = |flag: &str| draft.given(flag).is_some_and(|list| list.contains(&format!("{resource}=")));
    in_config("kubeReserved")
        || in_config("systemReserved")
        || in_flag("--kube-reserved")
        || in_flag("--system-reserved")
}

/// The fixed part is what the node takes when idle. The rest grows with the host, as its pods and objects do.
fn reserved_memory(role: Role, total: u64) -> u64 {
    match role {
        Role::Controller => (768 * MIB + total / 10).min(total / 2).min(8 * GIB),
        Role::Worker => (256 * MIB + total / 25).min(total / 4).min(4 * GIB),
    }
}

/// Every thread counts, and each pod's shim has about a dozen.
fn reserved_pids(role: Role, limit: u64) -> u64 {
    let least = match role {
        Role::Controller => 4096,
        Role::Worker => 3072,
    };
    (limit / 20).max(least).min(limit / 4)
}

fn mebibytes(bytes: u64) -> Value {
    json!(format!("{}Mi", bytes / MIB))
}
