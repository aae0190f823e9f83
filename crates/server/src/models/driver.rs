//! The thread that runs one model's steps, and hands each reply's events to its connection.
//!
//! It never waits for a client. What a client has not read lies in its channel, and is bounded by the
//! length of its replies.

use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::{io, thread};

use surefoot::{Error, ErrorKind, Event, Model, Reply, Result, Stream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::metrics::Totals;
use crate::queue::STACK_BYTES;

/// What is new in one of a request's replies.
pub struct Update {
    /// The reply's place among those of its request.
    pub index: usize,
    /// What one step has added, but for the end. Empty unless the request is streamed.
    pub events: Vec<Event>,
    /// Of its prompt.
    pub cached_tokens: usize,
    pub end: Option<Box<Reply>>,
}

/// The updates of one request. Dropping this stops its replies.
pub struct Updates {
    receiver: UnboundedReceiver<Result<Update>>,
    running: usize,
}

impl Updates {
    /// `None` once every reply has ended.
    pub async fn next(&mut self) -> Result<Option<Update>> {
        if self.running == 0 {
            return Ok(None);
        }
        let lost = || Error::internal("cannot finish the reply", "the thread that runs its model has ended");
        let update = self.receiver.recv().await.ok_or_else(lost)??;
        self.running -= usize::from(update.end.is_some());
        Ok(Some(update))
    }
}

/// One request's replies. The fields drop in this order, so that a model is idle only when none is left.
pub struct Job {
    /// Those that have not ended, each with its index.
    pub replies: Vec<(usize, Stream)>,
    pub model: Model,
    pub totals: Arc<Totals>,
    /// What the request holds until its replies have ended.
    pub _held: Box<dyn Send>,
    /// Otherwise each reply has one update, at its end.
    pub is_streamed: bool,
}

type Sender = UnboundedSender<Result<Update>>;

/// Ends when it is dropped and its jobs are done.
pub struct Driver(mpsc::Sender<(Job, Sender)>);

impl Driver {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let builder = thread::Builder::new().name("surefoot-driver".into()).stack_size(STACK_BYTES);
        let fix = "Raise the limit on threads.";
        let failed =
            |error: io::Error| Error::new(ErrorKind::Io, "cannot start a thread", error.to_string(), fix);
        builder.spawn(move || drive(&receiver)).map_err(failed)?;
        Ok(Self(sender))
    }

    pub fn run(&self, job: Job) -> Updates {
        let ((sender, receiver), running) = (unbounded_channel(), job.replies.len());
        // If the thread has gone, the job's channel closes, which its reader reports.
        let _ = self.0.send((job, sender));
        Updates { receiver, running }
    }
}

fn drive(incoming: &mpsc::Receiver<(Job, Sender)>) {
    while let Ok(first) = incoming.recv() {
        let mut jobs = vec![first];
        loop {
            jobs.extend(incoming.try_iter());
            jobs.retain_mut(|(job, sender)| job.report(sender));
            let Some((job, _)) = jobs.first() else { break };
            // The engine fails every reply after a panic, and they are then reported like any failure.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job.model.advance()));
        }
    }
}

impl Job {
    /// Passes on what is new. Returns whether there is more to come.
    fn report(&mut self, sender: &Sender) -> bool {
        if sender.is_closed() {
            self.totals.abandoned.add(self.replies.len());
            return false;
        }
        let mut at = 0;
        while let Some(&mut (index, ref mut stream)) = self.replies.get_mut(at) {
            let (drawn, mut events) = (stream.so_far().tokens().len(), vec![]);
            let has_ended = loop {
                match stream.poll_event() {
                    Poll::Pending => break false,
                    Poll::Ready(Some(Ok(Event::End(_)) | Err(_)) | None) => break true,
                    Poll::Ready(Some(Ok(event))) => events.extend(self.is_streamed.then_some(event)),
                }
            };
            self.totals.count(stream.so_far(), drawn);
            let cached_tokens = stream.so_far().cached_tokens();
            let end = has_ended.then(|| self.replies.remove(at).1.finish().map(Box::new));
            if has_ended || !events.is_empty() {
                // A client that has just gone is noticed after the next step.
                let _ = sender.send(end.transpose().map(|end| Update { index, events, cached_tokens, end }));
            }
            at += usize::from(!has_ended);
        }
        !self.replies.is_empty()
    }
}
