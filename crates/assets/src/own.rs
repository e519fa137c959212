//! evenkeel's own program as an asset, so that it reaches the nodes like any other.

use std::{fs::File, path::Path};

use evenkeel_plan::assets::{Arch, Asset, Program};

use crate::{
    error::{Error, Result},
    job::{Job, Observer, Pace},
    store::Store,
    version::{self, NO_VERSION},
};

/// Copies the program into the store, and proves that it runs.
pub fn add_agent(store: &Store, program: &Path, observer: &dyn Observer) -> Result<Asset, Error> {
    let (job, name) = (Job::new(observer, Pace::default()), Program::Evenkeel.name());
    let unreadable = |error| Error::lasting(format!("cannot read {}: {error}", program.display()));
    let intake = store.intake(&job)?;
    let staged = intake.stage(&job, File::open(program).map_err(unreadable)?, unreadable)?;
    let asset = intake.add_program(staged, name, NO_VERSION)?;
    version::confirm(&job, &intake, name, &asset, Arch::HOST)
}
