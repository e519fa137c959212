//! Gathers what `plan::recovery::restore_target` needs to decide which node a host becomes, and fetches its binaries.

use anyhow::Context;
use evenkeel_api::{
    assets::{AssetSet, Source},
    node_state::{
        NodeState,
        generations::{Generation, Proposal},
    },
};
use evenkeel_assets::{Observer, Store};
use evenkeel_config::Component;
use evenkeel_host::{facts, state};
use evenkeel_pki::NodeKey;
use evenkeel_plan::{node::preflight::Needs, recovery::restore_target, rollout::refusals};

use crate::{Error, Frontend, Restore};

impl Restore {
    /// The config that this host is to run. `source` is from the command line.
    pub fn proposal(&self, source: Option<Source>) -> anyhow::Result<Proposal> {
        let node_file = self.node_file.clone();
        if let Some(node) = &self.existing {
            return Ok(restore_target::proposal_for_node(node, node_file, source));
        }
        let layout = state::locate()?;
        let facts = facts::gather(&layout)?;
        let last_source = Store::new(layout.store()).latest().map(|(request, _)| request.source);
        Ok(restore_target::proposal_for_blank_host(&self.backup.node, &facts, node_file, source, last_source))
    }

    /// This host's node as if it had no peers. The whole cluster starts again from it, so the proposal may change
    /// whatever a single node may.
    pub fn existing_as_single_node(&self) -> Option<NodeState> {
        let mut node = self.existing.clone()?;
        node.cluster.membership_view = None;
        Some(node)
    }

    /// Keeps preflight off the ports of this node's own etcd members. One that keeps crashing can hold a port for a
    /// moment, and be gone when the holder is looked up.
    pub fn exempt_own_ports(&self, needs: &mut Needs) {
        if let Some(node) = &self.existing {
            let is_own = |component: Component| node.etcd.local_members.contains_key(&component);
            needs.ports.retain(|port| !port.user.parse().is_ok_and(is_own));
        }
    }

    /// Fetches the binaries into `generation`, and returns the node that runs it. That node has no etcd member yet.
    pub fn target_node(
        &self,
        frontend: &impl Frontend,
        generation: &mut Generation,
        needs: &Needs,
        progress: &dyn Observer,
    ) -> Result<NodeState, Error> {
        let maker = &self.backup.node;
        if self.existing.is_none() {
            restore_target::continue_from(generation, &needs.identity, maker);
        }
        let assets = self.fetch(frontend, &Store::new(needs.layout.store()), generation, progress)?;
        if let Some(why) = refusals::refuse_assets(maker, &assets) {
            return Err(Error::BadInput(why));
        }
        generation.assets = Some(assets);
        let identity = needs.identity.clone();
        if let Some(node) = &self.existing {
            return Ok(restore_target::existing_node(node.clone(), identity, generation.clone()));
        }
        let id = evenkeel_pki::random_id().context("cannot make the node's ID")?;
        let key = NodeKey::generate().context("cannot make the node's key")?;
        Ok(restore_target::new_node(maker, id, key, identity, generation.clone()))
    }

    fn fetch(
        &self,
        frontend: &impl Frontend,
        store: &Store,
        generation: &mut Generation,
        progress: &dyn Observer,
    ) -> Result<AssetSet, Error> {
        let request = &mut generation.request;
        // The server of a tool or an image archive may have been lost with the cluster, and must not block the restore.
        // So a blank host takes only those that it has already.
        let optional = if self.existing.is_none() { std::mem::take(&mut request.extras) } else { Vec::new() };
        let mut assets = evenkeel_assets::obtain(store, request, generation.assets.as_ref(), progress)
            .map_err(|error| Error::Assets(Box::new(error)))?;
        for wanted in optional {
            if let Some(extra) = store.known_extra(&wanted) {
                assets.extras.insert(request.extras.len(), extra);
                request.extras.push(wanted);
            } else {
                frontend.warn(&format!("{} is left out; `evenkeel apply -c FILE` fetches it", wanted.field()));
            }
        }
        Ok(assets)
    }
}
