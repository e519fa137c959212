//! A node's certificates and keys. Each identity has no more rights than its work needs.

use std::{collections::BTreeSet, fmt::Display, path::PathBuf, time::Duration};

use evenkeel_api::{
    layout::Layout,
    membership::{Identity, group_of},
};
use evenkeel_config::{Component, DatastoreName, EtcdCluster};
use evenkeel_pki::{Access, CertificateAuthority, CertificateSpec, Error};
use serde_json::Value;

use super::{ClientEndpoint, Inputs, Rendered};
use crate::kubernetes::{
    identities::{ADMIN_GROUP, KUBELET_CLIENT, client_certificate},
    objects::datastores::service_names,
};

pub const ADMIN: &str = "admin";
pub const AGENT: &str = "agent";
pub const AGENT_ETCD_CLIENT: &str = "agent-etcd-client";
pub const FRONT_PROXY_CLIENT: &str = "front-proxy-client";
pub const KUBELET: &str = "kubelet";
pub const PROXY: &str = "kube-proxy";

pub fn certificate(layout: &Layout, name: impl Display) -> PathBuf {
    layout.pki().join(format!("{name}.crt"))
}

pub fn key(layout: &Layout, name: impl Display) -> PathBuf {
    layout.pki().join(format!("{name}.key"))
}

/// The names of the certificates with which this node's members of an etcd cluster serve their clients and their peers.
pub(super) fn member_certificates(cluster: EtcdCluster) -> [String; 2] {
    ["server", "peer"].map(|side| format!("{}-{side}", CertificateAuthority::of(cluster)))
}

/// The name of the certificate that the agent and the balancer present to an etcd cluster.
pub fn agent_certificate(cluster: EtcdCluster) -> String {
    match cluster {
        EtcdCluster::Main => AGENT_ETCD_CLIENT.into(),
        datastore => format!("{}-agent", CertificateAuthority::of(datastore)),
    }
}

/// Who a controller's agent is to the API server.
pub(super) fn agent_user(identity: &Identity) -> String {
    format!("evenkeel:agent:{}", identity.name)
}

/// The active certificate alone: a signer refuses a file with several.
pub(super) fn signer_certificate(layout: &Layout, ca: CertificateAuthority) -> PathBuf {
    certificate(layout, format!("{}-signer", ca.file_stem()))
}

pub(super) fn service_account_verifiers(layout: &Layout) -> PathBuf {
    layout.pki().join("service-account.pub")
}

pub(super) fn local_kubeconfig(inputs: &Inputs, rendered: &Rendered, name: &str) -> Value {
    let layout = inputs.layout;
    let server = rendered.endpoint(ClientEndpoint::AnyApi).map(|address| format!("https://{address}"));
    let access = Access::Files {
        ca: &certificate(layout, CertificateAuthority::Kubernetes.file_stem()),
        certificate: &certificate(layout, name),
        key: &key(layout, name),
    };
    // A fixed name, so that renaming the cluster restarts nothing.
    evenkeel_pki::kubeconfig("evenkeel", &server.unwrap_or_default(), name, &access)
}

pub(super) fn render(inputs: &Inputs, out: &mut Rendered) -> Result<(), Error> {
    let layout = inputs.layout;
    let lifetime = inputs.config.cluster.certificates.lifetime.0;
    let owned = |(name, spec): (&str, CertificateSpec)| (name.to_owned(), spec);
    out.certificate_specs.extend(worker_certificates(inputs.node_id, inputs.identity, lifetime).into_iter().map(owned));
    let Some(secrets) = inputs.secrets else {
        out.private_file(
            certificate(layout, CertificateAuthority::Kubernetes.file_stem()),
            inputs.trusted(CertificateAuthority::Kubernetes)?,
        );
        return Ok(());
    };
    let datastores = &inputs.config.cluster.etcd.datastores;
    for ca in
        CertificateAuthority::ALL.into_iter().chain(datastores.keys().copied().map(CertificateAuthority::Datastore))
    {
        out.private_file(certificate(layout, ca.file_stem()), secrets.trusted(ca)?);
    }
    // The controller manager signs approved requests with these two.
    for ca in [CertificateAuthority::Kubernetes, CertificateAuthority::KubeletServing] {
        let signer = &secrets.ca(ca)?.active;
        out.private_file(signer_certificate(layout, ca), signer.certificate.clone());
        out.private_file(key(layout, ca.file_stem()), signer.key.expose().into());
    }
    out.private_file(key(layout, "service-account"), secrets.service_account.active.expose().into());
    out.private_file(service_account_verifiers(layout), secrets.service_account_verifiers()?);
    out.private_file(layout.admin_kubeconfig(), format!("{:#}\n", local_kubeconfig(inputs, out, ADMIN)));
    let specs = controller_certificates(inputs, out);
    out.certificate_specs.extend(specs.into_iter().map(owned));
    out.certificate_specs.extend(datastores.keys().flat_map(|name| datastore_certificates(inputs, *name)));
    Ok(())
}

