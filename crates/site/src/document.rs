//! One document, and the reading of its metadata.

use std::{collections::BTreeMap, fmt};

use evenkeel_config::suggest;

use crate::{
    findings::{Fault, Findings},
    path::Path,
    secrets,
    value::{Content, Reading, Value, typed},
};

pub const ORDINARY: &str = "metadata/Document/v1";
const CONTROL: &str = "metadata/Control/v1";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    pub schema: String,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Ordinary,
    Control,
    /// A document of a plain config file.
    Plain,
}

pub struct Document {
    pub id: Id,
    pub line: u64,
    pub form: Form,
    /// As it was written.
    pub metadata: Value,
    pub rules: Rules,
    pub data: Value,
    /// A fault in it, or in what it takes from, has been reported.
    pub is_broken: bool,
    /// It lacks a value whose source was allowed to be missing.
    pub is_incomplete: bool,
}

/// What an ordinary document's metadata says.
#[derive(Default)]
pub struct Rules {
    pub is_encrypted: bool,
    pub is_abstract: bool,
    pub is_replacement: bool,
    /// With its line.
    pub layer: Option<(String, u64)>,
    pub labels: BTreeMap<String, String>,
    pub selector: BTreeMap<String, String>,
    pub actions: Vec<Action>,
    pub substitutions: Vec<Substitution>,
}

pub struct Action {
    pub line: u64,
    pub method: Method,
    pub path: Path,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Merge,
    Replace,
    Delete,
}

pub struct Substitution {
    pub line: u64,
    pub source: Id,
    pub path: Path,
    pub pattern: Option<String>,
    pub group: usize,
    pub destinations: Vec<Destination>,
}

pub struct Destination {
    pub line: u64,
    pub path: Path,
    pub pattern: Option<String>,
    /// How many levels below the path the pattern is looked for.
    pub depth: Option<usize>,
}

impl Id {
    pub fn new(schema: &str, name: &str) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} `{}`", self.schema.escape_debug(), self.name.escape_debug())
    }
}

impl Document {
    pub fn new(id: Id, line: u64, form: Form, metadata: Value, data: Value) -> Self {
        Self { id, line, form, metadata, data, rules: Rules::default(), is_broken: false, is_incomplete: false }
    }

    /// `None` if not even the schema and name can be read.
    pub fn read(whole: Value, findings: &mut Findings) -> Option<Self> {
        let before = findings.problems.len();
        let line = whole.line;
        let mut reader = Reader(findings);
        reader.keys(&whole, "a document", &["schema", "metadata", "data"])?;
        let schema = reader.required(&whole, "schema").and_then(|schema| reader.schema(schema));
        let metadata = reader.required(&whole, "metadata")?;
        let kinds = [(ORDINARY, Form::Ordinary), (CONTROL, Form::Control)];
        let form = reader.required(metadata, "schema").and_then(|kind| reader.choice(kind, &kinds));
        let rules = if form == Some(Form::Ordinary) { reader.rules(metadata) } else { None };
        let name = reader.required(metadata, "name").and_then(|name| reader.text(name, "name"));
        let id = Id { schema: schema?, name: name? };

        let Content::Map(mut parts) = whole.content else { return None };
        let mut data = parts.remove("data").unwrap_or(Value::new(line, Content::Null));
        let rules = rules.unwrap_or_default();
        if rules.is_encrypted || secrets::PRIVATE.contains(&id.schema.as_str()) {
            data.mark_secret();
        }
        let document = Self::new(id, line, form.unwrap_or(Form::Ordinary), parts.remove("metadata")?, data);
        Some(Self { rules, is_broken: findings.problems.len() > before, ..document })
    }
}

/// Each method reports what it cannot read, and then returns nothing.
pub struct Reader<'a>(pub &'a mut Findings);

