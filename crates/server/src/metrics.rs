//! Counts what the server does, and writes it in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use axum::http::StatusCode;
use surefoot::Reply;

/// The upper bounds of the buckets of the time to a first token, in seconds.
const FIRST_TOKEN_BOUNDS: [f64; 10] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, f64::INFINITY];

/// Requests that were answered, by route and status.
#[derive(Default)]
pub struct Requests(Mutex<BTreeMap<(String, u16), u64>>);

impl Requests {
    pub fn count(&self, route: &str, status: StatusCode) {
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *counts.entry((route.into(), status.as_u16())).or_default() += 1;
    }
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// What one model has done. It outlasts unloading.
#[derive(Default)]
pub struct Totals {
    pub prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    pub abandoned: Counter,
    first_tokens: [Counter; FIRST_TOKEN_BOUNDS.len()],
    first_token_micros: AtomicU64,
}

impl Totals {
    /// Counts what a reply has gained since it had `before` tokens.
    pub fn count(&self, reply: &Reply, before: usize) {
        self.generated_tokens.add(reply.tokens().len() - before);
        if before > 0 || reply.tokens().is_empty() {
            return;
        }
        self.prompt_tokens.add(reply.prompt_tokens().len());
        self.cached_tokens.add(reply.cached_tokens());
        let time = reply.prefill_time();
        let within = FIRST_TOKEN_BOUNDS.iter().zip(&self.first_tokens);
        within.filter(|(bound, _)| time.as_secs_f64() <= **bound).for_each(|(_, bucket)| bucket.add(1));
        self.first_token_micros.fetch_add(time.as_micros() as u64, Relaxed);
    }
}

const FAMILIES: &[(&str, &str, &str)] = &[
    ("requests_total", "counter", "Requests that were answered."),
    ("queue_places", "gauge", "Places in the queue that are taken."),
    ("model_loaded", "gauge", "1 while a model is on its device."),
    ("model_memory_bytes", "gauge", "What a model takes on each of its devices."),
    ("expert_cache_hits_total", "counter", "Chosen experts that the card had, and computed."),
    ("expert_cache_misses_total", "counter", "Chosen experts that the CPU computed."),
    ("prompt_tokens_total", "counter", "Tokens of prompts and of texts to embed or rank."),
    ("cached_tokens_total", "counter", "Prompt tokens that came from the cache."),
    ("generated_tokens_total", "counter", "Tokens that were drawn."),
    ("abandoned_replies_total", "counter", "Replies that were stopped because their client hung up."),
    ("first_token_seconds", "histogram", "From queueing a reply to its first token."),
    ("sequences", "gauge", "Replies in the scheduler."),
    ("cache_pages", "gauge", "Pages of the KV cache, of 64 tokens each."),
    ("state_slots", "gauge", "Slots of recurrent state, each for one reply or one checkpoint."),
    ("evictions_total", "counter", "Times that a reply gave up its pages, to be computed again."),
    ("stored_bytes", "gauge", "Bytes of prefixes that are kept in the host's memory or on disk."),
    ("restored_tokens_total", "counter", "Tokens that came back to the device from there."),
    ("dropped_bytes_total", "counter", "Bytes of prefixes that were not kept, for want of time or of room."),
    ("damaged_files_total", "counter", "Files of the prompt cache that were read and refused."),
];

/// The lines of each family.
#[derive(Default)]
pub struct Samples(BTreeMap<&'static str, String>);

impl Samples {
    /// `name` is that of a family, and for a histogram then a dot and the part.
    pub fn add(&mut self, name: &'static str, labels: &[(&str, &str)], value: impl Display) {
        let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> =
            labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escape(text))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let family = name.split_once('.').map_or(name, |(family, _)| family);
        *self.0.entry(family).or_default() +=
            &format!("surefoot_{}{labels} {value}\n", name.replace('.', "_"));
    }

    pub fn add_requests(&mut self, requests: &Requests) {
        for ((route, status), count) in requests.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            self.add("requests_total", &[("route", route), ("status", &status.to_string())], count);
        }
    }

    pub fn add_totals(&mut self, model: (&str, &str), totals: &Totals) {
        self.add("prompt_tokens_total", &[model], totals.prompt_tokens.get());
        self.add("cached_tokens_total", &[model], totals.cached_tokens.get());
        self.add("generated_tokens_total", &[model], totals.generated_tokens.get());
        self.add("abandoned_replies_total", &[model], totals.abandoned.get());
        let counts = totals.first_tokens.each_ref().map(Counter::get);
        for (bound, count) in FIRST_TOKEN_BOUNDS.iter().zip(counts) {
            let bound = bound.to_string().replace("inf", "+Inf");
            self.add("first_token_seconds.bucket", &[model, ("le", &bound)], count);
        }
        self.add("first_token_seconds.sum", &[model], totals.first_token_micros.load(Relaxed) as f64 / 1e6);
        self.add("first_token_seconds.count", &[model], counts[counts.len() - 1]);
    }

    pub fn text(&self) -> String {
        let family = |(name, kind, help): &(&str, &str, &str)| {
            let lines = self.0.get(name).map_or("", String::as_str);
            format!("# HELP surefoot_{name} {help}\n# TYPE surefoot_{name} {kind}\n{lines}")
        };
        FAMILIES.iter().map(family).collect()
    }
}
