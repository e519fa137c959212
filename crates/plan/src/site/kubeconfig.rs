//! What `site deploy` does with the file that its kubeconfig goes to.

use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_config::manifest;
use evenkeel_pki::Details;
use serde_json::Value;

fn read(text: &str) -> Value {
    manifest::values(text).map(Value::from).unwrap_or_default()
}

/// Whether the file holds nothing but this cluster's administrator, so that nothing is lost with it.
pub fn may_replace(found: &str, cluster: &str) -> bool {
    let file = read(found);
    let user = format!("{cluster}-admin");
    let all = |key: &str, field: &str| {
        file[key]
            .as_array()
            .is_some_and(|all| all.iter().all(|entry| entry.pointer(field).is_some_and(|name| *name == user)))
    };
    found.trim().is_empty() || (all("users", "/name") && all("contexts", "/context/user"))
}

/// Whether the file is as good as a fresh one. The context that the operator has chosen in it then stays.
pub fn is_current(found: &str, fresh: &str, now: i64) -> bool {
    let [found, fresh] = [found, fresh].map(read);
    let clusters = |file: &Value| {
        let mut all: Vec<_> = file["clusters"].as_array().into_iter().flatten().map(Value::to_string).collect();
        all.sort();
        all
    };
    let pem = found["users"][0]["user"]["client-certificate-data"]
        .as_str()
        .and_then(|data| BASE64_STANDARD.decode(data).ok());
    let certificate = pem.and_then(|pem| Details::of(&String::from_utf8_lossy(&pem)));
    clusters(&found) == clusters(&fresh) && certificate.is_some_and(|certificate| now < certificate.renews_at())
}
