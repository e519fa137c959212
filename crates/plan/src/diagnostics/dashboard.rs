//! The page of `status --watch`: what is wrong first, with its reason, and then a summary of the cluster.

use std::collections::BTreeSet;

use evenkeel_api::{
    addons::{self as addon, Statuses},
    diagnosis::printable,
    etcd::member_name,
    inspection::Dates,
    membership::{Maintenance, Phase, Role},
    node_api::{EtcdMemberInfo, NodeInfo},
    rollout::view::{NodeProgress, View},
    status::Status,
};
use evenkeel_config::Component;

use super::{
    overview::fault,
    planned_restarts::{self, Changes, Severity},
};
use crate::{addons, node::conditions::DISKS};

const LABEL_WIDTH: usize = 12;

/// What is known beside this node's own status.
#[derive(Default)]
pub struct DashboardData {
    /// Why the controllers give no overview. The nodes have then been asked one by one.
    pub trouble: Option<String>,
    pub nodes: Vec<Row>,
    pub etcd: Vec<EtcdMemberInfo>,
    pub rollout: Option<View>,
    pub addons: Statuses,
    pub warnings: Vec<String>,
    pub dates: Option<Dates>,
    /// The nodes that are applying a change, or have just done so.
    pub changing: BTreeSet<String>,
    /// The nodes that were healthy a moment ago. A restart that explains their state may not be known yet.
    pub lately_healthy: BTreeSet<String>,
    /// This node's agent is handing over to a new evenkeel.
    pub agent_restarts: bool,
}

pub struct Row {
    pub name: String,
    pub role: Role,
    pub note: String,
    pub fault: Option<String>,
    /// These three are as in [`NodeInfo`].
    pub answers: bool,
    pub changing: bool,
    pub transient: bool,
}

impl Row {
    /// For a node that was asked directly.
    pub fn of(name: &str, role: Role, answer: Result<&Status, String>) -> Self {
        let changing = answer.as_ref().is_ok_and(|status| status.changing);
        let transient = answer.as_ref().is_ok_and(|status| planned_restarts::is_transient(status, changing));
        let answers = answer.is_ok();
        let fault = answer.map_or_else(Some, fault);
        Self { name: name.into(), role, note: String::new(), fault, answers, changing, transient }
    }
}

impl From<&NodeInfo> for Row {
    fn from(node: &NodeInfo) -> Self {
        let note = match (node.phase, node.maintenance) {
            (Phase::Member, Maintenance::Off) => "",
            (Phase::Member, _) => ", in maintenance",
            (phase, _) if phase.is_joining() => ", joining",
            _ => ", leaving",
        };
        let fault = (!node.healthy).then(|| node.reason.clone().unwrap_or("it is not healthy".into()));
        let NodeInfo { role, answers, changing, transient, .. } = *node;
        Self { name: node.identity.name.clone(), role, note: note.into(), fault, answers, changing, transient }
    }
}

fn label(severity: Severity) -> &'static str {
    match severity {
        Severity::Wrong => "WRONG",
        Severity::Changing => "changing",
        Severity::Waiting => "waiting",
    }
}

fn mark(severity: Severity, is_healthy: bool) -> String {
    match severity {
        _ if is_healthy => String::new(),
        Severity::Wrong => " DOWN".into(),
        planned => format!(" {}", label(planned)),
    }
}

impl DashboardData {
    fn changes(&self) -> Changes<'_> {
        let is_changing_controller = |row: &Row| row.role == Role::Controller && self.changing.contains(&row.name);
        Changes {
            changing: &self.changing,
            lately_healthy: &self.lately_healthy,
            affect_a_controller: self.nodes.iter().any(is_changing_controller),
        }
    }

    fn severity_of_row(&self, row: &Row) -> Severity {
        self.changes().of_node(&row.name, row.answers, row.transient)
    }

    /// A member fares as its node does: without a quorum, none is healthy.
    fn severity_of_member(&self, member: &EtcdMemberInfo) -> Severity {
        let runs_it = |row: &&Row| {
            let mut members = [Component::Etcd].into_iter().chain(Component::AUXILIARIES);
            members.any(|component| member_name(&row.name, component) == member.name)
        };
        self.nodes.iter().find(runs_it).map_or(Severity::Wrong, |row| self.severity_of_row(row))
    }
}

