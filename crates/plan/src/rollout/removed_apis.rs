//! The APIs that an upgrade removes and that are still in use.
//!
//! Each API server says which deprecated APIs it has been asked for, and in which release they end. So no list of them
//! is built in. Add-ons are covered too, because the agents read their objects in the API versions that they name.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    diagnosis::printable,
    rollout::messages::{DeprecatedApi, RequestedApis},
};
use evenkeel_config::{Cluster, Version};

use super::proposal::Preview;
use crate::addons::{Content, DesiredAddon, objects::ObjectRef};

const METRIC: &str = "apiserver_requested_deprecated_apis{";
const REMOVAL: &str = "the API ";

/// Reads an API server's metrics page. An API that is deprecated with no end in sight is left out.
pub fn in_metrics(page: &str) -> BTreeSet<DeprecatedApi> {
    page.lines().filter_map(of_sample).collect()
}

fn of_sample(line: &str) -> Option<DeprecatedApi> {
    let (labels, _) = line.strip_prefix(METRIC)?.split_once('}')?;
    // These labels hold only names, so they have no commas or escapes.
    let label = |name: &str| {
        let (_, value) = labels.split(',').filter_map(|pair| pair.split_once('=')).find(|(key, _)| *key == name)?;
        Some(value.trim_matches('"'))
    };
    let api_version = match label("group")? {
        "" => label("version")?.to_owned(),
        group => format!("{group}/{}", label("version")?),
    };
    let removed_in = format!("{}.0", label("removed_release")?).parse().ok()?;
    Some(DeprecatedApi { api_version, resource: label("resource")?.into(), removed_in })
}

/// Whether this line of a summary's removals is about an API.
pub fn is_api(removal: &str) -> bool {
    removal.starts_with(REMOVAL)
}

impl Preview {
    /// Counts each requested API that the API server `target` lacks as a removal. `cluster` has the add-ons that will run.
    pub fn add_removed_apis(&mut self, requested: &RequestedApis, cluster: &Cluster, target: Version) {
        let mut removed: BTreeMap<&DeprecatedApi, Vec<&str>> = BTreeMap::new();
        for (controller, answer) in requested {
            match answer {
                Ok(apis) => {
                    for api in apis.iter().filter(|api| api.removed_in <= target) {
                        removed.entry(api).or_default().push(controller);
                    }
                }
                Err(why) => self.warnings.push(printable(&format!(
                    "The API server on {controller} cannot say which removed APIs are in use: {why}"
                ))),
            }
        }
        if removed.is_empty() {
            return;
        }
        let objects = objects_of_manifests(cluster);
        for (api, controllers) in removed {
            let DeprecatedApi { api_version, resource, removed_in: Version { major, minor, .. } } = api;
            let mut users = vec![format!("requested on {}", controllers.join(", "))];
            let addons = objects.iter().filter(|(_, object)| is_of(api, object)).map(|(addon, _)| *addon);
            users.extend(BTreeSet::from_iter(addons).into_iter().map(|addon| format!("in the add-on {addon}")));
            let users = users.join("; ");
            let line = format!("{REMOVAL}{api_version} {resource}, which {major}.{minor} no longer serves ({users})");
            self.summary.removed.push(printable(&line));
        }
    }
}

/// With their add-ons' names. What a chart makes is known only to Helm.
fn objects_of_manifests(cluster: &Cluster) -> Vec<(&str, ObjectRef)> {
    let mut all = Vec::new();
    for (name, addon) in cluster.addons.iter().filter(|(_, addon)| addon.enabled) {
        if let Ok(DesiredAddon { content: Content::Manifests(objects), namespace, .. }) = DesiredAddon::of(addon) {
            all.extend(objects.iter().map(|object| (name.as_str(), ObjectRef::of(object, &namespace))));
        }
    }
    all
}

/// A built-in resource is the plural of its kind.
fn is_of(api: &DeprecatedApi, object: &ObjectRef) -> bool {
    let kind = object.kind.to_lowercase();
    let plurals = [format!("{kind}s"), format!("{kind}es"), format!("{}ies", kind.trim_end_matches('y'))];
    object.api_version == api.api_version && plurals.contains(&api.resource)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_deprecated_apis_with_an_end_are_read_and_each_once() {
        let page = r#"# TYPE apiserver_requested_deprecated_apis gauge
apiserver_requested_deprecated_apis{group="",removed_release="",resource="endpoints",subresource="",version="v1"} 1
apiserver_requested_deprecated_apis{group="",removed_release="1.99",resource="pods",subresource="",version="v1"} 1
apiserver_requested_deprecated_apis{group="a.io",removed_release="1.37",resource="bs",subresource="",version="v1beta1"} 1
apiserver_requested_deprecated_apis{group="a.io",removed_release="1.37",resource="bs",subresource="status",version="v1beta1"} 1
apiserver_requested_deprecated_apis{group="cut
apiserver_request_total{group="c.io",removed_release="1.37",resource="ds",version="v1"} 7
"#;
        let found = in_metrics(page).into_iter();
        let found: Vec<_> =
            found.map(|api| format!("{} {} {}", api.api_version, api.resource, api.removed_in)).collect();
        assert_eq!(found, ["a.io/v1beta1 bs 1.37.0", "v1 pods 1.99.0"]);
    }
}
