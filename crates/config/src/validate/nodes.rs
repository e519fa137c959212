//! The `Node` documents.

use std::net::{IpAddr, Ipv4Addr};

use super::{
    names,
    network::{RESERVED, ValidRanges},
    paths,
};
use crate::{IpFamily, Network, Node, NodeRole, report::Report};

/// `network` is absent if the cluster's families are not known.
pub fn check(nodes: &[Node], ranges: &ValidRanges, network: Option<&Network>, report: &mut Report) {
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
        for (key, address) in [("address", node.address), ("secondaryAddress", node.secondary_address)] {
            let Some(address) = address else { continue };
            let taken = earlier.iter().any(|other| other.addresses().contains(&address));
            if let Some(problem) = address_problem(address, ranges).or(taken.then(|| "is another Node's too".into())) {
                let hint = format!("give the {} address at which other hosts reach this one", IpFamily::of(address));
                report.refuse(&format!("{at}.{key}"), format!("{address} {problem}"), hint);
            }
        }
        families(node, network, &at, report);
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

fn families(node: &Node, network: Option<&Network>, at: &str, report: &mut Report) {
    let Some(primary) = network.map(Network::primary_family).or(node.address.map(IpFamily::of)) else { return };
    let other = primary.other();
    let is_single_stack = network.is_some_and(|network| network.secondary_family().is_none());
    if let Some(address) = node.address.filter(|address| IpFamily::of(*address) != primary) {
        let hint = if is_single_stack {
            format!("give an {primary} address, or give the cluster {other} ranges")
        } else {
            format!("give an {primary} address here, and this one as `secondaryAddress`")
        };
        let message = format!("{address} is {other}, but the first range of network.podCIDRs is {primary}");
        return report.refuse(&format!("{at}.address"), message, hint);
    }
    let Some(address) = node.secondary_address else { return };
    let path = format!("{at}.secondaryAddress");
    if is_single_stack {
        let hint = format!("remove it, or add an {other} range to network.podCIDRs");
        report.refuse(&path, format!("the cluster has only {primary}"), hint);
    } else if IpFamily::of(address) == primary {
        report.refuse(&path, format!("{address} is {primary}, as `address` is"), format!("give an {other} address"));
    }
}

fn address_problem(address: IpAddr, ranges: &ValidRanges) -> Option<String> {
    if let Some((_, name)) = RESERVED.iter().find(|(range, _)| range.contains(&address)) {
        return Some(format!("is one of the {name} addresses"));
    }
    if address == Ipv4Addr::BROADCAST {
        return Some("is the broadcast address".into());
    }
    ranges.holding(address).map(|(range, path)| format!("is inside {path}, {range}"))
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
