//! The licences of what is linked into the binary, most of which ask to travel with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::Result;

const HEAD: &str = "\
evenkeel is licensed under Apache-2.0, whose text is in the file LICENSE.

The static binary holds the GNU C Library, which is under LGPL-2.1-or-later. To link it with another version of that
library, run `cargo xtask dist` in evenkeel's source on a machine that has that version.

It is built with the Rust standard library, which is under MIT or Apache-2.0, and with the crates below.
";

/// Each text once, under the crates that come with it.
pub fn of(crates: &BTreeSet<&Path>) -> Result<String> {
    let mut users: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for directory in crates.iter().filter(|directory| !directory.starts_with(crate::cargo::workspace())) {
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        for text in licences(directory)? {
            users.entry(text).or_default().insert(name.to_string());
        }
    }
    let sections = users.iter().map(|(text, names)| {
        format!("\n{}\n{}\n\n{text}\n", "=".repeat(80), Vec::from_iter(names.iter().cloned()).join("\n"))
    });
    Ok(HEAD.to_owned() + &sections.collect::<String>())
}

/// A crate that comes with no text is known by the line of its manifest.
fn licences(directory: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        if path.is_file() && ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start)) {
            texts.push(String::from_utf8_lossy(&fs::read(&path)?).trim_end().into());
        }
    }
    if texts.is_empty() {
        let manifest = fs::read_to_string(directory.join("Cargo.toml"))?;
        texts.extend(manifest.lines().filter(|line| line.starts_with("license")).map(String::from));
    }
    Ok(texts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_text_stands_once_and_every_crate_is_named() {
        let root = std::env::temp_dir().join(format!("evenkeel-notices-{}", std::process::id()));
        let files = [
            ("a-1.0", "LICENSE-MIT", "the same words\n"),
            ("b-2.0", "Licence.md", "the same words"),
            ("c-3.0", "Cargo.toml", "[package]\nlicense = \"ISC\"\n"),
        ];
        let directories = files.map(|(directory, name, content)| {
            fs::create_dir_all(root.join(directory)).unwrap();
            fs::write(root.join(directory).join(name), content).unwrap();
            root.join(directory)
        });
        let notices = of(&directories.iter().map(|directory| directory.as_path()).collect()).unwrap();
        fs::remove_dir_all(root).unwrap();
        assert!(notices.contains("=\na-1.0\nb-2.0\n\nthe same words\n"), "{notices}");
        assert!(notices.contains("=\nc-3.0\n\nlicense = \"ISC\"\n"), "{notices}");
    }
}
