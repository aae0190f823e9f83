//! Chat on a terminal. Each turn sends the whole conversation, and the engine finds its start in the cache.

use std::io;

use rustyline::error::ReadlineError;
use rustyline::history::{DefaultHistory, History};
use rustyline::{Behavior, Config, DefaultEditor};
use surefoot::{Error, ErrorKind, FinishReason, Image, Message, Model, Options, Result};

use crate::{console, interrupt, pasted, reply};

const HELP: &str = "/clear starts afresh, /exit or Ctrl-D leaves, and Ctrl-C stops a reply.";

const IMAGE_HELP: &str = "/image FILE shows the model an image with your next message.";

const UNKNOWN: &str =
    "That is no command, and was not sent. To send a line that starts with a slash, put a space first.";

/// These leave the model usable, so the conversation is not lost over them.
const RECOVERABLE: [ErrorKind; 3] = [ErrorKind::ContextLength, ErrorKind::Input, ErrorKind::NotFinite];

#[derive(Debug, PartialEq, Eq)]
enum Line<'a> {
    /// A slash and a word, and what follows them.
    Command(&'a str, &'a str),
    Message(&'a str),
}

impl<'a> Line<'a> {
    /// A path and a comment in code start with a slash too, and are messages.
    fn of(line: &'a str) -> Self {
        let Some(rest) = line.trim_end().strip_prefix('/') else {
            return Self::Message(
                line.strip_prefix(' ').filter(|rest| rest.starts_with('/')).unwrap_or(line),
            );
        };
        let (word, more) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        let is_word = word.chars().all(|character| character.is_alphanumeric() || "_-?".contains(character));
        if is_word { Self::Command(word, more) } else { Self::Message(line) }
    }
}

struct Chat {
    model: Model,
    options: Options,
    history: DefaultHistory,
    /// The system message if there is one, and then pairs of a user's turn and its reply.
    messages: Vec<Message>,
    first_turn: usize,
    /// For the next message.
    images: Vec<Image>,
}

pub fn run(model: Model, options: Options, system: Vec<Message>, images: Vec<Image>) -> Result<()> {
    let (options, history) = (options.cancel_flag(interrupt::flag()), DefaultHistory::new());
    let chat = Chat { model, options, history, first_turn: system.len(), messages: system, images };
    // A template that refuses the system message, --image or --think should say so before anyone types.
    chat.prompt_len("Hello")?;
    chat.run()
}

