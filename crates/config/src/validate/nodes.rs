//! The `Node` documents.

use std::net::IpAddr;

use ipnet::Ipv4Net;

use super::{names, network::RESERVED, paths};
use crate::{Node, NodeRole, report::Report};

pub fn check(nodes: &[Node], ranges: &[(Ipv4Net, &str)], report: &mut Report) {
    for (index, node) in nodes.iter().enumerate() {
        let at = format!("nodes.{index}");
        let earlier = &nodes[..index];
        let path = format!("{at}.name");
        match &node.name {
            // The kubelet puts the name in a label, which is shorter than a DNS name.
            Some(name) if !names::is_dns_name(name) || name.len() > 63 => {
                let hint = "use at most 63 lower-case letters, digits, `-` and `.`, with a letter or digit at each end";
                report.refuse(&path, names::is_not(name, "a node name"), hint);
            }
            Some(name) if earlier.iter().any(|other| other.name == node.name) => {
                report.refuse(&path, format!("there is already a Node named `{name}`"), "join the two documents");
            }
            None if nodes.len() > 1 && !report.has_refused(&path) => {
                report.refuse(&at, "this Node has no `name`", "with several Node documents, each needs one");
            }
            _ => {}
        }
        if let Some(address) = node.address {
            let taken = earlier.iter().any(|other| other.address == node.address);
            if let Some(problem) = address_problem(address, ranges).or(taken.then(|| "is another Node's too".into())) {
                let hint = "give the IPv4 address at which other hosts reach this one";
                report.refuse(&format!("{at}.address"), format!("{address} {problem}"), hint);
            }
        }
        for (key, name) in [("interface", &node.interface), ("overlayInterface", &node.overlay_interface)] {
            if let Some(name) = name.as_ref().filter(|name| !is_interface_name(name)) {
                let message = names::is_not(name, "an interface name");
                report.refuse(&format!("{at}.{key}"), message, "`ip -brief address` lists them");
            }
        }
        if let Some(destination) = node.ssh.as_ref().filter(|text| !is_ssh_destination(text)) {
            let hint = "write HOST, USER@HOST or ssh://USER@HOST:PORT; options belong in your ssh config";
            report.refuse(&format!("{at}.ssh"), names::is_not(destination, "a destination for ssh"), hint);
        }
        labels_and_taints(node, &at, report);
        paths::check(&node.paths, &format!("{at}.paths"), report);
    }
    let controllers: Vec<_> = (0..nodes.len()).filter(|at| nodes[*at].role == Some(NodeRole::Controller)).collect();
    if let Some(last) = controllers.last()
        && controllers.len().is_multiple_of(2)
    {
        let count = controllers.len();
        let message = format!("{count} controllers, an even number, survive no more failures than {}", count - 1);
        report.warn(&format!("nodes.{last}.role"), message, "add one, or make one a worker");
    }
}

/// ssh would take a leading dash for an option, and can put the rest into a ProxyCommand.
fn is_ssh_destination(text: &str) -> bool {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-@:/[]".contains(c));
    is_plain && text.trim_start_matches("ssh://").split('@').all(|part| !part.is_empty() && !part.starts_with('-'))
}

fn address_problem(address: IpAddr, ranges: &[(Ipv4Net, &str)]) -> Option<String> {
    let IpAddr::V4(address) = address else { return Some("is IPv6, which this version does not support".into()) };
    if let Some((_, name)) = RESERVED.iter().find(|(range, _)| range.contains(&address)) {
        return Some(format!("is one of the {name} addresses"));
    }
    if address.is_broadcast() {
        return Some("is the broadcast address".into());
    }
    ranges.iter().find(|(range, _)| range.contains(&address)).map(|(range, path)| format!("is inside {path}, {range}"))
}

fn is_interface_name(name: &str) -> bool {
    (1..=15).contains(&name.len()) && name.chars().all(|c| c.is_ascii_graphic() && c != '/' && c != ':')
}

fn labels_and_taints(node: &Node, at: &str, report: &mut Report) {
    for (key, value) in &node.labels {
        key_and_value("label", key, value, &format!("{at}.labels.{key}"), report);
    }
    for (index, taint) in node.taints.iter().enumerate() {
        let path = format!("{at}.taints.{index}");
        key_and_value("taint", &taint.key, taint.value.as_deref().unwrap_or_default(), &path, report);
        if node.taints[..index].iter().any(|other| (&other.key, other.effect) == (&taint.key, taint.effect)) {
            report.refuse(&path, "an earlier taint has the same key and effect", "keep one of the two");
        }
    }
}

fn key_and_value(what: &str, key: &str, value: &str, path: &str, report: &mut Report) {
    if !names::is_label_key(key) {
        report.refuse(path, names::is_not(key, &format!("a {what}'s key")), names::KEY_RULE);
    }
    if !names::is_label_value(value) {
        report.refuse(path, names::is_not(value, &format!("a {what}'s value")), names::LABEL_RULE);
    }
}
