//! Removes our pods' network namespaces, which are among those of other software.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use evenkeel_api::layout::Layout;
use evenkeel_plan::{
    host::containerd::NETWORK_NAMESPACES,
    node::reset::namespaces::{is_of_a_pod, named_in},
};

use crate::{
    containerd::store::{Store, tasks_directory},
    facts::names_in,
    files, mounts,
};

/// Call before containerd's files are deleted.
pub fn remove_network_namespaces(layouts: &[Layout]) -> Result<()> {
    let directory = Path::new(NETWORK_NAMESPACES);
    let all = names_in(directory);
    let names = Vec::from_iter(all.iter().map(String::as_str).filter(|name| is_of_a_pod(name)));
    if names.is_empty() {
        return Ok(());
    }
    // The database also knows the pods that do not run. The specs remain if its disk is gone.
    let tasks = tasks_directory().join("k8s.io");
    let specs = names_in(&tasks).into_iter().map(|id| tasks.join(id).join("config.json"));
    let databases = layouts.iter().map(|layout| Store(layout.clone()).database());
    let mut ours = BTreeSet::new();
    for record in specs.chain(databases) {
        // A failing disk is a reason to reset, and must not prevent one.
        ours.extend(named_in(&std::fs::read(record).unwrap_or_default(), &names)?);
    }
    for name in ours {
        mounts::detach(&directory.join(name), false)?;
        files::remove_file(&directory.join(name))?;
    }
    Ok(())
}
