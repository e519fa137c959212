use crate::{substitution::rule, *};

/// Each document takes from the one before it.
fn chain(length: usize, first: &str, dest: &str, own: &str) -> String {
    let link = |at: usize| document(&format!("d{at}"), "site", &rule(&format!("d{}", at - 1), "path: .", dest), own);
    document("d0", "site", "", first) + &(1..=length).map(link).collect::<String>()
}

#[test]
fn substitutions_cannot_multiply_a_value_or_its_depth_without_end() {
    refused(&[&chain(20, "x", "[{path: .a}, {path: .b}, {path: .c}, {path: .d}]", "{}")], "the document is too large");
    refused(&[&chain(20, "x", "{path: ., pattern: x}", "xxxxxxxxxx")], "the document is too large");
    refused(&[&chain(100, "x", "{path: .a}", "{}")], "nests too deeply");
}

#[test]
fn a_long_chain_or_cycle_needs_no_deep_stack() {
    let long = chain(5000, "x", "{path: .}", "{}");
    assert_eq!(data(&[&long], "d5000"), "x");
    refused(&[&long.replace("name: d0, path", "name: d5000, path")], "-> ... ->");
}

#[test]
fn a_file_cannot_be_too_large_or_expand_too_far() {
    is_one(
        Site::render(&[file("s.yaml", vec![b'#'; evenkeel_site::LARGEST_FILE + 1])], Missing::Refuse).problems(),
        "16 MiB",
    );
    let level = |at: usize| format!("\n  a{}: &a{0} [{}]", at + 1, format!("*a{at}, ").repeat(9));
    refused(
        &[&document("a", "site", "", &format!("\n  a0: &a0 x{}", (0..12).map(level).collect::<String>()))],
        "aliases",
    );
}

#[test]
fn a_schema_or_pattern_that_never_ends_is_no_crash() {
    for schema in [
        "{$ref: '#'}",
        "{allOf: [{$ref: '#'}]}",
        "{not: {$ref: '#/definitions/a'}, definitions: {a: {not: {$ref: '#'}}}}",
    ] {
        let site = site(&[&crate::documents::data_schema(schema), &document("a", "site", "", "{}")]);
        assert!(site.problems().len() < 2, "{schema}");
    }
    let endless = chain(1, "x", r"{path: ., pattern: '(a*)*\1b'}", &"a".repeat(60));
    refused(&[&endless], "the pattern cannot be used");
}
