//! Checks rendered documents against the site's data schemas.

use std::collections::{BTreeSet, HashMap};

use jsonschema::{Draft, ValidationError, Validator};
use serde_json::Value as Json;

use crate::{
    document::{Document, Form},
    findings::{Fault, Findings},
    path::{Path, Segment},
    secrets,
    value::{Content, Reading, Value},
};

const DATA_SCHEMA: &str = "deckhand/DataSchema/v1";

pub fn check(documents: &[Document], findings: &mut Findings) {
    let usable = || documents.iter().filter(|document| !document.is_broken);
    let mut validators = HashMap::new();
    for schema in usable().filter(|document| document.id.schema == DATA_SCHEMA) {
        let compiled = compile(schema, findings);
        validators.extend(findings.take(compiled).map(|validator| (&schema.id.name, validator)));
    }
    for document in usable().filter(|document| document.form != Form::Control) {
        let mut faults =
            validators.get(&document.id.schema).map(|validator| faults(validator, document)).unwrap_or_default();
        if secrets::is_secret_kind(&document.id.schema) && document.data.text().is_none() {
            let message = format!("the data of {} must be a string", document.id);
            faults.push(Fault::new(document.data.line, message, "write `data: |` and then the text, indented"));
        }
        for fault in faults {
            findings.refuse_unless(document.is_incomplete, fault);
        }
    }
}

/// Nothing is fetched for a `$ref`. As in Deckhand, `format` is not validated.
fn compile(schema: &Document, findings: &mut Findings) -> Result<Validator, Fault> {
    let options = jsonschema::options().with_draft(Draft::Draft4).offline().should_validate_formats(false);
    let mut written = schema.data.to_json(Reading::Deckhand);
    // Many name `http://json-schema.org/schema#`, which now stands for a later draft.
    written.as_object_mut().and_then(|keys| keys.remove("$schema"));
    let whole = written.clone();
    let mut dangling = BTreeSet::new();
    remove_dangling_references(&mut written, &whole, &mut dangling);
    for target in dangling {
        let message =
            format!("{} refers to `{}`, which it lacks, so anything fits there", schema.id, target.escape_debug());
        findings.warn(Fault::new(schema.line, message, "add the definition"));
    }
    options.build(&written).map_err(|error| {
        let (path, at) = place(&error, &schema.data);
        Fault::new(at.line, format!("{} is no JSON Schema, at {path}: {error}", schema.id), "write it in draft 4")
    })
}

/// Deckhand follows a reference only when data reaches it, so sites in use have some that lead nowhere.
fn remove_dangling_references(part: &mut Json, whole: &Json, taken: &mut BTreeSet<String>) {
    let is_dangling =
        |target: &&str| target.starts_with("#/") && !target.contains('%') && whole.pointer(&target[1..]).is_none();
    if let Some(target) = part["$ref"].as_str().filter(is_dangling) {
        taken.insert(target.into());
        *part = Json::Object(Default::default());
    }
    match part {
        Json::Object(map) => map.values_mut().for_each(|inner| remove_dangling_references(inner, whole, taken)),
        Json::Array(items) => items.iter_mut().for_each(|inner| remove_dangling_references(inner, whole, taken)),
        _ => {}
    }
}

fn faults(validator: &Validator, document: &Document) -> Vec<Fault> {
    const MAX_FAULTS: usize = 50;
    let [ours, deckhands] = [Reading::Octal, Reading::Deckhand].map(|reading| document.data.to_json(reading));
    if validator.is_valid(&ours) {
        return Vec::new();
    }
    let fault = |error: ValidationError| {
        let (path, at) = place(&error, &document.data);
        // The value is left out, because it may be a secret.
        let message = format!("{} does not fit its schema at {path}: {}", document.id, error.masked_with("the value"));
        Fault::new(at.line, message, format!("correct the value, or the {DATA_SCHEMA}"))
    };
    validator.iter_errors(&deckhands).take(MAX_FAULTS).map(fault).collect()
}

/// The value that an error is about.
fn place<'a>(error: &ValidationError, root: &'a Value) -> (Path, &'a Value) {
    let mut path = Path::default();
    let mut at = root;
    for part in error.instance_path().as_str().split('/').skip(1) {
        let step = match (&at.content, part.parse()) {
            (Content::List(_), Ok(index)) => Segment::Index(index),
            _ => Segment::Key(part.replace("~1", "/").replace("~0", "~")),
        };
        let Some(inner) = Path(vec![step.clone()]).get(at) else { break };
        path.0.push(step);
        at = inner;
    }
    (path, at)
}
