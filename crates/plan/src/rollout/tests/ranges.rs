//! Adding an IP family or a Service range to a running cluster.

use std::collections::BTreeSet;

use evenkeel_api::{
    membership::Maintenance,
    rollout::{
        Backup, Part, State,
        messages::{RolloutCommand, Target},
        progress::Stage,
        view::NodeProgress,
    },
};
use evenkeel_config::Component;

use super::model::{Cluster, Fault, flag, upgrade};
use crate::rollout::{
    advance, begin::steer, diff::tests::config, following, generation, generation::tests::running, refusals,
    registration, view,
};

fn pods(target: &mut Target) {
    target.config.cluster.network.pod_cidrs.push("fd00:244::/56".parse().unwrap());
}

fn services(range: &str) -> impl FnOnce(&mut Target) {
    |target| target.config.cluster.network.service_cidrs.push(range.parse().unwrap())
}

fn dual_stack(target: &mut Target) {
    pods(target);
    services("fd00:96::/112")(target);
}

impl Cluster {
    /// Its nodes do not render their candidates.
    fn quick(workers: u8) -> Self {
        let mut cluster = Self::with_workers(workers);
        cluster.secrets = None;
        cluster
    }

    fn second_subnets(&self) -> usize {
        BTreeSet::from_iter(self.hosts.values().filter_map(|host| host.node.secondary_pod_subnet)).len()
    }

    fn parts(&self) -> Vec<(Part, bool)> {
        self.rollout().phases.iter().map(|phase| (phase.part, phase.point_of_no_return().is_some())).collect()
    }

    fn stage_of(&self, name: &str) -> Option<Stage> {
        let turn = self.membership.named(name)?.rollout_progress.turn?;
        turn.registers_again.then_some(turn.stage)
    }

    #[track_caller]
    fn assert_dual_stack(&self) {
        let view = view::of(&self.membership);
        assert_eq!((self.rollout().state, self.second_subnets()), (State::Done, self.hosts.len()), "{view:#?}");
        assert!(view.nodes.iter().all(|node| node.state == NodeProgress::Done), "{view:#?}");
        assert!(self.membership.members.values().all(|member| !member.rollout_progress.is_registering()));
        assert!(!advance::has_work(&self.membership));
    }
}

#[test]
fn the_control_plane_gets_the_family_after_a_backup_and_then_each_node_is_drained_and_registered_again() {
    let mut cluster = Cluster::with_workers(3);
    cluster.apply(dual_stack);
    assert_eq!(cluster.parts(), [(Part::IpFamily, true), (Part::PodSubnets, true)]);
    cluster.run_until(|cluster| !cluster.waves.is_empty());
    assert!(matches!(cluster.rollout().backup, Backup::Made(_)));
    for stage in [Stage::Draining, Stage::Registering, Stage::Changing, Stage::Uncordoning] {
        cluster.run_until(|cluster| cluster.stage_of("n4") == Some(stage));
    }
    // The batch counts once the first worker has passed.
    cluster.run_until(|cluster| cluster.stage_of("n5").is_some() && cluster.stage_of("n6").is_some());
    cluster.settle();
    assert_eq!(cluster.waves_of(3).concat(), [1, 2, 3, 4, 5, 6]);
    cluster.assert_dual_stack();
}

#[test]
fn without_a_batch_one_worker_at_a_time_is_registered_again() {
    let mut cluster = Cluster::quick(3);
    let mut request = cluster.order(dual_stack);
    request.options.batch = None;
    cluster.begin(&request).unwrap();
    cluster.run_until(|cluster| {
        let names = cluster.membership.members.values().map(|member| &member.identity.name);
        assert!(names.filter_map(|name| cluster.stage_of(name)).count() <= 1);
        cluster.rollout().state == State::Done
    });
    cluster.assert_dual_stack();
}

#[test]
fn a_host_that_lacks_the_family_ends_the_rollout_before_any_node_changes() {
    let mut cluster = Cluster::quick(2);
    cluster.host(5).fault = Some((2, Fault::Unfit));
    cluster.apply(dual_stack);
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.running()), (State::RolledBack, vec![1; 5]));
    assert!(cluster.waves.is_empty() && cluster.rollout().failure.as_ref().unwrap().message.starts_with("n5: "));
}

#[test]
fn a_power_cut_of_any_host_or_of_all_is_survived_at_every_step() {
    let mut cluster = Cluster::quick(1);
    cluster.apply(dual_stack);
    cluster.run_until(|cluster| {
        for hosts in [&[1][..], &[3], &[4], &[1, 2, 3, 4]] {
            let mut cut = cluster.clone();
            hosts.iter().for_each(|host| cut.switch_off(*host));
            cut.settle();
            hosts.iter().for_each(|host| cut.switch_on(*host));
            cut.settle();
            cut.assert_dual_stack();
        }
        cluster.rollout().state == State::Done
    });
}

