//! Debian's firewalld and ufw, for the lab hosts of the tests.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::{
    machine,
    shell::Run,
    supplies::{cached, from_apt, given},
};

pub const VARIABLE: &str = "EVENKEEL_TEST_FIREWALLS";

/// A tar archive to unpack at the root of a lab host. Hosts have the machine's `/usr`, so beyond the two firewalls
/// it holds only what they need and the machine lacks.
pub fn archive() -> Result<PathBuf> {
    if let Some(archive) = given(VARIABLE)? {
        return Ok(archive);
    }
    ensure!(machine::has_apt(), "without apt, set {VARIABLE} to a tar archive with the files of firewalld and ufw");
    cached("firewalls.tar", |scratch| {
        machine::with_apt_lists(|| Command::new("apt-cache").args(["show", "firewalld", "ufw"]).read().map(drop))?;
        let simulation = ["install", "--simulate", "--reinstall", "--no-install-recommends", "firewalld", "ufw"];
        let planned = Command::new("apt-get").args(simulation).env("LC_ALL", "C").read()?;
        let packages = planned.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let unpacked = from_apt(&Vec::from_iter(packages), &scratch.join("packages"))?;
        let top: Vec<_> = fs::read_dir(&unpacked)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
        let archive = scratch.join("firewalls.tar");
        Command::new("tar")
            .args(["--owner=0", "--group=0", "-cf"])
            .arg(&archive)
            .arg("-C")
            .arg(unpacked)
            .args(top)
            .run()?;
        Ok(archive)
    })
}
