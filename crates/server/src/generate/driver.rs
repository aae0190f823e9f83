//! The thread that runs one model's steps, and hands each reply's progress to its connection.
//!
//! It never waits for a client. What a client has not read lies in its channel, and is bounded by the
//! length of its replies.

use std::sync::{Arc, mpsc};
use std::thread;

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_engine::{Bookmark, Generation, Logprobs, Model, Reading, Reply};
use tokio::sync::mpsc::UnboundedSender;

use crate::models::Lease;
use crate::queue::Places;

/// What is new in one of a request's replies.
pub struct Update {
    pub choice: usize,
    pub news: Reading,
    pub logprobs: Vec<Logprobs>,
    pub end: Option<Result<Box<Reply>>>,
}

/// One request's replies. The fields drop in this order, so that a model is idle only when none is left.
pub struct Job {
    /// Those that have not ended, each with its index and with how much its client has been sent.
    pub replies: Vec<(usize, Generation, Bookmark)>,
    pub model: Arc<Model>,
    pub lease: Lease,
    pub _places: Places,
    pub updates: UnboundedSender<Update>,
    /// Otherwise each reply has one update, at its end.
    pub streams: bool,
}

/// Ends when it is dropped and its jobs are done.
pub struct Driver(mpsc::Sender<Job>);

impl Driver {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let builder = thread::Builder::new().name("surefoot-driver".into()).stack_size(crate::STACK_BYTES);
        builder.spawn(move || drive(&receiver)).map_err(|error| {
            Error::new(
                ErrorKind::Io,
                "cannot start a thread",
                error.to_string(),
                "Raise the limit on threads.",
            )
        })?;
        Ok(Self(sender))
    }

    /// If the thread has gone, the job's channel closes, which its reader reports.
    pub fn run(&self, job: Job) {
        let _ = self.0.send(job);
    }
}

fn drive(incoming: &mpsc::Receiver<Job>) {
    while let Ok(first) = incoming.recv() {
        let mut jobs = vec![first];
        loop {
            jobs.extend(incoming.try_iter());
            jobs.retain_mut(Job::report);
            let Some(job) = jobs.first() else { break };
            // The engine fails every reply after a panic, and they are then reported like any failure.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job.model.advance()));
        }
    }
}

impl Job {
    /// Passes on what is new. Returns whether there is more to come.
    fn report(&mut self) -> bool {
        let totals = self.lease.totals();
        if self.updates.is_closed() {
            totals.abandoned.add(self.replies.len());
            return false;
        }
        let mut index = 0;
        while let Some((choice, generation, sent)) = self.replies.get_mut(index) {
            let before = generation.so_far().tokens.len();
            let has_ended = generation.catch_up();
            let Reply { tokens, prompt_tokens, timings, .. } = generation.so_far();
            totals.generated_tokens.add(tokens.len() - before);
            if before == 0 && !tokens.is_empty() {
                totals.prompt_tokens.add(prompt_tokens.len());
                totals.cached_tokens.add(timings.cached_tokens);
                totals.first_token_after(timings.prefill);
            }
            if has_ended || self.streams {
                let (news, logprobs) = (generation.so_far().reading.since(sent), generation.take_logprobs());
                let mut update = Update { choice: *choice, news, logprobs, end: None };
                if has_ended {
                    update.end = Some(self.replies.remove(index).1.finish().map(Box::new));
                }
                if has_ended || !update.news.text.is_empty() || !update.logprobs.is_empty() {
                    // A client that has just gone is noticed after the next step.
                    let _ = self.updates.send(update);
                }
            }
            index += usize::from(!has_ended);
        }
        !self.replies.is_empty()
    }
}
