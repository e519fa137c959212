//! The etcd members that a controller keeps, as that node sees them.

use std::{collections::BTreeMap, net::SocketAddr};

use evenkeel_config::Component;

use crate::{
    anchor::Finding,
    diagnose::Diagnosis,
    holding::{Holding, Right},
    node_state::NodeState,
    post::{Cause, Report, Sockets, Tenure},
    roster::{Role, Share},
    standing::JOIN_AGAIN,
    status::Progress,
    supervise,
};

/// The anchor's, for each member that it checks.
pub type Findings = BTreeMap<Component, Finding>;

/// The first thing that is known to be wrong with a member, even if its process answers.
pub fn first_fault(findings: &Findings) -> Progress {
    let fault = |(member, finding): (&Component, &Finding)| {
        (finding.condition.is_faulty() || finding.advice.is_some())
            .then(|| format!("{member} is {}", finding.condition))
    };
    findings.iter().find_map(fault).map_or(Progress::Done(()), Progress::Retrying)
}

impl NodeState {
    pub fn holding(&self, member: Component) -> Holding {
        self.holdings.get(&member).cloned().unwrap_or_default()
    }

    /// What the node runs, given the etcd members that are rendered. Datastores wait for the end of a join.
    pub fn components(&self, rendered: impl Iterator<Item = Component>) -> Vec<Component> {
        let further = rendered.filter(|member| member.is_etcd() && *member != Component::Etcd && !self.is_joining());
        supervise::components(self.role).iter().copied().chain(further).collect()
    }

    /// Whether the config asks for auxiliary members that it has never had. Only a cluster of one node gets any.
    /// A change that is still on trial does not count, as its rollback would retire them for good.
    pub fn lacks_auxiliaries(&self) -> bool {
        let wanted = self.desired.config.cluster.etcd.auxiliaries_until.is_some_and(|count| count > 1);
        let has_had = Component::AUXILIARIES.iter().any(|member| self.holdings.contains_key(member));
        wanted && !has_had && !self.is_on_trial() && self.role == Role::Controller && self.is_alone()
    }

    /// The datastores that neither the config nor the roster names any more.
    pub fn dropped_datastores(&self) -> impl Iterator<Item = Component> {
        let names = |name| {
            let mut generations = std::iter::once(&self.desired).chain(&self.last_good);
            generations.any(|generation| generation.config.cluster.etcd.datastores.contains_key(&name))
        };
        let is_dropped = move |member: &Component| {
            matches!(member, Component::Datastore(name) if !names(*name)) && self.tenure(*member).is_none()
        };
        self.holdings.keys().copied().filter(is_dropped)
    }

    fn tenure(&self, member: Component) -> Option<&Tenure> {
        Some(&self.share.as_ref()?.me.posts.get(&member)?.tenure)
    }

    /// Its ID, if the roster has it as diverged. That outlasts the agent, which cannot always prove it again.
    pub fn outvoted(&self, member: Component) -> Option<&str> {
        let Some(Tenure::Broken { id, cause: Cause::Diverged }) = self.tenure(member) else { return None };
        self.desired.config.cluster.etcd.repair.rebuild.then_some(id)
    }

    /// Whether etcd can serve this node while its own main member does not.
    pub fn has_other_voters(&self) -> bool {
        let serves = |auxiliary: &Component| self.holding(*auxiliary).serves();
        !self.place().others.is_empty() || Component::AUXILIARIES.iter().any(serves)
    }

    /// The member without which the API server cannot start, because no other node has the datastore for events.
    pub fn sole_keeper_of_events(&self) -> Option<Component> {
        let member = Component::Datastore(self.runnable()?.0.config.cluster.etcd.events_datastore()?);
        self.other_voters().iter().all(|(other, _)| *other != member).then_some(member)
    }

    /// The client address of each voter that another controller keeps. Those of departing controllers count too: all
    /// that works may be theirs, and nobody could then reach the roster to finish their departure.
    pub(crate) fn other_voters(&self) -> Vec<(Component, SocketAddr)> {
        let voters = self.other_controllers().flat_map(|owner| &owner.posts).filter(|(_, it)| it.tenure.is_voting());
        voters.map(|(member, post)| (*member, post.sockets.client)).collect()
    }

    pub(crate) fn hear_of_posts(&mut self, share: &Share) {
        if share.epoch > self.desired.epoch {
            self.enter_epoch(share);
        }
        if share.me.phase.is_joining() && self.role == Role::Controller {
            let tenure = share.me.seat.clone().map_or(Tenure::Vacant, Tenure::Learning);
            self.holdings.entry(Component::Etcd).or_default().hear(&tenure);
        }
        for (member, post) in &share.me.posts {
            self.holdings.entry(*member).or_default().hear(&post.tenure);
        }
    }

    /// A member that the new roster does not name belongs to an etcd cluster that must never serve again.
    fn enter_epoch(&mut self, share: &Share) {
        for made in std::iter::once(&mut self.desired).chain(&mut self.last_good) {
            (made.epoch, made.keys) = (share.epoch, share.keys.clone().or(made.keys.take()));
        }
        (self.following.is_unsure, self.following.before, self.following.failure) = (true, None, None);
        for (member, holding) in &mut self.holdings {
            let named = share.me.posts.get(member).and_then(|post| post.tenure.id());
            if named.is_none() || named != holding.id().map(String::as_str) {
                *holding = Holding::default();
            }
        }
    }

