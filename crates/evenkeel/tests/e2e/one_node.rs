//! The scenarios of several topics that need no more than a node with the defaults.

use evenkeel_lab::Init;

use crate::{
    assets, bad_flags, changes, cis, containerd, containerd_registries, converging,
    harness::{Node, expect, scenarios},
    manual, moving, power, protection, repairs, rollouts, supervision,
};

fn create() -> Node {
    let node = Node::boot(Init::Systemd).with_busybox();
    let up = node.run(&format!("{} --timings -v", node.up_command("")));
    let timings = expect(up, 0, &["CRITICAL", "  kubelet is running", "kube-apiserver is healthy"]).stdout;
    assert!(timings.ends_with(" s    the add-ons are ready\n"), "{timings}");
    node
}

#[test]
fn a_node_is_left_alone_follows_its_config_and_repairs_itself() {
    let node = create();
    node.kubectl("create configmap created-with");
    node.deploy_web();
    scenarios!(
        node,
        converging::a_second_up_changes_nothing,
        cis::the_scored_checks_pass_but_for_those_that_the_manual_explains,
        converging::drifted_content_is_repaired_with_no_command,
        converging::drifted_modes_are_repaired_but_not_in_volumes_or_images,
        changes::what_cannot_change_is_refused,
        changes::a_change_restarts_only_its_component_and_is_recorded,
        changes::a_bad_change_is_rolled_back,
        bad_flags::a_misspelt_field_is_rolled_back,
        long(bad_flags::a_misspelt_field_of_each_component_is_rolled_back),
        protection::etcd_has_priority_and_gets_it_without_a_restart,
        protection::pods_are_not_offered_all_memory_and_pids,
        changes::a_new_api_name_gets_a_new_certificate,
        manual::the_oidc_example_is_taken_by_the_api_server,
        repairs::the_agents_own_files_come_back,
        repairs::deleted_objects_and_images_come_back,
        repairs::dns_follows_the_hosts_resolvers,
        repairs::etcd_is_not_started_on_an_empty_directory,
        long(repairs::a_missing_state_directory_is_not_taken_for_a_fresh_host),
        supervision::the_agent_is_killed_and_restarted_unnoticed,
        supervision::killed_components_come_back,
        supervision::frozen_components_come_back,
        supervision::the_operator_overrules_the_agent,
        long(supervision::a_component_that_keeps_failing_backs_off),
        supervision::logs_are_shown_followed_and_rotated,
        supervision::status_can_be_watched,
        containerd::a_pod_finds_the_usual_socket_and_may_dump_core,
        containerd::another_containerd_keeps_the_usual_socket,
        containerd::drop_ins_and_runtimes_take_effect_and_a_broken_one_is_named,
        containerd_registries::tokens_mirrors_and_certs_d_work_and_crictl_needs_no_flags,
        moving::a_single_node_follows_its_address,
        long(moving::a_single_node_boots_with_another_address),
    );
}

#[test]
#[ignore = "long variations: each waits for a timeout or a lease"]
fn a_node_outlasts_slow_faults() {
    scenarios!(
        create(),
        converging::a_quiet_minute_changes_nothing,
        supervision::check_fails_when_only_real_work_shows_the_fault,
        assets::damaged_binaries_come_back,
        rollouts::a_single_node_rolls_a_bad_change_back,
        changes::a_bad_change_to_each_component_is_rolled_back,
        supervision::the_other_components_come_back_when_frozen,
        supervision::the_whole_node_stops_and_starts,
        power::a_power_cut_that_empties_and_cuts_off_files_loses_nothing,
    );
}
