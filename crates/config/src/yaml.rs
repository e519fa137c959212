//! YAML as a tree that keeps each value's line and its text as written.
//!
//! serde would stop at the first mistake and turn `1.10` into `1.1`, so the tree is built from the parser's events.

use std::collections::{BTreeMap, BTreeSet};

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span, StrInput, Tag};

use crate::text::decode;

/// Aliases multiply values, so a small file could otherwise fill the memory or the stack.
const MAX_WEIGHT: usize = 16 << 20;
const MAX_DEPTH: usize = 48;
/// A file with more errors than this is not YAML at all.
const MAX_ERRORS: usize = 100;

#[derive(Clone, Debug)]
pub struct Item {
    pub line: u64,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    /// Nothing at all was written.
    Blank,
    Null,
    /// Without quotes, so it may be a number or a boolean.
    Plain(String),
    Quoted(String),
    List(Vec<Item>),
    /// In the order written. A key is in it twice only with different values.
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub line: u64,
    pub value: Item,
}

#[derive(Debug)]
pub struct SyntaxError {
    pub line: u64,
    pub message: String,
    pub hint: &'static str,
}

impl Item {
    pub fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Plain(text) | Content::Quoted(text) => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Blank | Content::Null)
    }

    /// Whether the two say the same, whatever their lines, the order of their keys and needless quotes.
    pub fn is_same_as(&self, other: &Self) -> bool {
        fn by_key(entries: &[Entry]) -> Vec<&Entry> {
            let mut sorted: Vec<_> = entries.iter().collect();
            sorted.sort_by_key(|entry| &entry.key);
            sorted
        }
        use Content::*;
        match (&self.content, &other.content) {
            (Blank, Blank) | (Null, Null) => true,
            (Plain(one), Plain(other)) | (Quoted(one), Quoted(other)) => one == other,
            (Plain(plain), Quoted(quoted)) | (Quoted(quoted), Plain(plain)) => plain == quoted && is_only_text(plain),
            (List(one), List(other)) if one.len() == other.len() => {
                one.iter().zip(other).all(|(one, other)| one.is_same_as(other))
            }
            (Map(one), Map(other)) if one.len() == other.len() => {
                let mut pairs = by_key(one).into_iter().zip(by_key(other));
                pairs.all(|(one, other)| one.key == other.key && one.value.is_same_as(&other.value))
            }
            _ => false,
        }
    }

    /// Roughly the bytes that a copy takes, and how deep it nests.
    fn extent(&self) -> (usize, usize) {
        let add = |(weight, depth): (usize, usize), key: &str, child: &Item| {
            let (child_weight, child_depth) = child.extent();
            (weight + key.len() + child_weight, depth.max(child_depth + 1))
        };
        let own = (size_of::<Entry>() + self.text().map_or(0, str::len), 0);
        match &self.content {
            Content::List(items) => items.iter().fold(own, |sum, item| add(sum, "", item)),
            Content::Map(entries) => entries.iter().fold(own, |sum, entry| add(sum, &entry.key, &entry.value)),
            _ => own,
        }
    }
}

/// Whether no version of YAML could read this as a number or a boolean.
fn is_only_text(plain: &str) -> bool {
    let is_boolean = ["true", "false", "yes", "no", "on", "off"].iter().any(|word| plain.eq_ignore_ascii_case(word));
    let digits = plain.trim_start_matches(['-', '+']);
    let is_number = digits.parse::<f64>().is_ok() || digits.starts_with("0x") || digits.starts_with("0o");
    !is_boolean && !is_number
}

/// Every document that is not empty, or its syntax error. `before` is added to the number of each line.
pub fn documents(bytes: &[u8], before: u64) -> Vec<Result<Item, SyntaxError>> {
    let text = &match decode(bytes) {
        Ok(text) => text,
        Err(error) => return vec![Err(SyntaxError { line: before + error.line, ..error })],
    };
    let mut reader = Reader { text, before, parser: Parser::new_from_str(text), anchors: BTreeMap::new(), weight: 0 };
    let mut documents = Vec::new();
    loop {
        match reader.document() {
            Ok(None) => return documents,
            Ok(Some(item)) if item.is_null() => {}
            Ok(Some(item)) => documents.push(Ok(item)),
            Err(error) => {
                documents.push(Err(error));
                let gives_up = reader.weight > MAX_WEIGHT
                    || documents.iter().filter(|document| document.is_err()).count() >= MAX_ERRORS;
                if gives_up || !matches!(reader.parser.proceed_next_document(), Ok(true)) {
                    return documents;
                }
            }
        }
    }
}

