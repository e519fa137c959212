//! Which settings change in an early phase of an upgrade: those of its components, with the host files and static
//! pods that they name. Nothing is removed from a host before the last phase, as an old setting may still name it.
//!
//! The config is taken apart without `..`, so a new field does not compile until it is given a phase. A field that is
//! matched with `_` changes in the last one.

use std::path::{Path, PathBuf};

use evenkeel_api::record::generations::Spec;
use evenkeel_config::{
    Agent, Api, Assets, Certificates, Cluster, Component, Components, Config, Datastore, Etcd, Host, Kubernetes,
    Network, Node, OwnKeys, Recycler, StaticPod, Tools, manifest,
};
use serde_json::{Value, json};

use super::assignment::Documents;

/// Gives `spec`, which has the config of the base, the settings that `target` has for the components that have moved.
/// `generation` is the phase's.
pub(super) fn advance(spec: &mut Spec, target: &Spec, has_moved: impl Fn(Component) -> bool, generation: u64) {
    let mut cluster = spec.config.cluster.clone();
    let named = named_by_settings(&target.config, &has_moved);
    move_cluster(&mut cluster, &target.config.cluster, &has_moved, &named);

    let mut moved_nodes = Vec::new();
    for (index, wanted) in target.config.nodes.iter().enumerate() {
        let Some(name) = &wanted.name else { continue };
        if target.given.get(name) == spec.given.get(name) {
            continue;
        }
        let running = target.replaced.iter().chain(&spec.config.nodes).find(|node| node.name == wanted.name);
        let running = running.cloned().unwrap_or(Node { name: Some(name.clone()), ..Node::default() });
        let mut node = running.clone();
        move_document(&mut node, wanted, &has_moved, &named);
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

fn move_cluster(cluster: &mut Cluster, wanted: &Cluster, has_moved: &impl Fn(Component) -> bool, named: &NamedPaths) {
    let Cluster {
        components,
        etcd,
        host,
        name: _,
        kubernetes: Kubernetes { version: _ },
        api: Api { extra_names: _, node_api_port: _ },
        network:
            Network {
                provider: _,
                vxlan: _,
                pod_cidrs: _,
                node_cidr_mask_sizes: _,
                service_cidrs: _,
                cluster_domain: _,
                kube_proxy: _,
                manage_firewall: _,
                probe: _,
                policy: _,
                allowed_source_ranges: _,
            },
        certificates: Certificates { lifetime: _, cas: _ },
        keys: OwnKeys { service_account: _, encryption: _, hosts: _ },
        assets: Assets { source: _, mirror: _, binaries: _, images: _ },
        registries: _,
        addons: _,
        tools: Tools { directory: _, install: _ },
        recycler: Recycler { image: _, host_path: _, nfs: _ },
        agent: Agent { metrics_port: _, log_format: _ },
    } = wanted;
    move_components(&mut cluster.components, components, has_moved);
    move_datastores(&mut cluster.etcd, etcd, has_moved);
    move_host(&mut cluster.host, host, named);
}

fn move_document(node: &mut Node, wanted: &Node, has_moved: &impl Fn(Component) -> bool, named: &NamedPaths) {
    let Node {
        components,
        host,
        name: _,
        role: _,
        ssh: _,
        address: _,
        secondary_address: _,
        interface: _,
        overlay_interface: _,
        labels: _,
        taints: _,
        paths: _,
    } = wanted;
    move_components(&mut node.components, components, has_moved);
    move_host(&mut node.host, host, named);
}

fn move_components(components: &mut Components, wanted: &Components, has_moved: &impl Fn(Component) -> bool) {
    components.retain(|component, _| !has_moved(*component));
    components.extend(wanted.clone().into_iter().filter(|(component, _)| has_moved(*component)));
}

fn move_datastores(etcd: &mut Etcd, wanted: &Etcd, has_moved: &impl Fn(Component) -> bool) {
    let Etcd { datastores, auxiliaries_until: _, repair: _, snapshots: _, allowed_source_ranges: _ } = wanted;
    for (name, Datastore { args, env, client_port: _, peer_port: _, kubernetes_events: _, service: _ }) in datastores {
        if let Some(datastore) = etcd.datastores.get_mut(name)
            && has_moved(Component::Datastore(*name))
        {
            datastore.args.clone_from(args);
            datastore.env.clone_from(env);
        }
    }
}

fn move_host(host: &mut Host, Host { files, static_pods }: &Host, named: &NamedPaths) {
    host.files.extend(files.clone().into_iter().filter(|(path, _)| named.has_file(path)));
    host.static_pods.extend(static_pods.clone().into_iter().filter(|(_, pod)| named.has_pod(pod)));
}

/// The paths that some settings name, directly or through the files and pods that they name.
#[derive(Default)]
struct NamedPaths(Vec<PathBuf>);

fn named_by_settings(config: &Config, has_moved: &impl Fn(Component) -> bool) -> NamedPaths {
    let mut named = NamedPaths::default();
    let layers = config.nodes.iter().map(|node| &node.components).chain([&config.cluster.components]);
    for (_, overrides) in layers.flatten().filter(|(component, _)| has_moved(**component)) {
        named.add_paths_in(&json!(overrides));
    }
    for (name, datastore) in &config.cluster.etcd.datastores {
        if has_moved(Component::Datastore(*name)) {
            named.add_paths_in(&json!(datastore));
        }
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

impl NamedPaths {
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
