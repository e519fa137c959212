//! The source is laid out by feature: `plan` has a few modules with no cycle, and `agent` has the same features.

#![cfg(test)]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use syn::{
    Attribute, ImplItem, Item, ItemMod, ItemUse, Meta, UseTree,
    visit::{self, Visit},
};

const MAX_PLAN_MODULES: usize = 16;
/// The parts of `agent` that are mechanisms, and so have no decisions in `plan`.
const NOT_FEATURES: [&str; 4] = ["runtime", "clients", "server", "parts"];
/// The crate's root is in the graph too, so that a re-export there cannot hide a cycle.
const ROOT: &str = "lib.rs";

/// The top-level modules that each top-level module uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn source_of(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src")
}

#[test]
fn plan_has_few_top_level_modules() {
    let modules = Scan::of(&source_of("plan")).modules;
    assert!((1..=MAX_PLAN_MODULES).contains(&modules.len()), "plan has {} modules: {modules:?}", modules.len());
}

#[test]
fn plans_modules_form_no_cycle() {
    let graph = Scan::of(&source_of("plan")).graph();
    assert!(graph.values().any(|used| !used.is_empty()), "no dependency was found at all");
    if let Some(cycle) = find_cycle(&graph) {
        panic!("these modules of plan use each other: {}", cycle.join(" -> "));
    }
}

#[test]
fn each_feature_of_the_agent_is_in_plan_too() {
    let planned = Scan::of(&source_of("plan")).modules;
    let mut features = BTreeSet::new();
    for entry in fs::read_dir(source_of("agent")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() && !NOT_FEATURES.contains(&name.as_str()) {
            features.insert(name);
        }
    }
    assert!(features.contains("etcd"), "{features:?}");
    let unplanned = Vec::from_iter(features.difference(&planned));
    assert!(unplanned.is_empty(), "agent has the directories {unplanned:?}, and plan has no such modules");
}

/// The modules of one cycle, with the first repeated at the end.
fn find_cycle(graph: &Graph) -> Option<Vec<&str>> {
    fn search<'a>(graph: &'a Graph, module: &'a str, trail: &[&'a str]) -> Option<Vec<&'a str>> {
        let longer = [trail, &[module]].concat();
        if let Some(start) = trail.iter().position(|earlier| *earlier == module) {
            return Some(longer[start..].to_vec());
        }
        graph.get(module)?.iter().find_map(|used| search(graph, used, &longer))
    }
    graph.keys().find_map(|module| search(graph, module, &[]))
}

/// Collects the paths in a crate's source that lead through its root. It follows `mod` items, and skips test code.
#[derive(Default)]
struct Scan {
    source: PathBuf,
    /// The path of the module that is being visited.
    current: Vec<String>,
    /// The top-level modules.
    modules: BTreeSet<String>,
    /// The names in the root that each top-level module uses. `*` stands for all of them.
    names: Graph,
}

impl Scan {
    fn of(source: &Path) -> Self {
        let mut scan = Self { source: source.into(), ..Self::default() };
        scan.read(&source.join(ROOT));
        scan
    }

    fn graph(&self) -> Graph {
        let mut graph = Graph::new();
        for (user, names) in &self.names {
            let used = graph.entry(user.clone()).or_default();
            for name in names {
                if name == "*" {
                    used.extend(self.modules.iter().cloned());
                } else if self.modules.contains(name) {
                    used.insert(name.clone());
                } else {
                    used.insert(ROOT.into());
                }
            }
            used.remove(user);
        }
        graph
    }

    fn read(&mut self, file: &Path) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        self.visit_file(&syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display())));
    }

    fn record(&mut self, path: &[String]) {
        let mut depth = self.current.len();
        let mut segments = path.iter().map(String::as_str);
        let name = loop {
            match segments.next() {
                Some("crate") => depth = 0,
                Some("super") => depth = depth.saturating_sub(1),
                Some("self") => {}
                // `use crate as root` reaches as much as a glob does.
                other => break other.unwrap_or("*"),
            }
        };
        if depth == 0 {
            let user = self.current.first().map_or(ROOT, String::as_str);
            self.names.entry(user.into()).or_default().insert(name.into());
        }
    }

    fn record_use(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |segment: String| [prefix, &[segment]].concat();
        match tree {
            UseTree::Path(path) => self.record_use(&with(path.ident.to_string()), &path.tree),
            UseTree::Name(name) => self.record(&with(name.ident.to_string())),
            UseTree::Rename(rename) => self.record(&with(rename.ident.to_string())),
            UseTree::Glob(_) => self.record(&with("*".into())),
            UseTree::Group(group) => group.items.iter().for_each(|item| self.record_use(prefix, item)),
        }
    }

    /// Finds the paths in the arguments of a macro or an attribute, which have no grammar that `syn` knows.
    fn record_tokens(&mut self, prefix: &[String], tokens: TokenStream) {
        let mut path = prefix.to_vec();
        let mut colons = 2;
        for token in tokens {
            if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 {
                path = prefix.to_vec();
            }
            colons = 0;
            match token {
                TokenTree::Ident(segment) => {
                    path.push(segment.to_string());
                    // A lone word is no path, and a keyword only begins one.
                    if path.len() > 1 && !["crate", "super", "self"].iter().any(|keyword| segment == keyword) {
                        self.record(&path);
                    }
                    continue;
                }
                TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                    self.record_tokens(&path, group.stream());
                }
                TokenTree::Group(group) => self.record_tokens(&[], group.stream()),
                // serde's attributes name functions in strings.
                TokenTree::Literal(literal) => {
                    let text = literal.to_string();
                    if text.starts_with("\"crate::") || text.starts_with("\"super::") {
                        self.record(&Vec::from_iter(text.trim_matches('"').split("::").map(String::from)));
                    }
                }
                TokenTree::Punct(_) => {}
            }
            path = prefix.to_vec();
        }
    }
}

