//! The `etcd` section of the `Cluster` document.

use std::{collections::BTreeMap, time::Duration};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Datastore, DatastoreName, Snapshots, Span, schema};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Etcd {
    /// The first host runs two extra voting members until this many controllers have a voting member.
    pub auxiliaries_until: Option<u8>,
    /// How broken members are detected and rebuilt.
    pub repair: EtcdRepair,
    /// Scheduled backups.
    pub snapshots: Snapshots,
    /// Extra etcd clusters on the controllers, by name.
    #[schemars(extend("propertyNames" = {"format": "datastore-name"}))]
    pub datastores: BTreeMap<DatastoreName, Datastore>,
    /// Ranges that may connect to etcd's ports, besides the controllers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Cidr>")]
    pub allowed_source_ranges: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct EtcdRepair {
    /// Whether a broken member is rebuilt automatically. If not, `status` only reports it.
    pub rebuild: bool,
    /// How often each member is checked.
    pub check_every: Span,
    /// After this many failed checks in a row, a member counts as broken.
    pub failed_checks: u32,
    /// How many copies of a rebuilt member's old data are kept. The newest is always kept.
    pub keep_set_aside: u32,
}

impl Default for EtcdRepair {
    fn default() -> Self {
        Self { rebuild: true, check_every: Span(Duration::from_secs(2)), failed_checks: 3, keep_set_aside: 3 }
    }
}