    /// Notes under which IDs its members have answered. A joiner has no post to be rebuilt in, so it gives up instead.
    pub fn take_in(&mut self, findings: &Findings) {
        let verdict = findings.get(&Component::Etcd).and_then(|finding| finding.verdict.as_ref());
        if let Some((id, cause @ (Cause::Damaged | Cause::Wiped))) = verdict
            && self.holding(Component::Etcd).id() == Some(id)
        {
            self.give_up(Diagnosis::new(format!("its new etcd member is broken: {cause}")).hint(JOIN_AGAIN));
        }
        for (member, finding) in findings {
            // The founder's own member counts only from the moment at which the founding is stored.
            let counts = *member != Component::Etcd || self.is_founded();
            if let Some((holding, id)) = self.holdings.get_mut(member).zip(finding.member.as_ref()).filter(|_| counts) {
                holding.answered(id);
            }
        }
    }

    /// What a controller that is a member tells the cluster of the etcd members that are rendered.
    pub fn reports(
        &self,
        rendered: &BTreeMap<Component, Sockets>,
        findings: &Findings,
    ) -> Option<BTreeMap<Component, Report>> {
        let report = |(member, sockets): (&Component, &Sockets)| {
            let finding = findings.get(member);
            let verdict = finding.and_then(|finding| finding.verdict.as_ref()).map(|(id, cause)| (id.as_str(), *cause));
            let verdict = self.outvoted(*member).map(|id| (id, Cause::Diverged)).or(verdict);
            let is_fit = finding.is_some_and(|finding| finding.is_fit) && !self.held.contains(member);
            (*member, Report { sockets: *sockets, claim: self.holding(*member).claim(verdict, is_fit) })
        };
        (self.role == Role::Controller && !self.is_joining()).then(|| rendered.iter().map(report).collect())
    }

    /// Whether the roster counts each rendered member as a voter.
    pub fn posts_progress(&self, rendered: &BTreeMap<Component, Sockets>) -> Progress {
        let posts = self.share.as_ref().map(|share| &share.me.posts);
        let pending = |(member, sockets): (&Component, &Sockets)| {
            let post = posts.and_then(|posts| posts.get(member)).filter(|post| post.sockets == *sockets);
            let Some(post) = post else { return Some(format!("telling the cluster of {member}")) };
            let doing = match &post.tenure {
                Tenure::Voting { .. } if self.holding(*member).right == Right::Voting => return None,
                Tenure::Voting { .. } | Tenure::Broken { .. } => "is to be rebuilt",
                Tenure::Vacant => "waits for a seat",
                Tenure::Founding => "is being founded",
                Tenure::Learning(_) => "is catching up as a learner",
                Tenure::Retiring { .. } | Tenure::Retired => return None,
            };
            let why = post.waiting.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
            Some(format!("{member} {doing}{why}"))
        };
        let waits = rendered.iter().filter(|_| !self.is_joining()).find_map(pending);
        waits.map_or(Progress::Done(()), Progress::Working)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        node_state::tests::running,
        post::{Claim, Post},
        roster::Phase,
        standing::{Heard, tests::share},
    };

    fn sockets() -> Sockets {
        Sockets { client: ([192, 0, 2, 1], 2379).into(), peer: ([192, 0, 2, 1], 2380).into() }
    }

    fn voter() -> NodeState {
        NodeState { holdings: [(Component::Etcd, Holding::restored("a".into()))].into(), ..running() }
    }

    fn told(mut node: NodeState, epoch: u32, revision: i64, tenure: Tenure) -> NodeState {
        let mut share = Share { epoch, revision, ..share(&node, Phase::Member) };
        share.me.posts.insert(Component::Etcd, Post::new(sockets(), tenure));
        node.hear(&Heard::Share(share.into()));
        node
    }

    #[test]
    fn a_newer_epoch_counts_whatever_its_revision_and_an_older_one_never_again() {
        let voting = || Tenure::Voting { id: "a".into() };
        let follower = told(told(voter(), 1, 900, voting()), 2, 3, Tenure::Vacant);
        assert_eq!((follower.desired.epoch, follower.holding(Component::Etcd).may_run()), (2, false));
        assert_eq!(told(follower.clone(), 1, 901, voting()), follower);
    }

    #[test]
    fn a_new_agent_with_no_findings_does_not_clear_a_diverged_member() {
        let node = told(voter(), 1, 5, Tenure::Broken { id: "a".into(), cause: Cause::Diverged });
        let reports = node.reports(&[(Component::Etcd, sockets())].into(), &Findings::new()).unwrap();
        assert_eq!(reports[&Component::Etcd].claim, Claim::Broken { id: "a".into(), cause: Cause::Diverged });
    }

    #[test]
    fn auxiliaries_wait_until_the_change_that_asks_for_them_has_passed() {
        let mut node = voter();
        (node.desired.serial, node.desired.config.cluster.etcd.auxiliaries_until) = (2, Some(3));
        assert!(!node.lacks_auxiliaries());
        node.last_good = Some(node.desired.clone());
        assert!(node.lacks_auxiliaries());
    }
}
