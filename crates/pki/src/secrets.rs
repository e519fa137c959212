//! A cluster's CAs and keys, from which every other credential derives.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_config::{Cluster, DatastoreName, EtcdCluster, Secret};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose};
use serde::{Deserialize, Serialize};

use crate::{Details, Error, Unfit, new_key, own_signer, random, random_id, sha256, timestamp};

const CA_LIFETIME: i64 = 30 * 365 * 24 * 3600;
/// The start of 2026. A clock that reads less is wrong, and must not shorten a CA's life.
const EARLIEST_TRUE_TIME: i64 = 1_767_225_600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum CertificateAuthority {
    Kubernetes,
    Etcd,
    FrontProxy,
    /// Apart from the Kubernetes CA, so that no kubelet can pass for the API server.
    KubeletServing,
    NodeApi,
    Datastore(DatastoreName),
}

impl CertificateAuthority {
    /// The CAs that every cluster has.
    pub const ALL: [Self; 5] = [Self::Kubernetes, Self::Etcd, Self::FrontProxy, Self::KubeletServing, Self::NodeApi];

    /// The one that signs for the members and clients of an etcd cluster.
    pub fn of(cluster: EtcdCluster) -> Self {
        match cluster {
            EtcdCluster::Main => Self::Etcd,
            EtcdCluster::Datastore(name) => Self::Datastore(name),
        }
    }

    /// The name of its files, without their ending.
    pub fn file_stem(self) -> String {
        if self == Self::Kubernetes { "ca".into() } else { format!("{self}-ca") }
    }
}

/// Its name where it is stored.
impl fmt::Display for CertificateAuthority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kubernetes => "kubernetes",
            Self::Etcd => "etcd",
            Self::FrontProxy => "front-proxy",
            Self::KubeletServing => "kubelet-serving",
            Self::NodeApi => "node-api",
            Self::Datastore(name) => return write!(f, "datastore-{name}"),
        })
    }
}

impl From<CertificateAuthority> for String {
    fn from(ca: CertificateAuthority) -> Self {
        ca.to_string()
    }
}

impl TryFrom<String> for CertificateAuthority {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        if let Some(name) = text.strip_prefix("datastore-") {
            return name.parse().map(Self::Datastore);
        }
        let known = Self::ALL.into_iter().find(|ca| ca.to_string() == text);
        known.ok_or_else(|| format!("`{}` is not a CA", text.escape_debug()))
    }
}

/// One key that signs or encrypts, and others that are still accepted. Rotation needs no other shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyring<T> {
    pub active: T,
    pub accepted: Vec<T>,
}

impl<T> Keyring<T> {
    pub fn of(active: T) -> Self {
        Self { active, accepted: Vec::new() }
    }

    /// The active key first.
    pub fn all(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.active).chain(&self.accepted)
    }
}

/// A certificate and its key, both in PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub certificate: String,
    pub key: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SymmetricKey {
    pub name: String,
    /// 32 bytes in Base64.
    pub key: Secret,
}

impl SymmetricKey {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self { name: hex::encode(random::<4>()?), key: Secret::new(BASE64_STANDARD.encode(random::<32>()?)) })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Secrets {
    pub cluster_id: String,
    #[serde(rename = "authorities")]
    pub cas: BTreeMap<CertificateAuthority, Keyring<Credential>>,
    /// PEM keys that sign service account tokens.
    pub service_account: Keyring<Secret>,
    /// Encrypts Kubernetes Secrets in etcd.
    pub at_rest: Keyring<SymmetricKey>,
    /// Encrypts the configs in the cluster record.
    pub record: Keyring<SymmetricKey>,
}

impl Secrets {
    pub fn generate(now: i64) -> Result<Self, Error> {
        let cluster_id = random_id()?;
        let ca = |name| Ok((name, Keyring::of(self_signed(name, &cluster_id, now)?)));
        Ok(Self {
            cas: CertificateAuthority::ALL.into_iter().map(ca).collect::<Result<_, Error>>()?,
            service_account: Keyring::of(Secret::new(new_key()?.serialize_pem())),
            at_rest: Keyring::of(SymmetricKey::generate()?),
            record: Keyring::of(SymmetricKey::generate()?),
            cluster_id,
        })
    }

    /// Generates CAs for new datastores, and returns whether there were any. Only a sole controller may do this, or
    /// controllers would disagree. A removed datastore's CA stays, as its data does.
    pub fn complete(&mut self, cluster: &Cluster, now: i64) -> Result<bool, Error> {
        let before = self.cas.len();
        for name in cluster.etcd.datastores.keys().copied().map(CertificateAuthority::Datastore) {
            if let Entry::Vacant(new) = self.cas.entry(name) {
                new.insert(Keyring::of(self_signed(name, &self.cluster_id, now)?));
            }
        }
        Ok(self.cas.len() > before)
    }

