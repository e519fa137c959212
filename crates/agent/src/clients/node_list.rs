//! A consistent list of the Nodes, for decisions that the cache of `node_watch` is not fresh enough for.
//!
//! It is read a page at a time, and without each Node's list of images, which is most of a Node.

use std::collections::BTreeMap;

use anyhow::Result;
use evenkeel_plan::kubernetes::views::Node;
use kube::{
    Api, Client,
    api::{DynamicObject, ListParams},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{
    RequestContext,
    kube_api::{self, list_page},
    plain::Metadata,
};

pub(super) const PAGE_SIZE: u32 = 100;

/// A Node whose status has only its conditions.
#[derive(Deserialize)]
struct Outline {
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

impl From<Outline> for Value {
    fn from(Outline { metadata, spec, status }: Outline) -> Self {
        let status = Map::from_iter([("conditions".into(), status.conditions)]);
        let parts = [("kind", "Node".into()), ("metadata", metadata.into()), ("spec", spec), ("status", status.into())];
        parts.into_iter().collect::<Self>()
    }
}

pub struct Pages {
    nodes: Api<DynamicObject>,
    /// Absent after the last page.
    next: Option<ListParams>,
}

impl Pages {
    pub fn of(client: &Client) -> Self {
        Self { nodes: kube_api::nodes(client), next: Some(ListParams::default().limit(PAGE_SIZE)) }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Value>>> {
        let page = self.next_as::<Outline>().await?;
        Ok(page.map(|nodes| nodes.into_iter().map(Value::from).collect()))
    }

    pub async fn next_as<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>> {
        let Some(params) = self.next.take() else { return Ok(None) };
        let page = list_page(&self.nodes, &params).await.failed_to("list the Nodes")?;
        self.next = page.next;
        Ok(Some(page.items))
    }
}

/// One part of every Node, by the Node's name.
pub async fn by_name<T>(client: &Client, part: fn(&Node) -> T) -> Result<BTreeMap<String, T>> {
    let mut parts = BTreeMap::new();
    let mut pages = Pages::of(client);
    while let Some(page) = pages.next_as::<Node>().await? {
        for node in page {
            parts.insert(node.metadata.name.clone(), part(&node));
        }
    }
    Ok(parts)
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
    fn an_outline_has_no_images_and_survives_deep_managed_fields() {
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
