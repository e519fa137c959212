//! Binaries from a cluster's controllers.

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::Path,
    http::{HeaderMap, header::RANGE},
    routing::get,
};
use evenkeel_api::{
    assets::{Arch, AssetSet, Binary, Source},
    node_api::ASSETS,
};
use evenkeel_assets::{ClusterAccess, Error, Store, Unobserved, obtain_from_cluster};
use evenkeel_config::Sha256;
use evenkeel_pki::{CertificateAuthority, Credential, NodeKey, Secrets};
use evenkeel_transport::{ServerIdentity, send_file, serve};
use tokio::{net::TcpListener, runtime::Runtime, sync::watch};

use crate::fixture::Fixture;

struct Cluster {
    first_controller: Fixture,
    set: AssetSet,
    joiner: Store,
    signer: Credential,
    /// Each request's file name and range.
    asked: Arc<Mutex<Vec<String>>>,
    runtime: Runtime,
}

impl Cluster {
    fn new() -> Self {
        let first_controller = Fixture::new();
        let set = first_controller.obtain().unwrap();
        let joiner = Store::new(first_controller.directory.path().join("joiner"));
        let signer = Secrets::generate(0).unwrap().ca(CertificateAuthority::NodeApi).unwrap().active.clone();
        Self { first_controller, set, joiner, signer, asked: Arc::default(), runtime: Runtime::new().unwrap() }
    }

    /// It sends what is in the first controller's store, or `instead` for every request.
    fn controller(&self, instead: Option<PathBuf>) -> SocketAddr {
        let store = self.first_controller.store.clone();
        let set = self.set.clone();
        let asked = self.asked.clone();
        let send = async move |Path(digest): Path<Sha256>, headers: HeaderMap| {
            let (name, asset) = set.files().find(|(_, asset)| asset.sha256 == digest).unwrap();
            let range = headers.get(RANGE).map_or("all", |range| range.to_str().unwrap());
            asked.lock().unwrap().push(format!("{name} {range}"));
            send_file(&instead.unwrap_or(store.path(asset, name)), &headers).await
        };
        let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let router = Router::new();
        let showing =
            watch::channel(ServerIdentity::controller(&NodeKey::generate().unwrap(), &self.signer).unwrap()).1;
        self.runtime.spawn(serve(listener, showing, router.route(&format!("{ASSETS}/{{digest}}"), get(send))));
        address
    }

    fn obtain(&self, set: &AssetSet, controllers: &[SocketAddr]) -> Result<Vec<String>, Error> {
        let key = NodeKey::generate().unwrap();
        let pins = evenkeel_pki::pins(&self.signer.certificate).unwrap();
        let access = ClusterAccess { key, pins, controllers: controllers.into() };
        obtain_from_cluster(&self.joiner, set, &access, &Unobserved, self.first_controller.options.pace)?;
        assert!(self.joiner.is_intact(set));
        Ok(std::mem::take(&mut self.asked.lock().unwrap()))
    }

    /// Takes the kubelet out of the joiner's store, and leaves what a killed download would have.
    fn interrupt_kubelet(&self, left: impl Fn(Vec<u8>) -> Vec<u8>) {
        let kubelet = &self.set.binaries[&Binary::Kubelet];
        let path = self.joiner.path(kubelet, "kubelet");
        let downloads = self.first_controller.directory.path().join("joiner/downloads");
        fs::create_dir_all(&downloads).unwrap();
        fs::write(downloads.join(format!("kubelet-{}", kubelet.sha256)), left(fs::read(&path).unwrap())).unwrap();
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn only_what_the_store_lacks_is_fetched() {
    let mut cluster = Cluster::new();
    let controllers = [cluster.controller(None)];
    let for_worker = cluster.set.for_worker();
    assert_eq!(cluster.obtain(&for_worker, &controllers).unwrap().len(), for_worker.files().count());
    let mut rest = cluster.obtain(&cluster.set, &controllers).unwrap();
    rest.sort();
    let names = [
        "etcd",
        "etcdctl",
        "etcdutl",
        "helm",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kubectl",
    ];
    assert_eq!(rest, names.map(|name| format!("{name} all")));
    // A store that another source has filled needs no controller.
    cluster.joiner = cluster.first_controller.store.clone();
    assert!(cluster.obtain(&cluster.set, &[]).unwrap().is_empty());
}

#[test]
fn a_download_is_resumed_unless_its_start_is_spoilt() {
    let cluster = Cluster::new();
    let controllers = [cluster.controller(None)];
    let obtain = || cluster.obtain(&cluster.set, &controllers).unwrap();
    obtain();
    cluster.interrupt_kubelet(|whole| whole[..5].into());
    assert_eq!(obtain(), ["kubelet bytes=5-"]);
    cluster.interrupt_kubelet(|_| vec![0; 5]);
    assert_eq!(obtain(), ["kubelet bytes=5-", "kubelet all"]);
    cluster.interrupt_kubelet(|whole| whole);
    assert!(obtain().is_empty());
    cluster.interrupt_kubelet(|_| vec![0; 5000]);
    assert_eq!(obtain(), ["kubelet bytes=5000-"]);
}

#[test]
fn a_controller_with_a_wrong_file_or_none_is_passed_over() {
    let cluster = Cluster::new();
    let wrong = cluster.first_controller.directory.path().join("wrong");
    let absent = cluster.first_controller.directory.path().join("absent");
    fs::write(&wrong, "#!/bin/sh\n").unwrap();
    let wrong = cluster.controller(Some(wrong));
    let lacking = cluster.controller(Some(absent));
    let error = cluster.obtain(&cluster.set, &[lacking, wrong]).unwrap_err();
    assert!(error.is_transient() && error.to_string().contains(&format!("{wrong} has the wrong digest")), "{error}");
    assert!(cluster.set.files().all(|(name, asset)| !cluster.joiner.path(asset, name).exists()));
    let mut one = cluster.set.clone();
    let good = cluster.controller(None);
    one.binaries.retain(|binary, _| *binary == Binary::Kubelet);
    one.cni_plugins.clear();
    // A busy machine can let the wrong one win a race, and the agent then tries again too.
    crate::fixture::until("the good controller is asked", || cluster.obtain(&one, &[wrong, lacking, good]).is_ok());
}

#[test]
fn a_set_that_cannot_work_here_is_refused_before_any_request() {
    let cluster = Cluster::new();
    let arch = if Arch::HOST == Arch::Amd64 { Arch::Arm64 } else { Arch::Amd64 };
    let mut escaping = cluster.set.clone();
    escaping.cni_plugins.insert("../bridge".into(), cluster.set.cni_plugins["bridge"].clone());
    for (set, words) in [(AssetSet { arch, ..cluster.set.clone() }, "this host is"), (escaping, "a file's name")] {
        let error = cluster.obtain(&set, &[]).unwrap_err();
        assert!(!error.is_transient() && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn the_cluster_never_becomes_the_source_of_a_later_up() {
    let Cluster { mut first_controller, set, .. } = Cluster::new();
    first_controller.request.source = Source::Cluster;
    assert_eq!(first_controller.repair(&set).unwrap(), set);
    assert_eq!(first_controller.store.latest().unwrap().0.source, Source::Upstream);
    assert!(first_controller.obtain().unwrap_err().to_string().contains("from its cluster"));
}
