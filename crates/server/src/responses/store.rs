//! The responses that later requests may refer to. They are kept in memory alone, within a bound.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;

use crate::error::{ApiError, Result, quoted};
use crate::exchange::{Block, Conversation};

/// The least recently used are forgotten beyond this.
const MOST_BYTES: usize = 128_000_000;

/// What an entry or an image takes beside its content.
const ENTRY_BYTES: usize = 500;

/// What a request that follows a response starts from. It is whole, so it outlives the responses before it.
#[derive(Clone, Default)]
pub struct History {
    pub conversation: Conversation,
    /// The JSON text of each item that has added tools, and whether the template lists those.
    pub tools: Vec<(String, bool)>,
}

pub struct Stored {
    /// It ends with the `output`.
    pub history: History,
    pub output: Vec<Block>,
    /// As JSON.
    pub response: String,
}

impl Stored {
    /// Less its images.
    fn bytes(&self) -> usize {
        let texts = self
            .output
            .iter()
            .map(|block| &block.text)
            .chain(self.history.tools.iter().map(|(text, _)| text));
        let texts: usize = texts.map(|text| size_of::<Block>() + text.len()).sum();
        ENTRY_BYTES + texts + self.response.len() + self.history.conversation.bytes()
    }
}

pub struct Store {
    most_bytes: usize,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Each with the time of its last use.
    by_id: HashMap<String, (Arc<Stored>, u64)>,
    by_time: BTreeMap<u64, String>,
    /// How many times the entries hold each image, by its address. The turns of a conversation share theirs.
    images: HashMap<usize, usize>,
    time: u64,
    bytes: usize,
}

impl Entries {
    fn insert(&mut self, id: String, stored: Arc<Stored>) {
        (self.time, self.bytes) = (self.time + 1, self.bytes + stored.bytes());
        for image in stored.history.conversation.images() {
            let holders = self.images.entry(Arc::as_ptr(image).addr()).or_default();
            self.bytes += if *holders == 0 { ENTRY_BYTES + image.memory() } else { 0 };
            *holders += 1;
        }
        self.by_time.insert(self.time, id.clone());
        self.by_id.insert(id, (stored, self.time));
    }

    fn remove(&mut self, id: &str) -> Result<Arc<Stored>> {
        let (stored, time) = self.by_id.remove(id).ok_or_else(|| {
            let why = "It was not stored, newer ones have taken its place, or the server has been restarted";
            let message =
                format!("There is no response {} here. {why}. Send the whole conversation.", quoted(id));
            ApiError::new(StatusCode::NOT_FOUND, "previous_response_not_found", message)
        })?;
        self.by_time.remove(&time);
        self.bytes -= stored.bytes();
        for image in stored.history.conversation.images() {
            if let Entry::Occupied(holders) =
                self.images.entry(Arc::as_ptr(image).addr()).and_modify(|it| *it -= 1)
                && *holders.get() == 0
            {
                holders.remove();
                self.bytes -= ENTRY_BYTES + image.memory();
            }
        }
        Ok(stored)
    }
}

impl Default for Store {
    fn default() -> Self {
        Self { most_bytes: MOST_BYTES, entries: Mutex::default() }
    }
}

impl Store {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn keep(&self, id: String, stored: Stored) {
        let mut entries = self.entries();
        entries.insert(id, Arc::new(stored));
        while entries.bytes > self.most_bytes
            && let Some((_, oldest)) = entries.by_time.pop_first()
        {
            drop(entries.remove(&oldest));
        }
    }

    pub fn get(&self, id: &str) -> Result<Arc<Stored>> {
        let mut entries = self.entries();
        entries.remove(id).inspect(|stored| entries.insert(id.into(), Arc::clone(stored)))
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        self.entries().remove(id).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exchange::Content;

    #[test]
    fn the_least_recently_used_responses_make_room() {
        let store = Store { most_bytes: 35_000, ..Store::default() };
        let keep = |id: &str, bytes| {
            let mut history = History::default();
            history.conversation.say("user", "x".repeat(bytes));
            store.keep(id.into(), Stored { history, output: vec![], response: String::new() });
        };
        let kept = || ["a", "b", "c", "d", "e"].map(|id| store.entries().by_id.contains_key(id));
        ["a", "b", "c"].into_iter().for_each(|id| keep(id, 10_000));
        store.get("a").unwrap();
        keep("d", 10_000);
        assert_eq!(kept(), [true, false, true, true, false]);
        store.remove("a").unwrap();
        keep("e", 10_000);
        assert_eq!(kept(), [false, false, true, true, true]);
        keep("a", 40_000);
        assert_eq!((kept(), store.entries().bytes), ([false; 5], 0));
    }

    #[test]
    fn an_image_counts_once_for_as_long_as_any_response_has_it() {
        let store = Store { most_bytes: 50_000, ..Store::default() };
        let with_image = || {
            let image = surefoot::Image::from_rgb(100, 100, vec![0; 30_000]).unwrap();
            let mut history = History::default();
            history.conversation.say("user", Content { text: "?".into(), images: vec![(0, image.into())] });
            history
        };
        let keep = |id: &str, history| {
            store.keep(id.into(), Stored { history, output: vec![], response: String::new() })
        };
        let kept = || ["a", "b", "c"].map(|id| store.entries().by_id.contains_key(id));
        keep("a", with_image());
        keep("b", store.get("a").unwrap().history.clone());
        assert_eq!(kept(), [true, true, false]);
        keep("c", with_image());
        assert_eq!(kept(), [false, false, true]);
        store.remove("c").unwrap();
        assert_eq!(store.entries().bytes, 0);
    }
}
