//! A node's life under Debian's SELinux policy, enforcing.
//!
//! The guest's scripts run in `initrc_t`, as cloud-init's do. [`as_admin`] gives them the domain of root's own shell.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{IMAGE, OLDER_BUNDLE, Step, UNPACK_SUPPLIES, Vm, guest::Guest, volumes};
use crate::shell::quote;

pub const STEPS: &[Step] = &[
    ("a host with enforcing SELinux", prepare),
    ("up under SELinux", up),
    ("pods under SELinux", run_pods),
    ("restorecon", restorecon),
    ("upgrade --evenkeel", upgrade_evenkeel),
    ("/.autorelabel", autorelabel),
    ("reset under SELinux", reset),
    ("a moved state directory", move_state),
    ("an upgrade of components", upgrade_components),
];

/// What was refused in any boot, each once with its count. Debian's own boot is permissive, and is left out.
pub const DENIALS: &str = r"echo 'SELinux has denied:'
    journalctl --output cat | grep -E 'avc: +denied|SELINUX_ERR' | grep -v permissive=1 |
        sed -E 's/.*avc: +//; s/ (pid|ino|auid)=[0-9]+//g' | sort | uniq -c | sort -rn | sed -n 1,80p || true";

const STATE: &str = "/var/lib/evenkeel";
/// The dot must be escaped in the rule.
const MOVED_STATE: &str = "/srv/k8s.d/state";
const DOMAIN: &str = "unconfined_execmem_t";
const FILE_TYPE: &str = "unconfined_execmem_exec_t";
const FILE_CONTEXTS: &str = "/etc/selinux/default/contexts/files/file_contexts";
const MODULE: &str = "/var/lib/selinux/default/active/modules/200/evenkeel-node";
const IS_ENFORCING: &str = "grep -x 1 /sys/fs/selinux/enforce";

fn as_admin(script: &str) -> String {
    format!("runcon --type unconfined_t bash -e -o pipefail -c {}", quote(script))
}

fn prepare(vm: &mut Vm) -> Result<()> {
    let guest = vm.on()?;
    guest.sh(IS_ENFORCING)?;
    guest.sh(UNPACK_SUPPLIES)?;
    eprintln!("{}", guest.sh(&format!("uname -r; id -Z; {}", as_admin("id -Z")))?);
    Ok(())
}

fn up(vm: &mut Vm) -> Result<()> {
    let printed = vm.on()?.sh(&as_admin("evenkeel up --bundle bundle --timeout 20m"))?;
    ensure!(!printed.contains("SELinux is"), "preflight has found fault with SELinux:\n{printed}");
    vm.on()?.sh(&format!("test -d {MODULE}"))?;
    await_working(vm, STATE)
}

/// The node is healthy under an enforcing policy, and all of it runs in the one domain.
fn await_working(vm: &mut Vm, state: &str) -> Result<()> {
    let guest = vm.on()?;
    guest.sh(IS_ENFORCING)?;
    guest.sh(&has_label(state))?;
    guest.until("evenkeel status --local")?;
    let domains = guest.until(
        "for name in evenkeel etcd kube-apiserver kubelet kube-proxy containerd coredns; do
            pids=$(pgrep -x $name)
            for pid in $pids; do cut -d : -f 3 /proc/$pid/attr/current; done
        done | sort -u",
    )?;
    ensure!(domains == DOMAIN, "the node's processes run in:\n{domains}");
    Ok(())
}

fn has_label(state: &str) -> String {
    format!("ls -Z {state}/agent/evenkeel; stat -c %C {state}/agent/evenkeel | grep :{FILE_TYPE}:")
}

/// It can fail on a file that a running node has just removed, so it is to be retried. Its domain may write to a pipe,
/// but not to the file that takes a script's output.
fn relabel(paths: &str) -> String {
    format!("restorecon -R {paths} 2>&1 | cat")
}

/// Only systemd's start of a new agent shows that the binary's label is good.
fn restart_the_agent(vm: &mut Vm, state: &str) -> Result<()> {
    vm.on()?.sh("systemctl restart evenkeel")?;
    await_working(vm, state)
}

