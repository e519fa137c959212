//! containerd's files. This one reads what other software has provided for containerd, and changes none of it.

pub mod cni_files;
pub mod layers;
pub mod rebuild;
pub mod salvage;
pub mod socket;
pub mod store;

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;
use evenkeel_plan::host::containerd::{
    ContainerdFacts, DROP_INS, DropIn, DropInState, HostDirectory, REGISTRY_HOSTS, RUNTIMES,
};

use crate::{
    binaries,
    facts::names_in,
    files::{self, Change},
};

/// The state of each drop-in by its stamp, so that a restarted agent does not try a broken one again.
const STATES_FILE: &str = "/run/evenkeel/agent/drop-ins.json";
const LARGEST_FILE: u64 = 1 << 20;

pub fn facts() -> ContainerdFacts {
    let shims = RUNTIMES.iter().filter_map(|runtime| runtime.shim).map(|(shim, _)| shim);
    let names = RUNTIMES.iter().map(|runtime| runtime.binary).chain(shims);
    ContainerdFacts {
        drop_ins: drop_ins(Path::new(DROP_INS)),
        registries: registries(Path::new(REGISTRY_HOSTS)),
        binaries: names.filter_map(|name| Some((name, binaries::find(name)?))).collect(),
        has_another: socket::is_reserved(),
    }
}

fn drop_ins(directory: &Path) -> Vec<DropIn> {
    let states: BTreeMap<String, DropInState> =
        fs::read(STATES_FILE).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let mut drop_ins = Vec::new();
    for name in names_in(directory).into_iter().filter(|name| name.ends_with(".toml") && !name.starts_with('.')) {
        let path = directory.join(&name);
        let changed = fs::metadata(&path).map(|found| (found.ctime(), found.ctime_nsec())).unwrap_or_default();
        let stamp = format!("{name} {}.{:09}", changed.0, changed.1);
        let state = states.get(&stamp).cloned().unwrap_or_default();
        drop_ins.push(DropIn { content: read(&path), path, stamp, state });
    }
    drop_ins
}

/// Returns whether they differ from those that were saved before.
pub fn save_states(drop_ins: &[DropIn], states: &[DropInState]) -> Result<bool> {
    let by_stamp = BTreeMap::from_iter(drop_ins.iter().map(|drop_in| &drop_in.stamp).zip(states));
    Ok(files::ensure_file(Path::new(STATES_FILE), &serde_json::to_vec(&by_stamp)?, 0o600)? == Change::Content)
}

fn registries(directory: &Path) -> BTreeMap<String, HostDirectory> {
    let mut registries = BTreeMap::new();
    for name in names_in(directory) {
        let path = directory.join(&name);
        if path.is_dir() {
            let files = names_in(&path);
            let hosts = files.contains("hosts.toml").then(|| read(&path.join("hosts.toml")));
            registries.insert(name, HostDirectory { files, hosts });
        }
    }
    registries
}

/// A named pipe would block the reader for ever.
fn read(path: &Path) -> Result<String, String> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => Err("it is not a regular file".into()),
        Ok(found) if found.len() > LARGEST_FILE => Err(format!("it is larger than {} MiB", LARGEST_FILE >> 20)),
        _ => fs::read_to_string(path).map_err(|error| format!("it cannot be read: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drop_ins_come_in_order_and_what_is_no_text_file_has_its_reason() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["20-b.toml", "10-a.toml", "10-a.toml.bak", ".10-a.toml"] {
            fs::write(directory.path().join(name), name).unwrap();
        }
        fs::create_dir(directory.path().join("30-c.toml")).unwrap();
        let found = Vec::from_iter(drop_ins(directory.path()).into_iter().map(|drop_in| drop_in.content));
        assert_eq!(found, [Ok("10-a.toml".into()), Ok("20-b.toml".into()), Err("it is not a regular file".into())]);
    }
}
