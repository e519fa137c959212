//! The `etcd` section of the `Cluster` document.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Datastore, DatastoreName, Snapshots, Span};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Etcd {
    /// The first host runs two more voters until this many controllers vote.
    pub auxiliaries_until: Option<u8>,
    pub repair: EtcdRepair,
    pub snapshots: Snapshots,
    /// Further etcd clusters on the controllers, by name.
    #[schemars(extend("propertyNames" = {"format": "datastore-name"}))]
    pub datastores: BTreeMap<DatastoreName, Datastore>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct EtcdRepair {
    /// Whether a broken member is rebuilt. If not, `status` only says that it is broken.
    pub rebuild: bool,
    /// How often each member is checked.
    pub check_every: Span,
    /// After this many failed checks in a row, a member counts as broken.
    pub failed_checks: u32,
    /// How many copies of set-aside data each member keeps. The newest is always kept.
    pub keep_set_aside: u32,
}

impl Default for EtcdRepair {
    fn default() -> Self {
        Self { rebuild: true, check_every: Span(Duration::from_secs(2)), failed_checks: 3, keep_set_aside: 3 }
    }
}
