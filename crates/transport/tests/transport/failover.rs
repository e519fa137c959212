//! Which controller's answer counts.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Router, http::HeaderMap};
use evenkeel_api::node_api::Code;
use evenkeel_transport::{Error, send_file};

use crate::fixture::{Cluster, closed_port, listen, refusal, refuses, says};

#[tokio::test]
async fn the_dead_the_frozen_and_the_unavailable_are_passed_over() {
    let cluster = Cluster::new();
    let (_held, dead) = closed_port();
    let (_never_accepts, frozen) = listen().await;
    let busy = cluster.controller(refuses(Code::Unavailable)).await;
    let good = cluster.controller(says("good")).await;
    assert_eq!(cluster.client(&[dead, frozen, busy, good]).get::<String>("/").await.unwrap(), "good");

    let error = cluster.client(&[dead, busy]).get::<String>("/").await.unwrap_err();
    assert_eq!((error.is_transient(), error), (true, Error::Refused(refusal(Code::Unavailable).0)));
    assert!(cluster.client(&[]).get::<String>("/").await.unwrap_err().is_transient());
}

#[tokio::test]
async fn a_refusal_is_final() {
    let cluster = Cluster::new();
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let router = Router::new().fallback(async move || {
        count.fetch_add(1, SeqCst);
        refusal(Code::Token)
    });
    let both = [cluster.controller(router.clone()).await, cluster.controller(router).await];
    let error = cluster.client(&both).get::<String>("/").await.unwrap_err();
    assert_eq!((error.is_transient(), error.diagnosis()), (false, refusal(Code::Token).0.diagnosis));
    assert_eq!(asked.load(SeqCst), 1);
}

#[tokio::test]
async fn a_controller_that_never_answers_is_given_up() {
    let cluster = Cluster::new();
    let silent = cluster.controller(Router::new().fallback(std::future::pending::<()>)).await;
    let client = cluster.client(&[silent]).with_answer_timeout(std::time::Duration::from_millis(50));
    assert!(client.get::<()>("/").await.unwrap_err().to_string().contains("no answer within"));
}

#[tokio::test]
async fn what_is_not_understood_is_an_error_that_quotes_nothing() {
    let cluster = Cluster::new();
    let client = cluster.client(&[cluster.controller(says("hunter2")).await]);
    assert_eq!(client.get::<String>("/elsewhere").await.unwrap_err().code(), Some(Code::NotFound));
    assert_eq!(client.get::<String>("/a b").await.unwrap_err().code(), Some(Code::Invalid));
    let error = client.get::<u32>("/").await.unwrap_err();
    assert!(error.code() == Some(Code::Invalid) && !format!("{error:?}").contains("hunter2"));
}

#[tokio::test]
async fn a_file_comes_from_whoever_has_it_and_from_any_byte() {
    let cluster = Cluster::new();
    let directory = tempfile::tempdir().unwrap();
    let content: Vec<_> = (0..600_000u32).map(|at| (at % 251) as u8).collect();
    std::fs::write(directory.path().join("present"), &content).unwrap();
    let sends = |name| {
        let path = directory.path().join(name);
        cluster.controller(Router::new().fallback(async move |headers: HeaderMap| send_file(&path, &headers).await))
    };
    let addresses = [sends("absent").await, sends("present").await];
    for (offset, start) in [(0, 0), (300_001, 300_001), (599_999, 599_999), (600_000, 0), (u64::MAX, 0)] {
        let mut download = cluster.client(&addresses).download("/", offset).await.unwrap();
        let mut got = Vec::new();
        while let Some(chunk) = download.chunk().await.unwrap() {
            got.extend_from_slice(&chunk);
        }
        assert!(download.start == start && got == content[start as usize..], "{offset}");
    }
}
