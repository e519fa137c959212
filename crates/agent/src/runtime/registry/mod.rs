//! The list of all reconcilers and conditions. A reconciler can be started only by adding it to this list.

use std::{
    cell::RefCell,
    rc::{Rc, Weak},
};

use evenkeel_api::status::Progress;
use evenkeel_plan::node::conditions::{Affects, Condition, Conditions};

use super::reconciler::{Driver, Reconciler, Rerunnable, Waker};

/// Which commands make a reconciler run again, and wait for that run before they give their verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AwaitedBy {
    /// Those that wait for the node: `up`, `check`, `start` and `restart`.
    NodeCommands,
    /// Those that wait for the add-ons.
    AddonCommands,
    Nothing,
}

pub struct Registry {
    /// In the order of registration. An entry lasts as long as its handle.
    entries: Vec<Weak<Entry>>,
    waker: Waker,
}

struct Entry {
    condition: RefCell<Condition>,
    reconciler: Option<(AwaitedBy, Rc<dyn Rerunnable>)>,
}

/// A condition that is pending until it is set, so that forgetting to set it cannot make a node healthy.
pub struct ConditionHandle(Rc<Entry>);

/// A registered reconciler. Dropping the handle stops it and removes its condition.
pub struct Handle<T: Reconciler> {
    driver: Rc<Driver<T>>,
    /// `set_input` sets it to the reconciler's progress. Set it afterwards where there is more to say.
    pub condition: ConditionHandle,
}

impl Registry {
    pub fn new(waker: Waker) -> Self {
        Self { entries: Vec::new(), waker }
    }

    /// Starts a reconciler. It is paused until it is given an input.
    pub fn start<T: Reconciler>(&mut self, name: &str, affects: Affects, awaited_by: AwaitedBy, task: T) -> Handle<T> {
        let driver = Rc::new(Driver::spawn(task, name, &self.waker));
        let condition = self.add(name, affects, Some((awaited_by, driver.clone())));
        Handle { driver, condition }
    }

    /// Adds a condition that has no reconciler of its own.
    pub fn condition(&mut self, name: &str, affects: Affects) -> ConditionHandle {
        self.add(name, affects, None)
    }

    pub fn conditions(&self) -> Conditions {
        let condition = |entry: Rc<Entry>| {
            let fault_kind = entry.reconciler.as_ref().and_then(|(_, reconciler)| reconciler.fault_kind());
            let condition = entry.condition.borrow().clone();
            Condition { fault_kind, ..condition }
        };
        Conditions(self.entries().map(condition).collect())
    }

    pub fn rerun(&self, commands: AwaitedBy) {
        for reconciler in self.awaited_by(commands) {
            reconciler.rerun();
        }
    }

    pub fn have_rerun(&self, commands: AwaitedBy) -> bool {
        self.awaited_by(commands).all(|reconciler| reconciler.has_rerun())
    }

    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    fn add(
        &mut self,
        name: &str,
        affects: Affects,
        reconciler: Option<(AwaitedBy, Rc<dyn Rerunnable>)>,
    ) -> ConditionHandle {
        let condition = Condition { name: name.into(), affects, progress: Progress::Pending, fault_kind: None };
        let entry = Rc::new(Entry { condition: RefCell::new(condition), reconciler });
        self.entries.retain(|entry| entry.strong_count() > 0);
        self.entries.push(Rc::downgrade(&entry));
        ConditionHandle(entry)
    }

    fn entries(&self) -> impl Iterator<Item = Rc<Entry>> {
        self.entries.iter().filter_map(Weak::upgrade)
    }

    fn awaited_by(&self, commands: AwaitedBy) -> impl Iterator<Item = Rc<dyn Rerunnable>> {
        self.entries().filter_map(move |entry| match &entry.reconciler {
            Some((awaited_by, reconciler)) if *awaited_by == commands => Some(reconciler.clone()),
            _ => None,
        })
    }
}

impl ConditionHandle {
    pub fn set(&self, progress: Progress) {
        self.0.condition.borrow_mut().progress = progress;
    }

    pub fn get(&self) -> Progress {
        self.0.condition.borrow().progress.clone()
    }
}

impl<T: Reconciler> Handle<T> {
    /// Sets the input, or with none pauses the reconciler. Returns the progress for that very input.
    pub fn set_input(&self, input: Option<T::Input>) -> Progress<T::Output> {
        self.driver.set_input(input);
        let progress = self.progress();
        self.condition.set(progress.bare());
        progress
    }

    /// Pauses a reconciler that this node has no need of, and counts its condition as met.
    pub fn skip(&self) {
        self.driver.set_input(None);
        self.condition.set(Progress::Done(()));
    }

    pub fn progress(&self) -> Progress<T::Output> {
        self.driver.progress()
    }

    pub fn rerun(&self) {
        self.driver.rerun();
    }
}

#[cfg(test)]
mod tests;
