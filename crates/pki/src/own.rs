//! CAs that the operator supplies.

use std::{collections::BTreeSet, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use evenkeel_config::{CaName, OwnCa, Secret};
use rcgen::KeyPair;
use ring::signature::RsaKeyPair;
use x509_parser::{
    pem::{Pem, parse_x509_pem},
    prelude::{FromDer, SubjectPublicKeyInfo},
};

use crate::{CertificateAuthority, CertificateSpec, Credential};

/// Why a CA that the operator supplies cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("has no certificate that can be read")]
    NoCertificate,
    #[error("has no key that can be read")]
    NoKey,
    #[error("has a key that belongs to none of its certificates")]
    OtherKey,
    #[error("has a certificate that may not sign others")]
    NoCa,
    #[error("has a subject that cannot be repeated exactly in what it signs")]
    OddSubject,
    #[error("has the key of another of the cluster's CAs, or one of the two has signed the other")]
    Shared,
}

impl Unfit {
    pub fn hint(self) -> &'static str {
        match self {
            Self::NoCertificate => "give it in PEM, under `certificate` or `certificateFile`",
            Self::NoKey => {
                "give an unencrypted PKCS #8 key under `key` or `keyFile`; `openssl pkcs8 -topk8 -nocrypt` makes one"
            }
            Self::OtherKey => "give the key with which the certificate was requested",
            Self::NoCa => "it needs `basicConstraints = CA:TRUE`, and `keyCertSign` if it has a key usage",
            Self::OddSubject => "issue it with a subject in which no attribute appears twice",
            Self::Shared => "keep them apart, or a certificate for one purpose would be accepted for the other",
        }
    }
}

impl From<CaName> for CertificateAuthority {
    fn from(name: CaName) -> Self {
        match name {
            CaName::Kubernetes => Self::Kubernetes,
            CaName::Etcd => Self::Etcd,
            CaName::FrontProxy => Self::FrontProxy,
            CaName::KubeletServing => Self::KubeletServing,
            CaName::NodeApi => Self::NodeApi,
        }
    }
}

/// The key, with only its own certificate. Trusting a parent CA would admit everything else that the parent has signed.
pub fn own_signer(own: &OwnCa) -> Result<Credential, Unfit> {
    let labelled = |text: &str, label: &str| -> Vec<Pem> { blocks(text).filter(|pem| pem.label == label).collect() };
    let certificates = labelled(own.certificate.as_deref().unwrap_or_default(), "CERTIFICATE");
    let parsed: Vec<_> = certificates.iter().filter_map(|pem| Some((pem, pem.parse_x509().ok()?))).collect();
    if parsed.is_empty() {
        return Err(Unfit::NoCertificate);
    }
    let key = labelled(own.key.as_ref().map_or("", Secret::expose), "PRIVATE KEY").pop().ok_or(Unfit::NoKey)?;
    let key = armoured(&key);
    let pair = KeyPair::from_pem(&key).map_err(|_| Unfit::NoKey)?;
    let matching = parsed.iter().find(|(_, found)| found.public_key().subject_public_key.data == pair.public_key_raw());
    let (pem, certificate) = matching.ok_or(Unfit::OtherKey)?;
    if !certificate.is_ca() || certificate.key_usage().ok().flatten().is_some_and(|usage| !usage.value.key_cert_sign())
    {
        return Err(Unfit::NoCa);
    }
    let signer = Credential { certificate: armoured(pem), key: Secret::new(key) };
    // Verifiers compare the names byte by byte.
    let issuer = issuer_in_certificates(&signer).ok_or(Unfit::OddSubject)?;
    if issuer == certificate.subject().as_raw() { Ok(signer) } else { Err(Unfit::OddSubject) }
}

/// Whether the private key belongs to the certificate or public key. All are in PEM. `None` if that cannot be
/// determined.
pub fn is_key_of(public: &str, private: &str) -> Option<bool> {
    let public = blocks(public).next()?;
    let public = match public.label.as_str() {
        "CERTIFICATE" => public.parse_x509().ok()?.public_key().subject_public_key.data.to_vec(),
        "PUBLIC KEY" => SubjectPublicKeyInfo::from_der(&public.contents).ok()?.1.subject_public_key.data.to_vec(),
        _ => return None,
    };
    let private = blocks(private).find(|pem| pem.label.ends_with("PRIVATE KEY"))?;
    Some(match private.label.as_str() {
        "RSA PRIVATE KEY" => RsaKeyPair::from_der(&private.contents).ok()?.public().as_ref() == public,
        // The public key is its last field.
        "EC PRIVATE KEY" => private.contents.ends_with(&public),
        _ => KeyPair::from_pem(&armoured(&private)).ok()?.public_key_raw() == public,
    })
}

