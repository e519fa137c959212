use serde_json::json;

use crate::*;

const MERGE: &str = "actions: [{method: merge, path: .}]";

fn base(data: &str) -> String {
    document("base", "global, abstract: true", "labels: {a: 1, b: 2}", data)
}

/// `actions` are pairs of a method and a path.
fn child(actions: &[(&str, &str)], data: &str) -> String {
    let actions: Vec<_> = actions.iter().map(|(method, path)| json!({"method": method, "path": path})).collect();
    document("child", &format!("site, parentSelector: {{a: 1}}, actions: {}", json!(actions)), "", data)
}

#[track_caller]
fn layered(parent: &str, actions: &[(&str, &str)], own: &str) -> Value {
    data(&[&base(parent), &child(actions, own)], "child")
}

#[test]
fn maps_merge_deeply_and_all_else_is_replaced() {
    let parent = "{m: {x: 1, y: {z: 1}}, list: [1, 2], scalar: 1, gone: 1, was_map: {a: 1}, was_scalar: 1}";
    let own = "{m: {y: {w: 2}}, list: [3], scalar: 2, gone: null, was_map: 3, was_scalar: {a: 1}}";
    assert_eq!(
        layered(parent, &[("merge", ".")], own),
        json!({"m": {"x": 1, "y": {"z": 1, "w": 2}}, "list": [3], "scalar": 2, "gone": null, "was_map": 3, "was_scalar": {"a": 1}})
    );
    assert_eq!(layered("{a: 1}", &[("merge", ".")], ""), json!({"a": 1}));
    assert_eq!(layered("[1]", &[("merge", ".")], "text"), json!("text"));
}

#[test]
fn child_data_outside_the_paths_is_dropped_and_missing_places_are_made() {
    let own = "{a: {y: 2}, dropped: 1, new: {deep: [{k: 1}]}}";
    let merged = layered("{a: {x: 1}}", &[("merge", ".a"), ("merge", ".new.deep[0]")], own);
    assert_eq!(merged, json!({"a": {"x": 1, "y": 2}, "new": {"deep": [{"k": 1}]}}));
}

#[test]
fn replace_takes_the_childs_value_and_delete_takes_the_path() {
    let parent = "{a: {x: 1}, b: [1, 2, 3]}";
    let own = "{a: {y: 2}, b: [7, 8]}";
    assert_eq!(
        layered(parent, &[("replace", ".a"), ("replace", ".b[1]")], own),
        json!({"a": {"y": 2}, "b": [1, 8, 3]})
    );
    assert_eq!(layered(parent, &[("replace", ".")], "{c: 1}"), json!({"c": 1}));
    assert_eq!(layered(parent, &[("delete", ".a.x"), ("delete", ".b[0]")], own), json!({"a": {}, "b": [2, 3]}));
    assert_eq!(layered(parent, &[("delete", ".")], own), json!({}));
}

#[test]
fn actions_go_in_order() {
    let parent = "{a: {x: 1}}";
    let own = "{a: {y: 2}}";
    assert_eq!(layered(parent, &[("delete", ".a"), ("merge", ".")], own), json!({"a": {"y": 2}}));
    assert_eq!(layered(parent, &[("merge", "."), ("delete", ".a")], own), json!({}));
}

#[test]
fn a_path_that_is_missing_where_it_is_needed_is_an_error() {
    for (method, words) in [("merge", "data has no .x"), ("replace", "data has no .x"), ("delete", "no .x to delete")] {
        refused(&[&base("{a: 1}"), &child(&[(method, ".x")], "{a: 2}")], words);
    }
    refused(
        &[&base("{a: 1}"), &child(&[("merge", ".a.b")], "{a: {b: 2}}")],
        "s.yaml:10: the parent's data has no place",
    );
}

#[test]
fn unlike_deckhand_delete_takes_the_named_key_and_not_the_first_equal_value() {
    assert_eq!(layered("{a: 1, b: 1, c: [1]}", &[("delete", ".b")], "{}"), json!({"a": 1, "c": [1]}));
}

#[test]
fn unlike_deckhand_a_path_can_start_with_data() {
    let own = "{database: 2, base: 2, data: {x: 2}, x: 2}";
    let merged = layered("{database: 1, base: 1, x: 1}", &[("replace", ".database"), ("merge", ".data.x")], own);
    assert_eq!(merged, json!({"database": 2, "base": 1, "data": {"x": 2}, "x": 1}));
    assert_eq!(layered("{a: 1}", &[("merge", ".data.b")], "{b: 2, c: 3}"), json!({"a": 1, "b": 2}));
}

#[test]
fn a_key_with_a_dot_goes_in_quotes() {
    for path in [".a.'b.c'", ".a.\"b.c\"", "$.a['b.c']", "a.['b.c']"] {
        assert_eq!(layered("{a: {b.c: 1, d: 1}}", &[("delete", path)], "{}"), json!({"a": {"d": 1}}), "{path}");
    }
    for path in [".a..b", ".a.", ".a[", ".a[-1]", ".a[*]", ".*", ".'a", ".a[0]b", ".a[10000]"] {
        refused(&[&base("{}"), &child(&[("delete", path)], "{}")], "is not a path");
    }
}

