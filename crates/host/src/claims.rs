//! Stores the record of what evenkeel owns on the host, in two places.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_api::layout::{KUBELET_ROOT, Layout};
use evenkeel_plan::{
    host::directories::SPARE_COPY,
    network::ranges::Ranges,
    node::claims::{Claims, VERSION},
};

use crate::{files, procfs, stored_format};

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
    // `up` and the agent both save. `up` must not write older lists over what the agent has added.
    let _lock = lock()?;
    let mut claims = claims.clone();
    claims.keep_additions(load(layout).ok().flatten().unwrap_or_default());
    let bytes = serde_json::to_vec_pretty(&claims)?;
    copies(layout).iter().try_for_each(|path| files::ensure_file(path, &bytes, 0o600).map(drop))
}

/// Claims the ranges that a rollout has brought. It must come before the host is set up for them.
pub fn add_ranges(layout: &Layout, ranges: &Ranges) -> Result<()> {
    let Some(stored) = load(layout)? else { return Ok(()) };
    let mut claims = stored.clone();
    claims.add_ranges(&ranges.pod_ranges(), &ranges.services, procfs::sysctl);
    if claims == stored { Ok(()) } else { save(layout, &claims) }
}

/// Writes a damaged copy again from the other, and returns its path.
pub fn restore_damaged_copy(layout: &Layout) -> Result<Option<PathBuf>> {
    if damaged_copy(&copies(layout))?.is_none() {
        return Ok(None);
    }
    let _lock = lock()?;
    let Some((path, content)) = damaged_copy(&copies(layout))? else { return Ok(None) };
    files::ensure_file(&path, &content, 0o600)?;
    Ok(Some(path))
}

/// With the other's content. One that is missing does not count: its directory may be another's by now.
fn damaged_copy([first, second]: &[PathBuf; 2]) -> Result<Option<(PathBuf, Vec<u8>)>> {
    let (Some(of_first), Some(of_second)) = (files::read_if_present(first)?, files::read_if_present(second)?) else {
        return Ok(None);
    };
    let is_whole = |content: &[u8]| serde_json::from_slice::<serde::de::IgnoredAny>(content).is_ok();
    Ok(match (is_whole(&of_first), is_whole(&of_second)) {
        (false, true) => Some((first.clone(), of_second)),
        (true, false) => Some((second.clone(), of_first)),
        _ => None,
    })
}

fn lock() -> Result<File> {
    let directory = File::open(KUBELET_ROOT).and_then(|directory| directory.lock().map(|()| directory));
    directory.with_context(|| format!("cannot lock {KUBELET_ROOT}"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_damaged_copy_beside_a_whole_one_is_restored() {
        let dir = tempfile::tempdir().unwrap();
        let copies = ["first", "second"].map(|name| dir.path().join(name));
        fs::write(&copies[0], "{}").unwrap();
        assert_eq!(damaged_copy(&copies).unwrap(), None);
        for (contents, damaged) in
            [(["{}", ""], Some(1)), (["{", "{}"], Some(0)), (["", "{"], None), (["{}", "{ }"], None)]
        {
            for (path, content) in copies.iter().zip(contents) {
                fs::write(path, content).unwrap();
            }
            let expected = damaged.map(|index: usize| (copies[index].clone(), b"{}".to_vec()));
            assert_eq!(damaged_copy(&copies).unwrap(), expected);
        }
    }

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
