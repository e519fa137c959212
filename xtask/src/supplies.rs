//! What is downloaded once and kept in the user's cache: the bundle, the tests' tools and kubeadm.

use std::{
    env,
    fs::{self, File},
    hash::{DefaultHasher, Hasher},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail};

use crate::{
    cargo, machine,
    shell::{Run, find},
};

pub const BUNDLE_VARIABLE: &str = "EVENKEEL_TEST_BUNDLE";
pub const OLDER_BUNDLE_VARIABLE: &str = "EVENKEEL_TEST_BUNDLE_1_33";
const OLDER_KUBERNETES: &str = "1.33.4";
pub const TOOLS_VARIABLE: &str = "EVENKEEL_TEST_TOOLS";
const SEAWEEDFS: &str = "seaweedfs=4.18";
pub const NEWER_ETCD: &str = "etcd-3.5.tar";
/// To be unpacked at the root of a lab host.
const SSH_SERVER: &str = "ssh-server.tar";
const NEWER_DEBIAN: &str = "trixie";
const KEEP_OLD_BUNDLES: Duration = Duration::from_secs(7 * 24 * 3600);

pub fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = chosen.or_else(|| Some(env::home_dir()?.join(".cache"))).context("there is no home folder")?;
    let cache = base.join("evenkeel-xtask");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    Ok(cache)
}

/// The cache's entry of that name. `make` gets an empty folder, and returns the file or folder in it to keep.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<PathBuf> {
    let cache = cache()?;
    let (entry, scratch) = (cache.join(name), cache.join("scratch"));
    if entry.exists() {
        return Ok(entry);
    }
    let lock = File::open(&cache)?;
    lock.lock()?;
    if !entry.exists() {
        eprintln!("Preparing {}", entry.display());
        let _ = fs::remove_dir_all(&scratch);
        fs::create_dir(&scratch)?;
        fs::rename(make(&scratch)?, &entry)?;
        fs::remove_dir_all(&scratch)?;
    }
    Ok(entry)
}

fn given(variable: &str) -> Result<Option<PathBuf>> {
    let resolve = |path| fs::canonicalize(path).with_context(|| format!("{variable} names nothing; unset it"));
    env::var_os(variable).filter(|value| !value.is_empty()).map(resolve).transpose()
}

pub fn bundle(evenkeel: &Path) -> Result<PathBuf> {
    given(BUNDLE_VARIABLE)?.map_or_else(|| make_bundle(evenkeel, None), Ok)
}

/// A bundle of the Kubernetes minor version before the default one.
pub fn older_bundle(evenkeel: &Path) -> Result<PathBuf> {
    given(OLDER_BUNDLE_VARIABLE)?.map_or_else(|| make_bundle(evenkeel, Some(OLDER_KUBERNETES)), Ok)
}

