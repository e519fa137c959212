//! Puts our CNI plugins in the directory that they share with those of add-ons.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::Path,
};

use anyhow::{Context, Result};
use evenkeel_api::{
    assets::AssetSet,
    layout::{CNI_BIN, Layout},
};
use evenkeel_config::Sha256;

use crate::{
    claims,
    files::{self, Change},
};

const MODE: u32 = 0o755;

/// Installs the plugins that are missing, damaged or an older copy of ours, and says what it changed.
pub fn ensure_plugins(layout: &Layout, assets: &AssetSet) -> Result<Vec<String>> {
    let mut claims = claims::load(layout)?.context("this node's claims are missing; run `evenkeel up`")?;
    let mut changes = Vec::new();
    let mut needed = Vec::new();
    for (name, asset) in &assets.cni_plugins {
        let source = layout.asset(asset.sha256, name);
        let target = Path::new(CNI_BIN).join(name);
        match examine(&source, &target, claims.cni_plugins.get(name))? {
            Found::Foreign => {}
            Found::Current if files::ensure_mode(&target, MODE)? == Change::None => {}
            Found::Current => changes.push(format!("corrected the mode of {}", target.display())),
            Found::Needed => {
                claims.cni_plugins.entry(name.clone()).or_default().insert(asset.sha256);
                needed.push((name.as_str(), source, target));
            }
        }
    }
    if needed.is_empty() {
        return Ok(changes);
    }
    claims::save(layout, &claims)?;
    if !Path::new(CNI_BIN).is_dir() {
        files::ensure_dir(Path::new(CNI_BIN), MODE)?;
    }
    for (_, source, target) in &needed {
        install(source, target)?;
    }
    let names: Vec<_> = needed.iter().map(|(name, ..)| *name).collect();
    changes.push(format!("installed {} in {CNI_BIN}", names.join(", ")));
    Ok(changes)
}

#[derive(Debug, PartialEq, Eq)]
enum Found {
    Current,
    Needed,
    Foreign,
}

fn examine(source: &Path, target: &Path, ours: Option<&BTreeSet<Sha256>>) -> Result<Found> {
    let unreadable = |path: &Path| format!("cannot read {}", path.display());
    let Some(found) = files::absent_as_none(target.symlink_metadata()).with_context(|| unreadable(target))? else {
        return Ok(Found::Needed);
    };
    let ours = match ours {
        Some(ours) if found.is_file() => ours,
        _ => return Ok(Found::Foreign),
    };
    let wanted = source.metadata().with_context(|| unreadable(source))?;
    if (found.len(), found.modified()?) == (wanted.len(), wanted.modified()?) {
        return Ok(Found::Current);
    }
    // Add-ons such as Calico write their own builds over ours. Those are kept, but a truncated or non-ELF file is
    // replaced, and so is one of exactly our length.
    let content = fs::read(target).with_context(|| unreadable(target))?;
    let damaged = !content.starts_with(b"\x7fELF")
        || found.len() == wanted.len()
        || fs::read(source).is_ok_and(|whole| whole.starts_with(&content));
    Ok(if damaged || ours.contains(&digest(&content)) { Found::Needed } else { Found::Foreign })
}

/// The copy gets its source's time, so that later checks need not read it.
fn install(source: &Path, target: &Path) -> Result<()> {
    let mut source = File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
    files::replace(target, MODE, |file| {
        io::copy(&mut source, file)?;
        file.set_modified(source.metadata()?.modified()?)
    })
}

pub(crate) fn digest(content: &[u8]) -> Sha256 {
    let mut bytes = [0; 32];
    bytes.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, content).as_ref());
    Sha256(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_copies_are_replaced_and_those_of_others_are_not() {
        let dir = tempfile::tempdir().unwrap();
        let source = dir.path().join("source");
        let target = dir.path().join("bridge");
        fs::write(&source, b"\x7fELF version two").unwrap();
        let ours = BTreeSet::from([digest(b"\x7fELF one")]);
        assert_eq!(examine(&source, &target, None).unwrap(), Found::Needed);
        install(&source, &target).unwrap();
        assert_eq!(examine(&source, &target, Some(&ours)).unwrap(), Found::Current);
        assert_eq!(examine(&source, &target, None).unwrap(), Found::Foreign);
        for (content, verdict) in [
            ("\x7fELF one", Found::Needed),
            ("\x7fELF ver", Found::Needed),
            ("\x7fELF v\0\0sion two", Found::Needed),
            ("", Found::Needed),
            ("\x7fELF calico", Found::Foreign),
        ] {
            fs::write(&target, content).unwrap();
            File::open(&target).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            assert_eq!(examine(&source, &target, Some(&ours)).unwrap(), verdict, "{content:?}");
        }
    }
}
