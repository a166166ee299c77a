//! Errors as clients see them. None has a `decision`.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::Error;

pub(super) type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug, Serialize)]
pub(super) struct Failure {
    pub(super) code: Code,
    pub(super) message: String,
    /// Whether something that the guard depends on didn't answer.
    #[serde(skip)]
    pub(super) is_outage: bool,
}

/// A message, or an error to take it from.
pub(super) trait Cause: ToString {
    fn is_outage(&self) -> bool {
        false
    }
}

impl Cause for &str {}
impl Cause for String {}
impl Cause for guardsmith_data::Error {}

impl Cause for Error {
    fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Code {
    InvalidRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    UnknownSession,
    MethodNotAllowed,
    SlowRequest,
    CallIdConflict,
    TooLarge,
    UnsupportedMediaType,
    Unjudgeable,
    Overloaded,
    GuardFailed,
    NoModel,
    LedgerFailed,
    DeadlineExceeded,
}

impl Code {
    pub(super) fn because(self, cause: impl Cause) -> Failure {
        Failure {
            code: self,
            message: cause.to_string(),
            is_outage: cause.is_outage(),
        }
    }

    pub(super) fn name(self) -> &'static str {
        self.status_and_name().1
    }

    fn status_and_name(self) -> (StatusCode, &'static str) {
        match self {
            Self::InvalidRequest => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::UnknownSession => (StatusCode::NOT_FOUND, "unknown_session"),
            Self::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::SlowRequest => (StatusCode::REQUEST_TIMEOUT, "slow_request"),
            Self::CallIdConflict => (StatusCode::CONFLICT, "call_id_conflict"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::UnsupportedMediaType => {
                (StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_media_type")
            }
            Self::Unjudgeable => (StatusCode::UNPROCESSABLE_ENTITY, "unjudgeable"),
            // Not 503, which a gateway may take for an outage and fail open on.
            Self::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Self::GuardFailed => (StatusCode::INTERNAL_SERVER_ERROR, "guard_failed"),
            Self::NoModel => (StatusCode::NOT_IMPLEMENTED, "no_model"),
            Self::LedgerFailed => (StatusCode::SERVICE_UNAVAILABLE, "ledger_failed"),
            Self::DeadlineExceeded => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        }
    }
}

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

pub(super) fn invalid(cause: impl Cause) -> Failure {
    Code::InvalidRequest.because(cause)
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (status, _) = self.code.status_and_name();
        let mut response = (status, Json(json!({"error": self}))).into_response();
        let hint = match self.code {
            Code::Overloaded => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            Code::Unauthorized => {
                Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
            }
            _ => None,
        };
        response.headers_mut().extend(hint);
        // For the metrics.
        response.extensions_mut().insert(self.code);
        response
    }
}
