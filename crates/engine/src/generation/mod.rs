//! From a prompt and its options to a reply. The `surefoot` crate exports these types as they are.

#[cfg(feature = "templates")]
mod chat;
#[cfg(feature = "templates")]
mod message;
mod options;
mod prompt;
mod refusal;
mod reply;
mod start;
mod stream;
#[cfg(feature = "templates")]
mod tools;

#[cfg(feature = "templates")]
pub use surefoot_text::chat::Fault;

#[cfg(feature = "templates")]
pub use self::chat::ChatAbilities;
#[cfg(feature = "templates")]
pub use self::message::Message;
pub use self::options::Options;
pub use self::prompt::Prompt;
pub use self::refusal::Refusal;
pub use self::reply::{FinishReason, Logprob, Reply};
pub use self::stream::{Event, Stream};
#[cfg(feature = "templates")]
pub use self::tools::{Tool, ToolChoice};
pub use surefoot_text::reading::ToolCall;
