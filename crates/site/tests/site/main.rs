//! Sites, from their text to what they render.

#![cfg(test)]

mod config;
mod documents;
mod layering;
mod limits;
mod properties;
mod secrets;
mod substitution;

use evenkeel_config::Problem;
use evenkeel_site::{Detail, File, Missing, Site};
use serde_json::Value;

const POLICY: &str = "schema: deckhand/LayeringPolicy/v1
metadata: {schema: metadata/Control/v1, name: policy}
data: {layerOrder: [global, region, site]}
";
const WHOLE: Detail = Detail { origins: false, secrets: true };

/// An ordinary document. `layering` starts with the layer, and `metadata` is further keys.
fn of_schema(schema: &str, name: &str, layering: &str, metadata: &str, data: &str) -> String {
    let policy = if metadata.contains("storagePolicy") { "" } else { "storagePolicy: cleartext, " };
    format!(
        "---\nschema: {schema}\nmetadata: {{schema: metadata/Document/v1, name: {name}, {policy}\
         layeringDefinition: {{layer: {layering}}}, {metadata}}}\ndata: {data}\n"
    )
}

fn document(name: &str, layering: &str, metadata: &str, data: &str) -> String {
    of_schema("test/Kind/v1", name, layering, metadata, data)
}

fn file(name: &str, bytes: impl Into<Vec<u8>>) -> File {
    File { name: name.into(), bytes: bytes.into(), is_found: true }
}

/// The documents in one file, after the policy's three lines. Each takes four.
fn site(documents: &[&str]) -> Site {
    Site::render(&[file("s.yaml", POLICY.to_owned() + &documents.concat())], Missing::Refuse)
}

fn lines(problems: &[Problem]) -> Vec<String> {
    problems.iter().map(Problem::to_string).collect()
}

#[track_caller]
fn output(site: &Site, detail: Detail) -> Vec<Value> {
    assert_eq!(lines(site.problems()), [""; 0]);
    site.to_json(detail).as_array().unwrap().clone()
}

#[track_caller]
fn named(site: &Site, name: &str, detail: Detail) -> Value {
    output(site, detail).into_iter().find(|document| document["metadata"]["name"] == name).unwrap()
}

#[track_caller]
fn data(documents: &[&str], name: &str) -> Value {
    named(&site(documents), name, WHOLE)["data"].take()
}

#[track_caller]
fn is_one(found: &[Problem], words: &str) {
    assert!(matches!(&lines(found)[..], [one] if one.contains(words)), "wanted `{words}` alone in {:#?}", lines(found));
}

#[track_caller]
fn refused(documents: &[&str], words: &str) {
    is_one(site(documents).problems(), words);
}
