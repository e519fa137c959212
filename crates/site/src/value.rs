//! A document's data. Each value keeps its text as written, where that was, and whether it is a secret.

use std::collections::BTreeMap;

use evenkeel_config::yaml::{self, Entry, Item};
use serde_json::{Number, Value as Json};

use crate::findings::{Fault, Findings};

#[derive(Clone, Debug)]
pub struct Value {
    /// The line of the value's key, if it has one.
    pub line: u64,
    /// The lines of the values that a pattern has put into this text.
    pub filled_from: Vec<u64>,
    /// Also set on every value inside a secret.
    pub is_secret: bool,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    /// Nothing at all was written.
    Blank,
    Null,
    /// Without quotes, so it may be a number or a boolean.
    Plain(String),
    Text(String),
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
}

/// How text without quotes gets a type.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// Nothing that was written is lost: `1.30`, `0644` and `no` are text.
    Exact,
    /// The same, but `0644` is octal, as in the documents of other programs.
    Octal,
    /// YAML 1.1, by which Deckhand reads.
    Deckhand,
}

impl Value {
    pub fn new(line: u64, content: Content) -> Self {
        Self { line, filled_from: Vec::new(), is_secret: false, content }
    }

    pub fn of_text(line: u64, text: impl Into<String>) -> Self {
        Self::new(line, Content::Text(text.into()))
    }

    pub fn of_entries<'a>(line: u64, entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::new(line, Content::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect()))
    }

    /// A repeated key is reported, and its first value kept.
    pub fn of_item(item: Item, findings: &mut Findings) -> Self {
        let content = match item.content {
            yaml::Content::Blank => Content::Blank,
            yaml::Content::Null => Content::Null,
            yaml::Content::Plain(text) => Content::Plain(text),
            yaml::Content::Quoted(text) => Content::Text(text),
            yaml::Content::List(items) => {
                Content::List(items.into_iter().map(|item| Self::of_item(item, findings)).collect())
            }
            yaml::Content::Map(entries) => {
                let mut map = BTreeMap::new();
                for Entry { key, line, value } in entries {
                    let value = Self { line, ..Self::of_item(value, findings) };
                    insert_once(&mut map, key, value, findings);
                }
                Content::Map(map)
            }
        };
        Self::new(item.line, content)
    }

    pub fn to_item(&self) -> Item {
        let entry =
            |(key, value): (&String, &Self)| Entry { key: key.clone(), line: value.line, value: value.to_item() };
        let content = match &self.content {
            Content::Blank => yaml::Content::Blank,
            Content::Null => yaml::Content::Null,
            Content::Plain(text) => yaml::Content::Plain(text.clone()),
            Content::Text(text) => yaml::Content::Quoted(text.clone()),
            Content::List(items) => yaml::Content::List(items.iter().map(Self::to_item).collect()),
            Content::Map(map) => yaml::Content::Map(map.iter().map(entry).collect()),
        };
        Item { line: self.line, content }
    }

    pub fn to_json(&self, reading: Reading) -> Json {
        match &self.content {
            Content::Blank | Content::Null => Json::Null,
            Content::Plain(text) => typed(text, reading).unwrap_or_else(|| text.as_str().into()),
            Content::Text(text) => text.as_str().into(),
            Content::List(items) => items.iter().map(|item| item.to_json(reading)).collect(),
            Content::Map(map) => map.iter().map(|(key, value)| (key.clone(), value.to_json(reading))).collect(),
        }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Plain(text) | Content::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Its text, unless it is a number or a boolean.
    pub fn string(&self) -> Option<&str> {
        match &self.content {
            Content::Plain(text) if typed(text, Reading::Octal).is_some() => None,
            _ => self.text(),
        }
    }

    pub fn map(&self) -> Option<&BTreeMap<String, Self>> {
        match &self.content {
            Content::Map(map) => Some(map),
            _ => None,
        }
    }

    /// `None` also if the key has no value.
    pub fn field(&self, key: &str) -> Option<&Self> {
        self.map()?.get(key).filter(|value| !value.is_null())
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Blank | Content::Null)
    }

    pub fn children_mut(&mut self) -> impl Iterator<Item = &mut Self> {
        let (items, map) = match &mut self.content {
            Content::List(items) => (Some(items), None),
            Content::Map(map) => (None, Some(map)),
            _ => (None, None),
        };
        items.into_iter().flatten().chain(map.into_iter().flat_map(BTreeMap::values_mut))
    }

    pub fn mark_secret(&mut self) {
        self.is_secret = true;
        self.children_mut().for_each(Self::mark_secret);
    }

    pub fn secret_texts(&self) -> Vec<&str> {
        match &self.content {
            Content::List(items) => items.iter().flat_map(Self::secret_texts).collect(),
            Content::Map(map) => map.values().flat_map(Self::secret_texts).collect(),
            _ if self.is_secret => Vec::from_iter(self.text()),
            _ => Vec::new(),
        }
    }

    /// Roughly the bytes that a copy takes, and how deep it nests.
    pub fn extent(&self) -> (usize, usize) {
        let add = |(weight, depth): (usize, usize), key: &str, child: &Self| {
            let (child_weight, child_depth) = child.extent();
            (weight + key.len() + child_weight, depth.max(child_depth + 1))
        };
        let own = (size_of::<Self>() + self.text().map_or(0, str::len) + size_of_val(&self.filled_from[..]), 0);
        match &self.content {
            Content::List(items) => items.iter().fold(own, |sum, item| add(sum, "", item)),
            Content::Map(map) => map.iter().fold(own, |sum, (key, value)| add(sum, key, value)),
            _ => own,
        }
    }
}

