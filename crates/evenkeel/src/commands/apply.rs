//! `evenkeel diff`, `evenkeel apply` and `evenkeel upgrade`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use evenkeel_agent::control::Request;
use evenkeel_config::{Loaded, Version};
use evenkeel_plan::{
    assets::Source,
    node_state::request,
    rollout::proposal::{Preview, Sketch},
};

use super::{
    change::{self, Change, Desk, Pace},
    config::load_file,
    fetch::SourceFlags,
};
use crate::{
    failure::{Failure, Outcome},
    listing::Listing,
    output, session,
};

#[derive(clap::Args)]
struct File {
    /// The config file, a site's folder, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    source: SourceFlags,
}

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    file: File,
    #[command(flatten)]
    listing: Listing,
}

#[derive(clap::Args)]
pub struct Apply {
    #[command(flatten)]
    file: File,
    #[command(flatten)]
    pace: Pace,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true)
    .args(["kubernetes", "bundle", "source", "evenkeel"]))]
pub struct Upgrade {
    /// The Kubernetes release [default: the bundle's, or the present one]
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<Version>,
    #[command(flatten)]
    source: SourceFlags,
    /// Make this program the agent on every node
    #[arg(long, value_name = "FILE")]
    evenkeel: Option<PathBuf>,
    /// Fetch the programs and show the plan, as `diff` does
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    pace: Pace,
}

impl File {
    fn change(&self) -> Result<(Desk, Change), Failure> {
        session::require_root()?;
        let (source, loaded) = (self.source.source()?, load_file(&self.config)?);
        work_out(&loaded, source)
    }
}

pub fn work_out(file: &Loaded, source: Option<Source>) -> Result<(Desk, Change), Failure> {
    let desk = Desk::open()?;
    desk.change_to(desk.sketch(file), source).map(|change| (desk, change))
}

fn plan(preview: &Preview) -> String {
    if preview.phases.is_empty() { String::new() } else { change::describe(preview) + "\n" }
}

fn say_unchanged(generation: u64) {
    output::note(format_args!("Nothing differs from generation {generation}."));
}

/// Rolls the change out, or says that there is none.
pub fn conclude(desk: Desk, change: Change, command: &str, pace: &Pace) -> Outcome {
    let generation = desk.basis.generation;
    if !desk.carry_out(change, command, pace)? {
        say_unchanged(generation);
        if !session::next_status(&mut session::watch()?)?.awaits_cni {
            session::ask(&Request::Addons { retry: true }, pace.timeout, false)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The command as the list of generations shows it.
pub fn command_for(verb: &str, file: &Path) -> String {
    format!("{verb} -c {}", file.display())
}

impl Diff {
    pub fn run(self) -> Outcome {
        let (_, Change { preview, .. }) = self.file.change()?;
        if preview.phases.is_empty() {
            say_unchanged(preview.from);
        }
        self.listing.print_one(&preview, plan)
    }
}

impl Apply {
    pub fn run(self) -> Outcome {
        let (desk, change) = self.file.change()?;
        conclude(desk, change, &command_for("apply", &self.file.config), &self.pace)
    }
}

impl Upgrade {
    pub fn run(self) -> Outcome {
        let (source, desk) = (self.source.source()?, Desk::open()?);
        let change = self.change(&desk, source)?;
        if self.dry_run {
            output::data(plan(&change.preview))?;
            return Ok(ExitCode::SUCCESS);
        }
        conclude(desk, change, "upgrade", &self.pace)
    }

    fn change(&self, desk: &Desk, source: Option<Source>) -> Result<Change, Failure> {
        let now = &desk.basis.spec;
        let mut sketch = Sketch { config: now.config.clone(), origins: now.origins.clone(), given: Default::default() };
        let (request, mut assets) = match now.assets.clone().filter(|_| self.kubernetes.is_none() && source.is_none()) {
            Some(assets) => (now.request.clone(), assets),
            None => {
                let mut request = request(&now.config, source.unwrap_or_else(|| now.request.source.clone()));
                let is_bundle = matches!(request.source, Source::Bundle { .. });
                let present = now.assets.as_ref().map(|assets| assets.kubernetes);
                request.kubernetes = self.kubernetes.or(present.filter(|_| !is_bundle));
                if let Some(refusal) = self.kubernetes.and_then(|version| desk.basis.refuse_version(version)) {
                    return Err(Failure::from(refusal).details(["nothing was changed".into()]).of_bad_input());
                }
                let assets = desk.fetch(&sketch, &request, None)?;
                // A config that names its version must go on naming the true one.
                let named = &mut sketch.config.cluster.kubernetes.version;
                *named = named.and(Some(assets.kubernetes));
                request.kubernetes = request.kubernetes.or(*named);
                (request, assets)
            }
        };
        if let Some(program) = &self.evenkeel {
            assets = assets.with_agent(Some(&desk.admit_agent(program)?));
        }
        desk.work_out(sketch, request, assets)
    }
}
