use serde_json::json;

use crate::*;

/// The metadata for one substitution from the document `source`.
pub fn rule(source: &str, src: &str, dest: &str) -> String {
    format!("substitutions: [{{src: {{schema: test/Kind/v1, name: {source}, {src}}}, dest: {dest}}}]")
}

fn pair(source: &str, src: &str, dest: &str, own: &str) -> [String; 2] {
    [document("source", "site", "", source), document("taker", "global", &rule("source", src, dest), own)]
}

#[track_caller]
fn taken(source: &str, src: &str, dest: &str, own: &str) -> Value {
    data(&[&pair(source, src, dest, own).concat()], "taker")
}

#[test]
fn a_value_overwrites_its_target_from_any_layer_with_its_type() {
    assert_eq!(taken("{a: [0, {b: 7}]}", "path: '.a[1].b'", "{path: .x}", "{x: {old: 1}}"), json!({"x": 7}));
    assert_eq!(taken("{a: false}", "path: .a", "[{path: .x}, {path: .y}]", "{}"), json!({"x": false, "y": false}));
}

#[test]
fn missing_keys_are_made_and_lists_are_padded_with_empty_maps() {
    assert_eq!(taken("v", "path: .", "{path: '.a.b[2].c'}", ""), json!({"a": {"b": [{}, {}, {"c": "v"}]}}));
    assert_eq!(taken("v", "path: .", "{path: '.a[1][1]'}", "{a: [1]}"), json!({"a": [1, [{}, "v"]]}));
    refused(&[&pair("v", "path: .", "{path: .a.b}", "{a: 1}").concat()], "another value is in the way of .a.b");
}

#[test]
fn a_map_at_the_root_updates_the_top_level_keys() {
    assert_eq!(taken("{a: {new: 1}}", "path: .", "{path: .}", "{a: {old: 1}, b: 2}"), json!({"a": {"new": 1}, "b": 2}));
    assert_eq!(taken("text", "path: .", "{path: .}", "{a: 1}"), json!("text"));
}

#[test]
fn data_that_is_no_map_is_used_whole() {
    assert_eq!(taken("text", "path: .any", "{path: .x}", "{}"), json!({"x": "text"}));
    assert_eq!(taken("[1, 2]", "path: '.[0]'", "{path: .x}", "{}"), json!({"x": [1, 2]}));
}

#[test]
fn a_missing_or_null_value_and_a_missing_or_abstract_source_are_errors() {
    for source in ["{b: 1}", "{a: null}", "null"] {
        refused(&[&pair(source, "path: .a", "{path: .x}", "{}").concat()], "`source` has no value at .a");
    }
    let [source, taker] = pair("1", "path: .", "{path: .x}", "{}");
    refused(&[&taker], "the source test/Kind/v1 `source` is missing");
    refused(&[&source.replace("name: source", "name: sourze"), &taker], "did you mean `sourze`?");
    refused(&[&source.replace("layer: site", "layer: site, abstract: true"), &taker], "is abstract");
}

#[test]
fn a_missing_source_can_be_allowed_and_then_so_is_what_follows_from_it() {
    let schema = crate::documents::data_schema("{required: [x]}");
    let [_, taker] = pair("", "path: .", "{path: .x}", "{own: 1}");
    let site = Site::render(&[file("s.yaml", schema + &taker)], Missing::Warn);
    assert_eq!(named(&site, "taker", WHOLE)["data"], json!({"own": 1}));
    assert_eq!(site.warnings().len(), 2);
    let next = document("next", "site", &rule("taker", "path: .x", "{path: .x}"), "{}");
    assert_eq!(lines(Site::render(&[file("s.yaml", taker + &next)], Missing::Warn).problems()), [""; 0]);
}

#[test]
fn a_source_pattern_picks_a_match_or_falls_back_with_a_warning() {
    let picked = |src: &str| taken("repo/app:1.2", &format!("path: ., {src}"), "{path: .x}", "{}")["x"].take();
    assert_eq!(picked("pattern: '[a-z]+:'"), "app:");
    assert_eq!(picked("pattern: '^(.*):(.*)', match_group: 2"), "1.2");
    assert_eq!(picked("pattern: '(?<=/)(?P<name>\\w+)', match_group: 1"), "app");
    assert_eq!(picked("pattern: none"), "repo/app:1.2");
    let with = |source, src: &str| pair(source, &format!("path: ., {src}"), "{path: .x}", "{}").concat();
    is_one(site(&[&with("a", "pattern: none")]).warnings(), "the whole value is used");
    refused(&[&with("a", "pattern: a, match_group: 1")], "no group 1");
    refused(&[&with("{a: 1}", "pattern: a")], "`pattern` needs text");
    refused(&[&with("a", "pattern: '('")], "the pattern cannot be used");
}

#[test]
fn a_destination_pattern_replaces_every_match() {
    assert_eq!(taken("80", "path: .", "{path: .x, pattern: 'P+'}", "{x: 'P:PP/'}"), json!({"x": "80:80/"}));
    assert_eq!(taken("v", "path: .", r"{path: .x, pattern: '\<P\>'}", "{x: '<P> P'}"), json!({"x": "v P"}));
    let with = |source, own| pair(source, "path: .", "{path: .x, pattern: P}", own).concat();
    refused(&[&with("v", "{}")], "there is no .x");
    refused(&[&with("v", "{x: [P]}")], ".x is no text");
    refused(&[&with("[v]", "{x: P}")], "cannot be put into text");
    is_one(site(&[&with("v", "{x: Q}")]).warnings(), "matches nothing");
}