/// `status` is absent while this node's agent does not answer.
pub fn draw(status: Option<&Status>, data: &DashboardData, now: i64, columns: usize, rows: usize) -> String {
    let addons = match status {
        Some(status) if data.addons.is_empty() => &status.addons,
        _ => &data.addons,
    };
    let mut faults = faults(status, data, addons, now);
    faults.sort_by_key(|(severity, _)| *severity);
    let mut warnings = Vec::from_iter(data.warnings.iter().chain(status.iter().flat_map(|status| &status.warnings)));
    warnings.sort();
    warnings.dedup();
    let mut entries = Vec::new();
    if faults.iter().all(|(severity, _)| *severity != Severity::Wrong) {
        entries.push(("OK", "nothing is known to be wrong".to_owned()));
    }
    entries.extend(faults.into_iter().map(|(severity, what)| (label(severity), what)));
    entries.extend(warnings.into_iter().map(|warning| ("warning", warning.clone())));
    entries.push(("", String::new()));
    entries.extend(summary(status, data, addons, now));
    let mut lines: Vec<_> = entries.iter().flat_map(|(label, text)| wrapped(label, text, columns)).collect();
    if lines.len() > rows {
        let cut = lines.split_off(rows.saturating_sub(1)).len();
        lines.push(format!("({cut} more lines)\n"));
    }
    lines.concat()
}

fn faults(status: Option<&Status>, data: &DashboardData, addons: &Statuses, now: i64) -> Vec<(Severity, String)> {
    let mut faults = Vec::new();
    if status.is_none() {
        let severity = if data.agent_restarts { Severity::Changing } else { Severity::Wrong };
        faults.push((severity, "this node's agent does not answer".to_owned()));
    }
    for advice in status.iter().flat_map(|status| &status.etcd).filter_map(|member| member.advice.as_ref()) {
        let hint = advice.hint.as_deref().unwrap_or_default();
        faults.push((Severity::Wrong, format!("etcd: {}; {hint}", advice.message)));
    }
    if let Some(why) = &data.trouble {
        faults.push((data.changes().of_cluster(), format!("the cluster does not answer: {why}")));
    }
    faults.extend(status.iter().flat_map(|status| own_faults(status, data)));
    for row in data.nodes.iter().filter(|row| status.is_none_or(|status| status.node.name != row.name)) {
        faults.extend(row.fault.iter().map(|fault| (data.severity_of_row(row), format!("{}: {fault}", row.name))));
    }
    if let Some(View { rollout: Some(rollout), .. }) = &data.rollout
        && let Some(failure) = &rollout.failure
        && !rollout.state.has_ended()
    {
        faults.push((Severity::Wrong, format!("the rollout is {}: {}", rollout.state, failure.message)));
    }
    for (name, found) in addons.iter().filter(|(_, found)| found.state != addon::State::Ready) {
        let severity = data.changes().of_addon(found.state);
        faults.push((severity, addons::describe(name, found)));
    }
    let backups = data.dates.as_ref().and_then(|dates| dates.backups);
    if let Some(stale) = backups.filter(|backups| backups.are_stale(now)) {
        let why =
            stale.newest.map_or("none has been made".into(), |at| format!("the newest was made {}", relative(at, now)));
        faults.push((Severity::Wrong, format!("this node's backups are stale: {why}")));
    }
    faults
}

fn own_faults(status: &Status, data: &DashboardData) -> Vec<(Severity, String)> {
    let name = &status.node.name;
    let mut faults = Vec::new();
    let are_all_healthy = status.components.iter().all(|component| component.healthy);
    if (are_all_healthy || status.failure_of(DISKS).is_some())
        && let Some(fault) = fault(status)
    {
        faults.push((data.changes().of_status(status), format!("{name}: {fault}")));
    }
    for component in status.components.iter().filter(|component| !component.healthy) {
        let reason = component.reason.as_deref().unwrap_or("no reason is known");
        let text = format!("{name}: {} is {}: {reason}", component.name, component.state);
        faults.push((data.changes().of_component(name, component), text));
    }
    faults
}

