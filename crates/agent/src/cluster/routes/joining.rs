//! The routes that take a token. None does more than read the roster until the token has passed.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::{Result, anyhow};
use axum::{Json, extract::State};
use evenkeel_pki::token_hash;
use evenkeel_plan::{
    admission::{self, Applicant, Surroundings, rights},
    diagnose::Diagnosis,
    joining::is_harmless_echo,
    node_api::{Application, Code, Enquiry, Offer, Rehearsal, Ticket},
    node_object,
    record::generations::{Head, Spec},
    roster::{Role, Share},
    tokens,
};
use evenkeel_wire::{Refuse, reach};
use futures::future::{OptionFuture, join, join_all};
use ipnet::Ipv4Net;
use tracing::info;

use super::{Answer, Body, Counter, Visit};
use crate::{node_list::Pages, node_watch::metadata, unix_time};

/// Every Node by its name, with its pod subnet.
pub type NodeObjects = Arc<BTreeMap<String, Option<Ipv4Net>>>;

pub async fn offer(visit: Visit, body: Body) -> Answer<Offer> {
    let mut enquiry: Enquiry = body.read()?;
    let role = match admission::holder_of(visit.roster(), visit.key)? {
        // Its own join may hold the token's last use.
        Some(member) => {
            rights::is_staying(member)?;
            (enquiry.name, enquiry.addresses) = (member.identity.name.clone(), vec![member.identity.address.into()]);
            member.role
        }
        None => role_of(&visit, &enquiry.ticket)?,
    };
    let ((head, spec), secrets) = (settled(&visit).await?, &visit.charter.secrets);
    Ok(Json(admission::offer(visit.roster(), (role, visit.key), &enquiry, (&head, &spec), secrets, unix_time())?))
}

pub async fn rehearse(State(counter): State<Arc<Counter>>, visit: Visit, body: Body) -> Answer<Vec<Diagnosis>> {
    let Rehearsal { application, echo } = body.read()?;
    if admission::admitted_before(visit.roster(), &application, visit.key)?.is_some() {
        return Ok(Json(Vec::new()));
    }
    let applicant =
        Applicant { application: &application, role: role_of(&visit, &application.ticket)?, key: visit.key };
    if !is_harmless_echo(&echo) {
        return Err(Code::Invalid.because("an echo is up to 64 letters, digits and dashes").into());
    }
    let around = surroundings(&visit, node_objects(&counter, &visit).await?).await?;
    let obstacles = admission::obstacles(visit.roster(), applicant, &around)?;
    if !obstacles.is_empty() {
        return Ok(Json(obstacles));
    }
    Ok(Json(dial_back(&application, around.config.cluster.network.vxlan_port(), &echo).await))
}

pub async fn join_cluster(State(counter): State<Arc<Counter>>, visit: Visit, body: Body) -> Answer<Share> {
    let application: Application = body.read()?;
    if let Some(member) = admission::admitted_before(visit.roster(), &application, visit.key)? {
        return Ok(Json(visit.roster().share_of(member)));
    }
    role_of(&visit, &application.ticket)?;
    let (node_objects, office, key) = (node_objects(&counter, &visit).await?, visit.office.clone(), visit.key);
    drop(visit);
    // Without a queue, each of many joins would start again for every one that came before it.
    let _turn = office.turn().await?;
    loop {
        let visit = Visit::begin(&office, key).await?;
        if let Some(member) = admission::admitted_before(visit.roster(), &application, key)? {
            return Ok(Json(visit.roster().share_of(member)));
        }
        let role = role_of(&visit, &application.ticket)?;
        // A new generation moves the roster's guard, so the commit fails if what is read here is outdated by then.
        let around = surroundings(&visit, node_objects.clone()).await?;
        let (mut roster, applicant) = (visit.roster().clone(), Applicant { application: &application, role, key });
        admission::admit(&mut roster, applicant, &around, unix_time())?;
        if office.commit(&visit.snapshot, &roster).await? {
            let (identity, token) = (&application.identity, &application.ticket.id);
            info!("admitted {} at {} as a {role}, with the token {token}", identity.name, identity.address);
        }
    }
}

fn role_of(visit: &Visit, ticket: &Ticket) -> Result<Role, Refuse> {
    Ok(tokens::judge(visit.roster(), &ticket.id, token_hash(&ticket.secret), unix_time())?)
}

/// The generation that a joiner is to run.
pub(super) async fn settled(visit: &Visit) -> Result<(Head, Spec)> {
    let (head, last_good) = visit.office.published().await?;
    let spec = admission::spec_for_joiners(&head, last_good, visit.roster().rollout().is_some());
    Ok((head, spec.map_err(|why| anyhow!(why))?))
}

/// All who ask at the same time share one list.
async fn node_objects(counter: &Counter, visit: &Visit) -> Result<NodeObjects> {
    // A joiner that has to wait anyway is told why, also while the API server is away.
    settled(visit).await?;
    let list = async |_| {
        let (mut nodes, mut pages) = (BTreeMap::new(), Pages::of(&visit.office.clients().get()?.kube));
        while let Some(page) = pages.next().await? {
            for node in &page {
                nodes.insert(metadata(node, "name")?, node_object::pod_subnet(node));
            }
        }
        Ok(Arc::new(nodes))
    };
    counter.node_objects.get(list).await
}

async fn surroundings(visit: &Visit, node_objects: NodeObjects) -> Result<Surroundings, Refuse> {
    let (head, spec) = settled(visit).await?;
    Ok(Surroundings { generation: head.generation, config: spec.config, ranges: visit.ranges()?, node_objects })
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
