//! The users and groups by which Kubernetes knows our certificates.

use std::{collections::BTreeSet, time::Duration};

use evenkeel_pki::{CertificateAuthority, CertificateSpec};

/// Bound to `cluster-admin` by RBAC. Unlike with `system:masters`, that can be revoked.
pub const ADMIN_GROUP: &str = "evenkeel:admins";

pub const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";

pub(crate) fn client_certificate(
    ca: CertificateAuthority,
    common_name: &str,
    group: Option<&str>,
    lifetime: Duration,
) -> CertificateSpec {
    let common_name = common_name.into();
    let organization = group.map(String::from);
    CertificateSpec { ca, common_name, organization, node_group: None, client: true, names: BTreeSet::new(), lifetime }
}
