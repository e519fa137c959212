//! Probes etcd's members and the disk. A probe that gets no answer in time returns `None`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use evenkeel_api::layout::Layout;
use evenkeel_config::Cluster;
use evenkeel_host::{files, mounts};
use evenkeel_plan::etcd::health::{Answer, Disk, Hash, Hashes, Listed};
use futures::future::join_all;
use tokio::{task::spawn_blocking, time::timeout};

use super::WatchedMember;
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

pub async fn probe_at(clients: &Clients, watched_member: &WatchedMember, address: SocketAddr) -> Option<Reply> {
    probe(clients.member_of(watched_member.cluster, address).ok()?).await
}

pub async fn probe(etcd: Etcd) -> Option<Reply> {
    let status = in_time(etcd.status()).await?;
    let serves = status.leader != 0 && !status.is_learner && in_time(etcd.prove_quorum()).await.is_some();
    Some(Reply { etcd, status, serves })
}

/// In the order of `others`. After a restore, a member of another cluster can answer at an address, under another ID.
pub async fn probe_others(clients: &Clients, watched_member: &WatchedMember) -> Vec<Option<Reply>> {
    let asked = watched_member.others.iter().map(async |(address, other)| {
        probe_at(clients, watched_member, *address).await.filter(|reply| reply.id() == other.id)
    });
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
pub async fn hashes(clients: &Clients, watched_member: &WatchedMember, own: Reply) -> Hashes {
    let voters = list(&own.etcd).await.into_iter().flatten().filter(|member| member.voter);
    let voters = voters.map(|voter| voter.id).collect();
    let revision = own.status.revision();
    let replies = probe_others(clients, watched_member).await.into_iter().flatten().chain([own]).collect();
    compare(voters, replies, revision).await
}

/// Has the voters that serve hash their keys at `revision`, or at an earlier one that all of them have.
pub async fn compare(voters: Vec<String>, mut replies: Vec<Reply>, mut revision: i64) -> Hashes {
    let mut hashes = Hashes { voters: voters.into_iter().map(|id| (id, None)).collect(), ..Hashes::default() };
    hashes.silent = hashes.voters.keys().filter(|id| replies.iter().all(|reply| reply.id() != **id)).cloned().collect();
    replies.retain(|reply| reply.serves && hashes.voters.contains_key(&reply.id()));
    // A member that has lost writes is still behind.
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
    let examine = move || Disk {
        // What cannot be read may be there.
        has_log: data_directory::has_log(&directory).unwrap_or(true),
        has_database: files::exists(&directory.join("member/snap/db")).unwrap_or(true),
        free: mounts::disk(&directory, &[]).map_or(0, |disk| disk.free_bytes),
    };
    spawn_blocking(examine).await.unwrap_or(Disk { has_log: true, has_database: true, free: 0 })
}

pub async fn newest_backup(layout: Layout, cluster: Cluster) -> Option<PathBuf> {
    spawn_blocking(move || evenkeel_backup::newest(&layout, &cluster)).await.ok()?
}
