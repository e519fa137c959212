//! Asks one member's own agent.

use std::time::Duration;

use anyhow::{Result, anyhow};
use evenkeel_pki::NodeKey;
use evenkeel_plan::roster::Member;
use evenkeel_wire::Client;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

pub async fn ask_node<T: DeserializeOwned>(key: &NodeKey, member: &Member, route: &str, limit: Duration) -> Result<T> {
    let client = Client::to_node(key, member.key, member.profile.endpoints.node_api)?;
    let late = |_| anyhow!("its agent does not answer within {} s", limit.as_secs());
    Ok(timeout(limit, client.get(route)).await.map_err(late)??)
}
