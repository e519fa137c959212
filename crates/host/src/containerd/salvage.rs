//! Holds the blobs of a store that is being rebuilt, until its images have been imported from them.
//!
//! An image that was loaded by hand, or whose registry is away, has no other source.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use evenkeel_plan::node::runtime_files::images::{Image, Images, is_id};

use super::store::{self, Blobs, Store};
use crate::{facts::names_in, files, set_aside};

#[derive(Clone)]
pub struct Salvage {
    directory: PathBuf,
    blobs: Blobs,
}

impl Salvage {
    pub fn of(store: &Store) -> Self {
        let directory = store.note("salvage");
        Self { blobs: Blobs(directory.join("sha256")), directory }
    }

    fn list(&self) -> PathBuf {
        self.directory.join("images.json")
    }

    pub fn exists(&self) -> bool {
        self.directory.exists()
    }

    pub fn images(&self) -> Images {
        store::load(&self.list()).unwrap_or_default()
    }

    /// Adds to what an earlier rebuild has left. containerd would delete the blobs that its new database does not list.
    pub(super) fn take_from(&self, store: &Store) -> Result<()> {
        let mut images = self.images();
        images.extend(store.known_images()?);
        images.retain(|name, _| !is_id(name));
        store::save(&self.list(), &images)?;
        files::ensure_dir(&self.blobs.0, 0o700)?;
        let Blobs(source) = store.blobs();
        for name in names_in(&source) {
            let blob = source.join(&name);
            fs::rename(&blob, self.blobs.0.join(name)).with_context(|| format!("cannot move {}", blob.display()))?;
        }
        Ok(File::open(&self.blobs.0)?.sync_all()?)
    }

    /// Writes an OCI archive. containerd names each blob by what it reads, so a damaged one counts as missing.
    pub fn write_archive(&self, image: &Image, names: &[String], output: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(output);
        let mut add = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(0o644);
            archive.append_data(&mut header, name, content)
        };
        let layout = r#"{"imageLayoutVersion":"1.0.0"}"#.to_owned();
        for (name, text) in [("oci-layout", layout), ("index.json", image.index(names).to_string())] {
            add(name, text.len() as u64, &mut text.as_bytes())?;
        }
        for digest in self.blobs.contents(image).blobs() {
            let Some(path) = self.blobs.file(&digest) else { continue };
            let mut file = File::open(path)?;
            add(&format!("blobs/{}", digest.replace(':', "/")), file.metadata()?.len(), &mut file)?;
        }
        archive.finish()
    }

    /// Takes an image off the list. The blobs of one that is back are deleted at once, so that the disk does not fill.
    pub fn finish(&self, image: &Image, is_back: bool) -> Result<()> {
        let mut left = self.images();
        left.retain(|_, other| other.digest != image.digest);
        store::save(&self.list(), &left)?;
        if is_back {
            let needed = BTreeSet::from_iter(left.values().flat_map(|other| self.blobs.contents(other).blobs()));
            for path in self.blobs.contents(image).blobs().difference(&needed).filter_map(|blob| self.blobs.path(blob))
            {
                files::remove_file(&path)?;
            }
        }
        Ok(())
    }

    /// Sets aside the blobs that belong to no image that came back, and returns where they are.
    pub fn close(&self, store: &Store) -> Result<Option<PathBuf>> {
        if names_in(&self.blobs.0).is_empty() {
            fs::remove_dir_all(&self.directory)?;
            return Ok(None);
        }
        set_aside::keep(&store.0, &self.directory).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use evenkeel_api::layout::Layout;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_is_saved_by_its_listed_name_and_what_is_left_is_set_aside() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store(Layout { state: directory.path().into(), etcd: directory.path().join("etcd") });
        let [manifest, config, layer, unknown] = ["a", "b", "c", "d"].map(|id| format!("sha256:{}", id.repeat(64)));
        fs::create_dir_all(store.blobs().0).unwrap();
        for (digest, content) in [
            (&manifest, json!({"config": {"digest": config}, "layers": [{"digest": layer}]})),
            (&config, json!({"rootfs": {"diff_ids": [layer]}})),
            (&layer, json!(1)),
            (&unknown, json!(2)),
        ] {
            fs::write(store.blobs().path(digest).unwrap(), content.to_string()).unwrap();
        }
        let image = Image { digest: manifest, media_type: "manifest".into(), size: 1, pinned: false };
        let listed = Images::from([("app:1".into(), image.clone()), (config, image.clone())]);
        store::save(&store.image_list(), &listed).unwrap();

        let salvage = Salvage::of(&store);
        salvage.take_from(&store).unwrap();
        salvage.take_from(&store).unwrap();
        let names = Vec::from_iter(salvage.images().into_keys());
        assert_eq!(names, ["app:1"]);
        let mut archive = Vec::new();
        salvage.write_archive(&image, &names, &mut archive).unwrap();
        assert_eq!(tar::Archive::new(&archive[..]).entries().unwrap().count(), 5);

        salvage.finish(&image, true).unwrap();
        let copy = salvage.close(&store).unwrap().unwrap();
        assert_eq!(names_in(&copy.join("sha256")), ["d".repeat(64)].into());
        assert!(!salvage.exists());
    }
}