fn summary(status: Option<&Status>, data: &DashboardData, addons: &Statuses, now: i64) -> Vec<(&'static str, String)> {
    let mut entries = Vec::new();
    if let Some(status) = status {
        let version = status.kubernetes.as_deref().unwrap_or("unknown");
        let name = &status.node.name;
        let generation = status.generation;
        entries.push(("this node", format!("{name}, Kubernetes {version}, generation {generation}")));
        let components = status.components.iter().map(|component| {
            format!(
                "{}{}",
                component.name,
                mark(data.changes().of_component(&status.node.name, component), component.healthy)
            )
        });
        entries.push(("components", list(components)));
    }
    for (label, role) in [("controllers", Role::Controller), ("workers", Role::Worker)] {
        let rows = data.nodes.iter().filter(|row| row.role == role);
        let state = |row: &Row| mark(data.severity_of_row(row), row.fault.is_none());
        entries.push((label, list(rows.map(|row| format!("{}{}{}", row.name, state(row), row.note)))));
    }
    let member = |member: &EtcdMemberInfo| {
        let role = match member {
            EtcdMemberInfo { leader: true, .. } => " (leader)",
            EtcdMemberInfo { voter: false, .. } => " (learner)",
            _ => "",
        };
        format!("{}{role}{}", member.name, mark(data.severity_of_member(member), member.healthy))
    };
    entries.push(("etcd", list(data.etcd.iter().map(member))));
    entries.extend(data.rollout.as_ref().map(|view| ("rollout", rollout(view))));
    entries.push(("add-ons", list(addons.iter().map(|(name, addon)| format!("{name} {}", addon.state)))));
    if let Some(dates) = &data.dates {
        if let Some(certificate) = dates.next_expiry() {
            entries.push(("next expiry", format!("{}, {}", certificate.name, relative(certificate.expires_at, now))));
        }
        if let Some(backups) = dates.backups {
            entries.push(("last backup", backups.newest.map_or("none yet".into(), |newest| relative(newest, now))));
        }
    }
    entries.retain(|(_, text)| !text.is_empty());
    entries
}

fn rollout(view: &View) -> String {
    let Some(rollout) = view.rollout.as_ref().filter(|rollout| !rollout.state.has_ended()) else {
        return format!("none is under way, and the cluster is at generation {}", view.generation);
    };
    let state = if rollout.paused { "paused".into() } else { rollout.state.to_string() };
    let done = view.nodes.iter().filter(|node| node.state == NodeProgress::Done).count();
    let waiting = rollout.waiting.as_ref().map(|why| format!("; {why}")).unwrap_or_default();
    format!("to generation {}, {state}: {done} of {} nodes are done{waiting}", rollout.to, view.nodes.len())
}

fn list(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join("; ")
}

