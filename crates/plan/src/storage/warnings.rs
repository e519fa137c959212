//! Posts one Event for a warning, however many rounds it lasts.

use std::collections::BTreeSet;

use super::{Change, VolumeAction};

/// The warnings that have had their Event.
#[derive(Default)]
pub struct Warned {
    last_round: BTreeSet<String>,
    this_round: BTreeSet<String>,
}

fn key(action: &VolumeAction) -> Option<String> {
    let Change::Warn(why) = &action.change else { return None };
    Some(format!("{} {why}", action.object.uid))
}

impl Warned {
    /// A warning that is not recorded during the new round has ended, and is forgotten.
    pub fn next_round(&self) -> Self {
        Self { last_round: self.this_round.clone(), this_round: BTreeSet::new() }
    }

    pub fn is_due(&self, action: &VolumeAction) -> bool {
        key(action).is_none_or(|key| !self.last_round.contains(&key) && !self.this_round.contains(&key))
    }

    /// Call it for every action that has succeeded or was not due.
    pub fn record(&mut self, action: &VolumeAction) {
        self.this_round.extend(key(action));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::views::Metadata;

    fn action(uid: &str, change: Change) -> VolumeAction {
        VolumeAction { kind: "Pod", object: Metadata { uid: uid.into(), ..Metadata::default() }, change }
    }

    fn warning(uid: &str, why: &str) -> VolumeAction {
        action(uid, Change::Warn(why.into()))
    }

    /// How many of the actions are tried.
    fn round(warned: &mut Warned, actions: &[VolumeAction], tries_fail: bool) -> usize {
        *warned = warned.next_round();
        let mut tried = 0;
        for action in actions {
            let is_due = warned.is_due(action);
            if !(is_due && tries_fail) {
                warned.record(action);
            }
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
    fn only_a_warning_that_lasts_is_suppressed() {
        let mut warned = Warned::default();
        let delete = action("a", Change::Delete);
        let actions = [warning("a", "full"), warning("a", "full"), warning("a", "gone"), warning("b", "full"), delete];
        let tried = [&actions[..], &actions[..], &[], &actions[..]].map(|actions| round(&mut warned, actions, false));
        assert_eq!(tried, [4, 1, 0, 4]);
    }
}
