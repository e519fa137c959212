//! What Helm is asked, and what it stores.
//!
//! Helm keeps each revision of a release in a Secret, as JSON in gzip in base64, with its number and status as labels.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use evenkeel_config::{Addon, Packed, Registry, Sha256, manifest};
use serde::Serialize;
use serde_json::{Value, json};
use url::Url;

use super::objects::ObjectRef;

/// Both in the directory in which Helm runs. A pull leaves the one archive there.
pub const VALUES: &str = "values.json";
pub const PULLED: &str = "pulled";

/// A chart that is somewhere else.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Remote {
    pub repository: Option<Url>,
    pub chart: String,
    pub version: Option<String>,
}

/// Credentials go into files, so that no process's arguments have them.
pub struct Pull {
    pub files: BTreeMap<&'static str, String>,
    pub commands: Vec<Vec<String>>,
}

impl Remote {
    pub fn of(addon: &Addon) -> Option<Self> {
        Some(Self { repository: addon.repository.clone(), chart: addon.chart.clone()?, version: addon.version.clone() })
    }

    /// By this a bundle knows it.
    pub fn digest(&self) -> Sha256 {
        evenkeel_pki::sha256(json!([self.repository, self.chart, self.version]).to_string().as_bytes())
    }

    pub fn pull(&self, registries: &BTreeMap<String, Registry>) -> Pull {
        let url = self.repository.clone().or_else(|| self.chart.parse().ok());
        let host = url.as_ref().map_or("", |url| &url[url::Position::BeforeHost..url::Position::AfterPort]);
        let is_oci = url.as_ref().is_some_and(|url| url.scheme() == "oci");
        let registry = registries.get(host).cloned().unwrap_or_default();
        let mut pull = Pull { files: BTreeMap::new(), commands: Vec::new() };
        let mut flags = vec![format!("--destination={PULLED}")];
        flags.extend(self.version.iter().map(|version| format!("--version={version}")));
        flags.extend((is_oci && registry.plain_http).then(|| "--plain-http".into()));
        let mut entry = json!({"name": "source", "url": self.repository});
        let key = registry.key.as_ref().map(|key| key.expose().to_owned());
        for (name, pem) in [("ca", registry.ca.clone()), ("cert", registry.certificate.clone()), ("key", key)] {
            let Some(pem) = pem else { continue };
            pull.files.insert(name, pem);
            flags.push(format!("--{name}-file={name}"));
            entry[format!("{name}File")] = name.into();
        }
        if let Some((user, password)) = registry.username.as_ref().zip(registry.password.as_ref()) {
            entry["username"] = user.as_str().into();
            entry["password"] = password.expose().into();
            let auth = BASE64_STANDARD.encode(format!("{user}:{}", password.expose()));
            let host = if host == "docker.io" { "https://index.docker.io/v1/" } else { host };
            pull.files.insert("registries.json", json!({"auths": {host: {"auth": auth}}}).to_string());
            flags.push("--registry-config=registries.json".into());
        }
        let reference = match &self.repository {
            Some(repository) if is_oci => format!("{}/{}", repository.as_str().trim_end_matches('/'), self.chart),
            Some(_) => {
                let config = "--repository-config=repositories.json";
                pull.files.insert("repositories.json", json!({"repositories": [entry]}).to_string());
                pull.commands
                    .push(["repo", "update", "source", "--fail-on-repo-update-fail", config].map(String::from).into());
                flags.push(config.into());
                format!("source/{}", self.chart)
            }
            None => self.chart.clone(),
        };
        pull.commands.push(["pull".into(), reference].into_iter().chain(flags).collect());
        pull
    }
}

/// What Helm said, without its warnings and its wrapping.
pub fn complaint(output: &str) -> String {
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    // `repo update` gives the cause in the line after this, and only the URL in its error.
    let first = lines.iter().position(|line| line.starts_with("...Unable to get")).map(|at| at + 1..at + 2);
    let error = lines.iter().position(|line| line.starts_with("Error: ")).map(|at| at..lines.len());
    let said = lines.get(first.or(error).unwrap_or(0..lines.len())).unwrap_or_default().join(" ");
    ["Error: ", "INSTALLATION FAILED: ", "UPGRADE FAILED: "].iter().fold(said, |said, noise| said.replace(noise, ""))
}

/// A refused Secret is quoted whole.
pub fn without_secrets(complaint: &str) -> &str {
    complaint.split_once("Invalid value:").filter(|_| complaint.contains("Secret")).map_or(complaint, |(safe, _)| safe)
}

/// Those of the `crds` directories, from what `helm template --include-crds` prints. It leaves disabled subcharts out.
pub fn definitions_in(rendered: &str) -> Result<Vec<Value>, String> {
    let files = rendered.split("---\n# Source: ").skip(1).filter_map(|file| file.split_once('\n'));
    let definitions = files.filter(|(path, _)| path.contains("/crds/") && !path.contains("/templates/"));
    Ok(definitions.map(|(_, text)| manifest::objects(text)).collect::<Result<Vec<_>, _>>()?.concat())
}

/// Whether a server has said that it will not give the chart, as opposed to not answering.
pub(super) fn is_refusal(complaint: &str) -> bool {
    let complaint = complaint.to_lowercase();
    ["not found", "unauthorized", "forbidden", "denied", "credential", "no chart", "x509"]
        .iter()
        .any(|it| complaint.contains(it))
}

