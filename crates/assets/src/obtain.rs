//! From a request to a set of verified files.

use std::collections::BTreeMap;

use evenkeel_api::assets::{Arch, AssetRequest, AssetSet, Binary, Extra, ExtraKind, Release, Source};
use evenkeel_config::{Artifact, Download, Version};

use crate::{
    archive::Collector,
    bundle, download,
    error::{Error, Result},
    extras,
    index::Index,
    job::{Job, Observer, Pace},
    packages::{self, Manager},
    published::Upstream,
    releases::{self, ARTIFACTS, UPSTREAM_KUBERNETES},
    request::{self, Remote, describe_source, shown},
    resolve,
    store::{Files, Intake, Store},
    version,
};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Binaries for another architecture than the host's are not run.
    pub arch: Arch,
    pub pace: Pace,
}

impl Default for Options {
    fn default() -> Self {
        Self { arch: Arch::HOST, pace: Pace::default() }
    }
}

/// Gets every binary of the request into the store, and records the set as the latest.
///
/// Transient errors are retried forever, so an error is a cancellation or something that no retry can fix. With
/// `expected`, only what is missing or damaged is fetched, and the result is exactly that set.
pub fn obtain(
    store: &Store,
    request: &AssetRequest,
    expected: Option<&AssetSet>,
    observer: &dyn Observer,
) -> Result<AssetSet, Error> {
    obtain_with(store, request, expected, observer, Options::default())
}

pub fn obtain_with(
    store: &Store,
    request: &AssetRequest,
    expected: Option<&AssetSet>,
    observer: &dyn Observer,
    Options { arch, pace }: Options,
) -> Result<AssetSet, Error> {
    let job = Job::new(observer, pace);
    let in_place = || match expected {
        Some(expected) => store.is_intact(expected).then(|| expected.clone()),
        None => store.resolved(request).filter(|set| set.arch == arch),
    };
    // Never recorded, because a host that was reset would take the cluster for its last source.
    if request.source == Source::Cluster {
        return in_place().ok_or_else(|| {
            Error::permanent("this node gets its binaries from its cluster, and from no other source")
                .with_hint("its agent fetches what is missing; `evenkeel status` shows how far it is")
        });
    }
    let record = |set: AssetSet| Index::update(store, |index| index.set_latest(request, &set)).map(|()| set);
    job.retry("assets", || {
        if let Some(set) = in_place() {
            return record(set);
        }
        // A repair fetches the versions that it expects, which this release may no longer support.
        if expected.is_none()
            && let Some(problem) = request::check_request_for(request, arch).into_iter().next()
        {
            return Err(problem.into());
        }
        let intake = store.intake(&job)?;
        let fetch = Fetch { job: &job, intake: &intake, request, expected, arch, index: Index::read(store)? };
        let set = record(in_place().map_or_else(|| fetch.set(), Ok)?)?;
        download::discard_all(&intake);
        Ok(set)
    })
}

/// The binaries of one artifact.
#[derive(Default)]
struct Part {
    files: Files,
    /// Where they are from, if that is a release with no pin.
    release: Option<Release>,
}

type Parts = BTreeMap<Artifact, Part>;

struct Fetch<'a> {
    job: &'a Job<'a>,
    intake: &'a Intake<'a>,
    request: &'a AssetRequest,
    expected: Option<&'a AssetSet>,
    arch: Arch,
    index: Index,
}