/// The volume takes `mkfs.ext4` and `mount`, and the host port `iptables` or `nft`. The policy confines each of them
/// when an ordinary service runs it.
fn run_pods(vm: &mut Vm) -> Result<()> {
    let ports = json!([{"containerPort": 80, "hostPort": 8080}]);
    let container = json!({"name": "web", "image": IMAGE, "args": ["httpd", "-f", "-h", "/etc"], "ports": ports});
    let spec = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
    let web = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec});
    let guest = vm.on()?;
    guest.until(&format!("echo '{web}\n{}' | evenkeel kubectl apply -f -", volumes::objects("image")))?;
    guest.until("evenkeel kubectl exec image -- busybox sh -c 'echo kept >/data/file; busybox sync'")?;
    guest.sh("grep '^/dev/loop.*/srv/image/pvc-' /proc/mounts")?;
    guest.until("curl -sS --max-time 20 http://10.0.2.15:8080/hostname | grep -x web").map(drop)
}

fn restorecon(vm: &mut Vm) -> Result<()> {
    vm.on()?.until(&relabel(&format!("{STATE} /etc/systemd/system")))?;
    restart_the_agent(vm, STATE)?;
    let guest = vm.on()?;
    guest.sh(&format!("chcon --type var_lib_t {STATE}/agent/evenkeel"))?;
    guest.until(&has_label(STATE)).map(drop)
}

fn upgrade_evenkeel(vm: &mut Vm) -> Result<()> {
    let guest = vm.on()?;
    guest.sh("cp evenkeel newer; echo another build >>newer")?;
    guest.sh(&as_admin("evenkeel upgrade --evenkeel ./newer --yes --timeout 20m"))?;
    guest.until(&format!("cmp newer {STATE}/agent/evenkeel"))?;
    restart_the_agent(vm, STATE)
}

/// The label is wrong beforehand and no agent runs, so only the relabel can make it right.
fn autorelabel(vm: &mut Vm) -> Result<()> {
    let has_volume = vm.on()?.sh("evenkeel kubectl get pod image --ignore-not-found --output name")? == "pod/image";
    vm.on()?.sh(&format!(
        "systemctl stop evenkeel; chcon --recursive --type var_lib_t {STATE}/agent; touch /.autorelabel; sync"
    ))?;
    vm.guest = None;
    Guest::run_until_reboot(&vm.work, &vm.stock)?;
    vm.on()?.sh("test ! -e /.autorelabel")?;
    await_working(vm, STATE)?;
    // `--only` may have left out the step that makes it.
    if has_volume {
        vm.on()?.until("evenkeel kubectl exec image -- busybox cat /data/file | grep -x kept")?;
    }
    Ok(())
}

/// From `initrc_t`, in which `nft` would list no rules to remove if it were left to the policy.
fn reset(vm: &mut Vm) -> Result<()> {
    let guest = vm.on()?;
    guest.sh("evenkeel reset --yes")?;
    guest.sh(&format!("test ! -e {MODULE}; ! grep evenkeel {FILE_CONTEXTS}"))?;
    guest.sh(&as_admin("nft list tables >tables; ! grep -E 'evenkeel|kube' tables")).map(drop)
}

fn move_state(vm: &mut Vm) -> Result<()> {
    let config = json!({"kind": "Node", "paths": {"state": MOVED_STATE}});
    let guest = vm.on()?;
    guest.sh(&format!(
        "evenkeel reset --yes; echo '{config}' >cluster.yaml
        evenkeel up -c cluster.yaml --bundle {OLDER_BUNDLE} --timeout 20m"
    ))?;
    guest.until(&relabel(MOVED_STATE))?;
    restart_the_agent(vm, MOVED_STATE)
}

/// On the node that [`move_state`] has made.
fn upgrade_components(vm: &mut Vm) -> Result<()> {
    let kubelet = "evenkeel kubectl get nodes --output jsonpath={..kubeletVersion}";
    let guest = vm.on()?;
    let before = guest.until(kubelet)?;
    guest.sh(&as_admin("evenkeel upgrade --bundle bundle --no-drain --yes --timeout 30m"))?;
    let after = guest.until(kubelet)?;
    ensure!(before != after, "the kubelet is still {before}; this step needs the one with a moved state directory");
    await_working(vm, MOVED_STATE)
}
