//! From a minor version to the newest patch that a source has.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use evenkeel_api::assets::{Arch, AssetRequest, Source};
use evenkeel_config::{Artifact, Problem, Version, VersionSpec};

use crate::{
    bundle,
    error::{Error, Result},
    job::{Event, Job, Observer, Pace},
    packages,
    published::Upstream,
    releases, request,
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
    Ok(request::no_older_than_running(request, wanted, newest))
}

/// A version that upstream or the mirror says it lacks, so that a typo is refused before the host is touched. A server
/// that does not answer at once is left to the fetch, which waits for it.
pub fn check_releases(store: &Store, request: &AssetRequest) -> Option<Problem> {
    if matches!(request.source, Source::Bundle { .. }) || store.resolved(request).is_some() {
        return None;
    }
    let mut named = Vec::new();
    if request.source == Source::Upstream && !request.binaries.contains_key(&Artifact::Kubelet) {
        named.extend(request.kubernetes.map(|wanted| (Artifact::Kubelet, wanted, "kubernetes.version".to_owned())));
    }
    for (artifact, own) in request.binaries.iter().filter(|(_, own)| own.sha256.is_none()) {
        named.extend(own.version.map(|wanted| (*artifact, wanted, format!("{}.version", request::field(*artifact)))));
    }
    let observer = NoRetries::default();
    let job = Job::new(&observer, Pace { stall: Duration::from_secs(1), ..Pace::default() });
    let upstream = Upstream { job: &job, mirror: request.mirror.as_ref(), arch: Arch::HOST };
    named.into_iter().find_map(|(artifact, wanted, path)| {
        let is_kept = request.kept.get(&artifact).is_some_and(|kept| wanted.matches(kept.version));
        if is_kept || releases::newest_pin(artifact, wanted, Arch::HOST).is_some() {
            return None;
        }
        let found = upstream.newest(artifact, wanted).and_then(|version| upstream.checksum(artifact, version));
        let error = found.err().filter(Error::is_no_such_release)?;
        Some(Problem { hint: error.hint(), ..Problem::new(path, error.to_string()) })
    })
}

/// Cancels its job at the first failure.
#[derive(Default)]
struct NoRetries(AtomicBool);

impl Observer for NoRetries {
    fn event(&self, event: Event) {
        self.0.fetch_or(matches!(event, Event::Retrying { .. }), Ordering::Relaxed);
    }

    fn cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
