//! A new host's disk: empty but for the little of `/etc` that the machine's programs need.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use anyhow::{Context, Result};

use crate::{
    Spec,
    directory::{HostDirectory, make_dir, write},
    image, mounts, network,
};

/// What is copied from the machine's `/etc`. The rest holds its secrets, its services and its identity.
const BORROWED: &str = "alternatives bash.bashrc ca-certificates crypto-policies debian_version ethertypes group \
    inputrc iproute2 ld.so.cache ld.so.conf ld.so.conf.d localtime login.defs os-release passwd pki/ca-trust \
    pki/tls/cert.pem pki/tls/certs/ca-bundle.crt protocols services shells ssl/cert.pem ssl/certs terminfo";

/// These units would change the machine, or wait for hardware that a host does not have.
const MASKED: &str = "getty.target timers.target proc-sys-fs-binfmt_misc.automount proc-sys-fs-binfmt_misc.mount \
    dev-hugepages.mount sys-fs-fuse-connections.mount sys-kernel-config.mount sys-kernel-debug.mount \
    sys-kernel-tracing.mount kmod-static-nodes.service modprobe@.service systemd-binfmt.service \
    systemd-firstboot.service systemd-journald-audit.socket systemd-logind.service systemd-modules-load.service \
    systemd-pstore.service systemd-random-seed.service systemd-remount-fs.service systemd-repart.service \
    systemd-sysctl.service systemd-tmpfiles-setup-dev.service systemd-udev-trigger.service systemd-udevd.service \
    systemd-udevd-control.socket systemd-udevd-kernel.socket";

/// Makes the disk unless the host has one. It appears whole or not at all.
pub fn ensure(files: &HostDirectory, spec: &Spec, number: u8) -> Result<()> {
    let disk = files.disk();
    if disk.exists() {
        return Ok(());
    }
    let draft = disk.with_extension("new");
    mounts::remove_tree(&draft)?;
    for directory in ["etc/systemd/system", "home", "mnt", "opt", "root", "srv", "var/lib", "var/log", "var/tmp"] {
        make_dir(&draft.join(directory))?;
    }
    fs::set_permissions(draft.join("root"), Permissions::from_mode(0o700))?;
    fs::set_permissions(draft.join("var/tmp"), Permissions::from_mode(0o1777))?;
    symlink("../run", draft.join("var/run"))?;
    fill_etc(&draft.join("etc"), spec, number)?;
    if let Some(size) = spec.disk_gib {
        image::make(&files.image(), &draft, u64::from(size) << 30)?;
        mounts::remove_tree(&draft)?;
        make_dir(&draft)?;
    }
    Ok(fs::rename(draft, disk)?)
}

fn fill_etc(etc: &Path, spec: &Spec, number: u8) -> Result<()> {
    for name in BORROWED.split_whitespace() {
        let source = Path::new("/etc").join(name);
        copy_public(&source, &etc.join(name)).with_context(|| format!("cannot copy {}", source.display()))?;
    }
    for unit in MASKED.split_whitespace() {
        symlink("/dev/null", etc.join("systemd/system").join(unit))?;
    }
    symlink("../proc/self/mounts", etc.join("mtab"))?;
    let mut peers = String::new();
    for peer in 1..=spec.hosts {
        peers.extend(network::addresses(spec.families, peer).iter().map(|address| format!("{address} n{peer}\n")));
    }
    let files = [
        ("hostname", format!("n{number}\n")),
        ("hosts", format!("127.0.0.1 localhost\n::1 localhost\n{peers}")),
        ("resolv.conf", format!("nameserver {}\n", network::resolver(spec))),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
        // Without one, systemd takes the boot for a first one and enables every service that is installed.
        ("machine-id", fs::read_to_string("/proc/sys/kernel/random/uuid")?.replace('-', "")),
    ];
    files.iter().try_for_each(|(name, content)| write(&etc.join(name), content))
}

/// Copies what every user of the machine can read, and skips the rest.
fn copy_public(source: &Path, target: &Path) -> Result<()> {
    let Ok(found) = fs::symlink_metadata(source) else { return Ok(()) };
    if found.permissions().mode() & 0o004 == 0 {
        return Ok(());
    }
    make_dir(target.parent().unwrap_or(target))?;
    if found.is_symlink() {
        symlink(fs::read_link(source)?, target)?;
    } else if found.is_file() {
        fs::copy(source, target)?;
    } else if found.is_dir() {
        make_dir(target)?;
        for entry in fs::read_dir(source)? {
            let name = entry?.file_name();
            copy_public(&source.join(&name), &target.join(&name))?;
        }
    }
    Ok(())
}
