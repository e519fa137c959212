//! The `packages` source: conda-forge's and apt's packages, unpacked in a scratch directory and never installed.

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use evenkeel_config::{Artifact, Version, VersionSpec};

use crate::{
    archive::Collector,
    error::{Cannot, Error, Result},
    job::Job,
    process::{self, Outcome},
    releases,
    store::{Files, Intake},
};

/// The package managers have their own limits on stalls. This one is for a manager that hangs.
const TIMEOUT: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Manager {
    Conda,
    Apt,
}

/// `None` for crictl, which neither Debian nor conda-forge has.
pub(crate) fn manager(artifact: Artifact) -> Option<Manager> {
    match artifact {
        Artifact::Etcd | Artifact::Containerd | Artifact::Runc => Some(Manager::Apt),
        Artifact::Crictl => None,
        _ => Some(Manager::Conda),
    }
}

/// The packages that hold an artifact, as its manager is asked for them. apt offers only its current versions.
pub(crate) fn names(artifact: Artifact, version: Option<Version>) -> Vec<String> {
    let name = match artifact {
        Artifact::Etcd => return vec!["etcd-server".into(), "etcd-client".into()],
        Artifact::Helm if version.is_none() => return vec!["kubernetes-helm=4".into()],
        Artifact::Helm => "kubernetes-helm",
        Artifact::Kubectl => "kubernetes-client",
        Artifact::Kubelet | Artifact::KubeProxy => "kubernetes-node",
        _ if releases::is_kubernetes(artifact) => "kubernetes-server",
        _ => releases::name(artifact),
    };
    match version {
        Some(version) if manager(artifact) == Some(Manager::Conda) => vec![format!("{name}=={version}")],
        _ => vec![name.into()],
    }
}

/// The package with the artifact's main binary.
pub(crate) fn main_package(artifact: Artifact) -> String {
    names(artifact, None).remove(0).split('=').next().unwrap_or_default().to_owned()
}

/// The newest patch of that minor version on conda-forge.
pub(crate) fn newest(job: &Job, intake: &Intake, artifact: Artifact, wanted: VersionSpec) -> Result<Version> {
    let package = main_package(artifact);
    let scratch = intake.scratch_directory()?;
    let packages = [format!("{package}={wanted}")];
    let fetcher = Fetcher { job, intake, scratch: scratch.path(), packages: &packages };
    job.working(format!("looking for the newest {package} {wanted} with micromamba"));
    let plan = job.retry("packages", || fetcher.micromamba(&["--dry-run"]))?;
    planned_version(&plan, &package).filter(|version| wanted.matches(*version)).ok_or_else(|| {
        Error::permanent(format!("micromamba names no release of {package} {wanted}: {}", process::output_tail(&plan)))
            .with_hint("write all three numbers of the version")
    })
}

/// From a line such as `+ kubernetes-server  1.33.4  hc050d84_0  conda-forge  73MB`.
fn planned_version(plan: &str, package: &str) -> Option<Version> {
    plan.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["+", name, version, ..] if name == package => version.parse().ok(),
        _ => None,
    })
}

/// Puts the binaries of artifacts that share a manager into the store. The results are in `wanted`'s order.
pub(crate) fn fetch(
    job: &Job,
    intake: &Intake,
    manager: Manager,
    wanted: &[(Artifact, Option<Version>)],
) -> Result<Vec<Files>> {
    let mut packages: Vec<_> = wanted.iter().flat_map(|(artifact, version)| names(*artifact, *version)).collect();
    packages.sort();
    packages.dedup();
    let scratch = intake.scratch_directory()?;
    let fetcher = Fetcher { job, intake, scratch: scratch.path(), packages: &packages };
    let unpacked = job.retry("packages", || match manager {
        Manager::Conda => fetcher.conda(),
        Manager::Apt => fetcher.apt(),
    })?;
    job.each(wanted, |&(artifact, _)| {
        let package = main_package(artifact);
        let directory = match (manager, artifact) {
            (Manager::Conda, Artifact::CniPlugins) => unpacked.join("lib/cni"),
            (Manager::Conda, _) => unpacked.join("bin"),
            (Manager::Apt, _) => unpacked.join("usr"),
        };
        let version = match manager {
            Manager::Conda => version_in_names(&unpacked.join("conda-meta"), &format!("{package}-")),
            Manager::Apt => version_in_names(&scratch.path().join("debs"), &format!("{package}_")),
        };
        let origin = format!("the package {package}");
        let version = version.ok_or_else(|| Error::permanent(format!("{origin} has no version such as 1.2.3")))?;
        Collector::new(job, intake, artifact, version, &origin).directory(&directory)
    })
}

