//! Keeps the cluster record in etcd up to date.

use std::time::Duration;

use evenkeel_api::{
    diagnosis::Diagnosis,
    record::{self, Publication},
};
use evenkeel_pki::Secrets;

use crate::{
    clients::SharedClients,
    runtime::reconciler::{Fault, Reconciler, Report},
};

pub struct Record(pub SharedClients);

impl Reconciler for Record {
    type Input = (Publication, Secrets);
    type Output = ();
    const DOING: &'static str = "writing the cluster record";
    const EVERY: Duration = Duration::from_secs(60);

    async fn run(&mut self, (publication, secrets): &Self::Input, _: &Report<'_, ()>) -> Result<(), Fault> {
        let etcd = self.0.get()?.etcd()?.clone();
        loop {
            let writes = record::update(&etcd.list(record::PREFIX).await?, publication, secrets);
            let writes = writes.map_err(|error| Fault::Permanent(Diagnosis::new(error.to_string())))?;
            if writes.is_empty() || etcd.commit(writes).await? {
                return Ok(());
            }
        }
    }
}
