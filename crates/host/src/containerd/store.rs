//! containerd's root directory: reading its databases while it runs, and our own notes there.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_api::layout::{CONTAINERD_STATE, Layout};
use evenkeel_plan::node::runtime_files::{
    bolt,
    images::{Contents, Image, Images, blob_name},
    store::{Metadata, ObservedStore, Places, Snapshots, moves_snapshotter, own_disks},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    attachments::{Stamp, stamp},
    facts::{leads_elsewhere, names_in},
    files, mounts, procfs,
};

/// containerd takes no larger manifest either.
const LARGEST_DOCUMENT: u64 = 4 << 20;

/// A directory of blobs, each named after its digest.
#[derive(Clone)]
pub struct Blobs(pub PathBuf);

impl Blobs {
    pub fn path(&self, digest: &str) -> Option<PathBuf> {
        Some(self.0.join(blob_name(digest)?))
    }

    /// Absent unless the blob is there.
    pub fn file(&self, digest: &str) -> Option<PathBuf> {
        self.path(digest).filter(|path| path.is_file())
    }

    pub fn contents(&self, image: &Image) -> Contents {
        let read = |digest: &str| {
            let mut bytes = Vec::new();
            File::open(self.path(digest)?).ok()?.take(LARGEST_DOCUMENT).read_to_end(&mut bytes).ok()?;
            serde_json::from_slice(&bytes).ok()
        };
        Contents::of(image, |digest| read(digest).unwrap_or_default())
    }
}

#[derive(Clone)]
pub struct Store(pub Layout);

/// Differs once containerd or anyone else has changed the store.
#[derive(PartialEq)]
pub struct StoreStamp([Stamp; 6]);

impl Store {
    pub fn database(&self) -> PathBuf {
        self.0.containerd_root().join("io.containerd.metadata.v1.bolt/meta.db")
    }

    pub fn snapshotter(&self) -> PathBuf {
        self.0.containerd_root().join("io.containerd.snapshotter.v1.overlayfs")
    }

    pub fn snapshot_database(&self) -> PathBuf {
        self.snapshotter().join("metadata.db")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.snapshotter().join("snapshots")
    }

    pub fn layer(&self, id: u64) -> PathBuf {
        self.snapshots().join(id.to_string()).join("fs")
    }

    pub fn content(&self) -> PathBuf {
        self.0.containerd_root().join("io.containerd.content.v1.content")
    }

    pub fn blobs(&self) -> Blobs {
        Blobs(self.content().join("blobs/sha256"))
    }

    pub fn uuid(&self) -> PathBuf {
        self.0.containerd_root().join("io.containerd.grpc.v1.introspection/uuid")
    }

    /// One of our own files. They are beside the blobs, which may be on a disk of their own.
    pub fn note(&self, name: &str) -> PathBuf {
        self.content().join("evenkeel").join(name)
    }

    /// The images' names, which only the database has otherwise.
    pub fn image_list(&self) -> PathBuf {
        self.note("images.json")
    }

    /// Holds the reason from when a rebuild is called for until it is complete.
    pub fn rebuild_marker(&self) -> PathBuf {
        self.note("rebuild.json")
    }

    /// Unlike the other notes, it must be there when the content store is not.
    pub fn places(&self) -> PathBuf {
        self.uuid().with_file_name("evenkeel-places.json")
    }

    /// Says whether another client has containers.
    pub fn other_containers(&self) -> PathBuf {
        self.note("other-containers.json")
    }

    pub fn layer_summaries(&self) -> PathBuf {
        self.note("layers.json")
    }

    /// The IDs of all sandboxes, and of the containers that run.
    pub fn sandboxes(&self) -> BTreeSet<String> {
        &names_in(&self.0.containerd_root().join("io.containerd.grpc.v1.cri/sandboxes")) | &running_tasks()
    }

    pub fn stamp(&self) -> StoreStamp {
        let paths = [
            self.database(),
            self.snapshot_database(),
            self.snapshots(),
            self.blobs().0,
            self.uuid(),
            self.rebuild_marker(),
        ];
        StoreStamp(paths.map(|path| stamp(&path)))
    }

