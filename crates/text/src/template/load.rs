//! Finds a model's chat template, and the special tokens that it is given as variables.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value as Json};
use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_files::contents::Contents;
use surefoot_files::gguf::{Gguf, Metadata};
use surefoot_files::message::on_command_line;
use surefoot_files::{Location, text_file};

use super::{ChatTemplate, compile, unusable};
use crate::template_source::{self, GGUF_KEY, Sources};
use crate::tokenizer::{from_json, gguf_ends, names};

impl ChatTemplate {
    /// The model's own template, if it has one. No other ever stands in for it.
    pub fn load(location: &Location) -> Result<Option<Self>> {
        let (sources, tokens) = stored(location)?;
        Self::choose(title_of(location.path()), sources, tokens)
    }

    /// The template that was saved with the adapter in a folder, or else that of its `base` model.
    ///
    /// Either is given the base's special tokens, with those that the adapter names in their place.
    pub fn load_over(adapter: &Path, base: &Location) -> Result<Option<Self>> {
        let config = names::config(Contents::Folder(adapter))?;
        let own = template_source::in_folder(adapter, &config)?;
        let (path, (sources, mut tokens)) = match own.0.is_empty() {
            true => (base.path(), stored(base)?),
            false => (adapter, (own, tokens(base)?)),
        };
        tokens.extend(config_tokens(&config));
        Self::choose(title_of(path), sources, tokens)
    }

    /// The error for chatting with a model for which [`Self::load`] finds nothing.
    pub fn missing(location: &Location) -> Error {
        Error::new(
            ErrorKind::Model,
            format!("cannot chat with {}", location.path().display()),
            "it has no Jinja chat template, and another model's would give worse answers unnoticed",
            format!(
                "Give one with {}{}.",
                setting("chat_template").to("FILE"),
                on_command_line(", or continue plain text with `surefoot run --raw`")
            ),
        )
    }

    /// The Jinja template in a file of its own or in a JSON one, with the special tokens of the model at `location`.
    pub fn from_file(path: &Path, location: &Location) -> Result<Self> {
        let title = format!("the chat template {}", path.display());
        let text = text_file::read(path, text_file::SETTINGS_LIMIT, ErrorKind::Input)?;
        match serde_json::from_str(&text) {
            Ok(config) => {
                let sources = template_source::in_config(&config).map_err(|why| unusable(&title, why))?;
                Self::choose(title.clone(), sources, tokens(location)?)?
                    .ok_or_else(|| unusable(&title, "it is JSON with no chat_template"))
            }
            Err(_) => Self::for_chat(title, &text, None, tokens(location)?),
        }
    }

    /// The contents of a template file, with no special tokens.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let title = "the chat template";
        let source = text_file::decode(bytes.to_vec()).map_err(|why| unusable(title, why))?;
        Self::new(title.to_owned(), &source, None, BTreeMap::new())
    }

    /// Refuses a text that is no chat template at all, such as the name of one.
    fn for_chat(
        title: String,
        default: &str,
        tool_use: Option<&str>,
        tokens: BTreeMap<String, String>,
    ) -> Result<Self> {
        const LONGEST_QUOTE: usize = 60;
        let template = Self::new(title, default, tool_use, tokens)?;
        let prepared = [Some(&template.default), template.tool_use.as_ref()].into_iter().flatten();
        for ((name, source), prepared) in
            [("it", Some(default)), ("its tool_use form", tool_use)].iter().zip(prepared)
        {
            if !compile::instructions(prepared).is_ok_and(|code| compile::reads(&code, "messages")) {
                let short = source.filter(|source| source.len() <= LONGEST_QUOTE);
                let quote = short.map(|source| format!(" is just {source:?} and")).unwrap_or_default();
                let why =
                    format!("{name}{quote} never uses `messages`, so the model would not see the prompt");
                return Err(unusable(&template.title, why));
            }
        }
        Ok(template)
    }

    fn choose(title: String, sources: Sources, tokens: BTreeMap<String, String>) -> Result<Option<Self>> {
        let named = |wanted| sources.0.iter().find(|(name, _)| name == wanted).map(|(_, text)| text.as_str());
        match named("default") {
            Some("") => Ok(None),
            Some(default) => Self::for_chat(title, default, named("tool_use"), tokens).map(Some),
            None if sources.0.is_empty() => Ok(None),
            None => {
                let names: Vec<_> = sources.0.iter().map(|(name, _)| name.as_str()).collect();
                Err(unusable(&title, format!("there is none called default, only {}", names.join(", "))))
            }
        }
    }
}

fn title_of(path: &Path) -> String {
    format!("the chat template of {}", path.display())
}