impl Chat {
    fn run(mut self) -> Result<()> {
        self.help();
        let mut was_interrupted = false;
        loop {
            let line = match self.read_line("> ") {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) if !std::mem::replace(&mut was_interrupted, true) => {
                    console::note("Press Ctrl-C again to leave.");
                    continue;
                }
                Err(ReadlineError::Interrupted | ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    console::note("That line is not UTF-8. Check the terminal's encoding.");
                    continue;
                }
                Err(error) => return Err(cannot_read(error)),
            };
            was_interrupted = false;
            self.history.add(&line).map_err(cannot_read)?;
            match Line::of(&line) {
                Line::Command("exit" | "quit" | "bye", "") => return Ok(()),
                Line::Command("clear", "") => {
                    self.messages.truncate(self.first_turn);
                    self.images.clear();
                    console::note("The conversation is cleared.");
                }
                Line::Command("help" | "?" | "", "") => self.help(),
                Line::Command("image", "") => console::note(IMAGE_HELP),
                Line::Command("image", files) => {
                    self.attach(files).unwrap_or_else(|error| console::error(&error))
                }
                Line::Command(..) => console::note(format!("{UNKNOWN}\n{HELP}")),
                Line::Message(text) if text.trim().is_empty() => {}
                Line::Message(text) => self.answer(text)?,
            }
        }
    }

    fn help(&self) {
        console::note(HELP);
        if self.model.sees_images() {
            console::note(IMAGE_HELP);
        }
    }

    /// Keeps the images for the next message: all of them, or none.
    fn attach(&mut self, files: &str) -> Result<()> {
        let images = pasted::paths(files).iter().map(Image::open).collect::<Result<Vec<_>>>()?;
        // Whatever is wrong with one should be said before a question is typed.
        for image in &images {
            self.model.tokenize_with(&[Message::user("?").with_image(image.clone())], &self.options)?;
            image.decode()?;
        }
        for image in images {
            let (width, height) = (image.width(), image.height());
            console::note(format!("An image of {width}x{height} pixels goes with your next message."));
            self.images.push(image);
        }
        Ok(())
    }

    /// An editor takes Ctrl-C for itself as long as it lives, so each line gets its own.
    fn read_line(&mut self, prompt: &str) -> rustyline::Result<String> {
        let config = Config::builder().behavior(Behavior::PreferTerm).build();
        let mut editor = DefaultEditor::with_history(config, std::mem::take(&mut self.history))?;
        let line = editor.readline(prompt);
        self.history = std::mem::take(editor.history_mut());
        line
    }

    fn turn(&self, line: &str) -> Message {
        self.images.iter().cloned().fold(Message::user(line), Message::with_image)
    }

    fn with(&self, line: &str) -> Vec<Message> {
        self.messages.iter().cloned().chain([self.turn(line)]).collect()
    }

    fn prompt_len(&self, line: &str) -> Result<usize> {
        Ok(self.model.tokenize_with(&self.with(line), &self.options)?.len())
    }

    fn answer(&mut self, line: &str) -> Result<()> {
        loop {
            let catch = interrupt::catch();
            let outcome = self.model.stream(&self.with(line), &self.options).and_then(reply::stream);
            drop(catch);
            match outcome {
                Ok(reply) => {
                    reply::report(&reply, self.model.context());
                    if reply.finish_reason() == FinishReason::Context && self.offer_room(line)? {
                        continue;
                    }
                    if !reply.text().is_empty() {
                        let answer = Message::assistant(reply.answer());
                        self.messages.extend([self.turn(line), answer]);
                        self.images.clear();
                    }
                }
                Err(error) if RECOVERABLE.contains(&error.kind()) => {
                    console::error(&error);
                    if error.kind() == ErrorKind::ContextLength && self.offer_room(line)? {
                        continue;
                    }
                    if !std::mem::take(&mut self.images).is_empty() {
                        console::note("The images of that message are dropped with it.");
                    }
                }
                Err(error) => return Err(error),
            }
            return Ok(());
        }
    }

    /// Offers to drop enough old turns to leave half the context free. Returns whether it did.
    fn offer_room(&mut self, line: &str) -> Result<bool> {
        let whole = self.messages.clone();
        let turns = (whole.len() - self.first_turn) / 2;
        let mut dropped = 0;
        while dropped < turns && (dropped == 0 || self.prompt_len(line)? > self.model.context() / 2) {
            self.messages.drain(self.first_turn..self.first_turn + 2);
            dropped += 1;
        }
        let helps = dropped > 0 && self.prompt_len(line)? <= self.model.context();
        let question = format!("Drop the oldest {dropped} of {turns} turns and answer again? [Y/n] ");
        let agreed = helps && self.confirm(&question)?;
        if !agreed {
            self.messages = whole;
        }
        Ok(agreed)
    }

    fn confirm(&mut self, question: &str) -> Result<bool> {
        match self.read_line(question) {
            Ok(answer) => Ok(["", "y", "yes"].contains(&answer.trim().to_lowercase().as_str())),
            Err(ReadlineError::Interrupted | ReadlineError::Eof) => Ok(false),
            Err(error) => Err(cannot_read(error)),
        }
    }
}

fn cannot_read(error: ReadlineError) -> Error {
    let fix = "Give the prompt as an argument.";
    Error::new(ErrorKind::Io, "cannot read the terminal", error.to_string(), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_looks_like_a_command_never_goes_to_the_model() {
        assert_eq!(Line::of("/set temperature 0 "), Line::Command("set", "temperature 0"));
        assert_eq!(Line::of("/load-model2"), Line::Command("load-model2", ""));
        for text in ["/etc/hosts is empty", "// why?", "/* a */", "a /b", "  indented"] {
            assert_eq!(Line::of(text), Line::Message(text));
        }
        assert_eq!(Line::of(" /no_think Why?"), Line::Message("/no_think Why?"));
    }
}
