use proptest::prelude::*;
use serde_json::json;

use crate::{substitution::rule, *};

/// Small names and few labels, so that documents often meet, and sound sites come as well as faulty ones.
fn some_document() -> impl Strategy<Value = String> {
    let method = prop::sample::select(&["merge", "merge", "replace", "delete"]);
    let path = || prop::sample::select(&[".", ".", ".a", ".b", ".a.b", ".c[1]"]);
    let parent = prop::option::of((0..6, method, path()));
    let source = prop::option::weighted(0.2, (0..12, path(), path()));
    (0..12, 0..3_usize, 0..6, parent, source, 0..10).prop_map(|(name, layer, label, parent, source, value)| {
        let parent = parent.map(|(label, method, path)| {
            format!(", parentSelector: {{l: {label}}}, actions: [{{method: {method}, path: '{path}'}}]")
        });
        let layering = ["global", "region", "site"][layer].to_owned() + &parent.unwrap_or_default();
        let source = source.map(|(name, from, to)| {
            rule(&format!("d{name}"), &format!("path: '{from}'"), &format!("{{path: '{to}'}}"))
        });
        let metadata = format!("labels: {{l: {label}}}, replacement: {}, {}", value == 0, source.unwrap_or_default());
        document(
            &format!("d{name}"),
            &layering,
            &metadata,
            &format!("{{a: {{b: {value}, v{value}: 1}}, b: x, c: [0, {value}]}}"),
        )
    })
}

fn some_data() -> impl Strategy<Value = Value> {
    let text = || prop_oneof![".*", "[-:#'\" \n\ta1.|]{0,6}", "(yes|null|~|1\\.30|0x1|1e3|<<|---)"];
    let scalar = prop_oneof![text().prop_map(Value::from), any::<i64>().prop_map(Value::from), Just(Value::Null)];
    scalar.prop_recursive(4, 20, 4, move |inner| {
        let map = prop::collection::btree_map(text(), inner.clone(), 0..4).prop_map(|map| json!(map));
        prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Value::from), map]
    })
}

fn exercise(bytes: Vec<u8>) -> Site {
    let site = Site::render(&[file("s.yaml", bytes)], Missing::Warn);
    let detail = Detail { origins: true, secrets: false };
    let _ = (site.to_yaml(detail), site.to_json(detail), crate::config::load(&site));
    site
}

proptest! {
    #[test]
    fn the_order_of_files_and_documents_does_not_matter(
        (documents, shuffled) in prop::collection::vec(some_document(), 1..6).prop_flat_map(|mut all| {
            all.push(format!("---\n{POLICY}"));
            (Just(all.clone()), Just(all).prop_shuffle())
        }),
        per_file in 1..4_usize,
    ) {
        let outcome = |files: Vec<File>| {
            let site = Site::render(&files, Missing::Warn);
            site.problems().is_empty().then(|| (site.to_yaml(WHOLE), site.warnings().len()))
        };
        let apart = shuffled.chunks(per_file).zip(0..).map(|(some, at)| file(&format!("{at}.yaml"), some.concat()));
        prop_assert_eq!(outcome(vec![file("all.yaml", documents.concat())]), outcome(apart.collect()));
    }

    #[test]
    fn no_damage_to_a_site_is_a_panic_and_each_fault_has_a_line(
        documents in prop::collection::vec(some_document(), 0..4),
        damage in prop::collection::vec((any::<prop::sample::Index>(), 0..12_usize, "[-:\\[\\]{}&*!|>'\"#,.$( \n\t0a~é]{0,4}"), 1..4),
    ) {
        let mut bytes = [POLICY, &documents.concat(), &crate::documents::data_schema("{type: object}"), &crate::config::layered()].concat().into_bytes();
        for (at, cut, insert) in damage {
            let at = at.index(bytes.len());
            bytes.splice(at..(at + cut).min(bytes.len()), insert.bytes());
        }
        for problem in exercise(bytes).problems() {
            prop_assert!(problem.origin.as_ref().is_some_and(|origin| origin.line > 0), "{problem}");
        }
    }

    #[test]
    fn no_bytes_and_no_path_are_a_panic(bytes: Vec<u8>, path in "[.$\\[\\]'\"*a0é ]{0,8}") {
        exercise(bytes);
        let rule = rule("a", &format!("path: {}", json!(path)), &json!({"path": path}).to_string());
        exercise((document("a", "site", "", "{a: [1]}") + &document("b", "site", &rule, "{a: [1]}")).into());
    }

    #[test]
    fn the_yaml_that_is_printed_reads_back_the_same(data in some_data(), origins: bool) {
        let is_safe = |c: char| c.is_ascii() && c != '\u{7f}' || c as u32 > 0xffff;
        let escaped = |c: char| if is_safe(c) { c.into() } else { format!("\\u{:04x}", c as u32) };
        let first = site(&[&document("a", "site", "", &data.to_string().chars().map(escaped).collect::<String>())]);
        let printed = first.to_yaml(Detail { origins, secrets: true });
        let second = Site::render(&[file("again.yaml", printed.clone())], Missing::Refuse);
        prop_assert_eq!(&named(&second, "a", WHOLE)["data"], &data, "{}", printed);
    }
}
