//! `evenkeel site`: from a site's documents to a cluster.

mod build;
mod dashboard;
mod deploy;
mod enter;
mod generate;
mod on_host;
mod protocol;
mod remote;
mod serve;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use evenkeel_api::assets::Source;
use evenkeel_config::{Loaded, Sha256};
use evenkeel_plan::site::{self, Binaries, Host, Payload};
use evenkeel_site::{Detail, Missing, Site};

pub use self::generate::Generate;
use super::{config::refusal, fetch::SourceFlags};
use crate::{
    failure::{Failure, Outcome},
    listing::Listing,
    output, site_files,
};

const THIS_BINARY: &str = "/proc/self/exe";

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print the site's documents, layered and substituted
    Render {
        #[command(flatten)]
        site: Unfinished,
        #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
        output: Rendering,
        /// Show the file and line that each value came from
        #[arg(long)]
        explain: bool,
        /// Print secret values too
        #[arg(long)]
        show_secrets: bool,
    },
    /// Report every mistake in the site, and change nothing
    Validate {
        #[command(flatten)]
        site: Unfinished,
        #[command(flatten)]
        listing: Listing,
    },
    /// Write one file for each node, which makes its host create or join the cluster
    Build(build::Args),
    /// Make the site's hosts the cluster that it describes, over SSH
    Deploy(deploy::Args),
    /// What a built file runs
    #[command(hide = true)]
    Enter(enter::Args),
    /// What `site deploy` runs on each host
    #[command(hide = true)]
    Serve(on_host::Scratch),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Rendering {
    #[value(alias = "text")]
    Yaml,
    Json,
}

#[derive(clap::Args)]
pub struct Paths {
    /// The site's files and directories, in any order
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Unfinished {
    #[command(flatten)]
    site: Paths,
    /// Only warn of a substitution whose source is missing, as before the secrets are made
    #[arg(long)]
    allow_missing: bool,
}

impl Action {
    pub fn run(self) -> Outcome {
        match self {
            Self::Render { site, output, explain, show_secrets } => {
                render(&site.render()?, output, Detail { origins: explain, secrets: show_secrets })
            }
            Self::Validate { site, listing } => listing.judge(site.render().and_then(|site| validate(&site))),
            Self::Build(args) => args.run(),
            Self::Deploy(args) => args.run(),
            Self::Enter(args) => args.run(),
            Self::Serve(scratch) => serve::run(&scratch),
        }
    }
}

impl Unfinished {
    fn render(&self) -> Result<Site, Failure> {
        let missing = if self.allow_missing { Missing::Warn } else { Missing::Refuse };
        Ok(Site::render(&site_files::gather(&self.site.paths)?, missing))
    }
}

impl Paths {
    /// The config, and its hosts. The first of them bootstraps the cluster.
    fn load(&self) -> Result<(Loaded, Vec<Host>), Failure> {
        let loaded = site_files::config_of(&site_files::gather(&self.paths)?)?;
        if loaded.config.nodes.is_empty() {
            return Err(Failure::bad_input("the site has no Node document; nothing was changed")
                .hint("add one for each host, with its `name`, `address` and `role`"));
        }
        if loaded.config.has_placeholders() {
            return Err(Failure::bad_input("the site has a placeholder for a secret; nothing was changed")
                .hint("write the secret in its place, or substitute it from a document"));
        }
        hosts_of(&loaded).map(|hosts| (loaded, hosts))
    }
}

fn hosts_of(Loaded { config, origins, .. }: &Loaded) -> Result<Vec<Host>, Failure> {
    let hosts = site::hosts(config).map_err(|problem| refusal(vec![problem], origins))?;
    if let Some(warning) = site::implied_controller(config, &hosts) {
        output::warn(warning.located(origins));
    }
    Ok(hosts)
}

fn render(site: &Site, rendering: Rendering, detail: Detail) -> Outcome {
    site.warnings().iter().for_each(output::warn);
    if !site.problems().is_empty() {
        return Err(Failure::bad_config(site.problems()));
    }
    output::data(match rendering {
        Rendering::Yaml => site.to_yaml(detail),
        Rendering::Json => format!("{:#}\n", site.to_json(detail)),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn validate(site: &Site) -> Result<String, Failure> {
    let loaded = site_files::check(site)?;
    let hosts = if loaded.config.nodes.is_empty() { Vec::new() } else { hosts_of(&loaded)? };
    Ok(format!("The site is valid. Documents: {}. Nodes: {}.", site.count(), hosts.len()))
}

/// A local file that is sent to hosts.
struct Upload {
    path: PathBuf,
    payload: Payload,
}

impl Upload {
    fn of(path: &Path, wanted: Option<Sha256>) -> Result<Self, Failure> {
        let refuse =
            |why: String| Failure::bad_input(format!("cannot use {}: {why}; nothing was changed", path.display()));
        let size = match path.metadata().map_err(|error| refuse(error.to_string()))? {
            found if found.is_file() => found.len(),
            _ => return Err(refuse("it is not a file".into())),
        };
        let sha256 = evenkeel_assets::sha256_of_file(path).map_err(|error| refuse(error.to_string()))?;
        if wanted.is_some_and(|wanted| wanted != sha256) {
            return Err(refuse(format!("its digest is {sha256}, and not the one given")));
        }
        Ok(Self { path: path.into(), payload: Payload { sha256, size } })
    }

    fn binary(given: Option<&Path>) -> Result<Self, Failure> {
        Self::of(given.unwrap_or(THIS_BINARY.as_ref()), None)
    }

    fn copy_to(&self, out: &mut impl std::io::Write) -> std::io::Result<()> {
        let copied = std::io::copy(&mut std::io::Read::take(std::fs::File::open(&self.path)?, self.payload.size), out)?;
        let changed = || std::io::Error::other(format!("{} has changed meanwhile", self.path.display()));
        if copied == self.payload.size { out.flush() } else { Err(changed()) }
    }
}

/// Also returns the bundle, if it is a local file.
fn binaries(flags: &SourceFlags) -> Result<(Option<Binaries>, Option<Upload>), Failure> {
    Ok(match flags.source()? {
        Some(Source::Bundle { location, sha256 }) if location.starts_with('/') => {
            let bundle = Upload::of(location.as_ref(), sha256)?;
            (Some(Binaries::Brought(bundle.payload)), Some(bundle))
        }
        source => (source.map(Binaries::From), None),
    })
}
