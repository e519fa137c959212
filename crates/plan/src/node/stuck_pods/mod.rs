//! Which of a live node's pods are stuck, why, and whether that is the node's fault.

mod kubelet_log;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use crate::kubernetes::views::{ContainerStatus, Pod};

/// Beyond a pod's grace period. It leaves time to report the pod within 30 s.
const STUCK_AFTER: Duration = Duration::from_secs(20);
/// A kubelet that logs no error may only be busy, as after a boot or in a drain.
const MORE_FOR_EACH_POD: Duration = Duration::from_secs(1);
/// The kubelet tries a pod again within 15 s. After an older error, the sandbox was made and an image is being pulled.
const SANDBOX_ERROR_COUNTS_FOR: Duration = Duration::from_secs(45);

const SANDBOX_ERRORS: [&str; 3] = ["CreatePodSandbox", "KillPodSandbox", "cgroups exist"];
/// In a terminating pod's errors from before it was deleted.
const START_ERRORS: [&str; 6] = [
    "StartContainer",
    "CreatePodSandbox",
    "MountVolume.",
    "unmounted volumes",
    "network is not ready",
    "context canceled",
];
/// In the error of a sandbox that no node could make from that pod's spec: the runtime's, and the CNI plugins'.
const SPEC_ERRORS: [&str; 6] = ["sysctl", "/proc/sys/", "memory limit too low", "seccomp", "FQDN", "user namespace"];
const NETWORK_SPEC_ERRORS: [&str; 2] = ["bandwidth", "network-attachment-definition"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Wait {
    Termination,
    Unknown,
    Sandbox,
    /// The kubelet is done with the pod.
    Finalizer,
}

struct WaitingPod {
    pod: Pod,
    wait: Wait,
    /// When it began to wait, or when its grace period ends.
    since: Duration,
    /// The most pods that were terminating or unknown at once while it waited.
    backlog: u32,
    /// The kubelet's last error about its sandbox, and when that was first read.
    sandbox_error: Option<(String, Duration)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    /// Makes the node unhealthy.
    pub fault: Option<String>,
    /// About pods that only their owners can fix.
    pub warnings: Vec<String>,
}

/// The node's pods that wait for something, by UID. Times are by the caller's monotonic clock: the API server's may
/// differ, and a kubelet that restarts gives each pod its whole grace period again.
#[derive(Default)]
pub struct WaitingPods(BTreeMap<String, WaitingPod>);

impl WaitingPods {
    pub fn update(&mut self, pod: Pod, now: Duration) {
        let Some(wait) = wait_of(&pod) else { return self.remove(&pod) };
        let grace = Duration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or_default());
        let since = now.saturating_add(grace);
        match self.0.get_mut(&pod.metadata.uid) {
            Some(known) if known.wait == wait => {
                known.pod = pod;
                known.since = known.since.min(since);
            }
            _ => {
                let waiting = WaitingPod { pod, wait, since, backlog: 0, sandbox_error: None };
                self.0.insert(waiting.pod.metadata.uid.clone(), waiting);
            }
        }
        let backlog = self.0.values().filter(|other| matches!(other.wait, Wait::Termination | Wait::Unknown)).count();
        for waiting in self.0.values_mut() {
            waiting.backlog = waiting.backlog.max(backlog.try_into().unwrap_or(u32::MAX));
        }
    }

    pub fn remove(&mut self, pod: &Pod) {
        self.0.remove(&pod.metadata.uid);
    }

    /// If not, [`Self::judge`] finds nothing, whatever the log says.
    pub fn any_is_overdue(&self, now: Duration) -> bool {
        self.0.values().any(|waiting| now.saturating_sub(waiting.since) >= STUCK_AFTER)
    }

    /// Names one pod of each kind, and counts the others. `log` is the end of the kubelet's.
    pub fn judge(&mut self, log: &str, now: Duration) -> Findings {
        let errors = kubelet_log::errors(log);
        let mut kinds: BTreeMap<(bool, Wait), (String, usize)> = BTreeMap::new();
        for waiting in self.0.values_mut() {
            if let Some(finding) = waiting.finding(&errors, now) {
                kinds.entry((finding.is_nodes_fault, waiting.wait)).or_insert((finding.text, 0)).1 += 1;
            }
        }
        let mut faults = Vec::new();
        let mut warnings = Vec::new();
        for ((is_nodes_fault, _), (text, count)) in kinds {
            let text = if count > 1 { format!("{text} (and {} more like it)", count - 1) } else { text };
            if is_nodes_fault { faults.push(text) } else { warnings.push(text) }
        }
        Findings { fault: (!faults.is_empty()).then(|| faults.join("; ")), warnings }
    }
}

