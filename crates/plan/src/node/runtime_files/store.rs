//! What containerd's two databases hold, and whether its store must be rebuilt.
//!
//! The verdict rests on the files, in formats that all releases share. So no config, full disk or downgrade can cause it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Seek},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{
    bolt::{self, uvarint},
    images::{Image, Images, blob_name},
};

/// The kinds of record that containerd keeps as JSON.
const JSON_TYPES: [&str; 2] = ["types.containerd.io/opencontainers/runtime-spec/", "github.com/containerd/cri/"];
const COMMITTED: u8 = 3;
const EXITS_BEFORE_REBUILD: u32 = 3;
const REBUILDS_COUNT_FOR: Duration = Duration::from_secs(3600);

/// What can be read of `meta.db`. Images and blobs are those of Kubernetes' namespace.
#[derive(Debug, Default)]
pub struct Metadata {
    pub damage: Option<String>,
    pub images: Images,
    /// Each digest, with its size.
    pub blobs: BTreeMap<String, u64>,
    pub has_overlay_snapshots: bool,
    /// Another client, such as nerdctl, has containers. Their files cannot be made again.
    pub has_other_containers: bool,
}

impl Metadata {
    pub fn read(file: &mut (impl Read + Seek)) -> io::Result<Self> {
        let mut found = Self::default();
        let mut unlabelled = BTreeSet::new();
        let damage = bolt::read(file, &mut |path, value| {
            // Keys come in order. Other clients can use Kubernetes' namespace too, but do not set this label.
            match path {
                [b"v1", b"k8s.io", b"containers", id, b"createdat"] => _ = unlabelled.insert(text(id)),
                [b"v1", b"k8s.io", b"containers", id, b"labels", b"io.cri-containerd.kind"] => {
                    unlabelled.remove(&text(id));
                }
                _ => {}
            }
            found.add(path, value);
        })?;
        found.has_other_containers |= !unlabelled.is_empty();
        found.damage = damage.or(found.damage);
        found.images.retain(|name, image| name.bytes().all(|byte| byte.is_ascii_graphic()) && image.is_complete());
        Ok(found)
    }

    fn add(&mut self, path: &[&[u8]], value: &[u8]) {
        let [b"v1", namespace, rest @ ..] = path else { return };
        self.has_overlay_snapshots |= matches!(rest, [b"snapshots", b"overlayfs", ..]);
        if *namespace != b"k8s.io" {
            self.has_other_containers |= matches!(rest, [b"containers", ..]);
            return;
        }
        match rest {
            [b"images", name, b"target", b"digest"] => self.image(name).digest = text(value),
            [b"images", name, b"target", b"mediatype"] => self.image(name).media_type = text(value),
            [b"images", name, b"target", b"size"] => self.image(name).size = size(value).unwrap_or_default(),
            [b"images", name, b"labels", b"io.cri-containerd.pinned"] => self.image(name).pinned = true,
            [b"content", b"blob", digest, b"size"] if blob_name(&text(digest)).is_some() => {
                self.blobs.extend(size(value).map(|size| (text(digest), size)));
            }
            // bbolt has no checksums, and these records fill pages of their own.
            [b"containers" | b"sandboxes", id, b"spec"]
            | [b"containers" | b"sandboxes", id, b"extensions", _]
            | [b"containers" | b"sandboxes", id, b"runtime", b"options"]
                if !is_record(value) =>
            {
                self.damage.get_or_insert(format!("the record of the container {} is not valid", printable(id)));
            }
            [b"containers" | b"sandboxes" | b"images", name, b"createdat" | b"updatedat"] if !is_time(value) => {
                self.damage.get_or_insert(format!("the record of {} is not valid", printable(name)));
            }
            _ => {}
        }
    }

    fn image(&mut self, name: &[u8]) -> &mut Image {
        self.images.entry(text(name)).or_default()
    }
}

/// What can be read of the overlayfs snapshotter's `metadata.db`.
#[derive(Debug, Default)]
pub struct Snapshots {
    pub damage: Option<String>,
    /// The number of each unpacked layer's directory, by its key, which is `NAMESPACE/NUMBER/CHAIN_ID`.
    pub layers: BTreeMap<String, u64>,
    /// As in [`Metadata`].
    pub has_other_containers: bool,
}

