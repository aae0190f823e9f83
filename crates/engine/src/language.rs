//! A model's tokenizer, chat template and generation defaults.

use surefoot_core::{Problem, Result};
use surefoot_models::{GenerationDefaults, Location, Tokenizer};

use crate::load::{LoadOptions, Text};

/// What a model knows of text.
pub(crate) struct Language {
    pub tokenizer: Tokenizer,
    pub defaults: GenerationDefaults,
    #[cfg(feature = "templates")]
    pub template: Result<surefoot_models::ChatTemplate>,
    #[cfg(feature = "grammar")]
    pub vocabulary: std::sync::OnceLock<Result<crate::grammar::Vocabulary>>,
}

impl Language {
    pub fn end_tokens(&self) -> Vec<u32> {
        self.defaults.eos.iter().copied().chain(self.tokenizer.eos()).collect()
    }

    pub fn load(location: &Location, options: &LoadOptions) -> Result<Option<Self>> {
        let text = &options.text;
        if *text == Text::None {
            return Ok(None);
        }
        Ok(Some(Self {
            #[cfg(feature = "templates")]
            template: crate::chat::load_template(location, text)?,
            #[cfg(feature = "grammar")]
            vocabulary: std::sync::OnceLock::new(),
            defaults: GenerationDefaults::load(location)?,
            tokenizer: Tokenizer::load(location)?,
        }))
    }

    /// What reading the defaults has logged, as a value.
    pub fn warning(&self) -> Option<Problem> {
        let names = Some(self.defaults.not_applied.join(", ")).filter(|names| !names.is_empty())?;
        let why = format!("it sets {names}, which Surefoot does not apply");
        Some(Problem::new(
            "the model's generation settings are used only in part",
            why,
            "Expect other text than its author's.",
        ))
    }
}
