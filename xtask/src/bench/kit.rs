//! The kit: a directory with what the benchmarks' hosts need besides evenkeel and its bundle.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use super::interface::{ETCD_ARCHIVE, OLDER_BUNDLE, WEB_ARCHIVE, WEB_IMAGE};
use crate::{
    image,
    shell::{Run, find},
    supplies::{self, NEWER_ETCD},
};

/// kubeadm's Corefile can be too new for the bundle's CoreDNS, so the image brings one with the same probes.
const START_COREDNS: &str = concat!(
    r"printf '.:53 {\n errors\n health\n ready\n kubernetes cluster.local\n cache 30\n}\n' >/dev/shm/Corefile; ",
    "exec coredns -conf /dev/shm/Corefile"
);

pub fn add_web_image(kit: &Path, busybox: &Path) -> Result<()> {
    image::pack(&kit.join(WEB_ARCHIVE), WEB_IMAGE, &[busybox.into()], &["busybox", "httpd", "-f", "-h", "/etc"])
}

pub fn add_upgrade(kit: &Path, older_bundle: &Path, tools: &Path) -> Result<()> {
    fs::copy(older_bundle, kit.join(OLDER_BUNDLE))?;
    fs::copy(tools.join(NEWER_ETCD), kit.join(ETCD_ARCHIVE))?;
    Ok(())
}

/// Adds the bundle's binaries, the matching kubeadm, and the images that it asks for.
pub fn add_kubeadm(kit: &Path, bundle: &Path, busybox: &Path) -> Result<()> {
    let assets = unpack(bundle, kit)?;
    let version = assets["kubernetes"].as_str().context("the bundle names no Kubernetes version")?;
    let etcd = assets["programs"]["etcd"]["version"].as_str().context("the bundle names no etcd version")?;
    let bin = |name: &str| kit.join("bin").join(name);
    fs::copy(supplies::kubeadm(version)?, bin("kubeadm"))?;
    let config = kit.join("kubeadm.yaml");
    fs::write(&config, include_str!("kubeadm.yaml").replace("$KUBERNETES", version).replace("$ETCD", etcd))?;

    fs::create_dir(kit.join("images"))?;
    for name in Command::new(bin("kubeadm")).args(["config", "images", "list", "--config"]).arg(config).read()?.lines()
    {
        let short = name.rsplit('/').next().and_then(|last| last.split(':').next()).unwrap_or(name);
        let (binaries, entrypoint) = match short {
            "pause" => (vec![busybox.into()], vec!["busybox", "sleep", "1000000"]),
            "coredns" => (vec![bin(short), busybox.into()], vec!["busybox", "sh", "-c", START_COREDNS]),
            "kube-proxy" => (vec![bin(short), find("nft").context("nft is not installed")?], vec![]),
            _ => (vec![bin(short)], vec![]),
        };
        fs::write(kit.join(format!("{short}-image")), name)?;
        image::pack(&kit.join(format!("images/{short}.tar")), name, &binaries, &entrypoint)?;
    }
    Ok(())
}

/// Puts the binaries in `bin` and the plugins in `cni`, and returns the bundle's list of them.
fn unpack(bundle: &Path, kit: &Path) -> Result<Value> {
    Command::new("tar").arg("--extract").arg("--file").arg(bundle).current_dir(kit).run()?;
    let mut manifest: Value = serde_json::from_slice(&fs::read(kit.join("evenkeel-bundle.json"))?)?;
    let assets = manifest.get_mut("assets").context("the bundle lists no assets")?.take();
    for (list, directory) in [("programs", "bin"), ("cniPlugins", "cni")] {
        fs::create_dir(kit.join(directory))?;
        for (name, asset) in assets[list].as_object().into_iter().flatten() {
            let packed = format!("sha256/{}.zst", asset["sha256"].as_str().unwrap_or_default());
            let binary = kit.join(directory).join(name);
            Command::new("zstd")
                .args(["--decompress", "--quiet", &packed, "-o"])
                .arg(&binary)
                .current_dir(kit)
                .run()?;
            fs::set_permissions(binary, Permissions::from_mode(0o755))?;
        }
    }
    Ok(assets)
}
