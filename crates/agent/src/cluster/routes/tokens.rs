//! Making, listing and revoking tokens.

use axum::{Json, extract::Path};
use evenkeel_pki::{Authority, Token, token_hash};
use evenkeel_plan::{
    admission::{self, rights},
    node_api::{TokenInfo, TokenOrder},
    tokens,
};
use tracing::info;

use super::{Answer, Body, Visit};
use crate::unix_time;

pub async fn list(visit: Visit) -> Answer<Vec<TokenInfo>> {
    rights::may_govern(visit.member()?)?;
    Ok(Json(tokens::list(visit.roster(), unix_time())))
}

pub async fn create(visit: Visit, body: Body) -> Answer<String> {
    rights::may_govern(visit.member()?)?;
    let (order, token): (TokenOrder, _) = (body.read()?, generate(&visit)?);
    let created = visit.office.change(|roster| {
        rights::may_govern(admission::member_with(roster, visit.key)?)?;
        tokens::create(roster, &order, &token.id, token_hash(&token.secret), unix_time())
    });
    created.await?;
    info!("made the {} token {} for {}", order.role, token.id, visit.member()?.identity.name);
    Ok(Json(token.encode()))
}

pub(super) fn generate(visit: &Visit) -> anyhow::Result<Token> {
    let pins = evenkeel_pki::pins(&visit.charter.secrets.trusted(Authority::NodeApi)?)?;
    Ok(Token::generate(tokens::addresses(visit.roster(), &visit.charter.node_id), pins)?)
}

pub async fn revoke(visit: Visit, Path(id): Path<String>) -> Answer<()> {
    rights::may_govern(visit.member()?)?;
    visit.office.change(|roster| tokens::revoke(roster, &id, unix_time())).await?;
    info!("revoked the token {id} for {}", visit.member()?.identity.name);
    Ok(Json(()))
}
