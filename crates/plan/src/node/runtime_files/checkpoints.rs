//! The files with which the kubelet does not start. It makes each again, from its pods and its settings.

use std::path::{Path, PathBuf};

use evenkeel_api::layout::KUBELET_ROOT;
use serde_json::Value;

pub const CPU_MANAGER: &str = "cpu_manager_state";
const MEMORY_MANAGER: &str = "memory_manager_state";
const DRA_MANAGER: &str = "dra_manager_state";
/// In the kubelet's directory. The last has that name up to Kubernetes 1.32.
pub const CHECKPOINTS: [&str; 6] = [
    CPU_MANAGER,
    MEMORY_MANAGER,
    DRA_MANAGER,
    "allocated_pods_state",
    "actuated_pods_state",
    "pod_status_manager_state",
];
/// It has these only if the operator has it rotate its own certificates.
const CERTIFICATES: [&str; 2] = ["pki/kubelet-client-current.pem", "pki/kubelet-server-current.pem"];

/// The files that a kubelet has refused, by the log of a run that ended.
///
/// Only the kubelet can tell whether a checkpoint fits its policy, its reservations, its version and the host's CPUs.
pub fn refused_in(log: &str) -> Vec<PathBuf> {
    let refuses = |line: &str, name: &str| match name {
        CPU_MANAGER => line.contains("start cpu manager error"),
        MEMORY_MANAGER => line.contains("start memory manager error"),
        DRA_MANAGER => line.contains("failed to get checkpoint dra_manager_state"),
        _ => {
            let causes = ["could not restore state from checkpoint", "into cert/key pair"];
            line.contains(name) && causes.iter().any(|cause| line.contains(cause))
        }
    };
    let names = CHECKPOINTS.into_iter().chain(CERTIFICATES);
    let refused = names.filter(|name| log.lines().any(|line| refuses(line, name)));
    refused.map(|name| Path::new(KUBELET_ROOT).join(name)).collect()
}

/// Whether the kubelet could read the checkpoint, with the same policy, and refused it only for what it gives to containers.
///
/// Without it those would lose their CPUs or memory, and could be rejected. A change must then fail instead.
pub fn protects_containers(checkpoint: &[u8], log: &str) -> bool {
    let checkpoint: Value = serde_json::from_slice(checkpoint).unwrap_or_default();
    let has_entries = checkpoint["entries"].as_object().is_some_and(|entries| !entries.is_empty());
    has_entries && checkpoint["policyName"].is_string() && !log.contains("could not restore state from checkpoint")
}

/// Each checkpoint, and each cached CNI result, is one JSON object.
pub fn is_whole(content: &[u8]) -> bool {
    serde_json::from_slice::<Value>(content).is_ok_and(|value| value.is_object())
}

/// Whether the CPU manager that wrote this checkpoint confines containers to some of the CPUs.
pub fn pins_cpus(checkpoint: &[u8]) -> Option<bool> {
    Some(serde_json::from_slice::<Value>(checkpoint).ok()?["policyName"].as_str()? != "none")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_that_the_kubelet_names_is_refused() {
        for (line, name) in [
            (
                r#""Failed to start ContainerManager" err="start cpu manager error: could not restore state from checkpoint: configured policy \"static\" differs from state checkpoint policy \"none\"""#,
                CPU_MANAGER,
            ),
            (r#"err="start cpu manager error: current set of available CPUs \"0-3\" doesn't match"#, CPU_MANAGER),
            (r#"err="start memory manager error: [memorymanager] the expected machine state is"#, MEMORY_MANAGER),
            ("GetOrCreate() on checkpoint state: failed to get checkpoint dra_manager_state: corrupted", DRA_MANAGER),
            (
                r#"panic: could not restore state from checkpoint: corrupted, please delete "/var/lib/kubelet/allocated_pods_state""#,
                "allocated_pods_state",
            ),
            (
                r#"could not convert data from "/var/lib/kubelet/pki/kubelet-server-current.pem" into cert/key pair"#,
                CERTIFICATES[1],
            ),
        ] {
            assert_eq!(refused_in(&format!("starting\n{line}\n")), [Path::new(KUBELET_ROOT).join(name)]);
        }
    }

    #[test]
    fn a_wrong_setting_is_not_blamed_on_a_checkpoint() {
        let log = "failed to run Kubelet: [cpumanager] unable to determine reserved CPU resources for static policy\n\
                   could not save checkpoint dra_manager_state: no space left on device";
        assert!(refused_in(log).is_empty());
    }

    #[test]
    fn assigned_cpus_are_given_up_for_another_policy_but_not_for_a_reservation() {
        let assigned = br#"{"policyName":"static","entries":{"uid":{"app":"1"}}}"#;
        let reserved = "start cpu manager error: not all reserved cpus";
        assert!(protects_containers(assigned, reserved));
        assert!(!protects_containers(br#"{"policyName":"static"}"#, reserved));
        assert!(!protects_containers(assigned, "start cpu manager error: could not restore state from checkpoint"));
    }

    #[test]
    fn a_checkpoint_is_read() {
        assert!(is_whole(b"{}\n") && ![&b""[..], b"{\"a\":", b"\0\0", b"1"].into_iter().any(is_whole));
        let policies = [r#"{"policyName":"static"}"#, r#"{"policyName":"none"}"#, ""];
        assert_eq!(policies.map(|text| pins_cpus(text.as_bytes())), [Some(true), Some(false), None]);
    }
}
