//! Requests to leave, to stay and for maintenance: which are granted, and how far each has come.

mod actions;
#[cfg(test)]
mod tests;

use evenkeel_api::{
    diagnosis::Diagnosis,
    etcd::EtcdMemberState,
    membership::{Maintenance, Member, Membership, Phase, Role},
    node_api::{Change, Code, NodeRequest, Outcome, Refusal},
};
use evenkeel_config::{Component, EtcdCluster, suggest};

pub use self::actions::{NodeAction, has_work, prune, without_finalizers};
use crate::etcd::members::{MemberList, Reason, Shortfall};

/// Whether `grant` needs etcd's members to judge this request.
pub fn needs_etcd(request: &NodeRequest, membership: &Membership) -> bool {
    let starts_something = |member: &Member| match request.change {
        Change::Leave { drain } => member.phase == Phase::Member || (member.phase == Phase::Draining && !drain),
        Change::Stay | Change::Maintenance(_) => false,
    };
    request.id.is_none()
        && requested_member(request, membership)
            .is_ok_and(|member| member.role == Role::Controller && starts_something(member))
}

/// Writes a request into the membership. A repeated one, which names the node's ID, only tells how far it has come.
/// `etcd` has the member list of each etcd cluster that could be read with a quorum.
pub fn grant(request: &NodeRequest, etcd: &[MemberList], membership: &mut Membership) -> Result<Outcome, Refusal> {
    let tombstone = request.id.as_ref().and_then(|id| membership.removed.get(id));
    if let (Some(removed), Change::Leave { .. }) = (tombstone, request.change) {
        return Ok(Outcome { id: removed.id.clone(), role: removed.role, pending: None });
    }
    let before = requested_member(request, membership)?;
    let (phase, maintenance) = match request.change {
        Change::Leave { drain } => {
            if needs_etcd(request, membership) {
                may_leave(before, etcd, membership)?;
            }
            let next = if drain && before.phase.serves() { Phase::Draining } else { Phase::Departing };
            (next.max(before.phase), before.maintenance)
        }
        Change::Stay => stay(before)?,
        Change::Maintenance(on) => (before.phase, maintain(before, on)?),
    };
    let mut member = before.clone();
    if (phase, maintenance) != (member.phase, member.maintenance) {
        if request.id.is_some() {
            let message = format!("another command has called this off for {}", request.node);
            return Err(conflict(message, "`evenkeel node list` shows where the node stands"));
        }
        member.phase = phase;
        member.maintenance = maintenance;
        member.waiting = None;
    }
    let outcome = Outcome { id: member.id.clone(), role: member.role, pending: pending(&member, request.change) };
    membership.members.insert(member.id.clone(), member);
    Ok(outcome)
}

fn requested_member<'a>(request: &NodeRequest, membership: &'a Membership) -> Result<&'a Member, Refusal> {
    let found = match &request.id {
        Some(id) => membership.members.get(id),
        None => membership.named(&request.node),
    };
    found.ok_or_else(|| {
        let names: Vec<_> = membership.members.values().map(|member| member.identity.name.as_str()).collect();
        let diagnosis =
            if request.id.is_some() || membership.removed.values().any(|old| old.identity.name == request.node) {
                Diagnosis::new(format!("{} has already been removed from the cluster", request.node))
                    .hint("`evenkeel node list` shows the nodes")
            } else {
                Diagnosis::new(format!("the cluster has no node named {}", request.node))
                    .hint(suggest(&request.node, &names))
            };
        Refusal { code: Code::NotFound, diagnosis }
    })
}

fn conflict(message: String, hint: impl Into<String>) -> Refusal {
    Code::Conflict.because(message).hint(hint)
}

fn may_leave(member: &Member, etcd: &[MemberList], membership: &Membership) -> Result<(), Refusal> {
    let name = &member.identity.name;
    let others = || membership.controllers().into_iter().filter(|other| other.id != member.id);
    if !others().any(|other| other.phase == Phase::Member) {
        let hint = if let Some(joiner) = others().find(|other| other.phase.is_joining()) {
            format!("wait for the join of {} to finish, and try again", joiner.identity.name)
        } else if let Some(leaver) = others().find(|other| other.phase == Phase::Draining) {
            format!("{0} is leaving; `evenkeel node remove {0} --cancel` keeps it", leaver.identity.name)
        } else {
            "join another controller first; `evenkeel reset` on it ends the cluster".into()
        };
        return Err(conflict(format!("{name} is the last controller, so it cannot leave"), hint));
    }
    can_spare(member, etcd, membership, Phase::Draining).map_err(|(cluster, reason)| {
        let Reason::Needed(shortfall) = reason else {
            let code = if cluster == EtcdCluster::Main { Code::Unavailable } else { Code::Conflict };
            return code.because(reason.to_string());
        };
        let hint = match &shortfall {
            Shortfall::NoQuorum { down, .. } => format!("first start or remove what is down: {}", down.join(", ")),
            Shortfall::LastVoter if cluster == EtcdCluster::Main => {
                "`evenkeel etcd members` shows the voters; join another controller first".into()
            }
            Shortfall::LastVoter => "try again once `evenkeel status` is healthy on another controller".into(),
        };
        conflict(format!("{cluster} would lose its quorum without {name}: {shortfall}"), hint)
    })
}

