//! Where a lab keeps its files, and the record that describes it.

use std::{
    env,
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Name, Spec, cgroups::Hierarchy};

/// Names the directory that holds all labs, in place of `/var/lib/evenkeel-lab`.
pub const DIRECTORY_VARIABLE: &str = "EVENKEEL_LAB_DIR";
const DEFAULT_DIRECTORY: &str = "/var/lib/evenkeel-lab";
/// Only directories with this ending are ever swept, so the variable can name a directory that holds other things.
const EXTENSION: &str = "evenkeel-lab";
pub const RECORD_VERSION: u32 = 1;

/// Written once, by the keeper, before any host exists.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub version: u32,
    pub spec: Spec,
    /// The port on the machine's loopback that leads to the API server.
    pub api_port: u16,
    pub cgroups: Vec<Hierarchy>,
}

/// The directory of all labs.
pub struct Labs(pub PathBuf);

impl Labs {
    pub fn locate() -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "the lab needs root; run this again with sudo");
        let chosen = env::var_os(DIRECTORY_VARIABLE).filter(|value| !value.is_empty());
        let path = path::absolute(chosen.unwrap_or(DEFAULT_DIRECTORY.into()))?;
        // They separate the options of an overlay mount.
        let unusable = path.to_str().is_none_or(|text| text.contains([',', ':', '\\']));
        ensure!(!unusable, "{DIRECTORY_VARIABLE} must be UTF-8 text with no comma, colon or backslash");
        Ok(Self(path))
    }

    /// Held while a lab is made or swept, so that a half-made lab is not taken for a dead one.
    pub fn lock(&self) -> Result<File> {
        let lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let directory = File::open(&self.0)?;
            directory.lock().map(|()| directory)
        };
        lock().with_context(|| format!("cannot use the directory {}", self.0.display()))
    }

    pub fn directory(&self, name: &Name) -> Directory {
        Directory(self.0.join(name.as_str()).with_extension(EXTENSION))
    }

    pub fn names(&self) -> Vec<Name> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut names: Vec<_> = directories.filter_map(|entry| Directory(entry.path()).name()).collect();
        names.sort();
        names
    }
}

/// The directory of one lab.
#[derive(Clone, Debug)]
pub struct Directory(pub PathBuf);

impl Directory {
    pub fn name(&self) -> Option<Name> {
        self.0.extension().filter(|found| *found == EXTENSION)?;
        self.0.file_stem()?.to_str()?.parse().ok()
    }

    pub fn keeper_claim(&self) -> PathBuf {
        self.0.join("keeper.pid")
    }

    /// Laid over the machine's `/usr` in every host.
    pub fn usr(&self) -> PathBuf {
        self.0.join("usr")
    }

    /// The lab's own copy, which a rebuild or an upgrade does not change.
    pub fn binary(&self) -> PathBuf {
        self.usr().join("local/bin/evenkeel")
    }

    /// Holds the hosts' port that the loopback port leads to.
    pub fn api_target(&self) -> PathBuf {
        self.0.join("api-target")
    }

    pub fn host(&self, number: u8) -> HostDirectory {
        HostDirectory(self.0.join(format!("n{number}")))
    }

    fn record_file(&self) -> PathBuf {
        self.0.join("lab.json")
    }

    pub fn record(&self) -> Result<Record> {
        let path = self.record_file();
        let read = || -> Result<Record> {
            let record: Record = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(record.version == RECORD_VERSION, "another version of evenkeel made this lab");
            Ok(record)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        write(&self.record_file(), serde_json::to_vec_pretty(record)?)
    }
}

pub struct HostDirectory(pub PathBuf);

impl HostDirectory {
    /// The host's root file system.
    pub fn disk(&self) -> PathBuf {
        self.0.join("disk")
    }

    /// What is mounted there, if the disk has a fixed size.
    pub fn image(&self) -> PathBuf {
        self.0.join("disk.ext4")
    }

    pub fn power_claim(&self) -> PathBuf {
        self.0.join("power.pid")
    }

    pub fn init_claim(&self) -> PathBuf {
        self.0.join("init.pid")
    }

    /// Exists while the host is cut off from the switch.
    pub fn partition_mark(&self) -> PathBuf {
        self.0.join("partitioned")
    }

    pub fn console(&self) -> PathBuf {
        self.0.join("console.log")
    }
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

pub fn make_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make the directory {}", path.display()))
}