/// From a file such as `coredns-1.8.4-h1_0.json` or `runc_1%3a1.1.5+ds1_amd64.deb`.
fn version_in_names(directory: &Path, prefix: &str) -> Option<Version> {
    fs::read_dir(directory).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let without_epoch = name.strip_prefix(prefix)?.rsplit("%3a").next()?;
        without_epoch.split(|c: char| !c.is_ascii_digit() && c != '.').next()?.parse().ok()
    })
}

struct Fetcher<'a> {
    job: &'a Job<'a>,
    intake: &'a Intake<'a>,
    scratch: &'a Path,
    packages: &'a [String],
}

impl Fetcher<'_> {
    fn conda(&self) -> Result<PathBuf> {
        self.job.working(format!("fetching {} with micromamba", self.packages.join(", ")));
        self.micromamba(&[])?;
        Ok(self.scratch.join("prefix"))
    }

    /// Creates an environment with the packages, and returns the output.
    fn micromamba(&self, flags: &[&str]) -> Result<String> {
        let prefix = self.scratch.join("prefix");
        let _ = fs::remove_dir_all(&prefix);
        let mut command = Command::new("micromamba");
        command.args(["create", "--yes", "--no-deps", "--override-channels", "--channel", "conda-forge"]);
        // Not --quiet, which silences its errors too.
        command.arg("--root-prefix").arg(self.scratch.join("root"));
        command.arg("--prefix").arg(&prefix).args(flags).args(self.packages);
        // micromamba writes below the home directory, so it gets one of its own, and the operator's settings.
        command.env("HOME", self.scratch);
        for (variable, file) in [("CONDARC", ".condarc"), ("MAMBARC", ".mambarc")] {
            let settings = env::home_dir().map(|home| home.join(file)).filter(|path| path.is_file());
            if let Some(path) = settings
                && env::var_os(variable).is_none()
            {
                command.env(variable, path);
            }
        }
        self.run(&mut command)?.map_err(|output| conda_failure(self.packages, &output))
    }

    fn apt(&self) -> Result<PathBuf> {
        self.job.working(format!("fetching {} with apt-get", self.packages.join(", ")));
        let [debs, lists, unpacked] = ["debs", "lists", "unpacked"].map(|name| self.scratch.join(name));
        // All that is in it gets unpacked, and an earlier try may have left half a file or another version.
        let _ = fs::remove_dir_all(&debs);
        for directory in [&debs, &lists.join("partial")] {
            fs::create_dir_all(directory).cannot("make", directory)?;
        }
        let apt = |own_lists: bool| {
            let mut command = Command::new("apt-get");
            // Its sandbox user could not enter our private directory.
            command.current_dir(&debs).env("LC_ALL", "C").args(["-qq", "-o", "APT::Sandbox::User=root"]);
            if own_lists {
                command.arg("-o").arg(format!("Dir::State::Lists={}", lists.display()));
                command.args(["-o", "Dir::Cache::pkgcache=", "-o", "Dir::Cache::srcpkgcache="]);
            }
            command
        };
        let failed = |output: &str| Error::transient(format!("apt-get failed: {}", process::output_tail(output)));
        // The host's package lists may be missing or stale. They are not ours to update, so we fetch our own.
        if self.run(apt(false).arg("download").args(self.packages))?.is_err() {
            let updated = self.run(apt(true).args(["-o", "APT::Update::Error-Mode=any", "update"]))?;
            if let Err(output) = self.run(apt(true).arg("download").args(self.packages))? {
                updated.map_err(|output| failed(&output))?;
                if output.contains("Unable to locate") || output.contains("no candidate") {
                    return Err(Error::permanent(format!("apt lacks a package: {}", process::output_tail(&output)))
                        .with_hint("use the source `upstream` or a bundle"));
                }
                return Err(failed(&output));
            }
        }
        for deb in fs::read_dir(&debs).cannot("read", &debs)?.flatten() {
            self.run(Command::new("dpkg-deb").arg("--extract").arg(deb.path()).arg(&unpacked))?
                .map_err(|output| Error::transient(format!("dpkg-deb failed: {}", process::output_tail(&output))))?;
        }
        Ok(unpacked)
    }

    /// The inner result holds the command's output.
    fn run(&self, command: &mut Command) -> Result<Result<String, String>> {
        let binary = command.get_program().display().to_string();
        match process::run(self.job, self.intake, command, TIMEOUT)? {
            Outcome::Succeeded(output) => Ok(Ok(output)),
            Outcome::Failed(status, output) => Ok(Err(format!("{output}\n({status})"))),
            Outcome::TimedOut => Err(Error::transient(format!("{binary} did not end"))),
            Outcome::NotStarted(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::permanent(format!("the source `packages` needs {binary}, which is not on the PATH"))
                    .with_hint("install it in /usr/local/bin, or use the source `upstream` or a bundle")
                    .at(Some("assets.source".into())))
            }
            Outcome::NotStarted(error) => Err(Error::permanent(format!("cannot run {binary}: {error}"))),
        }
    }
}

