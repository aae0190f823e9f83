//! Models that give one row for a text: a vector, or a cross-encoder's score.
//!
//! Each is a body (the encoder or the decoder), a way to pool its rows, and some stages after that.

mod conventions;
pub(crate) mod distances;
mod draft;
mod encoder;
mod files;
mod from_folder;
mod from_gguf;
mod kept;
pub(crate) mod modules;
pub(crate) mod spec;
mod stages;
mod task;
mod template;
mod tensors;
#[cfg(not(target_family = "wasm"))]
mod to_gguf;
mod verdict;

use surefoot_core::{Error, ErrorKind, Graph, Problem, Result};
use surefoot_files::Location;
use surefoot_files::gguf::Metadata;
use surefoot_files::message::{quoted, unsupported};
use surefoot_files::tensor::Extent;
use surefoot_text::Tokenizer;

pub use self::conventions::{Conventions, Pooling};
use self::draft::Draft;
use self::encoder::Encoder;
pub use self::files::Files;
use self::stages::{Stage, check_labels};
pub use self::task::Task;
use crate::adapter::Saved;
use crate::families::ENCODERS;
use crate::{Checkpoint, Family, Recipe, Weights};

enum Body {
    Encoder(Box<Encoder>),
    Decoder(Box<Checkpoint>),
}

impl Body {
    fn context(&self) -> usize {
        match self {
            Self::Encoder(encoder) => encoder.spec.stack.context,
            Self::Decoder(checkpoint) => checkpoint.spec().default_context(),
        }
    }

    /// What a head of its own scores.
    fn scored_row(&self) -> Pooling {
        if let Self::Encoder(encoder) = self { encoder.spec.classifier.pooling } else { Pooling::Last }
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
    /// sentence-transformers' files, if there is a place to read them again.
    #[cfg_attr(target_family = "wasm", allow(dead_code, reason = "only writing a model needs them"))]
    modules: Option<Files>,
    lexicon: Lexicon,
    warnings: Vec<Problem>,
}

impl Embedding {
    /// Reads the settings and the headers, and checks that the files are whole. They hold an adapter alone
    /// if its [base model](crate::base_model) is given.
    pub fn open_on(files: Files, base: Option<Location>) -> Result<Self> {
        Self::read(files, base, None, None, Extent::Whole)
    }

    /// Reads the headers alone, so the files may end after them. For listing and sizing models.
    pub fn open_headers(location: &Location, base: Option<Location>) -> Result<Self> {
        Self::read(Files::Disk(location.clone()), base, None, None, Extent::Header)
    }

    /// Either of those for a model that must do `task`. A Qwen3 model that is asked to rank does so.
    pub fn open_for(task: Task, files: Files, base: Option<Location>, extent: Extent) -> Result<Self> {
        Self::read(files, base, None, Some(task), extent)
            .and_then(|model| model.require(task).map(|()| model))
    }

    /// `adapter` is merged in place of the model's own.
    pub(crate) fn read(
        mut files: Files,
        base: Option<Location>,
        adapter: Option<Saved>,
        wanted: Option<Task>,
        extent: Extent,
    ) -> Result<Self> {
        let model = match files.gguf(extent)? {
            Some(_) if spec::NATIVE && adapter.is_some() => {
                let why =
                    "an adapter can be merged into a model that embeds or ranks only from its safetensors";
                return Err(unsupported(&files.name(), why, "Name the model's folder or its repository."));
            }
            Some(gguf) => from_gguf::read(gguf, wanted)?,
            None => from_folder::read(files, base.map(Files::Disk), adapter, wanted, extent)?,
        };
        if matches!(model.body, Body::Decoder(_)) && model.pooling != Pooling::Last {
            let why = "it is a decoder that does not pool by its last token, which is not supported";
            return Err(unsupported(&model.name, why, supported()));
        }
        let graph = model.build(1, None)?.0;
        let scores = if model.task == Task::Rerank { graph.shape(graph.output()).width } else { 1 };
        check_labels(&model.name, scores).and(Ok(model))
    }

    /// [`Task::Embed`] or [`Task::Rerank`].
    pub fn task(&self) -> Task {
        self.task
    }

    /// Refuses a model that is made for the other task.
    fn require(&self, task: Task) -> Result<()> {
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
            Body::Encoder(encoder) => encoder.forward(&mut draft, context, quant, pooling.is_none())?,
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

/// The fix in a message that refuses some other kind of model.
pub(crate) fn supported() -> String {
    let names = Vec::from_iter(ENCODERS.iter().map(|family| family.name));
    format!("Use a {} model, or a decoder such as Qwen3-Embedding.", names.join(", "))
}

/// Refuses a type of model that is not an encoder, unless it is a decoder and such a one `is_able` to do the task.
fn check_decoder(file: &str, kind: &str, is_able: bool) -> Result<()> {
    let is_known =
        |family: &Family| [family.name, family.architecture].iter().any(|name| kind.starts_with(name));
    let why = match is_able {
        false => format!("it scores with a {} model, which is not supported", quoted(kind)),
        true if Family::all().any(is_known) => return Ok(()),
        true => format!("it is a {} model, which is not supported", quoted(kind)),
    };
    Err(unsupported(file, why, supported()))
}

/// What sentence-transformers does with a model that it did not train.
fn assume_pooling(name: &str, body: &Body, warnings: &mut Vec<Problem>) -> Pooling {
    let (pooling, how) = match body {
        Body::Encoder(_) => (Pooling::Mean, "the mean of its tokens"),
        Body::Decoder(_) => (Pooling::Last, "its last token"),
    };
    warnings.push(Problem::new(
        format!("a text's vector is {how}"),
        format!("{name} does not say how to pool, so it may not have been trained to embed"),
        "For good vectors use an embedding model, with its modules.json.",
    ));
    pooling
}

/// The warning for a decoder that is asked to rank, and does not say that it can.
fn untrained(name: &str) -> Problem {
    Problem::new(
        "a text's score is how much likelier the model finds \"yes\" than \"no\"",
        format!("{name} does not say that it ranks, so it may not have been trained to"),
        "That is right for Qwen3-Reranker, and for what is fine-tuned from it.",
    )
}
