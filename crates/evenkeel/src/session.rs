//! Talking to this node's agent: starting it, asking it, and showing its progress until it answers.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use evenkeel_agent::{
    node::stored,
    server::control::{Connection, LogLevel, Reply, Request, SetLogLevel},
};
use evenkeel_api::{
    layout::{self, Layout},
    node_state::NodeState,
    status::{StageState, Status},
};
use evenkeel_host::{
    facts, logs,
    process::{self, Launch},
    service, state,
};
use evenkeel_plan::diagnostics::{overview, timings::Milestone};
use serde::Serialize;

use crate::{failure::Failure, progress::Stages};

const RECONNECT_EVERY: Duration = Duration::from_millis(10);
/// systemd starts a killed agent again well within this time.
const AGENT_RETURNS_WITHIN: Duration = Duration::from_secs(10);
const ANSWERS_WITHIN: Duration = Duration::from_secs(20);

pub fn require_root() -> Result<(), Failure> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    Err(Failure::bad_input("this command needs root; run it with sudo"))
}

/// This host's directories and stored state.
pub fn this_node() -> Result<(Layout, NodeState), Failure> {
    require_root()?;
    let layout = state::locate()?;
    let node = stored::node(&layout)?.ok_or_else(not_a_node)?;
    Ok((layout, node))
}

pub fn not_a_node() -> Failure {
    Failure::new("this host is not a node").hint("`evenkeel up` makes it one")
}

/// Makes sure that an agent runs. With `replace`, a running one is restarted.
pub fn ensure_agent(layout: &Layout, replace: bool) -> anyhow::Result<()> {
    let running = process::recorded(Path::new(layout::AGENT_RECORD))?;
    let frozen = running.as_ref().and_then(|agent| agent.activity()).is_some_and(|activity| activity.stopped);
    match running {
        Some(_) if !replace && !frozen => return Ok(()),
        Some(agent) => agent.stop(Duration::from_secs(5))?,
        None => {}
    }
    if facts::systemd_is_init() {
        // Unlike a start, a restart skips the delay that systemd keeps after an exit.
        return service::restart_unit();
    }
    let launch = Launch {
        binary: &layout.agent_binary(),
        args: &["agent".into()],
        env: &BTreeMap::from([("PATH".into(), layout::SYSTEM_PATH.into())]),
        umask: 0o022,
        starts_pods: false,
        own_files: &[],
        log: Path::new(layout::AGENT_LOG),
        record: Some(Path::new(layout::AGENT_RECORD)),
        fingerprint: "",
    };
    process::spawn(&launch).map(drop).context("cannot start the agent")
}

/// Starts this node's agent if it is not running.
pub fn start_agent() -> Result<(), Failure> {
    require_root()?;
    let _lock = state::lock_commands()?;
    let (layout, _) = this_node()?;
    evenkeel_agent::ensure_directories(&layout)?;
    Ok(ensure_agent(&layout, false)?)
}

/// A connection on which the agent has been asked for its status.
pub fn watch() -> Result<Connection, Failure> {
    connect(&Request::Watch)
}

fn connect(request: &impl Serialize) -> Result<Connection, Failure> {
    require_root()?;
    if let Ok(connection) = Connection::open(request) {
        return Ok(connection);
    }
    // A host that is no node has a better explanation.
    this_node()?;
    Err(no_agent())
}

pub fn set_log_level(log_level: LogLevel) -> Result<(), Failure> {
    match connect(&SetLogLevel { log_level })?.next(ANSWERS_WITHIN) {
        Ok(Some(Reply::Verdict(verdict))) => Ok(verdict?),
        Ok(_) => Err(no_answer()),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(Failure::new("the agent has hung up; it is probably too old to change its log level")
                .hint("`evenkeel upgrade --evenkeel FILE` replaces it"))
        }
        Err(error) => Err(lost(&error)),
    }
}

/// Absent while no agent answers.
pub fn status_now() -> Option<Status> {
    next_status(&mut watch().ok()?).ok()
}

pub fn next_status(connection: &mut Connection) -> Result<Status, Failure> {
    match connection.next(ANSWERS_WITHIN) {
        Ok(Some(Reply::Status(status))) => Ok(*status),
        Ok(_) => Err(no_answer()),
        Err(error) => Err(lost(&error)),
    }
}

fn no_answer() -> Failure {
    Failure::new("the agent does not answer").hint("`evenkeel logs agent` may say why")
}

fn no_agent() -> Failure {
    let log = logs::tail(Path::new(layout::AGENT_LOG), 0, 4096).unwrap_or_default();
    Failure::new("the agent is not running")
        .details(log.lines().last().map(|line| format!("its log ends: {line}")))
        .hint("`evenkeel up` starts it; the components and pods run on without it, but nothing repairs them")
}

