//! The generations in the cluster record.

use anyhow::{Result, ensure};
use evenkeel_api::{
    membership::Membership,
    record::{
        Entries,
        generations::{self, CLUSTER, GENERATIONS, Head, Spec},
    },
};

use crate::clients::cluster_store::{ClusterStore, in_time};

impl ClusterStore {
    pub async fn head(&self) -> Result<Head> {
        Ok(Head::read(&in_time(self.etcd()?.one(CLUSTER)).await?, &self.store_context()?.secrets.cluster_id)?)
    }

    /// The cluster's entry, and the last good generation if there is one.
    pub async fn published(&self) -> Result<(Head, Option<Spec>)> {
        let head = self.head().await?;
        let spec = match head.last_good_key() {
            Some(key) => Some(self.spec_at(&key).await?),
            None => None,
        };
        Ok((head, spec))
    }

    /// The generation with this number in the membership's epoch.
    pub async fn spec(&self, membership: &Membership, number: u64) -> Result<Spec> {
        self.spec_at(&generations::key(membership.epoch, number)).await
    }

    async fn spec_at(&self, key: &str) -> Result<Spec> {
        Ok(Spec::read(&in_time(self.etcd()?.one(key)).await?, key, &self.store_context()?.secrets)?)
    }

    pub async fn generations(&self) -> Result<Entries> {
        in_time(self.etcd()?.list(GENERATIONS)).await
    }

    /// For a generation whose content follows from others, so that it does not matter who writes it last.
    pub async fn store_spec(&self, membership: &Membership, number: u64, spec: &Spec) -> Result<()> {
        let etcd = self.etcd()?;
        let key = generations::key(membership.epoch, number);
        let write = spec.write(&in_time(etcd.one(&key)).await?, &key, &self.store_context()?.secrets)?;
        ensure!(in_time(etcd.commit(vec![write])).await?, "another controller has written generation {number}");
        Ok(())
    }
}
