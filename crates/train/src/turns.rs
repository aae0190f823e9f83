//! A conversation as tokens, in which each turn of the assistant follows the very tokens that a chat would give it.

use std::ops::Range;

use surefoot_text::ChatOptions;
use surefoot_text::chat::{ChatFormat, Message};

use crate::Result;
use crate::shapes::wrong;

/// One sequence.
#[derive(Clone, Debug, Default)]
pub(crate) struct Example {
    pub tokens: Vec<u32>,
    /// The tokens that are to be predicted, in rising order. The first never is, and the last always.
    pub spans: Vec<Range<usize>>,
}

impl Example {
    pub fn targets(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }
}

/// A row of the file. It is several examples where a template rewrites earlier turns.
pub(crate) type Row = Vec<Example>;

/// Up to so many turns, rendering the whole conversation for each is the quicker way.
const FEW_TURNS: usize = 4;

fn shared(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

/// The loss covers `whole` from where it parts from `prompt`.
pub(crate) fn continuation(prompt: &[u32], whole: &[u32]) -> Range<usize> {
    shared(prompt, whole).max(1)..whole.len()
}

pub(crate) struct Turns<'a> {
    pub format: &'a ChatFormat,
    pub options: ChatOptions,
    pub end_tokens: &'a [u32],
    pub context: usize,
}

impl Turns<'_> {
    pub fn examples(&self, messages: Vec<Message>) -> Result<Row> {
        let options = ChatOptions { generation_prompt: false, ..self.options.clone() };
        let last = messages.iter().rposition(Message::is_learnt).map_or(0, |last| last + 1);
        // With nothing before it, a turn is a greeting and not a reply.
        if last < 2 {
            return Ok(vec![]);
        }
        let messages =
            self.format.arrange(messages.into_iter().take(last).collect(), &options, self.context)?;
        let learnt: Vec<_> = (1..messages.len()).filter(|&at| messages[at].is_learnt()).collect();
        if learnt.len() > FEW_TURNS {
            let (tokens, span) = self.last_turn(&messages)?;
            let spans = if tokens.len() > self.context {
                Some(vec![span])
            } else {
                self.spans_in(&tokens, &messages)
            };
            if let Some(spans) = spans {
                return Ok(vec![Example { tokens, spans }]);
            }
        }
        let mut row = Row::new();
        for at in learnt {
            let (tokens, span) = self.last_turn(&messages[..=at])?;
            let is_too_long = tokens.len() > self.context;
            match row.last_mut() {
                _ if span.is_empty() => {}
                Some(last) if tokens[..span.start].starts_with(&last.tokens) => {
                    last.tokens = tokens;
                    last.spans.push(span);
                }
                _ => row.push(Example { tokens, spans: vec![span] }),
            }
            if is_too_long {
                break;
            }
        }
        Ok(row)
    }

    /// The tokens up to the end of the last message, and which of them are that reply.
    fn last_turn(&self, messages: &[Message]) -> Result<(Vec<u32>, Range<usize>)> {
        let encode = |messages, generation_prompt| {
            let options = ChatOptions { generation_prompt, ..self.options.clone() };
            self.format.encode(messages, &options, self.context).map(|prompt| prompt.tokens)
        };
        let before = &messages[..messages.len() - 1];
        let (mut tokens, prompt) = (encode(messages, false)?, encode(before, true)?);
        let mut span = continuation(&prompt, &tokens);
        // A prompt's last token may merge with the reply's first.
        if span.start + 1 < prompt.len() && span.start + 1 < shared(&prompt, &encode(before, false)?) {
            return wrong(format!(
                "the chat template writes what comes before message {} differently once that is there, so the \
                 model would learn more than the reply",
                messages.len()
            ));
        }
        // What a template writes after the end token is never generated.
        if let Some(end) = span.clone().rfind(|&at| self.end_tokens.contains(&tokens[at])) {
            span.end = end + 1;
        }
        tokens.truncate(span.end);
        Ok((tokens, span))
    }

    /// Finds each reply in the tokens of the `whole` conversation, in linear time: what a turn adds is seen by
    /// rendering it after the assistant's last one alone. `None` if the template does not just add to its text.
    fn spans_in(&self, whole: &[u32], messages: &[Message]) -> Option<Vec<Range<usize>>> {
        let mut replies = (1..messages.len()).filter(|&at| messages[at].role == "assistant");
        let mut previous = replies.find(|&at| messages[at].is_learnt())?;
        let (start, span) =
            self.last_turn(&messages[..=previous]).ok().filter(|it| whole.starts_with(&it.0))?;
        let (mut spans, mut done) = (vec![span], start.len());
        let alone = Self { options: ChatOptions { tools: None, ..self.options.clone() }, ..*self };
        for at in replies {
            let window = [&[Message::new("user", ".")], &messages[previous..=at]].concat();
            let ((before, _), (tokens, span)) =
                (alone.last_turn(&window[..2]).ok()?, alone.last_turn(&window).ok()?);
            if !tokens[..span.start.min(tokens.len())].starts_with(&before)
                || !whole[done..].starts_with(&tokens[before.len()..])
            {
                return None;
            }
            let [first, end] = [span.start, span.end].map(|at| done + at - before.len());
            spans.extend(messages[at].is_learnt().then_some(first..end));
            (previous, done) = (at, end);
        }
        (done == whole.len() && !spans.iter().any(Range::is_empty)).then_some(spans)
    }
}