struct Reader<'a> {
    text: &'a str,
    before: u64,
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Item>,
    weight: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Span), SyntaxError> {
        loop {
            match self.parser.next_event() {
                Some(Ok((Event::Comment(..), _))) => {}
                Some(Ok(event)) => return Ok(event),
                None => return Ok((Event::StreamEnd, Span::default())),
                Some(Err(error)) => {
                    if error.info().contains("recursion limit") {
                        self.charge(self.before + error.marker().line() as u64, 0, usize::MAX)?;
                    }
                    let written = self.text.lines().nth(error.marker().line().saturating_sub(1)).unwrap_or_default();
                    let has_tab = written.trim_start_matches(' ').starts_with('\t');
                    let why = if has_tab { "the line is indented with a tab".into() } else { error.info().to_string() };
                    let hint = if written.starts_with('\u{feff}') {
                        "remove the invisible byte order mark that starts this line; joining two files leaves one"
                    } else if written.starts_with("```") {
                        "remove the Markdown fences around the text"
                    } else if self.text.contains(":\u{a0}") {
                        "a colon in this file is followed by a no-break space, as in pasted text; type ordinary ones"
                    } else {
                        "check the indentation (spaces, not tabs), quotes and brackets here and just above"
                    };
                    return Err(SyntaxError {
                        line: self.before + error.marker().line() as u64,
                        message: format!("this is not valid YAML: {why}"),
                        hint,
                    });
                }
            }
        }
    }

    fn document(&mut self) -> Result<Option<Item>, SyntaxError> {
        loop {
            match self.next()?.0 {
                Event::DocumentStart(..) => return self.item(0),
                Event::StreamEnd => return Ok(None),
                _ => {}
            }
        }
    }

    /// The next value, or `None` at the end of the enclosing list or map.
    fn item(&mut self, depth: usize) -> Result<Option<Item>, SyntaxError> {
        let (event, span) = self.next()?;
        let line = self.before + span.start.line() as u64;
        self.charge(line, 0, depth)?;
        let anchor = event.anchor_id();
        let forced_text = is_text_tag(event.tag(), line)?;
        let content = match event {
            Event::Scalar(text, ScalarStyle::Plain, ..) if !forced_text => match &*text {
                _ if text.is_empty() || span.is_empty() => Content::Blank,
                "~" | "null" | "Null" | "NULL" => Content::Null,
                _ => Content::Plain(text.into()),
            },
            Event::Scalar(text, ..) => Content::Quoted(text.into()),
            Event::SequenceStart(..) => {
                Content::List(std::iter::from_fn(|| self.item(depth + 1).transpose()).collect::<Result<_, _>>()?)
            }
            Event::MappingStart(..) => Content::Map(self.entries(depth + 1)?),
            Event::Alias(id) => self.alias(id, line, depth)?,
            _ => return Ok(None),
        };
        let item = Item { line, content };
        if let Some(id) = anchor {
            let (weight, height) = item.extent();
            self.charge(line, weight, height)?;
            self.anchors.insert(id, item.clone());
        }
        Ok(Some(item))
    }

    fn alias(&mut self, id: usize, line: u64, depth: usize) -> Result<Content, SyntaxError> {
        let Some(item) = self.anchors.get(&id).cloned() else {
            let message = "this alias is inside the value that it refers to".into();
            return Err(SyntaxError { line, message, hint: "write the value out" });
        };
        let (weight, height) = item.extent();
        self.charge(line, weight, depth + height)?;
        Ok(item.content)
    }

    /// Counts a value against [`MAX_WEIGHT`] and [`MAX_DEPTH`].
    fn charge(&mut self, line: u64, weight: usize, depth: usize) -> Result<(), SyntaxError> {
        self.weight += weight;
        if self.weight <= MAX_WEIGHT && depth <= MAX_DEPTH {
            return Ok(());
        }
        let message = if depth > MAX_DEPTH {
            format!("the document nests too deeply: over {MAX_DEPTH} levels")
        } else {
            format!("the file's aliases make it too large: over {} MiB", MAX_WEIGHT >> 20)
        };
        Err(SyntaxError { line, message, hint: "check that this is the right file" })
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, SyntaxError> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        while let Some(key) = self.item(depth)? {
            let line = key.line;
            let Some(value) = self.item(depth)? else { break };
            match key.content {
                Content::Plain(key) if key == "<<" => merged.extend(merged_entries(value)?),
                Content::Plain(key) | Content::Quoted(key) => entries.push(Entry { key, line, value }),
                _ => {
                    let message = "a key must be text".into();
                    return Err(SyntaxError { line, message, hint: "put it in quotes, or fill in the template" });
                }
            }
        }
        let mut entries = without_repeats(entries);
        if !merged.is_empty() {
            let mut taken: BTreeSet<_> = entries.iter().map(|own| own.key.clone()).collect();
            entries.extend(merged.into_iter().filter(|entry| taken.insert(entry.key.clone())));
        }
        Ok(entries)
    }
}

/// A key that is repeated with the same value is not ambiguous.
fn without_repeats(entries: Vec<Entry>) -> Vec<Entry> {
    let mut first_values = BTreeMap::new();
    let mut is_repeat = Vec::new();
    for entry in &entries {
        is_repeat.push(first_values.get(&entry.key).is_some_and(|first: &&Item| entry.value.is_same_as(first)));
        first_values.entry(&entry.key).or_insert(&entry.value);
    }
    entries.into_iter().zip(is_repeat).filter(|(_, is_repeat)| !is_repeat).map(|(entry, _)| entry).collect()
}

fn merged_entries(item: Item) -> Result<Vec<Entry>, SyntaxError> {
    match item.content {
        Content::Map(entries) => Ok(entries),
        Content::List(items) => Ok(items.into_iter().map(merged_entries).collect::<Result<Vec<_>, _>>()?.concat()),
        _ => Err(SyntaxError { line: item.line, message: "`<<` merges only maps".into(), hint: "write `<<: *anchor`" }),
    }
}

/// Whether the tag is `!!str`. A tag that asks for work, such as `!include`, must not be dropped in silence.
fn is_text_tag(tag: Option<&Tag>, line: u64) -> Result<bool, SyntaxError> {
    match tag.map(Tag::core_suffix) {
        Some(Some("str")) => Ok(true),
        None | Some(Some("bool" | "int" | "float" | "null" | "seq" | "map")) => Ok(false),
        // The tag is not repeated, because it may be a password that starts with `!`.
        Some(_) => Err(SyntaxError {
            line,
            message: "YAML tags are not supported".into(),
            hint: "put a value that starts with `!` in quotes",
        }),
    }
}
