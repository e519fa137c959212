//! How a controller admits a host that presents the key of its built file.

use std::net::SocketAddr;

use evenkeel_api::{
    membership::{Identity, Membership, Role},
    node_api::{Change, Code, NodeRequest, Refusal, TokenRequest},
};
use evenkeel_config::{Cluster, Config, Secret, Sha256};
use evenkeel_pki::NodeKey;
use serde::{Deserialize, Serialize};

use crate::membership::tokens;

/// Long enough to wait out a rollout that begins just after the token is made.
const TOKEN_SECONDS: u64 = 3600;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(flatten)]
    pub identity: Identity,
    pub role: Role,
}

impl Claim {
    /// The key is valid only for this name, address and role. Built files hold it, so its derivation must never change.
    pub fn key(&self, hosts_key: &Secret) -> NodeKey {
        NodeKey::derive(
            hosts_key,
            &format!("evenkeel host {} {} {}", self.role, self.identity.address, self.identity.name),
        )
    }

    /// `proved` is the digest of the caller's key.
    pub fn check_key(&self, cluster: &Cluster, proved: Sha256) -> Result<(), Refusal> {
        let wanted = cluster.keys.hosts.as_ref().and_then(|hosts_key| self.key(hosts_key).digest().ok());
        if wanted == Some(proved) {
            return Ok(());
        }
        Err(Code::Token
            .because("the cluster does not accept this file's key")
            .hint("build the file again, from the site and the secrets that were last applied"))
    }

    /// Where the host must answer.
    pub fn listed_at(&self, config: &Config) -> Result<SocketAddr, Refusal> {
        let Identity { name, address, .. } = &self.identity;
        let mut listed = config.nodes.iter().filter(|node| self.role.is(node.role));
        if listed.any(|node| node.name.as_ref() == Some(name) && node.address == Some(*address)) {
            return Ok((*address, config.cluster.api.node_api_port).into());
        }
        Err(Code::Forbidden
            .because(format!("the cluster has no Node document for the {} {name} at {address}", self.role))
            .hint("run `evenkeel apply -c SITE` on a controller"))
    }

    /// The removal of the node that this host was before it was wiped. The caller must have answered at its address.
    pub fn predecessor(&self, membership: &Membership) -> Result<Option<NodeRequest>, Refusal> {
        let Identity { name, address, .. } = &self.identity;
        match membership.named(name) {
            Some(other) if other.identity.address != *address => Err(Code::Conflict
                .because(format!("the cluster's {name} is at {}, and may be alive", other.identity.address))
                .hint(format!("if it is gone, run `evenkeel node remove {name}` on a controller"))),
            found => {
                Ok(found.map(|_| NodeRequest { node: name.clone(), id: None, change: Change::Leave { drain: false } }))
            }
        }
    }

    /// One for each host, so that no file can use up the cluster's room for tokens.
    pub fn token_id(&self) -> String {
        hex::encode(&evenkeel_pki::sha256(self.identity.name.as_bytes()).0[..4])
    }
}

/// Puts a new token in the place of the host's last one.
pub fn issue(membership: &mut Membership, claim: &Claim, hash: Sha256, now: i64) -> Result<(), Refusal> {
    let id = claim.token_id();
    let order = TokenRequest { role: claim.role, ttl_seconds: TOKEN_SECONDS, uses: Some(1) };
    membership.tokens.remove(&id);
    tokens::create(membership, &order, &id, hash, now)
}
