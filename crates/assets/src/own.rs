//! evenkeel's own binary as an asset, so that it reaches the nodes like any other.

use std::{fs::File, path::Path};

use evenkeel_api::assets::{Arch, Asset, Binary};

use crate::{
    error::{Error, Result},
    job::{Job, Observer, Pace},
    store::Store,
    version::{self, NO_VERSION},
};

/// Copies the binary into the store, and proves that it runs.
pub fn add_agent(store: &Store, binary: &Path, observer: &dyn Observer) -> Result<Asset, Error> {
    let job = Job::new(observer, Pace::default());
    let name = Binary::Evenkeel.name();
    let unreadable = |error| Error::permanent(format!("cannot read {}: {error}", binary.display()));
    let intake = store.intake(&job)?;
    let staged = intake.stage(&job, File::open(binary).map_err(unreadable)?, unreadable)?;
    let asset = intake.add_binary(staged, name, NO_VERSION)?;
    version::confirm(&job, &intake, name, &asset, Arch::HOST)
}
