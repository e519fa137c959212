//! Which settings a node of each role is given. A controller gets all, and a worker only those that it needs.
//!
//! A worker is less trusted, and many settings can hold a secret. So every section that a worker gets is taken apart
//! here without `..`: a new field does not compile until it is either passed on or withheld.

use evenkeel_api::membership::Role;
use evenkeel_config::{
    Agent, Api, Certificates, Cluster, Component, Components, Host, HostFile, Kubernetes, Network, Node, Overrides,
    Registry, StaticPod, Tool, Tools, Vxlan,
};

pub fn config_for(role: Role, cluster: &Cluster) -> Cluster {
    match role {
        Role::Controller => cluster.clone(),
        Role::Worker => cluster_for_worker(cluster.clone()),
    }
}

/// What a node is given of its own Node document.
pub fn document_for(role: Role, document: &Node) -> Node {
    let Node {
        name,
        role: written,
        ssh,
        address,
        secondary_address,
        interface,
        overlay_interface,
        labels,
        taints,
        components,
        host,
        paths,
    } = document.clone();
    let components = components_for(role, &components);
    // `taints`, `host` and `paths` stay whole: they describe this node and no other.
    Node {
        name,
        role: written,
        ssh,
        address,
        secondary_address,
        interface,
        overlay_interface,
        labels,
        taints,
        components,
        host,
        paths,
    }
}

pub fn components_for(role: Role, components: &Components) -> Components {
    let mut given = Components::new();
    for (component, Overrides { args, config, env }) in components.clone() {
        if role == Role::Controller || !is_control_plane(component) {
            given.insert(component, Overrides { args, config, env });
        }
    }
    given
}

fn is_control_plane(component: Component) -> bool {
    match component {
        Component::Etcd | Component::KubeApiserver | Component::KubeControllerManager | Component::KubeScheduler => {
            true
        }
        Component::Balancer | Component::Containerd | Component::Kubelet | Component::KubeProxy => false,
        // A config has no entry for these: they take their settings from etcd's, or from `etcd.datastores`.
        Component::Auxiliary(_) | Component::Datastore(_) => false,
    }
}

fn cluster_for_worker(cluster: Cluster) -> Cluster {
    let Cluster {
        name,
        kubernetes: Kubernetes { version },
        api: Api { extra_names, node_api_port },
        network,
        components,
        certificates: Certificates { lifetime, cas: _ },
        registries,
        host,
        tools,
        agent: Agent { metrics_port, log_format },
        // Withheld, as are the CAs above: these hold keys, passwords and download URLs.
        etcd: _,
        keys: _,
        assets: _,
        addons: _,
        recycler: _,
    } = cluster;
    Cluster {
        name,
        kubernetes: Kubernetes { version },
        api: Api { extra_names, node_api_port },
        network: network_for_worker(network),
        components: components_for(Role::Worker, &components),
        certificates: Certificates { lifetime, cas: Default::default() },
        registries: registries.into_iter().map(|(name, registry)| (name, registry_for_worker(registry))).collect(),
        host: host_for_worker(host),
        tools: tools_for_worker(tools),
        agent: Agent { metrics_port, log_format },
        etcd: Default::default(),
        keys: Default::default(),
        assets: Default::default(),
        addons: Default::default(),
        recycler: Default::default(),
    }
}

fn network_for_worker(network: Network) -> Network {
    let Network {
        provider,
        vxlan,
        pod_cidrs,
        node_cidr_mask_sizes,
        service_cidrs,
        cluster_domain,
        kube_proxy,
        manage_firewall,
        probe,
        policy,
        allowed_source_ranges,
    } = network;
    let Vxlan { vni, port, mtu, direct_routing } = vxlan;
    let vxlan = Vxlan { vni, port, mtu, direct_routing };
    Network {
        provider,
        vxlan,
        pod_cidrs,
        node_cidr_mask_sizes,
        service_cidrs,
        cluster_domain,
        kube_proxy,
        manage_firewall,
        probe,
        policy,
        allowed_source_ranges,
    }
}

/// The credentials are included, because the worker's containerd pulls with them.
fn registry_for_worker(registry: Registry) -> Registry {
    let Registry { mirrors, ca, username, password, certificate, key, plain_http } = registry;
    Registry { mirrors, ca, username, password, certificate, key, plain_http }
}

fn host_for_worker(Host { files, static_pods }: Host) -> Host {
    let mut host = Host::default();
    for (path, HostFile { content, mode, role }) in files {
        if Role::Worker.is(role) {
            host.files.insert(path, HostFile { content, mode, role });
        }
    }
    for (name, StaticPod { manifest, role }) in static_pods {
        if Role::Worker.is(role) {
            host.static_pods.insert(name, StaticPod { manifest, role });
        }
    }
    host
}

/// A URL can hold a token, and a worker fetches its tools from the controllers by their digests.
fn tools_for_worker(Tools { directory, install }: Tools) -> Tools {
    let mut tools = Tools { directory, install: Default::default() };
    for (name, Tool { url: _, sha256, env, role }) in install {
        if Role::Worker.is(role) && (sha256.is_some() || name == "ctr") {
            tools.install.insert(name, Tool { url: None, sha256, env, role });
        }
    }
    tools
}
