//! `evenkeel assets fetch`: the first stage alone, and the flags that choose a source.

use std::{path::PathBuf, process::ExitCode};

use evenkeel_agent::node::stored;
use evenkeel_api::{
    assets::Source,
    layout::Layout,
    node_state::generations::{Generation, Proposal},
};
use evenkeel_assets::{Store, images};
use evenkeel_config::Sha256;
use evenkeel_host::{files, state};
use evenkeel_plan::rollout::generation;

use super::assets::{Progress, SourceFlag, failure};
use crate::{
    failure::{Failure, Outcome},
    output, session,
};

#[derive(clap::Args)]
pub struct SourceFlags {
    /// Where the binaries come from [default: the config's, the one used before, or upstream]
    #[arg(long, conflicts_with = "bundle")]
    source: Option<SourceFlag>,
    /// Take the binaries from a bundle
    #[arg(long, value_name = "FILE|URL")]
    bundle: Option<String>,
    /// The bundle's digest. A URL needs it, here or as URL#sha256=HEX
    #[arg(long, value_name = "HEX", requires = "bundle")]
    bundle_sha256: Option<Sha256>,
}

impl SourceFlags {
    pub fn source(&self) -> Result<Option<Source>, Failure> {
        Ok(match (&self.bundle, self.source) {
            (Some(bundle), _) => {
                Some(evenkeel_assets::bundle_source(bundle, self.bundle_sha256).map_err(Failure::bad_input)?)
            }
            (None, flag) => flag.map(Source::from),
        })
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// Take the version, mirror, binaries and state directory from this config
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    source: SourceFlags,
}

impl Args {
    pub fn run(self) -> Outcome {
        let source = self.source.source()?;
        let loaded = self.config.as_deref().map(super::config::load_file).transpose()?;
        session::require_root()?;
        let known = stored::node(&state::locate()?)?;
        let as_stored = known
            .as_ref()
            .map(|node| (node.generations.desired.config.clone(), node.generations.desired.origins.clone()));
        let (config, origins) = loaded.map(|loaded| (loaded.config, loaded.origins)).or(as_stored).unwrap_or_default();
        let layout = match &config.nodes[..] {
            [only] if known.is_none() => Layout::new(&only.paths),
            _ => state::locate()?,
        };
        let proposal = Proposal { config, document: None, origins, source };
        let Generation { request, assets, origins, .. } = match &known {
            Some(node) => generation::next_generation(node, proposal),
            None => Generation::first(proposal, None),
        };
        let problems = evenkeel_assets::check_request(&request);
        if !problems.is_empty() {
            return Err(super::config::refusal(problems, &origins));
        }

        files::ensure_dir(&layout.state, 0o711)?;
        let store = Store::new(layout.store());
        let progress = Progress::new();
        let set = evenkeel_assets::obtain(&store, &request, assets.as_ref(), &progress)
            .and_then(|set| images::built_in(&store, &set, "/proc/self/exe".as_ref()).map(|_| set))
            .map_err(|error| failure(&error, &origins))?;
        output::note(format_args!("Kubernetes {} is in place; `evenkeel up` needs no download.", set.kubernetes));
        Ok(ExitCode::SUCCESS)
    }
}
