//! An [`Embedding`] as a GGUF file should hold it: what llama.cpp's converter writes, and [what that drops](kept).

use serde_json::{Value as Json, json};
use surefoot_core::{Format, Problem, Result, setting};
use surefoot_files::Location;
use surefoot_files::folder::CONFIG;
use surefoot_files::gguf::{Metadata, Value};
use surefoot_files::message::unsupported;
use surefoot_files::safetensors::SINGLE_FILE;
use surefoot_text::tokenizer::gguf_input_metadata;
use surefoot_text::{EncodeOptions, Tokenizer};

use super::conventions::Pooling;
use super::encoder::{DISTANCES, Encoder, POSITIONS, SEGMENTS};
use super::files::Files;
use super::from_gguf::DENSE;
use super::modules::{MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS};
use super::spec::Nonlinearity;
use super::stages::{SCORE, Stage};
use super::task::{RANK, architecture};
use super::tensors::Affine;
use super::{Body, Embedding, Lexicon, Task, kept, verdict};
use crate::export::{carry_keys, inexact};
use crate::gguf_keys::CAUSAL;
use crate::gguf_keys::write::Stated;
use crate::{Export, ExportedTensor};

/// The most bytes in one array of [`kept`] weights, and in all of them: readers limit both.
const PIECE_BYTES: usize = 1 << 22;
const MOST_KEPT_BYTES: u64 = 40 << 20;

/// Texts on which a written tokenizer must agree with its source.
const SAMPLES: [&str; 2] = ["The  Café's 12 naïve cats,\nand ﬁve more!", "Привет 你好 unbelievably"];

impl Embedding {
    /// All of its GGUF file but the formats. Reads no more than a few rows of any matrix.
    pub fn export(&self) -> Result<Export> {
        let (mut export, rows) = match &self.body {
            Body::Encoder(encoder) => (self.body_of(encoder)?, encoder.spec.stack.vocabulary),
            Body::Decoder(checkpoint) => (checkpoint.export()?, checkpoint.spec().vocabulary),
        };
        export.tensors.retain(|tensor| tensor.name != "output.weight");
        export.warnings.splice(..0, self.warnings.iter().cloned());
        self.add_tokenizer(&mut export.metadata, rows)?;
        let standard = self.add_head(&mut export)?;
        self.keep_settings(&mut export.metadata);
        let has_standard_dense = standard > 0 && self.task == Task::Embed;
        self.keep_modules(&mut export.metadata, has_standard_dense)?;
        export.warnings.extend(self.beyond_llama_cpp(standard, &export.metadata).map(inexact));
        Ok(export)
    }

    fn body_of(&self, encoder: &Encoder) -> Result<Export> {
        let (family, spec) = (encoder.family, &encoder.spec);
        let mut stated = Stated::new(&self.name, family.architecture);
        (family.to_gguf)(spec, &mut stated)?;
        stated.set(CAUSAL, false);
        let mut export = stated.into_export(encoder.outline());
        if let Lexicon::Gguf(source) = &self.lexicon {
            carry_keys(source, &mut export.metadata)?;
        }
        for module in encoder.outer.iter().chain(encoder.layers.iter().flatten()) {
            let first = if module.name == POSITIONS { spec.first_position } else { 0 };
            let is_table = [SEGMENTS, DISTANCES].contains(&module.name.as_str());
            export.tensors.extend(tensors_of(&module.name, module, first, is_table));
        }
        if spec.has_distance_bias {
            export.warnings.push(Problem::new(
                "llama.cpp will not open this file",
                format!("it has no architecture for {}", family.name),
                "Surefoot does, and runs the file as it runs the original.",
            ));
        }
        Ok(export)
    }

