//! `cargo xtask demo`: from a fresh clone to a pod that answers.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::OpenOptionsExt,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    cargo::Built,
    machine,
    shell::{Run, as_root, is_root, quote},
    supplies,
};

const LAB: &str = "demo";

pub fn run() -> Result<()> {
    machine::install(&[machine::LAB])?;
    let evenkeel = Built::by("build", &["--package=evenkeel"])?.evenkeel()?;
    let bundle = supplies::default_bundle(&evenkeel)?;
    let lab = |args: &[&str]| {
        let mut command = as_root(&evenkeel);
        command.args(["lab", "--name", LAB]).args(args);
        command
    };
    let on_node = |args: &[&str]| lab(&[&["exec", "n1", "--", "evenkeel"], args].concat());
    let kubectl = |args: &[&str]| on_node(&[&["kubectl"], args].concat());

    // A demo that is still there is resumed, with whatever has been put in it.
    if lab(&["start", "n1"]).succeeds_quietly() {
        on_node(&["up", "--bundle", "/lab/assets.bundle"]).run()?;
    } else {
        lab(&["up", "--bundle"]).arg(&bundle).run()?;
    }

    eprintln!("\nRunning a pod");
    let status: Value = serde_json::from_str(&on_node(&["status", "-o", "json"]).read()?)?;
    let image = status["images"]["helper"].as_str().context("`status` names no helper image")?;
    kubectl(&["wait", "--for=create", "serviceaccount/default", "--timeout=2m"]).read()?;
    kubectl(&["delete", "pod", "hello", "--ignore-not-found", "--now"]).read()?;
    let probe = concat!(
        r#"--overrides=[{"op":"add","path":"/spec/containers/0/readinessProbe","#,
        r#""value":{"tcpSocket":{"port":8080},"periodSeconds":1}}]"#
    );
    let serve = ["--override-type=json", probe, "--", "serve", "--listen", "0.0.0.0:8080"];
    kubectl(&[&["run", "hello", "--image", image], &serve[..]].concat()).run()?;
    kubectl(&["wait", "--for=condition=Ready", "pod/hello", "--timeout=2m"]).run()?;
    let answer = kubectl(&["get", "--raw", "/api/v1/namespaces/default/pods/hello:8080/proxy/"]).read()?;
    eprintln!("It answers over HTTP: {}", answer.trim());

    let kubeconfig = evenkeel.with_file_name("demo.kubeconfig");
    let _ = fs::remove_file(&kubeconfig);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&kubeconfig)?;
    file.write_all(lab(&["kubeconfig"]).read()?.as_bytes())?;

    let lab = format!("{}{} lab --name {LAB}", if is_root() { "" } else { "sudo " }, quote(&evenkeel));
    println!("\nUse the cluster:\n  {lab} exec n1 -- evenkeel kubectl get pods --all-namespaces");
    println!("Or with your own kubectl:\n  export KUBECONFIG={}", quote(&kubeconfig));
    println!("Remove it:\n  {lab} down");
    Ok(())
}
