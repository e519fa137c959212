//! From a request to a set of verified files.

use std::collections::BTreeMap;

use evenkeel_api::assets::{Arch, AssetRequest, AssetSet, Binary, Extra, ExtraKind, Source};
use evenkeel_config::{Artifact, Download, Version};

use crate::{
    archive::Collector,
    bundle, download,
    error::{Error, Result},
    extras,
    index::Index,
    job::{Job, Observer, Pace},
    packages::{self, Manager},
    releases::{self, ARTIFACTS, UPSTREAM_KUBERNETES},
    request::{self, describe_source, shown},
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
        // A repair fetches the versions that it expects, which this release may no longer have pins for.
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

/// The binaries of each artifact.
type Parts = BTreeMap<Artifact, Files>;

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
        let is_lost = |set, artifact| part_of(set, artifact).iter().any(|(name, file)| !store.has_binary(name, file));
        let is_needed = |artifact: &Artifact| self.expected.is_none_or(|set| is_lost(set, *artifact));
        let kubernetes = match (self.expected, request::kubernetes_version(self.request)) {
            (Some(expected), _) => expected.kubernetes,
            (None, Some(version)) => version,
            (None, None) => self.bundle()?.map_or(UPSTREAM_KUBERNETES, |set| set.kubernetes),
        };

        let own: Vec<_> = self.request.binaries.iter().filter(|(artifact, _)| is_needed(artifact)).collect();
        let mut parts = Parts::from_iter(self.job.each(&own, |&(&artifact, own)| {
            let version = request::version_of(artifact, Some(own), kubernetes);
            let files = self.download(artifact, Some(own), version);
            Ok((artifact, files.map_err(|error| error.at(Some(request::field(artifact))))?))
        })?);

        // A download of its own may bring only the main binary, such as etcd without etcdctl.
        let is_complete = |artifact: &Artifact| {
            let has_all = |files: &Files| releases::binaries(*artifact).iter().all(|p| files.contains_key(p.name()));
            parts.get(artifact).is_some_and(has_all)
        };
        let rest: Vec<_> =
            ARTIFACTS.into_iter().filter(|artifact| is_needed(artifact) && !is_complete(artifact)).collect();
        for (artifact, mut files) in self.source_parts(&rest, kubernetes)? {
            files.extend(parts.remove(&artifact).unwrap_or_default());
            parts.insert(artifact, files);
        }
        let extras = self.extras()?;
        match self.expected {
            Some(expected) => self.restored(expected),
            None => assemble(self.arch, kubernetes, parts, extras),
        }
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
            return Ok(artifacts.iter().map(|&artifact| (artifact, part_of(&set, artifact))).collect());
        }
        // The last binary of a part is the one least likely to have been overridden.
        let expected_version = |artifact| {
            let set = self.expected?;
            let last = releases::binaries(artifact).last();
            last.map_or(set.cni_plugins.values().next(), |last| set.binaries.get(last)).map(|asset| asset.version)
        };
        let version =
            |artifact| if releases::is_kubernetes(artifact) { Some(kubernetes) } else { expected_version(artifact) };
        if self.request.source == Source::Packages {
            let by_manager = self.job.each(&[Manager::Conda, Manager::Apt], |&manager| {
                let managed = artifacts.iter().filter(|artifact| packages::manager(**artifact) == manager);
                self.packages(manager, managed.map(|&artifact| (artifact, version(artifact))))
            })?;
            return Ok(by_manager.into_iter().flatten().collect());
        }
        let parts = self.job.each(artifacts, |&artifact| {
            let pinned = version(artifact).filter(|version| releases::pin(artifact, *version, self.arch).is_some());
            let version = pinned.unwrap_or(releases::default_version(artifact, kubernetes));
            Ok((artifact, self.download(artifact, None, version)?))
        })?;
        Ok(Parts::from_iter(parts))
    }

    fn download(&self, artifact: Artifact, own: Option<&Download>, version: Version) -> Result<Files> {
        let remote = request::remote(artifact, own, version, self.request.mirror.as_ref(), self.arch)?;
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
        let mut parts = Parts::new();
        let mut missing = Vec::new();
        for wanted in wanted {
            match self.cached(&key(&wanted)) {
                Some(files) => drop(parts.insert(wanted.0, files)),
                None => missing.push(wanted),
            }
        }
        if !missing.is_empty() {
            for (wanted, files) in missing.iter().zip(packages::fetch(self.job, self.intake, manager, &missing)?) {
                parts.insert(wanted.0, self.confirm(key(wanted), files)?);
            }
        }
        Ok(parts)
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

fn part_of(set: &AssetSet, artifact: Artifact) -> Files {
    if artifact == Artifact::CniPlugins {
        return set.cni_plugins.clone();
    }
    let held = |binary: Binary| Some((binary.name().into(), set.binaries.get(&binary)?.clone()));
    releases::possible_binaries(artifact).filter_map(held).collect()
}

fn assemble(arch: Arch, kubernetes: Version, mut parts: Parts, extras: Vec<Extra>) -> Result<AssetSet> {
    let cni_plugins = parts.remove(&Artifact::CniPlugins).unwrap_or_default();
    let mut binaries = BTreeMap::new();
    for artifact in ARTIFACTS {
        let mut files = parts.remove(&artifact).unwrap_or_default();
        for &binary in releases::binaries(artifact) {
            let asset = files.remove(binary.name()).ok_or_else(|| {
                Error::permanent(format!("{} did not come with {}", binary.name(), releases::name(artifact)))
                    .with_hint(format!("set {} to an archive that holds it", request::field(artifact)))
            })?;
            binaries.insert(binary, asset);
        }
        let optional = releases::possible_binaries(artifact);
        binaries.extend(optional.filter_map(|binary| Some((binary, files.remove(binary.name())?))));
    }
    Ok(AssetSet { arch, kubernetes, binaries, cni_plugins, extras })
}
