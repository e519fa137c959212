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
    change::{self, Desk, Pace},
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
    /// Take the present phase back on every node, and wait for that
    Abort(Waiting),
    /// List the generations
    History(Listing),
    /// Return to the config and the binaries from before the last change
    Undo {
        /// [default: the one that the last `apply`, `upgrade`, `up` or `undo` began from]
        #[arg(long, value_name = "GENERATION")]
        to: Option<u64>,
        #[command(flatten)]
        pace: Pace,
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
        let mut desk = Desk::open()?;
        let view = desk.begin(None, "secrets rotate-key", &Pace::within(timeout))?;
        follow(&mut desk.cluster, view, timeout)?;
        output::note("Every Secret is encrypted with the new key. Earlier backups still hold the old one.");
        Ok(ExitCode::SUCCESS)
    }
}

impl Action {
    pub fn run(self) -> Outcome {
        let mut cluster = Cluster::as_controller()?;
        let mut steer =
            |steering: RolloutCommand| cluster.ask(async |client| client.post::<View>(STEER, &steering).await);
        match self {
            Self::Pause => {
                steer(RolloutCommand::Pause)?;
                output::note("The rollout is paused: no further node begins. `evenkeel rollout resume` goes on.");
            }
            Self::Resume(Waiting { timeout }) => match steer(RolloutCommand::Resume)? {
                view if view.rollout.as_ref().is_some_and(|it| !it.state.has_ended()) => {
                    follow(&mut cluster, view, timeout)?
                }
                _ => output::note("The nodes that are behind try again. `evenkeel rollout status` shows them."),
            },
            Self::Abort(Waiting { timeout }) => {
                let view = steer(RolloutCommand::Abort)?;
                let generation = following::watch(&mut cluster, view, timeout)?.0.generation;
                output::note(format_args!("The rollout is aborted. The cluster runs generation {generation}."));
            }
            Self::Status(listing) => return listing.print_one(&cluster.ask(async |it| it.get(ROLLOUT).await)?, status),
            Self::History(listing) => return listing.print(&history(&mut cluster)?, history_table),
            Self::Undo { to, pace, consent } => return undo(&mut cluster, to, &pace, &consent),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn history(cluster: &mut Cluster) -> Result<Vec<GenerationInfo>, Failure> {
    cluster.ask(async |client| client.get(GENERATIONS).await)
}

fn undo(cluster: &mut Cluster, to: Option<u64>, pace: &Pace, consent: &Consent) -> Outcome {
    let history = history(cluster)?;
    let hint = "`evenkeel rollout history` lists the generations, and --to names one";
    let Some(number) = to.or(before_last_command(&history)) else {
        return Err(Failure::bad_input("there is no earlier generation from before the last command").hint(hint));
    };
    let earlier = change::generation(cluster, number)?;
    let desk = Desk::open()?;
    let sketch = desk.basis.sketch_of_earlier(number, &earlier, &cluster.node.identity.name);
    desk.check(&sketch)?;
    let assets = desk.fetch(&sketch, &earlier.request, earlier.assets)?;
    let change = desk.work_out(sketch, earlier.request, assets)?;
    if to.is_none() && desk.basis.rolling.is_none() {
        let made = last_command(&history).and_then(|generation| generation.made.as_ref());
        let command = made.map_or("up", |made| &made.command);
        if change.preview.phases.is_empty() {
            let failure = Failure::bad_input(format!("`{command}` has changed nothing that can be undone"));
            let kept = "evenkeel itself and the key for Secrets stay as they are";
            return Err(failure.details([kept.into()]).hint(hint));
        }
        output::note(format_args!("Returning to generation {number}, from before `{command}`.\n"));
    }
    apply::conclude(desk, change, &format!("rollout undo --to {number}"), pace, consent)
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
        let failure = rollout.failure.iter().flat_map(|Diagnosis { message, details, hint }| {
            let rest =
                details.iter().map(|detail| format!("  {detail}")).chain(hint.iter().map(|it| format!("fix: {it}")));
            [format!("cause: {message}")].into_iter().chain(rest)
        });
        let backup = rollout.backup.iter().map(|place| format!("backup: {place}"));
        let notes = backup.chain(rollout.waiting.iter().map(|why| format!("waiting: {why}"))).chain(failure);
        notes.for_each(|note| _ = writeln!(text, "{note}"));
    }
    let rows = view.nodes.iter().map(|node| {
        let generation = or_dash(node.generation);
        let reason = node.reason.clone().unwrap_or_default();
        [node.name.clone(), node.role.to_string(), generation, node.state.to_string(), reason]
    });
    text + "\n" + &table(["NODE", "ROLE", "GENERATION", "STATE", ""], rows)
}

fn history_table(generations: &[GenerationInfo]) -> String {
    let row = |it: &GenerationInfo| {
        let (at, command) =
            it.made.as_ref().map(|it| (timestamp(it.at), format!("{} on {}", it.command, it.by))).unzip();
        let [api_server, kubelet, etcd] = [it.api_server, it.kubelet, it.etcd].map(or_dash);
        [
            it.number.to_string(),
            it.state.to_string(),
            api_server,
            kubelet,
            etcd,
            or_dash(at),
            command.unwrap_or("up".into()),
        ]
    };
    table(["GENERATION", "STATE", "API SERVER", "KUBELET", "ETCD", "MADE", "BY"], generations.iter().map(row))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
