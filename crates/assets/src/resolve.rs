//! From a minor version to the newest patch that a source has.

use evenkeel_api::assets::{Arch, AssetRequest, Source};
use evenkeel_config::{Artifact, Version, VersionSpec};

use crate::{
    bundle,
    error::{Error, Result},
    job::{Job, Observer, Pace},
    packages,
    published::Upstream,
    request,
    store::{Intake, Store},
};

/// The release itself, or the newest patch of a minor version that the request's source has now.
pub fn resolve_kubernetes(
    store: &Store,
    request: &AssetRequest,
    wanted: VersionSpec,
    observer: &dyn Observer,
) -> Result<Version, Error> {
    if let Some(version) = wanted.exact() {
        return Ok(version);
    }
    let job = Job::new(observer, Pace::default());
    job.retry("assets", || kubernetes(&job, &store.intake(&job)?, request, wanted, Arch::HOST))
}

/// As [`resolve_kubernetes`], for any project, from upstream or the request's mirror.
pub fn resolve_release(
    request: &AssetRequest,
    artifact: Artifact,
    wanted: VersionSpec,
    observer: &dyn Observer,
) -> Result<Version, Error> {
    let job = Job::new(observer, Pace::default());
    let upstream = Upstream { job: &job, mirror: request.mirror.as_ref(), arch: Arch::HOST };
    Ok(request::no_older_than_kept(request, artifact, wanted, upstream.newest(artifact, wanted)?))
}

pub(crate) fn kubernetes(
    job: &Job,
    intake: &Intake,
    request: &AssetRequest,
    wanted: VersionSpec,
    arch: Arch,
) -> Result<Version> {
    if let Some(version) = wanted.exact() {
        return Ok(version);
    }
    let artifact = Artifact::KubeApiserver;
    let newest = match &request.source {
        Source::Bundle { location, sha256 } => {
            return Ok(bundle::unpack(job, intake, location, *sha256, arch, Some(wanted))?.kubernetes);
        }
        Source::Upstream => Upstream { job, mirror: request.mirror.as_ref(), arch }.newest(artifact, wanted),
        Source::Packages => packages::newest(job, intake, artifact, wanted),
        Source::Cluster => Err(Error::permanent("the cluster no longer knows where its binaries are from")
            .with_hint("name a source with `--source` or `--bundle`")),
    };
    let newest = newest.map_err(|error| error.at(Some("kubernetes.version".into())))?;
    Ok(request::no_older_than_kept(request, artifact, wanted, newest))
}
