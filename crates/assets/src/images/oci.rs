//! Builds an image of one uncompressed layer. The same inputs always give the same bytes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use evenkeel_api::assets::Arch;
use evenkeel_config::Sha256;
use serde_json::{Value, json};

use super::elf::Elf;
use crate::{
    archive::plain_header,
    digest::{BUFFER, Content, Hashing, sha256_of_file},
    error::{Cannot, Error, Result},
};

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const LIBRARY_DIRECTORY: &str = "/lib";
/// Raise it when the same inputs would give another image.
const RECIPE_VERSION: u32 = 2;

#[derive(Clone, Debug)]
enum Entry {
    Bytes(Vec<u8>, u32),
    /// With its digest, if that is known.
    File(PathBuf, Option<Sha256>),
    Link(String),
    Directory(u32),
}

/// An image for the host's architecture. Paths in it are absolute, and everything is owned by root.
#[derive(Clone, Debug, Default)]
pub struct Builder {
    entries: BTreeMap<String, Entry>,
    entrypoint: Vec<String>,
    environment: BTreeSet<String>,
    user: String,
}

/// An image as a registry holds it: push the two blobs, then the manifest.
pub struct Blobs {
    pub layer: Vec<u8>,
    pub config: Vec<u8>,
    pub manifest: Vec<u8>,
}

impl Blobs {
    /// As in `sha256:0a1b…`.
    pub fn digest(blob: &[u8]) -> String {
        reference(Content::of(blob))
    }
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn entrypoint(self, words: &[&str]) -> Self {
        Self { entrypoint: words.iter().map(ToString::to_string).collect(), ..self }
    }

    /// As in `65535:65535`. The default is root.
    pub fn user(self, user: &str) -> Self {
        Self { user: user.into(), ..self }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.insert(format!("{name}={value}"));
        self
    }

    pub fn bytes(self, path: &str, content: impl Into<Vec<u8>>, mode: u32) -> Self {
        self.with(path, Entry::Bytes(content.into(), mode))
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.with(path, Entry::Link(target.into()))
    }

    pub fn directory(self, path: &str, mode: u32) -> Self {
        self.with(path, Entry::Directory(mode))
    }

    /// Adds an ELF binary of this host, with its loader and libraries if it has any.
    pub fn binary(self, path: &str, from: &Path) -> Result<Self, Error> {
        self.known_binary(path, from, None)
    }

    pub(super) fn known_binary(mut self, path: &str, from: &Path, sha256: Option<Sha256>) -> Result<Self> {
        let elf = Elf::read(from).cannot("make an image of", from)?;
        for (name, file) in elf.libraries(from)? {
            self = self.with(&format!("{LIBRARY_DIRECTORY}/{name}"), Entry::File(file, None));
            self = self.env("LD_LIBRARY_PATH", LIBRARY_DIRECTORY);
        }
        if let Some(loader) = elf.loader {
            self = self.with(&loader.to_string_lossy(), Entry::File(loader.clone(), None));
        }
        Ok(self.with(path, Entry::File(from.into(), sha256)))
    }

    fn with(mut self, path: &str, entry: Entry) -> Self {
        let path = path.trim_start_matches('/');
        for (slash, _) in path.match_indices('/') {
            self.entries.entry(path[..slash].into()).or_insert(Entry::Directory(0o755));
        }
        self.entries.insert(path.into(), entry);
        self
    }

    /// The digest of everything that goes into the image. It costs far less than building it.
    pub(super) fn fingerprint(&self) -> Result<Sha256> {
        let mut entries = Vec::new();
        for (path, entry) in &self.entries {
            entries.push(match entry {
                Entry::Bytes(bytes, mode) => json!([path, mode, Content::of(bytes).sha256]),
                Entry::File(_, Some(sha256)) => json!([path, sha256]),
                Entry::File(from, None) => json!([path, sha256_of_file(from).cannot("read", from)?]),
                Entry::Link(target) => json!([path, "link", target]),
                Entry::Directory(mode) => json!([path, mode]),
            });
        }
        Ok(Content::of(&canonical(json!([RECIPE_VERSION, Arch::HOST, self.settings(), entries]))).sha256)
    }

