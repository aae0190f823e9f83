//! Models that give one row for a text: a vector, or a cross-encoder's score.
//!
//! Each is a body (the encoder or the decoder), a way to pool its rows, and some stages after that.

mod conventions;
mod encoder;
mod files;
pub(crate) mod modules;
mod read;
mod spec;
mod task;
mod tensors;

use surefoot_core::{Error, ErrorKind, Graph, Problem, Result};
use surefoot_files::Location;
use surefoot_files::gguf::Metadata;
use surefoot_files::tensor::Extent;
use surefoot_text::Tokenizer;

pub use self::conventions::{Conventions, Pooling};
use self::encoder::{Encoder, Stage};
pub use self::files::Files;
pub use self::task::Task;
use self::tensors::Draft;
use crate::{Checkpoint, Recipe, Weights};

enum Body {
    Encoder(Box<Encoder>),
    Decoder(Box<Checkpoint>),
}

impl Body {
    fn context(&self) -> usize {
        match self {
            Self::Encoder(encoder) => encoder.spec.context(),
            Self::Decoder(checkpoint) => checkpoint.spec().default_context(),
        }
    }
}

/// Where the tokenizer is.
enum Lexicon {
    Files(Files),
    Gguf(Metadata),
}

/// A supported embedding model or cross-encoder, with every tensor that it needs.
pub struct Embedding {
    /// For messages.
    name: String,
    task: Task,
    body: Body,
    pooling: Pooling,
    stages: Vec<Stage>,
    conventions: Conventions,
    lexicon: Lexicon,
    warnings: Vec<Problem>,
}

impl Embedding {
    /// Reads the settings and the headers, and checks that the files are whole. They hold an adapter alone
    /// if its [base model](crate::base_model) is given.
    pub fn open_on(files: Files, base: Option<Location>) -> Result<Self> {
        read::read(files, base, Extent::Whole)
    }

    /// Reads the headers alone, so the files may end after them. For listing and sizing models.
    pub fn open_headers(location: &Location, base: Option<Location>) -> Result<Self> {
        read::read(Files::Disk(location.clone()), base, Extent::Header)
    }

    /// [`Task::Embed`] or [`Task::Rerank`].
    pub fn task(&self) -> Task {
        self.task
    }

    /// Refuses a model that is made for the other task.
    pub fn require(&self, task: Task) -> Result<()> {
        let (why, fix) = match self.task {
            _ if task == self.task => return Ok(()),
            Task::Rerank => ("it is a cross-encoder, which scores pairs of texts", "Rerank with it."),
            _ => (
                "it has no head that scores pairs of texts",
                "Use a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2.",
            ),
        };
        Err(Error::new(ErrorKind::Model, format!("cannot {} with {}", task.name(), self.name), why, fix))
    }

    /// Which row of a text a step must want: see [`Embedding::build`].
    pub fn pooling(&self) -> Pooling {
        self.pooling
    }

    /// What its author says of its input and its output.
    pub fn conventions(&self) -> &Conventions {
        &self.conventions
    }

    /// The most tokens that it has positions for, which may be more than it was trained on.
    pub fn context(&self) -> usize {
        self.body.context()
    }

    /// What is odd about the files, or had to be assumed.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// Reads its tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = match &self.lexicon {
            Lexicon::Files(files) => files.tokenizer()?,
            Lexicon::Gguf(metadata) => Tokenizer::from_gguf(metadata)?,
        };
        if self.conventions.lower_case { tokenizer.lower_cased() } else { Ok(tokenizer) }
    }

    /// The graph for texts of up to `context` tokens, and the reader of its weights. A step wants the
    /// last row of each text with [`Pooling::Last`], and otherwise the first row that is pooled.
    pub fn build(&self, context: usize, quant: Option<Recipe>) -> Result<(Graph, Weights)> {
        let pooling = match self.pooling {
            Pooling::Mean => Some(surefoot_core::Pooling::Mean),
            Pooling::Max => Some(surefoot_core::Pooling::Max),
            Pooling::First | Pooling::Last => None,
        };
        let mut draft = Draft::default();
        let mut x = match &self.body {
            Body::Encoder(encoder) => encoder.forward(&mut draft, quant, pooling.is_none())?,
            Body::Decoder(checkpoint) => {
                let hidden;
                (draft.graph, draft.contents, hidden) = checkpoint.build_body(context, quant)?;
                hidden
            }
        };
        if let Some(pooling) = pooling {
            x = draft.graph.pool(x, pooling)?;
        }
        for stage in &self.stages {
            x = stage.forward(&mut draft, x)?;
        }
        Ok((draft.graph.finish(x)?, Weights::new(draft.contents)))
    }
}
