//! The page of `status --watch`: what is wrong first, with its reason, and then all that is there.

use crate::{
    addons::{self, Statuses},
    inspection::Dates,
    node_api::{EtcdMember, NodeInfo},
    overview::{fault, printable},
    rollout::view::View,
    roster::{Maintenance, Phase, Role},
    status::Status,
};

const LABEL: usize = 12;

/// What is known beside this node's own status.
#[derive(Default)]
pub struct Picture {
    /// Why the controllers give no overview. The nodes have then been asked one by one.
    pub trouble: Option<String>,
    pub nodes: Vec<Row>,
    pub etcd: Vec<EtcdMember>,
    pub rollout: Option<View>,
    pub addons: Statuses,
    pub warnings: Vec<String>,
    pub dates: Option<Dates>,
}

pub struct Row {
    pub name: String,
    pub role: Role,
    pub note: String,
    pub fault: Option<String>,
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
        Self { name: node.identity.name.clone(), role: node.role, note: note.into(), fault }
    }
}

/// `status` is absent while this node's agent does not answer.
pub fn draw(status: Option<&Status>, picture: &Picture, now: i64, columns: usize, rows: usize) -> String {
    let addons = status.filter(|_| picture.addons.is_empty()).map_or(&picture.addons, |status| &status.addons);
    let wrong = wrong(status, picture, addons, now);
    let mut warnings = Vec::from_iter(picture.warnings.iter().chain(status.iter().flat_map(|it| &it.warnings)));
    warnings.sort();
    warnings.dedup();
    let mut entries = Vec::from_iter(wrong.is_empty().then(|| ("OK", "nothing is known to be wrong".to_owned())));
    entries.extend(wrong.into_iter().map(|what| ("WRONG", what)));
    entries.extend(warnings.into_iter().map(|warning| ("warning", warning.clone())));
    entries.push(("", String::new()));
    entries.extend(present(status, picture, addons, now));
    let mut lines: Vec<_> = entries.iter().flat_map(|(label, text)| wrapped(label, text, columns)).collect();
    if lines.len() > rows {
        let cut = lines.split_off(rows.saturating_sub(1)).len();
        lines.push(format!("({cut} more lines)\n"));
    }
    lines.concat()
}

fn wrong(status: Option<&Status>, picture: &Picture, addons: &Statuses, now: i64) -> Vec<String> {
    let mut wrong = Vec::from_iter(status.is_none().then(|| "this node's agent does not answer".to_owned()));
    for advice in status.iter().flat_map(|status| &status.etcd).filter_map(|member| member.advice.as_ref()) {
        wrong.push(format!("etcd: {}; {}", advice.message, advice.hint.as_deref().unwrap_or_default()));
    }
    wrong.extend(picture.trouble.iter().map(|why| format!("the cluster does not answer: {why}")));
    if let Some(status) = status {
        let name = &status.node.name;
        let sick = status.components.iter().filter(|component| !component.healthy).map(|it| {
            format!("{name}: {} is {}: {}", it.name, it.state, it.reason.as_deref().unwrap_or("no reason is known"))
        });
        let sick = Vec::from_iter(sick);
        wrong.extend(fault(status).filter(|_| sick.is_empty()).map(|fault| format!("{name}: {fault}")));
        wrong.extend(sick);
    }
    let others = picture.nodes.iter().filter(|row| status.is_none_or(|status| status.node.name != row.name));
    wrong.extend(others.filter_map(|row| Some(format!("{}: {}", row.name, row.fault.as_ref()?))));
    let rollout = picture.rollout.as_ref().and_then(|view| view.rollout.as_ref()).filter(|it| !it.state.has_ended());
    wrong.extend(rollout.and_then(|it| Some(format!("the rollout is {}: {}", it.state, it.failure.as_ref()?.message))));
    wrong.extend(addons::troubles(addons));
    let backups = picture.dates.as_ref().and_then(|dates| dates.backups);
    wrong.extend(backups.filter(|it| it.are_stale(now)).map(|_| "this node's backups are stale".into()));
    wrong
}

