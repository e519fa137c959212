//! The reconcilers that repair the files of containerd, the kubelet and the CNI plugins, and what must wait for them.

use std::{sync::Arc, time::Duration};

use evenkeel_api::status::Progress;
use evenkeel_config::Component;
use evenkeel_host::containerd::store::Store;
use evenkeel_plan::node::{
    conditions::{Affects, StageName},
    runtime_files::store::has_duplicate_names,
};

use crate::{
    components::supervisor::Supervisor,
    node::{
        images::{ImageFiles, Runtime},
        local::Local,
        runtime_files::{
            checkpoints::UnpinCpus,
            cni::CniFiles,
            store::{self, ContainerdStore, StoreState},
        },
    },
    runtime::registry::{AwaitedBy::Nothing, ConditionHandle, Handle, Registry},
};

/// With many images the check takes minutes, and most pods would start without it.
const KUBELET_AWAITS_IMAGES_FOR: Duration = Duration::from_secs(30);

pub struct RuntimeFiles {
    store: Handle<ContainerdStore>,
    images: Handle<ImageFiles>,
    /// Unmet only while damage is known and cannot be repaired, and not during the long first check.
    image_repair: ConditionHandle,
    cni: Handle<CniFiles>,
    cpus: Handle<UnpinCpus>,
    /// The log of the last kubelet whose exit has been looked into.
    kubelet_exit: Option<Arc<str>>,
    /// The log of a containerd since whose exit another has run.
    earlier_containerd_exit: Option<Arc<str>>,
}

impl RuntimeFiles {
    /// A damaged store counts for the node's health through containerd, which it keeps from running.
    pub fn start(registry: &mut Registry, local: &Local) -> Self {
        let store = || Store(local.layout.clone());
        let images = ImageFiles::new(store());
        Self {
            store: registry.start("containerd-store", Affects::NOTHING, Nothing, ContainerdStore::new(store())),
            images: registry.start("image-files", Affects::NOTHING, Nothing, images),
            image_repair: registry.condition("image-repair", Affects::health(StageName::Core)),
            cni: registry.start("cni-files", Affects::NOTHING, Nothing, CniFiles::new(store())),
            cpus: registry.start("container-cpus", Affects::NOTHING, Nothing, UnpinCpus(local.clients())),
            kubelet_exit: None,
            earlier_containerd_exit: None,
        }
    }

    pub fn set_inputs(&mut self, local: &Local, supervisor: &Supervisor, runtime: Option<Runtime>) {
        let node = &local.node;
        let containerd = supervisor.history(Component::Containerd);
        let last_log = containerd.last_exit.map(|(_, log)| log);
        if containerd.pid.is_some() {
            self.earlier_containerd_exit = last_log.clone();
        }
        let is_earlier =
            |log: &Arc<str>| self.earlier_containerd_exit.as_ref().is_some_and(|old| Arc::ptr_eq(old, log));
        let log = last_log.filter(|log| !is_earlier(log)).unwrap_or_default();
        let is_down = containerd.pid.is_none();
        let input = store::Input {
            pid: containerd.pid,
            exits: containerd.exits,
            has_duplicate_names: has_duplicate_names(containerd.exits, &log, node.generations.is_unconfirmed()),
        };
        // In maintenance, only a start that is to happen anyway is prepared.
        let is_paused = node.held.contains(&Component::Containerd)
            || (node.cluster.is_in_maintenance() && (!is_down || containerd.exits > 0));
        let store = self.store.set_input((!is_paused).then_some(input));
        self.image_repair.set(match (store, self.images.set_input(runtime)) {
            (Progress::Retrying(why), _) | (_, Progress::Retrying(why)) => Progress::Retrying(why),
            _ => Progress::Done(()),
        });
        self.cni.set_input(Some(!is_down));
        self.cpus.set_input(supervisor.healthy_pid(Component::Kubelet));
    }

    /// An earlier exit says nothing of the checkpoints that a later kubelet has written.
    pub fn is_new_kubelet_exit(&mut self, log: &Arc<str>) -> bool {
        self.kubelet_exit.replace(log.clone()).is_none_or(|last| !Arc::ptr_eq(&last, log))
    }

    /// Whether the component must not run now.
    pub fn bars(&self, component: Component) -> bool {
        matches!(component, Component::Containerd | Component::Kubelet)
            && matches!(self.store.progress(), Progress::Done(StoreState::Damaged(_)))
    }

    /// What keeps a component that does not run from starting.
    pub fn obstacle(&self, component: Component, supervisor: &Supervisor) -> Option<String> {
        match component {
            _ if supervisor.is_running(component) => None,
            Component::Containerd => match self.store.progress() {
                Progress::Done(StoreState::Damaged(why)) => Some(format!("its store is being rebuilt, because {why}")),
                progress => progress.reason().map(String::from),
            },
            Component::Kubelet => {
                let start = supervisor.started_at(Component::Containerd)?;
                let Progress::Working(doing) = self.images.progress() else { return None };
                (start.elapsed() < KUBELET_AWAITS_IMAGES_FOR).then_some(doing)
            }
            _ => None,
        }
    }
}
