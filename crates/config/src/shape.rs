//! Turns a YAML tree into the JSON that the types read, by following the schema.
//!
//! A value that does not fit is reported and left out, and the walk goes on, so one run finds every mistake.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Map, Number, Value};

use crate::{
    Lines, Origin, Origins, Problem, flag_name,
    report::{Report, did_you_mean, join, suggest},
    schema::{self, FILE_NAME, FLAG_VALUES, JSON_OBJECT},
    yaml::{Content, Entry, Item},
};

pub struct Shaper<'a> {
    pub lines: &'a Lines,
    /// A site's files are in several directories, so a file name is resolved against the directory of the file that
    /// gives it.
    pub is_site: bool,
    pub origins: &'a mut Origins,
    pub report: &'a mut Report,
    /// Every kind of document, for telling where a misplaced key belongs.
    pub kinds: &'a [&'a Value],
}

impl Shaper<'_> {
    pub fn origin(&self, line: u64) -> Origin {
        self.lines.origin(line)
    }

    pub fn refuse<T>(&mut self, line: u64, problem: Problem) -> Option<T> {
        self.report.problems.push(Problem { origin: Some(self.origin(line)), ..problem });
        None
    }

    fn mismatch<T>(&mut self, item: &Item, path: &str, wanted: &str, hint: &str) -> Option<T> {
        let found = match item.content {
            Content::Blank | Content::Null => "nothing",
            Content::Plain(_) | Content::Quoted(_) => "a single value",
            Content::List(_) => "a list",
            Content::Map(_) => "a map",
        };
        // A nested block starts on the line after its key, and the key is what the operator looks for.
        let origin = self.origins.0.get(path).cloned().or_else(|| Some(self.origin(item.line)));
        let problem = Problem::new(path, format!("expected {wanted}, found {found}")).hint(hint);
        self.report.problems.push(Problem { origin, ..problem });
        None
    }

    pub fn value(&mut self, item: &Item, schema: &Value, path: &str) -> Option<Value> {
        if schema["format"] == FLAG_VALUES {
            return self.flag_values(item, path);
        }
        if schema["format"] == JSON_OBJECT {
            return self.untyped(item, path);
        }
        if item.is_null() && allows(schema, "null") {
            return Some(Value::Null);
        }
        // An optional value is written as a choice between the value and null.
        let schema = schema["anyOf"].get(0).unwrap_or(schema);
        if allows(schema, "object") {
            self.object(item, schema, path)
        } else if allows(schema, "array") {
            self.list(item, path, |this, item, path| this.value(item, &schema["items"], path))
        } else if allows(schema, "string") {
            self.string(item, schema, path)
        } else if allows(schema, "integer") {
            self.integer(item, schema, path)
        } else if allows(schema, "boolean") {
            self.boolean(item, path)
        } else {
            self.untyped(item, path)
        }
    }

    fn object(&mut self, item: &Item, schema: &Value, path: &str) -> Option<Value> {
        let entries = match &item.content {
            Content::Map(entries) => entries.as_slice(),
            // A section whose lines are all commented out.
            Content::Blank | Content::Null => &[],
            _ if path.ends_with(".args") => return self.mismatch(item, path, "a map", "write `--flag: value` lines"),
            _ => return self.mismatch(item, path, "a map", "write `key: value` lines, with a space after the colon"),
        };
        let mut flags = None;
        if schema["additionalProperties"]["format"] == FLAG_VALUES {
            let with_dashes = |entry: &Entry| Entry { key: flag_name(&entry.key), ..entry.clone() };
            flags = Some(Vec::from_iter(entries.iter().map(with_dashes)));
        }
        let object = self.entries(flags.as_deref().unwrap_or(entries), path, |this, entry, path| {
            let key_format = schema["propertyNames"]["format"].as_str();
            if let Some(message) = key_format.and_then(|format| schema::format_error(format, &entry.key)) {
                return this.refuse(entry.line, Problem::new(path, message));
            }
            match (schema["properties"].get(&entry.key), &schema["additionalProperties"]) {
                (None, Value::Bool(false)) => this.unknown_key(entry, schema, path),
                (Some(field), _) | (None, field) => this.value(&entry.value, field, path),
            }
        });
        let mut complete = true;
        for key in strings(&schema["required"]).filter(|key| !object.contains_key(*key)) {
            complete = false;
            if !entries.iter().any(|entry| entry.key == key) {
                self.refuse::<()>(item.line, Problem::new(path, format!("`{key}` is missing")).hint("add it"));
            }
        }
        complete.then_some(Value::Object(object))
    }

    fn entries(
        &mut self,
        entries: &[Entry],
        path: &str,
        mut shape: impl FnMut(&mut Self, &Entry, &str) -> Option<Value>,
    ) -> Map<String, Value> {
        let mut object = Map::new();
        let mut earlier: BTreeMap<&str, &Entry> = BTreeMap::new();
        for entry in entries {
            let path = join(path, entry.key.replace(char::is_control, "\u{fffd}"));
            if let Some(first) = earlier.get(entry.key.as_str()) {
                // One flag can be written with and without its dashes.
                if first.value.is_same_as(&entry.value) {
                    continue;
                }
                let problem = Problem::new(
                    path,
                    format!("this key is already {}, with another value", self.lines.reference(first.line, entry.line)),
                );
                self.refuse::<()>(entry.line, problem.hint("keep one of the two, or join them"));
                continue;
            }
            earlier.insert(&entry.key, entry);
            self.origins.0.insert(path.clone(), self.origin(entry.line));
            if entry.key.contains(char::is_control) {
                self.refuse::<()>(entry.line, Problem::new(path, "a key cannot hold a control character"));
            } else if let Some(value) = shape(self, entry, &path) {
                object.insert(entry.key.clone(), value);
            }
        }
        object
    }

    fn unknown_key(&mut self, entry: &Entry, schema: &Value, path: &str) -> Option<Value> {
        let key = &entry.key;
        let known: Vec<&str> = properties(schema).map(|(key, _)| key.as_str()).collect();

        let section = properties(schema).find(|(_, field)| field["properties"].get(key).is_some());
        let kind = self.kinds.iter().find(|kind| kind["properties"].get(key).is_some());
        let hint = match (section, kind.and_then(|kind| kind["title"].as_str())) {
            _ if key.contains('\u{a0}') => "it holds a no-break space, as pasted text can; type ordinary ones".into(),
            _ if key.contains(':') => "put a space after the colon".into(),
            _ if did_you_mean(key, &known).is_some() => suggest(key, &known),
            (Some((section, _)), _) => format!("it belongs under a key such as `{section}`; check the indentation"),
            (None, Some(kind)) => format!("it belongs at the top level of a document with `kind: {kind}`"),
            (None, None) => suggest(key, &known),
        };
        self.refuse(entry.line, Problem::new(path, "unknown key").hint(hint))
    }

    /// A list with a bad item is left out whole, because a gap would shift the paths of the items after it.
    fn list(
        &mut self,
        item: &Item,
        path: &str,
        mut shape: impl FnMut(&mut Self, &Item, &str) -> Option<Value>,
    ) -> Option<Value> {
        let items = match &item.content {
            Content::List(items) => items.as_slice(),
            Content::Blank | Content::Null => &[],
            _ => return self.mismatch(item, path, "a list", "put it in brackets, or start each item with `- `"),
        };
        let mut values = Vec::new();
        for (index, item) in items.iter().enumerate() {
            let path = join(path, index);
            self.origins.0.insert(path.clone(), self.origin(item.line));
            values.push(shape(self, item, &path));
        }
        values.into_iter().collect()
    }

    fn text<'i>(&mut self, item: &'i Item, path: &str) -> Option<&'i str> {
        match item.text() {
            Some(text) if text.contains('\0') => {
                self.refuse(item.line, Problem::new(path, "a value cannot hold a NUL character").hint("remove it"))
            }
            Some(text) => Some(text),
            None if item.is_null() => self.mismatch(item, path, "a value", "give one, or remove the line"),
            None => self.mismatch(item, path, "a single value", "put it in quotes if it is meant as text"),
        }
    }

    fn string(&mut self, item: &Item, schema: &Value, path: &str) -> Option<Value> {
        let text = self.text(item, path)?;
        if self.is_site && schema["format"] == FILE_NAME {
            return Some(Path::new(&self.origin(item.line).file).with_file_name(text).to_string_lossy().into());
        }
        let choices = choices(schema);
        if !choices.is_empty() && !choices.contains(&text) {
            let problem = Problem::new(path, format!("`{}` is not known", text.escape_debug()));
            return self.refuse(item.line, problem.hint(suggest(text, &choices)));
        }
        match schema["format"].as_str().and_then(|format| schema::format_error(format, text)) {
            Some(message) => self.refuse(item.line, Problem::new(path, message)),
            None => Some(text.into()),
        }
    }

    fn integer(&mut self, item: &Item, schema: &Value, path: &str) -> Option<Value> {
        let text = self.text(item, path)?;
        let max = schema["maximum"].as_u64().unwrap_or(u64::MAX);
        match text.parse::<u64>() {
            Ok(number) if number <= max => Some(number.into()),
            _ => {
                let message = format!("`{}` is not a whole number from 0 to {max}", text.escape_debug());
                self.refuse(item.line, Problem::new(path, message))
            }
        }
    }

    fn boolean(&mut self, item: &Item, path: &str) -> Option<Value> {
        let text = self.text(item, path)?;
        boolean(text).map(Value::Bool).or_else(|| {
            let problem = Problem::new(path, format!("`{}` is not a boolean", text.escape_debug()));
            self.refuse(item.line, problem.hint("write true or false"))
        })
    }

    fn flag_values(&mut self, item: &Item, path: &str) -> Option<Value> {
        match item.content {
            // It could mean "pass the flag" as well as "remove it".
            Content::Blank => self.mismatch(item, path, "a value", "write `true` for a switch, or `null` to remove it"),
            Content::Null | Content::List(_) => {
                self.list(item, path, |this, item, path| this.text(item, path).map(Value::from))
            }
            _ => self.text(item, path).map(|text| [text].into()),
        }
    }

    /// A part of a component's own config, where only the way it is written tells a value's type.
    fn untyped(&mut self, item: &Item, path: &str) -> Option<Value> {
        match &item.content {
            Content::Blank => self.mismatch(item, path, "a value", "give one, or write `null` to remove the key"),
            Content::Null => Some(Value::Null),
            Content::Quoted(_) => self.text(item, path).map(Value::from),
            Content::Plain(text) if has_leading_zero(text) => {
                let problem = Problem::new(path, "a number with a leading zero could be octal or decimal");
                self.refuse(item.line, problem.hint("drop the zero, start it with 0o for octal, or put it in quotes"))
            }
            Content::Plain(text) => Some(match (boolean(text), number(text)) {
                (Some(boolean), _) => boolean.into(),
                (_, Some(number)) => number.into(),
                _ => text.as_str().into(),
            }),
            Content::List(_) => self.list(item, path, Self::untyped),
            Content::Map(entries) => {
                Some(self.entries(entries, path, |this, entry, path| this.untyped(&entry.value, path)).into())
            }
        }
    }
}

