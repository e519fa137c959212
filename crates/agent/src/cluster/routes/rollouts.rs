//! Beginning, steering and showing rollouts, and handing each node its generation.

use anyhow::{Context, anyhow};
use axum::{Json, extract::Path};
use evenkeel_config::Node;
use evenkeel_pki::SymmetricKey;
use evenkeel_plan::{
    admission::rights,
    node_api::{self, Code},
    record::generations::{self, Made, Spec},
    refusals,
    rollout::{
        self,
        assignment::{self, Ask, Assignment},
        begin::{Order, Steering},
        proposal::{Basis, Standpoint},
        view::{self, GenerationInfo, View},
    },
    roster::{Member, Role},
};
use evenkeel_wire::Refuse;
use futures::{StreamExt, stream};
use tracing::info;

use super::{Answer, Body, Visit};
use crate::{
    cluster::{ASKED_AT_ONCE, ask_node, steward::faults},
    unix_time,
};

/// etcd takes requests of 1.5 MiB.
const LARGEST_GENERATION: usize = 1400 << 10;

pub async fn view(visit: Visit) -> Answer<View> {
    rights::may_govern(visit.member()?)?;
    let mut view = view::of(visit.roster());
    if let Some(rollout) = &mut view.rollout
        && let Some(fault) = faults::of_leader(&visit.office, visit.roster()).await?
    {
        rollout.waiting = Some(fault);
    }
    Ok(Json(view))
}

pub async fn basis(visit: Visit) -> Answer<Basis> {
    rights::may_govern(visit.member()?)?;
    let (roster, spec) = (visit.roster(), base(&visit).await?);
    let asking: Vec<_> = roster.members.values().map(|member| standpoint(&visit, member)).collect();
    let mut nodes: Vec<_> = stream::iter(asking).buffer_unordered(ASKED_AT_ONCE).collect().await;
    nodes.sort_by_key(|node| (node.role != Role::Controller, node.identity.name.clone()));
    let (rolling, halted) = (roster.rollout().map(|rollout| rollout.target()), roster.halted_part());
    Ok(Json(Basis { generation: roster.basis(), spec: Spec { keys: None, ..spec }, nodes, rolling, halted }))
}

async fn standpoint(visit: &Visit, member: &Member) -> Standpoint {
    let document = ask_node::<Node>(&visit.charter.key, member, node_api::DOCUMENT).await.ok();
    Standpoint { identity: member.identity.clone(), role: member.role, kubelet: member.course.report.kubelet, document }
}

async fn base(visit: &Visit) -> anyhow::Result<Spec> {
    match visit.office.head().await?.is_settled() {
        true => visit.office.spec(visit.roster(), visit.roster().basis()).await,
        false => Err(anyhow!("what `up` has last stored has not passed its verification yet")),
    }
}

pub async fn begin(mut visit: Visit, body: Body) -> Answer<View> {
    rights::may_govern(visit.member()?)?;
    let order: Order = body.read()?;
    let misfits =
        order.target.iter().flat_map(|it| refusals::of_authorities(&it.config.cluster, &visit.charter.secrets));
    if let Some(problem) = misfits.into_iter().next() {
        return Err(Code::Conflict.because(problem.to_string()).into());
    }
    loop {
        let roster = visit.roster();
        if let Some(latest) = roster.changes.rollout.as_ref().filter(|it| it.id == order.id || !it.state.has_ended())
            && rollout::begin::is_under_way(roster, &order, &visit.office.spec(roster, latest.target()).await?)
        {
            return Ok(Json(view::of(roster)));
        }
        try_to_begin(&visit, &order).await?;
        visit = visit.again().await?;
    }
}

/// It takes effect only if the roster is still as the visit has it.
async fn try_to_begin(visit: &Visit, order: &Order) -> Result<(), Refuse> {
    let (office, secrets, by) = (&visit.office, &visit.charter.secrets, visit.member()?.identity.name.clone());
    let (mut base, found, mut roster) = (base(visit).await?, office.generations().await?, visit.roster().clone());
    if order.target.is_none() {
        base.keys.get_or_insert_with(|| secrets.at_rest.clone());
    }
    // `up` on a cluster of one takes numbers too.
    roster.changes.newest =
        generations::numbers(&found, roster.epoch).into_iter().fold(roster.changes.newest, u64::max);
    let made = Made { at: unix_time(), by: by.clone(), command: order.command.clone(), from: Some(order.from) };
    let spec = rollout::begin::begin(&mut roster, order, &base, SymmetricKey::generate().context("no key")?, made)?;
    let [from, to] = [order.from, roster.changes.newest].map(|number| generations::key(roster.epoch, number));
    let write = spec.write(&found, &to, secrets).context("cannot seal the generation")?;
    if write.value.as_ref().is_some_and(|value| value.len() > LARGEST_GENERATION) {
        let refusal = Code::Invalid.because("the config is too large to be stored in etcd");
        return Err(refusal.hint("make it, with the files that it names, smaller than 700 KiB").into());
    }
    let writes = generations::prune(&found, &[from]).into_iter().chain([write]).collect();
    if office.commit_with(&visit.snapshot, &roster, writes).await? {
        info!("began the rollout of generation {} for {by}", roster.changes.newest);
    }
    Ok(())
}

pub async fn steer(visit: Visit, body: Body) -> Answer<View> {
    rights::may_govern(visit.member()?)?;
    let steering: Steering = body.read()?;
    visit.office.change(|roster| rollout::begin::steer(roster, steering)).await?;
    info!("{} has asked the rollout to {}", visit.member()?.identity.name, format!("{steering:?}").to_lowercase());
    Ok(Json(view::of(visit.again().await?.roster())))
}

pub async fn generations(visit: Visit) -> Answer<Vec<GenerationInfo>> {
    rights::may_govern(visit.member()?)?;
    let (roster, head, found) = (visit.roster(), visit.office.head().await?, visit.office.generations().await?);
    let describe = |number| {
        let spec = Spec::read(&found, &generations::key(roster.epoch, number), &visit.charter.secrets)?;
        anyhow::Ok(view::generation(roster, &head.worked, number, &spec))
    };
    Ok(Json(generations::numbers(&found, roster.epoch).into_iter().map(describe).collect::<Result<_, _>>()?))
}

pub async fn generation(visit: Visit, Path(number): Path<u64>) -> Answer<Spec> {
    rights::may_govern(visit.member()?)?;
    let is_kept = generations::numbers(&visit.office.generations().await?, visit.roster().epoch).contains(&number);
    if !is_kept || !visit.office.head().await?.worked.contains(&number) {
        let refusal = Code::NotFound.because(format!("the cluster keeps no generation {number} that has worked"));
        return Err(refusal.hint("`evenkeel rollout history` lists them").into());
    }
    Ok(Json(Spec { keys: None, ..visit.office.spec(visit.roster(), number).await? }))
}

pub async fn assignment(visit: Visit, body: Body) -> Answer<Assignment> {
    let (member, roster, ask): (_, _, Ask) = (visit.member()?, visit.roster(), body.read()?);
    rights::is_staying(member)?;
    if ask.generation != roster.goal().generation {
        return Err(anyhow!("generation {} is not the one that the cluster is to run", ask.generation).into());
    }
    let (spec, destination) =
        tokio::try_join!(visit.office.spec(roster, ask.generation), visit.office.spec(roster, roster.destination()))?;
    Ok(Json(assignment::assign(member, ask, &spec, &destination, &visit.charter.secrets)?))
}
