//! What is downloaded once and kept in the user's cache: the bundle, the tests' tools and kubeadm.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    hash::{DefaultHasher, Hasher},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::{
    cargo, machine,
    shell::{Run, find},
};

pub const BUNDLE_VARIABLE: &str = "EVENKEEL_TEST_BUNDLE";
pub const OLDER_BUNDLE_VARIABLE: &str = "EVENKEEL_TEST_BUNDLE_1_33";
const OLDER_KUBERNETES: &str = "1.33.4";
pub const OLDEST_BUNDLE_VARIABLE: &str = "EVENKEEL_TEST_BUNDLE_1_32";
const OLDEST_KUBERNETES: &str = "1.32.3";
const OLDER_HELM: &str = "3.19.0";
pub const TOOLS_VARIABLE: &str = "EVENKEEL_TEST_TOOLS";
pub const HELM_3_VARIABLE: &str = "EVENKEEL_TEST_HELM_3";
const SEAWEEDFS: &str = "seaweedfs=4.18";
pub const NEWER_ETCD: &str = "etcd-3.5.tar";
/// To be unpacked at the root of a lab host.
const SSH_SERVER: &str = "ssh-server.tar";
/// Its etcd and containerd are close to those of the source `upstream`, and run on Debian 12. Its runc does not.
const NEWER_DEBIAN: &str = "forky";
const KEEP_OLD_BUNDLES: Duration = Duration::from_secs(7 * 24 * 3600);

pub fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = chosen.or_else(|| Some(env::home_dir()?.join(".cache"))).context("there is no home directory")?;
    let cache = base.join("evenkeel-xtask");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    Ok(cache)
}

/// The cache's entry of that name. `make` gets an empty directory, and returns the file or directory in it to keep.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<PathBuf> {
    let cache = cache()?;
    let entry = cache.join(name);
    let scratch = cache.join("scratch");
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

pub fn given(variable: &str) -> Result<Option<PathBuf>> {
    let resolve = |path| fs::canonicalize(path).with_context(|| format!("{variable} names nothing; unset it"));
    env::var_os(variable).filter(|value| !value.is_empty()).map(resolve).transpose()
}

/// Kubernetes 1.34, which is the newest on conda-forge, with containerd 2 and etcd 3.5.
pub fn bundle(evenkeel: &Path) -> Result<PathBuf> {
    if let Some(bundle) = given(BUNDLE_VARIABLE)? {
        return Ok(bundle);
    }
    if !has_package_managers() {
        return bundle_of(evenkeel, "1.34");
    }
    let config = config_naming(&newer_binaries()?, &["etcd", "containerd"], None)?;
    make_bundle(evenkeel, NEWER_DEBIAN, Some(format!("--config={}", config.display())))
}

/// What the source gives with no config. For `packages`, that is the machine's own distribution's etcd and containerd.
pub fn default_bundle(evenkeel: &Path) -> Result<PathBuf> {
    if let Some(bundle) = given(BUNDLE_VARIABLE)? {
        return Ok(bundle);
    }
    make_bundle(evenkeel, "default", None)
}

/// As [`default_bundle`], with an older Kubernetes, and with Helm 3 where conda-forge is in reach.
pub fn older_bundle(evenkeel: &Path) -> Result<PathBuf> {
    if let Some(bundle) = given(OLDER_BUNDLE_VARIABLE)? {
        return Ok(bundle);
    }
    if !has_package_managers() {
        return bundle_of(evenkeel, OLDER_KUBERNETES);
    }
    // conda-forge's newest patch is that release, so making the bundle also tests how a minor version is resolved.
    let minor = OLDER_KUBERNETES.rsplit_once('.').map(|(minor, _)| minor);
    let config = config_naming(&helm_3()?, &["helm"], minor)?;
    make_bundle(evenkeel, OLDER_KUBERNETES, Some(format!("--config={}", config.display())))
}

/// To upgrade from, across two minor versions.
pub fn oldest_bundle(evenkeel: &Path) -> Result<PathBuf> {
    given(OLDEST_BUNDLE_VARIABLE)?.map_or_else(|| bundle_of(evenkeel, OLDEST_KUBERNETES), Ok)
}

fn bundle_of(evenkeel: &Path, kubernetes: &str) -> Result<PathBuf> {
    make_bundle(evenkeel, kubernetes, Some(format!("--kubernetes={kubernetes}")))
}

fn has_package_managers() -> bool {
    machine::has_apt() && machine::has_micromamba()
}

