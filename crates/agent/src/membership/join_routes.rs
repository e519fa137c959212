//! The routes that take a token. None does more than read the membership until the token is accepted.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::{Result, anyhow};
use axum::{Json, extract::State};
use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{MembershipView, Role},
    node_api::{Application, Code, JoinDryRun, Offer, OfferRequest, TokenSecret},
    record::generations::{Head, Spec},
};
use evenkeel_host::facts;
use evenkeel_pki::token_hash;
use evenkeel_plan::{
    kubernetes::node_object,
    membership::{
        admission::{self, AdmissionContext, Applicant, authorization},
        join::{is_controllers_too, is_harmless_echo},
        tokens,
    },
};
use evenkeel_transport::{Refuse, reach};
use futures::future::{OptionFuture, join, join_all};
use ipnet::IpNet;
use tracing::info;

use crate::{
    clients::node_list,
    network::firewall,
    server::routes::{Answer, Authenticated, Body, RouteState},
    unix_time,
};

/// Every Node by its name, with its pod subnets.
pub type NodeObjects = Arc<BTreeMap<String, Vec<IpNet>>>;

pub async fn offer(request: Authenticated, body: Body) -> Answer<Offer> {
    let mut offer_request: OfferRequest = body.read()?;
    let role = match admission::holder_of(request.membership(), request.key)? {
        // Its own join may hold the token's last use.
        Some(member) => {
            authorization::is_staying(member)?;
            offer_request.name = member.identity.name.clone();
            offer_request.addresses = member.identity.addresses();
            member.role
        }
        None => role_of(&request, &offer_request.token_secret)?,
    };
    let (head, spec) = settled(&request).await?;
    let secrets = &request.store_context.secrets;
    let offer = admission::offer(
        request.membership(),
        (role, request.key),
        &offer_request,
        (&head, &spec),
        secrets,
        unix_time(),
    )?;
    let has_managed_firewall = firewall::is_managed(spec.config.cluster.network.manage_firewall).await;
    Ok(Json(Offer { has_managed_firewall, ..offer }))
}

pub async fn dry_run(
    State(state): State<Arc<RouteState>>,
    request: Authenticated,
    body: Body,
) -> Answer<Vec<Diagnosis>> {
    let JoinDryRun { application, echo } = body.read()?;
    if admission::admitted_before(request.membership(), &application, request.key)?.is_some() {
        return Ok(Json(Vec::new()));
    }
    let applicant =
        Applicant { application: &application, role: role_of(&request, &application.token_secret)?, key: request.key };
    if !is_harmless_echo(&echo) {
        return Err(Code::Invalid.because("an echo is up to 64 letters, digits and dashes").into());
    }
    let context = admission_context(&request, node_objects(&state, &request).await?).await?;
    let obstacles = admission::obstacles(request.membership(), applicant, &context)?;
    if !obstacles.is_empty() {
        return Ok(Json(obstacles));
    }
    if let Some(obstacle) = is_controllers_too(application.identity.address, &facts::addresses()?) {
        return Ok(Json(vec![obstacle]));
    }
    Ok(Json(dial_back(&application, context.config.cluster.network.vxlan_port(), &echo).await))
}

pub async fn join_cluster(
    State(state): State<Arc<RouteState>>,
    request: Authenticated,
    body: Body,
) -> Answer<MembershipView> {
    let application: Application = body.read()?;
    if let Some(member) = admission::admitted_before(request.membership(), &application, request.key)? {
        return Ok(Json(request.membership().view_of(member)));
    }
    role_of(&request, &application.token_secret)?;
    let node_objects = node_objects(&state, &request).await?;
    let cluster_store = request.cluster_store.clone();
    let key = request.key;
    drop(request);
    // Without a queue, each of many joins would start again for every one that came before it.
    let _turn = cluster_store.turn().await?;
    loop {
        let request = Authenticated::begin(&cluster_store, key).await?;
        if let Some(member) = admission::admitted_before(request.membership(), &application, key)? {
            return Ok(Json(request.membership().view_of(member)));
        }
        let role = role_of(&request, &application.token_secret)?;
        // A new generation changes the membership's guard key, so the commit fails if this is outdated by then.
        let context = admission_context(&request, node_objects.clone()).await?;
        let mut membership = request.membership().clone();
        let applicant = Applicant { application: &application, role, key };
        admission::admit(&mut membership, applicant, &context, unix_time())?;
        if cluster_store.commit(&request.snapshot, &membership).await? {
            let identity = &application.identity;
            let token = &application.token_secret.id;
            info!("admitted {} at {} as a {role}, with the token {token}", identity.name, identity.addresses_text());
        }
    }
}

fn role_of(request: &Authenticated, token_secret: &TokenSecret) -> Result<Role, Refuse> {
    Ok(tokens::judge(request.membership(), &token_secret.id, token_hash(&token_secret.secret), unix_time())?)
}

/// The generation that a joiner is to run.
pub async fn settled(request: &Authenticated) -> Result<(Head, Spec)> {
    let (head, last_good) = request.cluster_store.published().await?;
    let spec = admission::spec_for_joiners(&head, last_good, request.membership().rollout().is_some());
    Ok((head, spec.map_err(|why| anyhow!(why))?))
}

/// A consistent list, since a cache could miss a Node that has the joiner's name or subnet.
/// Concurrent requests share it.
async fn node_objects(state: &RouteState, request: &Authenticated) -> Result<NodeObjects> {
    // A joiner that has to wait anyway is told why, also while the API server is down.
    settled(request).await?;
    let list = async |_| {
        let client = request.cluster_store.clients().get()?.kube.clone();
        Ok(Arc::new(node_list::by_name(&client, node_object::pod_subnets).await?))
    };
    state.node_objects.get(list).await
}

async fn admission_context(request: &Authenticated, node_objects: NodeObjects) -> Result<AdmissionContext, Refuse> {
    let (head, spec) = settled(request).await?;
    Ok(AdmissionContext { generation: head.generation, config: spec.config, ranges: request.ranges()?, node_objects })
}

/// Checks that this controller can reach the joiner on each of its ports.
async fn dial_back(application: &Application, vxlan_port: Option<u16>, echo: &str) -> Vec<Diagnosis> {
    let obstacle = |what: &str, protocol: &str, at: SocketAddr, outcome: Result<()>| {
        let message = format!("a controller cannot reach this host where {what} will be: {:#}", outcome.err()?);
        let hint =
            format!("let the other nodes through to {protocol} port {}, and check the node's address", at.port());
        Some(Diagnosis::new(message).hint(hint))
    };
    let endpoints = application.profile.endpoints.all().into_iter();
    let tcp = endpoints.map(async |(what, at)| obstacle(what, "TCP", at, reach::expect_echo(at, echo).await));
    let udp = vxlan_port.map(|port| SocketAddr::from((application.identity.address, port)));
    let udp = udp.map(async |at| obstacle("the pod network", "UDP", at, reach::expect_udp_echo(at, echo).await));
    let (tcp, udp) = join(join_all(tcp), OptionFuture::from(udp)).await;
    tcp.into_iter().chain(udp).flatten().collect()
}
