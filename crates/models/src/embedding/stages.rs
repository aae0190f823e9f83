//! The steps after pooling.

use surefoot_core::{Expression, Format, Result, Value};
use surefoot_files::message::unsupported;

use super::draft::Draft;
use super::spec::{EncoderSpec, NATIVE, Nonlinearity};
use super::tensors::{Affine, Tensors};
use crate::spec::Norm;
use crate::view::Edit;

/// GGUF's name for the module that gives a cross-encoder's score.
pub(super) const SCORE: &str = "cls.output";

#[derive(Clone, Debug)]
pub(super) enum Stage {
    Dense(Box<Affine>, Option<Nonlinearity>),
    Norm(Box<Affine>, Norm),
    Normalize,
    /// One of a module's outputs, less another: a language model's logits for "yes" and for "no".
    Verdict(Box<Affine>, usize, Option<usize>),
}

impl Stage {
    pub fn forward(&self, draft: &mut Draft, x: Value) -> Result<Value> {
        match self {
            Self::Dense(module, function) => {
                let x = draft.linear(x, module, 0..module.weight.rows, module.weight.held_format())?;
                match function {
                    Some(Nonlinearity::Activation(activation)) => Ok(draft.graph.activation(x, *activation)),
                    Some(Nonlinearity::Relu) if NATIVE => draft.graph.map(Expression::Value(x).max(0.0)),
                    _ => Ok(x),
                }
            }
            Self::Norm(module, norm) => draft.norm(x, module, *norm),
            Self::Normalize => draft.normalize(x),
            &Self::Verdict(ref module, yes, no) => {
                let score = draft.linear(x, module, yes..yes + 1, Format::F32)?;
                let Some(no) = no.filter(|_| NATIVE) else { return Ok(score) };
                let negated =
                    Affine { weight: module.weight.clone().edited(Edit::Scale(-1.0)), ..*module.clone() };
                let against = draft.linear(x, &negated, no..no + 1, Format::F32)?;
                draft.graph.add(score, against)
            }
        }
    }
}

/// The head of an encoder that scores a pair of texts.
pub(super) fn classifier(file: &str, tensors: &mut Tensors, spec: &EncoderSpec) -> Result<Vec<Stage>> {
    let (head, hidden) = (spec.classifier, spec.stack.hidden);
    if let Some(&[labels, _]) = tensors.shape(None, SCORE) {
        check_labels(file, labels)?;
    }
    let dense = tensors.module(None, "cls", &[hidden, hidden], head.bias)?;
    let mut stages = vec![Stage::Dense(dense.into(), Some(head.function))];
    if NATIVE && head.has_norm {
        let norm = tensors.module(None, "cls.norm", &[hidden], spec.norm_bias)?;
        stages.push(Stage::Norm(norm.into(), spec.stack.output_norm));
    }
    stages.push(Stage::Dense(tensors.module(None, SCORE, &[1, hidden], true)?.into(), None));
    Ok(stages)
}

pub(super) fn check_labels(file: &str, labels: usize) -> Result<()> {
    if labels < 2 {
        return Ok(());
    }
    let why = format!("it is a classifier with {labels} labels, and ranking needs one score");
    Err(unsupported(file, why, "Use a cross-encoder that was trained to rank."))
}
