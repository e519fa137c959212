//! Writes rendered documents as YAML or JSON.
//!
//! A serializer would turn `1.30` into `1.3`, and could not say beside each value where it came from.

use std::fmt::Write;

use evenkeel_config::{Lines, PLACEHOLDER, hide};
use serde_json::{Map, Value as Json, json};

use crate::{
    Site,
    config::{self, NODE},
    document::{Document, Form},
    path::{Path, Segment},
    value::{Content, Reading, Value, typed},
};

#[derive(Clone, Copy, Default)]
pub struct Detail {
    /// Where each value came from.
    pub origins: bool,
    pub secrets: bool,
}

impl Site {
    pub fn to_yaml(&self, detail: Detail) -> String {
        let lines = detail.origins.then_some(&self.findings.lines);
        let one = |document: &Document| {
            yaml(&document.id.schema, &self.metadata_of(document), &data_of(document, detail), lines)
        };
        self.documents.iter().map(one).collect()
    }

    pub fn to_json(&self, detail: Detail) -> Json {
        let one = |document: &Document| {
            let reading = if config::is_config(&document.id) { Reading::Exact } else { Reading::Octal };
            let mut metadata = self.metadata_of(document).to_json(Reading::Exact);
            let data = data_of(document, detail);
            metadata["name"] = document.id.name.as_str().into();
            let mut whole = json!({"schema": document.id.schema});
            whole["metadata"] = metadata;
            whole["data"] = data.to_json(reading);
            if detail.origins {
                let mut origins = Map::new();
                gather_origins(&data, &Path::default(), &self.findings.lines, &mut origins);
                whole["origins"] = origins.into();
            }
            whole
        };
        self.documents.iter().map(one).collect()
    }

    fn metadata_of(&self, document: &Document) -> Value {
        let mut metadata = document.metadata.clone();
        let line = document.line;
        let mut set = |keys: &[&str], text: &str| {
            if let Some(place) = Path::of_keys(keys).make(&mut metadata, line) {
                *place = Value::of_text(line, text);
            }
        };
        if document.rules.is_encrypted {
            set(&["storagePolicy"], "encrypted");
        }
        if document.form == Form::Plain {
            set(&["layeringDefinition", "layer"], &self.layer);
        }
        metadata
    }
}

fn data_of(document: &Document, detail: Detail) -> Value {
    let mut data = document.data.clone();
    if !detail.secrets {
        hide_secrets(&mut data);
        if config::is_config(&document.id) {
            hide_as_in_a_config(&mut data, if document.id.schema == NODE { "nodes.0." } else { "" }, "");
        }
    }
    data
}

fn hide_secrets(value: &mut Value) {
    if value.is_secret {
        value.content = Content::Text(PLACEHOLDER.into());
    } else {
        value.children_mut().for_each(hide_secrets);
    }
}

/// `at` is the value's path, with a dot after each part.
fn hide_as_in_a_config(value: &mut Value, at: &str, key: &str) {
    match &mut value.content {
        Content::Map(map) => {
            for (key, child) in map {
                hide_as_in_a_config(child, &format!("{at}{key}."), key);
            }
        }
        Content::List(items) => {
            for (index, child) in items.iter_mut().enumerate() {
                hide_as_in_a_config(child, &format!("{at}{index}."), key);
            }
        }
        Content::Plain(text) | Content::Text(text) => {
            let shown = hide(at.trim_end_matches('.'), key, text);
            if shown != *text {
                value.content = Content::Text(shown);
            }
        }
        Content::Blank | Content::Null => {}
    }
}

fn origins(value: &Value, lines: &Lines) -> Vec<String> {
    [value.line].iter().chain(&value.filled_from).map(|line| lines.origin(*line).to_string()).collect()
}

