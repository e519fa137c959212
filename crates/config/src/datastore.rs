//! Datastores: extra etcd clusters on the controllers.

use std::{collections::BTreeMap, fmt, net::IpAddr, str::FromStr};

use arrayvec::ArrayString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Arg, Component, Etcd, Overrides, schema};

const LONGEST_NAME: usize = 24;

/// Appears in the names of files, of a component and of Kubernetes objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DatastoreName(ArrayString<LONGEST_NAME>);

/// One of the etcd clusters on the controllers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EtcdCluster {
    /// It holds Kubernetes' objects and the cluster record.
    Main,
    Datastore(DatastoreName),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Datastore {
    /// The datastore's client port, on every controller.
    pub client_port: u16,
    /// The datastore's peer port, on every controller.
    pub peer_port: u16,
    /// Store Kubernetes events in this datastore instead of the main etcd.
    #[serde(default)]
    pub kubernetes_events: bool,
    /// Exposes the datastore to pods, through the Service `NAME-etcd` and the Secret `NAME-etcd-secrets` in
    /// kube-system.
    #[serde(default)]
    pub service: Option<DatastoreService>,
    /// Flags for the datastore's members, written as under `components`. Nothing is inherited from `components.etcd`.
    #[serde(default)]
    pub args: BTreeMap<String, Arg>,
    /// Environment variables for the datastore's members.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, schema::Text>")]
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DatastoreService {
    /// An address in the Service range. It is fixed, because a CNI needs it before cluster DNS can run.
    pub address: IpAddr,
}

impl Datastore {
    pub fn overrides(&self) -> Overrides {
        Overrides { args: self.args.clone(), env: self.env.clone(), ..Overrides::default() }
    }
}

impl Etcd {
    /// The datastore that holds Kubernetes' events, if there is one.
    pub fn events_datastore(&self) -> Option<DatastoreName> {
        self.datastores.iter().find(|(_, datastore)| datastore.kubernetes_events).map(|(name, _)| *name)
    }
}

impl DatastoreName {
    /// The datastore's path in the config.
    pub fn path(self) -> String {
        format!("etcd.datastores.{self}")
    }
}

impl FromStr for DatastoreName {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let is_label = text.starts_with(|first: char| first.is_ascii_lowercase())
            && !text.ends_with('-')
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        match ArrayString::from(text) {
            Ok(name) if is_label && !text.starts_with("auxiliary") => Ok(Self(name)),
            _ => Err(format!(
                "`{}` cannot name a datastore; use up to {LONGEST_NAME} lower-case letters, digits and inner dashes, \
                 beginning with a letter and not with `auxiliary`",
                text.escape_debug()
            )),
        }
    }
}

impl TryFrom<String> for DatastoreName {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<DatastoreName> for String {
    fn from(name: DatastoreName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for DatastoreName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl EtcdCluster {
    /// The component by which a controller is a permanent member.
    pub fn component(self) -> Component {
        match self {
            Self::Main => Component::Etcd,
            Self::Datastore(name) => Component::Datastore(name),
        }
    }
}

impl fmt::Display for EtcdCluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.component().fmt(f)
    }
}
