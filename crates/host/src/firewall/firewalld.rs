//! Writes our policies to firewalld's permanent config, and changes its runtime config to match.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use evenkeel_plan::network::firewall::{
    DesiredRules, Rule, direct_rules,
    firewalld::{POLICIES, Policy, Runtime, has_flushed_iptables, named_ports, set_elements, uses_iptables},
};

use super::Log;
use crate::{
    attachments::{Stamp, stamp},
    binaries, facts,
    files::{self, Change},
    netlink, procfs,
};

const COMMAND: &str = "firewall-cmd";
const DAEMON: &str = "firewalld";
const POLICY_DIRECTORY: &str = "/etc/firewalld/policies";
/// The exit status of [`COMMAND`] while the daemon is starting or stopping.
const NOT_RUNNING: i32 = 252;
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Firewalld {
    daemon: Option<u32>,
    /// What a daemon changes as it starts, as of the last search for one.
    searched_at: Option<(Option<u32>, Stamp)>,
    /// What was desired when this daemon's runtime config was last found right, and the rules that it then had.
    checked: Option<(DesiredRules, BTreeSet<Rule>)>,
}

impl Firewalld {
    pub fn recheck(&mut self) {
        self.checked = None;
    }

    /// Returns whether firewalld runs.
    pub fn ensure(&mut self, desired: &DesiredRules, log: Log) -> Result<bool> {
        let is_running = self.follow_daemon();
        if desired.is_empty() {
            self.checked = None;
            remove_policies(is_running, log)?;
            return Ok(is_running);
        }
        if !is_running {
            return Ok(false);
        }
        if let Some((checked, rules)) = &self.checked
            && checked == desired
            && !write_policies(rules, log)?
        {
            return Ok(true);
        }
        self.checked = None;
        let Some(runtime) = our_runtime()? else { return Ok(true) };
        let rules = runtime.rules_for(desired, &named_ports(&rules_in_kernel()?));
        write_policies(&rules, log)?;
        if runtime.loaded_policies() < POLICIES.len() {
            reload(&rules, log)?;
        } else {
            change_runtime(runtime.commands_for(&runtime.with_rules(&rules)), log)?;
        }
        self.checked = Some((desired.clone(), rules));
        Ok(true)
    }

    /// Searches the processes only after a sign that a daemon may have started.
    fn follow_daemon(&mut self) -> bool {
        if self.daemon.and_then(procfs::stat).is_some_and(|stat| stat.holder.name == DAEMON) {
            return true;
        }
        if !Path::new(POLICY_DIRECTORY).with_file_name("").is_dir() {
            return false;
        }
        let signs = Some((netlink::ruleset_generation(), stamp(Path::new("/run/firewalld"))));
        if self.daemon.is_some() || signs != self.searched_at {
            *self = Self { daemon: find_daemon(), searched_at: signs, checked: None };
        }
        self.daemon.is_some()
    }
}

pub(super) fn find_daemon() -> Option<u32> {
    binaries::find(COMMAND)?;
    facts::named(DAEMON).map(|process| process.pid).min()
}

fn file_of(policy: Policy) -> PathBuf {
    Path::new(POLICY_DIRECTORY).join(format!("{}.xml", policy.name))
}

pub(super) fn has_our_files() -> bool {
    POLICIES.into_iter().any(|policy| file_of(policy).exists())
}

/// Returns whether a file had to change.
fn write_policies(rules: &BTreeSet<Rule>, log: Log) -> Result<bool> {
    if !Path::new(POLICY_DIRECTORY).is_dir() {
        files::ensure_dir(Path::new(POLICY_DIRECTORY), 0o750)?;
    }
    let mut has_written = false;
    for policy in POLICIES {
        let path = file_of(policy);
        if files::ensure_file(&path, policy.file(rules).as_bytes(), 0o644)? == Change::Content {
            log(format!("wrote {}", path.display()));
            has_written = true;
        }
    }
    Ok(has_written)
}

