//! Helm's arguments and output, and the releases that it stores.
//!
//! Helm keeps each revision of a release in a Secret, as JSON in gzip in base64, with its number and status as labels.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use evenkeel_api::assets::CHART_FILE;
use evenkeel_config::{Addon, Packed, Registry, Sha256, Version, manifest};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use url::Url;

use super::objects::ObjectRef;
use crate::kubernetes::{json_view::read, views::Metadata};

/// The values file, in the directory in which Helm runs.
pub const VALUES: &str = "values.json";
/// The directory beside it into which a pull puts its one archive.
pub const PULLED: &str = "pulled";
/// `repo update` gives the cause in the line after this, and only the URL in its error.
const UPDATE_FAILED: &str = "...Unable to get";

/// The commands for one release. They find its chart in [`CHART_FILE`] and its values in [`VALUES`].
pub struct Commands<'a> {
    pub helm_version: Version,
    pub kubeconfig: PathBuf,
    pub name: &'a str,
    pub namespace: &'a str,
    /// For each hook.
    pub timeout: Duration,
}

impl Commands<'_> {
    /// Prints the CRDs, and asks nothing of the cluster. See [`super::crds`].
    pub fn list_crds(&self, kubernetes: Version) -> Vec<String> {
        let chart = format!("./{CHART_FILE}");
        let version = format!("--kube-version={kubernetes}");
        self.command(&["template", self.name, &chart, "--values", VALUES, "--include-crds", &version])
    }

    pub fn install(&self, is_built_in: bool) -> Vec<String> {
        let chart = format!("./{CHART_FILE}");
        let mut words = vec!["upgrade", "--install", self.name, &chart, "--values", VALUES, "--reset-values"];
        // The CRDs are there already. Helm 4 would not wait for them to be established.
        words.extend(["--history-max=10", "--skip-crds"]);
        if is_built_in {
            // Our own charts need no validation, which spares a starting API server from building its OpenAPI schema.
            words.extend(["--disable-openapi-validation", "--take-ownership"]);
        } else {
            words.push("--create-namespace");
        }
        words.extend(self.client_side_apply());
        self.command(&words)
    }

    pub fn roll_back(&self, revision: u64) -> Vec<String> {
        let revision = revision.to_string();
        let mut words = vec!["rollback", self.name, &revision, "--history-max=0"];
        words.extend(self.client_side_apply());
        self.command(&words)
    }

    pub fn uninstall(&self) -> Vec<String> {
        self.command(&["uninstall", self.name, "--ignore-not-found"])
    }

    /// A release must behave the same under either Helm. With Helm 4's server-side apply, a field that someone has
    /// edited would fail the upgrade and its rollback. Forcing would not help hooks, or objects that only a create
    /// accepts, such as a container with a repeated port.
    fn client_side_apply(&self) -> Option<&'static str> {
        (self.helm_version.major >= 4).then_some("--server-side=false")
    }

    fn command(&self, words: &[&str]) -> Vec<String> {
        let shared = [
            format!("--kubeconfig={}", self.kubeconfig.display()),
            format!("--namespace={}", self.namespace),
            format!("--timeout={}s", self.timeout.as_secs()),
        ];
        words.iter().map(ToString::to_string).chain(shared).collect()
    }
}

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

    /// It is the same for Helm 3 and 4, because a bundle may be made with whichever the machine has.
    pub fn pull(&self, registries: &BTreeMap<String, Registry>) -> Pull {
        let url = self.repository.clone().or_else(|| self.chart.parse().ok());
        let host = url.as_ref().map_or("", |url| &url[url::Position::BeforeHost..url::Position::AfterPort]);
        let is_oci = url.as_ref().is_some_and(|url| url.scheme() == "oci");
        let registry = registries.get(host).cloned().unwrap_or_default();
        let mut pull = Pull { files: BTreeMap::new(), commands: Vec::new() };
        let mut flags = vec![format!("--destination={PULLED}")];
        flags.extend(self.version.iter().map(|version| format!("--version={version}")));
        let is_plain_http = is_oci && registry.plain_http;
        if is_plain_http {
            flags.push("--plain-http".into());
        }
        let mut entry = json!({"name": "source", "url": self.repository});
        let key = registry.key.as_ref().map(|key| key.expose().to_owned());
        for (name, pem) in [("ca", registry.ca.clone()), ("cert", registry.certificate.clone()), ("key", key)] {
            // Any of these would make Helm ignore `--plain-http`.
            let Some(pem) = pem.filter(|_| !is_plain_http) else { continue };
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
                pull.commands.push(["repo", "update", "source", config].map(String::from).into());
                flags.push(config.into());
                format!("source/{}", self.chart)
            }
            None => self.chart.clone(),
        };
        pull.commands.push(["pull".into(), reference].into_iter().chain(flags).collect());
        pull
    }
}

/// Whether `repo update` has failed. Helm 3 exits 0 all the same, and Helm 4 refuses the flag that changes that.
pub fn has_failed_to_update(output: &str) -> bool {
    output.lines().any(|line| line.starts_with(UPDATE_FAILED))
}

/// The error in Helm's output, without its warnings and its prefixes.
pub fn complaint(output: &str) -> String {
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let find = |start| lines.iter().position(|line| line.starts_with(start));
    let range = match find(UPDATE_FAILED) {
        Some(at) => at + 1..at + 2,
        None => find("Error: ").unwrap_or(0)..lines.len(),
    };
    let mut message = lines.get(range).unwrap_or_default().join(" ");
    for noise in
        ["Error: ", "INSTALLATION FAILED: ", "UPGRADE FAILED: ", " Use --debug flag to render out invalid YAML"]
    {
        message = message.replace(noise, "");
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

/// A merge patch that takes the protected objects out of the stored release, so that `helm uninstall` keeps them. Unlike
/// an upgrade, an uninstall ignores the `keep` annotation on the live objects.
pub fn forget_protected(secret: &Value) -> Result<Value, String> {
    let mut release = release_in(secret)?;
    let others = objects_in(secret)?.into_iter().filter(|object| ObjectRef::of(object, "").protected_kind().is_none());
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
    fn the_cause_is_found_in_the_output_of_either_helm() {
        let update =
            "Hang tight\n...Unable to get an update from the \"source\" chart repository (http://a):\n\trefused\n";
        for end in ["Update Complete.\n", "Error: failed to update the following repositories: [http://a]\n"] {
            let output = format!("{update}{end}");
            assert_eq!((has_failed_to_update(&output), complaint(&output)), (true, "refused".into()));
        }
        assert!(!has_failed_to_update("...Successfully got an update from the \"source\" chart repository\n"));
        let upgrade =
            "level=WARN msg=\"upgrade failed\" name=a error=\"b\"\nError: UPGRADE FAILED: a.yaml:1:10\n  nil\n";
        assert_eq!(complaint(upgrade), "a.yaml:1:10 nil");
    }

    #[test]
    fn claims_are_hidden_from_an_uninstall() {
        let kinds = ["ConfigMap", "PersistentVolumeClaim"];
        let text =
            kinds.map(|kind| format!("---\n# Source\napiVersion: v1\nkind: {kind}\nmetadata: {{name: a}}\n")).concat();
        let packed = Packed::of(json!({"name": "app", "manifest": text}).to_string().as_bytes()).unwrap();
        let secret = json!({"data": {"release": BASE64_STANDARD.encode(packed.as_str())}});
        let patch = forget_protected(&secret).unwrap();
        assert_eq!(objects_in(&patch).unwrap(), objects_in(&secret).unwrap()[..1]);
        assert_eq!(release_in(&patch).unwrap()["name"], "app");
    }
}
