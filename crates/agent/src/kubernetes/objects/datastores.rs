//! Publishes each datastore's Service and Secret, and deletes them when the datastore is gone from the config.

use anyhow::Result;
use evenkeel_api::{diagnosis::Diagnosis, membership::Membership};
use evenkeel_config::DatastoreName;
use evenkeel_plan::kubernetes::{
    objects::{
        NAMESPACE,
        datastores::{self, Kind, LABEL, SECRET, SERVICE},
    },
    views::Service,
};
use kube::{
    Api, Client,
    api::{DeleteParams, DynamicObject, ListParams},
};
use serde::Deserialize;
use serde_json::Value;
use tracing::info;

use super::ensure;
use crate::{
    clients::{
        RequestContext,
        cluster_store::StoreContext,
        kube_api::{api, get_as, list_as},
    },
    runtime::reconciler::Fault,
    unix_time,
};

pub async fn publish(client: &Client, store_context: &StoreContext, membership: &Membership) -> Result<(), Fault> {
    let cluster = &store_context.cluster;
    let published = list_as(&ours(client, SERVICE), &ListParams::default().labels(LABEL)).await?;
    for (kind, name) in published.iter().flat_map(|service| datastores::withdrawn(cluster, service)) {
        delete(client, kind, &name).await?;
    }
    for &name in cluster.etcd.datastores.keys() {
        let Some([service, slice]) = datastores::service(membership, cluster, name) else { continue };
        if let Err(error) = ensure(client, &service).await {
            return Err(address_is_taken(client, name, &service).await?.map_or(error.into(), Fault::Permanent));
        }
        ensure(client, &slice).await?;
        let found = get_as(&ours(client, SECRET), &datastores::secret_name(name)).await?;
        let secret = datastores::secret(cluster, name, &store_context.secrets, found.as_ref(), unix_time())?;
        ensure(client, &secret).await?;
    }
    Ok(())
}

fn ours(client: &Client, (api_version, kind): Kind) -> Api<DynamicObject> {
    api(client, api_version, kind, Some(NAMESPACE))
}

async fn delete(client: &Client, kind: Kind, name: &str) -> Result<()> {
    let (_, kind_name) = kind;
    match ours(client, kind).delete(name, &DeleteParams::default()).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => return Ok(()),
        deleted => deleted.failed_to(&format!("delete the {kind_name} {name}"))?,
    };
    info!("deleted the {kind_name} {name}");
    Ok(())
}

/// No retry frees an address that another Service holds.
async fn address_is_taken(client: &Client, name: DatastoreName, wanted: &Value) -> Result<Option<Diagnosis>> {
    let wanted = Service::deserialize(wanted)?;
    let address = &wanted.spec.cluster_ip;
    let selector = ListParams::default().fields(&format!("spec.clusterIP={address}"));
    let holders = list_as::<Service>(&api(client, SERVICE.0, SERVICE.1, None), &selector).await?;
    let mut holders = holders.iter().map(|service| service.metadata.full_name());
    let Some(holder) = holders.find(|holder| *holder != wanted.metadata.full_name()) else { return Ok(None) };
    let message = format!("the datastore {name} cannot have the address {address}: the Service {holder} has it");
    Ok(Some(Diagnosis::new(message).hint(format!("change {}.service.address, or delete that Service", name.path()))))
}