fn make_bundle(evenkeel: &Path, kubernetes: Option<&str>) -> Result<PathBuf> {
    let from_packages = machine::has_apt() && machine::has_micromamba();
    let source = if from_packages { "packages" } else { "upstream" };
    // A change to the code that makes bundles must be tested with a bundle that it made.
    let mut code = DefaultHasher::new();
    hash_tree(&cargo::workspace().join("crates/assets/src"), &mut code)?;
    let code = format!("{:016x}", code.finish());
    cached(&format!("{source}-{}-{code}.bundle", kubernetes.unwrap_or("default")), |scratch| {
        remove_old_bundles(&code)?;
        let output = scratch.join("bundle");
        let make = || {
            let mut command = Command::new(evenkeel);
            command.args(["assets", "bundle", "--source", source, "--output"]).arg(&output);
            command.args(kubernetes.map(|version| format!("--kubernetes={version}"))).run()
        };
        if from_packages { machine::with_apt_lists(make) } else { make() }?;
        Ok(output)
    })
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> Result<()> {
    if !path.is_dir() {
        hasher.write(&fs::read(path)?);
        return Ok(());
    }
    let mut children = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    children.sort();
    children.iter().try_for_each(|child| hash_tree(child, hasher))
}

fn remove_old_bundles(code: &str) -> Result<()> {
    for entry in fs::read_dir(cache()?)?.flatten() {
        let age = entry.metadata()?.modified()?.elapsed().unwrap_or_default();
        if is_old_bundle(&entry.file_name().to_string_lossy(), age, code) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// One that the present `code` made never is, because this very command may be about to use it.
fn is_old_bundle(name: &str, age: Duration, code: &str) -> bool {
    age > KEEP_OLD_BUNDLES && name.strip_suffix(".bundle").is_some_and(|stem| !stem.ends_with(code))
}

/// A folder with `docker-registry`, `promtool`, a static `busybox`, SeaweedFS's `weed`, [`NEWER_ETCD`] and
/// [`SSH_SERVER`].
pub fn tools() -> Result<PathBuf> {
    if let Some(tools) = given(TOOLS_VARIABLE)? {
        return Ok(tools);
    }
    if !machine::has_apt() || !machine::has_micromamba() {
        bail!(
            "without both apt and micromamba, set {TOOLS_VARIABLE} to a folder that holds `docker-registry`, \
             `promtool`, a static `busybox`, SeaweedFS's `weed`, {NEWER_ETCD} with the programs of etcd 3.5, and \
             {SSH_SERVER} with the files of sshd and sudo"
        );
    }
    cached(&format!("tools-{}-{NEWER_DEBIAN}-ssh-promtool", SEAWEEDFS.replace('=', "-")), |scratch| {
        let unpacked = from_apt(&["docker-registry", "busybox-static", "prometheus"], &scratch.join("programs"))?;
        let tools = scratch.join("tools");
        fs::create_dir(&tools)?;
        for name in ["docker-registry", "busybox", "promtool"] {
            let found = ["usr/bin", "bin"].iter().map(|bin| unpacked.join(bin).join(name)).find(|path| path.is_file());
            fs::copy(found.with_context(|| format!("the packages hold no {name}"))?, tools.join(name))?;
        }
        fs::copy(from_conda_forge(SEAWEEDFS, scratch)?.join("weed"), tools.join("weed"))?;
        let server = from_apt(&["openssh-server", "libwrap0", "sudo"], &scratch.join("ssh"))?;
        Command::new("tar")
            .args(["--owner=0", "--group=0", "-cf"])
            .arg(tools.join(SSH_SERVER))
            .arg("-C")
            .arg(server)
            .arg("usr")
            .run()?;
        pack_newer_etcd(&scratch.join("etcd"), &tools.join(NEWER_ETCD))?;
        Ok(tools)
    })
}

/// The folder with the packages' files. Installing them would start servers on the machine.
fn from_apt(packages: &[&str], scratch: &Path) -> Result<PathBuf> {
    fs::create_dir(scratch)?;
    machine::with_apt_lists(|| {
        Command::new("apt-get").args(["download", "-qq"]).args(packages).current_dir(scratch).run()
    })?;
    unpack_packages(scratch)
}

fn unpack_packages(scratch: &Path) -> Result<PathBuf> {
    let unpacked = scratch.join("unpacked");
    for entry in fs::read_dir(scratch)?.collect::<Result<Vec<_>, _>>()? {
        if entry.path().extension().is_some_and(|extension| extension == "deb") {
            Command::new("dpkg-deb").arg("--extract").arg(entry.path()).arg(&unpacked).run()?;
        }
    }
    Ok(unpacked)
}

/// Debian 13's, through package lists of its own in `scratch`, from the mirror that the machine uses.
fn pack_newer_etcd(scratch: &Path, archive: &Path) -> Result<()> {
    let mirror = machine::debian_mirror().with_context(|| format!("cannot get etcd 3.5; set {TOOLS_VARIABLE}"))?;
    fs::create_dir_all(scratch.join("lists/partial"))?;
    fs::write(scratch.join("sources.list"), format!("deb {mirror} {NEWER_DEBIAN} main\n"))?;
    let places =
        [("Etc::SourceList", "sources.list"), ("Etc::SourceParts", "none"), ("State::Lists", "lists"), ("Cache", "")];
    let options = places.map(|(key, place)| format!("-oDir::{key}={}", scratch.join(place).display()));
    let apt = |words: &[&str]| Command::new("apt-get").arg("-qq").args(&options).args(words).current_dir(scratch).run();
    apt(&["update"])?;
    apt(&["download", "etcd-server", "etcd-client"])?;
    let unpacked = unpack_packages(scratch)?;
    Command::new("tar").arg("-cf").arg(archive).arg("-C").arg(unpacked.join("usr")).arg("bin").run()
}

/// The kubeadm of that Kubernetes version.
pub fn kubeadm(version: &str) -> Result<PathBuf> {
    lone_program("kubeadm", "kubernetes", version)
}

pub fn actionlint() -> Result<PathBuf> {
    lone_program("actionlint", "actionlint", "1.7.12")
}

/// A program that needs nothing else of its package.
fn lone_program(name: &str, package: &str, version: &str) -> Result<PathBuf> {
    if !machine::has_micromamba() {
        return find(name).with_context(|| format!("put {name} {version} on the search path, or install micromamba"));
    }
    cached(&format!("{name}-{version}"), |scratch| {
        let program = scratch.join(name);
        fs::copy(from_conda_forge(&format!("{package}={version}"), scratch)?.join(name), &program)?;
        Ok(program)
    })
}

/// The folder with the package's programs.
fn from_conda_forge(package: &str, scratch: &Path) -> Result<PathBuf> {
    let (mut create, prefix) = (Command::new("micromamba"), scratch.join("prefix"));
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    create.arg(&prefix).arg(package).run()?;
    Ok(prefix.join("bin"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_aged_bundle_of_other_code_is_removed() {
        let names = ["packages-default-aa.bundle", "packages-default-bb.bundle", "kubeadm-1.34.3"];
        assert_eq!(names.map(|name| is_old_bundle(name, KEEP_OLD_BUNDLES * 2, "bb")), [true, false, false]);
        assert_eq!(names.map(|name| is_old_bundle(name, KEEP_OLD_BUNDLES / 2, "bb")), [false; 3]);
    }
}
