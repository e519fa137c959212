//! Sets aside the checkpoints that keep the kubelet from starting, and undoes what a CPU manager has left behind.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use evenkeel_api::layout::{KUBELET_ROOT, Layout};
use evenkeel_host::{containerd::store::running_tasks, files, kubelet, mounts, procfs, set_aside};
use evenkeel_plan::node::{
    repairs::Repair,
    runtime_files::checkpoints::{CPU_MANAGER, pins_cpus, protects_containers, refused_in},
};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::{
    clients::{
        RequestContext, SharedClients,
        cri::{
            ContainerState, LinuxContainerResources, ListContainersRequest, UpdateContainerResourcesRequest,
            runtime_service_client::RuntimeServiceClient,
        },
    },
    node::repairs,
    runtime::reconciler::{Fault, Reconciler, Report},
};

/// Says that running containers may be pinned by a checkpoint that has been set aside. It is volatile, like them.
const PINNED: &str = "/run/evenkeel/agent/pinned-cpus";

/// Call before the kubelet starts.
pub fn set_aside_damaged(layout: &Layout) {
    let Ok(mounts) = mounts::list() else { return };
    for path in kubelet::damaged_files(Path::new(KUBELET_ROOT), &mounts) {
        set_aside(layout, &path, "was damaged");
    }
}

/// Whether the kubelet has refused a checkpoint that running containers depend on.
pub fn refused_one_is_in_use(log: &str) -> bool {
    let protects = |path: &PathBuf| protects_containers(&fs::read(path).unwrap_or_default(), log);
    refused_in(log).iter().any(protects) && !running_tasks().is_empty()
}

/// Call with the log of a kubelet that has exited. Returns whether that has removed the cause.
pub fn set_aside_refused(layout: &Layout, log: &str) -> bool {
    let mut is_repaired = false;
    for path in refused_in(log).into_iter().filter(|path| path.exists()) {
        is_repaired |= set_aside(layout, &path, "was refused by the kubelet, as damaged or for other settings or CPUs");
    }
    is_repaired
}

fn set_aside(layout: &Layout, path: &Path, why: &str) -> bool {
    let keep = || {
        if path == cpu_checkpoint() && checkpoint_pins_cpus() == Some(true) {
            files::ensure_file(Path::new(PINNED), b"", 0o600)?;
        }
        set_aside::keep(layout, path)
    };
    keep()
        .map(|copy| {
            repairs::report(Repair::Checkpoint, format!("{} {why}; set aside {}", path.display(), copy.display()))
        })
        .inspect_err(|error| warn!("{error:#}"))
        .is_ok()
}

fn cpu_checkpoint() -> PathBuf {
    Path::new(KUBELET_ROOT).join(CPU_MANAGER)
}

fn checkpoint_pins_cpus() -> Option<bool> {
    pins_cpus(&fs::read(cpu_checkpoint()).ok()?)
}

/// The policy `static` moves running containers to their CPUs by itself, but `none` leaves them where they are.
pub struct UnpinCpus(pub SharedClients);

impl Reconciler for UnpinCpus {
    /// The kubelet's PID.
    type Input = u32;
    /// Whether it is done. The kubelet writes its new checkpoint a moment after it first answers.
    type Output = bool;
    const DOING: &'static str = "giving containers all CPUs again";
    const EVERY: Duration = Duration::from_secs(3600);

    async fn run(&mut self, _: &u32, _: &Report<'_, bool>) -> Result<bool, Fault> {
        if !Path::new(PINNED).exists() {
            return Ok(true);
        }
        match spawn_blocking(checkpoint_pins_cpus).await? {
            None => return Ok(false),
            Some(true) => {}
            Some(false) => self.unpin().await?,
        }
        files::remove_file(Path::new(PINNED))?;
        Ok(true)
    }

    fn is_settled(is_done: &bool) -> bool {
        *is_done
    }
}

impl UnpinCpus {
    async fn unpin(&self) -> Result<()> {
        let mut runtime = RuntimeServiceClient::new(self.0.get()?.cri.clone());
        let cpuset_cpus = procfs::text("/sys/devices/system/cpu/online");
        let listed = runtime.list_containers(ListContainersRequest {}).await.failed_to("list the containers")?;
        let mut outcome = Ok(());
        for container in listed.into_inner().containers {
            if container.state() == ContainerState::Running {
                // containerd leaves as it is whatever is not set.
                let linux = Some(LinuxContainerResources { cpuset_cpus: cpuset_cpus.clone() });
                let request = UpdateContainerResourcesRequest { container_id: container.id, linux };
                let answer = runtime.update_container_resources(request).await;
                outcome = outcome.and(answer.failed_to("change a container's CPUs").map(drop));
            }
        }
        outcome.inspect(|()| info!("the running containers may use all CPUs again"))
    }
}
