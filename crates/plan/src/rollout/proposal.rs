//! From a file to the cluster's next generation, with all that differs on each node. The command does this.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_api::{
    assets::{AssetRequest, AssetSet, Binary, Source},
    diagnosis::Diagnosis,
    membership::{Identity, Role},
    record::generations::Spec,
    rollout::{self, RolloutPhase, messages::Target},
};
use evenkeel_config::{Cluster, Config, Node, Origins, Problem, Version};
use serde::{Deserialize, Serialize};

use super::{
    assignment::Documents,
    diff::{
        self, Difference, Secrecy,
        summary::{self, Summary},
    },
    generation::changed_request,
    phases, refusals, skew,
};
use crate::{
    components::render::preview::Side,
    membership::admission::{assets_for, components_for, config_for},
};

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
    /// The one that it runs, which `up` may have changed there. Absent: its agent does not answer.
    pub document: Option<Node>,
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
    /// The names that get a document, and are no node's.
    pub unjoined: Vec<String>,
    pub summary: Summary,
}

fn find<'a>(config: &'a Config, name: &str) -> Option<(usize, &'a Node)> {
    config.nodes.iter().enumerate().find(|(_, node)| node.name.as_deref() == Some(name))
}

impl NodeBasis {
    /// What of a document this node is given, with its name.
    fn view_of(&self, document: &Node) -> Node {
        let name = Some(self.identity.name.clone());
        Node { name, components: components_for(self.role, &document.components), ..document.clone() }
    }
}

impl Basis {
    fn document_of(&self, node: &NodeBasis) -> Node {
        let recorded = find(&self.spec.config, &node.identity.name).map(|(_, document)| document);
        node.view_of(node.document.as_ref().or(recorded).unwrap_or(&Node::default()))
    }

    /// `stored` is the config of the node `own`, whose copies of the others' documents `up` may have outdated there.
    pub fn with_present_documents(&self, mut stored: Config, own: &str) -> Config {
        for node in self.nodes.iter().filter(|node| node.identity.name != own && node.document.is_some()) {
            stored.nodes.retain(|copy| copy.name.as_ref() != Some(&node.identity.name));
            stored.nodes.push(self.document_of(node));
        }
        stored
    }

