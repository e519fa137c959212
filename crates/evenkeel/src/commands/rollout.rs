//! `evenkeel rollout` and `evenkeel secrets`.

mod following;

use std::{fmt::Write, process::ExitCode, time::Duration};

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_api::{GENERATIONS, ROLLOUT, STEER},
    rollout::{
        State,
        messages::RolloutCommand,
        view::{GenerationInfo, View},
    },
};
use evenkeel_plan::{
    recovery::backups::timestamp,
    rollout::{
        plan_text::phase_lines,
        undo::{before_last_command, last_command},
    },
};

pub use self::following::{await_end, follow};
use super::{
    apply,
    change::{self, ChangePlanner, RolloutFlags},
};
use crate::{
    cluster::Cluster,
    confirm::Consent,
    failure::{Failure, Outcome},
    listing::{Listing, table},
    output,
};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show the latest rollout, and where each node is
    Status(Listing),
    /// Let the nodes that are changing finish, and begin no other
    Pause,
    /// Go on after a pause or a halt, and wait for the end. Nodes that could not catch up try again
    Resume(Waiting),
    /// Roll the present phase back on every node, and wait for that
    Abort(Waiting),
    /// List the generations
    History(Listing),
    /// Return to the config and the binaries from before the last change
    Undo {
        /// [default: the one that the last `apply`, `upgrade`, `up` or `undo` began from]
        #[arg(long, value_name = "GENERATION")]
        to: Option<u64>,
        #[command(flatten)]
        flags: RolloutFlags,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
pub struct Waiting {
    /// How long to wait. The rollout goes on after it
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

#[derive(clap::Subcommand)]
pub enum Secrets {
    /// Encrypt every Secret with a new key, and drop the old one. Run it again to follow one that is under way
    RotateKey(Waiting),
}

impl Secrets {
    pub fn run(self) -> Outcome {
        let Self::RotateKey(Waiting { timeout }) = self;
        let mut planner = ChangePlanner::open()?;
        let view = planner.begin(None, "secrets rotate-key", &RolloutFlags::with_timeout(timeout))?;
        follow(&mut planner.cluster, view, timeout)?;
        output::note("Every Secret is encrypted with the new key. Earlier backups still hold the old one.");
        Ok(ExitCode::SUCCESS)
    }
}

impl Action {
    pub fn run(self) -> Outcome {
        let mut cluster = Cluster::as_controller()?;
        let mut send = |command: RolloutCommand| cluster.ask(async |client| client.post::<View>(STEER, &command).await);
        match self {
            Self::Pause => {
                send(RolloutCommand::Pause)?;
                output::note("The rollout is paused: no further node begins. `evenkeel rollout resume` goes on.");
            }
            Self::Resume(Waiting { timeout }) => match send(RolloutCommand::Resume)? {
                view if view.rollout.as_ref().is_some_and(|rollout| !rollout.state.has_ended()) => {
                    follow(&mut cluster, view, timeout)?
                }
                _ => output::note("The nodes that are behind try again. `evenkeel rollout status` shows them."),
            },
            Self::Abort(Waiting { timeout }) => {
                let view = send(RolloutCommand::Abort)?;
                let generation = following::watch(&mut cluster, view, timeout)?.0.generation;
                output::note(format_args!("The rollout is aborted. The cluster runs generation {generation}."));
            }
            Self::Status(listing) => {
                return listing.print_one(&cluster.ask(async |client| client.get(ROLLOUT).await)?, status);
            }
            Self::History(listing) => return listing.print(&history(&mut cluster)?, history_table),
            Self::Undo { to, flags, consent } => return undo(&mut cluster, to, &flags, &consent),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn history(cluster: &mut Cluster) -> Result<Vec<GenerationInfo>, Failure> {
    cluster.ask(async |client| client.get(GENERATIONS).await)
}

fn undo(cluster: &mut Cluster, to: Option<u64>, flags: &RolloutFlags, consent: &Consent) -> Outcome {
    let history = history(cluster)?;
    let hint = "`evenkeel rollout history` lists the generations, and --to names one";
    let Some(number) = to.or(before_last_command(&history)) else {
        return Err(Failure::bad_input("there is no earlier generation from before the last command").hint(hint));
    };
    let earlier = change::generation(cluster, number)?;
    let planner = ChangePlanner::open()?;
    let proposed = planner.basis.propose_earlier(number, &earlier, &cluster.node.identity.name);
    planner.check(&proposed)?;
    let assets = planner.fetch(&proposed, &earlier.request, earlier.assets)?;
    let change = planner.plan_change(proposed, earlier.request, assets, Vec::new())?;
    if to.is_none() && planner.basis.rolling.is_none() {
        let made = last_command(&history).and_then(|generation| generation.made.as_ref());
        let command = made.map_or("up", |made| &made.command);
        if change.preview.phases.is_empty() {
            let failure = Failure::bad_input(format!("`{command}` has changed nothing that can be undone"));
            let kept = "evenkeel itself and the key for Secrets stay as they are";
            return Err(failure.details([kept.into()]).hint(hint));
        }
        output::note(format_args!("Returning to generation {number}, from before `{command}`.\n"));
    }
    apply::conclude(planner, change, &format!("rollout undo --to {number}"), flags, consent)
}

fn status(view: &View) -> String {
    let mut text = format!("The cluster has settled on generation {}.\n", view.generation);
    if let Some(rollout) = &view.rollout {
        let state = if rollout.paused { "paused".into() } else { rollout.state.to_string() };
        let _ = writeln!(text, "The rollout from generation {} to {} is {state}.", rollout.from, rollout.to);
        for (index, line) in phase_lines(&rollout.phases).iter().enumerate() {
            let is_present = index == rollout.phase && rollout.state != State::Done;
            let _ = writeln!(text, "{} {line}", if is_present { ">" } else { " " });
        }
        if let Some(place) = &rollout.backup {
            let _ = writeln!(text, "backup: {place}");
        }
        if let Some(why) = &rollout.waiting {
            let _ = writeln!(text, "waiting: {why}");
        }
        if let Some(Diagnosis { message, details, hint }) = &rollout.failure {
            let _ = writeln!(text, "cause: {message}");
            text.extend(details.iter().map(|detail| format!("  {detail}\n")));
            text.extend(hint.iter().map(|hint| format!("fix: {hint}\n")));
        }
    }
    let rows = view.nodes.iter().map(|node| {
        let generation = or_dash(node.generation);
        let reason = node.reason.clone().unwrap_or_default();
        [node.name.clone(), node.role.to_string(), generation, node.state.to_string(), reason]
    });
    text + "\n" + &table(["NODE", "ROLE", "GENERATION", "STATE", ""], rows)
}

fn history_table(generations: &[GenerationInfo]) -> String {
    let row = |generation: &GenerationInfo| {
        let made = generation.made.as_ref();
        [
            generation.number.to_string(),
            generation.state.to_string(),
            or_dash(generation.api_server),
            or_dash(generation.kubelet),
            or_dash(generation.etcd),
            or_dash(made.map(|made| timestamp(made.at))),
            made.map_or("up".into(), |made| format!("{} on {}", made.command, made.by)),
        ]
    };
    table(["GENERATION", "STATE", "API SERVER", "KUBELET", "ETCD", "MADE", "BY"], generations.iter().map(row))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
