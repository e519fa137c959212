//! The etcd client.

mod maintenance;
pub mod snapshot;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use evenkeel_api::record::{Entries, Entry, Write};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tonic::{
    Streaming,
    metadata::MetadataValue,
    transport::{Channel, Endpoint},
};

use self::api::{
    ById, Compare, DeleteRangeRequest, LeaseGrantRequest, LeaseRequest, MemberAddRequest, MemberListRequest,
    MemberListResponse, MemberUpdateRequest, MoveLeaderRequest, PutRequest, RangeRequest, RequestOp, StatusRequest,
    StatusResponse, TxnRequest, WatchCreateRequest, WatchRequest, WatchResponse, cluster_client::ClusterClient,
    compare::Target, kv_client::KvClient, lease_client::LeaseClient, maintenance_client::MaintenanceClient,
    request_op::Request, watch_client::WatchClient,
};
use super::RequestContext;

pub mod api {

    tonic::include_proto!("etcdserverpb");
}

/// Generations can be large, and are read together.
const LARGEST_ANSWER: usize = 64 << 20;
/// Enough for the largest database that etcd recommends, on a slow disk.
const READS_ALL_WITHIN: Duration = Duration::from_secs(400);

#[derive(Clone)]
pub struct Etcd {
    pub channel: Channel,
    /// For calls that read the whole database. It connects when it is first used.
    long_running: Channel,
}

struct Read {
    entries: Entries,
    /// Of all keys in the range, whatever the filter.
    count: usize,
    revision: i64,
}

impl Etcd {
    /// Most calls have the endpoint's time limit.
    pub fn at(endpoint: Endpoint) -> Self {
        Self { channel: endpoint.connect_lazy(), long_running: endpoint.timeout(READS_ALL_WITHIN).connect_lazy() }
    }

    /// The member's own view, which it gives without a quorum too.
    pub async fn status(&self) -> Result<StatusResponse, tonic::Status> {
        Ok(MaintenanceClient::new(self.channel.clone()).status(StatusRequest {}).await?.into_inner())
    }

    /// Every key in a directory. `prefix` ends in a slash.
    pub async fn list(&self, prefix: &str) -> Result<Entries> {
        Ok(self.list_with_revision(prefix).await?.0)
    }

    /// As `list`, with the revision that all of etcd has reached.
    pub async fn list_with_revision(&self, prefix: &str) -> Result<(Entries, i64)> {
        let read = self.read(prefix, end_of(prefix), 0).await?;
        Ok((read.entries, read.revision))
    }

    pub async fn range(&self, keys: std::ops::Range<&str>) -> Result<Entries> {
        Ok(self.read(keys.start, keys.end.into(), 0).await?.entries)
    }

    /// Those of the keys that were written after `revision`, and how many there are in all.
    pub async fn written_after(&self, keys: std::ops::Range<&str>, revision: i64) -> Result<(Entries, usize)> {
        let read = self.read(keys.start, keys.end.into(), revision + 1).await?;
        Ok((read.entries, read.count))
    }

    /// That one key, if it is there.
    pub async fn one(&self, key: &str) -> Result<Entries> {
        Ok(self.read(key, Vec::new(), 0).await?.entries)
    }

