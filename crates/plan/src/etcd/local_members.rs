//! The etcd members that a controller keeps, as that node sees them.

use std::collections::BTreeMap;

use evenkeel_api::{
    diagnosis::Diagnosis,
    etcd::{
        Cause, EtcdMemberState, MemberReport, Sockets,
        local_member::{LocalMember, Permission},
    },
    membership::{JOIN_AGAIN, MembershipView, Role},
    node_state::NodeState,
    status::Progress,
};
use evenkeel_config::Component;

use super::health::{Condition, Finding};
use crate::components::{render, supervise};

/// The health check's result for each member that it checks.
pub type Findings = BTreeMap<Component, Finding>;

/// The first thing that is known to be wrong with a member, even if its process answers.
pub fn first_fault(findings: &Findings) -> Progress {
    match findings.iter().find(|(_, finding)| finding.condition.is_faulty() || finding.advice.is_some()) {
        Some((member, finding)) => Progress::Retrying(format!("{member} is {}", finding.condition)),
        None => Progress::Done(()),
    }
}

/// What the node runs, given the etcd members that are rendered. Datastores wait for the end of a join.
pub fn components_to_run(node: &NodeState, rendered: impl Iterator<Item = Component>) -> Vec<Component> {
    let rendered: Vec<_> = rendered.collect();
    let is_further =
        |member: &&Component| member.is_etcd() && **member != Component::Etcd && !node.cluster.is_joining();
    let mut components = supervise::components(node.role).to_vec();
    if !node.generations.desired.config.cluster.network.runs_kube_proxy() && !rendered.contains(&Component::KubeProxy) {
        components.retain(|component| *component != Component::KubeProxy);
    }
    components.extend(rendered.iter().filter(is_further));
    components
}

/// Whether the config asks for auxiliary members that it has never had. Only a cluster of one node gets any.
/// A change that is still unconfirmed does not count, as its rollback would retire them for good.
pub fn lacks_auxiliaries(node: &NodeState) -> bool {
    let wanted = node.generations.desired.config.cluster.etcd.auxiliaries_until.is_some_and(|count| count > 1);
    let has_had = Component::AUXILIARIES.iter().any(|member| node.etcd.local_members.contains_key(member));
    wanted && !has_had && !node.generations.is_unconfirmed() && node.role == Role::Controller && node.cluster.is_alone()
}

/// The datastores that neither the config nor the membership names any more.
pub fn dropped_datastores(node: &NodeState) -> impl Iterator<Item = Component> {
    let names = |name| {
        let mut generations = std::iter::once(&node.generations.desired).chain(&node.generations.last_good);
        generations.any(|generation| generation.config.cluster.etcd.datastores.contains_key(&name))
    };
    let is_dropped = move |member: &Component| {
        matches!(member, Component::Datastore(name) if !names(*name)) && node.cluster.member_state(*member).is_none()
    };
    node.etcd.local_members.keys().copied().filter(is_dropped)
}

/// Its ID, if the membership has it as diverged. That outlasts the agent, which cannot always prove it again.
pub fn outvoted(node: &NodeState, member: Component) -> Option<&str> {
    let Some(EtcdMemberState::Broken { id, cause: Cause::Diverged }) = node.cluster.member_state(member) else {
        return None;
    };
    if node.generations.desired.config.cluster.etcd.repair.rebuild { Some(id) } else { None }
}

/// The verdict that the membership has, while a restarted agent has yet to prove it again. A member whose data was
/// deleted under it still answers, and the leader would count on it for a quorum.
fn earlier_verdict<'a>(node: &'a NodeState, member: Component, finding: Option<&Finding>) -> Option<(&'a str, Cause)> {
    let Some(EtcdMemberState::Broken { id, cause }) = node.cluster.member_state(member) else { return None };
    let is_undecided = finding.is_none_or(|finding| matches!(finding.condition, Condition::Suspect(_)));
    if is_undecided && node.generations.desired.config.cluster.etcd.repair.rebuild { Some((id, *cause)) } else { None }
}

/// Whether etcd can serve this node while its own main member does not.
pub fn has_other_voters(node: &NodeState) -> bool {
    let serves = |auxiliary: &Component| node.etcd.local_member(*auxiliary).serves();
    !render::place(node).others.is_empty() || Component::AUXILIARIES.iter().any(serves)
}

