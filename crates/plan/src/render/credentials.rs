//! Who is who: each identity on a node, with no more rights than its work needs.

use std::{collections::BTreeSet, fmt::Display, path::PathBuf, time::Duration};

use evenkeel_config::{Component, DatastoreName, EtcdCluster};
use evenkeel_pki::{Access, Authority, Error, Leaf};
use serde_json::Value;

use super::{Door, Inputs, Rendered};
use crate::{identity::Identity, layout::Layout, objects::datastores::service_names, roster::group_of};

pub const ADMIN: &str = "admin";
/// Bound to `cluster-admin` by RBAC. Unlike with `system:masters`, that can be taken back.
pub const ADMIN_GROUP: &str = "evenkeel:admins";
pub const AGENT: &str = "agent";
pub const AGENT_ETCD_CLIENT: &str = "agent-etcd-client";
pub const FRONT_PROXY_CLIENT: &str = "front-proxy-client";
pub const KUBELET: &str = "kubelet";
pub const PROXY: &str = "kube-proxy";
pub const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";

pub fn certificate(layout: &Layout, name: impl Display) -> PathBuf {
    layout.pki().join(format!("{name}.crt"))
}

pub fn key(layout: &Layout, name: impl Display) -> PathBuf {
    layout.pki().join(format!("{name}.key"))
}

/// The names of the leaves with which this node's members of an etcd cluster serve their clients and their peers.
pub(super) fn member_leaves(cluster: EtcdCluster) -> [String; 2] {
    ["server", "peer"].map(|side| format!("{}-{side}", Authority::of(cluster)))
}

/// The name of the leaf that the agent and the balancer show to an etcd cluster.
pub fn agent_leaf(cluster: EtcdCluster) -> String {
    match cluster {
        EtcdCluster::Main => AGENT_ETCD_CLIENT.into(),
        datastore => format!("{}-agent", Authority::of(datastore)),
    }
}

/// Who a controller's agent is to the API server.
pub(super) fn agent_user(identity: &Identity) -> String {
    format!("evenkeel:agent:{}", identity.name)
}

/// The active certificate alone: a signer refuses a file with several.
pub(super) fn signer_certificate(layout: &Layout, authority: Authority) -> PathBuf {
    certificate(layout, format!("{}-signer", authority.file_stem()))
}

pub(super) fn service_account_verifiers(layout: &Layout) -> PathBuf {
    layout.pki().join("service-account.pub")
}

pub(super) fn local_kubeconfig(inputs: &Inputs, rendered: &Rendered, leaf: &str) -> Value {
    let layout = inputs.layout;
    let server = rendered.door(Door::AnyApi).map(|address| format!("https://{address}"));
    let access = Access::Files {
        ca: &certificate(layout, Authority::Kubernetes.file_stem()),
        certificate: &certificate(layout, leaf),
        key: &key(layout, leaf),
    };
    // A fixed name, so that renaming the cluster restarts nothing.
    evenkeel_pki::kubeconfig("evenkeel", &server.unwrap_or_default(), leaf, &access)
}

pub(super) fn render(inputs: &Inputs, out: &mut Rendered) -> Result<(), Error> {
    let (layout, lifetime) = (inputs.layout, inputs.config.cluster.certificates.lifetime.0);
    let owned = |(name, leaf): (&str, Leaf)| (name.to_owned(), leaf);
    out.leaves.extend(worker_leaves(inputs.node_id, inputs.identity, lifetime).into_iter().map(owned));
    let Some(secrets) = inputs.secrets else {
        out.private_file(
            certificate(layout, Authority::Kubernetes.file_stem()),
            inputs.trusted(Authority::Kubernetes)?,
        );
        return Ok(());
    };
    let datastores = &inputs.config.cluster.etcd.datastores;
    for authority in Authority::ALL.into_iter().chain(datastores.keys().copied().map(Authority::Datastore)) {
        out.private_file(certificate(layout, authority.file_stem()), secrets.trusted(authority)?);
    }
    // The controller manager signs approved requests with these two.
    for authority in [Authority::Kubernetes, Authority::KubeletServing] {
        let signer = &secrets.authority(authority)?.active;
        out.private_file(signer_certificate(layout, authority), signer.certificate.clone());
        out.private_file(key(layout, authority.file_stem()), signer.key.expose().into());
    }
    out.private_file(key(layout, "service-account"), secrets.service_account.active.expose().into());
    out.private_file(service_account_verifiers(layout), secrets.service_account_verifiers()?);
    out.private_file(layout.admin_kubeconfig(), format!("{:#}\n", local_kubeconfig(inputs, out, ADMIN)));
    let leaves = controller_leaves(inputs, out);
    out.leaves.extend(leaves.into_iter().map(owned));
    out.leaves.extend(datastores.keys().flat_map(|name| datastore_leaves(inputs, *name)));
    Ok(())
}

