//! The two files from which a node can be rebuilt. Each is kept twice, because nothing can be derived without them.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use evenkeel_api::{layout::Layout, node_state::NodeState};
use evenkeel_host::files::{self, Change};
use evenkeel_pki::Secrets;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Debug, thiserror::Error)]
#[error("neither {} nor its copy {} can be read; restore one from a backup", .0.display(), .1.display())]
pub struct Unreadable(PathBuf, PathBuf);

/// Falls back on what a running agent remembers, which may be all that is left.
pub fn or_remembered<T>(loaded: Result<Option<T>>, remembered: Option<T>) -> Result<Option<T>> {
    match loaded {
        Err(error) if error.is::<Unreadable>() && remembered.is_some() => Ok(remembered),
        loaded => Ok(loaded?.or(remembered)),
    }
}

pub fn node(layout: &Layout) -> Result<Option<NodeState>> {
    load(layout, &layout.node_file())
}

/// For work that only a node does.
pub fn existing_node(layout: &Layout) -> Result<NodeState> {
    node(layout)?.context("the node's state is gone")
}

/// When the secrets were last written, in Unix seconds. Until a key changes, that is when the node became a controller.
pub fn controller_since(layout: &Layout) -> i64 {
    fs::metadata(layout.secrets_file()).map_or(0, |file| file.mtime())
}

pub fn secrets(layout: &Layout) -> Result<Option<Secrets>> {
    load(layout, &layout.secrets_file())
}

pub fn save_secrets(layout: &Layout, secrets: &Secrets) -> Result<bool> {
    save(layout, &layout.secrets_file(), secrets)
}

/// Clears away the keys of a bootstrap that was cut short before there was a node.
pub fn forget_secrets(layout: &Layout) -> Result<()> {
    let path = layout.secrets_file();
    files::remove_file(&copy_of(layout, &path))?;
    files::remove_file(&path).map(drop)
}

/// Changes the node's state while no one else can, and writes whichever copy differs from the result.
///
/// `change` gets the result of loading it. The second value says whether a file was written.
pub fn update_node(
    layout: &Layout,
    change: impl FnOnce(Result<Option<NodeState>>) -> Result<NodeState>,
) -> Result<(NodeState, bool)> {
    let lock = File::open(layout.copies()).and_then(|directory| directory.lock().map(|()| directory));
    let _lock = lock.with_context(|| format!("cannot lock {}", layout.copies().display()))?;
    let node = change(node(layout))?;
    let written = save(layout, &layout.node_file(), &node)?;
    Ok((node, written))
}

fn copy_of(layout: &Layout, path: &Path) -> PathBuf {
    layout.copies().join(path.file_name().unwrap_or_default())
}

/// The copy is written first, so it is never the older of the two.
fn save<T: Serialize>(layout: &Layout, path: &Path, content: &T) -> Result<bool> {
    let bytes = serde_json::to_vec_pretty(&Stored { format: FORMAT, content })?;
    let copy = files::ensure_file(&copy_of(layout, path), &bytes, 0o600)?;
    let original = files::ensure_file(path, &bytes, 0o600)?;
    Ok(copy != Change::None || original != Change::None)
}

fn load<T: DeserializeOwned>(layout: &Layout, path: &Path) -> Result<Option<T>> {
    let copy = copy_of(layout, path);
    let mut damaged = false;
    for path in [path, &copy] {
        let Some(bytes) = files::read_if_present(path)? else { continue };
        if let Ok(Stored::<serde_json::Value> { format, .. }) = serde_json::from_slice(&bytes)
            && format > FORMAT
        {
            bail!("{} was written by a newer evenkeel, in format {format}; use that one", path.display());
        }
        // The parser's message is left out, because it can quote a key.
        match serde_json::from_slice::<Stored<T>>(&bytes) {
            Ok(stored) => return Ok(Some(stored.content)),
            Err(_) => damaged = true,
        }
    }
    if damaged { Err(Unreadable(path.into(), copy).into()) } else { Ok(None) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sound_copy_is_enough_and_two_damaged_ones_are_never_taken_for_none() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout { state: dir.path().into(), etcd: PathBuf::new() };
        [layout.node_directory(), layout.copies()].iter().for_each(|directory| fs::create_dir(directory).unwrap());
        assert_eq!(secrets(&layout).unwrap(), None);
        let made = Secrets::generate(0).unwrap();
        assert!(save_secrets(&layout, &made).unwrap());
        assert!(!save_secrets(&layout, &made).unwrap());
        fs::write(layout.secrets_file(), "").unwrap();
        assert_eq!(secrets(&layout).unwrap(), Some(made.clone()));
        fs::write(layout.copies().join("secrets.json"), "{\"format\": 1").unwrap();
        assert!(secrets(&layout).unwrap_err().to_string().contains("restore one from a backup"));
        assert_eq!(or_remembered(secrets(&layout), Some(made.clone())).unwrap(), Some(made));
        fs::write(layout.secrets_file(), "{\"format\": 2}").unwrap();
        assert!(secrets(&layout).unwrap_err().to_string().contains("newer evenkeel"));
    }
}
