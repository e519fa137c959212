//! What a binary needs beside it in an image.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
};

use evenkeel_api::assets::Arch;

use crate::error::{Cannot, Error, Result};

const PT_DYNAMIC: u64 = 2;
const PT_INTERP: u64 = 3;
const DT_NEEDED: u64 = 1;
const LARGEST_SEGMENT: u64 = 64 * 1024;
/// glibc before 2.34 loads these by name to look up a host.
const RESOLVER_LIBRARIES: [&str; 3] = ["libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"];

#[derive(Debug, Default)]
pub(crate) struct Elf {
    /// `None` for an architecture that evenkeel does not support.
    pub arch: Option<Arch>,
    /// `None` for a static binary, even a position-independent one, which has a dynamic segment to relocate itself.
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
            _ => return Err(io::Error::new(ErrorKind::InvalidData, "it is not an ELF binary")),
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

    /// Each library's name and its file on this host, as the binary's own loader finds them.
    pub fn libraries(&self, binary: &Path) -> Result<Vec<(String, PathBuf)>> {
        // Go's position-independent binaries have a loader but no libraries, and glibc's crashes on listing those.
        let loader = match &self.loader {
            Some(loader) if self.needs_libraries => loader,
            _ => return Ok(Vec::new()),
        };
        let mut command = Command::new(loader);
        let listed = command.arg("--list").arg(binary).env_remove("LD_PRELOAD").output().cannot("run", loader)?;
        if !listed.status.success() {
            let why = String::from_utf8_lossy(&listed.stderr);
            return Err(Error::permanent(format!("cannot list the libraries of {}: {}", binary.display(), why.trim())));
        }
        let mut libraries = libraries_in(&String::from_utf8_lossy(&listed.stdout));
        if let Some((_, libc)) = libraries.iter().find(|(name, _)| name == "libc.so.6").cloned() {
            let beside = RESOLVER_LIBRARIES.map(|name| (name.to_owned(), libc.with_file_name(name)));
            libraries.extend(beside.into_iter().filter(|(_, path)| path.is_file()));
        }
        Ok(libraries)
    }
}

/// From a loader's lines such as `libc.so.6 => /lib/libc.so.6 (0x7f00)`.
fn libraries_in(listing: &str) -> Vec<(String, PathBuf)> {
    let library = |line: &str| {
        let (name, found) = line.trim().split_once(" => ")?;
        Some((name.rsplit('/').next()?.to_owned(), PathBuf::from(found.rsplit_once(" (")?.0)))
    };
    listing.lines().filter_map(library).collect()
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    const DT_RELA: u64 = 7;

    /// An amd64 binary with these segments, each a type and its content.
    fn binary(segments: &[(u64, Vec<u8>)]) -> NamedTempFile {
        let mut bytes = vec![0_u8; 64 + 56 * segments.len()];
        bytes[..6].copy_from_slice(b"\x7fELF\x02\x01");
        bytes[18] = 62;
        bytes[32] = 64;
        bytes[56] = segments.len() as u8;
        for (index, (kind, content)) in segments.iter().enumerate() {
            let fields = [*kind, bytes.len() as u64, 0, 0, content.len() as u64].map(u64::to_le_bytes);
            bytes[64 + 56 * index..][..40].copy_from_slice(fields.as_flattened());
            bytes.extend_from_slice(content);
        }
        let file = NamedTempFile::new().unwrap();
        std::fs::write(file.path(), bytes).unwrap();
        file
    }

    fn dynamic(tag: u64) -> (u64, Vec<u8>) {
        (PT_DYNAMIC, [tag, 1, 0, 0].map(u64::to_le_bytes).as_flattened().to_vec())
    }

    #[test]
    fn a_static_position_independent_binary_needs_nothing_beside_it() {
        let file = binary(&[dynamic(DT_RELA)]);
        let elf = Elf::read(file.path()).unwrap();
        assert_eq!((elf.arch, elf.loader.as_deref()), (Some(Arch::Amd64), None));
        assert!(elf.libraries(file.path()).unwrap().is_empty());
    }

    #[test]
    fn a_loader_is_asked_only_about_a_binary_that_needs_libraries() {
        for (tag, is_asked) in [(DT_RELA, false), (DT_NEEDED, true)] {
            let file = binary(&[(PT_INTERP, b"/absent/loader\0".to_vec()), dynamic(tag)]);
            let elf = Elf::read(file.path()).unwrap();
            assert_eq!(elf.loader.as_deref(), Some(Path::new("/absent/loader")));
            assert_eq!(elf.libraries(file.path()).is_err(), is_asked);
        }
    }

    #[test]
    fn the_kernel_s_library_and_the_loader_are_not_among_the_libraries() {
        let listing = "\tlinux-vdso.so.1 (0x1)\n\tlibc.so.6 => /my (old)/libc.so.6 (0x2)\n\t/lib64/ld.so.2 (0x3)\n";
        assert_eq!(libraries_in(listing), [("libc.so.6".to_owned(), PathBuf::from("/my (old)/libc.so.6"))]);
    }
}