#[test]
fn the_nearest_layer_wins_and_passes_on_what_it_has_inherited() {
    let region = document("region", &format!("region, parentSelector: {{b: 2}}, {MERGE}"), "labels: {a: 1}", "{r: 1}");
    let all = [&*base("{g: 1}"), &region, &child(&[("merge", ".")], "{s: 1}")];
    assert_eq!(data(&all, "child"), json!({"g": 1, "r": 1, "s": 1}));
    assert_eq!(data(&all, "region"), json!({"g": 1, "r": 1}));
}

#[test]
fn with_no_candidate_the_child_keeps_its_data_and_is_warned_of() {
    let own = document("child", &format!("region, parentSelector: {{a: 1, b: 2}}, {MERGE}"), "", "{own: 1}");
    for other in [
        of_schema("test/Other/v1", "p", "global", "labels: {a: 1, b: 2}", "{x: 1}"),
        document("p", "region", "labels: {a: 1, b: 2}", "{x: 1}"),
        document("p", "site", "labels: {a: 1, b: 2}", "{x: 1}"),
        document("p", "global", "labels: {a: 1}", "{x: 1}"),
        document("p", "global", "labels: {a: 1, b: 3}", "{x: 1}"),
    ] {
        assert_eq!(data(&[&other, &own], "child"), json!({"own": 1}), "{other}");
        is_one(site(&[&other, &own]).warnings(), "`child` has no parent");
    }
}

#[test]
fn two_candidates_are_an_error_only_in_the_nearest_layer() {
    let twin = document("twin", "global", "labels: {a: 1}", "{}");
    let own = child(&[("merge", ".")], "{}");
    refused(&[&base("{}"), &twin, &own], "two parents in one layer: `base` on line 5 and `twin` on line 9");
    let nearer = document("nearer", "region", "labels: {a: 1}", "{n: 1}");
    assert_eq!(data(&[&base("{}"), &twin, &nearer, &own], "child"), json!({"n": 1}));
}

fn replacement(name: &str, layer: &str, selector: &str) -> String {
    let metadata = format!("replacement: true, labels: {{in: {layer}}}");
    document(name, &format!("{layer}, parentSelector: {{{selector}}}, {MERGE}"), &metadata, "{new: 1}")
}

#[test]
fn a_replacement_takes_its_parents_place_in_the_output_for_children_and_for_substitutions() {
    let parent = document("base", "global", "labels: {a: 1}", "{old: 1}");
    let taker = document("taker", "global", &crate::substitution::rule("base", "path: .new", "{path: .got}"), "{}");
    let sibling = document("sibling", &format!("region, parentSelector: {{a: 1}}, {MERGE}"), "", "{own: 1}");
    let all = [&*parent, &replacement("base", "site", "a: 1"), &taker, &sibling];
    let found: Vec<_> = output(&site(&all), WHOLE).into_iter().skip(1).map(|mut it| it["data"].take()).collect();
    assert_eq!(found, [json!({"old": 1, "new": 1}), json!({"old": 1, "new": 1, "own": 1}), json!({"got": 1})]);
}

#[test]
fn a_replacement_needs_one_parent_of_its_own_name_that_is_none_itself() {
    let parent = base("{}");
    let first = replacement("base", "region", "a: 1");
    refused(&[&replacement("base", "site", "a: 1")], "has no parent");
    refused(&[&document("base", "site", "replacement: true", "{}")], "has no parent");
    refused(&[&parent, &replacement("other", "site", "a: 1")], "has a parent of another name");
    refused(&[&parent, &first, &replacement("base", "site", "in: region")], "would replace another replacement");
    refused(&[&parent, &first, &replacement("base", "site", "a: 1")], "already replaced by the document on line 9");
}

#[test]
fn otherwise_a_repeated_schema_and_name_is_an_error() {
    let namesake = document("base", &format!("site, parentSelector: {{a: 1}}, {MERGE}"), "", "{}");
    refused(&[&base("{}"), &namesake], "s.yaml:9: test/Kind/v1 `base` is already on line 5");
    refused(&[&document("a", "site", "", "1"), &document("a", "site", "", "1")], "is already on line 5");
    assert_eq!(output(&site(&[&base("{}"), &of_schema("test/Other/v1", "base", "site", "", "1")]), WHOLE).len(), 2);
}

#[test]
fn unlike_deckhand_policies_that_conflict_are_refused() {
    let second = format!("---\n{}", POLICY.replace("name: policy", "name: second"));
    assert_eq!(output(&site(&[&second]), WHOLE).len(), 2);
    assert_eq!(output(&site(&["---\n", POLICY]), WHOLE).len(), 1);
    refused(&[&second.replace("region, ", "")], "conflicts with the one on line 3");
}

#[test]
fn layers_come_from_the_policy_which_only_a_child_needs() {
    refused(&[&document("a", "regoin", "", "1")], "did you mean `region`?");
    let alone = |text: String| Site::render(&[file("s.yaml", text)], Missing::Refuse);
    assert_eq!(output(&alone(document("a", "any", "", "1")), WHOLE).len(), 1);
    is_one(alone(base("{}") + &child(&[("merge", ".")], "{}")).problems(), "there is no layering policy");
    is_one(alone(POLICY.replace("region", "site")).problems(), "`site` is listed twice");
}
