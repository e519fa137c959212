//! Collects the commands of one transaction, and puts them in an order that the kernel accepts.

use std::collections::BTreeMap;

use super::tables::TABLE;

/// A set or a map, by its table's family and its name.
pub(super) type SetName = (&'static str, String);

#[derive(Default)]
pub(super) struct Script {
    definitions: String,
    deleted: BTreeMap<SetName, String>,
    added: BTreeMap<SetName, String>,
    removals: String,
}

impl Script {
    /// A command that comes before the changes of elements.
    pub fn define(&mut self, command: &str) {
        self.definitions.extend([command, "\n"]);
    }

    /// A command that comes after them.
    pub fn remove(&mut self, command: &str) {
        self.removals.extend([command, "\n"]);
    }

    pub fn add_element(&mut self, set: SetName, element: &str) {
        append(self.added.entry(set).or_default(), element);
    }

    pub fn delete_element(&mut self, set: SetName, element: &str) {
        append(self.deleted.entry(set).or_default(), element);
    }

    pub fn finish(self) -> String {
        let mut text = self.definitions;
        for (verb, sets) in [("delete", self.deleted), ("add", self.added)] {
            for ((family, name), elements) in sets {
                text += &format!("{verb} element {family} {TABLE} {name} {{ {elements} }}\n");
            }
        }
        text + &self.removals
    }
}

fn append(list: &mut String, element: &str) {
    if !list.is_empty() {
        list.push_str(", ");
    }
    list.push_str(element);
}
