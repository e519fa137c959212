//! The Kubernetes objects that a cluster needs: RBAC for our identities, and how to tell that an object is in place.

pub mod datastores;
pub mod dns;
pub mod policy;
mod probing;
pub mod runtime_classes;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use self::probing::PROBE_ACCOUNT;
pub use self::probing::{
    PROBE_OF, ProbePod, ProbeWarning, fills_subnet, is_full, probe, probe_label, probe_labels, probe_pod,
};
use super::identities::{ADMIN_GROUP, KUBELET_CLIENT};

pub const NAMESPACE: &str = "kube-system";
pub const DNS_DEPLOYMENT: &str = "coredns";
/// Changes with the object, so that a field that we no longer set is noticed too.
const DIGEST: &str = "evenkeel/digest";

pub fn all() -> Vec<Value> {
    let mut objects = vec![
        binding("evenkeel:admins", "cluster-admin", json!({"kind": "Group", "name": ADMIN_GROUP})),
        binding("evenkeel:kubelet-api", "system:kubelet-api-admin", json!({"kind": "User", "name": KUBELET_CLIENT})),
        json!({
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": PROBE_ACCOUNT, "namespace": NAMESPACE},
            "automountServiceAccountToken": false,
        }),
    ];
    for object in &mut objects {
        stamp(object);
    }
    objects
}

/// Labels the object as ours, and annotates it with its digest.
fn stamp(object: &mut Value) {
    object["metadata"]["labels"]["app.kubernetes.io/managed-by"] = "evenkeel".into();
    let sum = digest(&SHA256, object.to_string().as_bytes());
    object["metadata"]["annotations"][DIGEST] = hex::encode(&sum.as_ref()[..8]).into();
}

/// Whether `found` has every field of `wanted`. The API server adds defaults, and other tools their own fields.
pub fn satisfies(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(_), Value::Object(wanted)) => wanted.iter().all(|(key, value)| satisfies(&found[key], value)),
        (Value::Array(found), Value::Array(wanted)) => {
            wanted.iter().all(|wanted| found.iter().any(|found| satisfies(found, wanted)))
        }
        _ => found == wanted,
    }
}

fn binding(name: &str, role: &str, subject: Value) -> Value {
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": name},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [subject],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn added_fields_satisfy_and_changed_or_lost_ones_do_not() {
        let wanted = json!({"spec": {"ports": [{"port": 53}]}});
        assert!(satisfies(
            &json!({"status": 1, "spec": {"ports": [{"port": 80}, {"port": 53, "name": "dns"}]}}),
            &wanted
        ));
        assert!(!satisfies(&json!({"spec": {"ports": [{"port": 54}]}}), &wanted));
        assert!(!satisfies(&json!({"spec": {}}), &wanted));
    }
}
