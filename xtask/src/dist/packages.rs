//! One tree of files, packed in three ways. No package runs a script, so installing one changes no node.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, bail};

use super::{notices, rpm_package};
use crate::{
    cargo::{self, Built},
    shell::Run,
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const SUMMARY: &str = "turns Linux hosts into an upstream Kubernetes cluster and keeps it healthy";
pub const DESCRIPTION: &str = "\
Installing or removing this package changes no node: its agent runs from a
copy of its own. Run `evenkeel up` to make a node, and `evenkeel reset` to
remove one.";
/// nftables is only recommended, because an operator's own machine needs none. On a node, preflight asks for it.
pub const RECOMMENDS: [&str; 4] = ["nftables", "iptables", "ca-certificates", "e2fsprogs"];
pub const ZSH_COMPLETIONS: &str = "zsh/vendor-completions/_evenkeel";
const PAGES: [&str; 5] = ["README.md", "ARCHITECTURE.md", "LICENSE", "docs", "examples"];
/// Written last, so a directory that has it is whole.
const SUMS: &str = "SHA256SUMS";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/evenkeel"),
    ("zsh", ZSH_COMPLETIONS),
    ("fish", "fish/vendor_completions.d/evenkeel.fish"),
];

/// Replaces `directory` with one that holds the tarball, the `.deb`, the RPM and `SHA256SUMS`.
pub fn pack(built: &Built, directory: &Path) -> Result<()> {
    let _ = fs::remove_dir_all(directory);
    let root = directory.join("root");
    let arch = architecture()?;
    let time = source_time();
    lay_out(built, &root.join("usr"))?;
    write(&root.join("DEBIAN/control"), control(arch))?;
    // Whatever the builder's umask is.
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root).run()?;

    let name = format!("evenkeel-{VERSION}-linux-{arch}");
    let tarball = format!("{name}.tar.gz");
    let deb = format!("evenkeel_{VERSION}_{arch}.deb");
    // Files alone, because tar would give a directory's mode and owner to one that is already there.
    let files = list(&root.join("usr"), "f")?;
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--owner=0", "--group=0", "--numeric-owner", &format!("--mtime=@{time}")]);
    tar.arg(format!("--transform=s,^\\.,{name},")).arg("--file").arg(directory.join(&tarball));
    tar.args(files).current_dir(root.join("usr")).run()?;

    let mut dpkg = Command::new("dpkg-deb");
    dpkg.args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).arg(&root).arg(directory.join(&deb));
    dpkg.env("SOURCE_DATE_EPOCH", &time).read()?;

    let seconds = time.parse().with_context(|| format!("SOURCE_DATE_EPOCH must be in seconds, and is `{time}`"))?;
    let rpm = rpm_package::pack(&root.join("usr"), directory, seconds)?;

    fs::remove_dir_all(&root)?;
    write(&directory.join(SUMS), Command::new("sha256sum").args([deb, rpm, tarball]).current_dir(directory).read()?)
}

/// The sorted paths of one of `find`'s types, each beginning with `.`.
pub fn list(root: &Path, kind: &str) -> Result<Vec<String>> {
    let found = Command::new("find").args([".", "-type", kind]).current_dir(root).read()?;
    let mut paths: Vec<_> = found.lines().map(String::from).collect();
    paths.sort_unstable();
    Ok(paths)
}

/// Like [`pack`], but keeps packages that the same code made of the same binary, crates and pages.
pub fn pack_if_stale(built: &Built, directory: &Path) -> Result<()> {
    let mut digests = Command::new("find");
    digests.arg(built.evenkeel()?).args(PAGES).args(["Cargo.lock", "xtask/src/dist"]);
    digests.args(["-type", "f", "-exec", "sha256sum", "{}", "+"]).current_dir(cargo::workspace());
    make_if_stale(directory, &digests.read()?, || pack(built, directory))
}

fn make_if_stale(directory: &Path, sources: &str, make: impl FnOnce() -> Result<()>) -> Result<()> {
    // Beside the directory, which must hold only what is shipped.
    let record = directory.with_extension("sources");
    if directory.join(SUMS).exists() && fs::read_to_string(&record).is_ok_and(|recorded| recorded == sources) {
        return Ok(());
    }
    write(&record, "")?;
    make()?;
    write(&record, sources)
}

fn lay_out(built: &Built, prefix: &Path) -> Result<()> {
    let binary = prefix.join("bin/evenkeel");
    let share = prefix.join("share");
    write(&binary, fs::read(built.evenkeel()?)?)?;
    fs::set_permissions(&binary, Permissions::from_mode(0o755))?;
    let output = |args: &[&str]| Command::new(&binary).args(args).read();
    for (shell, path) in COMPLETIONS {
        write(&share.join(path), output(&["completions", shell])?)?;
    }
    write(&share.join("evenkeel/config.schema.json"), output(&["config", "schema"])?)?;
    Command::new(&binary).args(["manual", "man"]).arg(share.join("man/man1")).run()?;
    Command::new("gzip").args(["--recursive", "--no-name", "--best"]).arg(share.join("man")).run()?;

    let manual = share.join("doc/evenkeel");
    write(&manual.join("copyright"), notices::of(&built.package_directories())?)?;
    Command::new("cp").arg("--recursive").args(PAGES).arg(manual).current_dir(cargo::workspace()).run()
}

fn control(arch: &str) -> String {
    let recommends = RECOMMENDS.join(", ");
    let description = DESCRIPTION.replace('\n', "\n ");
    format!(
        "Package: evenkeel
Version: {VERSION}
Architecture: {arch}
Maintainer: The evenkeel project
Section: admin
Priority: optional
Recommends: {recommends}
Description: {SUMMARY}
 {description}
"
    )
}

pub fn architecture() -> Result<&'static str> {
    match env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("evenkeel runs on amd64 and arm64, and this machine is {other}"),
    }
}

/// The date of every file: the last commit's, so that one binary always gives the same packages.
fn source_time() -> String {
    let of_commit = || Command::new("git").args(["log", "-1", "--format=%ct"]).current_dir(cargo::workspace()).read();
    env::var("SOURCE_DATE_EPOCH").or_else(|_| of_commit()).map_or("0".into(), |seconds| seconds.trim().into())
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(fs::write(path, content)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_are_kept_only_if_they_are_whole_and_of_the_same_sources() {
        let root = env::temp_dir().join(format!("evenkeel-packages-{}", std::process::id()));
        let directory = root.join("packages");
        let is_made = |sources| {
            let mut is_made = false;
            let make = || {
                is_made = true;
                write(&directory.join(SUMS), "")
            };
            make_if_stale(&directory, sources, make).unwrap();
            is_made
        };
        assert_eq!(["old", "old", "new", "new"].map(is_made), [true, false, true, false]);
        assert!(make_if_stale(&directory, "newer", || bail!("interrupted")).is_err());
        assert!(is_made("new"));
        fs::remove_dir_all(&directory).unwrap();
        assert!(is_made("new"));
        fs::remove_dir_all(root).unwrap();
    }
}
