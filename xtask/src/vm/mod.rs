//! `cargo xtask vm`: one node's life on Debian's own kernel, with cgroup v2, systemd, swap, and Docker beside it.
//! Then another's under enforcing SELinux.

mod disk;
mod greedy_pods;
mod guest;
mod selinux;
mod volumes;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use disk::Stock;
use guest::{Guest, SUPPLIES};
use serde_json::{Value, json};

use crate::{dist, image, machine, shell::Run, supplies};

const IMAGE: &str = "vm.test/busybox:1";
const OLDER_BUNDLE: &str = "older.bundle";
const UNPACK_SUPPLIES: &str =
    "tar xf /dev/vdb; install evenkeel /usr/local/bin; install -Dm 600 -t /var/lib/evenkeel/images busybox.tar";
const LIMIT: u64 = 64 << 20;
const DOCKER_ANSWERS: &str = "curl -sS --max-time 20 http://10.0.2.15:8080/hostname";
const EVIDENCE: &str = "evenkeel status --local || true; journalctl --unit evenkeel --lines 15 || true
    tail -n 40 /var/log/evenkeel/agent.log || true
    tail -n 12 /var/log/evenkeel/{kubelet,containerd}.log | cut -c -400 || true; sync";

#[derive(clap::Args)]
pub struct Args {
    /// Try this evenkeel, and build none
    #[arg(long = "program", value_name = "FILE")]
    binary: Option<PathBuf>,
    /// After `up`, run only the steps whose names contain one of these words
    #[arg(long, value_name = "WORDS", value_delimiter = ',')]
    only: Vec<String>,
    /// Run only the machine with SELinux
    #[arg(long)]
    selinux: bool,
}

struct Vm {
    work: PathBuf,
    stock: Stock,
    guest: Option<Guest>,
}

type Step = (&'static str, fn(&mut Vm) -> Result<()>);

const STEPS_UNTIL_UP: usize = 2;
const STEPS: &[Step] = &[
    ("a stock host with Docker", prepare),
    ("up", up),
    ("a pod with a memory limit", limit_memory),
    ("protection from pods", greedy_pods::protect),
    ("pods that take all they can", greedy_pods::take_all),
    ("local volumes", volumes::limit_and_expand),
    ("a restart of the agent", restart_the_agent),
    ("a power cut", cut_the_power),
    ("a reboot", reboot),
    ("reset", reset),
    ("a lab cluster inside it", lab),
];

impl Args {
    pub fn run(self) -> Result<()> {
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the virtual machine is amd64, and runs the binaries that are built here"
        );
        let is_chosen = |name: &str| self.only.is_empty() || self.only.iter().any(|word| name.contains(word));
        let is_wanted = |steps: &[Step]| steps.iter().any(|(name, _)| is_chosen(name));
        let with_docker = !self.selinux && is_wanted(STEPS);
        let with_selinux = is_wanted(selinux::STEPS);
        ensure!(with_docker || with_selinux, "no step has one of these words in its name: {}", self.only.join(", "));
        machine::install(&[machine::VM])?;
        let binary = dist::binary(self.binary.clone())?;
        if with_docker {
            let mut vm = Vm::new(disk::with_docker()?, &binary, &[])?;
            vm.run(STEPS, is_chosen)?;
            vm.remove()?;
        }
        if with_selinux {
            let older = [(OLDER_BUNDLE, supplies::older_bundle(&binary)?)];
            let mut vm = Vm::new(disk::with_selinux()?, &binary, &older)?;
            let outcome = vm.run(selinux::STEPS, is_chosen);
            // After a success too: a program may try something, be denied, and do without.
            vm.print(selinux::DENIALS);
            outcome?;
            vm.remove()?;
        }
        Ok(())
    }
}