fn lost(error: &std::io::Error) -> Failure {
    if error.kind() != ErrorKind::InvalidData {
        return no_agent();
    }
    Failure::new("the agent is another version of evenkeel").hint("`evenkeel up` replaces it with this one")
}

/// Asks the agent, and shows the stages until it reports success or failure. The work goes on if this command ends first.
pub fn ask(request: &Request, timeout: Duration, shows_stages: bool) -> Result<Status, Failure> {
    ask_showing(request, timeout, &mut Stages::new(shows_stages))
}

/// As `up`: waits until the node is verified and the cluster's add-ons are ready, with the pod network if one of them
/// brings it. With `retry`, add-ons that have failed get another chance.
pub fn bring_up(serial: u64, timeout: Duration, shows_stages: bool, retry: bool) -> Result<Status, Failure> {
    bring_up_showing(serial, timeout, retry, &mut Stages::new(shows_stages))
}

/// As [`bring_up`], with the caller's display.
pub fn bring_up_showing(serial: u64, timeout: Duration, retry: bool, stages: &mut Stages) -> Result<Status, Failure> {
    let began = Instant::now();
    let left = || Duration::from_secs(timeout.saturating_sub(began.elapsed()).as_secs().max(1));
    let status = ask_showing(&Request::Up(serial), timeout, stages)?;
    stages.reach(Milestone::Verified);
    if status.awaits_cni && !this_node()?.1.generations.desired.config.cluster.has_network_addon() {
        return Ok(status);
    }
    let after = ask_showing(&Request::Addons { retry: retry || status.awaits_cni }, left(), stages)?;
    stages.reach(Milestone::Addons);
    if status.awaits_cni { ask_showing(&Request::Up(serial), left(), stages) } else { Ok(after) }
}

fn ask_showing(request: &Request, timeout: Duration, stages: &mut Stages) -> Result<Status, Failure> {
    let began = Instant::now();
    let mut last_contact = Instant::now();
    let mut status = None::<Status>;
    let mut connection = None;
    let mut request = request.clone();
    loop {
        let Some(left) = timeout.checked_sub(began.elapsed()) else { return Err(timed_out(timeout, status.as_ref())) };
        let Some(open) = &mut connection else {
            connection = Connection::open(&request).ok();
            if connection.is_none() {
                let can_return = facts::systemd_is_init() && last_contact.elapsed() < AGENT_RETURNS_WITHIN;
                if !can_return && process::recorded(Path::new(layout::AGENT_RECORD))?.is_none() {
                    return Err(no_agent());
                }
                thread::sleep(RECONNECT_EVERY);
            }
            continue;
        };
        match open.next(left.min(Duration::from_secs(1))) {
            Ok(Some(Reply::Verdict(Ok(())))) => {
                return Ok(with_fault_as_warning(status.context("the agent gave no status")?));
            }
            Ok(Some(Reply::Verdict(Err(diagnosis)))) => return Err(diagnosis.into()),
            Ok(Some(Reply::Status(now))) => status = Some(*now),
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::InvalidData => return Err(lost(&error)),
            Err(_) => {
                // The next agent must not restart them once more.
                if let (Request::Restart(components), Some(_)) = (&request, &status) {
                    request = Request::Start(components.clone());
                }
                connection = None;
                thread::sleep(RECONNECT_EVERY);
            }
        }
        last_contact = Instant::now();
        if let Some(status) = &status {
            stages.show(status);
        }
    }
}

/// A command does not wait for a stuck pod or a full disk, but must not hide it.
fn with_fault_as_warning(mut status: Status) -> Status {
    if !status.awaits_cni
        && let Some(fault) = overview::fault(&status)
    {
        status.warnings.push(format!("the node is not healthy: {fault}"));
    }
    status
}

fn timed_out(timeout: Duration, status: Option<&Status>) -> Failure {
    let stages = status.iter().flat_map(|status| &status.stages).filter(|stage| stage.state != StageState::Done);
    let stages = stages.filter_map(|stage| Some(format!("{}: {}", stage.name, stage.reason.as_ref()?)));
    let components = status.iter().flat_map(|status| &status.components).filter(|component| component.pid.is_some());
    let components =
        components.filter_map(|component| Some(format!("{}: {}", component.name, component.reason.as_ref()?)));
    let mut details: Vec<_> = stages.chain(components).collect();
    details.extend(status.iter().flat_map(|status| evenkeel_plan::addons::unready(&status.addons)));
    match status {
        Some(status) => {
            details.extend(status.verifying.clone().filter(|what| !details.iter().any(|line| line.ends_with(what))))
        }
        None => details.push("the agent does not answer".into()),
    }
    Failure::new(format!("timed out after {}", humantime::format_duration(timeout)))
        .details(details)
        .hint("the agent carries on; follow it with `evenkeel status --watch`, or wait again with `evenkeel up`")
}
