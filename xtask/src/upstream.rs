//! Bundles of upstream's own releases, for the runs that reach the internet.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{cargo, shell::Run, supplies::BUNDLE_VARIABLE};

/// The bundle for the tests that begin on an older Kubernetes or on the released evenkeel, and name their versions.
const UPGRADE_TARGET_VARIABLE: &str = "EVENKEEL_TEST_UPGRADE_TARGET";

/// It is made each time, because a minor version stands for its newest patch. evenkeel keeps the downloads.
pub fn bundle(evenkeel: &Path, kubernetes: &str) -> Result<PathBuf> {
    let directory = cargo::target().join("tmp");
    fs::create_dir_all(&directory)?;
    let bundle = directory.join(format!("upstream-{kubernetes}.bundle"));
    let mut make = Command::new(evenkeel);
    make.args(["assets", "bundle", "--source", "upstream", "--kubernetes", kubernetes, "--output"])
        .arg(&bundle)
        .run()?;
    Ok(bundle)
}

/// Makes `bundle` the one under test. The usual one stays for the tests that are tied to its version.
pub fn put_under_test(bundle: PathBuf, environment: &mut Vec<(&'static str, PathBuf)>) {
    for (name, _) in environment.iter_mut().filter(|(name, _)| *name == BUNDLE_VARIABLE) {
        *name = UPGRADE_TARGET_VARIABLE;
    }
    environment.push((BUNDLE_VARIABLE, bundle));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_bundle_becomes_the_target_of_upgrades() {
        let mut environment = vec![(BUNDLE_VARIABLE, "usual".into()), ("OTHER", "other".into())];
        put_under_test("new".into(), &mut environment);
        let expected = [(UPGRADE_TARGET_VARIABLE, "usual"), ("OTHER", "other"), (BUNDLE_VARIABLE, "new")];
        assert_eq!(environment, expected.map(|(name, path)| (name, PathBuf::from(path))));
    }
}
