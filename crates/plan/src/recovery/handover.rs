//! What becomes of a node's members and processes when a restore or a recovery puts new etcd data in place.

use std::collections::BTreeMap;

use evenkeel_api::etcd::local_member::{LocalMember, Permission};
use evenkeel_config::{Component, EtcdCluster};

/// Ends the node's members of each cluster that begins anew. Auxiliaries do not come back.
pub fn give_up_members(
    local_members: &mut BTreeMap<Component, LocalMember>,
    begins_anew: impl Fn(EtcdCluster) -> bool,
) {
    for (component, local_member) in local_members {
        if !component.etcd_cluster().is_some_and(&begins_anew) {
            continue;
        }
        let permission =
            if matches!(component, Component::Auxiliary(_)) { Permission::Retired } else { Permission::None };
        *local_member = LocalMember { permission, ..LocalMember::default() };
    }
}

/// Whether the component must not run across the handover. An API server would serve what it has cached.
///
/// The `replaced` members get new data, and the `emptied` ones none.
pub fn disturbs(replaced: &[Component], emptied: &[Component], component: Component) -> bool {
    let Some(cluster) = component.etcd_cluster() else {
        return replaced.contains(&Component::Etcd)
            && !matches!(component, Component::Containerd | Component::Balancer);
    };
    replaced.iter().chain(emptied).any(|member| *member == cluster.component())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_members_of_a_cluster_that_begins_anew_are_given_up() {
        let members = [Component::Etcd, Component::Auxiliary(1)];
        let mut local_members = BTreeMap::from(members.map(|member| (member, LocalMember::restored("a".into()))));
        give_up_members(&mut local_members, |cluster| cluster != EtcdCluster::Main);
        assert_eq!(members.map(|member| local_members[&member].permission), [Permission::Voting; 2]);
        give_up_members(&mut local_members, |cluster| cluster == EtcdCluster::Main);
        assert_eq!(members.map(|member| local_members[&member].permission), [Permission::None, Permission::Retired]);
        assert!(local_members.values().all(|local_member| local_member.id().is_none()));
    }

    #[test]
    fn a_new_main_etcd_leaves_only_containerd_and_the_balancer_running() {
        let spared = Component::ALL.into_iter().filter(|component| !disturbs(&[Component::Etcd], &[], *component));
        assert_eq!(Vec::from_iter(spared), [Component::Balancer, Component::Containerd]);
        assert!(disturbs(&[Component::Etcd], &[], Component::Auxiliary(1)));
        assert!(!disturbs(&[], &[], Component::KubeApiserver));
    }
}
