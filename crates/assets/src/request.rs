//! What a request asks for, worked out without any I/O.

use std::path::Path;

use evenkeel_api::assets::{Arch, AssetRequest, Source};
use evenkeel_config::{Artifact, Download, Problem, S3Url, Sha256, Version, VersionSpec};
use url::Url;

use crate::releases::{self, ARTIFACTS, PACKAGES_KUBERNETES, UPSTREAM_KUBERNETES};

/// A file to download, and the config fields that name it.
#[derive(Clone, Debug)]
pub(crate) struct Remote<'a> {
    pub name: &'a str,
    pub url: Url,
    pub sha256: Sha256,
    pub url_field: Option<String>,
    pub sha256_field: Option<String>,
    /// The file may not be published yet, so a 404 is retried.
    pub awaited: bool,
}

/// Everything about the request that can be refused before the host is touched.
pub fn check_request(request: &AssetRequest) -> Vec<Problem> {
    check_request_for(request, Arch::HOST)
}

pub fn check_request_for(request: &AssetRequest, arch: Arch) -> Vec<Problem> {
    let mut problems = Vec::new();
    match &request.source {
        Source::Bundle { location, sha256 } => {
            problems.extend(bundle_source(location, *sha256).err().map(|message| Problem::new("", message)))
        }
        Source::Packages if arch != Arch::HOST => problems.push(
            Problem::new("assets.source", format!("`packages` cannot supply {} on this machine", arch.name()))
                .hint("use `upstream`, or a machine of that architecture"),
        ),
        _ => {}
    }
    if matches!(request.source, Source::Upstream | Source::Packages) {
        for extra in request.extras.iter().filter(|extra| extra.url.is_none()) {
            problems.push(Problem::new(extra.field(), "it has no `url`").hint("give one, or use a bundle"));
        }
    }
    if request.source == Source::Upstream {
        problems.extend(request.kubernetes.and_then(|wanted| refuse_unsupported(wanted, arch)));
    }
    for artifact in ARTIFACTS {
        let own = request.binaries.get(&artifact);
        if own.is_none() && request.source != Source::Upstream {
            continue;
        }
        // Whether a URL can be fetched does not depend on the version in it.
        let version = releases::default_version(artifact, UPSTREAM_KUBERNETES);
        if let Err(problem) = locate(artifact, own, version, request.mirror.as_ref(), arch)
            && !problems.contains(&problem)
        {
            problems.push(problem);
        }
    }
    problems
}

fn refuse_unsupported(wanted: VersionSpec, arch: Arch) -> Option<Problem> {
    let oldest = VersionSpec::minor_of(releases::pins(Artifact::Kubelet, arch).first()?.0);
    if wanted.major == oldest.major && wanted.minor >= oldest.minor {
        return None;
    }
    let problem = Problem::new("kubernetes.version", format!("Kubernetes {wanted} is not supported"));
    Some(problem.hint(format!("choose {oldest} or a later minor version")))
}

/// `None` for whatever a bundle holds.
pub(crate) fn kubernetes_version(request: &AssetRequest) -> Option<VersionSpec> {
    request.kubernetes.or(match request.source {
        Source::Upstream => Some(UPSTREAM_KUBERNETES.into()),
        Source::Packages => Some(PACKAGES_KUBERNETES.into()),
        Source::Bundle { .. } | Source::Cluster => None,
    })
}

/// A mirror can lag behind, and asking for the newest patch must never take a cluster back.
pub(crate) fn no_older_than_running(request: &AssetRequest, wanted: VersionSpec, newest: Version) -> Version {
    let running = request.kubernetes.and_then(VersionSpec::exact).filter(|version| wanted.matches(*version));
    running.map_or(newest, |running| running.max(newest))
}

/// The version of an artifact to download. `present` is the one that the cluster has.
pub(crate) fn version_of(
    artifact: Artifact,
    own: Option<&Download>,
    present: Option<Version>,
    kubernetes: Version,
    arch: Arch,
) -> VersionSpec {
    let own = own.cloned().unwrap_or_default();
    let follows_kubernetes = releases::is_kubernetes(artifact).then_some(kubernetes);
    if let Some(named) = own.version {
        let matching = follows_kubernetes.into_iter().chain(present).find(|version| named.matches(*version));
        return matching.map_or(named, VersionSpec::from);
    }
    // A digest alone means the release that it is of, also after evenkeel's default has moved on.
    let by_digest = releases::pins(artifact, arch).into_iter().find(|(_, sha256)| own.sha256 == Some(*sha256));
    let version = by_digest.map(|(version, _)| version).or(follows_kubernetes).or(present);
    version.unwrap_or(releases::default_version(artifact, kubernetes)).into()
}