/// No finer than a minute, so that a quiet cluster's page seldom changes.
fn relative(at: i64, now: i64) -> String {
    let span = match at.abs_diff(now) / 60 {
        minutes @ ..120 => format!("{minutes} min"),
        minutes @ ..2880 => format!("{} h", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    };
    if at > now { format!("in {span}") } else { format!("{span} ago") }
}

fn wrapped(label: &str, text: &str, columns: usize) -> Vec<String> {
    let room = columns.saturating_sub(LABEL_WIDTH).max(1);
    let mut lines = vec![String::new()];
    for word in text.split(' ').map(printable) {
        for piece in Vec::from_iter(word.chars()).chunks(room).map(String::from_iter) {
            match lines.last_mut() {
                Some(line) if line.is_empty() => *line = piece,
                Some(line) if line.chars().count() + piece.chars().count() < room => *line += &format!(" {piece}"),
                _ => lines.push(piece),
            }
        }
    }
    let labels = [label].into_iter().chain(std::iter::repeat(""));
    labels.zip(lines).map(|(label, line)| format!("{}\n", format!("{label:LABEL_WIDTH$}{line}").trim_end())).collect()
}

#[cfg(test)]
mod tests {
    use evenkeel_api::{
        addons,
        diagnosis::Diagnosis,
        inspection::Backups,
        rollout::{
            State,
            view::{NodeRolloutInfo, RolloutInfo},
        },
        status::ComponentState,
    };

    use super::*;
    use crate::node::status;

    const HOUR: i64 = 3600;
    const NOW: i64 = 1000 * HOUR;
    const ALL_IS_WELL: &str = "OK          nothing is known to be wrong";

    fn healthy() -> Status {
        let mut status = status::tests::healthy();
        status.components.retain(|component| [Component::Etcd, Component::Kubelet].contains(&component.name));
        let addons = [("coredns".into(), addons::State::Ready.into())].into();
        Status { generation: 4, kubernetes: Some("1.34.3".into()), addons, ..status }
    }

    fn rollout_that_is(state: State) -> RolloutInfo {
        RolloutInfo {
            id: "a".into(),
            from: 4,
            to: 5,
            state,
            paused: false,
            phases: Vec::new(),
            phase: 0,
            backup: None,
            waiting: None,
            failure: None,
        }
    }

    /// One of its three nodes is done.
    fn during(rollout: RolloutInfo) -> DashboardData {
        let nodes = [("n1", NodeProgress::Done), ("n2", NodeProgress::Draining), ("n3", NodeProgress::Skipped)];
        let node = |name: &str, state| NodeRolloutInfo {
            name: name.into(),
            role: Role::Worker,
            generation: None,
            state,
            reason: None,
        };
        let nodes = nodes.map(|(name, state)| node(name, state)).into();
        DashboardData {
            rollout: Some(View { generation: 4, rollout: Some(rollout), nodes }),
            ..DashboardData::default()
        }
    }

    fn backed_up(newest: Option<i64>) -> Option<Dates> {
        Some(Dates { certificates: Vec::new(), backups: Some(Backups { every: 6 * HOUR, newest, since: 0 }) })
    }

    fn page(status: &Status, data: &DashboardData) -> Vec<String> {
        draw(Some(status), data, NOW, 120, 40).lines().map(String::from).collect()
    }

    #[test]
    fn a_quiet_cluster_shows_its_components_rollout_and_addons() {
        let data = DashboardData { dates: backed_up(Some(NOW - 3 * HOUR)), ..during(rollout_that_is(State::Done)) };
        let lines = [
            ALL_IS_WELL,
            "",
            "this node   n1, Kubernetes 1.34.3, generation 4",
            "components  etcd; kubelet",
            "rollout     none is under way, and the cluster is at generation 4",
            "add-ons     coredns ready",
            "last backup 3 h ago",
        ];
        assert_eq!(page(&healthy(), &data), lines);
    }

    #[test]
    fn an_unhealthy_component_is_reported_once_and_marked() {
        let mut status = Status { healthy: false, ..healthy() };
        let kubelet = &mut status.components[1];
        kubelet.state = ComponentState::Unhealthy;
        kubelet.healthy = false;
        kubelet.reason = Some("it hangs".into());
        let lines = page(&status, &DashboardData::default());
        assert_eq!(lines[..2], ["WRONG       n1: kubelet is unhealthy: it hangs", ""]);
        assert_eq!(lines[3], "components  etcd; kubelet DOWN");
    }

    /// The only controller restarts its kubelet and its etcd, and the worker waits for it.
    fn during_a_restart() -> (Status, DashboardData) {
        let mut status = Status { healthy: false, changing: true, ..healthy() };
        for component in &mut status.components {
            component.state = ComponentState::Starting;
            component.healthy = false;
        }
        let worker = Status { healthy: false, ..healthy() };
        let member = EtcdMemberInfo { name: "n1".into(), id: "1".into(), voter: true, leader: false, healthy: false };
        let data = DashboardData {
            trouble: Some("no quorum".into()),
            nodes: vec![Row::of("n1", Role::Controller, Ok(&status)), Row::of("n2", Role::Worker, Ok(&worker))],
            etcd: vec![member],
            addons: [("coredns".into(), addons::State::Retrying.because("no API"))].into(),
            changing: ["n1".into()].into(),
            ..DashboardData::default()
        };
        (status, data)
    }

    #[test]
    fn a_planned_restart_is_neither_wrong_nor_down() {
        let (status, mut data) = during_a_restart();
        let lines = page(&status, &data);
        assert_eq!(lines[..2], [ALL_IS_WELL, "changing    n1: etcd is starting: no reason is known"]);
        assert!(lines.contains(&"workers     n2 waiting".into()) && !lines.concat().contains("DOWN"), "{lines:#?}");
        data.changing.clear();
        assert_eq!(page(&status, &data).iter().filter(|line| line.starts_with("WRONG")).count(), 5);
    }

    #[test]
    fn a_node_that_reacts_before_the_restart_is_known_waits_and_is_wrong_only_if_that_lasts() {
        let status = Status { healthy: false, ..healthy() };
        let just_now = DashboardData { lately_healthy: ["n1".into()].into(), ..DashboardData::default() };
        assert_eq!(page(&status, &just_now)[..2], [ALL_IS_WELL, "waiting     n1: it is not verified"]);
        assert_eq!(page(&status, &DashboardData::default())[0], "WRONG       n1: it is not verified");
    }

    #[test]
    fn a_crash_and_a_node_that_is_off_are_wrong_during_a_rollout_too() {
        let (mut status, mut data) = during_a_restart();
        status.components[1].state = ComponentState::Backoff;
        data.nodes[1] = Row::of("n2", Role::Worker, Err("no answer".into()));
        let lines = page(&status, &data);
        assert_eq!(lines[..2], ["WRONG       n1: kubelet is backoff: no reason is known", "WRONG       n2: no answer"]);
        assert!(lines.contains(&"components  etcd changing; kubelet DOWN".into()), "{lines:#?}");
    }

    #[test]
    fn a_rollout_under_way_shows_how_far_it_is_and_is_no_fault() {
        let running = || rollout_that_is(State::Running);
        let waiting = RolloutInfo { waiting: Some("n2 is draining".into()), ..running() };
        for (rollout, expected) in [
            (running(), "under way: 1 of 3 nodes are done"),
            (waiting, "under way: 1 of 3 nodes are done; n2 is draining"),
            (RolloutInfo { paused: true, ..running() }, "paused: 1 of 3 nodes are done"),
        ] {
            let lines = page(&healthy(), &during(rollout));
            assert_eq!(lines[0], ALL_IS_WELL);
            assert_eq!(lines[4], format!("rollout     to generation 5, {expected}"));
        }
    }

    #[test]
    fn a_failed_rollout_a_failed_addon_and_stale_backups_come_first_with_their_reasons() {
        let failure = Some(Diagnosis::new("etcd does not start on n2"));
        let data = DashboardData {
            addons: [
                ("coredns".into(), addons::State::Down.because("no pod runs")),
                ("shop".into(), addons::State::Failed.because("its chart is missing")),
            ]
            .into(),
            warnings: vec!["the disk is slow".into()],
            dates: backed_up(Some(NOW - 13 * HOUR)),
            ..during(RolloutInfo { failure, ..rollout_that_is(State::Halted) })
        };
        let lines = [
            "WRONG       the rollout is halted: etcd does not start on n2",
            "WRONG       the add-on coredns is not ready (down): no pod runs",
            "WRONG       the add-on shop has failed: its chart is missing",
            "WRONG       this node's backups are stale: the newest was made 13 h ago",
            "warning     the disk is slow",
            "",
            "this node   n1, Kubernetes 1.34.3, generation 4",
            "components  etcd; kubelet",
            "rollout     to generation 5, halted: 1 of 3 nodes are done",
            "add-ons     coredns down; shop failed",
            "last backup 13 h ago",
        ];
        assert_eq!(page(&healthy(), &data), lines);
        let never = page(&healthy(), &DashboardData { dates: backed_up(None), ..DashboardData::default() });
        assert_eq!(never[0], "WRONG       this node's backups are stale: none has been made");
    }

    #[test]
    fn a_rollout_s_failure_counts_until_it_is_rolled_back() {
        let first_line = |state| {
            let rollout = RolloutInfo { failure: Some(Diagnosis::new("n2 has failed")), ..rollout_that_is(state) };
            page(&healthy(), &during(rollout)).remove(0)
        };
        assert_eq!(first_line(State::RollingBack), "WRONG       the rollout is being rolled back: n2 has failed");
        assert_eq!(first_line(State::RolledBack), ALL_IS_WELL);
    }

    #[test]
    fn what_is_wrong_comes_first_and_all_fits_the_screen() {
        let row = |name: &str, fault| Row { fault, ..Row::of(name, Role::Worker, Ok(&healthy())) };
        let fault = format!("\x1b[31m{} and so on", "é".repeat(40));
        let data = DashboardData { nodes: vec![row("n1", None), row("n2", Some(fault))], ..DashboardData::default() };
        let lines = [
            "WRONG       this node's agent does not",
            "            answer",
            "WRONG       n2:",
            &format!("             [31m{}", "é".repeat(23)),
            &format!("            {} and so on", "é".repeat(17)),
            "",
            "workers     n1; n2 DOWN\n",
        ];
        assert_eq!(draw(None, &data, 0, 40, 7), lines.join("\n"));
        assert_eq!(draw(None, &data, 0, 40, 3), format!("{}\n(5 more lines)\n", lines[..2].join("\n")));
    }

    #[test]
    fn a_time_is_given_in_its_largest_useful_unit() {
        assert_eq!([59, -7200, 3 * 86_400].map(|at| relative(at, 0)), ["in 0 min", "2 h ago", "in 3 days"]);
    }
}