fn gather_origins(value: &Value, at: &Path, lines: &Lines, all: &mut Map<String, Json>) {
    let mut inside = |step, value| gather_origins(value, &at.then(step), lines, all);
    match &value.content {
        Content::Map(map) if !map.is_empty() => {
            for (key, child) in map {
                inside(Segment::Key(key.clone()), child);
            }
        }
        Content::List(items) if !items.is_empty() => {
            for (index, child) in items.iter().enumerate() {
                inside(Segment::Index(index), child);
            }
        }
        _ => drop(all.insert(at.to_string(), origins(value, lines).into())),
    }
}

/// One document. With `lines`, each value of its data has its origin beside it.
pub fn yaml(schema: &str, metadata: &Value, data: &Value, lines: Option<&Lines>) -> String {
    let mut out = format!("---\nschema: {}\nmetadata:", string(schema));
    write_value(&mut out, metadata, 2, None);
    out += "data:";
    write_value(&mut out, data, 2, lines);
    out
}

/// Continues the line after a `key:` or a `-`.
fn write_value(out: &mut String, value: &Value, indent: usize, lines: Option<&Lines>) {
    let mut block = "";
    let is_item = out.ends_with('-');
    let start = |out: &mut String, index: usize| match (index, is_item) {
        (0, true) => out.push(' '),
        (0, false) => drop(write!(out, "\n{:indent$}", "")),
        _ => drop(write!(out, "{:indent$}", "")),
    };
    let head = match &value.content {
        Content::Map(map) if !map.is_empty() => {
            for (index, (key, value)) in map.iter().enumerate() {
                start(out, index);
                *out += &(string(key) + ":");
                write_value(out, value, indent + 2, lines);
            }
            return;
        }
        Content::List(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                start(out, index);
                out.push('-');
                write_value(out, item, indent + 2, lines);
            }
            return;
        }
        Content::Map(_) => "{}".into(),
        Content::List(_) => "[]".into(),
        Content::Blank | Content::Null => "null".into(),
        Content::Plain(text) if is_word(text) => text.clone(),
        Content::Plain(text) | Content::Text(text) if fits_a_block(text) => {
            block = text;
            if text.ends_with('\n') { "|" } else { "|-" }.into()
        }
        Content::Plain(text) | Content::Text(text) => string(text),
    };
    let comment = lines.map(|lines| format!("  # {}", origins(value, lines).join(", ").replace(char::is_control, "?")));
    let _ = writeln!(out, " {head}{}", comment.unwrap_or_default());
    for line in block.lines() {
        let _ = writeln!(out, "{:width$}{line}", "", width = if line.is_empty() { 0 } else { indent });
    }
}

fn is_word(text: &str) -> bool {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_./+-:@".contains(c));
    is_plain
        && text.contains(|c: char| c.is_ascii_alphanumeric())
        && !text.ends_with(':')
        && !text.starts_with([':', '@'])
}

/// YAML takes some characters for line breaks, and forbids others.
fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn fits_a_block(text: &str) -> bool {
    let has_plain_ends = !text.starts_with(char::is_whitespace)
        && !text.strip_suffix('\n').unwrap_or(text).ends_with(char::is_whitespace);
    text.contains('\n') && has_plain_ends && !text.contains(|c| c != '\n' && needs_escape(c))
}

/// In quotes, unless every YAML reader takes it for a string.
fn string(text: &str) -> String {
    let has_a_meaning = typed(text, Reading::Deckhand).is_some() || ["null", "y", "n"].contains(&&*text.to_lowercase());
    if is_word(text)
        && !has_a_meaning
        && text.trim_start_matches('-').starts_with(|c: char| c.is_alphabetic() || c == '/')
    {
        return text.into();
    }
    let mut quoted = String::from('"');
    for c in text.chars() {
        let _ = match c {
            '"' | '\\' => write!(quoted, "\\{c}"),
            '\n' => write!(quoted, "\\n"),
            _ if needs_escape(c) => write!(quoted, "\\u{:04x}", u32::from(c)),
            _ => write!(quoted, "{c}"),
        };
    }
    quoted + "\""
}
