//! Reads ufw's files, and changes them only through its command.

use std::path::Path;

use anyhow::{Result, bail};
use evenkeel_plan::network::firewall::{
    DesiredRules,
    ufw::{self, Change, UserRules},
};

use super::Log;
use crate::{binaries, files, procfs};

const USER_RULES: &str = "/etc/ufw/user.rules";

/// A package that is removed but not purged leaves its files behind.
fn is_installed() -> bool {
    binaries::find("ufw").is_some()
}

pub(super) fn is_enabled() -> bool {
    ufw::is_enabled(&procfs::text("/etc/ufw/ufw.conf")) && is_installed()
}

fn user_rules() -> Result<UserRules> {
    let text = files::read_if_present(Path::new(USER_RULES))?.unwrap_or_default();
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
    let is_enabled = is_enabled();
    let needed = if is_enabled || desired.is_empty() { changes(desired)? } else { Vec::new() };
    if needed.is_empty() {
        return Ok(is_enabled);
    }
    for change in needed {
        run(&change.arguments())?;
        log(match change {
            Change::Add(rule) => format!("opened {rule} in ufw"),
            Change::Delete(rule) => format!("closed {rule} in ufw"),
        });
    }
    // ufw also exits with 0 when it has skipped a rule.
    if let Some(change) = changes(desired)?.first() {
        bail!("`ufw {}` has not changed {USER_RULES}", change.arguments());
    }
    Ok(is_enabled)
}

fn run(arguments: &str) -> Result<()> {
    let Err(error) = binaries::run("ufw", &Vec::from_iter(arguments.split(' '))) else { return Ok(()) };
    // While its unit is stopped, an enabled ufw stores the rule and then fails to load it.
    let is_stopped = binaries::run("ufw", &["status"]).is_ok_and(|status| status.contains("Status: inactive"));
    if is_stopped { Ok(()) } else { Err(error) }
}
