//! Where `rollout undo` returns to.

use evenkeel_api::{
    record::generations::Spec,
    rollout::view::{GenerationInfo, GenerationState},
};
use evenkeel_config::{Config, Node};

use super::proposal::{Basis, ProposedGeneration};

/// The newest generation of the last command that has had, or is having, an effect.
pub fn last_command(history: &[GenerationInfo]) -> Option<&GenerationInfo> {
    history.iter().rfind(|info| matches!(info.state, GenerationState::Current | GenerationState::Planned))
}

/// The generation that the cluster ran when that command began. A command can make several, one for each phase.
pub fn before_last_command(history: &[GenerationInfo]) -> Option<u64> {
    let last = last_command(history)?;
    let has_run = |info: &&GenerationInfo| matches!(info.state, GenerationState::Current | GenerationState::Earlier);
    let mut earlier = history.iter().rev().filter(has_run).filter(|info| info.number < last.number);
    let found = match &last.made {
        None => earlier.next(),
        Some(made) => match made.from {
            Some(from) => earlier.find(|info| info.number == from),
            // An earlier release did not store `from`. All phases of one command share its time and its node.
            None => {
                earlier.find(|info| info.made.as_ref().is_none_or(|other| (other.at, &other.by) != (made.at, &made.by)))
            }
        },
    };
    found.map(|generation| generation.number)
}

impl Basis {
    /// As `propose`, for the earlier generation of that number. Only the nodes that have been given a document since
    /// then get one, so what `up` has changed on the others stays.
    pub fn propose_earlier(&self, number: u64, earlier: &Spec, own: &str) -> ProposedGeneration {
        let now = &self.spec;
        let is_last_command = now.made.as_ref().is_some_and(|made| made.from == Some(number));
        let mut config = Config { cluster: earlier.config.cluster.clone(), nodes: Vec::new() };
        // These count only when a cluster is created, and could not be given again.
        config.cluster.keys.encryption = now.config.cluster.keys.encryption.clone();
        if self.nodes.len() > 1 && now.config.cluster.etcd.auxiliaries_until.is_none() {
            config.cluster.etcd.auxiliaries_until = None;
        }
        for present in &now.config.nodes {
            let has_same_name = |node: &&Node| node.name == present.name;
            let replaced = if is_last_command { now.replaced.iter().find(has_same_name) } else { None };
            let Node { name, address, secondary_address, interface, paths, .. } = present.clone();
            let bare = Node { name, address, secondary_address, interface, paths, ..Node::default() };
            let before = replaced.or(earlier.config.nodes.iter().find(has_same_name)).unwrap_or(&bare);
            if before != present {
                config.nodes.push(before.clone());
            }
        }
        let is_gone = |node: &&Node| now.config.nodes.iter().all(|present| present.name != node.name);
        config.nodes.extend(earlier.config.nodes.iter().filter(is_gone).cloned());
        self.propose(&config, &earlier.origins.of_cluster(), true, own)
    }
}
