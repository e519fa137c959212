//! A steady load on etcd that remembers every write that was acknowledged.

use std::collections::BTreeSet;

use evenkeel_lab::Running;

use crate::harness::{Node, eventually};

/// Enough to show that writes go on, and to fill the database page of one that came before.
const A_FEW: usize = 12;

/// One writer on each of some controllers. Each key's value is the key itself.
pub struct Writers {
    prefix: String,
    running: Vec<Running>,
}

/// The keys that etcd has promised to keep.
pub struct Acknowledged {
    prefix: String,
    keys: BTreeSet<String>,
}

impl Writers {
    /// They write through their nodes' balancers, and have written a few keys when this returns.
    #[track_caller]
    pub fn start(controllers: &[&Node]) -> Self {
        let prefix = format!("/written/{:x}/", fastrand::u64(..));
        let start = |node: &&Node| {
            let etcdctl = node.etcdctl();
            let name = node.name();
            node.start(&format!(
                "for number in $(seq 5000); do
                    key={prefix}{name}/$number
                    if {etcdctl} put $key $key > /dev/null 2>&1; then echo $key; fi
                    sleep 0.4
                done"
            ))
        };
        let running = controllers.iter().map(start).collect();
        let writers = Self { prefix, running };
        writers.await_more();
        writers
    }

    #[track_caller]
    pub fn await_more(&self) {
        let wanted = self.keys().len() + A_FEW;
        eventually("writes to be acknowledged", || {
            Some(self.keys().len()).filter(|count| *count < wanted).map_or(Ok(()), Err)
        });
    }

    pub fn stop(self) -> Acknowledged {
        Acknowledged { keys: self.keys(), prefix: self.prefix }
    }

    fn keys(&self) -> BTreeSet<String> {
        let printed: Vec<_> = self.running.iter().map(Running::stdout).collect();
        let lines = printed.iter().flat_map(|printed| printed.split_inclusive('\n'));
        lines.filter_map(|line| line.strip_suffix('\n')).map(String::from).collect()
    }
}

impl Acknowledged {
    /// Each node's own member is asked, which answers from its own database.
    #[track_caller]
    pub fn assert_on(&self, controllers: &[&Node]) {
        for node in controllers {
            let found = node.until(&format!("{} get --prefix {}", node.etcdctl_of_own_member(), self.prefix));
            let lines: Vec<_> = found.lines().collect();
            let intact: BTreeSet<_> =
                lines.chunks_exact(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
            let lost: Vec<_> = self.keys.iter().filter(|key| !intact.contains(key.as_str())).collect();
            assert!(lost.is_empty(), "of {} acknowledged keys, {} lacks {lost:?}", self.keys.len(), node.name());
        }
    }
}

impl Node {
    /// As [`Node::etcdctl`], but past the balancer.
    #[track_caller]
    pub fn etcdctl_of_own_member(&self) -> String {
        let etcdctl = self.etcdctl();
        let own = format!("https://{}:2379", self.host.address());
        let words = etcdctl.split(' ').map(|word| if word.starts_with("https://") { own.as_str() } else { word });
        Vec::from_iter(words).join(" ")
    }
}
