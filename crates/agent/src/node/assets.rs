//! Keeps the binaries and the built-in images in the store.

use std::{collections::BTreeMap, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, anyhow};
use evenkeel_api::{
    assets::{AssetRequest, AssetSet},
    diagnosis::Diagnosis,
    status::Progress,
};
use evenkeel_assets::{ClusterAccess, Store};
use evenkeel_config::Origins;
use evenkeel_host::process::priority;
use evenkeel_plan::node::repairs::Repair;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
    sync::watch,
    task::spawn_blocking,
};
use tracing::info;

use super::{
    fetch::{BuiltIn, FetchRequest, Message},
    repairs,
};
use crate::{
    runtime::reconciler::{Fault, Reconciler, Report},
    server::control::send,
};

pub struct Assets {
    store: PathBuf,
    /// Not part of the input: this reconciler's own result updates it, and that must not restart the reconciler.
    known: watch::Receiver<Known>,
    last: Option<(AssetRequest, Fetched)>,
}

#[derive(Clone, Default)]
pub struct Known {
    pub resolved: Option<AssetSet>,
    pub origins: Origins,
    /// Present when the binaries come from the controllers.
    pub cluster: Option<ClusterAccess>,
}

#[derive(Clone, PartialEq)]
pub struct Input {
    pub request: AssetRequest,
    pub environment: BTreeMap<String, String>,
    /// The sets that the cluster has chosen: during an upgrade, one request can stand for several. The first is the
    /// result.
    pub chosen: Vec<AssetSet>,
}

#[derive(Clone, PartialEq)]
pub struct Fetched {
    pub set: AssetSet,
    /// The images are built a little later, and the control plane does not wait for them.
    pub images: Option<BuiltIn>,
}

impl Assets {
    pub fn new(store: PathBuf, known: watch::Receiver<Known>) -> Self {
        Self { store, known, last: None }
    }

    async fn still_intact(&self, Input { request, chosen, .. }: &Input) -> Option<Fetched> {
        let is_chosen = |set: &AssetSet| chosen.first().is_none_or(|first| first == set);
        let (_, fetched) =
            self.last.clone().filter(|(last_request, fetched)| last_request == request && is_chosen(&fetched.set))?;
        let further = chosen.get(1..).unwrap_or_default().to_vec();
        let store = Store::new(self.store.clone());
        let check = move || {
            let has_images = fetched.images.as_ref()?.all().iter().all(|image| store.has_archive(&image.archive));
            let intact = has_images && store.is_intact(&fetched.set);
            if !intact {
                repairs::report(
                    Repair::Asset,
                    "a file in the asset store is damaged or gone, and is fetched again".into(),
                );
            }
            (intact && further.iter().all(|set| store.is_intact(set))).then_some(fetched)
        };
        spawn_blocking(check).await.ok()?
    }
}

impl Reconciler for Assets {
    type Input = Input;
    type Output = Fetched;
    const DOING: &'static str = "fetching the binaries";
    const EVERY: Duration = Duration::from_secs(10);

    async fn run(&mut self, input: &Input, report: &Report<'_, Fetched>) -> Result<Fetched, Fault> {
        if let Some(fetched) = self.still_intact(input).await {
            return Ok(fetched);
        }
        self.last = None;
        report(Progress::Working(Self::DOING.into()));
        let known = self.known.borrow().clone();
        let mut fetch_request = Vec::new();
        send(
            &mut fetch_request,
            &FetchRequest {
                store: self.store.clone(),
                request: input.request.clone(),
                expected: input.chosen.first().cloned().or(known.resolved),
                further: input.chosen.get(1..).unwrap_or_default().to_vec(),
                cluster: known.cluster,
            },
        )?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("evenkeel").args(["agent", "--fetch"]).env_clear().envs(&input.environment).process_group(0);
        priority::drop_oom_protection(command.as_std_mut());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start the fetch")?;
        let mut stdin = child.stdin.take().context("the fetch has no stdin")?;
        let stdout = child.stdout.take().context("the fetch has no stdout")?;
        stdin.write_all(&fetch_request).await?;
        let mut lines = BufReader::new(stdout).lines();
        let mut binaries = None;
        while let Some(line) = lines.next_line().await? {
            match serde_json::from_str(&line)? {
                Message::Working(what) => report(Progress::Working(what)),
                Message::Retrying(why) => {
                    info!("{why}");
                    report(Progress::Retrying(why));
                }
                Message::Binaries(set) => {
                    binaries = Some(set.clone());
                    report(Progress::Done(Fetched { set, images: None }));
                }
                Message::Images(images) => {
                    self.last =
                        binaries.take().map(|set| (input.request.clone(), Fetched { set, images: Some(images) }))
                }
                Message::Failed { message, passing: true, .. } => return Err(anyhow!(message).into()),
                Message::Failed { message, hint, config_path, .. } => {
                    let line =
                        config_path.and_then(|path| Some(format!("see {}, {path}", known.origins.nearest(&path)?)));
                    return Err(Fault::Permanent(Diagnosis { message, details: Vec::from_iter(line), hint }));
                }
            }
        }
        let status = child.wait().await?;
        let (_, fetched) = self.last.clone().with_context(|| format!("the fetch ended early ({status})"))?;
        Ok(fetched)
    }
}
