//! Which settings change in an early phase of an upgrade: those of its components, with the host files and static
//! pods that they name. Nothing is removed from a host before the last phase, as an old setting may still name it.

use std::path::{Path, PathBuf};

use evenkeel_api::record::generations::Spec;
use evenkeel_config::{Cluster, Component, Components, Config, Host, Node, StaticPod, manifest};
use serde_json::{Value, json};

use super::assignment::Documents;

/// Gives `spec`, which has the config of the base, the settings that `target` has for the components that have moved.
/// `generation` is the phase's.
pub(super) fn advance(spec: &mut Spec, target: &Spec, has_moved: impl Fn(Component) -> bool, generation: u64) {
    let mut cluster = spec.config.cluster.clone();
    move_components(&mut cluster.components, &target.config.cluster.components, &has_moved);
    move_datastores(&mut cluster, &target.config.cluster, &has_moved);
    let named = named_by_settings(&target.config, &has_moved);
    move_host(&mut cluster.host, &target.config.cluster.host, &named);

    let mut moved_nodes = Vec::new();
    for (index, wanted) in target.config.nodes.iter().enumerate() {
        let Some(name) = wanted.name.as_ref().filter(|name| target.given.get(*name) != spec.given.get(*name)) else {
            continue;
        };
        let running = target.replaced.iter().chain(&spec.config.nodes).find(|node| node.name == wanted.name);
        let running = running.cloned().unwrap_or(Node { name: Some(name.clone()), ..Node::default() });
        let mut node = running.clone();
        move_components(&mut node.components, &wanted.components, &has_moved);
        move_host(&mut node.host, &wanted.host, &named);
        if node != running {
            spec.given.insert(name.clone(), generation);
            moved_nodes.push((node, index));
        }
    }
    let mut documents = Documents::new(cluster, &target.origins);
    documents.extend(&spec.config, &spec.origins, |node| moved_nodes.iter().all(|(moved, _)| moved.name != node.name));
    for (node, index) in moved_nodes {
        documents.push(node, &target.origins, Some(index));
    }
    spec.config = documents.config;
    spec.origins = documents.origins;
}

fn move_components(components: &mut Components, wanted: &Components, has_moved: &impl Fn(Component) -> bool) {
    components.retain(|component, _| !has_moved(*component));
    components.extend(wanted.clone().into_iter().filter(|(component, _)| has_moved(*component)));
}

fn move_datastores(cluster: &mut Cluster, wanted: &Cluster, has_moved: &impl Fn(Component) -> bool) {
    for (name, datastore) in &mut cluster.etcd.datastores {
        if let Some(wanted) = wanted.etcd.datastores.get(name).filter(|_| has_moved(Component::Datastore(*name))) {
            datastore.args.clone_from(&wanted.args);
            datastore.env.clone_from(&wanted.env);
        }
    }
}

fn move_host(host: &mut Host, wanted: &Host, named: &Named) {
    host.files.extend(wanted.files.clone().into_iter().filter(|(path, _)| named.has_file(path)));
    host.static_pods.extend(wanted.static_pods.clone().into_iter().filter(|(_, pod)| named.has_pod(pod)));
}

/// The paths that some settings name, directly or through the files and pods that they name.
#[derive(Default)]
struct Named(Vec<PathBuf>);

fn named_by_settings(config: &Config, has_moved: &impl Fn(Component) -> bool) -> Named {
    let mut named = Named::default();
    let layers = config.nodes.iter().map(|node| &node.components).chain([&config.cluster.components]);
    for (_, overrides) in layers.flatten().filter(|(component, _)| has_moved(**component)) {
        named.add_paths_in(&json!(overrides));
    }
    for (_, datastore) in config.cluster.etcd.datastores.iter().filter(|(it, _)| has_moved(Component::Datastore(**it)))
    {
        named.add_paths_in(&json!(datastore));
    }
    let hosts: Vec<_> = config.nodes.iter().map(|node| &node.host).chain([&config.cluster.host]).collect();
    let mut files: Vec<_> = hosts.iter().flat_map(|host| &host.files).collect();
    let mut pods: Vec<_> = hosts.iter().flat_map(|host| host.static_pods.values()).collect();
    loop {
        let found_files: Vec<_> = files.extract_if(.., |(path, _)| named.has_file(path)).collect();
        let found_pods: Vec<_> = pods.extract_if(.., |pod| named.has_pod(pod)).collect();
        if found_files.is_empty() && found_pods.is_empty() {
            return named;
        }
        for (path, file) in found_files {
            // A kubeconfig, for one, may name its key by a path that starts from its own directory.
            let words = words(file.content.as_deref().unwrap_or_default());
            named.0.extend(words.map(|word| path.with_file_name(word)).filter(|path| is_specific(path)));
        }
        named.0.extend(found_pods.into_iter().flat_map(host_paths));
    }
}

impl Named {
    fn add_paths_in(&mut self, value: &Value) {
        match value {
            Value::String(text) => {
                // The whole text too, because a path can hold any character.
                let paths = words(text).chain([text.as_str()]).map(PathBuf::from);
                self.0.extend(paths.filter(|path| path.is_absolute() && path.parent().is_some()));
            }
            Value::Array(items) => items.iter().for_each(|item| self.add_paths_in(item)),
            Value::Object(map) => map.values().for_each(|item| self.add_paths_in(item)),
            _ => {}
        }
    }

    /// By its own path, or by that of a directory.
    fn has_file(&self, file: &Path) -> bool {
        self.0.iter().any(|path| file.starts_with(path))
    }

    /// A pod is named through its volumes, as a KMS plugin is by its socket.
    fn has_pod(&self, pod: &StaticPod) -> bool {
        host_paths(pod).iter().any(|volume| self.0.iter().any(|path| path.starts_with(volume)))
    }
}

/// The runs of characters that are usual in a path.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !"/._-+@".contains(c)).filter(|word| !word.is_empty())
}

/// `/` and `/etc` say nothing of what is used there.
fn is_specific(path: &Path) -> bool {
    path.components().count() > 2
}

fn host_paths(pod: &StaticPod) -> Vec<PathBuf> {
    let Some(Ok(pod)) = pod.manifest.as_deref().map(manifest::pod) else { return Vec::new() };
    let volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
    let paths = volumes.filter_map(|volume| volume["hostPath"]["path"].as_str()).map(PathBuf::from);
    paths.filter(|path| is_specific(path)).collect()
}
