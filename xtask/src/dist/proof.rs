//! Each way to install evenkeel makes a cluster of a lab host that has neither the binary nor the source.

use std::{fs, path::Path, process};

use anyhow::{Context, Result};

use crate::{
    cargo, machine,
    shell::{Run, as_root},
};

/// With a resolver that it cannot load as the only one, a static binary must still read `/etc/hosts`.
const IS_STATIC: &str = "\
    ldd $(command -v evenkeel) 2>&1 | grep -E 'statically linked|not a dynamic'
    echo 'hosts: absent' > /etc/nsswitch.conf
    echo '127.0.0.1 files.test' >> /etc/hosts
    (timeout 5 evenkeel -v assets fetch --bundle http://files.test:9/b#sha256=$(printf %064d 0) 2>&1 || true) |
        grep -i 'connection refused'";

/// The name, how it installs, and what else must hold.
const WAYS: [(&str, &str, &str); 4] = [
    ("the tarball", "tar -C /usr/local --strip-components=1 -xf /share/evenkeel-*.tar.gz", IS_STATIC),
    ("the Debian package", "dpkg --install /share/evenkeel_*.deb", IS_STATIC),
    ("the RPM", "rpm --install /share/evenkeel-*.rpm", IS_STATIC),
    ("cargo install", "install /share/bin/evenkeel /usr/local/bin", ""),
];

pub fn install_each(binary: &Path, bundle: &Path, packages: &Path) -> Result<()> {
    machine::install(&[machine::LAB, &[machine::RPM]])?;
    let share = cargo::target().join("tmp/installs");
    let _ = fs::remove_dir_all(&share);
    fs::create_dir_all(&share)?;
    // `cargo install` shares the target directory, and is about to replace `binary` with its own build.
    let maker = share.join("lab-maker");
    fs::copy(binary, &maker)?;
    for package in fs::read_dir(packages)? {
        let package = package?;
        fs::copy(package.path(), share.join(package.file_name()))?;
    }
    let mut install = cargo::command("install");
    install.args(["--locked", "--git", &format!("file://{}", cargo::workspace().display()), "evenkeel", "--root"]);
    install.arg(&share).arg("--target-dir").arg(cargo::target()).run()?;

    let name = format!("dist-{}", process::id());
    let lab = |args: &[&str]| {
        let mut command = as_root(&maker);
        command.args(["lab", "--name", &name]).args(args);
        command
    };
    for (way, install, more) in WAYS {
        let script = format!(
            "rm /usr/local/bin/evenkeel
             (cd /share && sha256sum --check SHA256SUMS)
             {install}
             {more}
             evenkeel up --bundle /lab/assets.bundle
             evenkeel check"
        );
        lab(&["up", "--bare", "--share"]).arg(&share).arg("--bundle").arg(bundle).run()?;
        let tried = lab(&["exec", "n1", "--", "bash", "-ec", &script]).run();
        lab(&["down"]).run()?;
        tried.with_context(|| format!("{way} has made no cluster"))?;
        println!("{way} has made a cluster");
    }
    Ok(fs::remove_dir_all(share)?)
}