    fn add_tokenizer(&self, metadata: &mut Metadata, rows: usize) -> Result<()> {
        let Lexicon::Files(files @ Files::Disk(location)) = &self.lexicon else { return Ok(()) };
        for (key, value) in gguf_input_metadata(&Location::Folder(location.folder().to_owned()), rows)? {
            metadata.insert(key, value);
        }
        let mut segments = 1;
        if let Body::Encoder(encoder) = &self.body {
            segments = encoder.spec.segments.max(1) as u32;
            metadata.insert("tokenizer.ggml.token_type_count", segments);
            metadata.retain(|key| !key.starts_with("general.sampling."));
        }
        let ids = |tokenizer: Tokenizer| -> Result<Vec<_>> {
            let pair =
                (self.task == Task::Rerank && self.conventions.template.is_none()).then_some(SAMPLES[1]);
            let encoded = |text| tokenizer.encode_input(text, pair, EncodeOptions::default());
            let typed = |text| encoded(text).map(|it| (it.ids, (segments > 1).then_some(it.type_ids)));
            SAMPLES.into_iter().map(typed).collect()
        };
        if ids(files.tokenizer()?)? == ids(Tokenizer::from_gguf(metadata)?)? {
            return Ok(());
        }
        let fix = format!("Run the safetensors with {} instead.", setting("quant"));
        Err(unsupported(
            &self.name,
            "GGUF's keys cannot describe its tokenizer, and would give other ids",
            fix,
        ))
    }

    /// Adds the pooling, and the stages that llama.cpp has tensors for. Gives their number.
    fn add_head(&self, export: &mut Export) -> Result<usize> {
        let Export { metadata, tensors, .. } = export;
        let start = architecture(metadata)?.to_owned();
        let mut set = |key: &str, value: Value| _ = metadata.insert(format!("{start}.{key}"), value);
        let code = match self.pooling {
            _ if self.task == Task::Rerank => RANK,
            Pooling::Max => 0,
            Pooling::Mean => 1,
            Pooling::First => 2,
            Pooling::Last => 3,
        };
        set("pooling_type", code.into());
        match (&self.body, &self.stages[..]) {
            (_, &[Stage::Verdict(ref module, yes, no)]) => {
                // A softmax over a score and 0 is the score's sigmoid.
                let (view, mut values) = (&module.weight, vec![0.0_f32; 2 * module.weight.cols]);
                for (row, values) in [yes].into_iter().chain(no).zip(values.chunks_mut(view.cols)) {
                    view.read_into(row..row + 1, Format::F32, bytemuck::cast_slice_mut(values))?;
                }
                tensors.push(ExportedTensor::computed(format!("{SCORE}.weight"), vec![2, view.cols], values));
                set("classifier.output_labels", Value::array(["yes", "no"]));
                let is_usual = |it: &&String| {
                    it.contains(verdict::INSTRUCTION) && it.replace('\\', "").contains(verdict::QUESTION)
                };
                if self.conventions.template.as_ref().filter(is_usual).is_some() {
                    metadata.insert(verdict::FORM_KEY, verdict::qwen3_form().as_str());
                    metadata.insert("tokenizer.chat_templates", Value::array(["rerank"]));
                }
                Ok(1)
            }
            (_, stages @ [.., Stage::Dense(last, _)]) if last.name == SCORE => {
                for stage in stages {
                    if let Stage::Dense(module, _) | Stage::Norm(module, _) = stage {
                        tensors.extend(tensors_of(&module.name, module, 0, true));
                    }
                }
                set("classifier.output_labels", Value::array(["LABEL_0"]));
                Ok(stages.len())
            }
            (Body::Encoder(encoder), [Stage::Dense(up, None), Stage::Dense(down, None), rest @ ..])
                if encoder.family.has_dense
                    && matches!(rest, [] | [Stage::Normalize])
                    && (up.bias.is_none() && down.bias.is_none() && down.weight.rows == up.weight.cols) =>
            {
                for (name, module) in DENSE[0].into_iter().zip([up, down]) {
                    tensors.extend(tensors_of(name, module, 0, false));
                    set(&format!("{name}_feat_in"), (module.weight.cols as u32).into());
                    set(&format!("{name}_feat_out"), (module.weight.rows as u32).into());
                }
                Ok(2)
            }
            _ => Ok(0),
        }
    }

