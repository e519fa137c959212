//! What a change adds, changes, restarts and removes. A command asks before it removes anything.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use evenkeel_api::{
    assets::AssetSet,
    node_state::{NodeState, generations::Generation},
};
use evenkeel_config::{Addon, Cluster, Component, Config, Node, Origins, Provider, hide};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    addons::{Content, DesiredAddon, objects::ObjectRef},
    components::render::preview::Side,
};

/// How many items of each kind a summary names. Removals are always named in full.
const MOST_NAMED: usize = 8;
const LONGEST_VALUE: usize = 60;
/// Without these, what runs stays as it is.
const KEPT_WHEN_LEFT_OUT: [&[&str]; 7] = [
    &["kubernetes", "version"],
    &["assets", "source"],
    &["role"],
    &["ssh"],
    &["address"],
    &["secondaryAddress"],
    &["interface"],
];
/// Lists in which each item stands for itself, so that replacing one removes it.
const SETS: [&str; 5] = ["extraNames", "encryptTo", "mirrors", "dependsOn", "prune"];

/// A setting goes by its path, which follows `NODE: ` if it is in a Node document.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub added: Vec<String>,
    pub changed: Vec<String>,
    /// The names of the nodes, for each component.
    pub restarted: BTreeMap<Component, Vec<String>>,
    pub removed: Vec<String>,
    /// Those of `changed` whose values are hidden.
    #[serde(skip)]
    pub hidden: Vec<String>,
}

/// Node documents are paired by name. `origins` are those of `new`, and tell a default from a value that was written.
pub fn of_configs(old: &Config, new: &Config, origins: &Origins) -> Summary {
    let mut summary = Summary::default();
    let [was, is] = [old, new].map(|config| cluster_settings(&config.cluster));
    Comparison { node: None, origins, summary: &mut summary }.compare(&[], Some(&was), Some(&is));
    summary.removed.extend(removed_by_values(&old.cluster, &new.cluster));
    let [old_nodes, new_nodes] = [old, new].map(|config| {
        BTreeMap::from_iter(config.nodes.iter().map(|node| (node.name.as_deref().unwrap_or_default(), node)))
    });
    for name in BTreeSet::from_iter(old_nodes.keys().chain(new_nodes.keys())) {
        let [was, is] = [&old_nodes, &new_nodes].map(|nodes| node_settings(nodes.get(name).copied()));
        Comparison { node: Some(name), origins, summary: &mut summary }.compare(&[], Some(&was), Some(&is));
    }
    summary
}

/// With every component, so that a first or last setting of one is named itself. An add-on that is off is absent.
fn cluster_settings(cluster: &Cluster) -> Value {
    let mut cluster = Cluster { addons: cluster.all_addons(), ..cluster.clone() };
    cluster.addons.retain(|_, addon| addon.enabled);
    for component in Component::ALL {
        cluster.components.entry(component).or_default();
    }
    Config { cluster, nodes: Vec::new() }.settings()["cluster"].take()
}

/// Its taints are a map, by key and effect.
fn node_settings(node: Option<&Node>) -> Value {
    let mut node = Node { name: None, ..node.cloned().unwrap_or_default() };
    for component in Component::ALL {
        node.components.entry(component).or_default();
    }
    let taints = node
        .taints
        .iter()
        .map(|taint| (format!("{}:{:?}", taint.key, taint.effect), json!(taint.value.as_deref().unwrap_or(""))));
    let taints = Map::from_iter(taints);
    let mut settings = Config { nodes: vec![node], ..Config::default() }.settings()["nodes"][0].take();
    settings["taints"] = taints.into();
    settings
}

/// Compares two versions of one document.
struct Comparison<'a> {
    /// Absent for the Cluster document.
    node: Option<&'a str>,
    origins: &'a Origins,
    summary: &'a mut Summary,
}

