//! Gives each warning one Event for as long as it stands.

use std::collections::BTreeSet;

use super::VolumeAction;

/// The warnings that have had their Event.
#[derive(Default)]
pub struct Warned {
    last_round: BTreeSet<String>,
    this_round: BTreeSet<String>,
}

fn key(action: &VolumeAction) -> Option<String> {
    let VolumeAction::Warn(object, why) = action else { return None };
    Some(format!("{} {why}", object["metadata"]["uid"]))
}

impl Warned {
    /// A warning that is not noted in it no longer stands, and is forgotten.
    pub fn next_round(&self) -> Self {
        Self { last_round: self.this_round.clone(), this_round: BTreeSet::new() }
    }

    pub fn is_due(&self, action: &VolumeAction) -> bool {
        key(action).is_none_or(|key| !self.last_round.contains(&key) && !self.this_round.contains(&key))
    }

    /// For every action of a round. One that was not due has not failed.
    pub fn note(&mut self, action: &VolumeAction, has_failed: bool) {
        self.this_round.extend(key(action).filter(|_| !has_failed));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn warning(uid: &str, why: &str) -> VolumeAction {
        VolumeAction::Warn(json!({"metadata": {"uid": uid}}), why.into())
    }

    /// How many of the actions are tried.
    fn round(warned: &mut Warned, actions: &[VolumeAction], tries_fail: bool) -> usize {
        *warned = warned.next_round();
        let mut tried = 0;
        for action in actions {
            let is_due = warned.is_due(action);
            warned.note(action, is_due && tries_fail);
            tried += usize::from(is_due);
        }
        tried
    }

    #[test]
    fn a_warning_is_made_again_until_its_event_is_posted() {
        let mut warned = Warned::default();
        let actions = [warning("a", "full")];
        let tried = [true, true, false, false, false].map(|tries_fail| round(&mut warned, &actions, tries_fail));
        assert_eq!(tried, [1, 1, 1, 0, 0]);
    }

    #[test]
    fn only_a_warning_that_stands_is_held_back() {
        let mut warned = Warned::default();
        let delete = VolumeAction::Delete(json!({"metadata": {"uid": "a"}}));
        let actions = [warning("a", "full"), warning("a", "full"), warning("a", "gone"), warning("b", "full"), delete];
        let tried = [&actions[..], &actions[..], &[], &actions[..]].map(|actions| round(&mut warned, actions, false));
        assert_eq!(tried, [4, 1, 0, 4]);
    }
}
