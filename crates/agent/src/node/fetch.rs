//! The assets stage, in a process of its own.
//!
//! As a child process it can have the environment of the shell that ran `up`, can be cancelled at any point, and frees
//! its memory when it exits. It reads a [`FetchRequest`] from stdin and writes [`Message`]s to stdout, as lines of
//! JSON.

use std::{io, path::PathBuf};

use anyhow::Result;
use evenkeel_api::assets::{AssetRequest, AssetSet};
use evenkeel_assets::{ClusterAccess, Event, Observer, Pace, Store, images};
use serde::{Deserialize, Serialize};

use crate::server::control::send;

#[derive(Serialize, Deserialize)]
pub struct FetchRequest {
    pub store: PathBuf,
    pub request: AssetRequest,
    pub expected: Option<AssetSet>,
    /// More binaries to get from the controllers.
    pub further: Vec<AssetSet>,
    /// If present, the `expected` binaries come from the controllers, whatever the request's source.
    pub cluster: Option<ClusterAccess>,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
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
    fn send(&self, message: &Message) {
        let _ = send(io::stdout().lock(), message);
    }
}

impl Observer for Parent {
    fn event(&self, event: Event) {
        let text = event.to_string();
        self.send(&if matches!(event, Event::Retrying { .. }) {
            Message::Retrying(text)
        } else {
            Message::Working(text)
        });
    }

    fn cancelled(&self) -> bool {
        false
    }
}

pub fn run() -> Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let request = serde_json::from_str(&line)?;
    // The agent keeps stdin open for as long as it lives and wants the result. Killing the process group also ends any
    // package manager.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = rustix::process::kill_process_group(rustix::process::getpid(), rustix::process::Signal::KILL);
    });
    if let Err(error) = fetch(request) {
        let hint = error.hint();
        let config_path = error.config_path();
        let passing = error.is_transient();
        Parent.send(&Message::Failed { message: error.to_string(), hint, config_path, passing });
    }
    Ok(())
}

fn fetch(
    FetchRequest { store, request, expected, further, cluster }: FetchRequest,
) -> Result<(), evenkeel_assets::Error> {
    let store = Store::new(store);
    if let Some(cluster) = &cluster {
        for set in expected.iter().chain(&further) {
            evenkeel_assets::obtain_from_cluster(&store, set, cluster, &Parent, Pace::default())?;
        }
    }
    let in_store = expected.clone().or_else(|| store.resolved(&request)).filter(|set| store.is_intact(set));
    let set = in_store.map_or_else(|| evenkeel_assets::obtain(&store, &request, expected.as_ref(), &Parent), Ok)?;
    Parent.send(&Message::Binaries(set.clone()));
    let built = images::built_in(&store, &set, "/proc/self/exe".as_ref())?;
    let image = |images::Image { name, archive }| Image { name, archive };
    Parent.send(&Message::Images(BuiltIn {
        pause: image(built.pause),
        helper: image(built.helper),
        coredns: image(built.coredns),
    }));
    Ok(())
}
