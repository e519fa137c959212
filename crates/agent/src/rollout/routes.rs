//! Beginning, controlling and showing rollouts, and handing each node its generation.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow, ensure};
use axum::{Json, extract::Path};
use evenkeel_api::{
    membership::{Member, Role},
    node_api::{self, Code},
    record::generations::{self, Made, Spec},
    rollout::{
        messages::{Assignment, AssignmentRequest, DeprecatedApi, RequestedApis, RolloutCommand, RolloutRequest},
        view::{GenerationInfo, View},
    },
    status::Status,
};
use evenkeel_config::Node;
use evenkeel_pki::SymmetricKey;
use evenkeel_plan::{
    membership::admission::authorization,
    rollout::{
        self, assignment,
        proposal::{Basis, NodeBasis},
        refusals, removed_apis, view,
    },
};
use evenkeel_transport::Refuse;
use futures::{StreamExt, future::join_all, stream};
use tracing::info;

use crate::{
    clients::{
        Clients, RequestContext,
        node_api::{ASKED_AT_ONCE, ask_node},
    },
    runtime::leader::faults,
    server::routes::{Answer, Authenticated, Body},
    unix_time,
};

/// etcd takes requests of 1.5 MiB.
const LARGEST_GENERATION: usize = 1400 << 10;

pub async fn view(call: Authenticated) -> Answer<View> {
    authorization::require_serving_controller(call.member()?)?;
    let mut view = view::of(call.membership());
    if let Some(rollout) = &mut view.rollout
        && let Some(fault) = faults::of_leader(&call.cluster_store, call.membership()).await?
    {
        rollout.waiting = Some(fault);
    }
    Ok(Json(view))
}

pub async fn basis(call: Authenticated) -> Answer<Basis> {
    authorization::require_serving_controller(call.member()?)?;
    let membership = call.membership();
    let spec = base(&call).await?;
    let requests: Vec<_> = membership.members.values().map(|member| node_basis(&call, member)).collect();
    let mut nodes: Vec<_> = stream::iter(requests).buffer_unordered(ASKED_AT_ONCE).collect().await;
    nodes.sort_by_key(|node| (node.role != Role::Controller, node.identity.name.clone()));
    let rolling = membership.rollout().map(|rollout| rollout.target());
    let halted = membership.halted_part();
    Ok(Json(Basis { generation: membership.basis(), spec: Spec { keys: None, ..spec }, nodes, rolling, halted }))
}

async fn node_basis(call: &Authenticated, member: &Member) -> NodeBasis {
    let key = &call.store_context.key;
    let document = ask_node::<Node>(key, member, node_api::DOCUMENT).await.ok();
    let mut status = None;
    if member.role == Role::Controller && document.is_some() {
        status = ask_node::<Status>(key, member, node_api::STATUS).await.ok();
    }
    NodeBasis {
        identity: member.identity.clone(),
        role: member.role,
        kubelet: member.rollout_progress.report.kubelet,
        document,
        node_api: status.map(|status| status.agent.node_api),
    }
}

pub async fn deprecated_apis(call: Authenticated) -> Answer<RequestedApis> {
    authorization::require_serving_controller(call.member()?)?;
    let clients = call.cluster_store.clients().get()?;
    let controllers = call.membership().controllers();
    let requests: Vec<_> = controllers.iter().map(|member| requested_on(&clients, member)).collect();
    let answers = join_all(requests).await;
    let mut requested = RequestedApis::new();
    for (member, answer) in controllers.into_iter().zip(answers) {
        requested.insert(member.identity.name.clone(), answer.map_err(|error| format!("{error:#}")));
    }
    Ok(Json(requested))
}

/// Each API server counts for itself, so it is asked at its own address, and not through the balancer.
async fn requested_on(clients: &Clients, controller: &Member) -> anyhow::Result<BTreeSet<DeprecatedApi>> {
    const WHAT: &str = "read its metrics";
    let address = controller.profile.endpoints.control_plane.context("its address is not known")?.api;
    let response = clients.http.get(format!("https://{address}/metrics")).send().await.failed_to(WHAT)?;
    let page = response.error_for_status().failed_to(WHAT)?.text().await.failed_to(WHAT)?;
    Ok(removed_apis::in_metrics(&page))
}

async fn base(call: &Authenticated) -> anyhow::Result<Spec> {
    ensure!(
        call.cluster_store.head().await?.is_settled(),
        "what `up` has last stored has not passed its verification yet"
    );
    call.cluster_store.spec(call.membership(), call.membership().basis()).await
}

