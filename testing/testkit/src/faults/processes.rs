//! Faults of the processes that run pods.

use super::{Action, Fault, delete_the_server, script, then};

pub fn faults() -> Vec<Fault> {
    vec![
        Fault::repaired("every shim is killed", signal("KILL", "containerd-shim")),
        Fault::repaired("every sandbox's process is killed", signal("KILL", "pause")),
        Fault::reported(
            "a pod with a frozen shim is deleted",
            &["is stuck in Terminating"],
            then(signal("STOP", "containerd-shim"), delete_the_server()),
            signal("CONT", "containerd-shim"),
        ),
    ]
}

/// A host has a PID namespace of its own, so this reaches only n2's processes.
fn signal(signal: &str, name: &str) -> Action {
    script(format!("kill -s {signal} $(pgrep -x {name})"))
}
