//! Reads Kubernetes objects as JSON, without their `managedFields`.
//!
//! A kubelet can nest those of its Node or its mirror pods deeper than serde_json reads, which would fail every list
//! that holds one. Skipping a value has no such limit.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

#[derive(Clone, Deserialize)]
pub struct Plain {
    metadata: Metadata,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Deserialize)]
pub struct Metadata {
    #[serde(default, rename = "managedFields")]
    _skipped: IgnoredAny,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Deserialize)]
pub struct Page {
    items: Option<Vec<Plain>>,
}

impl From<Plain> for Value {
    fn from(Plain { metadata, mut rest }: Plain) -> Self {
        rest.insert("metadata".into(), metadata.into());
        rest.into()
    }
}

impl From<Metadata> for Value {
    fn from(metadata: Metadata) -> Self {
        metadata.rest.into()
    }
}

impl Page {
    pub fn take_items(&mut self) -> Vec<Value> {
        self.items.take().into_iter().flatten().map(Value::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use kube::api::WatchEvent;
    use serde_json::{from_str, json};

    use super::*;

    #[test]
    fn a_node_with_deep_managed_fields_breaks_no_list_and_no_watch() {
        let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(500), "}".repeat(500));
        let node =
            format!(r#"{{"metadata":{{"name":"n2","managedFields":[{{"fieldsV1":{deep}}}]}},"spec":{{"a":1}}}}"#);
        assert!(from_str::<Value>(&node).is_err());
        let wanted = json!({"metadata": {"name": "n2"}, "spec": {"a": 1}});

        let list = format!(r#"{{"metadata":{{}},"items":[{node},{wanted}]}}"#);
        assert_eq!(from_str::<Page>(&list).unwrap().take_items(), [wanted.clone(), wanted.clone()]);
        let event = from_str::<WatchEvent<Plain>>(&format!(r#"{{"type":"MODIFIED","object":{node}}}"#));
        let Ok(WatchEvent::Modified(modified)) = event else { panic!("the event cannot be read") };
        assert_eq!(Value::from(modified), wanted);
    }
}
