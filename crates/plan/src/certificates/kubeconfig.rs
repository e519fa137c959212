//! Adds a cluster to a kubeconfig that an operator already has.

use evenkeel_api::diagnosis::Diagnosis;
use serde_json::Value;

const LISTS: [&str; 3] = ["clusters", "users", "contexts"];
const CA: &str = "/cluster/certificate-authority-data";

/// Our entries replace those of the same name, and our context becomes the current one. All else stays.
pub fn merge(found: &Value, ours: &Value) -> Result<Value, Diagnosis> {
    if found.is_null() {
        return Ok(ours.clone());
    }
    if !found.is_object() || found.get("kind").is_some_and(|kind| kind != "Config") {
        return Err(Diagnosis::new("it is not a kubeconfig"));
    }
    if let Some(name) = taken_name(found, ours) {
        return Err(Diagnosis::new(format!("it has another cluster under the name {name}"))
            .hint("remove that one with `kubectl config`, or give this cluster another `name` in its config"));
    }
    let mut merged = found.clone();
    for list in LISTS {
        let kept = entries(found, list).filter(|old| !entries(ours, list).any(|new| new["name"] == old["name"]));
        merged[list] = kept.chain(entries(ours, list)).cloned().collect();
    }
    merged["current-context"] = ours["current-context"].clone();
    Ok(merged)
}

/// Clusters share the default name, and so the names of their users. Replacing one would lose access to its cluster.
fn taken_name<'a>(found: &'a Value, ours: &Value) -> Option<&'a Value> {
    let has = |list, name: &Value| entries(ours, list).any(|entry| entry["name"] == *name);
    let ca = entries(ours, "clusters").next().and_then(|cluster| cluster.pointer(CA));
    let is_foreign =
        |name: &Value| entries(found, "clusters").any(|entry| entry["name"] == *name && entry.pointer(CA) != ca);
    let by_context = entries(found, "contexts")
        .filter(|entry| has("contexts", &entry["name"]) || has("users", &entry["context"]["user"]))
        .map(|entry| &entry["context"]["cluster"]);
    let by_name = entries(found, "clusters").map(|entry| &entry["name"]).filter(|name| has("clusters", name));
    by_name.chain(by_context).find(|name| is_foreign(name))
}

fn entries<'a>(file: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    file[list].as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn file(cluster: &str, ca: &str, user: &str, key: &str) -> Value {
        json!({
            "kind": "Config",
            "clusters": [{"name": cluster, "cluster": {"certificate-authority-data": ca}}],
            "users": [{"name": user, "user": {"client-key-data": key}}],
            "contexts": [{"name": cluster, "context": {"cluster": cluster, "user": user}}],
            "current-context": cluster,
        })
    }

    #[test]
    fn other_clusters_and_settings_stay_and_our_own_entries_are_renewed() {
        let mut theirs = file("work", "A", "ada", "1");
        theirs["preferences"] = json!({"colors": true});
        let once = merge(&theirs, &file("k-n1", "B", "k-admin", "2")).unwrap();
        let twice = merge(&once, &file("k-n1", "B", "k-admin", "3")).unwrap();
        assert_eq!(twice["users"], json!([theirs["users"][0], {"name": "k-admin", "user": {"client-key-data": "3"}}]));
        assert_eq!([&twice["clusters"], &twice["preferences"]], [&once["clusters"], &theirs["preferences"]]);
        assert_eq!(twice["current-context"], "k-n1");
        assert_eq!(merge(&Value::Null, &theirs).unwrap(), theirs);
    }

    #[test]
    fn no_entry_of_another_cluster_and_no_other_kind_of_file_is_replaced() {
        let ours = file("k-n1", "B", "k-admin", "2");
        for (found, words) in [
            (file("k-n1", "A", "ada", "1"), "another cluster under the name \"k-n1\""),
            (file("k-east", "A", "k-admin", "1"), "another cluster under the name \"k-east\""),
            (json!({"kind": "Cluster"}), "not a kubeconfig"),
            (json!("text"), "not a kubeconfig"),
        ] {
            assert!(merge(&found, &ours).unwrap_err().message.contains(words), "{found}");
        }
    }
}
