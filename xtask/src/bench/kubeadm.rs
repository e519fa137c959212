//! kubeadm, set up as its manual says, with everything that could be done beforehand done off the clock.

use std::{
    fs::{self, Permissions},
    net::UdpSocket,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_lab::Host;
use serde_json::Value;

use super::{PATIENCE, eventually, image, start_clock};
use crate::{
    shell::{Run, find},
    supplies,
};

/// Where a host sees what [`stock`] made.
pub const KIT: &str = "/kit";
const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf";
const CLUSTER_DNS: &str = "10.96.0.10:53";
const API_SERVICE: [u8; 4] = [10, 96, 0, 1];
const QUERY_INTERVAL: Duration = Duration::from_millis(50);
/// kubeadm's Corefile can be too new for the bundle's CoreDNS, so the image brings one with the same probes.
const START_COREDNS: &str = r"printf '.:53 {\n errors\n health\n ready\n kubernetes cluster.local\n cache 30\n}\n' >/dev/shm/Corefile; exec coredns -conf /dev/shm/Corefile";

/// Fills the folder with the bundle's programs, the matching kubeadm, and the images that it asks for.
pub fn stock(kit: &Path, bundle: &Path, busybox: &Path) -> Result<()> {
    let assets = unpack(bundle, kit)?;
    let version = assets["kubernetes"].as_str().context("the bundle names no Kubernetes version")?;
    let etcd = assets["programs"]["etcd"]["version"].as_str().context("the bundle names no etcd version")?;
    let bin = |name: &str| kit.join("bin").join(name);
    fs::copy(supplies::kubeadm(version)?, bin("kubeadm"))?;
    let config = kit.join("kubeadm.yaml");
    fs::write(&config, include_str!("kubeadm.yaml").replace("$KUBERNETES", version).replace("$ETCD", etcd))?;

    fs::create_dir(kit.join("images"))?;
    for name in Command::new(bin("kubeadm")).args(["config", "images", "list", "--config"]).arg(config).read()?.lines()
    {
        let short = name.rsplit('/').next().and_then(|last| last.split(':').next()).unwrap_or(name);
        let (programs, entrypoint) = match short {
            "pause" => {
                fs::write(kit.join("pause-image"), name)?;
                (vec![busybox.into()], vec!["busybox", "sleep", "1000000"])
            }
            "coredns" => (vec![bin(short), busybox.into()], vec!["busybox", "sh", "-c", START_COREDNS]),
            "kube-proxy" => (vec![bin(short), find("nft").context("nft is not installed")?], vec![]),
            _ => (vec![bin(short)], vec![]),
        };
        image::pack(&kit.join(format!("images/{short}.tar")), name, &programs, &entrypoint)?;
    }
    Ok(())
}

/// Puts the programs in `bin` and the plugins in `cni`, and returns the bundle's list of them.
fn unpack(bundle: &Path, kit: &Path) -> Result<Value> {
    Command::new("tar").arg("--extract").arg("--file").arg(bundle).current_dir(kit).run()?;
    let mut manifest: Value = serde_json::from_slice(&fs::read(kit.join("evenkeel-bundle.json"))?)?;
    let assets = manifest.get_mut("assets").context("the bundle lists no assets")?.take();
    for (list, folder) in [("programs", "bin"), ("cniPlugins", "cni")] {
        fs::create_dir(kit.join(folder))?;
        for (name, asset) in assets[list].as_object().into_iter().flatten() {
            let packed = format!("sha256/{}.zst", asset["sha256"].as_str().unwrap_or_default());
            let program = kit.join(folder).join(name);
            Command::new("zstd")
                .args(["--decompress", "--quiet", &packed, "-o"])
                .arg(&program)
                .current_dir(kit)
                .run()?;
            fs::set_permissions(program, Permissions::from_mode(0o755))?;
        }
    }
    Ok(assets)
}

fn prepare(host: &Host) -> Result<()> {
    host.sh(include_str!("prepare-kubeadm.sh"))?.success().map(drop)
}

/// The time that `kubeadm join --control-plane` takes. It does not wait for a Ready node, and runs no pod.
pub fn time_controller_join(founder: &Host, joiner: &Host) -> Result<Duration> {
    prepare(founder)?;
    prepare(joiner)?;
    founder.run(["kubeadm", "init", "--config", &format!("{KIT}/kubeadm.yaml")])?.success()?;
    let uploaded =
        founder.sh(&format!("kubeadm init phase upload-certs --upload-certs --config {KIT}/kubeadm.yaml"))?;
    let uploaded = uploaded.success()?;
    let key = uploaded.lines().last().context("kubeadm printed no certificate key")?;
    let join =
        founder.run(["kubeadm", "token", "create", "--print-join-command", "--certificate-key", key])?.success()?;
    let token = join.split_whitespace().skip_while(|word| *word != "--token").nth(1);
    let (id, _) = token.and_then(|token| token.split_once('.')).context("kubeadm printed no token")?;
    // A join that comes before its token's signature backs off for seconds.
    eventually("kubeadm's cluster to settle", || {
        let info = founder.sh(&format!("{KUBECTL} get configmap cluster-info -n kube-public -o json"))?.success()?;
        ensure!(info.contains(&format!("jws-kubeconfig-{id}")), "the token is not signed");
        ensure!(founder.on_network(dns_answers)?, "cluster DNS does not answer");
        Ok(())
    })?;
    let start = start_clock();
    joiner.sh(&format!("{} --ignore-preflight-errors=all", join.trim()))?.success()?;
    Ok(start.elapsed())
}

pub fn time_until_dns_answers(host: &Host) -> Result<Duration> {
    prepare(host)?;
    let start = start_clock();
    let mut init = Some(host.spawn(["kubeadm", "init", "--config", &format!("{KIT}/kubeadm.yaml")])?);
    while !host.on_network(dns_answers)? {
        if let Some(ended) = init.take_if(|init| init.has_ended().unwrap_or(true)) {
            ended.wait()?.success()?;
        }
        if start.elapsed() > PATIENCE {
            let pods = host.sh(&format!("{KUBECTL} get pods --all-namespaces"))?;
            bail!("kubeadm's cluster DNS never answered\n{pods}");
        }
        thread::sleep(QUERY_INTERVAL);
    }
    Ok(start.elapsed())
}

/// Asks from a new port each time, so that no tracked connection from before kube-proxy's rules hides the answer.
fn dns_answers() -> bool {
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
    let ask = || -> std::io::Result<bool> {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        socket.set_read_timeout(Some(QUERY_INTERVAL))?;
        socket.connect(CLUSTER_DNS)?;
        socket.send(query)?;
        let mut answer = [0; 512];
        let length = socket.recv(&mut answer)?;
        Ok(answer[..length].ends_with(&API_SERVICE))
    };
    ask().unwrap_or(false)
}
