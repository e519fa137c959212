//! The routes that take a token. None does more than read the roster until the token has passed.

use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use axum::Json;
use evenkeel_pki::token_hash;
use evenkeel_plan::{
    admission::{self, Applicant, Surroundings, rights},
    diagnose::Diagnosis,
    node_api::{Application, Code, Enquiry, Offer, Rehearsal, Ticket},
    node_object,
    record::generations::{Head, Spec},
    roster::{Role, Share},
    tokens,
};
use evenkeel_wire::{Refuse, reach};
use futures::future::{OptionFuture, join, join_all};
use kube::api::ListParams;
use tracing::info;

use super::{Answer, Body, Visit};
use crate::{
    node_watch::metadata,
    tasks::objects::{list, nodes},
    unix_time,
};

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

pub async fn rehearse(visit: Visit, body: Body) -> Answer<Vec<Diagnosis>> {
    let Rehearsal { application, echo } = body.read()?;
    if admission::admitted_before(visit.roster(), &application, visit.key)?.is_some() {
        return Ok(Json(Vec::new()));
    }
    let applicant =
        Applicant { application: &application, role: role_of(&visit, &application.ticket)?, key: visit.key };
    // We send it to an address of the caller's choice, so it must not be able to pass for anything else there.
    if !(1..=64).contains(&echo.len()) || !echo.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(Code::Invalid.because("an echo is up to 64 letters, digits and dashes").into());
    }
    let around = surroundings(&visit).await?;
    let obstacles = admission::obstacles(visit.roster(), applicant, &around)?;
    if !obstacles.is_empty() {
        return Ok(Json(obstacles));
    }
    Ok(Json(dial_back(&application, around.config.cluster.network.vxlan_port(), &echo).await))
}

pub async fn join_cluster(mut visit: Visit, body: Body) -> Answer<Share> {
    let application: Application = body.read()?;
    loop {
        if let Some(member) = admission::admitted_before(visit.roster(), &application, visit.key)? {
            return Ok(Json(visit.roster().share_of(member)));
        }
        let role = role_of(&visit, &application.ticket)?;
        // A new generation moves the roster's guard, so the commit fails if what is read here is outdated by then.
        let around = surroundings(&visit).await?;
        let (mut roster, applicant) =
            (visit.roster().clone(), Applicant { application: &application, role, key: visit.key });
        admission::admit(&mut roster, applicant, &around, unix_time())?;
        if visit.office.commit(&visit.snapshot, &roster).await? {
            let (identity, token) = (&application.identity, &application.ticket.id);
            info!("admitted {} at {} as a {role}, with the token {token}", identity.name, identity.address);
        }
        visit = visit.again().await?;
    }
}

fn role_of(visit: &Visit, ticket: &Ticket) -> Result<Role, Refuse> {
    Ok(tokens::judge(visit.roster(), &ticket.id, token_hash(&ticket.secret), unix_time())?)
}

/// The generation that a joiner is to run.
pub(super) async fn settled(visit: &Visit) -> Result<(Head, Spec)> {
    match visit.office.published().await? {
        _ if visit.roster().rollout().is_some() => Err(anyhow!("a rollout is under way; joins wait for its end")),
        (head, Some(spec)) if head.is_settled() => Ok((head, spec)),
        (_, Some(_)) => Err(anyhow!("a change to the cluster's config is on trial; joins wait for its outcome")),
        (_, None) => Err(anyhow!("the cluster's first node has not passed its verification yet")),
    }
}

async fn surroundings(visit: &Visit) -> Result<Surroundings, Refuse> {
    let (head, spec) = settled(visit).await?;
    let nodes = list(&nodes(&visit.office.clients().get()?.kube), &ListParams::default()).await?;
    let node_objects = nodes.iter().map(|node| Ok((metadata(node, "name")?, node_object::pod_subnet(node))));
    let node_objects = node_objects.collect::<Result<_>>()?;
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
