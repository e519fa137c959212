//! Volumes that are directories on nodes: ours, and hostPath volumes that are recycled.
//!
//! Each action can be repeated, and names follow from the claim, so all controllers do this work side by side.

pub mod inventory;
pub mod local;
pub mod node;
pub mod recycler;
pub mod size;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod warnings;

use serde_json::{Value, json};

/// Each node gives this name to the helper image that it has built, so that a pod can name it for any node.
pub const HELPER_IMAGE: &str = "localhost/evenkeel/helper:local";
/// On every pod that works on a volume, with what it does.
pub const ACTION: &str = "evenkeel/volume-chore";
const HOSTNAME: &str = "kubernetes.io/hostname";
const MOUNT: &str = "/volume";

pub struct ObservedVolumes<'a> {
    pub claims: &'a [Value],
    pub volumes: &'a [Value],
    pub classes: &'a [Value],
    /// Those with the label [`CHORE`]. They are read before the volumes.
    pub pods: &'a [Value],
    pub nodes: &'a [Value],
    pub recycler: &'a evenkeel_config::Recycler,
    /// The cluster has one node, and is not known to have had another.
    pub has_one_host: bool,
    /// In RFC 3339. A pod that its kubelet has refused is tried again only once it is from before this.
    pub a_while_ago: &'a str,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VolumeAction {
    Create(Value),
    Delete(Value),
    /// The object, and a merge patch for it.
    Patch(Value, Value),
    /// The same, for its status.
    PatchStatus(Value, Value),
    /// Ends the pod as failed, with this message.
    Fail(Value, String),
    /// An Event on the object.
    Warn(Value, String),
}

#[derive(Debug, Default, PartialEq)]
pub struct Work {
    /// For the nodes. Their answers bring more actions.
    pub orders: Vec<local::Order>,
    /// For the API server.
    pub actions: Vec<VolumeAction>,
}

pub fn work(scene: &ObservedVolumes) -> Work {
    let templates = takeover::Templates::of(scene.recycler);
    let mut work = local::work(scene);
    work.actions.extend(recycler::actions(scene, &templates));
    work.actions.extend(takeover::actions(scene, &templates));
    work
}

/// Whether a change to this claim or volume may bring an action or end one.
pub fn is_worth_a_look(object: &Value) -> bool {
    local::is_wanting(object)
        || local::wants_more(object)
        || local::is_doomed(object)
        || !object["spec"]["local"].is_null()
        || object["spec"]["persistentVolumeReclaimPolicy"] == "Recycle"
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn named<'a>(objects: &'a [Value], wanted: &str) -> Option<&'a Value> {
    objects.iter().find(|object| name(object) == wanted)
}

/// The spec of a pod that runs the helper on its one volume, as root but with few of root's powers.
fn helper_spec(image: Option<&str>, args: &[&str], mut volume: Value) -> Value {
    volume["name"] = "volume".into();
    let powers = json!({"drop": ["ALL"], "add": ["DAC_OVERRIDE", "FOWNER"]});
    json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "tolerations": [{"operator": "Exists"}],
        "volumes": [volume],
        "containers": [{
            "name": "helper",
            "image": image.unwrap_or(HELPER_IMAGE),
            "imagePullPolicy": if image.is_some() { "IfNotPresent" } else { "Never" },
            "args": args,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "volume", "mountPath": MOUNT}],
            "securityContext": {
                "runAsUser": 0,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": powers,
                // Under SELinux, only this type may touch a host's files whoever has labelled them.
                "seLinuxOptions": {"type": "spc_t"},
            },
        }],
    })
}

/// The node that a volume's affinity names, if it names only one.
fn only_host(volume: &Value) -> Option<&str> {
    let terms = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"].as_array()?;
    let [term] = &terms[..] else { return None };
    let rules = term["matchExpressions"].as_array()?;
    let rule = rules.iter().find(|rule| rule["key"] == HOSTNAME && rule["operator"] == "In")?;
    let [host] = &rule["values"].as_array()?[..] else { return None };
    host.as_str()
}

/// The Nodes that a volume's affinity allows. Absent: it has none.
fn hosts_of<'a>(volume: &Value, nodes: &'a [Value]) -> Option<Vec<&'a Value>> {
    let meets = |found: &Value, rule: &Value| {
        let values = || rule["values"].as_array().into_iter().flatten();
        let number = |value: &Value| value.as_str()?.parse::<i64>().ok();
        let order = number(found).zip(values().next().and_then(number)).map(|(found, given)| found.cmp(&given));
        match rule["operator"].as_str().unwrap_or_default() {
            "In" => values().any(|value| value == found),
            "NotIn" => values().all(|value| value != found),
            "Exists" => !found.is_null(),
            "DoesNotExist" => found.is_null(),
            "Gt" => order.is_some_and(|order| order.is_gt()),
            "Lt" => order.is_some_and(|order| order.is_lt()),
            _ => false,
        }
    };
    let fits = |node: &Value, term: &Value| {
        let rules = |key: &str| term[key].as_array().into_iter().flatten();
        let label = |rule: &Value| &node["metadata"]["labels"][rule["key"].as_str().unwrap_or_default()];
        rules("matchExpressions").chain(rules("matchFields")).next().is_some()
            && rules("matchExpressions").all(|rule| meets(label(rule), rule))
            && rules("matchFields").all(|rule| meets(&node["metadata"]["name"], rule))
    };
    let terms = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"].as_array()?;
    Some(nodes.iter().filter(|node| terms.iter().any(|term| fits(node, term))).collect())
}
