//! Writes conversations through chat templates, for the tests that compare them with transformers.
//!
//! Each line of input is a [`Case`], and each line of output has its `text` or its `error`, and what was found out
//! about the template. The tokenizer is a small one from the test data, so no model is needed.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use surefoot_files::Location;
use surefoot_text::chat::{ChatFormat, Message};
use surefoot_text::{ChatOptions, ChatTemplate, Tokenizer};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    template: PathBuf,
    messages: Vec<Value>,
    tools: Option<Vec<Value>>,
    variables: Map<String, Value>,
    /// The template gets the rest as it is, and not as a chat would give it.
    raw: bool,
    without_generation_prompt: bool,
    continues: bool,
    think: Option<bool>,
    effort: Option<String>,
}

fn write(format: &ChatFormat, tokenizer: &Tokenizer, case: Case) -> Result<String, Box<dyn Error>> {
    let Case { messages, tools, mut variables, continues, think, effort, .. } = case;
    let generation_prompt = !case.without_generation_prompt;
    if case.raw {
        let options =
            ChatOptions { generation_prompt, tools, variables, now: Some(0), ..ChatOptions::default() };
        return Ok(format.template().render(&messages, &options)?);
    }
    format.thinking_controls().set(think, effort.as_deref(), &mut variables);
    let options =
        ChatOptions { generation_prompt, continues, variables, now: Some(0), ..format.offering(tools) };
    let messages = messages.into_iter().map(|it| Message::from_json(it).map_err(|fault| fault.why));
    let (prompt, _) =
        format.prompt_with_partings(messages.collect::<Result<_, _>>()?, &options, usize::MAX)?;
    let spelling = |id| match tokenizer.name(id).filter(|_| tokenizer.is_special(id)) {
        Some(name) => name.into_bytes(),
        None => tokenizer.bytes(id),
    };
    Ok(String::from_utf8(prompt.tokens.into_iter().flat_map(spelling).collect())?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let tokenizers = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/tokenizers");
    let tokenizer =
        Tokenizer::from_json_bytes(&std::fs::read(tokenizers.join("qwen2/tokenizer.json"))?, None)?;
    // Both have `<s>` and `</s>` for their ends.
    let ends = Location::Gguf(tokenizers.join("llama/vocabulary.gguf"));
    let mut latest = None;
    for line in std::io::stdin().lines() {
        let case: Case = serde_json::from_str(&line?)?;
        latest.take_if(|(path, _)| *path != case.template);
        let load = || ChatFormat::new(ChatTemplate::from_file(&case.template, &ends)?, tokenizer.clone());
        let format = match &latest.get_or_insert_with(|| (case.template.clone(), load())).1 {
            Ok(format) => format,
            Err(error) => {
                println!("{}", json!({ "error": error.to_string() }));
                continue;
            }
        };
        let started = Instant::now();
        let mut result = match write(format, &tokenizer, case) {
            Ok(text) => json!({ "text": text }),
            Err(error) => json!({ "error": error.to_string() }),
        };
        result["seconds"] = started.elapsed().as_secs_f64().into();
        result["has_tools"] = format.call_style().is_some().into();
        println!("{result}");
    }
    Ok(())
}
