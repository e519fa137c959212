//! `evenkeel etcd`.

mod frontend;
mod recover;
mod restore;
mod snapshot;

use evenkeel_api::node_api::{ETCD_MEMBERS, EtcdMemberInfo};

use crate::{
    cluster::Cluster,
    failure::Outcome,
    listing::{Listing, table, yes_or_no},
};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List etcd's members
    Members(Listing),
    /// Save and list backups
    #[command(subcommand)]
    Snapshot(snapshot::Action),
    /// Bring the cluster back from a backup, on one of its controllers or on a blank host
    Restore(restore::Args),
    /// Make this controller's data the cluster's, after etcd has lost its quorum for good
    Recover(recover::Args),
}

impl Action {
    pub fn run(self) -> Outcome {
        match self {
            Self::Members(listing) => members(&listing),
            Self::Snapshot(action) => action.run(),
            Self::Restore(args) => args.run(),
            Self::Recover(args) => args.run(),
        }
    }
}

fn members(listing: &Listing) -> Outcome {
    let members: Vec<EtcdMemberInfo> = Cluster::as_member()?.ask(async |client| client.get(ETCD_MEMBERS).await)?;
    let row = |member: &EtcdMemberInfo| {
        let [voter, leader, healthy] = [member.voter, member.leader, member.healthy].map(yes_or_no);
        [member.name.clone(), member.id.clone(), voter, leader, healthy]
    };
    listing.print(&members, |members| table(["NAME", "ID", "VOTER", "LEADER", "HEALTHY"], members.iter().map(row)))
}
