//! Gives a token to a host that runs its file from `site build`.

use anyhow::anyhow;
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

pub async fn token(visit: Authenticated, body: Body) -> Answer<String> {
    let claim: Claim = body.read()?;
    claim.check_key(&visit.store_context.cluster, visit.key)?;
    let node_api = claim.listed_at(&settled(&visit).await?.1.config)?;
    // So a file works only at its host's address, and an earlier node there is known to be gone.
    let found = key_at(&visit.store_context.key, node_api).await;
    if found.as_ref().ok() != Some(&visit.key) {
        let why = found.map_or_else(|error| format!("{error:#}"), |_| "another host answers there".into());
        let refusal = Code::Conflict.because(format!("a controller cannot reach this host at {node_api}: {why}"));
        return Err(refusal.hint(format!("let the controllers through to TCP port {}", node_api.port())).into());
    }
    if let Some(node_request) = claim.predecessor(visit.membership())? {
        let me =
            visit.membership().members.get(&visit.store_context.node_id).ok_or(anyhow!("this controller has left"))?;
        let pending = requests::node_request(&visit.cluster_store, me, node_request).await?.pending.unwrap_or_default();
        return Err(anyhow!("the cluster is removing the node that this host was: {pending}").into());
    }
    let token = Token { id: claim.token_id(), ..generate(&visit)? };
    visit
        .cluster_store
        .change(|membership| claim::issue(membership, &claim, token_hash(&token.secret), unix_time()))
        .await?;
    info!("made the {} token {} for the site's host {}", claim.role, token.id, claim.identity.name);
    Ok(Json(token.encode()))
}
