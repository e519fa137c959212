//! The lab itself. These tests need root, and the one that forms a cluster needs the bundle.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod commands;
mod faults;
mod hosts;

use std::{
    fs,
    path::PathBuf,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use evenkeel_lab::{Host, Lab, Spec};

const EVENKEEL: &str = env!("CARGO_BIN_EXE_evenkeel");

fn boot(spec: Spec) -> (Lab, Host) {
    let lab = Lab::temporary(EVENKEEL.as_ref(), &spec).unwrap();
    let first = lab.host(1).unwrap();
    (lab, first)
}

#[track_caller]
fn sh(host: &Host, script: &str) -> String {
    host.sh(script).unwrap().success().unwrap().trim().into()
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "never happened: {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// The cgroups of the machine whose names start with this.
fn cgroups_named(prefix: &str) -> Vec<String> {
    let found = Command::new("find").args(["/sys/fs/cgroup", "-type", "d", "-name", &format!("{prefix}*")]).output();
    String::from_utf8(found.unwrap().stdout).unwrap().lines().map(String::from).collect()
}

/// The processes of the machine that have this text in their arguments.
fn processes_with(text: &str) -> Vec<PathBuf> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let has_it = |process: &PathBuf| fs::read_to_string(process.join("cmdline")).is_ok_and(|args| args.contains(text));
    processes.filter(has_it).collect()
}
