//! The models of a server that was given none: all that are on this machine, as they come and go.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use surefoot::serving::{self, Stored};

use super::offer::Offer;
use crate::config::{Config, Named, Preset};

/// So many times as long as a look took must pass before the next, which bounds what requests can spend on them.
const REST: u32 = 20;

/// A model's name, with what changes when its files do.
type Key = (String, PathBuf, Option<u64>);

pub struct Downloaded {
    config: Config,
    /// `None` for a model that cannot be run.
    seen: HashMap<Key, Option<Arc<Offer>>>,
    next_look: Instant,
}

impl Downloaded {
    pub fn new(config: &Config) -> Self {
        Self { config: config.clone(), seen: HashMap::new(), next_look: Instant::now() }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next_look
    }

    /// The offers now. One whose files have not changed is the same offer as before, and so stays loaded.
    pub fn look(&mut self) -> Vec<Arc<Offer>> {
        let start = Instant::now();
        let mut stored = serving::stored();
        stored.retain(Stored::has_weights);
        let mut wanted = vec![];
        for Named { name, model, preset } in self.config.named.iter().filter(|it| it.is_alias()) {
            let found = match Path::new(model).exists() {
                true => Some(Stored::at(model.as_ref())),
                false => <[_; 1]>::try_from(serving::matching(&stored, |it| &it.name, model))
                    .ok()
                    .map(|[it]| it.clone()),
            };
            wanted.extend(found.map(|it| (name.clone(), it, preset)));
        }
        for model in stored {
            let preset = self.config.preset_of(&model.name);
            wanted.push((model.name.clone(), model, preset));
        }
        let keys = Vec::from_iter(
            wanted.iter().map(|(name, it, _)| (name.clone(), it.path().to_owned(), it.size())),
        );
        self.next_look = Instant::now() + REST * start.elapsed();

        let mut seen = std::mem::take(&mut self.seen);
        let mut offers = vec![];
        for (key, (name, model, preset)) in keys.into_iter().zip(wanted) {
            let offer = seen.remove(&key).unwrap_or_else(|| offer(name, &model, preset));
            offers.extend(offer.clone());
            self.seen.insert(key, offer);
        }
        offers
    }
}

fn offer(name: String, model: &Stored, preset: &Preset) -> Option<Arc<Offer>> {
    let support =
        model.support().inspect_err(|problem| tracing::warn!("{name} is not offered: {problem}")).ok()?;
    let builder = preset.builder(model.offline_name(), false);
    let mut offer = Offer::new(name, builder, support.task, preset, None);
    // Ollama's are loaded by their names.
    offer.paths.insert(0, model.path().to_owned());
    Some(Arc::new(offer))
}
