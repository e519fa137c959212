//! The HTTP clients that downloads and S3 use.

use std::{net::IpAddr, sync::OnceLock};

use reqwest::{Client, ClientBuilder};
use url::Url;

use crate::error::{Error, Result};

/// Made on first use and then shared, because each reads all of the system's CA certificates.
#[derive(Default)]
pub(crate) struct Clients {
    direct: OnceLock<Result<Client>>,
    proxied: OnceLock<Result<Client>>,
}

impl Clients {
    pub fn get(&self, url: &Url) -> Result<Client> {
        let build = |builder: ClientBuilder| {
            builder.build().map_err(|error| {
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
