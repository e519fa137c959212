//! Checks containerd's blobs and unpacked layers, of which it never doubts one that it has listed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use evenkeel_host::{
    containerd::{
        layers,
        store::{self, Store, StoreStamp},
    },
    files,
    process::priority,
    set_aside,
};
use evenkeel_plan::node::{
    repairs::Repair,
    runtime_files::{
        images::{Images, Layer, is_id},
        layers::{LayerStep, Summary, next_step},
        store::Metadata,
    },
};
use tokio::{sync::Mutex, task::spawn_blocking};
use tracing::debug;

use super::{
    importing::{Runtime, decompressed},
    salvaged,
};
use crate::{
    node::repairs,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct ImageFiles {
    store: Store,
    /// A check holds the lock, and goes on when its run is dropped.
    checked: Arc<Mutex<Checked>>,
}

/// What has been checked since one containerd started.
#[derive(Default)]
struct Checked {
    pid: u32,
    stamp: Option<StoreStamp>,
    images: Images,
    /// The keys of the layers at the last check.
    layers: Option<BTreeSet<String>>,
    /// Those of which nothing could be told.
    waiting: BTreeSet<String>,
    /// Those that could not be restored.
    failed: BTreeSet<String>,
}

impl ImageFiles {
    pub fn new(store: Store) -> Self {
        Self { store, checked: Arc::default() }
    }
}

impl Reconciler for ImageFiles {
    type Input = Runtime;
    type Output = ();
    const DOING: &'static str = "checking the images' files";
    const EVERY: Duration = Duration::from_secs(5);

    async fn run(&mut self, runtime: &Runtime, _: &Report<'_, ()>) -> Result<(), Fault> {
        let mut checked = self.checked.clone().lock_owned().await;
        let (store, runtime) = (self.store.clone(), runtime.clone());
        Ok(spawn_blocking(move || check(&store, &runtime, &mut checked)).await??)
    }
}

fn check(store: &Store, runtime: &Runtime, checked: &mut Checked) -> Result<()> {
    if checked.pid != runtime.pid {
        salvaged::import_all(store, runtime)?;
        *checked = Checked { pid: runtime.pid, ..Checked::default() };
    }
    let stamp = Some(store.stamp());
    if stamp == checked.stamp {
        return Ok(());
    }
    // containerd is busy just after it has started, and the kubelet waits for the first check.
    let observed = (0..5).find_map(|_| store.observe().transpose()).transpose()?;
    let observed = observed.filter(|observed| observed.damage().is_none() && observed.awaited_disk().is_none());
    let Some(observed) = observed else { return Ok(()) };
    let metadata = observed.metadata.unwrap_or_default();
    let unpacked = observed.snapshots.filter(|_| !observed.snapshotter_is_elsewhere).unwrap_or_default().layers;
    let has_dropped = drop_damaged_blobs(store, runtime, &metadata)?;
    // It can read many gigabytes, perhaps from etcd's disk.
    let outcome = priority::with_idle_io(|| check_layers(store, &metadata.images, &unpacked, checked));
    // The very same images may be back by the next check, with the blobs that the waiting layers need.
    checked.images = if has_dropped { Images::new() } else { metadata.images };
    checked.layers = Some(unpacked.into_keys().collect());
    checked.stamp = stamp.filter(|_| outcome.is_ok());
    outcome
}

/// While a blob is listed, no pull or import writes it again. Returns whether any was damaged.
fn drop_damaged_blobs(store: &Store, runtime: &Runtime, metadata: &Metadata) -> Result<bool> {
    let blobs = store.blobs();
    let damaged_in = |metadata: &Metadata| {
        let has_other_size = |digest: &str, size: u64| {
            let found = blobs.path(digest).map(|path| files::absent_as_none(path.metadata()));
            matches!(found, Some(Ok(found)) if found.as_ref().is_none_or(|found| found.len() != size))
        };
        let damaged = metadata.blobs.iter().filter(|(digest, size)| has_other_size(digest, **size));
        BTreeSet::from_iter(damaged.map(|(digest, _)| digest.clone()))
    };
    let damaged = damaged_in(metadata);
    if damaged.is_empty() {
        return Ok(false);
    }
    // containerd may have collected them since they were listed.
    let Some(metadata) = store.observe()?.and_then(|observed| observed.metadata) else { return Ok(false) };
    let damaged = &damaged & &damaged_in(&metadata);
    let Some(first) = damaged.first() else { return Ok(false) };
    ensure!(
        metadata.blobs.keys().any(|digest| blobs.file(digest).is_some()) || store.layer_summaries().exists(),
        "all of {} is gone; mount its disk, or delete {} to have the store rebuilt, which restarts the node's pods",
        store.content().display(),
        store.database().display()
    );

    let mut lost = metadata.images;
    let summaries: BTreeMap<String, Summary> = store::load(&store.layer_summaries()).unwrap_or_default();
    let has_summary = |layer: &Layer| summaries.keys().any(|key| layer.is_unpacked_as(key));
    let is_unchecked = |layer: &Layer| damaged.contains(&layer.blob) && !has_summary(layer);
    let mut unchecked = lost.clone();
    unchecked.retain(|name, image| !is_id(name) && blobs.contents(image).layers.iter().any(is_unchecked));
    lost.retain(|_, image| blobs.contents(image).must_be_dropped(&damaged, image.pinned, has_summary));
    unchecked.retain(|name, _| !lost.contains_key(name));
    let mut message =
        format!("containerd's content store had {} short or missing blobs, such as {first}", damaged.len());
    let names = Vec::from_iter(lost.keys().filter(|name| !is_id(name)).cloned());
    if !names.is_empty() {
        message += &format!("; dropped {}, to be pulled or imported again", names.join(", "));
    }
    if !unchecked.is_empty() {
        let names = Vec::from_iter(unchecked.into_keys()).join(", ");
        message += &format!("; the unpacked files of {names} cannot be checked, so import it again if its pods fail");
    }
    // containerd makes it only when it starts, and someone may have deleted the whole content store.
    let ingest = store.content().join("ingest");
    if !files::exists(&ingest)? {
        files::ensure_dir(&ingest, 0o755)?;
    }
    // containerd would take a file that is there for the blob, whatever it holds.
    for path in damaged.iter().filter_map(|digest| blobs.file(digest)) {
        set_aside::keep(&store.0, &path)?;
    }
    runtime.remove("images", lost.keys())?;
    runtime.remove("content", &damaged)?;
    repairs::report(Repair::Runtime, message);
    Ok(true)
}

fn check_layers(store: &Store, images: &Images, unpacked: &BTreeMap<String, u64>, checked: &mut Checked) -> Result<()> {
    let blobs = store.blobs();
    let before: BTreeMap<String, Summary> = store::load(&store.layer_summaries()).unwrap_or_default();
    let mut summaries = before.clone();
    summaries.retain(|key, _| unpacked.contains_key(key));
    let mut known_layers = None;
    let mut outcome = Ok(());
    'layers: for (key, id) in unpacked {
        let is_new = checked.layers.as_ref().is_some_and(|layers| !layers.contains(key));
        let may_have_blob_now = checked.waiting.contains(key) && *images != checked.images;
        let has_failed = checked.failed.remove(key);
        if checked.layers.is_some() && !is_new && !may_have_blob_now && !has_failed {
            continue;
        }
        let known = known_layers
            .get_or_insert_with(|| Vec::from_iter(images.values().flat_map(|image| blobs.contents(image).layers)));
        let is_source = |layer: &&Layer| layer.is_unpacked_as(key) && blobs.file(&layer.blob).is_some();
        let mut sources = Vec::from_iter(known.iter().filter(is_source));
        // With nothing to compare it with, a walk would tell nothing new.
        if sources.is_empty() && !is_new && (checked.waiting.contains(key) || !summaries.contains_key(key)) {
            checked.waiting.insert(key.clone());
            continue;
        }
        let directory = store.layer(*id);
        checked.waiting.remove(key);
        let mut found = layers::summary(&directory);
        let mut step = next_step(summaries.get(key).copied(), found, is_new, !sources.is_empty());
        let is_compared = step == LayerStep::Compare;
        while step == LayerStep::Compare {
            let is_restored = match sources.pop().map_or(Ok(false), |layer| restore(store, *id, layer)) {
                Ok(is_restored) => is_restored,
                // containerd has collected it meanwhile.
                Err(_) if !directory.exists() => continue 'layers,
                Err(error) => {
                    checked.failed.insert(key.clone());
                    outcome = Err(error.context(format!("cannot restore the layer in {}", directory.display())));
                    continue 'layers;
                }
            };
            found = layers::summary(&directory);
            step = next_step(summaries.get(key).copied(), found, is_restored, !sources.is_empty());
        }
        match step {
            LayerStep::Record => _ = summaries.insert(key.clone(), found),
            LayerStep::RebuildStore => {
                let reason = format!("files in {} are short, and their layer's blob is gone", directory.display());
                return store::save(&store.rebuild_marker(), &reason);
            }
            LayerStep::Wait | LayerStep::Compare => _ = checked.waiting.insert(key.clone()),
        }
        if is_compared {
            save_summaries(store, &summaries);
        }
    }
    if summaries != before {
        save_summaries(store, &summaries);
    }
    outcome
}

/// Without them, the next start only compares more layers.
fn save_summaries(store: &Store, summaries: &BTreeMap<String, Summary>) {
    if let Err(error) = store::save(&store.layer_summaries(), summaries) {
        debug!("{error:#}");
    }
}

/// Returns whether the unpacked layer is now known to be right, which takes a sound blob.
fn restore(store: &Store, id: u64, layer: &Layer) -> Result<bool> {
    let directory = store.layer(id);
    let Some(blob) = store.blobs().file(&layer.blob) else { return Ok(false) };
    let Some(differing) = layers::differing(&directory, decompressed(&blob)?, &layer.diff_id)? else {
        return Ok(false);
    };
    if differing.is_empty() {
        return Ok(true);
    }
    let restored = layers::restore(&directory, decompressed(&blob)?, &differing)?;
    if let Some(first) = restored.first() {
        let (count, directory) = (restored.len(), directory.display());
        let message = format!("restored {count} damaged files of the image layer in {directory}, such as {first:?}");
        repairs::report(Repair::Runtime, message);
    }
    Ok(true)
}