fn present(status: Option<&Status>, picture: &Picture, addons: &Statuses, now: i64) -> Vec<(&'static str, String)> {
    let mark = |is_well| if is_well { "" } else { " DOWN" };
    let mut entries = Vec::new();
    if let Some(status) = status {
        let version = status.kubernetes.as_deref().unwrap_or("unknown");
        let (name, generation) = (&status.node.name, status.generation);
        entries.push(("this node", format!("{name}, Kubernetes {version}, generation {generation}")));
        entries
            .push(("components", list(status.components.iter().map(|it| format!("{}{}", it.name, mark(it.healthy))))));
    }
    for (label, role) in [("controllers", Role::Controller), ("workers", Role::Worker)] {
        let rows = picture.nodes.iter().filter(|row| row.role == role);
        entries.push((label, list(rows.map(|row| format!("{}{}{}", row.name, mark(row.fault.is_none()), row.note)))));
    }
    let member = |it: &EtcdMember| {
        let part = [(it.leader, " (leader)"), (!it.voter, " (learner)")].into_iter().find(|(holds, _)| *holds);
        format!("{}{}{}", it.name, part.map_or("", |(_, part)| part), mark(it.healthy))
    };
    entries.push(("etcd", list(picture.etcd.iter().map(member))));
    entries.extend(picture.rollout.as_ref().map(|view| ("rollout", rollout(view))));
    entries.push(("add-ons", list(addons.iter().map(|(name, addon)| format!("{name} {}", addon.state)))));
    if let Some(dates) = &picture.dates {
        let next = dates.next_expiry().map(|it| format!("{}, {}", it.name, relative(it.expires_at, now)));
        entries.extend(next.map(|next| ("next expiry", next)));
        let last = dates.backups.map(|it| it.newest.map_or("none yet".into(), |newest| relative(newest, now)));
        entries.extend(last.map(|last| ("last backup", last)));
    }
    entries.retain(|(_, text)| !text.is_empty());
    entries
}

fn rollout(view: &View) -> String {
    let Some(rollout) = view.rollout.as_ref().filter(|rollout| !rollout.state.has_ended()) else {
        return format!("none is under way, and the cluster is at generation {}", view.generation);
    };
    let state = if rollout.paused { "paused".into() } else { rollout.state.to_string() };
    let done = view.nodes.iter().filter(|node| node.state == crate::rollout::view::NodeProgress::Done).count();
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
    let (room, mut lines) = (columns.saturating_sub(LABEL).max(1), vec![String::new()]);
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
    labels.zip(lines).map(|(label, line)| format!("{}\n", format!("{label:LABEL$}{line}").trim_end())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_wrong_comes_first_and_all_fits_the_screen() {
        let row = |name: &str, fault| Row { name: name.into(), role: Role::Worker, note: String::new(), fault };
        let fault = format!("\x1b[31m{} and so on", "é".repeat(40));
        let picture = Picture { nodes: vec![row("n1", None), row("n2", Some(fault))], ..Picture::default() };
        let lines = [
            "WRONG       this node's agent does not",
            "            answer",
            "WRONG       n2:",
            &format!("             [31m{}", "é".repeat(23)),
            &format!("            {} and so on", "é".repeat(17)),
            "",
            "workers     n1; n2 DOWN\n",
        ];
        assert_eq!(draw(None, &picture, 0, 40, 7), lines.join("\n"));
        assert_eq!(draw(None, &picture, 0, 40, 3), format!("{}\n(5 more lines)\n", lines[..2].join("\n")));
    }

    #[test]
    fn a_time_is_given_in_its_largest_useful_unit() {
        assert_eq!([59, -7200, 3 * 86_400].map(|at| relative(at, 0)), ["in 0 min", "2 h ago", "in 3 days"]);
    }
}
