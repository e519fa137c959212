//! Local charts and manifests, packed into the config so that they go wherever that goes.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Sha256, manifest, text};

/// The most that a file, directory or archive may hold, unpacked.
pub const LARGEST_CONTENT: u64 = 64 << 20;
/// The same for what we make of it: a tar archive has headers, and JSON has quotes and no aliases.
pub(crate) const LARGEST_UNPACKED: u64 = 2 * LARGEST_CONTENT;
/// An add-on's entry in etcd lists its objects, and must fit into one request once it is sealed.
const LARGEST_INVENTORY: usize = 1100 << 10;
/// What an object takes in that list, beside its names.
const INVENTORY_OVERHEAD: usize = 53;
const STORED: &str = "sha256:";

/// File contents by path, with `/` as the separator.
pub type Files = BTreeMap<String, Vec<u8>>;

/// The content of a file or directory that the config names.
pub enum Content {
    File(Vec<u8>),
    Directory(Files),
}

/// gzip, in base64. It holds a chart's tar archive, or a JSON list of objects. Content that is in the asset store is
/// `sha256:` and the digest of that gzip file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Packed(String);

impl Packed {
    pub fn of(bytes: &[u8]) -> io::Result<Self> {
        if bytes.len() as u64 > LARGEST_UNPACKED {
            return Err(io::Error::other(format!("it expands to over {} MiB", LARGEST_UNPACKED >> 20)));
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(bytes)?;
        Ok(Self::of_compressed(&encoder.finish()?))
    }

    pub fn of_compressed(gzip: &[u8]) -> Self {
        Self(BASE64_STANDARD.encode(gzip))
    }

    pub fn stored(digest: Sha256) -> Self {
        Self(format!("{STORED}{digest}"))
    }

    pub fn stored_digest(&self) -> Option<Sha256> {
        self.0.strip_prefix(STORED)?.parse().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn compressed(&self) -> Result<Vec<u8>, String> {
        BASE64_STANDARD.decode(&self.0).map_err(|_| "it is not base64".into())
    }

    pub fn unpacked(&self) -> Result<Vec<u8>, String> {
        gunzip(&self.compressed()?, LARGEST_UNPACKED)
    }

    /// The same files give the same archive, whenever and by whom they were written.
    pub fn chart(files: &Files) -> Result<Self, String> {
        let roots = files.keys().filter_map(|path| path.strip_suffix("Chart.yaml"));
        let root = roots.filter(|root| root.is_empty() || root.ends_with('/')).min_by_key(|root| root.len());
        let root = root.filter(|root| root.matches('/').count() < 2).ok_or("it has no Chart.yaml at its top")?;
        let pack = || {
            let mut tar = tar::Builder::new(Vec::new());
            for (path, content) in files.iter().filter_map(|(path, content)| Some((path.strip_prefix(root)?, content)))
            {
                let mut header = tar::Header::new_gnu();
                header.set_size(content.len() as u64);
                header.set_mode(0o644);
                tar.append_data(&mut header, format!("chart/{path}"), &content[..])?;
            }
            Self::of(&tar.into_inner()?)
        };
        pack().map_err(|error| error.to_string())
    }

    pub fn of_objects(objects: &[Value]) -> Result<Self, String> {
        let json = serde_json::to_vec(objects).map_err(|error| error.to_string())?;
        Self::of(&json).map_err(|error| error.to_string())
    }

    pub fn objects(&self) -> Result<Vec<Value>, String> {
        serde_json::from_slice(&self.unpacked()?).map_err(|_| "it holds no list of objects".into())
    }
}

impl From<String> for Packed {
    fn from(base64: String) -> Self {
        Self(base64)
    }
}

impl Content {
    /// An archive becomes the directory that it holds.
    fn opened(self) -> Result<Self, String> {
        let Self::File(bytes) = self else { return Ok(self) };
        let bytes = if bytes.starts_with(&[0x1f, 0x8b]) { gunzip(&bytes, LARGEST_CONTENT)? } else { bytes };
        if bytes.get(257..262) != Some(b"ustar") {
            return Ok(Self::File(bytes));
        }
        untar(&bytes).map(Self::Directory).map_err(|error| format!("the archive is damaged: {error}"))
    }

    pub(crate) fn into_chart(self) -> Result<Packed, String> {
        match self.opened()? {
            Self::Directory(files) => Packed::chart(&files),
            Self::File(_) => Err("it is neither a directory nor a .tgz archive".into()),
        }
    }

    /// Only the parsed objects are kept, so that editing comments or layout is not a change.
    pub fn into_manifests(self) -> Result<Packed, String> {
        let read = |bytes: &[u8]| manifest::objects(&text::decode(bytes).map_err(|_| "it is not text")?);
        let objects = match self.opened()? {
            Self::File(bytes) => read(&bytes)?,
            Self::Directory(files) => {
                let is_manifest =
                    |path: &str| [".yaml", ".yml", ".json"].iter().any(|ending| path.to_lowercase().ends_with(ending));
                let each = files.iter().filter(|(path, _)| is_manifest(path));
                let each = each.map(|(path, bytes)| read(bytes).map_err(|why| format!("{path}: {why}")));
                each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect()
            }
        };
        if objects.is_empty() {
            return Err("it holds no object".into());
        }
        check_inventory_size(&objects)?;
        Packed::of_objects(&objects)
    }
}

fn check_inventory_size(objects: &[Value]) -> Result<(), String> {
    let size_of = |object: &Value| {
        let names = ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace"];
        let lengths = names.map(|pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or("default").len());
        INVENTORY_OVERHEAD + lengths.iter().sum::<usize>()
    };
    if objects.iter().map(size_of).sum::<usize>() > LARGEST_INVENTORY {
        let count = objects.len();
        return Err(format!("its {count} objects are too many for one add-on, so split it into several"));
    }
    Ok(())
}

fn gunzip(bytes: &[u8], most: u64) -> Result<Vec<u8>, String> {
    let mut plain = Vec::new();
    match MultiGzDecoder::new(bytes).take(most + 1).read_to_end(&mut plain) {
        Ok(size) if size as u64 > most => Err(format!("it unpacks to over {} MiB", most >> 20)),
        Ok(_) => Ok(plain),
        Err(error) => Err(format!("it cannot be unpacked: {error}")),
    }
}

/// As in a directory, names that start with a dot are left out.
fn untar(bytes: &[u8]) -> io::Result<Files> {
    let mut files = Files::new();
    for entry in tar::Archive::new(bytes).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.to_string_lossy().into_owned();
        let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
        let kind = entry.header().entry_type();
        if parts.iter().any(|part| part.starts_with('.')) {
            continue;
        } else if kind.is_symlink() || kind.is_hard_link() {
            return Err(io::Error::other(format!("{path} is a link; pack the file in its place")));
        } else if kind.is_file() {
            entry.read_to_end(files.entry(parts.join("/")).or_default())?;
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directory(files: &[(&str, &str)]) -> Content {
        Content::Directory(files.iter().map(|(path, text)| (path.to_string(), text.as_bytes().into())).collect())
    }

    #[test]
    fn a_chart_is_the_same_from_its_directory_and_from_its_archive() {
        let chart = directory(&[("Chart.yaml", "name: a"), ("charts/b/Chart.yaml", "name: b")]).into_chart().unwrap();
        assert_eq!(Content::File(chart.compressed().unwrap()).into_chart(), Ok(chart.clone()));
        assert_eq!(Content::File(chart.unpacked().unwrap()).into_chart(), Ok(chart));
        assert!(directory(&[("charts/b/Chart.yaml", "")]).into_chart().unwrap_err().contains("no Chart.yaml"));
    }

    #[test]
    fn an_archive_that_unpacks_to_too_much_is_refused_before_it_is_parsed() {
        let mebibyte = Packed::of(&vec![b'['; 1 << 20]).unwrap().compressed().unwrap();
        assert_eq!(Content::File(mebibyte.repeat(65)).into_manifests(), Err("it unpacks to over 64 MiB".into()));
    }

    #[test]
    fn more_objects_than_etcd_can_list_are_refused() {
        let object = serde_json::json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a".repeat(40)}});
        assert_eq!(check_inventory_size(&vec![object.clone(); 10_000]), Ok(()));
        assert!(check_inventory_size(&vec![object; 11_000]).unwrap_err().contains("11000 objects"));
    }

    #[test]
    fn manifests_are_their_objects_and_a_bad_file_is_named() {
        let object = "{apiVersion: v1, kind: Namespace, metadata: {name: a}}";
        let packed = Content::File(format!("# Ours.\n{object}").into()).into_manifests().unwrap();
        assert_eq!(directory(&[("a/b.YML", object), ("README.md", "words")]).into_manifests(), Ok(packed));
        assert_eq!(
            directory(&[("a.yaml", "kind: Pod")]).into_manifests(),
            Err("a.yaml: object 1 has no apiVersion".into())
        );
    }
}
