//! Copies the add-ons' stored content between the controllers, and removes what nothing names any more.
//!
//! A command has a majority fetch new content before it begins a rollout. The reconcilers bring it to the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::{
    Json, Router,
    extract::{Path, State},
    http::HeaderMap,
    response::Response,
    routing::{get, post},
};
use evenkeel_api::{
    diagnosis::Diagnosis,
    node_api::{CONTENT, Code},
    record::generations::{self, Spec},
};
use evenkeel_assets::Store;
use evenkeel_config::{LARGEST_CONTENT, Sha256};
use evenkeel_host::memory;
use evenkeel_plan::{addons::content::COLLECTED_AFTER, membership::admission::authorization};
use evenkeel_transport::{Caller, Refuse, send_file};
use tokio::task::spawn_blocking;
use tracing::info;

use super::content;
use crate::{
    clients::{Controllers, cluster_store::ClusterStore},
    runtime::reconciler::{Fault, Reconciler, Report},
    server::routes::{Answer, Authenticated, Body},
};

/// More than any content can take.
const LARGEST_FILE: u64 = 3 * LARGEST_CONTENT;

/// This controller's store, and the way to those of the others.
#[derive(Clone)]
pub struct Replicator {
    pub cluster_store: ClusterStore,
    pub controllers: Controllers,
}

impl Replicator {
    pub fn router(&self) -> Router {
        Router::new()
            .route(CONTENT, post(replicate))
            .route(&format!("{CONTENT}/{{sha256}}"), get(serve))
            .with_state(self.clone())
    }

    fn store(&self) -> Store {
        Store::new(self.cluster_store.layout().store())
    }

    async fn with_store<T: Send + 'static>(&self, work: impl FnOnce(Store) -> T + Send + 'static) -> Result<T> {
        let store = self.store();
        Ok(spawn_blocking(move || work(store)).await?)
    }

    async fn has(&self, digest: Sha256) -> Result<bool> {
        self.with_store(move |store| store.has_content(digest)).await
    }

    /// False if none of the controllers that answer has it.
    async fn fetch(&self, digest: Sha256) -> Result<bool> {
        let mut download = match self.controllers.get()?.download(&format!("{CONTENT}/{digest}"), 0).await {
            Err(error) if error.code() == Some(Code::NotFound) => return Ok(false),
            answer => answer?,
        };
        memory::map_large_blocks();
        let mut bytes = Vec::new();
        while let Some(chunk) = download.chunk().await? {
            bytes.extend_from_slice(&chunk);
            ensure!(bytes.len() as u64 <= LARGEST_FILE, "{} sends too much", download.distrust());
        }
        self.with_store(move |store| store.add_content(digest, &bytes)).await??;
        info!("fetched the add-on content {digest}");
        Ok(true)
    }

    /// A controller that is still joining passes too. A worker never does.
    async fn admit(&self, caller: Caller) -> Result<(), Refuse> {
        let request = Authenticated::begin(&self.cluster_store, caller.key).await?;
        Ok(authorization::is_controller(request.member()?)?)
    }
}

async fn serve(
    State(replicator): State<Replicator>,
    caller: Caller,
    Path(digest): Path<String>,
    headers: HeaderMap,
) -> Result<Response, Refuse> {
    replicator.admit(caller).await?;
    let digest: Sha256 = digest.parse().map_err(|why: String| Code::Invalid.because(why))?;
    if !replicator.has(digest).await? {
        return Err(Code::NotFound.because(format!("this controller lacks the content {digest}")).into());
    }
    send_file(&replicator.store().content_path(digest), &headers).await
}

/// It never answers "not found", which tells the caller that an older evenkeel lacks this route.
async fn replicate(State(replicator): State<Replicator>, caller: Caller, body: Body) -> Answer<()> {
    replicator.admit(caller).await?;
    for digest in body.read::<BTreeSet<Sha256>>()? {
        let is_here = replicator.with_store(move |store| store.renew_content(digest)).await?;
        if !is_here && !replicator.fetch(digest).await? {
            let refusal = Diagnosis::new(format!("no controller that answers has the content {digest}"));
            return Err(Refuse::new(Code::Failed, refusal));
        }
    }
    Ok(Json(()))
}

