//! The objects in a chart's `crds` directories. Helm never upgrades them, so we install and upgrade them ourselves.
//!
//! Only Helm knows which subcharts the values turn on, and it tells only after it has rendered every template. A
//! template may need the cluster, or these very CRDs, so Helm gets a copy of the chart that has no templates.

use std::io::{self, Read};

use evenkeel_config::manifest;
use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};
use serde_json::Value;

use super::objects::{self, ObjectRef};
use crate::kubernetes::{
    definitions::{DefinitionSpec, DefinitionVersion},
    json_view,
    views::Metadata,
};

/// Helm's own limit for one unpacked archive.
const LARGEST_CHART: u64 = 100 << 20;
/// An archive can hold itself.
const DEEPEST_ARCHIVE: usize = 16;

/// A reference with no name for each version in which a CRD's kind is served.
pub fn served_kinds(crd: &Value) -> Vec<ObjectRef> {
    let DefinitionSpec { group, names, versions, .. } = json_view::read(&crd["spec"]);
    let reference = |version: &DefinitionVersion| ObjectRef {
        api_version: format!("{group}/{}", version.name),
        kind: names.kind.clone(),
        namespace: String::new(),
        name: String::new(),
    };
    versions.iter().filter(|version| version.served).map(reference).collect()
}

/// The chart's archive without its templates and those of its subcharts. `None` if none of them has CRDs.
pub fn without_templates(chart: &[u8]) -> Result<Option<Vec<u8>>, String> {
    let mut has_crds = false;
    let copy = copy_archive(chart, 0, &mut has_crds).map_err(|error| format!("cannot read its chart: {error}"))?;
    Ok(has_crds.then_some(copy))
}

fn copy_archive(chart: &[u8], depth: usize, has_crds: &mut bool) -> io::Result<Vec<u8>> {
    if depth > DEEPEST_ARCHIVE {
        return Err(io::Error::other("its subcharts are nested too deeply"));
    }
    let mut copy = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let mut room = LARGEST_CHART;
    for entry in tar::Archive::new(MultiGzDecoder::new(chart)).entries()? {
        let mut entry = entry?;
        let too_large = || io::Error::other(format!("it unpacks to over {} MiB", LARGEST_CHART >> 20));
        room = room.checked_sub(entry.size()).ok_or_else(too_large)?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        // Helm ignores the name of the top directory.
        let parts: Vec<_> = path.split(['/', '\\']).skip(1).filter(|part| !["", "."].contains(part)).collect();
        let kind = ChartFile::at(&parts);
        if kind == ChartFile::Template || parts.is_empty() || !entry.header().entry_type().is_file() {
            continue;
        }
        let mut content = Vec::new();
        entry.read_to_end(&mut content)?;
        if kind == ChartFile::Subchart {
            content = copy_archive(&content, depth + 1, has_crds)?;
        }
        *has_crds |= kind == ChartFile::Crd;
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        copy.append_data(&mut header, format!("chart/{}", parts.join("/")), &content[..])?;
    }
    copy.into_inner()?.finish()
}

#[derive(PartialEq)]
enum ChartFile {
    Template,
    Crd,
    /// An archive. A subchart that is a directory has files of all these kinds.
    Subchart,
    Other,
}

impl ChartFile {
    fn at(mut path: &[&str]) -> Self {
        loop {
            match path {
                ["templates", _, ..] => return Self::Template,
                ["crds", _, ..] => return Self::Crd,
                ["charts", name, ..] if name.starts_with(['_', '.']) => return Self::Other,
                ["charts", name] if name.ends_with(".tgz") => return Self::Subchart,
                ["charts", _, rest @ ..] => path = rest,
                _ => return Self::Other,
            }
        }
    }
}

/// The objects that `helm template --include-crds` prints, after its warnings, for a chart [`without_templates`].
pub fn in_output(output: &str) -> Result<Vec<Value>, String> {
    let Some(start) = output.find("---\n# Source: ") else { return Ok(Vec::new()) };
    manifest::objects(&output[start..]).map_err(|why| format!("cannot read its CRDs: {why}"))
}

#[derive(Debug, PartialEq, Eq)]
pub enum CrdStep {
    Create,
    Upgrade,
    /// It is another's, which may need a newer version of it than this chart has.
    Leave,
}

