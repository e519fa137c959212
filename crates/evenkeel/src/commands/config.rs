//! `evenkeel config`, and the reading of a config file for every command that takes one.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Subcommand;
use evenkeel_agent::{node::stored, stored_config};
use evenkeel_api::node_state::{NodeState, generations::Generation};
use evenkeel_config::{Config, Loaded, Origins, Problem};
use evenkeel_host::state;
use evenkeel_plan::components::render::{self, Rendered};

use super::change::ChangePlanner;
use crate::{
    content,
    failure::{Failure, Outcome},
    listing::Listing,
    output, site_files,
};

/// A config and the files that it names are stored in etcd, whose requests are limited to 1.5 MiB.
const MAX_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Print a commented config file to start from
    Init,
    /// Print a config with its defaults filled in and its secrets hidden
    Show {
        #[command(flatten)]
        input: Input,
        /// Print the values of charts and `env`, and all other secrets
        #[arg(long)]
        show_secrets: bool,
    },
    /// Report every mistake in a config, and change nothing
    Validate(Input),
    /// Print the JSON Schema of a config file's documents
    Schema,
}

#[derive(clap::Args)]
struct Input {
    /// The config file, a site's directory, or - for standard input [default: this node's stored config, or else the defaults]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    listing: Listing,
}

impl Args {
    pub fn run(self) -> Outcome {
        match self.action {
            Action::Init => output::data(evenkeel_config::TEMPLATE)?,
            Action::Schema => output::data(format!("{:#}\n", evenkeel_config::schema()))?,
            Action::Show { input, show_secrets } => return input.show(show_secrets),
            Action::Validate(input) => return input.listing.judge(input.validate()),
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Input {
    fn show(&self, show_secrets: bool) -> Outcome {
        let (_, config) = self.load()?;
        let shown = if show_secrets { config.in_full() } else { config.show() };
        let shown = shown.map_err(anyhow::Error::from)?;
        self.listing.print(&evenkeel_config::manifest::documents(&shown).map_err(Failure::new)?, |_| shown.clone())
    }

    fn validate(&self) -> Result<String, Failure> {
        let (name, _) = self.load()?;
        // An earlier evenkeel may have accepted what this one does not.
        if self.config.is_none()
            && let Some(node) = stored::node(&state::locate()?)?
        {
            render_stored(&node, &node.generations.desired)?;
        }
        Ok(name + " is valid")
    }

    /// The config, and what to call it.
    fn load(&self) -> Result<(String, Config), Failure> {
        Ok(match &self.config {
            Some(path) => (name_of(path), read_config(path)?.0.config),
            None => match stored_config()? {
                Some(config) => ("this node's stored config".into(), config),
                None => ("the default config".into(), Config::default()),
            },
        })
    }
}

/// Reads and checks a config that is about to be used, and prints its warnings. `-` is standard input.
pub fn load_file(path: &Path) -> Result<Loaded, Failure> {
    with_stored_secrets(read_config(path)?.0)
}

/// As [`load_file`], for a change to the cluster, which knows better what the other nodes' hidden values are.
pub fn load_for_cluster(path: &Path) -> Result<Loaded, Failure> {
    with_secrets_of(read_config(path)?.0, || {
        let ChangePlanner { cluster, basis, .. } = ChangePlanner::open()?;
        Ok(basis.with_present_documents(cluster.node.generations.desired.config, &cluster.node.identity.name))
    })
}

fn with_stored_secrets(loaded: Loaded) -> Result<Loaded, Failure> {
    with_secrets_of(loaded, || Ok(stored_config()?.unwrap_or_default()))
}

fn with_secrets_of(mut loaded: Loaded, stored: impl FnOnce() -> Result<Config, Failure>) -> Result<Loaded, Failure> {
    if loaded.config.has_placeholders() {
        let stored = stored()?;
        loaded.config =
            loaded.config.with_secrets_of(&stored).map_err(|problems| refusal(problems, &loaded.origins))?;
        loaded.move_large_content();
    }
    Ok(loaded)
}

/// As [`load_file`], for a host that takes the Cluster document from elsewhere. A site's own is left out.
pub fn load_nodes(path: &Path) -> Result<Loaded, Failure> {
    let (mut loaded, form) = read_config(path)?;
    if form == Form::Site {
        loaded.config.cluster = Default::default();
        loaded.has_cluster = false;
    }
    with_stored_secrets(loaded)
}

#[derive(PartialEq)]
enum Form {
    Plain,
    Site,
}

fn read_config(path: &Path) -> Result<(Loaded, Form), Failure> {
    let site = |files: &[evenkeel_site::File]| Ok((site_files::config_of(files)?, Form::Site));
    if site_files::is_site(path) {
        return site(&site_files::gather(&[path.into()])?);
    }
    let name = name_of(path);
    let bytes = if path == "-" { read_limited(io::stdin()) } else { File::open(path).and_then(read_limited) };
    let bytes = bytes.map_err(|error| {
        Failure::bad_input(format!("cannot read {name}: {error}"))
            .hint("give -c the name of a config file; `evenkeel config init` prints one")
    })?;
    if site_files::is_layered(&bytes) {
        let bytes = site_files::opened(&name, bytes)?;
        return site(&[evenkeel_site::File { name, bytes, is_found: false }]);
    }
    let directory = path.parent().unwrap_or(path);
    let read = |file: &str| read_named(&directory.join(file));
    let loaded =
        evenkeel_config::load_with_directories(&name, &bytes, &read, &|file| content::open(&directory.join(file)));
    Ok((try_rendering(loaded).map_err(|problems| Failure::bad_config(&problems))?, Form::Plain))
}

/// Prints the config's warnings, and renders every node of it in memory.
pub fn try_rendering(loaded: Result<Loaded, Vec<Problem>>) -> Result<Loaded, Vec<Problem>> {
    let loaded = loaded?;
    loaded.warnings.iter().for_each(output::warn);
    let problems: Vec<_> =
        render::try_render(&loaded.config).into_iter().map(|problem| problem.located(&loaded.origins)).collect();
    if problems.is_empty() { Ok(loaded) } else { Err(problems) }
}

/// Renders one of this node's generations in memory, or lists its mistakes.
pub fn render_stored(node: &NodeState, generation: &Generation) -> Result<Rendered, Failure> {
    render::preview(&generation.config, generation.document, &node.identity, node.role)
        .map_err(|problems| refusal(problems, &generation.origins))
}

/// A file that a config names.
pub fn read_named(path: &Path) -> io::Result<Vec<u8>> {
    File::open(path).and_then(read_limited)
}

pub fn refusal(problems: Vec<Problem>, origins: &Origins) -> Failure {
    Failure::bad_config(&problems.into_iter().map(|problem| problem.located(origins)).collect::<Vec<_>>())
}

fn name_of(path: &Path) -> String {
    if path == "-" { "stdin".into() } else { path.display().to_string() }
}

fn read_limited(input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than 1 MiB"));
    }
    Ok(bytes)
}
