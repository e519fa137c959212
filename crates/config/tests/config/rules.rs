//! Configs of the right shape that cannot work.

use crate::{config, load, refused};

#[test]
fn ranges() {
    refused(&[
        ("network: {podCIDRs: []}", "the list is empty"),
        ("network: {nodeCIDRMaskSizes: []}", "the list is empty"),
        ("network: {allowedSourceRanges: [192.0.2.7/3]}", "or 192.0.2.7/32 for one address"),
        (
            "etcd: {allowedSourceRanges: ['2001:db8::7/64']}",
            "etcd.allowedSourceRanges: 2001:db8::7/64 is not the start",
        ),
        ("network: {podCIDRs: [10.1.2.3/16]}", "did you mean 10.1.0.0/16?"),
        ("network: {podCIDRs: [127.0.0.0/16]}", "loopback"),
        ("network: {podCIDRs: [10.100.0.0/16]}", "c.yaml:1: network.podCIDRs: the pod range"),
        ("network: {serviceCIDRs: [10.96.0.0/29]}", "too small"),
        ("network: {serviceCIDRs: [10.96.0.0/11]}", "too large"),
        ("network: {podCIDRs: [10.0.0.0/25]}", "c.yaml:1: network.nodeCIDRMaskSizes: a node's /24 does not fit"),
        ("network: {nodeCIDRMaskSizes: [33]}", "no room"),
        ("network: {podCIDRs: [11.0.0.0/8], nodeCIDRMaskSizes: [25]}", "use at most 24"),
        ("network: {clusterDomain: cluster.local.}", "not a domain"),
        ("kind: Node\naddress: 10.96.0.7", "is inside network.serviceCIDRs"),
    ]);
    config("network: {podCIDRs: [11.0.0.0/8], serviceCIDRs: [10.96.0.0/28]}");
}

#[test]
fn a_value_that_cannot_be_read_causes_no_second_report() {
    refused(&[
        ("network: {podCIDRs: [nonsense], serviceCIDRs: [10.244.0.0/16]}", "not an address range"),
        ("assets: {programs: {runc: {url: 'https://a/b', sha256: abc}}}", "not a SHA-256"),
        ("registries: {a: {username: u, passwordFile: missing}}", "cannot use `missing`"),
    ]);
}

#[test]
fn cluster_settings() {
    refused(&[
        ("name: my cluster", "not a cluster name"),
        ("kubernetes: {version: 1.31.9}", "not supported"),
        ("api: {extraNames: ['https://a']}", "no scheme or port"),
        ("api: {extraNames: [10.0.0.256]}", "not a DNS name or an address"),
        ("certificates: {lifetime: 59s}", "from 1m to 87600h"),
        ("certificates: {lifetime: 11y}", "from 1m to 87600h"),
        ("certificates: {lifetime: 365}", "give a number and a unit"),
    ]);
}

#[test]
fn etcd() {
    let datastore = |keys: &str| format!("etcd: {{datastores: {{a: {{clientPort: 1, peerPort: 2, {keys}}}}}}}");
    let two = |keys: &str| format!("etcd: {{datastores: {{a: &a {{clientPort: 1, peerPort: 2, {keys}}}, b: *a}}}}");
    refused(&[
        ("etcd: {auxiliariesUntil: 1}", "from 2 to 7"),
        ("components: {etcd-a: {}}", "components.etcd-a: unknown key"),
        ("etcd: {repair: {checkEvery: 1ms}}", "give 100ms to 1h"),
        ("etcd: {repair: {failedChecks: 0}}", "at least 1"),
        ("etcd: {repair: {keepSetAside: 0}}", "always kept"),
        ("etcd: {datastores: {a: {clientPort: 1}}}", "`peerPort` is missing"),
        ("etcd: {datastores: {a: {clientPort: 0, peerPort: 1}}}", "0 is not a port"),
        ("etcd: {datastores: {a: {clientPort: 1, peerPort: 1}}}", "the client port too"),
        ("etcd: {datastores: {../a: {clientPort: 1, peerPort: 2}}}", "cannot name a datastore"),
        (&datastore("args: {a=b: 1}"), "etcd.datastores.a.args.--a=b: this is not a flag's name"),
        (&datastore("service: {address: 10.0.0.11}"), "not an address for a Service in 10.96.0.0/12"),
        (&datastore("service: {address: 'fd00::1'}"), "not an address for a Service"),
        (&datastore("service: {address: 10.96.0.10}"), "cluster DNS"),
        (&datastore("service: {address: 10.96.0.11}, kubernetesEvents: true"), "a datastore of their own"),
        (&two("service: {address: 10.96.0.11}"), "b.service.address: 10.96.0.11 belongs to the datastore `a`"),
        (&two("kubernetesEvents: true"), "`a` holds the events too"),
    ]);
}

#[test]
fn what_works_but_may_surprise_is_a_warning() {
    for (text, words) in [
        ("certificates: {lifetime: 1m}", "c.yaml:1: certificates.lifetime: certificates last only 1m"),
        ("etcd: {auxiliariesUntil: 2}", "the loss of neither"),
        ("kubernetes: {version: 1.99.0}", "untested"),
        ("registries: {a: {username: u, password: p, plainHttp: true}}", "unencrypted"),
        ("kind: Node\npaths: {state: /tmp/state}", "may clean"),
    ] {
        let warnings = load(text).unwrap().warnings;
        assert!(matches!(&warnings[..], [one] if one.to_string().contains(words)), "{text}: {warnings:?}");
    }
}

