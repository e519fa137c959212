//! `evenkeel etcd`.

use evenkeel_plan::node_api::{ETCD_MEMBERS, EtcdMember};

use crate::{
    cluster::Cluster,
    failure::Outcome,
    listing::{Listing, table, yes_or_no},
};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List etcd's members
    Members(Listing),
}

impl Action {
    pub fn run(self) -> Outcome {
        let Self::Members(listing) = self;
        let members: Vec<EtcdMember> = Cluster::as_member()?.ask(async |client| client.get(ETCD_MEMBERS).await)?;
        let row = |member: &EtcdMember| {
            let [voter, leader, healthy] = [member.voter, member.leader, member.healthy].map(yes_or_no);
            [member.name.clone(), member.id.clone(), voter, leader, healthy]
        };
        listing.print(&members, |members| table(["NAME", "ID", "VOTER", "LEADER", "HEALTHY"], members.iter().map(row)))
    }
}