fn own_names(identity: &Identity) -> BTreeSet<String> {
    identity.addresses().iter().map(ToString::to_string).chain([identity.name.clone()]).collect()
}

fn server_names(identity: &Identity) -> BTreeSet<String> {
    own_names(identity).into_iter().chain(["localhost".into(), "127.0.0.1".into()]).collect()
}

/// The certificates that every node has. A worker has no others.
pub fn worker_certificates(
    node_id: &str,
    identity: &Identity,
    lifetime: Duration,
) -> Vec<(&'static str, CertificateSpec)> {
    let of_this_node = |spec| CertificateSpec { node_group: Some(group_of(node_id)), ..spec };
    let kubelet = client_certificate(
        CertificateAuthority::Kubernetes,
        &format!("system:node:{}", identity.name),
        Some("system:nodes"),
        lifetime,
    );
    let server = CertificateSpec {
        ca: CertificateAuthority::KubeletServing,
        client: false,
        names: own_names(identity),
        ..kubelet.clone()
    };
    vec![
        (KUBELET, of_this_node(kubelet)),
        ("kubelet-server", server),
        (
            PROXY,
            of_this_node(client_certificate(CertificateAuthority::Kubernetes, "system:kube-proxy", None, lifetime)),
        ),
    ]
}

fn controller_certificates(inputs: &Inputs, rendered: &Rendered) -> Vec<(&'static str, CertificateSpec)> {
    use CertificateAuthority::*;
    let cluster = &inputs.config.cluster;
    let client =
        |ca, common_name: &str, group| client_certificate(ca, common_name, group, cluster.certificates.lifetime.0);
    let of_this_node = |spec| CertificateSpec { node_group: Some(group_of(inputs.node_id)), ..spec };
    let server = |ca, component: Component| {
        let mut names = server_names(inputs.identity);
        names.extend(rendered.address_of(component).map(|address| address.ip().to_string()));
        CertificateSpec { client: false, names, ..client(ca, component.name(), None) }
    };
    let mut api = server(Kubernetes, Component::KubeApiserver);
    api.names.extend(["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from));
    api.names.insert(format!("kubernetes.default.svc.{}", cluster.network.cluster_domain));
    api.names.insert(inputs.ranges.api_service().to_string());
    api.names.extend(cluster.api.extra_names.iter().cloned());
    // etcd presents its server certificate when it dials itself, and a peer certificate is used in both directions.
    let mut etcd = CertificateSpec { client: true, ..server(Etcd, Component::Etcd) };
    etcd.names.extend(rendered.endpoint(ClientEndpoint::EtcdPeer).map(|peer| peer.ip().to_string()));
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
        // The agent creates the RBAC rules and repairs them, so it cannot depend on them.
        (AGENT, of_this_node(client(Kubernetes, &agent_user(inputs.identity), Some("system:masters")))),
        (AGENT_ETCD_CLIENT, client(Etcd, "evenkeel-agent", None)),
    ]
}

fn datastore_certificates(inputs: &Inputs, name: DatastoreName) -> [(String, CertificateSpec); 3] {
    let cluster = &inputs.config.cluster;
    let datastore = EtcdCluster::Datastore(name);
    let client = |common_name| {
        client_certificate(CertificateAuthority::of(datastore), common_name, None, cluster.certificates.lifetime.0)
    };
    let peer = CertificateSpec { names: server_names(inputs.identity), ..client("etcd") };
    let mut server = peer.clone();
    server.names.extend(service_names(cluster, name));
    let [server_certificate, peer_certificate] = member_certificates(datastore);
    [(server_certificate, server), (peer_certificate, peer), (agent_certificate(datastore), client("evenkeel-agent"))]
}