    /// Switches to the CAs that the config supplies. A CA that the config no longer names stays in use.
    pub fn adopt(&mut self, cluster: &Cluster) -> Result<(), Error> {
        for (name, own) in &cluster.certificates.cas {
            let name = CertificateAuthority::from(*name);
            let signer = own_signer(own).map_err(|why| Error::Unfit(name, why))?;
            self.cas.insert(name, Keyring::of(signer));
        }
        let details = |ring: &Keyring<Credential>| Details::of(&ring.active.certificate);
        for name in cluster.certificates.cas.keys().copied().map(CertificateAuthority::from) {
            let own = details(self.ca(name)?);
            let mut others = self.cas.iter().filter(|(other, _)| **other != name).filter_map(|(_, ring)| details(ring));
            if own.is_some_and(|own| others.any(|other| own.is_akin_to(&other))) {
                return Err(Error::Unfit(name, Unfit::Shared));
            }
        }
        Ok(())
    }

    /// Takes the config's CAs and keys. The keys are for a cluster that is not bootstrapped yet.
    pub fn seed(&mut self, cluster: &Cluster) -> Result<(), Error> {
        if let Some(key) = &cluster.keys.service_account {
            self.service_account = Keyring::of(service_account_key(key)?);
        }
        if let Some(key) = cluster.keys.encryption.as_ref().map(|key| Secret::new(key.expose().trim())) {
            // The name is in each stored Secret, so the same key must always have the same one.
            let name = hex::encode(&sha256(key.expose().as_bytes()).0[..4]);
            self.at_rest = Keyring::of(SymmetricKey { name, key });
        }
        self.adopt(cluster)
    }

    pub fn ca(&self, name: CertificateAuthority) -> Result<&Keyring<Credential>, Error> {
        self.cas.get(&name).ok_or_else(|| Error::Missing(name.file_stem()))
    }

    /// Every certificate of the CA that is to be trusted, in PEM.
    pub fn trusted(&self, name: CertificateAuthority) -> Result<String, Error> {
        Ok(self.ca(name)?.all().map(|signer| signer.certificate.as_str()).collect())
    }

    /// The public keys that verify service account tokens, in PEM.
    pub fn service_account_verifiers(&self) -> Result<String, Error> {
        self.service_account.all().map(|key| Ok(KeyPair::from_pem(key.expose())?.public_key_pem())).collect()
    }
}

/// The operator's key as we store it. Kubernetes cannot sign tokens with Ed25519.
pub fn service_account_key(given: &Secret) -> Result<Secret, Error> {
    let key = KeyPair::from_pem(given.expose()).ok().filter(|key| !key.is_compatible(&rcgen::PKCS_ED25519));
    key.map(|key| Secret::new(key.serialize_pem())).ok_or(Error::ServiceAccountKey)
}

fn self_signed(name: CertificateAuthority, cluster_id: &str, now: i64) -> Result<Credential, Error> {
    new_ca(&format!("evenkeel-{}", name.file_stem()), cluster_id, now)
}

/// A root that lasts 30 years.
pub fn new_ca(common_name: &str, organization: &str, now: i64) -> Result<Credential, Error> {
    let key = new_key()?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, organization);
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    // Valid from the epoch, because a CA cannot be reissued when a wrong clock is corrected.
    params.not_before = timestamp(0)?;
    params.not_after = timestamp(now.max(EARLIEST_TRUE_TIME).saturating_add(CA_LIFETIME))?;
    Ok(Credential { certificate: params.self_signed(&key)?.pem(), key: Secret::new(key.serialize_pem()) })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_ca_has_its_own_key_and_debug_shows_none() {
        let secrets = Secrets::generate(0).unwrap();
        let keys: BTreeSet<_> = secrets.cas.values().map(|ring| ring.active.key.expose()).collect();
        assert_eq!(keys.len(), 5);
        let shown = format!("{secrets:?}");
        assert!(!shown.contains("PRIVATE") && !shown.contains(secrets.at_rest.active.key.expose()));
    }

    #[test]
    fn a_datastore_gets_its_ca_once_and_keeps_it() {
        let mut secrets = Secrets::generate(0).unwrap();
        let mut cluster = Cluster::default();
        cluster.etcd.datastores.insert("calico".parse().unwrap(), Default::default());
        assert!(secrets.complete(&cluster, 0).unwrap());
        let stored = serde_json::to_value(&secrets).unwrap();
        assert!(!secrets.complete(&cluster, 0).unwrap() && !secrets.complete(&Cluster::default(), 0).unwrap());
        let names: BTreeSet<_> = stored["authorities"].as_object().unwrap().keys().map(String::as_str).collect();
        let expected = ["datastore-calico", "etcd", "front-proxy", "kubelet-serving", "kubernetes", "node-api"];
        assert_eq!(names, expected.into());
        assert_eq!(serde_json::from_value::<Secrets>(stored).unwrap(), secrets);
    }
}
