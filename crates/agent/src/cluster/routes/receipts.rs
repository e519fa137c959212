//! Gives each node a receipt for etcd's revision, and holds the one that it shows against etcd.

use evenkeel_pki::Sealed;
use evenkeel_plan::{
    node_api::{self, Code},
    recovery::regression::{Issuer, Receipt, Regression},
    roster::Member,
};
use evenkeel_wire::Refuse;
use tracing::warn;

use super::Visit;
use crate::{cluster::ask_node, tasks::original::is_proven_at};

fn issuer(visit: &Visit) -> Issuer {
    Issuer { id: visit.charter.node_id.clone(), node_api: visit.charter.node_api }
}

pub fn issue(visit: &Visit) -> anyhow::Result<Option<Sealed>> {
    Ok(Receipt::new(issuer(visit), visit.office.revisions()?, visit.roster()).seal(&visit.charter.secrets))
}

/// Enters in the record that etcd's revision has gone back, if the receipt proves that.
///
/// The caller need not be a member: one that joined after the disk was copied is not.
pub async fn check(visit: &Visit, shown: &Sealed) -> Result<(), Refuse> {
    let (me, key) = (issuer(visit), &visit.charter.key);
    let Some(receipt) = Receipt::open(shown, &visit.charter.secrets) else { return Ok(()) };
    if visit.roster().changes.regression.is_some() {
        return Ok(());
    }
    let regression = match receipt.controllers_of_later_epoch(&me, visit.roster()) {
        Some(others) => have_all_gone_back(visit, &others).await.then(Regression::default),
        None => receipt.regression(&me, visit.office.revisions()?, visit.roster()),
    };
    let Some(regression) = regression else { return Ok(()) };
    if let Some(former) = receipt.former_address(&me)
        && is_proven_at(key.digest().map_err(anyhow::Error::from)?, former, key).await
    {
        return Err(Code::Unavailable.because(format!("this controller is a copy of the one at {former}")).into());
    }
    let epoch = visit.roster().epoch;
    let enter = visit.office.change(|roster| {
        if roster.epoch == epoch {
            roster.changes.regression.get_or_insert_with(|| regression.clone());
        }
        Ok(())
    });
    enter.await?;
    warn!("etcd's revision has gone back: a node has seen a later one, so the API servers stop");
    Ok(())
}

/// Whether each of these controllers says that it is in no later epoch than this one.
async fn have_all_gone_back(visit: &Visit, controllers: &[&Member]) -> bool {
    for controller in controllers {
        let epoch = ask_node::<u32>(&visit.charter.key, controller, node_api::EPOCH).await;
        if !epoch.is_ok_and(|epoch| epoch <= visit.roster().epoch) {
            return false;
        }
    }
    true
}