/// The member without which the API server cannot start, because no other node has the datastore for events.
pub fn sole_events_member(node: &NodeState) -> Option<Component> {
    let member = Component::Datastore(node.generations.runnable()?.0.config.cluster.etcd.events_datastore()?);
    node.other_voters().iter().all(|(other, _)| *other != member).then_some(member)
}

pub(crate) fn apply_membership(node: &mut NodeState, membership_view: &MembershipView) {
    if membership_view.epoch > node.generations.desired.epoch {
        enter_epoch(node, membership_view);
    }
    if membership_view.me.phase.is_joining() && node.role == Role::Controller {
        let member_state =
            membership_view.me.added_member.clone().map_or(EtcdMemberState::Vacant, EtcdMemberState::Learning);
        node.etcd.local_members.entry(Component::Etcd).or_default().follow(&member_state);
    }
    for (member, etcd_member) in &membership_view.me.etcd_members {
        node.etcd.local_members.entry(*member).or_default().follow(&etcd_member.member_state);
    }
}

/// A member that the new membership does not name belongs to an etcd cluster that must never serve again.
fn enter_epoch(node: &mut NodeState, membership_view: &MembershipView) {
    for generation in std::iter::once(&mut node.generations.desired).chain(&mut node.generations.last_good) {
        generation.epoch = membership_view.epoch;
        generation.keys = membership_view.keys.clone().or(generation.keys.take());
    }
    node.generations.following.is_unsure = true;
    node.generations.following.before = None;
    node.generations.following.failure = None;
    for (member, local_member) in &mut node.etcd.local_members {
        let named = membership_view.me.etcd_members.get(member).and_then(|etcd_member| etcd_member.member_state.id());
        if named.is_none() || named != local_member.id().map(String::as_str) {
            *local_member = LocalMember::default();
        }
    }
}

/// Stores the IDs under which its members have answered. A joiner's broken member is not rebuilt: the join fails.
pub fn record_findings(node: &mut NodeState, findings: &Findings) {
    let verdict = findings.get(&Component::Etcd).and_then(|finding| finding.verdict.as_ref());
    if let Some((id, cause @ (Cause::Damaged | Cause::Wiped))) = verdict
        && node.etcd.local_member(Component::Etcd).id() == Some(id)
    {
        node.cluster.give_up(Diagnosis::new(format!("its new etcd member is broken: {cause}")).hint(JOIN_AGAIN));
    }
    for (member, finding) in findings {
        // The first controller's own member counts only from the moment at which the bootstrap is stored.
        let counts = *member != Component::Etcd || node.is_bootstrapped();
        if counts
            && let Some(id) = &finding.member
            && let Some(local_member) = node.etcd.local_members.get_mut(member)
        {
            local_member.answered(id);
        }
    }
}

/// What a controller that is a member tells the cluster of the etcd members that are rendered.
pub fn reports(
    node: &NodeState,
    rendered: &BTreeMap<Component, Sockets>,
    findings: &Findings,
) -> Option<BTreeMap<Component, MemberReport>> {
    if node.role != Role::Controller || node.cluster.is_joining() {
        return None;
    }
    let report = |(member, sockets): (&Component, &Sockets)| {
        let finding = findings.get(member);
        let verdict = finding.and_then(|finding| finding.verdict.as_ref()).map(|(id, cause)| (id.as_str(), *cause));
        let verdict = outvoted(node, *member).map(|id| (id, Cause::Diverged)).or(verdict);
        let verdict = verdict.or(earlier_verdict(node, *member, finding));
        let is_fit = finding.is_some_and(|finding| finding.is_fit) && !node.held.contains(member);
        (*member, MemberReport { sockets: *sockets, claim: node.etcd.local_member(*member).claim(verdict, is_fit) })
    };
    Some(rendered.iter().map(report).collect())
}

