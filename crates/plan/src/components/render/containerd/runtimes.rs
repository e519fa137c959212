//! containerd's runtime handlers: runc, those of the drop-ins, and those for the runtimes that the host has.

use evenkeel_api::layout::CONTAINERD_STATE;
use serde_json::{Value, json};

use super::{
    Draft,
    format::{Format, put},
};
use crate::host::{containerd::RUNTIMES, platform::Platform};

const RUNC_SHIM: &str = "io.containerd.runc.v2";

pub fn runc(platform: &Platform) -> Value {
    json!({
        "runtime_type": RUNC_SHIM,
        "options": {"SystemdCgroup": platform.systemd, "Root": format!("{CONTAINERD_STATE}/runc")},
    })
}

/// Adds the host's runtimes, unless a drop-in or the operator defines a handler of that name. Each handler under runc's
/// shim then gets the kubelet's cgroup driver, without which it starts no pod.
pub fn complete(draft: &Draft, format: Format, config: &mut Value) {
    let platform = draft.inputs.platform;
    let installed = &platform.containerd.binaries;
    let handlers = format.runtime("containerd/runtimes");
    for runtime in &RUNTIMES {
        let Some(binary) = installed.get(runtime.binary) else { continue };
        let runtime_type = format!("{handlers}/{}/runtime_type", runtime.handler);
        if config.pointer(&runtime_type).is_some() || draft.given_key(&runtime_type).is_some() {
            continue;
        }
        match runtime.shim {
            Some((shim, name)) if installed.contains_key(shim) => put(config, &runtime_type, name),
            Some(_) => {}
            None => {
                put(config, &runtime_type, RUNC_SHIM);
                let binary_name = format!("{handlers}/{}/options/BinaryName", runtime.handler);
                if config.pointer(&binary_name).is_none() {
                    put(config, &binary_name, binary.to_string_lossy());
                }
            }
        }
    }
    for (name, handler) in config.pointer_mut(&handlers).and_then(Value::as_object_mut).into_iter().flatten() {
        if handler["runtime_type"] != RUNC_SHIM {
            continue;
        }
        put(handler, "/options/SystemdCgroup", platform.systemd);
        // The default is in /run/containerd, where `reset` could not tell it from another containerd's.
        if handler.pointer("/options/Root").is_none() {
            put(handler, "/options/Root", format!("{CONTAINERD_STATE}/runtimes/{name}"));
        }
    }
}

/// The labels by which each RuntimeClass selects this node.
pub fn labels(format: Format, config: &Value) -> Vec<(String, String)> {
    let handlers = config.pointer(&format.runtime("containerd/runtimes")).unwrap_or(&Value::Null);
    let present = RUNTIMES.iter().filter(|runtime| handlers.get(runtime.handler).is_some());
    present.map(|runtime| (runtime.label(), "true".into())).collect()
}