pub async fn begin(mut call: Authenticated, body: Body) -> Answer<View> {
    authorization::require_serving_controller(call.member()?)?;
    let request: RolloutRequest = body.read()?;
    if let Some(target) = &request.target
        && let Some(problem) = refusals::of_cas(&target.config.cluster, &call.store_context.secrets).first()
    {
        return Err(Code::Conflict.because(problem.to_string()).into());
    }
    loop {
        let membership = call.membership();
        if let Some(latest) = &membership.changes.rollout
            && (latest.id == request.id || !latest.state.has_ended())
        {
            let destination = call.cluster_store.spec(membership, latest.target()).await?;
            if rollout::begin::is_under_way(membership, &request, &destination) {
                return Ok(Json(view::of(membership)));
            }
        }
        try_to_begin(&call, &request).await?;
        call = call.again().await?;
    }
}

/// It takes effect only if the membership has not changed since `call` read it.
async fn try_to_begin(call: &Authenticated, request: &RolloutRequest) -> Result<(), Refuse> {
    let cluster_store = &call.cluster_store;
    let secrets = &call.store_context.secrets;
    let by = call.member()?.identity.name.clone();
    let mut base = base(call).await?;
    let found = cluster_store.generations().await?;
    let mut membership = call.membership().clone();
    if request.target.is_none() {
        base.keys.get_or_insert_with(|| secrets.at_rest.clone());
    }
    // `up` on a cluster of one takes numbers too.
    membership.changes.newest =
        generations::numbers(&found, membership.epoch).into_iter().fold(membership.changes.newest, u64::max);
    let made = Made { at: unix_time(), by: by.clone(), command: request.command.clone(), from: Some(request.from) };
    let spec = rollout::begin::begin(
        &mut membership,
        request,
        &base,
        SymmetricKey::generate().context("cannot generate a key")?,
        made,
    )?;
    let [from, to] = [request.from, membership.changes.newest].map(|number| generations::key(membership.epoch, number));
    let write = spec.write(&found, &to, secrets).context("cannot seal the generation")?;
    if write.value.as_ref().is_some_and(|value| value.len() > LARGEST_GENERATION) {
        let refusal = Code::Invalid.because("the config is too large to be stored in etcd");
        return Err(refusal.hint("make it, with the files that it names, smaller than 700 KiB").into());
    }
    let writes = generations::prune(&found, &[from]).into_iter().chain([write]).collect();
    if cluster_store.commit_with(&call.snapshot, &membership, writes).await? {
        info!("began the rollout of generation {} for {by}", membership.changes.newest);
    }
    Ok(())
}

pub async fn steer(call: Authenticated, body: Body) -> Answer<View> {
    authorization::require_serving_controller(call.member()?)?;
    let command: RolloutCommand = body.read()?;
    call.cluster_store.change(|membership| rollout::begin::steer(membership, command)).await?;
    info!("{} has asked the rollout to {}", call.member()?.identity.name, format!("{command:?}").to_lowercase());
    Ok(Json(view::of(call.again().await?.membership())))
}

pub async fn generations(call: Authenticated) -> Answer<Vec<GenerationInfo>> {
    authorization::require_serving_controller(call.member()?)?;
    let membership = call.membership();
    let head = call.cluster_store.head().await?;
    let found = call.cluster_store.generations().await?;
    let describe = |number| {
        let spec = Spec::read(&found, &generations::key(membership.epoch, number), &call.store_context.secrets)?;
        anyhow::Ok(view::generation(membership, &head.worked, number, &spec))
    };
    Ok(Json(generations::numbers(&found, membership.epoch).into_iter().map(describe).collect::<Result<_, _>>()?))
}

pub async fn generation(call: Authenticated, Path(number): Path<u64>) -> Answer<Spec> {
    authorization::require_serving_controller(call.member()?)?;
    let is_kept =
        generations::numbers(&call.cluster_store.generations().await?, call.membership().epoch).contains(&number);
    if !is_kept || !call.cluster_store.head().await?.worked.contains(&number) {
        let refusal = Code::NotFound.because(format!("the cluster keeps no generation {number} that has worked"));
        return Err(refusal.hint("`evenkeel rollout history` lists them").into());
    }
    Ok(Json(Spec { keys: None, ..call.cluster_store.spec(call.membership(), number).await? }))
}

pub async fn assignment(call: Authenticated, body: Body) -> Answer<Assignment> {
    let member = call.member()?;
    let membership = call.membership();
    let request: AssignmentRequest = body.read()?;
    authorization::is_staying(member)?;
    if request.generation != membership.goal().generation {
        return Err(anyhow!("generation {} is not the one that the cluster is to run", request.generation).into());
    }
    let (spec, destination) = tokio::try_join!(
        call.cluster_store.spec(membership, request.generation),
        call.cluster_store.spec(membership, membership.destination())
    )?;
    Ok(Json(assignment::assign(member, request, &spec, &destination, &call.store_context.secrets)?))
}