impl Reader<'_> {
    fn refuse<T>(&mut self, at: &Value, message: String, hint: impl Into<String>) -> Option<T> {
        self.0.take(Err(Fault::new(at.line, message, hint)))
    }

    pub fn map<'v>(&mut self, value: &'v Value, what: &str) -> Option<&'v BTreeMap<String, Value>> {
        value.map().or_else(|| self.refuse(value, format!("{what} must be a map"), "write `key: value` lines"))
    }

    pub fn keys(&mut self, value: &Value, what: &str, known: &[&str]) -> Option<()> {
        for (key, value) in self.map(value, what)?.iter().filter(|(key, _)| !known.contains(&key.as_str())) {
            self.refuse::<()>(
                value,
                format!("{what} has the unknown key `{}`", key.escape_debug()),
                suggest(key, known),
            );
            if let Some(meant) = known.iter().find(|known| known.eq_ignore_ascii_case(key)) {
                self.0.miscased_keys.insert((*meant).into());
            }
        }
        Some(())
    }

    pub fn required<'v>(&mut self, map: &'v Value, key: &str) -> Option<&'v Value> {
        if let Some(found) = map.field(key) {
            return Some(found);
        }
        let is_miscased =
            map.map().into_iter().flatten().any(|(other, _)| other != key && other.eq_ignore_ascii_case(key));
        if is_miscased && self.0.miscased_keys.contains(key) {
            return None;
        }
        let hint = if is_miscased { "mind the case of its letters" } else { "add it" };
        self.refuse(map, format!("`{key}` is missing"), hint)
    }

    pub fn text(&mut self, value: &Value, key: &str) -> Option<String> {
        let text = value.text().filter(|text| !text.is_empty()).map(String::from);
        text.or_else(|| self.refuse(value, format!("`{key}` must be text"), "put it in quotes"))
    }

    fn schema(&mut self, value: &Value) -> Option<String> {
        let text = self.text(value, "schema")?;
        let is_version =
            |part: &str| part.strip_prefix('v').is_some_and(|number| number.starts_with(|c: char| c.is_ascii_digit()));
        match text.split('/').collect::<Vec<_>>()[..] {
            [group, kind, version] if !group.is_empty() && !kind.is_empty() && is_version(version) => Some(text),
            _ => self.refuse(value, format!("`{}` is not a schema", text.escape_debug()), "write group/Kind/v1"),
        }
    }

    fn choice<T: Copy>(&mut self, value: &Value, choices: &[(&str, T)]) -> Option<T> {
        let text = value.text().unwrap_or_default();
        choices.iter().find(|(name, _)| *name == text).map(|(_, choice)| *choice).or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.refuse(value, format!("`{}` is not known", text.escape_debug()), suggest(text, &names))
        })
    }

    pub fn switch(&mut self, map: &Value, key: &str) -> bool {
        let read = |value: &Value| {
            let switch = value.text().and_then(|text| typed(text, Reading::Deckhand)?.as_bool());
            switch.or_else(|| self.refuse(value, format!("`{key}` must be a boolean"), "write true or false"))
        };
        map.field(key).and_then(read).unwrap_or(false)
    }

    fn number(&mut self, value: &Value, key: &str, least: i64) -> Option<i64> {
        let number = value.text().and_then(|text| text.parse().ok()).filter(|number| *number >= least);
        number
            .or_else(|| self.refuse(value, format!("`{key}` must be a whole number"), format!("give {least} or more")))
    }

    pub fn list<T>(&mut self, map: &Value, key: &str, mut read: impl FnMut(&mut Self, &Value) -> Option<T>) -> Vec<T> {
        match map.field(key).map(|value| (value, &value.content)) {
            None => Vec::new(),
            Some((_, Content::List(items))) => items.iter().filter_map(|item| read(self, item)).collect(),
            Some((value, _)) => {
                self.refuse(value, format!("`{key}` must be a list"), "start each item with `- `").unwrap_or_default()
            }
        }
    }

    fn labels(&mut self, map: &Value, key: &str) -> BTreeMap<String, String> {
        let labels = map.field(key).and_then(|labels| self.map(labels, &format!("`{key}`")));
        // `true` and `True` are one label to YAML.
        let text = |value: &Value| match value.to_json(Reading::Exact) {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        labels.into_iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
    }

    fn path(&mut self, map: &Value) -> Option<Path> {
        let value = self.required(map, "path")?;
        let text = self.text(value, "path")?;
        let refuse = |why| format!("`{}` is not a path: {why}", text.escape_debug());
        let hint = "write it as .a.b[0], with quotes around a key that has a dot";
        Path::parse(&text).map_or_else(|why| self.refuse(value, refuse(why), hint), Some)
    }

    fn rules(&mut self, metadata: &Value) -> Option<Rules> {
        let known = ["schema", "name", "labels", "replacement", "layeringDefinition", "substitutions", "storagePolicy"];
        self.keys(metadata, "`metadata`", &known)?;
        let policy = self.required(metadata, "storagePolicy");
        let policy = policy.and_then(|policy| self.choice(policy, &[("cleartext", false), ("encrypted", true)]));
        let mut rules = Rules {
            is_encrypted: policy.unwrap_or(true),
            is_replacement: self.switch(metadata, "replacement"),
            labels: self.labels(metadata, "labels"),
            substitutions: self.list(metadata, "substitutions", Self::substitution),
            ..Rules::default()
        };
        let layering = self.required(metadata, "layeringDefinition")?;
        self.keys(layering, "`layeringDefinition`", &["layer", "abstract", "parentSelector", "actions"])?;
        rules.layer = self.required(layering, "layer").and_then(|layer| Some((self.text(layer, "layer")?, layer.line)));
        rules.is_abstract = self.switch(layering, "abstract");
        rules.selector = self.labels(layering, "parentSelector");
        let before = self.0.problems.len();
        rules.actions = self.list(layering, "actions", Self::action);
        if rules.selector.is_empty() != rules.actions.is_empty() && self.0.problems.len() == before {
            let hint = "give both, as in `actions: [{method: merge, path: .}]`, or neither";
            self.refuse::<()>(layering, "`parentSelector` and `actions` come together".into(), hint);
        }
        Some(rules)
    }

    fn action(&mut self, action: &Value) -> Option<Action> {
        self.keys(action, "an action", &["method", "path"])?;
        let methods = [("merge", Method::Merge), ("replace", Method::Replace), ("delete", Method::Delete)];
        let method = self.required(action, "method").and_then(|method| self.choice(method, &methods));
        Some(Action { line: action.line, path: self.path(action)?, method: method? })
    }

    fn substitution(&mut self, whole: &Value) -> Option<Substitution> {
        self.keys(whole, "a substitution", &["src", "dest"])?;
        let destinations = match self.required(whole, "dest") {
            Some(Value { content: Content::List(_), .. }) => self.list(whole, "dest", Self::destination),
            one => Vec::from_iter(one.and_then(|one| self.destination(one))),
        };
        let source = self.required(whole, "src")?;
        // Deckhand shares a value between documents unless told `deepcopy`. Here each always has its own.
        self.keys(source, "`src`", &["schema", "name", "path", "pattern", "match_group", "deepcopy"])?;
        let schema = self.required(source, "schema").and_then(|schema| self.schema(schema));
        let name = self.required(source, "name").and_then(|name| self.text(name, "name"));
        let group = source.field("match_group").and_then(|group| self.number(group, "match_group", 0));
        Some(Substitution {
            line: source.line,
            path: self.path(source)?,
            source: Id { schema: schema?, name: name? },
            pattern: source.field("pattern").and_then(|pattern| self.text(pattern, "pattern")),
            group: group.and_then(|group| group.try_into().ok()).unwrap_or(0),
            destinations,
        })
    }

    fn destination(&mut self, whole: &Value) -> Option<Destination> {
        self.keys(whole, "`dest`", &["path", "pattern", "recurse"])?;
        let depth = whole.field("recurse").and_then(|recurse| {
            self.keys(recurse, "`recurse`", &["depth"])?;
            let depth = recurse.field("depth").map_or(Some(-1), |depth| self.number(depth, "depth", -1))?;
            Some(depth.try_into().unwrap_or(usize::MAX))
        });
        let pattern = whole.field("pattern").and_then(|pattern| self.text(pattern, "pattern"));
        Some(Destination { line: whole.line, path: self.path(whole)?, pattern, depth })
    }
}
