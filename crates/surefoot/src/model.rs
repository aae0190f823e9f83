//! A loaded model.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use surefoot_tensor::forward;

use crate::builder::ModelBuilder;
use crate::{
    Device, ExpertCacheCounts, Logprob, Options, PassedOver, Problem, Prompt, Refusal, Reply, Result, Share,
    Stream, Task, Tensor,
};

/// A language model on a device, or split across several.
///
/// Any number of threads may use it at once, and their replies are computed together. Clones share
/// the model. Its memory is freed when the last clone and the last [`Stream`] are dropped.
#[derive(Clone)]
pub struct Model {
    pub(crate) inner: Arc<surefoot_engine::Model>,
    device: Device,
}

impl ModelBuilder<Model> {
    /// Opens the device, finds the model, checks that it fits, and only then downloads it and moves it there.
    pub fn load(self) -> Result<Model> {
        let options = self.options_for(Task::Generate)?;
        surefoot_engine::load(surefoot_engine::unicode(&options.name)?, &options).map(Model::new)
    }
}

impl Model {
    pub(crate) fn new(inner: Arc<surefoot_engine::Model>) -> Self {
        Self { device: Device::of(&inner.placement.opened), inner }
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

    /// The device that computes it. Of a model that is split, the one that has its head and draws its tokens.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What each of its devices holds, starting with [`device`](Self::device).
    pub fn placement(&self) -> &[Share] {
        &self.inner.placement.shares
    }

    /// How often a chosen expert was on the card since the model was loaded. `None` unless its experts lie in the
    /// host's memory, with a cache of them on a card.
    pub fn expert_cache(&self) -> Option<ExpertCacheCounts> {
        self.inner.placement.expert_cache()
    }

    /// The devices that would have been preferred, each with the reason that it is not used.
    pub fn passed_over(&self) -> &[PassedOver] {
        self.inner.placement.opened.passed_over()
    }

    /// All that loading warned of, the devices that were passed over included.
    pub fn warnings(&self) -> &[Problem] {
        &self.inner.placement.warnings
    }

    /// The most tokens of a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.inner.context()
    }

    /// The bytes that its weights take on its devices.
    pub fn weight_bytes(&self) -> u64 {
        self.inner.placement.footprint.weights
    }

    /// The bytes that its cache takes on its devices, with any recurrent state.
    pub fn cache_bytes(&self) -> u64 {
        self.inner.placement.footprint.cache
    }

    /// Its sizes in words.
    #[doc(hidden)]
    pub fn sizes(&self) -> String {
        self.inner.placement.sizes()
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

    /// Whether it thinks and has tools of its own, with the adapter of `options`. An error if it cannot chat.
    #[cfg(feature = "templates")]
    pub fn chat_abilities(&self, options: &Options) -> Result<crate::ChatAbilities> {
        self.inner.chat_abilities(options)
    }

    /// Whether a conversation with it may have [images](crate::Image).
    #[cfg(all(feature = "images", not(target_family = "wasm")))]
    pub fn sees_images(&self) -> bool {
        self.inner.sees_images()
    }

    /// As [`Model::generate`], but gives the text as it comes.
    pub fn stream<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &Options) -> Result<Stream> {
        Ok(self.streams([prompt], 1, options)?.remove(0))
    }

    /// Starts `n` replies to each prompt, in that order. All are computed together, whichever of them is read.
    ///
    /// Those to one prompt have seeds that count up from the one in `options`.
    pub fn streams<'a>(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt<'a>>>,
        n: usize,
        options: &Options,
    ) -> Result<Vec<Stream>> {
        Ok(self.try_streams(prompts, n, options)?)
    }

    /// As [`Model::streams`], with the field that is at fault.
    #[doc(hidden)]
    pub fn try_streams<'a>(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt<'a>>>,
        n: usize,
        options: &Options,
    ) -> Result<Vec<Stream>, Refusal> {
        self.inner.streams(prompts.into_iter().map(Into::into), n, options)
    }

    /// Computes one more step of all the streams that are running, for a caller that [polls](Stream::poll_event) them.
    pub fn advance(&self) {
        self.inner.engine.advance(&[]);
    }

    /// Replies to many prompts, which is faster than one after another. The results are in the order
    /// of the prompts, and one that fails does not harm the others.
    pub fn batch<'a>(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt<'a>>>,
        options: &Options,
    ) -> Vec<Result<Reply>> {
        self.inner.batch(prompts.into_iter().map(Into::into), options)
    }

    /// How likely the model finds each of `tokens` after those before it. The first has NaN.
    ///
    /// Of `options`, only [`logprobs`](Options::logprobs), the adapter and the cancel flag apply.
    pub fn logprobs(&self, tokens: &[u32], options: &Options) -> Result<Vec<Logprob>> {
        self.inner.score(tokens, options)
    }

    /// For each of `tokens`, the logits of the token that follows it.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        let mut rows = Vec::with_capacity(tokens.len());
        self.stream_logits(tokens, usize::MAX, |logits| {
            rows.extend(logits.chunks(self.logits_width()).map(<[f32]>::to_vec));
            Ok(())
        })?;
        Ok(rows)
    }

    /// As [`Model::logits`], but gives `each` some rows at a time, end to end, and feeds at most `step` tokens at once.
    pub fn stream_logits(
        &self,
        tokens: &[u32],
        step: usize,
        each: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.inner.engine.score(tokens, 0, step, each)
    }

    /// The logits in a row.
    pub fn logits_width(&self) -> usize {
        self.inner.placement.width
    }

    /// The logits after each token of one or many sequences, as F32 on the model's device.
    ///
    /// The shape is `[sequences, longest, vocabulary]`, with zeros after the end of a shorter sequence. The
    /// first call takes memory for a cache and a step of its own, and keeps it for later ones.
    pub fn forward(&self, sequences: &[impl AsRef<[u32]>]) -> Result<Tensor> {
        forward(&self.inner.forward, &self.device, sequences)
    }

    /// The ids that the model is given for a prompt, special tokens included.
    pub fn tokenize<'a>(&self, prompt: impl Into<Prompt<'a>>) -> Result<Vec<u32>> {
        self.tokenize_with(prompt, &Options::new())
    }

    /// The same, with the tools, the thinking and the adapter of `options`.
    pub fn tokenize_with<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &Options) -> Result<Vec<u32>> {
        self.inner.tokenize(prompt.into(), options, usize::MAX)
    }

    /// The same, but a prompt that is far longer than the context is refused before it is tokenized.
    #[doc(hidden)]
    pub fn tokenize_to_fit<'a>(&self, prompt: impl Into<Prompt<'a>>, options: &Options) -> Result<Vec<u32>> {
        self.inner.tokenize(prompt.into(), options, self.context())
    }

    /// The text of `tokens`.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        self.detokenize_with(tokens, &Options::new())
    }

    /// The same, by the tokenizer of the adapter in `options`.
    pub fn detokenize_with(&self, tokens: &[u32], options: &Options) -> Result<String> {
        self.inner.detokenize(tokens, options)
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
