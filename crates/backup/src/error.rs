//! What went wrong with a backup, and what the operator can do.

use std::{fmt::Display, io};

use evenkeel_api::diagnosis::Diagnosis;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Its text holds the whole chain of causes, and no secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    hint: Option<String>,
    is_bad_input: bool,
    is_transient: bool,
}

impl Error {
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// Whether the fault lies in a file or an argument that was given.
    pub fn is_bad_input(&self) -> bool {
        self.is_bad_input
    }

    /// Whether S3 has failed to answer, as opposed to refusing.
    pub fn is_transient(&self) -> bool {
        self.is_transient
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None, is_bad_input: false, is_transient: false }
    }

    pub(crate) fn bad_input(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { is_bad_input: true, ..Self::failed(message).with_hint(hint) }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// For a new backup that fails verification, which is not the input's fault.
    pub(crate) fn on_reading_back(self) -> Self {
        Self::failed(format!("the new backup failed its check and was discarded: {self}"))
    }
}

impl From<evenkeel_assets::Error> for Error {
    fn from(error: evenkeel_assets::Error) -> Self {
        Self { hint: error.hint(), is_transient: error.is_transient(), ..Self::failed(error.to_string()) }
    }
}

impl From<Error> for Diagnosis {
    fn from(Error { message, hint, .. }: Error) -> Self {
        Self { hint, ..Self::new(message) }
    }
}

pub(crate) trait Cannot<T> {
    /// Reads "cannot VERB WHAT: cause", unless the cause wraps one of our errors, which is returned as it is.
    fn cannot(self, verb: &str, what: impl Display) -> Result<T>;
}

impl<T> Cannot<T> for io::Result<T> {
    fn cannot(self, verb: &str, what: impl Display) -> Result<T> {
        self.map_err(|error| match error.downcast::<Error>().map_err(io::Error::downcast::<evenkeel_assets::Error>) {
            Ok(ours) => ours,
            Err(Ok(ours)) => ours.into(),
            Err(Err(error)) => Error::failed(format!("cannot {verb} {what}: {error}")),
        })
    }
}
