//! Issues certificates, and decides when one must be reissued.

use std::{collections::BTreeSet, fmt, net::IpAddr, time::Duration};

use evenkeel_config::Secret;
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData, SerialNumber, SubjectPublicKeyInfo,
};
use x509_parser::{
    certificate::X509Certificate, extensions::GeneralName, pem::parse_x509_pem, x509::AttributeTypeAndValue,
};

use crate::{CertificateAuthority, Credential, Details, Error, new_key, random, timestamp};

/// A peer whose clock is behind by up to this many seconds still accepts a new certificate.
const BACKDATE: i64 = 3600;

/// Everything that a certificate says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateSpec {
    pub ca: CertificateAuthority,
    pub common_name: String,
    /// Kubernetes reads it as the holder's group.
    pub organization: Option<String>,
    /// A second group, which distinguishes this node from an earlier one of the same name.
    pub node_group: Option<String>,
    pub client: bool,
    /// The DNS names and addresses that it serves under. With none, it cannot serve.
    pub names: BTreeSet<String>,
    pub lifetime: Duration,
}

/// Why a certificate is reissued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reissue {
    Unreadable,
    OtherKey,
    OtherIssuer,
    InputsChanged,
    NotYetValid,
    Due,
    Asked,
}

impl CertificateSpec {
    /// Keeps `key` if it is usable, so that renewal replaces one file and no reader sees half of a pair.
    pub fn issue(&self, signer: &Credential, key: Option<&str>, now: i64) -> Result<Credential, Error> {
        let key = kept_or_new(key)?;
        Ok(Credential { certificate: self.certify(signer, &key, now)?, key: Secret::new(key.serialize_pem()) })
    }

    /// The certificate for a key that stays with its holder.
    pub fn sign(&self, signer: &Credential, public_key: &str, now: i64) -> Result<String, Error> {
        self.certify(signer, &SubjectPublicKeyInfo::from_pem(public_key)?, now)
    }

    fn certify(&self, signer: &Credential, key: &impl PublicKeyData, now: i64) -> Result<String, Error> {
        let mut params = CertificateParams::new(Vec::from_iter(self.names.iter().cloned()))?;
        params.distinguished_name = DistinguishedName::new();
        if let Some(organization) = &self.organization {
            params.distinguished_name.push(DnType::OrganizationName, organization);
        }
        if let Some(group) = &self.node_group {
            // rcgen keeps one value for each type, so the second organization goes by its number.
            params.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 10]), group);
        }
        params.distinguished_name.push(DnType::CommonName, &self.common_name);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        if self.client {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        }
        if !self.names.is_empty() {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        params.use_authority_key_identifier_extension = true;
        params.serial_number = Some(SerialNumber::from_slice(&random::<16>()?));
        params.not_before = timestamp(now.saturating_sub(BACKDATE))?;
        params.not_after = timestamp(now.saturating_add(self.lifetime_seconds()))?;
        let issuer = Issuer::from_ca_cert_pem(&signer.certificate, KeyPair::from_pem(signer.key.expose())?)?;
        // With its intermediate, a client that trusts only the operator's root can verify it.
        let is_intermediate = Details::of(&signer.certificate).is_some_and(|signer| !signer.is_self_signed);
        Ok(params.signed_by(key, &issuer)?.pem() + if is_intermediate { &signer.certificate } else { "" })
    }

    /// Why `found` must be reissued, or `None` if it is still good. `ca` is PEM, with the active certificate first.
    pub fn reissue(&self, ca: &str, found: &Credential, now: i64) -> Option<Reissue> {
        let pem = |text: &str| parse_x509_pem(text.as_bytes()).ok().map(|(_, pem)| pem);
        let (Some(certificate), Some(issuer)) = (pem(&found.certificate), pem(ca)) else {
            return Some(Reissue::Unreadable);
        };
        let (Ok(certificate), Ok(issuer), Ok(key)) =
            (certificate.parse_x509(), issuer.parse_x509(), KeyPair::from_pem(found.key.expose()))
        else {
            return Some(Reissue::Unreadable);
        };
        let from = certificate.validity().not_before.timestamp();
        let until = certificate.validity().not_after.timestamp();
        if certificate.public_key().subject_public_key.data != key.public_key_raw() {
            Some(Reissue::OtherKey)
        } else if certificate.verify_signature(Some(issuer.public_key())).is_err() {
            Some(Reissue::OtherIssuer)
        } else if !self.describes(&certificate) || until - from - BACKDATE != self.lifetime_seconds() {
            Some(Reissue::InputsChanged)
        } else if now < from {
            Some(Reissue::NotYetValid)
        } else if now >= until - self.lifetime_seconds() / 3 {
            Some(Reissue::Due)
        } else {
            None
        }
    }

    fn lifetime_seconds(&self) -> i64 {
        self.lifetime.as_secs().try_into().unwrap_or(i64::MAX)
    }

    fn describes(&self, found: &X509Certificate) -> bool {
        let text =
            |value: Option<&AttributeTypeAndValue>| value.and_then(|value| value.as_str().ok()).map(String::from);
        let names = found.subject_alternative_name().ok().flatten();
        let names: BTreeSet<_> = names.iter().flat_map(|names| &names.value.general_names).map(name_text).collect();
        let wanted = self.names.iter().map(|name| name.parse::<IpAddr>().map_or(name.clone(), |ip| ip.to_string()));
        text(found.subject().iter_common_name().next()).as_ref() == Some(&self.common_name)
            && (found.subject().iter_organization().filter_map(|group| group.as_str().ok()))
                .eq(self.organization.iter().chain(&self.node_group))
            && found.extended_key_usage().ok().flatten().is_some_and(|usage| usage.value.client_auth == self.client)
            && names == wanted.collect()
    }
}

