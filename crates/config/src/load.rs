//! From the bytes of a config file to a checked [`Config`], or to everything that is wrong with it.

use std::io;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    API_VERSION, Cluster, Config, Lines, Network, Node, Origins, Packed, Problem, StoredContent, flannel, hidden,
    inline,
    keys::KEYS_FILE_KEYS,
    report::{Report, suggest},
    schema::{self, CA_FILE_KEYS, FILE_KEYS, RECYCLER_FILE_KEYS},
    shape::Shaper,
    snapshots::S3_FILE_KEYS,
    stored, text, validate,
    yaml::{self, Content, Item, SyntaxError},
};

pub type Read<'a> = &'a dyn Fn(&str) -> io::Result<Vec<u8>>;
/// As [`Read`], for what may be a directory or a large archive.
pub type Open<'a> = &'a dyn Fn(&str) -> io::Result<crate::Content>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loaded {
    pub config: Config,
    pub origins: Origins,
    pub warnings: Vec<Problem>,
    /// Without a Cluster document, a file says nothing about the cluster.
    pub has_cluster: bool,
    /// The charts and manifests that the config names by digest. The cluster may have those that are not here.
    #[serde(default, skip_serializing_if = "StoredContent::is_empty")]
    pub content: StoredContent,
}

/// Reads a config file. `file` is its name in messages, and `read` fetches the files that it names.
pub fn load(file: &str, bytes: &[u8], read: Read) -> Result<Loaded, Vec<Problem>> {
    load_with_directories(file, bytes, read, &|name| read(name).map(crate::Content::File))
}

/// `open` fetches the charts and manifests that it names.
pub fn load_with_directories(file: &str, bytes: &[u8], read: Read, open: Open) -> Result<Loaded, Vec<Problem>> {
    let mut lines = Lines::default();
    let documents = yaml::documents(bytes, lines.add(file, bytes.len()));
    load_documents(documents, &lines, false, read, open)
}

/// Reads the rendered documents of a site. The names that `read` and `open` get include their file's directory.
pub fn load_site(documents: Vec<Item>, lines: &Lines, read: Read, open: Open) -> Result<Loaded, Vec<Problem>> {
    load_documents(documents.into_iter().map(Ok).collect(), lines, true, read, open)
}

fn load_documents(
    documents: Vec<Result<Item, SyntaxError>>,
    lines: &Lines,
    is_site: bool,
    read: Read,
    open: Open,
) -> Result<Loaded, Vec<Problem>> {
    let mut origins = Origins::default();
    let mut report = Report::default();
    let cluster = schema::document::<Cluster>();
    let node = schema::document::<Node>();
    let shaper = Shaper { lines, is_site, origins: &mut origins, report: &mut report, kinds: &[&cluster, &node] };
    let mut loader = Loader { shaper, read, open, config: Config::default(), cluster_line: None };

    if documents.is_empty() {
        let problem = Problem::new("", "the file is empty, or holds only comments");
        loader
            .shaper
            .refuse::<()>(1, problem.hint("`evenkeel config init` prints one; for the defaults, give no file"));
    }
    for document in documents {
        match document {
            Ok(item) => loader.document(&item, &cluster, &node),
            Err(SyntaxError { line, message, hint }) => {
                loader.shaper.refuse(line, Problem::new("", message).hint(hint))
            }
        };
    }

    let mut config = loader.config;
    let mut content = content_beside(&config, open);
    content.append(&mut stored::move_large_content(&mut config));
    let has_cluster = loader.cluster_line.is_some();
    validate::config(&config, has_cluster, &mut report);
    hidden::warn_of_placeholders(&config, &mut report);
    let in_file_order = |problems: Vec<Problem>| {
        let mut problems: Vec<_> = problems.into_iter().map(|problem| problem.located(&origins)).collect();
        problems.sort_by(|one, other| one.origin.cmp(&other.origin));
        problems.dedup();
        problems
    };
    if report.problems.is_empty() {
        Ok(Loaded { config, warnings: in_file_order(report.warnings), origins, has_cluster, content })
    } else {
        Err(in_file_order(report.problems))
    }
}

