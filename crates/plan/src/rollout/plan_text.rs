//! A plan, as the commands print it.

use std::fmt::{self, Write};

use evenkeel_api::rollout::RolloutPhase;

use super::{diff::Difference, proposal::Preview};

pub fn phase_lines(phases: &[RolloutPhase]) -> Vec<String> {
    let line = |(phase, number): (&RolloutPhase, usize)| match phase.point_of_no_return() {
        Some(_) if phase.is_irreversible => format!("{number}. {phase}: past its point of no return"),
        Some(when) => format!("{number}. {phase}: point of no return {when}"),
        None => format!("{number}. {phase}"),
    };
    phases.iter().zip(1..).map(line).collect()
}

/// Each thing that is done on a node, as its heading and its lines.
fn actions(difference: &Difference) -> Vec<Vec<String>> {
    let action = |head: String, lines: &[String]| {
        Vec::from_iter([head].into_iter().chain(lines.iter().map(|line| format!("  {line}"))))
    };
    let mut actions = Vec::new();
    for (component, lines) in &difference.restarts {
        let verb = if difference.starts.contains(component) {
            "start"
        } else if difference.stops.contains(component) {
            "stop"
        } else {
            "restart"
        };
        actions.push(action(format!("{verb} {component}"), lines));
    }
    actions.extend(difference.files.iter().map(|(path, lines)| action(format!("write {}", path.display()), lines)));
    actions.extend(difference.deletes.iter().map(|path| vec![format!("delete {}", path.display())]));
    actions.extend(difference.certificates.iter().map(|name| vec![format!("issue {name}.crt")]));
    actions
}

/// Collects the values of each key, and keeps the keys in the order in which they first came.
fn group<K: PartialEq, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in pairs {
        match groups.iter_mut().find(|(found, _)| *found == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

impl Preview {
    /// All of the plan but its summary. Each action is shown once, under the nodes that take it.
    pub fn details(&self) -> String {
        let mut text = String::new();
        let mut section = |head: &str, lines: &[String]| {
            if !lines.is_empty() {
                let _ = writeln!(text, "{head}:\n  {}\n", lines.join("\n  "));
            }
        };
        section("config", &self.config);
        section("programs", &self.binaries);
        let each = self
            .nodes
            .iter()
            .flat_map(|(name, difference)| actions(difference).into_iter().map(move |action| (action, &**name)));
        let by_nodes = group(group(each).into_iter().map(|(action, names)| (names, action)));
        for (names, actions) in by_nodes {
            section(&names.join(", "), &actions.concat());
        }
        if self.phases.len() > 1 || self.phases.iter().any(|phase| phase.point_of_no_return().is_some()) {
            section("phases", &phase_lines(&self.phases));
        }
        // This plan is rendered by the present evenkeel, which cannot know what another would render.
        if self.binaries.iter().any(|line| line.starts_with("evenkeel:")) {
            text += "The new evenkeel restarts each component that it renders differently; see its changelog.\n";
        } else if self.nodes.values().all(|difference| difference.restarts.is_empty()) {
            text += "No component restarts.\n";
        }
        if self.phases.iter().any(|phase| phase.step.is_some()) {
            text += "The upgrade has several steps. Each begins with a backup.\n";
        }
        for warning in &self.warnings {
            let _ = writeln!(text, "{warning}");
        }
        if !self.unasked.is_empty() {
            let _ = writeln!(text, "These nodes do not answer, and may differ in more: {}.", self.unasked.join(", "));
        }
        if !self.unjoined.is_empty() {
            let names = self.unjoined.join(", ");
            let _ = writeln!(text, "These are no nodes, so their documents count only once they join: {names}.");
        }
        text
    }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.details(), self.summary)
    }
}
