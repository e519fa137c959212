//! Beginning, steering and showing rollouts, and handing each node its generation.

use anyhow::{Context, anyhow};
use axum::{Json, extract::Path};
use evenkeel_api::{
    membership::{Member, Role},
    node_api::{self, Code},
    record::generations::{self, Made, Spec},
    rollout::{
        messages::{Assignment, AssignmentRequest, RolloutCommand, RolloutRequest},
        view::{GenerationInfo, View},
    },
};
use evenkeel_config::Node;
use evenkeel_pki::SymmetricKey;
use evenkeel_plan::{
    membership::admission::authorization,
    rollout::{
        self, assignment,
        proposal::{Basis, NodeBasis},
        refusals, view,
    },
};
use evenkeel_transport::Refuse;
use futures::{StreamExt, stream};
use tracing::info;

use crate::{
    clients::node_api::{ASKED_AT_ONCE, ask_node},
    runtime::leader::faults,
    server::routes::{Answer, Authenticated, Body},
    unix_time,
};

/// etcd takes requests of 1.5 MiB.
const LARGEST_GENERATION: usize = 1400 << 10;

pub async fn view(visit: Authenticated) -> Answer<View> {
    authorization::may_govern(visit.member()?)?;
    let mut view = view::of(visit.membership());
    if let Some(rollout) = &mut view.rollout
        && let Some(fault) = faults::of_leader(&visit.cluster_store, visit.membership()).await?
    {
        rollout.waiting = Some(fault);
    }
    Ok(Json(view))
}

pub async fn basis(visit: Authenticated) -> Answer<Basis> {
    authorization::may_govern(visit.member()?)?;
    let membership = visit.membership();
    let spec = base(&visit).await?;
    let asking: Vec<_> = membership.members.values().map(|member| node_basis(&visit, member)).collect();
    let mut nodes: Vec<_> = stream::iter(asking).buffer_unordered(ASKED_AT_ONCE).collect().await;
    nodes.sort_by_key(|node| (node.role != Role::Controller, node.identity.name.clone()));
    let rolling = membership.rollout().map(|rollout| rollout.target());
    let halted = membership.halted_part();
    Ok(Json(Basis { generation: membership.basis(), spec: Spec { keys: None, ..spec }, nodes, rolling, halted }))
}

async fn node_basis(visit: &Authenticated, member: &Member) -> NodeBasis {
    let document = ask_node::<Node>(&visit.store_context.key, member, node_api::DOCUMENT).await.ok();
    NodeBasis {
        identity: member.identity.clone(),
        role: member.role,
        kubelet: member.rollout_progress.report.kubelet,
        document,
    }
}

async fn base(visit: &Authenticated) -> anyhow::Result<Spec> {
    match visit.cluster_store.head().await?.is_settled() {
        true => visit.cluster_store.spec(visit.membership(), visit.membership().basis()).await,
        false => Err(anyhow!("what `up` has last stored has not passed its verification yet")),
    }
}

pub async fn begin(mut visit: Authenticated, body: Body) -> Answer<View> {
    authorization::may_govern(visit.member()?)?;
    let order: RolloutRequest = body.read()?;
    let misfits = order.target.iter().flat_map(|it| refusals::of_cas(&it.config.cluster, &visit.store_context.secrets));
    if let Some(problem) = misfits.into_iter().next() {
        return Err(Code::Conflict.because(problem.to_string()).into());
    }
    loop {
        let membership = visit.membership();
        if let Some(latest) =
            membership.changes.rollout.as_ref().filter(|it| it.id == order.id || !it.state.has_ended())
            && rollout::begin::is_under_way(
                membership,
                &order,
                &visit.cluster_store.spec(membership, latest.target()).await?,
            )
        {
            return Ok(Json(view::of(membership)));
        }
        try_to_begin(&visit, &order).await?;
        visit = visit.again().await?;
    }
}

