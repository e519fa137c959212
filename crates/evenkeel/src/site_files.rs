//! Finds and reads a site's files, and opens those that are encrypted.

use std::{
    collections::BTreeSet,
    env, fs,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use evenkeel_config::{Loaded, Secret};
use evenkeel_site::{File, LARGEST_FILE, Missing, Site, encryption};

use crate::{
    commands::config::{read_named, try_rendering},
    content,
    failure::Failure,
};

pub const PASSPHRASE: &str = "EVENKEEL_PASSPHRASE";
const PASSPHRASE_FILE: &str = "EVENKEEL_PASSPHRASE_FILE";
const LARGEST_SITE: usize = 256 << 20;

/// Whether `-c` names more than a plain config. A pipe is not looked into, as it can be read only once.
pub fn is_site(path: &Path) -> bool {
    path != "-" && (path.is_dir() || (path.is_file() && read(path).is_ok_and(|bytes| is_layered(&bytes))))
}

pub fn is_layered(bytes: &[u8]) -> bool {
    encryption::is_encrypted(bytes) || evenkeel_site::has_site_documents(bytes)
}

/// The config, with every node rendered in memory. Its warnings are printed.
pub fn config_of(files: &[File]) -> Result<Loaded, Failure> {
    let site = Site::render(files, Missing::Refuse);
    let loaded = check(&site)?;
    if !site.has_config() {
        return Err(Failure::bad_input(
            "the site has no Cluster or Node document that is concrete; nothing was changed",
        )
        .hint("give the directory of one site, and not only its base"));
    }
    Ok(loaded)
}

pub fn check(site: &Site) -> Result<Loaded, Failure> {
    let read = |name: &str| read_named(name.as_ref());
    let open = |name: &str| content::open(name.as_ref());
    try_rendering(site.load(&read, &open, evenkeel_agent::unix_time()))
        .map_err(|problems| Failure::bad_config(&site.without_secrets(problems)))
}

/// Each file once, however many paths lead to it, sorted by name so that the order of the paths does not matter.
pub fn gather(paths: &[PathBuf]) -> Result<Vec<File>, Failure> {
    let mut found = Found::default();
    let mut sorted = paths.to_vec();
    sorted.sort_by_key(|path| (path.is_dir(), path.clone()));
    for path in sorted {
        found.take(&path, false).map_err(|(path, error)| {
            Failure::bad_input(format!("cannot read {}: {error}", path.display()))
                .hint("give a site's files or directories")
        })?;
    }
    if found.files.is_empty() {
        return Err(Failure::bad_input("there is no .yaml, .yml or .json file there")
            .hint("give a site's files or directories"));
    }
    found.files.sort_by(|one, other| one.name.cmp(&other.name));
    let open = |file: File| Ok(File { bytes: opened(&file.name, file.bytes)?, ..file });
    found.files.into_iter().map(open).collect()
}

/// Whether [`gather`] finds that file.
pub fn leads_to(paths: &[PathBuf], file: &Path) -> bool {
    let mut found = Found::default();
    for path in paths {
        let _ = found.take(path, false);
    }
    file.canonicalize().is_ok_and(|file| found.seen.contains(&file))
}

#[derive(Default)]
struct Found {
    files: Vec<File>,
    /// Links are followed, so that a site can link to its base.
    seen: BTreeSet<PathBuf>,
    size: usize,
}

impl Found {
    /// `is_found`: the path was found in a directory, and not named by the operator.
    fn take(&mut self, path: &Path, is_found: bool) -> Result<(), (PathBuf, io::Error)> {
        let at = |error| (path.to_owned(), error);
        let name = path.to_string_lossy();
        let lower = name.to_lowercase();
        let is_document =
            [".yaml", ".yml", ".json"].iter().any(|ending| lower.trim_end_matches(".age").ends_with(ending));
        let is_stdin = path == "-" && !is_found;
        // A dangling link is an error, as it may be the link to the site's base.
        let kind = if is_stdin { None } else { Some(fs::metadata(path).map_err(at)?.file_type()) };
        let is_wanted = !is_found || kind.is_some_and(|kind| kind.is_dir() || (kind.is_file() && is_document));
        if !is_wanted || !self.seen.insert(path.canonicalize().unwrap_or(path.into())) {
            return Ok(());
        }
        if !kind.is_some_and(|kind| kind.is_dir()) {
            let bytes = if is_stdin { read_from(io::stdin()) } else { read(path) }.map_err(at)?;
            self.size += bytes.len();
            self.files.push(File { name: if is_stdin { "stdin".into() } else { name.into() }, bytes, is_found });
            let too_large =
                || at(io::Error::other(format!("with it, the site's files take over {} MiB", LARGEST_SITE >> 20)));
            return if self.size > LARGEST_SITE { Err(too_large()) } else { Ok(()) };
        }
        if is_found && path.join("Chart.yaml").exists() {
            return Ok(());
        }
        let names = fs::read_dir(path)
            .and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect::<io::Result<BTreeSet<_>>>());
        let mut names = names.map_err(at)?.into_iter().filter(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.try_for_each(|name| self.take(&path.join(name), true))
    }
}

/// Stops one byte past the size limit, so that the caller can tell that the file is too large.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_from(fs::File::open(path)?)
}

fn read_from(input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

pub fn opened(name: &str, bytes: Vec<u8>) -> Result<Vec<u8>, Failure> {
    if !encryption::is_encrypted(&bytes) {
        return Ok(bytes);
    }
    encryption::decrypt(&bytes, passphrase(name, false)?).map_err(|why| {
        Failure::bad_input(format!("cannot open {name}: {why}; nothing was changed"))
            .hint("give the passphrase that `evenkeel certs generate --encrypt` was given, and the file as it wrote it")
    })
}

/// It is asked for once. A new one is typed twice.
pub fn passphrase(file: &str, is_new: bool) -> Result<&'static Secret, Failure> {
    static KNOWN: OnceLock<Secret> = OnceLock::new();
    if let Some(known) = KNOWN.get() {
        return Ok(known);
    }
    let refuse = |why: String| {
        Failure::bad_input(format!("{file} needs a passphrase, but {why}; nothing was changed"))
            .hint(format!("type it on a terminal, or set {PASSPHRASE} or {PASSPHRASE_FILE}"))
    };
    let ask = |prompt: &str| {
        let terminal = console::Term::stderr();
        terminal.write_str(prompt).and_then(|()| terminal.read_secure_line()).map_err(|error| refuse(error.to_string()))
    };
    let text = match (env::var(PASSPHRASE), env::var_os(PASSPHRASE_FILE)) {
        (Ok(text), _) => text,
        (_, Some(path)) => {
            let unread = |why: String| refuse(format!("{} cannot be read: {why}", path.display()));
            let bytes = fs::read(&path).map_err(|why| unread(why.to_string()))?;
            let text = evenkeel_config::text::decode(&bytes).map_err(|why| unread(why.message))?;
            text.trim_end_matches(['\r', '\n']).into()
        }
        _ if !io::stderr().is_terminal() => return Err(refuse("there is no terminal to ask on".into())),
        _ => {
            let typed = ask(&format!("Passphrase for {file}: "))?;
            if is_new && ask("Once more: ")? != typed {
                return Err(refuse("the two that were typed differ".into()));
            }
            typed
        }
    };
    if text.is_empty() {
        Err(refuse("the one given is empty".into()))
    } else {
        Ok(KNOWN.get_or_init(|| Secret::new(text)))
    }
}
