//! The `hosts.toml` of each registry in the config. containerd reads these at every pull, so a change needs no restart.
//!
//! containerd takes a registry's settings from one directory alone. So ours also hold what the host's `certs.d` has for
//! that registry, and `certs.d` itself serves all the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    path::Path,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_config::{Registry, Version};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use toml::Spanned;
use url::Url;

use super::{
    super::Rendered,
    Inputs,
    format::{Format, parse, put},
};
use crate::host::{
    containerd::{HostDirectory, REGISTRY_HOSTS},
    directories,
};

/// From this release on, containerd sends a host's headers to its token server too.
const LOGS_IN_BY_HEADER: Version = Version::new(2, 1, 0);
const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_SERVER: &str = "registry-1.docker.io";

/// Whatever `config_path` names, the registries of the config must be found.
pub fn put_ours_first(inputs: &Inputs, format: Format, config: &mut Value) {
    let pointer = format.images("registry/config_path");
    let ours = directories::registries(inputs.layout).display().to_string();
    // An operator who uses containerd's older `mirrors` must leave it empty.
    let Some(given) = config.pointer(&pointer).and_then(Value::as_str).filter(|path| !path.is_empty()) else { return };
    if !given.split(':').any(|directory| directory == ours) {
        let both = format!("{ours}:{given}");
        put(config, &pointer, both);
    }
}

/// `registry.configs`, for the releases that have no other way to log in at a token server.
pub fn logins_in_config(inputs: &Inputs, release: Version) -> Option<Map<String, Value>> {
    let login = |(host, registry): (&String, &Registry)| {
        let auth = json!({"username": registry.username.as_ref()?, "password": registry.password.as_ref()?});
        Some((served_by(host).to_owned(), json!({"auth": auth})))
    };
    (release < LOGS_IN_BY_HEADER).then(|| inputs.config.cluster.registries.iter().filter_map(login).collect())
}

fn served_by(host: &str) -> &str {
    if host == DOCKER_HUB { DOCKER_HUB_SERVER } else { host }
}

pub fn render(inputs: &Inputs, release: Version, out: &mut Rendered) {
    let mut registries = inputs.config.cluster.registries.clone();
    // A login under the name of Docker Hub's server is meant for its images.
    if registries.contains_key(DOCKER_HUB_SERVER) {
        registries.entry(DOCKER_HUB.into()).or_default();
    }
    let mut warnings = BTreeSet::new();
    for (host, registry) in &registries {
        let directory = directories::registries(inputs.layout).join(host);
        let key = registry.key.as_ref().map(|key| key.expose().to_owned());
        for (name, content) in
            [("ca.crt", registry.ca.clone()), ("client.crt", registry.certificate.clone()), ("client.key", key)]
        {
            if let Some(content) = content {
                out.private_file(directory.join(name), content);
            }
        }
        let theirs = Hosts::in_certs_d(inputs, host).unwrap_or_else(|warning| {
            warnings.insert(warning);
            Hosts::default()
        });
        out.private_file(directory.join("hosts.toml"), hosts_toml(inputs, release, host, registry, theirs));
    }
    out.warnings.extend(warnings);
}

