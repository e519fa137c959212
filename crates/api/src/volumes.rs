//! What the controllers ask of a local volume's node.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const PREFIX: &str = "pvc-";
const IMAGE_ENDING: &str = ".img";
const DATA: &str = "data";

/// Where one volume is on its node. An image is mounted at [`Self::directory`], so [`Self::data`] exists only while it
/// is mounted, and the kubelet starts no pod without that path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// `pvc-UID`.
    pub name: String,
}

impl Location {
    pub fn of_claim(directory: &Path, uid: &str) -> Self {
        Self { directory: directory.into(), name: format!("{PREFIX}{uid}") }
    }

    /// From a volume's directory or its image.
    pub fn of_entry(path: &Path) -> Option<Self> {
        let file_name = path.file_name()?.to_str()?;
        let name = file_name.strip_suffix(IMAGE_ENDING).unwrap_or(file_name);
        let location = Self { directory: path.parent()?.into(), name: name.into() };
        location.is_valid().then_some(location)
    }

    /// From the path in a PersistentVolume.
    pub fn of_data(path: &Path) -> Option<Self> {
        let location = Self::of_entry(path.parent()?)?;
        (location.data() == path).then_some(location)
    }

    pub fn is_valid(&self) -> bool {
        let uid = self.name.strip_prefix(PREFIX).unwrap_or_default();
        is_valid_directory(&self.directory)
            && !uid.is_empty()
            && uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    }

    /// The volume's own directory, whose mode keeps the host's users out of the data.
    pub fn directory(&self) -> PathBuf {
        self.directory.join(&self.name)
    }

    /// What the pod mounts. It is open to every user, because a pod may run as any.
    pub fn data(&self) -> PathBuf {
        self.directory().join(DATA)
    }

    pub fn image(&self) -> PathBuf {
        self.directory.join(format!("{}{IMAGE_ENDING}", self.name))
    }

    /// A file that exists from before the image is enlarged until its file system has been resized.
    pub fn resize_marker(&self) -> PathBuf {
        self.directory.join(format!("{}.resizing", self.name))
    }
}

/// Control characters are refused, because a node stores its list of directories one per line.
pub fn is_valid_directory(directory: &Path) -> bool {
    directory.is_absolute() && directory.to_str().is_some_and(|text| !text.contains(char::is_control))
}

/// Each request is idempotent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Without `bytes`, the volume is a plain directory.
    Create {
        at: Location,
        bytes: Option<u64>,
    },
    /// It never shrinks an image.
    Expand {
        at: Location,
        bytes: u64,
    },
    Remove {
        at: Location,
    },
    /// Keeps the images in this directory mounted from now on. A node that was reset has forgotten the directory.
    Mount {
        #[serde(rename = "folder")]
        directory: PathBuf,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Done,
    /// This host can resize a file system only while no pod uses it.
    InUse,
}

/// A volume that has data on a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    pub at: Location,
    pub is_image: bool,
}

impl Stored {
    /// What holds the data, also when nothing is mounted.
    pub fn path(&self) -> PathBuf {
        if self.is_image { self.at.image() } else { self.at.directory() }
    }
}
