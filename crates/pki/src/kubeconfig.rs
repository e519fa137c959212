//! kubeconfig documents.

use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::Credential;

pub enum Access<'a> {
    /// Clients pick up a renewed certificate only from a file.
    Files { ca: &'a Path, certificate: &'a Path, key: &'a Path },
    /// For use on another machine.
    Embedded { ca: &'a str, credential: &'a Credential },
}

pub fn kubeconfig(cluster: &str, server: &str, user: &str, access: &Access) -> Value {
    let encode = |pem: &str| BASE64_STANDARD.encode(pem);
    let (trust, login) = match access {
        Access::Files { ca, certificate, key } => (
            json!({"server": server, "certificate-authority": ca.to_string_lossy()}),
            json!({"client-certificate": certificate.to_string_lossy(), "client-key": key.to_string_lossy()}),
        ),
        Access::Embedded { ca, credential } => (
            json!({"server": server, "certificate-authority-data": encode(ca)}),
            json!({
                "client-certificate-data": encode(&credential.certificate),
                "client-key-data": encode(credential.key.expose()),
            }),
        ),
    };
    // The user's name includes the cluster's, so that the files of two clusters can be merged.
    let user = format!("{cluster}-{user}");
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": cluster, "cluster": trust}],
        "users": [{"name": user, "user": login}],
        "contexts": [{"name": cluster, "context": {"cluster": cluster, "user": user}}],
        "current-context": cluster,
    })
}
