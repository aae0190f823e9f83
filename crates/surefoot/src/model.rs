//! A loaded model.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use surefoot_tensor::forward;

use crate::{Device, ModelBuilder, Options, PassedOver, Problem, Prompt, Reply, Result, Stream, Tensor};

/// A language model on a device.
///
/// Any number of threads may use it at once, and their replies are computed together. Clones share
/// the model. Its memory is freed when the last clone and the last [`Stream`] are dropped.
#[derive(Clone)]
pub struct Model {
    inner: Arc<surefoot_engine::Model>,
    device: Device,
}

impl Model {
    pub(crate) fn new(inner: Arc<surefoot_engine::Model>) -> Self {
        Self { device: Device::of(inner.device()), inner }
    }

    /// Loads a model with the default settings. See [`Model::builder`].
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::builder(name).load()
    }

    /// Starts to load a Hugging Face id (`owner/name`, or `owner/name:Q4_K_M` in a GGUF repository), a
    /// folder, a GGUF or safetensors file, or `ollama:NAME:TAG`.
    pub fn builder(name: impl AsRef<Path>) -> ModelBuilder {
        ModelBuilder::new(name.as_ref())
    }

    /// The device that computes all of it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The devices that would have been preferred, each with the reason that it is not used.
    pub fn passed_over(&self) -> &[PassedOver] {
        self.inner.device().passed_over()
    }

    /// All that loading warned of, the devices that were passed over included.
    pub fn warnings(&self) -> &[Problem] {
        self.inner.warnings()
    }

    /// The most tokens of a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.inner.context()
    }

    /// Gives the whole reply to a [`Prompt`]. Text is continued as it is, with no chat template.
    ///
    /// A prompt that is longer than the context is an error, and is never cut. What it shares with
    /// the start of an earlier prompt and reply is not computed again.
    pub fn generate<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &Options) -> Result<Reply> {
        self.stream(prompt, options)?.finish()
    }

    /// Gives the assistant's next turn in a conversation.
    ///
    /// Send the whole conversation each time: earlier turns come from the cache.
    #[cfg(feature = "templates")]
    pub fn chat(&self, messages: &[crate::Message], options: &Options) -> Result<Reply> {
        self.generate(messages, options)
    }

    /// As [`Model::generate`], but gives the text as it comes.
    pub fn stream<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &Options) -> Result<Stream> {
        self.inner.start(prompt.into().for_engine(), &options.0).map(Stream::new)
    }

    /// Replies to many prompts, which is faster than one after another. The results are in the order
    /// of the prompts, and one that fails does not harm the others.
    pub fn batch<'a>(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt<'a>>>,
        options: &Options,
    ) -> Vec<Result<Reply>> {
        let prompts: Vec<Prompt<'a>> = prompts.into_iter().map(Into::into).collect();
        let replies = self.inner.batch(prompts.iter().map(Prompt::for_engine), &options.0);
        replies.into_iter().map(|reply| reply.map(Reply)).collect()
    }

    /// For each of `tokens`, the logits of the token that follows it.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        let mut rows = Vec::with_capacity(tokens.len());
        self.inner.logits(tokens, 0, usize::MAX, |logits| {
            rows.extend(logits.chunks(self.inner.width()).map(<[f32]>::to_vec));
            Ok(())
        })?;
        Ok(rows)
    }

    /// The logits after each token of one or many sequences, as F32 on the model's device.
    ///
    /// The shape is `[sequences, longest, vocabulary]`, with zeros after the end of a shorter sequence. The
    /// first call takes memory for a cache and a step of its own, and keeps it for later ones.
    pub fn forward(&self, sequences: &[impl AsRef<[u32]>]) -> Result<Tensor> {
        forward(self.inner.forward(), &self.device, sequences)
    }

    /// The ids that the model is given for a prompt, special tokens included.
    pub fn tokenize<'a>(&self, prompt: impl Into<Prompt<'a>>) -> Result<Vec<u32>> {
        self.inner.encode(prompt.into().for_engine(), None)
    }

    /// The text of `tokens`.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.inner.tokenizer()?.decode(tokens))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("device", &self.device.id())
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
