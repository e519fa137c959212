//! What the projects publish beside their releases: checksums, and which patch is the newest.

use evenkeel_api::assets::Arch;
use evenkeel_config::{Artifact, Sha256, Version, VersionSpec};
use url::Url;

use crate::{
    error::{Error, Result},
    http::{cause, refusal},
    job::Job,
    releases,
    request::shown,
};

/// The longest of these files lists a few dozen digests.
const LARGEST_FILE: usize = 256 << 10;
/// Projects skip a patch number now and then, and a mirror may lack a few releases.
const PATCHES_TO_TRY: u32 = 10;
/// Ends the search on a server that has a checksum for whatever it is asked.
const HIGHEST_PATCH: u32 = 200;

/// The upstream hosts, or their mirror.
pub(crate) struct Upstream<'a> {
    pub job: &'a Job<'a>,
    pub mirror: Option<&'a Url>,
    pub arch: Arch,
}

impl Upstream<'_> {
    pub fn checksum(&self, artifact: Artifact, version: Version) -> Result<Sha256> {
        let url = self.url(&releases::checksum_location(artifact, version, self.arch))?;
        let name = releases::name(artifact);
        let text = self.read(&url).map_err(|error| {
            if !error.is_not_found() {
                return error;
            }
            let hint = match self.mirror {
                Some(_) => {
                    format!("check the version; put that file on the mirror, or give assets.programs.{name}.sha256")
                }
                None => "check that the project has a release of this version".into(),
            };
            Error::no_such_release(format!("{name} {version} has no published checksum: {error}")).with_hint(hint)
        })?;
        let download = releases::location(artifact, version, self.arch);
        let file = base_name(&download);
        digest_of(file, &text).ok_or_else(|| {
            Error::permanent(format!("{} holds no SHA-256 digest of {file}", shown(&url)))
                .with_hint(format!("check that file, or give assets.programs.{name}.sha256"))
        })
    }

    /// The release itself, or the newest patch of a minor version.
    pub fn newest(&self, artifact: Artifact, wanted: VersionSpec) -> Result<Version> {
        if let Some(version) = wanted.exact() {
            return Ok(version);
        }
        let is_kubernetes = releases::is_kubernetes(artifact);
        let project = if is_kubernetes { "Kubernetes" } else { releases::name(artifact) };
        self.job.working(format!("looking for the newest release of {project} {wanted}"));
        let pinned = releases::newest_pin(artifact, wanted, self.arch);
        if is_kubernetes {
            return self.stable_kubernetes(wanted, pinned);
        }
        self.newest_with_checksum(artifact, wanted, pinned)?.ok_or_else(|| {
            Error::no_such_release(format!("no release of {project} {wanted} was found"))
                .with_hint("check the version, or write all three of its numbers")
        })
    }

    fn stable_kubernetes(&self, wanted: VersionSpec, pinned: Option<Version>) -> Result<Version> {
        let url = self.url(&releases::stable_location(wanted))?;
        let hint = "check the version, or write all three of its numbers";
        let text = match (self.read(&url), pinned) {
            (Ok(text), _) => text,
            // A mirror may hold nothing but the pinned downloads.
            (Err(error), Some(pinned)) if error.is_not_found() && self.mirror.is_some() => {
                self.job.working(format!("{error}; taking {pinned}, the newest that this evenkeel knows"));
                return Ok(pinned);
            }
            (Err(error), _) if error.is_not_found() => {
                let message = format!("no release of Kubernetes {wanted} was found: {error}");
                return Err(Error::no_such_release(message).with_hint(hint));
            }
            (Err(error), _) => return Err(error),
        };
        match text.trim().parse() {
            Ok(version) if wanted.matches(version) => Ok(version),
            _ => {
                Err(Error::permanent(format!("{} names no release of Kubernetes {wanted}", shown(&url)))
                    .with_hint(hint))
            }
        }
    }

    /// The other projects name their newest patch in no file that a mirror could copy, so each next one is tried.
    fn newest_with_checksum(
        &self,
        artifact: Artifact,
        wanted: VersionSpec,
        pinned: Option<Version>,
    ) -> Result<Option<Version>> {
        let mut newest = pinned;
        let mut misses = 0;
        for patch in pinned.map_or(0, |pinned| pinned.patch + 1)..=HIGHEST_PATCH {
            let version = Version { patch, ..wanted.lowest() };
            match self.checksum(artifact, version) {
                Ok(_) => {
                    newest = Some(version);
                    misses = 0;
                }
                Err(error) if !error.is_no_such_release() => return Err(error),
                Err(_) if misses + 1 < PATCHES_TO_TRY => misses += 1,
                // Its status may show that the server refuses everything.
                Err(error) => {
                    self.job.working(format!("the search ends where {error}"));
                    break;
                }
            }
        }
        Ok(newest)
    }

    fn url(&self, location: &str) -> Result<Url> {
        releases::url(location, self.mirror)
            .ok_or_else(|| Error::permanent("this kind of URL cannot be fetched").at(Some("assets.mirror".into())))
    }

    fn read(&self, url: &Url) -> Result<String> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::transient(format!("cannot start a download: {error}")))?;
        let name = base_name(url.path());
        let text = self.job.retry(name, || runtime.block_on(self.job.unless_cancelled(self.get(url)))?);
        // A name lookup cannot be interrupted, and need not be waited for.
        runtime.shutdown_background();
        text
    }

    async fn get(&self, url: &Url) -> Result<String> {
        // Only a mirror that the operator has named with http:// is read without TLS.
        let clients = if url.scheme() == "https" { &self.job.https_clients } else { &self.job.clients };
        let failed = |error: reqwest::Error| {
            if error.is_redirect() {
                Error::permanent(format!("{} redirects in a circle, or away from HTTPS: {}", shown(url), cause(error)))
            } else {
                Error::transient(format!("{} cannot be reached: {}", shown(url), cause(error)))
            }
        };
        let request = clients.get(url)?.get(url.clone()).timeout(self.job.pace.stall * 3);
        let mut response = request.send().await.map_err(failed)?;
        if !response.status().is_success() {
            return Err(refusal(url, response.status()));
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > LARGEST_FILE {
                return Err(Error::permanent(format!("{} is too large for a checksum or a version", shown(url))));
            }
        }
        Ok(evenkeel_config::text::decode_lossy(&bytes).into_owned())
    }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// From a digest alone, or from the lines of `sha256sum`, which may be inside a PGP signature.
fn digest_of(file: &str, text: &str) -> Option<Sha256> {
    if let Ok(alone) = text.trim().parse() {
        return Some(alone);
    }
    text.lines().find_map(|line| {
        let (digest, path) = line.trim().split_once(char::is_whitespace)?;
        if base_name(path.trim_start_matches([' ', '\t', '*'])) == file { digest.parse().ok() } else { None }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_file_s_own_digest_is_taken() {
        let (own, other) = (Sha256([1; 32]), Sha256([2; 32]));
        for (text, found) in [
            (format!("{own}"), true),
            (format!("{own}\r\n"), true),
            (format!("{other}  runc.arm64\n{own}  runc.amd64\n"), true),
            (format!("{own} *./release/runc.amd64"), true),
            (format!("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{own}  runc.amd64\n-----BEGIN PGP"), true),
            (format!("{other}  runc.amd64.asc\n{other}  not-runc.amd64"), false),
            (format!("{own}\n{other}"), false),
            ("0123  runc.amd64".into(), false),
            ("<html>Sign in</html>".into(), false),
            (String::new(), false),
        ] {
            assert_eq!(digest_of("runc.amd64", &text), found.then_some(own), "{text}");
        }
    }
}
