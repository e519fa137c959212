//! The faults that the lab can cause on a running cluster, each with what evenkeel must make of it.
//!
//! A fault cannot be written without its [`Outcome`], and none of those is silence. The cluster has disks of its own and the
//! default ranges, and n2 runs a pod with the labels `app=server,node=n2`. n1 is a controller, and a fault hits n2 unless it
//! names another host.

mod chaos;
mod files;
mod network;
mod objects;
mod processes;

use anyhow::Result;
use evenkeel_lab::Lab;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The workload works and the cluster is healthy, with no command typed.
    Repaired,
    /// `status` fails, and prints all of these words.
    Reported(&'static [&'static str]),
    /// Running pods are not affected, so `status` cannot see it. `doctor` fails, and prints all of these words.
    Diagnosed(&'static [&'static str]),
}

type Action = Box<dyn Fn(&Lab) -> Result<()>>;

pub struct Fault {
    pub name: &'static str,
    pub outcome: Outcome,
    /// It takes a few seconds, and no other test causes it.
    pub is_quick: bool,
    /// The kind of repair that n2's metrics must count.
    pub counted_as: Option<&'static str>,
    cause: Action,
    undo: Option<Action>,
    repair_check: Option<Action>,
}

impl Fault {
    fn new(name: &'static str, outcome: Outcome, cause: Action) -> Self {
        Self { name, outcome, is_quick: false, counted_as: None, cause, undo: None, repair_check: None }
    }

    fn repaired(name: &'static str, cause: Action) -> Self {
        Self::new(name, Outcome::Repaired, cause)
    }

    fn reported(name: &'static str, words: &'static [&'static str], cause: Action, undo: Action) -> Self {
        Self::new(name, Outcome::Reported(words), cause).undone_by(undo)
    }

    fn diagnosed(name: &'static str, words: &'static [&'static str], cause: Action, undo: Action) -> Self {
        Self::new(name, Outcome::Diagnosed(words), cause).undone_by(undo)
    }

    fn undone_by(self, undo: Action) -> Self {
        Self { undo: Some(undo), ..self }
    }

    /// For damage that a workload would notice only later.
    fn repaired_when(self, check: Action) -> Self {
        Self { repair_check: Some(check), ..self }
    }

    fn counted_as(self, kind: &'static str) -> Self {
        Self { counted_as: Some(kind), ..self }
    }

    fn quick(self) -> Self {
        Self { is_quick: true, ..self }
    }

    pub fn cause(&self, lab: &Lab) -> Result<()> {
        (self.cause)(lab)
    }

    /// Fails while the damage itself is still there.
    pub fn check_repair(&self, lab: &Lab) -> Result<()> {
        self.repair_check.as_ref().map_or(Ok(()), |check| check(lab))
    }

    /// Takes the cause away, as an operator would. Returns whether there was one to take away.
    pub fn undo(&self, lab: &Lab) -> Result<bool> {
        self.undo.as_ref().map_or(Ok(false), |undo| undo(lab).map(|()| true))
    }
}

/// Those of the network and of the API's objects. Any cluster of two nodes takes them.
pub fn between_nodes() -> Vec<Fault> {
    [network::faults(), objects::faults()].into_iter().flatten().collect()
}

/// Those of a host's processes and files. Some need three controllers, to rebuild an etcd member from.
pub fn within_a_node() -> Vec<Fault> {
    [processes::faults(), files::faults(), chaos::faults()].into_iter().flatten().collect()
}

pub fn all() -> Vec<Fault> {
    between_nodes().into_iter().chain(within_a_node()).collect()
}

/// A shell script on n2.
fn script(text: impl Into<String>) -> Action {
    script_on(2, text)
}

fn script_on(host: u8, text: impl Into<String>) -> Action {
    let text = text.into();
    Box::new(move |lab| lab.host(host)?.sh(&text)?.success().map(drop))
}

fn kubectl(arguments: &str) -> Action {
    script_on(1, format!("evenkeel kubectl {arguments}"))
}

/// Its DaemonSet makes another, so a fault that keeps pods from ending or starting has something to hit.
fn delete_the_server() -> Action {
    kubectl("delete pods -l app=server,node=n2 --wait=false")
}

fn then(first: Action, second: Action) -> Action {
    Box::new(move |lab| first(lab).and_then(|()| second(lab)))
}
