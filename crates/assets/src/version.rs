//! Proves that a binary runs on this host, and learns its version.

use std::{
    io::{self, ErrorKind},
    path::Path,
    process::Command,
};

use evenkeel_api::assets::{Arch, Asset, Binary};
use evenkeel_config::Version;

use crate::{
    error::{Error, Result},
    images::elf::Elf,
    job::Job,
    process::{self, Outcome},
    releases::REQUIRED_CNI_PLUGINS,
    store::Intake,
};

/// The version of a file that reports none.
pub(crate) const NO_VERSION: Version = Version::new(0, 0, 0);

/// The asset, with the version that its binary reports if it reports one.
pub(crate) fn confirm(job: &Job, intake: &Intake, name: &str, asset: &Asset, arch: Arch) -> Result<Asset> {
    let path = intake.store.path(asset, name);
    let does_not_run = |why: String| Error::permanent(format!("{name} does not run: {why}"));
    if Elf::read(&path).is_ok_and(|elf| elf.arch != Some(arch)) {
        return Err(does_not_run(format!("it is not built for {}", arch.name()))
            .with_hint(format!("use its linux/{} build", arch.name())));
    }
    let arguments = match arguments(name) {
        Some(arguments) if arch == Arch::HOST => arguments,
        _ => return Ok(asset.clone()),
    };
    let mut command = Command::new(&path);
    // etcd refuses some ETCD_* variables, and a CNI plugin would act on CNI_COMMAND.
    command.args(arguments).current_dir("/").env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    let asked = format!("`{name} {}`", arguments.join(" "));
    let why = match process::run(job, intake, &mut command, job.pace.version)? {
        Outcome::Succeeded(output) => {
            return Ok(Asset { version: first_version(&output).unwrap_or(asset.version), ..asset.clone() });
        }
        Outcome::Failed(status, output) => format!("{asked} ended with {status}: {}", process::output_tail(&output)),
        Outcome::TimedOut => format!("{asked} did not end within {} s", job.pace.version.as_secs()),
        Outcome::NotStarted(error) => return Err(does_not_run(why_not_started(&path, &error))),
    };
    Err(does_not_run(why).with_hint("use a build that runs on this host, or install the library that it lacks"))
}

/// `None` for what is not run here: the operator's tools and archives, and the optional CNI plugins.
fn arguments(name: &str) -> Option<&'static [&'static str]> {
    match Binary::ALL
        .into_iter()
        .chain([Binary::Etcdutl, Binary::Crictl, Binary::Evenkeel])
        .find(|binary| binary.name() == name)
    {
        Some(Binary::Etcdctl | Binary::Etcdutl) => Some(&["version"]),
        Some(Binary::Helm) => Some(&["version", "--short"]),
        Some(Binary::Kubectl) => Some(&["version", "--client"]),
        Some(Binary::ContainerdShimRuncV2) => Some(&["-v"]),
        Some(_) => Some(&["--version"]),
        None => REQUIRED_CNI_PLUGINS.contains(&name).then_some(&["--version"]),
    }
}

fn why_not_started(path: &Path, error: &io::Error) -> String {
    match (error.kind(), Elf::read(path).ok().and_then(|elf| elf.loader)) {
        (ErrorKind::NotFound, Some(loader)) => format!("it needs the loader {}, which is missing", loader.display()),
        (ErrorKind::NotFound, None) => "its #! line names a missing binary, or has a Windows line ending".into(),
        (ErrorKind::PermissionDenied, _) => format!("{error}; is {} on a noexec mount?", path.display()),
        _ => error.to_string(),
    }
}

/// The first `1.2.3` on the first line that has one. Builds with no version stamped in say 0.0.0.
fn first_version(output: &str) -> Option<Version> {
    let is_about_something_else = |line: &&str| {
        let line = line.trim_start().to_lowercase();
        ["go", "spec", "cni protocol", "kustomize", "libseccomp"].iter().any(|other| line.starts_with(other))
    };
    let words = output.lines().filter(|line| !is_about_something_else(line)).flat_map(str::split_whitespace);
    let mut numbers = words
        .filter(|word| !word.starts_with("go"))
        .flat_map(|word| word.split(|c: char| !c.is_ascii_digit() && c != '.'));
    numbers.find_map(|number| number.parse().ok()).filter(|version| *version != NO_VERSION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_binary_s_own_version_is_found() {
        for (output, version) in [
            ("etcd Version: 3.4.23\nGit SHA: Not provided\nGo Version: go1.19.8", Some("3.4.23")),
            ("containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+deb12u3", Some("1.6.20")),
            ("containerd github.com/containerd/containerd/v2 v2.1.9 0a1b2c", Some("2.1.9")),
            ("containerd-shim-runc-v2:\n  Version:  1.6.20~ds1\n  Go version: go1.19.8", Some("1.6.20")),
            ("runc version 1.1.5+ds1\nspec: 1.0.2-dev", Some("1.1.5")),
            ("CoreDNS-1.8.4\nlinux/amd64, go1.16.4, ", Some("1.8.4")),
            ("crictl version v1.36.0", Some("1.36.0")),
            ("Kubernetes v1.34.3-dirty", Some("1.34.3")),
            ("Kubernetes v0.0.0-master+$Format:%H$", None),
            ("CNI bridge plugin version unknown\nCNI protocol versions supported: 0.1.0, 1.0.0", None),
            ("runc version unknown\nspec: 1.0.2\ngo: go1.19.8\nlibseccomp: 2.5.4", None),
            ("", None),
        ] {
            assert_eq!(first_version(output).map(String::from).as_deref(), version, "{output}");
        }
    }
}
