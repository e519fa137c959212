//! The routes that take a token. None does more than read the membership until the token has passed.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::{Result, anyhow};
use axum::{Json, extract::State};
use evenkeel_api::{
    diagnosis::Diagnosis,
    membership::{MembershipView, Role},
    node_api::{Application, Code, JoinDryRun, Offer, OfferRequest, TokenSecret},
    record::generations::{Head, Spec},
};
use evenkeel_pki::token_hash;
use evenkeel_plan::{
    kubernetes::node_object,
    membership::{
        admission::{self, AdmissionContext, Applicant, authorization},
        join::is_harmless_echo,
        tokens,
    },
};
use evenkeel_transport::{Refuse, reach};
use futures::future::{OptionFuture, join, join_all};
use ipnet::Ipv4Net;
use tracing::info;

use crate::{
    clients::node_list::Pages,
    network::node_watch::metadata,
    server::routes::{Answer, Authenticated, Body, RouteState},
    unix_time,
};

/// Every Node by its name, with its pod subnet.
pub type NodeObjects = Arc<BTreeMap<String, Option<Ipv4Net>>>;

pub async fn offer(visit: Authenticated, body: Body) -> Answer<Offer> {
    let mut offer_request: OfferRequest = body.read()?;
    let role = match admission::holder_of(visit.membership(), visit.key)? {
        // Its own join may hold the token's last use.
        Some(member) => {
            authorization::is_staying(member)?;
            offer_request.name = member.identity.name.clone();
            offer_request.addresses = vec![member.identity.address.into()];
            member.role
        }
        None => role_of(&visit, &offer_request.token_secret)?,
    };
    let (head, spec) = settled(&visit).await?;
    let secrets = &visit.store_context.secrets;
    Ok(Json(admission::offer(
        visit.membership(),
        (role, visit.key),
        &offer_request,
        (&head, &spec),
        secrets,
        unix_time(),
    )?))
}

pub async fn dry_run(
    State(counter): State<Arc<RouteState>>,
    visit: Authenticated,
    body: Body,
) -> Answer<Vec<Diagnosis>> {
    let JoinDryRun { application, echo } = body.read()?;
    if admission::admitted_before(visit.membership(), &application, visit.key)?.is_some() {
        return Ok(Json(Vec::new()));
    }
    let applicant =
        Applicant { application: &application, role: role_of(&visit, &application.token_secret)?, key: visit.key };
    if !is_harmless_echo(&echo) {
        return Err(Code::Invalid.because("an echo is up to 64 letters, digits and dashes").into());
    }
    let around = surroundings(&visit, node_objects(&counter, &visit).await?).await?;
    let obstacles = admission::obstacles(visit.membership(), applicant, &around)?;
    if !obstacles.is_empty() {
        return Ok(Json(obstacles));
    }
    Ok(Json(dial_back(&application, around.config.cluster.network.vxlan_port(), &echo).await))
}

pub async fn join_cluster(
    State(counter): State<Arc<RouteState>>,
    visit: Authenticated,
    body: Body,
) -> Answer<MembershipView> {
    let application: Application = body.read()?;
    if let Some(member) = admission::admitted_before(visit.membership(), &application, visit.key)? {
        return Ok(Json(visit.membership().view_of(member)));
    }
    role_of(&visit, &application.token_secret)?;
    let node_objects = node_objects(&counter, &visit).await?;
    let cluster_store = visit.cluster_store.clone();
    let key = visit.key;
    drop(visit);
    // Without a queue, each of many joins would start again for every one that came before it.
    let _turn = cluster_store.turn().await?;
    loop {
        let visit = Authenticated::begin(&cluster_store, key).await?;
        if let Some(member) = admission::admitted_before(visit.membership(), &application, key)? {
            return Ok(Json(visit.membership().view_of(member)));
        }
        let role = role_of(&visit, &application.token_secret)?;
        // A new generation moves the membership's guard, so the commit fails if what is read here is outdated by then.
        let around = surroundings(&visit, node_objects.clone()).await?;
        let mut membership = visit.membership().clone();
        let applicant = Applicant { application: &application, role, key };
        admission::admit(&mut membership, applicant, &around, unix_time())?;
        if cluster_store.commit(&visit.snapshot, &membership).await? {
            let identity = &application.identity;
            let token = &application.token_secret.id;
            info!("admitted {} at {} as a {role}, with the token {token}", identity.name, identity.address);
        }
    }
}

fn role_of(visit: &Authenticated, token_secret: &TokenSecret) -> Result<Role, Refuse> {
    Ok(tokens::judge(visit.membership(), &token_secret.id, token_hash(&token_secret.secret), unix_time())?)
}

/// The generation that a joiner is to run.
pub async fn settled(visit: &Authenticated) -> Result<(Head, Spec)> {
    let (head, last_good) = visit.cluster_store.published().await?;
    let spec = admission::spec_for_joiners(&head, last_good, visit.membership().rollout().is_some());
    Ok((head, spec.map_err(|why| anyhow!(why))?))
}

/// All who ask at the same time share one list.
async fn node_objects(counter: &RouteState, visit: &Authenticated) -> Result<NodeObjects> {
    // A joiner that has to wait anyway is told why, also while the API server is away.
    settled(visit).await?;
    let list = async |_| {
        let mut nodes = BTreeMap::new();
        let mut pages = Pages::of(&visit.cluster_store.clients().get()?.kube);
        while let Some(page) = pages.next().await? {
            for node in &page {
                nodes.insert(metadata(node, "name")?, node_object::pod_subnet(node));
            }
        }
        Ok(Arc::new(nodes))
    };
    counter.node_objects.get(list).await
}

async fn surroundings(visit: &Authenticated, node_objects: NodeObjects) -> Result<AdmissionContext, Refuse> {
    let (head, spec) = settled(visit).await?;
    Ok(AdmissionContext { generation: head.generation, config: spec.config, ranges: visit.ranges()?, node_objects })
}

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
