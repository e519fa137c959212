//! A refusal as an HTTP response, and back.

use axum::{
    Extension, Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use evenkeel_api::{
    diagnosis::Diagnosis,
    node_api::{Code, Refusal},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Refuse(pub Refusal);

impl Refuse {
    pub fn new(code: Code, diagnosis: Diagnosis) -> Self {
        Self(Refusal { code, diagnosis })
    }

    /// Also makes sense of what the HTTP layers answer by themselves, such as for a route that does not exist.
    pub(crate) fn read(status: StatusCode, body: &[u8]) -> Self {
        serde_json::from_slice(body).map(Self).unwrap_or_else(|_| {
            let code = match status {
                StatusCode::NOT_FOUND => Code::NotFound,
                _ if status.is_server_error() => Code::Unavailable,
                _ => Code::Invalid,
            };
            let diagnosis = Diagnosis::new(format!("the node API answered {status}"));
            Self::new(code, diagnosis.hint("check that both nodes run the same version of evenkeel"))
        })
    }
}

impl From<Refusal> for Refuse {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl From<anyhow::Error> for Refuse {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Code::Unavailable, Diagnosis::new(format!("{error:#}")))
    }
}

impl IntoResponse for Refuse {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::Invalid => StatusCode::BAD_REQUEST,
            Code::Token | Code::Unknown => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Conflict | Code::Duplicate => StatusCode::CONFLICT,
            Code::Removed => StatusCode::GONE,
            Code::Failed => StatusCode::UNPROCESSABLE_ENTITY,
            Code::Throttled => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Extension(self.0.code), Json(self.0)).into_response()
    }
}
