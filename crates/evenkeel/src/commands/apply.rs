//! `evenkeel diff`, `evenkeel apply` and `evenkeel upgrade`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use evenkeel_agent::server::control::Request;
use evenkeel_api::{
    assets::{AssetRequest, Source},
    node_state::generations::request,
};
use evenkeel_config::{Loaded, Sha256, VersionSpec};
use evenkeel_plan::rollout::{
    diff::Secrecy,
    proposal::{Preview, ProposedGeneration},
    steps,
};

use super::{
    assets::{self, Progress, SourceFlag},
    change::{Change, ChangePlanner, RolloutFlags, refused},
    config::load_for_cluster,
    fetch::SourceFlags,
};
use crate::{
    confirm::Consent,
    failure::{Failure, Outcome},
    listing::Listing,
    output, session,
};

#[derive(clap::Args)]
struct File {
    /// The config file, a site's directory, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    source: SourceFlags,
}

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    file: File,
    /// Show the values of charts and `env`, and all other secrets
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    listing: Listing,
}

#[derive(clap::Args)]
pub struct Apply {
    #[command(flatten)]
    file: File,
    /// Show the plan, as `diff` does, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    flags: RolloutFlags,
    #[command(flatten)]
    consent: Consent,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true)
    .args(["kubernetes", "bundle", "source", "evenkeel"]))]
pub struct Upgrade {
    /// The Kubernetes release, or a minor version for its newest patch [default: the bundle's, or the present one]
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<VersionSpec>,
    /// Where the binaries come from, each in this evenkeel's default version [default: the cluster's source]
    #[arg(long, conflicts_with = "bundle")]
    source: Option<SourceFlag>,
    /// Take the binaries from a bundle. Repeat it for each minor version on the way, in any order
    #[arg(long, value_name = "FILE|URL")]
    bundle: Vec<String>,
    /// The digest of the only bundle. A URL needs one, here or as URL#sha256=HEX
    #[arg(long, value_name = "HEX", requires = "bundle")]
    bundle_sha256: Option<Sha256>,
    /// Make this binary the agent on every node
    #[arg(long, value_name = "FILE")]
    evenkeel: Option<PathBuf>,
    /// Fetch the binaries and show the plan, as `diff` does
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    flags: RolloutFlags,
    #[command(flatten)]
    consent: Consent,
}

impl File {
    fn change(&self, secrecy: Secrecy) -> Result<(ChangePlanner, Change), Failure> {
        session::require_root()?;
        let source = self.source.source()?;
        let loaded = load_for_cluster(&self.config)?;
        plan_change(&loaded, source, secrecy)
    }
}

pub fn plan_change(
    file: &Loaded,
    source: Option<Source>,
    secrecy: Secrecy,
) -> Result<(ChangePlanner, Change), Failure> {
    let mut planner = ChangePlanner { secrecy, ..ChangePlanner::open()? };
    let file = &planner.take_content(file)?;
    let change = planner.change_to(planner.propose(file), source)?;
    Ok((planner, change))
}

fn plan(preview: &Preview) -> String {
    if preview.phases.is_empty() { String::new() } else { format!("{preview}\n") }
}

fn dry_run(preview: &Preview) -> Outcome {
    if preview.phases.is_empty() {
        say_unchanged(preview.from);
    }
    output::data(plan(preview))?;
    Ok(ExitCode::SUCCESS)
}

fn say_unchanged(generation: u64) {
    output::note(format_args!("Nothing differs from generation {generation}."));
}

