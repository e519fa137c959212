//! From a file to the cluster's next generation, with all that differs on each node. The command does this.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    assets::{AssetRequest, AssetSet, Binary, Source},
    diagnosis::Diagnosis,
    membership::{Identity, Role},
    record::generations::Spec,
    rollout::{self, RolloutPhase, Step, messages::Target},
};
use evenkeel_config::{Cluster, Component, Config, Network, Node, Origins, Problem, Version};
use serde::{Deserialize, Serialize};

use super::{
    assignment::Documents,
    diff::{
        self, Difference, Secrecy,
        summary::{self, Summary},
    },
    generation::changed_request,
    phases, ranges, refusals, skew, steps,
};
use crate::{
    components::render::preview::Side,
    membership::admission::{assets_for, config_for, document_for},
};

/// The version of the node API from which a controller knows that an upgrade can have steps, and can add a range.
const NODE_API_WITH_STEPS_AND_RANGES: u32 = 2;

const UPGRADE_EVENKEEL: &str = "bring it back, or first run `evenkeel upgrade --evenkeel FILE`";

/// What a change starts from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Basis {
    pub generation: u64,
    /// Without the keys.
    pub spec: Spec,
    /// Controllers first.
    pub nodes: Vec<NodeBasis>,
    /// The target of a rollout that has not ended.
    pub rolling: Option<u64>,
    pub halted: Option<rollout::Part>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeBasis {
    #[serde(flatten)]
    pub identity: Identity,
    pub role: Role,
    pub kubelet: Option<Version>,
    /// The Node document that it runs, which `up` may have changed there. Absent: its agent does not answer.
    pub document: Option<Node>,
    /// The version of the node API on a controller that answers.
    pub node_api: Option<u32>,
}

/// A target whose binaries are not known yet.
pub struct ProposedGeneration {
    pub config: Config,
    pub origins: Origins,
    pub given: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub from: u64,
    /// Each starts with `@` for a document, `-`, `+`, `~` for a hidden value, or a space for the lines around those.
    pub config: Vec<String>,
    #[serde(rename = "programs")]
    pub binaries: Vec<String>,
    /// There are none if nothing differs.
    pub phases: Vec<RolloutPhase>,
    /// By the node's name. Those on which nothing differs are left out.
    pub nodes: BTreeMap<String, Difference>,
    /// The nodes that could not be asked for their own documents.
    pub unasked: Vec<String>,
    /// The names of documents for nodes that have not joined.
    pub unjoined: Vec<String>,
    /// Whole sentences.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub summary: Summary,
}

fn find<'a>(config: &'a Config, name: &str) -> Option<(usize, &'a Node)> {
    config.nodes.iter().enumerate().find(|(_, node)| node.name.as_deref() == Some(name))
}

impl NodeBasis {
    /// The part of a document that this node is given, with its name filled in.
    fn view_of(&self, document: &Node) -> Node {
        Node { name: Some(self.identity.name.clone()), ..document_for(self.role, document) }
    }
}

impl Basis {
    fn document_of(&self, node: &NodeBasis) -> Node {
        let recorded = find(&self.spec.config, &node.identity.name).map(|(_, document)| document);
        node.view_of(node.document.as_ref().or(recorded).unwrap_or(&Node::default()))
    }

    /// Refreshes the copies of other nodes' documents in `stored`, the config of the node `own`. `up` on those nodes
    /// may have changed them.
    pub fn with_present_documents(&self, mut stored: Config, own: &str) -> Config {
        for node in self.nodes.iter().filter(|node| node.identity.name != own && node.document.is_some()) {
            stored.nodes.retain(|copy| copy.name.as_ref() != Some(&node.identity.name));
            stored.nodes.push(self.document_of(node));
        }
        stored
    }

