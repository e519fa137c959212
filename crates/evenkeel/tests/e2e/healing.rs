//! A controller and a worker under faults: what can be made again is, and the rest shows in `status`.

use evenkeel_lab::{Init, Spec};

use crate::{
    cluster::Cluster, faults, harness::scenarios, health, moving, network_health, network_repairs, routing,
    runtime_files, servers,
};

/// With the default config, disks of their own, and [`servers`] on the first two nodes.
#[track_caller]
pub fn cluster(controllers: u8, workers: u8) -> Cluster {
    let spec = Spec { hosts: controllers + workers, init: Init::Systemd, disk_gib: Some(8), ..Spec::default() };
    let cluster = Cluster::create(spec, "").grown_to(controllers.into(), workers.into());
    servers::deploy(&cluster);
    cluster
}

#[test]
fn faults_of_the_network_the_disks_and_the_runtime_are_repaired_or_reported() {
    scenarios!(
        cluster(1, 1),
        long(faults::the_workload_notices_a_fault),
        network_health::dropped_dns_is_reported_with_its_rule,
        long(network_health::dropped_connections_from_other_nodes_are_reported_by_the_node_that_drops_them),
        network_repairs::flushed_rules_come_back,
        network_repairs::running_pods_are_attached_to_a_new_bridge,
        routing::services_are_reached_with_no_default_route,
        routing::the_clusters_traffic_keeps_its_routes_under_a_vpn,
        long(network_repairs::a_damaged_file_is_set_aside_and_a_repeated_repair_is_one_event),
        long(moving::a_node_keeps_its_address_beside_a_floating_one),
        faults::no_quick_fault_is_silent,
        health::a_disk_without_inodes_or_space_is_reported_until_it_has_some,
        health::stuck_pods_are_reported_with_their_causes_and_hold_up_no_command,
        health::coredns_is_spread_again_after_a_drain_with_no_gap,
        runtime_files::a_power_cut_that_damages_the_runtimes_files_is_repaired,
        runtime_files::a_damaged_database_of_containerd_is_rebuilt,
        long(runtime_files::the_cpu_managers_policy_can_be_changed_and_changed_back),
        long(health::a_read_only_disk_and_then_an_unknown_pod_are_reported),
        long(health::restarts_for_renewed_certificates_are_neither_wrong_nor_down),
        // It leaves its flags in the config.
        health::a_rollouts_restarts_are_neither_wrong_nor_down,
        long(network_health::a_node_with_110_pods_is_healthy_and_tested),
    );
}

#[test]
#[ignore = "a long variation: further cases of the same faults"]
fn rarer_faults_are_repaired_or_reported() {
    scenarios!(
        cluster(1, 1),
        network_repairs::kube_proxys_table_is_repaired_when_others_change_it_and_only_then,
        network_repairs::a_pod_whose_link_is_deleted_gets_a_new_sandbox,
        network_repairs::rules_that_were_flushed_while_no_agent_ran_come_back,
        runtime_files::lost_leases_and_damaged_results_are_repaired_while_pods_run,
        network_repairs::rules_come_back_while_the_api_is_away,
        runtime_files::a_checkpoint_that_the_kubelet_refuses_is_set_aside,
        runtime_files::a_store_is_rebuilt_after_any_damage_to_its_databases,
        health::a_frozen_disk_is_reported_until_it_thaws,
    );
}