/// Keeps the content of the config that this controller runs. A controller has not joined until it has that.
pub struct RequiredContent {
    replicator: Replicator,
    /// Each file's change time when it was last found intact, so that it is not read again.
    verified: BTreeMap<Sha256, (i64, i64)>,
}

impl RequiredContent {
    pub fn new(replicator: Replicator) -> Self {
        Self { replicator, verified: BTreeMap::new() }
    }
}

impl Reconciler for RequiredContent {
    /// With the name of an add-on that has it.
    type Input = BTreeMap<Sha256, String>;
    type Output = ();
    const DOING: &'static str = "fetching the add-ons' content";
    const EVERY: Duration = Duration::from_secs(10);
    const RETRIES_WITHIN: Duration = Duration::from_secs(5);

    async fn run(&mut self, required: &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        self.verified.retain(|digest, _| required.contains_key(digest));
        for (&digest, name) in required {
            let found = self.replicator.with_store(move |store| fs::metadata(store.content_path(digest))).await?;
            let changed_at = found.ok().map(|found| (found.ctime(), found.ctime_nsec()));
            if let Some(changed_at) = changed_at
                && (self.verified.get(&digest) == Some(&changed_at) || self.replicator.has(digest).await?)
            {
                self.verified.insert(digest, changed_at);
                continue;
            }
            let fetched = self.replicator.fetch(digest).await;
            if !fetched.with_context(|| format!("cannot fetch the content of the add-on {name}"))? {
                let fix = "start the other controllers, or run `evenkeel up -c FILE` with the add-on's files";
                return Err(
                    anyhow::anyhow!("no controller that answers has the content of the add-on {name}; {fix}").into()
                );
            }
        }
        Ok(())
    }
}

/// Fetches the content of every generation that the cluster keeps, for `rollout undo`, and removes all other.
pub struct KeptContent {
    replicator: Replicator,
    /// The input for which nothing was named. The generations need no reading again while the store is unused too.
    nothing_kept_for: Option<KeptContentInput>,
}

impl KeptContent {
    pub fn new(replicator: Replicator) -> Self {
        Self { replicator, nothing_kept_for: None }
    }
}

#[derive(Clone, PartialEq)]
pub struct KeptContentInput {
    pub epoch: u32,
    /// The cluster's newest generation. Each new one may displace the oldest.
    pub newest: u64,
    pub of_node: BTreeSet<Sha256>,
}

impl Reconciler for KeptContent {
    type Input = KeptContentInput;
    type Output = ();
    const DOING: &'static str = "keeping the add-ons' earlier content";
    const EVERY: Duration = COLLECTED_AFTER;

    async fn run(&mut self, input: &KeptContentInput, _: &Report<'_, ()>) -> Result<(), Fault> {
        let replicator = &self.replicator;
        if self.nothing_kept_for.as_ref() == Some(input)
            && !replicator.with_store(|store| store.content_directory().exists()).await?
        {
            return Ok(());
        }
        let cluster_store = &replicator.cluster_store;
        let secrets = &cluster_store.store_context()?.secrets;
        let mut kept = content::of_good_releases(&cluster_store.etcd()?, secrets).await?;
        kept.extend(&input.of_node);
        let found = cluster_store.generations().await?;
        let epoch = cluster_store.head().await?.epoch;
        for number in generations::numbers(&found, epoch) {
            kept.extend(Spec::read(&found, &generations::key(epoch, number), secrets)?.config.cluster.stored_content());
        }
        drop(found);
        self.nothing_kept_for = kept.is_empty().then(|| input.clone());

        let spared = kept.clone();
        let removed = replicator.with_store(move |store| store.collect_content(&spared, COLLECTED_AFTER)).await??;
        if removed > 0 {
            info!("removed {removed} files of add-on content that no generation names");
        }
        for digest in kept {
            // What no controller has now is asked for again at the next run.
            if !replicator.has(digest).await? {
                replicator.fetch(digest).await?;
            }
        }
        Ok(())
    }
}
