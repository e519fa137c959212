//! The node API's TLS: which certificate is presented, and which peers are accepted.

use std::sync::Arc;

use anyhow::Result;
use evenkeel_config::Sha256;
use evenkeel_pki::{Credential, KeyStatus, NodeKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime},
    server::{
        ParsedCertificate,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    version::TLS13,
};

/// The ways in which a server can fail verification. [`crate::dial`] turns them into messages.
pub(crate) const OTHER_CLUSTER: CertificateError = CertificateError::UnknownIssuer;
pub(crate) const NO_CONTROLLER: CertificateError = CertificateError::InvalidPurpose;
pub(crate) const OTHER_NODE: CertificateError = CertificateError::NotValidForName;

/// The certificate that a server presents.
#[derive(Clone)]
pub struct ServerIdentity {
    pub(crate) config: Arc<ServerConfig>,
    pub(crate) key: Sha256,
}

impl ServerIdentity {
    pub fn own(key: &NodeKey) -> Result<Self> {
        Self::of(key, key.own_chain()?)
    }

    pub fn controller(key: &NodeKey, signer: &Credential) -> Result<Self> {
        Self::of(key, key.controller_chain(signer)?)
    }

    fn of(key: &NodeKey, chain: Vec<Vec<u8>>) -> Result<Self> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(AnyKey(provider())))
            .with_single_cert(chain.into_iter().map(Into::into).collect(), private(key)?)?;
        // Every connection proves its key afresh.
        config.send_tls13_tickets = 0;
        Ok(Self { config: Arc::new(config), key: key.digest()? })
    }
}

#[derive(Debug)]
pub(crate) enum Peer {
    Controller {
        pins: Vec<Sha256>,
    },
    Node {
        key: Sha256,
    },
    /// Only to learn its key. Nothing is sent.
    Anyone,
}

/// In TLS 1.3 a client shows its own certificate only once it has accepted the server's.
pub(crate) fn client_config(key: &NodeKey, wanted: Peer) -> Result<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned(provider(), wanted)))
        .with_client_auth_cert(key.own_chain()?.into_iter().map(Into::into).collect(), private(key)?)?;
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Read by the parser that checks the handshake's signature, so that the two cannot disagree on which key it is.
pub(crate) fn key_of(certificate: &CertificateDer) -> Result<Sha256, rustls::Error> {
    Ok(evenkeel_pki::sha256(&ParsedCertificate::try_from(certificate)?.subject_public_key_info()))
}

fn private(key: &NodeKey) -> Result<PrivateKeyDer<'static>> {
    Ok(PrivateKeyDer::Pkcs8(key.expose_pkcs8()?.into()))
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The part that both verifiers share: the peer must hold the key of the certificate that it shows.
macro_rules! proof_of_key {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            verify_tls13_signature(message, certificate, signature, &self.0.signature_verification_algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.0.signature_verification_algorithms.supported_schemes()
        }
    };
}

#[derive(Debug)]
struct Pinned(Arc<CryptoProvider>, Peer);

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        rest: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.1 {
            Peer::Controller { pins } => match evenkeel_pki::key_status(certificate, rest, pins) {
                KeyStatus::Controller => Ok(ServerCertVerified::assertion()),
                KeyStatus::OtherCluster => Err(OTHER_CLUSTER.into()),
                KeyStatus::NoController => Err(NO_CONTROLLER.into()),
            },
            Peer::Node { key } if key_of(certificate)? == *key => Ok(ServerCertVerified::assertion()),
            Peer::Anyone => Ok(ServerCertVerified::assertion()),
            Peer::Node { .. } => Err(OTHER_NODE.into()),
        }
    }

    proof_of_key!();
}

/// Accepts any client key. The routes look it up in the membership.
#[derive(Debug)]
struct AnyKey(Arc<CryptoProvider>);

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    proof_of_key!();
}
