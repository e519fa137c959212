//! What a program needs beside it in an image.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
};

use evenkeel_plan::assets::Arch;

use crate::error::{Cannot, Error, Result};

const PT_DYNAMIC: u64 = 2;
const PT_INTERP: u64 = 3;
const DT_NEEDED: u64 = 1;
const LARGEST_SEGMENT: u64 = 64 * 1024;
/// glibc before 2.34 loads these by name to look up a host.
const RESOLVER_LIBRARIES: [&str; 3] = ["libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"];

#[derive(Debug, Default)]
pub(crate) struct Elf {
    /// `None` for any that Kubernetes nodes of ours do not run on.
    pub arch: Option<Arch>,
    pub loader: Option<PathBuf>,
    needs_libraries: bool,
}

impl Elf {
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let read = |offset: u64, length: u64| {
            let mut bytes = vec![0; length.min(LARGEST_SEGMENT) as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        let header = read(0, 64)?;
        let arch = match (&header[..6], number(&header[18..20])) {
            (b"\x7fELF\x02\x01", 62) => Arch::Amd64,
            (b"\x7fELF\x02\x01", 183) => Arch::Arm64,
            ([0x7f, b'E', b'L', b'F', ..], _) => return Ok(Self::default()),
            _ => return Err(io::Error::new(ErrorKind::InvalidData, "it is not an ELF program")),
        };
        let mut elf = Self { arch: Some(arch), ..Self::default() };
        for segment in read(number(&header[32..40]), number(&header[56..58]) * 56)?.chunks_exact(56) {
            let content = || read(number(&segment[8..16]), number(&segment[32..40]));
            match number(&segment[..4]) {
                PT_INTERP => elf.loader = Some(String::from_utf8_lossy(&content()?).trim_end_matches('\0').into()),
                PT_DYNAMIC => elf.needs_libraries = content()?.chunks_exact(16).any(|e| number(&e[..8]) == DT_NEEDED),
                _ => {}
            }
        }
        Ok(elf)
    }

    /// Each library's name and its file on this host, as the program's own loader finds them.
    pub fn libraries(&self, program: &Path) -> Result<Vec<(String, PathBuf)>> {
        // Go's position-independent programs have a loader but no libraries, and glibc's crashes on listing those.
        let Some(loader) = self.loader.as_ref().filter(|_| self.needs_libraries) else { return Ok(Vec::new()) };
        let mut command = Command::new(loader);
        let listed = command.arg("--list").arg(program).env_remove("LD_PRELOAD").output().cannot("run", loader)?;
        if !listed.status.success() {
            let why = String::from_utf8_lossy(&listed.stderr);
            return Err(Error::lasting(format!("cannot list the libraries of {}: {}", program.display(), why.trim())));
        }
        let library = |line: &str| {
            let (name, found) = line.trim().split_once(" => ")?;
            Some((name.rsplit('/').next()?.to_owned(), PathBuf::from(found.rsplit_once(" (")?.0)))
        };
        let mut libraries: Vec<_> = String::from_utf8_lossy(&listed.stdout).lines().filter_map(library).collect();
        if let Some((_, libc)) = libraries.iter().find(|(name, _)| name == "libc.so.6").cloned() {
            let beside = RESOLVER_LIBRARIES.map(|name| (name.to_owned(), libc.with_file_name(name)));
            libraries.extend(beside.into_iter().filter(|(_, path)| path.is_file()));
        }
        Ok(libraries)
    }
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
