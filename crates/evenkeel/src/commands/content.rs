//! A change's charts and manifests on their way into the cluster: downloaded, compared, stored and replicated.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use anyhow::Context;
use evenkeel_agent::node::stored;
use evenkeel_api::{
    layout::Layout,
    membership::Role,
    node_api::{self, Code},
    node_state::NodeState,
};
use evenkeel_assets::Store;
use evenkeel_config::{Addon, Cluster, Content, Loaded, Origins, Packed, Problem, Sha256, StoredContent};
use evenkeel_host::state;
use evenkeel_plan::{
    addons::content::{self, Replica},
    rollout::diff::summary::removed_from_addon,
};
use evenkeel_transport::Client;
use futures::future::join_all;

use super::{
    assets::{self, Progress},
    change::ChangePlanner,
    config::refusal,
};
use crate::{failure::Failure, output};

/// The others fetch the content before they answer, perhaps over a slow link.
const REPLICATED_WITHIN: Duration = Duration::from_mins(10);
/// Together they outlast an election in etcd.
const TRIES: usize = 10;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The content that a command has read, and the store of the node that it runs on.
pub struct Sources<'a> {
    pub given: &'a StoredContent,
    pub layout: &'a Layout,
}

impl Sources<'_> {
    fn store(&self) -> Store {
        Store::new(self.layout.store())
    }

    /// `None` if its content is in neither place.
    fn complete(&self, addon: &Addon) -> Option<Addon> {
        let Some(digest) = addon.stored_content() else { return Some(addon.clone()) };
        let from_store = || Some(Packed::of_compressed(&self.store().read_content(digest).ok()??));
        Some(addon.with_content(self.given.get(&digest).cloned().or_else(from_store)?))
    }

    /// The same config, with the objects of its stored manifests in it.
    pub fn with_manifests(&self, cluster: &Cluster) -> Cluster {
        let mut cluster = cluster.clone();
        for addon in cluster.addons.values_mut().filter(|addon| addon.has_manifests()) {
            if let Some(complete) = self.complete(addon) {
                *addon = complete;
            }
        }
        cluster
    }

    /// What goes from the add-ons whose content is stored. A plan's summary has that of the others.
    pub fn removals(&self, old: &Cluster, new: &Cluster) -> Vec<String> {
        let mut removed = Vec::new();
        for (name, was) in old.addons.iter().filter(|(_, addon)| addon.enabled) {
            let Some(is) = new.addons.get(name).filter(|addon| addon.enabled) else { continue };
            let digests = [was, is].map(Addon::stored_content);
            if digests == [None, None] || (digests[0] == digests[1] && was.namespace == is.namespace) {
                continue;
            }
            let gone = match (self.complete(was), self.complete(is)) {
                (Some(was), Some(is)) => removed_from_addon(&was, &is),
                _ => vec!["whatever only its earlier content had, as this controller cannot compare the two".into()],
            };
            removed.extend(gone.into_iter().map(|what| format!("addons.{name} ({what})")));
        }
        removed
    }

    /// Refuses a config that names content which neither the command nor this node has. That of `running` passes, so
    /// that its loss holds up no other change.
    pub fn refuse_missing(&self, new: &Cluster, running: Option<&Cluster>, origins: &Origins) -> Result<(), Failure> {
        let known = running.map(Cluster::stored_content).unwrap_or_default();
        let mut problems = Vec::new();
        for (name, addon) in &new.addons {
            if let Some(digest) = addon.stored_content()
                && !(known.contains(&digest) || self.given.contains_key(&digest) || self.store().has_content(digest))
            {
                let problem = Problem::new(format!("addons.{name}"), format!("this host lacks its content, {digest}"));
                problems.push(problem.hint(
                    "give `chartFrom` or `manifestsFrom`, or put that file from a controller's assets/content beside the config",
                ));
            }
        }
        if problems.is_empty() { Ok(()) } else { Err(refusal(problems, origins)) }
    }

    /// Brings what `new` names into the store. Content that `running` names too is touched only if it is damaged.
    pub fn keep(&self, new: &Cluster, running: Option<&Cluster>) -> anyhow::Result<()> {
        let store = self.store();
        let known = running.map(Cluster::stored_content).unwrap_or_default();
        for digest in new.stored_content() {
            let is_there =
                if known.contains(&digest) { store.has_content(digest) } else { store.renew_content(digest) };
            if !is_there && let Some(content) = self.given.get(&digest) {
                store.add_content(digest, &content.compressed().map_err(anyhow::Error::msg)?)?;
            }
        }
        Ok(())
    }
}

/// Fills in the manifests of each `manifestsURL`, from `running` where that has them.
fn download(file: &mut Loaded, running: Option<&Cluster>, layout: &Layout) -> Result<(), Failure> {
    let store = Store::new(layout.store());
    for (name, addon) in &mut file.config.cluster.addons {
        let (Some(url), Some(sha256), None) = (&addon.manifests_url, addon.sha256, &addon.packed_manifests) else {
            continue;
        };
        let known = running.and_then(|running| content::downloaded(running, addon));
        if let Some(known) = known.filter(|known| known.stored_digest().is_none_or(|digest| store.has_content(digest)))
        {
            addon.packed_manifests = Some(known.clone());
        } else if addon.enabled {
            let bytes = evenkeel_assets::download_manifests(name, url, sha256, &Progress::new()).map_err(|error| {
                let failure = assets::failure(&error, &file.origins).details(["nothing was changed".into()]);
                if error.config_path().is_some() { failure.into_bad_input() } else { failure }
            })?;
            let packed = Content::File(bytes).into_manifests().map_err(|why| {
                let problem =
                    Problem::new(format!("addons.{name}.manifestsURL"), format!("cannot use its file: {why}"));
                refusal(vec![problem.hint("give the URL of the YAML itself, or of a tar archive")], &file.origins)
            })?;
            addon.packed_manifests = Some(packed);
        }
    }
    file.move_large_content();
    Ok(())
}

