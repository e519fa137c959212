//! Gives a token to a host that runs its file from `site build`.

use anyhow::{Context, anyhow};
use axum::Json;
use evenkeel_api::node_api::Code;
use evenkeel_pki::{Token, token_hash};
use evenkeel_plan::site::claim::{self, Claim};
use evenkeel_transport::key_at;
use tracing::info;

use crate::{
    membership::{join_routes::settled, requests, token_routes::generate},
    server::routes::{Answer, Authenticated, Body},
    unix_time,
};

pub async fn token(call: Authenticated, body: Body) -> Answer<String> {
    let claim: Claim = body.read()?;
    claim.check_key(&call.store_context.cluster, call.key)?;
    let node_api = claim.listed_at(&settled(&call).await?.1.config)?;
    // Calling back proves that the file runs at its host's address, and that an earlier node there is gone.
    let found = key_at(&call.store_context.key, node_api).await;
    if found.as_ref().ok() != Some(&call.key) {
        let why = found.map_or_else(|error| format!("{error:#}"), |_| "another host answers there".into());
        let refusal = Code::Conflict.because(format!("a controller cannot reach this host at {node_api}: {why}"));
        return Err(refusal.hint(format!("let the controllers through to TCP port {}", node_api.port())).into());
    }
    if let Some(removal) = claim.predecessor(call.membership())? {
        let me = call.membership().members.get(&call.store_context.node_id).context("this controller has left")?;
        let pending = requests::node_request(&call.cluster_store, me, removal).await?.pending.unwrap_or_default();
        return Err(anyhow!("the cluster is removing the node that this host was: {pending}").into());
    }
    let token = Token { id: claim.token_id(), ..generate(&call)? };
    call.cluster_store
        .change(|membership| claim::issue(membership, &claim, token_hash(&token.secret), unix_time()))
        .await?;
    info!("made the {} token {} for the site's host {}", claim.role, token.id, claim.identity.name);
    Ok(Json(token.encode()))
}
