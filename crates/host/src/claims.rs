//! Stores the record of what evenkeel owns on the host, in two places.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_api::layout::{KUBELET_ROOT, Layout};
use evenkeel_plan::{
    host::directories::SPARE_COPY,
    node::claims::{Claims, VERSION},
};

use crate::{files, stored_format};

pub fn copies(layout: &Layout) -> [PathBuf; 2] {
    [layout.claims_file(), SPARE_COPY.into()]
}

/// `None` on a host that evenkeel never touched. One readable copy is enough.
pub fn load(layout: &Layout) -> Result<Option<Claims>> {
    first_readable(&copies(layout))
}

fn first_readable(copies: &[PathBuf]) -> Result<Option<Claims>> {
    let mut damage = None;
    for path in copies {
        let Some(bytes) = files::read_if_present(path)? else { continue };
        stored_format::refuse_newer(path, &bytes, "version", VERSION)?;
        match serde_json::from_slice(&bytes) {
            Ok(claims) => return Ok(Some(claims)),
            Err(error) => damage = damage.or(Some(Damaged(path.clone(), error))),
        }
    }
    damage.map_or(Ok(None), |damage| Err(damage.into()))
}

/// There is a record, but no copy of it can be read.
#[derive(Debug, thiserror::Error)]
#[error("{} is damaged; restore it from a backup, or run `evenkeel reset`", .0.display())]
pub struct Damaged(PathBuf, #[source] serde_json::Error);

/// Writes whichever copy differs.
pub fn save(layout: &Layout, claims: &Claims) -> Result<()> {
    for (directory, mode) in [(layout.state.as_path(), 0o755), (Path::new(KUBELET_ROOT), 0o750)] {
        if !directory.is_dir() {
            files::ensure_dir(directory, mode)?;
        }
    }
    // `up` and the agent both save. Only the agent adds plugins, and `up` must not write an older list over them.
    let directory = File::open(KUBELET_ROOT).and_then(|directory| directory.lock().map(|()| directory));
    let _lock = directory.with_context(|| format!("cannot lock {KUBELET_ROOT}"))?;
    let mut claims = claims.clone();
    for (name, digests) in load(layout).ok().flatten().unwrap_or_default().cni_plugins {
        claims.cni_plugins.entry(name).or_default().extend(digests);
    }
    let bytes = serde_json::to_vec_pretty(&claims)?;
    copies(layout).iter().try_for_each(|path| files::ensure_file(path, &bytes, 0o600).map(drop))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn one_readable_copy_is_enough_and_a_newer_format_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let copies = ["first", "second"].map(|name| dir.path().join(name));
        assert_eq!(first_readable(&copies).unwrap(), None);
        fs::write(&copies[0], "").unwrap();
        assert!(first_readable(&copies).unwrap_err().is::<Damaged>());
        let claims = Claims { version: VERSION, ..Claims::default() };
        fs::write(&copies[1], serde_json::to_vec(&claims).unwrap()).unwrap();
        assert_eq!(first_readable(&copies).unwrap(), Some(claims));
        fs::write(&copies[0], r#"{"version": 2}"#).unwrap();
        assert!(first_readable(&copies).unwrap_err().to_string().contains("newer evenkeel"));
    }
}
