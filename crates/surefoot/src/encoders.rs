//! Models that read a text as a whole: embedding models and cross-encoders.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use surefoot_engine::{EmbedOptions, Embeddings, Encoder, Ranked, Token, unicode};
use surefoot_files::Need;
use surefoot_models::{Files, Task};

use crate::builder::EncoderBuilder;
use crate::{Device, PassedOver, Problem, Prompt, Result, Share};

impl<M> EncoderBuilder<M> {
    fn load_for(mut self, task: Task) -> Result<Encoder> {
        let options = self.options_for(task)?;
        let opened = options.open_device()?;
        let sizing = self.encoder;
        if let Some(files) = self.files.take() {
            return Encoder::place(opened, Files::Memory(files), task, &options, sizing);
        }
        let (opened, location) = options.locate_placed(
            opened,
            unicode(&options.name)?,
            Need::Embedding,
            &|options, opened, headers| {
                Encoder::place_headers(opened, (headers, None), task, options, sizing)
            },
        )?;
        Encoder::place(opened, Files::Disk(location), task, &options, sizing)
    }
}

macro_rules! encoder {
    ($(#[$doc:meta])* $name:ident, $task:ident) => {
        $(#[$doc])*
        ///
        /// Any number of threads may use it at once, and their texts are computed together. Clones
        /// share the model, whose memory is freed when the last of them is dropped.
        #[derive(Clone)]
        pub struct $name {
            pub(crate) inner: Arc<Encoder>,
            device: Device,
        }

        impl EncoderBuilder<$name> {
            /// Opens the device, finds the model, checks that it fits, and only then downloads it and moves it there.
            pub fn load(self) -> Result<$name> {
                self.load_for(Task::$task).map($name::new)
            }
        }

        impl $name {
            pub(crate) fn new(inner: Encoder) -> Self {
                Self { device: Device::of(&inner.placement.opened), inner: Arc::new(inner) }
            }

            /// Loads a model with the default settings. See [`builder`](Self::builder).
            pub fn load(name: impl AsRef<Path>) -> Result<Self> {
                Self::builder(name).load()
            }

            /// Starts to load a Hugging Face id (`owner/name`, or `owner/name@REVISION` to pin it), a
            /// folder, a GGUF file, or `ollama:NAME:TAG`.
            pub fn builder(name: impl AsRef<Path>) -> EncoderBuilder<Self> {
                EncoderBuilder::new(name.as_ref())
            }

            /// Starts to load a model from the contents of its files, each with its path in the
            /// model's folder, such as `1_Pooling/config.json`. A GGUF file comes alone, under any name.
            pub fn from_files(
                files: impl IntoIterator<Item = (impl Into<String>, impl Into<Vec<u8>>)>,
            ) -> EncoderBuilder<Self> {
                // A listing of the folder may have Windows' separator, or start at ".".
                let plain = |path: String| path.replace('\\', "/").trim_start_matches("./").to_owned();
                let mut builder = Self::builder("");
                builder.files = Some(files.into_iter().map(|(path, bytes)| (plain(path.into()), bytes.into())).collect());
                builder
            }

            /// The device that computes all of it.
            pub fn device(&self) -> &Device {
                &self.device
            }

            /// What it takes on that device, which is the only entry.
            pub fn placement(&self) -> &[Share] {
                &self.inner.placement.shares
            }

            /// The devices that would have been preferred, each with the reason that it is not used.
            pub fn passed_over(&self) -> &[PassedOver] {
                self.inner.placement.opened.passed_over()
            }

            /// All that loading warned of, the devices that were passed over included.
            pub fn warnings(&self) -> &[Problem] {
                &self.inner.placement.warnings
            }

            /// The most tokens of one input, with its prompt and the special tokens.
            pub fn max_tokens(&self) -> usize {
                self.inner.max_tokens()
            }

            /// The bytes that its weights take on the device.
            pub fn weight_bytes(&self) -> u64 {
                self.inner.placement.footprint.weights
            }

            /// The name and the text of each of the model's prompts.
            pub fn prompts(&self) -> impl Iterator<Item = (&str, &str)> {
                self.inner.conventions.prompts.iter().map(|(name, text)| (name.as_str(), text.as_str()))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name))
                    .field("device", &self.device.id())
                    .field("max_tokens", &self.max_tokens())
                    .finish_non_exhaustive()
            }
        }
    };
}

encoder!(
    /// An embedding model on a device. It gives the vectors that sentence-transformers gives.
    ///
    /// ```no_run
    /// use surefoot::{EmbedOptions, Embedder};
    ///
    /// let model = Embedder::load("sentence-transformers/all-MiniLM-L6-v2")?;
    /// let vectors = model.embed(&["A cat sleeps.", "Un chat dort."], &EmbedOptions::new())?;
    /// assert_eq!(vectors[1].len(), model.dimensions());
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    Embedder,
    Embed
);

encoder!(
    /// A cross-encoder on a device. It scores how well texts answer a query.
    Reranker,
    Rerank
);

impl Embedder {
    /// Values in a vector, unless [`EmbedOptions::dimensions`] says otherwise.
    pub fn dimensions(&self) -> usize {
        self.inner.dimensions()
    }

    /// A vector for each text, in their order. Many texts in one call are faster than one at a time.
    pub fn embed(&self, texts: &[impl AsRef<str>], options: &EmbedOptions) -> Result<Embeddings> {
        let inputs: Vec<_> = texts.iter().map(|text| Prompt::Text(text.as_ref())).collect();
        self.inner.embed(&inputs, options)
    }

    /// The same for texts and token ids alike. Ids get no prompt and no special tokens, and are never truncated.
    pub fn embed_inputs(&self, inputs: &[Prompt<'_>], options: &EmbedOptions) -> Result<Embeddings> {
        self.inner.embed(inputs, options)
    }

    /// Every token of `text` with the prompt of `options` and the special tokens, however many there
    /// are. Use it to count tokens, or to find where to split a text.
    pub fn tokenize(&self, text: &str, options: &EmbedOptions) -> Result<Vec<Token>> {
        self.inner.tokenize(text, options)
    }
}

impl Reranker {
    /// Scores each text, and gives the best first. Texts with equal scores keep their order.
    pub fn rerank(
        &self,
        query: &str,
        texts: &[impl AsRef<str>],
        options: &EmbedOptions,
    ) -> Result<Vec<Ranked>> {
        self.inner.rerank(query, texts, options)
    }
}
