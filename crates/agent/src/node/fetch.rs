//! The assets stage, in a process of its own.
//!
//! There it has the environment of the shell that `up` ran in, can be cancelled at any point, and takes its memory with
//! it when it ends. It reads an [`Order`] from stdin and writes [`News`] to stdout, as lines of JSON.

use std::{io, path::PathBuf};

use anyhow::Result;
use evenkeel_api::assets::{AssetRequest, AssetSet};
use evenkeel_assets::{ClusterAccess, Event, Observer, Pace, Store, images};
use serde::{Deserialize, Serialize};

use crate::server::control::send;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub store: PathBuf,
    pub request: AssetRequest,
    pub expected: Option<AssetSet>,
    /// More binaries to get from the controllers.
    #[serde(default)]
    pub further: Vec<AssetSet>,
    /// With it, what `expected` names comes from the controllers, whatever the request's source.
    pub cluster: Option<ClusterAccess>,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    Working(String),
    Retrying(String),
    #[serde(rename = "Programs")]
    Binaries(AssetSet),
    Images(BuiltIn),
    Failed {
        message: String,
        hint: Option<String>,
        config_path: Option<String>,
        passing: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BuiltIn {
    pub pause: Image,
    pub helper: Image,
    pub coredns: Image,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    pub archive: PathBuf,
}

impl BuiltIn {
    pub fn all(&self) -> [&Image; 3] {
        [&self.pause, &self.helper, &self.coredns]
    }
}

struct Parent;

impl Parent {
    fn tell(&self, news: &News) {
        let _ = send(io::stdout().lock(), news);
    }
}

impl Observer for Parent {
    fn event(&self, event: Event) {
        let text = event.to_string();
        self.tell(&if matches!(event, Event::Retrying { .. }) { News::Retrying(text) } else { News::Working(text) });
    }

    fn cancelled(&self) -> bool {
        false
    }
}

pub fn run() -> Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let order = serde_json::from_str(&line)?;
    // The agent keeps stdin open for as long as it lives and wants the result. The group holds any package manager.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = rustix::process::kill_process_group(rustix::process::getpid(), rustix::process::Signal::KILL);
    });
    if let Err(error) = fulfil(order) {
        let hint = error.hint();
        let config_path = error.config_path();
        let passing = error.is_passing();
        Parent.tell(&News::Failed { message: error.to_string(), hint, config_path, passing });
    }
    Ok(())
}

fn fulfil(Order { store, request, expected, further, cluster }: Order) -> Result<(), evenkeel_assets::Error> {
    let store = Store::new(store);
    if let Some(cluster) = &cluster {
        for set in expected.iter().chain(&further) {
            evenkeel_assets::obtain_from_cluster(&store, set, cluster, &Parent, Pace::default())?;
        }
    }
    let at_hand = expected.clone().or_else(|| store.resolved(&request)).filter(|set| store.is_intact(set));
    let set = at_hand.map_or_else(|| evenkeel_assets::obtain(&store, &request, expected.as_ref(), &Parent), Ok)?;
    Parent.tell(&News::Binaries(set.clone()));
    let built = images::built_in(&store, &set, "/proc/self/exe".as_ref())?;
    let image = |images::Image { name, archive }| Image { name, archive };
    Parent.tell(&News::Images(BuiltIn {
        pause: image(built.pause),
        helper: image(built.helper),
        coredns: image(built.coredns),
    }));
    Ok(())
}
