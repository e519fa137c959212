//! Gives each node a receipt for etcd's revision, and holds the one that it shows against etcd.

use evenkeel_api::{
    membership::Member,
    node_api::{self, Code},
    rollout::Regression,
};
use evenkeel_pki::Sealed;
use evenkeel_plan::recovery::regression::{Issuer, Receipt};
use evenkeel_transport::Refuse;
use tracing::warn;

use crate::{clients::node_api::ask_node, membership::duplicate::is_proven_at, server::routes::Authenticated};

fn issuer(visit: &Authenticated) -> Issuer {
    Issuer { id: visit.store_context.node_id.clone(), node_api: visit.store_context.node_api }
}

pub fn issue(visit: &Authenticated) -> anyhow::Result<Option<Sealed>> {
    Ok(Receipt::new(issuer(visit), visit.cluster_store.revisions()?, visit.membership())
        .seal(&visit.store_context.secrets))
}

/// Enters in the record that etcd's revision has gone back, if the receipt proves that.
///
/// The caller need not be a member: one that joined after the disk was copied is not.
pub async fn check(visit: &Authenticated, shown: &Sealed) -> Result<(), Refuse> {
    let me = issuer(visit);
    let key = &visit.store_context.key;
    let Some(receipt) = Receipt::open(shown, &visit.store_context.secrets) else { return Ok(()) };
    if visit.membership().changes.regression.is_some() {
        return Ok(());
    }
    let regression = match receipt.controllers_of_later_epoch(&me, visit.membership()) {
        Some(others) => have_all_gone_back(visit, &others).await.then(Regression::default),
        None => receipt.regression(&me, visit.cluster_store.revisions()?, visit.membership()),
    };
    let Some(regression) = regression else { return Ok(()) };
    if let Some(former) = receipt.former_address(&me)
        && is_proven_at(key.digest().map_err(anyhow::Error::from)?, former, key).await
    {
        return Err(Code::Unavailable.because(format!("this controller is a copy of the one at {former}")).into());
    }
    let epoch = visit.membership().epoch;
    let enter = visit.cluster_store.change(|membership| {
        if membership.epoch == epoch {
            membership.changes.regression.get_or_insert_with(|| regression.clone());
        }
        Ok(())
    });
    enter.await?;
    warn!("etcd's revision has gone back: a node has seen a later one, so the API servers stop");
    Ok(())
}

/// Whether each of these controllers says that it is in no later epoch than this one.
async fn have_all_gone_back(visit: &Authenticated, controllers: &[&Member]) -> bool {
    for controller in controllers {
        let epoch = ask_node::<u32>(&visit.store_context.key, controller, node_api::EPOCH).await;
        if !epoch.is_ok_and(|epoch| epoch <= visit.membership().epoch) {
            return false;
        }
    }
    true
}
