//! Makes the disk match what was rendered, and logs each thing that it had to change.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_api::{diagnosis::Diagnosis, layout::Layout};
use evenkeel_config::{Secret, Sha256};
use evenkeel_host::{
    claims,
    facts::{self, names_in},
    files::{self, Change},
    managed_files::{ManagedFiles, lasting_cause},
    mounts, walk,
};
use evenkeel_pki::{CertificateSpec, Credential, Reissue, Secrets};
use evenkeel_plan::{
    certificates::renewal,
    components::render::{File, ManagedFile, Rendered, credentials},
    host::directories,
    node::{
        preflight::managed_files::unwritable,
        repairs::{Placed, Repair},
    },
};
use tracing::info;

use super::repairs;
use crate::{runtime::reconciler::Fault, unix_time};

pub type IssuedCertificates = BTreeMap<String, Credential>;

pub fn ensure_directories(layout: &Layout) -> Result<()> {
    for (path, mode) in directories::all(layout) {
        if !is_shared(layout, &path) && files::ensure_dir(&path, mode)? == Change::Mode {
            tell(&path, Change::Mode, true);
        }
    }
    Ok(())
}

/// Whether the directory also holds what is not evenkeel's, so that its mode must be left alone.
pub fn is_shared(layout: &Layout, path: &Path) -> bool {
    directories::could_be_shared(layout, path) && {
        let leads_elsewhere = facts::leads_elsewhere(path, &mounts::list().unwrap_or_default());
        let members = claims::load(layout).ok().flatten().unwrap_or_default().etcd_members;
        let found = directories::ObservedDirectory { path: path.into(), leads_elsewhere, names: names_in(path) };
        directories::is_shared(layout, &members, &found)
    }
}

pub fn apply(layout: &Layout, rendered: &Rendered, placed: &Placed) -> Result<()> {
    for (path, file) in rendered.files.iter().filter(|(path, _)| !rendered.managed_files.contains_key(*path)) {
        if let Some(directory) = path.parent().filter(|directory| !directory.is_dir()) {
            files::ensure_dir(directory, if file.mode == 0o600 { 0o700 } else { 0o755 })?;
        }
        write(path, file, placed)?;
    }
    let registries = walk::entries(&directories::registries(layout));
    let stale = registries.iter().filter(|entry| !rendered.files.keys().any(|kept| kept.starts_with(&entry.path)));
    // Children come before their directories this way round.
    for entry in stale.rev() {
        let removed = if entry.is_directory { fs::remove_dir(&entry.path) } else { fs::remove_file(&entry.path) };
        removed.with_context(|| format!("cannot remove {}", entry.path.display()))?;
    }
    for path in &rendered.absent {
        if files::remove_file(path)? {
            info!("removed {}", path.display());
        }
    }
    rendered.links.iter().try_for_each(|(link, target)| ensure_link(link, target))
}

/// Places the host files, static pods and tools, even if some of them fail. Returns warnings.
pub fn apply_managed_files(layout: &Layout, rendered: &Rendered, placed: &Placed) -> Result<Vec<String>, Fault> {
    let mut managed_files = ManagedFiles::load(layout.managed_files_file())?;
    let mut warnings = Vec::new();
    let mut outcome = Ok(());
    for path in managed_files.paths().iter().filter(|path| !rendered.managed_files.contains_key(*path)) {
        match managed_files.remove(path) {
            Ok(()) => info!("removed {}", path.display()),
            // Otherwise no config could leave a directory that has become read-only.
            Err(error) if lasting_cause(&error).is_some() => warnings.push(format!("{error:#}")),
            Err(error) => outcome = outcome.and(Err(error.into())),
        }
    }
    for (path, managed_file) in &rendered.managed_files {
        let Some(file) = rendered.files.get(path) else { continue };
        match managed_files.place(path, *managed_file, &file.content, file.mode) {
            Ok(Some(change)) => tell(path, change, placed.has(path, file)),
            Ok(None) => warnings.push(format!("{} is another's program, so our tool is not installed", path.display())),
            Err(error) => outcome = outcome.and(Err(fault_of(path, *managed_file, error))),
        }
    }
    outcome.map(|()| warnings)
}

