//! CAs, certificates, kubeconfigs and sealed secrets. No I/O: the time comes in as an argument.

mod certificate_spec;
mod details;
mod kubeconfig;
mod node_key;
mod own;
mod seal;
mod secrets;
mod token;

pub use certificate_spec::*;
pub use details::*;
pub use kubeconfig::*;
pub use node_key::*;
pub use own::*;
pub use seal::*;
pub use secrets::*;
pub use token::*;

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use ring::rand::{SecureRandom, SystemRandom};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make or read a key or certificate: {0}")]
    X509(#[from] rcgen::Error),
    #[error("the system gives no random numbers")]
    NoRandomness,
    #[error("the cluster's secrets lack {0}")]
    Missing(String),
    #[error("the system's clock or the certificate lifetime is out of range")]
    Time,
    #[error("the data is damaged, or was sealed with another cluster's key")]
    Unsealable,
    #[error("the {0} CA {1}")]
    Unfit(CertificateAuthority, Unfit),
    #[error("the service account key is no unencrypted RSA or ECDSA key in PKCS #8")]
    ServiceAccountKey,
}

pub fn random<const BYTES: usize>() -> Result<[u8; BYTES], Error> {
    let mut bytes = [0; BYTES];
    SystemRandom::new().fill(&mut bytes).map_err(|_| Error::NoRandomness)?;
    Ok(bytes)
}

/// P-256 is explicit because rcgen's default is P-384, which makes every handshake and token many times slower.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

/// A new ID for a cluster or a node.
pub fn random_id() -> Result<String, Error> {
    random::<16>().map(hex::encode)
}

fn timestamp(unix_seconds: i64) -> Result<time::OffsetDateTime, Error> {
    time::OffsetDateTime::from_unix_timestamp(unix_seconds).map_err(|_| Error::Time)
}
