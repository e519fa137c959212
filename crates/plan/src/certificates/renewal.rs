//! When certificates are issued again, and whose turn it is to restart the components that cannot reload one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use evenkeel_api::{membership::Membership, node_state::NodeState, rollout::Renewal};
use evenkeel_config::{Component, Sha256};
use evenkeel_pki::{CertificateSpec, Credential, Details, Reissue};

use crate::components::render::ProcessSpec;

/// In seconds. A node that is not done by then is taken to be gone.
const LONGEST_TURN: u64 = 120;
/// In the last twelfth of a certificate's life, its process restarts without a turn, as the cluster may be down.
const URGENT_FRACTION: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Current,
    /// Only a certificate differs, and the old one is still good for a while.
    Renewable,
    Outdated,
}

pub fn is_marked_for_renewal(found: &Credential, to_renew: &BTreeSet<Sha256>) -> bool {
    !to_renew.is_empty() && Details::of(&found.certificate).is_some_and(|details| to_renew.contains(&details.digest))
}

/// Why a certificate is to be issued again. `to_renew` has those that the operator has asked to replace.
pub fn reason(
    certificate_spec: &CertificateSpec,
    ca: &str,
    found: &Credential,
    to_renew: &BTreeSet<Sha256>,
    now: i64,
) -> Option<Reissue> {
    match certificate_spec.reissue(ca, found, now) {
        None if is_marked_for_renewal(found, to_renew) => Some(Reissue::Asked),
        reason => reason,
    }
}

/// Whether the chain has an older certificate of the intermediate CA than the one that signs now.
pub fn has_old_chain(signer: &str, found: &Credential) -> bool {
    Details::of(signer).is_some_and(|signer| !signer.is_self_signed) && !found.certificate.ends_with(signer)
}

/// A component must not start with an expired certificate: it would keep the refused connection for minutes.
pub fn is_usable(found: &Credential, now: i64) -> bool {
    !found.key.expose().is_empty() && Details::of(&found.certificate).is_some_and(|details| now < details.not_after)
}

/// Adds to each fingerprint the certificates that its process cannot reload, each as `+DIGEST@TIME`. Until that time, a
/// restart for a newer certificate can wait for the node's turn.
pub fn with_certificates(
    mut processes: BTreeMap<Component, ProcessSpec>,
    certificates: &BTreeMap<String, Credential>,
) -> BTreeMap<Component, ProcessSpec> {
    for process in processes.values_mut() {
        let loaded = process.restarts_with.iter().filter_map(|name| Details::of(&certificates.get(*name)?.certificate));
        for details in loaded {
            let until = details.not_after.saturating_sub_unsigned(details.lifetime().as_secs() / URGENT_FRACTION);
            let _ = write!(process.fingerprint, "+{}@{until}", details.digest);
        }
    }
    processes
}

/// Compares the fingerprint of a running process with the wanted one.
pub fn freshness(running: &str, wanted: &str, now: i64) -> Freshness {
    let lasts = |certificate: &str| certificate.split_once('@').and_then(|(_, until)| until.parse().ok()) > Some(now);
    match (running.split_once('+'), wanted.split_once('+')) {
        _ if running == wanted => Freshness::Current,
        (Some((was, certificates)), Some((is, _))) if was == is && certificates.split('+').all(lasts) => {
            Freshness::Renewable
        }
        _ => Freshness::Outdated,
    }
}

pub fn is_overdue(membership: &Membership, now: i64) -> bool {
    let is_over =
        |turn: &Renewal| now.abs_diff(turn.since) > LONGEST_TURN || !membership.members.contains_key(&turn.node);
    membership.changes.renewal.as_ref().is_some_and(is_over)
}

/// Gives the turn to the next node that waits, once its holder is done or overdue.
pub fn pass_on(membership: &mut Membership, now: i64) {
    let is_overdue = is_overdue(membership, now);
    let holder = membership.changes.renewal.as_ref().map(|turn| turn.node.clone()).unwrap_or_default();
    if let Some(member) = membership.members.get_mut(&holder).filter(|member| member.rollout_progress.report.renews) {
        if !is_overdue {
            return;
        }
        member.rollout_progress.report.renews = false;
    }
    let waiting = membership.members.values().filter(|member| member.rollout_progress.report.renews);
    let next = waiting.min_by_key(|member| (member.id <= holder, &member.id));
    membership.changes.renewal = next.map(|member| Renewal { node: member.id.clone(), since: now });
}

/// A change or a join is verified as a whole, so no restart may be left for later.
pub fn may_renew(node: &NodeState) -> bool {
    node.cluster.is_alone()
        || node.cluster.is_joining()
        || node.generations.is_unconfirmed()
        || node.cluster.has_renewal_turn()
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        membership::{Phase, Role},
        rollout::progress::RolloutReport,
    };

    use super::*;
    use crate::{
        membership::admission::tests::{member, membership_of},
        rollout,
    };

    #[test]
    fn a_renewed_certificate_can_wait_until_the_old_one_is_about_to_expire() {
        assert_eq!(freshness("a+x@100", "a+x@100", 500), Freshness::Current);
        assert_eq!(freshness("a+x@100+y@200", "a+z@900+y@200", 99), Freshness::Renewable);
        assert_eq!(freshness("a+x@100+y@200", "a+z@900+y@200", 100), Freshness::Outdated);
        assert_eq!(freshness("a+x@100", "b+x@100", 0), Freshness::Outdated);
        assert_eq!(freshness("a", "a+x@100", 0), Freshness::Outdated);
    }

    #[test]
    fn one_node_renews_at_a_time_and_a_dead_one_holds_nobody_up_for_long() {
        let members = [1, 2, 3].map(|number| member(number, Role::Worker, Phase::Member));
        let ids = members.clone().map(|member| member.id);
        let mut membership = membership_of(members);
        let mut report = |index: usize, renews, now| {
            rollout::record_report(
                &mut membership,
                &ids[index],
                &RolloutReport { renews, ..RolloutReport::default() },
                now,
            );
            membership.changes.renewal.as_ref().and_then(|turn| ids.iter().position(|id| *id == turn.node))
        };
        assert_eq!([report(1, true, 0), report(0, true, 1), report(2, true, 2)], [Some(1); 3]);
        assert_eq!(report(1, false, 10), Some(2));
        assert_eq!(report(0, true, 100), Some(2));
        assert_eq!(report(0, true, 200), Some(0));
        assert_eq!(report(0, false, 201), None);
    }
}
