//! Static pods that the kubelet would not run.

use serde_json::Value;

use crate::{Config, Host, manifest, report::Report};

/// The keys of a Pod's spec that refer to an object in the API.
const REFERENCES: [&str; 17] = [
    "azureFile",
    "clusterTrustBundle",
    "configMap",
    "configMapKeyRef",
    "configMapRef",
    "csi",
    "ephemeral",
    "imagePullSecrets",
    "persistentVolumeClaim",
    "podCertificate",
    "resourceClaims",
    "secret",
    "secretKeyRef",
    "secretRef",
    "serviceAccount",
    "serviceAccountName",
    "serviceAccountToken",
];

/// Only a warning, because an older kubelet runs some of these pods, and the config need not say which it has.
pub fn check(config: &Config, report: &mut Report) {
    host(&config.cluster.host, "host", report);
    for (index, node) in config.nodes.iter().enumerate() {
        host(&node.host, &format!("nodes.{index}.host"), report);
    }
}

fn host(host: &Host, at: &str, report: &mut Report) {
    for (name, pod) in &host.static_pods {
        let Some(Ok(pod)) = pod.manifest.as_deref().map(manifest::pod) else { continue };
        if let Some(key) = first_reference(&pod["spec"]) {
            let message = format!("from Kubernetes 1.34 on, the kubelet runs no static pod that has `{key}`");
            let hint = "give it files from host.files through a hostPath volume, or make it a DaemonSet in an add-on";
            report.warn(&format!("{at}.staticPods.{name}.manifest"), message, hint);
        }
    }
}

fn first_reference(value: &Value) -> Option<&str> {
    let is_empty = |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
    match value {
        Value::Array(items) => items.iter().find_map(first_reference),
        Value::Object(map) => map.iter().find_map(|(key, value)| {
            if REFERENCES.contains(&key.as_str()) && !is_empty(value) {
                Some(key.as_str())
            } else {
                first_reference(value)
            }
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn warnings(mut spec: Value) -> Vec<String> {
        spec["containers"] = json!([{"name": "a", "image": "a"}]);
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec});
        let config = json!({"host": {"staticPods": {"a": {"manifest": pod.to_string()}}}}).to_string();
        let loaded = crate::load("c.yaml", config.as_bytes(), &|_| Err(std::io::ErrorKind::NotFound.into())).unwrap();
        loaded.warnings.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_reference_to_an_api_object_is_warned_of() {
        let found = warnings(json!({"volumes": [{"name": "a", "configMap": {"name": "a"}}]}));
        assert!(
            matches!(&found[..], [one] if one.contains("host.staticPods.a") && one.contains("`configMap`")),
            "{found:?}"
        );
        assert_eq!(warnings(json!({"serviceAccountName": "a"})).len(), 1);
        let on_its_own = json!({"imagePullSecrets": [], "volumes": [{"name": "secret", "hostPath": {"path": "/a"}}]});
        assert_eq!(warnings(on_its_own), [""; 0]);
    }
}
