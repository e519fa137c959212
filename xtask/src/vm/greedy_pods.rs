//! Pods take all the memory, PIDs and CPU that they can, and the control plane goes on.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{IMAGE, Vm};

/// Few, so that the emulated machine can use them all up in good time.
pub const PID_MAX: u32 = 4096;
const PODS: &str = "/sys/fs/cgroup/kubepods.slice";
const ETCD: &str = "/sys/fs/cgroup/evenkeel-etcd";
const SCORES: &str = "for record in agent balancer etcd kube-apiserver; do
        pid=$(tail -n 1 /run/evenkeel/processes/$record | cut -d ' ' -f 1)
        test $(cat /proc/$pid/oom_score_adj) = -999
    done";

fn pod(name: &str, script: &str, requests: Value) -> Value {
    let resources = json!({"requests": requests});
    let container = json!({"name": name, "image": IMAGE, "args": ["sh", "-c", script], "resources": resources});
    let metadata = json!({"name": name, "labels": {"greedy": "yes"}});
    let spec = json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// Without the two that exit when their lease runs out, which an emulator on a busy machine causes by itself.
fn processes(vm: &mut Vm) -> Result<Vec<(Value, Value)>> {
    let mut all = vm.components("pid")?;
    all.retain(|(name, _)| name != "kube-controller-manager" && name != "kube-scheduler");
    Ok(all)
}

/// A new agent protects processes that it has adopted, and its own children get no protection.
pub fn protect(vm: &mut Vm) -> Result<()> {
    let before = processes(vm)?;
    let guest = vm.on()?;
    guest.sh(SCORES)?;
    guest.sh(&format!(
        r#"systemctl stop evenkeel
        for pid in $(pgrep -x 'etcd|kube-apiserver|evenkeel'); do echo 0 >/proc/$pid/oom_score_adj; done
        pgrep -x etcd >/sys/fs/cgroup/system.slice/evenkeel.service/cgroup.procs; rmdir {ETCD}
        printf '%s\n' '#!/bin/sh' 'echo $(cat /proc/$PPID/comm /proc/$$/oom_score_adj) >>/run/scores' \
            'exec /usr/sbin/nft "$@"' >/usr/local/sbin/nft
        chmod +x /usr/local/sbin/nft; systemctl start evenkeel"#
    ))?;
    guest.until(SCORES)?;
    let of_children = guest.until("grep -v ^kube /run/scores | cut -d ' ' -f 2 | sort -u")?;
    ensure!(of_children == "0", "the agent's children have the OOM scores {of_children}");
    guest.sh("rm /usr/local/sbin/nft; systemctl daemon-reload")?;
    guest.until(&format!(
        "cd {ETCD}; pgrep -x etcd | cmp - cgroup.procs; grep -x 10000 cpu.weight; grep 10000 io.weight
        ionice -p $(pgrep -x etcd) | grep realtime"
    ))?;
    ensure!(processes(vm)? == before, "a component has restarted for its protection");
    Ok(())
}

pub fn take_all(vm: &mut Vm) -> Result<()> {
    let before = processes(vm)?;
    let guest = vm.on()?;
    let apply = |pods: &[Value]| {
        format!("echo '{}' | evenkeel kubectl apply -f -", json!({"apiVersion": "v1", "kind": "List", "items": pods}))
    };

    // It asks for more than the machine and its swap have.
    let memory = "exec busybox dd if=/dev/zero of=/dev/null bs=1500M count=999";
    let memory = format!("for copy in 1 2 3; do ({memory}) & done; wait");
    guest.until(&apply(&[pod("memory", &memory, json!({"memory": "2Gi"}))]))?;
    let end = guest.until("evenkeel kubectl get pod memory -o jsonpath={..reason} | grep -oE 'OOMKilled|Evicted'")?;
    guest.sh("! dmesg | grep global_oom")?;
    eprintln!(
        "the pod that took all memory: {end}; {}",
        guest.sh(&format!("cd {PODS}; grep . memory.max memory.peak"))?
    );

    // The shell that forks ends at the first refusal, and its children stay.
    let forks = "(while :; do read never </tmp.fifo & done); exec busybox sleep 9999";
    let forks = format!("busybox mkfifo /tmp.fifo; {forks}");
    let spins = "for copy in 1 2 3 4; do (while :; do :; done) & done; wait";
    // systemd holds each container to 15% of the PIDs, so it takes several.
    guest.until(&apply(&Vec::from_iter((1..=6).map(|number| pod(&format!("pids-{number}"), &forks, json!({}))))))?;
    guest.until(&format!("cd {PODS}; test $(cat pids.current) -gt $(($(cat pids.max) - 50))"))?;
    eprintln!("{}", guest.sh(&format!("cd {PODS}; grep . pids.max pids.current"))?);
    guest.sh("evenkeel kubectl create configmap without-pids; evenkeel kubectl delete pod -l greedy --wait=false")?;
    guest.until(&format!("test $(cat {PODS}/pids.current) -lt 200"))?;

    guest.until(&apply(&[pod("cpu", spins, json!({"cpu": "1500m"}))]))?;
    guest.until("evenkeel kubectl get pod cpu | grep Running")?;
    // A busy loop stands in for etcd, first where etcd used to run and then where it runs.
    for group in ["/sys/fs/cgroup/system.slice/evenkeel.service", ETCD] {
        let spin = format!(
            "echo $BASHPID >{group}/cgroup.procs; for copy in 1 2; do timeout 5 sh -c 'while :; do :; done' & done; wait"
        );
        eprintln!("{group}: {}", guest.sh(&format!("TIMEFORMAT='%P%% of a core'; time ({spin})"))?);
    }
    guest.sh("evenkeel kubectl create configmap without-cpu; evenkeel kubectl delete pod -l greedy --wait=false")?;
    ensure!(processes(vm)? == before, "a component has restarted under the load of pods");
    eprintln!("restarts: {}", json!(vm.components("restarts")?));
    Ok(())
}