/// Whether the membership counts each rendered member as a voter.
pub fn etcd_members_progress(node: &NodeState, rendered: &BTreeMap<Component, Sockets>) -> Progress {
    if node.cluster.is_joining() {
        return Progress::Done(());
    }
    let etcd_members = node.cluster.membership_view.as_ref().map(|membership_view| &membership_view.me.etcd_members);
    let pending = |(member, sockets): (&Component, &Sockets)| {
        let etcd_member = etcd_members
            .and_then(|etcd_members| etcd_members.get(member))
            .filter(|etcd_member| etcd_member.sockets == *sockets);
        let Some(etcd_member) = etcd_member else { return Some(format!("telling the cluster of {member}")) };
        let doing = match &etcd_member.member_state {
            EtcdMemberState::Voting { .. } if node.etcd.local_member(*member).permission == Permission::Voting => {
                return None;
            }
            EtcdMemberState::Voting { .. } | EtcdMemberState::Broken { .. } => "is to be rebuilt",
            EtcdMemberState::Vacant => "waits to be added as a learner",
            EtcdMemberState::Bootstrapping => "is being bootstrapped",
            EtcdMemberState::Learning(_) => "is catching up as a learner",
            EtcdMemberState::Retiring { .. } | EtcdMemberState::Retired => return None,
        };
        let why = etcd_member.waiting.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        Some(format!("{member} {doing}{why}"))
    };
    rendered.iter().find_map(pending).map_or(Progress::Done(()), Progress::Working)
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        etcd::{EtcdMember, ReportedState},
        membership::Phase,
    };

    use super::*;
    use crate::{
        membership::join_state::tests::membership_view,
        node::heartbeat::{self, ClusterAnswer},
        rollout::generation::tests::running,
    };

    fn sockets() -> Sockets {
        Sockets { client: ([192, 0, 2, 1], 2379).into(), peer: ([192, 0, 2, 1], 2380).into() }
    }

    fn voter() -> NodeState {
        let mut node = running();
        node.etcd.local_members = [(Component::Etcd, LocalMember::restored("a".into()))].into();
        node
    }

    fn told(mut node: NodeState, epoch: u32, revision: i64, member_state: EtcdMemberState) -> NodeState {
        let mut membership_view = MembershipView { epoch, revision, ..membership_view(&node, Phase::Member) };
        membership_view.me.etcd_members.insert(Component::Etcd, EtcdMember::new(sockets(), member_state));
        heartbeat::apply_answer(&mut node, &ClusterAnswer::MembershipView(membership_view.into()));
        node
    }

    #[test]
    fn a_newer_epoch_counts_whatever_its_revision_and_an_older_one_never_again() {
        let voting = || EtcdMemberState::Voting { id: "a".into() };
        let follower = told(told(voter(), 1, 900, voting()), 2, 3, EtcdMemberState::Vacant);
        assert_eq!(
            (follower.generations.desired.epoch, follower.etcd.local_member(Component::Etcd).may_run()),
            (2, false)
        );
        assert_eq!(told(follower.clone(), 1, 901, voting()), follower);
    }

    #[test]
    fn a_new_agent_with_no_findings_does_not_clear_a_diverged_member() {
        let node = told(voter(), 1, 5, EtcdMemberState::Broken { id: "a".into(), cause: Cause::Diverged });
        let reports = reports(&node, &[(Component::Etcd, sockets())].into(), &Findings::new()).unwrap();
        assert_eq!(reports[&Component::Etcd].claim, ReportedState::Broken { id: "a".into(), cause: Cause::Diverged });
    }

    #[test]
    fn a_broken_member_stays_broken_until_a_new_agent_has_cleared_it() {
        let node = told(voter(), 1, 5, EtcdMemberState::Broken { id: "a".into(), cause: Cause::Wiped });
        let reported = |condition: Option<Condition>| {
            let findings = condition.map(|condition| (Component::Etcd, Finding { condition, ..Finding::default() }));
            let reports = reports(&node, &[(Component::Etcd, sockets())].into(), &findings.into_iter().collect());
            reports.unwrap()[&Component::Etcd].claim.clone()
        };
        let broken = ReportedState::Broken { id: "a".into(), cause: Cause::Wiped };
        assert_eq!(reported(None), broken);
        assert_eq!(reported(Some(Condition::Suspect(Cause::Wiped))), broken);
        assert_eq!(reported(Some(Condition::Healthy)), ReportedState::Holds { id: "a".into() });
    }

    #[test]
    fn auxiliaries_wait_until_the_change_that_asks_for_them_has_passed() {
        let mut node = voter();
        node.generations.desired.serial = 2;
        node.generations.desired.config.cluster.etcd.auxiliaries_until = Some(3);
        assert!(!lacks_auxiliaries(&node));
        node.generations.last_good = Some(node.generations.desired.clone());
        assert!(lacks_auxiliaries(&node));
    }
}
