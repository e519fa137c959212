//! Keeps the built-in images in containerd, as no registry can bring them back.

mod archives;
mod importing;
mod salvaged;
mod verification;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use evenkeel_api::status::Progress;
use evenkeel_host::files;
use evenkeel_plan::{node::stages::Imports, storage::HELPER_IMAGE};
use tokio::task::spawn_blocking;

use self::importing::{import, is_present, sync_store, tag_helper};
pub use self::{archives::Archives, importing::Runtime, verification::ImageFiles};
use super::fetch::{BuiltIn, Image};
use crate::{
    clients::{
        RequestContext, SharedClients,
        cri::{ImageSpec, RemoveImageRequest, image_service_client::ImageServiceClient},
    },
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// In containerd's root: the names of built-in images whose files may not be on the disk yet.
const UNSYNCED: &str = "evenkeel-unsynced";

pub struct OwnImages {
    pub clients: SharedClients,
    pub containerd_root: PathBuf,
    /// The helper image that has been tagged with the name that volume pods use.
    pub tagged: Option<String>,
}

impl Reconciler for OwnImages {
    type Input = (Runtime, BuiltIn);
    type Output = Imports;
    const DOING: &'static str = "importing the built-in images";
    const EVERY: Duration = Duration::from_secs(5);

    /// containerd does not sync what it unpacks, so a power cut can leave an image that is listed but has empty files.
    /// An import is therefore recorded in a marker file until it is on the disk, and repeated if the marker is still
    /// there.
    async fn run(&mut self, (runtime, images): &Self::Input, report: &Report<'_, Imports>) -> Result<Imports, Fault> {
        let marker = self.marker();
        let unsynced = spawn_blocking(move || fs::read_to_string(marker)).await?.unwrap_or_default();
        for name in unsynced.lines() {
            let request = RemoveImageRequest { image: Some(ImageSpec { image: name.into() }) };
            ImageServiceClient::new(self.clients.get()?.cri.clone())
                .remove_image(request)
                .await
                .failed_to("remove an image")?;
        }
        self.import_durably(runtime, &self.missing(&[&images.pause, &images.helper]).await?).await?;
        let rest = self.missing(&[&images.coredns]).await?;
        if !rest.is_empty() {
            report(Progress::Done(Imports::ForTheProbe));
            self.import_durably(runtime, &rest).await?;
        }
        if self.tagged.as_ref() != Some(&images.helper.name) || !is_present(&self.clients, HELPER_IMAGE).await? {
            report(Progress::Done(Imports::All));
            let runtime = runtime.clone();
            let helper = images.helper.name.clone();
            spawn_blocking(move || tag_helper(&runtime, &helper)).await??;
            self.tagged = Some(images.helper.name.clone());
        }
        Ok(Imports::All)
    }
}

impl OwnImages {
    fn marker(&self) -> PathBuf {
        self.containerd_root.join(UNSYNCED)
    }

    async fn missing(&self, images: &[&Image]) -> Result<Vec<Image>> {
        let mut missing = Vec::new();
        for &image in images {
            if !is_present(&self.clients, &image.name).await? {
                missing.push(image.clone());
            }
        }
        Ok(missing)
    }

    async fn import_durably(&self, runtime: &Runtime, images: &[Image]) -> Result<()> {
        if !images.is_empty() {
            let marker = self.marker();
            let names = images.iter().map(|image| format!("{}\n", image.name)).collect::<String>();
            spawn_blocking(move || files::ensure_file(&marker, names.as_bytes(), 0o600)).await??;
            for Image { archive, name } in images {
                if let Err(error) = import(&self.clients, runtime, archive, Some(name)).await {
                    let archive = archive.clone();
                    spawn_blocking(move || remove_if_damaged(&archive)).await??;
                    return Err(error);
                }
            }
            let root = self.containerd_root.clone();
            spawn_blocking(move || sync_store(&root)).await??;
        }
        let marker = self.marker();
        let remove_marker = move || {
            if files::remove_file(&marker)? {
                files::sync_parent(&marker)?;
            }
            Ok(())
        };
        spawn_blocking(remove_marker).await?
    }
}

/// The assets reconciler rebuilds a missing archive. An intact one is kept, because a full disk would prevent that.
fn remove_if_damaged(archive: &Path) -> Result<()> {
    let digest = evenkeel_assets::sha256_of_file(archive)?.to_string();
    if !archive.parent().is_some_and(|directory| directory.ends_with(digest)) {
        files::remove_file(archive)?;
    }
    Ok(())
}