impl Vm {
    /// A copy of the stock disk, and the supplies on a second one. `more` are further supplies, by name.
    fn new(stock: Stock, binary: &Path, more: &[(&str, PathBuf)]) -> Result<Self> {
        let work = supplies::cache()?.join("vm-run");
        let _ = fs::remove_dir_all(&work);
        let kit = work.join("kit");
        fs::create_dir_all(&kit)?;
        let busybox = supplies::tools()?.join("busybox");
        image::pack(&kit.join("busybox.tar"), IMAGE, &[busybox], &["/usr/local/bin/busybox"])?;
        let mut names = vec!["busybox.tar"];
        for (name, path) in [("bundle", supplies::bundle(binary)?), ("evenkeel", binary.into())].iter().chain(more) {
            std::os::unix::fs::symlink(path, kit.join(name))?;
            names.push(*name);
        }
        Command::new("tar").args(["-chf", SUPPLIES, "-C", "kit"]).args(names).current_dir(&work).run()?;
        Command::new("cp").arg("--sparse=always").arg(stock.directory.join(disk::DISK)).arg(&work).run()?;
        Ok(Self { work, stock, guest: None })
    }

    fn run(&mut self, steps: &[Step], is_chosen: impl Fn(&str) -> bool) -> Result<()> {
        for (index, (name, step)) in steps.iter().enumerate() {
            if index >= STEPS_UNTIL_UP && !is_chosen(name) {
                continue;
            }
            let began = Instant::now();
            step(self).inspect_err(|_| self.print(EVIDENCE)).with_context(|| {
                format!("{name} has failed; the disk and the console's log are in {}", self.work.display())
            })?;
            println!("{name:32}{:6.0} s", began.elapsed().as_secs_f64());
        }
        Ok(())
    }

    fn remove(mut self) -> Result<()> {
        self.guest = None;
        Ok(fs::remove_dir_all(&self.work)?)
    }

    /// The machine, which is booted if it is off.
    fn on(&mut self) -> Result<&mut Guest> {
        let guest = self.guest.take().map_or_else(|| Guest::boot(&self.work, &self.stock), Ok)?;
        Ok(self.guest.insert(guest))
    }

    /// Prints what the script does, if the machine is on.
    fn print(&mut self, script: &str) {
        self.guest.iter_mut().filter_map(|guest| guest.sh(script).ok()).for_each(|printed| eprintln!("{printed}"));
    }

    /// Each component's value of this field of `status`.
    fn components(&mut self, field: &str) -> Result<Vec<(Value, Value)>> {
        let status: Value = serde_json::from_str(&self.on()?.until("evenkeel status --local -o json")?)?;
        let components = status["components"].as_array().filter(|all| !all.is_empty()).context("no component runs")?;
        Ok(components.iter().map(|component| (component["name"].clone(), component[field].clone())).collect())
    }

    /// With no command that changes anything. A component that was started twice was taken for dead.
    fn await_working(&mut self) -> Result<()> {
        let restarts = self.components("restarts")?;
        ensure!(restarts.iter().all(|(_, count)| *count == 0), "slowness has cost restarts: {}", json!(restarts));
        self.on()?.until(DOCKER_ANSWERS).map(drop)
    }

    fn await_pod(&mut self) -> Result<String> {
        self.on()?.until("evenkeel kubectl exec limited -- busybox cat /sys/fs/cgroup/memory.max")
    }
}

fn prepare(vm: &mut Vm) -> Result<()> {
    let guest = vm.on()?;
    guest.sh("test $(stat -fc %T /sys/fs/cgroup) = cgroup2fs; grep -q ^/swap /proc/swaps")?;
    guest.sh(UNPACK_SUPPLIES)?;
    let pid_max = greedy_pods::PID_MAX;
    guest.sh(&format!(
        "echo kernel.pid_max={pid_max} >/etc/sysctl.d/99-pids.conf; sysctl -p /etc/sysctl.d/99-pids.conf"
    ))?;
    guest.until("docker load --input busybox.tar")?;
    guest.sh(&format!("docker run --detach --restart always --publish 8080:80 {IMAGE} httpd -f -h /etc"))?;
    guest.until(DOCKER_ANSWERS)?;
    eprintln!("{}", guest.sh("iptables -S FORWARD | grep -qx -- '-P FORWARD DROP'; uname -r; docker --version; sync")?);
    Ok(())
}

