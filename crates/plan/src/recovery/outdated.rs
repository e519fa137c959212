//! Keeps a controller that boots from an older disk off the keys and the versions that the cluster has left behind.

use evenkeel_api::{
    node_state::{NodeState, generations::Generation, local_etcd::DataVersions},
    record::generations::{Head, Spec},
    rollout::Keys,
};
use evenkeel_config::Version;

use crate::{
    etcd::health::{ExitCause, Obstacle},
    rollout::ranges::service_families,
};

/// What the cluster record says of the newest generation that has passed on the whole cluster.
///
/// It may have been read a moment ago, so it may be stale, and only ever restricts a node that is behind it.
#[derive(Clone, Debug, PartialEq)]
pub struct Settled {
    pub epoch: u32,
    pub generation: u64,
    /// Absent: they were never rotated.
    pub keys: Option<Keys>,
    pub versions: Option<DataVersions>,
    /// How many families its Service ranges have.
    pub service_families: Option<usize>,
}

impl Settled {
    pub fn of(head: &Head, spec: Option<Spec>) -> Self {
        let versions = spec.as_ref().and_then(|spec| DataVersions::of(spec.assets.as_ref()?));
        let service_families = spec.as_ref().map(|spec| service_families(&spec.config.cluster.network));
        let keys = spec.and_then(|spec| spec.keys);
        Self { epoch: head.epoch, generation: head.last_good.unwrap_or(0), keys, versions, service_families }
    }
}

/// Gives the cluster's keys to each generation that the node runs or could go back to, if it has older ones.
/// `in_use` are those of a generation that names none.
pub fn adopt_keys(node: &mut NodeState, settled: &Settled, in_use: &Keys) {
    let Some(keys) = &settled.keys else { return };
    if settled.epoch != node.generations.desired.epoch {
        return;
    }
    let generations = std::iter::once(&mut node.generations.desired).chain(&mut node.generations.last_good);
    for generation in generations.chain(&mut node.generations.following.before) {
        let own = generation.keys.as_ref().unwrap_or(in_use);
        let reads_all = keys.all().all(|key| own.all().any(|own| own == key));
        let is_outdated = own.active != keys.active || !reads_all;
        if generation.number <= settled.generation && is_outdated {
            generation.keys = Some(keys.clone());
        }
    }
}

/// Why its API server must not run against the cluster's data. It would write what the others cannot read.
pub fn version_conflict(node: &NodeState, settled: &Settled) -> Option<String> {
    let following = &node.generations.following;
    let is_restored = following.is_unsure && following.unconfirmed.is_none();
    let running = node.generations.running_generation();
    let way_out = if node.cluster.is_in_maintenance() {
        "it catches up after `evenkeel node maintenance off`"
    } else {
        "`evenkeel rollout status` shows how it catches up"
    };
    // It would make the restored `kubernetes` ServiceCIDR dual-stack, and that cannot be undone.
    let own_families = service_families(&running.config.cluster.network);
    if is_restored && settled.service_families.is_some_and(|families| families < own_families) {
        return Some(format!("this node has Services of both families, and the restored data of one; {way_out}"));
    }
    let own = versions_of(running)?.kubernetes;
    let cluster = settled.versions?.kubernetes;
    // A restore can return the cluster to an older version than that of a controller that was upgraded.
    let is_ahead = is_restored && is_older_minor(cluster, own);
    if !is_older_minor(own, cluster) && !is_ahead {
        return None;
    }
    Some(format!("this node has Kubernetes {own}, and the cluster's data is of {cluster}; {way_out}"))
}

/// Whether it is trying the generation that the rest of the cluster has settled on.
pub fn is_catching_up(node: &NodeState) -> bool {
    node.generations.following.unconfirmed.is_some()
        && node.cluster.goal().is_some_and(|goal| goal.settled == node.generations.desired.number)
}

/// Whether rolling back its unconfirmed generation would restore a version that the cluster's data has left behind.
pub fn has_no_way_back(node: &NodeState, settled: &Settled) -> bool {
    let good = node.generations.last_good.as_ref().and_then(versions_of);
    let (Some(good), Some(cluster)) = (good, settled.versions) else { return false };
    let is_behind = is_older_minor(good.etcd, cluster.etcd) || is_older_minor(good.kubernetes, cluster.kubernetes);
    let is_trying = node.generations.following.unconfirmed.is_some_and(|unconfirmed| !unconfirmed.is_irreversible);
    is_trying && is_behind && settled.epoch == node.generations.desired.epoch
}

