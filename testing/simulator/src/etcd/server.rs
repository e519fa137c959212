//! One place where etcd can run: a data directory, and perhaps a process on it.

use std::rc::Rc;

use evenkeel_api::etcd::{Sockets, member_name};
use evenkeel_config::Component;
use evenkeel_plan::etcd::data_directory::ObservedDataDirectory;

use super::Listed;
use crate::hosts::{self, Seconds};

pub struct Server {
    pub host: usize,
    pub component: Component,
    pub name: String,
    pub sockets: Sockets,
    pub peer_url: String,
    /// Absent: there is no log.
    pub data: Option<Data>,
    /// The directory was deleted under the process, which has the files open until it ends.
    pub is_unlinked: bool,
    pub process: Option<Process>,
    /// How the last process ended by itself, until the supervisor has taken note.
    pub death: Option<Death>,
    /// The ID and the index that the present leader last heard from here.
    pub acknowledged: (u64, u64),
}

#[derive(Clone)]
pub struct Data {
    pub id: u64,
    /// It holds every committed write up to this one.
    pub index: u64,
    /// The members as of `index`.
    pub view: Rc<Vec<Listed>>,
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    GarbledDatabase,
    GarbledLog,
    /// Nothing shows it but the hash, which this number stands for.
    Altered(u32),
    /// The leader remembers it holding more than it does.
    Forgetful,
}

#[derive(Clone, Copy)]
pub struct Process {
    pub pid: u32,
    pub since: Seconds,
    pub frozen_since: Option<Seconds>,
    /// How long it must yet hear from a leader before it has a snapshot.
    pub catches_up_in: Seconds,
    /// etcd serves clients only once it has caught up with a leader since its start.
    pub is_ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    Killed,
    OnData(Flaw),
    Removed,
    NoSpace,
    PortTaken,
    /// At a first start, no member told it of the cluster.
    NoPeerAnswers,
    /// At a first start, the members were not those of its flags.
    OtherMembers,
}

impl Server {
    pub fn new(host: usize, component: Component) -> Self {
        let name = member_name(hosts::name(host), component);
        let sockets = hosts::sockets(host, component);
        let (data, is_unlinked, process, death, acknowledged) = Default::default();
        Self {
            host,
            component,
            name,
            sockets,
            peer_url: sockets.peer_url(),
            data,
            is_unlinked,
            process,
            death,
            acknowledged,
        }
    }

    pub fn id(&self) -> Option<u64> {
        self.data.as_ref().map(|data| data.id)
    }

    pub fn index(&self) -> u64 {
        self.data.as_ref().map_or(0, |data| data.index)
    }

    pub fn flaw(&self) -> Option<Flaw> {
        self.data.as_ref().and_then(|data| data.flaw)
    }

    /// It takes part in raft.
    pub fn runs(&self) -> bool {
        self.process.is_some_and(|process| process.frozen_since.is_none())
    }

    pub fn answers(&self) -> bool {
        self.runs() && self.process.is_some_and(|process| process.is_ready)
    }

    pub fn found(&self) -> ObservedDataDirectory {
        let log = self.data.is_some() && !self.is_unlinked;
        ObservedDataDirectory { member_directory: log, log, unfinished: false }
    }

    /// It could start again, and would serve the right data.
    pub fn is_sound(&self) -> bool {
        self.found().log && self.flaw().is_none()
    }

    pub fn stop(&mut self) {
        self.process = None;
        if std::mem::take(&mut self.is_unlinked) {
            self.data = None;
        }
    }

    pub fn die(&mut self, death: Death) {
        if self.process.is_some() {
            self.death = Some(death);
            self.stop();
        }
    }

    pub fn wipe(&mut self) {
        self.die(Death::Killed);
        self.data = None;
    }
}
