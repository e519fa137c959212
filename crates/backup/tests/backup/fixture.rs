//! A small cluster's backup in a temporary directory.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::Command,
};

use evenkeel_api::{
    membership::Identity,
    node_state::{
        NodeCredentials, NodeState,
        generations::{Generation, Proposal},
        local_etcd::DataVersions,
    },
};
use evenkeel_backup::{Contents, Database, Error, FORMAT, Maker, Manifest, Opened, Reserve};
use evenkeel_config::{Component, Config, Origins, Recipient, Version};
use evenkeel_pki::{NodeKey, Secrets};
use ring::digest::{SHA256, digest};
use tempfile::TempDir;

pub struct Fixture {
    pub directory: TempDir,
    pub manifest: Manifest,
    pub secrets: Secrets,
    pub node: NodeState,
    pub databases: BTreeMap<Component, Vec<u8>>,
}

/// As etcd sends it. It does not compress, so it spans several chunks of the encryption.
pub fn snapshot(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    bytes[16..20].copy_from_slice(&0xed0c_daed_u32.to_le_bytes());
    with_digest(bytes)
}

pub fn with_digest(bytes: Vec<u8>) -> Vec<u8> {
    [&bytes, digest(&SHA256, &bytes).as_ref()].concat()
}

impl Fixture {
    pub fn new() -> Self {
        let secrets = Secrets::generate(0).unwrap();
        let cluster_id = secrets.cluster_id.clone();
        let key = NodeKey::generate().unwrap();
        let credentials =
            NodeCredentials { id: "node".into(), key, cluster_id: cluster_id.clone(), trust: BTreeMap::new() };
        let proposal =
            Proposal { config: Config::default(), document: None, origins: Origins::default(), source: None };
        let identity = Identity::new("n1", [192, 0, 2, 1]);
        let node =
            NodeState::new(credentials, identity, "10.244.0.0/24".parse().unwrap(), Generation::first(proposal, None));
        let databases = [(Component::Etcd, snapshot(160 << 10)), ("etcd-events".parse().unwrap(), snapshot(4096))];
        let manifest = Manifest {
            format: FORMAT,
            created_at: 1_767_225_600,
            cluster_id,
            epoch: 1,
            node: Maker { id: "node".into(), name: "n1".into() },
            versions: DataVersions { etcd: Version::new(3, 5, 33), kubernetes: Version::new(1, 34, 3) },
            revisions: databases.iter().map(|(member, _)| (*member, 7)).collect(),
            content: Default::default(),
        };
        Self { directory: tempfile::tempdir().unwrap(), manifest, secrets, node, databases: databases.into() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let contents = Contents {
            manifest: &self.manifest,
            secrets: &self.secrets,
            node: &self.node,
            content_directory: self.directory.path(),
        };
        contents.write(out, |member| {
            let bytes = &self.databases[&member][..];
            Ok(Database { size: bytes.len() as u64, bytes })
        })
    }

    /// The plain backup, with no check.
    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).unwrap();
        bytes
    }

    pub fn save(&self, name: &str, recipients: &[Recipient]) -> Result<PathBuf, Error> {
        evenkeel_backup::save(&self.path(name), recipients, &Reserve::default(), |out| self.write(out))?;
        Ok(self.path(name))
    }

    pub fn open(&self, bytes: &[u8], identity: Option<&Path>) -> Result<Opened, Error> {
        let _ = fs::remove_dir_all(self.path("opened"));
        fs::write(self.path("given"), bytes).unwrap();
        evenkeel_backup::open(&self.path("given"), identity, &self.path("opened"))
    }

    /// Why it is refused. Nothing of it may be left behind.
    #[track_caller]
    pub fn refusal(&self, bytes: &[u8], identity: Option<&Path>) -> String {
        let error = self.open(bytes, identity).map(drop).unwrap_err();
        assert!(error.is_bad_input() && error.hint().is_some(), "{error:?}");
        assert_eq!(fs::read_dir(self.path("opened")).into_iter().flatten().count(), 0);
        error.to_string()
    }

    #[track_caller]
    pub fn assert_is_whole(&self, opened: &Opened) {
        assert_eq!((&opened.manifest, &opened.secrets, &opened.node), (&self.manifest, &self.secrets, &self.node));
        let found = opened.databases.iter().map(|(cluster, path)| (cluster.component(), fs::read(path).unwrap()));
        assert!(found.collect::<BTreeMap<_, _>>() == self.databases);
    }

    /// A new key from the real tool: its file, and its public half.
    pub fn key(&self, name: &str) -> (PathBuf, String) {
        self.sh(&format!("age-keygen -o {name}"));
        (self.path(name), self.sh(&format!("age-keygen -y {name}")))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(self.directory.path()).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().into()
    }
}

pub type Parts = Vec<(String, Vec<u8>)>;

/// The backup with its parts changed, in an archive and a compression that are sound.
pub fn repacked(backup: &[u8], change: impl FnOnce(&mut Parts)) -> Vec<u8> {
    let mut parts = Parts::new();
    for entry in tar::Archive::new(zstd::Decoder::new(backup).unwrap()).entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        parts.push((entry.path().unwrap().display().to_string(), bytes));
    }
    change(&mut parts);
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in parts {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    zstd::encode_all(&archive.into_inner().unwrap()[..], 1).unwrap()
}