fn up(vm: &mut Vm) -> Result<()> {
    vm.on()?.sh("evenkeel up --bundle bundle --timeout 30m")?;
    vm.await_working()
}

fn limit_memory(vm: &mut Vm) -> Result<()> {
    let pod = |name: &str, restarts: &str, script: &str| {
        let resources = json!({"limits": {"memory": LIMIT}});
        let container = json!({"name": name, "image": IMAGE, "args": ["sh", "-c", script], "resources": resources});
        let spec = json!({"restartPolicy": restarts, "terminationGracePeriodSeconds": 1, "containers": [container]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    };
    // It takes more than its limit, and less than the swap has room for.
    let greedy = pod("greedy", "Never", "exec busybox dd if=/dev/zero of=/dev/null bs=128M count=1");
    let pods = format!("{}\n{greedy}", pod("limited", "Always", "exec busybox sleep 99999"));
    vm.on()?.until(&format!("echo '{pods}' | evenkeel kubectl apply -f -"))?;
    let limit = vm.await_pod()?;
    ensure!(limit == LIMIT.to_string(), "the pod's memory.max is {limit}");
    let end = vm.on()?.until("evenkeel kubectl get pod greedy -o jsonpath={..terminated.exitCode} | grep .")?;
    ensure!(end == "137", "a pod that took twice its limit ended with status {end}");
    Ok(())
}

fn restart_the_agent(vm: &mut Vm) -> Result<()> {
    let before = vm.components("pid")?;
    vm.on()?.sh("systemctl restart evenkeel")?;
    let after = vm.components("pid")?;
    ensure!(before == after, "components have restarted with the agent: {} became {}", json!(before), json!(after));
    Ok(())
}

fn cut_the_power(vm: &mut Vm) -> Result<()> {
    vm.on()?.sh("evenkeel kubectl create configmap acknowledged; echo lost > not-synced")?;
    vm.guest = None;
    vm.on()?.sh("test ! -s not-synced").context("the power cut has lost nothing, so it was none")?;
    vm.await_working()?;
    vm.on()?.sh("evenkeel kubectl get configmap acknowledged")?;
    vm.await_pod().map(drop)
}

fn reboot(vm: &mut Vm) -> Result<()> {
    vm.guest.take().map_or(Ok(()), Guest::shut_down)?;
    vm.await_working()?;
    vm.await_pod().map(drop)
}

fn reset(vm: &mut Vm) -> Result<()> {
    let started = "docker inspect --format '{{.State.StartedAt}}' $(docker ps --quiet)";
    let guest = vm.on()?;
    let before = guest.sh(started)?;
    guest.sh("evenkeel reset --yes")?;
    guest.until(
        "left=$(ls -d /var/lib/kubelet /var/lib/evenkeel/node /run/evenkeel /sys/fs/cgroup/{kubepods,evenkeel}* 2>/dev/null || true
            pgrep -l 'kube|etcd|pause|coredns|evenkeel' || true
            (nft list tables; ip -brief link; cat /proc/mounts) | grep -E 'evenkeel|kube|cni0|flannel' || true)
        echo \"$left\"; test -z \"$left\"",
    )?;
    ensure!(guest.sh(started)? == before, "Docker's container has restarted");
    guest.sh(DOCKER_ANSWERS).map(drop)
}

fn lab(vm: &mut Vm) -> Result<()> {
    let guest = vm.on()?;
    let cgroups = "find /sys/fs/cgroup -type d | sort";
    guest.sh(&format!("{cgroups} > before; evenkeel lab up --bare --bundle bundle"))?;
    guest.sh("evenkeel lab exec n1 -- evenkeel up --bundle /lab/assets.bundle --timeout 30m; evenkeel lab down")?;
    guest.until(&format!("! ({cgroups} | comm -13 before - | grep -E 'evenkeel|kubepods')")).map(drop)
}