pub(crate) fn client_leaf(authority: Authority, common_name: &str, group: Option<&str>, lifetime: Duration) -> Leaf {
    let (common_name, organization) = (common_name.into(), group.map(String::from));
    Leaf { authority, common_name, organization, node_group: None, client: true, names: BTreeSet::new(), lifetime }
}

fn own_names(identity: &Identity) -> BTreeSet<String> {
    [identity.name.clone(), identity.address.to_string()].into()
}

fn server_names(identity: &Identity) -> BTreeSet<String> {
    own_names(identity).into_iter().chain(["localhost".into(), "127.0.0.1".into()]).collect()
}

/// What every node holds, and all that a worker does.
pub fn worker_leaves(node_id: &str, identity: &Identity, lifetime: Duration) -> Vec<(&'static str, Leaf)> {
    let of_this_node = |leaf| Leaf { node_group: Some(group_of(node_id)), ..leaf };
    let kubelet =
        client_leaf(Authority::Kubernetes, &format!("system:node:{}", identity.name), Some("system:nodes"), lifetime);
    let server =
        Leaf { authority: Authority::KubeletServing, client: false, names: own_names(identity), ..kubelet.clone() };
    vec![
        (KUBELET, of_this_node(kubelet)),
        ("kubelet-server", server),
        (PROXY, of_this_node(client_leaf(Authority::Kubernetes, "system:kube-proxy", None, lifetime))),
    ]
}

fn controller_leaves(inputs: &Inputs, rendered: &Rendered) -> Vec<(&'static str, Leaf)> {
    use Authority::*;
    let cluster = &inputs.config.cluster;
    let client = |authority, common_name: &str, group| {
        client_leaf(authority, common_name, group, cluster.certificates.lifetime.0)
    };
    let of_this_node = |leaf| Leaf { node_group: Some(group_of(inputs.node_id)), ..leaf };
    let server = |authority, component: Component| {
        let mut names = server_names(inputs.identity);
        names.extend(rendered.address_of(component).map(|address| address.ip().to_string()));
        Leaf { client: false, names, ..client(authority, component.name(), None) }
    };
    let mut api = server(Kubernetes, Component::KubeApiserver);
    api.names.extend(["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from));
    api.names.insert(format!("kubernetes.default.svc.{}", cluster.network.cluster_domain));
    api.names.insert(inputs.ranges.api_service().to_string());
    api.names.extend(cluster.api.extra_names.iter().cloned());
    // etcd shows its serving certificate when it dials itself, and a peer's serves in both directions.
    let mut etcd = Leaf { client: true, ..server(Etcd, Component::Etcd) };
    etcd.names.extend(rendered.door(Door::EtcdPeer).map(|peer| peer.ip().to_string()));
    vec![
        ("etcd-server", etcd.clone()),
        ("etcd-peer", etcd),
        ("kube-apiserver", api),
        ("kube-apiserver-etcd-client", client(Etcd, "kube-apiserver", None)),
        (KUBELET_CLIENT, client(Kubernetes, KUBELET_CLIENT, None)),
        (FRONT_PROXY_CLIENT, client(FrontProxy, FRONT_PROXY_CLIENT, None)),
        ("kube-controller-manager", of_this_node(client(Kubernetes, "system:kube-controller-manager", None))),
        ("kube-controller-manager-server", server(Kubernetes, Component::KubeControllerManager)),
        ("kube-scheduler", of_this_node(client(Kubernetes, "system:kube-scheduler", None))),
        ("kube-scheduler-server", server(Kubernetes, Component::KubeScheduler)),
        (ADMIN, client(Kubernetes, "evenkeel:admin", Some(ADMIN_GROUP))),
        // The agent makes the RBAC rules and repairs them, so it cannot depend on them.
        (AGENT, of_this_node(client(Kubernetes, &agent_user(inputs.identity), Some("system:masters")))),
        (AGENT_ETCD_CLIENT, client(Etcd, "evenkeel-agent", None)),
    ]
}

fn datastore_leaves(inputs: &Inputs, name: DatastoreName) -> [(String, Leaf); 3] {
    let (cluster, datastore) = (&inputs.config.cluster, EtcdCluster::Datastore(name));
    let client =
        |common_name| client_leaf(Authority::of(datastore), common_name, None, cluster.certificates.lifetime.0);
    let peer = Leaf { names: server_names(inputs.identity), ..client("etcd") };
    let mut server = peer.clone();
    server.names.extend(service_names(cluster, name));
    let [server_leaf, peer_leaf] = member_leaves(datastore);
    [(server_leaf, server), (peer_leaf, peer), (agent_leaf(datastore), client("evenkeel-agent"))]
}