fn fault_of(path: &Path, managed_file: ManagedFile, error: anyhow::Error) -> Fault {
    let Some(cause) = lasting_cause(&error) else { return error.into() };
    let finding = unwritable(path, managed_file, &cause.to_string());
    Fault::Permanent(Diagnosis::new(finding.message).hint(finding.fix))
}

/// A controller issues its own certificates. A worker's come from a controller. Absent unless all are usable.
pub fn ensure_certificates(
    layout: &Layout,
    rendered: &Rendered,
    secrets: Option<&Secrets>,
    to_renew: &BTreeSet<Sha256>,
) -> Result<Option<IssuedCertificates>> {
    let mut issued = IssuedCertificates::new();
    for (name, spec) in rendered.every_certificate() {
        let found = match secrets {
            Some(secrets) => ensure_certificate(layout, name, spec, secrets, to_renew)?,
            None => read_certificate(layout, name)?,
        };
        if !renewal::is_usable(&found, unix_time()) {
            return Ok(None);
        }
        issued.insert(name.into(), found);
    }
    Ok(Some(issued))
}

pub fn write(path: &Path, file: &File, placed: &Placed) -> Result<()> {
    let is_repair = placed.has(path, file);
    let keep_copy = || {
        if is_repair {
            repairs::keep_copy(path);
        }
    };
    files::ensure_file_with(path, file.content.as_bytes(), file.mode, keep_copy)
        .map(|change| tell(path, change, is_repair))
}

/// Logs a change to a file, and reports it if it is a repair.
pub fn tell(path: &Path, change: Change, is_repair: bool) {
    let path = path.display();
    match (change, is_repair) {
        (Change::None, _) => {}
        (Change::Mode, true) => repairs::report(Repair::Mode, format!("restored the mode of {path}")),
        (Change::Mode, false) => info!("restored the mode of {path}"),
        (Change::Content, true) => repairs::report(Repair::File, format!("wrote {path} again: it was changed or lost")),
        (Change::Content, false) => info!("wrote {path}"),
    }
}

pub fn ensure_link(link: &Path, target: &PathBuf) -> Result<()> {
    if fs::read_link(link).is_ok_and(|found| found == *target) {
        return Ok(());
    }
    let temporary = files::temporary_beside(link);
    files::remove_file(&temporary)?;
    (symlink(target, &temporary).and_then(|()| fs::rename(&temporary, link)))
        .with_context(|| format!("cannot link {}", link.display()))
}

pub fn read_certificate(layout: &Layout, name: &str) -> Result<Credential> {
    let read = |path: PathBuf| {
        anyhow::Ok(String::from_utf8_lossy(&files::read_if_present(&path)?.unwrap_or_default()).into_owned())
    };
    Ok(Credential {
        certificate: read(credentials::certificate(layout, name))?,
        key: Secret::new(read(credentials::key(layout, name))?),
    })
}

fn ensure_certificate(
    layout: &Layout,
    name: &str,
    spec: &CertificateSpec,
    secrets: &Secrets,
    to_renew: &BTreeSet<Sha256>,
) -> Result<Credential> {
    let signer = &secrets.ca(spec.ca)?.active;
    let now = unix_time();
    let found = read_certificate(layout, name)?;
    let reason = renewal::reason(spec, &signer.certificate, &found, to_renew, now);
    let chain = renewal::has_old_chain(&signer.certificate, &found).then_some(Reissue::OtherIssuer);
    let Some(reason) = reason.or(chain) else { return Ok(found) };
    let issued =
        spec.issue(signer, Some(found.key.expose()), now).with_context(|| format!("cannot issue {name}.crt"))?;
    save_certificate(layout, name, &issued, reason)?;
    Ok(issued)
}

pub fn save_certificate(layout: &Layout, name: &str, issued: &Credential, reason: Reissue) -> Result<()> {
    files::ensure_file(&credentials::key(layout, name), issued.key.expose().as_bytes(), 0o600)?;
    files::ensure_file(&credentials::certificate(layout, name), issued.certificate.as_bytes(), 0o600)?;
    info!("issued {name}.crt: {reason}");
    Ok(())
}
