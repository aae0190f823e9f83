//! The chat template that some models' inputs go through, or in a build without templates, the refusal of one.

#[cfg(all(feature = "templates", not(target_family = "wasm")))]
pub use surefoot_text::chat::InputFormat;

#[cfg(not(all(feature = "templates", not(target_family = "wasm"))))]
pub use self::absent::InputFormat;

#[cfg(not(all(feature = "templates", not(target_family = "wasm"))))]
mod absent {
    use surefoot_core::{Error, ErrorKind, Result};
    use surefoot_text::{Encoded, Tokenizer};

    /// There is none.
    pub enum InputFormat {}

    impl InputFormat {
        pub fn new(_: &str, _: Tokenizer, _: bool) -> Result<Self> {
            let (why, fix) =
                ("this build has none for that", "Use a native build with the feature `templates`.");
            Err(Error::new(ErrorKind::Model, "cannot put texts through a chat template", why, fix))
        }

        pub fn check_prompt(&self, _: &str) -> Result<()> {
            match *self {}
        }

        pub fn encode(&self, _: &str, _: Option<&str>, _: &str, _: usize) -> Result<Encoded> {
            match *self {}
        }
    }
}
