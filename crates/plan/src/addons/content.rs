//! Charts and manifests in the asset store: which of them a controller keeps, and how many must have a new one.

use std::{collections::BTreeSet, time::Duration};

use evenkeel_api::{diagnosis::Diagnosis, node_state::NodeState};
use evenkeel_config::{Addon, Cluster, Packed, Sha256};

/// A command stores content before any generation names it, so nothing this young is collected.
pub const COLLECTED_AFTER: Duration = Duration::from_hours(1);

/// Those of each generation which the node runs, or can roll back to by itself.
pub fn addons_of(node: &NodeState) -> impl Iterator<Item = &Addon> {
    let generations = &node.generations;
    let all = [&generations.desired].into_iter().chain(&generations.last_good).chain(&generations.following.before);
    all.flat_map(|generation| generation.config.cluster.addons.values())
}

pub fn of_node(node: &NodeState) -> BTreeSet<Sha256> {
    addons_of(node).filter_map(Addon::stored_content).collect()
}

/// What `running` has made of the same download, so that a URL is fetched once.
pub fn downloaded<'a>(running: &'a Cluster, addon: &Addon) -> Option<&'a Packed> {
    let mut same = running.addons.values().filter(|other| other.sha256.is_some() && other.sha256 == addon.sha256);
    same.find_map(|other| other.packed_manifests.as_ref())
}

/// A controller's answer when it is asked to fetch new content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Replica {
    Stored,
    /// Its evenkeel could not install the add-on.
    TooOld,
    Failed(String),
}

/// Why a change must not begin. `replicas` has each serving controller, by name. A majority must have the content, so
/// that it outlasts every fault that etcd does.
pub fn refuse_replicas(replicas: &[(String, Replica)]) -> Option<Diagnosis> {
    if let Some((name, _)) = replicas.iter().find(|(_, replica)| *replica == Replica::TooOld) {
        let message = format!("the evenkeel on {name} is too old for add-ons of this size; nothing was changed");
        return Some(Diagnosis::new(message).hint("run `evenkeel upgrade --evenkeel FILE` first"));
    }
    let stored = replicas.iter().filter(|(_, replica)| *replica == Replica::Stored).count();
    let needed = replicas.len() / 2 + 1;
    if stored >= needed {
        return None;
    }
    let failures = replicas.iter().filter_map(|(name, replica)| match replica {
        Replica::Failed(why) => Some(format!("{name}: {why}")),
        _ => None,
    });
    let message =
        format!("the add-ons' content is on {stored} of the {needed} controllers that need it; nothing was changed");
    let refusal = Diagnosis { details: failures.collect(), ..Diagnosis::new(message) };
    Some(refusal.hint("remove the cause, and run the command again"))
}

#[cfg(test)]
mod tests {
    use super::{Replica::*, *};

    #[test]
    fn a_majority_must_have_new_content_and_none_may_be_too_old() {
        let refusal = |replicas: &[Replica]| {
            refuse_replicas(&Vec::from_iter(replicas.iter().zip(1..).map(|(one, at)| (format!("n{at}"), one.clone()))))
        };
        let off = || Failed("it is off".into());
        assert_eq!(refusal(&[Stored]), None);
        assert_eq!(refusal(&[Stored, off(), Stored]), None);
        assert_eq!(refusal(&[Stored, off()]).unwrap().details, ["n2: it is off"]);
        assert!(refusal(&[Stored, Stored, off(), off(), off()]).unwrap().message.contains("on 2 of the 3"));
        assert!(refusal(&[Stored, Stored, TooOld]).unwrap().message.contains("on n3 is too old"));
    }

    #[test]
    fn a_download_is_known_by_its_digest() {
        let packed = Packed::stored(Sha256([9; 32]));
        let wanted = |byte| Addon { sha256: Some(Sha256([byte; 32])), ..Addon::default() };
        let fetched = Addon { packed_manifests: Some(packed.clone()), ..wanted(1) };
        let running = Cluster { addons: [("a".into(), fetched)].into(), ..Cluster::default() };
        assert_eq!([downloaded(&running, &wanted(1)), downloaded(&running, &wanted(2))], [Some(&packed), None]);
    }
}