/// Rolls the change out, or says that there is none.
pub fn conclude(
    planner: ChangePlanner,
    change: Change,
    command: &str,
    flags: &RolloutFlags,
    consent: &Consent,
) -> Outcome {
    change.confirm(consent)?;
    let generation = planner.basis.generation;
    if !planner.roll_out(change, command, flags)? {
        say_unchanged(generation);
        if !session::next_status(&mut session::watch()?)?.awaits_cni {
            session::ask(&Request::Addons { retry: true }, flags.timeout, false)?;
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
        let secrecy = if self.show_secrets { Secrecy::Show } else { Secrecy::Hide };
        let (_, Change { preview, .. }) = self.file.change(secrecy)?;
        if preview.phases.is_empty() {
            say_unchanged(preview.from);
        }
        self.listing.print_one(&preview, plan)
    }
}

impl Apply {
    pub fn run(self) -> Outcome {
        let (planner, change) = self.file.change(Secrecy::Hide)?;
        if self.dry_run {
            return dry_run(&change.preview);
        }
        conclude(planner, change, &command_for("apply", &self.file.config), &self.flags, &self.consent)
    }
}

impl Upgrade {
    pub fn run(self) -> Outcome {
        let sources = self.sources()?;
        let planner = ChangePlanner::open()?;
        let change = self.change(&planner, sources)?;
        if self.dry_run {
            return dry_run(&change.preview);
        }
        conclude(planner, change, "upgrade", &self.flags, &self.consent)
    }

    /// Only bundles can be several.
    fn sources(&self) -> Result<Vec<Source>, Failure> {
        if self.bundle.len() > 1 && self.bundle_sha256.is_some() {
            let failure = Failure::bad_input("--bundle-sha256 is for one bundle, and there are several");
            return Err(failure.hint("give each as URL#sha256=HEX, or as file:///PATH#sha256=HEX"));
        }
        let mut sources = Vec::from_iter(self.source.map(Source::from));
        for bundle in &self.bundle {
            sources.push(evenkeel_assets::bundle_source(bundle, self.bundle_sha256).map_err(Failure::bad_input)?);
        }
        Ok(sources)
    }

    fn change(&self, planner: &ChangePlanner, sources: Vec<Source>) -> Result<Change, Failure> {
        if let Some(why) = self.kubernetes.and_then(|wanted| planner.basis.refuse_version(wanted.lowest())) {
            return Err(refused(why));
        }
        let now = &planner.basis.spec;
        let mut proposed =
            ProposedGeneration { config: now.config.clone(), origins: now.origins.clone(), given: Default::default() };
        let (source, other_bundles) = planner.open_bundles(&proposed, sources)?;
        let keeps_binaries = self.kubernetes.is_none() && source.is_none();
        let (request, mut assets) = match &now.assets {
            Some(assets) if keeps_binaries => (now.request.clone(), assets.clone()),
            _ => {
                let mut request = self.request(planner, source)?;
                let assets = planner.fetch(&proposed, &request, None)?;
                // A config that names its version must keep naming the one that runs.
                let named = &mut proposed.config.cluster.kubernetes.version;
                *named = named.map(|named| named.follow(assets.kubernetes));
                request.kubernetes = request.kubernetes.or(*named);
                (request, assets)
            }
        };
        if let Some(binary) = &self.evenkeel {
            assets = assets.with_agent(Some(&planner.admit_agent(binary)?));
        }
        let steps = planner.steps_to(&proposed, &request, &assets, other_bundles)?;
        planner.plan_change(proposed, request, assets, steps)
    }

    /// With no new source, the binaries other than Kubernetes stay as long as they suit it.
    fn request(&self, planner: &ChangePlanner, source: Option<Source>) -> Result<AssetRequest, Failure> {
        let now = &planner.basis.spec;
        let keeps_others = source.is_none();
        let mut request = request(&now.config, source.unwrap_or_else(|| now.request.source.clone()));
        if keeps_others && let Some(running) = &now.assets {
            request = request.keeping(&now.request, running);
        }
        let is_bundle = matches!(request.source, Source::Bundle { .. });
        let present = if is_bundle { None } else { now.assets.as_ref().map(|assets| assets.kubernetes) };
        request.kubernetes = present.map(VersionSpec::from);
        if let Some(wanted) = self.kubernetes {
            let version = evenkeel_assets::resolve_kubernetes(&planner.store(), &request, wanted, &Progress::new());
            request.kubernetes = Some(version.map_err(|error| assets::failure(&error, &now.origins))?.into());
        }
        if let Some(running) = &now.assets {
            steps::drop_outdated_releases(&mut request, running);
        }
        Ok(request)
    }
}
