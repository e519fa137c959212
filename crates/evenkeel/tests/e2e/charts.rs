//! Charts and manifests for the add-on tests, and the commands that inspect them.

use serde_json::{Value, json};

use crate::{
    fixtures::{BUSYBOX, pod, web},
    harness::Node,
};

const DEFINITION: &str = "apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: PLURAL.lab.test}
spec:
  group: lab.test
  scope: Namespaced
  names: {kind: KIND, plural: PLURAL}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

pub fn definition(kind: &str) -> String {
    DEFINITION.replace("KIND", kind).replace("PLURAL", &format!("{}s", kind.to_lowercase()))
}

pub fn head(name: &str) -> String {
    format!("{{apiVersion: v2, name: {name}, version: 1.0.0}}")
}

/// An add-on of one ConfigMap, which has its name.
pub fn config_map(name: &str) -> Value {
    json!({"manifests": json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}).to_string()})
}

/// A chart whose install lasts until its host has the file `/srv/gate/open`.
pub fn gated_chart() -> Value {
    let wait = "until test -e /gate/open; do sleep 0.2; done";
    let mut hook = pod("gate", BUSYBOX, wait);
    hook["metadata"]["annotations"] = json!({"helm.sh/hook": "post-install"});
    hook["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "gate", "mountPath": "/gate"}]);
    hook["spec"]["volumes"] = json!([{"name": "gate", "hostPath": {"path": "/srv/gate", "type": "DirectoryOrCreate"}}]);
    let files = json!({
        "Chart.yaml": head("gated"),
        "templates/hook.yaml": hook.to_string(),
        "templates/map.yaml": config_map("gated")["manifests"],
    });
    json!({"chartFiles": files})
}

impl Node {
    /// `base` defines Widgets. `app` has one, and runs [`web`] on a claim. `extras` is a directory of manifests.
    pub fn write_charts(&self) {
        let claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
            spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}";
        let workload = web(BUSYBOX, 1)
            .replace("emptyDir: {}", "persistentVolumeClaim: {claimName: data}")
            .replace("echo serving;", "{{ .Values.command }};");
        let widget = "{apiVersion: lab.test/v1, kind: Widget, metadata: {name: one}, colour: '{{ .Values.colour }}'}";
        for (path, text) in [
            ("base/Chart.yaml", head("base")),
            ("base/crds/widget.yaml", definition("Widget")),
            ("app/Chart.yaml", head("app")),
            ("app/values.yaml", "{colour: red, command: echo serving}".into()),
            ("app/templates/claim.yaml", claim.into()),
            ("app/templates/web.yaml", workload),
            ("app/templates/widget.yaml", widget.into()),
            // The object comes before its definition.
            ("extras/a.yaml", "{apiVersion: lab.test/v1, kind: Gadget, metadata: {name: one}, size: 1}".into()),
            ("extras/b.yaml", definition("Gadget")),
        ] {
            self.host.write(format!("/root/{path}"), text).unwrap();
        }
        self.sh("tar czf base.tgz base");
    }

    /// The number of the release's deployed revision, as the installed tool has it.
    #[track_caller]
    pub fn revision(&self, release: &str) -> u64 {
        let listed: Vec<Value> = self.json("helm list --all-namespaces --deployed -o json");
        let found =
            listed.iter().find(|entry| entry["name"] == release).unwrap_or_else(|| panic!("{release}: {listed:?}"));
        found["revision"].as_str().unwrap().parse().unwrap()
    }
}