impl Fetch<'_> {
    fn set(&self) -> Result<AssetSet> {
        let store = self.intake.store;
        let is_lost = |set, artifact| files_of(set, artifact).iter().any(|(name, file)| !store.has_binary(name, file));
        let is_needed = |artifact: &Artifact| self.expected.is_none_or(|set| is_lost(set, *artifact));
        let kubernetes = match (self.expected, request::kubernetes_version(self.request)) {
            (Some(expected), _) => expected.kubernetes,
            (None, Some(wanted)) => resolve::kubernetes(self.job, self.intake, self.request, wanted, self.arch)?,
            (None, None) => self.bundle()?.map_or(UPSTREAM_KUBERNETES, |set| set.kubernetes),
        };

        let mut own = Vec::new();
        for (artifact, download) in &self.request.binaries {
            if is_needed(artifact) && !self.is_in_bundle(*artifact, download)? {
                own.push((*artifact, download));
            }
        }
        let mut parts = Parts::from_iter(self.job.each(&own, |&(artifact, own)| {
            let part = self.download(artifact, Some(own), self.present(artifact, Some(own)), kubernetes);
            Ok((artifact, part.map_err(|error| error.at(Some(request::field(artifact))))?))
        })?);

        // A download of its own may bring only the main binary, such as etcd without etcdctl.
        let is_complete = |artifact: &Artifact| {
            let has_all = |part: &Part| releases::binaries(*artifact).iter().all(|p| part.files.contains_key(p.name()));
            parts.get(artifact).is_some_and(has_all)
        };
        let rest: Vec<_> =
            ARTIFACTS.into_iter().filter(|artifact| is_needed(artifact) && !is_complete(artifact)).collect();
        for (artifact, mut part) in self.source_parts(&rest, kubernetes)? {
            part.files.extend(parts.remove(&artifact).unwrap_or_default().files);
            parts.insert(artifact, part);
        }
        let extras = self.extras()?;
        match self.expected {
            Some(expected) => self.restored(expected),
            None => assemble(self.arch, kubernetes, parts, extras),
        }
    }

    /// Whether an entry of `assets.programs` asks only for a version, and the request's bundle holds that.
    fn is_in_bundle(&self, artifact: Artifact, own: &Download) -> Result<bool> {
        if own.sha256.is_some() || !matches!(self.request.source, Source::Bundle { .. }) {
            return Ok(false);
        }
        // A repair must not need the bundle for binaries that came from elsewhere.
        if let Some(expected) = self.expected {
            let mut unpacked = self.index.bundles.values();
            return Ok(unpacked.any(|bundle| files_of(&bundle.set, artifact) == files_of(expected, artifact)));
        }
        let held = self.bundle()?.and_then(|set| set.release_of(artifact));
        Ok(held.is_some_and(|held| own.version.is_none_or(|wanted| wanted.matches(held.version))))
    }

    /// Those that the request names, and every chart that its bundle has.
    fn extras(&self) -> Result<Vec<Extra>> {
        let is_there = |extra: &&Extra| self.intake.store.has_binary(&extra.name, &extra.asset);
        let is_complete = self.expected.is_some_and(|set| set.extras.iter().all(|extra| is_there(&extra)));
        if is_complete {
            return Ok(Vec::new());
        }
        let bundle = self.bundle()?;
        let mut all =
            self.job.each(&self.request.extras, |wanted| extras::get(self.job, self.intake, wanted, self.arch))?;
        all.extend(bundle.into_iter().flat_map(|set| set.extras).filter(|extra| extra.kind == ExtraKind::Chart));
        Ok(all)
    }

    fn restored(&self, expected: &AssetSet) -> Result<AssetSet> {
        let Some((name, asset)) = expected.files().find(|(name, file)| !self.intake.store.has_binary(name, file))
        else {
            return Ok(expected.clone());
        };
        let source = describe_source(&self.request.source);
        Err(Error::permanent(format!("{name} {} is lost, and {source} now has another build of it", asset.version))
            .with_hint(format!(
                "copy the file with sha256 {} to {}, from another node or a backup",
                asset.sha256,
                self.intake.store.path(asset, name).display()
            )))
    }

    fn bundle(&self) -> Result<Option<AssetSet>> {
        let Source::Bundle { location, sha256 } = &self.request.source else { return Ok(None) };
        bundle::unpack(self.job, self.intake, location, *sha256, self.arch, self.request.kubernetes).map(Some)
    }

    fn source_parts(&self, artifacts: &[Artifact], kubernetes: Version) -> Result<Parts> {
        if artifacts.is_empty() {
            return Ok(Parts::new());
        }
        if let Some(set) = self.bundle()? {
            let part =
                |artifact| Part { files: files_of(&set, artifact), release: set.releases.get(&artifact).copied() };
            return Ok(artifacts.iter().map(|&artifact| (artifact, part(artifact))).collect());
        }
        if self.request.source == Source::Packages {
            let version = |artifact: Artifact| match self.expected {
                _ if releases::is_kubernetes(artifact) => Some(kubernetes),
                Some(expected) => expected.version_of_artifact(artifact),
                None => self.request.kept.get(&artifact).map(|release| release.version),
            };
            let by_manager = self.job.each(&[Manager::Conda, Manager::Apt], |&manager| {
                let managed = artifacts.iter().filter(|artifact| packages::manager(**artifact) == Some(manager));
                self.packages(manager, managed.map(|&artifact| (artifact, version(artifact))))
            })?;
            return Ok(by_manager.into_iter().flatten().collect());
        }
        let parts = self.job.each(artifacts, |&artifact| {
            let part = if artifact == Artifact::Crictl && self.expected.is_none() {
                self.optional_crictl(artifacts.len() > 1, kubernetes)?
            } else {
                self.download(artifact, None, self.present(artifact, None), kubernetes)?
            };
            Ok((artifact, part))
        })?;
        Ok(Parts::from_iter(parts))
    }

    /// crictl comes with a new release of Kubernetes. A cluster works without it, so it is never the only reason to need
    /// upstream, and a mirror may lack it.
    fn optional_crictl(&self, uses_source: bool, kubernetes: Version) -> Result<Part> {
        let kept = self.present(Artifact::Crictl, None);
        let runs_already = self.request.kept.get(&Artifact::Kubelet).is_some_and(|kept| kept.version == kubernetes);
        let default = releases::default_version(Artifact::Crictl, kubernetes);
        if uses_source && !runs_already && kept.is_none_or(|kept| kept.version < default) {
            match self.download(Artifact::Crictl, None, None, kubernetes) {
                Err(error) if error.is_not_found() => {
                    self.job.working(format!("crictl {default} is left out: {error}"))
                }
                part => return part,
            }
        }
        if kept.is_some() { self.download(Artifact::Crictl, None, kept, kubernetes) } else { Ok(Part::default()) }
    }

    /// The release that the cluster has, and keeps unless its config names another.
    fn present(&self, artifact: Artifact, own: Option<&Download>) -> Option<Release> {
        // With no digest it is only what a binary reports, such as a distribution's build that upstream need not have.
        let has_digest = |release: &Release| {
            let given = release.sha256.or(own.and_then(|own| own.sha256));
            given.or_else(|| releases::pin(artifact, release.version, self.arch)).is_some()
        };
        let expected = self.expected.and_then(|set| set.release_of(artifact)).filter(has_digest);
        expected.or_else(|| self.request.kept.get(&artifact).copied().filter(has_digest))
    }

    fn download(
        &self,
        artifact: Artifact,
        own: Option<&Download>,
        present: Option<Release>,
        kubernetes: Version,
    ) -> Result<Part> {
        let mirror = self.request.mirror.as_ref();
        let upstream = Upstream { job: self.job, mirror, arch: self.arch };
        let wanted = request::version_of(artifact, own, present.map(|release| release.version), kubernetes, self.arch);
        let has_own_url = own.is_some_and(|own| own.url.is_some());
        let version = if has_own_url { wanted.lowest() } else { upstream.newest(artifact, wanted)? };
        let (url, url_field) = request::locate(artifact, own, version, mirror, self.arch)?;

        let given = own.and_then(|own| own.sha256);
        let stored = present.filter(|release| release.version == version).and_then(|release| release.sha256);
        let pinned = releases::pin(artifact, version, self.arch);
        let sha256 = match given.or(stored).or(pinned) {
            Some(sha256) => sha256,
            None => upstream.checksum(artifact, version).map_err(|error| {
                let is_cluster_s = own.is_none() && releases::is_kubernetes(artifact);
                error.at(is_cluster_s.then(|| "kubernetes.version".into()))
            })?,
        };
        let sha256_field = given.map(|_| format!("{}.sha256", request::field(artifact))).or(url_field.clone());
        let remote = Remote { name: releases::name(artifact), url, sha256, url_field, sha256_field, awaited: false };
        let is_unpinned = !has_own_url && pinned != Some(sha256);
        let release = is_unpinned.then_some(Release { version, sha256: Some(sha256) });
        Ok(Part { files: self.unpack(artifact, version, remote)?, release })
    }

    fn unpack(&self, artifact: Artifact, version: Version, remote: Remote) -> Result<Files> {
        let key = format!("{} {}", remote.name, remote.sha256);
        if let Some(files) = self.cached(&key) {
            return Ok(files);
        }
        let path = download::fetch(self.job, self.intake, &remote)?;
        self.job.working(format!("unpacking {}", remote.name));
        let files = Collector::new(self.job, self.intake, artifact, version, &shown(&remote.url)).download(&path);
        let files = files.and_then(|files| self.confirm(key, files));
        if !files.as_ref().is_err_and(|error| error.is_transient() || error.is_cancelled()) {
            download::discard(self.intake, &path);
        }
        files.map_err(|error| error.at(remote.url_field))
    }

    fn packages(&self, manager: Manager, wanted: impl Iterator<Item = (Artifact, Option<Version>)>) -> Result<Parts> {
        let key = |&(artifact, version): &(Artifact, Option<Version>)| {
            format!("{} {}", releases::name(artifact), packages::names(artifact, version).join(" "))
        };
        let part = |files| Part { files, release: None };
        let mut parts = Parts::new();
        let mut missing = Vec::new();
        for wanted in wanted {
            let (artifact, version) = wanted;
            match self.cached(&key(&wanted)).or_else(|| self.cached_package(artifact, version?)) {
                Some(files) => drop(parts.insert(artifact, part(files))),
                None => missing.push(wanted),
            }
        }
        if !missing.is_empty() {
            for (wanted, files) in missing.iter().zip(packages::fetch(self.job, self.intake, manager, &missing)?) {
                parts.insert(wanted.0, part(self.confirm(key(wanted), files)?));
            }
        }
        Ok(parts)
    }

    /// That version from an earlier fetch that did not name it. The manager may have another build of it by now.
    fn cached_package(&self, artifact: Artifact, version: Version) -> Option<Files> {
        let prefix = format!("{} {}", releases::name(artifact), packages::main_package(artifact));
        let mut earlier = self.index.parts.keys().filter(|key| key.starts_with(&prefix));
        earlier.find_map(|key| self.cached(key).filter(|files| files.values().all(|asset| asset.version == version)))
    }

    fn cached(&self, key: &str) -> Option<Files> {
        let files = self.index.parts.get(key)?;
        files.iter().all(|(name, asset)| self.intake.store.has_binary(name, asset)).then(|| files.clone())
    }

    /// Runs each binary, and remembers the part so that it is not fetched again.
    fn confirm(&self, key: String, mut files: Files) -> Result<Files> {
        for (name, asset) in &mut files {
            *asset = version::confirm(self.job, self.intake, name, asset, self.arch)?;
        }
        Index::update(self.intake.store, |index| {
            index.parts.insert(key, files.clone());
        })?;
        Ok(files)
    }
}

