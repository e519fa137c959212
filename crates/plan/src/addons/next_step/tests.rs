use super::*;
use crate::addons::Content;

const OLD: Release = Release { digest: Sha256([1; 32]), revision: Some(1) };
const NEW: Release = Release { digest: Sha256([2; 32]), revision: Some(2) };
const LONG: Duration = Duration::from_secs(3600);

fn entry(applied: Option<Release>, good: Option<Release>) -> Entry {
    Entry { is_chart: true, has_release: true, namespace: "default".into(), applied, good, ..Entry::default() }
}

fn failed(mut entry: Entry, is_lasting: bool) -> Entry {
    entry.fail(NEW.digest, "why", is_lasting);
    entry
}

/// `NEW` is desired, and Helm's newest revision has this number and status.
fn next(entry: &Entry, (number, status): (u64, &str), change: impl FnOnce(&mut ObservedAddon)) -> Decision {
    let content = Content::Chart(String::new().into());
    let desired = DesiredAddon { namespace: "default".into(), content, values: Default::default(), digest: NEW.digest };
    let addon = Addon::default();
    let revision = Revision { number, status: status.into(), secret: String::new() };
    let mut observed = ObservedAddon {
        addon: Some(&addon),
        desired: Some(&desired),
        entry: Some(entry),
        revision: Some(&revision),
        health: Health::Ready,
        has_drifted: false,
        has_leftovers: false,
        blocker: None,
        may_prune: true,
        waited: Duration::ZERO,
        down_for: Duration::ZERO,
        is_retry_requested: false,
    };
    change(&mut observed);
    decide(&observed)
}

fn state(decision: Decision) -> State {
    let Decision::Rest(status) = decision else { panic!("{decision:?}") };
    status.state
}

#[test]
fn what_is_in_place_and_ready_is_left_alone_until_it_drifts() {
    let settled = entry(Some(NEW), Some(NEW));
    let overdue_and_retried = |addon: &mut ObservedAddon| {
        addon.is_retry_requested = true;
        addon.waited = LONG;
    };
    assert_eq!(state(next(&settled, (2, "deployed"), overdue_and_retried)), State::Ready);
    assert_eq!(next(&settled, (2, "deployed"), |addon| addon.has_drifted = true), Decision::Do(AddonStep::Repair));
    assert_eq!(next(&settled, (3, "deployed"), |_| ()), Decision::Do(AddonStep::Install));
}

#[test]
fn an_upgrade_that_is_not_ready_in_time_is_rolled_back_and_retried_rarely() {
    let unconfirmed = entry(Some(NEW), Some(OLD));
    let down = || Health::Down("why".into());
    assert_eq!(state(next(&unconfirmed, (2, "deployed"), |addon| addon.health = down())), State::Working);
    let given_up = failed(unconfirmed.clone(), true);
    let overdue = next(&unconfirmed, (2, "deployed"), |addon| (addon.health, addon.waited) = (down(), LONG));
    assert_eq!(overdue, Decision::Do(AddonStep::Store(given_up.clone().into())));
    assert_eq!(
        next(&given_up, (2, "deployed"), |addon| addon.is_retry_requested = true),
        Decision::Do(AddonStep::RollBack)
    );

    let back = Some(Release { revision: Some(3), ..OLD });
    let back = Entry { applied: back, good: back, ..given_up };
    assert_eq!(state(next(&back, (3, "deployed"), |addon| addon.waited = Duration::from_secs(599))), State::Failed);
    assert_eq!(next(&back, (3, "deployed"), |addon| addon.has_drifted = true), Decision::Do(AddonStep::Repair));
    assert_eq!(next(&back, (3, "deployed"), |addon| addon.waited = LONG), Decision::Do(AddonStep::Install));
    assert_eq!(next(&back, (3, "deployed"), |addon| addon.is_retry_requested = true), Decision::Do(AddonStep::Install));
}

#[test]
fn an_impossible_rollback_is_not_retried_and_an_old_failure_is_forgotten() {
    let mut stuck = failed(entry(None, Some(OLD)), true);
    stuck.give_up_rollback("a claim cannot shrink");
    assert_eq!(state(next(&stuck, (3, "failed"), |_| ())), State::Failed);

    let settled = entry(Some(NEW), Some(NEW));
    let mut with_failure = settled.clone();
    with_failure.fail(OLD.digest, "why", true);
    assert_eq!(next(&with_failure, (2, "deployed"), |_| ()), Decision::Do(AddonStep::Store(settled.into())));
}

#[test]
fn a_first_install_that_has_failed_stays_and_counts_once_it_is_ready() {
    let given_up = failed(entry(Some(NEW), None), true);
    assert_eq!(
        state(next(&given_up, (2, "deployed"), |addon| addon.health = Health::Down("why".into()))),
        State::Failed
    );
    assert_eq!(next(&given_up, (2, "deployed"), |_| ()), Decision::Do(AddonStep::Confirm));
}

#[test]
fn a_passing_fault_is_retried_soon_but_leaves_no_upgrade_half_done_for_ever() {
    let mut half_done = failed(entry(None, Some(OLD)), false);
    assert_eq!(state(next(&half_done, (2, "failed"), |_| ())), State::Retrying);
    assert_eq!(
        next(&half_done, (2, "failed"), |addon| addon.waited = Duration::from_secs(1)),
        Decision::Do(AddonStep::Install)
    );
    for _ in 1..MOST_HALF_DONE_ATTEMPTS {
        half_done.fail(NEW.digest, "why", false);
    }
    assert_eq!(next(&half_done, (2, "failed"), |_| ()), Decision::Do(AddonStep::RollBack));
}

#[test]
fn a_pending_release_is_recovered_at_once_only_if_the_step_was_ours() {
    assert_eq!(next(&entry(None, None), (1, "pending-install"), |_| ()), Decision::Do(AddonStep::DropPendingRevision));
    let not_ours = entry(Some(NEW), Some(NEW));
    assert_eq!(state(next(&not_ours, (3, "pending-upgrade"), |_| ())), State::Working);
    assert_eq!(
        next(&not_ours, (3, "pending-upgrade"), |addon| addon.waited = LONG),
        Decision::Do(AddonStep::DropPendingRevision)
    );
}

#[test]
fn leftovers_are_pruned_only_once_the_release_and_the_config_are_confirmed() {
    let with_leftovers = |good, may_prune| {
        next(&entry(Some(NEW), Some(good)), (2, "deployed"), |addon| {
            addon.has_leftovers = true;
            addon.may_prune = may_prune;
        })
    };
    assert_eq!(with_leftovers(OLD, true), Decision::Do(AddonStep::Confirm));
    assert_eq!(state(with_leftovers(NEW, false)), State::Ready);
    assert_eq!(with_leftovers(NEW, true), Decision::Do(AddonStep::Prune));
}

#[test]
fn nothing_is_removed_for_an_unconfirmed_config_or_before_what_depends_on_it() {
    let settled = entry(Some(NEW), Some(NEW));
    let unwanted = |may_prune, blocker| {
        next(&settled, (2, "deployed"), |addon| {
            addon.addon = None;
            addon.desired = None;
            addon.may_prune = may_prune;
            addon.blocker = blocker;
        })
    };
    assert_eq!([unwanted(false, None), unwanted(true, Some("app"))].map(state), [State::Working, State::Waiting]);
    assert_eq!(unwanted(true, None), Decision::Do(AddonStep::Remove));
}
