//! What the membership becomes when one controller carries the cluster on.

use std::time::Duration;

use evenkeel_api::{
    diagnosis::Diagnosis,
    etcd::{EtcdMember, EtcdMemberState, Sockets},
    membership::{Bootstrapped, Maintenance, Member, Membership, Phase},
    rollout::Changes,
};
use evenkeel_config::{Component, EtcdCluster};
use ipnet::IpNet;

use super::restore_target::ELSEWHERE;
use crate::{
    membership::{admission, departure::NodeAction},
    network::ranges::{PodRange, Ranges},
};

/// The question before a new epoch begins.
pub const OLD_CONTROLLERS_MUST_BE_OFF: &str =
    "The other controllers must be off, or at least out of their clients' reach: whatever they still accept is lost.";

/// The controller that carries the cluster on.
pub struct Successor<'a> {
    /// Its entry, which is used if the membership has none.
    pub member: Member,
    /// The ID of the member whose place it takes, if it is new and no member has its name or its address.
    pub predecessor: Option<&'a str>,
    pub ranges: Ranges,
    pub certificate_lifetime: Duration,
}

/// Begins an epoch with the successor as a member. No token is valid in it, and so no join goes on.
pub fn begin(membership: &mut Membership, epoch: u32, successor: Successor, now: i64) -> Result<(), Diagnosis> {
    let Successor { member: new, predecessor, ranges, certificate_lifetime } = successor;
    let known = membership.members.get(&new.id).cloned();
    if membership.removed.contains_key(&new.id) || known.as_ref().is_some_and(|known| known.phase == Phase::Expelled) {
        return Err(Diagnosis::new(format!("{} has been removed from the cluster in this data", new.identity.name))
            .hint(ELSEWHERE));
    }
    let others = || membership.members.values().filter(|other| other.id != new.id);
    let namesake = others().find(|other| other.identity.name == new.identity.name).cloned();
    let at_its_address = others().find(|other| other.identity.address == new.identity.address);
    let predecessor = if known.is_none() && namesake.is_none() { predecessor } else { None };
    let displaced = at_its_address.map(|other| other.id.as_str()).or(predecessor).map(String::from);

    let mut member = match known {
        Some(known) => Member { identity: new.identity, key: new.key, profile: new.profile, ..known },
        // A Node's pod subnet cannot change, and the namesake's Node stays, with its pods.
        None => match &namesake {
            Some(namesake) => Member {
                pod_subnet: namesake.pod_subnet,
                secondary_pod_subnet: namesake.secondary_pod_subnet,
                maintenance: namesake.maintenance,
                rollout_progress: namesake.rollout_progress.clone(),
                ..new
            },
            None => {
                let preferred = new.pod_subnets();
                let free = |pods: &PodRange| free_subnet(membership, &preferred, *pods);
                let pod_subnet = free(&ranges.pods[0])?;
                Member { pod_subnet, secondary_pod_subnet: ranges.pods.get(1).map(free).transpose()?, ..new }
            }
        },
    };
    let was_draining = member.phase == Phase::Draining || namesake.iter().any(|old| old.phase == Phase::Draining);
    if was_draining || member.maintenance != Maintenance::Off {
        member.maintenance = Maintenance::Ending;
    }
    member.phase = Phase::Member;

    for other in membership.members.values_mut() {
        if Some(&other.id) == displaced.as_ref() || namesake.iter().any(|namesake| namesake.id == other.id) {
            other.phase = Phase::Expelled;
            other.etcd_members = Default::default();
        } else if other.phase.is_joining() {
            other.phase = Phase::Departing;
        }
    }
    if let Some(namesake) = namesake {
        let marks = membership.marks.remove(&namesake.id);
        membership.marks.extend(marks.map(|marks| (member.id.clone(), marks)));
        NodeAction::ShutOut.finish(&namesake.id, membership, certificate_lifetime, now);
    }
    let own = member.id.clone();
    membership.members.insert(own.clone(), member);
    for member in membership.members.values_mut() {
        member.token = None;
        member.added_member = None;
        member.waiting = None;
        member.is_behind = member.id != own;
        // A rollout ends with its epoch, and must leave no node cordoned.
        let progress = std::mem::take(&mut member.rollout_progress);
        let cordoned = progress.turn.is_some_and(|turn| turn.is_drained);
        // The data may be from the moment when the Node was deleted in order to be registered again.
        member.rollout_progress.saved_node = progress.saved_node;
        if cordoned && member.maintenance == Maintenance::Off {
            member.maintenance = Maintenance::Ending;
        }
    }
    membership.changes =
        Changes { newest: membership.changes.newest, attempt: membership.changes.attempt + 1, ..Changes::default() };
    membership.tokens.clear();
    membership.epoch = epoch;
    Ok(())
}

