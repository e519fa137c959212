//! What `up`, `join` and a restore share: checking the host, and then storing the node and starting its agent.

use std::{collections::BTreeMap, env, net::IpAddr, path::Path};

use anyhow::Context;
use evenkeel_agent::node::stored;
use evenkeel_api::{
    assets::{AssetRequest, Source},
    etcd::local_member::Permission,
    layout::{self, Layout},
    membership::{Endpoints, Role},
    node_state::{
        NodeState,
        generations::{Generation, Proposal},
    },
};
use evenkeel_assets::Store;
use evenkeel_config::{Component, Paths, Problem, StoredContent};
use evenkeel_host::{claims, facts, files, managed_files, process, selinux::AgentLabel, service, state};
use evenkeel_pki::NodeKey;
use evenkeel_plan::{
    components::render,
    host::{checks::Finding, directories::SPARE_COPY, facts::Facts},
    node::{
        claims::record,
        identity,
        preflight::{self, Needs},
    },
    rollout::{
        diff::summary,
        generation::{self, is_needed_for_fetching},
        refusals,
    },
};

use super::{change::removals, content::Sources};
use crate::{confirm::Consent, failure::Failure, output, session};

/// What a command has found and decided before it changes anything.
pub struct Prepared {
    pub facts: Facts,
    pub needs: Needs,
    pub generation: Generation,
    pub endpoints: Endpoints,
    role: Role,
}

impl Prepared {
    pub fn preflight(&self) -> anyhow::Result<Vec<Finding>> {
        let mut findings = managed_files::preflight(&preflight::managed_files::wanted(&self.generation, self.role))?;
        findings.extend(preflight::judge_with_recheck(&self.facts, &self.needs, || facts::gather(&self.needs.layout))?);
        Ok(findings)
    }
}

/// For a node that keeps the config that it has.
pub fn prepare_as_stored(node: &NodeState) -> Result<Prepared, Failure> {
    let config = node.generations.desired.config.clone();
    let origins = node.generations.desired.origins.clone();
    prepare(Proposal { config, origins, source: None, document: None }, Some(node), node.role)
}

/// Renders the proposal for this host, and refuses its mistakes. `known` is the stored node. A proposal that selects no
/// Node document gets the one that matches this host.
pub fn prepare(proposal: Proposal, known: Option<&NodeState>, role: Role) -> Result<Prepared, Failure> {
    prepare_at(None, proposal, known, role)
}

/// As [`prepare`], with an address for a document that names neither one nor an interface.
pub fn prepare_at(
    address: Option<IpAddr>,
    mut proposal: Proposal,
    known: Option<&NodeState>,
    role: Role,
) -> Result<Prepared, Failure> {
    let origins = proposal.origins.clone();
    let refuse = |problems: Vec<Problem>| super::config::refusal(problems, &origins);
    let located = state::locate()?;
    let mut facts = facts::gather(&located)?;
    if proposal.document.is_none() {
        proposal.document = identity::own_document(&proposal.config, &facts, known.map(|node| &node.identity))
            .map_err(|problem| refuse(vec![problem]))?;
    }
    let mut document =
        proposal.document.and_then(|index| proposal.config.nodes.get(index)).cloned().unwrap_or_default();
    let layout = Layout::new(&document.paths);
    if layout != located {
        facts = facts::gather(&layout)?;
    }
    // A moved state directory can hold a node that the location file no longer points to.
    let found = if known.is_none() { stored::node(&layout)? } else { None };
    let known = known.or(found.as_ref());
    if known.is_none() {
        refuse_lost_state(&located)?;
    }

    if document.address.is_none() && document.interface.is_none() {
        document.address = address;
    }
    // A file with a Node document alone leaves the cluster's settings as they are.
    for config in known.map(|node| &node.generations.desired.config).into_iter().chain([&proposal.config]) {
        identity::mark_floating(&mut facts, &config.cluster);
    }
    let index = proposal.document.unwrap_or(0);
    let generation = match known {
        Some(node) => generation::next_generation(node, proposal),
        None => Generation::first(proposal, Store::new(layout.store()).latest().map(|(request, _)| request)),
    };
    let identity = identity::choose(&generation.config.cluster, &document, index, known, &facts).map_err(refuse)?;
    let refusals = |node: &NodeState| {
        refusals::of_local_change(node, &generation, &identity, facts.has_address(node.identity.address))
    };
    let mut problems = known.map(refusals).unwrap_or_default();
    let cluster = &generation.config.cluster;
    let names_keys = !cluster.certificates.cas.is_empty() || cluster.keys.service_account.is_some();
    if names_keys && known.is_some_and(NodeState::is_bootstrapped) {
        let secrets = stored::secrets(&layout)?;
        problems.extend(secrets.iter().flat_map(|secrets| refusals::of_cas(cluster, secrets)));
    }
    if generation.assets.is_none() && generation.request.source != Source::Cluster {
        problems.extend(evenkeel_assets::check_request(&generation.request));
        if problems.is_empty() {
            problems.extend(evenkeel_assets::check_releases(&Store::new(layout.store()), &generation.request));
        }
    }
    let mut rendered = match render::preview(&generation.config, generation.document, &identity, role) {
        Ok(rendered) if problems.is_empty() => rendered,
        other => return Err(refuse(problems.into_iter().chain(other.err().into_iter().flatten()).collect())),
    };
    // Only a node that is alone gets auxiliary members, and only once.
    let keeps = |member: &Component| match known {
        Some(node) => match node.etcd.local_members.get(member) {
            Some(local_member) => local_member.permission != Permission::Retired,
            None => node.cluster.is_alone(),
        },
        None => generation.request.source != Source::Cluster,
    };
    rendered.processes.retain(|component, _| !Component::AUXILIARIES.contains(component) || keeps(component));
    let members = known.into_iter().flat_map(|node| node.etcd.local_members.keys().copied());
    let mut running = Vec::new();
    for component in Component::ALL.into_iter().chain(members) {
        running.extend(process::recorded(&layout::process_record(component))?);
    }
    let needs = Needs {
        ports: rendered.ports(),
        etcd_members: rendered.etcd_members.keys().copied().collect(),
        network: generation.config.cluster.network.clone(),
        overlay_interface: document.overlay_interface,
        claims: claims::load(&layout)?,
        own_pids: running.iter().map(|process| process.pid()).collect(),
        identity,
        layout,
    };
    if known.is_none() && files::exists(&needs.layout.etcd.join("member"))? {
        return Err(Failure::new(format!(
            "{} holds etcd data, but this host has no record of a node",
            needs.layout.etcd.display()
        ))
        .hint(
            "restore the state's `node` directory from a backup, move the data away, or give it up with `evenkeel reset`",
        ));
    }
    Ok(Prepared {
        facts,
        needs,
        generation,
        role,
        endpoints: rendered.endpoints().context("the node has no endpoints")?,
    })
}

