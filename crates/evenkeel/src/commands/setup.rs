//! What `up`, `join` and a restore share: looking at the host, and then storing the node and starting its agent.

use std::{collections::BTreeMap, env, path::Path};

use anyhow::Context;
use evenkeel_agent::stored;
use evenkeel_assets::Store;
use evenkeel_config::{Component, Paths, Problem};
use evenkeel_host::{claims, facts, files, process, service, state};
use evenkeel_pki::NodeKey;
use evenkeel_plan::{
    assets::{AssetRequest, Source},
    claims::{SPARE_COPY, stake},
    holding::Right,
    identity,
    layout::{self, Layout},
    node_state::{Generation, NodeState, Proposal, is_needed_for_fetching},
    preflight::{self, Facts, Finding, Needs},
    refusals, render,
    roster::{Endpoints, Role},
};

use super::change::removals;
use crate::{confirm::Consent, failure::Failure, output, session};

/// What a command has found and decided while it has touched nothing.
pub struct Prepared {
    pub facts: Facts,
    pub needs: Needs,
    pub generation: Generation,
    pub endpoints: Endpoints,
}

impl Prepared {
    pub fn preflight(&self) -> anyhow::Result<Vec<Finding>> {
        preflight::judge_with_second_look(&self.facts, &self.needs, || facts::gather(&self.needs.layout))
    }
}

/// For a node that keeps the config that it has.
pub fn prepare_as_stored(node: &NodeState) -> Result<Prepared, Failure> {
    let (config, origins) = (node.desired.config.clone(), node.desired.origins.clone());
    prepare(Proposal { config, origins, source: None, document: None }, Some(node), node.role)
}

/// A proposal that names no document gets this host's.
pub fn prepare(mut proposal: Proposal, known: Option<&NodeState>, role: Role) -> Result<Prepared, Failure> {
    let origins = proposal.origins.clone();
    let refuse = |problems: Vec<Problem>| super::config::refusal(problems, &origins);
    let located = state::locate()?;
    let mut facts = facts::gather(&located)?;
    if proposal.document.is_none() {
        proposal.document = identity::own_document(&proposal.config, &facts, known.map(|node| &node.identity))
            .map_err(|problem| refuse(vec![problem]))?;
    }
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
        &known.map_or(document.clone(), |node| node.keep_identity(document, &facts)),
        proposal.document.unwrap_or(0),
        &facts,
    );
    let generation = match known {
        Some(node) => node.next_generation(proposal),
        None => Generation::first(proposal, Store::new(layout.store()).latest().map(|(request, _)| request)),
    };
    let identity = chosen.map_err(refuse)?;
    let refusals =
        |node: &NodeState| node.refusals(&generation, &identity, facts.has_address(node.identity.address.into()));
    let mut problems = known.map(refusals).unwrap_or_default();
    let cluster = &generation.config.cluster;
    let names_keys = !cluster.certificates.authorities.is_empty() || cluster.keys.service_account.is_some();
    if names_keys && known.is_some_and(NodeState::is_founded) {
        let secrets = stored::secrets(&layout)?;
        problems.extend(secrets.iter().flat_map(|it| refusals::of_authorities(cluster, it)));
    }
    if generation.assets.is_none() && generation.request.source != Source::Cluster {
        problems.extend(evenkeel_assets::check_request(&generation.request));
    }
    let mut rendered = match render::preview(&generation.config, generation.document, &identity, role) {
        Ok(rendered) if problems.is_empty() => rendered,
        other => return Err(refuse(problems.into_iter().chain(other.err().into_iter().flatten()).collect())),
    };
    // Only a node that is alone gets auxiliary members, and only once.
    let keeps = |member: &Component| match known {
        Some(node) => node.holdings.get(member).map_or(node.is_alone(), |holding| holding.right != Right::Retired),
        None => generation.request.source != Source::Cluster,
    };
    rendered.processes.retain(|component, _| !Component::AUXILIARIES.contains(component) || keeps(component));
    let members = known.into_iter().flat_map(|node| node.holdings.keys().copied());
    let running = Component::ALL
        .into_iter()
        .chain(members)
        .map(|component| process::recorded(&layout::process_record(component)));
    let needs = Needs {
        ports: rendered.ports(),
        etcd_members: rendered.posts.keys().copied().collect(),
        network: generation.config.cluster.network.clone(),
        claims: claims::load(&layout)?,
        own_pids: running.collect::<anyhow::Result<Vec<_>>>()?.iter().flatten().map(|process| process.pid()).collect(),
        identity,
        layout,
    };
    if known.is_none() && files::exists(&needs.layout.etcd.join("member"))? {
        return Err(Failure::new(format!(
            "{} holds etcd data, but this host has no record of a node",
            needs.layout.etcd.display()
        ))
        .hint(
            "restore the state's `node` folder from a backup, move the data away, or give it up with `evenkeel reset`",
        ));
    }
    Ok(Prepared { facts, needs, generation, endpoints: rendered.endpoints().context("the node has no endpoints")? })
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

