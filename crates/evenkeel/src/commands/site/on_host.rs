//! What evenkeel does on a host that a built file or `site deploy` has brought it to.

use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use evenkeel_agent::{node::stored, server::control::Request};
use evenkeel_api::{
    assets::Source,
    layout::{Layout, SYSTEM_PATH},
    membership::Role,
    node_state::generations::Proposal,
    status::Status,
};
use evenkeel_config::{Config, Loaded};
use evenkeel_host::{files, state};
use evenkeel_plan::site::{self, Binaries, Payload};

use super::THIS_BINARY;
use crate::{
    commands::{
        content,
        setup::{self, Prepared},
        up,
    },
    failure::Failure,
    output, session,
};

const COMMAND: &str = "/usr/local/bin/evenkeel";

#[derive(clap::Args)]
pub struct Scratch {
    /// The directory that was made for this binary alone
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
}

impl Scratch {
    /// Removes this binary at once: it runs on without its file, and leaves nothing behind however it ends.
    pub fn discard(&self) {
        if let Some(directory) = &self.scratch {
            let _ = fs::remove_file(directory.join("evenkeel")).and_then(|()| fs::remove_dir(directory));
        }
    }
}

/// Installs `evenkeel` for the operator, unless it is on the PATH already.
pub fn install_command() {
    let install = || {
        fs::create_dir_all(Path::new(COMMAND).with_file_name(""))?;
        files::replace(COMMAND.as_ref(), 0o755, |file| io::copy(&mut File::open(THIS_BINARY)?, file).map(drop))
    };
    if env::split_paths(SYSTEM_PATH).all(|directory| directory.join("evenkeel").symlink_metadata().is_err()) {
        install().unwrap_or_else(|error| output::warn(format_args!("{error:#}; the node works without it")));
    }
}

/// How a host enters its site's cluster.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    /// As the first controller, with the binaries that the operator has named.
    Bootstrap(Option<&'a Binaries>),
    Join,
}

/// Inspects a host that is no node yet, and changes nothing.
pub fn inspect(Loaded { config, origins, .. }: Loaded, role: Role, entry: Entry) -> Result<Prepared, Failure> {
    session::require_root()?;
    let (source, document) = match entry {
        Entry::Bootstrap(binaries) => {
            let source = binaries.map(|binaries| source_of(binaries, &Layout::new(&Default::default())));
            (source, site::first_document(&config))
        }
        Entry::Join => (Some(Source::Cluster), None),
    };
    setup::prepare(Proposal { config, origins, source, document }, None, role)
}

/// This node's directories, or those of the node that `own` makes of it.
pub fn layout_for(own: &Config) -> anyhow::Result<Layout> {
    let located = state::locate()?;
    match own.nodes.first() {
        Some(document) if !located.node_file().exists() => Ok(Layout::new(&document.paths)),
        _ => Ok(located),
    }
}

pub fn bundle_path(bundle: &Payload, layout: &Layout) -> PathBuf {
    layout.bundles().join(bundle.sha256.to_string())
}

pub fn source_of(binaries: &Binaries, layout: &Layout) -> Source {
    match binaries {
        Binaries::From(source) => source.clone(),
        Binaries::Brought(bundle) => {
            Source::Bundle { location: bundle_path(bundle, layout).display().to_string(), sha256: Some(bundle.sha256) }
        }
    }
}

/// Stores the bundle, from which the node also repairs its binaries, and removes those that the node no longer uses.
/// It consumes all of the bundle's bytes, even on a failure.
pub fn keep_bundle(input: impl Read, bundle: &Payload, layout: &Layout) -> anyhow::Result<()> {
    let path = bundle_path(bundle, layout);
    let mut input = input.take(bundle.size);
    let mut keep = || {
        if !layout.state.is_dir() {
            files::ensure_dir(&layout.state, 0o711)?;
        }
        files::ensure_dir(&layout.bundles(), 0o700)?;
        let node = stored::node(layout)?;
        let in_use = node.iter().flat_map(|node| node.generations.last_good.iter().chain([&node.generations.desired]));
        let in_use: Vec<_> = in_use.map(|generation| &generation.request.source).collect();
        for old in fs::read_dir(layout.bundles())?.flatten().map(|entry| entry.path()) {
            if !in_use
                .iter()
                .any(|source| matches!(source, Source::Bundle { location, .. } if old == Path::new(location)))
            {
                files::remove_file(&old)?;
            }
        }
        let mut is_intact = true;
        let written = files::replace(&path, 0o600, |file| {
            io::copy(&mut input, file)?;
            is_intact = evenkeel_assets::sha256_of_file(&files::temporary_beside(&path))? == bundle.sha256;
            if is_intact { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
        });
        ensure!(is_intact, "the bundle has arrived damaged or cut short");
        written
    };
    let kept = keep();
    io::copy(&mut input, &mut io::sink()).context("cannot read the bundle")?;
    kept
}

/// Bootstraps the cluster, or resumes that. It does not wait for the add-ons, which may need the other nodes.
pub fn bootstrap(site: Loaded, source: Option<Source>, timeout: Duration) -> Result<Status, Failure> {
    let document = site::first_document(&site.config);
    let node = up::store(Some(content::download_for_this_host(site)?), source, document, None)?;
    install_command();
    session::ask(&Request::Up(node.generations.desired.serial), timeout, true)
}
