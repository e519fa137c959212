//! Makes the disk match what was rendered, and logs each thing that it had to change.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_config::Secret;
use evenkeel_host::{
    facts::names_in,
    files::{self, Change},
    walk,
};
use evenkeel_pki::{Credential, Leaf, Secrets};
use evenkeel_plan::{
    etcd_data::{self, Found, Preparation, UNFINISHED},
    folders,
    layout::Layout,
    render::{Rendered, credentials},
};
use tracing::info;

pub type Leaves = BTreeMap<&'static str, Credential>;

pub fn ensure_folders(layout: &Layout) -> Result<()> {
    for (path, mode) in folders::all(layout) {
        if !is_shared(layout, &path) && files::ensure_dir(&path, mode)? == Change::Mode {
            info!("put the mode of {} right", path.display());
        }
    }
    Ok(())
}

pub fn is_shared(layout: &Layout, path: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).ok().map(|found| found.dev());
    let leads_elsewhere = path.is_symlink() || device(path) != path.parent().and_then(device);
    folders::is_shared(layout, &folders::Found { path: path.into(), leads_elsewhere, names: names_in(path) })
}

pub fn apply(layout: &Layout, rendered: &Rendered, secrets: &Secrets) -> Result<Leaves> {
    for (path, file) in &rendered.files {
        if let Some(folder) = path.parent().filter(|folder| !folder.is_dir()) {
            files::ensure_dir(folder, if file.mode == 0o600 { 0o700 } else { 0o755 })?;
        }
        write(path, &file.content, file.mode)?;
    }
    let registries = walk::entries(&folders::registries(layout));
    let stale = registries.iter().filter(|entry| !rendered.files.keys().any(|kept| kept.starts_with(&entry.path)));
    // Children come before their folders this way round.
    for entry in stale.rev() {
        let removed = if entry.is_folder { fs::remove_dir(&entry.path) } else { fs::remove_file(&entry.path) };
        removed.with_context(|| format!("cannot remove {}", entry.path.display()))?;
    }
    for path in &rendered.absent {
        if files::remove_file(path)? {
            info!("removed {}", path.display());
        }
    }
    rendered.links.iter().try_for_each(|(link, target)| ensure_link(link, target))?;
    rendered.leaves.iter().map(|(name, leaf)| Ok((*name, ensure_leaf(layout, name, leaf, secrets)?))).collect()
}

fn write(path: &Path, content: &str, mode: u32) -> Result<()> {
    match files::ensure_file(path, content.as_bytes(), mode)? {
        Change::None => {}
        Change::Mode => info!("put the mode of {} right", path.display()),
        Change::Content => info!("wrote {}", path.display()),
    }
    Ok(())
}

fn ensure_link(link: &Path, target: &PathBuf) -> Result<()> {
    if fs::read_link(link).is_ok_and(|found| found == *target) {
        return Ok(());
    }
    let temporary = files::temporary_beside(link);
    files::remove_file(&temporary)?;
    (symlink(target, &temporary).and_then(|()| fs::rename(&temporary, link)))
        .with_context(|| format!("cannot link {}", link.display()))
}

pub fn read_leaf(layout: &Layout, name: &str) -> Result<Credential> {
    let read = |path: PathBuf| {
        anyhow::Ok(String::from_utf8_lossy(&files::read_if_present(&path)?.unwrap_or_default()).into_owned())
    };
    Ok(Credential {
        certificate: read(credentials::certificate(layout, name))?,
        key: Secret::new(read(credentials::key(layout, name))?),
    })
}

fn ensure_leaf(layout: &Layout, name: &str, leaf: &Leaf, secrets: &Secrets) -> Result<Credential> {
    let (signer, now) = (&secrets.authority(leaf.authority)?.active, crate::unix_time());
    let found = read_leaf(layout, name)?;
    let Some(reason) = leaf.reissue(signer, &found, now) else { return Ok(found) };
    let issued =
        leaf.issue(signer, Some(found.key.expose()), now).with_context(|| format!("cannot issue {name}.crt"))?;
    files::ensure_file(&credentials::key(layout, name), issued.key.expose().as_bytes(), 0o600)?;
    files::ensure_file(&credentials::certificate(layout, name), issued.certificate.as_bytes(), 0o600)?;
    info!("issued {name}.crt: {reason}");
    Ok(issued)
}

pub fn etcd_preparation(layout: &Layout, founded: bool) -> Preparation {
    let member = layout.etcd.join("member");
    let mut logs = fs::read_dir(member.join("wal")).into_iter().flatten().flatten();
    let log = logs.any(|entry| entry.path().extension().is_some_and(|ending| ending == "wal"));
    etcd_data::prepare(
        founded,
        Found { member_folder: member.exists(), log, unfinished: layout.etcd.join(UNFINISHED).exists() },
    )
}

/// Call only while etcd is not running.
pub fn prepare_etcd(layout: &Layout, founded: bool) -> Result<()> {
    let (member, aside) = (layout.etcd.join("member"), layout.etcd.join(UNFINISHED));
    match etcd_preparation(layout, founded) {
        Preparation::None | Preparation::Refuse => return Ok(()),
        Preparation::SetAside => fs::rename(&member, &aside),
        Preparation::Discard => fs::remove_dir_all(&member),
    }
    .with_context(|| format!("cannot clear {}", member.display()))?;
    info!("etcd's founding was cut short and begins again; the first try is in {}", aside.display());
    Ok(())
}
