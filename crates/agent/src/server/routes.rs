//! A controller's side of the node API.

use std::sync::Arc;

use anyhow::anyhow;
use axum::{
    Json, Router,
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Request},
    http::request::Parts,
    routing::{delete, get, post},
};
use evenkeel_api::{
    membership::{Member, Membership},
    node_api::{self, Code},
};
use evenkeel_config::Sha256;
use evenkeel_plan::{membership::admission, network::ranges::Ranges, storage::inventory::Inventory};
use evenkeel_transport::{Caller, Refuse};
use serde::de::DeserializeOwned;

use crate::{
    clients::{
        cluster_store::{ClusterStore, Snapshot, StoreContext},
        shared_read::SharedRead,
    },
    diagnostics::overview,
    kubernetes::{cluster_dns::ClusterDns, routes},
    membership::{join_routes, member_routes, token_routes},
    rollout, site,
    storage::inventory,
};

pub type Answer<T> = Result<Json<T>, Refuse>;

/// What the routes keep between requests.
pub struct RouteState {
    pub cluster_store: ClusterStore,
    pub dns: SharedRead<ClusterDns>,
    pub overview: SharedRead<node_api::Overview>,
    pub node_objects: SharedRead<join_routes::NodeObjects>,
    pub probes: member_routes::ProbeLocks,
    pub volumes: SharedRead<Inventory>,
}

pub fn router(cluster_store: ClusterStore) -> Router {
    let (dns, overview, node_objects, probes, volumes) = Default::default();
    Router::new()
        .route(node_api::OFFER, post(join_routes::offer))
        .route(node_api::JOIN_DRY_RUN, post(join_routes::dry_run))
        .route(node_api::JOIN, post(join_routes::join_cluster))
        .route(node_api::SITE_TOKEN, post(site::token))
        .route(node_api::SYNC, post(member_routes::sync))
        .route(node_api::NODE, post(routes::repair))
        .route(node_api::CERTIFICATES, post(member_routes::certificates))
        .route(node_api::PROBE, post(member_routes::probe))
        .route(&format!("{}/{{sha256}}", node_api::ASSETS), get(member_routes::asset))
        .route(node_api::OVERVIEW, get(overview::overview))
        .route(node_api::VOLUMES, get(inventory::inventory))
        .route(node_api::NODE_REQUEST, post(member_routes::node_request))
        .route(node_api::SECRETS, get(member_routes::secrets))
        .route(node_api::TOKENS, get(token_routes::list).post(token_routes::create))
        .route(&format!("{}/{{id}}", node_api::TOKENS), delete(token_routes::revoke))
        .route(node_api::ROLLOUT, get(rollout::routes::view).post(rollout::routes::begin))
        .route(node_api::STEER, post(rollout::routes::steer))
        .route(node_api::BASIS, get(rollout::routes::basis))
        .route(node_api::DEPRECATED_APIS, get(rollout::routes::deprecated_apis))
        .route(node_api::GENERATIONS, get(rollout::routes::generations))
        .route(&format!("{}/{{number}}", node_api::GENERATIONS), get(rollout::routes::generation))
        .route(node_api::ASSIGNMENT, post(rollout::routes::assignment))
        .route(node_api::DIRECTORY, get(overview::directory))
        .route(node_api::ETCD_MEMBERS, get(overview::etcd_members))
        .route(node_api::ETCD_BACKENDS, get(overview::etcd_backends))
        .with_state(Arc::new(RouteState { cluster_store, dns, overview, node_objects, probes, volumes }))
}

/// A request to a serving controller, with the key that the caller proved and the membership as it is now. The
/// caller may be anyone: each route checks its rights.
pub struct Authenticated {
    pub cluster_store: ClusterStore,
    pub store_context: Arc<StoreContext>,
    pub snapshot: Arc<Snapshot>,
    pub key: Sha256,
}

impl Authenticated {
    pub async fn begin(cluster_store: &ClusterStore, key: Sha256) -> Result<Self, Refuse> {
        let store_context = cluster_store.store_context()?;
        let snapshot = cluster_store.snapshot().await?;
        if !snapshot.membership.members.get(&store_context.node_id).is_some_and(|me| me.phase.serves()) {
            return Err(anyhow!("this controller is joining or leaving, and does not serve").into());
        }
        Ok(Self { cluster_store: cluster_store.clone(), store_context, snapshot, key })
    }

    /// The same request, with the membership read again.
    pub async fn again(&self) -> Result<Self, Refuse> {
        Self::begin(&self.cluster_store, self.key).await
    }

    pub fn membership(&self) -> &Membership {
        &self.snapshot.membership
    }

    pub fn member(&self) -> Result<&Member, Refuse> {
        Ok(admission::member_with(self.membership(), self.key)?)
    }

    pub fn ranges(&self) -> anyhow::Result<Ranges> {
        Ranges::of(&self.store_context.cluster.network).map_err(|problem| anyhow!(problem))
    }
}

impl FromRequestParts<Arc<RouteState>> for Authenticated {
    type Rejection = Refuse;

    async fn from_request_parts(parts: &mut Parts, state: &Arc<RouteState>) -> Result<Self, Refuse> {
        Self::begin(&state.cluster_store, Caller::from_request_parts(parts, state).await?.key).await
    }
}

/// A request's JSON. It is read on demand, so that authorization comes before parsing.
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