impl Comparison<'_> {
    fn compare(&mut self, path: &[&str], was: Option<&Value>, is: Option<&Value>) {
        if was == is {
            return;
        }
        let is_limited_to_a_role = matches!(path, ["host" | "tools", _, _, "role"]);
        match (was, is) {
            (Some(Value::Object(was)), Some(Value::Object(is))) => {
                for key in BTreeSet::from_iter(was.keys().chain(is.keys())) {
                    self.compare(&[path, &[key.as_str()]].concat(), was.get(key), is.get(key));
                }
            }
            (Some(Value::Array(was)), Some(Value::Array(is))) => self.compare_lists(path, was, is),
            (_, Some(role)) if is_limited_to_a_role => {
                let name = self.name(&path[..path.len() - 1]);
                self.summary.removed.push(format!("{name} (from each node that is no {})", text_of(role)));
            }
            (None, _) => self.summary.added.push(self.name(path)),
            (Some(was), None) if is_limited_to_a_role || KEPT_WHEN_LEFT_OUT.contains(&path) => self.change(path, was),
            (Some(was), None | Some(Value::Null)) => self.remove(path, was),
            // A flag that was repeated is left with one value.
            (Some(was @ Value::Array(_)), Some(_)) if path.contains(&"args") => self.remove(path, was),
            (Some(was), Some(is)) if self.is_left_to_default(path, is) => self.remove(path, was),
            (Some(was), Some(_)) => self.change(path, was),
        }
    }

    fn compare_lists(&mut self, path: &[&str], was: &[Value], is: &[Value]) {
        let gone: Vec<_> = was.iter().filter(|item| !is.contains(item)).collect();
        let is_set = !is_free_form(path) && path.last().is_some_and(|key| SETS.contains(key));
        if is_set && !gone.is_empty() {
            for item in gone {
                self.remove(path, item);
            }
        } else if is.len() < was.len() {
            self.summary.removed.push(format!(
                "{} ({} of its {} items)",
                self.name(path),
                was.len() - is.len(),
                was.len()
            ));
        } else if !gone.is_empty() {
            self.compare_replaced_items(path, was, is);
        } else if is.len() > was.len() {
            self.summary.added.push(self.name(path));
        } else {
            self.change(path, &was[0]);
        }
    }

    /// Each item that is gone is compared with the new one that is most like it.
    fn compare_replaced_items(&mut self, path: &[&str], was: &[Value], is: &[Value]) {
        let mut new: Vec<_> = is.iter().filter(|item| !was.contains(item)).collect();
        for (index, old) in was.iter().enumerate().filter(|(_, item)| !is.contains(item)) {
            let same_name = (0..new.len()).filter(|at| new[*at]["name"] == old["name"]);
            let best = same_name.min_by_key(|at| Reverse(shared_fields(old, new[*at])));
            let successor = best.map(|at| new.remove(at));
            self.compare(&[path, &[index.to_string().as_str()]].concat(), Some(old), successor);
        }
        if !new.is_empty() {
            self.summary.added.push(self.name(path));
        }
    }

    fn name(&self, path: &[&str]) -> String {
        match self.node {
            Some(node) => format!("{node}: {}", path.join(".")),
            None => path.join("."),
        }
    }

    fn change(&mut self, path: &[&str], was: &Value) {
        self.summary.changed.push(self.name(path));
        if is_hidden(path, was) {
            self.summary.hidden.push(self.name(path));
        }
    }

    fn remove(&mut self, path: &[&str], was: &Value) {
        let text = text_of(was);
        let is_short = !was.is_object() && !was.is_array() && (1..=LONGEST_VALUE).contains(&text.len());
        let is_shown = is_short && !text.contains(char::is_control) && !is_hidden(path, was);
        let name = self.name(path);
        self.summary.removed.push(if is_shown { format!("{name} (was {text})") } else { name });
    }

    /// Whether the setting has its default because the file leaves it out. No Node setting has a default value.
    fn is_left_to_default(&self, path: &[&str], value: &Value) -> bool {
        let Some((key, parents)) = path.split_last() else { return false };
        if self.node.is_some() || is_free_form(path) || self.origins.0.contains_key(&path.join(".")) {
            return false;
        }
        let bare = parents.iter().rev().fold(json!({}), |inner, parent| json!({*parent: inner}));
        match serde_json::from_value::<Cluster>(bare) {
            Ok(cluster) => parents.iter().fold(&json!(cluster), |outer, parent| &outer[parent])[key] == *value,
            // A section with required keys, such as a datastore, has no other defaults than switches that are off.
            Err(_) => *value == false,
        }
    }
}

/// Whether the keys there are another program's, and have no defaults of ours.
fn is_free_form(path: &[&str]) -> bool {
    matches!(path, ["components", ..] | ["addons", _, "values", ..])
}

