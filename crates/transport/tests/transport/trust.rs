//! Who is taken for whom.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Json, Router, routing::get};
use evenkeel_config::Sha256;
use evenkeel_transport::{Caller, Client, Error, ServerIdentity, serve_within};
use tokio::sync::watch;

use crate::fixture::{Cluster, closed_port, key, lenient, listen, says, serve};

#[tokio::test]
async fn a_route_learns_the_key_that_the_caller_proved() {
    let cluster = Cluster::new();
    let key = key();
    let address = cluster.controller(Router::new().route("/", get(async |caller: Caller| Json(caller.key)))).await;
    assert_eq!(cluster.client_with(&key, &[address]).get::<Sha256>("/").await, Ok(key.digest().unwrap()));
}

#[tokio::test]
async fn nothing_is_sent_to_a_worker_or_to_another_cluster() {
    let ours = Cluster::new();
    let heard = Arc::new(AtomicUsize::new(0));
    let count = heard.clone();
    let spy = Router::new().fallback(async move || Json(count.fetch_add(1, SeqCst)));
    let worker = serve(ServerIdentity::own(&key()).unwrap(), lenient(), spy.clone()).await;
    let foreign = Cluster::new().controller(spy).await;
    let (_held, dead) = closed_port();
    let ask = async |addresses: &[_]| ours.client(addresses).post::<String>("/", &"secret").await;

    let unreachable = Error::Unreachable(format!("no controller answers: {worker}: it is not a controller"));
    assert_eq!(ask(&[worker]).await, Err(unreachable));
    assert_eq!(ask(&[dead, foreign, worker]).await, Err(Error::OtherCluster(foreign)));
    assert_eq!(ask(&[foreign, worker, ours.controller(says("ours")).await]).await.unwrap(), "ours");
    assert_eq!(heard.load(SeqCst), 0);
}

#[tokio::test]
async fn a_node_is_known_by_its_key_whichever_certificate_it_shows() {
    let cluster = Cluster::new();
    let theirs = key();
    let (listener, address) = listen().await;
    let (show, showing) = watch::channel(ServerIdentity::own(&theirs).unwrap());
    tokio::spawn(serve_within(lenient(), listener, showing, says("status")));
    let ask = async |wanted| Client::to_node(&key(), wanted, address).unwrap().get::<String>("/").await;
    for is_controller in [false, true] {
        assert_eq!(ask(theirs.digest().unwrap()).await.unwrap(), "status");
        assert!(ask(key().digest().unwrap()).await.unwrap_err().to_string().contains("a different node"));
        assert_eq!(cluster.client(&[address]).get::<String>("/").await.is_ok(), is_controller);
        show.send_replace(cluster.showing(&theirs));
    }
}