    /// Absent if containerd wrote meanwhile, because what was read may then not belong together.
    pub fn observe(&self) -> Result<Option<ObservedStore>> {
        let transactions = || {
            let of = |path: PathBuf| read_database(&path, bolt::transaction);
            anyhow::Ok((of(self.database())?, of(self.snapshot_database())?))
        };
        let before = transactions()?;
        let snapshots = read_database(&self.snapshot_database(), Snapshots::read)?;
        let mut layers = snapshots.iter().flat_map(|snapshots| snapshots.layers.values().copied());
        let missing_layer = layers.find(|id| files::exists(&self.layer(*id)).is_ok_and(|exists| !exists));
        let metadata = read_database(&self.database(), Metadata::read)?;
        let snapshotter_is_elsewhere = self.has_moved_snapshotter();
        let places =
            Places { disks: self.disks()?, has_snapshot_database: snapshots.is_some() && !snapshotter_is_elsewhere };
        let earlier_places: Places = load(&self.places()).unwrap_or_default();
        let missing_disk = self.missing_disk(&earlier_places, &places);
        let mut listed = metadata.iter().flat_map(|metadata| metadata.blobs.keys());
        let lacks_blobs = missing_disk.is_some() && listed.any(|digest| self.blobs().file(digest).is_none());
        let observed = ObservedStore {
            has_blobs_or_tasks: has_entries(&self.blobs().0) || !running_tasks().is_empty(),
            has_snapshot_directories: has_entries(&self.snapshots()),
            metadata,
            snapshotter_is_elsewhere,
            missing_layer,
            snapshots,
            places,
            earlier_places,
            missing_disk,
            lacks_blobs,
        };
        Ok((transactions()? == before).then_some(observed))
    }

    /// The directories that hold the databases, the blobs and the snapshots.
    fn parts(&self) -> BTreeSet<PathBuf> {
        let root = self.0.containerd_root();
        let paths = [self.database(), self.blobs().0, self.snapshots()];
        let below_root = paths.iter().flat_map(|path| path.ancestors().take_while(|part| *part != root));
        below_root.map(PathBuf::from).collect()
    }

    fn disks(&self) -> Result<BTreeSet<PathBuf>> {
        let mounts = mounts::list()?;
        Ok(self.parts().into_iter().filter(|part| part.exists() && leads_elsewhere(part, &mounts)).collect())
    }

    fn missing_disk(&self, earlier: &Places, now: &Places) -> Option<PathBuf> {
        let fstab = procfs::text("/etc/fstab");
        let listed = own_disks(&fstab, &self.0.containerd_root());
        let is_expected =
            |part: &PathBuf| earlier.disks.contains(part) || listed.contains(&part.as_path()) || part.is_symlink();
        self.parts().into_iter().find(|part| !now.disks.contains(part) && is_expected(part))
    }

    /// By either database, or by what the first said while it was sound.
    pub fn has_other_containers(&self) -> Result<bool> {
        Ok(load::<bool>(&self.other_containers()) == Some(true)
            || read_database(&self.database(), Metadata::read)?.is_some_and(|found| found.has_other_containers)
            || read_database(&self.snapshot_database(), Snapshots::read)?
                .is_some_and(|found| found.has_other_containers))
    }

    fn has_moved_snapshotter(&self) -> bool {
        moves_snapshotter(&procfs::text(self.0.rendered().join("containerd.toml")))
    }

    /// The names in the list, and those that can still be read from the database, which may be newer.
    pub fn known_images(&self) -> Result<Images> {
        let mut images: Images = load(&self.image_list()).unwrap_or_default();
        images.extend(read_database(&self.database(), Metadata::read)?.unwrap_or_default().images);
        Ok(images)
    }
}

pub fn tasks_directory() -> PathBuf {
    Path::new(CONTAINERD_STATE).join("io.containerd.runtime.v2.task")
}

/// The IDs of Kubernetes' sandboxes and containers that run.
pub fn running_tasks() -> BTreeSet<String> {
    names_in(&tasks_directory().join("k8s.io"))
}

/// A note that is damaged counts as absent.
pub fn load<T: DeserializeOwned>(note: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(note).ok()?).ok()
}

pub fn save(note: &Path, value: &impl Serialize) -> Result<()> {
    note.parent().map(|directory| files::ensure_dir(directory, 0o700)).transpose()?;
    files::ensure_file(note, &serde_json::to_vec(value)?, 0o600).map(drop)
}

/// Absent if the file is missing or empty.
fn read_database<T>(path: &Path, read: impl FnOnce(&mut File) -> io::Result<T>) -> Result<Option<T>> {
    let read = || match files::absent_as_none(File::open(path))? {
        Some(mut file) if file.metadata()?.len() > 0 => read(&mut file).map(Some),
        _ => Ok(None),
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn has_entries(directory: &Path) -> bool {
    names_in(directory).iter().any(|name| name != "lost+found")
}
