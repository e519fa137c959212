//! The site's `Cluster` and `Node` documents, and the config that they make.

use evenkeel_config::{API_VERSION, Loaded, Open, PLACEHOLDER, Problem, Read, flag_name, suggest, yaml};

use crate::{
    Site,
    catalogue::{self, CATALOGUE},
    document::{Document, Form, Id, ORDINARY},
    findings::{Fault, Findings, in_file_order},
    path::{Path, Segment},
    secrets,
    value::{Content, Value, insert_once},
};

pub const CLUSTER: &str = "evenkeel/Cluster/v1";
pub const NODE: &str = "evenkeel/Node/v1";

pub fn is_config(id: &Id) -> bool {
    id.schema == CLUSTER || id.schema == NODE
}

/// A document of a plain config file, as one of a site.
pub fn plain_document(mut data: Value, has_our_version: bool) -> Result<Document, Fault> {
    let line = data.line;
    let Content::Map(map) = &mut data.content else {
        let hint = "give it `schema`, `metadata` and `data`, or `kind: Cluster` or `kind: Node`";
        return Err(Fault::new(line, "a document must be a map of `key: value` lines", hint));
    };
    if let Some(version) = map.remove("apiVersion")
        && !has_our_version
    {
        let message = format!("the apiVersion `{}` is not known", version.text().unwrap_or_default().escape_debug());
        return Err(Fault::new(version.line, message, format!("this version of evenkeel reads {API_VERSION}")));
    }
    let kind = map.remove("kind").unwrap_or(Value::of_text(line, "Cluster"));
    let id = match kind.text().unwrap_or_default() {
        "Cluster" => Id::new(CLUSTER, "cluster"),
        "Node" => Id::new(NODE, data.field("name").and_then(Value::text).unwrap_or("node")),
        other => {
            let message = format!("the kind `{}` is not known", other.escape_debug());
            return Err(Fault::new(kind.line, message, suggest(other, &["Cluster", "Node"])));
        }
    };
    let metadata = [("schema", ORDINARY), ("name", &id.name), ("storagePolicy", "cleartext")];
    let metadata = Value::of_entries(line, metadata.map(|(key, text)| (key, Value::of_text(line, text))));
    Ok(Document::new(id, line, Form::Plain, metadata, data))
}

/// Whether these keys lead to a map of flags.
fn leads_to_flags(keys: &[Segment]) -> bool {
    let is = |at: usize, wanted: &str| matches!(&keys[at], Segment::Key(key) if key == wanted);
    match keys.len() {
        3 => is(0, "components") && is(2, "args"),
        4 => is(0, "etcd") && is(1, "datastores") && is(3, "args"),
        _ => false,
    }
}

/// Before layering, so that `max-pods` in a child overrules `--max-pods` in its parent.
pub fn put_dashes_on_flags(document: &mut Document, findings: &mut Findings) {
    fn in_data(value: &mut Value, at: &Path, findings: &mut Findings) {
        let Content::Map(map) = &mut value.content else { return };
        if leads_to_flags(&at.0) {
            for (flag, value) in std::mem::take(map) {
                let flag = flag_name(&flag);
                if !map.get(&flag).is_some_and(|first| first.to_item().is_same_as(&value.to_item())) {
                    insert_once(map, flag, value, findings);
                }
            }
        } else if at.0.len() < 4 {
            for (key, value) in map {
                in_data(value, &at.then(Segment::Key(key.clone())), findings);
            }
        }
    }
    in_data(&mut document.data, &Path::default(), findings);
    let rules = &mut document.rules;
    let destinations = rules.substitutions.iter_mut().flat_map(|rule| &mut rule.destinations).map(|to| &mut to.path);
    rules.actions.iter_mut().map(|action| &mut action.path).chain(destinations).for_each(put_dashes_in_path);
}

pub fn put_dashes_in_path(Path(steps): &mut Path) {
    let flag = (0..steps.len()).find(|at| leads_to_flags(&steps[..*at]));
    if let Some(Segment::Key(flag)) = flag.and_then(|at| steps.get_mut(at)) {
        *flag = flag_name(flag);
    }
}

/// The file names given under `valuesFile`, `manifestsFrom` and the like.
pub fn names_of_files(value: &Value) -> Vec<&str> {
    let entries = value.map().into_iter().flatten().filter(|(key, _)| !["values", "config"].contains(&key.as_str()));
    let names = entries.flat_map(|(key, value)| match value.text() {
        Some(name) if key.ends_with("File") || key.ends_with("From") => vec![name],
        _ => names_of_files(value),
    });
    // A name such as `.` would include the very file that gives it.
    names.filter(|name| name.split('/').any(|part| !["", ".", ".."].contains(&part))).collect()
}