pub fn insert_once(map: &mut BTreeMap<String, Value>, key: String, value: Value, findings: &mut Findings) {
    let Some(other) = map.get(&key) else { return drop(map.insert(key, value)) };
    let first = other.line.min(value.line);
    let second = other.line.max(value.line);
    let message = format!("the key `{}` is already {}", key.escape_debug(), findings.lines.reference(first, second));
    findings.refuse(Fault::new(second, message, "keep one of the two, or join them"));
}

/// The number or boolean that unquoted `text` stands for. `None` if it is a string.
pub fn typed(text: &str, reading: Reading) -> Option<Json> {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    let in_base = |digits: &str, base| {
        if digits.starts_with(['-', '+']) {
            return None;
        }
        let number = i64::from_str_radix(digits, base).ok()?;
        Some(Json::from(if text.starts_with('-') { -number } else { number }))
    };
    let is_yaml_1_1 = reading == Reading::Deckhand;
    match text {
        "true" | "True" | "TRUE" => Some(true.into()),
        "false" | "False" | "FALSE" => Some(false.into()),
        "yes" | "Yes" | "YES" | "on" | "On" | "ON" if is_yaml_1_1 => Some(true.into()),
        "no" | "No" | "NO" | "off" | "Off" | "OFF" if is_yaml_1_1 => Some(false.into()),
        _ if !digits.starts_with(|c: char| c.is_ascii_digit() || c == '.') => None,
        _ if digits.starts_with("0x") => in_base(&digits[2..], 16),
        _ if digits.starts_with("0o") => in_base(&digits[2..], 8),
        _ if digits.contains('.') => {
            let number = Number::from_f64(text.parse().ok()?)?;
            (is_yaml_1_1 || text.contains(['e', 'E']) || !text.ends_with('0') || text.ends_with(".0"))
                .then(|| number.into())
        }
        _ if digits.len() > 1 && digits.starts_with('0') => {
            if reading == Reading::Exact {
                None
            } else {
                in_base(digits, 8)
            }
        }
        _ => in_base(digits, 10).or_else(|| text.parse::<u64>().ok().map(Json::from)),
    }
}