/// Whether what Helm or the API server has said may pass by itself. Another add-on may yet bring a kind or a namespace.
pub(super) fn may_pass(complaint: &str) -> bool {
    const SIGNS: [&str; 20] = [
        "deadline exceeded",
        "did not complete",
        // A rollback that meets an object which the failed upgrade has kept says this once.
        "with the name",
        "cluster unreachable",
        "connection refused",
        "connection reset",
        "connection lost",
        "unexpected eof",
        ": eof",
        "i/o timeout",
        "handshake timeout",
        "etcdserver",
        "failed calling webhook",
        "unable to handle the request",
        "too many requests",
        "being terminated",
        "another operation",
        "has been modified",
        "no matches for kind",
        "namespaces \"",
    ];
    let complaint = complaint.to_lowercase();
    SIGNS.iter().any(|sign| complaint.contains(sign))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision {
    pub number: u64,
    pub status: String,
    /// The name of its Secret.
    pub secret: String,
}

impl Revision {
    pub fn selector(release: &str) -> String {
        format!("owner=helm,name={release}")
    }

    /// From the Secrets that the selector finds.
    pub fn newest(secrets: &[Value]) -> Option<Self> {
        let read = |secret: &Value| {
            let text = |pointer| secret.pointer(pointer)?.as_str();
            let number = text("/metadata/labels/version")?.parse().ok()?;
            let status = text("/metadata/labels/status")?;
            Some(Self { number, status: status.into(), secret: text("/metadata/name")?.into() })
        };
        secrets.iter().filter_map(read).max_by_key(|revision| revision.number)
    }

    /// Another revision of the same release, whose status is not known.
    pub fn sibling(&self, number: u64) -> Self {
        let release = self.secret.trim_end_matches(|c: char| c.is_ascii_digit());
        Self { number, status: String::new(), secret: format!("{release}{number}") }
    }

    pub fn is_deployed(&self) -> bool {
        self.status == "deployed"
    }

    pub fn is_pending(&self) -> bool {
        self.status.starts_with("pending") || self.status == "uninstalling"
    }
}

fn release_in(secret: &Value) -> Result<Value, String> {
    let stored = secret["data"]["release"].as_str().and_then(|data| BASE64_STANDARD.decode(data).ok());
    let packed = Packed::from(stored.and_then(|it| String::from_utf8(it).ok()).ok_or("its Secret holds no release")?);
    let release: Value = serde_json::from_slice(&packed.unpacked()?).map_err(|error| error.to_string())?;
    if release.is_object() { Ok(release) } else { Err("its Secret holds no release".into()) }
}

/// Hooks, and the chart's `crds` directory, are not among them.
pub fn objects_in(secret: &Value) -> Result<Vec<Value>, String> {
    manifest::objects(release_in(secret)?["manifest"].as_str().unwrap_or_default())
}

/// The values that the revision was installed with.
pub fn values_in(secret: &Value) -> Result<serde_json::Map<String, Value>, String> {
    Ok(release_in(secret)?["config"].as_object().cloned().unwrap_or_default())
}

/// The merge patch after which `helm uninstall` does not know of the precious objects. It would not look at their
/// annotations in the cluster, as an upgrade does.
pub fn forget_precious(secret: &Value) -> Result<Value, String> {
    let mut release = release_in(secret)?;
    let others = objects_in(secret)?.into_iter().filter(|object| ObjectRef::of(object, "").precious().is_none());
    release["manifest"] = others.map(|object| format!("---\n{object}\n")).collect::<String>().into();
    let packed = Packed::of(release.to_string().as_bytes()).map_err(|error| error.to_string())?;
    Ok(json!({"data": {"release": BASE64_STANDARD.encode(packed.as_str())}}))
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Secret;

    use super::*;

    #[test]
    fn a_password_is_in_a_file_and_in_no_argument() {
        let registry =
            Registry { username: Some("me".into()), password: Some(Secret::new("s3cret")), ..Registry::default() };
        for repository in ["https://charts.test:8443/stable", "oci://charts.test:8443/stable/"] {
            let remote =
                Remote { repository: repository.parse().ok(), chart: "app".into(), version: Some("1.0.0".into()) };
            let Pull { files, commands } = remote.pull(&[("charts.test:8443".into(), registry.clone())].into());
            assert!(
                files["registries.json"].contains("bWU6czNjcmV0") && !commands.concat().concat().contains("s3cret")
            );
            assert!(["source/app", "oci://charts.test:8443/stable/app"].contains(&&*commands.last().unwrap()[1]));
        }
    }

    #[test]
    fn only_the_crds_directories_count_as_definitions() {
        let file =
            |path, name| format!("---\n# Source: {path}\n{{apiVersion: v1, kind: A, metadata: {{name: {name}}}}}\n");
        let all = [file("a/crds/1", "one"), file("a/charts/b/crds/2", "two"), file("a/templates/crds/3", "three")];
        let found = definitions_in(&format!("a warning\n{}", all.concat())).unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|it| &it["metadata"]["name"])), ["one", "two"]);
    }

    #[test]
    fn an_uninstall_is_not_told_of_claims() {
        let kinds = ["ConfigMap", "PersistentVolumeClaim"];
        let text =
            kinds.map(|kind| format!("---\n# Source\napiVersion: v1\nkind: {kind}\nmetadata: {{name: a}}\n")).concat();
        let packed = Packed::of(json!({"name": "app", "manifest": text}).to_string().as_bytes()).unwrap();
        let secret = json!({"data": {"release": BASE64_STANDARD.encode(packed.as_str())}});
        let patch = forget_precious(&secret).unwrap();
        assert_eq!(objects_in(&patch).unwrap(), objects_in(&secret).unwrap()[..1]);
        assert_eq!(release_in(&patch).unwrap()["name"], "app");
    }
}
