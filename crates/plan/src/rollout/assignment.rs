//! What one node is given of a generation.

use evenkeel_api::{
    assets::Source,
    membership::{Member, Role},
    node_api::{Code, Refusal},
    node_state::generations,
    record::generations::Spec,
    rollout::messages::{Assignment, AssignmentRequest},
};
use evenkeel_config::{Cluster, Config, Node, Origins};
use evenkeel_pki::Secrets;

use crate::membership::admission::{assets_for, config_for, document_for, trust_for};

/// A config that is put together from several, with where each line was written.
pub struct Documents {
    pub config: Config,
    pub origins: Origins,
}

impl Documents {
    pub fn new(cluster: Cluster, origins: &Origins) -> Self {
        Self { config: Config { cluster, nodes: Vec::new() }, origins: origins.of_cluster() }
    }

    /// Adds a document that had the index `was` in the config of `origins`, and returns its new index.
    pub fn push(&mut self, node: Node, origins: &Origins, was: Option<usize>) -> usize {
        let index = self.config.nodes.len();
        if let Some(was) = was {
            self.origins.take_node(origins, was, index);
        }
        self.config.nodes.push(node);
        index
    }

    pub fn extend(&mut self, config: &Config, origins: &Origins, is_wanted: impl Fn(&Node) -> bool) {
        for (was, node) in config.nodes.iter().enumerate().filter(|(_, node)| is_wanted(node)) {
            self.push(node.clone(), origins, Some(was));
        }
    }
}

/// `destination` is the rollout's last generation.
pub fn assign(
    member: &Member,
    request: AssignmentRequest,
    spec: &Spec,
    destination: &Spec,
    secrets: &Secrets,
) -> Result<Assignment, Refusal> {
    let role = member.role;
    let name = &member.identity.name;
    let is_own = |node: &Node| node.name.as_ref() == Some(name);
    let mut documents = Documents::new(config_for(role, &spec.config.cluster), &spec.origins);
    documents.extend(&spec.config, &spec.origins, |node| role == Role::Controller && !is_own(node));
    let is_newer = spec.given.get(name).is_some_and(|given| *given > request.since);
    let own = spec.config.nodes.iter().enumerate().find(|(_, node)| is_newer && is_own(node));
    let document = own.map(|(was, node)| documents.push(document_for(role, node), &spec.origins, Some(was)));
    let binaries = |spec: &Spec| {
        let set = spec.assets.as_ref().map(|set| assets_for(role, set));
        set.ok_or_else(|| Code::Unavailable.because("the cluster has no binaries yet"))
    };
    // Only a target has steps. Once it is the goal they are past, and the controllers may have removed their binaries.
    let steps = if spec.steps.is_empty() { &destination.steps[..] } else { &[] };
    let mut secrets = secrets.clone();
    let trust = secrets.adopt(&spec.config.cluster).and_then(|_| trust_for(role, &secrets));
    Ok(Assignment {
        generation: request.generation,
        request: match role {
            Role::Controller => spec.request.clone(),
            Role::Worker => generations::request(&documents.config, Source::Cluster),
        },
        config: documents.config,
        document,
        origins: documents.origins,
        assets: binaries(spec)?,
        further: binaries(destination)?,
        steps: steps.iter().map(|step| assets_for(role, &step.assets)).collect(),
        keys: if role == Role::Controller { spec.keys.clone() } else { None },
        trust: trust.map_err(|error| Code::Unavailable.because(error.to_string()))?,
    })
}