struct PodFinding {
    text: String,
    is_nodes_fault: bool,
}

impl WaitingPod {
    fn finding(&mut self, all_errors: &[&str], now: Duration) -> Option<PodFinding> {
        let waited = now.saturating_sub(self.since);
        if waited < STUCK_AFTER {
            return None;
        }
        let metadata = &self.pod.metadata;
        let name = metadata.full_name();
        // The kubelet knows a static pod by another UID than its mirror's.
        let uid = metadata.annotation("kubernetes.io/config.mirror").unwrap_or(&metadata.uid);
        let mut errors: Vec<_> = all_errors.iter().copied().filter(|line| line.contains(uid)).collect();
        let (state, observation) = match self.wait {
            Wait::Sandbox => return self.sandbox_finding(&errors, now),
            Wait::Finalizer => {
                let finalizers = metadata.finalizers.join(", ");
                let text = format!("the pod {name} stays Terminating until its finalizers are removed: {finalizers}");
                return Some(PodFinding { text, is_nodes_fault: false });
            }
            Wait::Unknown => ("Unknown", "the kubelet has not started its containers again"),
            Wait::Termination => {
                let observation = if self.pod.has_finished() {
                    "its containers have stopped, but the kubelet has not removed it"
                } else {
                    "the kubelet has not stopped it"
                };
                errors.retain(|line| !mentions(line, &START_ERRORS));
                ("Terminating", observation)
            }
        };
        // That the kubelet has waited for volumes in vain says less than a volume's own error.
        let cause = match errors.iter().rfind(|line| !line.contains("mounted volumes=")).or(errors.last()) {
            Some(line) => kubelet_log::cause(line),
            None if waited < STUCK_AFTER + MORE_FOR_EACH_POD * self.backlog => return None,
            None => observation.into(),
        };
        Some(PodFinding { text: format!("the pod {name} is stuck in {state}: {cause}"), is_nodes_fault: true })
    }

    /// A pod that waits for a volume or an image has no sandbox either, so only repeated errors count.
    fn sandbox_finding(&mut self, errors: &[&str], now: Duration) -> Option<PodFinding> {
        let is_about_sandbox = |line: &str| mentions(line, &SANDBOX_ERRORS);
        if let [.., earlier, last] = errors
            && is_about_sandbox(earlier)
            && is_about_sandbox(last)
            && self.sandbox_error.as_ref().is_none_or(|(known, _)| known != last)
        {
            self.sandbox_error = Some((last.to_string(), now));
        }
        let (line, read_at) = self.sandbox_error.as_ref()?;
        if now.saturating_sub(*read_at) > SANDBOX_ERROR_COUNTS_FOR {
            return None;
        }
        let cause = kubelet_log::cause(line);
        let is_nodes_fault = if cause.contains("failed to setup network") {
            !mentions(line, &NETWORK_SPEC_ERRORS)
        } else {
            self.pod.spec.runtime_class_name.is_none() && !mentions(&cause, &SPEC_ERRORS)
        };
        let text = format!("the pod {} cannot get a sandbox: {cause}", self.pod.metadata.full_name());
        Some(PodFinding { text, is_nodes_fault })
    }
}

fn mentions(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.contains(word))
}

fn wait_of(pod: &Pod) -> Option<Wait> {
    if pod.is_terminating() {
        // The kubelet's last act is to delete the pod with no grace period.
        let is_released = pod.metadata.deletion_grace_period_seconds == Some(0);
        return Some(if is_released && !pod.metadata.finalizers.is_empty() {
            Wait::Finalizer
        } else {
            Wait::Termination
        });
    }
    if pod.has_finished() {
        return None;
    }
    let status = &pod.status;
    let containers = || status.init_container_statuses.iter().chain(&status.container_statuses);
    let is_unknown = |container: &ContainerStatus| {
        let reason = container.state.terminated.as_ref().map(|state| state.reason.as_str());
        matches!(reason, Some("Unknown" | "ContainerStatusUnknown"))
    };
    let runs = containers().any(|container| container.state.running.is_some());
    let sandbox = status.conditions.iter().find(|condition| condition.kind == "PodReadyToStartContainers");
    let has_sandbox = sandbox.map(|condition| condition.status == "True");
    // After a boot the containers stay Unknown until the init containers are through, and those may be the user's fault.
    let is_lost = has_sandbox != Some(true) && !runs && containers().any(is_unknown);
    if status.phase == "Unknown" || is_lost {
        return Some(Wait::Unknown);
    }
    (has_sandbox == Some(false)).then_some(Wait::Sandbox)
}
