//! What a built file runs: waits until this host can join its site's cluster or may bootstrap it, and does that.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Context;
use evenkeel_agent::node::stored;
use evenkeel_api::{membership::Role, node_api::SITE_TOKEN, node_state::cluster_view};
use evenkeel_config::Loaded;
use evenkeel_host::state;
use evenkeel_pki::Token;
use evenkeel_plan::site::{
    Binaries,
    bootstrap::{self, Bootstrapping, FORMAT, HostInstructions, Link},
    deploy::{FoundNode, Stage},
};
use evenkeel_transport::{
    Client,
    roll_call::{self, Waiting},
};
use futures::{StreamExt, stream};

use super::on_host::{self, Entry, Scratch};
use crate::{
    cluster::new_runtime,
    commands::{firewall::CallbackPorts, join, setup, up},
    failure::{Failure, Outcome},
    output, session,
};

const POLL_EVERY: Duration = Duration::from_secs(1);
/// A controller throttles a host that is refused more often than this.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(4);
const ASKED_AT_ONCE: usize = 64;
/// For the bootstrap or the join itself, which has downloads and a queue in it.
const SETUP_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(clap::Args)]
#[command(override_usage = "sh FILE [--found] [--timeout TIME]")]
pub struct Args {
    /// Create the cluster although too few controllers have said that they never joined one
    #[arg(long = "found")]
    force_bootstrap: bool,
    /// How long to wait for the other hosts [default: without end]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    scratch: Scratch,
    #[arg(long, hide = true)]
    file: PathBuf,
    #[arg(long, hide = true)]
    bundle_at: u64,
}

impl Args {
    pub fn run(self) -> Outcome {
        self.scratch.discard();
        let instructions = serde_json::from_reader(io::stdin().lock())
            .ok()
            .filter(|instructions: &HostInstructions| instructions.format == FORMAT);
        let instructions = instructions.ok_or_else(|| {
            Failure::bad_input("this file is damaged, or from another version of evenkeel than the binary in it")
                .hint("build it again")
        })?;
        if self.force_bootstrap && instructions.bootstrap.is_none() {
            return Err(Failure::bad_input(
                "only the first controller's file can create the cluster; nothing was changed",
            )
            .hint("`evenkeel site build` says which that is"));
        }
        session::require_root()?;
        let node = stored::node(&state::locate()?)?;
        if let (Some(node), Some(link)) = (&node, &instructions.link) {
            let is_ours = node.pins().is_ok_and(|pins| pins.iter().any(|pin| link.pins.contains(pin)));
            if !is_ours || node.identity.name != link.claim.identity.name {
                return Err(Failure::bad_input(format!(
                    "this host is another node than the file's: {}",
                    node.identity.name
                ))
                .hint("run `evenkeel leave` and `evenkeel reset` first; nothing was changed"));
            }
        }
        match (node.as_ref().map(|node| FoundNode::of(node, None).map(|found| found.stage)), &instructions.bootstrap) {
            (Some(Some(Stage::Removed)), _) => {
                Err(node.as_ref().and_then(|node| node.cluster.why_out()).unwrap_or_else(cluster_view::removed).into())
            }
            (Some(Some(Stage::Bootstrapping)), Some(bootstrap)) => self.bootstrap(&instructions, bootstrap),
            (Some(Some(_)), _) => resume(),
            (Some(None), _) => {
                let lock = state::lock_commands()?;
                join::wipe()?;
                drop(lock);
                self.begin(&instructions)
            }
            (None, _) => self.begin(&instructions),
        }
    }

    fn begin(&self, instructions: &HostInstructions) -> Outcome {
        let role = instructions.link.as_ref().map_or(Role::Controller, |link| link.claim.role);
        let entry = match &instructions.bootstrap {
            Some(bootstrap) => Entry::Bootstrap(bootstrap.binaries.as_ref()),
            None => Entry::Join,
        };
        // This also refuses a node whose state disk is not mounted, which must never claim to be blank.
        let prepared = on_host::inspect(loaded(instructions), role, entry)?;
        if instructions.bootstrap.is_some() {
            setup::pass_preflight(&prepared, Vec::new())?;
        }
        let network = &prepared.needs.network;
        let open = |link: &Link| CallbackPorts::open(network, &link.controllers, &[link.node_api], None);
        let mut ports = instructions.link.as_ref().map(open);
        let token = match instructions.link.as_ref().zip(ports.as_mut()) {
            // Dropping the runtime closes the listener, whose port the node needs.
            Some((link, ports)) => {
                new_runtime()?.block_on(self.await_turn(link, ports, instructions.bootstrap.as_ref()))?
            }
            None => None,
        };
        match token {
            Some(token) => {
                on_host::install_command();
                Ok(join::conclude(&join::join(&token, None, SETUP_TIMEOUT, None)?))
            }
            None => {
                let bootstrap =
                    instructions.bootstrap.as_ref().context("the file can neither create nor join a cluster")?;
                self.bootstrap(instructions, bootstrap)
            }
        }
    }

