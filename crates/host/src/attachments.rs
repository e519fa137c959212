//! The one reading of the CNI results that containerd caches, and of the address leases. The pods' links, their host
//! ports, the NetworkPolicies and the repair of those files all share it.

use std::{
    collections::BTreeMap,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use evenkeel_api::{layout::CONTAINERD_STATE, network_policy::NamespacedName};
use evenkeel_plan::{
    host::directories::CNI_RESULTS,
    network::{
        bridge::PodLink,
        host_ports::{Attachment, HostPort},
        probe::LEASE_OWNER,
    },
    node::runtime_files::cni::holder,
};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::{io::AsyncReadExt, net::unix::pipe::Receiver, time::sleep};

use crate::{containerd::cni_files::leases, facts::names_in, files};

/// Only for a host that has run out of inotify instances.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Room for an event with the longest name.
const EVENT_BYTES: usize = 1024;

static READER: LazyLock<Mutex<Reader>> = LazyLock::new(Mutex::default);

/// A file's size, and when it was last written.
pub(crate) type Stamp = Option<(u64, SystemTime)>;

/// The files' contents, by their names.
pub type Files = BTreeMap<String, Arc<[u8]>>;

#[derive(Debug, Default)]
pub struct Reading {
    /// Those of every runtime on the host.
    pub results: Files,
    pub leases: BTreeMap<IpAddr, String>,
    pub live: Arc<Live>,
}

/// What belongs to pods that hold an address of ours.
#[derive(Debug, Default, PartialEq)]
pub struct Live {
    pub ports: Vec<HostPort>,
    pub links: Vec<PodLink>,
    /// Also those whose lease is lost, and is about to be restored.
    pub pods: Vec<LivePod>,
    pub probe_addresses: Vec<IpAddr>,
}

#[derive(Debug, PartialEq)]
pub struct LivePod {
    pub name: NamespacedName,
    pub uid: String,
    pub link: PodLink,
    pub addresses: Vec<IpAddr>,
}

/// Reads only the files that have changed. While none has, it returns the same `Arc`.
pub fn read() -> Arc<Reading> {
    READER.lock().unwrap_or_else(PoisonError::into_inner).read(Path::new(CNI_RESULTS), &leases())
}

pub fn live() -> Arc<Live> {
    read().live.clone()
}

#[derive(Default)]
struct Reader {
    results: Directory,
    leases: Directory,
    /// Each stays while its pod holds its address, even if its file is damaged or removed meanwhile.
    known: BTreeMap<String, Attachment>,
    last: Arc<Reading>,
}

impl Reader {
    fn read(&mut self, results: &Path, leases: &Path) -> Arc<Reading> {
        let results_changed = self.results.refresh(results);
        let leases_changed = self.leases.refresh(leases);
        if results_changed || leases_changed {
            let lease = |(name, content): (&String, &Arc<[u8]>)| {
                Some((name.parse::<IpAddr>().ok()?, String::from_utf8_lossy(content).trim_end().to_owned()))
            };
            let leases = self.leases.files.iter().filter_map(lease).collect();
            let live = Arc::new(self.find_live(&leases));
            self.last = Arc::new(Reading { results: self.results.files.clone(), leases, live });
        }
        self.last.clone()
    }

    fn find_live(&mut self, leases: &BTreeMap<IpAddr, String>) -> Live {
        let holder_of = |attachment: &Attachment| {
            let lease = leases.get(attachment.addresses().first()?)?;
            Some(holder(lease)).filter(|holder| !holder.is_empty())
        };
        let has_lease = |attachment: &Attachment| holder_of(attachment) == Some(attachment.container_id.as_str());
        let results = &self.results.files;
        self.known.retain(|name, known| has_lease(known) || (holder_of(known).is_none() && results.contains_key(name)));
        // Not by the network's name: when Multus calls our plugins, the result is under its own.
        for (name, content) in results.iter().filter(|(name, _)| name.ends_with("-eth0")) {
            // Results survive a reboot, after which the address may be another pod's. Leases do not.
            if !self.known.contains_key(name)
                && let Ok(attachment) = serde_json::from_slice::<Attachment>(content)
                && has_lease(&attachment)
            {
                self.known.insert(name.clone(), attachment);
            }
        }

        let mut live = Live::default();
        for attachment in self.known.values() {
            if has_lease(attachment) {
                live.ports.extend(attachment.host_ports());
                live.links.extend(attachment.link());
            }
            live.pods.extend(live_pod(attachment));
        }
        live.ports.sort();
        live.ports.dedup();
        let of_probe = leases.iter().filter(|(_, lease)| holder(lease) == LEASE_OWNER);
        live.probe_addresses = of_probe.map(|(address, _)| *address).collect();
        live
    }
}

fn live_pod(attachment: &Attachment) -> Option<LivePod> {
    let argument = |name| attachment.argument(name).to_owned();
    Some(LivePod {
        name: NamespacedName { namespace: argument("K8S_POD_NAMESPACE"), name: argument("K8S_POD_NAME") },
        uid: argument("K8S_POD_UID"),
        link: attachment.link()?,
        addresses: attachment.addresses(),
    })
}

#[derive(Default)]
struct Directory {
    files: Files,
    stamps: BTreeMap<String, Stamp>,
}

impl Directory {
    /// Returns whether a file has come, changed or gone.
    fn refresh(&mut self, directory: &Path) -> bool {
        let names = names_in(directory);
        let before = self.files.len();
        self.files.retain(|name, _| names.contains(name));
        self.stamps.retain(|name, _| names.contains(name));
        let mut has_changed = self.files.len() != before;
        for name in names {
            let path = directory.join(&name);
            // Taken first, so that a write during the read shows. After a read that fails, the next one tries again.
            let now = stamp(&path);
            if self.stamps.get(&name) != Some(&now)
                && let Ok(content) = fs::read(&path)
            {
                self.stamps.insert(name.clone(), now);
                self.files.insert(name, content.into());
                has_changed = true;
            }
        }
        has_changed
    }
}

pub(crate) fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

/// Wakes when a result or a lease has been written or removed.
#[derive(Debug, Default)]
pub struct Changes(Option<Receiver>);

impl Changes {
    /// Forgets the changes so far. Call it before each [`read`].
    pub fn arm(&mut self) {
        self.0 = watch(self.0.take()).ok();
    }

    pub async fn next(&mut self) {
        if let Some(events) = &mut self.0
            && events.read(&mut [0; EVENT_BYTES]).await.is_ok()
        {
            return;
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn watch(events: Option<Receiver>) -> Result<Receiver> {
    let events = match events {
        Some(events) => events,
        // It is read like a pipe, and tokio has no other safe way to wait for a descriptor.
        None => Receiver::from_owned_fd_unchecked(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?,
    };
    while rustix::io::read(&events, &mut [0_u8; EVENT_BYTES][..]).is_ok_and(|length| length > 0) {}
    // None of these need exist before the first pod.
    let results = PathBuf::from(CNI_RESULTS);
    for (directory, mode) in [(results.clone(), 0o700), (CONTAINERD_STATE.into(), 0o711), (leases(), 0o755)] {
        if !directory.is_dir() {
            files::ensure_dir(&directory, mode)?;
        }
    }
    let of_files = WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | WatchFlags::DELETE;
    for directory in [results, leases()] {
        inotify::add_watch(&events, &directory, of_files | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF)?;
    }
    Ok(events)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const RESULT: &str = r#"{"containerId": "a",
        "cniArgs": [["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "web"], ["K8S_POD_UID", "u-1"]],
        "result": {"interfaces": [{"name": "cni0"}, {"name": "veth1"}],
            "ips": [{"address": "10.244.0.5/24"}, {"address": "fd00:244::5/64"}]}}"#;

    /// One directory holds both the results and the leases.
    struct Host(TempDir, Reader);

    impl Host {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap(), Reader::default())
        }

        fn read(&mut self) -> Arc<Reading> {
            self.1.read(self.0.path(), self.0.path())
        }

        fn write(&mut self, name: &str, content: &str) -> Arc<Live> {
            fs::write(self.0.path().join(name), content).unwrap();
            self.read().live.clone()
        }

        fn remove(&mut self, name: &str) -> Arc<Live> {
            fs::remove_file(self.0.path().join(name)).unwrap();
            self.read().live.clone()
        }
    }

    #[test]
    fn a_pod_is_known_while_it_has_its_lease_even_if_its_result_is_lost() {
        let mut host = Host::new();
        assert_eq!(*host.write("evenkeel-a-eth0", RESULT), Live::default());
        let live = host.write("10.244.0.5", "a\r\neth0");
        let LivePod { name, uid, link, addresses } = &live.pods[0];
        assert_eq!((name.to_string().as_str(), uid.as_str(), link.name.as_str()), ("shop/web", "u-1", "veth1"));
        assert_eq!((addresses.len(), live.links.len()), (2, 1));
        assert_eq!(host.remove("evenkeel-a-eth0"), live);
        assert_eq!(*host.write("10.244.0.5", "another\r\neth0"), Live::default());
    }

    #[test]
    fn a_lost_lease_does_not_cut_a_pod_off_until_its_result_is_gone_too() {
        let mut host = Host::new();
        host.write("10.244.0.5", "a\r\neth0");
        host.write("evenkeel-a-eth0", RESULT);
        let live = host.remove("10.244.0.5");
        assert_eq!((live.pods.len(), live.links.len()), (1, 0));
        assert_eq!(*host.remove("evenkeel-a-eth0"), Live::default());
    }

    #[test]
    fn the_probes_addresses_are_those_that_it_has_leased() {
        let live = Host::new().write("10.244.0.254", &format!("{LEASE_OWNER}\r\neth0"));
        assert_eq!(live.probe_addresses, [IpAddr::from([10, 244, 0, 254])]);
    }

    #[test]
    fn there_is_a_new_reading_only_when_a_file_comes_changes_or_goes() {
        let mut host = Host::new();
        for content in [Some(""), Some("{"), None] {
            let before = host.read();
            let live = match content {
                Some(content) => host.write("evenkeel-a-eth0", content),
                None => host.remove("evenkeel-a-eth0"),
            };
            assert_eq!(*live, Live::default());
            assert!(!Arc::ptr_eq(&before, &host.read()), "{content:?}");
            assert!(Arc::ptr_eq(&host.read(), &host.read()), "{content:?}");
        }
    }
}
