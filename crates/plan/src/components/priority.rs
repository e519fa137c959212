//! Which of our processes the kernel kills last when memory runs out, and which get CPU and I/O first.

use evenkeel_config::Component;

/// The same as the kubelet's. The lowest that a pod's container gets is -997, and -1000 could leave nothing to kill.
pub const CRITICAL_OOM_SCORE: i32 = -999;
const IMPORTANT_OOM_SCORE: i32 = -998;

/// `None` if the component sets its own, from a setting that the operator may have changed.
pub fn oom_score(component: Component) -> Option<i32> {
    use Component::*;
    match component {
        Balancer | Etcd | Auxiliary(_) | KubeApiserver => Some(CRITICAL_OOM_SCORE),
        Datastore(_) | KubeControllerManager | KubeScheduler => Some(IMPORTANT_OOM_SCORE),
        Containerd | Kubelet | KubeProxy => None,
    }
}

/// A datastore has no such priority, because workloads decide how busy it is.
pub fn has_cpu_and_io_priority(component: Component) -> bool {
    matches!(component, Component::Etcd | Component::Auxiliary(_))
}