/// The files are what shows that there is work left, so the ports are closed before they go.
fn remove_policies(is_running: bool, log: Log) -> Result<()> {
    if !has_our_files() {
        return Ok(());
    }
    let no_rules = BTreeSet::new();
    let runtime = if is_running { our_runtime()?.context("it is starting or stopping")? } else { Runtime::default() };
    change_runtime(runtime.commands_for(&runtime.with_rules(&no_rules)), log)?;
    for path in POLICIES.map(file_of) {
        // `--runtime-to-permanent` leaves the first.
        for file in [path.with_extension("xml.old"), files::temporary_beside(&path), path.clone()] {
            files::remove_file(&file)?;
        }
        log(format!("removed {}", path.display()));
    }
    if runtime.loaded_policies() > 0 {
        reload(&no_rules, log)?;
    }
    Ok(())
}

/// The policies without the zones. Absent while the daemon does not answer yet, or no longer.
fn our_runtime() -> Result<Option<Runtime>> {
    let list = || {
        let output = binaries::attempt(COMMAND, &["--list-all-policies"], "", LIST_TIMEOUT)?;
        if output.status.code() == Some(NOT_RUNNING) {
            return Ok(None);
        }
        output.success().map(|policies| Some(Runtime::parse("", &policies)))
    };
    list().with_context(|| format!("`{COMMAND} --list-all-policies` failed"))
}

fn rules_in_kernel() -> Result<String> {
    binaries::run("nft", &["--handle", "list", "table", "inet", "firewalld"])
        .or_else(|error| binaries::run("iptables-save", &[]).ok().filter(|saved| uses_iptables(saved)).ok_or(error))
}

fn whole_runtime() -> Result<Runtime> {
    let zones = binaries::run(COMMAND, &["--list-all-zones"])?;
    let mut runtime = Runtime::parse(&zones, &binaries::run(COMMAND, &["--list-all-policies"])?);
    for name in binaries::run(COMMAND, &["--get-ipsets"])?.split_whitespace() {
        // It fails for a set that firewalld could not create.
        let Ok(entries) = binaries::run(COMMAND, &["--ipset", name, "--get-entries"]) else { continue };
        if entries.trim().is_empty() {
            // Only the kernel knows the entries of a set with a timeout.
            let listing = binaries::run("nft", &["list", "set", "inet", "firewalld", name]).unwrap_or_default();
            runtime.add_ipset(name, set_elements(&listing));
        } else {
            runtime.add_ipset(name, entries.split_whitespace());
        }
    }
    Ok(runtime)
}

fn list_direct_rules() -> Result<Vec<String>> {
    let list = |kind: &str| binaries::run(COMMAND, &["--direct", &format!("--get-all-{kind}s")]);
    direct_rules::KINDS.into_iter().map(list).collect()
}

/// Runs every command, even after one has failed.
fn change_runtime(commands: Vec<Vec<String>>, log: Log) -> Result<()> {
    let mut outcome = Ok(());
    for command in commands {
        match binaries::run(COMMAND, &Vec::from_iter(command.iter().map(String::as_str))) {
            Ok(_) => log(format!("ran {COMMAND} {}", command.join(" "))),
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    outcome
}

/// Nothing else makes firewalld load or forget a policy. A reload also drops what the operator has set without
/// `--permanent`, and some versions flush iptables, so both are put back.
fn reload(rules: &BTreeSet<Rule>, log: Log) -> Result<()> {
    binaries::run(COMMAND, &["--check-config"]).context("its permanent config has a mistake, so it is not reloaded")?;
    let before = whole_runtime()?;
    let direct = list_direct_rules()?;
    let save = |iptables: &str| binaries::run(&format!("{iptables}-save"), &[]).unwrap_or_default();
    let saved = ["iptables", "ip6tables"].map(|iptables| (iptables, save(iptables)));
    binaries::run(COMMAND, &["--reload"])?;
    log("reloaded firewalld".into());

    // Direct rules are in iptables too, so they would be there twice if they came after its restore.
    let mut outcome =
        list_direct_rules().and_then(|present| change_runtime(direct_rules::commands_for(&present, &direct), log));
    for (iptables, saved) in saved {
        if has_flushed_iptables(&saved, &save(iptables)) {
            outcome = outcome.and(binaries::feed(&format!("{iptables}-restore"), &["-w"], &saved).map(drop));
        }
    }
    let restored = change_runtime(whole_runtime()?.commands_for(&before.with_rules(rules)), log);
    outcome.and(restored).context("cannot put back all that the reload has dropped")
}
