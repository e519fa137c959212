//! The documents that hold secrets, and how the cluster's own reach its config.

use evenkeel_pki::{CertificateAuthority, is_key_of};

use crate::{
    Site,
    config::CLUSTER,
    findings::{Fault, Findings},
    path::Path,
    value::Value,
};

/// The schemas of a public half and of its key.
pub type Pair = [&'static str; 2];

pub const CA: Pair = ["deckhand/CertificateAuthority/v1", "deckhand/CertificateAuthorityKey/v1"];
pub const CERTIFICATE: Pair = ["deckhand/Certificate/v1", "deckhand/CertificateKey/v1"];
pub const KEY_PAIR: Pair = ["deckhand/PublicKey/v1", "deckhand/PrivateKey/v1"];
pub const PASSPHRASE: &str = "deckhand/Passphrase/v1";
/// These are secret under any `storagePolicy`.
pub const PRIVATE: [&str; 4] = [CA[1], CERTIFICATE[1], KEY_PAIR[1], PASSPHRASE];

pub fn is_secret_kind(schema: &str) -> bool {
    PRIVATE.contains(&schema) || [CA[0], CERTIFICATE[0], KEY_PAIR[0]].contains(&schema)
}

/// One of the secrets that every cluster has.
pub struct Standard {
    pub name: String,
    /// Its place in the config.
    pub field: Path,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    CertificateAuthority,
    KeyPair,
    Passphrase,
}

pub fn standard() -> Vec<Standard> {
    let one = |name: &str, field: &[&str], kind| Standard {
        name: format!("evenkeel-{name}"),
        field: Path::of_keys(field),
        kind,
    };
    let cas = CertificateAuthority::ALL.map(String::from);
    let cas = cas.iter().map(|name| one(name, &["certificates", "authorities", name], Kind::CertificateAuthority));
    let keys = [
        one("service-account", &["keys", "serviceAccount"], Kind::KeyPair),
        one("encryption", &["keys", "encryption"], Kind::Passphrase),
        one("hosts", &["keys", "hosts"], Kind::Passphrase),
    ];
    cas.chain(keys).collect()
}

impl Standard {
    /// Whether the Cluster document has it already, itself or as a file's name.
    pub fn is_in(&self, cluster: &Value) -> bool {
        let in_a_file = Path::parse(&format!("{}File", self.field)).unwrap_or_default();
        [&self.field, &in_a_file].iter().any(|field| field.get(cluster).is_some_and(|value| !value.is_null()))
    }

    pub fn value(&self, site: &Site) -> Option<Value> {
        let data = |schema| site.find(schema, &self.name).map(|document| document.data.clone());
        match self.kind {
            // Half a CA goes in too, and is then refused. Otherwise the cluster would quietly make its own.
            Kind::CertificateAuthority => {
                let halves = ["certificate", "key"].into_iter().zip(CA);
                let halves: Vec<_> = halves.filter_map(|(key, schema)| Some((key, data(schema)?))).collect();
                Some(Value::of_entries(halves.first()?.1.line, halves))
            }
            Kind::KeyPair => data(KEY_PAIR[1]),
            Kind::Passphrase => data(PASSPHRASE),
        }
    }
}

/// Substitutes the standard secrets into each Cluster document. This is implicit, because a plain document cannot
/// declare substitutions.
pub fn put_into_cluster(site: &mut Site) {
    let found: Vec<_> = standard().into_iter().filter_map(|secret| Some((secret.value(site)?, secret))).collect();
    for cluster in site.documents.iter_mut().filter(|document| document.id.schema == CLUSTER) {
        for (value, secret) in &found {
            if !secret.is_in(&cluster.data)
                && let Some(place) = secret.field.make(&mut cluster.data, value.line)
            {
                *place = value.clone();
                cluster.rules.is_encrypted = true;
            }
        }
    }
}

pub fn check_pairs(site: &Site, findings: &mut Findings) {
    for Standard { name, kind, .. } in standard().into_iter().filter(|secret| secret.kind != Kind::Passphrase) {
        let [public, private] = if kind == Kind::CertificateAuthority { CA } else { KEY_PAIR };
        if let (Some(alone), None) = (site.find(public, &name), site.find(private, &name)) {
            let hint = "restore it; only for a cluster that is not bootstrapped yet can you delete this half and get a new pair";
            findings.refuse(Fault::new(alone.line, format!("{} has no key", alone.id), hint));
        }
    }
    for [public, private] in [CA, CERTIFICATE, KEY_PAIR] {
        for document in site.documents.iter().filter(|document| document.id.schema == public && !document.is_broken) {
            let Some(key) = site.find(private, &document.id.name) else { continue };
            let its_key = format!("its key {}", findings.lines.reference(key.line, document.line));
            match document.data.text().zip(key.data.text()).and_then(|(public, private)| is_key_of(public, private)) {
                Some(true) => {}
                Some(false) => findings.refuse(Fault::new(
                    document.line,
                    format!("{} does not match {its_key}", document.id),
                    "restore the one that was changed, or delete both and run `evenkeel certs generate`",
                )),
                None => findings.warn(Fault::new(
                    document.line,
                    format!("{} cannot be compared with {its_key}", document.id),
                    "give both in PEM, with the key not encrypted",
                )),
            }
        }
    }
}
