//! A bundle brings the config's charts, tools and images to hosts that can reach none of their sources.

use evenkeel_lab::Spec;
use serde_json::json;

use crate::{
    addons::repository_files,
    assets::{digest, image, run_image, serve},
    cluster::Cluster,
    harness::CONFIG,
    versions::Unpinned,
};

#[test]
fn a_bundle_carries_charts_tools_and_images_to_every_node() {
    let cluster = Cluster::boot(Spec { hosts: 2, ..Spec::default() });
    let controller = cluster.node(1);
    let worker = cluster.node(2);
    let server = serve(controller);
    let tool = b"#!/bin/sh\necho tool\n".to_vec();
    let archive = image("carried");
    let mut config = json!({
        "addons": {"far": {"chart": "far", "repository": server.url(""), "version": "1.0.0"}},
        "tools": {"install": {"own": {"url": server.url("tool"), "sha256": digest(&tool)}}},
        "assets": {"images": {"carried": {"url": server.url("images"), "sha256": digest(&archive)}}},
    });
    // The same config serves outside and inside: the bundle holds each minor version that it names.
    let mirror = Unpinned::publish(&server);
    config["kubernetes"] = json!({"version": mirror.minor()});
    config["assets"].as_object_mut().unwrap().extend(mirror.assets.as_object().unwrap().clone());
    let files =
        repository_files(controller, "far").into_iter().chain([("tool".into(), tool), ("images".into(), archive)]);
    for (path, content) in files {
        server.put(&path, content);
    }
    controller.host.write(CONFIG, config.to_string()).unwrap();
    controller.sh("evenkeel assets bundle -c cluster.yaml --output all.bundle");
    for node in [controller, worker] {
        node.block("output", &format!("ip daddr {} meta l4proto tcp", evenkeel_lab::SWITCH));
    }

    controller.sh("evenkeel up -c cluster.yaml --bundle all.bundle");
    controller.kubectl("get configmap far");
    worker.join(&cluster.token(""));
    worker.until(&format!("evenkeel status --local | grep -F 'Kubernetes {},'", mirror.kubernetes));
    assert_eq!([controller, worker].map(|node| node.sh("own")), ["tool"; 2]);
    assert_eq!(worker.sh("find /var/lib/evenkeel/assets -name chart.tgz -o -name helm"), "");
    controller.kubectl("cordon n1");
    run_image(controller, "carried");

    worker.sh("evenkeel reset --yes; test ! -e /usr/local/bin/own");
}