    /// Lays a file over the cluster's config. A node that it leaves out keeps its document, and one with no name is
    /// that of the node at its address, or else of `own`.
    pub fn propose(&self, file: &Config, origins: &Origins, has_cluster: bool, own: &str) -> ProposedGeneration {
        let base = &self.spec;
        let mut documents = if has_cluster {
            Documents::new(file.cluster.clone(), origins)
        } else {
            Documents::new(base.config.cluster.clone(), &base.origins)
        };
        let named = |document: &Node| {
            let holder = self.nodes.iter().find(|node| Some(node.identity.address) == document.address);
            let name = document.name.clone().unwrap_or_else(|| holder.map_or(own, |node| &node.identity.name).into());
            (name.clone(), Node { name: Some(name), ..document.clone() })
        };
        // By name, so that their order in the file is no change.
        let mut all = BTreeMap::new();
        let mut given = BTreeSet::new();
        for (index, (name, document)) in base.config.nodes.iter().map(named).enumerate() {
            all.insert(name, (document, &base.origins, index));
        }
        for (index, (name, document)) in file.nodes.iter().map(named).enumerate() {
            let node = self.nodes.iter().find(|node| node.identity.name == name);
            let is_recorded = all.get(&name).is_some_and(|(recorded, ..)| *recorded == document);
            if !is_recorded || node.is_some_and(|node| self.document_of(node) != node.view_of(&document)) {
                given.insert(name.clone());
            }
            all.insert(name, (document, origins, index));
        }
        for (document, origins, was) in all.into_values() {
            documents.push(document, origins, Some(was));
        }
        ProposedGeneration { config: documents.config, origins: documents.origins, given }
    }

    /// Where the binaries of `config` come from, and which they are if they are the cluster's own.
    pub fn request(&self, config: &Config, source: Option<Source>) -> (AssetRequest, Option<AssetSet>) {
        let now = &self.spec;
        let running = now.assets.as_ref().map(|assets| assets.kubernetes);
        let changed = changed_request(&now.config, &now.request, config, source, running, now.assets.as_ref());
        let Some(mut request) = changed else { return (now.request.clone(), now.assets.clone()) };
        if let Some(assets) = &now.assets {
            steps::drop_outdated_releases(&mut request, assets);
        }
        (request, None)
    }

    /// The cluster's present binaries, if the request differs only in tools and images, which must cause no upgrade.
    pub fn binaries_for(&self, request: &AssetRequest) -> Option<AssetSet> {
        let now = self.spec.assets.clone()?;
        let core = |request: &AssetRequest| {
            AssetRequest { extras: Vec::new(), ..request.clone() }.or_running(Some(now.kubernetes))
        };
        if core(request).asks_the_same(&core(&self.spec.request)) { Some(now) } else { None }
    }

    pub fn api_server(&self) -> Option<Version> {
        self.spec.assets.as_ref()?.version_of(Binary::KubeApiserver)
    }

    /// Why no upgrade leads to this version of Kubernetes. It needs no binaries to say so.
    pub fn refuse_version(&self, version: Version) -> Option<Diagnosis> {
        skew::going_back("Kubernetes", self.api_server()?, version)
    }

    /// Why the cluster cannot go through `steps` to these binaries.
    pub fn refuse_binaries(&self, steps: &[Step], assets: &AssetSet) -> Option<Diagnosis> {
        // Any controller may come to lead the rollout, and one that does not know of the steps would skip them.
        if !steps.is_empty()
            && let Some(name) = self.outdated_controller()
        {
            let message =
                format!("this upgrade has several steps, and {name} does not answer or runs an older evenkeel");
            return Some(Diagnosis::new(message).hint(UPGRADE_EVENKEEL));
        }
        let kubelets = self.nodes.iter().filter_map(|node| Some((node.identity.name.as_str(), node.kubelet?)));
        skew::refusal_on_the_way(self.spec.assets.as_ref()?, steps, assets, kubelets)
    }

    /// The name of a controller that does not answer, or whose evenkeel knows neither steps nor added ranges.
    fn outdated_controller(&self) -> Option<&str> {
        let mut controllers = self.nodes.iter().filter(|node| node.role == Role::Controller);
        let outdated = controllers.find(|node| node.node_api < Some(NODE_API_WITH_STEPS_AND_RANGES))?;
        Some(&outdated.identity.name)
    }

    fn refusals_of_new_ranges(&self, new: &Network) -> Vec<Problem> {
        let old = &self.spec.config.cluster.network;
        let mut problems = Vec::new();
        for node in &self.nodes {
            problems.extend(ranges::holding_a_node(old, new, &node.identity));
        }
        if ranges::adds_any(old, new)
            && let Some(name) = self.outdated_controller()
        {
            let message = format!("this adds an address range, and {name} does not answer or runs an older evenkeel");
            problems.push(Problem::new("network", message).hint(UPGRADE_EVENKEEL));
        }
        problems
    }

