//! Kubernetes objects and Helm values, read as Kubernetes' own tools read them.

use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, Options};

use crate::packed::LARGEST_UNPACKED;

/// Those tools follow YAML 1.1, where `0644` is octal and `yes` is true.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    let mut options = Options::default();
    options.legacy_octal_numbers = true;
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    // A snippet could show a Secret.
    options.with_snippet = false;
    if let Some(budget) = &mut options.budget {
        budget.max_events = 20_000_000;
        budget.max_nodes = 10_000_000;
        budget.max_total_scalar_bytes = LARGEST_UNPACKED as usize;
        budget.max_documents = 100_000;
        budget.max_depth = 120;
        budget.enforce_alias_anchor_ratio = false;
    }
    let all: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options).map_err(|error| error.to_string())?;
    Ok(all.into_iter().filter(|document| !document.is_null()).collect())
}

/// A `List` stands for its items.
pub fn objects(text: &str) -> Result<Vec<Value>, String> {
    let expand_list = |mut document: Value| {
        let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        match document.get_mut("items") {
            Some(Value::Array(items)) if is_list => std::mem::take(items),
            Some(Value::Null) if is_list => Vec::new(),
            _ => vec![document],
        }
    };
    let all: Vec<_> = documents(text)?.into_iter().flat_map(expand_list).collect();
    for (index, object) in all.iter().enumerate() {
        let lacks = |pointer: &&str| object.pointer(pointer).and_then(Value::as_str).is_none_or(str::is_empty);
        if let Some(pointer) = ["/apiVersion", "/kind", "/metadata/name"].into_iter().find(lacks) {
            return Err(format!("object {} has no {}", index + 1, pointer[1..].replace('/', ".")));
        }
        // These go into the path of a URL.
        let fits = |c: char| c.is_ascii_alphanumeric() || "-._:@+=~".contains(c);
        for (pointer, more) in [("/apiVersion", "/"), ("/metadata/name", ""), ("/metadata/namespace", "")] {
            let text = object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
            if text.contains("..") || !text.chars().all(|c| fits(c) || more.contains(c)) {
                return Err(format!("object {} cannot have `{}` in {pointer}", index + 1, text.escape_debug()));
            }
        }
    }
    Ok(all)
}

pub fn pod(text: &str) -> Result<Value, String> {
    let Ok([pod]) = <[Value; 1]>::try_from(objects(text)?) else { return Err("it must hold one object".into()) };
    let is_valid = |container: &Value| container["name"].is_string() && container["image"].is_string();
    if (&pod["apiVersion"], &pod["kind"]) != (&"v1".into(), &"Pod".into()) {
        Err("it is no v1 Pod".into())
    } else if pod["spec"]["containers"].as_array().is_none_or(|all| all.is_empty() || !all.iter().all(is_valid)) {
        Err("spec.containers must list containers, each with a name and an image".into())
    } else {
        Ok(pod)
    }
}

pub fn values(text: &str) -> Result<Map<String, Value>, String> {
    match &mut documents(text)?[..] {
        [] => Ok(Map::new()),
        [Value::Object(values)] => Ok(std::mem::take(values)),
        _ => Err("it must hold one map of `key: value` lines".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HEAD: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";

    #[test]
    fn values_have_the_types_that_kubectl_gives_them() {
        let text = format!("{HEAD}spec: {{mode: 0644, flag: yes, text: 'yes', port: '80', size: 1Gi, a: 1, a: 2}}");
        let wanted = json!({"mode": 420, "flag": true, "text": "yes", "port": "80", "size": "1Gi", "a": 2});
        assert_eq!(objects(&text).unwrap()[0]["spec"], wanted);
    }

    #[test]
    fn empty_documents_are_skipped_and_lists_are_opened() {
        let one = objects(HEAD).unwrap();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": one}).to_string();
        for text in [format!("---\n# Nothing.\n---\n{HEAD}---\n"), HEAD.replace('\n', "\r\n"), list] {
            assert_eq!(objects(&text).unwrap(), one, "{text}");
        }
    }

    #[test]
    fn what_is_no_object_is_named() {
        assert_eq!(
            objects(&format!("{HEAD}---\napiVersion: v1\nkind: Pod")),
            Err("object 2 has no metadata.name".into())
        );
        assert_eq!(objects("just words"), Err("object 1 has no apiVersion".into()));
        assert!(objects(&HEAD.replace("name: a", "name: <NAME>")).unwrap_err().contains("`<NAME>`"));
        assert_eq!(pod(HEAD), Err("it is no v1 Pod".into()));
    }
}
