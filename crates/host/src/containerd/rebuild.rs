//! Empties containerd's store, and ends all that a new one would not know of. Each step can be repeated.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use evenkeel_api::layout::CONTAINERD_STATE;
use evenkeel_plan::{
    host::directories::SHIM_SOCKETS,
    node::reset::{
        is_containerd_entry,
        mounts::{Roots, to_detach},
        shim_socket_name,
    },
};

use super::{
    cni_files,
    salvage::Salvage,
    store::{self, Store, tasks_directory},
};
use crate::{facts::names_in, files, mounts, reset, set_aside, tree};

/// containerd must not run. Returns the copies of the databases.
pub fn rebuild(store: &Store, reason: &str) -> Result<Vec<PathBuf>> {
    let layout = &store.0;
    let keeps_snapshots = store.has_other_containers()? && files::exists(&store.snapshots())?;
    let snapshots = mounts::resolve(&store.snapshots());
    ensure!(
        !keeps_snapshots || mounts::list()?.iter().all(|mount| mount.point != snapshots),
        "{reason}, but {} is a mount with another client's containers; save what you need of them, and unmount it",
        snapshots.display()
    );
    // A read-only disk must not cost the pods that still run. A full one has room once the snapshots are gone.
    let mark = || store::save(&store.rebuild_marker(), &reason);
    mark().or_else(|error| if is_full(&error) { Ok(()) } else { Err(error) })?;
    end_pods(store)?;
    clear(&store.content().join("ingest"), |_| true)?;
    if keeps_snapshots {
        set_aside::keep(layout, &store.snapshots())?;
    }
    // Kubernetes gives each new container a new root file system, and the layers are unpacked again.
    clear(&store.snapshots(), |name| name != "lost+found")?;
    mark()?;

    Salvage::of(store).take_from(store)?;
    let mut copies = Vec::new();
    for database in [store.snapshot_database(), store.database()] {
        if files::exists(&database)? {
            copies.push(set_aside::keep(layout, &database)?);
        }
    }
    for note in [store.layer_summaries(), store.image_list(), store.other_containers(), store.rebuild_marker()] {
        files::remove_file(&note)?;
    }
    files::sync_parent(&store.rebuild_marker())?;
    Ok(copies)
}

fn is_full(error: &anyhow::Error) -> bool {
    error.root_cause().downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::StorageFull)
}

/// The kubelet's directory, and with it every volume, stays as it is.
fn end_pods(store: &Store) -> Result<()> {
    let layouts = std::slice::from_ref(&store.0);
    let sandboxes = store.sandboxes();
    // First, because the plugins of some networks need a pod of their own for it.
    cni_files::detach(&sandboxes);
    reset::end_pods(layouts)?;
    reset::remove_network_namespaces(layouts)?;
    cni_files::forget(&sandboxes)?;

    let roots = Roots {
        containerd_state: mounts::resolve(Path::new(CONTAINERD_STATE)),
        containerd_roots: vec![mounts::resolve(&store.0.containerd_root())],
        ..Roots::default()
    };
    let table = mounts::list()?;
    for (mount, _) in to_detach(&table, &roots) {
        let has_children =
            table.iter().any(|other| other.point != mount.point && other.point.starts_with(&mount.point));
        mounts::detach(&mount.point, has_children)?;
    }
    let tasks = tasks_directory();
    for namespace in names_in(&tasks) {
        for id in names_in(&tasks.join(&namespace)) {
            files::remove_file(&Path::new(SHIM_SOCKETS).join(shim_socket_name(&namespace, &id)))?;
        }
    }
    clear(Path::new(CONTAINERD_STATE), |name| is_containerd_entry(name) || name == "runc")
}

fn clear(directory: &Path, should_remove: impl Fn(&str) -> bool) -> Result<()> {
    let mounts = tree::clear(directory, should_remove)?;
    ensure!(mounts.is_empty(), "{} is still mounted", mounts[0].display());
    Ok(())
}
