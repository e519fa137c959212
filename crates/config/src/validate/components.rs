//! Flags, config and environment of the components. Whether a component knows a flag is for it to say when it starts.

use std::collections::BTreeMap;

use serde_json::Value;

use super::names;
use crate::{Component, Components, Config, Network, Overrides, Provider, report::Report};

/// The keys of the API server's `config` that become files and not flags.
const API_SERVER_FILES: [&str; 4] = ["auditPolicy", "admission", "authentication", "tracing"];

pub fn check(config: &Config, report: &mut Report) {
    let cluster = ("components".to_owned(), &config.cluster.components);
    let nodes =
        config.nodes.iter().enumerate().map(|(index, node)| (format!("nodes.{index}.components"), &node.components));
    kube_proxy_off(&config.cluster.network, report);
    each(&cluster, report);
    kube_proxy(&[&cluster], report);
    for node in nodes {
        each(&node, report);
        kube_proxy(&[&cluster, &node], report);
    }
}

/// The components of one document, with their path.
type Layer<'a> = (String, &'a Components);

fn each((at, components): &Layer, report: &mut Report) {
    for (component, overrides) in *components {
        let at = format!("{at}.{component}");
        args(overrides, &at, report);
        env(overrides, &at, report);
        if matches!(
            component,
            Component::Balancer | Component::Etcd | Component::KubeApiserver | Component::KubeControllerManager
        ) {
            config_as_flags(*component, overrides, &at, report);
        }
    }
}

fn is_flag_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn one_line(value: &str, path: &str, report: &mut Report) {
    if value.contains(['\n', '\r']) {
        report.refuse(path, "the value holds a line break", "write it on one line, or start a folded block with `>-`");
    }
}

pub fn args(overrides: &Overrides, at: &str, report: &mut Report) {
    for (flag, values) in &overrides.args {
        let path = format!("{at}.args.{flag}");
        if !flag.strip_prefix("--").is_some_and(is_flag_name) {
            let bare = flag.trim_start_matches(['-', '–', '—']);
            let name = bare.split(['=', ' ', ':']).next().filter(|name| is_flag_name(name)).unwrap_or("flag");
            report.refuse(&path, "this is not a flag's name", format!("write `--{name}: VALUE`"));
        }
        for value in &values.0 {
            one_line(value, &path, report);
        }
    }
}

pub fn env(overrides: &Overrides, at: &str, report: &mut Report) {
    for (name, value) in &overrides.env {
        let path = format!("{at}.env.{name}");
        if !names::is_variable_name(name) {
            report.refuse(&path, names::is_not(name, "a variable's name"), names::VARIABLE_RULE);
        }
        one_line(value, &path, report);
    }
}

fn config_as_flags(component: Component, overrides: &Overrides, at: &str, report: &mut Report) {
    for (key, value) in &overrides.config {
        let path = format!("{at}.config.{key}");
        let files: &[&str] = if component == Component::KubeApiserver { &API_SERVER_FILES } else { &[] };
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if files.contains(&key.as_str()) {
            if !value.is_object() && !value.is_null() {
                report.refuse(&path, "expected a map", "write the file's content here, not its name");
            }
        } else if !is_flag_name(key) || key.contains(char::is_uppercase) {
            let mut hint = format!("the keys of {component}'s config are its flags without the two dashes");
            if !files.is_empty() {
                hint = format!("{hint}, and {}", files.join(", "));
            }
            report.refuse(&path, "this is not a flag's name", hint);
        } else if overrides.args.contains_key(&format!("--{key}")) {
            report.refuse(&path, format!("`--{key}` is in `args` too"), "keep one of the two");
        } else if values.iter().any(|value| value.is_object() || value.is_array()) {
            report.refuse(
                &path,
                "a flag takes a value or a list of values",
                "write pairs as text, as in A=true,B=false",
            );
        } else {
            for value in values.iter().filter_map(Value::as_str) {
                one_line(value, &path, report);
            }
        }
    }
}

fn kube_proxy_off(network: &Network, report: &mut Report) {
    if !network.runs_kube_proxy() && network.provider != Provider::None {
        report.refuse(
            "network.kubeProxy",
            "the built-in pod network needs kube-proxy, or no Service would answer",
            "remove this key; or set `provider: none`, and bring a CNI that replaces kube-proxy",
        );
    }
}

/// With a config file, kube-proxy silently ignores most of its flags.
fn kube_proxy(layers: &[&Layer], report: &mut Report) {
    let layers: Vec<_> =
        layers.iter().filter_map(|(at, components)| Some((at, components.get(&Component::KubeProxy)?))).collect();
    if layers.iter().all(|(_, overrides)| overrides.config.is_empty()) {
        return;
    }
    let args: BTreeMap<_, _> = layers
        .iter()
        .flat_map(|(at, overrides)| overrides.args.iter().map(move |(flag, arg)| (flag, (at, arg))))
        .collect();
    for (flag, (at, arg)) in args {
        let path = format!("{at}.kube-proxy.args.{flag}");
        let logging = ["--v", "--vmodule", "--logging-format", "--log-flush-frequency"].contains(&flag.as_str());
        if !logging && !arg.0.is_empty() && !report.has_refused(&path) {
            let hint = "move the setting into `config`, as a field of KubeProxyConfiguration";
            report.refuse(&path, "kube-proxy ignores this flag when it has a `config`", hint);
        }
    }
}
