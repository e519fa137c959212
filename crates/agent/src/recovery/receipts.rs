//! Gives each node a receipt for etcd's revision, and compares the receipt that a node presents with etcd.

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

fn issuer(request: &Authenticated) -> Issuer {
    Issuer { id: request.store_context.node_id.clone(), node_api: request.store_context.node_api }
}

pub fn issue(request: &Authenticated) -> anyhow::Result<Option<Sealed>> {
    Ok(Receipt::new(issuer(request), request.cluster_store.revisions()?, request.membership())
        .seal(&request.store_context.secrets))
}

/// Records that etcd's revision has gone back, if the receipt proves that.
///
/// The caller need not be a member: one that joined after the disk was copied is not.
pub async fn check(request: &Authenticated, shown: &Sealed) -> Result<(), Refuse> {
    let me = issuer(request);
    let key = &request.store_context.key;
    let Some(receipt) = Receipt::open(shown, &request.store_context.secrets) else { return Ok(()) };
    if request.membership().changes.regression.is_some() {
        return Ok(());
    }
    let regression = match receipt.controllers_of_later_epoch(&me, request.membership()) {
        Some(others) if have_all_gone_back(request, &others).await => Some(Regression::default()),
        Some(_) => None,
        None => receipt.regression(&me, request.cluster_store.revisions()?, request.membership()),
    };
    let Some(regression) = regression else { return Ok(()) };
    if let Some(former) = receipt.former_address(&me)
        && is_proven_at(key.digest().map_err(anyhow::Error::from)?, former, key).await
    {
        return Err(Code::Unavailable.because(format!("this controller is a copy of the one at {former}")).into());
    }
    let epoch = request.membership().epoch;
    let write = request.cluster_store.change(|membership| {
        if membership.epoch == epoch {
            membership.changes.regression.get_or_insert_with(|| regression.clone());
        }
        Ok(())
    });
    write.await?;
    warn!("etcd's revision has gone back: a node has seen a later one, so the API servers stop");
    Ok(())
}

/// Whether each of these controllers says that it is in no later epoch than this one.
async fn have_all_gone_back(request: &Authenticated, controllers: &[&Member]) -> bool {
    for controller in controllers {
        let epoch = ask_node::<u32>(&request.store_context.key, controller, node_api::EPOCH).await;
        if !epoch.is_ok_and(|epoch| epoch <= request.membership().epoch) {
            return false;
        }
    }
    true
}
