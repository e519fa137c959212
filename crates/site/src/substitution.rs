//! Taking a value from one document, and putting it into another.

use std::{collections::HashMap, rc::Rc};

use fancy_regex::Regex;

use crate::{
    budget::Budget,
    config,
    document::{Destination, Substitution},
    findings::{Fault, Findings},
    value::{Content, Value},
};

/// A cache of compiled patterns: sites repeat a few of them many times.
#[derive(Default)]
pub struct Patterns(HashMap<String, Rc<Regex>>);

pub struct Substituter<'a> {
    pub patterns: &'a mut Patterns,
    pub findings: &'a mut Findings,
    pub budget: &'a mut Budget,
}

fn bad_pattern(line: u64, error: fancy_regex::Error) -> Fault {
    Fault::new(
        line,
        format!("the pattern cannot be used: {error}"),
        "put a backslash before each of .^$*+?()[]{}| that is meant as text",
    )
}

/// To Python, in which Deckhand is written, `\<` and `\>` are those characters, and not the edges of a word.
fn as_python_reads(pattern: &str) -> String {
    let parts = pattern.split(r"\\").map(|part| part.replace(r"\<", "<").replace(r"\>", ">"));
    parts.collect::<Vec<_>>().join(r"\\")
}

impl Substituter<'_> {
    fn regex(&mut self, pattern: &str, line: u64) -> Result<Rc<Regex>, Fault> {
        const MAX_CACHED: usize = 1000;
        if let Some(known) = self.patterns.0.get(pattern) {
            return Ok(known.clone());
        }
        let regex = Rc::new(Regex::new(&as_python_reads(pattern)).map_err(|error| bad_pattern(line, error))?);
        if self.patterns.0.len() < MAX_CACHED {
            self.patterns.0.insert(pattern.into(), regex.clone());
        }
        Ok(regex)
    }

    pub fn apply(&mut self, rule: &Substitution, source: &Value, data: &mut Value) -> Result<(), Fault> {
        let mut path = rule.path.clone();
        if config::is_config(&rule.source) {
            config::put_dashes_in_path(&mut path);
        }
        let found = if source.map().is_some() { path.get(source) } else { Some(source) };
        let missing = || {
            Fault::new(
                rule.line,
                format!("{} has no value at {path}", rule.source),
                "correct the path, or add the value",
            )
        };
        let whole = found.filter(|value| !value.is_null()).ok_or_else(missing)?;
        let part = rule.pattern.as_ref().map(|pattern| self.pick(rule, pattern, whole)).transpose()?.flatten();
        rule.destinations.iter().try_for_each(|to| self.put(part.as_ref().unwrap_or(whole), to, data))
    }

    /// `None` if the pattern does not match.
    fn pick(&mut self, rule: &Substitution, pattern: &str, whole: &Value) -> Result<Option<Value>, Fault> {
        let line = rule.line;
        let place = format!("{} of {}", rule.path, rule.source);
        let no_text =
            || Fault::new(line, format!("`pattern` needs text, and {place} is none"), "name a place inside it");
        let text = whole.text().ok_or_else(no_text)?;
        let regex = self.regex(pattern, line)?;
        let Some(groups) = regex.captures(text).map_err(|error| bad_pattern(line, error))? else {
            let message = format!("the pattern does not match {place}, so the whole value is used");
            self.findings.warn(Fault::new(line, message, "correct the pattern, or remove it"));
            return Ok(None);
        };
        let no_group =
            || Fault::new(line, format!("the pattern's match has no group {}", rule.group), "correct `match_group`");
        let content = Content::Text(groups.get(rule.group).ok_or_else(no_group)?.as_str().into());
        Ok(Some(Value { content, ..whole.clone() }))
    }

    fn put(&mut self, value: &Value, to: &Destination, data: &mut Value) -> Result<(), Fault> {
        let Destination { line, path, pattern, depth } = to;
        let refuse = |message: String, hint: &str| Fault::new(*line, message, hint);
        let Some(pattern) = pattern else {
            self.budget.spend_on_copy(value, path, *line)?;
            let blocked = || refuse(format!("another value is in the way of {path}"), "correct the path, or the data");
            match (path.make(data, *line).ok_or_else(blocked)?, value.map()) {
                (Value { content: Content::Map(top), .. }, Some(keys)) if path.0.is_empty() => top.extend(keys.clone()),
                (place, _) => *place = value.clone(),
            }
            return Ok(());
        };
        let no_text =
            || refuse("a map or list cannot be put into text".into(), "remove `pattern`, or take a single value");
        let replacement = Replacement {
            regex: &*self.regex(pattern, *line)?,
            text: value.text().ok_or_else(no_text)?,
            value,
            line: *line,
        };
        let missing =
            || refuse(format!("there is no {path} to look for the pattern in"), "add it, or remove `pattern`");
        let target = path.get_mut(data).filter(|target| !target.is_null()).ok_or_else(missing)?;
        let is_filled = match (target.text(), depth) {
            (Some(_), _) => replacement.fill(target, self.budget)?,
            (None, Some(depth)) => replacement.fill_below(target, *depth, self.budget)?,
            (None, None) => {
                return Err(refuse(format!("{path} is no text"), "add `recurse: {depth: -1}` to look inside it"));
            }
        };
        if !is_filled {
            self.findings.warn(refuse(
                format!("the pattern matches nothing in {path}"),
                "correct it, or remove the substitution",
            ));
        }
        Ok(())
    }
}

struct Replacement<'a> {
    regex: &'a Regex,
    text: &'a str,
    value: &'a Value,
    line: u64,
}

/// Each method says whether there was a match.
impl Replacement<'_> {
    fn fill(&self, target: &mut Value, budget: &mut Budget) -> Result<bool, Fault> {
        let old = target.text().unwrap_or_default();
        let mut new = String::new();
        let mut rest = None;
        for found in self.regex.find_iter(old) {
            let found = found.map_err(|error| bad_pattern(self.line, error))?;
            budget.spend(self.text.len(), self.line)?;
            new.extend([old.get(rest.unwrap_or(0)..found.start()).unwrap_or_default(), self.text]);
            rest = Some(found.end());
        }
        let Some(rest) = rest else { return Ok(false) };
        target.content = Content::Text(new + &old[rest..]);
        target.is_secret |= self.value.is_secret;
        target.filled_from.push(self.value.line);
        Ok(true)
    }

    fn fill_below(&self, target: &mut Value, depth: usize, budget: &mut Budget) -> Result<bool, Fault> {
        if depth == 0 {
            return Ok(false);
        }
        let mut is_filled = false;
        for child in target.children_mut() {
            is_filled |= match child.string() {
                Some(_) => self.fill(child, budget)?,
                None => self.fill_below(child, depth - 1, budget)?,
            };
        }
        Ok(is_filled)
    }
}
