//! Has the API server store every Secret again, with the key that it encrypts with now.

use anyhow::{Context, Result, ensure};
use evenkeel_plan::{
    kubernetes::views::{Metadata, Object},
    rollout::phases::is_encrypted_with,
};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::ListParams;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::clients::{
    Clients, RequestContext,
    kube_api::{api, list_page, patch_as},
};

/// Small, because a Secret can hold a megabyte.
const PAGE_SIZE: u32 = 32;
const REWRITES_AT_ONCE: usize = 4;

/// A Secret that is created meanwhile has the new key anyway. One that has it is left alone, so a second run is short.
pub async fn rewrite_secrets(clients: &Clients, key: &str) -> Result<()> {
    let secrets = api(&clients.kube, "v1", "Secret", None);
    let mut next = Some(ListParams::default().limit(PAGE_SIZE));
    while let Some(params) = next {
        let page = list_page::<Object>(&secrets, &params).await.failed_to("list the Secrets")?;
        let rewrites: Vec<_> = page.items.iter().map(|secret| rewrite(clients, &secret.metadata, key)).collect();
        stream::iter(rewrites).buffer_unordered(REWRITES_AT_ONCE).try_collect::<()>().await?;
        next = page.next;
    }
    Ok(())
}

async fn rewrite(clients: &Clients, secret: &Metadata, key: &str) -> Result<()> {
    let namespace = secret.namespace.as_deref().context("a Secret has no namespace")?;
    let name = &secret.name;
    // Absent under another `--etcd-prefix`, or once it is deleted.
    let has_key = async || {
        let stored = clients.etcd()?.one(&format!("/registry/secrets/{namespace}/{name}")).await?;
        anyhow::Ok(stored.into_values().next().map(|entry| is_encrypted_with(&entry.value, key)))
    };
    if has_key().await? == Some(true) {
        return Ok(());
    }
    // The API server stores even an unchanged object, if it has read that with a key that is no longer the first.
    let secrets = api(&clients.kube, "v1", "Secret", Some(namespace));
    match patch_as::<IgnoredAny>(&secrets, name, json!({})).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => return Ok(()),
        answer => answer.failed_to(&format!("rewrite the Secret {namespace}/{name}"))?,
    };
    ensure!(has_key().await? != Some(false), "the Secret {namespace}/{name} is still encrypted with another key");
    Ok(())
}