impl Details {
    /// How long a certificate of ours was issued for.
    pub fn lifetime(&self) -> Duration {
        Duration::from_secs((self.not_after - self.not_before - BACKDATE).try_into().unwrap_or(0))
    }

    /// When a certificate of ours is issued again, in Unix seconds.
    pub fn renews_at(&self) -> i64 {
        self.not_after.saturating_sub_unsigned(self.lifetime().as_secs() / 3)
    }
}

fn kept_or_new(key: Option<&str>) -> Result<KeyPair, Error> {
    Ok(key.and_then(|pem| KeyPair::from_pem(pem).ok()).map_or_else(new_key, Ok)?)
}

/// A key and its public half, both in PEM, for a certificate that is signed elsewhere. It keeps `key` if that is usable.
pub fn key_for_signing(key: &str) -> Result<(Secret, String), Error> {
    let key = kept_or_new(Some(key))?;
    Ok((Secret::new(key.serialize_pem()), key.public_key_pem()))
}

fn name_text(name: &GeneralName) -> String {
    match name {
        GeneralName::DNSName(name) => (*name).into(),
        GeneralName::IPAddress(bytes) => (<[u8; 4]>::try_from(*bytes).map(IpAddr::from))
            .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
            .map_or_else(|_| name.to_string(), |address| address.to_string()),
        other => other.to_string(),
    }
}

impl fmt::Display for Reissue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unreadable => "it was missing or damaged",
            Self::OtherKey => "it did not match its key",
            Self::OtherIssuer => "another CA had signed it",
            Self::InputsChanged => "its names or its lifetime changed",
            Self::NotYetValid => "the clock went back",
            Self::Due => "two thirds of its life had passed",
            Self::Asked => "the operator asked for that",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Secrets;

    const NOW: i64 = 1_800_000_000;

    fn spec() -> CertificateSpec {
        CertificateSpec {
            node_group: Some("evenkeel:node:1".into()),
            ca: CertificateAuthority::Kubernetes,
            common_name: "system:node:n1".into(),
            organization: Some("system:nodes".into()),
            client: true,
            names: ["n1", "*.example.test", "192.0.2.1", "2001:DB8:0::1"].map(String::from).into(),
            lifetime: Duration::from_secs(900),
        }
    }

    fn signer() -> Credential {
        Secrets::generate(NOW).unwrap().ca(CertificateAuthority::Kubernetes).unwrap().active.clone()
    }

    #[test]
    fn a_certificate_is_kept_for_two_thirds_of_its_life() {
        let signer = signer();
        let issued = spec().issue(&signer, None, NOW).unwrap();
        let at = |now| spec().reissue(&signer.certificate, &issued, now);
        assert_eq!([at(NOW), at(NOW + 599), at(NOW - BACKDATE)], [None; 3]);
        assert_eq!([at(NOW + 600), at(NOW - BACKDATE - 1)], [Some(Reissue::Due), Some(Reissue::NotYetValid)]);
    }

    #[test]
    fn every_input_counts() {
        let signer = signer();
        let issued = spec().issue(&signer, None, NOW).unwrap();
        for changed in [
            CertificateSpec { common_name: "other".into(), ..spec() },
            CertificateSpec { organization: None, ..spec() },
            CertificateSpec { node_group: Some("evenkeel:node:2".into()), ..spec() },
            CertificateSpec { client: false, ..spec() },
            CertificateSpec { names: ["n1".into()].into(), ..spec() },
            CertificateSpec { lifetime: Duration::from_secs(901), ..spec() },
        ] {
            assert_eq!(changed.reissue(&signer.certificate, &issued, NOW), Some(Reissue::InputsChanged), "{changed:?}");
        }
        assert_eq!(spec().reissue(&self::signer().certificate, &issued, NOW), Some(Reissue::OtherIssuer));
        let other_key = Credential { key: signer.key.clone(), ..issued };
        assert_eq!(spec().reissue(&signer.certificate, &other_key, NOW), Some(Reissue::OtherKey));
    }

    #[test]
    fn a_cut_off_file_is_replaced_and_a_good_key_is_kept() {
        let signer = signer();
        let issued = spec().issue(&signer, None, NOW).unwrap();
        for length in [0, 1, 40, 200] {
            let cut = Credential { certificate: issued.certificate[..length].into(), key: issued.key.clone() };
            assert_eq!(spec().reissue(&signer.certificate, &cut, NOW), Some(Reissue::Unreadable));
            assert_ne!(spec().issue(&signer, Some(&issued.key.expose()[..length]), NOW).unwrap().key, issued.key);
        }
        assert_eq!(spec().issue(&signer, Some(issued.key.expose()), NOW).unwrap().key, issued.key);
    }

    #[test]
    fn a_certificate_that_was_signed_elsewhere_fits_its_key() {
        let signer = signer();
        let (key, public) = key_for_signing("").unwrap();
        let signed = Credential { certificate: spec().sign(&signer, &public, NOW).unwrap(), key: key.clone() };
        assert_eq!(spec().reissue(&signer.certificate, &signed, NOW), None);
        assert_eq!(key_for_signing(key.expose()).unwrap(), (key, public));
        assert!(spec().sign(&signer, "no key", NOW).is_err());
    }
}
