//! Asks one member's own agent.

use std::time::Duration;

use anyhow::{Result, anyhow};
use evenkeel_pki::NodeKey;
use evenkeel_plan::roster::Member;
use evenkeel_wire::Client;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// For a question to every member.
pub const ASKED_AT_ONCE: usize = 128;

pub async fn ask_node<T: DeserializeOwned>(key: &NodeKey, member: &Member, route: &str) -> Result<T> {
    let client = Client::to_node(key, member.key, member.profile.endpoints.node_api)?;
    let late = |_| anyhow!("its agent does not answer within {} s", ANSWERS_WITHIN.as_secs());
    Ok(timeout(ANSWERS_WITHIN, client.get(route)).await.map_err(late)??)
}
