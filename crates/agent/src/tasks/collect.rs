//! Removes the programs and built images that the node no longer needs.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use evenkeel_assets::Store;
use evenkeel_config::Sha256;
use tokio::task::spawn_blocking;
use tracing::info;

use crate::{
    fetch::BuiltIn,
    worker::{Fault, Report, Task},
};

/// Holds the store's folder.
pub struct Collect(pub PathBuf);

impl Task for Collect {
    /// The programs to remove, and the images to keep.
    type Input = (BTreeSet<Sha256>, BuiltIn);
    /// What it has removed.
    type Output = BTreeSet<Sha256>;
    const DOING: &'static str = "removing unused programs";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(
        &mut self,
        (unused, images): &Self::Input,
        _: &Report<'_, Self::Output>,
    ) -> Result<Self::Output, Fault> {
        let (store, digests, kept) =
            (Store::new(self.0.clone()), unused.clone(), images.all().map(|it| it.archive.clone()));
        spawn_blocking(move || store.collect(&digests, &kept)).await??;
        info!("removed {} unused programs", unused.len());
        Ok(unused.clone())
    }
}
