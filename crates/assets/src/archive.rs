//! Finds the binaries in a download or an unpacked package. No path from outside is ever written to.

use std::{
    fs::{self, File},
    io::{self, BufReader, Cursor, Read},
    path::Path,
};

use evenkeel_config::{Artifact, Version};

use crate::{
    error::{Cannot, Error, Result},
    job::Job,
    releases::{self, REQUIRED_CNI_PLUGINS},
    store::{Files, Intake, is_plain_name},
    version::NO_VERSION,
};

/// A stream's format, by its first bytes. File names and content types are too often wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Binary,
    Tar,
    Gzip,
    Zstd,
    /// A description, to follow "it is" in a message.
    Other(&'static str),
}

impl Format {
    /// Also returns the whole stream, including the bytes that were examined.
    pub fn of<'a>(mut stream: impl Read + 'a) -> io::Result<(Self, Box<dyn Read + 'a>)> {
        let mut head = Vec::new();
        stream.by_ref().take(512).read_to_end(&mut head)?;
        let format = match head[..] {
            [] => Self::Other("empty"),
            _ if head.get(257..262) == Some(b"ustar") => Self::Tar,
            [0x7f, b'E', b'L', b'F', ..] | [b'#', b'!', ..] => Self::Binary,
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Zstd,
            [b'P', b'K', 3, 4, ..] => Self::Other("a zip archive"),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Other("compressed with xz"),
            [b'B', b'Z', b'h', ..] => Self::Other("compressed with bzip2"),
            [0xef, 0xbb, 0xbf, b'#', b'!', ..] => Self::Other("a script with a byte order mark before its #!"),
            _ if head.starts_with(b"!<arch>") => Self::Other("a Debian package"),
            _ if head.trim_ascii_start().starts_with(b"<") => Self::Other("a web page"),
            _ => Self::Other("of an unknown format"),
        };
        Ok((format, Box::new(Cursor::new(head).chain(stream))))
    }
}

/// Puts one artifact's binaries into the store.
pub(crate) struct Collector<'a> {
    job: &'a Job<'a>,
    intake: &'a Intake<'a>,
    /// Absent for a tool of the operator's.
    artifact: Option<Artifact>,
    /// The name of the main binary.
    main: &'a str,
    version: Version,
    /// Names the download or package in messages.
    origin: &'a str,
    found: Files,
}

impl<'a> Collector<'a> {
    pub fn new(job: &'a Job, intake: &'a Intake, artifact: Artifact, version: Version, origin: &'a str) -> Self {
        Self { artifact: Some(artifact), version, ..Self::for_tool(job, intake, releases::name(artifact), origin) }
    }

    pub fn for_tool(job: &'a Job, intake: &'a Intake, main: &'a str, origin: &'a str) -> Self {
        Self { job, intake, artifact: None, main, version: NO_VERSION, origin, found: Files::new() }
    }

    /// Takes the binary itself or a tar archive, either of them compressed or not.
    pub fn download(mut self, path: &Path) -> Result<Files> {
        let file = BufReader::new(File::open(path).cannot("read", path)?);
        let opened = Format::of(file).and_then(|(format, stream)| match format {
            Format::Gzip => Format::of(flate2::read::MultiGzDecoder::new(stream)),
            Format::Zstd => Format::of(zstd::Decoder::new(stream)?),
            _ => Ok((format, stream)),
        });
        let origin = self.origin;
        let unreadable = |error| unreadable(origin, error);
        match opened.map_err(unreadable)? {
            (Format::Binary, stream) => self.consider(self.main.as_ref(), stream)?,
            (Format::Tar, stream) => {
                for entry in tar::Archive::new(stream).entries().map_err(unreadable)? {
                    let entry = entry.map_err(unreadable)?;
                    let kind = entry.header().entry_type();
                    if kind.is_file() || kind.is_gnu_sparse() {
                        let path = entry.path().map_err(unreadable)?.into_owned();
                        self.consider(&path, entry)?;
                    }
                }
            }
            (format, _) => {
                let what = if let Format::Other(what) = format { what } else { "compressed twice" };
                return Err(Error::permanent(format!("{origin} is neither a binary nor a tar archive: it is {what}"))
                    .with_hint("use the binary itself, or a .tar, .tar.gz or .tar.zst that holds it"));
            }
        }
        self.finish()
    }

    pub fn directory(mut self, root: &Path) -> Result<Files> {
        let mut directories = vec![root.to_owned()];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(&directory).cannot("read", &directory)? {
                let entry = entry.cannot("read", &directory)?;
                let path = entry.path();
                let kind = entry.file_type().cannot("read", &directory)?;
                if kind.is_dir() {
                    directories.push(path);
                } else if kind.is_file() {
                    self.consider(path.strip_prefix(root).unwrap_or(&path), File::open(&path).cannot("read", &path)?)?;
                }
            }
        }
        self.finish()
    }

    fn consider(&mut self, path: &Path, stream: impl Read) -> Result<()> {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        // Completion scripts, init scripts and settings often share a binary's name.
        let is_data_file = path.iter().any(|directory| directory == "share" || directory == "etc");
        let is_wanted = match self.artifact {
            Some(Artifact::CniPlugins) => is_plain_name(name),
            Some(artifact) => releases::possible_binaries(artifact).any(|binary| binary.name() == name),
            None => name == self.main,
        };
        if !is_wanted || is_data_file {
            return Ok(());
        }
        let unreadable = |error| unreadable(self.origin, error);
        let (Format::Binary, stream) = Format::of(stream).map_err(unreadable)? else { return Ok(()) };
        let staged = self.intake.stage(self.job, stream, unreadable)?;
        if self.found.get(name).is_some_and(|earlier| earlier.sha256 != staged.content.sha256) {
            return Err(Error::permanent(format!("{} holds two different binaries named {name}", self.origin))
                .with_hint("use an archive with only one of them"));
        }
        self.found.insert(name.into(), self.intake.add_binary(staged, name, self.version)?);
        Ok(())
    }

    fn finish(self) -> Result<Files> {
        let required = match self.artifact {
            Some(Artifact::CniPlugins) => REQUIRED_CNI_PLUGINS.to_vec(),
            _ => vec![self.main],
        };
        let missing: Vec<_> = required.into_iter().filter(|name| !self.found.contains_key(*name)).collect();
        if missing.is_empty() {
            return Ok(self.found);
        }
        Err(Error::permanent(format!("{} holds no binary named {}", self.origin, missing.join(" or ")))
            .with_hint("it may be in any directory of an archive, but must be a regular file of that name"))
    }
}

fn unreadable(origin: &str, error: io::Error) -> Error {
    Error::permanent(format!("{origin} cannot be unpacked: {}", error.to_string().escape_debug()))
}

/// A header that says nothing of when or by whom the archive was made.
pub(crate) fn plain_header(size: u64, mode: u32) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
