//! The clusters on which the scenarios with several nodes run. Each scenario builds on those before it.

use evenkeel_config::Component;
use evenkeel_lab::{Families, Init, Spec};

use crate::{
    availability::{self, OUTSIDE_ADDRESS, OUTSIDE_NAME},
    cluster::Cluster,
    confinement, dual_stack,
    guard::{self, ALLOWED_SOURCES, METRICS_PORT},
    harness::{await_output, expect, finish, scenarios},
    joining, leaving, limits, moving, network_health, network_policy, overlay, overview, policy_enforcement, reset,
    rollouts, routing, tokens,
};

/// Dual-stack. n1 to n3 are controllers and n4 and n5 workers. They join at the same moment, and nothing on n1 notices.
fn five_nodes() -> Cluster {
    let config = format!(
        "{}  allowedSourceRanges: {ALLOWED_SOURCES}
api: {{extraNames: [{OUTSIDE_NAME}, {OUTSIDE_ADDRESS}]}}
etcd: {{allowedSourceRanges: {ALLOWED_SOURCES}}}
agent: {{metricsPort: {METRICS_PORT}}}
",
        overlay::CONFIG
    );
    let spec = Spec { hosts: 6, init: Init::Systemd, mtu: 1400, families: Families::Dual, ..Spec::default() };
    let cluster = Cluster::create(spec, &config);
    let first = cluster.node(1);
    let before = first.status();
    // With `--raw`, kubectl does not open a broken watch again.
    let watch =
        first.start("evenkeel kubectl get --raw '/api/v1/namespaces/default/configmaps?watch=true&resourceVersion=0'");
    await_output(&watch, "kube-root-ca.crt");

    let controller = cluster.token("--role controller --uses 2");
    let worker = cluster.token("--role worker");
    let joins = [(2, &controller), (3, &controller), (4, &worker), (5, &worker)]
        .map(|(number, token)| cluster.node(number).start_join(token));
    for joined in joins.map(finish) {
        expect(joined, 0, &[]);
    }

    assert_eq!(cluster.voters(), ["n1", "n2", "n3"]);
    assert_eq!(first.restarted_since(&before), [] as [Component; 0]);
    cluster.node(3).kubectl("create configmap after-the-joins");
    await_output(&watch, "after-the-joins");
    cluster.await_healthy();
    cluster
}

#[test]
fn five_hosts_join_at_once_outlast_faults_and_leave() {
    scenarios!(
        five_nodes(),
        overview::every_node_reports_the_whole_cluster,
        availability::each_controller_has_a_context_and_the_extra_names,
        confinement::a_worker_holds_no_secret_but_its_own,
        confinement::a_worker_is_refused_what_is_for_controllers,
        confinement::a_worker_cannot_pass_for_the_api_server_or_another_node,
        overlay::pods_reach_each_other_across_hosts,
        dual_stack::pods_services_dns_and_node_ports_have_both_families,
        long(network_health::a_fault_of_the_second_family_alone_is_reported),
        network_policy::scenarios,
        policy_enforcement::scenarios,
        overlay::the_overlay_is_in_flannels_format,
        guard::the_tunnel_takes_packets_only_from_members,
        guard::a_route_through_a_node_leads_to_no_pod,
        guard::etcd_answers_only_controllers,
        long(guard::the_rules_return_after_a_flush_even_while_the_api_is_away),
        long(routing::ipv6_has_its_own_routes_and_rules),
        overlay::the_overlay_is_repaired,
        rollouts::a_scheduler_flag_restarts_only_schedulers,
        |cluster| rollouts::a_bad_flag_touches_one_node(cluster, Component::Etcd),
        leaving::maintenance_drains_a_node_and_pauses_its_repairs,
        long(availability::a_sick_etcd_restarts_no_api_server_and_stops_a_removal),
        availability::the_first_controller_is_powered_off,
        long(leaving::a_budget_holds_up_a_leave_which_can_be_called_off),
        leaving::a_worker_that_has_left_is_refused,
        leaving::a_dead_controller_is_removed_and_stays_out,
        guard::a_node_that_has_gone_is_shut_out,
        reset::nothing_of_either_family_stays,
    );
}

#[test]
#[ignore = "a long variation: the faults that the other test leaves out"]
fn five_hosts_outlast_more_losses_and_changed_addresses() {
    scenarios!(
        five_nodes(),
        overview::a_converged_cluster_is_quiet,
        availability::the_other_controllers_are_lost_in_turn,
        availability::etcds_leader_is_partitioned,
        availability::all_hosts_are_powered_off_and_start_in_any_order,
        moving::a_worker_follows_its_secondary_address,
        moving::a_controller_and_a_worker_follow_their_addresses,
        moving::two_controllers_swap_their_addresses,
    );
}

/// n2 and then n3 become controllers. n4 is refused again and again.
#[test]
fn joins_are_refused_undone_and_resumed_and_the_first_host_is_not_special() {
    scenarios!(
        Cluster::create(Spec { hosts: 4, init: Init::Plain, ..Spec::default() }, ""),
        tokens::tokens_are_listed_revoked_and_stored_hashed,
        tokens::each_bad_token_has_its_own_message_and_changes_nothing,
        tokens::no_secret_is_sent_to_a_server_that_fails_the_pin,
        joining::preflight_names_what_is_in_the_way,
        limits::large_requests_are_refused,
        limits::guessing_is_throttled_for_the_guesser_alone,
        long(limits::slow_clients_hold_nobody_up),
        leaving::the_last_controller_cannot_leave,
        joining::a_failed_join_a_lost_learner_and_power_cuts_do_not_stop_a_join,
        overview::two_voters_are_warned_of,
        leaving::the_first_host_leaves_during_a_join_and_joins_again,
    );
}
