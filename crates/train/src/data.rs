//! A file of conversations or texts, as tokens with those marked that the loss covers.

use std::collections::BTreeSet;
use std::path::Path;

use surefoot_core::setting;
use surefoot_engine::Language;
use surefoot_files::message::printable;
use surefoot_text::ChatOptions;

use crate::shapes::{FORMS, Record, Sample, columns, wrong};
pub(crate) use crate::turns::{Example, Row};
use crate::turns::{Turns, continuation};
use crate::{Error, ErrorKind, Problem, Result};

/// Of the keys that go unused, so many are named.
const MOST_NAMED_KEYS: usize = 20;

pub(crate) struct Data {
    pub rows: Vec<Row>,
    /// How many were too long.
    pub skipped: usize,
    /// Of those, and of keys that go unused.
    pub warnings: Vec<Problem>,
}

pub(crate) struct Reader {
    pub language: Language,
    /// For templates that state the date.
    pub now: i64,
    pub context: usize,
    pub vocabulary: usize,
}

impl Reader {
    /// Checks every row. `go_on` may stop the work.
    pub fn read(&self, path: &Path, go_on: &dyn Fn() -> Result<()>) -> Result<Data> {
        let (shown, context) = (path.display(), self.context);
        let (mut rows, mut long, mut unused) = (vec![], vec![], BTreeSet::new());
        let literals = self.language.chat().map(|format| format.template().literals()).unwrap_or_default();
        surefoot_tables::read_records(path, &columns(), &mut |place, fields| {
            go_on()?;
            let mut record = Record(fields);
            let row = record.sample(self.language.has_template()).and_then(|sample| {
                let messages = if let Sample::Chat { messages, .. } = &sample { &messages[..] } else { &[] };
                let others = messages.iter().flat_map(|message| message.other_keys());
                // Templates that have no ids put each result after its call.
                let is_unread =
                    |key: &&str| *key != "tool_call_id" && !literals.lines().any(|line| line == *key);
                let others = others.filter(is_unread).map(|key| format!("a message's {key:?}"));
                let names = record.unused().map(|key| format!("{key:?}")).chain(others);
                unused.extend(names);
                self.row(sample)
            });
            match row {
                Ok(row) if row.iter().all(|example| example.tokens.len() <= context) => rows.push(row),
                Err(error) if error.kind() != ErrorKind::ContextLength => {
                    let (what, problem) = (format!("cannot train on {place} of {shown}"), error.problem());
                    return Err(Error::new(ErrorKind::Input, what, printable(problem.why()), problem.fix()));
                }
                _ => long.push(place),
            }
            Ok(())
        })?;
        let fix = &format!("Shorten them, or raise {} if the model allows.", setting("context"));
        let why =
            long.first().map(|first| format!("they have more than {context} tokens, the first at {first}"));
        if rows.is_empty() {
            let (why, fix) = why.map_or(("it has none".into(), FORMS), |why| (why, fix));
            return Err(Error::new(ErrorKind::Input, format!("cannot use the rows of {shown}"), why, fix));
        }
        let what = format!("{} of the {} rows of {shown} are left out", long.len(), long.len() + rows.len());
        let warnings =
            why.map(|why| Problem::new(what, why, fix)).into_iter().chain(unused_keys(path, &unused));
        Ok(Data { rows, skipped: long.len(), warnings: warnings.collect() })
    }

    fn row(&self, sample: Sample) -> Result<Row> {
        let end_tokens = &self.language.end_tokens();
        let examples = match sample {
            Sample::Plain(prompt, completion) => vec![self.plain(&prompt, &completion, end_tokens)?],
            Sample::Chat { messages, tools, variables } => {
                let format = self.language.chat()?;
                // A model can learn its template's way of calling, even one that Surefoot does not read.
                let options = match format.call_style().is_none() && format.writes_tools() {
                    true => ChatOptions { tools, ..ChatOptions::default() },
                    false => format.offering(tools),
                };
                let options = ChatOptions { variables, now: Some(self.now), ..options };
                Turns { format, options, end_tokens, context: self.context }.examples(messages)?
            }
        };
        if let Some(token) =
            examples.iter().flat_map(|it| &it.tokens).find(|&&it| it as usize >= self.vocabulary)
        {
            let why = format!("it has token {token}, and this model's ids are below {}", self.vocabulary);
            let fix = "Use the tokenizer that belongs to the model.";
            return Err(Error::new(ErrorKind::Input, "", why, fix));
        }
        if examples.iter().all(|example| example.targets() == 0) {
            return wrong("it has nothing to learn: no turn by the assistant, or no text");
        }
        Ok(examples)
    }

    /// The first of `end_tokens` is put after it.
    fn plain(&self, prompt: &str, completion: &str, end_tokens: &[u32]) -> Result<Example> {
        let mut tokens = self.language.encode(&format!("{prompt}{completion}"), self.context)?;
        if tokens.last().is_some_and(|last| !end_tokens.contains(last)) && !completion.is_empty() {
            tokens.extend(end_tokens.first());
        }
        let spans = vec![continuation(&self.language.encode(prompt, self.context)?, &tokens)];
        Ok(Example { tokens, spans })
    }
}

fn unused_keys(path: &Path, names: &BTreeSet<String>) -> Option<Problem> {
    let named: Vec<_> = names.iter().take(MOST_NAMED_KEYS).map(|name| printable(name)).collect();
    let more = if names.len() > named.len() { " and others" } else { "" };
    let why = format!("nothing reads {}{more}", named.join(", "));
    let what = format!("some keys of {} are not used", path.display());
    (!named.is_empty())
        .then(|| Problem::new(what, why, "If the model should see what they hold, put it in a message."))
}
