//! Reads the charts and manifests that a config names.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use evenkeel_config::{Content, Files, LARGEST_CONTENT};

/// Links are followed, so one may lead in a circle.
const DEEPEST: usize = 16;

pub fn open(path: &Path) -> io::Result<Content> {
    let mut files = Files::new();
    let mut room = LARGEST_CONTENT;
    if path.is_dir() {
        gather(path, "", &mut files, &mut room).map(|()| Content::Directory(files))
    } else {
        read(path, &mut room).map(Content::File)
    }
}

fn read(path: &Path, room: &mut u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let size = File::open(path)?.take(*room + 1).read_to_end(&mut bytes)? as u64;
    let too_large = || io::Error::other(format!("it is larger than {} MiB", LARGEST_CONTENT >> 20));
    *room = room.checked_sub(size).ok_or_else(too_large)?;
    Ok(bytes)
}

/// Names that start with a dot are left out: they are version control's, or an editor's.
fn gather(directory: &Path, prefix: &str, files: &mut Files, room: &mut u64) -> io::Result<()> {
    if prefix.matches('/').count() > DEEPEST {
        return Err(io::Error::other(format!("{prefix} is too deep; does a link lead in a circle?")));
    }
    for entry in fs::read_dir(directory)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        let named = |error: io::Error| io::Error::other(format!("{prefix}{name}: {error}"));
        if name.starts_with('.') {
            continue;
        }
        let found = fs::metadata(&path).map_err(named)?;
        if found.is_dir() {
            gather(&path, &format!("{prefix}{name}/"), files, room)?;
        } else if found.is_file() {
            files.insert(format!("{prefix}{name}"), read(&path, room).map_err(named)?);
        }
    }
    Ok(())
}
