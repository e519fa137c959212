//! Paths into a document's data: the part of JSONPath that names one place.

use std::{collections::BTreeMap, fmt};

use crate::value::{Content, Value};

pub const DEEPEST: usize = 64;
/// A list is padded up to the index.
const HIGHEST_INDEX: usize = 9999;

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    Key(String),
    Index(usize),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Path(pub Vec<Segment>);

impl Path {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut rest = text.trim();
        let mut steps = Vec::new();
        if rest.is_empty() {
            return Err("it is empty");
        }
        rest = rest.strip_prefix('$').filter(|rest| rest.is_empty() || rest.starts_with(['.', '['])).unwrap_or(rest);
        while !rest.is_empty() && (rest != "." || !steps.is_empty()) {
            let dotless = rest.strip_prefix('.');
            let (step, after) = match dotless.unwrap_or(rest) {
                part if part.starts_with('[') => bracketed(&part[1..])?,
                _ if dotless.is_none() && !steps.is_empty() => return Err("a dot is missing before a key"),
                part => key(part)?,
            };
            steps.push(step);
            rest = after;
        }
        if steps.len() > DEEPEST { Err("it has more than 64 steps") } else { Ok(Self(steps)) }
    }

    pub fn of_keys(keys: &[&str]) -> Self {
        Self(keys.iter().map(|key| Segment::Key((*key).into())).collect())
    }

    pub fn then(&self, step: Segment) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    pub fn get<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(root, |value, step| match (&value.content, step) {
            (Content::Map(map), Segment::Key(key)) => map.get(key),
            (Content::List(items), Segment::Index(index)) => items.get(*index),
            _ => None,
        })
    }

    pub fn get_mut<'a>(&self, root: &'a mut Value) -> Option<&'a mut Value> {
        descend(&self.0, root)
    }

    /// Returns the value at the path, creating missing keys and padding lists with `line` as their origin. `None` if
    /// another value is in the way.
    pub fn make<'a>(&self, root: &'a mut Value, line: u64) -> Option<&'a mut Value> {
        self.0.iter().try_fold(root, |value, step| {
            // Padding is empty maps, and one of those may turn out to be a list.
            let is_free = value.is_null() || value.map().is_some_and(BTreeMap::is_empty);
            match step {
                Segment::Key(_) if is_free => value.content = Content::Map(BTreeMap::new()),
                Segment::Index(_) if is_free => value.content = Content::List(Vec::new()),
                _ => {}
            }
            match (&mut value.content, step) {
                (Content::Map(map), Segment::Key(key)) => {
                    Some(map.entry(key.clone()).or_insert(Value::new(line, Content::Null)))
                }
                (Content::List(items), Segment::Index(index)) => {
                    items.resize(items.len().max(index + 1), Value::of_entries(line, []));
                    items.get_mut(*index)
                }
                _ => None,
            }
        })
    }

    /// The most bytes that [`Self::make`] can add.
    pub fn weight(&self) -> usize {
        let of = |step: &Segment| match step {
            Segment::Key(key) => size_of::<Value>() + key.len(),
            Segment::Index(index) => size_of::<Value>() * (index + 1),
        };
        self.0.iter().map(of).sum()
    }

    /// Removing the root leaves an empty map. `None` if there is nothing at the path.
    pub fn remove(&self, root: &mut Value) -> Option<Value> {
        let Some((last, above)) = self.0.split_last() else {
            return Some(std::mem::replace(root, Value::of_entries(root.line, [])));
        };
        match (&mut descend(above, root)?.content, last) {
            (Content::Map(map), Segment::Key(key)) => map.remove(key),
            (Content::List(items), Segment::Index(index)) if *index < items.len() => Some(items.remove(*index)),
            _ => None,
        }
    }
}

fn descend<'a>(steps: &[Segment], root: &'a mut Value) -> Option<&'a mut Value> {
    steps.iter().try_fold(root, |value, step| match (&mut value.content, step) {
        (Content::Map(map), Segment::Key(key)) => map.get_mut(key),
        (Content::List(items), Segment::Index(index)) => items.get_mut(*index),
        _ => None,
    })
}

/// The key at the start of `text`, and what follows it.
fn key(text: &str) -> Result<(Segment, &str), &'static str> {
    let (key, rest) = match text.chars().next() {
        Some(quote @ ('"' | '\'')) => text[1..].split_once(quote).ok_or("a quote is not closed")?,
        _ => match text.split_at(text.find(['.', '[']).unwrap_or(text.len())) {
            ("", _) => return Err("a key is missing after a dot"),
            ("*", _) => return Err("it has a wildcard, and must name one place"),
            found => found,
        },
    };
    Ok((Segment::Key(key.into()), rest))
}

/// The same for what follows a `[`.
fn bracketed(text: &str) -> Result<(Segment, &str), &'static str> {
    const UNCLOSED: &str = "a bracket is not closed";
    if text.starts_with(['"', '\'']) {
        let (key, rest) = key(text)?;
        return Ok((key, rest.strip_prefix(']').ok_or(UNCLOSED)?));
    }
    let (index, rest) = text.split_once(']').ok_or(UNCLOSED)?;
    let index = index.trim().parse().ok().filter(|index| *index <= HIGHEST_INDEX);
    Ok((Segment::Index(index.ok_or("brackets hold an index from 0 to 9999, or a key in quotes")?), rest))
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !matches!(self.0.first(), Some(Segment::Key(_))) {
            f.write_str(".")?;
        }
        self.0.iter().try_for_each(|step| match step {
            Segment::Key(key) if key.is_empty() || key.contains(['.', '[', ' ']) => write!(f, ".{key:?}"),
            Segment::Key(key) => write!(f, ".{}", key.escape_debug()),
            Segment::Index(index) => write!(f, "[{index}]"),
        })
    }
}
