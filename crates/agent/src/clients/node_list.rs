//! Reads the Nodes a page at a time, and of each only what decisions depend on. Most of a Node is its list of images.

use anyhow::Result;
use kube::{
    Client,
    api::ListParams,
    core::{ListMeta, Request},
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Asking, plain::Metadata};
use crate::network::node_watch::NODES;

const PAGE: u32 = 100;

/// A Node whose status has only its conditions.
#[derive(Clone, Deserialize)]
pub struct Outline {
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
struct Status {
    #[serde(default)]
    conditions: Value,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<Outline>>,
}

impl From<Outline> for Value {
    fn from(Outline { metadata, spec, status }: Outline) -> Self {
        let status = Map::from_iter([("conditions".into(), status.conditions)]);
        let parts = [("kind", "Node".into()), ("metadata", metadata.into()), ("spec", spec), ("status", status.into())];
        parts.into_iter().collect::<Self>()
    }
}

/// One consistent list.
pub struct Pages {
    client: Client,
    /// Absent after the last page.
    next: Option<ListParams>,
    pub version: Option<String>,
}

impl Pages {
    pub fn of(client: &Client) -> Self {
        Self { client: client.clone(), next: Some(ListParams::default().limit(PAGE)), version: None }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Value>>> {
        let Some(params) = self.next.take() else { return Ok(None) };
        let page: Page = self.client.request(Request::new(NODES).list(&params)?).await.asking("list the Nodes")?;
        self.next = page.metadata.continue_.filter(|token| !token.is_empty()).map(|it| params.continue_token(&it));
        self.version = page.metadata.resource_version;
        Ok(Some(page.items.into_iter().flatten().map(Value::from).collect()))
    }
}

pub async fn all(client: &Client) -> Result<Vec<Value>> {
    let mut nodes = Vec::new();
    let mut pages = Pages::of(client);
    while let Some(page) = pages.next().await? {
        nodes.extend(page);
    }
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_str, json};

    use super::*;

    #[test]
    fn an_outline_has_no_images_and_is_not_spoilt_by_deep_managed_fields() {
        let deep = format!("{}{{}}{}", r#"{"f:a":"#.repeat(500), "}".repeat(500));
        let status = json!({"conditions": [{"type": "Ready"}], "images": [{"names": ["a"]}]});
        let node =
            format!(r#"{{"metadata":{{"name":"n2","managedFields":{deep}}},"spec":{{"a":1}},"status":{status}}}"#);
        assert_eq!(
            Value::from(from_str::<Outline>(&node).unwrap()),
            json!({
                "kind": "Node",
                "metadata": {"name": "n2"},
                "spec": {"a": 1},
                "status": {"conditions": [{"type": "Ready"}]},
            })
        );
    }
}
