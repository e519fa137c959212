//! `evenkeel up`: checks everything, stores what the node should be, and waits until the agent has proved it.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use evenkeel_agent::{control::Request, stored};
use evenkeel_assets::Store;
use evenkeel_config::{Component, Config, Origins, Paths, Problem};
use evenkeel_host::{claims, facts, files, process, service, state};
use evenkeel_pki::Secrets;
use evenkeel_plan::{
    claims::{SPARE_COPY, stake},
    identity::{self, Identity},
    layout::{self, Layout},
    node_state::{Generation, NodeState, Proposal, is_needed_for_fetching},
    preflight::{self, Facts, Needs},
    ranges::Ranges,
    render,
    status::Status,
};

use super::fetch::SourceFlags;
use crate::{
    failure::{Failure, Outcome},
    output, session,
};

#[derive(clap::Args)]
pub struct Args {
    /// The config file, or - for standard input [default: the stored config, or else the defaults]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
    /// Install no optional add-ons. CoreDNS, the only add-on so far, is always installed
    #[arg(long)]
    vanilla: bool,
    /// How long to wait. The work goes on after it
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

/// What `up` has found and decided while it has touched nothing.
struct Prepared {
    facts: Facts,
    needs: Needs,
    generation: Generation,
}

impl Args {
    pub fn run(self) -> Outcome {
        let source = self.source.source()?;
        let loaded = self.config.as_deref().map(super::config::load_file).transpose()?;
        session::require_root()?;
        let turn = state::lock_commands()?;
        let known = stored::node(&state::locate()?)?;
        let (config, origins) = match (loaded, &known) {
            (Some(loaded), _) => (loaded.config, loaded.origins),
            (None, Some(node)) => (node.desired.config.clone(), node.desired.origins.clone()),
            (None, None) => (Config::default(), Origins::default()),
        };
        let prepared = prepare(Proposal { config, origins, source, document: None }, known.as_ref())?;
        pass_preflight(&prepared)?;
        let node = store(&prepared)?;
        install_agent(&prepared.needs.layout)?;
        drop(turn);
        if !facts::systemd_is_init() {
            output::warn(
                "this host has no systemd, so the agent runs detached: nothing starts it after a reboot or a crash but `evenkeel up`",
            );
        }
        conclude(&session::ask(&Request::Up(node.desired.number), self.timeout, true)?);
        Ok(ExitCode::SUCCESS)
    }
}

fn prepare(mut proposal: Proposal, known: Option<&NodeState>) -> Result<Prepared, Failure> {
    let origins = proposal.origins.clone();
    let refuse = |problems: Vec<Problem>| super::config::refusal(problems, &origins);
    let located = state::locate()?;
    let mut facts = facts::gather(&located)?;
    proposal.document = identity::own_document(&proposal.config, &facts, known.map(|node| &node.identity))
        .map_err(|problem| refuse(vec![problem]))?;
    let document = proposal.document.and_then(|index| proposal.config.nodes.get(index)).cloned().unwrap_or_default();
    let layout = Layout::new(&document.paths);
    if layout != located {
        facts = facts::gather(&layout)?;
    }
    // A moved state folder can hold a node that the pointer no longer leads to.
    let found = if known.is_none() { stored::node(&layout)? } else { None };
    let known = known.or(found.as_ref());
    if known.is_none() {
        refuse_lost_state(&located)?;
    }

    let chosen = identity::choose(
        &known.map_or(document.clone(), |node| node.keep_identity(document)),
        proposal.document.unwrap_or(0),
        &facts,
    );
    let generation = match known {
        Some(node) => node.next_generation(proposal),
        None => Generation::first(proposal, Store::new(layout.store()).latest().map(|(request, _)| request)),
    };
    let identity = chosen.map_err(refuse)?;
    let mut problems = known.map(|node| node.refusals(&generation, &identity)).unwrap_or_default();
    if generation.assets.is_none() {
        problems.extend(evenkeel_assets::check_request(&generation.request));
    }
    let rendered = match render::preview(&generation.config, generation.document, &identity) {
        Ok(rendered) if problems.is_empty() => rendered,
        other => return Err(refuse(problems.into_iter().chain(other.err().into_iter().flatten()).collect())),
    };
    let running = Component::ALL.into_iter().map(|component| process::recorded(&layout::process_record(component)));
    let needs = Needs {
        ports: rendered.processes.into_values().flat_map(|process| process.ports).collect(),
        network: generation.config.cluster.network.clone(),
        claims: claims::load(&layout)?,
        own_pids: running.collect::<anyhow::Result<Vec<_>>>()?.iter().flatten().map(|process| process.pid()).collect(),
        identity,
        layout,
    };
    if known.is_none() && needs.layout.etcd.join("member").exists() {
        return Err(Failure::new(format!(
            "{} holds etcd data, but this host has no record of a node",
            needs.layout.etcd.display()
        ))
        .hint(
            "restore the state's `node` folder from a backup, move the data away, or give it up with `evenkeel reset`",
        ));
    }
    Ok(Prepared { facts, needs, generation })
}

/// A state folder whose disk is not mounted looks like a fresh host, and a new cluster would clear out the old pods.
fn refuse_lost_state(layout: &Layout) -> Result<(), Failure> {
    // The claims are the first thing that `up` writes to the state folder, before it leaves any trace elsewhere.
    let was_a_node = [layout::LOCATION_FILE, SPARE_COPY].iter().any(|trace| Path::new(trace).exists());
    if !was_a_node || layout.claims_file().exists() {
        return Ok(());
    }
    Err(Failure::new(format!("this host is a node, but its state is missing from {}", layout.state.display()))
        .hint("mount its disk or restore the folder; to give the cluster up and begin again, run `evenkeel reset`"))
}

fn pass_preflight(prepared: &Prepared) -> Result<(), Failure> {
    let (failures, warnings): (Vec<_>, Vec<_>) =
        preflight::judge(&prepared.facts, &prepared.needs).into_iter().partition(|finding| finding.fatal);
    for warning in warnings {
        output::warn(format_args!("{}\n  fix: {}", warning.message, warning.fix));
    }
    if failures.is_empty() {
        return Ok(());
    }
    let lines = failures.iter().map(|failure| format!("{}\n  fix: {}", failure.message, failure.fix));
    Err(Failure::new("this host cannot run the node as it is; nothing was changed").details(lines))
}

/// Each step can be repeated, and the node exists only with the last, so a kill at any point loses nothing.
fn store(Prepared { facts, needs, generation }: &Prepared) -> anyhow::Result<NodeState> {
    let layout = &needs.layout;
    claims::save(layout, &stake(facts, needs))?;
    state::save_location(&generation.node().map_or_else(Paths::default, |node| node.paths.clone()))?;
    evenkeel_agent::ensure_folders(layout)?;
    let first_subnet = Ranges::of(&needs.network).map_err(|problem| anyhow::anyhow!("{problem}"))?.first_subnet();
    let environment: BTreeMap<_, _> = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| is_needed_for_fetching(name))
        .collect();
    let update = |found: anyhow::Result<Option<NodeState>>| {
        let mut node = found?.map_or_else(|| found_node(layout, &needs.identity, generation, first_subnet), Ok)?;
        node.accept(generation.clone(), &needs.identity, first_subnet, environment);
        Ok(node)
    };
    Ok(stored::update_node(layout, update)?.0)
}

