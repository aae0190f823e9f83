//! Answers a request with its replies: as one document, or as a stream that is never silent for long.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value};
use surefoot::{Reply, Stream};
use tokio::time::{Instant, timeout_at};

use crate::error::{ApiError, Result};
use crate::http::response::{self, Frame};
use crate::models::{Lease, Offer, Update, Updates, without_paths};
use crate::queue::{Places, blocking};

/// Proxies and clients give up on a stream after half a minute or more, and a long prompt may take many minutes.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

/// `prefix` and 128 bits that nobody can guess.
pub fn new_id(prefix: &str) -> String {
    let keyed = RandomState::new();
    format!("{prefix}{:016x}{:016x}", keyed.hash_one(0), keyed.hash_one(1))
}

/// How one route writes replies. A stream has `begin`, any number of `update`s and `keep_alive`s, and then either
/// `end` or `fail`. A request that is not streamed has `whole` alone.
pub trait Writer: Send + 'static {
    type Frame: Frame;

    fn begin(&mut self) -> Vec<Self::Frame> {
        vec![]
    }

    fn update(&mut self, update: Update) -> Vec<Self::Frame>;

    /// Something that adds nothing to the reply, and that the API's clients take for a sign of life.
    fn keep_alive(&mut self) -> Vec<Self::Frame>;

    fn end(&mut self) -> Vec<Self::Frame> {
        vec![]
    }

    fn fail(&mut self, error: ApiError) -> Vec<Self::Frame>;

    /// The JSON text of the response. There is one reply or more.
    fn whole(self, replies: Vec<Reply>) -> String;
}

/// What is known of a request's replies before their first token.
#[derive(Clone)]
pub struct Head {
    pub model: String,
    /// The fields that say how the replies are made, such as on which device. Every API's response has them.
    pub provenance: Map<String, Value>,
    /// Of the first prompt.
    pub prompt_tokens: usize,
}

/// Replies that are being computed. Dropping this stops them.
pub struct Started {
    head: Head,
    offer: Arc<Offer>,
    updates: Updates,
    is_streamed: bool,
}

impl Started {
    pub fn new(lease: Lease, places: Places, replies: Vec<Stream>, is_streamed: bool) -> Result<Self> {
        let first = replies.first().map(Stream::so_far);
        let mut provenance = lease.provenance();
        if first.is_some_and(Reply::has_described_tools) {
            provenance.insert("tools_described".into(), true.into());
        }
        let prompt_tokens = first.map_or(0, |reply| reply.prompt_tokens().len());
        let head = Head { model: lease.name().into(), provenance, prompt_tokens };
        Ok(Self {
            head,
            offer: Arc::clone(lease.offer()),
            updates: lease.run(replies, places, is_streamed)?,
            is_streamed,
        })
    }

    pub async fn respond<W: Writer>(mut self, writer: impl FnOnce(Head) -> W) -> Result<Response> {
        let writer = writer(self.head);
        if self.is_streamed {
            return Ok(streamed(self.updates, writer, self.offer));
        }
        let mut ended = vec![];
        while let Some(Update { index, end, .. }) = self.updates.next().await? {
            ended.extend(end.map(|reply| (index, *reply)));
        }
        ended.sort_by_key(|&(index, _)| index);
        let replies = ended.into_iter().map(|(_, reply)| reply).collect();
        // With log probabilities a reply may be many megabytes, and ten times that as a tree of values.
        blocking(move |_| Ok(response::json_text(writer.whole(replies)))).await
    }
}

fn streamed<W: Writer>(updates: Updates, mut writer: W, offer: Arc<Offer>) -> Response {
    let opening = writer.begin();
    // The updates are dropped with the last frames, which after a failure stops the other replies.
    let rest = stream::unfold(Some((updates, writer, offer)), async |state| {
        let (mut updates, mut writer, offer) = state?;
        let deadline = Instant::now() + LONGEST_SILENCE;
        loop {
            let mut frames = match timeout_at(deadline, updates.next()).await {
                Ok(Ok(Some(update))) => writer.update(update),
                Ok(Ok(None)) => return Some((writer.end(), None)),
                Ok(Err(error)) => return Some((writer.fail(without_paths(error.into(), &[offer])), None)),
                Err(_) => vec![],
            };
            if frames.is_empty() && Instant::now() >= deadline {
                frames = writer.keep_alive();
            }
            if !frames.is_empty() {
                return Some((frames, Some((updates, writer, offer))));
            }
        }
    });
    Frame::stream(stream::iter(opening).chain(rest.flat_map(stream::iter)))
}
