//! Deletes the objects that [`evenkeel_plan::addons::prune`] has chosen. It decides nothing itself.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use evenkeel_plan::addons::{objects::ObjectRef, prune};
use tokio::time::sleep;
use tracing::info;

use super::api::Api;
use crate::runtime::reconciler::eager_pause;

/// After this the step fails with the object's name, and the next run waits for it again.
const GONE_WITHIN: Duration = Duration::from_secs(10);

pub async fn delete_leftovers(
    api: &mut Api,
    addon: &str,
    leftovers: &[ObjectRef],
    current_uids: &BTreeSet<String>,
) -> Result<()> {
    for group in prune::groups(leftovers) {
        let mut deleted = Vec::new();
        let since = Instant::now();
        for object in group {
            let Some(live) = api.metadata(object).await? else { continue };
            if !prune::may_delete(addon, object, &live, current_uids) {
                continue;
            }
            deleted.push(object);
            if !live.is_being_deleted() {
                api.delete(object, Some(&live.uid)).await?;
                info!("pruned {object} of the add-on {addon}");
            }
        }
        for object in deleted {
            while api.get(object).await?.is_some() {
                ensure!(since.elapsed() < GONE_WITHIN, "waiting for {object} to go");
                sleep(eager_pause(since)).await;
            }
        }
    }
    Ok(())
}