fn free_subnet(membership: &Membership, preferred: &[IpNet], pods: PodRange) -> Result<IpNet, Diagnosis> {
    let fits = |subnet: &IpNet| pods.range.contains(subnet) && subnet.prefix_len() == pods.node_prefix;
    let is_free = |subnet: &IpNet| membership.members.values().all(|member| !member.pod_subnets().contains(subnet));
    if let Some(subnet) = preferred.iter().copied().filter(fits).find(is_free) {
        return Ok(subnet);
    }
    admission::free_subnet(membership, [], pods).map_err(|_| {
        Diagnosis::new(format!("every pod subnet of {} belongs to a node", pods.range))
            .hint("give this host the name of the node that it replaces, with `name` in a Node document")
    })
}

/// Records that an etcd cluster has lost all its members. Each controller then gets a new member, as in a repair.
fn vacate(membership: &mut Membership, cluster: EtcdCluster) {
    let etcd_members = membership.members.values_mut().flat_map(|member| &mut member.etcd_members);
    for (component, etcd_member) in etcd_members.filter(|(component, _)| component.etcd_cluster() == Some(cluster)) {
        let member_state = if matches!(component, Component::Auxiliary(_)) {
            EtcdMemberState::Retired
        } else {
            EtcdMemberState::Vacant
        };
        *etcd_member = EtcdMember::new(etcd_member.sockets, member_state);
    }
}

/// Records that an etcd cluster has been made anew, with one member under the ID `id` on the given node.
pub fn make_sole_member(membership: &mut Membership, node: &str, cluster: EtcdCluster, sockets: Sockets, id: &str) {
    vacate(membership, cluster);
    let etcd_member = EtcdMember::new(sockets, EtcdMemberState::Voting { id: id.into() });
    if let Some(member) = membership.members.get_mut(node) {
        member.etcd_members.insert(cluster.component(), etcd_member);
    }
    // A backup's datastore can be a moment younger than its record.
    if let EtcdCluster::Datastore(name) = cluster {
        membership.bootstrapped.entry(name.into()).or_insert_with(|| Bootstrapped { by: node.into(), at: 0 });
    }
}

/// Records that a datastore has no data, so that it is bootstrapped again.
pub fn forget(membership: &mut Membership, cluster: EtcdCluster) {
    vacate(membership, cluster);
    if let EtcdCluster::Datastore(name) = cluster {
        membership.bootstrapped.remove(&name.to_string());
    }
}

