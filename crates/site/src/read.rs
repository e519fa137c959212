//! From a site's files to its documents.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use evenkeel_config::{
    API_VERSION,
    yaml::{self, Content, Item, SyntaxError},
};

use crate::{
    budget::Budget,
    config,
    document::Document,
    findings::{Fault, Findings},
    value::Value,
};

pub const LARGEST_FILE: usize = 16 << 20;

pub struct File {
    /// Its path, as messages show it.
    pub name: String,
    pub bytes: Vec<u8>,
    /// The file was found in a directory and not named, so it may be a manifest or a chart's values instead.
    pub is_found: bool,
}

fn entry<'a>(item: &'a Item, key: &str) -> Option<&'a Item> {
    let Content::Map(entries) = &item.content else { return None };
    entries.iter().find(|entry| entry.key.eq_ignore_ascii_case(key)).map(|entry| &entry.value)
}

fn is_site_document(item: &Item) -> bool {
    let has = |key| entry(item, key).is_some();
    has("schema") || ((has("metadata") || has("data")) && !has("apiVersion"))
}

fn api_version(item: &Item) -> Option<&str> {
    entry(item, "apiVersion")?.text()
}

/// A list stands for its items, because JSON has no other way to hold several documents.
fn items(bytes: &[u8], before: u64) -> Vec<Result<Item, SyntaxError>> {
    let expand_list = |document| match document {
        Ok(Item { content: Content::List(items), .. }) => items.into_iter().map(Ok).collect(),
        other => vec![other],
    };
    yaml::documents(bytes, before).into_iter().flat_map(expand_list).collect()
}

/// Whether the file is more than a plain config.
pub fn has_site_documents(bytes: &[u8]) -> bool {
    items(bytes, 0).iter().flatten().any(is_site_document)
}

/// In the order of their schemas and names.
pub fn documents(files: &[File], findings: &mut Findings, budget: &mut Budget) -> Vec<Document> {
    let mut read = Vec::new();
    let mut named = BTreeSet::new();
    for file in files {
        let before = findings.lines.add(&file.name, file.bytes.len());
        let mut own = Findings { lines: std::mem::take(&mut findings.lines), ..Findings::default() };
        let documents = of_file(file, before, &mut own, budget, &mut named);
        findings.lines = std::mem::take(&mut own.lines);
        read.push((file, documents, own));
        if budget.is_spent() {
            break;
        }
    }
    let mut all = Vec::new();
    for (file, documents, own) in read {
        let is_content = normalize(Path::new(&file.name)).ancestors().any(|place| named.contains(place));
        if !(file.is_found && is_content) || budget.is_spent() {
            all.extend(documents);
            findings.problems.extend(own.problems);
            findings.warnings.extend(own.warnings);
        }
    }
    all.sort_by(|one, other| one.id.cmp(&other.id));
    all
}

/// `named` gains the files and directories that its config names.
fn of_file(
    file: &File,
    before: u64,
    findings: &mut Findings,
    budget: &mut Budget,
    named: &mut BTreeSet<PathBuf>,
) -> Vec<Document> {
    if file.bytes.len() > LARGEST_FILE {
        findings.refuse(Fault::new(
            before + 1,
            format!("the file is larger than {} MiB", LARGEST_FILE >> 20),
            "split it",
        ));
        return Vec::new();
    }
    let items = items(&file.bytes, before);
    let is_foreign = |item: &Result<Item, _>| {
        item.as_ref()
            .is_ok_and(|item| api_version(item).is_some_and(|version| !version.to_lowercase().starts_with("evenkeel")))
    };
    if file.is_found && !items.is_empty() && items.iter().all(is_foreign) {
        let hint = "name it in an add-on's `manifestsFrom` if it belongs to the cluster";
        findings.warn(Fault::new(before + 1, "the file holds another program's objects, and is left out", hint));
        return Vec::new();
    }
    let mut documents = Vec::new();
    for item in items {
        let item = item.map_err(|SyntaxError { line, message, hint }| Fault::new(line, message, hint));
        let Some(item) = findings.take(item) else { continue };
        let is_layered = is_site_document(&item);
        let is_ours = api_version(&item).is_none_or(|version| version == API_VERSION);
        let whole = Value::of_item(item, findings);
        if findings.take(budget.spend_on_site(whole.extent().0, whole.line)).is_none() {
            break;
        }
        let document = if is_layered {
            Document::read(whole, findings)
        } else {
            findings.take(config::plain_document(whole, is_ours))
        };
        let Some(mut document) = document else { continue };
        if config::is_config(&document.id) {
            config::put_dashes_on_flags(&mut document, findings);
            let beside = |name: &str| normalize(&Path::new(&file.name).with_file_name(name));
            named.extend(config::names_of_files(&document.data).into_iter().map(beside));
        }
        documents.push(document);
    }
    documents
}

/// Without `.` and `..`, where that is possible.
fn normalize(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for part in path.components().filter(|part| *part != Component::CurDir) {
        if part != Component::ParentDir || tidied.file_name().is_none() || !tidied.pop() {
            tidied.push(part);
        }
    }
    tidied
}
