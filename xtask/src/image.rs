//! Packs binaries as an image archive, so that the benchmarks and the virtual machine need no registry.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::json;

use crate::shell::Run;

const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// Writes `archive`, an image with these binaries in `/usr/local/bin` and the libraries that they need.
pub fn pack(archive: &Path, name: &str, binaries: &[PathBuf], entrypoint: &[&str]) -> Result<()> {
    let work = archive.with_extension("work");
    let root = work.join("root");
    // ldd names no loader for a position-independent Go binary, which needs one all the same.
    let mut files = libraries("/bin/sh".as_ref());
    for binary in binaries {
        copy(binary, &root.join("usr/local/bin").join(binary.file_name().context("a binary has no name")?))?;
        files.extend(libraries(binary));
    }
    for library in files {
        copy(&library, &root.join(library.strip_prefix("/")?))?;
    }
    let tar = |output: &Path| {
        let mut command = Command::new("tar");
        command.current_dir(&work).args(["--create", "--owner=0", "--group=0", "--mode=755", "--file"]).arg(output);
        command
    };
    tar("layer.tar".as_ref()).args(["--directory=root", "."]).run()?;
    let sum = Command::new("sha256sum").arg("layer.tar").current_dir(&work).read()?;
    let config = json!({
        "architecture": ARCH,
        "os": "linux",
        "config": {"Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sum.split(' ').next().unwrap_or_default())]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    fs::write(work.join("config.json"), config.to_string())?;
    fs::write(work.join("manifest.json"), manifest.to_string())?;
    tar(archive).args(["manifest.json", "config.json", "layer.tar"]).run()?;
    Ok(fs::remove_dir_all(work)?)
}

fn libraries(binary: &Path) -> Vec<PathBuf> {
    // It fails on a static binary, which needs nothing.
    let listed = Command::new("ldd").arg(binary).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listed)
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
        .map(PathBuf::from)
        .collect()
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if !to.exists() {
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    }
    Ok(())
}