#[test]
fn a_node_that_was_off_or_in_maintenance_catches_up() {
    let mut cluster = Cluster::quick(2);
    let set_maintenance = |cluster: &mut Cluster, maintenance| {
        cluster.membership.members.values_mut().last().unwrap().maintenance = maintenance;
    };
    cluster.switch_off(4);
    set_maintenance(&mut cluster, Maintenance::On);
    cluster.apply(dual_stack);
    cluster.settle();
    assert_eq!((cluster.rollout().state, cluster.second_subnets()), (State::Done, 3));
    cluster.switch_on(4);
    set_maintenance(&mut cluster, Maintenance::Off);
    cluster.settle();
    cluster.assert_dual_stack();
}

#[test]
fn a_node_that_fails_with_its_new_subnet_halts_the_rollout_until_it_is_resumed_or_replaced() {
    for is_replaced in [false, true] {
        let mut cluster = Cluster::quick(1);
        cluster.host(2).fault = Some((3, Fault::FailsWithSubnet));
        cluster.apply(dual_stack);
        cluster.settle();
        assert_eq!((cluster.rollout().state, cluster.second_subnets()), (State::Halted, 2));
        assert!(steer(&mut cluster.membership, RolloutCommand::Abort).is_err());
        cluster.host(2).fault = None;
        if is_replaced {
            cluster.apply(flag(Component::Kubelet, 2));
            assert_eq!(cluster.parts(), [(Part::Config, false), (Part::PodSubnets, true)]);
        } else {
            steer(&mut cluster.membership, RolloutCommand::Resume).unwrap();
        }
        cluster.settle();
        cluster.assert_dual_stack();
    }
}

#[test]
fn a_second_pod_range_alone_can_be_aborted_until_the_first_phase_is_done() {
    let mut cluster = Cluster::quick(1);
    cluster.apply(pods);
    assert_eq!(cluster.parts(), [(Part::IpFamily, false), (Part::PodSubnets, true)]);
    cluster.run_until(|cluster| cluster.running()[3] == 2);
    steer(&mut cluster.membership, RolloutCommand::Abort).unwrap();
    cluster.settle();
    assert_eq!((cluster.running(), cluster.second_subnets()), (vec![1; 4], 0));
}

#[test]
fn service_ranges_register_no_node_again() {
    let mut cluster = Cluster::quick(1);
    cluster.apply(pods);
    cluster.settle();
    for (range, part) in [("fd00:96::/112", (Part::IpFamily, true)), ("10.112.0.0/16", (Part::Config, false))] {
        cluster.apply(services(range));
        assert_eq!(cluster.parts(), [part]);
        cluster.settle();
    }
    cluster.assert_dual_stack();
}

#[test]
fn a_family_is_added_neither_with_an_upgrade_nor_while_a_node_is_behind() {
    let mut cluster = Cluster::quick(1);
    let both = cluster.order(|target| {
        dual_stack(target);
        upgrade("3.5.32", "1.34.0")(target);
    });
    assert!(cluster.begin(&both).unwrap_err().diagnosis.message.contains("change binaries"));
    cluster.membership.members.values_mut().last().unwrap().rollout_progress.report.running = None;
    let refusal = cluster.begin(&cluster.order(dual_stack)).unwrap_err();
    assert_eq!(refusal.diagnosis.message, "n4 does not run generation 1 yet");
}

#[test]
fn a_kubelet_does_not_start_while_its_node_may_be_missing() {
    let mut cluster = Cluster::quick(0);
    cluster.apply(dual_stack);
    let waits = |cluster: &Cluster| registration::obstacle(&cluster.hosts[&1].node, Component::Kubelet).is_some();
    cluster.run_until(waits);
    assert_eq!(registration::obstacle(&cluster.hosts[&1].node, Component::KubeApiserver), None);
    cluster.settle();
    assert!(!waits(&cluster));
}

#[test]
fn up_adds_a_range_only_by_a_rollout_even_on_one_node() {
    let node = running();
    let file = config("network: {serviceCIDRs: [10.96.0.0/12, 10.112.0.0/16]}").config;
    assert!(following::needs_rollout(&node, &file, None));
    let proposal = evenkeel_api::node_state::generations::Proposal {
        config: file,
        document: None,
        origins: Default::default(),
        source: None,
    };
    let next = generation::next_generation(&node, proposal);
    assert_eq!(refusals::of_local_change(&node, &next, &node.identity, true).len(), 1);
}
