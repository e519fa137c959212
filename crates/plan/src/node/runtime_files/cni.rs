//! The results that containerd caches for the CNI plugins, and host-local's address leases.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{checkpoints::is_whole, is_sha256};
use crate::network::host_ports::CNI_NETWORK;

#[derive(Debug, Default)]
pub struct ObservedCni {
    /// The content of each of [our](is_ours) results, by its file's name.
    pub results: BTreeMap<String, Vec<u8>>,
    /// The content of each lease of the built-in network.
    pub leases: BTreeMap<IpAddr, String>,
    /// The IDs of the sandboxes and containers that run.
    pub running: BTreeSet<String>,
}

/// The results as they were when they were whole. Host ports and links are restored from them, so a running pod needs its own.
#[derive(Debug, Default)]
pub struct KnownResults(pub BTreeMap<String, Vec<u8>>);

impl KnownResults {
    /// Returns the names of those that a running sandbox has lost.
    pub fn update(&mut self, observed: &ObservedCni) -> Vec<String> {
        let runs = |name: &str| sandbox_of(name).is_some_and(|id| observed.running.contains(id));
        let mut whole = observed.results.clone();
        whole.retain(|_, content| is_whole(content));
        self.0.retain(|name, _| runs(name) && !whole.contains_key(name));
        let lost = self.0.keys().cloned().collect();
        self.0.append(&mut whole);
        lost
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    /// An older containerd can never stop that sandbox. With no result at all, it can.
    DamagedResult(String),
    LostResult(String),
    /// The next pod could get the address of one that runs.
    LostLease {
        address: IpAddr,
        content: String,
    },
    /// With its holder, so that the grace period begins anew for the next.
    LeakedLease(IpAddr, String),
}

impl Finding {
    /// How long it must last while containerd runs, which passes through each such state when a pod starts or ends.
    pub fn grace(&self) -> Duration {
        // The kubelet gives a sandbox four minutes to start, and until then it has neither a task nor a result.
        Duration::from_secs(if matches!(self, Self::LeakedLease(..)) { 330 } else { 4 })
    }
}

/// Every runtime on the host keeps its results in one directory, as `NETWORK-SANDBOX-INTERFACE`.
pub fn is_ours(result: &str, our_sandboxes: &BTreeSet<String>) -> bool {
    sandbox_of(result)
        .is_some_and(|id| our_sandboxes.contains(id) || result.starts_with(&format!("{CNI_NETWORK}-{id}-")))
}

fn sandbox_of(result: &str) -> Option<&str> {
    result.split('-').find(|part| is_sha256(part))
}

/// The sandbox that a lease is for.
pub fn holder(lease: &str) -> &str {
    lease.lines().next().unwrap_or_default().trim_matches('\0')
}

pub fn findings(observed: &ObservedCni) -> BTreeSet<Finding> {
    let mut found = BTreeSet::new();
    let mut in_use = BTreeSet::new();
    for (name, content) in &observed.results {
        if !is_whole(content) {
            found.insert(Finding::DamagedResult(name.clone()));
        }
        let cached: Value = serde_json::from_slice(content).unwrap_or_default();
        let id = text(&cached["containerId"]);
        if cached["networkName"] != CNI_NETWORK || !observed.running.contains(id) {
            continue;
        }
        for entry in list(&cached["result"]["ips"]) {
            let Some(Ok(address)) = text(&entry["address"]).split('/').next().map(str::parse) else { continue };
            in_use.insert(address);
            // A lease that names another sandbox is that one's.
            if observed.leases.get(&address).is_none_or(|lease| !is_sha256(holder(lease))) {
                found.insert(Finding::LostLease { address, content: format!("{id}\r\n{}", text(&cached["ifName"])) });
            }
        }
    }
    let with_results = BTreeSet::from_iter(observed.results.keys().filter_map(|name| sandbox_of(name)));
    for (address, lease) in &observed.leases {
        let id = holder(lease);
        // Any other holder is the agent's probe, or a container of another client.
        let is_a_pods = id.is_empty() || is_sha256(id);
        if is_a_pods && !(in_use.contains(address) || observed.running.contains(id) || with_results.contains(id)) {
            found.insert(Finding::LeakedLease(*address, id.into()));
        }
    }
    found
}

/// One run of a CNI plugin.
#[derive(Debug, PartialEq)]
pub struct PluginCall {
    pub plugin: String,
    /// Each as `NAME=VALUE`.
    pub variables: Vec<String>,
    pub config: Value,
}

/// The calls that undo an attachment, as the CNI specification has a runtime make them.
pub fn delete_calls(result: &[u8]) -> Option<Vec<PluginCall>> {
    let cached: Value = serde_json::from_slice(result).ok()?;
    let network: Value = serde_json::from_slice(&STANDARD.decode(cached["config"].as_str()?).ok()?).ok()?;
    let arguments = list(&cached["cniArgs"]).iter().map(|pair| format!("{}={}", text(&pair[0]), text(&pair[1])));
    let variables = vec![
        "CNI_COMMAND=DEL".into(),
        format!("CNI_CONTAINERID={}", text(&cached["containerId"])),
        format!("CNI_IFNAME={}", text(&cached["ifName"])),
        format!("CNI_ARGS={}", Vec::from_iter(arguments).join(";")),
        // The namespace is removed with all that is in it.
        "CNI_NETNS=".into(),
    ];
    let mut calls = Vec::new();
    for plugin in list(&network["plugins"]).iter().rev() {
        let mut runtime_config = cached["capabilityArgs"].as_object().cloned().unwrap_or_default();
        runtime_config.retain(|capability, _| plugin["capabilities"][capability] == true);
        let mut config = json!(plugin.as_object()?);
        config["name"] = network["name"].clone();
        config["cniVersion"] = network["cniVersion"].clone();
        config["prevResult"] = cached["result"].clone();
        config["runtimeConfig"] = runtime_config.into();
        let plugin = plugin["type"].as_str().filter(|name| !name.contains(['/', '=']))?.into();
        calls.push(PluginCall { plugin, variables: variables.clone(), config });
    }
    Some(calls)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(digit: &str) -> String {
        digit.repeat(64)
    }

    fn address(last: u8) -> IpAddr {
        [10, 244, 0, last].into()
    }

    fn result(id: &str, last: u8) -> (String, Vec<u8>) {
        let plugins = json!([{"type": "bridge"}, {"type": "portmap", "capabilities": {"portMappings": true}}]);
        let network = json!({"name": CNI_NETWORK, "cniVersion": "1.0.0", "plugins": plugins});
        let cached = json!({
            "containerId": id,
            "ifName": "eth0",
            "networkName": CNI_NETWORK,
            "config": STANDARD.encode(network.to_string()),
            "cniArgs": [["IgnoreUnknown", "1"], ["K8S_POD_NAME", "web"]],
            "capabilityArgs": {"portMappings": [{"HostPort": 80}], "dns": {}},
            "result": {"ips": [{"address": format!("{}/24", address(last))}]},
        });
        (format!("{CNI_NETWORK}-{id}-eth0"), cached.to_string().into())
    }

    #[test]
    fn another_runtimes_results_are_not_ours() {
        let sandboxes = [id("a")].into();
        assert!(is_ours(&format!("cni-loopback-{}-lo", id("a")), &sandboxes));
        assert!(is_ours(&format!("evenkeel-{}-eth0", id("b")), &sandboxes));
        assert!(!is_ours(&format!("cni-loopback-{}-lo", id("b")), &sandboxes));
        assert!(!is_ours(&format!("evenkeel-test-{}-eth0", id("b")), &sandboxes));
    }

    #[test]
    fn a_pod_that_runs_and_one_from_before_the_boot_need_nothing() {
        let observed = ObservedCni {
            results: [result(&id("a"), 2), result(&id("b"), 2), result(&id("c"), 3)].into(),
            leases: [(address(2), format!("{}\r\neth0", id("a"))), (address(9), "default-theirs\r\neth0".into())]
                .into(),
            running: [id("a")].into(),
        };
        assert_eq!(findings(&observed), [].into());
    }

    #[test]
    fn damaged_results_and_lost_or_leaked_leases_are_found() {
        let observed = ObservedCni {
            results: [result(&id("a"), 2), result(&id("b"), 3), ("empty".into(), Vec::new())].into(),
            leases: [(address(3), String::new()), (address(4), String::new()), (address(5), id("c"))].into(),
            running: [id("a"), id("b")].into(),
        };
        let lost = |last, digit| Finding::LostLease { address: address(last), content: id(digit) + "\r\neth0" };
        let leaked = |last, holder| Finding::LeakedLease(address(last), holder);
        assert!(leaked(4, String::new()).grace() > Duration::from_secs(300));
        let expected = [
            Finding::DamagedResult("empty".into()),
            lost(2, "a"),
            lost(3, "b"),
            leaked(4, String::new()),
            leaked(5, id("c")),
        ];
        assert_eq!(findings(&observed), expected.into());
    }

    #[test]
    fn a_result_is_remembered_while_its_sandbox_runs() {
        let (name, content) = result(&id("a"), 2);
        let mut known = KnownResults::default();
        let mut observed = ObservedCni { results: [(name.clone(), content.clone())].into(), ..ObservedCni::default() };
        assert!(known.update(&observed).is_empty());
        observed.running.insert(id("a"));
        observed.results.insert(name.clone(), Vec::new());
        assert_eq!(known.update(&observed), [name.as_str()]);
        assert_eq!(known.0[&name], content);
        assert!(known.update(&ObservedCni::default()).is_empty() && known.0.is_empty());
    }

    #[test]
    fn plugins_are_called_last_first_and_get_only_their_capabilities() {
        let calls = delete_calls(&result(&id("a"), 2).1).unwrap();
        assert_eq!(Vec::from_iter(calls.iter().map(|call| call.plugin.as_str())), ["portmap", "bridge"]);
        assert_eq!(calls[0].config["runtimeConfig"], json!({"portMappings": [{"HostPort": 80}]}));
        assert_eq!((&calls[1].config["runtimeConfig"], &calls[1].config["name"]), (&json!({}), &json!(CNI_NETWORK)));
        assert!(calls[0].variables.contains(&"CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAME=web".into()));
        assert_eq!(delete_calls(b""), None);
    }
}
