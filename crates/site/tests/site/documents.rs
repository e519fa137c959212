use serde_json::json;

use crate::*;

pub fn data_schema(schema: &str) -> String {
    format!(
        "---\nschema: deckhand/DataSchema/v1\nmetadata: {{schema: metadata/Control/v1, name: test/Kind/v1}}\ndata: {schema}\n"
    )
}

#[test]
fn the_output_is_every_concrete_document_with_the_control_ones() {
    let all = output(
        &site(&[&document("a", "site", "labels: {x: y}", "[1]"), &document("b", "site, abstract: true", "", "1")]),
        WHOLE,
    );
    let layering = json!({"layer": "site"});
    let metadata = json!({"schema": "metadata/Document/v1", "name": "a", "labels": {"x": "y"}, "storagePolicy": "cleartext", "layeringDefinition": layering});
    assert_eq!(all[0]["schema"], "deckhand/LayeringPolicy/v1");
    assert_eq!(all[1..], [json!({"schema": "test/Kind/v1", "metadata": metadata, "data": [1]})]);
}

#[test]
fn a_site_with_no_document_is_a_mistake() {
    is_one(
        Site::render(&[file("s.yaml", "# Nothing.\n---\n")], Missing::Refuse).problems(),
        "s.yaml:1: the site is empty",
    );
}

#[test]
fn a_control_document_is_never_layered() {
    let layering = "site, parentSelector: {a: 1}, actions: [{method: merge, path: .}]";
    let control = |text: String| text.replace("Document", "Control");
    let parent = document("p", "global", "labels: {a: 1}", "{p: 1}");
    let child = document("c", layering, "", "{c: 1}");
    assert_eq!(data(&[&parent, &control(child.clone())], "c"), json!({"c": 1}));
    assert_eq!(data(&[&control(parent), &child], "c"), json!({"c": 1}));
}

#[test]
fn each_fault_of_the_metadata_is_named() {
    let good = document("a", "site", "", "1");
    for (was, is, words) in [
        ("data: 1", "data: 1\nextra: 1", "s.yaml:8: a document has the unknown key `extra`"),
        ("data: 1", "Data: 1", "did you mean `data`?"),
        ("test/Kind/v1", "Kind", "`Kind` is not a schema"),
        ("metadata/Document", "metadata/document", "did you mean `metadata/Document/v1`?"),
        ("name: a, ", "", "`name` is missing"),
        ("storagePolicy: cleartext, ", "", "`storagePolicy` is missing"),
        ("storagePolicy", "storagepolicy", "did you mean `storagePolicy`?"),
        ("cleartext", "clear", "did you mean `cleartext`?"),
        ("layeringDefinition: {layer: site}, ", "", "`layeringDefinition` is missing"),
        ("layer: site", "layer: site, abstract: maybe", "must be a boolean"),
        ("layer: site", "layer: site, parentSelector: {a: 1}", "come together"),
        ("layer: site", "layer: site, actions: [{method: merge, path: .}]", "come together"),
        ("layer: site", "layer: site, parentSelector: {a: 1}, actions: [{method: add, path: .}]", "`add` is not known"),
        ("name: a", "name: a, substitutions: [{dest: {path: .}}]", "`src` is missing"),
        ("data: 1", "data: {a: 1, a: 2}", "the key `a` is already on line 7"),
        ("data: 1", "data:\n\ta: 1", "indented with a tab"),
    ] {
        refused(&[&good.replace(was, is)], words);
    }
    let with_data = |data: &str| output(&site(&[&good.replace("data: 1", data)]), WHOLE);
    assert_eq!(with_data("data: {a: {b: c, d: 1}, a: {d: 1, b: 'c'}}"), with_data("data: {a: {b: c, d: 1}}"));
}

