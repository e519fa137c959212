//! The tools, image archives and charts that a config adds to the binaries.

use std::{collections::BTreeMap, env, fs::File, path::Path};

use evenkeel_api::assets::{Arch, AssetSet, Binary, CHART_FILE, Extra, ExtraKind, ExtraRequest};
use evenkeel_config::Cluster;
use evenkeel_host::{binaries, helm::Helm};
use evenkeel_plan::{addons::helm::Remote as Chart, rollout::generation::is_needed_for_fetching};

use crate::{
    archive::Collector,
    download,
    error::{Cannot, Error, Result},
    index::Index,
    job::{Job, Observer, Pace},
    request::{Remote, shown},
    store::{Intake, Store},
    version::{self, NO_VERSION},
};

impl Store {
    /// From a bundle that has been unpacked, or from an earlier fetch.
    pub fn known_extra(&self, wanted: &ExtraRequest) -> Option<Extra> {
        let index = Index::read(self).ok()?;
        let sets = index.sets.iter().map(|known| &known.set).chain(index.bundles.values().map(|known| &known.set));
        let mut found = sets.filter_map(|set| set.extra(wanted.kind, &wanted.name, wanted.sha256));
        found.find(|extra| self.has_binary(&extra.name, &extra.asset)).cloned()
    }
}

/// The same binaries and charts, with these tools and image archives.
pub fn with_extras(
    store: &Store,
    mut set: AssetSet,
    wanted: &[ExtraRequest],
    observer: &dyn Observer,
) -> Result<AssetSet, Error> {
    let job = Job::new(observer, Pace::default());
    let intake = store.intake(&job)?;
    let all = job.each(wanted, |wanted| {
        let held = set.extra(wanted.kind, &wanted.name, wanted.sha256).cloned();
        held.map_or_else(|| get(&job, &intake, wanted, set.arch), Ok)
    })?;
    set.extras.retain(|extra| extra.kind == ExtraKind::Chart);
    set.extras.splice(..0, all);
    Ok(set)
}

pub(crate) fn get(job: &Job, intake: &Intake, wanted: &ExtraRequest, arch: Arch) -> Result<Extra> {
    intake.store.known_extra(wanted).map_or_else(|| fetch(job, intake, wanted, arch), Ok)
}

fn fetch(job: &Job, intake: &Intake, wanted: &ExtraRequest, arch: Arch) -> Result<Extra> {
    let ExtraRequest { kind, name, sha256, .. } = wanted.clone();
    let field = |key| Some(format!("{}.{key}", wanted.field()));
    let missing = || Error::permanent(format!("{name} has no URL, and no bundle has brought it")).at(field("url"));
    let url = wanted.url.clone().ok_or_else(missing)?;
    let remote =
        Remote { name: &name, url, sha256, url_field: field("url"), sha256_field: field("sha256"), awaited: false };
    let path = download::fetch(job, intake, &remote)?;
    let asset = match kind {
        ExtraKind::Tool => {
            let found = Collector::for_tool(job, intake, &name, &shown(&remote.url)).download(&path);
            let asset = found.map_err(|error| error.at(field("url")))?.remove(&name).ok_or_else(missing)?;
            version::confirm(job, intake, &name, &asset, arch)?
        }
        ExtraKind::Images | ExtraKind::Chart => {
            let unreadable = |error| Error::permanent(format!("cannot read {}: {error}", path.display()));
            let staged = intake.stage(job, File::open(&path).cannot("read", &path)?, unreadable)?;
            intake.add_binary(staged, &name, NO_VERSION)?
        }
    };
    download::discard(intake, &path);
    Ok(Extra { kind, name, origin: sha256, asset })
}

/// Pulls each chart that the config names and does not hold, for a bundle. Those that are turned off are taken too.
pub fn with_charts(
    store: &Store,
    mut set: AssetSet,
    cluster: &Cluster,
    observer: &dyn Observer,
) -> Result<AssetSet, Error> {
    let job = Job::new(observer, Pace::default());
    let intake = store.intake(&job)?;
    let own = if set.arch == Arch::HOST { set.binaries.get(&Binary::Helm) } else { None };
    let binary = own.map(|helm| store.path(helm, Binary::Helm.name())).or_else(|| binaries::find("helm"));
    for (name, chart) in cluster.addons.iter().filter_map(|(name, addon)| Some((name, Chart::of(addon)?))) {
        let binary = binary.as_deref().ok_or_else(|| {
            Error::permanent("the bundle's Helm is for another architecture").with_hint("install helm on this machine")
        })?;
        job.working(format!("pulling the chart of {name}"));
        let archive =
            pull(&intake, binary, &chart, cluster).map_err(|error| error.at(Some(format!("addons.{name}"))))?;
        let staged = intake.stage(&job, &archive[..], |error| Error::permanent(error.to_string()))?;
        let asset = intake.add_binary(staged, CHART_FILE, NO_VERSION)?;
        if set.extra(ExtraKind::Chart, CHART_FILE, chart.digest()).is_none() {
            set.extras.push(Extra { kind: ExtraKind::Chart, name: CHART_FILE.into(), origin: chart.digest(), asset });
        }
    }
    Ok(set)
}

fn pull(intake: &Intake, binary: &Path, chart: &Chart, cluster: &Cluster) -> Result<Vec<u8>> {
    let all = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let environment: BTreeMap<_, _> = all.filter(|(name, _)| is_needed_for_fetching(name)).collect();
    let scratch = intake.scratch_directory()?;
    let pulled = Helm::new(binary, scratch.path().join("helm"), environment, &|| false)?
        .pull(&chart.pull(&cluster.registries))?;
    pulled.map_err(|message| Error::permanent(format!("cannot pull {}: {message}", chart.chart)))
}
