//! The scored checks of the CIS Kubernetes Benchmark 1.12, on a node with the defaults. docs/cis.md has the paths.

use std::collections::BTreeMap;

use evenkeel_api::layout::UNIT_FILE;
use evenkeel_config::Component::{self, *};
use serde_json::Value;

use crate::harness::{Node, STATE};

const PAGE: &str = include_str!("../../../../docs/cis.md");

/// What a flag's value must be.
#[derive(Clone, Copy, Debug)]
enum Rule {
    Set,
    Unset,
    Is(&'static str),
    IsOrUnset(&'static str),
    /// It is a list with this item.
    Has(&'static str),
    Lacks(&'static str),
    AtLeast(u32),
}
use Rule::*;

impl Rule {
    fn holds(self, value: Option<&str>) -> bool {
        let has = |item| value.is_some_and(|list| list.split(',').any(|found| found == item));
        match self {
            Set => value.is_some_and(|value| !value.is_empty()),
            Unset => value.is_none(),
            Is(wanted) => value == Some(wanted),
            IsOrUnset(wanted) => value.is_none_or(|value| value == wanted),
            Has(item) => has(item),
            Lacks(item) => !has(item),
            AtLeast(least) => value.is_some_and(|value| value.parse::<u32>().unwrap() >= least),
        }
    }
}

const FLAGS: &[(&str, Component, &str, Rule)] = &[
    ("1.2.2", KubeApiserver, "--token-auth-file", Unset),
    ("1.2.4", KubeApiserver, "--kubelet-client-certificate", Set),
    ("1.2.4", KubeApiserver, "--kubelet-client-key", Set),
    ("1.2.5", KubeApiserver, "--kubelet-certificate-authority", Set),
    ("1.2.6", KubeApiserver, "--authorization-mode", Lacks("AlwaysAllow")),
    ("1.2.7", KubeApiserver, "--authorization-mode", Has("Node")),
    ("1.2.8", KubeApiserver, "--authorization-mode", Has("RBAC")),
    ("1.2.10", KubeApiserver, "--enable-admission-plugins", Lacks("AlwaysAdmit")),
    ("1.2.12", KubeApiserver, "--disable-admission-plugins", Lacks("ServiceAccount")),
    ("1.2.13", KubeApiserver, "--disable-admission-plugins", Lacks("NamespaceLifecycle")),
    ("1.2.14", KubeApiserver, "--enable-admission-plugins", Has("NodeRestriction")),
    ("1.2.15", KubeApiserver, "--profiling", Is("false")),
    ("1.2.16", KubeApiserver, "--audit-log-path", Set),
    ("1.2.17", KubeApiserver, "--audit-log-maxage", AtLeast(30)),
    ("1.2.18", KubeApiserver, "--audit-log-maxbackup", AtLeast(10)),
    ("1.2.19", KubeApiserver, "--audit-log-maxsize", AtLeast(100)),
    ("1.2.21", KubeApiserver, "--service-account-lookup", IsOrUnset("true")),
    ("1.2.22", KubeApiserver, "--service-account-key-file", Set),
    ("1.2.23", KubeApiserver, "--etcd-certfile", Set),
    ("1.2.23", KubeApiserver, "--etcd-keyfile", Set),
    ("1.2.24", KubeApiserver, "--tls-cert-file", Set),
    ("1.2.24", KubeApiserver, "--tls-private-key-file", Set),
    ("1.2.25", KubeApiserver, "--client-ca-file", Set),
    ("1.2.26", KubeApiserver, "--etcd-cafile", Set),
    ("1.2.30", KubeApiserver, "--service-account-extend-token-expiration", Is("false")),
    ("1.3.2", KubeControllerManager, "--profiling", Is("false")),
    ("1.3.3", KubeControllerManager, "--use-service-account-credentials", Is("true")),
    ("1.3.4", KubeControllerManager, "--service-account-private-key-file", Set),
    ("1.3.5", KubeControllerManager, "--root-ca-file", Set),
    ("1.3.6", KubeControllerManager, "--feature-gates", Lacks("RotateKubeletServerCertificate=false")),
    ("1.3.7", KubeControllerManager, "--bind-address", Is("127.0.0.1")),
    ("1.4.1", KubeScheduler, "--profiling", Is("false")),
    ("1.4.2", KubeScheduler, "--bind-address", Is("127.0.0.1")),
    ("2.1", Etcd, "--cert-file", Set),
    ("2.1", Etcd, "--key-file", Set),
    ("2.2", Etcd, "--client-cert-auth", Is("true")),
    ("2.3", Etcd, "--auto-tls", IsOrUnset("false")),
    ("2.4", Etcd, "--peer-cert-file", Set),
    ("2.4", Etcd, "--peer-key-file", Set),
    ("2.5", Etcd, "--peer-client-cert-auth", Is("true")),
    ("2.6", Etcd, "--peer-auto-tls", IsOrUnset("false")),
    ("4.3.1", KubeProxy, "--metrics-bind-address", IsOrUnset("127.0.0.1:10249")),
];

/// The kubelet's settings, each as a flag and as a key of its config file. The flag wins.
const KUBELET: &[(&str, &str, &str, Rule)] = &[
    ("4.2.1", "--anonymous-auth", "/authentication/anonymous/enabled", Is("false")),
    ("4.2.2", "--authorization-mode", "/authorization/mode", Is("Webhook")),
    ("4.2.3", "--client-ca-file", "/authentication/x509/clientCAFile", Set),
    ("4.2.6", "--make-iptables-util-chains", "/makeIPTablesUtilChains", IsOrUnset("true")),
    ("4.2.10", "--rotate-certificates", "/rotateCertificates", IsOrUnset("true")),
];

/// The check of a file's mode, that of its owner, and its path in the state directory. There are no pod manifests, so
/// the first four look at what stands in for them.
const PRIVATE_FILES: &[(&str, &str, &str)] = &[
    ("1.1.1", "1.1.2", "node/node.json"),
    ("1.1.3", "1.1.4", "node/node.json"),
    ("1.1.5", "1.1.6", "config/kube-scheduler.json"),
    ("1.1.7", "1.1.8", "pki/etcd-server.key"),
    ("1.1.13", "1.1.14", "config/admin.kubeconfig"),
    ("1.1.15", "1.1.16", "config/kube-scheduler.kubeconfig"),
    ("1.1.17", "1.1.18", "config/kube-controller-manager.kubeconfig"),
    ("4.1.1", "4.1.2", UNIT_FILE),
    ("4.1.5", "4.1.6", "config/kubelet.kubeconfig"),
    ("4.1.9", "4.1.10", "config/kubelet.json"),
];

/// What was found for each check that fails, by the check's number.
fn failures(node: &Node) -> BTreeMap<&'static str, String> {
    let mut failures = BTreeMap::new();
    let mut check = |number, rule: Rule, subject: &str, value: Option<&str>| {
        if !rule.holds(value) {
            failures.insert(number, format!("{subject} is {value:?}, and the rule is {rule:?}"));
        }
    };
    let status = node.status();
    let flag = |component: Component, name: &str| {
        let line = node.host.read_to_string(format!("/proc/{}/cmdline", status.of(component).pid.unwrap())).unwrap();
        line.split('\0').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).map(String::from)
    };
    for &(number, component, name, rule) in FLAGS {
        check(number, rule, name, flag(component, name).as_deref());
    }
    let kubelet: Value = node.json(&format!("cat {}", flag(Kubelet, "--config").unwrap()));
    for &(number, name, key, rule) in KUBELET {
        let in_file = kubelet.pointer(key).map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
        check(number, rule, key, flag(Kubelet, name).or(in_file).as_deref());
    }

    let stat = |format: &str, path: &str| node.sh(&format!("cd {STATE}; stat -c {format} {path}"));
    for &(of_mode, of_owner, path) in PRIVATE_FILES {
        assert!(PAGE.contains(path), "docs/cis.md lacks {path}");
        check(of_mode, Is("600"), path, Some(&stat("%a", path)));
        check(of_owner, Is("root:root"), path, Some(&stat("%U:%G", path)));
    }
    let data = flag(Etcd, "--data-dir").unwrap();
    check("1.1.11", Is("700"), &data, Some(&stat("%a", &data)));
    check("1.1.12", Is("etcd:etcd"), &data, Some(&stat("%U:%G", &data)));
    let owners = node.sh(&format!("find {STATE}/pki -printf '%u:%g\\n' | sort -u"));
    check("1.1.19", Is("root:root"), "the owners in pki", Some(&owners));
    failures
}

pub fn the_scored_checks_pass_but_for_those_that_the_manual_explains(node: &Node) {
    let explained: Vec<_> = PAGE.lines().filter_map(|line| line.strip_prefix("### ")?.split(':').next()).collect();
    assert_eq!(explained, ["1.1.12", "1.2.30", "4.2.6"]);
    let failures = failures(node);
    assert!(failures.keys().eq(&explained), "{failures:#?}");

    let words = PAGE.split(|c: char| !c.is_ascii_alphanumeric() && !"/.-".contains(c));
    let mut paths: Vec<_> = words.filter(|word| word.starts_with(STATE) || *word == UNIT_FILE).collect();
    // kube-proxy gets a file only if the config has keys for it.
    paths.retain(|path| !path.ends_with("kube-proxy.json"));
    assert!(paths.len() > 10, "{paths:?}");
    node.sh(&format!("ls -d {}", paths.join(" ")));
}
