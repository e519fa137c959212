//! What `diff`, `apply`, `upgrade` and `rollout undo` share: planning a change, and handing it to the cluster.

pub mod removals;
mod steps;

use std::{path::Path, process::Command, time::Duration};

use anyhow::Context;
use evenkeel_agent::node::stored;
use evenkeel_api::{
    assets::{Asset, AssetRequest, AssetSet, Binary, Source},
    diagnosis::Diagnosis,
    node_api::{self, Code},
    node_state::{NodeState, generations::Proposal},
    record::generations::Spec,
    rollout::{
        RolloutOptions, Step,
        messages::{RequestedApis, RolloutRequest, Target},
        view::View,
    },
};
use evenkeel_assets::Store;
use evenkeel_config::{Config, Loaded, Network, Problem, StoredContent};
use evenkeel_host::{claims, facts, state};
use evenkeel_plan::{
    node::claims::record,
    rollout::{
        diff::Secrecy,
        proposal::{Basis, Preview, ProposedGeneration},
        refusals,
        steps::refuse_too_long,
    },
};

use super::{assets::Progress, config::refusal, rollout, setup};
use crate::{cluster::Cluster, confirm::Consent, failure::Failure, output, session};

#[derive(clap::Args)]
pub struct RolloutFlags {
    /// How many workers change at once, after the first [default: a fifth of them, or one for a new IP family]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    pub batch: Option<u16>,
    /// Do not drain a node whose kubelet changes its minor version, or that gets a second pod subnet
    #[arg(long)]
    pub no_drain: bool,
    /// How long to wait. The rollout goes on after it
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// The caller waits for the add-ons later, as they may need nodes that have yet to join.
    #[arg(skip)]
    pub skips_addons: bool,
}

impl RolloutFlags {
    pub fn with_timeout(timeout: Duration) -> Self {
        Self { batch: None, no_drain: false, timeout, skips_addons: false }
    }
}

/// Plans changes on a controller, against the cluster's present state.
pub struct ChangePlanner {
    pub cluster: Cluster,
    pub basis: Basis,
    /// The config that the cluster has settled on, if a rollout has halted with another.
    pub settled_config: Option<evenkeel_config::Cluster>,
    pub secrecy: Secrecy,
    /// The large charts and manifests of the config file.
    pub content: StoredContent,
}

/// A change that has passed every check that can be made before it is rolled out.
pub struct Change {
    pub target: Target,
    pub preview: Preview,
}

impl Change {
    /// Shows the plan, and asks if it removes anything.
    pub fn confirm(&self, consent: &Consent) -> Result<(), Failure> {
        if !self.preview.phases.is_empty() {
            output::note(&self.preview);
        }
        removals::confirm(&self.preview.summary.removed, consent)
    }
}

/// For a change that is refused before it has begun.
pub fn refused(why: Diagnosis) -> Failure {
    Failure::from(why).details(["nothing was changed".into()]).into_bad_input()
}

/// Fetches a generation that the cluster has settled on.
pub fn generation(cluster: &mut Cluster, number: u64) -> Result<Spec, Failure> {
    cluster.ask(async |client| client.get(&format!("{}/{number}", node_api::GENERATIONS)).await)
}

impl ChangePlanner {
    pub fn open() -> Result<Self, Failure> {
        let mut cluster = Cluster::as_controller()?;
        let basis: Basis = cluster.ask(async |client| client.get(node_api::BASIS).await).map_err(|failure| {
            failure
                .hint("a change needs a working cluster; `evenkeel up -c FILE` changes a node's own document without")
        })?;
        let mut settled_config = None;
        if basis.halted.is_some() {
            let view: View = cluster.ask(async |client| client.get(node_api::ROLLOUT).await)?;
            settled_config = Some(generation(&mut cluster, view.generation)?.config.cluster);
        }
        Ok(Self { cluster, basis, settled_config, secrecy: Secrecy::Hide, content: StoredContent::new() })
    }

    /// Lays the file over the cluster's config.
    pub fn propose(&self, file: &Loaded) -> ProposedGeneration {
        self.basis.propose(&file.config, &file.origins, file.has_cluster, &self.cluster.node.identity.name)
    }

    /// For a config file, whose binaries are fetched only if it asks for others.
    pub fn change_to(&self, proposed: ProposedGeneration, source: Option<Source>) -> Result<Change, Failure> {
        self.check(&proposed)?;
        let (request, assets) = self.basis.request(&proposed.config, source);
        let assets = match (assets, self.basis.binaries_for(&request)) {
            (Some(assets), _) => assets,
            (None, Some(same)) => evenkeel_assets::with_extras(&self.store(), same, &request.extras, &Progress::new())
                .map_err(|error| super::assets::failure(&error, &proposed.origins))?,
            (None, None) => self.fetch(&proposed, &request, None)?,
        };
        let steps = self.steps_of_config(&proposed, &request, &assets)?;
        self.plan_change(proposed, request, assets, steps)
    }