#[test]
fn recursion_goes_to_its_depth_and_only_into_strings() {
    let own = "{out: P1, x: {a: P1, n: 1, b: [P1, {c: P1}]}}";
    let to =
        |depth: i8| taken("v", "path: .", &format!("{{path: .x, pattern: '1', recurse: {{depth: {depth}}}}}"), own);
    assert_eq!(to(0)["x"], json!({"a": "P1", "n": 1, "b": ["P1", {"c": "P1"}]}));
    assert_eq!(to(1)["x"], json!({"a": "Pv", "n": 1, "b": ["P1", {"c": "P1"}]}));
    assert_eq!(to(2)["x"], json!({"a": "Pv", "n": 1, "b": ["Pv", {"c": "P1"}]}));
    assert_eq!(to(-1), json!({"out": "P1", "x": {"a": "Pv", "n": 1, "b": ["Pv", {"c": "Pv"}]}}));
    assert_eq!(taken("v", "path: .", "{path: .x, pattern: P, recurse: {depth: 1}}", "{x: P}"), json!({"x": "v"}));
}

#[test]
fn unlike_deckhand_backslashes_in_a_value_stay_as_they_are() {
    assert_eq!(taken(r"'a\1\n\g<0>$1'", "path: .", "{path: .x, pattern: (P)}", "{x: P}")["x"], r"a\1\n\g<0>$1");
}

#[test]
fn unlike_deckhand_recursion_needs_no_literal_match() {
    let dest = "{path: ., pattern: 'P[0-9]', recurse: {depth: -1}}";
    assert_eq!(taken("v", "path: .", dest, "{x: [P7]}"), json!({"x": ["v"]}));
}

#[test]
fn actions_come_first_then_substitutions_in_order_and_an_abstract_parent_before_its_children() {
    let sources = document("one", "site", "", "1-NEXT") + &document("two", "site", "", "2");
    let parent = format!("labels: {{a: 1}}, {}", rule("two", "path: .", "[{path: .inherited}, {path: .overruled}]"));
    let rules = rule("one", "path: .", "{path: .x}") + &rule("two", "path: .", "{path: .x, pattern: NEXT}");
    let layering = "site, parentSelector: {a: 1}, actions: [{method: merge, path: .}]";
    let child = document("child", layering, &rules.replace("]substitutions: [", ", "), "{x: own, overruled: own}");
    let found = data(&[&child, &document("parent", "global, abstract: true", &parent, "{}"), &sources], "child");
    assert_eq!(found, json!({"inherited": 2, "overruled": "own", "x": "1-2"}));
}

#[test]
fn a_source_is_rendered_first_and_a_cycle_is_one_error() {
    let taking = |name, source| document(name, "site", &rule(source, "path: .x", "{path: .x}"), "{}");
    assert_eq!(
        data(&[&taking("a", "b"), &taking("b", "c"), &document("c", "site", "", "{x: 1}")], "a"),
        json!({"x": 1})
    );
    refused(
        &[&taking("a", "b"), &taking("b", "c"), &taking("c", "b")],
        "cycle: test/Kind/v1 `b` -> test/Kind/v1 `c` ->",
    );
    refused(&[&taking("a", "a")], "cycle");
    let parent =
        document("parent", "global", &format!("labels: {{a: 1}}, {}", rule("child", "path: .", "{path: .x}")), "{}");
    let child = document("child", "site, parentSelector: {a: 1}, actions: [{method: merge, path: .}]", "", "{}");
    refused(&[&parent, &child], "cycle");
}

#[test]
fn what_takes_from_an_encrypted_document_is_secret_too() {
    let secret = document("secret", "global", "storagePolicy: encrypted, labels: {a: 1}", "{word: hunter2}");
    let dest = "[{path: .word}, {path: .url, pattern: P}]";
    let taker =
        document("taker", "site", &rule("secret", "path: .word, pattern: 'h.*'", dest), "{url: 'a:P@b', open: 1}");
    let second = document("second", "site", &rule("taker", "path: .", "{path: .all}"), "{}");
    let child = document("child", "site, parentSelector: {a: 1}, actions: [{method: merge, path: .}]", "", "{}");
    let site = site(&[&secret, &taker, &second, &child]);
    let explained = Detail { origins: true, secrets: false };
    assert!(!site.to_yaml(explained).contains("hunter") && !site.to_json(explained).to_string().contains("hunter"));
    assert_eq!(named(&site, "taker", explained)["data"], json!({"word": "(hidden)", "url": "(hidden)", "open": 1}));
    assert_eq!(named(&site, "second", WHOLE)["data"]["all"]["url"], "a:hunter2@b");
    for name in ["taker", "second", "child"] {
        assert_eq!(named(&site, name, WHOLE)["metadata"]["storagePolicy"], "encrypted");
    }
}

#[test]
fn each_value_knows_its_file_and_line() {
    let parent = document("parent", "global", "labels: {a: 1}", "\n  kept: 1\n  url: P\n  lost: 1");
    let layering = "site, parentSelector: {a: 1}, actions: [{method: merge, path: .}]";
    let child =
        document("child", layering, &rule("v", "path: .", "[{path: .new}, {path: .url, pattern: P}]"), "{lost: 2}");
    let files = [file("a", POLICY), file("b", parent), file("c", child), file("d", document("v", "site", "", "v"))];
    let site = Site::render(&files, Missing::Refuse);
    let explained = Detail { origins: true, secrets: false };
    let wanted = json!({".kept": ["b:5"], ".url": ["b:6", "d:4"], ".lost": ["c:4"], ".new": ["d:4"]});
    assert_eq!(named(&site, "child", explained)["origins"], wanted);
    assert!(site.to_yaml(explained).contains("\n  lost: 2  # c:4\n  new: v  # d:4\n  url: v  # b:6, d:4\n"));
}