/// The etcd clusters that a controller may be a member of, the main one first.
pub fn clusters_of(member: &Member) -> impl Iterator<Item = EtcdCluster> {
    let filled =
        member.etcd_members.iter().filter(|(_, etcd_member)| etcd_member.member_state != EtcdMemberState::Vacant);
    let datastores =
        filled.filter_map(|(component, _)| component.etcd_cluster()).filter(|cluster| *cluster != EtcdCluster::Main);
    std::iter::once(EtcdCluster::Main).chain(datastores)
}

/// Whether every etcd cluster can do without `member` and all controllers that have reached the phase `gone`.
fn can_spare(
    member: &Member,
    etcd: &[MemberList],
    membership: &Membership,
    gone: Phase,
) -> Result<(), (EtcdCluster, Reason)> {
    let list_of = |cluster| etcd.iter().find(|etcd| etcd.cluster == cluster && etcd.proven);
    let is_dead = list_of(EtcdCluster::Main)
        .is_some_and(|main| !main.peer_of(member, Component::Etcd, membership).is_some_and(|peer| peer.is_healthy()));
    for cluster in clusters_of(member) {
        let etcd = match list_of(cluster) {
            Some(etcd) => etcd,
            // A dead controller can be why a datastore has no quorum, and must not keep others from joining too.
            None if is_dead => continue,
            None => return Err((cluster, Reason::no_quorum(cluster))),
        };
        let is_going = |(owner, _): (&Member, _)| owner.id == member.id || owner.phase >= gone;
        let leavers = etcd.peers.iter().filter(|peer| etcd.owner_of(peer, membership).is_some_and(is_going));
        let ids: Vec<_> = leavers.map(|peer| peer.id).collect();
        // Those that are leaving may wait for two dead controllers to go, so neither is refused for the other.
        let down = etcd.peers.iter().filter(|peer| !peer.is_healthy()).map(|peer| peer.id);
        let with_those_down: Vec<_> = ids.iter().copied().chain(down).collect();
        if is_dead && etcd.can_lose(&with_those_down, membership).is_ok() {
            continue;
        }
        etcd.can_lose(&ids, membership).map_err(|shortfall| (cluster, Reason::Needed(shortfall)))?;
    }
    Ok(())
}

/// Whether a drained controller may stop serving, which cannot be undone. A voter may have died since the request.
pub fn may_depart(member: &Member, etcd: &[MemberList], membership: &Membership) -> Result<(), Reason> {
    can_spare(member, etcd, membership, Phase::Departing).map_err(|(_, reason)| reason)
}

/// Explains why no request can be granted. `silent` are the voters that do not answer at all.
pub fn without_quorum(voters: usize, silent: &[String]) -> Option<Refusal> {
    match (voters, silent) {
        (2, [dead]) => Some(conflict(
            format!(
                "etcd has no quorum: {dead} is down, and with two voters both must agree to any change, \
                 so no node can be removed, not even {dead}"
            ),
            format!("start {dead} again; three controllers survive the loss of one"),
        )),
        // This controller may be the one that is cut off, so another is worth asking.
        _ if silent.len() * 2 >= voters && !silent.is_empty() => {
            let message = format!("etcd has no quorum: of its {voters} voters, {} do not answer", silent.join(", "));
            Some(Code::Unavailable.because(message).hint("start them again"))
        }
        _ => None,
    }
}

fn stay(member: &Member) -> Result<(Phase, Maintenance), Refusal> {
    match (member.phase, member.maintenance) {
        // The drain has cordoned it.
        (Phase::Draining, Maintenance::Off) => Ok((Phase::Member, Maintenance::Ending)),
        (Phase::Draining, maintenance) => Ok((Phase::Member, maintenance)),
        (Phase::Departing | Phase::Expelled, _) => Err(conflict(
            format!("it is too late for {} to stay: its removal is past the drain", member.identity.name),
            "once it is removed, run `evenkeel reset` on it and join it again",
        )),
        unchanged => Ok(unchanged),
    }
}

fn maintain(member: &Member, on: bool) -> Result<Maintenance, Refusal> {
    let name = &member.identity.name;
    match (on, member.maintenance) {
        (true, _) if member.phase.is_joining() => {
            Err(conflict(format!("{name} is still joining"), "wait for its join to finish"))
        }
        (true, _) if member.phase.is_leaving() => {
            Err(conflict(format!("{name} is leaving"), format!("`evenkeel node remove {name} --cancel` keeps it")))
        }
        (true, Maintenance::On) => Ok(Maintenance::On),
        (true, _) => Ok(Maintenance::Draining),
        // A node that is leaving stays cordoned.
        (false, now) if now == Maintenance::Off || member.phase.is_leaving() => Ok(Maintenance::Off),
        (false, _) => Ok(Maintenance::Ending),
    }
}

fn pending(member: &Member, change: Change) -> Option<String> {
    let doing = match (change, member.phase, member.maintenance) {
        (Change::Leave { .. }, Phase::Draining, _) | (Change::Maintenance(true), _, Maintenance::Draining) => {
            "evicting its pods"
        }
        (Change::Leave { .. }, Phase::Departing, _) if member.role == Role::Controller => "removing its etcd member",
        (Change::Leave { .. }, ..) => "shutting it out and deleting its Node",
        (_, _, Maintenance::Ending) => "uncordoning it",
        _ => return None,
    };
    Some(member.waiting.clone().unwrap_or_else(|| doing.into()))
}

/// For the log.
pub fn describe(change: Change) -> &'static str {
    match change {
        Change::Leave { drain: true } => "to leave",
        Change::Leave { drain: false } => "to leave without a drain",
        Change::Stay => "to stay",
        Change::Maintenance(true) => "to begin maintenance",
        Change::Maintenance(false) => "to end maintenance",
    }
}
