//! Where a node keeps a local volume, and what the controllers ask of it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub const DEFAULT_FOLDER: &str = "/var/lib/evenkeel-volumes";
const PREFIX: &str = "pvc-";
const IMAGE_ENDING: &str = ".img";
const DATA: &str = "data";

/// The place of one volume. An image is mounted at [`Self::directory`], so [`Self::data`] exists only while it is
/// mounted, and the kubelet starts no pod without that path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    pub folder: PathBuf,
    /// `pvc-UID`.
    pub name: String,
}

impl Location {
    pub fn of_claim(folder: &Path, uid: &str) -> Self {
        Self { folder: folder.into(), name: format!("{PREFIX}{uid}") }
    }

    /// From a volume's directory or its image.
    pub fn of_entry(path: &Path) -> Option<Self> {
        let file_name = path.file_name()?.to_str()?;
        let name = file_name.strip_suffix(IMAGE_ENDING).unwrap_or(file_name);
        let location = Self { folder: path.parent()?.into(), name: name.into() };
        location.is_valid().then_some(location)
    }

    /// From the path in a PersistentVolume.
    pub fn of_data(path: &Path) -> Option<Self> {
        let location = Self::of_entry(path.parent()?)?;
        (location.data() == path).then_some(location)
    }

    pub fn is_valid(&self) -> bool {
        let uid = self.name.strip_prefix(PREFIX).unwrap_or_default();
        is_valid_folder(&self.folder) && !uid.is_empty() && uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    }

    /// It keeps the host's users out of the data.
    pub fn directory(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// It is open to any user, as a pod may run as any.
    pub fn data(&self) -> PathBuf {
        self.directory().join(DATA)
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join(format!("{}{IMAGE_ENDING}", self.name))
    }

    /// It exists from before the image is made longer until the file system in it has followed.
    pub fn resize_marker(&self) -> PathBuf {
        self.folder.join(format!("{}.resizing", self.name))
    }
}

/// A node lists its folders one on a line.
pub fn is_valid_folder(folder: &Path) -> bool {
    folder.is_absolute() && folder.to_str().is_some_and(|text| !text.contains(char::is_control))
}

/// Each can be repeated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    /// Without `bytes`, the volume is a plain folder.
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
    /// Keeps the images in this folder mounted from now on. A node that was reset has forgotten the folder.
    Mount {
        folder: PathBuf,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_we_would_make_is_a_volume() {
        let ours = Location::of_claim(Path::new("/srv/"), "1-a");
        assert_eq!(Location::of_data(Path::new("/srv/pvc-1-a/data")), Some(ours.clone()));
        assert_eq!(Location::of_entry(&ours.image()), Some(ours.clone()));
        assert_eq!(Location::of_entry(&ours.resize_marker()), None);
        for other in ["/home", "/srv/home/data", "srv/pvc-1/data", "/srv/pvc-/data", "/srv/pvc-1.img/data"] {
            assert_eq!(Location::of_data(Path::new(other)), None, "{other}");
        }
        assert!(!Location::of_claim(Path::new("/srv"), "1/../../etc").is_valid());
    }
}