fn as_plain(document: &Document) -> yaml::Item {
    let line = document.line;
    let mut data = document.data.clone();
    if data.is_null() {
        data = Value::of_entries(line, []);
    }
    if let Content::Map(map) = &mut data.content {
        let is_node = document.id.schema == NODE;
        map.insert("kind".into(), Value::of_text(line, if is_node { "Node" } else { "Cluster" }));
        if is_node && document.form != Form::Plain {
            map.entry("name".into()).or_insert(Value::of_text(line, &document.id.name));
        }
    }
    Value { line, ..data }.to_item()
}

impl Site {
    pub fn has_config(&self) -> bool {
        self.documents.iter().any(|document| is_config(&document.id))
    }

    /// The config, or every fault of the site: those of its rendering, its keys and its config.
    pub fn load(&self, read: Read, open: Open, now: i64) -> Result<Loaded, Vec<Problem>> {
        let lines = &self.findings.lines;
        let mut findings = self.findings.clone();
        let known = [CLUSTER, NODE, CATALOGUE];
        for Document { id, line, .. } in &self.documents {
            if id.schema.to_lowercase().starts_with("evenkeel/") && !known.contains(&id.schema.as_str()) {
                let message = format!("the schema `{}` is not known", id.schema.escape_debug());
                findings.refuse(Fault::new(*line, message, suggest(&id.schema, &known)));
            }
        }
        secrets::check_pairs(self, &mut findings);
        catalogue::read(self, &mut findings).warn_of_outdated(self, now, &mut findings);

        let usable = self.documents.iter().filter(|document| is_config(&document.id) && !document.is_broken);
        let items: Vec<_> = usable.map(as_plain).collect();
        let loaded =
            if items.is_empty() { Ok(Loaded::default()) } else { evenkeel_config::load_site(items, lines, read, open) };
        let is_incomplete = self.documents.iter().any(|document| is_config(&document.id) && document.is_incomplete);
        let loaded = loaded.or_else(|problems| {
            let (follow_on, own): (Vec<_>, Vec<_>) =
                problems.into_iter().partition(|problem| is_incomplete && self.is_beside_a_gap(problem));
            if own.is_empty() { Ok(Loaded { warnings: follow_on, ..Loaded::default() }) } else { Err(own) }
        });
        match loaded {
            Ok(mut loaded) if findings.problems.is_empty() => {
                loaded.warnings = self.without_secrets([findings.warnings, loaded.warnings].concat());
                Ok(loaded)
            }
            other => Err(self.without_secrets([findings.problems, other.err().unwrap_or_default()].concat())),
        }
    }

    /// Whether the problem is in a section into which a missing source would have put a value.
    fn is_beside_a_gap(&self, problem: &Problem) -> bool {
        let in_document = problem.path.strip_prefix("nodes.").and_then(|rest| rest.split_once('.'));
        let path = format!("{}.", in_document.map_or(problem.path.as_str(), |(_, path)| path));
        self.gaps.iter().any(|Path(steps)| {
            let section = steps.iter().take(steps.len().saturating_sub(1).max(1)).map(|step| match step {
                Segment::Key(key) => format!("{key}."),
                Segment::Index(index) => format!("{index}."),
            });
            path.starts_with(&section.collect::<String>())
        })
    }

    /// A message about a value can quote it, and a substitution may have put a secret there.
    pub fn without_secrets(&self, mut problems: Vec<Problem>) -> Vec<Problem> {
        /// Hiding a shorter secret would garble the messages, and reveal more than it hides.
        const SHORTEST: usize = 4;
        if problems.is_empty() {
            return problems;
        }
        let texts = self.documents.iter().flat_map(|document| document.data.secret_texts());
        let mut secrets: Vec<_> =
            texts.flat_map(str::lines).map(str::trim).filter(|line| line.len() >= SHORTEST).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        for secret in secrets {
            let escaped = secret.escape_debug().to_string();
            for text in problems.iter_mut().flat_map(|problem| problem.hint.iter_mut().chain([&mut problem.message])) {
                if text.contains(secret) || text.contains(&escaped) {
                    *text = text.replace(secret, PLACEHOLDER).replace(&escaped, PLACEHOLDER);
                }
            }
        }
        in_file_order(problems)
    }
}