/// Downloads for `up`. A worker has no use for add-ons.
pub fn download_for_this_host(mut file: Loaded) -> Result<Loaded, Failure> {
    let layout = state::locate()?;
    let node = stored::node(&layout)?;
    if node.as_ref().is_none_or(|node| node.role == Role::Controller) {
        download(&mut file, node.as_ref().map(|node| &node.generations.desired.config.cluster), &layout)?;
    }
    Ok(file)
}

impl ChangePlanner {
    /// Keeps the file's content for the rollout, and returns the file with its manifests downloaded.
    pub fn take_content(&mut self, file: &Loaded) -> Result<Loaded, Failure> {
        let mut file = file.clone();
        let running = &self.basis.spec.config.cluster;
        download(&mut file, Some(running), &self.cluster.layout)?;
        self.content = std::mem::take(&mut file.content);
        self.content_sources().refuse_missing(&file.config.cluster, Some(running), &file.origins)?;
        Ok(file)
    }

    pub fn content_sources(&self) -> Sources<'_> {
        Sources { given: &self.content, layout: &self.cluster.layout }
    }

    /// See [`Sources::removals`].
    pub fn content_removals(&self, new: &Cluster) -> Vec<String> {
        self.content_sources().removals(self.settled_config.as_ref().unwrap_or(&self.basis.spec.config.cluster), new)
    }

    /// Stores the content here, and returns once a majority of the controllers has all that is new.
    pub fn replicate_content(&self, new: &Cluster) -> Result<(), Failure> {
        let running = &self.basis.spec.config.cluster;
        self.content_sources().keep(new, Some(running))?;
        let digests = &new.stored_content() - &running.stored_content();
        if digests.is_empty() {
            return Ok(());
        }
        let node = &self.cluster.node;
        let others = node.other_controllers().filter(|other| other.phase.serves());
        let mut controllers = vec![(node.identity.name.clone(), node.own_node_api())];
        controllers.extend(others.map(|other| (other.name.clone(), other.endpoints.node_api)));
        if controllers.len() > 1 {
            output::note("Copying the add-ons' content to the other controllers.");
        }
        let mut refused = None;
        for _ in 0..TRIES {
            let asked = controllers.iter().map(|(name, address)| async {
                let replica = ask_to_fetch(node, *address, &digests).await;
                (name.clone(), replica.unwrap_or_else(|error| Replica::Failed(format!("{error:#}"))))
            });
            let replicas = self.cluster.runtime.block_on(join_all(asked));
            refused = content::refuse_replicas(&replicas);
            if refused.is_none() || replicas.iter().any(|(_, replica)| *replica == Replica::TooOld) {
                break;
            }
            std::thread::sleep(RETRY_AFTER);
        }
        refused.map_or(Ok(()), |why| Err(why.into()))
    }
}

async fn ask_to_fetch(node: &NodeState, address: SocketAddr, digests: &BTreeSet<Sha256>) -> anyhow::Result<Replica> {
    let pins = node.pins().context("cannot read the cluster's CA")?;
    let client = Client::to_controllers(&node.key, pins, vec![address])?.with_answer_timeout(REPLICATED_WITHIN);
    match client.post::<()>(node_api::CONTENT, digests).await {
        Ok(()) => Ok(Replica::Stored),
        Err(error) if error.code() == Some(Code::NotFound) => Ok(Replica::TooOld),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::rollout::messages::{DeprecatedApi, RequestedApis};
    use evenkeel_config::Version;
    use evenkeel_plan::rollout::proposal::Preview;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_upgrade_names_the_add_on_whose_stored_manifests_use_a_removed_api() {
        let directory = tempfile::tempdir().unwrap();
        let layout = Layout { state: directory.path().into(), etcd: Default::default() };
        let object = json!({"apiVersion": "a.io/v1beta1", "kind": "Widget", "metadata": {"name": "one"}});
        let gzip = Packed::of_objects(&[object]).unwrap().compressed().unwrap();
        let digest = evenkeel_pki::sha256(&gzip);
        let addon = Addon { packed_manifests: Some(Packed::stored(digest)), ..Addon::default() };
        let cluster = Cluster { addons: [("large".into(), addon)].into(), ..Cluster::default() };
        let removed_in = Version::new(1, 37, 0);
        let api = DeprecatedApi { api_version: "a.io/v1beta1".into(), resource: "widgets".into(), removed_in };
        let requested = RequestedApis::from([("n1".into(), Ok(BTreeSet::from([api])))]);
        let given = StoredContent::new();
        let sources = Sources { given: &given, layout: &layout };
        let report = || {
            let mut preview = Preview {
                from: 1,
                config: Vec::new(),
                binaries: Vec::new(),
                phases: Vec::new(),
                nodes: Default::default(),
                unasked: Vec::new(),
                unjoined: Vec::new(),
                warnings: Vec::new(),
                summary: Default::default(),
            };
            preview.add_removed_apis(&requested, &sources.with_manifests(&cluster), removed_in);
            preview.summary.removed.concat()
        };
        // Lost content must not hide the API itself.
        assert!(report().ends_with("(requested on n1)"), "{}", report());
        sources.store().add_content(digest, &gzip).unwrap();
        assert!(report().ends_with("(requested on n1; in the add-on large)"), "{}", report());
    }
}
