//! Has the API server store every Secret again, with the key that it encrypts with now.

use anyhow::{Context, Result, ensure};
use evenkeel_plan::rollout::phases::is_encrypted_with;
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    api::{ListParams, Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};

use crate::clients::{Asking, Clients, kube_api::api, plain::Page};

/// A Secret can have a megabyte.
const PAGE: u32 = 32;
const AT_ONCE: usize = 4;

/// A Secret that is made meanwhile has the new key anyway. One that has it is left alone, so a second run is short.
pub async fn rewrite_secrets(clients: &Clients, key: &str) -> Result<()> {
    let secrets = api(&clients.kube, "v1", "Secret", None);
    let mut which = ListParams::default().limit(PAGE);
    loop {
        let request = Request::new(secrets.resource_url()).list(&which)?;
        let mut page = clients.kube.request::<Page>(request).await.asking("list the Secrets")?;
        let listed = page.take_items();
        let each: Vec<_> = listed.iter().map(|secret| rewrite(clients, secret, key)).collect();
        stream::iter(each).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        which.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if which.continue_token.is_none() {
            return Ok(());
        }
    }
}

async fn rewrite(clients: &Clients, secret: &Value, key: &str) -> Result<()> {
    let field = |field: &str| secret["metadata"][field].as_str().context("a Secret has no name");
    let namespace = field("namespace")?;
    let name = field("name")?;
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
    let request =
        Request::new(secrets.resource_url()).patch(name, &PatchParams::default(), &Patch::Merge(json!({})))?;
    match clients.kube.request_text(request).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => return Ok(()),
        answer => answer.asking(&format!("rewrite the Secret {namespace}/{name}"))?,
    };
    ensure!(has_key().await? != Some(false), "the Secret {namespace}/{name} is still encrypted with another key");
    Ok(())
}