impl Snapshots {
    pub fn read(file: &mut (impl Read + Seek)) -> io::Result<Self> {
        let mut layers = BTreeMap::new();
        let mut committed = BTreeSet::new();
        let damage = bolt::read(file, &mut |path, value| match path {
            [b"v1", b"snapshots", key, b"id"] => layers.extend(uvarint(value).map(|(id, _)| (text(key), id))),
            [b"v1", b"snapshots", key, b"kind"] if value == [COMMITTED] => _ = committed.insert(text(key)),
            _ => {}
        })?;
        let has_other_containers = layers.keys().any(|key| !committed.contains(key) && !key.starts_with("k8s.io/"));
        layers.retain(|key, _| committed.contains(key));
        Ok(Self { damage, layers, has_other_containers })
    }
}

/// Where the store's parts were when it was last sound.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Places {
    /// The directories that are mounts or links.
    pub disks: BTreeSet<PathBuf>,
    /// The snapshotter used its usual directory.
    pub has_snapshot_database: bool,
}

/// A database is absent if its file is missing or empty. containerd would then begin a new one, and forget the rest.
#[derive(Debug, Default)]
pub struct ObservedStore {
    pub metadata: Option<Metadata>,
    pub has_blobs_or_tasks: bool,
    /// The config may have moved the snapshotter, so that nothing is known of it.
    pub snapshotter_is_elsewhere: bool,
    pub snapshots: Option<Snapshots>,
    pub has_snapshot_directories: bool,
    /// The directory of a layer that is listed, and not there.
    pub missing_layer: Option<u64>,
    pub places: Places,
    pub earlier_places: Places,
    /// A directory that should be a mount or a link, and is not.
    pub missing_disk: Option<PathBuf>,
    /// Looked at only if a disk is missing.
    pub lacks_blobs: bool,
}

impl ObservedStore {
    /// A disk whose files only seem lost. If nothing is lost without it, the operator has moved them.
    pub fn awaited_disk(&self) -> Option<&Path> {
        self.missing_disk.as_deref().filter(|_| self.lacks_blobs || self.damage().is_some())
    }

    /// Why the store must be rebuilt.
    pub fn damage(&self) -> Option<String> {
        let Some(metadata) = &self.metadata else {
            return self.has_blobs_or_tasks.then(|| "meta.db is empty or gone".into());
        };
        if let Some(damage) = &metadata.damage {
            return Some(format!("meta.db is damaged: {damage}"));
        }
        if self.snapshotter_is_elsewhere {
            return None;
        }
        let Some(snapshots) = &self.snapshots else {
            // The snapshots may also be in a directory that the config has named until now.
            let was_seen = metadata.has_overlay_snapshots && self.earlier_places.has_snapshot_database;
            let had_one = was_seen || self.has_snapshot_directories;
            return had_one.then(|| "the snapshotter's metadata.db is empty or gone".into());
        };
        if let Some(damage) = &snapshots.damage {
            return Some(format!("the snapshotter's metadata.db is damaged: {damage}"));
        }
        self.missing_layer.map(|id| format!("the unpacked layer in snapshots/{id} is gone"))
    }
}

/// Whether containerd's config gives the overlayfs snapshotter another directory, or may.
pub fn moves_snapshotter(config: &str) -> bool {
    let Ok(config) = toml::from_str::<serde_json::Value>(config) else { return true };
    let directory = config["plugins"]["io.containerd.snapshotter.v1.overlayfs"]["root_path"].as_str();
    let has_imports = config["imports"].as_array().is_some_and(|imports| !imports.is_empty());
    config["version"].is_null() || has_imports || directory.is_some_and(|directory| !directory.is_empty())
}

/// The mount points that `/etc/fstab` has within containerd's root. While one is not mounted, its files only seem lost.
pub fn own_disks<'a>(fstab: &'a str, root: &Path) -> Vec<&'a Path> {
    let entries = fstab.lines().filter(|line| !line.trim_start().starts_with('#') && !line.contains("noauto"));
    let points = entries.filter_map(|line| line.split_whitespace().nth(1)).map(Path::new);
    points.filter(|point| point.starts_with(root) && *point != root).collect()
}

/// A sound database can still list one pod or container twice, and then containerd never starts again.
pub fn has_duplicate_names(exits: u32, log: &str, is_changing: bool) -> bool {
    let says_so = |line: &str| line.contains("failed to recover state") && line.contains("is reserved for");
    exits >= EXITS_BEFORE_REBUILD && !is_changing && log.lines().any(says_so)
}