pub fn new_id_and_key() -> anyhow::Result<(String, NodeKey)> {
    let made = evenkeel_pki::random_id().and_then(|id| Ok((id, NodeKey::generate()?)));
    made.context("cannot make the node's key")
}

/// What the agent's downloads need of this command's environment.
pub fn fetch_environment(request: &AssetRequest) -> BTreeMap<String, String> {
    let is_needed =
        |name: &str| is_needed_for_fetching(name) || (name.starts_with("AWS_") && request.source.is_in_s3());
    let all = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    all.filter(|(name, _)| is_needed(name)).collect()
}

/// Reports the host's faults together with `others`.
pub fn pass_preflight(prepared: &Prepared, others: Vec<Finding>) -> Result<(), Failure> {
    let findings = prepared.preflight()?;
    let (failures, warnings): (Vec<_>, Vec<_>) = findings.into_iter().chain(others).partition(|finding| finding.fatal);
    for warning in warnings {
        output::warn(format_args!("{}\n  fix: {}", warning.message, warning.fix));
    }
    if failures.is_empty() {
        return Ok(());
    }
    let lines = failures.iter().map(|failure| format!("{}\n  fix: {}", failure.message, failure.fix));
    Err(Failure::new("this host cannot run the node as it is; nothing was changed").details(lines))
}

/// Shows what the node's new generation changes, and asks before it removes anything.
pub fn confirm_change(node: &NodeState, prepared: &Prepared, consent: Option<&Consent>) -> Result<(), Failure> {
    let Some((summary, consent)) = node.summary_of(&prepared.generation).zip(consent) else { return Ok(()) };
    output::note(&summary);
    removals::confirm(&summary.removed, consent)
}

/// Each step can be repeated, and the node exists only with the last, so a kill at any point loses nothing.
pub fn store(
    Prepared { facts, needs, generation, .. }: &Prepared,
    change: impl FnOnce(Option<NodeState>) -> anyhow::Result<NodeState>,
) -> anyhow::Result<NodeState> {
    let layout = &needs.layout;
    claims::save(layout, &stake(facts, needs))?;
    state::save_location(&generation.node().map_or_else(Paths::default, |node| node.paths.clone()))?;
    evenkeel_agent::ensure_folders(layout)?;
    let (node, _) = stored::update_node(layout, |found| change(found?))?;
    install_agent(layout, node.agent().is_some())?;
    if !facts::systemd_is_init() {
        output::warn(
            "this host has no systemd, so the agent runs detached: nothing starts it after a reboot or a crash \
             but `evenkeel up`",
        );
    }
    Ok(node)
}

/// Once a cluster has chosen its agent, this program only stands in where there is none.
fn install_agent(layout: &Layout, is_chosen: bool) -> anyhow::Result<()> {
    if !is_chosen || !std::fs::metadata(layout.agent_program()).is_ok_and(|found| found.len() > 0) {
        let program = std::fs::read("/proc/self/exe").context("cannot read this program")?;
        files::ensure_file(&layout.agent_program(), &program, 0o700)?;
    }
    let unit_is_new = facts::systemd_is_init() && service::install_unit(layout)?;
    // Asked of the process itself, because an earlier `up` may have been killed after it wrote the file.
    let agent = process::recorded(Path::new(layout::AGENT_RECORD))?;
    let is_outdated = !is_chosen && agent.is_some_and(|agent| !agent.runs(&layout.agent_program()));
    session::ensure_agent(layout, is_outdated || (unit_is_new && !is_chosen))
}
