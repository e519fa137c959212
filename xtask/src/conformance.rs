//! `cargo xtask conformance`: upstream's conformance suite against a lab, with upstream's binaries and images.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    cargo, dist, machine,
    shell::{Run, as_root},
    supplies, upstream,
};

const LAB: &str = "conformance";
/// It runs on the controller, because some tests connect to the nodes' addresses. Ginkgo would end it after an hour.
const SUITE: &str = r"
    kubectl=$(ls -t /var/lib/evenkeel/assets/sha256/*/kubectl | head -n 1)
    /share/e2e.test --kubeconfig=/var/lib/evenkeel/config/admin.kubeconfig --kubectl-path=$kubectl \
        --provider=skeleton --report-dir=/share/reports --disable-log-dump \
        --ginkgo.focus='\[Conformance\]' --ginkgo.fail-on-empty --ginkgo.timeout=5h --ginkgo.no-color";

#[derive(clap::Args)]
pub struct Args {
    /// The release, or a minor version for its newest patch
    #[arg(long, value_name = "VERSION")]
    kubernetes: String,
    /// Create the cluster with this older version, and upgrade it first
    #[arg(long, value_name = "VERSION")]
    upgrade_from: Option<String>,
    /// Try this evenkeel, and build none
    #[arg(long = "program", value_name = "FILE")]
    binary: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        machine::install(&[machine::LAB, machine::CONFORMANCE])?;
        let evenkeel = dist::binary(self.binary)?;
        let bundle = upstream::bundle(&evenkeel, self.upgrade_from.as_ref().unwrap_or(&self.kubernetes))?;
        let lab = |args: &[&str]| {
            let mut command = as_root(&evenkeel);
            command.args(["lab", "--name", LAB]).args(args);
            command
        };
        let on_controller = |args: &[&str]| lab(&[&["exec", "n1", "--"], args].concat());

        // The lab of a failed run stays for a look, until the next run.
        lab(&["down"]).succeeds_quietly();
        let share = cargo::target().join("tmp/conformance");
        as_root("rm").arg("-rf").arg(&share).run()?;
        fs::create_dir_all(share.join("reports"))?;
        // Some tests need two nodes that take pods.
        lab(&["up", "--workers", "2", "--uplink", "--share"]).arg(&share).arg("--bundle").arg(bundle).run()?;
        if self.upgrade_from.is_some() {
            let upgrade = ["evenkeel", "upgrade", "--yes", "--source", "upstream", "--kubernetes", &self.kubernetes];
            on_controller(&upgrade).run()?;
        }

        let versions = on_controller(&["evenkeel", "kubectl", "version", "--output=json"]).read()?;
        let versions: Value = serde_json::from_str(&versions)?;
        let release = versions["serverVersion"]["gitVersion"].as_str().context("the API server names no version")?;
        fs::copy(suite(release)?, share.join("e2e.test"))?;
        on_controller(&["bash", "-ec", SUITE]).show().with_context(|| {
            format!("{release} has failed; the reports are in {}, and the lab `{LAB}` is still up", share.display())
        })?;
        println!("{release} has passed; the reports are in {}", share.display());
        lab(&["down"]).run()
    }
}

/// The `e2e.test` of a release such as `v1.36.2`. It must be of the cluster's own version.
fn suite(release: &str) -> Result<PathBuf> {
    let url = format!("https://dl.k8s.io/{release}/kubernetes-test-linux-{}.tar.gz", dist::packages::architecture()?);
    supplies::cached(&format!("e2e.test-{release}"), |scratch| {
        let archive = scratch.join("tests.tar.gz");
        download(&url).arg("--output").arg(&archive).run()?;
        let published = download(&format!("{url}.sha256")).read()?;
        let found = Command::new("sha256sum").arg(&archive).read()?;
        ensure!(
            found.split_whitespace().next() == published.split_whitespace().next(),
            "{url} does not have the checksum that is published beside it"
        );
        let member = Path::new("kubernetes/test/bin/e2e.test");
        Command::new("tar").arg("-xf").arg(&archive).arg(member).current_dir(scratch).run()?;
        Ok(scratch.join(member))
    })
}

fn download(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--retry", "5", url]);
    curl
}
