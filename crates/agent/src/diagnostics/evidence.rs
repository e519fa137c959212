//! This node's part of a support bundle. Only what is listed here is read, and all of it is redacted.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use anyhow::Result;
use evenkeel_api::{
    layout::{CNI_CONFIG, LOGS, Layout},
    node_state::NodeState,
    status::Status,
};
use evenkeel_host::{binaries, facts, logs};
use evenkeel_plan::diagnostics::redaction::Redactor;

use crate::{addons::content::ContentSecrets, node::stored};

/// Each text by the name of its file.
pub type Evidence = BTreeMap<String, String>;

const BYTES_PER_LOG: u64 = 1 << 20;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const COMMANDS: [(&str, &str); 8] = [
    ("network/addresses", "ip -details -statistics address"),
    ("network/routes", "ip route show table all"),
    ("network/neighbours", "ip neighbour"),
    ("network/forwarding", "bridge fdb"),
    ("network/sockets", "ss --listening --tcp --udp --numeric --processes"),
    ("network/nftables", "nft list ruleset"),
    ("host/disks", "df --local --human-readable"),
    ("host/kernel", "uname -a"),
];
const FILES: [(&str, &str); 6] = [
    ("network/resolv.conf", "/etc/resolv.conf"),
    ("network/cni.json", CNI_CONFIG),
    ("host/os-release", "/etc/os-release"),
    ("host/memory", "/proc/meminfo"),
    ("host/load", "/proc/loadavg"),
    ("host/mounts", "/proc/self/mounts"),
];
/// This rendered file holds only keys.
const LEFT_OUT: &str = "encryption.json";

pub fn redactor(layout: &Layout, node: &NodeState) -> Result<Redactor> {
    let known = Redactor::known_to(node, stored::secrets(layout)?.as_ref());
    Ok(Redactor::knowing(&[known, ContentSecrets::default().of(layout, node)].concat())?)
}

pub fn evidence(layout: &Layout, node: &NodeState, status: Option<&Status>) -> Result<Evidence> {
    let mut found = Evidence::new();
    let mut add = |name: &str, text: Result<String>| {
        found.insert(name.into(), text.unwrap_or_else(|error| format!("(not available: {error:#})\n")));
    };
    add("status.json", Ok(serde_json::to_string_pretty(&status)?));
    add("dates.json", super::dates(layout, node).and_then(|dates| Ok(serde_json::to_string_pretty(&dates)?)));
    add("config.yaml", node.generations.desired.config.show().map_err(Into::into));
    for (name, command) in COMMANDS {
        let words: Vec<_> = command.split(' ').collect();
        add(name, binaries::attempt(words[0], &words[1..], "", COMMAND_TIMEOUT).and_then(|output| output.success()));
    }
    for (name, path) in FILES {
        add(name, fs::read_to_string(path).map_err(Into::into));
    }
    // Not the directories inside: those have the audit log, the static pods and the registries' logins.
    for name in files_in(&layout.rendered()).filter(|name| name != LEFT_OUT) {
        add(&format!("rendered/{name}"), fs::read_to_string(layout.rendered().join(name)).map_err(Into::into));
    }
    for name in files_in(LOGS.as_ref()).filter(|name| name.ends_with(".log")) {
        add(&format!("logs/{name}"), end_of(&Path::new(LOGS).join(name)));
    }
    let redactor = redactor(layout, node)?;
    Ok(found.into_iter().map(|(name, text)| (name, redactor.clean(&text))).collect())
}

fn files_in(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let names = facts::names_in(directory);
    let directory = directory.to_owned();
    names.into_iter().filter(move |name| !name.starts_with('.') && directory.join(name).is_file())
}

/// A cut first line is dropped: it could hold the rest of a secret, which redaction would not recognise.
fn end_of(log: &Path) -> Result<String> {
    let newest = logs::tail(log, 0, BYTES_PER_LOG)?;
    let room = BYTES_PER_LOG.saturating_sub(newest.len() as u64);
    let text = logs::tail(&logs::rotated(log, 1), 0, room).unwrap_or_default() + &newest;
    let is_cut = text.len() as u64 >= BYTES_PER_LOG;
    Ok(if is_cut { text.split_once('\n').unwrap_or_default().1.into() } else { text })
}
