//! The loop's part in running the components: it gathers what the planner needs, and takes the planner's steps.

use std::collections::BTreeMap;

use anyhow::Result;
use evenkeel_api::diagnosis::Diagnosis;
use evenkeel_config::Component;
use evenkeel_plan::{
    components::supervise::{ComponentStep, ObservedComponent},
    etcd::local_members,
    node::stages::{NodeProgress, Prerequisites},
    recovery::safeguards::Restriction,
    rollout::registration,
};

use super::{NodeLoop, wanted};
use crate::{etcd::disk_reserve, node::runtime_files::checkpoints};

impl NodeLoop {
    pub(super) fn observe_components(&self, progress: &NodeProgress) -> BTreeMap<Component, ObservedComponent> {
        // A component that is no longer rendered is observed until it has stopped.
        let running =
            self.supervisor.components().into_iter().filter(|component| self.supervisor.is_running(*component));
        let all = self.local.components().into_iter().chain(running);
        all.map(|component| (component, self.observe_component(component, progress))).collect()
    }

    fn observe_component(&self, component: Component, progress: &NodeProgress) -> ObservedComponent {
        let node = &self.local.node;
        let spec = wanted(&self.local).specs.get(&component);
        let mut observed = self.supervisor.observed(component, spec, node, progress);

        let restriction = self.reconcilers.safeguards.restriction(node, component);
        let lacks_learner = component.is_etcd() && !node.etcd.local_member(component).may_run();
        let is_dropped = self.local.applied.is_some() && spec.is_none();
        let is_faulty = self.reconcilers.etcd_findings.get(&component).is_some_and(|finding| finding.stop)
            || local_members::outvoted(node, component).is_some();
        observed.barred = matches!(restriction, Some(Restriction::Stop(_)))
            || is_dropped
            || self.reconcilers.runtime_files.bars(component)
            || (component.is_etcd() && (lacks_learner || is_faulty));
        // The rest matters only for a start, and reads the disk.
        if observed.is_settled() {
            return observed;
        }

        let prerequisites = Prerequisites {
            has_files: self.local.applied.as_ref().map(|applied| &applied.generation)
                == node.generations.runnable().map(|(generation, _)| generation)
                && self.local.is_rendered_for_its_member_id(component),
            has_binary: progress.images.is_some() || self.local.has_binary(component),
            bootstrapped: node.is_bootstrapped(),
            etcd_data_is_lost: component.is_etcd() && self.local.etcd_data_is_lost(component),
            lacks_learner,
            lacks_events: local_members::sole_events_member(node)
                .is_some_and(|member| !self.supervisor.is_healthy(member)),
            role: node.role,
            joining: node.cluster.is_joining(),
            has_worked: node.generations.last_good.is_some(),
        };
        let lacks = restriction.as_ref().map(Restriction::reason).or(progress.lacks(component, &prerequisites));
        let lacks = lacks.or(registration::obstacle(node, component));
        let awaits_rules = !self.supervisor.is_running(component) && self.reconcilers.awaits_packet_filter(component);
        let lacks = lacks.or(awaits_rules.then_some("waiting for the packet filter"));
        let repair = || self.reconcilers.runtime_files.obstacle(component, &self.supervisor);
        observed.lacks = lacks.map(String::from).or_else(repair);
        observed
    }

    /// Returns the first failure to start a component.
    pub(super) fn take_steps(&mut self, steps: &BTreeMap<Component, ComponentStep>) -> Option<Diagnosis> {
        let mut failure = None;
        for (&component, step) in steps {
            match step {
                ComponentStep::Start => {
                    if component == Component::Kubelet {
                        checkpoints::set_aside_damaged(&self.local.layout);
                    }
                    let flags = if component.is_etcd() { self.prepare_etcd(component) } else { Ok(Vec::new()) };
                    failure = failure.or(self.supervisor.start(component, &wanted(&self.local), flags).err());
                }
                ComponentStep::Stop(reason) => self.supervisor.stop(component, *reason),
                ComponentStep::Keep | ComponentStep::Wait(_) => {}
            }
        }
        failure
    }

    /// Returns `crash`, unless the kubelet has just exited for a checkpoint that is now set aside. That counts against no
    /// command and no generation.
    pub(super) fn repair_kubelet_checkpoints(&mut self, crash: Option<Diagnosis>) -> Option<Diagnosis> {
        let Some((_, log)) = self.supervisor.history(Component::Kubelet).last_exit else { return crash };
        if !self.reconcilers.runtime_files.is_new_kubelet_exit(&log) {
            return crash;
        }
        if self.local.node.generations.is_unconfirmed() && checkpoints::refused_one_is_in_use(&log) {
            let cause = "the kubelet's new settings take CPUs or memory that running pods have for themselves";
            return Some(Diagnosis::new(cause).hint("drain the node, and apply the change again"));
        }
        if !checkpoints::set_aside_refused(&self.local.layout, &log) {
            return crash;
        }
        // A host often gets other CPUs while it is in maintenance.
        self.supervisor.ask_start([Component::Kubelet]);
        None
    }

    /// Returns the flags that this one start needs in addition.
    fn prepare_etcd(&mut self, member: Component) -> Result<Vec<String>> {
        self.local.prepare_etcd(member)?;
        let all_directories: Vec<_> = self.local.etcd_directories().into_values().collect();
        Ok(disk_reserve::before_start(&self.local.layout.etcd_directory(member), &all_directories))
    }
}
