//! Refusals and failures. Each API has its own shape for them, and the server's own routes share OpenAI's.

use std::fmt::Display;

use axum::Extension;
use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use surefoot::{Error, ErrorKind, Fault};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// The code by which OpenAI's clients know that they must shorten a conversation.
const OVERLONG_PROMPT: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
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

    pub fn is_overlong_prompt(&self) -> bool {
        self.code == OVERLONG_PROMPT
    }

    /// Its message, with "It" for the parameter's name, whose indexes change as a conversation is compacted.
    pub fn reason(&self) -> String {
        let name = quoted(self.param.as_deref().unwrap_or_default());
        self.message.replacen(&name, "It", 1)
    }

    /// The same, with `words` before its message.
    pub fn after(self, words: &str) -> Self {
        self.reworded(|message| format!("{words}{message}"))
    }

    /// The same, with its message changed.
    pub fn reworded(self, change: impl FnOnce(&str) -> String) -> Self {
        Self { message: change(&self.message), ..self }
    }

    /// In the shape of the API that has the route `path`.
    pub fn json_for(&self, path: &str) -> Value {
        match path {
            _ if path.starts_with("/v1/messages") => self.anthropic_json(),
            _ if path.starts_with("/api/") => self.ollama_json(),
            _ => self.json(),
        }
    }

    pub fn anthropic_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({ "type": "error", "error": { "type": kind, "message": self.naming_message() } })
    }

    pub fn ollama_json(&self) -> Value {
        json!({ "error": self.naming_message() })
    }

    /// For a shape that has no other place for the parameter.
    fn naming_message(&self) -> String {
        match self.param.as_deref().map(quoted).filter(|param| !self.message.contains(param)) {
            Some(param) => format!("{param}: {}", self.message),
            None => self.message.clone(),
        }
    }

    /// In OpenAI's shape.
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

/// The response has no body yet. The outermost layer, which knows the API, writes it.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS => Some([(RETRY_AFTER, "1")]),
            _ => None,
        };
        (self.status, header, Extension(self)).into_response()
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
            ErrorKind::ContextLength => (StatusCode::BAD_REQUEST, OVERLONG_PROMPT),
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
