//! The generations in the cluster record.

use anyhow::{Result, ensure};
use evenkeel_plan::{
    record::{
        Entries,
        generations::{self, CLUSTER, GENERATIONS, Head, Spec},
    },
    roster::Roster,
};

use super::{Office, office::in_time};

impl Office {
    pub(super) async fn head(&self) -> Result<Head> {
        Ok(Head::read(&in_time(self.etcd()?.one(CLUSTER)).await?, &self.charter()?.secrets.cluster_id)?)
    }

    /// The cluster's entry, and the last good generation if there is one.
    pub(super) async fn published(&self) -> Result<(Head, Option<Spec>)> {
        let head = self.head().await?;
        let spec = match head.last_good_key() {
            Some(key) => Some(self.spec_at(&key).await?),
            None => None,
        };
        Ok((head, spec))
    }

    /// The generation with this number in the roster's epoch.
    pub(super) async fn spec(&self, roster: &Roster, number: u64) -> Result<Spec> {
        self.spec_at(&generations::key(roster.epoch, number)).await
    }

    async fn spec_at(&self, key: &str) -> Result<Spec> {
        Ok(Spec::read(&in_time(self.etcd()?.one(key)).await?, key, &self.charter()?.secrets)?)
    }

    pub(super) async fn generations(&self) -> Result<Entries> {
        in_time(self.etcd()?.list(GENERATIONS)).await
    }

    /// For a generation whose content follows from others, so that it does not matter who writes it last.
    pub(super) async fn store_spec(&self, roster: &Roster, number: u64, spec: &Spec) -> Result<()> {
        let (etcd, key) = (self.etcd()?, generations::key(roster.epoch, number));
        let write = spec.write(&in_time(etcd.one(&key)).await?, &key, &self.charter()?.secrets)?;
        ensure!(in_time(etcd.commit(vec![write])).await?, "another controller has written generation {number}");
        Ok(())
    }
}