/// The PEM blocks, up to the first that cannot be parsed.
fn blocks(text: &str) -> impl Iterator<Item = Pem> {
    Pem::iter_from_buffer(text.as_bytes()).map_while(Result::ok)
}

fn issuer_in_certificates(signer: &Credential) -> Option<Vec<u8>> {
    let spec = CertificateSpec {
        ca: CertificateAuthority::Kubernetes,
        common_name: "test".into(),
        organization: None,
        node_group: None,
        client: true,
        names: BTreeSet::new(),
        lifetime: Duration::ZERO,
    };
    let (_, pem) = parse_x509_pem(spec.issue(signer, None, 0).ok()?.certificate.as_bytes()).ok()?;
    Some(pem.parse_x509().ok()?.issuer().as_raw().to_vec())
}

/// Canonical PEM, so that different line endings or comments are not a change.
pub(crate) fn armoured(Pem { label, contents }: &Pem) -> String {
    let lines: String = contents.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

#[cfg(test)]
mod tests {
    use evenkeel_config::Cluster;

    use super::*;
    use crate::{Details, Error, Secrets};

    fn some_ca() -> Credential {
        Secrets::generate(0).unwrap().ca(CertificateAuthority::Kubernetes).unwrap().active.clone()
    }

    fn own(certificate: &str, key: &Secret) -> OwnCa {
        OwnCa { certificate: Some(certificate.into()), key: Some(key.clone()) }
    }

    #[test]
    fn only_the_keys_own_certificate_is_taken_however_the_file_is_written() {
        let signer = some_ca();
        let parent = some_ca();
        let plain = own_signer(&own(&signer.certificate, &signer.key)).unwrap();
        assert_eq!(Details::of(&plain.certificate), Details::of(&signer.certificate));
        for text in [
            format!("{}{}", signer.certificate, parent.certificate),
            format!("{}{}", parent.certificate, signer.certificate),
            format!("subject=ours\n{}{}", signer.key.expose(), signer.certificate).replace('\n', "\r\n"),
        ] {
            assert_eq!(own_signer(&own(&text, &signer.key)), Ok(plain.clone()));
        }
    }

    #[test]
    fn what_cannot_sign_is_refused() {
        let signer = some_ca();
        let other = some_ca();
        assert_eq!(own_signer(&own("junk", &signer.key)), Err(Unfit::NoCertificate));
        assert_eq!(own_signer(&own(&signer.certificate, &Secret::new("junk"))), Err(Unfit::NoKey));
        assert_eq!(own_signer(&own(&signer.certificate, &other.key)), Err(Unfit::OtherKey));
        let key = crate::new_key().unwrap();
        let certificate = rcgen::CertificateParams::default().self_signed(&key).unwrap().pem();
        assert_eq!(own_signer(&own(&certificate, &Secret::new(key.serialize_pem()))), Err(Unfit::NoCa));
    }

    #[test]
    fn one_key_cannot_serve_two_cas() {
        let signer = some_ca();
        let mut cluster = Cluster::default();
        let names = [CaName::Kubernetes, CaName::Etcd];
        cluster.certificates.cas = names.map(|name| (name, own(&signer.certificate, &signer.key))).into();
        let adopted = Secrets::generate(0).unwrap().adopt(&cluster);
        assert!(matches!(adopted, Err(Error::Unfit(_, Unfit::Shared))));
    }

    #[test]
    fn one_ca_cannot_be_the_parent_of_another() {
        let parent = some_ca();
        let key = crate::new_key().unwrap();
        let mut cluster = Cluster::default();
        let parent_key = rcgen::KeyPair::from_pem(parent.key.expose()).unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let issuer = rcgen::Issuer::from_ca_cert_pem(&parent.certificate, parent_key).unwrap();
        let child = own(&params.signed_by(&key, &issuer).unwrap().pem(), &Secret::new(key.serialize_pem()));
        cluster.certificates.cas.insert(CaName::Kubernetes, child);
        assert!(Secrets::generate(0).unwrap().adopt(&cluster).is_ok());
        cluster.certificates.cas.insert(CaName::Etcd, own(&parent.certificate, &parent.key));
        assert!(matches!(Secrets::generate(0).unwrap().adopt(&cluster), Err(Error::Unfit(_, Unfit::Shared))));
    }
}