/// Written by hand because containerd tries the mirrors in the order of the tables.
fn hosts_toml(inputs: &Inputs, release: Version, host: &str, registry: &Registry, mut theirs: Hosts) -> String {
    // certs.d may be another program's, so it cannot make a login travel less safely than the config says.
    let exposes_login = |url: &str| {
        let needs_tls = |(_, entry): (_, &Registry)| entry.password.is_some() && !entry.plain_http;
        url.starts_with("http://") && entries_for(inputs, url).any(needs_tls)
    };
    theirs.mirrors.retain(|(url, _)| !exposes_login(url));
    if theirs.server_url.as_deref().is_some_and(|url| registry.plain_http || exposes_login(url)) {
        theirs.forget_server();
    }

    let pull_only = || Some(vec!["pull".to_owned(), "resolve".to_owned()]);
    let login = |url: &str| if release >= LOGS_IN_BY_HEADER { authorization(inputs, url) } else { None };
    let own_server = format!("{}://{}", if registry.plain_http { "http" } else { "https" }, served_by(host));
    let server_url = theirs.server_url.unwrap_or(own_server);
    let mut server = theirs.server;
    server.add_tls(inputs, &server_url);

    let mut mirrors = theirs.mirrors;
    for mirror in &registry.mirrors {
        // A path that begins the API itself must not get another /v2.
        let override_path = mirror.path().starts_with("/v2/").then_some(true);
        let endpoint = Endpoint { capabilities: pull_only(), override_path, ..Endpoint::default() };
        mirrors.push((mirror.as_str().trim_end_matches('/').into(), endpoint));
    }
    // The server is asked with our login first and then without it, so that a pod's own pull secret still counts where
    // our login has no access.
    if login(&server_url).is_some() {
        mirrors.push((server_url.clone(), Endpoint { capabilities: pull_only(), ..server.clone() }));
    }

    let mut text = format!("server = {}\n{}", toml::Value::from(server_url), server.lines());
    // containerd 1 cannot read an IPv6 address's brackets in a table's header, and 2 sees only tables that have one.
    let has_headers = release.major >= 2 || mirrors.iter().all(|(url, _)| !url.contains('['));
    let mut written = BTreeSet::new();
    for (url, mut endpoint) in mirrors {
        if !written.insert(url.clone()) {
            continue;
        }
        endpoint.add_tls(inputs, &url);
        if let Some(login) = login(&url) {
            let header = endpoint.header.get_or_insert_default();
            header.retain(|name, _| !name.eq_ignore_ascii_case("authorization"));
            header.insert("Authorization".into(), login.into());
        }
        let table = format!("host.{}", toml::Value::from(url));
        if has_headers {
            let _ = write!(text, "\n[{table}]\n{}", endpoint.lines());
        } else {
            // Without a key there would be no table. These are the default.
            endpoint.capabilities.get_or_insert_with(|| ["pull", "resolve", "push"].map(String::from).into());
            text.push('\n');
            for line in endpoint.lines().lines() {
                let _ = writeln!(text, "{table}.{line}");
            }
        }
    }
    // containerd 1.6 refuses a file that has no such table.
    if written.is_empty() {
        text += "\n[host]\n";
    }
    text
}

/// The config's entries for the host that this URL leads to, with their names.
fn entries_for<'a>(inputs: &'a Inputs, url: &str) -> impl Iterator<Item = (&'a String, &'a Registry)> {
    let url = if url.contains("://") { Url::parse(url) } else { Url::parse(&format!("https://{url}")) }.ok();
    let names = url.iter().flat_map(|url| {
        let host = url.host_str().unwrap_or_default();
        let with_port = url.port_or_known_default().map(|port| format!("{host}:{port}"));
        with_port.into_iter().chain(url.port().is_none().then(|| host.to_owned()))
    });
    let names = Vec::from_iter(names);
    let is_named = move |host: &str| names.iter().any(|name| name.eq_ignore_ascii_case(served_by(host)));
    inputs.config.cluster.registries.iter().filter(move |(host, _)| is_named(host))
}

fn authorization(inputs: &Inputs, url: &str) -> Option<String> {
    entries_for(inputs, url).find_map(|(_, registry)| {
        let login = format!("{}:{}", registry.username.as_ref()?, registry.password.as_ref()?.expose());
        Some(format!("Basic {}", BASE64_STANDARD.encode(login)))
    })
}

/// How containerd talks to a server or a mirror.
#[derive(Clone, Default, Deserialize)]
struct Endpoint {
    capabilities: Option<Vec<String>>,
    ca: Option<toml::Value>,
    client: Option<toml::Value>,
    skip_verify: Option<bool>,
    override_path: Option<bool>,
    dial_timeout: Option<String>,
    header: Option<toml::Table>,
}

impl Endpoint {
    fn add_tls(&mut self, inputs: &Inputs, url: &str) {
        for (host, registry) in entries_for(inputs, url) {
            let file = |name| directories::registries(inputs.layout).join(host).join(name).display().to_string();
            if registry.password.is_some() {
                self.skip_verify = None;
            }
            if registry.ca.is_some() {
                self.ca = Some(file("ca.crt").into());
            }
            if registry.certificate.is_some() {
                self.client = Some(vec![vec![file("client.crt"), file("client.key")]].into());
            }
        }
    }