/// Whether rebuilding has twice not helped. `earlier` has the reason and the age of each rebuild.
pub fn is_futile<'a>(reason: &str, earlier: impl Iterator<Item = (&'a str, Duration)>) -> bool {
    earlier.filter(|(same, age)| *same == reason && *age < REBUILDS_COUNT_FOR).count() >= 2
}

/// With anything else in its `uuid` file, containerd fails each request for its status, and the node is not Ready.
pub fn is_uuid(content: &[u8]) -> bool {
    content.len() == 36 && content.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'-')
}

/// Whether it is a protobuf `Any`: a type's name and its bytes, each of which is left out when it is empty.
fn is_record(value: &[u8]) -> bool {
    let (kind, rest) = protobuf_field(value, 0x0a).unwrap_or((&[][..], value));
    let (bytes, rest) = protobuf_field(rest, 0x12).unwrap_or((&[][..], rest));
    let is_json = || str::from_utf8(bytes).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok());
    let must_be_json = JSON_TYPES.iter().any(|known| kind.starts_with(known.as_bytes()));
    rest.is_empty() && kind.iter().all(u8::is_ascii_graphic) && (!must_be_json || is_json())
}

fn protobuf_field(bytes: &[u8], tag: u8) -> Option<(&[u8], &[u8])> {
    let (length, rest) = uvarint(bytes.strip_prefix(&[tag])?)?;
    rest.split_at_checked(length.try_into().ok()?)
}

/// Go's binary form begins with its version.
fn is_time(value: &[u8]) -> bool {
    matches!((value.first(), value.len()), (Some(1), 15) | (Some(2), 16))
}