#[test]
fn components() {
    refused(&[
        ("components: {kubelet: {args: {max-pods=1: 1}}}", "write `--max-pods: VALUE`"),
        ("components: {kubelet: {args: {--v=2: true}}}", "write `--v: VALUE`"),
        ("components: {kubelet: {args: {--v: \"1\\n\"}}}", "line break"),
        ("components: {kubelet: {env: {A=B: c}}}", "not a variable's name"),
        ("components: {etcd: {config: {--name: a}}}", "without the two dashes"),
        ("components: {etcd: {config: {name: a}, args: {--name: b}}}", "in `args` too"),
        ("components: {kube-apiserver: {config: {auditPolicies: {}}}}", "auditPolicy, admission"),
        ("components: {kube-apiserver: {config: {auditPolicy: /etc/policy.yaml}}}", "not its name"),
        ("components: {kube-proxy: {config: {mode: nftables}, args: {--proxy-mode: iptables}}}", "ignores this flag"),
        (
            "components: {kube-proxy: {args: {--masquerade-all: true}}}\n---\n\
             kind: Node\ncomponents: {kube-proxy: {config: {mode: nftables}}}",
            "c.yaml:1: components.kube-proxy.args.--masquerade-all",
        ),
    ]);
    config("components: {kube-proxy: {config: {mode: nftables}, args: {--v: 2, --logging-format: json}}}");
}

#[test]
fn nodes() {
    refused(&[
        ("kind: Node\nname: a\n---\nkind: Node\nname: a", "c.yaml:5: nodes.1.name: there is already a Node"),
        ("kind: Node\nname: a\n---\nkind: Node", "c.yaml:4: nodes.1: this Node has no `name`"),
        ("{kind: Node, name: a, address: 192.0.2.1}\n---\n{kind: Node, name: b, address: 192.0.2.1}", "another Node's"),
        ("kind: Node\naddress: 127.0.0.1", "loopback"),
        ("kind: Node\ninterface: eth 0", "not an interface name"),
        ("kind: Node\nlabels: {a/b/c: d}", "not a label's key"),
        ("kind: Node\nlabels: {a: b c}", "not a label's value"),
        ("kind: Node\ntaints: [{key: a, effect: noschedule}]", "did you mean `NoSchedule`?"),
        ("kind: Node\ntaints: [{key: a, effect: NoExecute}, {key: a, value: b, effect: NoExecute}]", "same key"),
    ]);
}

#[test]
fn directories_must_be_ours_alone() {
    let node = |paths: &str| format!("kind: Node\npaths: {{{paths}}}");
    for directory in
        ["/", "/var", "/var/lib/", "//usr/./local", "/etc/k", "/run/k", "/home/me", "/mnt", "/var/lib/kubelet/x"]
    {
        refused(&[(&node(&format!("state: {directory}")), "system"), (&node(&format!("etcd: {directory}")), "system")]);
    }
    refused(&[
        (&node("state: data"), "not an absolute path"),
        (&node("state: /srv/../etc"), "not an absolute path"),
        (&node("state: /srv/my state"), "holds ' '"),
        (&node("state: /var/lib/evenkeel/state"), "cannot be inside"),
        (&node("state: /data, etcd: /data"), "nested"),
        (&node("state: /data/state, etcd: /data"), "nested"),
        (&node("state: /data, etcd: /data/pki"), "nested"),
        (&node("etcd: /var/lib/evenkeel"), "nested"),
    ]);
    for paths in ["state: /data, etcd: /data/etcd", "state: /var/lib/evenkeel", "etcd: /var/lib/etcd", "state: /opt/k"]
    {
        config(node(paths));
    }
}

#[test]
fn sources() {
    refused(&[
        ("assets: {mirror: 'ftp://a/'}", "not an HTTP URL"),
        (&format!("assets: {{programs: {{etcd: {{version: 3.6, sha256: '{:064}'}}}}}}", 0), "3.6 stands for several"),
        ("assets: {programs: {cni-plugins: {url: 'https://a/b'}}}", "assets.programs.cni-plugins: `url` needs"),
        ("registries: {'https://a': {}}", "no scheme or path"),
        ("registries: {../a: {}}", "not a registry's host"),
        ("registries: {a: {mirrors: ['b:5000']}}", "not an HTTP URL"),
        ("registries: {a: {mirrors: ['https://u:p@b']}}", "cannot hold credentials"),
        ("registries: {a: {username: u}}", "`username` needs `password`"),
        ("registries: {a: {keyFile: key.pem}}", "`key` needs `certificate`"),
        ("registries: {a: {username: u, password: p, passwordFile: password}}", "`password` is given too"),
        ("registries: {a: {username: u, passwordFile: empty}}", "it is empty"),
        ("registries: {a: {ca: /etc/ca.pem}}", "name its file in `caFile`"),
        ("registries: {a: {caFile: ca.pem, plainHttp: true}}", "no use without TLS"),
    ]);
}

#[test]
fn a_crictl_of_the_operator_s_own_is_still_a_tool() {
    let own = format!("{{url: 'https://files.test/crictl', sha256: '{}'}}", "1".repeat(64));
    let is_valid = |name: &str, tool: &str| {
        evenkeel_config::load("", format!("tools: {{install: {{{name}: {tool}}}}}").as_bytes(), &|_| Ok(Vec::new()))
            .is_ok()
    };
    assert_eq!([is_valid("crictl", "{}"), is_valid("crictl", &own), is_valid("ctr", &own)], [true, true, false]);
}