    /// Keeps what the model's author says of its input and its output, as sentence-transformers would save it.
    fn keep_settings(&self, metadata: &mut Metadata) {
        if self.modules.is_none() {
            // Its source was GGUF that has no settings, and so the same ones are assumed again.
            return;
        }
        let conventions = &self.conventions;
        let default = conventions.prompts.iter().find(|(_, text)| **text == conventions.default_prompt);
        let model = json!({
            "prompts": conventions.prompts,
            "default_prompt_name": default.map(|(name, _)| name).filter(|_| !conventions.default_prompt.is_empty()),
            "truncate_dim": conventions.dimensions,
            "activation_fn": if conventions.sigmoid { "torch.nn.Sigmoid" } else { "torch.nn.Identity" },
        });
        let transformer =
            json!({"max_seq_length": conventions.max_tokens, "do_lower_case": conventions.lower_case});
        for (file, settings) in [(MODEL_SETTINGS, model), (TRANSFORMER_SETTINGS[0], transformer)] {
            metadata.insert(format!("{}{file}", kept::START), settings.to_string().as_str());
        }
        conventions
            .template
            .iter()
            .for_each(|template| _ = metadata.insert(kept::TEMPLATE, template.as_str()));
    }

    /// Keeps modules.json and its modules' files, but for those that have become tensors. Those of a GGUF source have
    /// been carried over with its other keys.
    fn keep_modules(&self, metadata: &mut Metadata, has_standard_dense: bool) -> Result<()> {
        let Some(files @ Files::Disk(_)) = &self.modules else { return Ok(()) };
        let Some(mut listed) = files.contents().json::<Vec<Json>>(MODULES)? else { return Ok(()) };
        let is = |module: &Json, class: &str| module["type"].as_str().is_some_and(|it| it.ends_with(class));
        listed.retain(|module| !(is(module, ".LogitScore") || has_standard_dense && is(module, ".Dense")));
        let mut room = MOST_KEPT_BYTES;
        for module in listed.iter().skip(1) {
            let [config, weights] = [CONFIG, SINGLE_FILE]
                .map(|name| format!("{}/{name}", module["path"].as_str().unwrap_or_default()));
            if let Some(text) = files.text(&config)? {
                metadata.insert(format!("{}{config}", kept::START), text.as_str());
            }
            if is(module, ".Dense") || is(module, ".LayerNorm") {
                let bytes = files.contents().bytes(&weights, room)?;
                room -= bytes.len() as u64;
                for (number, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
                    metadata.insert(
                        format!("{}{weights}#{number}", kept::START),
                        Value::array(piece.iter().copied()),
                    );
                }
            }
        }
        metadata.insert(format!("{}{MODULES}", kept::START), Json::from(listed).to_string().as_str());
        Ok(())
    }

    /// What llama.cpp will do otherwise, given that it has tensors for the first `standard` stages.
    fn beyond_llama_cpp(&self, standard: usize, metadata: &Metadata) -> Option<&'static str> {
        let is_relu = |stage: &Stage| matches!(stage, Stage::Dense(_, Some(Nonlinearity::Relu)));
        if self.stages[standard..].iter().any(|stage| !matches!(stage, Stage::Normalize)) {
            Some("it has no place for the modules that follow this model's pooling")
        } else if self.stages.iter().any(is_relu) {
            Some("it takes tanh for the ReLU in this model's head")
        } else if self.pooling == Pooling::Max {
            Some("it cannot pool by the maximum")
        } else if self.conventions.template.is_some() && metadata.get(verdict::FORM_KEY).is_none() {
            Some("it does not put texts through this model's template")
        } else {
            None
        }
    }
}

/// A module's weight from its row `first` on, and its bias, under this name.
fn tensors_of(name: &str, module: &Affine, first: usize, is_table: bool) -> Vec<ExportedTensor> {
    let weight = ExportedTensor::stored(format!("{name}.weight"), &module.weight, first, is_table);
    let bias = module.bias.iter().map(|bias| ExportedTensor::stored(format!("{name}.bias"), bias, 0, true));
    [weight].into_iter().chain(bias).collect()
}
