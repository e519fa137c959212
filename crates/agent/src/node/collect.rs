//! Removes the binaries and built images that the node no longer needs.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use evenkeel_assets::Store;
use evenkeel_config::Sha256;
use tokio::task::spawn_blocking;
use tracing::info;

use super::fetch::BuiltIn;
use crate::runtime::reconciler::{Fault, Reconciler, Report};

/// Holds the store's directory.
pub struct Collect(pub PathBuf);

impl Reconciler for Collect {
    /// The binaries to remove, and the images to keep.
    type Input = (BTreeSet<Sha256>, BuiltIn);
    /// What it has removed.
    type Output = BTreeSet<Sha256>;
    const DOING: &'static str = "removing unused binaries";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(
        &mut self,
        (unused, images): &Self::Input,
        _: &Report<'_, Self::Output>,
    ) -> Result<Self::Output, Fault> {
        let store = Store::new(self.0.clone());
        let digests = unused.clone();
        let kept = images.all().map(|image| image.archive.clone());
        spawn_blocking(move || store.collect(&digests, &kept)).await??;
        info!("removed {} unused binaries", unused.len());
        Ok(unused.clone())
    }
}