/// `option` is for `assets bundle`, and `name` tells it from other options in the cache.
fn make_bundle(evenkeel: &Path, name: &str, option: Option<String>) -> Result<PathBuf> {
    let from_packages = has_package_managers();
    let source = if from_packages { "packages" } else { "upstream" };
    // A change to the code that makes bundles must be tested with a bundle that it made.
    let mut code = DefaultHasher::new();
    hash_tree(&cargo::workspace().join("crates/assets/src"), &mut code)?;
    let code = format!("{:016x}", code.finish());
    cached(&format!("{source}-{name}-{code}.bundle"), |scratch| {
        remove_old_bundles(&code)?;
        let output = scratch.join("bundle");
        let make = || {
            let mut command = Command::new(evenkeel);
            command.args(["assets", "bundle", "--source", source, "--output"]).arg(&output).args(&option).run()
        };
        if from_packages { machine::with_apt_lists(make) } else { make() }?;
        Ok(output)
    })
}

/// Writes a config that takes these programs from the archive, and gives its path.
fn config_naming(archive: &Path, programs: &[&str], kubernetes: Option<&str>) -> Result<PathBuf> {
    let url = format!("file://{}", archive.display());
    let listed = Command::new("sha256sum").arg(archive).read()?;
    let download = json!({"url": url, "sha256": listed.split_whitespace().next()});
    let programs = BTreeMap::from_iter(programs.iter().map(|name| (name, &download)));
    let config = json!({"kubernetes": {"version": kubernetes}, "assets": {"programs": programs}});
    let path = archive.with_added_extension("json");
    fs::write(&path, config.to_string())?;
    Ok(path)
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

/// A directory with `docker-registry`, `promtool`, a static `busybox`, SeaweedFS's `weed`, [`NEWER_ETCD`] and
/// [`SSH_SERVER`].
pub fn tools() -> Result<PathBuf> {
    if let Some(tools) = given(TOOLS_VARIABLE)? {
        return Ok(tools);
    }
    if !has_package_managers() {
        bail!(
            "without both apt and micromamba, set {TOOLS_VARIABLE} to a directory that holds `docker-registry`, \
             `promtool`, a static `busybox`, SeaweedFS's `weed`, {NEWER_ETCD} with the binaries of etcd 3.5, and \
             {SSH_SERVER} with the files of sshd and sudo"
        );
    }
    let newer_binaries = newer_binaries()?;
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
        fs::copy(newer_binaries, tools.join(NEWER_ETCD))?;
        Ok(tools)
    })
}

/// The directory with the packages' files. Installing them would start servers on the machine.
pub fn from_apt(packages: &[&str], scratch: &Path) -> Result<PathBuf> {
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

/// A tar archive of [`NEWER_DEBIAN`]'s etcd and containerd, from the mirror that the machine uses.
fn newer_binaries() -> Result<PathBuf> {
    cached(&format!("programs-{NEWER_DEBIAN}.tar"), |scratch| {
        let mirror = machine::debian_mirror().with_context(|| {
            format!("cannot get etcd 3.5 and containerd 2; set {BUNDLE_VARIABLE} and {TOOLS_VARIABLE}")
        })?;
        // The machine's own package lists stay as they are.
        fs::create_dir_all(scratch.join("lists/partial"))?;
        fs::write(scratch.join("sources.list"), format!("deb {mirror} {NEWER_DEBIAN} main\n"))?;
        let places = [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("Cache", ""),
        ];
        let options = places.map(|(key, place)| format!("-oDir::{key}={}", scratch.join(place).display()));
        let apt =
            |words: &[&str]| Command::new("apt-get").arg("-qq").args(&options).args(words).current_dir(scratch).run();
        apt(&["update"])?;
        apt(&["download", "etcd-server", "etcd-client", "containerd"])?;
        let unpacked = unpack_packages(scratch)?;
        let archive = scratch.join("programs.tar");
        Command::new("tar").arg("-cf").arg(&archive).arg("-C").arg(unpacked.join("usr")).arg("bin").run()?;
        Ok(archive)
    })
}

/// The kubeadm of that Kubernetes version.
pub fn kubeadm(version: &str) -> Result<PathBuf> {
    lone_binary("kubeadm", "kubernetes", version)
}

/// What existing clusters run. The bundles have Helm 4.
pub fn helm_3() -> Result<PathBuf> {
    given(HELM_3_VARIABLE)?.map_or_else(|| lone_binary("helm", "kubernetes-helm", OLDER_HELM), Ok)
}

pub fn actionlint() -> Result<PathBuf> {
    lone_binary("actionlint", "actionlint", "1.7.12")
}

/// A binary that needs nothing else of its package.
fn lone_binary(name: &str, package: &str, version: &str) -> Result<PathBuf> {
    if !machine::has_micromamba() {
        return find(name).with_context(|| format!("put {name} {version} on the search path, or install micromamba"));
    }
    cached(&format!("{name}-{version}"), |scratch| {
        let binary = scratch.join(name);
        fs::copy(from_conda_forge(&format!("{package}={version}"), scratch)?.join(name), &binary)?;
        Ok(binary)
    })
}

/// The directory with the package's binaries.
fn from_conda_forge(package: &str, scratch: &Path) -> Result<PathBuf> {
    let mut create = Command::new("micromamba");
    let prefix = scratch.join("prefix");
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
