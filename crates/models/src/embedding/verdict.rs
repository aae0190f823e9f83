//! Decoders that rank by answering "yes" or "no", as Qwen3-Reranker does.

use std::path::Path;

use serde_json::Value;
use surefoot_core::Result;
use surefoot_files::StoredTensor;
use surefoot_files::message::unsupported;
use surefoot_text::Tokenizer;

use super::stages::{SCORE, Stage, check_labels};
use super::tensors::Affine;
use crate::Checkpoint;
use crate::parameter::{Parameter, Part};
use crate::view::{MISMATCH, View};

/// The `model_type`, and GGUF's architecture, of the rerankers whose prompt is known.
pub(super) const QWEN3: &str = "qwen3";

/// Where llama.cpp looks for a prompt with `{query}` and `{document}` in it.
pub(super) const FORM_KEY: &str = "tokenizer.chat_template.rerank";

/// The words that Qwen3-Reranker was trained with.
pub(super) const QUESTION: &str = "Judge whether the Document meets the requirements based on the Query and the \
    Instruct provided. Note that the answer can only be \"yes\" or \"no\".";
pub(super) const INSTRUCTION: &str =
    "Given a web search query, retrieve relevant passages that answer the query";

/// Its whole prompt, as llama.cpp keeps it.
pub(super) fn qwen3_form() -> String {
    format!(
        "<|im_start|>system\n{QUESTION}<|im_end|>\n<|im_start|>user\n<Instruct>: {INSTRUCTION}\n<Query>: {{query}}\n\
         <Document>: {{document}}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
}

/// Such a form as a chat template, in which a system message takes the place of the usual instruction.
pub(super) fn template_of(form: &str) -> String {
    let literal = |text: &str| Value::from(text).to_string();
    let instruction = format!("messages[0].content if messages | length > 2 else {}", literal(INSTRUCTION));
    let places = [
        ("{query}", "messages[-2].content"),
        ("{document}", "messages[-1].content"),
        (INSTRUCTION, &instruction),
    ];
    let (mut template, mut rest) = (String::new(), form);
    while let Some((at, name, value)) =
        places.iter().filter_map(|&(name, value)| Some((rest.find(name)?, name, value))).min()
    {
        template += &format!("{{{{ {} }}}}{{{{ {value} }}}}", literal(&rest[..at]));
        rest = &rest[at + name.len()..];
    }
    template + &format!("{{{{ {} }}}}", literal(rest))
}

/// Whether a template is one for conversations, which leaves out the roles `query` and `document`.
pub(super) fn is_for_chats(template: &str) -> bool {
    let knows = |role| ['"', '\''].iter().any(|quote| template.contains(&format!("{quote}{role}{quote}")));
    knows("user") && !knows("document")
}

/// Nothing but its name sets the original Qwen3-Reranker apart from a model that generates. In the Hub's cache that
/// name is some folders up.
pub(super) fn is_named_as_reranker(path: &Path) -> bool {
    let names = |part: &std::ffi::OsStr| part.to_string_lossy().to_lowercase().replace('_', "-");
    let is_model = |(up, name): (usize, String)| {
        name.contains("qwen3-reranker") && (up == 0 || name.starts_with("models--"))
    };
    path.iter().rev().map(names).enumerate().any(is_model)
}

/// The ids of "yes" and "no".
pub(super) fn answers(file: &str, tokenizer: &Tokenizer) -> Result<(usize, Option<usize>)> {
    let id = |word| {
        let why = format!("its tokenizer has no token {word:?}, by whose logit it would rank");
        tokenizer.id(word).ok_or_else(|| unsupported(file, why, "Use a model that was trained to rank."))
    };
    Ok((id("yes")? as usize, Some(id("no")? as usize)))
}

/// The score is the logit of one token, less that of any other.
pub(super) fn of_logits(checkpoint: &Checkpoint, (yes, no): (usize, Option<usize>)) -> Result<Stage> {
    let (spec, file) = (checkpoint.spec(), checkpoint.name());
    if spec.logit_cap.is_some() || spec.logit_scale != 1.0 {
        let why = "it ranks by logits that are scaled or capped, which is not supported";
        return Err(unsupported(file, why, "Use a model such as Qwen3-Reranker."));
    }
    if yes.max(no.unwrap_or(0)) >= spec.vocabulary {
        let why = format!("it ranks by a token that is not among its {}", spec.vocabulary);
        return Err(unsupported(file, why, MISMATCH));
    }
    let weight = checkpoint.view(Parameter::of(Part::Output))?;
    Ok(Stage::Verdict(Affine { name: SCORE.into(), weight, bias: None }.into(), yes, no))
}

/// The score comes from a classifier's one row, or if `has_answers`, from the rows for "yes" and "no".
pub(super) fn of_head(checkpoint: &Checkpoint, head: &StoredTensor, has_answers: bool) -> Result<Stage> {
    let rows = if let &[rows, _] = head.shape() { rows.max(1) } else { 1 };
    let no = (has_answers && rows == 2).then_some(1);
    check_labels(checkpoint.name(), if no.is_some() { 1 } else { rows })?;
    let weight = View::new(head, &[rows, checkpoint.spec().hidden])?;
    Ok(Stage::Verdict(Affine { name: SCORE.into(), weight, bias: None }.into(), 0, no))
}
