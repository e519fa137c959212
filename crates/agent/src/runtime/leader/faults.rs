//! The reads and writes of the cluster record that are failing, which `rollout status` and the condition `leader` show.
//!
//! They are kept in memory, because the record is what cannot be written.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, anyhow};
use axum::{Json, Router, extract::State, routing::get};
use evenkeel_api::{
    membership::{Membership, Role},
    node_api::FAULT,
};
use evenkeel_transport::{Caller, Refuse};
use tokio::time::timeout;
use tracing::warn;

use super::Lease;
use crate::clients::{cluster_store::ClusterStore, node_api::ask_node};

/// A leader that has died keeps its lease for a while, and must not hold up the answer.
const ANSWERS_WITHIN: Duration = Duration::from_secs(1);

/// The latest error, by what was attempted.
#[derive(Default)]
pub struct Faults(Mutex<BTreeMap<String, String>>);

impl Faults {
    /// An error stands until the same attempt succeeds, and is logged when it changes.
    pub fn note<T>(&self, attempt: &str, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => self.forget(attempt),
            Err(error) => self.set(attempt, error),
        }
        outcome.ok()
    }

    pub(super) fn set(&self, attempt: &str, error: &anyhow::Error) {
        let error = format!("{error:#}");
        if self.lock().insert(attempt.into(), error.clone()).as_ref() != Some(&error) {
            warn!("cannot {attempt}: {error}");
        }
    }

    pub fn forget(&self, attempt: &str) {
        self.lock().remove(attempt);
    }

    pub(super) fn forget_all(&self) {
        self.lock().clear();
    }

    pub fn first(&self) -> Option<String> {
        self.lock().first_key_value().map(|(attempt, error)| format!("cannot {attempt}: {error}"))
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn router(cluster_store: ClusterStore) -> Router {
    Router::new().route(FAULT, get(answer)).with_state(cluster_store)
}

/// It must answer while the record cannot be read, and it reveals no secret.
async fn answer(State(cluster_store): State<ClusterStore>, caller: Caller) -> Result<Json<Option<String>>, Refuse> {
    if cluster_store.last_known_role(caller.key) != Some(Role::Controller) {
        return Err(anyhow!("this node does not know the caller as a controller").into());
    }
    Ok(Json(cluster_store.faults().first()))
}

/// What the leader fails at. While there is none, this controller tries to become it, and may fail at that.
pub async fn of_leader(cluster_store: &ClusterStore, membership: &Membership) -> Result<Option<String>> {
    let store_context = cluster_store.store_context()?;
    let leader_id = Lease::holder(cluster_store).await?.unwrap_or_else(|| store_context.node_id.clone());
    let Some(leader) = membership.members.get(&leader_id) else { return Ok(None) };
    let fault = if leader_id == store_context.node_id {
        cluster_store.faults().first()
    } else {
        // Another controller takes over from one that does not answer.
        timeout(ANSWERS_WITHIN, ask_node(&store_context.key, leader, FAULT)).await.ok().and_then(Result::ok).flatten()
    };
    Ok(fault.map(|fault| format!("{} {fault}", leader.identity.name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_stands_until_the_same_attempt_succeeds() {
        let faults = Faults::default();
        assert_eq!(faults.note::<()>("write", Err(anyhow!("no space").context("etcd refuses"))), None);
        assert_eq!(faults.note("read", Ok(1)), Some(1));
        assert_eq!(faults.first().as_deref(), Some("cannot write: etcd refuses: no space"));
        faults.note("write", Ok(()));
        assert_eq!(faults.first(), None);
    }
}
