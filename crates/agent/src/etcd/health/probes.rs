//! Puts questions to etcd's members and to the disk. What gives no answer in time is absent.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use evenkeel_host::{files, mounts};
use evenkeel_plan::etcd::health::{Answer, Disk, Hash, Hashes, Listed};
use futures::future::join_all;
use tokio::{task::spawn_blocking, time::timeout};

use super::Kept;
use crate::{
    clients::{
        Clients,
        etcd::{
            Etcd,
            api::{AlarmType, StatusResponse},
        },
    },
    etcd::data_directory,
};

const ANSWERS_WITHIN: Duration = Duration::from_secs(2);

pub struct Reply {
    pub etcd: Etcd,
    pub status: StatusResponse,
    /// It served a linearizable read, after it gave its status.
    pub serves: bool,
}

pub async fn in_time<T, E>(call: impl Future<Output = Result<T, E>>) -> Option<T> {
    timeout(ANSWERS_WITHIN, call).await.ok()?.ok()
}

pub async fn ask(clients: &Clients, kept: &Kept, address: SocketAddr) -> Option<Reply> {
    question(clients.member_of(kept.cluster, address).ok()?).await
}

pub async fn question(etcd: Etcd) -> Option<Reply> {
    let status = in_time(etcd.status()).await?;
    let serves = status.leader != 0 && !status.is_learner && in_time(etcd.prove_quorum()).await.is_some();
    Some(Reply { etcd, status, serves })
}

/// In their order. After a restore a stranger from another cluster can be at the address, and has another ID.
pub async fn ask_others(clients: &Clients, kept: &Kept) -> Vec<Option<Reply>> {
    let asked = kept
        .others
        .iter()
        .map(async |(address, other)| ask(clients, kept, *address).await.filter(|reply| reply.id() == other.id));
    join_all(asked).await
}

impl Reply {
    pub fn id(&self) -> String {
        format!("{:x}", self.status.member_id())
    }

    pub fn answer(&self) -> Answer {
        Answer {
            id: self.id(),
            is_learner: self.status.is_learner,
            has_leader: self.status.leader != 0,
            serves: self.serves,
            committed: self.status.raft_index,
            size: self.status.db_size.unsigned_abs(),
            has_corruption_alarm: self.status.has_alarm(AlarmType::Corrupt),
        }
    }
}

pub async fn list(etcd: &Etcd) -> Option<Vec<Listed>> {
    let members = in_time(etcd.members()).await?.members.into_iter();
    Some(members.map(|member| Listed { id: format!("{:x}", member.id), voter: !member.is_learner }).collect())
}

/// `own` is the first to be asked for its revision, so all that serve a read afterwards have reached it.
pub async fn hashes(clients: &Clients, kept: &Kept, own: Reply) -> Hashes {
    let voters = list(&own.etcd).await.into_iter().flatten().filter(|member| member.voter);
    let voters = voters.map(|voter| voter.id).collect();
    let revision = own.status.revision();
    let replies = ask_others(clients, kept).await.into_iter().flatten().chain([own]).collect();
    compare(voters, replies, revision).await
}

/// Has the voters that serve hash their keys at `revision`, or at an earlier one that all of them have.
pub async fn compare(voters: Vec<String>, mut replies: Vec<Reply>, mut revision: i64) -> Hashes {
    let mut hashes = Hashes { voters: voters.into_iter().map(|id| (id, None)).collect(), ..Hashes::default() };
    hashes.silent = hashes.voters.keys().filter(|id| replies.iter().all(|reply| reply.id() != **id)).cloned().collect();
    replies.retain(|reply| reply.serves && hashes.voters.contains_key(&reply.id()));
    // Unless it has lost writes.
    for reply in &replies {
        revision = in_time(reply.etcd.status()).await.map_or(revision, |status| status.revision().min(revision));
    }
    // One at a time, as a member applies no write while it hashes.
    for reply in replies {
        let hash = reply.etcd.hash(revision).await.ok().map(|(revision, hash)| Hash {
            revision,
            compacted: hash.compact_revision,
            version: reply.status.version.clone(),
            value: hash.hash,
        });
        hashes.voters.insert(reply.id(), hash);
    }
    hashes
}

/// A failing disk can block for minutes, which must not hold up the agent's other tasks.
pub async fn disk(directory: PathBuf) -> Disk {
    let look = move || Disk {
        // What cannot be read may be there.
        has_log: data_directory::has_log(&directory).unwrap_or(true),
        has_database: files::exists(&directory.join("member/snap/db")).unwrap_or(true),
        free: mounts::disk(&directory, &[]).map_or(0, |disk| disk.free_bytes),
    };
    spawn_blocking(look).await.unwrap_or(Disk { has_log: true, has_database: true, free: 0 })
}
