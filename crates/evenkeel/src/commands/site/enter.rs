//! What a built file runs: waits until this host can join its site's cluster or may found it, and does that.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Context;
use evenkeel_agent::stored;
use evenkeel_config::Loaded;
use evenkeel_host::state;
use evenkeel_pki::Token;
use evenkeel_plan::{
    node_api::SITE_TOKEN,
    roster::Role,
    site::{
        Programs,
        deploy::{Found, Stage},
        founding::{self, Brief, FORMAT, Founding, Link},
    },
    standing,
};
use evenkeel_wire::{
    Client,
    roll_call::{self, Waiting},
};
use futures::{StreamExt, stream};

use super::arrival::{self, Scratch};
use crate::{
    cluster::new_runtime,
    commands::{join, setup, up},
    failure::{Failure, Outcome},
    output, session,
};

const ASK_EVERY: Duration = Duration::from_secs(1);
/// A controller slows down whoever is refused more often.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(4);
const ASKED_AT_ONCE: usize = 64;
/// For the founding or the join itself, which has downloads and a queue in it.
const WORK_TIME: Duration = Duration::from_mins(30);

#[derive(clap::Args)]
#[command(override_usage = "sh FILE [--found] [--timeout TIME]")]
pub struct Args {
    /// Found the cluster although too few controllers have said that they never joined one
    #[arg(long)]
    found: bool,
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
        let brief = serde_json::from_reader(io::stdin().lock()).ok().filter(|brief: &Brief| brief.format == FORMAT);
        let brief = brief.ok_or_else(|| {
            Failure::bad_input("this file is damaged, or from another version of evenkeel than the program in it")
                .hint("build it again")
        })?;
        if self.found && brief.founding.is_none() {
            return Err(Failure::bad_input(
                "only the first controller's file can found the cluster; nothing was changed",
            )
            .hint("`evenkeel site build` says which that is"));
        }
        session::require_root()?;
        let node = stored::node(&state::locate()?)?;
        if let (Some(node), Some(link)) = (&node, &brief.link) {
            let is_ours = node.pins().is_ok_and(|pins| pins.iter().any(|pin| link.pins.contains(pin)));
            if !is_ours || node.identity.name != link.claim.identity.name {
                return Err(Failure::bad_input(format!(
                    "this host is another node than the file's: {}",
                    node.identity.name
                ))
                .hint("run `evenkeel leave` and `evenkeel reset` first; nothing was changed"));
            }
        }
        match (node.as_ref().map(|node| Found::of(node, None).map(|it| it.stage)), &brief.founding) {
            (Some(Some(Stage::Removed)), _) => {
                Err(node.as_ref().and_then(|node| node.why_out()).unwrap_or_else(standing::removed).into())
            }
            (Some(Some(Stage::Founding)), Some(founding)) => self.found(&brief, founding),
            (Some(Some(_)), _) => resume(),
            (Some(None), _) => state::lock_commands()
                .map_err(Failure::from)
                .and_then(|_turn| join::wipe())
                .and_then(|()| self.begin(&brief)),
            (None, _) => self.begin(&brief),
        }
    }

    fn begin(&self, brief: &Brief) -> Outcome {
        let role = brief.link.as_ref().map_or(Role::Controller, |link| link.claim.role);
        // This also refuses a node whose state is only out of sight, which must never say that it is blank.
        let prepared = arrival::look(loaded(brief), role, brief.founding.as_ref().map(|it| it.programs.as_ref()))?;
        if brief.founding.is_some() {
            setup::pass_preflight(&prepared, Vec::new())?;
        }
        let token = match &brief.link {
            // With the runtime goes the listener, whose port the node needs.
            Some(link) => new_runtime()?.block_on(self.await_turn(link, brief.founding.as_ref()))?,
            None => None,
        };
        match token {
            Some(token) => {
                arrival::install_command();
                Ok(join::conclude(&join::join(&token, None, WORK_TIME, None)?))
            }
            None => self.found(brief, brief.founding.as_ref().context("the file can neither found nor join")?),
        }
    }

    /// Gives a token, or nothing once this host may found the cluster.
    async fn await_turn(&self, link: &Link, founding: Option<&Founding>) -> Result<Option<Token>, Failure> {
        let waiting = Waiting::at(link.node_api, &link.key).await?;
        let cluster = Client::to_controllers(&link.key, link.pins.clone(), link.controllers.clone())?;
        let (began, mut told) = (Instant::now(), String::new());
        loop {
            let error = match cluster.post::<String>(SITE_TOKEN, &link.claim).await {
                Ok(token) => return Ok(Some(Token::parse(&token).context("a controller has sent no token")?)),
                Err(error) => error,
            };
            let mut why = error.diagnosis();
            if error.code().is_some() {
                waiting.hear_of_cluster();
            } else if let Some(Founding { peers, .. }) = founding {
                let calls = stream::iter(peers).map(async |peer| (peer, roll_call::ask(&link.key, peer).await));
                let words: Vec<_> = calls.buffered(ASKED_AT_ONCE).collect().await;
                let Some(obstacle) = founding::obstacle(&words, waiting.has_heard(), self.found) else {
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
            if std::mem::replace(&mut told, why.message) != told {
                output::note(format_args!("waiting: {told}"));
                why.hint
                    .filter(|_| !error.is_passing())
                    .into_iter()
                    .for_each(|hint| output::note(format_args!("  fix: {hint}")));
            }
            tokio::time::sleep(if error.is_passing() { ASK_EVERY } else { AFTER_A_REFUSAL }).await;
        }
    }

    fn found(&self, brief: &Brief, Founding { programs, .. }: &Founding) -> Outcome {
        let layout = match stored::node(&state::locate()?)? {
            Some(_) => state::locate()?,
            // The wait may have been long, so the host is looked at again before the bundle is written to it.
            None => arrival::look(loaded(brief), Role::Controller, Some(programs.as_ref()))?.needs.layout,
        };
        if let Some(Programs::Brought(bundle)) = programs
            && !arrival::bundle_path(bundle, &layout).exists()
        {
            let mut file = File::open(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?;
            file.seek(SeekFrom::Start(self.bundle_at)).context("cannot find the bundle in the file")?;
            arrival::keep_bundle(file, bundle, &layout)?;
        }
        arrival::found(loaded(brief), programs.as_ref().map(|it| arrival::source_of(it, &layout)), WORK_TIME)?;
        resume()
    }
}

fn loaded(brief: &Brief) -> Loaded {
    Loaded { config: brief.config.clone(), has_cluster: true, ..Loaded::default() }
}

/// The file's config may be older than the cluster's, so a node keeps the one that it has.
fn resume() -> Outcome {
    session::wake_agent()?;
    arrival::install_command();
    up::conclude(&session::bring_up(session::this_node()?.1.desired.serial, WORK_TIME, true, false)?);
    Ok(ExitCode::SUCCESS)
}