impl<'ast> Visit<'ast> for Scan {
    fn visit_item(&mut self, item: &'ast Item) {
        let attributes: &[Attribute] = match item {
            Item::Const(item) => &item.attrs,
            Item::Enum(item) => &item.attrs,
            Item::Fn(item) => &item.attrs,
            Item::Impl(item) => &item.attrs,
            Item::Macro(item) => &item.attrs,
            Item::Mod(item) => &item.attrs,
            Item::Static(item) => &item.attrs,
            Item::Struct(item) => &item.attrs,
            Item::Trait(item) => &item.attrs,
            Item::Type(item) => &item.attrs,
            Item::Use(item) => &item.attrs,
            _ => &[],
        };
        if !is_test_only(attributes) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item(&mut self, item: &'ast ImplItem) {
        let attributes: &[Attribute] = match item {
            ImplItem::Const(item) => &item.attrs,
            ImplItem::Fn(item) => &item.attrs,
            _ => &[],
        };
        if !is_test_only(attributes) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, module: &'ast ItemMod) {
        let name = module.ident.to_string();
        if name == "tests" {
            return;
        }
        if self.current.is_empty() {
            self.modules.insert(name.clone());
        }
        self.current.push(name);
        if module.content.is_some() {
            visit::visit_item_mod(self, module);
        } else {
            let directory = self.source.join(self.current.join("/"));
            let file = directory.with_extension("rs");
            self.read(&if file.exists() { file } else { directory.join("mod.rs") });
        }
        self.current.pop();
    }

    fn visit_item_use(&mut self, item: &'ast ItemUse) {
        self.record_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        if path.segments.len() > 1 {
            self.record(&Vec::from_iter(path.segments.iter().map(|segment| segment.ident.to_string())));
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &'ast syn::Macro) {
        self.record_tokens(&[], call.tokens.clone());
        visit::visit_macro(self, call);
    }

    fn visit_meta_list(&mut self, list: &'ast syn::MetaList) {
        self.record_tokens(&[], list.tokens.clone());
    }
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) => list.path.is_ident("cfg") && list.tokens.to_string() == "test",
        _ => false,
    })
}

mod the_checker {
    use super::*;

    /// The cycle in a crate where `a` uses `b`, `b` uses `c`, and `c::inner` has this code.
    fn cycle_with(code: &str) -> Option<String> {
        let source = tempfile::tempdir().unwrap();
        fs::create_dir(source.path().join("c")).unwrap();
        for (file, text) in [
            (ROOT, "mod a; mod b { use crate::c::inner; } mod c; pub use a::Exported;"),
            ("a.rs", "pub fn f() { super::b::f() }"),
            ("c/mod.rs", "pub(crate) mod inner; mod tests;"),
            ("c/tests.rs", "use crate::a;"),
            ("c/inner.rs", code),
        ] {
            fs::write(source.path().join(file), text).unwrap();
        }
        find_cycle(&Scan::of(source.path()).graph()).map(|cycle| cycle.join(" "))
    }

    #[test]
    fn finds_a_cycle_however_the_path_is_written() {
        for code in [
            "use crate::a;",
            "use crate::{c::X, a::{self as other, Y}};",
            "use {std::fmt, super::super::a::*};",
            "use crate::*;",
            "use crate as root;",
            "fn f() -> Vec<crate::a::X> { vec![] }",
            "mod deeper { fn f() { super::super::super::a::f() } }",
            "fn f() { println!(\"{}\", [crate::a::X]) }",
            "fn f() { json!({key: super::super::a::X}) }",
            "fn f() { crate::a::call!() }",
            "macro_rules! m { () => { $crate::a::f() } }",
            "m! { use crate::{c::X, a::Y}; }",
            "#[serde(default = \"crate::a::f\")] struct S;",
            "#[cfg(not(test))] use crate::a;",
        ] {
            assert_eq!(cycle_with(code).as_deref(), Some("a b c a"), "{code}");
        }
    }

    #[test]
    fn finds_a_cycle_through_a_re_export() {
        assert_eq!(cycle_with("use crate::Exported;").as_deref(), Some("a b c lib.rs a"));
    }

    #[test]
    fn ignores_test_code_comments_and_other_modules_of_the_same_name() {
        for code in [
            "",
            "#[cfg(test)] use crate::a;",
            "#[cfg(test)] mod helpers { use crate::a; }",
            "impl X { #[cfg(test)] fn f() { crate::a::f() } }",
            "/// See [`crate::a`].\npub(crate) fn f(&self) { m!(self.a, a::X, pub(crate) a) }",
            "use {super::a, self::a::X, other::a, crate::c::a};",
            "mod deeper { use super::super::a; }",
        ] {
            assert_eq!(cycle_with(code), None, "{code}");
        }
    }
}
