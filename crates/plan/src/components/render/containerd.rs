//! containerd's config file, and its settings for each registry.

use std::fmt::Write;

use evenkeel_api::{assets::Binary, layout};
use evenkeel_config::{Problem, Registry, Version};
use serde_json::{Map, Value, json};
use url::Url;

use super::{Inputs, Probe, draft::Draft};
use crate::host::directories;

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
    match toml::to_string(&draft.merged(defaults(draft.inputs), None)) {
        Ok(text) => {
            let path = draft.file("containerd.toml", text);
            draft.path_flag("--config", path);
        }
        Err(error) => draft.problem(
            Problem::new("components.containerd.config", format!("this cannot be written as TOML: {error}"))
                .hint("TOML has no null inside a list"),
        ),
    }
    for (host, registry) in &draft.inputs.config.cluster.registries {
        registry_files(draft, host, registry);
    }
    Probe::Cri
}

fn defaults(inputs: &Inputs) -> Value {
    let runc = json!({
        "runtime_type": "io.containerd.runc.v2",
        "options": {"SystemdCgroup": inputs.platform.systemd, "Root": format!("{}/runc", layout::CONTAINERD_STATE)},
    });
    let mut runtime = json!({
        "restrict_oom_score_adj": !inputs.platform.can_lower_oom_score,
        "netns_mounts_under_state_dir": true,
        "containerd": {"default_runtime_name": "runc", "runtimes": {"runc": runc}},
        "cni": {"conf_dir": layout::CNI_CONFIG_DIR},
    });
    let registry =
        json!({"config_path": directories::registries(inputs.layout).to_string_lossy(), "configs": logins(inputs)});
    let release = inputs.asset(Binary::Containerd).map_or(Version::new(1, 6, 0), |containerd| containerd.version);
    let (version, plugins) = if release.major >= 2 {
        let mut images = json!({"pinned_images": {"sandbox": inputs.pause_image}, "registry": registry});
        if release >= Version::new(2, 1, 0) {
            // The transfer service, which would pull otherwise, does not read the logins.
            images["use_local_image_pull"] = true.into();
        }
        (3, json!({"io.containerd.cri.v1.runtime": runtime, "io.containerd.cri.v1.images": images}))
    } else {
        runtime["sandbox_image"] = inputs.pause_image.into();
        runtime["registry"] = registry;
        (2, json!({"io.containerd.grpc.v1.cri": runtime}))
    };
    json!({
        "version": version,
        "root": inputs.layout.containerd_root().to_string_lossy(),
        "state": layout::CONTAINERD_STATE,
        "grpc": {"address": layout::CONTAINERD_SOCKET},
        "oom_score": if inputs.platform.can_lower_oom_score { -999 } else { 0 },
        // It would make /opt/containerd, and run whatever is put there.
        "disabled_plugins": ["io.containerd.internal.v1.opt"],
        "plugins": plugins,
    })
}

/// A hosts.toml cannot hold a login, so these go in the main file, by the host that is really asked.
fn logins(inputs: &Inputs) -> Map<String, Value> {
    let login = |(host, registry): (&String, &Registry)| {
        let auth = json!({"username": registry.username.as_ref()?, "password": registry.password.as_ref()?});
        Some((served_by(host).to_owned(), json!({"auth": auth})))
    };
    inputs.config.cluster.registries.iter().filter_map(login).collect()
}

fn served_by(host: &str) -> &str {
    if host == "docker.io" { "registry-1.docker.io" } else { host }
}

/// containerd reads these at every pull, so a change needs no restart.
fn registry_files(draft: &mut Draft, host: &str, registry: &Registry) {
    let inputs = draft.inputs;
    let directory = directories::registries(inputs.layout).join(host);
    let key = registry.key.as_ref().map(|key| key.expose().to_owned());
    for (name, content) in
        [("ca.crt", registry.ca.clone()), ("client.crt", registry.certificate.clone()), ("client.key", key)]
    {
        if let Some(content) = content {
            draft.out.private_file(directory.join(name), content);
        }
    }
    let scheme = if registry.plain_http { "http" } else { "https" };
    let mut text = format!("server = {}\n", quoted(format!("{scheme}://{}", served_by(host))));
    text += &tls_keys(inputs, host);
    // Written by hand because containerd tries the mirrors in the order of the tables.
    for mirror in &registry.mirrors {
        let _ = write!(
            text,
            "\n[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\n",
            quoted(mirror.as_str().trim_end_matches('/'))
        );
        // A path that begins the API itself must not get another /v2.
        if mirror.path().starts_with("/v2/") {
            text += "override_path = true\n";
        }
        text += &tls_keys(inputs, &host_of(mirror));
    }
    // containerd 1.6 refuses a file that has no such table.
    if registry.mirrors.is_empty() {
        text += "\n[host]\n";
    }
    draft.out.private_file(directory.join("hosts.toml"), text);
}

fn tls_keys(inputs: &Inputs, host: &str) -> String {
    let Some(registry) = inputs.config.cluster.registries.get(host) else { return String::new() };
    let file = |name| quoted(directories::registries(inputs.layout).join(host).join(name).to_string_lossy());
    let mut keys = String::new();
    if registry.ca.is_some() {
        keys += &format!("ca = {}\n", file("ca.crt"));
    }
    if registry.certificate.is_some() {
        keys += &format!("client = [[{}, {}]]\n", file("client.crt"), file("client.key"));
    }
    keys
}

fn host_of(url: &Url) -> String {
    url[url::Position::BeforeHost..url::Position::AfterPort].to_owned()
}

fn quoted(text: impl Into<String>) -> toml::Value {
    toml::Value::String(text.into())
}
