//! What commands say about local volumes.

use std::time::Duration;

use evenkeel_api::node_api::VOLUMES;
use evenkeel_plan::storage::inventory::Inventory;
use evenkeel_transport::Error;

use crate::cluster::Cluster;

/// A cluster that is down must not hold up the commands that deal with it.
const ANSWERS_WITHIN: Duration = Duration::from_secs(6);

pub fn inventory(cluster: &mut Cluster) -> Result<Inventory, Error> {
    cluster.ask_once(ANSWERS_WITHIN, async |client| client.get(VOLUMES).await)
}