    async fn read(&self, key: &str, range_end: Vec<u8>, min_mod_revision: i64) -> Result<Read> {
        let mut client = KvClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_ANSWER);
        let request = RangeRequest { key: key.into(), range_end, min_mod_revision };
        let answer = client.range(request).await.failed_to("read from etcd")?.into_inner();
        let found = (answer.kvs.into_iter())
            .map(|kv| (String::from_utf8_lossy(&kv.key).into(), Entry { value: kv.value, revision: kv.mod_revision }));
        let revision = answer.header.context("etcd's answer has no revision")?.revision;
        Ok(Read { entries: found.collect(), count: answer.count.try_into()?, revision })
    }

    /// Makes all of the writes, or none if any of their keys has changed since it was read.
    pub async fn commit(&self, writes: Vec<Write>) -> Result<bool> {
        self.commit_leased(writes, 0).await
    }

    /// As `commit`, but the keys go when the lease does.
    pub async fn commit_leased(&self, writes: Vec<Write>, lease: i64) -> Result<bool> {
        let mut request = TxnRequest::default();
        for Write { key, seen_revision, value } in writes {
            let key = key.into_bytes();
            request.compare.push(Compare {
                target: Target::Mod.into(),
                key: key.clone(),
                mod_revision: Some(seen_revision),
            });
            let operation = match value {
                Some(value) => Request::Put(PutRequest { key, value, lease }),
                None => Request::DeleteRange(DeleteRangeRequest { key, range_end: Vec::new() }),
            };
            request.success.push(RequestOp { request: Some(operation) });
        }
        Ok(KvClient::new(self.channel.clone()).txn(request).await.failed_to("write to etcd")?.into_inner().succeeded)
    }

    /// Yields a revision whenever the directory may have changed from now on: also when etcd has forgotten the
    /// history that would tell. It ends with an error when the member goes away or loses its leader.
    pub async fn watch(&self, prefix: &str) -> Result<BoxStream<'static, Result<i64>>> {
        let answers = self.open_watch(prefix, 0).await?;
        let watching = (self.clone(), prefix.to_owned(), answers);
        let revisions = stream::try_unfold(watching, |(etcd, prefix, mut answers)| async move {
            let revision = loop {
                let Some(mut answer) = answers.message().await.failed_to("watch etcd")? else {
                    bail!("etcd ended the watch");
                };
                if answer.compact_revision > 0 {
                    answers = etcd.open_watch(&prefix, answer.compact_revision + 1).await?;
                    break answer.compact_revision;
                } else if answer.canceled {
                    bail!("etcd ended the watch: {}", answer.cancel_reason);
                } else if let Some(changed) = answer.events.pop().and_then(|event| event.kv) {
                    break changed.mod_revision;
                }
            };
            Ok(Some((revision, (etcd, prefix, answers))))
        });
        Ok(revisions.boxed())
    }

    async fn open_watch(&self, prefix: &str, start_revision: i64) -> Result<Streaming<WatchResponse>> {
        let create = WatchCreateRequest { key: prefix.into(), range_end: end_of(prefix), start_revision };
        let orders = stream::iter([WatchRequest { create_request: Some(create) }]).chain(stream::pending());
        let mut client = WatchClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_ANSWER);
        Ok(client.watch(needing_leader(orders)).await.failed_to("watch etcd")?.into_inner())
    }

    /// Succeeds only if this member is part of a quorum, and has applied all that was committed before the call.
    pub async fn prove_quorum(&self) -> Result<()> {
        let request = needing_leader(RangeRequest { key: "/".into(), ..RangeRequest::default() });
        KvClient::new(self.channel.clone()).range(request).await.failed_to("read from etcd").map(drop)
    }

    /// The members as of this call. 3.4 lists what the member believes, so it is made to catch up first: this must
    /// therefore be a client of one member, and not of the balancer.
    pub async fn members(&self) -> Result<MemberListResponse> {
        self.prove_quorum().await?;
        let listed = self.cluster().member_list(MemberListRequest { linearizable: true }).await;
        Ok(listed.failed_to("list etcd's members")?.into_inner())
    }

    /// What this member believes, with or without a quorum. It is for display, and must never be acted on.
    pub async fn believed_members(&self) -> Result<MemberListResponse> {
        let listed = self.cluster().member_list(MemberListRequest { linearizable: false }).await;
        Ok(listed.failed_to("list etcd's members")?.into_inner())
    }

    pub async fn add_learner(&self, peer_url: &str) -> Result<()> {
        let request = MemberAddRequest { peer_urls: vec![peer_url.into()], is_learner: true };
        self.cluster().member_add(request).await.failed_to("add a learner to etcd").map(drop)
    }

    pub async fn promote(&self, id: u64) -> Result<()> {
        self.cluster().member_promote(ById { id }).await.failed_to("promote an etcd learner").map(drop)
    }

    pub async fn remove_member(&self, id: u64) -> Result<()> {
        self.cluster().member_remove(ById { id }).await.failed_to("remove an etcd member").map(drop)
    }

    pub async fn update_member(&self, id: u64, peer_url: &str) -> Result<()> {
        let request = MemberUpdateRequest { id, peer_urls: vec![peer_url.into()] };
        self.cluster().member_update(request).await.failed_to("change an etcd member's address").map(drop)
    }

    /// Only etcd's leader accepts this.
    pub async fn move_leader(&self, target_id: u64) -> Result<()> {
        let moved = MaintenanceClient::new(self.channel.clone()).move_leader(MoveLeaderRequest { target_id }).await;
        moved.failed_to("move etcd's leadership").map(drop)
    }

    fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }

    pub async fn grant_lease(&self, lifetime: Duration) -> Result<i64> {
        let request = needing_leader(LeaseGrantRequest { ttl: lifetime.as_secs().try_into()? });
        Ok(LeaseClient::new(self.channel.clone())
            .lease_grant(request)
            .await
            .failed_to("take an etcd lease")?
            .into_inner()
            .id)
    }

    /// Starts the lease's lifetime again. False: it has run out.
    pub async fn refresh_lease(&self, id: i64) -> Result<bool> {
        let request = needing_leader(stream::iter([LeaseRequest { id }]));
        let what = "refresh an etcd lease";
        let mut answers =
            LeaseClient::new(self.channel.clone()).lease_keep_alive(request).await.failed_to(what)?.into_inner();
        Ok(answers.message().await.failed_to(what)?.is_some_and(|answer| answer.ttl > 0))
    }

    pub async fn revoke_lease(&self, id: i64) -> Result<()> {
        LeaseClient::new(self.channel.clone())
            .lease_revoke(LeaseRequest { id })
            .await
            .failed_to("give up an etcd lease")
            .map(drop)
    }
}

fn end_of(prefix: &str) -> Vec<u8> {
    format!("{}0", prefix.trim_end_matches('/')).into()
}

/// A member that is cut off then fails the call at once, where it would otherwise stay silent.
fn needing_leader<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}
