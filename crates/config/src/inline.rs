//! Replaces the names of an add-on's files with their content, so that the config stands alone on any controller.

use serde_json::{Map, Value};

use crate::{
    Content, Packed,
    load::{Open, Read, read_text},
    manifest,
    report::Report,
};

type Pack<'a> = &'a dyn Fn(&Value) -> Result<Packed, String>;

pub fn addon(addon: &mut Map<String, Value>, at: &str, read: Read, open: Open, report: &mut Report) {
    let opened = |name: &Value| open(name.as_str().unwrap_or_default()).map_err(|error| error.to_string());
    let written = |files: &Value| {
        let files = files.as_object().into_iter().flatten();
        Packed::chart(&files.map(|(path, text)| (path.clone(), text.as_str().unwrap_or_default().into())).collect())
    };
    let sources: [(&str, &str, Pack); 3] = [
        ("chartFrom", "packedChart", &|name| opened(name).and_then(Content::into_chart)),
        ("chartFiles", "packedChart", &written),
        ("manifestsFrom", "packedManifests", &|name| opened(name).and_then(Content::into_manifests)),
    ];
    // A shown config has both, and its URL or digest may have been edited since.
    if addon.get("manifestsURL").is_some_and(|url| !url.is_null()) {
        addon.remove("packedManifests");
    }
    for (key, stored_as, pack) in sources {
        let Some(given) = addon.remove(key) else { continue };
        let path = format!("{at}.{key}");
        match (pack(&given), given.as_str()) {
            _ if addon.contains_key(stored_as) => report.refuse(&path, "the content is given twice", "keep one"),
            (Ok(packed), _) => drop(addon.insert(stored_as.into(), packed.as_str().into())),
            (Err(_), Some(name)) if name.contains("://") => {
                let hint =
                    "give a chart's URL under `chart`, and that of manifests under `manifestsURL`, with `sha256`";
                report.refuse(&path, "this takes a local file or directory, and no URL", hint);
            }
            (Err(why), Some(name)) => report.refuse_file(&path, name, &why),
            (Err(why), None) => report.refuse(&path, why, "give each file's text under its path in the chart"),
        }
    }
    let Some(Value::String(name)) = addon.remove("valuesFile") else { return };
    match read_text(read, &name).and_then(|text| manifest::values(&text)) {
        Ok(values) => {
            let mut values = Value::from(values);
            if let Some(inline) = addon.remove("values") {
                overlay(&mut values, inline);
            }
            addon.insert("values".into(), values);
        }
        Err(why) => report.refuse_file(&format!("{at}.valuesFile"), &name, &why),
    }
}

/// Merges as Helm merges values files. A null is kept, because it removes the chart's default.
fn overlay(base: &mut Value, top: Value) {
    match (base, top) {
        (Value::Object(base), Value::Object(top)) => {
            for (key, value) in top {
                overlay(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, top) => *base = top,
    }
}