fn found_node(
    layout: &Layout,
    identity: &Identity,
    generation: &Generation,
    pod_subnet: ipnet::Ipv4Net,
) -> anyhow::Result<NodeState> {
    let secrets = stored::secrets(layout)?.map_or_else(|| Secrets::generate(evenkeel_agent::unix_time()), Ok)?;
    stored::save_secrets(layout, &secrets)?;
    Ok(NodeState::new(evenkeel_pki::random_id()?, secrets.cluster_id, identity.clone(), pod_subnet, generation.clone()))
}

fn install_agent(layout: &Layout) -> anyhow::Result<()> {
    let program = std::fs::read("/proc/self/exe").context("cannot read this program")?;
    files::ensure_file(&layout.agent_program(), &program, 0o700)?;
    let unit_is_new = facts::systemd_is_init() && service::install_unit(layout)?;
    // Asked of the process itself, because an earlier `up` may have been killed after it wrote the file.
    let agent = process::recorded(Path::new(layout::AGENT_RECORD))?;
    session::ensure_agent(layout, unit_is_new || agent.is_some_and(|agent| !agent.runs(&layout.agent_program())))
}

fn conclude(status: &Status) {
    status.warnings.iter().for_each(output::warn);
    let (version, Identity { name, address }) = (status.kubernetes.as_deref().unwrap_or_default(), &status.node);
    output::note(format_args!("Kubernetes {version} runs on {name} ({address})."));
    output::note(match status.awaits_cni {
        true => "Every component is healthy. The node awaits a CNI: it is Ready, and DNS works, once you install one.",
        false => "Every component is healthy, and a pod has resolved a Service through cluster DNS.",
    });
    output::note(
        "\nNext:
  evenkeel kubectl get pods -A              use the cluster from this host
  (umask 077; evenkeel kubeconfig >FILE)    use it from elsewhere
  evenkeel status                           see its health",
    );
}
