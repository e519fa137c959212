//! Reads ufw's files, and has its command make each change.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use evenkeel_config::IpFamily;
use evenkeel_plan::network::firewall::{
    DesiredRules,
    ufw::{self, Change, UserRules},
};
use rustix::fs::{FlockOperation, fcntl_lock};

use super::Log;
use crate::{binaries, facts, files, mounts, procfs};

const DEFAULTS: &str = "/etc/default/ufw";
/// Every ufw command holds it while it writes.
const LOCK: &str = "/run/ufw.lock";
/// It exists only while we hold the lock. A host that is no node yet has no directory of ours.
const SCRATCH: &str = "/run/evenkeel-ufw";

/// A package that is removed but not purged leaves its files behind.
fn is_installed() -> bool {
    binaries::find("ufw").is_some()
}

pub(super) fn is_enabled() -> bool {
    ufw::is_on(&procfs::text("/etc/ufw/ufw.conf"), "ENABLED") && is_installed()
}

/// ufw neither loads nor changes the rules of a family that it does without.
fn handles(family: IpFamily) -> bool {
    family == IpFamily::V4 || ufw::is_on(&procfs::text(DEFAULTS), "IPV6") && Path::new("/proc/sys/net/ipv6").exists()
}

fn rules_file(family: IpFamily) -> &'static str {
    if family == IpFamily::V4 { "/etc/ufw/user.rules" } else { "/etc/ufw/user6.rules" }
}

fn user_rules() -> Result<UserRules> {
    let mut text = Vec::new();
    for family in IpFamily::ALL.into_iter().filter(|family| handles(*family)) {
        text.extend(files::read_if_present(Path::new(rules_file(family)))?.unwrap_or_default());
        text.push(b'\n');
    }
    Ok(UserRules::parse(&String::from_utf8_lossy(&text)))
}

/// Whether it is ufw's rules that let pod traffic through the forward chain that leads to them.
pub fn forwards_pods() -> bool {
    is_enabled() && user_rules().is_ok_and(|rules| rules.forwards_pods())
}

pub(super) fn changes(desired: &DesiredRules) -> Result<Vec<Change>> {
    Ok(if is_installed() { user_rules()?.changes(desired) } else { Vec::new() })
}

/// Returns whether ufw is enabled.
pub(super) fn ensure(desired: &DesiredRules, log: Log) -> Result<bool> {
    while (is_enabled() || desired.is_empty()) && !changes(desired)?.is_empty() {
        let lock = File::create(LOCK).with_context(|| format!("cannot open {LOCK}"))?;
        fcntl_lock(&lock, FlockOperation::LockExclusive).with_context(|| format!("cannot lock {LOCK}"))?;
        // What was read without the lock may have been half written.
        let changes = changes(desired)?;
        if changes.is_empty() {
            break;
        }
        // What ufw cannot do must not hold up the rest.
        let change = changes.into_iter().find(|change| handles(change.rule().family())).with_context(|| {
            format!("ufw blocks all IPv6, which this cluster uses; set IPV6=yes in {DEFAULTS}, and run `ufw reload`")
        })?;
        let applied = apply(&change.arguments(), rules_file(change.rule().family()));
        let _ = fs::remove_dir_all(SCRATCH);
        applied?;
        log(match change {
            Change::Add(rule) => format!("opened {rule} in ufw"),
            Change::Delete(rule) => format!("closed {rule} in ufw"),
        });
    }
    Ok(is_enabled())
}

/// Has ufw change the running firewall and a copy of its rules, which then replaces the real file.
///
/// ufw reads that file before it takes its lock, and rewrites it in place. So of two commands at once, one can read
/// it while it is empty, and then store that: all of the operator's rules would be lost.
fn apply(arguments: &str, rules_file: &str) -> Result<()> {
    copy_config().with_context(|| format!("cannot copy ufw's config to {SCRATCH}"))?;
    if let Err(error) = run_on_copy(arguments) {
        // While its unit is stopped, an enabled ufw stores the rule and then fails to load it.
        if !run_on_copy("status").is_ok_and(|status| status.contains("Status: inactive")) {
            return Err(error);
        }
    }
    let changed = fs::read(format!("{SCRATCH}{rules_file}")).context("cannot read the changed rules")?;
    let real = mounts::resolve(Path::new(rules_file));
    let mode = real.metadata().with_context(|| format!("cannot read {rules_file}"))?.mode() & 0o777;
    // ufw also exits with 0 when it has skipped a rule.
    let has_changed = files::ensure_file(&real, &changed, mode)? == files::Change::Content;
    ensure!(has_changed, "`ufw {arguments}` has changed nothing");
    Ok(())
}

fn run_on_copy(arguments: &str) -> Result<String> {
    let command = format!("--rootdir=/ --datadir={SCRATCH} {arguments}");
    binaries::run("ufw", &Vec::from_iter(command.split(' ')))
}

/// What ufw only reads is linked.
fn copy_config() -> Result<()> {
    let scratch = Path::new(SCRATCH);
    files::absent_as_none(fs::remove_dir_all(scratch))?;
    files::ensure_dir(scratch, 0o700)?;
    // The last two are where distributions have it keep its own lock.
    for directory in ["etc/ufw", "lib/ufw", "usr/lib/ufw"] {
        fs::create_dir_all(scratch.join(directory))?;
    }
    symlink("/etc/default", scratch.join("etc/default"))?;
    for name in facts::names_in(Path::new("/etc/ufw")) {
        let real = Path::new("/etc/ufw").join(&name);
        let copy = scratch.join("etc/ufw").join(&name);
        if name == "user.rules" || name == "user6.rules" {
            fs::copy(real, copy)?;
        } else {
            symlink(real, copy)?;
        }
    }
    Ok(())
}
