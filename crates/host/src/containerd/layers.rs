//! Compares an unpacked layer with its tar archive, and writes the files again that differ.
//!
//! They are written in place, because containerd unpacks no layer anew while any container has it, even a dead one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Component, Path, PathBuf},
};

use anyhow::Result;
use evenkeel_plan::node::runtime_files::layers::Summary;
use ring::digest::{Context, SHA256};
use rustix::fs::{Mode, OFlags, ResolveFlags, XattrFlags, fsetxattr, openat2};

use crate::walk;

const CAPABILITIES: &str = "security.capability";

pub fn summary(layer: &Path) -> Summary {
    let mut sum = Summary::default();
    let files = walk::entries(layer).into_iter().filter(|entry| !entry.is_directory);
    for found in files.filter_map(|entry| fs::symlink_metadata(entry.path).ok()) {
        sum.files += 1;
        sum.bytes = sum.bytes.wrapping_add(found.len());
        sum.modified = sum.modified.wrapping_add(found.mtime());
    }
    sum
}

/// The numbers of the archive's entries whose files differ.
///
/// Absent unless the archive has the digest `diff_id`: any image can claim that a blob of its own is this layer.
pub fn differing(layer: &Path, archive: impl Read, diff_id: &str) -> Result<Option<BTreeSet<usize>>> {
    let root = File::open(layer)?;
    let mut archive = tar::Archive::new(Hashing { inner: archive, context: Context::new(&SHA256) });
    let mut by_path = BTreeMap::new();
    let Ok(entries) = archive.entries() else { return Ok(None) };
    for (number, entry) in entries.enumerate() {
        let Ok(mut entry) = entry else { return Ok(None) };
        let name = entry.path()?.into_owned();
        let path = name.components().filter(|part| !matches!(part, Component::CurDir | Component::RootDir));
        let path = PathBuf::from_iter(path);
        // Of two entries for one file, the later was unpacked over the earlier.
        by_path.remove(&path);
        if entry.header().entry_type().is_file()
            && let Some(found) = regular_file(&root, &name)
        {
            let file = File::open(reopening(&found))?;
            let metadata = file.metadata()?;
            let is_same = metadata.len() == entry.size() && same_content(&mut entry, file).unwrap_or(false);
            by_path.insert(path, (number, metadata.ino(), is_same));
        }
    }
    let mut rest = archive.into_inner();
    let is_read = io::copy(&mut rest, &mut io::sink()).is_ok();
    let digest = String::from_iter(rest.context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")));
    if !is_read || diff_id.strip_prefix("sha256:") != Some(digest.as_str()) {
        return Ok(None);
    }
    // A link to a directory can give one file two paths.
    let in_order = BTreeSet::from_iter(by_path.into_values());
    let by_inode = BTreeMap::from_iter(in_order.into_iter().map(|(number, inode, is_same)| (inode, (number, is_same))));
    Ok(Some(by_inode.into_values().filter(|(_, is_same)| !is_same).map(|(number, _)| number).collect()))
}

/// Writes these entries' files, and returns their paths. Each keeps its inode, and so its links, owner and mode.
pub fn restore(layer: &Path, archive: impl Read, numbers: &BTreeSet<usize>) -> Result<Vec<PathBuf>> {
    let root = File::open(layer)?;
    let mut restored = Vec::new();
    for (number, entry) in tar::Archive::new(archive).entries()?.enumerate() {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if !numbers.contains(&number) {
            continue;
        }
        let Some(found) = regular_file(&root, &path) else { continue };
        let mut file = OpenOptions::new().write(true).open(reopening(&found))?;
        let size = io::copy(&mut entry, &mut file)?;
        file.set_len(size)?;
        // The kernel drops these at each write.
        for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if extension.key().is_ok_and(|key| key.strip_prefix("SCHILY.xattr.") == Some(CAPABILITIES)) {
                fsetxattr(&file, CAPABILITIES, extension.value_bytes(), XattrFlags::empty())?;
            }
        }
        restored.push(path);
    }
    rustix::fs::syncfs(root)?;
    Ok(restored)
}

/// No link in an image may lead out of its layer, and no device of it may be opened.
fn regular_file(root: &File, path: &Path) -> Option<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let found =
        File::from(openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV).ok()?);
    found.metadata().ok()?.is_file().then(|| found.into())
}

fn reopening(found: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", found.as_raw_fd())
}

fn same_content(expected: &mut impl Read, file: File) -> io::Result<bool> {
    let mut file = BufReader::with_capacity(64 << 10, file);
    let mut buffer = Vec::new();
    loop {
        let part = file.fill_buf()?;
        buffer.resize(part.len(), 0);
        expected.read_exact(&mut buffer)?;
        if part.is_empty() || part != buffer {
            return Ok(part.is_empty());
        }
        file.consume(buffer.len());
    }
}

struct Hashing<R> {
    inner: R,
    context: Context,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.context.update(&buffer[..length]);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn archive(files: &[(&str, &str)]) -> (Vec<u8>, String) {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, content) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, path, content.as_bytes()).unwrap();
        }
        let bytes = archive.into_inner().unwrap();
        let digest = format!("sha256:{}", crate::cni::digest(&bytes));
        (bytes, digest)
    }

    #[test]
    fn empty_short_and_zeroed_files_are_written_again_and_no_others() {
        let layer = tempfile::tempdir().unwrap();
        let files = [("twice", "old"), ("empty", "one"), ("short", "two"), ("zeroed", "six"), ("twice", "")];
        let (bytes, digest) = archive(&files);
        for (name, content) in [("twice", ""), ("empty", ""), ("short", "t"), ("zeroed", "\0\0\0")] {
            fs::write(layer.path().join(name), content).unwrap();
        }
        let numbers = differing(layer.path(), &bytes[..], &digest).unwrap().unwrap();
        assert_eq!(restore(layer.path(), &bytes[..], &numbers).unwrap(), ["empty", "short", "zeroed"].map(Path::new));
        assert_eq!(differing(layer.path(), &bytes[..], &digest).unwrap(), Some([].into()));
        assert_eq!(fs::read_to_string(layer.path().join("short")).unwrap(), "two");
        assert_eq!((summary(layer.path()).files, summary(layer.path()).bytes), (4, 9));
    }

    #[test]
    fn neither_another_archive_nor_a_link_out_of_the_layer_is_followed() {
        let [layer, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::write(outside.path().join("file"), "").unwrap();
        symlink(outside.path(), layer.path().join("directory")).unwrap();
        symlink(outside.path().join("file"), layer.path().join("file")).unwrap();
        let (bytes, digest) = archive(&[("directory/file", "one"), ("file", "two")]);
        assert_eq!(differing(layer.path(), &bytes[..], &digest).unwrap(), Some([].into()));
        assert_eq!(differing(layer.path(), &bytes[..], &archive(&[]).1).unwrap(), None);
        assert_eq!(differing(layer.path(), &bytes[..600], &digest).unwrap(), None);
    }
}