/// The templates in a model's files, and their special tokens.
fn stored(location: &Location) -> Result<(Sources, BTreeMap<String, String>)> {
    let Location::Gguf(path) = location else {
        let config = from_json::config(Contents::Folder(location.folder()))?;
        return Ok((template_source::in_folder(location.folder(), &config)?, config_tokens(&config)));
    };
    let metadata = Gguf::read_metadata(path)?;
    let mut sources = Sources::default();
    for (name, key) in [("default", GGUF_KEY), ("tool_use", &format!("{GGUF_KEY}.tool_use"))] {
        sources.0.extend(metadata.string(key)?.map(|text| (name.to_owned(), text.to_owned())));
    }
    Ok((sources, gguf_tokens(&metadata)?))
}

pub(super) fn tokens(location: &Location) -> Result<BTreeMap<String, String>> {
    match location {
        Location::Gguf(path) => gguf_tokens(&Gguf::read_metadata(path)?),
        _ => Ok(config_tokens(&from_json::config(Contents::Folder(location.folder()))?)),
    }
}

fn config_tokens(config: &Map<String, Json>) -> BTreeMap<String, String> {
    let parts = names::parts(config);
    parts.filter_map(|(part, token)| Some((part.clone(), names::text(token)?.to_owned()))).collect()
}

fn gguf_tokens(metadata: &Metadata) -> Result<BTreeMap<String, String>> {
    let texts = metadata.strings("tokenizer.ggml.tokens")?.unwrap_or_default();
    let [bos, eos] = gguf_ends(metadata)?;
    let ids = [
        ("bos_token", bos),
        ("eos_token", eos),
        ("unk_token", metadata.integer("tokenizer.ggml.unknown_token_id")?),
        ("pad_token", metadata.integer("tokenizer.ggml.padding_token_id")?),
    ];
    let text = |(part, id): (&str, Option<u32>)| Some((part.into(), texts.get(id? as usize)?.to_string()));
    Ok(ids.into_iter().filter_map(text).collect())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;
    use tempfile::TempDir;

    use super::*;
    use crate::ChatOptions;

    const TOOL_USE: &str = "additional_chat_templates/tool_use.jinja";

    fn folder(files: &[(&str, &str)]) -> (TempDir, Location) {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        let location = Location::Folder(folder.path().to_owned());
        (folder, location)
    }

    /// A template that writes `text` for a conversation of one message.
    fn writing(text: &str) -> String {
        format!("{{% for _ in messages %}}{text}{{% endfor %}}")
    }

    /// The text with no tools, and with some.
    fn texts(template: Result<Option<ChatTemplate>>) -> [String; 2] {
        let template = template.unwrap().unwrap();
        [None, Some(vec![json!({})])].map(|tools| {
            template.render(&[json!({})], &ChatOptions { tools, ..ChatOptions::default() }).unwrap()
        })
    }

    #[test]
    fn files_go_before_the_config_name_by_name() {
        let config = json!({"chat_template": {"default": writing("config"), "tool_use": writing("calls")}})
            .to_string();
        let [tools, file, further] = ["tools", "file", "further"].map(writing);
        let files = [
            (names::CONFIG, config.as_str()),
            (TOOL_USE, &tools),
            ("chat_template.jinja", &file),
            ("additional_chat_templates/default.jinja", &further),
        ];
        let expected = [["config", "calls"], ["config", "tools"], ["file", "tools"], ["further", "tools"]];
        for (count, expected) in (1..).zip(expected) {
            assert_eq!(texts(ChatTemplate::load(&folder(&files[..count]).1)), expected);
        }
    }

    #[test]
    fn a_text_that_never_uses_the_messages_is_refused_wherever_it_is() {
        let (config, fine) = (r#"{"chat_template": "chatml"}"#, writing("fine"));
        let sources: [&[_]; 4] = [
            &[(names::CONFIG, config)],
            &[("chat_template.json", config)],
            &[("chat_template.jinja", "chatml")],
            &[("chat_template.jinja", &fine), (TOOL_USE, "chatml")],
        ];
        for files in sources {
            let ((model, location), (_kept, base)) = (folder(files), folder(&[]));
            for loaded in [ChatTemplate::load(&location), ChatTemplate::load_over(model.path(), &base)] {
                let error = loaded.unwrap_err().to_string();
                assert!(
                    ["chat template", "\"chatml\"", "`messages`"].iter().all(|it| error.contains(it)),
                    "{error}"
                );
            }
        }
    }

    #[test]
    fn an_adapters_template_and_tokens_go_before_the_bases() {
        let tokens = "{{ bos_token }}{{ eos_token }}{{ turn }}";
        let config = r#"{"tokenizer_class": "LlamaTokenizer", "extra_special_tokens": {"turn": "<t>"}}"#;
        let (_kept, base) = folder(&[(names::CONFIG, config), ("chat_template.jinja", &writing(tokens))]);
        let over = |files| texts(ChatTemplate::load_over(folder(files).0.path(), &base))[0].clone();
        let own = writing(&format!("own{tokens}"));
        let files = [(names::CONFIG, r#"{"eos_token": "<end>"}"#), ("chat_template.jinja", &own)];
        assert_eq!(
            [0, 1, 2].map(|count| over(&files[..count])),
            ["<s></s><t>", "<s><end><t>", "own<s><end><t>"]
        );
    }
}