fn conda_failure(packages: &[String], output: &str) -> Error {
    let failed = |why: &str| Error::transient(format!("micromamba failed: {}", process::output_tail(why)));
    // It comes first, because an index that could not be loaded also makes every package seem absent.
    if let Some(line) = output.lines().find(|line| line.contains("Download error") || line.contains("not loaded")) {
        return failed(line);
    }
    let is_absent = |package: &&String| {
        let name = package.split('=').next().unwrap_or_default();
        output.lines().any(|line| line.contains(name) && line.contains("does not exist"))
    };
    let Some(package) = packages.iter().find(is_absent) else { return failed(output) };
    Error::no_such_release(format!("conda-forge has no {}", package.replace("==", "=").replace('=', " ")))
        .with_hint("`micromamba search -c conda-forge NAME` lists the versions; or use the source `upstream`")
        .at(package.starts_with("kubernetes").then(|| "kubernetes.version".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_version_is_refused_unless_the_index_is_to_blame() {
        let packages = ["coredns".into(), "kubernetes-node==1.34.77".into()];
        let absent = "  kubernetes-node ==1.34.77 * does not exist (perhaps a typo or a missing channel).";
        let error = conda_failure(&packages, absent);
        assert_eq!((error.is_transient(), &*error.to_string()), (false, "conda-forge has no kubernetes-node 1.34.77"));

        let offline = "Download error (6) Could not resolve hostname [https://me:s3cret@channel.test/repodata.json]";
        let error = conda_failure(&packages, &format!("{offline}\n{absent}"));
        assert!(error.is_transient());
        assert!(error.to_string().ends_with("resolve hostname [https://channel.test/repodata.json]"), "{error}");
    }

    #[test]
    fn the_newest_patch_is_read_from_micromamba_s_plan() {
        let plan = "   - kubernetes-server=1.33\n  = kubernetes-node     1.33.3  hc050d84_0  conda-forge  Ignored\n  \
            + kubernetes-server   1.33.4  hc050d84_0  conda-forge  73MB\n";
        let found = ["kubernetes-server", "kubernetes-node"].map(|package| planned_version(plan, package));
        assert_eq!(found, [Some(Version::new(1, 33, 4)), None]);
    }

    #[test]
    fn a_package_s_version_is_read_from_its_file_name() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["runc_1%3a1.1.5+ds1-1_amd64.deb", "coredns-1.8.4-h1_0.json"] {
            fs::write(directory.path().join(name), "").unwrap();
        }
        let found = ["runc_", "coredns-", "etcd-server_"].map(|prefix| version_in_names(directory.path(), prefix));
        assert_eq!(found, [Some(Version::new(1, 1, 5)), Some(Version::new(1, 8, 4)), None]);
    }
}
