//! Removes what no generation needs any more.

use std::{collections::BTreeSet, fs, path::PathBuf};

use evenkeel_api::assets::AssetSet;
use evenkeel_config::Sha256;
use evenkeel_host::files;

use crate::{
    error::{Cannot, Error, Result},
    index::Index,
    job::{Job, Pace, Unobserved},
    store::Store,
};

impl Store {
    /// Removes the binaries with these digests, and every built image's archive but `archives`.
    pub fn collect(&self, unused: &BTreeSet<Sha256>, archives: &[PathBuf]) -> Result<(), Error> {
        // A fetch that has found a binary in place must not lose it before it ends.
        let _no_fetch = self.intake(&Job::new(&Unobserved, Pace::default()))?;
        let directory = |digest: &Sha256| self.root().join("sha256").join(digest.to_string());
        let built = Index::read(self)?.images.into_values().map(|content| content.sha256);
        let outdated = built.filter(|digest| !archives.iter().any(|kept| kept.starts_with(directory(digest))));
        let gone: BTreeSet<_> = outdated.chain(unused.iter().copied()).collect();
        for path in gone.iter().map(directory) {
            files::absent_as_none(fs::remove_dir_all(&path)).cannot("remove", &path)?;
        }
        let is_complete = |set: &AssetSet| set.files().all(|(_, asset)| !gone.contains(&asset.sha256));
        Index::update(self, |index| {
            index.sets.retain(|known| is_complete(&known.set));
            index.bundles.retain(|_, known| is_complete(&known.set));
            index.parts.retain(|_, files| files.values().all(|asset| !gone.contains(&asset.sha256)));
            index.images.retain(|_, content| !gone.contains(&content.sha256));
        })
    }
}
