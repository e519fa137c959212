//! Imports the images of a rebuilt store from its old blobs.

use anyhow::Result;
use evenkeel_host::containerd::{salvage::Salvage, store::Store};
use evenkeel_plan::node::{
    repairs::Repair,
    runtime_files::images::{Image, Images, is_fault_of_the_disk},
};
use tracing::info;

use super::importing::{Runtime, sync_store};
use crate::node::repairs;

pub fn import_all(store: &Store, runtime: &Runtime) -> Result<()> {
    let salvage = Salvage::of(store);
    if !salvage.exists() {
        return Ok(());
    }
    while let Some(image) = salvage.images().into_values().next() {
        // A name that has been pulled or imported since may stand for a newer image.
        let present = store.known_images()?;
        let mut named = salvage.images();
        named.retain(|name, other| {
            other.digest == image.digest && present.get(name).is_none_or(|present| present.digest == image.digest)
        });
        let is_back = named.is_empty() || import(runtime, &salvage, &image, &named)?;
        sync_store(&store.0.containerd_root())?;
        salvage.finish(&image, is_back)?;
    }
    if let Some(copy) = salvage.close(store)? {
        info!("the blobs that belong to no image are in {}", copy.display());
    }
    Ok(())
}

/// Returns whether the image is back. An error means that another try may bring it back.
fn import(runtime: &Runtime, salvage: &Salvage, image: &Image, named: &Images) -> Result<bool> {
    let names = Vec::from_iter(named.keys().cloned());
    let listed = names.join(", ");
    // The first try may have met a restart of containerd, or an import of the same layers.
    let attempt = || runtime.import(|input| salvage.write_archive(image, &names, input));
    match attempt().or_else(|_| attempt()) {
        Ok(_) => {
            named.iter().filter(|(_, image)| image.pinned).try_for_each(|(name, _)| runtime.pin(name))?;
            info!("imported {listed} from the old store");
            Ok(true)
        }
        Err(error) if is_fault_of_the_disk(&format!("{error:#}")) => {
            Err(error.context(format!("cannot import {listed} from the old store")))
        }
        Err(error) => {
            // ctr names an image before it unpacks it. This fails too if containerd was the cause.
            runtime.remove("images", &names)?;
            let message = format!("dropped {listed}, to be pulled or imported again: {error:#}");
            repairs::report(Repair::Runtime, message);
            Ok(false)
        }
    }
}
