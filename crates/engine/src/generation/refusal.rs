//! Why a reply was not started, for a caller that must name the part of a request that is at fault.

use surefoot_core::Error;
#[cfg(feature = "templates")]
use surefoot_text::chat::Fault;

/// An [`Error`] that still knows what it is about.
#[derive(Debug)]
pub enum Refusal {
    /// One field, under the name that it has in OpenAI's JSON.
    #[cfg(feature = "templates")]
    Field(Fault),
    /// The schema of the answer, or of a tool's arguments.
    Schema(Error),
    /// Nothing in particular.
    Other(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

#[cfg(feature = "templates")]
impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Field(fault)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            #[cfg(feature = "templates")]
            Refusal::Field(Fault { field, why, is_unsupported }) => {
                let fix = if is_unsupported { "Leave it out." } else { "Correct it." };
                Error::new(surefoot_core::ErrorKind::Usage, "cannot chat", format!("{field} {why}"), fix)
            }
            Refusal::Schema(error) | Refusal::Other(error) => error,
        }
    }
}

/// `why` continues a sentence that starts with `field`.
#[cfg(feature = "templates")]
pub(super) fn invalid<T>(field: &str, why: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { field: field.into(), why: why.into(), is_unsupported: false })
}

/// The field is well formed, and asks for what cannot be done.
#[cfg(feature = "templates")]
pub(super) fn unsupported<T>(field: &str, why: &str) -> Result<T, Fault> {
    invalid(field, why).map_err(|fault| Fault { is_unsupported: true, ..fault })
}
