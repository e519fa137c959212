//! Readiness probes for API servers and etcd members, over a connection that is reused.

use std::{cell::Cell, error::Error, fmt, net::SocketAddr};

use anyhow::Result;
use evenkeel_plan::network::balancing::Health;
use tonic::{
    Request, Response, Status,
    client::Grpc,
    codegen::http::uri::PathAndQuery,
    transport::{Channel, ClientTlsConfig, Endpoint},
};
use tonic_prost::ProstCodec;

#[derive(Clone, Copy)]
pub enum Kind {
    Api,
    Etcd,
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Api => "API server",
            Self::Etcd => "etcd member",
        })
    }
}

/// One client identity, for HTTP and for gRPC.
#[derive(Clone)]
pub struct Clients {
    pub http: reqwest::Client,
    pub grpc: ClientTlsConfig,
}

pub struct Prober {
    kind: Kind,
    address: SocketAddr,
    channel: Cell<Option<Channel>>,
}

impl Prober {
    pub fn new(kind: Kind, address: SocketAddr) -> Self {
        Self { kind, address, channel: Cell::new(None) }
    }

    /// An error means that no answer came. Cancelling a probe closes its connection.
    pub async fn probe(&self, clients: &Clients) -> Result<Health> {
        match self.kind {
            Kind::Api => self.probe_api(&clients.http).await,
            Kind::Etcd => self.probe_etcd(&clients.grpc).await,
        }
    }

    async fn probe_api(&self, client: &reqwest::Client) -> Result<Health> {
        let mut response = client.get(format!("https://{}/readyz", self.address)).send().await?;
        // A connection is only reused if its response was read to the end.
        while response.chunk().await?.is_some() {}
        let status = response.status();
        Ok(if status.is_success() { Health::Ready } else { Health::Unready(format!("its check says {status}")) })
    }

    /// A linearizable read needs a quorum, and works when etcd is out of space. Over HTTP, etcd 3.4 would write to
    /// every member's disk for each `/health`, and log a warning for each read.
    async fn probe_etcd(&self, tls: &ClientTlsConfig) -> Result<Health> {
        let channel = match self.channel.take() {
            Some(kept) => kept,
            None => {
                Endpoint::from_shared(format!("https://{}", self.address))?.tls_config(tls.clone())?.connect().await?
            }
        };
        let mut grpc = Grpc::new(channel.clone());
        grpc.ready().await?;
        // Bare bytes are encoded as field 1, which in a RangeRequest is the key.
        let key = b"health".to_vec();
        let path = PathAndQuery::from_static("/etcdserverpb.KV/Range");
        let answer: Result<Response<()>, Status> = grpc.unary(Request::new(key), path, ProstCodec::default()).await;
        let health = match answer {
            Ok(_) => Health::Ready,
            // A status with a cause was made on our side, by a connection that failed.
            Err(status) if status.source().is_some() => return Err(status.into()),
            Err(status) => Health::Unready(status.message().into()),
        };
        self.channel.set(Some(channel));
        Ok(health)
    }
}
