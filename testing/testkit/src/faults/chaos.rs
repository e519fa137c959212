//! The faults of `evenkeel lab chaos`, one at a time. A new kind does not compile until it has its rows here.

use std::time::Duration;

use evenkeel_chaos::{
    Corruption, Fault as ChaosFault, Kind, Operation, Process, end_all_faults,
    power_cut::{self, Files},
    start_fault,
};
use evenkeel_config::Component::{Containerd, KubeProxy, KubeScheduler, Kubelet};
use evenkeel_lab::Loss;

use super::{Action, Fault};

const COMMAND_LIMIT: Duration = Duration::from_secs(280);
const NO_ANSWER: &[&str] = &["its agent does not answer"];

pub fn faults() -> Vec<Fault> {
    Kind::ALL.into_iter().flat_map(of_kind).collect()
}

fn of_kind(kind: Kind) -> Vec<Fault> {
    let loss = |percent| start(2, ChaosFault::Loss(Loss { from: Some(2), to: None, percent }));
    match kind {
        Kind::Kill => vec![
            Fault::repaired("the agent is killed", start(2, ChaosFault::Kill(Process::Agent))),
            Fault::repaired("containerd is killed", start(2, ChaosFault::Kill(Process::Component(Containerd)))),
            Fault::repaired("kube-proxy is killed", start(2, ChaosFault::Kill(Process::Component(KubeProxy)))),
        ],
        Kind::Freeze => {
            let freeze = ChaosFault::Freeze { process: Process::Component(Kubelet), thaws: false };
            vec![Fault::repaired("the kubelet is frozen", start(2, freeze))]
        }
        Kind::PowerCut => {
            // Apart, because a rebuilt store would hide the damage to what was in it.
            let (databases, others) = Files::ALL.into_iter().partition(|files| *files == Files::ContainerdDatabases);
            vec![
                Fault::reported("the power is off", NO_ANSWER, start(2, ChaosFault::PowerCut { damage: None }), end()),
                Fault::repaired("a power cut shortens containerd's databases", cut_and_boot(databases)),
                Fault::repaired("a power cut shortens all other files", cut_and_boot(others)),
            ]
        }
        Kind::Partition => {
            vec![Fault::reported("the host is partitioned", NO_ANSWER, start(2, ChaosFault::Partition), end())]
        }
        Kind::OneWay => vec![Fault::reported("all that the host sends is lost", NO_ANSWER, loss(100), end())],
        Kind::PacketLoss => vec![Fault::repaired("one packet in fifty is lost", loss(2)).undone_by(end())],
        Kind::FullDisk => {
            vec![Fault::reported("the disk is full", &["is full"], start(2, ChaosFault::FullDisk), end())]
        }
        Kind::Corruption => {
            let corrupt = |host, corruption| start(host, ChaosFault::Corruption(corruption));
            vec![
                Fault::repaired("etcd's database is garbled", corrupt(2, Corruption::GarbledDatabase)),
                Fault::repaired("etcd's directory is deleted", corrupt(3, Corruption::DeletedDirectory)),
            ]
        }
        Kind::FlushRules => {
            vec![Fault::repaired("all rules are flushed", start(2, ChaosFault::FlushRules)).counted_as("rules")]
        }
        Kind::DeleteBridge => {
            vec![Fault::repaired("cni0 is deleted", start(2, ChaosFault::DeleteBridge)).counted_as("network")]
        }
        // A node that leaves is no fault by itself.
        Kind::Membership => Vec::new(),
        Kind::Rollout => {
            let rollout = ChaosFault::Operation(Operation::Rollout { component: KubeScheduler, is_bad: true });
            vec![Fault::repaired("a bad flag is applied", start(1, rollout))]
        }
    }
}

fn start(host: u8, fault: ChaosFault) -> Action {
    Box::new(move |lab| start_fault(lab, &lab.host(host)?, fault, COMMAND_LIMIT))
}

fn end() -> Action {
    Box::new(end_all_faults)
}

fn cut_and_boot(groups: Vec<Files>) -> Action {
    Box::new(move |lab| {
        let host = lab.host(2)?;
        let damaged = power_cut::with_all_files(&host, &groups);
        host.power_on().and(damaged)
    })
}
