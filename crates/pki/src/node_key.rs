//! The key that identifies a node on the node API, and the certificates that wrap it for TLS.

use evenkeel_config::{Secret, Sha256};
use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, PublicKeyData};
use ring::hmac;
use serde::{Deserialize, Serialize};
use x509_parser::{parse_x509_certificate, pem::Pem};

use crate::{Credential, Error, new_key, own::armoured};

const NODE: &str = "evenkeel-node";
/// Part of the protocol: only a certificate with this common name counts as a controller's, whatever else the CA signs.
const CONTROLLER: &str = "evenkeel-controller";

/// A private key in PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeKey(Secret);

/// What a certificate chain proves of a server that holds the key of its first certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyStatus {
    Controller,
    /// It shows a CA that is not pinned.
    OtherCluster,
    NoController,
}

impl NodeKey {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(Secret::new(new_key()?.serialize_pem())))
    }

    /// The same secret and purpose always give the same key. One derived key reveals nothing about another.
    pub fn derive(secret: &Secret, purpose: &str) -> Self {
        /// PKCS #8 for Ed25519, up to the seed. Unlike a P-256 key, this one needs no public half beside it.
        const HEAD: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
        let seed =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.expose().trim().as_bytes()), purpose.as_bytes());
        Self(Secret::new(armoured(&Pem { label: "PRIVATE KEY".into(), contents: [&HEAD, seed.as_ref()].concat() })))
    }

    /// The digest of the public key.
    pub fn digest(&self) -> Result<Sha256, Error> {
        Ok(sha256(&self.pair()?.subject_public_key_info()))
    }

    pub fn expose_pem(&self) -> &str {
        self.0.expose()
    }

    pub fn expose_pkcs8(&self) -> Result<Vec<u8>, Error> {
        Ok(self.pair()?.serialize_der())
    }

    /// A chain in DER that proves nothing but the key.
    pub fn own_chain(&self) -> Result<Vec<Vec<u8>>, Error> {
        Ok(vec![params(NODE).self_signed(&self.pair()?)?.der().to_vec()])
    }

    /// A chain in DER that ends in the signer's certificate, because a joining node has only a pin of that.
    pub fn controller_chain(&self, signer: &Credential) -> Result<Vec<Vec<u8>>, Error> {
        let issuer = Issuer::from_ca_cert_pem(&signer.certificate, KeyPair::from_pem(signer.key.expose())?)?;
        let certificate = params(CONTROLLER).signed_by(&self.pair()?, &issuer)?;
        Ok([vec![certificate.der().to_vec()], certificates(&signer.certificate)?].concat())
    }

    fn pair(&self) -> Result<KeyPair, Error> {
        Ok(KeyPair::from_pem(self.0.expose())?)
    }
}

/// The validity stays at rcgen's default of thousands of years. It is never checked, so a wrong clock cannot lock a
/// node out.
fn params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    params
}

/// The digest of each CA's public key.
pub fn pins(ca_pem_bundle: &str) -> Result<Vec<Sha256>, Error> {
    let pin = |der: &Vec<u8>| {
        let (_, certificate) = parse_x509_certificate(der).map_err(|_| rcgen::Error::CouldNotParseCertificate)?;
        Ok(sha256(certificate.public_key().raw))
    };
    certificates(ca_pem_bundle)?.iter().map(pin).collect()
}

/// A CA's certificate is public, so presenting it proves nothing: the CA must have signed `certificate`.
pub fn key_status(certificate: &[u8], cas: &[impl AsRef<[u8]>], pins: &[Sha256]) -> KeyStatus {
    let Ok((_, certificate)) = parse_x509_certificate(certificate) else { return KeyStatus::NoController };
    if !certificate.subject().iter_common_name().any(|name| name.as_str() == Ok(CONTROLLER)) {
        return KeyStatus::NoController;
    }
    let signers: Vec<_> = (cas.iter().filter_map(|der| parse_x509_certificate(der.as_ref()).ok()))
        .filter(|(_, ca)| certificate.verify_signature(Some(ca.public_key())).is_ok())
        .map(|(_, ca)| sha256(ca.public_key().raw))
        .collect();
    if signers.iter().any(|signer| pins.contains(signer)) {
        KeyStatus::Controller
    } else if signers.is_empty() {
        KeyStatus::NoController
    } else {
        KeyStatus::OtherCluster
    }
}

pub fn sha256(bytes: &[u8]) -> Sha256 {
    let mut digest = [0; 32];
    digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    Sha256(digest)
}

/// At least one, in DER.
fn certificates(pem: &str) -> Result<Vec<Vec<u8>>, Error> {
    let blocks: Result<Vec<_>, _> =
        Pem::iter_from_buffer(pem.as_bytes()).map(|block| block.map(|pem| pem.contents)).collect();
    Ok(blocks.ok().filter(|blocks| !blocks.is_empty()).ok_or(rcgen::Error::CouldNotParseCertificate)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CertificateAuthority, Secrets};

    fn signer() -> Credential {
        Secrets::generate(0).unwrap().ca(CertificateAuthority::NodeApi).unwrap().active.clone()
    }

    #[test]
    fn only_a_certificate_that_a_pinned_ca_signed_is_a_controllers() {
        let key = NodeKey::generate().unwrap();
        let ours = signer();
        let theirs = signer();
        let pinned = pins(&format!("{}{}", signer().certificate, ours.certificate)).unwrap();
        let good = key.controller_chain(&ours).unwrap();
        let foreign = key.controller_chain(&theirs).unwrap();
        let own = key.own_chain().unwrap();
        assert_eq!(key_status(&good[0], &good[1..], &pinned), KeyStatus::Controller);
        assert_eq!(key_status(&foreign[0], &foreign[1..], &pinned), KeyStatus::OtherCluster);
        assert_eq!(key_status(&foreign[0], &[&foreign[1], &good[1]], &pinned), KeyStatus::OtherCluster);
        assert_eq!(key_status(&foreign[0], &good[1..], &pinned), KeyStatus::NoController);
        assert_eq!(key_status(&own[0], &own[1..], &pinned), KeyStatus::NoController);
        assert_eq!(key_status(&own[0], &good, &pinned), KeyStatus::NoController);
        assert_eq!(key_status(b"junk", &good, &pinned), KeyStatus::NoController);
    }

    #[test]
    fn a_missing_or_cut_ca_gives_an_error_and_not_an_empty_list() {
        assert!(pins("").is_err() && pins(&signer().certificate[..200]).is_err());
    }

    #[test]
    fn debug_hides_the_key() {
        assert_eq!(format!("{:?}", NodeKey::generate().unwrap()), "NodeKey((hidden))");
    }
}
