//! Values that are written as one string and checked when they are read.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

/// Lets serde read and write a type through its `FromStr` and `Display`.
macro_rules! stored_as_string {
    ($type:ty) => {
        impl TryFrom<String> for $type {
            type Error = String;
            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
        impl From<$type> for String {
            fn from(value: $type) -> String {
                value.to_string()
            }
        }
    };
}

/// A release number such as `1.34.3`. A leading `v` is accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    pub fn same_minor(self, other: Self) -> bool {
        (self.major, self.minor) == (other.major, other.minor)
    }
}

impl FromStr for Version {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let numbers: Vec<_> = text.strip_prefix('v').unwrap_or(text).split('.').map(str::parse).collect();
        match numbers[..] {
            [Ok(major), Ok(minor), Ok(patch)] => Ok(Self { major, minor, patch }),
            _ => Err(format!("`{text}` is not a version; write all three numbers, as in 1.34.3")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}
stored_as_string!(Version);

/// A release such as `1.36.2`, or a minor version such as `1.36`, which stands for its newest patch.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VersionSpec {
    pub major: u32,
    pub minor: u32,
    pub patch: Option<u32>,
}

impl VersionSpec {
    pub const fn minor_of(version: Version) -> Self {
        Self { major: version.major, minor: version.minor, patch: None }
    }

    pub fn exact(self) -> Option<Version> {
        Some(Version::new(self.major, self.minor, self.patch?))
    }

    /// The oldest release that matches.
    pub fn lowest(self) -> Version {
        Version::new(self.major, self.minor, self.patch.unwrap_or(0))
    }

    pub fn matches(self, version: Version) -> bool {
        self.lowest().same_minor(version) && self.patch.is_none_or(|patch| patch == version.patch)
    }

    /// `version`, written with as many numbers as this is.
    pub fn follow(self, version: Version) -> Self {
        if self.patch.is_some() { version.into() } else { Self::minor_of(version) }
    }
}

impl From<Version> for VersionSpec {
    fn from(Version { major, minor, patch }: Version) -> Self {
        Self { major, minor, patch: Some(patch) }
    }
}

impl FromStr for VersionSpec {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let numbers: Vec<_> = text.strip_prefix('v').unwrap_or(text).split('.').map(str::parse).collect();
        match numbers[..] {
            [Ok(major), Ok(minor)] => Ok(Self { major, minor, patch: None }),
            [Ok(major), Ok(minor), Ok(patch)] => Ok(Self { major, minor, patch: Some(patch) }),
            _ => {
                Err(format!("`{text}` is not a version; write a release such as 1.36.2, or 1.36 for its newest patch"))
            }
        }
    }
}

impl fmt::Display for VersionSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.exact() {
            Some(version) => write!(f, "{version}"),
            None => write!(f, "{}.{}", self.major, self.minor),
        }
    }
}

impl fmt::Debug for VersionSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
stored_as_string!(VersionSpec);

/// A SHA-256 digest, written as 64 hexadecimal digits with an optional `sha256:` before them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sha256(pub [u8; 32]);

impl FromStr for Sha256 {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.strip_prefix("sha256:").unwrap_or(text), &mut bytes)
            .map_err(|_| format!("`{text}` is not a SHA-256 digest; `sha256sum FILE` prints its 64 digits"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
stored_as_string!(Sha256);

/// A length of time such as `8760h` or `90d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        humantime::parse_duration(text)
            .map(Self)
            .map_err(|_| format!("`{text}` is not a length of time; give a number and a unit, as in 8760h or 90d"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            // This text is also the stored form, so a fraction of a second must not be lost.
            _ if self.0.subsec_nanos() != 0 => write!(f, "{}", humantime::format_duration(self.0)),
            seconds if seconds % 3600 == 0 => write!(f, "{}h", seconds / 3600),
            seconds if seconds % 60 == 0 => write!(f, "{}m", seconds / 60),
            seconds => write!(f, "{seconds}s"),
        }
    }
}
stored_as_string!(Span);

/// Text that `Debug` cannot print. It is serialized as it is, so whatever holds one is stored privately.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minor_version_keeps_its_digits_and_matches_each_of_its_patches() {
        let loaded = crate::load("", b"kubernetes: {version: 1.40}", &|_| Ok(Vec::new())).unwrap();
        let minor = loaded.config.cluster.kubernetes.version.unwrap();
        assert_eq!(serde_json::json!(minor), "1.40");
        let exact: VersionSpec = "v1.40.2".parse().unwrap();
        let releases = [Version::new(1, 40, 2), Version::new(1, 40, 3), Version::new(1, 4, 2)];
        assert_eq!(releases.map(|release| minor.matches(release)), [true, true, false]);
        assert_eq!(releases.map(|release| exact.matches(release)), [true, false, false]);
        assert_eq!([minor, exact].map(|named| named.follow(Version::new(1, 41, 1)).to_string()), ["1.41", "1.41.1"]);
    }
}
