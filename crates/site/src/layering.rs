//! Who inherits from whom, who replaces whom, and what a child's actions make of its parent's data.

use std::collections::{BTreeMap, HashMap};

use evenkeel_config::suggest;

use crate::{
    document::{Action, Document, Form, Method, Reader},
    findings::{Fault, Findings},
    path::{Path, Segment},
    value::{Content, Value},
};

pub const POLICY: &str = "deckhand/LayeringPolicy/v1";

/// The layers, from the most general one on. There are none without a policy.
pub fn layers(documents: &[Document], findings: &mut Findings) -> Vec<String> {
    let mut first: Option<(Vec<String>, u64)> = None;
    for policy in documents.iter().filter(|document| document.id.schema == POLICY) {
        let mut reader = Reader(findings);
        let Some(written) = reader.required(&policy.data, "layerOrder") else { continue };
        let order = reader.list(&policy.data, "layerOrder", |reader, layer| reader.text(layer, "layerOrder"));
        let mut counts = HashMap::new();
        for layer in &order {
            *counts.entry(layer).or_insert(0) += 1;
        }
        if let Some(layer) = order.iter().find(|layer| counts[layer] > 1) {
            let message = format!("the layer `{}` is listed twice", layer.escape_debug());
            findings.refuse(Fault::new(written.line, message, "list each layer once"));
        }
        match &first {
            Some((other, line)) if *other != order => {
                let other = findings.lines.reference(*line, written.line);
                let message = format!("this layering policy conflicts with the one {other}");
                findings.refuse(Fault::new(written.line, message, "keep one of the two"));
            }
            Some(_) => {}
            None => first = Some((order, written.line)),
        }
    }
    first.map(|(order, _)| order).unwrap_or_default()
}

/// Both lists are indexed like the list of documents.
pub struct Family {
    /// Whose rendered data each one starts from.
    pub parents: Vec<Option<usize>>,
    pub is_replaced: Vec<bool>,
}

/// Reports and marks the documents that have no proper place.
pub fn family(documents: &mut [Document], layers: &[String], findings: &mut Findings) -> Family {
    let ranks: HashMap<_, _> = layers.iter().map(String::as_str).zip(0..).collect();
    let ranks = Vec::from_iter(documents.iter_mut().map(|document| {
        let rank = findings.take(rank_of(document, layers, &ranks));
        document.is_broken |= rank.is_none();
        rank.flatten()
    }));
    let chosen = choose_parents(documents, &ranks);
    let mut parents = vec![None; documents.len()];
    let mut replacements = vec![None::<usize>; documents.len()];
    for (index, candidates) in chosen.into_iter().enumerate() {
        let child = &documents[index];
        let mut settle = || {
            let parent = only_parent(child, &candidates, documents, findings)?;
            if child.rules.is_replacement {
                let parent = may_replace(child, parent, documents)?;
                if let Some(other_replacement) = replacements[parent].replace(index) {
                    let other_replacement = findings.lines.reference(documents[other_replacement].line, child.line);
                    let message = format!("{} is already replaced by the document {other_replacement}", child.id);
                    return Err(Fault::new(child.line, message, "keep one of the two"));
                }
            }
            Ok(parent)
        };
        if !child.is_broken {
            let parent = settle();
            documents[index].is_broken = parent.is_err();
            parents[index] = findings.take(parent).flatten();
        }
    }
    for (index, parent) in parents.iter_mut().enumerate() {
        *parent = parent.map(|parent| replacements[parent].filter(|other| *other != index).unwrap_or(parent));
    }
    let is_replaced: Vec<_> = replacements.iter().map(Option::is_some).collect();
    refuse_repeats(documents, &is_replaced, findings);
    Family { parents, is_replaced }
}

/// The index of the document's layer. `None` if it takes no part in layering.
fn rank_of(document: &Document, layers: &[String], ranks: &HashMap<&str, usize>) -> Result<Option<usize>, Fault> {
    let (Form::Ordinary, Some((layer, line))) = (document.form, &document.rules.layer) else {
        return Ok(None);
    };
    match ranks.get(layer.as_str()) {
        Some(rank) => Ok(Some(*rank)),
        None if !layers.is_empty() => {
            let known: Vec<_> = layers.iter().map(String::as_str).collect();
            let message = format!("the layer `{}` is not in the policy's layerOrder", layer.escape_debug());
            Err(Fault::new(*line, message, suggest(layer, &known)))
        }
        None if document.rules.selector.is_empty() => Ok(None),
        None => {
            let hint =
                format!("add a control document {POLICY} with a `layerOrder`, or give the directory that has it");
            Err(Fault::new(*line, format!("{} has a parent, but there is no layering policy", document.id), hint))
        }
    }
}