/// `has_release` is false at the first install. `is_enabled` says whether the config has an add-on of that name.
pub fn step(addon: &str, live: Option<&Metadata>, has_release: bool, is_enabled: impl Fn(&str) -> bool) -> CrdStep {
    let Some(live) = live else { return CrdStep::Create };
    let is_in_a_release = live.label("app.kubernetes.io/managed-by") == Some("Helm");
    match objects::owner(live) {
        Some(owner) if owner == addon => CrdStep::Upgrade,
        Some(owner) if is_in_a_release || is_enabled(owner) => CrdStep::Leave,
        // Helm has installed it for this release, or its add-on is gone.
        _ if has_release => CrdStep::Upgrade,
        _ => CrdStep::Leave,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kind_is_awaited_only_in_the_versions_that_are_served() {
        let versions = json!([{"name": "v1beta1", "served": false}, {"name": "v1", "served": true}]);
        let crd = json!({"spec": {"group": "lab.test", "names": {"kind": "Gadget"}, "versions": versions}});
        let kinds = Vec::from_iter(served_kinds(&crd).into_iter().map(|kind| (kind.api_version, kind.kind)));
        assert_eq!(kinds, [("lab.test/v1".to_owned(), "Gadget".to_owned())]);
    }

    fn chart(files: &[(&str, &[u8])]) -> Vec<u8> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        for (path, content) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, format!("app/{path}"), *content).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    fn files_in(chart: &[u8]) -> Vec<(String, Vec<u8>)> {
        let mut files = Vec::new();
        for entry in tar::Archive::new(MultiGzDecoder::new(chart)).entries().unwrap() {
            let mut entry = entry.unwrap();
            let mut content = Vec::new();
            entry.read_to_end(&mut content).unwrap();
            files.push((entry.path().unwrap().display().to_string(), content));
        }
        files
    }

    #[test]
    fn templates_go_at_every_depth_and_all_else_stays() {
        let inner = chart(&[("crds/templates/a.yaml", b"inner"), ("templates/a.yaml", b"{{ fail }}")]);
        let whole = chart(&[
            ("charts/b/charts/c.tgz", &inner),
            ("charts/b/templates/crds/a.yaml", b"{{ fail }}"),
            ("templates/a.yaml", b"{{ fail }}"),
            ("charts/_old.tgz", b"no archive"),
            ("values.yaml", b"a: b"),
        ]);
        let file = |path: &str, content: &str| (format!("chart/{path}"), Vec::from(content));
        let copied = files_in(&without_templates(&whole).unwrap().unwrap());
        assert_eq!(copied[0].0, "chart/charts/b/charts/c.tgz");
        assert_eq!(files_in(&copied[0].1), [file("crds/templates/a.yaml", "inner")]);
        assert_eq!(copied[1..], [file("charts/_old.tgz", "no archive"), file("values.yaml", "a: b")]);
    }

    #[test]
    fn a_chart_without_crds_needs_no_copy() {
        assert_eq!(without_templates(&chart(&[("templates/crds/a.yaml", b""), ("files/crds/a.yaml", b"")])), Ok(None));
    }

    #[test]
    fn an_archive_that_is_damaged_or_nested_without_end_is_an_error() {
        assert!(without_templates(b"<html>a page</html>").unwrap_err().starts_with("cannot read its chart"));
        let mut nested = chart(&[]);
        for _ in 0..=DEEPEST_ARCHIVE {
            nested = chart(&[("charts/a.tgz", &nested)]);
        }
        assert!(without_templates(&nested).unwrap_err().ends_with("nested too deeply"));
    }

    #[test]
    fn every_object_after_the_warnings_counts() {
        let file =
            |path, name| format!("---\n# Source: {path}\n{{apiVersion: v1, kind: A, metadata: {{name: {name}}}}}\n");
        // A file in `crds` is often what `helm template` has printed for another chart.
        let all = [file("a/crds/1", "one"), file("a/charts/b/crds/2", "two"), file("other/templates/3", "three")];
        let found = in_output(&format!("level=WARN msg=\"a: warning\"\n{}", all.concat())).unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|crd| &crd["metadata"]["name"])), ["one", "two", "three"]);
        assert_eq!(in_output("a warning\n"), Ok(Vec::new()));
    }

    #[test]
    fn a_crd_is_upgraded_unless_it_is_anothers() {
        use CrdStep::{Create, Leave, Upgrade};
        let of = |owner, namespace| Metadata::of(&objects::marked(&json!({"metadata": {}}), owner, namespace));
        let steps = |live: Option<Metadata>| {
            [false, true].map(|has_release| step("app", live.as_ref(), has_release, |name| name == "other"))
        };
        assert_eq!(steps(None), [Create, Create]);
        assert_eq!(steps(Some(of("app", None))), [Upgrade, Upgrade]);
        assert_eq!(steps(Some(of("other", None))), [Leave, Leave]);
        assert_eq!(steps(Some(of("by-hand", Some("default")))), [Leave, Leave]);
        assert_eq!(steps(Some(of("removed", None))), [Leave, Upgrade]);
        assert_eq!(steps(Some(Metadata::default())), [Leave, Upgrade]);
    }
}
