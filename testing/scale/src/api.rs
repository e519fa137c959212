//! The real API server, and the Nodes that stand in for kubelets.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use evenkeel_agent::parts::{Access, Clients};
use evenkeel_api::layout::Layout;
use evenkeel_config::{Paths, Secret};
use evenkeel_pki::{CertificateAuthority, Credential};
use evenkeel_plan::{
    components::render::credentials::{self, AGENT, PROXY},
    network::{overlay::Overlay, peers::Announcement},
};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::{Method, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::place::Place;

pub const CONTROLLER: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
/// As many as a kubelet lists at most.
const IMAGES: usize = 50;
const WRITTEN_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Api(pub Arc<Clients>);

fn layout() -> Layout {
    Layout::new(&Paths::default())
}

fn ca_file() -> PathBuf {
    credentials::certificate(&layout(), CertificateAuthority::Kubernetes.file_stem())
}

fn certificate_files(name: &str) -> [PathBuf; 2] {
    [credentials::certificate(&layout(), name), credentials::key(&layout(), name)]
}

pub fn credential_files() -> impl Iterator<Item = PathBuf> {
    [AGENT, PROXY].into_iter().flat_map(certificate_files).chain([ca_file()])
}

impl Api {
    /// It watches as kube-proxy, like a real node, and writes as an administrator.
    pub fn connect(read: impl Fn(&Path) -> Result<String>) -> Result<Self> {
        let login = |name| {
            let [certificate, key] = certificate_files(name);
            anyhow::Ok(Credential { certificate: read(&certificate)?, key: Secret::new(read(&key)?) })
        };
        let access = Access {
            api: SocketAddr::from((CONTROLLER, 6443)),
            api_trust: read(&ca_file())?,
            api_login: login(AGENT)?,
            node_login: login(AGENT)?,
            proxy_login: login(PROXY)?,
            etcd: None,
        };
        Ok(Self(Clients::new(access)?.into()))
    }

    async fn send(&self, method: Method, path: &str, body: &Value) -> Result<()> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = self.0.http.request(method, format!("https://{}/api/v1/nodes{path}", self.0.access.api));
        let answer = request.header(CONTENT_TYPE, kind).body(body.to_string()).send().await?;
        let status = answer.status();
        let text = answer.text().await?;
        ensure!(status.is_success(), "the API server refused a Node: {text}");
        Ok(())
    }

    /// A host's Node is left for its own overlay to announce.
    pub async fn create(&self, place: Place, is_announced: bool) -> Result<()> {
        let mut node = registered(place, is_announced.then(|| place.overlay(place.subnet())));
        node["metadata"]["name"] = place.name().into();
        node["spec"] = json!({"podCIDR": place.subnet()});
        self.send(Method::POST, "", &node).await
    }

    pub async fn create_all(&self, places: impl Iterator<Item = Place>, are_announced: bool) -> Result<()> {
        stream::iter(places)
            .map(Ok)
            .try_for_each_concurrent(WRITTEN_AT_ONCE, |place| self.create(place, are_announced))
            .await
    }

    pub async fn delete(&self, place: Place) -> Result<()> {
        self.send(Method::DELETE, &format!("/{}", place.name()), &json!({})).await
    }

    /// Does what a kubelet and an overlay do to the Node that the controller has made for them.
    pub async fn register(&self, place: Place, overlay: Overlay) -> Result<()> {
        self.send(Method::PATCH, &format!("/{}/status", place.name()), &registered(place, Some(overlay))).await
    }
}

/// It keeps the taint that the API server gives a new Node, so no pod is sent to it.
fn registered(place: Place, overlay: Option<Overlay>) -> Value {
    let announced = overlay.and_then(|overlay| Announcement::default().patch(&overlay, place.address()));
    let mut node = announced.unwrap_or_default();
    node["metadata"]["labels"] = json!({"kubernetes.io/hostname": place.name()});
    let image = |index| json!({"names": [format!("images.invalid/team/service-{index}@sha256:{index:064}")]});
    node["status"] = json!({
        "addresses": [{"type": "InternalIP", "address": place.address()}],
        "images": Vec::from_iter((0..IMAGES).map(image)),
    });
    node
}
