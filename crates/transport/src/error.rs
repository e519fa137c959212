//! Why a request has no answer.

use evenkeel_api::{
    diagnosis::Diagnosis,
    node_api::{Code, Refusal},
};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.diagnosis.message)]
    Refused(Refusal),
    /// No address worked, and this one is a controller that our pins do not cover.
    #[error("the controller at {0} belongs to another cluster: its CA is not the pinned one")]
    OtherCluster(std::net::SocketAddr),
    #[error("{0}")]
    Unreachable(String),
}

impl Error {
    pub fn diagnosis(&self) -> Diagnosis {
        let hint = match self {
            Self::Refused(refusal) => return refusal.diagnosis.clone(),
            Self::OtherCluster(_) => {
                "nothing was sent to it; to join the cluster that is there now, make a token on one of its controllers"
            }
            Self::Unreachable(_) => "check that evenkeel runs there, and that no firewall blocks the port",
        };
        Diagnosis::new(self.to_string()).hint(hint)
    }

    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(refusal) => Some(refusal.code),
            _ => None,
        }
    }

    /// Whether the same request can succeed later with nobody's help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_)) || matches!(self.code(), Some(Code::Unavailable | Code::Throttled))
    }
}
