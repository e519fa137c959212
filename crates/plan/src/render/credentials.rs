//! Who is who: each identity on a node, with no more rights than its work needs.

use std::{collections::BTreeSet, path::PathBuf};

use evenkeel_config::Component;
use evenkeel_pki::{Access, Authority, Error, Leaf};
use serde_json::Value;

use super::{Inputs, Rendered};
use crate::layout::Layout;

pub const ADMIN: &str = "admin";
/// Bound to `cluster-admin` by RBAC. Unlike with `system:masters`, that can be taken back.
pub const ADMIN_GROUP: &str = "evenkeel:admins";
pub const AGENT: &str = "agent";
pub const AGENT_ETCD_CLIENT: &str = "agent-etcd-client";
pub const FRONT_PROXY_CLIENT: &str = "front-proxy-client";
pub const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";

pub fn certificate(layout: &Layout, name: &str) -> PathBuf {
    layout.pki().join(format!("{name}.crt"))
}

pub fn key(layout: &Layout, name: &str) -> PathBuf {
    layout.pki().join(format!("{name}.key"))
}

/// The active certificate alone: a signer refuses a file with several.
pub(super) fn signer_certificate(layout: &Layout, authority: Authority) -> PathBuf {
    certificate(layout, &format!("{}-signer", authority.file_stem()))
}

pub(super) fn service_account_verifiers(layout: &Layout) -> PathBuf {
    layout.pki().join("service-account.pub")
}

pub(super) fn local_kubeconfig(inputs: &Inputs, rendered: &Rendered, leaf: &str) -> Value {
    let layout = inputs.layout;
    let server = rendered.address_of(Component::KubeApiserver).map(|address| format!("https://{address}"));
    let access = Access::Files {
        ca: &certificate(layout, Authority::Kubernetes.file_stem()),
        certificate: &certificate(layout, leaf),
        key: &key(layout, leaf),
    };
    // A fixed name, so that renaming the cluster restarts nothing.
    evenkeel_pki::kubeconfig("evenkeel", &server.unwrap_or_default(), leaf, &access)
}

pub(super) fn render(inputs: &Inputs, out: &mut Rendered) -> Result<(), Error> {
    let (layout, secrets) = (inputs.layout, inputs.secrets);
    for authority in Authority::ALL {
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
    out.leaves = leaves(inputs, out).into_iter().collect();
    Ok(())
}

fn leaves(inputs: &Inputs, rendered: &Rendered) -> Vec<(&'static str, Leaf)> {
    use Authority::*;
    let (cluster, name) = (&inputs.config.cluster, &inputs.identity.name);
    let client = |authority, common_name: &str, group: Option<&str>| Leaf {
        authority,
        common_name: common_name.into(),
        organization: group.map(String::from),
        client: true,
        names: BTreeSet::new(),
        lifetime: cluster.certificates.lifetime.0,
    };
    let own_names = BTreeSet::from([name.clone(), inputs.identity.address.to_string()]);
    let server = |authority, component: Component| {
        let mut names = own_names.clone();
        names.extend(["localhost".into(), "127.0.0.1".into()]);
        names.extend(rendered.address_of(component).map(|address| address.ip().to_string()));
        Leaf { client: false, names, ..client(authority, component.name(), None) }
    };
    let mut api = server(Kubernetes, Component::KubeApiserver);
    api.names.extend(["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from));
    api.names.insert(format!("kubernetes.default.svc.{}", cluster.network.cluster_domain));
    api.names.insert(inputs.ranges.api_service().to_string());
    api.names.extend(cluster.api.extra_names.iter().cloned());
    let kubelet = client(Kubernetes, &format!("system:node:{name}"), Some("system:nodes"));
    // etcd shows its serving certificate when it dials itself, and a peer's serves in both directions.
    let etcd = Leaf { client: true, ..server(Etcd, Component::Etcd) };
    vec![
        ("etcd-server", etcd.clone()),
        ("etcd-peer", etcd),
        ("kube-apiserver", api),
        ("kube-apiserver-etcd-client", client(Etcd, "kube-apiserver", None)),
        (KUBELET_CLIENT, client(Kubernetes, KUBELET_CLIENT, None)),
        (FRONT_PROXY_CLIENT, client(FrontProxy, FRONT_PROXY_CLIENT, None)),
        ("kube-controller-manager", client(Kubernetes, "system:kube-controller-manager", None)),
        ("kube-controller-manager-server", server(Kubernetes, Component::KubeControllerManager)),
        ("kube-scheduler", client(Kubernetes, "system:kube-scheduler", None)),
        ("kube-scheduler-server", server(Kubernetes, Component::KubeScheduler)),
        (
            "kubelet-server",
            Leaf { authority: KubeletServing, client: false, names: own_names.clone(), ..kubelet.clone() },
        ),
        ("kubelet", kubelet),
        ("kube-proxy", client(Kubernetes, "system:kube-proxy", None)),
        (ADMIN, client(Kubernetes, "evenkeel:admin", Some(ADMIN_GROUP))),
        // The agent makes the RBAC rules and repairs them, so it cannot depend on them.
        (AGENT, client(Kubernetes, &format!("evenkeel:agent:{name}"), Some("system:masters"))),
        (AGENT_ETCD_CLIENT, client(Etcd, "evenkeel-agent", None)),
        ("node", Leaf { names: own_names.clone(), ..client(NodeApi, inputs.node_id, Some("controller")) }),
    ]
}
