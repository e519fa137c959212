//! Gives each warning one Event for as long as it stands.

use std::collections::BTreeSet;

use super::Chore;

/// The warnings that have had their Event.
#[derive(Default)]
pub struct Warned {
    last_round: BTreeSet<String>,
    this_round: BTreeSet<String>,
}

fn key(chore: &Chore) -> Option<String> {
    let Chore::Warn(object, why) = chore else { return None };
    Some(format!("{} {why}", object["metadata"]["uid"]))
}

impl Warned {
    /// A warning that is not noted in it no longer stands, and is forgotten.
    pub fn next_round(&self) -> Self {
        Self { last_round: self.this_round.clone(), this_round: BTreeSet::new() }
    }

    pub fn is_due(&self, chore: &Chore) -> bool {
        key(chore).is_none_or(|key| !self.last_round.contains(&key) && !self.this_round.contains(&key))
    }

    /// For every chore of a round. One that was not due has not failed.
    pub fn note(&mut self, chore: &Chore, has_failed: bool) {
        self.this_round.extend(key(chore).filter(|_| !has_failed));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn warning(uid: &str, why: &str) -> Chore {
        Chore::Warn(json!({"metadata": {"uid": uid}}), why.into())
    }

    /// How many of the chores are tried.
    fn round(warned: &mut Warned, chores: &[Chore], tries_fail: bool) -> usize {
        *warned = warned.next_round();
        let mut tried = 0;
        for chore in chores {
            let is_due = warned.is_due(chore);
            warned.note(chore, is_due && tries_fail);
            tried += usize::from(is_due);
        }
        tried
    }

    #[test]
    fn a_warning_is_made_again_until_its_event_is_posted() {
        let (mut warned, chores) = (Warned::default(), [warning("a", "full")]);
        let tried = [true, true, false, false, false].map(|tries_fail| round(&mut warned, &chores, tries_fail));
        assert_eq!(tried, [1, 1, 1, 0, 0]);
    }

    #[test]
    fn only_a_warning_that_stands_is_held_back() {
        let (mut warned, delete) = (Warned::default(), Chore::Delete(json!({"metadata": {"uid": "a"}})));
        let chores = [warning("a", "full"), warning("a", "full"), warning("a", "gone"), warning("b", "full"), delete];
        let tried = [&chores[..], &chores[..], &[], &chores[..]].map(|chores| round(&mut warned, chores, false));
        assert_eq!(tried, [4, 1, 0, 4]);
    }
}
