//! etcd's calls for hashes, alarms and space. All of them work under an alarm, but for compaction under CORRUPT.

use anyhow::Result;

use super::{
    Etcd,
    api::{
        AlarmRequest, AlarmType, CompactionRequest, HashKvRequest, HashKvResponse, Ignored, StatusResponse,
        alarm_request::Action, kv_client::KvClient, maintenance_client::MaintenanceClient,
    },
};
use crate::clients::RequestContext;

impl StatusResponse {
    /// Asking for the alarms themselves would be a write to the log.
    pub fn has_alarm(&self, kind: AlarmType) -> bool {
        self.errors.iter().any(|error| error.contains(kind.as_str_name()))
    }

    pub fn member_id(&self) -> u64 {
        self.header.as_ref().map_or(0, |header| header.member_id)
    }

    pub fn revision(&self) -> i64 {
        self.header.as_ref().map_or(0, |header| header.revision)
    }
}

impl Etcd {
    /// The hash, and the revision at which it was taken. That is the newest one if `revision` is compacted, as it
    /// stays for good in a cluster that nobody writes to.
    pub async fn hash(&self, revision: i64) -> Result<(i64, HashKvResponse)> {
        let mut client = MaintenanceClient::new(self.long_running.clone());
        let what = "hash etcd's keys";
        match client.hash_kv(HashKvRequest { revision }).await {
            Err(status) if is_compacted(&status) => {
                let hash = client.hash_kv(HashKvRequest { revision: 0 }).await.failed_to(what)?.into_inner();
                Ok((hash.header.as_ref().map_or(0, |header| header.revision), hash))
            }
            hashed => Ok((revision, hashed.failed_to(what)?.into_inner())),
        }
    }

    /// Ends when this member has dropped the history before `revision`, whoever asked for that first.
    pub async fn compact(&self, revision: i64) -> Result<()> {
        match KvClient::new(self.channel.clone()).compact(CompactionRequest { revision, physical: true }).await {
            Err(status) if is_compacted(&status) => Ok(()),
            compacted => compacted.failed_to("compact etcd").map(drop),
        }
    }

    /// The member answers nothing until it is done, and carries on if this call times out.
    pub async fn defragment(&self) -> Result<()> {
        MaintenanceClient::new(self.long_running.clone())
            .defragment(Ignored {})
            .await
            .failed_to("defragment etcd")
            .map(drop)
    }

    /// Lifts every alarm of this kind, whichever member it names. False: there was none left.
    pub async fn lift_alarms(&self, kind: AlarmType) -> Result<bool> {
        let mut client = MaintenanceClient::new(self.channel.clone());
        let what = "lift etcd's alarm";
        let raised = client.alarm(AlarmRequest::default()).await.failed_to(what)?.into_inner().alarms;
        let mut has_lifted = false;
        for alarm in raised.into_iter().filter(|alarm| alarm.alarm() == kind) {
            let request =
                AlarmRequest { action: Action::Deactivate.into(), member_id: alarm.member_id, alarm: alarm.alarm };
            has_lifted |= !client.alarm(request).await.failed_to(what)?.into_inner().alarms.is_empty();
        }
        Ok(has_lifted)
    }
}

fn is_compacted(status: &tonic::Status) -> bool {
    status.message().contains("has been compacted")
}
