//! The version check that all stored JSON files share.

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::Value;

/// Fails if the file's `version_key` is above `supported`.
///
/// Call it before parsing the file: a newer one can have any shape, and must not be mistaken for a damaged one.
pub fn refuse_newer(path: &Path, bytes: &[u8], version_key: &str, supported: u32) -> Result<()> {
    let json: Value = serde_json::from_slice(bytes).unwrap_or_default();
    if let Some(version) = json[version_key].as_u64()
        && version > supported.into()
    {
        bail!("{} was written by a newer evenkeel, in format {version}; use that one", path.display());
    }
    Ok(())
}