/// A shown config has only the digests of large content. Files with those names, beside it, make it stand alone.
fn content_beside(config: &Config, open: Open) -> StoredContent {
    let mut found = StoredContent::new();
    for digest in config.cluster.stored_content() {
        if let Ok(crate::Content::File(bytes)) = open(&digest.to_string())
            && stored::digest_of(&bytes) == digest
        {
            found.insert(digest, Packed::of_compressed(&bytes));
        }
    }
    found
}

/// Their defaults depend on the pod ranges. A list that is empty or too long is left for validation to refuse.
fn fill_in_mask_sizes(network: &mut Network, are_given: bool) {
    let count = network.node_cidr_mask_sizes.len();
    if !are_given {
        network.node_cidr_mask_sizes.clear();
    } else if count == 0 || count > network.pod_cidrs.len() {
        return;
    }
    network.node_cidr_mask_sizes = network.node_prefixes();
}

struct Loader<'a> {
    shaper: Shaper<'a>,
    read: Read<'a>,
    open: Open<'a>,
    config: Config,
    cluster_line: Option<u64>,
}

impl Loader<'_> {
    fn document(&mut self, item: &Item, cluster: &Value, node: &Value) -> Option<()> {
        let Content::Map(entries) = &item.content else {
            let problem = Problem::new("", "a document must be a map of `key: value` lines");
            return self.shaper.refuse(item.line, problem.hint("`evenkeel config init` prints an example"));
        };
        let header = |key| entries.iter().find(|entry| entry.key == key).and_then(|e| Some((e.line, e.value.text()?)));
        // A document meant for another program would bury this one mistake under its unknown keys.
        if let Some((line, version)) = header("apiVersion").filter(|(_, version)| *version != API_VERSION) {
            let problem = Problem::new("apiVersion", format!("`{}` is not known", version.escape_debug()));
            return self.shaper.refuse(line, problem.hint(format!("this version of evenkeel reads {API_VERSION}")));
        }
        match header("kind").unwrap_or((item.line, "Cluster")) {
            (line, "Cluster") => {
                if let Some(first) = self.cluster_line.map(|first| self.shaper.lines.reference(first, line)) {
                    let problem = Problem::new("", format!("there is already a Cluster document, {first}"));
                    return self.shaper.refuse(line, problem.hint("join the two, or give this one `kind: Node`"));
                }
                self.cluster_line = Some(line);
                let mut value = self.shaper.value(item, cluster, "")?;
                self.inline_files(&mut value);
                if let Some(Value::Object(network)) = value.get_mut("network") {
                    flannel::resolve(network, &mut self.shaper, self.read);
                }
                let has_mask_sizes = value.pointer("/network/nodeCIDRMaskSizes").is_some_and(Value::is_array);
                self.config.cluster = self.typed(value, item.line)?;
                fill_in_mask_sizes(&mut self.config.cluster.network, has_mask_sizes);
            }
            (_, "Node") => {
                let path = format!("nodes.{}", self.config.nodes.len());
                self.shaper.origins.0.insert(path.clone(), self.shaper.origin(item.line));
                let mut value = self.shaper.value(item, node, &path)?;
                self.inline_host(&mut value, &format!("{path}.host"));
                let node = self.typed(value, item.line)?;
                self.config.nodes.push(node);
            }
            (line, kind) => {
                let problem = Problem::new("kind", format!("`{}` is not known", kind.escape_debug()));
                return self.shaper.refuse(line, problem.hint(suggest(kind, &["Cluster", "Node"])));
            }
        }
        Some(())
    }

    fn typed<T: DeserializeOwned>(&mut self, mut document: Value, line: u64) -> Option<T> {
        document.as_object_mut()?.retain(|key, _| key != "apiVersion" && key != "kind");
        serde_json::from_value(document)
            .map_or_else(|error| self.shaper.refuse(line, Problem::new("", error.to_string())), Some)
    }

    /// Replaces each `caFile` and the like with the file's content, so that the config stands alone on any node.
    fn inline_files(&mut self, cluster: &mut Value) {
        for (host, registry) in cluster.get_mut("registries").and_then(Value::as_object_mut).into_iter().flatten() {
            self.inline_keys(registry, &format!("registries.{host}"), &FILE_KEYS);
        }
        let cas = cluster.pointer_mut("/certificates/authorities").and_then(Value::as_object_mut);
        for (name, ca) in cas.into_iter().flatten() {
            self.inline_keys(ca, &format!("certificates.authorities.{name}"), &CA_FILE_KEYS);
        }
        if let Some(s3) = cluster.pointer_mut("/etcd/snapshots/s3") {
            self.inline_keys(s3, "etcd.snapshots.s3", &S3_FILE_KEYS);
        }
        if let Some(keys) = cluster.get_mut("keys") {
            self.inline_keys(keys, "keys", &KEYS_FILE_KEYS);
        }
        if let Some(recycler) = cluster.get_mut("recycler") {
            self.inline_keys(recycler, "recycler", &RECYCLER_FILE_KEYS);
        }
        self.inline_host(cluster, "host");
        for (name, addon) in cluster.get_mut("addons").and_then(Value::as_object_mut).into_iter().flatten() {
            let Value::Object(addon) = addon else { continue };
            inline::addon(addon, &format!("addons.{name}"), self.read, self.open, self.shaper.report);
        }
    }

    fn inline_host(&mut self, document: &mut Value, at: &str) {
        for (section, key) in [("files", "content"), ("staticPods", "manifest")] {
            let entries = document.pointer_mut(&format!("/host/{section}")).and_then(Value::as_object_mut);
            for (name, entry) in entries.into_iter().flatten() {
                self.inline_keys(entry, &format!("{at}.{section}.{name}"), &[key]);
            }
        }
    }

    fn inline_keys(&mut self, section: &mut Value, at: &str, keys: &[&str]) {
        let Value::Object(section) = section else { return };
        for &key in keys {
            let Some(Value::String(name)) = section.remove(&format!("{key}File")) else { continue };
            let path = format!("{at}.{key}");
            let file_path = format!("{path}File");
            if section.get(key).is_some_and(|value| !value.is_null()) {
                self.shaper.report.refuse(&file_path, format!("`{key}` is given too"), "keep one of the two");
                continue;
            }
            let text = if key == "content" { read_exactly(self.read, &name) } else { read_text(self.read, &name) };
            match text {
                Ok(whole) if ["ca", "certificate", "key", "content", "manifest", "hostPath", "nfs"].contains(&key) => {
                    section.insert(key.into(), whole.into());
                }
                // A password or a key ends before the line break that an editor adds.
                Ok(text) => {
                    section.insert(key.into(), text.trim_end_matches('\n').into());
                }
                Err(why) => self.shaper.report.refuse_file(&file_path, &name, &why),
            }
            if let Some(origin) = self.shaper.origins.0.get(&file_path).cloned() {
                self.shaper.origins.0.insert(path, origin);
            }
        }
    }
}

/// A host file is copied byte for byte, so it is not decoded.
fn read_exactly(read: Read, name: &str) -> Result<String, String> {
    String::from_utf8(read(name).map_err(|error| error.to_string())?).map_err(|_| "it is not UTF-8 text".into())
}

pub fn read_text(read: Read, name: &str) -> Result<String, String> {
    let bytes = read(name).map_err(|error| error.to_string())?;
    let text = text::decode(&bytes).map_err(|_| "it is not text")?;
    if text.trim().is_empty() { Err("it is empty".into()) } else { Ok(text.replace("\r\n", "\n")) }
}
