//! Add-ons: Helm charts and manifests.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use crate::{Cluster, Packed, Sha256, Span, schema};

pub const COREDNS: &str = "coredns";
pub const LOCAL_STORAGE: &str = "local-storage";
/// These are on unless the config turns them off.
pub const BUILT_IN_ADDONS: [&str; 2] = [COREDNS, LOCAL_STORAGE];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = schema::add_addon_keys)]
pub struct Addon {
    /// Set it to `false` to uninstall the add-on, just as if it were removed from the config.
    pub enabled: bool,
    /// A chart's name in `repository`, an oci:// reference, or the URL of its archive.
    pub chart: Option<String>,
    /// The URL of the Helm repository that has `chart`.
    pub repository: Option<Url>,
    /// The chart's exact version, such as 1.2.3.
    #[schemars(with = "Option<schema::Text>")]
    pub version: Option<String>,
    /// The packed content of `chartFrom` or `chartFiles`, or its digest in the asset store. evenkeel fills this in.
    pub packed_chart: Option<Packed>,
    /// Kubernetes objects, as YAML.
    pub manifests: Option<String>,
    /// The URL of a file or archive of manifests. It needs `sha256`.
    #[serde(rename = "manifestsURL", skip_serializing_if = "Option::is_none")]
    pub manifests_url: Option<Url>,
    /// The digest of the file at `manifestsURL`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Sha256>,
    /// The packed content of `manifestsFrom` or `manifestsURL`, or its digest in the asset store. evenkeel fills this in.
    pub packed_manifests: Option<Packed>,
    /// The namespace of the release, and of objects that name none. It is created if it is missing. Default: `default`.
    pub namespace: Option<String>,
    /// The chart's Helm values.
    pub values: Map<String, Value>,
    /// The add-ons that must be ready before this one is installed or upgraded.
    pub depends_on: BTreeSet<String>,
    /// How long the add-on may take to become ready.
    pub timeout: Span,
    /// Kinds that may be pruned although they hold data or other objects. Such kinds are kept unless they are listed
    /// here.
    pub prune: BTreeSet<ProtectedKind>,
    /// Restore the add-on's objects when someone changes or deletes them.
    pub repair: bool,
    /// Marks the add-on as the CNI: `up` then waits for the pod network, and `--vanilla` keeps the add-on.
    pub provides_network: bool,
}

impl Default for Addon {
    fn default() -> Self {
        Self {
            enabled: true,
            chart: None,
            repository: None,
            version: None,
            packed_chart: None,
            manifests: None,
            manifests_url: None,
            sha256: None,
            packed_manifests: None,
            namespace: None,
            values: Map::new(),
            depends_on: BTreeSet::new(),
            timeout: Span(Duration::from_mins(3)),
            prune: BTreeSet::new(),
            repair: true,
            provides_network: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum ProtectedKind {
    Namespace,
    CustomResourceDefinition,
    PersistentVolumeClaim,
    PersistentVolume,
}

impl Addon {
    pub fn has_manifests(&self) -> bool {
        self.manifests.is_some() || self.manifests_url.is_some() || self.packed_manifests.is_some()
    }
}

/// The add-on itself, and all that it depends on, directly or not.
pub fn needs<'a>(all: &'a BTreeMap<String, Addon>, name: &'a str) -> BTreeSet<&'a str> {
    let mut reached = BTreeSet::new();
    let mut next = vec![name];
    while let Some(name) = next.pop() {
        if reached.insert(name) {
            next.extend(all.get(name).into_iter().flat_map(|addon| &addon.depends_on).map(String::as_str));
        }
    }
    reached
}

impl Cluster {
    /// Includes the built-in add-ons, and those that are disabled.
    pub fn all_addons(&self) -> BTreeMap<String, Addon> {
        BUILT_IN_ADDONS.map(|name| (name.into(), Addon::default())).into_iter().chain(self.addons.clone()).collect()
    }

    pub fn has_addon(&self, name: &str) -> bool {
        self.addons.get(name).map_or(BUILT_IN_ADDONS.contains(&name), |addon| addon.enabled)
    }

    pub fn has_network_addon(&self) -> bool {
        self.addons.values().any(|addon| addon.enabled && addon.provides_network)
    }

    /// Turns off all add-ons but the network, DNS, those that the `running` cluster has, and what these need.
    pub fn make_vanilla(&mut self, running: Option<&Self>) {
        let all = self.all_addons();
        let stays = |(name, addon): &(&String, &Addon)| {
            *name == COREDNS || addon.provides_network || running.is_some_and(|running| running.has_addon(name))
        };
        let kept: BTreeSet<_> = all.iter().filter(stays).flat_map(|(name, _)| needs(&all, name)).collect();
        for (name, addon) in all.iter().filter(|(name, _)| !kept.contains(name.as_str())) {
            self.addons.insert(name.clone(), Addon { enabled: false, ..addon.clone() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vanilla_keeps_the_network_and_dns_and_takes_nothing_away() {
        let own = |provides_network| Addon { provides_network, ..Addon::default() };
        let full =
            Cluster { addons: [("cni".into(), own(true)), ("app".into(), own(false))].into(), ..Cluster::default() };
        let enabled = |running| {
            let mut cluster = full.clone();
            cluster.make_vanilla(running);
            ["cni", COREDNS, LOCAL_STORAGE, "app"].map(|name| cluster.has_addon(name))
        };
        assert_eq!(enabled(None), [true, true, false, false]);
        assert_eq!(enabled(Some(&Cluster::default())), [true, true, true, false]);
    }
}
