//! The fields of a parsed certificate.

use evenkeel_config::Sha256;
use x509_parser::pem::parse_x509_pem;

use crate::sha256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Details {
    pub subject: String,
    pub issuer: String,
    pub is_self_signed: bool,
    /// Both in Unix seconds.
    pub not_before: i64,
    pub not_after: i64,
    /// The digests of the certificate and of its public key.
    pub digest: Sha256,
    pub key: Sha256,
}

impl Details {
    /// Parses the first certificate in `pem`.
    pub fn of(pem: &str) -> Option<Self> {
        let (_, pem) = parse_x509_pem(pem.as_bytes()).ok()?;
        let certificate = pem.parse_x509().ok()?;
        Some(Self {
            subject: certificate.subject().to_string(),
            issuer: certificate.issuer().to_string(),
            is_self_signed: certificate.subject() == certificate.issuer(),
            not_before: certificate.validity().not_before.timestamp(),
            not_after: certificate.validity().not_after.timestamp(),
            digest: sha256(&pem.contents),
            key: sha256(certificate.public_key().raw),
        })
    }

    /// Whether a client that trusts one of the two would accept what the other has signed.
    pub fn is_akin_to(&self, other: &Self) -> bool {
        let descends = |child: &Self, parent: &Self| !child.is_self_signed && child.issuer == parent.subject;
        self.key == other.key || descends(self, other) || descends(other, self)
    }

    /// Whether what one of the two CAs has signed is valid under the other.
    pub fn is_same_ca(&self, other: &Self) -> bool {
        (&self.subject, self.key) == (&other.subject, other.key)
    }
}
