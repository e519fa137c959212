//! Calls to the node API with `curl`, which shares no code with the binary under test.

use std::net::SocketAddr;

use evenkeel_api::node_api::{Code, Refusal, TokenSecret};
use evenkeel_pki::Token;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    harness::Node,
    wait::{Timeout, eventually_within},
};

pub const NODE_FILE: &str = "/var/lib/evenkeel/node/node.json";

pub struct Caller<'a> {
    host: &'a Node,
    /// A `curl` command that proves the caller's key.
    pub curl: String,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl Node {
    pub fn node_api(&self) -> SocketAddr {
        (self.host.address(), 6442).into()
    }
}

pub fn token_secret(token: &str) -> TokenSecret {
    let Token { id, secret, .. } = Token::parse(token).unwrap();
    TokenSecret { id, secret }
}

impl<'a> Caller<'a> {
    /// With the key of the node itself.
    pub fn member(node: &'a Node) -> Self {
        let stored: serde_json::Value = serde_json::from_slice(&node.host.read(NODE_FILE).unwrap()).unwrap();
        node.host.write("/root/member.key", stored["key"].as_str().unwrap()).unwrap();
        Self::with_key(node, "member")
    }

    /// With a key that the cluster has never seen.
    pub fn stranger(host: &'a Node) -> Self {
        host.sh("openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out stranger.key");
        Self::with_key(host, "stranger")
    }

    fn with_key(host: &'a Node, name: &str) -> Self {
        // With no extension it would be of version 1, which rustls does not read.
        host.sh(&format!(
            "openssl req -config /dev/null -x509 -subj /CN={name} -addext subjectAltName=DNS:{name} \
             -key {name}.key -out {name}.crt"
        ));
        Self { host, curl: format!("curl -sS --insecure --max-time 120 --cert {name}.crt --key {name}.key") }
    }

    #[track_caller]
    pub fn ask(&self, method: &str, server: &Node, path: &str) -> Answer {
        self.call(&format!("-X {method}"), server, path)
    }

    #[track_caller]
    pub fn post(&self, server: &Node, path: &str, body: &impl Serialize) -> Answer {
        self.host.host.write("/root/body.json", serde_json::to_vec(body).unwrap()).unwrap();
        self.call("-H 'Content-Type: application/json' --data-binary @body.json", server, path)
    }

    /// "Unavailable" is no answer: a controller says so whenever etcd is slow.
    #[track_caller]
    fn call(&self, options: &str, server: &Node, path: &str) -> Answer {
        let url = format!("https://{}{path}", server.node_api());
        eventually_within(Timeout::Long, &url, || {
            let printed = self.host.sh(&format!("{} {options} -w '%{{http_code}}' {url}", self.curl));
            match printed.split_at(printed.len() - 3) {
                (body, "503") => Err(body.to_owned()),
                (body, status) => Ok(Answer { status: status.parse().unwrap(), body: body.into() }),
            }
        })
    }
}

impl Answer {
    #[track_caller]
    pub fn parsed<T: DeserializeOwned>(&self) -> T {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn refusal(&self) -> Code {
        assert!(self.status >= 400, "it was not refused: {self:?}");
        serde_json::from_str::<Refusal>(&self.body).unwrap_or_else(|_| panic!("no refusal: {self:?}")).code
    }
}
