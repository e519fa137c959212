//! `evenkeel assets`: the binaries that a node runs.

mod progress;
mod work_directory;

use std::{
    fs::{self, File},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Subcommand, ValueEnum};
use evenkeel_api::{
    assets::{Arch, AssetRequest, Source},
    node_state::generations,
};
use evenkeel_assets::{Options, Store, bundle, obtain_with};
use evenkeel_config::{Config, Origins, SourceName, VersionSpec};
use evenkeel_host::files;

pub use self::progress::Progress;
use self::work_directory::WorkDirectory;
use crate::{
    failure::{Failure, Outcome},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Fetch and verify this host's binaries, so that `up` needs no download
    Fetch(super::fetch::Args),
    /// Pack every binary into one file, for hosts with no access to the internet
    Bundle(Bundle),
}

impl Args {
    pub fn run(self) -> Outcome {
        match self.action {
            Action::Fetch(args) => args.run(),
            Action::Bundle(args) => args.run(),
        }
    }
}

#[derive(clap::Args)]
struct Bundle {
    /// Where the binaries come from [default: the config's, or upstream]
    #[arg(long)]
    source: Option<SourceFlag>,
    /// The Kubernetes release, or a minor version for its newest patch [default: the config's, or the source's]
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<VersionSpec>,
    /// The architecture of the hosts that will use it [default: this machine's]
    #[arg(long)]
    arch: Option<ArchFlag>,
    /// Take the version, mirror, binaries, charts, tools and image archives from this config
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The bundle to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SourceFlag {
    /// Each project's official release, checked against a pinned digest or its published checksum
    Upstream,
    /// conda-forge's and apt's packages, unpacked and never installed
    Packages,
}

impl SourceFlag {
    /// The flag, or else what the config says, or else the default.
    pub fn choose(flag: Option<Self>, config: &Config) -> Self {
        flag.unwrap_or(match config.cluster.assets.source {
            Some(SourceName::Packages) => Self::Packages,
            Some(SourceName::Upstream) | None => Self::Upstream,
        })
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
}

impl From<SourceFlag> for Source {
    fn from(flag: SourceFlag) -> Self {
        match flag {
            SourceFlag::Upstream => Self::Upstream,
            SourceFlag::Packages => Self::Packages,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum ArchFlag {
    Amd64,
    Arm64,
}

impl Bundle {
    fn run(self) -> Outcome {
        let loaded = self.config.as_deref().map(super::config::load_file).transpose()?;
        let (config, origins) = loaded.map(|loaded| (loaded.config, loaded.origins)).unwrap_or_default();
        let arch = match self.arch {
            Some(ArchFlag::Amd64) => Arch::Amd64,
            Some(ArchFlag::Arm64) => Arch::Arm64,
            None => Arch::HOST,
        };
        let request = self.request(&config);
        self.check(&request, arch, &origins)?;
        let work = WorkDirectory::open(&self.output)?;
        let store = Store::new(work.path.clone());
        let progress = Progress::new();
        let made = obtain_with(&store, &request, None, &progress, Options { arch, ..Options::default() })
            .and_then(|set| evenkeel_assets::with_charts(&store, set, &config.cluster, &progress))
            .and_then(|set| Ok((bundle::write(&store, &set, &self.output, &progress)?, set)));
        drop((progress, work));
        let (sha256, set) = made.map_err(|error| failure(&error, &origins))?;
        let path = self.output.display();
        output::note(format_args!("Bundled Kubernetes {} for {}.", set.kubernetes, arch.name()));
        output::note(format_args!("Copy it to a host and run: evenkeel up --bundle {path}"));
        output::data(format!("{sha256}  {path}\n"))?;
        Ok(ExitCode::SUCCESS)
    }

    fn request(&self, config: &Config) -> AssetRequest {
        let request = generations::request(config, SourceFlag::choose(self.source, config).into());
        AssetRequest { kubernetes: self.kubernetes.or(request.kubernetes), ..request }
    }

    /// Refuses what would otherwise fail only after the downloads.
    fn check(&self, request: &AssetRequest, arch: Arch, origins: &Origins) -> Result<(), Failure> {
        let mut problems = evenkeel_assets::check_request_for(request, arch);
        for problem in &mut problems {
            match problem.path.as_str() {
                "kubernetes.version" if self.kubernetes.is_some() => problem.path = "--kubernetes".into(),
                "assets.source" if self.source.is_some() => problem.path = "--source".into(),
                _ => *problem = problem.clone().located(origins),
            }
        }
        if !problems.is_empty() {
            return Err(Failure::bad_input("cannot make this bundle").details(problems.iter().map(ToString::to_string)));
        }
        let unwritable = |why: String| {
            Failure::bad_input(format!("cannot write {}: {why}", self.output.display()))
                .hint("give --output a file in a directory that you can write to")
        };
        if fs::metadata(&self.output).is_ok_and(|found| !found.is_file())
            || self.output.to_string_lossy().ends_with('/')
        {
            return Err(unwritable("it is not a regular file".into()));
        }
        let probe = files::temporary_beside(&self.output);
        let _ = fs::remove_file(&probe);
        File::create_new(&probe).and_then(|_| fs::remove_file(&probe)).map_err(|error| unwritable(error.to_string()))
    }
}

/// Turns an error of a fetch into a failure, with the config line that led to it.
pub fn failure(error: &evenkeel_assets::Error, origins: &Origins) -> Failure {
    let line = error.config_path().and_then(|path| Some(format!("see {}, {path}", origins.nearest(&path)?)));
    let mut failure = Failure::new(error.to_string()).details(line);
    if error.is_no_such_release() {
        failure = failure.into_bad_input();
    }
    match error.hint() {
        Some(hint) => failure.hint(hint),
        None => failure,
    }
}
