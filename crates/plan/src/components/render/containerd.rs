//! containerd's config file. From the weakest to the strongest it holds our defaults, the host's drop-ins, the settings
//! that the node depends on, and the operator's overrides.

mod drop_ins;
mod format;
mod registries;
mod runtimes;

use evenkeel_api::{assets::Binary, layout};
use evenkeel_config::{Problem, Version};
use serde_json::{Value, json};

use self::format::{CRI, Format, put, remove_exclusive_keys};
use super::{Inputs, Probe, draft::Draft, overrides::merge};
use crate::host::containerd::REGISTRY_HOSTS;

pub(super) fn render(draft: &mut Draft) -> Probe {
    let move_state = "set paths.state in the Node document";
    let fixed = "the kubelet, the agent and `reset` look for it in its usual place; remove it";
    draft.reserve_flag("--config", "put the file's keys under config");
    for (flag, pointer, instead) in
        [("--root", "/root", move_state), ("--state", "/state", fixed), ("--address", "/grpc/address", fixed)]
    {
        draft.reserve_flag(flag, instead);
        draft.reserve_key(pointer, instead);
    }
    draft.reserve_key("/plugins/io.containerd.server.v1.grpc/address", fixed);
    let release = draft.inputs.asset(Binary::Containerd).map_or(Version::new(1, 6, 0), |containerd| containerd.version);
    match toml::to_string(&config(draft, release)) {
        Ok(text) => {
            let path = draft.file("containerd.toml", text);
            draft.path_flag("--config", path);
        }
        Err(error) => draft.problem(
            Problem::new("components.containerd.config", format!("this cannot be written as TOML: {error}"))
                .hint("TOML has no null inside a list"),
        ),
    }
    registries::render(draft.inputs, release, draft.out);
    Probe::Cri
}

fn config(draft: &mut Draft, release: Version) -> Value {
    let inputs = draft.inputs;
    let format = Format::of(release);
    let drop_ins = drop_ins::read(&inputs.platform.containerd.drop_ins, format, &mut draft.out.warnings);
    let mut config = defaults(format);
    if release >= Version::new(1, 7, 14) {
        // Otherwise a power cut leaves an image that is listed, and whose files are empty.
        put(&mut config, &format.images("image_pull_with_sync_fs"), true);
    }
    for drop_in in &drop_ins {
        drop_in.merge_into(&mut config);
    }
    let with_drop_ins = config.clone();
    if inputs.platform.containerd.has_another {
        // That one may read the same drop-ins.
        remove_exclusive_keys(&mut config);
    }
    runtimes::complete(draft, format, &mut config);
    merge(&mut config, &essentials(inputs, release));
    let mut config = draft.merged(config, None);
    format.move_server_keys(&mut config);
    draft.out.warnings.extend(drop_ins.iter().filter_map(|drop_in| drop_in.overruled(&with_drop_ins, &config)));
    registries::put_ours_first(inputs, format, &mut config);
    draft.out.node_labels.extend(runtimes::labels(format, &config));
    config
}

fn defaults(format: Format) -> Value {
    let mut config = json!({
        // It would make /opt/containerd, and run whatever is put there.
        "disabled_plugins": ["io.containerd.internal.v1.opt"],
        // Otherwise containerd runs on without it when one of its settings is wrong.
        "required_plugins": [CRI],
    });
    put(&mut config, &format.runtime("containerd/default_runtime_name"), "runc");
    put(&mut config, &format.images("registry/config_path"), REGISTRY_HOSTS);
    config
}

/// What no drop-in can change. Some hold a copy of another containerd's whole config.
fn essentials(inputs: &Inputs, release: Version) -> Value {
    let format = Format::of(release);
    let platform = inputs.platform;
    let mut config = json!({
        "version": format.version,
        "root": inputs.layout.containerd_root().to_string_lossy(),
        "state": layout::CONTAINERD_STATE,
        "grpc": {"address": layout::CONTAINERD_SOCKET},
        // In version 4 its default is beside the usual socket, where it may be another containerd's.
        "ttrpc": {"address": format!("{}.ttrpc", layout::CONTAINERD_SOCKET)},
        "oom_score": if platform.can_lower_oom_score { -999 } else { 0 },
        "imports": null,
    });
    put(&mut config, &format.runtime("restrict_oom_score_adj"), !platform.can_lower_oom_score);
    put(&mut config, &format.runtime("netns_mounts_under_state_dir"), false);
    put(&mut config, &format.runtime("cni/conf_dir"), layout::CNI_CONFIG_DIR);
    put(&mut config, &format.runtime("containerd/runtimes/runc"), runtimes::runc(platform));
    put(&mut config, &format.sandbox_image(), inputs.pause_image);
    if release >= Version::new(2, 1, 0) {
        // The transfer service, which would pull otherwise, takes `config_path` for a single directory.
        put(&mut config, &format.images("use_local_image_pull"), true);
    }
    if let Some(logins) = registries::logins_in_config(inputs, release) {
        put(&mut config, &format.images("registry/configs"), logins);
    }
    format.move_server_keys(&mut config);
    config
}
