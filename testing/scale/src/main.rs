//! What `cargo xtask scale` runs as root: a real controller in one lab host, and a crowd of nodes in another.

mod agents;
mod api;
mod ground;
mod growth;
mod mesh;
mod overlay_host;
mod place;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{ground::Ground, place::Place};

#[derive(Parser)]
enum Role {
    Measure {
        binary: PathBuf,
        bundle: PathBuf,
        parts: Vec<Part>,
    },
    /// One node's overlay, in the caller's network
    OverlayHost {
        number: u16,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Overlay,
    Controller,
}

fn main() -> Result<()> {
    #[allow(deprecated, reason = "the agent's tasks must run on the provider that the agent uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    match Role::parse() {
        Role::OverlayHost { number } => overlay_host::run(Place::host(number)),
        Role::Measure { binary, bundle, parts } => {
            let parts = if parts.is_empty() { Part::value_variants() } else { &parts };
            parts.iter().try_for_each(|part| {
                let ground = Ground::create(&binary, &bundle)?;
                match part {
                    Part::Overlay => mesh::measure(&ground),
                    Part::Controller => growth::measure(&ground),
                }
            })
        }
    }
}

fn print(figure: &str, value: f64, unit: &str) {
    println!("  {figure:64}{value:10.2} {unit}");
}