/// A signed varint, whose lowest bit is the sign.
fn size(value: &[u8]) -> Option<u64> {
    uvarint(value).map(|(number, _)| number >> 1)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn printable(name: &[u8]) -> String {
    name.escape_ascii().take(100).map(char::from).collect()
}

#[cfg(test)]
mod tests {
    use super::{super::bolt::tests::database, *};

    fn spec(json: &[u8]) -> Vec<u8> {
        let kind = b"types.containerd.io/opencontainers/runtime-spec/1/Spec";
        [&[0x0a, kind.len() as u8][..], kind, &[0x12, json.len() as u8], json].concat()
    }

    #[test]
    fn images_and_blobs_are_read_and_an_incomplete_image_is_left_out() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let found = Metadata::read(&mut database(&[
            ("v1 k8s.io images app:1 target digest", digest.as_bytes()),
            ("v1 k8s.io images app:1 target mediatype", b"manifest"),
            ("v1 k8s.io images app:1 target size", &[20]),
            ("v1 k8s.io images half:1 target digest", b"sha256:../.."),
            (&format!("v1 k8s.io content blob {digest} size"), &[20]),
            ("v1 default containers theirs image", b"app:1"),
        ]))
        .unwrap();
        let image = Image { digest: digest.clone(), media_type: "manifest".into(), size: 10, pinned: false };
        assert_eq!(found.images, [("app:1".into(), image)].into());
        assert_eq!(found.blobs, [(digest, 10)].into());
        assert!(found.has_other_containers && found.damage.is_none());
    }

    #[test]
    fn an_overwritten_record_is_damage_but_nothing_that_an_image_can_set() {
        let damage = |path, value: &[u8]| Metadata::read(&mut database(&[(path, value)])).unwrap().damage;
        assert_eq!(damage("v1 k8s.io containers a spec", &spec(b"{}")), None);
        assert_eq!(damage("v1 k8s.io sandboxes a spec", b""), None);
        assert_eq!(damage("v1 k8s.io containers a labels spec", &spec(b"{")), None);
        assert_eq!(damage("v1 k8s.io containers a labels createdat", b"today"), None);
        assert!(damage("v1 k8s.io containers a spec", &spec(b"{\"a\0\0\0")).is_some());
        assert_eq!(damage("v1 k8s.io containers a runtime options", b"\x0a\x04kind"), None);
        for start in [0, 10] {
            let mut overwritten = spec(b"{}");
            overwritten[start..start + 8].fill(0);
            assert!(damage("v1 k8s.io containers a extensions metadata", &overwritten).is_some());
        }
        assert!(damage("v1 k8s.io containers a createdat", &[0; 15]).is_some());
    }

    #[test]
    fn only_committed_snapshots_are_layers() {
        let mut file = database(&[
            ("v1 snapshots layer id", &[7]),
            ("v1 snapshots layer kind", &[COMMITTED]),
            ("v1 snapshots container id", &[8]),
            ("v1 snapshots container kind", &[2]),
        ]);
        let found = Snapshots::read(&mut file).unwrap();
        assert_eq!(found.layers, [("layer".into(), 7)].into());
        assert!(found.has_other_containers);
        let mut ours = database(&[("v1 snapshots k8s.io/1/container id", &[8])]);
        assert!(!Snapshots::read(&mut ours).unwrap().has_other_containers);
    }

    #[test]
    fn a_missing_database_is_damage_only_where_there_was_one() {
        assert_eq!(ObservedStore::default().damage(), None);
        assert!(ObservedStore { has_blobs_or_tasks: true, ..ObservedStore::default() }.damage().is_some());
        let with = |has_overlay_snapshots, snapshotter_is_elsewhere| {
            let metadata = Some(Metadata { has_overlay_snapshots, ..Metadata::default() });
            let earlier_places = Places { has_snapshot_database: true, ..Places::default() };
            ObservedStore { metadata, snapshotter_is_elsewhere, earlier_places, ..ObservedStore::default() }.damage()
        };
        assert_eq!((with(false, false), with(true, true)), (None, None));
        assert!(with(true, false).is_some());
    }

    #[test]
    fn only_a_config_that_leaves_the_snapshotter_in_place_lets_it_be_judged() {
        let with =
            |path| format!("version = 3\n[plugins.'io.containerd.snapshotter.v1.overlayfs']\nroot_path = '{path}'");
        assert!(!moves_snapshotter("version = 3") && !moves_snapshotter(&with("")));
        assert!(moves_snapshotter(&with("/fast")) && moves_snapshotter("") && moves_snapshotter("["));
    }

    #[test]
    fn only_a_disk_for_a_part_of_the_store_is_awaited() {
        let fstab = "/dev/a /c ext4\n/dev/b /c/content xfs\n#/dev/c /c/old xfs\n/dev/d /c/spare xfs noauto\n";
        assert_eq!(own_disks(fstab, Path::new("/c")), [Path::new("/c/content")]);
    }

    #[test]
    fn a_snapshotter_that_was_never_seen_in_its_usual_place_has_lost_nothing() {
        let metadata = Some(Metadata { has_overlay_snapshots: true, ..Metadata::default() });
        assert_eq!(ObservedStore { metadata, ..ObservedStore::default() }.damage(), None);
        assert!(moves_snapshotter("version = 3\nimports = ['/etc/more.toml']"));
    }

    #[test]
    fn a_missing_disk_is_awaited_only_if_something_went_with_it() {
        let is_awaited = |lacks_blobs, has_blobs_or_tasks| {
            let missing_disk = Some("/c/part".into());
            let store = ObservedStore { missing_disk, lacks_blobs, has_blobs_or_tasks, ..ObservedStore::default() };
            store.awaited_disk().is_some()
        };
        assert!(is_awaited(true, false) && is_awaited(false, true) && !is_awaited(false, false));
    }

    #[test]
    fn a_third_rebuild_for_one_reason_within_an_hour_is_futile() {
        let after = |earlier: [(&str, u64); 2]| {
            is_futile("gone", earlier.into_iter().map(|(reason, age)| (reason, Duration::from_secs(age))))
        };
        assert!(after([("gone", 90), ("gone", 30)]));
        assert!(!after([("gone", 4000), ("gone", 30)]) && !after([("damaged", 90), ("gone", 30)]));
    }

    #[test]
    fn a_container_without_the_cris_label_is_another_clients() {
        let created = ("v1 k8s.io containers a createdat", &[1; 15][..]);
        let label = ("v1 k8s.io containers a labels io.cri-containerd.kind", &b"sandbox"[..]);
        assert!(Metadata::read(&mut database(&[created])).unwrap().has_other_containers);
        assert!(!Metadata::read(&mut database(&[created, label])).unwrap().has_other_containers);
    }

    #[test]
    fn no_other_failure_to_start_calls_for_a_rebuild() {
        let twice =
            r#"level=fatal error="failed to recover state: failed to reserve sandbox name: name is reserved for 1""#;
        assert!(has_duplicate_names(3, twice, false));
        assert!(!has_duplicate_names(2, twice, false) && !has_duplicate_names(3, twice, true));
        for other in ["no space left on device", "read-only file system", "failed to get metadata for stored sandbox"] {
            assert!(!has_duplicate_names(9, &format!("failed to recover state: {other}"), false));
        }
    }
}