    /// Refuses what it can before anything is fetched.
    pub fn check(&self, proposed: &ProposedGeneration) -> Result<(), Failure> {
        let secrets = stored::secrets(&self.cluster.layout)?.context("this controller lacks the cluster's keys")?;
        let mut problems = self.basis.refusals(proposed);
        problems.extend(refusals::of_cas(&proposed.config.cluster, &secrets));
        problems.extend(refusals::of_new_encryption_key(
            &self.basis.spec.config.cluster,
            &proposed.config.cluster,
            &secrets,
        ));
        if problems.is_empty() { Ok(()) } else { Err(refusal(problems, &proposed.origins)) }
    }

    /// Brings the binaries into this node's store, from which the others get them. evenkeel itself stays as it is.
    pub fn fetch(
        &self,
        proposed: &ProposedGeneration,
        request: &AssetRequest,
        known: Option<AssetSet>,
    ) -> Result<AssetSet, Failure> {
        let mut problems = if known.is_none() { evenkeel_assets::check_request(request) } else { Vec::new() };
        if known.is_none() && request.source == Source::Cluster {
            let problem = Problem::new("assets", "the cluster no longer knows where its binaries are from");
            problems.push(problem.hint("name a source with `--source` or `--bundle`"));
        }
        if !problems.is_empty() {
            return Err(refusal(problems, &proposed.origins));
        }
        let known = known.map(|set| set.with_agent(None));
        let fetched = evenkeel_assets::obtain(&self.store(), request, known.as_ref(), &Progress::new());
        let fetched = fetched.map_err(|error| super::assets::failure(&error, &proposed.origins))?;
        Ok(fetched.with_agent(self.basis.spec.assets.as_ref().and_then(|set| set.binaries.get(&Binary::Evenkeel))))
    }

    /// Takes an evenkeel into the store, if it can work beside this one.
    pub fn admit_agent(&self, binary: &Path) -> Result<Asset, Failure> {
        let unfit = |why: Diagnosis| {
            let message = format!("{} cannot be the agent: {}", binary.display(), why.message);
            Failure::from(Diagnosis { message, ..why }).into_bad_input()
        };
        let asset = evenkeel_assets::add_agent(&self.store(), binary, &Progress::new());
        let asset = asset.map_err(|error| unfit(Diagnosis::new(error.to_string())))?;
        if !facts::systemd_is_init() {
            output::warn("with no systemd, nothing restarts an agent that fails: run `evenkeel up` on its node then");
        }
        let output =
            Command::new(self.store().path(&asset, Binary::Evenkeel.name())).args(["agent", "--node-api"]).output();
        let versions = String::from_utf8_lossy(&output.context("cannot run the new evenkeel")?.stdout).into_owned();
        match objection_to_agent(&versions) {
            Some(why) => Err(unfit(why)),
            None => Ok(asset),
        }
    }

    pub fn store(&self) -> Store {
        Store::new(self.cluster.layout.store())
    }

    pub fn plan_change(
        &self,
        proposed: ProposedGeneration,
        request: AssetRequest,
        assets: AssetSet,
        steps: Vec<Step>,
    ) -> Result<Change, Failure> {
        if let Some(why) = self.basis.refuse_binaries(&steps, &assets) {
            return Err(refused(why));
        }
        let target = Target { steps, ..self.basis.target(&proposed, request, assets) };
        let preview = self.basis.preview(&proposed, &target, self.settled_config.as_ref(), self.secrecy);
        let mut preview = preview.map_err(|problems| refusal(problems, &proposed.origins))?;
        preview.summary.removed.extend(self.content_removals(&target.config.cluster));
        if let Some(why) = refuse_too_long(&preview.phases) {
            return Err(refused(why));
        }
        if let (Some(old), Some(new)) = (self.basis.api_server(), target.assets.version_of(Binary::KubeApiserver))
            && !old.same_minor(new)
        {
            let cluster = self.content_sources().with_manifests(&target.config.cluster);
            preview.add_removed_apis(&self.requested_apis()?, &cluster, new);
        }
        Ok(Change { target, preview })
    }

    fn requested_apis(&self) -> Result<RequestedApis, Failure> {
        let answer =
            Cluster::as_controller()?.ask(async |client| match client.get(node_api::DEPRECATED_APIS).await {
                Err(error) if !error.is_transient() => Ok(Err(error)),
                answer => answer.map(Ok),
            })?;
        // A controller that cannot pass the question on counts as API servers that give no answer.
        Ok(answer.unwrap_or_else(|error| [("each controller".into(), Err(error.to_string()))].into()))
    }

