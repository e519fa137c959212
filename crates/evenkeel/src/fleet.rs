//! Talking to each node's own agent, which works without etcd and the API server.

use std::time::Duration;

use evenkeel_api::{
    diagnosis::printable,
    inspection::Contact,
    membership::Role,
    node_api::{DIRECTORY, ETCD_MEMBERS, EtcdMemberInfo, Refusal},
};
use evenkeel_transport::{Client, Error};
use futures::{StreamExt, stream};

use crate::{cluster::Cluster, failure::Failure};

/// A controller first waits for etcd, and then answers from what it last knew.
const CONTROLLER_ANSWERS_WITHIN: Duration = Duration::from_secs(12);
const ASKED_AT_ONCE: usize = 32;
/// For a log with its predecessor, or a node's part of a support bundle. Ask only one node at a time for so much.
pub const LARGE_ANSWER: usize = 64 << 20;

pub struct Fleet {
    pub cluster: Cluster,
    /// This node is among them.
    pub contacts: Vec<Contact>,
    /// Why `contacts` lacks the other workers, if it does.
    pub gap: Option<String>,
}

impl Fleet {
    pub fn of(mut cluster: Cluster) -> Self {
        match cluster.ask_once(CONTROLLER_ANSWERS_WITHIN, async |client| client.get(DIRECTORY).await) {
            Ok(contacts) => Self { cluster, contacts, gap: None },
            Err(why) => {
                let contacts = cluster.node.cluster.membership_view.iter().flat_map(|view| view.contacts()).collect();
                let gap = format!("only the controllers are known, and not the other workers: {why}");
                Self { cluster, contacts, gap: Some(gap) }
            }
        }
    }

    /// The nodes that this one may query. A worker may query no other.
    pub fn others(&self) -> Vec<&Contact> {
        if self.cluster.node.role != Role::Controller {
            return Vec::new();
        }
        self.contacts.iter().filter(|contact| !self.cluster.is_this_node(&contact.name)).collect()
    }

    pub fn named(&self, name: &str) -> Result<&Contact, Failure> {
        self.contacts.iter().find(|contact| contact.name == name).ok_or_else(|| match &self.gap {
            Some(gap) => Failure::new(format!("cannot find the node {name}")).details([gap.clone()]),
            None => Failure::bad_input(format!("there is no node {name}")).hint("`evenkeel node list` names them"),
        })
    }

    pub async fn ask<T>(
        &self,
        contact: &Contact,
        timeout: Duration,
        call: impl AsyncFn(Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let client = Client::to_node(&self.cluster.node.key, contact.key, contact.endpoints.node_api);
        let client = client.map_err(|error| Error::Unreachable(format!("{error:#}")))?;
        call(client.with_answer_timeout(timeout)).await.map_err(|error| match error {
            Error::Refused(Refusal { code, diagnosis }) => Error::Refused(code.because(printable(&diagnosis.message))),
            other => other,
        })
    }

    /// In the order of [`Self::others`].
    pub async fn ask_others<T>(
        &self,
        timeout: Duration,
        call: impl AsyncFn(&Contact, Client) -> Result<T, Error>,
    ) -> Vec<(&Contact, Result<T, Error>)> {
        let ask =
            async |contact| (contact, self.ask(contact, timeout, async |client| call(contact, client).await).await);
        stream::iter(self.others()).map(ask).buffered(ASKED_AT_ONCE).collect().await
    }
}

impl Cluster {
    /// Empty if no controller can tell. Without a quorum, none is healthy.
    pub fn etcd_members(&mut self) -> Vec<EtcdMemberInfo> {
        if self.node.role == Role::Worker {
            return Vec::new();
        }
        self.ask_once(CONTROLLER_ANSWERS_WITHIN * 2, async |client| client.get(ETCD_MEMBERS).await).unwrap_or_default()
    }
}
