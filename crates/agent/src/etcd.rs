//! The etcd client.

use anyhow::Result;
use evenkeel_plan::record::{Entries, Entry, Write};
use tonic::transport::Channel;

use self::api::{
    Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, StatusRequest, StatusResponse, TxnRequest,
    compare::Target, kv_client::KvClient, maintenance_client::MaintenanceClient, request_op::Request,
};
use crate::clients::Asking;

mod api {
    tonic::include_proto!("etcdserverpb");
}

/// Generations can be large, and are read together.
const LARGEST_ANSWER: usize = 64 << 20;

#[derive(Clone)]
pub struct Etcd(pub Channel);

impl Etcd {
    /// The member's own view, which it gives without a quorum too.
    pub async fn status(&self) -> Result<StatusResponse, tonic::Status> {
        Ok(MaintenanceClient::new(self.0.clone()).status(StatusRequest {}).await?.into_inner())
    }

    /// Every key in a folder. `prefix` ends in a slash.
    pub async fn list(&self, prefix: &str) -> Result<Entries> {
        let request =
            RangeRequest { key: prefix.into(), range_end: format!("{}0", prefix.trim_end_matches('/')).into() };
        let mut client = KvClient::new(self.0.clone()).max_decoding_message_size(LARGEST_ANSWER);
        let found = client.range(request).await.asking("read from etcd")?.into_inner().kvs.into_iter();
        Ok(found
            .map(|kv| (String::from_utf8_lossy(&kv.key).into(), Entry { value: kv.value, revision: kv.mod_revision }))
            .collect())
    }

    /// Makes all of the writes, or none if any of their keys has changed since it was read.
    pub async fn commit(&self, writes: Vec<Write>) -> Result<bool> {
        let mut request = TxnRequest::default();
        for Write { key, seen_revision, value } in writes {
            let key = key.into_bytes();
            request.compare.push(Compare {
                target: Target::Mod.into(),
                key: key.clone(),
                mod_revision: Some(seen_revision),
            });
            let operation = match value {
                Some(value) => Request::Put(PutRequest { key, value }),
                None => Request::DeleteRange(DeleteRangeRequest { key, range_end: Vec::new() }),
            };
            request.success.push(RequestOp { request: Some(operation) });
        }
        Ok(KvClient::new(self.0.clone()).txn(request).await.asking("write to etcd")?.into_inner().succeeded)
    }
}
