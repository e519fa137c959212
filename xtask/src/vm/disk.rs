//! A stock Debian of this machine's release, as a disk with its kernel beside it.

use std::{
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    machine,
    shell::{Run, as_root},
    supplies,
};

pub const DISK: &str = "disk";
pub const KERNEL: &str = "vmlinuz";
pub const INITRD: &str = "initrd.img";
const PACKAGES: &str = "systemd-sysv,dbus,udev,kmod,procps,nftables,iptables,iproute2,libseccomp2,curl,\
    e2fsprogs,linux-image-cloud-amd64";
const SET_UP: &str = include_str!("set-up.sh");

pub struct Stock {
    /// It has [`DISK`], [`KERNEL`] and [`INITRD`].
    pub directory: PathBuf,
    pub kernel_options: &'static str,
}

pub fn with_docker() -> Result<Stock> {
    Ok(Stock { directory: make("docker.io,apparmor,xfsprogs")?, kernel_options: "" })
}

/// It has no `semanage`, like a minimal host.
pub fn with_selinux() -> Result<Stock> {
    Ok(Stock { directory: make("selinux-policy-default")?, kernel_options: "security=selinux" })
}

fn make(more_packages: &str) -> Result<PathBuf> {
    let packages = format!("{PACKAGES},{more_packages}");
    // The bundle's containerd and etcd are this release's too.
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let release = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    let release =
        release.context("the virtual machine is made from the Debian that this machine runs, and it runs none")?;
    let recipe = BuildHasherDefault::<DefaultHasher>::new().hash_one((&packages, SET_UP));
    supplies::cached(&format!("vm-{release}-{recipe:016x}"), |scratch| {
        let root = scratch.join("root");
        let made = scratch.join("made");
        let script = scratch.join("set-up.sh");
        fs::create_dir(&made)?;
        fs::write(&script, SET_UP)?;
        // Root fills these, and they stay the user's.
        [DISK, KERNEL, INITRD].iter().try_for_each(|name| fs::write(made.join(name), ""))?;
        let fill = || {
            let settings = Command::new("apt-config").args(["dump", "Acquire::http", "Acquire::https"]).read()?;
            let mut strap = as_root("mmdebstrap");
            strap.args(["--quiet", "--variant=minbase", "--include", &packages]);
            strap.args(settings.lines().map(|setting| format!("--aptopt={setting}")));
            strap.arg(release).arg(&root).arg(machine::debian_mirror()?).run()?;
            as_root("sh").arg(&script).args([&root, &made]).run()
        };
        let outcome = fill();
        as_root("rm").args(["-rf", "--one-file-system"]).arg(&root).run()?;
        outcome.map(|()| made)
    })
}