    /// Lays a file over the cluster's config. A node that it leaves out keeps its document, and one with no name is
    /// that of the node at its address, or else of `own`.
    pub fn sketch(&self, file: &Config, origins: &Origins, has_cluster: bool, own: &str) -> ProposedGeneration {
        let base = &self.spec;
        let mut documents = match has_cluster {
            true => Documents::new(file.cluster.clone(), origins),
            false => Documents::new(base.config.cluster.clone(), &base.origins),
        };
        let named = |document: &Node| {
            let holder = self.nodes.iter().find(|node| Some(node.identity.address.into()) == document.address);
            let name = document.name.clone().unwrap_or_else(|| holder.map_or(own, |it| &it.identity.name).into());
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
        all.into_values().for_each(|(document, origins, was)| _ = documents.push(document, origins, Some(was)));
        ProposedGeneration { config: documents.config, origins: documents.origins, given }
    }

    /// Where the binaries of `config` come from, and which they are if they are the cluster's own.
    pub fn request(&self, config: &Config, source: Option<Source>) -> (AssetRequest, Option<AssetSet>) {
        let now = &self.spec;
        let running = now.assets.as_ref().map(|assets| assets.kubernetes);
        let changed = changed_request((&now.config, &now.request), config, source, running);
        changed.map_or_else(|| (now.request.clone(), now.assets.clone()), |request| (request, None))
    }

    /// The cluster's own, if the request differs only in tools and image archives, which must bring no upgrade.
    pub fn binaries_for(&self, request: &AssetRequest) -> Option<AssetSet> {
        let now = self.spec.assets.clone()?;
        let core = |request: &AssetRequest| AssetRequest {
            kubernetes: request.kubernetes.or(Some(now.kubernetes)),
            extras: Vec::new(),
            ..request.clone()
        };
        (core(request) == core(&self.spec.request)).then_some(now)
    }

    /// Why Kubernetes cannot go to this version. It needs no binaries to say so.
    pub fn refuse_version(&self, version: Version) -> Option<Diagnosis> {
        skew::step("Kubernetes", self.spec.assets.as_ref()?.version_of(Binary::KubeApiserver)?, version)
    }

    /// What a live cluster cannot take from the config.
    pub fn refusals(&self, sketch: &ProposedGeneration) -> Vec<Problem> {
        let controllers = self.nodes.iter().filter(|node| node.role == Role::Controller).count();
        let mut problems =
            refusals::in_cluster(&self.spec.config.cluster, &sketch.config.cluster, self.nodes.len(), controllers);
        let named = sketch.config.cluster.kubernetes.version;
        let refused = named.filter(|_| named != self.spec.config.cluster.kubernetes.version);
        if let Some(Diagnosis { message, hint, .. }) = refused.and_then(|version| self.refuse_version(version)) {
            problems.push(Problem { hint, ..Problem::new("kubernetes.version", message) });
        }
        for node in &self.nodes {
            let Identity { name, address } = &node.identity;
            let [old, new] = self.configs_of(node, sketch);
            let index = find(&sketch.config, name).map_or(0, |(index, _)| index);
            let own = refusals::on_node(Side::alone(&old, None), Side::alone(&new, None), &node.identity, node.role);
            // A worker's share lacks the settings of the control plane, so they are looked for in the whole document.
            let [recorded, given] = [&self.spec.config, &sketch.config].map(|config| Side {
                config,
                document: find(config, name).map(|(index, _)| index),
                assets: None,
            });
            problems.extend(refusals::of_unused_components(recorded, given, node.role));
            let at_its_place = |problem: Problem| Problem {
                path: problem.path.replacen("nodes.0", &format!("nodes.{index}"), 1),
                ..problem
            };
            problems.extend(own.into_iter().map(at_its_place));
            let is_taking = |it: &Node| it.address == Some((*address).into()) && it.name.as_ref() != Some(name);
            let taker = sketch.config.nodes.iter().position(is_taking);
            let taker =
                taker.filter(|index| sketch.config.nodes[*index].name.iter().any(|it| sketch.given.contains(it)));
            problems.extend(taker.map(|index| {
                Problem::new(format!("nodes.{index}.name"), format!("the node at {address} is named {name}"))
                    .hint("a node's name cannot change; remove the node, reset it and join it again")
            }));
        }
        problems
    }

    /// The node's config now, and after the change.
    fn configs_of(&self, node: &NodeBasis, sketch: &ProposedGeneration) -> [Config; 2] {
        let name = &node.identity.name;
        let now = self.document_of(node);
        let given = find(&sketch.config, name).filter(|_| sketch.given.contains(name));
        let next = given.map_or(now.clone(), |(_, document)| node.view_of(document));
        [(&self.spec.config, now), (&sketch.config, next)]
            .map(|(config, document)| Config { cluster: config_for(node.role, &config.cluster), nodes: vec![document] })
    }

    /// The settings that the sketch adds, changes and removes. `worked` is the config that the cluster has settled on,
    /// if a rollout has halted with another.
    pub fn summary(&self, sketch: &ProposedGeneration, worked: Option<&Cluster>) -> Summary {
        let old = self.as_it_runs(&sketch.given);
        let new = given_part(&sketch.config, &sketch.given);
        let mut summary = summary::of_configs(&old, &new, &sketch.origins);
        if let Some(cluster) = worked {
            let worked = Config { cluster: cluster.clone(), ..old };
            summary.limit_removals_to(summary::of_configs(&worked, &new, &sketch.origins).removed);
        }
        for node in self.nodes.iter().filter(|node| node.document.is_none()) {
            let name = &node.identity.name;
            if sketch.given.contains(name) {
                summary.removed.push(format!("{name}: whatever `up` has put in its document, as it does not answer"));
            }
        }
        summary
    }

    pub fn target(&self, sketch: &ProposedGeneration, request: AssetRequest, assets: AssetSet) -> Target {
        let members = self.nodes.iter().filter(|node| sketch.given.contains(&node.identity.name));
        Target {
            config: sketch.config.clone(),
            origins: sketch.origins.clone(),
            request,
            assets,
            given: sketch.given.clone(),
            replaced: members.map(|node| self.document_of(node)).collect(),
        }
    }

    pub fn preview(
        &self,
        sketch: &ProposedGeneration,
        target: &Target,
        worked: Option<&Cluster>,
        secrecy: Secrecy,
    ) -> Result<Preview, Vec<Problem>> {
        let base = &self.spec;
        let next = self.generation + 1;
        let mut nodes = BTreeMap::new();
        let mut summary = self.summary(sketch, worked);
        if let Some(old) = &base.assets {
            summary.add_binaries(old, &target.assets);
        }
        for node in &self.nodes {
            let [old, new] = self.configs_of(node, sketch);
            let [was, is] = [base.assets.as_ref(), Some(&target.assets)].map(|set| Some(assets_for(node.role, set?)));
            let old = Side::alone(&old, was.as_ref());
            let new = Side::alone(&new, is.as_ref());
            let difference = diff::between(old, new, &node.identity, node.role, secrecy)?;
            summary.add_restarts(&node.identity.name, difference.restarts.keys().copied());
            nodes.extend((difference != Difference::default()).then(|| (node.identity.name.clone(), difference)));
        }
        let is_the_same = (&target.config.cluster, &target.request) == (&base.config.cluster, &base.request)
            && Some(&target.assets) == base.assets.as_ref()
            && target.given.is_empty();
        let unasked = self.nodes.iter().filter(|node| node.document.is_none());
        let is_no_node = |name: &&String| self.nodes.iter().all(|node| node.identity.name != **name);
        Ok(Preview {
            from: self.generation,
            config: diff::of_configs(
                &self.as_it_runs(&sketch.given),
                &given_part(&target.config, &sketch.given),
                secrecy,
            ),
            binaries: base.assets.iter().flat_map(|old| diff::of_binaries(old, &target.assets)).collect(),
            phases: match is_the_same {
                true => Vec::new(),
                false => phases::between(base, &target.after(base, next), next, self.halted),
            },
            nodes,
            unasked: unasked.map(|node| node.identity.name.clone()).collect(),
            unjoined: sketch.given.iter().filter(is_no_node).cloned().collect(),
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

fn given_part(config: &Config, names: &BTreeSet<String>) -> Config {
    let nodes = names.iter().filter_map(|name| find(config, name)).map(|(_, document)| document.clone());
    Config { cluster: config.cluster.clone(), nodes: nodes.collect() }
}
