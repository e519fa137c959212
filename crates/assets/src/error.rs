//! What went wrong, whether trying again can help, and what the operator can do.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use evenkeel_config::Problem;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Its text holds the whole chain of causes, and never a URL's credentials.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: Kind,
    message: String,
    hint: Option<String>,
    config_path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Permanent,
    /// A permanent one: the server does not have the file.
    NotFound,
    /// A permanent one: the source has no release of the version that was asked for.
    NoSuchRelease,
    Transient,
    Cancelled,
}

impl Error {
    pub fn hint(&self) -> Option<String> {
        self.hint.clone()
    }

    /// The config field that led here, such as `assets.programs.kubelet.sha256`.
    pub fn config_path(&self) -> Option<String> {
        self.config_path.clone()
    }

    pub fn is_cancelled(&self) -> bool {
        self.kind == Kind::Cancelled
    }

    /// Whether the same call may work later, as after a full disk.
    pub fn is_transient(&self) -> bool {
        self.kind == Kind::Transient
    }

    pub fn is_no_such_release(&self) -> bool {
        self.kind == Kind::NoSuchRelease
    }

    pub(crate) fn no_such_release(message: impl Into<String>) -> Self {
        Self { kind: Kind::NoSuchRelease, ..Self::permanent(message) }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.kind == Kind::NotFound
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self { kind: Kind::NotFound, ..Self::permanent(message) }
    }

    pub(crate) fn permanent(message: impl Into<String>) -> Self {
        Self { kind: Kind::Permanent, message: message.into(), hint: None, config_path: None }
    }

    pub(crate) fn transient(message: impl Into<String>) -> Self {
        Self { kind: Kind::Transient, ..Self::permanent(message) }
    }

    pub(crate) fn cancelled() -> Self {
        Self { kind: Kind::Cancelled, ..Self::permanent("cancelled") }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Names the config field, unless a more exact one is named already.
    pub(crate) fn at(self, path: Option<String>) -> Self {
        Self { config_path: self.config_path.or(path), ..self }
    }

    /// An error of the local disk. A full disk is transient, because the operator can make room.
    fn local(message: String, kind: Option<ErrorKind>) -> Self {
        match kind {
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::OutOfMemory) => {
                Self::transient(message)
            }
            _ => Self::permanent(message),
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::local(format!("{error:#}"), error.downcast_ref().map(io::Error::kind))
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { hint: problem.hint, config_path: Some(problem.path), ..Self::permanent(problem.message) }
    }
}

pub(crate) trait Cannot<T> {
    /// Reads "cannot VERB PATH: cause".
    fn cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> Cannot<T> for io::Result<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::local(format!("cannot {verb} {}: {error}", path.display()), Some(error.kind())))
    }
}