fn files_of(set: &AssetSet, artifact: Artifact) -> Files {
    if artifact == Artifact::CniPlugins {
        return set.cni_plugins.clone();
    }
    let held = |binary: Binary| Some((binary.name().into(), set.binaries.get(&binary)?.clone()));
    releases::possible_binaries(artifact).filter_map(held).collect()
}

fn assemble(arch: Arch, kubernetes: Version, mut parts: Parts, extras: Vec<Extra>) -> Result<AssetSet> {
    let unpinned = parts.iter().filter_map(|(artifact, part)| Some((*artifact, part.release?))).collect();
    let cni_plugins = parts.remove(&Artifact::CniPlugins).unwrap_or_default().files;
    let mut binaries = BTreeMap::new();
    for artifact in ARTIFACTS {
        let mut files = parts.remove(&artifact).unwrap_or_default().files;
        for binary in releases::possible_binaries(artifact) {
            if let Some(asset) = files.remove(binary.name()) {
                binaries.insert(binary, asset);
            } else if Binary::ALL.contains(&binary) {
                let message = format!("{} did not come with {}", binary.name(), releases::name(artifact));
                let hint = format!("set {} to an archive that holds it", request::field(artifact));
                return Err(Error::permanent(message).with_hint(hint));
            }
        }
    }
    Ok(AssetSet { arch, kubernetes, binaries, cni_plugins, extras, releases: unpinned })
}
