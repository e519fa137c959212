//! Reads the charts and manifests that a config names.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use evenkeel_config::{Content, Files, HelmIgnore, LARGEST_CONTENT, text};

use crate::output;

/// Links are followed, so one may lead in a circle.
const DEEPEST: usize = 16;
const CHART_FILE: &str = "Chart.yaml";

pub fn open(path: &Path) -> io::Result<Content> {
    let mut gathered = Gathered { files: Files::new(), room: LARGEST_CONTENT };
    if path.is_dir() {
        gathered.add_directory(path, "", None)?;
        Ok(Content::Directory(gathered.files))
    } else {
        gathered.read(path).map(Content::File)
    }
}

struct Gathered {
    files: Files,
    room: u64,
}

/// The outermost chart. As in Helm, its `.helmignore` covers its subcharts, and theirs have no effect.
struct Chart {
    prefix: String,
    ignore: HelmIgnore,
}

impl Chart {
    fn at(directory: &Path, prefix: &str) -> io::Result<Option<Self>> {
        if !directory.join(CHART_FILE).is_file() {
            return Ok(None);
        }
        let path = directory.join(HelmIgnore::FILE);
        let named = |error| io::Error::other(format!("{prefix}{}: {error}", HelmIgnore::FILE));
        let bytes = if path.is_file() { fs::read(&path).map_err(named)? } else { Vec::new() };
        let mut parsed = HelmIgnore::parse(&text::decode_lossy(&bytes));
        if parsed.as_ref().is_ok_and(|ignore| ignore.ignores(CHART_FILE, false)) {
            parsed = Err(format!("it leaves out {CHART_FILE}, as `!` leaves out all that does not match"));
        }
        // Such a chart has always worked here. Following only some of the lines could drop a file that it needs.
        let ignore = parsed.unwrap_or_else(|why| {
            output::warn(format_args!("{} has no effect, because Helm would refuse it: {why}", path.display()));
            HelmIgnore::default()
        });
        Ok(Some(Self { prefix: prefix.into(), ignore }))
    }

    fn ignores(&self, path: &str, is_directory: bool) -> bool {
        self.ignore.ignores(path.strip_prefix(&self.prefix).unwrap_or(path), is_directory)
    }
}

impl Gathered {
    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let size = File::open(path)?.take(self.room + 1).read_to_end(&mut bytes)? as u64;
        let too_large = || io::Error::other(format!("an add-on may hold {} MiB, and no more", LARGEST_CONTENT >> 20));
        self.room = self.room.checked_sub(size).ok_or_else(too_large)?;
        Ok(bytes)
    }

    /// Names that start with a dot are left out: they are version control's, or an editor's.
    fn add_directory(&mut self, directory: &Path, prefix: &str, chart: Option<&Chart>) -> io::Result<()> {
        if prefix.matches('/').count() > DEEPEST {
            return Err(io::Error::other(format!("{prefix} is too deep; does a link lead in a circle?")));
        }
        let own = if chart.is_none() { Chart::at(directory, prefix)? } else { None };
        let chart = chart.or(own.as_ref());
        for entry in fs::read_dir(directory)? {
            let (path, name) = entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
            let relative = format!("{prefix}{name}");
            if name.starts_with('.') || chart.is_some_and(|chart| chart.ignores(&relative, path.is_dir())) {
                continue;
            }
            let named = |error: io::Error| io::Error::other(format!("{relative}: {error}"));
            let found = fs::metadata(&path).map_err(named)?;
            if found.is_dir() {
                self.add_directory(&path, &format!("{relative}/"), chart)?;
            } else if found.is_file() {
                let bytes = self.read(&path).map_err(named)?;
                self.files.insert(relative, bytes);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(directory: &Path, files: &[(&str, &str)]) {
        for (path, text) in files {
            fs::create_dir_all(directory.join(path).parent().unwrap()).unwrap();
            fs::write(directory.join(path), text).unwrap();
        }
    }

    fn names(directory: &Path) -> Result<String, String> {
        match open(directory).map_err(|error| error.to_string())? {
            Content::Directory(files) => Ok(Vec::from_iter(files.into_keys()).join(" ")),
            Content::File(_) => panic!("it is a file"),
        }
    }

    #[test]
    fn what_the_outermost_chart_ignores_is_not_read() {
        let top = tempfile::tempdir().unwrap();
        let chart = top.path().join("a");
        write(&chart, &[("Chart.yaml", ""), (".helmignore", "*.md\n/build/\n"), ("build/x", "")]);
        write(&chart.join("charts/b"), &[("Chart.yaml", ""), (".helmignore", "x"), ("build/x", ""), ("README.md", "")]);
        File::create(chart.join("build/huge")).unwrap().set_len(LARGEST_CONTENT + 1).unwrap();
        std::os::unix::fs::symlink("nowhere", chart.join("dangling.md")).unwrap();
        assert_eq!(names(&chart).unwrap(), "Chart.yaml charts/b/Chart.yaml charts/b/build/x");
        assert_eq!(names(top.path()).unwrap(), "a/Chart.yaml a/charts/b/Chart.yaml a/charts/b/build/x");

        write(&chart, &[(".helmignore", "*.md")]);
        assert!(names(&chart).unwrap_err().contains("may hold 64 MiB"));
    }

    #[test]
    fn a_helmignore_that_helm_would_refuse_has_no_effect() {
        let chart = tempfile::tempdir().unwrap();
        for rules in ["*.md\n!README.md", "*.md\n**/a"] {
            write(chart.path(), &[("Chart.yaml", ""), ("README.md", ""), (".helmignore", rules)]);
            assert_eq!(names(chart.path()).unwrap(), "Chart.yaml README.md");
        }
    }

    #[test]
    fn a_helmignore_counts_however_windows_has_saved_it() {
        let utf_16: Vec<_> = "\u{feff}*.key\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for rules in [utf_16.as_slice(), b"\xef\xbb\xbf*.key\r\n", b"# caf\xe9\r\n*.key\r\n"] {
            let chart = tempfile::tempdir().unwrap();
            write(chart.path(), &[("Chart.yaml", ""), ("tls.key", "")]);
            fs::write(chart.path().join(".helmignore"), rules).unwrap();
            let Ok(Content::Directory(files)) = open(chart.path()) else { panic!("{rules:?}") };
            assert_eq!(Vec::from_iter(files.keys()), ["Chart.yaml"]);
        }
    }

    #[test]
    fn manifests_have_no_helmignore() {
        let top = tempfile::tempdir().unwrap();
        write(top.path(), &[("a.yaml", ""), (".helmignore", "a.yaml")]);
        assert_eq!(names(top.path()).unwrap(), "a.yaml");
    }
}
