//! The versions of containerd's config file, and where each has its keys. Keys are given as JSON pointers.

use evenkeel_config::Version;
use serde_json::{Value, json};

use super::merge;

/// Version 2 has all of CRI's settings here. Later ones keep only [`CRI_SERVER_KEYS`].
pub const CRI: &str = "io.containerd.grpc.v1.cri";
const CRI_RUNTIME: &str = "io.containerd.cri.v1.runtime";
const CRI_IMAGES: &str = "io.containerd.cri.v1.images";

const CRI_SERVER_KEYS: [&str; 6] = [
    "disable_tcp_service",
    "enable_tls_streaming",
    "stream_idle_timeout",
    "stream_server_address",
    "stream_server_port",
    "x509_key_pair_streaming",
];

/// The keys that version 3 moves to [`CRI_IMAGES`], where they are at the top. All others go to [`CRI_RUNTIME`].
const CRI_IMAGE_KEYS: [&str; 9] = [
    "containerd/disable_snapshot_annotations",
    "containerd/discard_unpacked_layers",
    "containerd/snapshotter",
    "image_decryption",
    "image_pull_progress_timeout",
    "image_pull_with_sync_fs",
    "max_concurrent_downloads",
    "registry",
    "stats_collect_period",
];

/// The top-level tables whose keys version 4 moves to a plugin, with the prefix that they lose.
const SERVER_KEYS: [(&str, &str, &[&str]); 6] = [
    ("grpc/", "server.v1.grpc", &["address", "uid", "gid", "max_recv_message_size", "max_send_message_size"]),
    ("grpc/tcp_", "server.v1.grpc-tcp", &["address", "tls_ca", "tls_cert", "tls_key", "tls_common_name"]),
    ("ttrpc/", "server.v1.ttrpc", &["address", "uid", "gid"]),
    ("debug/", "server.v1.debug", &["address", "uid", "gid"]),
    ("metrics/", "server.v1.metrics", &["address"]),
    ("metrics/", "metrics.v1.grpc-prometheus", &["grpc_histogram"]),
];

#[derive(Clone, Copy)]
pub struct Format {
    pub version: i64,
}

impl Format {
    /// The newest that the release reads.
    pub fn of(release: Version) -> Self {
        let version = if release >= Version::new(2, 3, 0) {
            4
        } else if release.major >= 2 {
            3
        } else {
            2
        };
        Self { version }
    }

    pub fn runtime(self, key: &str) -> String {
        format!("/plugins/{}/{key}", if self.version >= 3 { CRI_RUNTIME } else { CRI })
    }

    pub fn images(self, key: &str) -> String {
        format!("/plugins/{}/{key}", if self.version >= 3 { CRI_IMAGES } else { CRI })
    }

    pub fn sandbox_image(self) -> String {
        self.images(if self.version >= 3 { "pinned_images/sandbox" } else { "sandbox_image" })
    }

    /// Rewrites a file of an earlier version for this one, and drops its `version`.
    pub fn migrate(self, file: &mut Value) -> Result<(), String> {
        let mut version = take(file, "/version").and_then(|version| version.as_i64()).unwrap_or(1);
        if [CRI_RUNTIME, CRI_IMAGES].iter().any(|plugin| file["plugins"].get(plugin).is_some()) {
            version = version.max(3);
        }
        if version > self.version {
            return Err(format!("it is of config version {version}, and this containerd reads up to {}", self.version));
        }
        relocate(file, "/plugins/cri", &format!("/plugins/{CRI}"));
        if self.version >= 3 {
            self.split_cri(file);
        }
        self.move_server_keys(file);
        Ok(())
    }

    fn split_cri(self, file: &mut Value) {
        let old = |key: &str| format!("/plugins/{CRI}/{key}");
        let runtimes = file.pointer_mut(&old("containerd/runtimes")).and_then(Value::as_object_mut);
        for (_, runtime) in runtimes.into_iter().flatten() {
            relocate(runtime, "/sandbox_mode", "/sandboxer");
        }
        relocate(file, &old("sandbox_image"), &self.sandbox_image());
        for key in CRI_IMAGE_KEYS {
            relocate(file, &old(key), &self.images(key.trim_start_matches("containerd/")));
        }
        let rest = file["plugins"][CRI].as_object().cloned().unwrap_or_default();
        for key in rest.keys().filter(|key| !CRI_SERVER_KEYS.contains(&key.as_str())) {
            relocate(file, &old(key), &self.runtime(key));
        }
    }

    /// In a file of version 4, containerd still accepts these keys in their old places, and ignores them.
    pub fn move_server_keys(self, file: &mut Value) {
        if self.version < 4 {
            return;
        }
        for (prefix, plugin, keys) in SERVER_KEYS {
            for key in keys {
                relocate(file, &format!("/{prefix}{key}"), &format!("/plugins/io.containerd.{plugin}/{key}"));
            }
        }
    }
}

/// Removes the addresses and directories that only one containerd on a host can have.
pub fn remove_exclusive_keys(file: &mut Value) {
    for (prefix, plugin, _) in SERVER_KEYS {
        take(file, &format!("/{prefix}address"));
        take(file, &format!("/plugins/io.containerd.{plugin}/address"));
    }
    for (_, plugin) in file.get_mut("plugins").and_then(Value::as_object_mut).into_iter().flatten() {
        take(plugin, "/root_path");
    }
}

/// Merges the value in, and makes the tables above it.
pub fn put(file: &mut Value, pointer: &str, value: impl Into<Value>) {
    let mut patch = value.into();
    for key in pointer.trim_start_matches('/').rsplit('/') {
        patch = json!({key: patch});
    }
    merge(file, &patch);
}

/// Removes the value, and the tables that this leaves empty.
fn take(file: &mut Value, pointer: &str) -> Option<Value> {
    let (parent, key) = pointer.rsplit_once('/')?;
    let table = file.pointer_mut(parent)?.as_object_mut()?;
    let value = table.remove(key)?;
    if table.is_empty() {
        take(file, parent);
    }
    Some(value)
}

fn relocate(file: &mut Value, from: &str, to: &str) {
    if let Some(value) = take(file, from) {
        put(file, to, value);
    }
}

/// Reads another's TOML file. The error does not quote the file, which may hold a password.
pub fn parse<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|byte| *byte == b'\n').count() + 1;
        // serde's message about a value of the wrong type has that value.
        let message = error.message().trim();
        let message = if message.starts_with("invalid type") { "a value has the wrong type" } else { message };
        format!("line {line}: {}", message.replace('\n', ", "))
    })
}
