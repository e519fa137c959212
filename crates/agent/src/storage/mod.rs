//! Provisions local volumes, and keeps them mounted. The decisions are in `evenkeel_plan::storage`.

mod actions;
pub mod inventory;
pub mod mounts;
pub mod provisioner;
mod watches;

use anyhow::Result;
use evenkeel_plan::{kubernetes::json_view::read_all, storage::objects::Object};
use kube::{Client, api::ListParams};
use serde::de::DeserializeOwned;

use crate::clients::kube_api;

/// A consistent read from the API server, across all namespaces. `labels` is a selector, and may be empty.
async fn list<T: Object + DeserializeOwned + Default>(
    client: &Client,
    api_version: &str,
    labels: &str,
) -> Result<Vec<T>> {
    let api = kube_api::api(client, api_version, T::KIND, None);
    Ok(read_all(&kube_api::list(&api, &ListParams::default().labels(labels)).await?))
}
