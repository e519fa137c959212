//! Making, listing and revoking tokens.

use axum::{Json, extract::Path};
use evenkeel_api::node_api::{TokenInfo, TokenRequest};
use evenkeel_pki::{CertificateAuthority, Token, token_hash};
use evenkeel_plan::membership::{
    admission::{self, authorization},
    tokens,
};
use tracing::info;

use crate::{
    server::routes::{Answer, Authenticated, Body},
    unix_time,
};

pub async fn list(call: Authenticated) -> Answer<Vec<TokenInfo>> {
    authorization::require_serving_controller(call.member()?)?;
    Ok(Json(tokens::list(call.membership(), unix_time())))
}

pub async fn create(call: Authenticated, body: Body) -> Answer<String> {
    authorization::require_serving_controller(call.member()?)?;
    let order: TokenRequest = body.read()?;
    let token = generate(&call)?;
    let created = call.cluster_store.change(|membership| {
        authorization::require_serving_controller(admission::member_with(membership, call.key)?)?;
        tokens::create(membership, &order, &token.id, token_hash(&token.secret), unix_time())
    });
    created.await?;
    info!("made the {} token {} for {}", order.role, token.id, call.member()?.identity.name);
    Ok(Json(token.encode()))
}

pub fn generate(call: &Authenticated) -> anyhow::Result<Token> {
    let pins = evenkeel_pki::pins(&call.store_context.secrets.trusted(CertificateAuthority::NodeApi)?)?;
    Ok(Token::generate(tokens::addresses(call.membership(), &call.store_context.node_id), pins)?)
}

pub async fn revoke(call: Authenticated, Path(id): Path<String>) -> Answer<()> {
    authorization::require_serving_controller(call.member()?)?;
    call.cluster_store.change(|membership| tokens::revoke(membership, &id, unix_time())).await?;
    info!("revoked the token {id} for {}", call.member()?.identity.name);
    Ok(Json(()))
}
