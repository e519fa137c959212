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
use evenkeel_host::helm::{Helm, HelmResult};
use evenkeel_plan::addons::helm::{Pull, VALUES};
use tokio::task::spawn_blocking;

/// Beyond the time that Helm itself is given for its hooks.
const GRACE: Duration = Duration::from_secs(60);
const KEPT_REVISIONS: &str = "--history-max=10";

pub struct Release<'a> {
    pub binary: &'a Path,
    pub kubeconfig: PathBuf,
    pub name: &'a str,
    pub namespace: &'a str,
    pub timeout: Duration,
}

impl Release<'_> {
    async fn with_helm<T: Send + 'static>(
        &self,
        environment: BTreeMap<String, String>,
        work: impl FnOnce(&Helm) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // The name is random, because a cancelled run may still be removing its directory.
        let directory = PathBuf::from(format!("{RUN}/agent/helm/{}-{}", self.name, fastrand::u32(..)));
        let binary = self.binary.to_owned();
        let waiter = Arc::new(());
        let waited_for = Arc::downgrade(&waiter);
        spawn_blocking(move || work(&Helm::new(&binary, directory, environment, &|| waited_for.strong_count() == 0)?))
            .await?
    }

    async fn run(&self, args: &[&str], files: Vec<(&'static str, Vec<u8>)>) -> Result<HelmResult<String>> {
        let shared = [
            format!("--kubeconfig={}", self.kubeconfig.display()),
            format!("--namespace={}", self.namespace),
            format!("--timeout={}s", self.timeout.as_secs()),
        ];
        let args = Vec::from_iter(args.iter().map(ToString::to_string).chain(shared));
        let timeout = self.timeout * 2 + GRACE;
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

    /// Renders the chart offline, with its `crds` directories.
    pub async fn render(&self, chart: Vec<u8>, values: Vec<u8>, kubernetes: Version) -> Result<HelmResult<String>> {
        let chart_path = format!("./{CHART_FILE}");
        let version = format!("--kube-version={kubernetes}");
        let args = ["template", self.name, &chart_path, "--values", VALUES, "--include-crds", &version];
        self.run(&args, vec![(CHART_FILE, chart), (VALUES, values)]).await
    }

    pub async fn install(&self, chart: Vec<u8>, values: Vec<u8>, is_built_in: bool) -> Result<HelmResult<String>> {
        // Our own charts need no validation, which spares a starting API server from building its OpenAPI schema.
        let options: &[_] =
            if is_built_in { &["--disable-openapi-validation", "--take-ownership"] } else { &["--create-namespace"] };
        let chart_path = format!("./{CHART_FILE}");
        let args =
            ["upgrade", "--install", self.name, &chart_path, "--values", VALUES, "--reset-values", KEPT_REVISIONS];
        self.run(&[&args, options].concat(), vec![(CHART_FILE, chart), (VALUES, values)]).await
    }

    pub async fn roll_back(&self, revision: u64) -> Result<HelmResult<String>> {
        self.run(&["rollback", self.name, &revision.to_string(), "--history-max=0"], Vec::new()).await
    }

    pub async fn uninstall(&self) -> Result<HelmResult<String>> {
        self.run(&["uninstall", self.name, "--ignore-not-found"], Vec::new()).await
    }
}