fn shared_fields(one: &Value, other: &Value) -> usize {
    one.as_object().into_iter().flatten().filter(|(key, value)| other[key] == **value).count()
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn is_hidden(path: &[&str], value: &Value) -> bool {
    let key = path.iter().rfind(|part| part.parse::<usize>().is_err()).copied().unwrap_or_default();
    let text = text_of(value);
    hide(&path.join("."), key, &text) != text
}

/// What a changed value removes, although no setting is left out.
fn removed_by_values(old: &Cluster, new: &Cluster) -> Vec<String> {
    let mut removed = Vec::new();
    if (old.network.provider, new.network.provider) == (Provider::Vxlan, Provider::None) {
        removed.push("the built-in pod network".into());
    }
    if old.network.runs_kube_proxy() && !new.network.runs_kube_proxy() {
        removed.push("kube-proxy, and its rules for Services".into());
    }
    for (name, was) in old.addons.iter().filter(|(_, addon)| addon.enabled) {
        if let Some(is) = new.addons.get(name).filter(|addon| addon.enabled && *addon != was) {
            removed.extend(removed_from_addon(was, is).into_iter().map(|what| format!("addons.{name} ({what})")));
        }
    }
    removed
}

/// What a new chart no longer makes is known only once Helm has rendered it.
pub fn removed_from_addon(was: &Addon, is: &Addon) -> Vec<String> {
    let (Ok(was), Ok(is)) = (DesiredAddon::of(was), DesiredAddon::of(is)) else { return Vec::new() };
    if let (Content::Manifests(before), Content::Manifests(after)) = (&was.content, &is.content) {
        // Another API version of an object is the same object.
        let identify = |object, namespace| ObjectRef { api_version: String::new(), ..ObjectRef::of(object, namespace) };
        let kept = BTreeSet::from_iter(after.iter().map(|object| identify(object, &is.namespace)));
        let before = before.iter().map(|object| identify(object, &was.namespace));
        return before.filter(|object| !kept.contains(object)).map(|object| object.to_string()).collect();
    }
    if was.is_chart() != is.is_chart() || was.namespace != is.namespace {
        return vec![format!("all that it has in the namespace {}; it is installed anew", was.namespace)];
    }
    Vec::new()
}

impl Summary {
    pub fn add_binaries(&mut self, old: &AssetSet, new: &AssetSet) {
        self.changed.extend(super::of_binaries(old, new));
        let gone = old.cni_plugins.keys().filter(|name| !new.cni_plugins.contains_key(*name));
        self.removed.extend(gone.map(|name| format!("the CNI plugin {name}")));
    }

    pub fn add_restarts(&mut self, node: &str, components: impl IntoIterator<Item = Component>) {
        for component in components {
            self.restarted.entry(component).or_default().push(node.into());
        }
    }

    /// Removing what has never worked is a correction. `removed` is what goes from the config that has worked.
    pub fn limit_removals_to(&mut self, removed: Vec<String>) {
        let corrections = self.removed.drain(..).filter(|setting| !removed.contains(setting));
        self.changed.extend(corrections);
        self.removed = removed;
    }
}

/// What `up` does with `next` to the config that has worked here. Absent: none has, or `next` is not new.
pub fn summary_of(node: &NodeState, next: &Generation) -> Option<Summary> {
    if next.serial == node.generations.desired.serial {
        return None;
    }
    let good = node.generations.last_good.as_ref()?;
    let [old, new] = [good, next].map(|generation| {
        let own = Node { name: Some(node.identity.name.clone()), ..generation.node().cloned().unwrap_or_default() };
        // Among several nodes, the documents of the others are only copies.
        let mut nodes = if node.cluster.is_alone() { generation.config.nodes.clone() } else { Vec::new() };
        nodes.retain(|document| Some(document) != generation.node());
        nodes.push(own);
        Config { cluster: generation.config.cluster.clone(), nodes }
    });
    let mut summary = of_configs(&old, &new, &next.origins);
    if next.request != good.request {
        summary.changed.push("the source of the binaries".into());
    }
    let with_same_binaries = Side { assets: good.assets.as_ref(), ..Side::of(next) };
    let restarts = super::restarted(Side::of(good), with_same_binaries, &node.identity, node.role);
    summary.add_restarts(&node.identity.name, restarts.unwrap_or_default());
    Some(summary)
}

fn abridged(items: &[String]) -> Vec<String> {
    let mut shown = Vec::from_iter(items.iter().take(MOST_NAMED).cloned());
    if items.len() > MOST_NAMED {
        shown.push(format!("and {} more", items.len() - MOST_NAMED));
    }
    shown
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let restarted = self.restarted.iter().map(|(name, nodes)| format!("{name} on {}", abridged(nodes).join(", ")));
        let rows = [
            ("added:", abridged(&self.added)),
            ("changed:", abridged(&self.changed)),
            ("restarted:", restarted.collect()),
            ("removed:", self.removed.clone()),
        ];
        write!(f, "summary:")?;
        for (mut head, mut items) in rows {
            if items.is_empty() {
                items.push("nothing".into());
            }
            for item in items {
                write!(f, "\n  {head:10} {item}")?;
                head = "";
            }
        }
        Ok(())
    }
}
