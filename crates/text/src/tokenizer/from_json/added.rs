//! The added tokens, which are found in a text before anything else is done to it. Four files may list them.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};
use surefoot_core::Result;
use surefoot_files::contents::Contents;
use surefoot_files::text_file::damaged;
use tokenizers::{AddedToken, Model as _};

use super::class::{Class, USUAL};
use super::{Config, Draft};
use crate::tokenizer::model::Model;
use crate::tokenizer::names;

pub(super) struct Added {
    /// `None` for one that takes the next id that is free.
    pub(super) id: Option<u32>,
    pub(super) token: AddedToken,
}

/// A token that is written as its text alone, or with its flags.
pub(super) fn parse(token: &Value, special: bool) -> Option<AddedToken> {
    let special = special || token["special"] == true;
    let added = AddedToken::from(names::text(token)?, special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true);
    Some(added.normalized(token["normalized"].as_bool().unwrap_or(!special)))
}

pub(super) fn with_id(id: Option<u64>, token: &Value) -> Result<(u32, AddedToken), String> {
    let token = parse(token, false).ok_or_else(|| format!("{token} is no added token"))?;
    let id = id.and_then(|id| id.try_into().ok());
    Ok((id.ok_or_else(|| format!("the id of {:?} is not a whole number below 2^32", token.content))?, token))
}

/// The tokens that tokenizer_config.json lists by id, or else added_tokens.json.
pub(super) struct Listed(pub(super) BTreeMap<u32, AddedToken>);

impl Listed {
    fn in_config(config: &Config) -> Result<Self, String> {
        let tokens = config.get(names::ADDED_KEY).and_then(Value::as_object).into_iter().flatten();
        tokens.map(|(id, token)| with_id(id.parse().ok(), token)).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn read(contents: Contents, config: &Config) -> Result<Self> {
        if config.contains_key(names::ADDED_KEY) {
            return Self::in_config(config).map_err(|why| damaged(&contents.path(names::CONFIG), why));
        }
        let special: HashSet<_> = special(config).filter_map(names::text).collect();
        let token = |(text, id): (String, Value)| {
            with_id(id.as_u64(), &json!({"special": special.contains(text.as_str()), "content": text}))
        };
        let path = contents.path(names::ADDED_TOKENS);
        let tokens = contents.settings(names::ADDED_TOKENS)?.into_iter().map(token).collect::<Result<_, _>>();
        tokens.map(Self).map_err(|why| damaged(&path, why))
    }
}

fn special(config: &Config) -> impl Iterator<Item = &Value> {
    names::parts(config).map(|(_, token)| token).chain(names::extra(config))
}

/// Tokens in the order in which they came, each text once.
#[derive(Default)]
struct Gathered {
    tokens: Vec<Added>,
    places: HashMap<String, usize>,
}

impl Gathered {
    /// The token with this text: the one that was here, or else this one.
    fn entry(&mut self, id: Option<u32>, token: &AddedToken) -> &mut AddedToken {
        let place = *self.places.entry(token.content.clone()).or_insert_with(|| {
            self.tokens.push(Added { id, token: token.clone() });
            self.tokens.len() - 1
        });
        &mut self.tokens[place].token
    }
}

/// All the added tokens, in the order of their ids. A model of our own is given those that it lacks.
pub(super) fn gather(
    draft: &mut Draft,
    class: Class,
    config: &Config,
    Listed(listed): Listed,
) -> Result<Vec<AddedToken>, String> {
    // tokenizer_config.json goes before tokenizer.json, and that before added_tokens.json.
    let config_lists = config.contains_key(names::ADDED_KEY);
    let (mut all, mut taken) = (Gathered::default(), HashSet::new());
    let (numbered, unnumbered): (Vec<_>, Vec<_>) = draft.added.drain(..).partition(|it| it.id.is_some());
    for Added { id, token } in numbered {
        if !(config_lists && class.rebuilds() && id.is_some_and(|id| listed.contains_key(&id))) {
            taken.extend(id);
            all.entry(id, &token);
        }
    }
    let mut changed = HashSet::new();
    for (id, token) in listed.into_iter().filter(|(id, _)| config_lists || !taken.contains(id)) {
        let is_new = !all.places.contains_key(&token.content);
        let entry = all.entry(Some(id).filter(|id| !taken.contains(id)), &token);
        if is_new || (config_lists && *entry != token) {
            changed.insert(token.content.clone());
            *entry = token;
        }
    }
    for Added { id, token } in unnumbered {
        all.entry(id, &token);
    }

    let parts = names::parts(config).count();
    for (index, value) in special(config).enumerate() {
        let token = parse(value, true).ok_or_else(|| format!("{value} is no special token"))?;
        // The model has no row for a token that only a class knows of.
        let is_known =
            all.places.contains_key(&token.content) || draft.model.token_to_id(&token.content).is_some();
        if !is_known && value[USUAL] == true {
            continue;
        }
        let entry = all.entry(None, &token);
        entry.special |= index < parts && (class.rebuilds() || changed.contains(&token.content));
        if class == Class::Qwen2 {
            *entry = AddedToken::from(token.content, true);
        }
    }

    let mut tokens = all.tokens;
    tokens.retain(|added| !added.token.content.is_empty());
    tokens.sort_by_key(|added| added.id.unwrap_or(u32::MAX));
    if !draft.is_whole && draft.steps.prepends_in_normalizer() {
        // Such a token would be looked for with the space before it.
        tokens.iter_mut().for_each(|added| added.token.normalized = false);
    }
    // The pipeline numbers added tokens itself, unless it finds them in the model.
    if let Model::Merger(merger) = &mut draft.model {
        let vocabulary = &mut merger.vocabulary;
        for Added { id, token } in &tokens {
            if vocabulary.id(&token.content).is_none() {
                let free = id.filter(|&id| vocabulary.text(id).is_none());
                vocabulary.insert(free.unwrap_or(vocabulary.len() as u32), &token.content)?;
            }
        }
    }
    Ok(tokens.into_iter().map(|added| added.token).collect())
}
