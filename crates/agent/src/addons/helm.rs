//! Runs Helm on a blocking thread. Dropping the future kills it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use evenkeel_api::{assets::CHART_FILE, layout::RUN};
use evenkeel_config::Version;
use evenkeel_host::helm::{Helm, HelmError, HelmResult};
use evenkeel_plan::addons::{
    crds,
    helm::{Commands, Pull, VALUES},
};
use serde_json::Value;
use tokio::task::spawn_blocking;

/// Beyond the time that Helm itself is given for its hooks.
const GRACE: Duration = Duration::from_secs(60);

pub struct Release<'a> {
    pub binary: &'a Path,
    pub commands: Commands<'a>,
}

impl Release<'_> {
    async fn with_helm<T: Send + 'static>(
        &self,
        environment: BTreeMap<String, String>,
        work: impl FnOnce(&Helm) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // The name is random, because a cancelled run may still be removing its directory.
        let directory = PathBuf::from(format!("{RUN}/agent/helm/{}-{}", self.commands.name, fastrand::u32(..)));
        let binary = self.binary.to_owned();
        let waiter = Arc::new(());
        let waited_for = Arc::downgrade(&waiter);
        spawn_blocking(move || work(&Helm::new(&binary, directory, environment, &|| waited_for.strong_count() == 0)?))
            .await?
    }

    async fn run(&self, args: Vec<String>, files: Vec<(&'static str, Vec<u8>)>) -> Result<HelmResult<String>> {
        let timeout = self.commands.timeout * 2 + GRACE;
        let work = move |helm: &Helm| {
            for (name, content) in &files {
                helm.write(name, content)?;
            }
            helm.run(&args, timeout)
        };
        self.with_helm(BTreeMap::new(), work).await
    }

    /// Only a pull reaches outside the cluster, so only it gets the operator's proxy settings.
    pub async fn pull(&self, pull: Pull, environment: BTreeMap<String, String>) -> Result<HelmResult<Vec<u8>>> {
        self.with_helm(environment, move |helm| helm.pull(&pull)).await
    }

    /// The objects in the `crds` directories of the chart, and of the subcharts that the values turn on.
    pub async fn crds(&self, chart: Vec<u8>, values: Vec<u8>, kubernetes: Version) -> Result<HelmResult<Vec<Value>>> {
        let copy = match spawn_blocking(move || crds::without_templates(&chart)).await? {
            Ok(Some(copy)) => copy,
            Ok(None) => return Ok(Ok(Vec::new())),
            Err(why) => return Ok(Err(HelmError::Reported(why))),
        };
        let output = self.run(self.commands.list_crds(kubernetes), vec![(CHART_FILE, copy), (VALUES, values)]).await?;
        // They can be megabytes of YAML.
        Ok(spawn_blocking(move || crds::in_output(&output?).map_err(HelmError::Reported)).await?)
    }

    pub async fn install(&self, chart: Vec<u8>, values: Vec<u8>, is_built_in: bool) -> Result<HelmResult<String>> {
        self.run(self.commands.install(is_built_in), vec![(CHART_FILE, chart), (VALUES, values)]).await
    }

    pub async fn roll_back(&self, revision: u64) -> Result<HelmResult<String>> {
        self.run(self.commands.roll_back(revision), Vec::new()).await
    }

    pub async fn uninstall(&self) -> Result<HelmResult<String>> {
        self.run(self.commands.uninstall(), Vec::new()).await
    }
}