    /// Its files are named from the directory of the `hosts.toml` that it comes from.
    fn resolve_files(&mut self, directory: &Path) {
        for files in self.ca.iter_mut().chain(&mut self.client) {
            resolve(files, directory);
        }
    }

    fn lines(&self) -> String {
        let Self { capabilities, ca, client, skip_verify, override_path, dial_timeout, header } = self.clone();
        let keys = [
            ("capabilities", capabilities.map(toml::Value::from)),
            ("override_path", override_path.map(toml::Value::from)),
            ("ca", ca),
            ("client", client),
            ("skip_verify", skip_verify.map(toml::Value::from)),
            ("dial_timeout", dial_timeout.map(toml::Value::from)),
            ("header", header.map(toml::Value::Table)),
        ];
        keys.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?))).collect()
    }
}

fn resolve(files: &mut toml::Value, directory: &Path) {
    match files {
        toml::Value::String(file) if !file.is_empty() => *file = directory.join(&*file).display().to_string(),
        toml::Value::Array(files) => files.iter_mut().for_each(|file| resolve(file, directory)),
        _ => {}
    }
}

/// What a directory in `certs.d` says.
#[derive(Default)]
struct Hosts {
    server_url: Option<String>,
    server: Endpoint,
    mirrors: Vec<(String, Endpoint)>,
}

impl Hosts {
    /// From the directory that containerd would choose there. The error is a warning.
    fn in_certs_d(inputs: &Inputs, host: &str) -> Result<Self, String> {
        let without_colon = host.rsplit_once(':').map(|(name, port)| format!("{name}_{port}_"));
        let mut names = without_colon.as_deref().into_iter().chain([host, "_default"]);
        let Some((name, found)) = names.find_map(|name| inputs.platform.containerd.registries.get_key_value(name))
        else {
            return Ok(Self::default());
        };
        let directory = Path::new(REGISTRY_HOSTS).join(name);
        let mut hosts = match &found.hosts {
            None => Self::of_certificates(found),
            Some(text) => text.clone().and_then(|text| Self::parse(&text)).map_err(|why| {
                format!("{} is left out: {why}; correct or remove it", directory.join("hosts.toml").display())
            })?,
        };
        // It is for the registries that have no settings of their own.
        if name == "_default" && hosts.server_url.is_some() {
            hosts.forget_server();
        }
        hosts.server.resolve_files(&directory);
        for (_, mirror) in &mut hosts.mirrors {
            mirror.resolve_files(&directory);
        }
        Ok(hosts)
    }

    /// With its settings, which may hold that server's own login.
    fn forget_server(&mut self) {
        self.server_url = None;
        self.server = Endpoint::default();
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct File {
            server: Option<String>,
            #[serde(default)]
            host: BTreeMap<Spanned<String>, Endpoint>,
        }
        let file: File = parse(text)?;
        let mut mirrors = Vec::from_iter(file.host);
        mirrors.sort_by_key(|(url, _)| url.span().start);
        Ok(Self {
            server_url: file.server.filter(|url| !url.is_empty()),
            server: parse(text)?,
            mirrors: mirrors.into_iter().map(|(url, endpoint)| (url.into_inner(), endpoint)).collect(),
        })
    }

    /// Docker's layout: `NAME.crt` is a CA, and `NAME.cert` with `NAME.key` a client certificate.
    fn of_certificates(directory: &HostDirectory) -> Self {
        let cas = Vec::from_iter(directory.files.iter().filter(|name| name.ends_with(".crt")).cloned());
        let pair = |name: &String| {
            let key = format!("{}.key", name.strip_suffix(".cert")?);
            Some(vec![name.clone(), if directory.files.contains(&key) { key } else { String::new() }])
        };
        let clients = Vec::from_iter(directory.files.iter().filter_map(pair));
        let server = Endpoint {
            ca: (!cas.is_empty()).then(|| cas.into()),
            client: (!clients.is_empty()).then(|| clients.into()),
            ..Endpoint::default()
        };
        Self { server, ..Self::default() }
    }
}