/// YAML 1.2's booleans: `yes`, `no`, `on` and `off` are text.
fn boolean(text: &str) -> Option<bool> {
    match text {
        "true" | "True" | "TRUE" => Some(true),
        "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

fn has_leading_zero(text: &str) -> bool {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    digits.len() > 1 && digits.starts_with('0') && digits.bytes().all(|byte| byte.is_ascii_digit())
}

fn number(text: &str) -> Option<Number> {
    let in_base = |prefix, base| u64::from_str_radix(text.strip_prefix(prefix)?, base).ok();
    let unsigned = text.parse().ok().or_else(|| in_base("0x", 16)).or_else(|| in_base("0o", 8));
    unsigned.map(Number::from).or_else(|| text.parse::<i64>().ok().map(Number::from)).or_else(|| {
        // A whole number too large for 64 bits stays text, and keeps its digits.
        if text.contains(['.', 'e', 'E']) { Number::from_f64(text.parse().ok()?) } else { None }
    })
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

/// The string, or the strings of the list.
fn strings(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str)
}

fn alternatives(schema: &Value) -> impl Iterator<Item = &Value> {
    ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten()
}

fn allows(schema: &Value, kind: &str) -> bool {
    strings(&schema["type"]).any(|allowed| allowed == kind) || alternatives(schema).any(|one| allows(one, kind))
}

fn choices(schema: &Value) -> Vec<&str> {
    strings(&schema["enum"]).chain(strings(&schema["const"])).chain(alternatives(schema).flat_map(choices)).collect()
}