pub(crate) fn field(artifact: Artifact) -> String {
    format!("assets.programs.{}", releases::name(artifact))
}

/// Where to download an artifact, and the config field that says so: its `own` URL, or else upstream's release.
pub(crate) fn locate(
    artifact: Artifact,
    own: Option<&Download>,
    version: Version,
    mirror: Option<&Url>,
    arch: Arch,
) -> Result<(Url, Option<String>), Problem> {
    let own = own.cloned().unwrap_or_default();
    let key = |key: &str| format!("{}.{key}", field(artifact));
    if own.url.is_some() && own.sha256.is_none() {
        return Err(Problem::new(key("sha256"), "a download from its own URL needs a digest")
            .hint("`sha256sum FILE` prints it"));
    }
    let (url, url_field) = match own.url {
        Some(url) => (Some(url), Some(key("url"))),
        None => (
            releases::url(&releases::location(artifact, version, arch), mirror),
            mirror.map(|_| "assets.mirror".to_owned()),
        ),
    };
    match url.filter(|url| is_http(url) || (url.scheme() == "file" && url.to_file_path().is_ok())) {
        Some(url) => Ok((url, url_field)),
        None => Err(Problem::new(url_field.unwrap_or_default(), "this kind of URL cannot be fetched")
            .hint("start it with https://, http:// or file:///")),
    }
}

pub(crate) fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// The object that an s3:// URL names, with its escapes undone.
pub(crate) fn s3_url(url: &Url) -> Option<Result<S3Url, &'static str>> {
    let parse = || percent_encoding::percent_decode_str(url.as_str()).decode_utf8_lossy().parse();
    (url.scheme() == "s3").then(parse)
}

/// Reads `--bundle`: a path, or a URL whose digest is `sha256` or follows it as `#sha256=HEX`.
pub fn bundle_source(text: &str, sha256: Option<Sha256>) -> Result<Source, String> {
    if text.starts_with('/') || !text.contains("://") {
        return bundle_file(Path::new(text), sha256);
    }
    let mut url = Url::parse(text).map_err(|error| format!("the bundle's URL is not valid: {error}"))?;
    let in_url = match url.fragment().map(|fragment| fragment.strip_prefix("sha256=")) {
        None => None,
        Some(Some(digits)) => Some(digits.parse::<Sha256>()?),
        Some(None) => return Err("only `#sha256=HEX` may follow the bundle's URL".into()),
    };
    if let (Some(in_url), Some(given)) = (in_url, sha256)
        && in_url != given
    {
        return Err("the bundle's URL and --bundle-sha256 give different digests".into());
    }
    url.set_fragment(None);
    let in_s3 = s3_url(&url).transpose()?;
    match (url.to_file_path(), in_url.or(sha256)) {
        (Ok(path), sha256) if url.scheme() == "file" => bundle_file(&path, sha256),
        _ if in_s3.as_ref().is_some_and(S3Url::is_directory) => Err("the bundle's URL names no object".into()),
        _ if !is_http(&url) && in_s3.is_none() => {
            Err("a bundle's URL starts with https://, http://, s3:// or file:///".into())
        }
        (_, None) => Err("a bundle's URL needs a digest: add `#sha256=HEX` or --bundle-sha256 HEX".into()),
        (_, sha256) => Ok(Source::Bundle { location: url.into(), sha256 }),
    }
}

fn bundle_file(path: &Path, sha256: Option<Sha256>) -> Result<Source, String> {
    let path = std::path::absolute(path).map_err(|error| format!("the bundle's path is not valid: {error}"))?;
    let location = path.to_str().ok_or("the bundle's path is not valid UTF-8; move the file")?;
    Ok(Source::Bundle { location: location.into(), sha256 })
}

/// The source in words, fit for a log.
pub fn describe_source(source: &Source) -> String {
    match source {
        Source::Upstream => "upstream".into(),
        Source::Packages => "packages".into(),
        Source::Cluster => "the cluster".into(),
        Source::Bundle { location, .. } => {
            format!("the bundle {}", Url::parse(location).map_or_else(|_| location.clone(), |url| shown(&url)))
        }
    }
}

/// The URL without its user, password and query, any of which can be a credential.
pub(crate) fn shown(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path())
}
