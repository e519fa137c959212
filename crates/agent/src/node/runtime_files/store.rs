//! Checks containerd's databases before each start and after each change, and rebuilds a damaged store.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use evenkeel_api::status::Progress;
use evenkeel_host::{
    containerd::{
        rebuild::rebuild,
        store::{self, Store, StoreStamp},
    },
    files, set_aside,
};
use evenkeel_plan::node::{
    repairs::Repair,
    runtime_files::store::{is_futile, is_uuid},
};
use tokio::{sync::Mutex, task::spawn_blocking};
use tracing::{debug, warn};

use crate::{
    node::repairs,
    runtime::reconciler::{Fault, Reconciler, Report},
};

#[derive(Clone, PartialEq)]
pub struct Input {
    /// The store is rebuilt only while there is none.
    pub pid: Option<u32>,
    /// Makes each exit a new input.
    pub exits: u32,
    pub has_duplicate_names: bool,
}

#[derive(Clone, PartialEq)]
pub enum StoreState {
    Sound,
    /// containerd and the kubelet must stop.
    Damaged(String),
}

pub struct ContainerdStore {
    store: Store,
    /// What was last found sound. A rebuild holds the lock, and goes on when its run is dropped.
    checked: Arc<Mutex<Option<(Input, StoreStamp)>>>,
    /// Each rebuild, with its reason.
    rebuilds: Vec<(String, Instant)>,
}

impl ContainerdStore {
    pub fn new(store: Store) -> Self {
        Self { store, checked: Arc::default(), rebuilds: Vec::new() }
    }
}

impl Reconciler for ContainerdStore {
    type Input = Input;
    type Output = StoreState;
    const DOING: &'static str = "checking containerd's store";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, input: &Input, report: &Report<'_, StoreState>) -> Result<StoreState, Fault> {
        let mut checked = self.checked.clone().lock_owned().await;
        let (store, wanted) = (self.store.clone(), input.clone());
        let (damage, mut checked) = spawn_blocking(move || (check(&store, wanted, &mut checked), checked)).await?;
        let Some(reason) = damage? else { return Ok(StoreState::Sound) };
        if is_futile(&reason, self.rebuilds.iter().map(|(reason, at)| (reason.as_str(), at.elapsed()))) {
            return Err(anyhow!(
                "{reason}, again after two rebuilds of containerd's store within an hour; check its disk"
            )
            .into());
        }
        if input.pid.is_some() {
            return Ok(StoreState::Damaged(reason));
        }
        report(Progress::Done(StoreState::Damaged(reason.clone())));
        let (store, input) = (self.store.clone(), input.clone());
        let cause = reason.clone();
        let repair = move || {
            let copies = rebuild(&store, &reason)?;
            let copies = Vec::from_iter(copies.iter().map(|copy| format!("; set aside {}", copy.display()))).concat();
            let message =
                format!("rebuilt containerd's store, which restarts the node's pods, because {reason}{copies}");
            repairs::report(Repair::Runtime, message);
            *checked = Some((input, store.stamp()));
            anyhow::Ok(StoreState::Sound)
        };
        let state = spawn_blocking(repair).await??;
        self.rebuilds.push((cause, Instant::now()));
        Ok(state)
    }
}

/// Returns why the store must be rebuilt.
fn check(store: &Store, input: Input, checked: &mut Option<(Input, StoreStamp)>) -> Result<Option<String>> {
    let now = Some((input.clone(), store.stamp()));
    if *checked == now {
        return Ok(None);
    }
    if files::exists(&store.rebuild_marker())? {
        return Ok(Some(store::load(&store.rebuild_marker()).unwrap_or_else(|| "a rebuild was interrupted".into())));
    }
    // A file that cannot be read shows no damage. If containerd cannot read it either, it says so itself.
    let Ok(Some(observed)) = store.observe() else { return Ok(None) };
    if let Some(disk) = observed.awaited_disk() {
        let (disk, places) = (disk.display(), store.places());
        bail!("the disk at {disk} is missing; mount it, or remove it from /etc/fstab and delete {}", places.display());
    }
    if let Some(damage) = observed.damage() {
        return Ok(Some(damage));
    }
    let Some(metadata) = observed.metadata else { return Ok(None) };
    if input.has_duplicate_names {
        return Ok(Some("meta.db lists a pod or a container twice".into()));
    }
    // Neither of these may keep containerd from starting, as on a full disk.
    if let Err(error) = repair_uuid(store) {
        warn!("{error:#}");
    }
    let saved = store::save(&store.other_containers(), &metadata.has_other_containers);
    let saved = saved.and(store::save(&store.places(), &observed.places));
    match saved.and(store::save(&store.image_list(), &metadata.images)) {
        Ok(()) => *checked = now,
        Err(error) => debug!("{error:#}"),
    }
    Ok(None)
}

fn repair_uuid(store: &Store) -> Result<()> {
    let path = store.uuid();
    if files::read_if_present(&path)?.is_some_and(|content| !is_uuid(&content)) {
        let copy = set_aside::keep(&store.0, &path)?;
        repairs::report(Repair::Runtime, format!("{} was damaged; set aside {}", path.display(), copy.display()));
    }
    Ok(())
}