/// For each document, up to two candidate parents: those that match its selector, in the nearest layer that has any.
fn choose_parents(documents: &[Document], ranks: &[Option<usize>]) -> Vec<Vec<usize>> {
    let mut by_label: HashMap<_, BTreeMap<usize, Vec<usize>>> = HashMap::new();
    for (index, (document, rank)) in documents.iter().zip(ranks).enumerate() {
        for (label, rank) in document.rules.labels.iter().filter_map(|label| Some((label, (*rank)?))) {
            by_label.entry((&document.id.schema, label)).or_default().entry(rank).or_default().push(index);
        }
    }
    let choose = |child: &Document, rank: Option<usize>| {
        let selector = &child.rules.selector;
        let holders: Vec<_> =
            selector.iter().map(|label| by_label.get(&(&child.id.schema, label))).collect::<Option<_>>()?;
        let fits =
            |other: &usize| selector.iter().all(|(key, value)| documents[*other].rules.labels.get(key) == Some(value));
        holders.first()?.range(..rank?).rev().find_map(|(layer, _)| {
            // The rarest label keeps this from growing with the square of the site.
            let fewest =
                holders.iter().map(|by_layer| by_layer.get(layer)).min_by_key(|found| found.map(Vec::len))??;
            Some(fewest.iter().copied().filter(fits).take(2).collect::<Vec<_>>()).filter(|found| !found.is_empty())
        })
    };
    documents.iter().zip(ranks).map(|(child, rank)| choose(child, *rank).unwrap_or_default()).collect()
}

fn only_parent(
    child: &Document,
    candidates: &[usize],
    documents: &[Document],
    findings: &mut Findings,
) -> Result<Option<usize>, Fault> {
    match candidates {
        [one, other] => {
            let [one, other] = [one, other].map(|index| &documents[*index]).map(|parent| {
                format!("`{}` {}", parent.id.name.escape_debug(), findings.lines.reference(parent.line, child.line))
            });
            let message = format!("{} has two parents in one layer: {one} and {other}", child.id);
            Err(Fault::new(child.line, message, "add a label to its `parentSelector` that only one of them has"))
        }
        [] if !child.rules.selector.is_empty() && !child.rules.is_replacement => {
            let hint = "a parent has the same schema, a more general layer, and every label of the `parentSelector`";
            findings.warn(Fault::new(child.line, format!("{} has no parent, and keeps its own data", child.id), hint));
            Ok(None)
        }
        _ => Ok(candidates.first().copied()),
    }
}

fn may_replace(child: &Document, parent: Option<usize>, documents: &[Document]) -> Result<usize, Fault> {
    let refuse =
        |why: &str, hint: &str| Err(Fault::new(child.line, format!("the replacement {} {why}", child.id), hint));
    match parent {
        None => refuse("has no parent", "give it a `parentSelector` that fits the document that it replaces"),
        Some(parent) if documents[parent].id != child.id => {
            refuse("has a parent of another name", "give it its parent's name, or remove `replacement`")
        }
        Some(parent) if documents[parent].rules.is_replacement => {
            refuse("would replace another replacement", "a document can be replaced only once")
        }
        Some(parent) => Ok(parent),
    }
}

/// `documents` are in the order of their IDs.
fn refuse_repeats(documents: &mut [Document], is_replaced: &[bool], findings: &mut Findings) {
    let mut holder: Option<usize> = None;
    for index in (0..documents.len()).filter(|index| !is_replaced[*index]) {
        let document = &documents[index];
        match holder.map(|holder| &documents[holder]).filter(|holder| holder.id == document.id) {
            // A replacement that has failed is reported as that.
            Some(first) if [first, document].iter().any(|copy| copy.is_broken && copy.rules.is_replacement) => {}
            Some(first) => {
                let message =
                    format!("{} is already {}", document.id, findings.lines.reference(first.line, document.line));
                let hint = match document.form {
                    Form::Ordinary => "rename one, or let the more specific one be a child with `replacement: true`",
                    Form::Control | Form::Plain => "join the two, or rename one",
                };
                findings.refuse(Fault::new(document.line, message, hint));
            }
            None => {
                holder = Some(index);
                continue;
            }
        }
        documents[index].is_broken = true;
    }
}

/// The place that an action means, and what it takes from the child there.
/// As in Deckhand, `.data.a` can stand for `.a`.
pub fn resolve_path<'a>(action: &Action, inherited: &Value, own: &'a Value) -> (Path, Option<&'a Value>) {
    let has_that_key = [inherited, own].iter().any(|data| data.map().is_some_and(|map| map.contains_key("data")));
    let path = match action.path.0.strip_prefix(&[Segment::Key("data".into())]) {
        Some(short) if !has_that_key => Path(short.into()),
        _ => action.path.clone(),
    };
    let own = if action.method == Method::Delete { None } else { path.get(own) };
    (path, own)
}

/// Applies one of the child's actions to `data`, which began as its parent's.
pub fn apply(
    data: &mut Value,
    Action { line, method, .. }: &Action,
    path: &Path,
    own: Option<&Value>,
) -> Result<(), Fault> {
    if *method == Method::Delete {
        let missing =
            || Fault::new(*line, format!("there is no {path} to delete"), "correct the path, or remove the action");
        return path.remove(data).map(drop).ok_or_else(missing);
    }
    let missing = || Fault::new(*line, format!("this document's data has no {path}"), "add it, or remove the action");
    let own = own.ok_or_else(missing)?.clone();
    let blocked =
        || Fault::new(*line, format!("the parent's data has no place for {path}"), "replace what is above it");
    let place = path.make(data, *line).ok_or_else(blocked)?;
    match method {
        // A child that has no data only inherits.
        Method::Merge if path.0.is_empty() && own.is_null() => {}
        Method::Merge => merge(place, own),
        _ => *place = own,
    }
    Ok(())
}

fn merge(base: &mut Value, top: Value) {
    match (&mut base.content, top.content) {
        (Content::Map(map), Content::Map(top)) => {
            for (key, value) in top {
                merge(map.entry(key).or_insert(Value::new(value.line, Content::Null)), value);
            }
        }
        (_, content) => *base = Value { content, ..top },
    }
}