/// It takes effect only if the membership is still as the visit has it.
async fn try_to_begin(visit: &Authenticated, order: &RolloutRequest) -> Result<(), Refuse> {
    let cluster_store = &visit.cluster_store;
    let secrets = &visit.store_context.secrets;
    let by = visit.member()?.identity.name.clone();
    let mut base = base(visit).await?;
    let found = cluster_store.generations().await?;
    let mut membership = visit.membership().clone();
    if order.target.is_none() {
        base.keys.get_or_insert_with(|| secrets.at_rest.clone());
    }
    // `up` on a cluster of one takes numbers too.
    membership.changes.newest =
        generations::numbers(&found, membership.epoch).into_iter().fold(membership.changes.newest, u64::max);
    let made = Made { at: unix_time(), by: by.clone(), command: order.command.clone(), from: Some(order.from) };
    let spec = rollout::begin::begin(&mut membership, order, &base, SymmetricKey::generate().context("no key")?, made)?;
    let [from, to] = [order.from, membership.changes.newest].map(|number| generations::key(membership.epoch, number));
    let write = spec.write(&found, &to, secrets).context("cannot seal the generation")?;
    if write.value.as_ref().is_some_and(|value| value.len() > LARGEST_GENERATION) {
        let refusal = Code::Invalid.because("the config is too large to be stored in etcd");
        return Err(refusal.hint("make it, with the files that it names, smaller than 700 KiB").into());
    }
    let writes = generations::prune(&found, &[from]).into_iter().chain([write]).collect();
    if cluster_store.commit_with(&visit.snapshot, &membership, writes).await? {
        info!("began the rollout of generation {} for {by}", membership.changes.newest);
    }
    Ok(())
}

pub async fn steer(visit: Authenticated, body: Body) -> Answer<View> {
    authorization::may_govern(visit.member()?)?;
    let steering: RolloutCommand = body.read()?;
    visit.cluster_store.change(|membership| rollout::begin::steer(membership, steering)).await?;
    info!("{} has asked the rollout to {}", visit.member()?.identity.name, format!("{steering:?}").to_lowercase());
    Ok(Json(view::of(visit.again().await?.membership())))
}

pub async fn generations(visit: Authenticated) -> Answer<Vec<GenerationInfo>> {
    authorization::may_govern(visit.member()?)?;
    let membership = visit.membership();
    let head = visit.cluster_store.head().await?;
    let found = visit.cluster_store.generations().await?;
    let describe = |number| {
        let spec = Spec::read(&found, &generations::key(membership.epoch, number), &visit.store_context.secrets)?;
        anyhow::Ok(view::generation(membership, &head.worked, number, &spec))
    };
    Ok(Json(generations::numbers(&found, membership.epoch).into_iter().map(describe).collect::<Result<_, _>>()?))
}

pub async fn generation(visit: Authenticated, Path(number): Path<u64>) -> Answer<Spec> {
    authorization::may_govern(visit.member()?)?;
    let is_kept =
        generations::numbers(&visit.cluster_store.generations().await?, visit.membership().epoch).contains(&number);
    if !is_kept || !visit.cluster_store.head().await?.worked.contains(&number) {
        let refusal = Code::NotFound.because(format!("the cluster keeps no generation {number} that has worked"));
        return Err(refusal.hint("`evenkeel rollout history` lists them").into());
    }
    Ok(Json(Spec { keys: None, ..visit.cluster_store.spec(visit.membership(), number).await? }))
}

pub async fn assignment(visit: Authenticated, body: Body) -> Answer<Assignment> {
    let member = visit.member()?;
    let membership = visit.membership();
    let ask: AssignmentRequest = body.read()?;
    authorization::is_staying(member)?;
    if ask.generation != membership.goal().generation {
        return Err(anyhow!("generation {} is not the one that the cluster is to run", ask.generation).into());
    }
    let (spec, destination) = tokio::try_join!(
        visit.cluster_store.spec(membership, ask.generation),
        visit.cluster_store.spec(membership, membership.destination())
    )?;
    Ok(Json(assignment::assign(member, ask, &spec, &destination, &visit.store_context.secrets)?))
}