/// What the operator is told of the nodes. `after` has begun its epoch, and `present` is the running cluster's
/// membership, if that can be read.
pub fn consequences(before: &Membership, after: &Membership, own: &str, present: Option<&Membership>) -> Vec<String> {
    let stays = |id: &str| after.members.get(id).is_some_and(|member| member.phase < Phase::Departing);
    let names = |chosen: &dyn Fn(&Member) -> bool| {
        let members = before.members.values().filter(|member| member.id != own && chosen(member));
        members.map(|member| member.identity.name.as_str()).collect::<Vec<_>>()
    };
    let is_gone = |member: &Member| present.is_some_and(|present| !present.members.contains_key(&member.id));
    let newer = present
        .into_iter()
        .flat_map(|present| present.members.values())
        .filter(|member| member.id != own && !before.members.contains_key(&member.id));
    let kept = match present {
        Some(_) => "These nodes stay members, and follow when they can be reached",
        None => "These nodes are members, even those that have been removed since, and follow when they can be reached",
    };
    let lists = [
        ("This host takes the place of", names(&|member| member.phase.serves() && !stays(&member.id))),
        (kept, names(&|member| stays(&member.id) && !is_gone(member))),
        (
            "These nodes have been removed since, and come back as members",
            names(&|member| stays(&member.id) && is_gone(member)),
        ),
        ("The joins of these nodes are undone", names(&|member| member.phase.is_joining())),
        ("These nodes have joined since, and are out", newer.map(|member| member.identity.name.as_str()).collect()),
    ];
    let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
    let mut lines: Vec<_> = lists.map(|(what, names)| format!("{what}: {}.", names.join(", "))).collect();
    if present.is_none() {
        let opening = if lines.is_empty() { "No removed node comes back. " } else { "" };
        lines.push(format!("{opening}Any node that has joined since is out, and must be reset and joined again."));
    }
    lines.push("Every join token becomes void.".into());
    lines
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        membership::{Identity, tokens::TokenEntry},
        node_api::Heartbeat,
        node_state::NodeState,
    };

    use super::*;
    use crate::node::preflight::tests::{DUAL_STACK, cluster_with};
    use crate::{
        components::render,
        membership::{admission, join_state::tests::membership_view},
        rollout::generation::tests::running,
    };

    const SOCKETS: Sockets = {
        let address = std::net::SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);
        Sockets { client: address, peer: address }
    };

    fn member(id: &str, name: &str, host: u8) -> Member {
        let etcd_member = |component| {
            let member_state = EtcdMemberState::Voting { id: format!("old-{id}") };
            (component, EtcdMember::new(SOCKETS, member_state))
        };
        Member {
            id: id.into(),
            identity: Identity::new(name, [192, 0, 2, host]),
            pod_subnet: format!("10.244.{}.0/24", host - 1).parse().unwrap(),
            etcd_members: [Component::Etcd, Component::Auxiliary(1), "etcd-events".parse().unwrap()]
                .map(etcd_member)
                .into(),
            ..membership_view(&running(), Phase::Member).me
        }
    }

    fn three() -> Membership {
        membership_of([member("a", "n1", 1), member("b", "n2", 2), member("c", "n3", 3)])
    }

    fn membership_of(members: [Member; 3]) -> Membership {
        Membership { members: members.map(|member| (member.id.clone(), member)).into(), ..Membership::default() }
    }

    #[test]
    fn a_controller_gets_no_requests_until_it_has_adopted_the_epoch() {
        let mut membership = begun(three(), member("a", "n1", 1)).unwrap();
        let mut node = NodeState { id: "a".into(), ..running() };
        let mut api_servers = |membership: &Membership| {
            node.cluster.membership_view = Some(membership.view_of(&membership.members["a"]));
            render::place(&node).others.len()
        };
        let key = evenkeel_config::Sha256([7; 32]);
        membership.members.get_mut("b").unwrap().key = key;
        for (epoch, expected) in [(membership.epoch - 1, 0), (membership.epoch, 1)] {
            let heartbeat = Heartbeat { epoch: Some(epoch), ..Default::default() };
            admission::sync(&mut membership, key, &heartbeat, &Default::default()).unwrap();
            assert_eq!(api_servers(&membership), expected);
        }
    }

    fn begun(mut membership: Membership, member: Member) -> Result<Membership, Diagnosis> {
        let ranges = Ranges::of(&Default::default()).unwrap();
        let successor = Successor { member, predecessor: Some("a"), ranges, certificate_lifetime: Duration::ZERO };
        begin(&mut membership, 7, successor, 0).map(|()| membership)
    }

    fn phases(membership: &Membership) -> Vec<(&str, Phase)> {
        membership.members.values().map(|member| (member.id.as_str(), member.phase)).collect()
    }

    #[test]
    fn a_member_carries_on_as_itself_with_no_token_and_no_join() {
        let mut membership = three();
        membership.members.get_mut("b").unwrap().phase = Phase::Draining;
        membership
            .members
            .insert("c".into(), Member { phase: Phase::Prepared, token: Some("t".into()), ..member("c", "n3", 3) });
        let hash = membership.members["a"].key;
        let role = membership.members["a"].role;
        let token = TokenEntry {
            id: "t".into(),
            hash,
            role,
            created_at: 0,
            expires_at: i64::MAX,
            uses: None,
            used: 0,
            abandoned: 0,
            revoked: false,
        };
        membership.tokens.insert("t".into(), token);
        let after = begun(membership, member("b", "n2", 2)).unwrap();
        assert_eq!(phases(&after), [("a", Phase::Member), ("b", Phase::Member), ("c", Phase::Departing)]);
        assert_eq!((after.epoch, after.tokens.len(), &after.members["c"].token), (7, 0, &None));
        assert_eq!(after.members["b"].maintenance, Maintenance::Ending);
    }

    #[test]
    fn a_new_host_gets_a_subnet_of_each_family() {
        let mut before = three();
        for (index, member) in before.members.values_mut().enumerate() {
            member.secondary_pod_subnet = format!("fd00:244:0:{index}::/64").parse().ok();
        }
        let secondary_subnet = |name| {
            let ranges = Ranges::of(&cluster_with(DUAL_STACK).network).unwrap();
            let member = member("x", name, 9);
            let successor = Successor { member, predecessor: None, ranges, certificate_lifetime: Duration::ZERO };
            let mut after = before.clone();
            begin(&mut after, 7, successor, 0).unwrap();
            after.members["x"].secondary_pod_subnet.unwrap().to_string()
        };
        assert_eq!(["n2", "new"].map(secondary_subnet), ["fd00:244:0:1::/64", "fd00:244:0:3::/64"]);
    }

    #[test]
    fn a_new_host_replaces_its_namesake_or_the_node_at_its_address_or_else_the_backups_maker() {
        use Phase::{Expelled, Member as In};
        let namesake = begun(three(), member("x", "n2", 9)).unwrap();
        assert_eq!(phases(&namesake), [("a", In), ("c", In), ("x", In)]);
        assert!(namesake.removed.contains_key("b"));
        assert_eq!(namesake.members["x"].pod_subnet, three().members["b"].pod_subnet);

        let neighbour = begun(three(), member("x", "new", 3)).unwrap();
        assert_eq!(phases(&neighbour), [("a", In), ("b", In), ("c", Expelled), ("x", In)]);
        assert_eq!(neighbour.members["x"].pod_subnet.to_string(), "10.244.3.0/24");

        let stranger = begun(three(), member("x", "new", 9)).unwrap();
        assert_eq!(phases(&stranger), [("a", Expelled), ("b", In), ("c", In), ("x", In)]);
        assert!(begun(stranger, member("a", "n1", 1)).unwrap_err().message.contains("has been removed"));
    }

    #[test]
    fn only_the_cluster_that_is_made_anew_loses_its_members() {
        let mut membership = three();
        make_sole_member(&mut membership, "b", EtcdCluster::Main, SOCKETS, "new");
        let member_states = |id: &str| {
            Vec::from_iter(
                membership.members[id].etcd_members.values().map(|etcd_member| etcd_member.member_state.clone()),
            )
        };
        let voting = |id: &str| EtcdMemberState::Voting { id: id.into() };
        assert_eq!(member_states("a"), [EtcdMemberState::Vacant, EtcdMemberState::Retired, voting("old-a")]);
        assert_eq!(member_states("b"), [voting("new"), EtcdMemberState::Retired, voting("old-b")]);
    }

    #[test]
    fn the_operator_is_told_who_comes_back_and_who_is_out() {
        let after = begun(three(), member("x", "new", 9)).unwrap();
        let present = membership_of([member("b", "n2", 2), member("d", "n4", 4), member("x", "new", 9)]);
        assert_eq!(
            consequences(&three(), &after, "x", Some(&present)),
            [
                "This host takes the place of: n1.",
                "These nodes stay members, and follow when they can be reached: n2.",
                "These nodes have been removed since, and come back as members: n3.",
                "These nodes have joined since, and are out: n4.",
                "Every join token becomes void.",
            ]
        );
        assert!(consequences(&three(), &after, "x", None)[1].ends_with("can be reached: n2, n3."));
    }
}
