//! Publishes each datastore's Service and Secret, and takes them back when the datastore is gone from the config.

use anyhow::Result;
use evenkeel_api::{diagnosis::Diagnosis, membership::Membership};
use evenkeel_config::DatastoreName;
use evenkeel_plan::kubernetes::objects::{
    NAMESPACE,
    datastores::{self, Kind, LABEL, SECRET, SERVICE},
};
use kube::{
    Api, Client,
    api::{DeleteParams, DynamicObject, ListParams},
};
use serde_json::Value;
use tracing::info;

use super::ensure;
use crate::{
    clients::{
        Asking,
        cluster_store::StoreContext,
        kube_api::{api, get, list},
    },
    runtime::reconciler::Fault,
};

pub async fn publish(client: &Client, store_context: &StoreContext, membership: &Membership) -> Result<(), Fault> {
    let cluster = &store_context.cluster;
    let published = list(&ours(client, SERVICE), &ListParams::default().labels(LABEL)).await?;
    for (kind, name) in published.iter().flat_map(|service| datastores::withdrawn(cluster, service)) {
        delete(client, kind, &name).await?;
    }
    for &name in cluster.etcd.datastores.keys() {
        let Some([service, slice]) = datastores::service(membership, cluster, name) else { continue };
        if let Err(error) = ensure(client, &service).await {
            return Err(address_is_taken(client, name, &service).await?.map_or(error.into(), Fault::Lasting));
        }
        ensure(client, &slice).await?;
        let found = get(&ours(client, SECRET), &datastores::secret_name(name)).await?;
        let secret = datastores::secret(cluster, name, &store_context.secrets, found.as_ref(), crate::unix_time())?;
        ensure(client, &secret).await?;
    }
    Ok(())
}

fn ours(client: &Client, (api_version, kind): Kind) -> Api<DynamicObject> {
    api(client, api_version, kind, Some(NAMESPACE))
}

async fn delete(client: &Client, kind @ (_, kind_name): Kind, name: &str) -> Result<()> {
    match ours(client, kind).delete(name, &DeleteParams::default()).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        deleted => {
            deleted.asking(&format!("delete the {kind_name} {name}")).map(|_| info!("deleted the {kind_name} {name}"))
        }
    }
}

/// No retry frees an address that another Service holds.
async fn address_is_taken(client: &Client, name: DatastoreName, wanted: &Value) -> Result<Option<Diagnosis>> {
    let address = wanted["spec"]["clusterIP"].as_str().unwrap_or_default();
    let label = |service: &Value| {
        ["namespace", "name"].map(|key| service["metadata"][key].as_str().unwrap_or_default()).join("/")
    };
    let holders = ListParams::default().fields(&format!("spec.clusterIP={address}"));
    let holders = list(&api(client, SERVICE.0, SERVICE.1, None), &holders).await?;
    Ok(holders.iter().map(label).find(|holder| *holder != label(wanted)).map(|holder| {
        Diagnosis::new(format!("the datastore {name} cannot have the address {address}: the Service {holder} has it"))
            .hint(format!("change {}.service.address, or delete that Service", name.path()))
    }))
}