    /// Returns a token, or nothing once this host may bootstrap the cluster.
    async fn await_turn(
        &self,
        link: &Link,
        ports: &mut CallbackPorts,
        bootstrap: Option<&Bootstrapping>,
    ) -> Result<Option<Token>, Failure> {
        let waiting = Waiting::at(link.node_api, &link.key).await?;
        let cluster = Client::to_controllers(&link.key, link.pins.clone(), link.controllers.clone())?;
        let began = Instant::now();
        let mut last_shown = String::new();
        loop {
            ports.keep_open();
            let error = match cluster.post::<String>(SITE_TOKEN, &link.claim).await {
                Ok(token) => return Ok(Some(Token::parse(&token).context("a controller has sent no token")?)),
                Err(error) => error,
            };
            let mut why = error.diagnosis();
            if error.code().is_some() {
                waiting.hear_of_cluster();
            } else if let Some(Bootstrapping { peers, .. }) = bootstrap {
                let calls = stream::iter(peers).map(async |peer| (peer, roll_call::ask(&link.key, peer).await));
                let answers: Vec<_> = calls.buffered(ASKED_AT_ONCE).collect().await;
                let Some(obstacle) = bootstrap::obstacle(&answers, waiting.has_heard(), self.force_bootstrap) else {
                    return Ok(None);
                };
                why.message = obstacle;
                why.hint = Some(
                    "start the other hosts' files; if there is surely no cluster, run this one with --found".into(),
                );
            }
            if let Some(timeout) = self.timeout.filter(|timeout| began.elapsed() >= *timeout) {
                let message = format!("timed out after {}; nothing was changed", humantime::format_duration(timeout));
                return Err(Failure::new(message)
                    .details([why.message])
                    .hint(why.hint.unwrap_or("run the file again".into())));
            }
            if why.message != last_shown {
                last_shown = why.message;
                output::note(format_args!("waiting: {last_shown}"));
                if let Some(hint) = why.hint
                    && !error.is_transient()
                {
                    output::note(format_args!("  fix: {hint}"));
                }
            }
            tokio::time::sleep(if error.is_transient() { POLL_EVERY } else { AFTER_A_REFUSAL }).await;
        }
    }

    fn bootstrap(
        &self,
        instructions: &HostInstructions,
        Bootstrapping { binaries, content, .. }: &Bootstrapping,
    ) -> Outcome {
        let layout = match stored::node(&state::locate()?)? {
            Some(_) => state::locate()?,
            // The wait may have been long, so the host is inspected again before the bundle is written to it.
            None => {
                on_host::inspect(loaded(instructions), Role::Controller, Entry::Bootstrap(binaries.as_ref()))?
                    .needs
                    .layout
            }
        };
        if let Some(Binaries::Brought(bundle)) = binaries
            && !on_host::bundle_path(bundle, &layout).exists()
        {
            let mut file = File::open(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?;
            file.seek(SeekFrom::Start(self.bundle_at)).context("cannot find the bundle in the file")?;
            on_host::keep_bundle(file, bundle, &layout)?;
        }
        on_host::bootstrap(
            Loaded { content: content.clone(), ..loaded(instructions) },
            binaries.as_ref().map(|binaries| on_host::source_of(binaries, &layout)),
            SETUP_TIMEOUT,
        )?;
        resume()
    }
}

fn loaded(instructions: &HostInstructions) -> Loaded {
    Loaded { config: instructions.config.clone(), has_cluster: true, ..Loaded::default() }
}

/// The file's config may be older than the cluster's, so a node keeps the one that it has.
fn resume() -> Outcome {
    session::start_agent()?;
    on_host::install_command();
    up::conclude(&session::bring_up(session::this_node()?.1.generations.desired.serial, SETUP_TIMEOUT, true, false)?);
    Ok(ExitCode::SUCCESS)
}