#[test]
fn a_data_schema_applies_to_concrete_documents_after_rendering() {
    let schema = data_schema(
        "{$schema: 'http://json-schema.org/schema#', required: [a, b], properties: {a: {maximum: 5, exclusiveMaximum: true}}}",
    );
    let parent = document("parent", "global, abstract: true", "labels: {p: 1}", "{a: 4}");
    let child = |data| document("child", "site, parentSelector: {p: 1}, actions: [{method: merge, path: .}]", "", data);
    let other = of_schema("test/Other/v1", "free", "site", "", "{}");
    assert_eq!(data(&[&schema, &parent, &child("{b: 1}"), &other], "child"), json!({"a": 4, "b": 1}));
    refused(&[&schema, &parent, &child("{}")], "\"b\" is a required property");
    refused(
        &[&schema, &parent, &child("\n  b: 1\n  a: 5")],
        "s.yaml:17: test/Kind/v1 `child` does not fit its schema at .a",
    );
    is_one(
        site(&[&data_schema("{properties: {a: {$ref: '#/definitions/gone'}}}"), &parent]).warnings(),
        "which it lacks",
    );
    refused(&[&data_schema("{type: 7}")], "is no JSON Schema");
    refused(&[&data_schema("{$ref: 'file:///etc/passwd'}")], "is no JSON Schema");
}

#[test]
fn a_fault_does_not_show_the_value() {
    let site = site(&[&data_schema("{pattern: '^a'}"), &document("a", "site", "storagePolicy: encrypted", "hunter2")]);
    is_one(site.problems(), "does not match");
    assert!(!lines(site.problems())[0].contains("hunter2"));
}

#[test]
fn nothing_that_is_written_is_lost_and_what_deckhand_accepts_passes() {
    let written =
        "{version: 1.30, half: 0.5, one: 1.0, country: NO, mode: 0644, big: 123456789012345678901234, day: 2020-01-01}";
    let wanted = json!({"version": "1.30", "half": 0.5, "one": 1.0, "country": "NO", "mode": 420, "big": "123456789012345678901234", "day": "2020-01-01"});
    let schema =
        data_schema("{properties: {version: {type: number}, country: {type: boolean}, mode: {type: integer}}}");
    let all = [&*schema, &document("a", "site", "", written)];
    assert_eq!(data(&all, "a"), wanted);
    assert!(site(&all).to_yaml(WHOLE).contains("  mode: 0644\n  one: 1.0\n  version: 1.30\n"));
}

#[test]
fn every_way_to_write_a_site_gives_the_same() {
    let clean =
        POLICY.to_owned() + &document("a", "site", "", "\n  x: {k: 1}\n  y: {k: 1, l: 2}\n  text: |\n    one\n    two");
    let rendered = |bytes: Vec<u8>| output(&Site::render(&[file("s.yml", bytes)], Missing::Refuse), WHOLE);
    let wanted = rendered(clean.clone().into());
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let as_json: Vec<_> = wanted.iter().map(|document| format!("{document:#}").replace("  ", "\t")).collect();
    for other in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into_bytes(),
        format!("# A site.\n---\n---\n{}...\n---\n# Nothing.\n", clean.replace("}\n", "}  # why\n")).into(),
        clean.replace("x: {", "x: &x {").replace("y: {k: 1", "y: {<<: *x").into(),
        as_json.join("\n---\n").into(),
        json!(wanted).to_string().into(),
    ] {
        assert_eq!(rendered(other), wanted);
    }
}

#[test]
fn all_faults_are_reported_together_and_none_for_what_only_depends_on_one() {
    let taker = document("taker", "site", &crate::substitution::rule("a", "path: .x", "{path: .}"), "{}");
    let files = [
        file("b", "a: [\n"),
        file("a", POLICY.to_owned() + &document("a", "nowhere", "", "{}") + &taker),
        file("c", "- 1"),
    ];
    let site = Site::render(&files, Missing::Refuse);
    let places: Vec<_> = site.problems().iter().map(|problem| problem.origin.as_ref().unwrap().file.as_str()).collect();
    assert_eq!(places, ["a", "b", "c"]);
}
