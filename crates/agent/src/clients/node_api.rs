//! Asks one member's own agent.

use std::time::Duration;

use anyhow::{Result, anyhow};
use evenkeel_api::membership::Member;
use evenkeel_pki::NodeKey;
use evenkeel_transport::Client;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;

const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// For a question to every member.
pub const ASKED_AT_ONCE: usize = 128;

pub async fn ask_node<T: DeserializeOwned>(key: &NodeKey, member: &Member, route: &str) -> Result<T> {
    within(ANSWERS_WITHIN, client(key, member)?.get(route)).await
}

pub async fn post_to_node<T: DeserializeOwned>(
    key: &NodeKey,
    member: &Member,
    route: &str,
    body: &impl Serialize,
    limit: Duration,
) -> Result<T> {
    within(limit, client(key, member)?.post(route, body)).await
}

fn client(key: &NodeKey, member: &Member) -> Result<Client> {
    Client::to_node(key, member.key, member.profile.endpoints.node_api)
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, evenkeel_transport::Error>>) -> Result<T> {
    let late = |_| anyhow!("its agent does not answer within {} s", limit.as_secs());
    Ok(timeout(limit, call).await.map_err(late)??)
}