    /// Rolls a confirmed change out, and waits for the end. Returns false if nothing differs.
    pub fn roll_out(
        mut self,
        Change { target, preview }: Change,
        command: &str,
        flags: &RolloutFlags,
    ) -> Result<bool, Failure> {
        self.replicate_content(&target.config.cluster)?;
        if preview.phases.is_empty() {
            let Some(target) = self.basis.rolling else { return Ok(false) };
            return Err(Failure::new(format!("the rollout of generation {target} has not ended"))
                .hint("`evenkeel rollout status` shows it; let it end, resume it or abort it"));
        }
        let lock = state::lock_commands()?;
        self.prepare_host(&target)?;
        let view = self.begin(Some(target), command, flags)?;
        drop(lock);
        if flags.skips_addons {
            rollout::await_end(&mut self.cluster, view, flags.timeout)?;
        } else {
            rollout::follow(&mut self.cluster, view, flags.timeout)?;
        }
        Ok(true)
    }

    /// Only on a sole controller can a change bring new directories, devices or downloads. `reset` must know of those.
    fn prepare_host(&self, target: &Target) -> Result<(), Failure> {
        let (layout, node) = session::this_node()?;
        let now = &node.generations.desired.config.cluster;
        let next = &target.config.cluster;
        // Each node's agent checks a new address range against its own host.
        let Network { pod_cidrs, node_cidr_mask_sizes, service_cidrs, .. } = now.network.clone();
        let network = Network { pod_cidrs, node_cidr_mask_sizes, service_cidrs, ..next.network.clone() };
        if node.is_sole_controller() && (now.network != network || now.etcd.datastores != next.etcd.datastores) {
            let mut cluster = now.clone();
            cluster.network = network;
            cluster.etcd = next.etcd.clone();
            // kube-proxy's settings come and go with `network.kubeProxy`.
            cluster.components = next.components.clone();
            let mut nodes = node.generations.desired.config.nodes.clone();
            if !next.network.runs_kube_proxy() {
                for document in &mut nodes {
                    document.components.remove(&evenkeel_config::Component::KubeProxy);
                }
            }
            let config = Config { cluster, nodes };
            let proposal = Proposal { config, document: None, origins: target.origins.clone(), source: None };
            let mut single_node = node.clone();
            single_node.cluster.membership_view = None;
            let prepared = setup::prepare(proposal, Some(&single_node), node.role)?;
            setup::pass_preflight(&prepared, Vec::new())?;
            claims::save(&layout, &record(&prepared.facts, &prepared.needs))?;
        }
        if target.request != self.basis.spec.request {
            let fetch_environment = setup::fetch_environment(&target.request);
            stored::update_node(&layout, |found| Ok(NodeState { fetch_environment, ..found?.unwrap_or(node) }))?;
        }
        Ok(())
    }

    /// With no target, the key that encrypts Secrets is rotated.
    pub fn begin(&mut self, target: Option<Target>, command: &str, flags: &RolloutFlags) -> Result<View, Failure> {
        let request = RolloutRequest {
            id: evenkeel_pki::random_id().context("cannot make a random name")?,
            from: self.basis.generation,
            target: target.map(Box::new),
            options: RolloutOptions { batch: flags.batch, skips_drains: flags.no_drain },
            command: command.into(),
        };
        let answer = self.cluster.ask(async |client| match client.post(node_api::ROLLOUT, &request).await {
            Err(error) if error.code() == Some(Code::Conflict) => Ok(Err(error)),
            answer => answer.map(Ok),
        })?;
        answer.map_err(|error| Failure::from(error).details(["nothing was changed".into()]))
    }
}

/// `versions` is the output of its `agent --node-api`.
fn objection_to_agent(versions: &str) -> Option<Diagnosis> {
    match versions.split_whitespace().map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
        Ok([oldest, newest]) if *oldest <= node_api::VERSION && *newest >= node_api::OLDEST_VERSION => None,
        Ok([oldest, newest]) => {
            let ours = node_api::VERSION;
            let why = format!("it speaks the node API's versions {oldest} to {newest}, and this evenkeel {ours}");
            Some(Diagnosis::new(why).hint("upgrade to a release between the two first"))
        }
        _ => Some(Diagnosis::new("it is no evenkeel that can be rolled out")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_must_share_a_version_of_the_node_api() {
        let ours = node_api::VERSION;
        let next = node_api::VERSION + 1;
        assert_eq!(objection_to_agent(&format!("{ours} {next}\n")), None);
        for apart in [format!("{next} {next}"), "0 0".into()] {
            assert!(objection_to_agent(&apart).unwrap().message.starts_with("it speaks"), "{apart}");
        }
        for other in ["", "1", "1 1 1", "usage: true"] {
            assert!(objection_to_agent(other).unwrap().message.starts_with("it is no evenkeel"), "{other}");
        }
    }
}
