//! A host's files, as the machine reaches them.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, fchmod, mkdirat, openat2},
    io::Errno,
};

use crate::{Host, image};

impl Host {
    /// Where the machine sees this path of the host: through its mounts while it is on, and on its disk while it is
    /// off, unless that has a fixed size. An absolute link on the way would lead to the machine's own files, which
    /// `read` and `write` rule out.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let root = self.init().map_or_else(|_| self.files().disk(), |init| init.proc("root"));
        root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    /// Reads a file, whether the host is on or off.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.open(path.as_ref(), OFlags::RDONLY)
            .and_then(|mut file| io::copy(&mut file, &mut content))
            .with_context(|| format!("cannot read {} on {}", path.as_ref().display(), self.name()))?;
        Ok(content)
    }

    pub fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read(path)?).into())
    }

    /// Writes a file and makes its directories, whether the host is on or off. A new file gets mode 0644 at most.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let path = path.as_ref();
        self.make_parents(path)
            .and_then(|()| self.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC))
            .and_then(|mut file| file.write_all(content.as_ref()))
            .with_context(|| format!("cannot write {} on {}", path.display(), self.name()))
    }

    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.open(path.as_ref(), OFlags::RDONLY)
            .and_then(|file| Ok(fchmod(file, Mode::from_raw_mode(mode))?))
            .with_context(|| format!("cannot set the mode of {} on {}", path.as_ref().display(), self.name()))
    }

    /// Gives each file the length that `new_length` makes of its own, whether the host is on or off. Returns how many of
    /// the files it found.
    pub fn truncate(&self, paths: &[impl AsRef<Path>], mut new_length: impl FnMut(u64) -> u64) -> Result<usize> {
        let root = self.root().with_context(|| format!("cannot open the disk of {}", self.name()))?;
        let mut found = 0;
        for path in paths.iter().map(AsRef::as_ref) {
            let opened = open_in(&root, path, OFlags::WRONLY);
            match opened.and_then(|file| file.set_len(new_length(file.metadata()?.len()))) {
                Ok(()) => found += 1,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    return Err(error)
                        .with_context(|| format!("cannot truncate {} on {}", path.display(), self.name()));
                }
            }
        }
        Ok(found)
    }

    fn make_parents(&self, path: &Path) -> io::Result<()> {
        let Some(directory) = path.parent() else { return Ok(()) };
        let (Some(parent), Some(name)) = (directory.parent(), directory.file_name()) else { return Ok(()) };
        self.make_parents(directory)?;
        let parent = self.open(&Path::new("/").join(parent), OFlags::DIRECTORY)?;
        match mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn root(&self) -> io::Result<File> {
        let files = self.files();
        match self.init() {
            Ok(init) => File::open(init.proc("root")),
            Err(_) if self.has_image() => {
                image::with_mounted(&files.image(), &files.disk(), || File::open(files.disk()))
                    .map_err(io::Error::other)?
            }
            Err(_) => File::open(files.disk()),
        }
    }

    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        open_in(&self.root()?, path, flags)
    }
}

fn open_in(root: &File, path: &Path, flags: OFlags) -> io::Result<File> {
    let mode = Mode::from_raw_mode(if flags.contains(OFlags::CREATE) { 0o644 } else { 0 });
    loop {
        match openat2(root, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::IN_ROOT) {
            // Any mount or rename on the machine at that moment makes the kernel ask for another try.
            Err(Errno::AGAIN) => {}
            opened => return Ok(opened?.into()),
        }
    }
}