/// A state directory whose disk is not mounted looks like a fresh host, and a new cluster would clear out the old pods.
fn refuse_lost_state(layout: &Layout) -> Result<(), Failure> {
    // The claims are the first thing that `up` writes to the state directory, before it leaves any trace elsewhere.
    let was_a_node = [layout::LOCATION_FILE, SPARE_COPY].iter().any(|trace| Path::new(trace).exists());
    if !was_a_node || layout.claims_file().exists() {
        return Ok(());
    }
    Err(Failure::new(format!("this host is a node, but its state is missing from {}", layout.state.display()))
        .hint("mount its disk or restore the directory; to give the cluster up and begin again, run `evenkeel reset`"))
}

pub fn new_id_and_key() -> anyhow::Result<(String, NodeKey)> {
    let made = evenkeel_pki::random_id().and_then(|id| Ok((id, NodeKey::generate()?)));
    made.context("cannot make the node's key")
}

/// What the agent's downloads need of this command's environment.
pub fn fetch_environment(request: &AssetRequest) -> BTreeMap<String, String> {
    let is_needed =
        |name: &str| is_needed_for_fetching(name) || (name.starts_with("AWS_") && request.source.is_in_s3());
    let all = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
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
pub fn confirm_change(
    node: &NodeState,
    prepared: &Prepared,
    content: &StoredContent,
    consent: Option<&Consent>,
) -> Result<(), Failure> {
    let Some(consent) = consent else { return Ok(()) };
    let Some(mut summary) = summary::summary_of(node, &prepared.generation) else { return Ok(()) };
    if let Some(good) = &node.generations.last_good {
        let sources = Sources { given: content, layout: &prepared.needs.layout };
        summary.removed.extend(sources.removals(&good.config.cluster, &prepared.generation.config.cluster));
    }
    output::note(&summary);
    removals::confirm(&summary.removed, consent)
}

/// Stores the node that `change` returns, and starts its agent. Each step can be repeated, and the node exists only
/// once its file is written, so a kill at any point loses nothing.
pub fn store(
    Prepared { facts, needs, generation, .. }: &Prepared,
    change: impl FnOnce(Option<NodeState>) -> anyhow::Result<NodeState>,
) -> anyhow::Result<NodeState> {
    let layout = &needs.layout;
    claims::save(layout, &record(facts, needs))?;
    state::save_location(&generation.node().map_or_else(Paths::default, |node| node.paths.clone()))?;
    evenkeel_agent::ensure_directories(layout)?;
    label_agent(facts, layout)?;
    let (node, _) = stored::update_node(layout, |found| change(found?))?;
    install_agent(layout, node.generations.agent().is_some())?;
    if !facts::systemd_is_init() {
        output::warn(
            "this host has no systemd, so the agent runs detached: nothing starts it after a reboot or a crash \
             but `evenkeel up`",
        );
    }
    Ok(node)
}

/// Preflight has already reported a host on which this cannot be tried.
fn label_agent(facts: &Facts, layout: &Layout) -> anyhow::Result<()> {
    let Some(selinux) = &facts.selinux else { return Ok(()) };
    let Some(policy) = selinux.usable_policy() else { return Ok(()) };
    let label = AgentLabel::new(layout, policy);
    if label.is_in_place() {
        return Ok(());
    }
    output::note("Labelling the agent for SELinux. The node and its pods run unconfined.");
    match label.apply() {
        // A node that is already set up may run under a label of the operator's own.
        Err(error) if !selinux.enforcing || layout.node_file().exists() => {
            output::warn(format_args!("the agent may not start under enforcing SELinux: {error:#}"));
            Ok(())
        }
        outcome => outcome,
    }
}

/// Once a cluster has chosen its agent's binary (`is_chosen`), this one is installed only if the host has none.
fn install_agent(layout: &Layout, is_chosen: bool) -> anyhow::Result<()> {
    if !is_chosen || !std::fs::metadata(layout.agent_binary()).is_ok_and(|found| found.len() > 0) {
        let binary = std::fs::read("/proc/self/exe").context("cannot read this binary")?;
        files::ensure_file(&layout.agent_binary(), &binary, 0o700)?;
    }
    let unit_is_new = facts::systemd_is_init() && service::install_unit(layout)?;
    // The running process is compared, and not the file, because an earlier `up` may have been killed after it wrote the file.
    let agent = process::recorded(Path::new(layout::AGENT_RECORD))?;
    let is_outdated = !is_chosen && agent.is_some_and(|agent| !agent.runs(&layout.agent_binary()));
    session::ensure_agent(layout, is_outdated || (unit_is_new && !is_chosen))
}
