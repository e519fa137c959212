//! The HTTP clients that downloads and S3 use.

use std::{net::IpAddr, sync::OnceLock};

use reqwest::{Client, ClientBuilder, StatusCode};
use url::Url;

use crate::{
    error::{Error, Result},
    request::shown,
};

/// Made on first use and then shared, because each reads all of the system's CA certificates.
#[derive(Default)]
pub(crate) struct Clients {
    direct: OnceLock<Result<Client>>,
    proxied: OnceLock<Result<Client>>,
    is_https_only: bool,
}

impl Clients {
    /// Clients that follow no redirect to plain HTTP.
    pub fn https_only() -> Self {
        Self { is_https_only: true, ..Self::default() }
    }

    pub fn get(&self, url: &Url) -> Result<Client> {
        let build = |builder: ClientBuilder| {
            builder.https_only(self.is_https_only).build().map_err(|error| {
                Error::permanent(format!("cannot set up HTTPS: {}", cause(error)))
                    .with_hint("install the system's CA certificates, or set SSL_CERT_FILE")
            })
        };
        match if is_loopback(url) { &self.direct } else { &self.proxied }.get_or_init(|| build(client_builder(url))) {
            // A host with no CA certificates can still use plain HTTP.
            Err(_) if url.scheme() == "http" => build(client_builder(url).tls_certs_only([])),
            client => client.clone(),
        }
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

pub(crate) fn client_builder(url: &Url) -> ClientBuilder {
    // It fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // The Referer of a redirect would hand the first URL's query to another host.
    let builder = Client::builder().user_agent(concat!("evenkeel/", env!("CARGO_PKG_VERSION"))).referer(false);
    // A connection belongs to the runtime of one download, so none is kept for another.
    let builder = builder.pool_max_idle_per_host(0);
    if is_loopback(url) { builder.no_proxy() } else { builder }
}

/// The error for a status that is no success.
pub(crate) fn refusal(url: &Url, status: StatusCode) -> Error {
    const CHECK_URL: &str = "check the URL and the version; a mirror must serve https://HOST/PATH at MIRROR/HOST/PATH";
    const CHECK_CREDENTIALS: &str = "check the credentials in the URL";
    let message = format!("{} answered {status}", shown(url));
    match status.as_u16() {
        408 | 425 | 429 => Error::transient(message),
        401 => Error::permanent(message).with_hint(CHECK_CREDENTIALS),
        // Object stores say this of a missing file to those who may not list the bucket.
        403 => Error::not_found(message).with_hint(CHECK_CREDENTIALS),
        404 => Error::not_found(message).with_hint(CHECK_URL),
        407 => Error::permanent(message).with_hint("check the credentials in HTTPS_PROXY and HTTP_PROXY"),
        400..500 => Error::permanent(message).with_hint(CHECK_URL),
        _ => Error::transient(message),
    }
}

/// The innermost cause, which is the informative one. The URL is left out, because it can hold credentials.
pub(crate) fn cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_past_the_proxy() {
        for (host, is_direct) in [
            ("localhost", true),
            ("127.0.0.2:8080", true),
            ("[::1]", true),
            ("localhost.example.test", false),
            ("192.0.2.1", false),
        ] {
            assert_eq!(is_loopback(&Url::parse(&format!("http://{host}/file")).unwrap()), is_direct, "{host}");
        }
    }
}
