//! Helm's arguments and output, and the releases that it stores.
//!
//! Helm keeps each revision of a release in a Secret, as JSON in gzip in base64, with its number and status as labels.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use evenkeel_config::{Addon, Packed, Registry, Sha256, manifest};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use url::Url;

use super::objects::ObjectRef;
use crate::kubernetes::{json_view::read, views::Metadata};

/// The values file, in the directory in which Helm runs.
pub const VALUES: &str = "values.json";
/// The directory beside it into which a pull puts its one archive.
pub const PULLED: &str = "pulled";

/// A chart in a repository or a registry.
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

    /// Identifies the chart in a bundle.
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
        if is_oci && registry.plain_http {
            flags.push("--plain-http".into());
        }
        let mut entry = json!({"name": "source", "url": self.repository});
        let key = registry.key.as_ref().map(|key| key.expose().to_owned());
        for (name, pem) in [("ca", registry.ca.clone()), ("cert", registry.certificate.clone()), ("key", key)] {
            let Some(pem) = pem else { continue };
            pull.files.insert(name, pem);
            flags.push(format!("--{name}-file={name}"));
            entry[format!("{name}File")] = name.into();
        }
        if let (Some(user), Some(password)) = (&registry.username, &registry.password) {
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

/// The error in Helm's output, without its warnings and its prefixes.
pub fn complaint(output: &str) -> String {
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let find = |start| lines.iter().position(|line| line.starts_with(start));
    let range = match find("...Unable to get") {
        // `repo update` gives the cause in the line after this, and only the URL in its error.
        Some(at) => at + 1..at + 2,
        None => find("Error: ").unwrap_or(0)..lines.len(),
    };
    let mut message = lines.get(range).unwrap_or_default().join(" ");
    for prefix in ["Error: ", "INSTALLATION FAILED: ", "UPGRADE FAILED: "] {
        message = message.replace(prefix, "");
    }
    message
}

/// The API server quotes the whole of a Secret that it refuses.
pub fn without_secrets(message: &str) -> &str {
    match message.split_once("Invalid value:") {
        Some((safe, _)) if message.contains("Secret") => safe,
        _ => message,
    }
}

/// The objects of the `crds` directories, from what `helm template --include-crds` prints. It leaves disabled subcharts
/// out.
pub fn crds_in(rendered: &str) -> Result<Vec<Value>, String> {
    let files = rendered.split("---\n# Source: ").skip(1).filter_map(|file| file.split_once('\n'));
    let definitions = files.filter(|(path, _)| path.contains("/crds/") && !path.contains("/templates/"));
    Ok(definitions.map(|(_, text)| manifest::objects(text)).collect::<Result<Vec<_>, _>>()?.concat())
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
        let of = |secret| {
            let metadata = Metadata::of(secret);
            let number = metadata.label("version")?.parse().ok()?;
            Some(Self { number, status: metadata.label("status")?.into(), secret: metadata.name })
        };
        secrets.iter().filter_map(of).max_by_key(|revision| revision.number)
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

#[derive(Default, Deserialize)]
struct Secret {
    data: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct Release {
    manifest: String,
    config: Map<String, Value>,
}

/// The whole of it, so that it can be written back.
fn release_in(secret: &Value) -> Result<Value, String> {
    const NO_RELEASE: &str = "its Secret holds no release";
    let Secret { data } = read(secret);
    let decoded = data.get("release").and_then(|text| BASE64_STANDARD.decode(text).ok());
    let packed = Packed::from(decoded.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or(NO_RELEASE)?);
    let release: Value = serde_json::from_slice(&packed.unpacked()?).map_err(|error| error.to_string())?;
    if release.is_object() { Ok(release) } else { Err(NO_RELEASE.into()) }
}

/// The objects of a revision, without its hooks and the chart's `crds` directory.
pub fn objects_in(secret: &Value) -> Result<Vec<Value>, String> {
    manifest::objects(&read::<Release>(&release_in(secret)?).manifest)
}

/// The values that the revision was installed with.
pub fn values_in(secret: &Value) -> Result<Map<String, Value>, String> {
    Ok(read::<Release>(&release_in(secret)?).config)
}

/// A merge patch that takes the precious objects out of the stored release, so that `helm uninstall` keeps them. Unlike
/// an upgrade, an uninstall ignores the `keep` annotation on the live objects.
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
    fn only_the_crds_directories_count_as_crds() {
        let file =
            |path, name| format!("---\n# Source: {path}\n{{apiVersion: v1, kind: A, metadata: {{name: {name}}}}}\n");
        let all = [file("a/crds/1", "one"), file("a/charts/b/crds/2", "two"), file("a/templates/crds/3", "three")];
        let found = crds_in(&format!("a warning\n{}", all.concat())).unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|crd| &crd["metadata"]["name"])), ["one", "two"]);
    }

    #[test]
    fn claims_are_hidden_from_an_uninstall() {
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