    /// What a live cluster cannot take from the config.
    pub fn refusals(&self, proposed: &ProposedGeneration) -> Vec<Problem> {
        let controllers = self.nodes.iter().filter(|node| node.role == Role::Controller).count();
        let mut problems =
            refusals::in_cluster(&self.spec.config.cluster, &proposed.config.cluster, self.nodes.len(), controllers);
        if problems.is_empty() {
            problems = self.refusals_of_new_ranges(&proposed.config.cluster.network);
        }
        if let Some(version) = proposed.config.cluster.kubernetes.version
            && Some(version) != self.spec.config.cluster.kubernetes.version
            && let Some(api) = self.api_server()
            && let Some(Diagnosis { message, hint, .. }) = skew::kubernetes_step(api, version.lowest())
        {
            problems.push(Problem { hint, ..Problem::new("kubernetes.version", message) });
        }
        for node in &self.nodes {
            let Identity { name, address, .. } = &node.identity;
            let [old, new] = self.configs_of(node, proposed);
            let index = find(&proposed.config, name).map_or(0, |(index, _)| index);
            let own = refusals::on_node(Side::alone(&old, None), Side::alone(&new, None), &node.identity, node.role);
            // A worker is not given the settings of the control plane, so they are looked for in the whole document.
            let [recorded, given] = [&self.spec.config, &proposed.config].map(|config| Side {
                config,
                document: find(config, name).map(|(index, _)| index),
                assets: None,
            });
            problems.extend(refusals::of_unused_components(recorded, given, node.role));
            for mut problem in own {
                problem.path = problem.path.replacen("nodes.0", &format!("nodes.{index}"), 1);
                problems.push(problem);
            }
            let renames_it =
                |document: &Node| document.address == Some(*address) && document.name.as_ref() != Some(name);
            if let Some(index) = proposed.config.nodes.iter().position(renames_it)
                && proposed.config.nodes[index].name.as_ref().is_some_and(|other| proposed.given.contains(other))
            {
                let problem =
                    Problem::new(format!("nodes.{index}.name"), format!("the node at {address} is named {name}"));
                problems.push(problem.hint("a node's name cannot change; remove the node, reset it and join it again"));
            }
        }
        problems
    }

    /// The node's config now, and after the change.
    fn configs_of(&self, node: &NodeBasis, proposed: &ProposedGeneration) -> [Config; 2] {
        let name = &node.identity.name;
        let now = self.document_of(node);
        let next = match find(&proposed.config, name) {
            Some((_, document)) if proposed.given.contains(name) => node.view_of(document),
            _ => now.clone(),
        };
        [(&self.spec.config, now), (&proposed.config, next)]
            .map(|(config, document)| Config { cluster: config_for(node.role, &config.cluster), nodes: vec![document] })
    }

    /// The settings that the proposal adds, changes and removes. `worked` is the config that the cluster has settled
    /// on, if a rollout has halted with another.
    pub fn summary(&self, proposed: &ProposedGeneration, worked: Option<&Cluster>) -> Summary {
        let old = self.as_it_runs(&proposed.given);
        let new = given_part(&proposed.config, &proposed.given);
        let mut summary = summary::of_configs(&old, &new, &proposed.origins);
        if let Some(cluster) = worked {
            let worked = Config { cluster: cluster.clone(), ..old };
            summary.limit_removals_to(summary::of_configs(&worked, &new, &proposed.origins).removed);
        }
        for node in self.nodes.iter().filter(|node| node.document.is_none()) {
            let name = &node.identity.name;
            if proposed.given.contains(name) {
                summary.removed.push(format!("{name}: whatever `up` has put in its document, as it does not answer"));
            }
        }
        summary
    }

    /// The document that `rollout undo` gives back. One that does not say where the node is could not undo a move.
    fn replaced_document(&self, node: &NodeBasis, proposed: &ProposedGeneration) -> Node {
        let mut document = self.document_of(node);
        let own = node.identity.address;
        let may_move = find(&proposed.config, &node.identity.name)
            .is_some_and(|(_, new)| new.address.map_or(new.interface.is_some(), |address| address != own));
        if may_move && document.address.is_none() && document.interface.is_none() {
            document.address = Some(own);
        }
        document
    }

    pub fn target(&self, proposed: &ProposedGeneration, request: AssetRequest, assets: AssetSet) -> Target {
        let members = self.nodes.iter().filter(|node| proposed.given.contains(&node.identity.name));
        Target {
            config: proposed.config.clone(),
            origins: proposed.origins.clone(),
            request,
            assets,
            given: proposed.given.clone(),
            replaced: members.map(|node| self.replaced_document(node, proposed)).collect(),
            steps: Vec::new(),
        }
    }