/// Whether an etcd that has ended with this log needs a rebuild, as a member from an older disk does. Such an
/// exit is no reason to roll back a generation that works on all other nodes.
pub fn awaits_rebuild(log: &str) -> bool {
    matches!(
        ExitCause::of(log),
        ExitCause::Damaged | ExitCause::Removed | ExitCause::StaleInitialCluster | ExitCause::Blocked(Obstacle::NoPeer)
    )
}

fn versions_of(generation: &Generation) -> Option<DataVersions> {
    DataVersions::of(generation.assets.as_ref()?)
}

fn is_older_minor(one: Version, other: Version) -> bool {
    one < other && !one.same_minor(other)
}

#[cfg(test)]
mod tests {
    use crate::rollout::node_rollback;
    use evenkeel_api::{
        diagnosis::Diagnosis,
        node_state::generations::UnconfirmedChange,
        rollout::progress::{Stage, Turn},
    };
    use evenkeel_pki::{Keyring, SymmetricKey};

    use super::*;
    use crate::{
        node::preflight::tests::{DUAL_STACK, cluster_with},
        rollout::generation::tests::running,
    };

    fn settled(generation: u64, keys: Option<Keys>, minor: u16) -> Settled {
        let versions = DataVersions { etcd: Version::new(3, 5, 1), kubernetes: Version::new(1, minor.into(), 0) };
        Settled { epoch: 1, generation, keys, versions: Some(versions), service_families: Some(1) }
    }

    fn unconfirmed() -> NodeState {
        let mut node = running();
        let stage = Stage::Changing;
        let one_way = None;
        let turn = Turn {
            id: 1,
            generation: 5,
            attempt: 1,
            stage,
            is_drained: false,
            is_change: true,
            registers_again: false,
            one_way,
        };
        node.generations.desired.number = 5;
        node.generations.desired.serial = 2;
        node.generations.following.unconfirmed = Some(UnconfirmedChange { turn, is_irreversible: false });
        node
    }

    #[test]
    fn no_rollback_brings_a_retired_key_back() {
        let [retired, present] = [(), ()].map(|()| Keyring::of(SymmetricKey::generate().unwrap()));
        let mut node = unconfirmed();
        adopt_keys(&mut node, &settled(5, Some(present.clone()), 34), &retired);
        assert!(node_rollback::roll_back(&mut node, 2, Diagnosis::new("bad")));
        assert_eq!(node.generations.desired.keys, Some(present));
    }

    #[test]
    fn the_keys_of_a_phase_that_is_under_way_stay() {
        let [old, new] = [(), ()].map(|()| SymmetricKey::generate().unwrap());
        let accepting = Keyring { active: old.clone(), accepted: vec![new.clone()] };
        let using = Keyring { active: new, accepted: vec![old.clone()] };
        let mut node = unconfirmed();
        node.generations.desired.keys = Some(using.clone());
        node.generations.last_good.as_mut().unwrap().keys = Some(accepting.clone());
        let before = node.clone();
        adopt_keys(&mut node, &settled(1, Some(accepting), 34), &using);
        adopt_keys(&mut node, &settled(1, Some(Keyring::of(old)), 34), &using);
        assert_eq!(node, before);
    }

    #[test]
    fn a_log_from_an_older_disk_awaits_a_rebuild_and_a_bad_flag_does_not() {
        assert!(awaits_rebuild("panic: tocommit(4870) is out of range [lastIndex(4638)]. Was the raft log corrupted?"));
        assert!(!awaits_rebuild("flag provided but not defined: -foo"));
    }

    #[test]
    fn a_dual_stack_api_server_stays_off_restored_data_of_one_family() {
        let mut node = running();
        node.generations.desired.config.cluster = cluster_with(DUAL_STACK);
        assert_eq!(version_conflict(&node, &settled(5, None, 34)), None);
        node.generations.following.is_unsure = true;
        assert!(version_conflict(&node, &settled(5, None, 34)).unwrap().contains("Services of both families"));
    }

    #[test]
    fn an_older_minor_version_neither_serves_nor_comes_back() {
        let conflicts = |node: &NodeState| [33, 34, 35].map(|minor| version_conflict(node, &settled(5, None, minor)));
        let [upgrading, same, behind] = conflicts(&running());
        assert_eq!((upgrading, same), (None, None));
        assert!(behind.unwrap().contains("has Kubernetes 1.34.3, and the cluster's data is of 1.35.0"));
        assert_eq!([34, 35].map(|minor| has_no_way_back(&unconfirmed(), &settled(5, None, minor))), [false, true]);

        let mut after_a_restore = running();
        after_a_restore.generations.following.is_unsure = true;
        assert_eq!(conflicts(&after_a_restore).map(|conflict| conflict.is_some()), [true, false, true]);
    }
}
