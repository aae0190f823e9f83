//! Refusals and failures. They are written in OpenAI's shape, which the server's own routes share.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use surefoot::{Error, ErrorKind, Fault};

use crate::http::response;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    param: Option<String>,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, param: None, message: message.to_string() }
    }

    /// The parameter `param` is wrong. `why` continues a sentence that starts with its name.
    pub fn invalid(param: &str, why: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{} {why}.", quoted(param))).about(param)
    }

    /// The parameter asks for something that this server or this model cannot do.
    pub fn unsupported(param: &str, why: impl Display) -> Self {
        Self { code: "unsupported_parameter", ..Self::invalid(param, why) }
    }

    /// A fault of the server's, whatever its kind.
    pub fn failure(error: Error) -> Self {
        let found = Self::from(error);
        if found.status.is_server_error() {
            return found;
        }
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_error", found.message)
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(shortened(param).into()), ..self }
    }

    pub fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, header, response::json(self.json())).into_response()
    }
}

impl From<Fault> for ApiError {
    fn from(fault: Fault) -> Self {
        let refuse = if fault.is_unsupported { Self::unsupported } else { Self::invalid };
        refuse(&fault.field, fault.why)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match error.kind() {
            ErrorKind::ContextLength => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            ErrorKind::Usage | ErrorKind::Input | ErrorKind::Model => {
                (StatusCode::BAD_REQUEST, "invalid_value")
            }
            ErrorKind::Device => (StatusCode::SERVICE_UNAVAILABLE, "device_failed"),
            ErrorKind::OutOfMemory => (StatusCode::SERVICE_UNAVAILABLE, "out_of_memory"),
            ErrorKind::NotFinite => (StatusCode::INTERNAL_SERVER_ERROR, "model_error"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        };
        Self::new(status, code, error)
    }
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

/// A client's own text, for a message.
pub fn quoted(text: &str) -> String {
    format!("'{}'", shortened(text).escape_debug())
}