    pub fn preview(
        &self,
        proposed: &ProposedGeneration,
        target: &Target,
        worked: Option<&Cluster>,
        secrecy: Secrecy,
    ) -> Result<Preview, Vec<Problem>> {
        let base = &self.spec;
        if let Some(problem) = ranges::refuse_with_binaries(base, target) {
            return Err(vec![problem]);
        }
        let next = self.generation + 1;
        let mut nodes = BTreeMap::new();
        let mut summary = self.summary(proposed, worked);
        if let Some(old) = &base.assets {
            summary.add_binaries(old, &target.assets);
        }
        let mut warnings =
            Vec::from_iter(base.assets.iter().flat_map(|old| steps::warnings(old, &target.steps, &target.assets)));
        let [old_network, new_network] = [&base.config, &target.config].map(|config| &config.cluster.network);
        warnings.extend(ranges::consequences(old_network, new_network, self.nodes.len()));
        for node in &self.nodes {
            let [old, new] = self.configs_of(node, proposed);
            warnings.extend(interface_warning(&node.identity, &old, &new));
            let [was, is] = [base.assets.as_ref(), Some(&target.assets)].map(|set| Some(assets_for(node.role, set?)));
            let old = Side::alone(&old, was.as_ref());
            let new = Side::alone(&new, is.as_ref());
            let mut difference = diff::between(old, new, &node.identity, node.role, secrecy)?;
            // Only the node knows which address that is.
            if let Some(family) = ranges::new_pod_family(old_network, new_network) {
                let lines = difference.restarts.entry(Component::Kubelet).or_default();
                if new.node().is_none_or(|document| document.secondary_address.is_none()) {
                    lines.push(format!("+ the node's {family} address in --node-ip"));
                }
            }
            summary.add_restarts(&node.identity.name, difference.restarts.keys().copied());
            if difference != Difference::default() {
                nodes.insert(node.identity.name.clone(), difference);
            }
        }
        let is_the_same = target.config.cluster == base.config.cluster
            && target.request.asks_the_same(&base.request)
            && Some(&target.assets) == base.assets.as_ref()
            && target.given.is_empty();
        let unasked = self.nodes.iter().filter(|node| node.document.is_none());
        let is_no_node = |name: &&String| self.nodes.iter().all(|node| node.identity.name != **name);
        Ok(Preview {
            from: self.generation,
            config: diff::of_configs(
                &self.as_it_runs(&proposed.given),
                &given_part(&target.config, &proposed.given),
                secrecy,
            ),
            binaries: base.assets.iter().flat_map(|old| diff::of_binaries(old, &target.assets)).collect(),
            phases: if is_the_same {
                Vec::new()
            } else {
                phases::between(base, &target.after(base, next), next, self.halted)
            },
            nodes,
            unasked: unasked.map(|node| node.identity.name.clone()).collect(),
            unjoined: proposed.given.iter().filter(is_no_node).cloned().collect(),
            warnings,
            summary,
        })
    }

    /// The cluster's config with the present documents of these nodes.
    fn as_it_runs(&self, names: &BTreeSet<String>) -> Config {
        let document = |name: &String| match self.nodes.iter().find(|node| node.identity.name == *name) {
            Some(node) => Some(self.document_of(node)),
            None => find(&self.spec.config, name).map(|(_, document)| document.clone()),
        };
        Config { cluster: self.spec.config.cluster.clone(), nodes: names.iter().filter_map(document).collect() }
    }
}

/// Only the node knows which addresses its interfaces have.
fn interface_warning(Identity { name, address, .. }: &Identity, old: &Config, new: &Config) -> Option<String> {
    let (was, is) = (old.nodes.first()?, new.nodes.first()?);
    let interface = is.interface.as_ref().filter(|_| is.address.is_none() && is.interface != was.interface)?;
    Some(format!("Unless {interface} has {address}, {name} moves to another address, and its components restart."))
}

fn given_part(config: &Config, names: &BTreeSet<String>) -> Config {
    let nodes = names.iter().filter_map(|name| find(config, name)).map(|(_, document)| document.clone());
    Config { cluster: config.cluster.clone(), nodes: nodes.collect() }
}