    /// Writes an OCI archive that `ctr images import` takes, without holding the layer in memory.
    pub fn write_archive(&self, name: &str, to: impl Write) -> io::Result<()> {
        let mut hashing = Hashing::new(io::sink());
        self.write_layer(&mut hashing)?;
        let layer = hashing.finish();
        let (config, manifest) = self.describe(layer);
        let mut image = descriptor(MANIFEST_TYPE, Content::of(&manifest));
        image["platform"] = json!({"architecture": Arch::HOST, "os": "linux"});
        image["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
        let blob = |content: Content| format!("blobs/sha256/{}", content.sha256);

        let mut tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, to));
        for (path, bytes) in [
            ("oci-layout".into(), canonical(json!({"imageLayoutVersion": "1.0.0"}))),
            ("index.json".into(), canonical(json!({"schemaVersion": 2, "manifests": [image]}))),
            (blob(Content::of(&manifest)), manifest),
            (blob(Content::of(&config)), config),
        ] {
            tar.append_data(&mut plain_header(bytes.len() as u64, 0o644), path, &bytes[..])?;
        }
        // The header alone, and then the content by hand: a layer is whole tar blocks, so it needs no padding.
        tar.append_data(&mut plain_header(layer.size, 0o644), blob(layer), io::empty())?;
        let mut hashing = Hashing::new(tar.get_mut());
        self.write_layer(&mut hashing)?;
        if hashing.finish() != layer {
            return Err(io::Error::other("a file changed while it was packed"));
        }
        tar.into_inner()?.flush()
    }

    pub fn blobs(&self) -> io::Result<Blobs> {
        let mut layer = Vec::new();
        self.write_layer(&mut layer)?;
        let (config, manifest) = self.describe(Content::of(&layer));
        Ok(Blobs { layer, config, manifest })
    }

    fn write_layer(&self, to: impl Write) -> io::Result<()> {
        let mut tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, to));
        let special = |kind, mode| {
            let mut header = plain_header(0, mode);
            header.set_entry_type(kind);
            header
        };
        for (path, entry) in &self.entries {
            match entry {
                Entry::Bytes(bytes, mode) => {
                    tar.append_data(&mut plain_header(bytes.len() as u64, *mode), path, &bytes[..])
                }
                Entry::File(from, _) => {
                    let file = File::open(from)?;
                    let size = file.metadata()?.len();
                    tar.append_data(
                        &mut plain_header(size, 0o755),
                        path,
                        BufReader::with_capacity(BUFFER, file.take(size)),
                    )
                }
                Entry::Link(target) => tar.append_link(&mut special(tar::EntryType::Symlink, 0o777), path, target),
                Entry::Directory(mode) => {
                    tar.append_data(&mut special(tar::EntryType::Directory, *mode), path, io::empty())
                }
            }?;
        }
        tar.into_inner()?.flush()
    }

    fn settings(&self) -> Value {
        json!({"Cmd": [], "Entrypoint": self.entrypoint, "Env": self.environment, "User": self.user})
    }

    /// The config and the manifest.
    fn describe(&self, layer: Content) -> (Vec<u8>, Vec<u8>) {
        let config = canonical(json!({
            "architecture": Arch::HOST,
            "os": "linux",
            "config": self.settings(),
            "rootfs": {"type": "layers", "diff_ids": [reference(layer)]},
        }));
        let manifest = canonical(json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": descriptor("application/vnd.oci.image.config.v1+json", Content::of(&config)),
            "layers": [descriptor("application/vnd.oci.image.layer.v1.tar", layer)],
        }));
        (config, manifest)
    }
}

fn reference(content: Content) -> String {
    format!("sha256:{}", content.sha256)
}

fn descriptor(media_type: &str, content: Content) -> Value {
    json!({"mediaType": media_type, "digest": reference(content), "size": content.size})
}

/// With sorted keys, whichever features serde_json was built with.
fn canonical(mut json: Value) -> Vec<u8> {
    json.sort_all_objects();
    json.to_string().into_bytes()
}
