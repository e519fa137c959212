//! `evenkeel up`: checks everything, stores what the node should be, and waits until the agent has verified it.

use std::{collections::BTreeMap, path::PathBuf, process::ExitCode, time::Duration};

use evenkeel_agent::node::stored;
use evenkeel_api::{
    assets::Source,
    membership::Role,
    node_state::{NodeCredentials, NodeState, generations::Proposal},
    status::Status,
};
use evenkeel_config::{Cluster, Config, Loaded, Origins};
use evenkeel_host::state;
use evenkeel_pki::{CertificateAuthority, Secrets};
use evenkeel_plan::{
    diagnostics::timings::Timeline,
    membership::admission::config_for,
    network::ranges::Ranges,
    rollout::{diff::Secrecy, following, generation, refusals},
    site,
};
use ipnet::IpNet;

use super::{
    apply,
    change::RolloutFlags,
    config::refusal,
    content::{self, Sources},
    fetch::SourceFlags,
    setup::{self, Prepared},
};
use crate::{
    confirm::Consent,
    failure::{Failure, Outcome},
    listing::table,
    output,
    progress::Stages,
    session,
};

#[derive(clap::Args)]
pub struct Args {
    /// The config file, a site's directory, or - for standard input [default: the stored config, or else the defaults]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
    /// Turn off every add-on that is not installed yet, but for the network and DNS
    #[arg(long)]
    vanilla: bool,
    /// How long to wait. The work goes on after it
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print when each part came up, and the critical path
    #[arg(long)]
    timings: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Args {
    pub fn run(self) -> Outcome {
        let mut stages = Stages::new(true);
        let source = self.source.source()?;
        let mut loaded = self.config.as_deref().map(super::config::load_file).transpose()?;
        session::require_root()?;
        if self.vanilla {
            let node = stored::node(&state::locate()?)?;
            let running =
                node.as_ref().and_then(|node| node.generations.last_good.as_ref()).map(|good| &good.config.cluster);
            let as_stored = node
                .as_ref()
                .map(|node| (node.generations.desired.config.clone(), node.generations.desired.origins.clone()));
            let (config, origins) = as_stored.unwrap_or_default();
            loaded.get_or_insert(Loaded { config, origins, ..Loaded::default() }).config.cluster.make_vanilla(running);
        }
        let loaded = loaded.map(content::download_for_this_host).transpose()?;
        if self.roll_out(loaded.as_ref(), source.clone())? {
            return Ok(ExitCode::SUCCESS);
        }
        let node = store(loaded, source, None, Some(&self.consent))?;
        let status = session::bring_up_showing(node.generations.desired.serial, self.timeout, true, &mut stages);
        let timeline = stages.into_timeline();
        if self.timings {
            output::data(timings_table(&timeline))?;
        }
        conclude(&status?);
        Ok(ExitCode::SUCCESS)
    }

    /// Acts as `apply` if the change needs a rollout. Returns whether it did.
    fn roll_out(&self, file: Option<&Loaded>, source: Option<Source>) -> Result<bool, Failure> {
        let Some(node) = stored::node(&state::locate()?)? else { return Ok(false) };
        let Some(file) = file.filter(|file| following::needs_rollout(&node, &file.config, source.clone())) else {
            return Ok(false);
        };
        // An empty Cluster document leaves the cluster's settings as they are, as it does in `up` without a rollout.
        let file = Loaded { has_cluster: file.config.cluster != Cluster::default(), ..file.clone() };
        let (planner, change) = apply::plan_change(&file, source, Secrecy::Hide)?;
        change.confirm(&self.consent)?;
        let command = apply::command_for("up", self.config.as_deref().unwrap_or("-".as_ref()));
        let flags = RolloutFlags::with_timeout(self.timeout);
        if !planner.roll_out(change, &command, &flags)? {
            // The file may name another source than the one that this node has stored, so it is not stored.
            let node = session::this_node()?.1;
            conclude(&session::bring_up(node.generations.desired.serial, self.timeout, true, true)?);
        }
        Ok(true)
    }
}

/// Checks the host, stores what the node should be, and starts its agent. With no config, the stored one counts.
/// `document` is that of a host that is no node yet, if the caller knows it. `consent` is absent for a new cluster.
pub fn store(
    mut loaded: Option<Loaded>,
    source: Option<Source>,
    document: Option<usize>,
    consent: Option<&Consent>,
) -> Result<NodeState, Failure> {
    let _lock = state::lock_commands()?;
    let known = stored::node(&state::locate()?)?;
    let mut given = loaded.as_mut().map(|loaded| std::mem::take(&mut loaded.content)).unwrap_or_default();
    let (config, origins) = match (loaded, &known) {
        (Some(loaded), _) => (loaded.config, loaded.origins),
        (None, Some(node)) => (node.generations.desired.config.clone(), node.generations.desired.origins.clone()),
        (None, None) => (Config::default(), Origins::default()),
    };
    // On a copy of a node, `up` asks to take the original's place.
    if let Some(node) = &known
        && !node.cluster.is_duplicate()
        && let Some(why) = node.cluster.why_out()
    {
        return Err(why.into());
    }
    let role = known.as_ref().map_or(Role::Controller, |node| node.role);
    if role == Role::Worker && config.cluster != config_for(role, &config.cluster) {
        output::warn("a worker cannot change the control plane or the add-ons; `evenkeel apply` on a controller does");
        given.clear();
    }
    let document = if known.is_none() { document } else { None };
    let prepared = setup::prepare(Proposal { config, origins, source, document }, known.as_ref(), role)?;
    if known.is_none() {
        site::may_bootstrap_as(&prepared.generation.config, prepared.generation.document)
            .map_err(|problem| refusal(vec![problem], &prepared.generation.origins))?;
    }
    if let Some(node) = known.as_ref().filter(|node| node.is_bootstrapped()) {
        refuse_new_encryption_key(node, &prepared)?;
    }
    let cluster = &prepared.generation.config.cluster;
    let running = known.as_ref().map(|node| &node.generations.desired.config.cluster);
    let sources = Sources { given: &given, layout: &prepared.needs.layout };
    if role == Role::Controller {
        sources.refuse_missing(cluster, running, &prepared.generation.origins)?;
    }
    setup::pass_preflight(&prepared, Vec::new())?;
    if let Some(node) = &known {
        setup::confirm_change(node, &prepared, &given, consent)?;
    }
    Ok(setup::store(&prepared, |found| sources.keep(cluster, running).and_then(|()| accept(&prepared, found)))?)
}

fn refuse_new_encryption_key(node: &NodeState, prepared: &Prepared) -> Result<(), Failure> {
    let old = &node.generations.desired.config.cluster;
    let new = &prepared.generation.config.cluster;
    if new.keys.encryption.is_some()
        && let Some(secrets) = stored::secrets(&prepared.needs.layout)?
        && let Some(problem) = refusals::of_new_encryption_key(old, new, &secrets)
    {
        return Err(refusal(vec![problem], &prepared.generation.origins));
    }
    Ok(())
}

fn accept(prepared: &Prepared, found: Option<NodeState>) -> anyhow::Result<NodeState> {
    let first_subnets = Ranges::of(&prepared.needs.network).map_err(anyhow::Error::msg)?.first_subnets();
    let environment = setup::fetch_environment(&prepared.generation.request);
    let mut node = match found {
        Some(node) if node.is_bootstrapped() => node,
        Some(node) => NodeState { trust: seed_secrets(prepared)?.1, ..node },
        None => new_node(prepared, first_subnets[0])?,
    };
    generation::accept(&mut node, prepared.generation.clone(), &prepared.needs.identity, &first_subnets, environment);
    Ok(node)
}

/// Until the bootstrap, keys in the config replace the stored ones. Returns the cluster's ID and the CAs that the node
/// trusts at first.
fn seed_secrets(
    Prepared { needs, generation, .. }: &Prepared,
) -> anyhow::Result<(String, BTreeMap<CertificateAuthority, String>)> {
    let mut secrets =
        stored::secrets(&needs.layout)?.map_or_else(|| Secrets::generate(evenkeel_agent::unix_time()), Ok)?;
    secrets.seed(&generation.config.cluster)?;
    stored::save_secrets(&needs.layout, &secrets)?;
    let trust = [(CertificateAuthority::NodeApi, secrets.trusted(CertificateAuthority::NodeApi)?)].into();
    Ok((secrets.cluster_id, trust))
}

fn new_node(prepared: &Prepared, pod_subnet: IpNet) -> anyhow::Result<NodeState> {
    let (cluster_id, trust) = seed_secrets(prepared)?;
    let (id, key) = setup::new_id_and_key()?;
    let credentials = NodeCredentials { id, key, cluster_id, trust };
    Ok(NodeState::new(credentials, prepared.needs.identity.clone(), pod_subnet, prepared.generation.clone()))
}

fn timings_table(timeline: &Timeline) -> String {
    let seconds = |time: Duration| format!("{:5.2} s", time.as_secs_f64());
    let rows = timeline.rows().into_iter();
    let rows = rows.map(|row| [seconds(row.at), row.cost.map(seconds).unwrap_or_default(), row.milestone.to_string()]);
    table(["AT", "CRITICAL", "MILESTONE"], rows)
}

pub fn conclude(status: &Status) {
    status.warnings.iter().for_each(output::warn);
    let version = status.kubernetes.as_deref().unwrap_or_default();
    let name = &status.node.name;
    let addresses = status.node.addresses_text();
    output::note(format_args!("Kubernetes {version} runs on {name} ({addresses})."));
    output::note(if status.awaits_cni {
        "Every component is healthy. The node awaits a CNI: it is Ready, and DNS works, once you install one."
    } else {
        "Every component is healthy, and a pod has resolved a Service through cluster DNS."
    });
    if status.role == Role::Worker {
        return;
    }
    output::note(
        "\nNext:
  evenkeel kubectl get pods -A              use the cluster from this host
  (umask 077; evenkeel kubeconfig >FILE)    use it from elsewhere
  evenkeel token create                     let another host join
  evenkeel status                           see its health",
    );
}
