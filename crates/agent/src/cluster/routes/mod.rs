//! A controller's side of the node API.

mod joining;
mod members;
mod node;
mod overview;
mod receipts;
mod rollouts;
mod site;
mod tokens;
mod volumes;

use std::sync::Arc;

use anyhow::anyhow;
use axum::{
    Json, Router,
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Request},
    http::request::Parts,
    routing::{delete, get, post},
};
use evenkeel_config::Sha256;
use evenkeel_plan::{
    admission,
    node_api::{self, Code},
    ranges::Ranges,
    roster::{Member, Roster},
    volumes::inventory::Inventory,
};
use evenkeel_wire::{Caller, Refuse};
use serde::de::DeserializeOwned;

use super::{Charter, Office, office::Snapshot, shared::SharedRead};

type Answer<T> = Result<Json<T>, Refuse>;

/// What the routes keep between requests.
struct Counter {
    office: Office,
    dns: SharedRead<Option<Arc<serde_json::Value>>>,
    overview: SharedRead<node_api::Overview>,
    node_objects: SharedRead<joining::NodeObjects>,
    probes: members::Turns,
    volumes: SharedRead<Inventory>,
}

pub fn router(office: Office) -> Router {
    let (dns, overview, node_objects, probes, volumes) = Default::default();
    Router::new()
        .route(node_api::OFFER, post(joining::offer))
        .route(node_api::REHEARSE, post(joining::rehearse))
        .route(node_api::JOIN, post(joining::join_cluster))
        .route(node_api::SITE_TOKEN, post(site::token))
        .route(node_api::SYNC, post(members::sync))
        .route(node_api::NODE, post(node::put_right))
        .route(node_api::CERTIFICATES, post(members::certificates))
        .route(node_api::PROBE, post(members::probe))
        .route(&format!("{}/{{sha256}}", node_api::ASSETS), get(members::asset))
        .route(node_api::OVERVIEW, get(overview::overview))
        .route(node_api::VOLUMES, get(volumes::inventory))
        .route(node_api::WISH, post(members::wish))
        .route(node_api::SECRETS, get(members::secrets))
        .route(node_api::TOKENS, get(tokens::list).post(tokens::create))
        .route(&format!("{}/{{id}}", node_api::TOKENS), delete(tokens::revoke))
        .route(node_api::ROLLOUT, get(rollouts::view).post(rollouts::begin))
        .route(node_api::STEER, post(rollouts::steer))
        .route(node_api::BASIS, get(rollouts::basis))
        .route(node_api::GENERATIONS, get(rollouts::generations))
        .route(&format!("{}/{{number}}", node_api::GENERATIONS), get(rollouts::generation))
        .route(node_api::ASSIGNMENT, post(rollouts::assignment))
        .route(node_api::DIRECTORY, get(overview::directory))
        .route(node_api::ETCD_MEMBERS, get(overview::etcd_members))
        .route(node_api::ETCD_BACKENDS, get(overview::etcd_backends))
        .with_state(Arc::new(Counter { office, dns, overview, node_objects, probes, volumes }))
}

/// A request from anyone, at a controller that serves, with the roster as it is now.
struct Visit {
    office: Office,
    charter: Arc<Charter>,
    snapshot: Arc<Snapshot>,
    key: Sha256,
}

impl Visit {
    async fn begin(office: &Office, key: Sha256) -> Result<Self, Refuse> {
        let (charter, snapshot) = (office.charter()?, office.snapshot().await?);
        if !snapshot.roster.members.get(&charter.node_id).is_some_and(|me| me.phase.serves()) {
            return Err(anyhow!("this controller is joining or leaving, and does not serve").into());
        }
        Ok(Self { office: office.clone(), charter, snapshot, key })
    }

    async fn again(&self) -> Result<Self, Refuse> {
        Self::begin(&self.office, self.key).await
    }

    fn roster(&self) -> &Roster {
        &self.snapshot.roster
    }

    fn member(&self) -> Result<&Member, Refuse> {
        Ok(admission::member_with(self.roster(), self.key)?)
    }

    fn ranges(&self) -> anyhow::Result<Ranges> {
        Ranges::of(&self.charter.cluster.network).map_err(|problem| anyhow!(problem.message))
    }
}

impl FromRequestParts<Arc<Counter>> for Visit {
    type Rejection = Refuse;

    async fn from_request_parts(parts: &mut Parts, counter: &Arc<Counter>) -> Result<Self, Refuse> {
        Self::begin(&counter.office, Caller::from_request_parts(parts, counter).await?.key).await
    }
}

/// A request's JSON. It is read on demand, so that a caller's rights are judged before its words.
pub struct Body(Bytes);

impl Body {
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Refuse> {
        serde_json::from_slice(&self.0).map_err(|error| {
            // What serde quotes may be a secret.
            let error = error.to_string();
            let why = error.split('"').next().unwrap_or_default();
            let refusal = Code::Invalid.because(format!("the node cannot understand the request: {why}"));
            refusal.hint("check that both nodes run the same version of evenkeel").into()
        })
    }
}

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = Refuse;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refuse> {
        let bytes = Bytes::from_request(request, state).await;
        Ok(Self(bytes.map_err(|why| Code::Invalid.because(why.body_text()))?))
    }
}
