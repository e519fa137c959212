//! Notices another's CNI config that containerd uses in place of ours.

use std::{fs, time::Duration};

use evenkeel_api::layout::CNI_CONFIG_DIR;
use evenkeel_host::facts::names_in;
use evenkeel_plan::network::cni_config::{ForeignConfig, ahead_of_ours};
use tokio::task::spawn_blocking;

use crate::runtime::reconciler::{Fault, Reconciler, Report};

pub struct CniConfig;

impl Reconciler for CniConfig {
    type Input = ();
    type Output = Option<ForeignConfig>;
    const DOING: &'static str = "looking at the CNI configs";
    const EVERY: Duration = Duration::from_secs(10);

    async fn run(&mut self, (): &(), _: &Report<'_, Self::Output>) -> Result<Self::Output, Fault> {
        let observe = || {
            let path = ahead_of_ours(names_in(CNI_CONFIG_DIR.as_ref()))?;
            // containerd cannot use a file that cannot be read either, so that one counts too.
            Some(ForeignConfig { content: fs::read(&path).unwrap_or_default(), path })
        };
        Ok(spawn_blocking(observe).await?)
    }
}
