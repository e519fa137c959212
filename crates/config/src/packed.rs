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

use crate::{manifest, text};

/// The most that a file, directory or archive may hold, unpacked.
pub const LARGEST_CONTENT: u64 = 64 << 20;
/// The most YAML that is parsed for one add-on. More than this hardly ever fits into etcd, even compressed.
const LARGEST_MANIFESTS: usize = 16 << 20;

/// File contents by path, with `/` as the separator.
pub type Files = BTreeMap<String, Vec<u8>>;

/// The content of a file or directory that the config names.
pub enum Content {
    File(Vec<u8>),
    Directory(Files),
}

/// gzip, in base64. It holds a chart's tar archive, or a JSON list of objects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Packed(String);

impl Packed {
    pub fn of(bytes: &[u8]) -> io::Result<Self> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(bytes)?;
        Ok(Self(BASE64_STANDARD.encode(encoder.finish()?)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn compressed(&self) -> Result<Vec<u8>, String> {
        BASE64_STANDARD.decode(&self.0).map_err(|_| "it is not base64".into())
    }

    pub fn unpacked(&self) -> Result<Vec<u8>, String> {
        gunzip(&self.compressed()?)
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
        Self::of(Value::from(objects).to_string().as_bytes()).map_err(|error| error.to_string())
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
        let bytes = if bytes.starts_with(&[0x1f, 0x8b]) { gunzip(&bytes)? } else { bytes };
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
    pub(crate) fn into_manifests(self) -> Result<Packed, String> {
        let read = |bytes: &[u8]| manifest::objects(&text::decode(bytes).map_err(|_| "it is not text")?);
        let objects = match self.opened()? {
            Self::File(bytes) => {
                check_manifests_size(bytes.len())?;
                read(&bytes)?
            }
            Self::Directory(files) => {
                let is_manifest =
                    |path: &str| [".yaml", ".yml", ".json"].iter().any(|ending| path.to_lowercase().ends_with(ending));
                let each = files.iter().filter(|(path, _)| is_manifest(path));
                check_manifests_size(each.clone().map(|(_, bytes)| bytes.len()).sum())?;
                let each = each.map(|(path, bytes)| read(bytes).map_err(|why| format!("{path}: {why}")));
                each.collect::<Result<Vec<_>, _>>()?.concat()
            }
        };
        if objects.is_empty() { Err("it holds no object".into()) } else { Packed::of_objects(&objects) }
    }
}

fn check_manifests_size(bytes: usize) -> Result<(), String> {
    if bytes > LARGEST_MANIFESTS {
        let most = LARGEST_MANIFESTS >> 20;
        return Err(format!("it holds over {most} MiB of manifests, so split it into several add-ons"));
    }
    Ok(())
}

fn gunzip(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let mut plain = Vec::new();
    match MultiGzDecoder::new(bytes).take(LARGEST_CONTENT + 1).read_to_end(&mut plain) {
        Ok(size) if size as u64 > LARGEST_CONTENT => Err(format!("it unpacks to over {} MiB", LARGEST_CONTENT >> 20)),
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
    fn too_much_of_manifests_is_refused_before_any_is_parsed() {
        let half = format!("[{}", " ".repeat(LARGEST_MANIFESTS / 2));
        for content in [Content::File(half.repeat(2).into()), directory(&[("a.yaml", &half), ("b.yaml", &half)])] {
            assert!(content.into_manifests().unwrap_err().contains("over 16 MiB of manifests"));
        }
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
