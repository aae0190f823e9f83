//! Chat on a terminal. Each turn sends the whole conversation, and the engine finds its start in the cache.

mod commands;
mod line;
mod transcript;

use surefoot::{ErrorKind, FinishReason, Image, Model, Options, Result};

use self::line::Line;
use self::transcript::{Transcript, Turn};
use crate::args::ReplyArgs;
use crate::terminal::{Terminal, Typed};
use crate::{console, interrupt, reply};

const GREETING: &str =
    "/help lists the commands. /clear starts afresh, /exit or Ctrl-D leaves, and Ctrl-C stops a reply.";

/// These leave the model usable, so the conversation is not lost over them.
const RECOVERABLE: [ErrorKind; 3] = [ErrorKind::ContextLength, ErrorKind::Input, ErrorKind::NotFinite];

struct Chat {
    model: Model,
    /// The options that `/set` cannot change, and those that it can.
    fixed: Options,
    reply: ReplyArgs,
    terminal: Terminal,
    transcript: Transcript,
    /// For the next message.
    images: Vec<Image>,
    files: String,
}

pub fn run(
    model: Model,
    (fixed, reply): (Options, ReplyArgs),
    system: Option<&str>,
    images: Vec<Image>,
) -> Result<()> {
    let (fixed, terminal) = (fixed.cancel_flag(interrupt::flag()), Terminal::default());
    let transcript = Transcript { system: system.map(|text| Turn::new("system", text, &[])), turns: vec![] };
    let chat = Chat { model, fixed, reply, terminal, transcript, images, files: String::new() };
    // A template that refuses the system message, --image or --think should say so before anyone types.
    chat.prompt_len(&chat.turn("Hello"))?;
    chat.run()
}

impl Chat {
    fn run(mut self) -> Result<()> {
        console::note(GREETING);
        if self.model.sees_images() {
            console::note("/image FILE shows the model an image with your next message.");
        }
        let mut was_interrupted = false;
        loop {
            let line = match self.terminal.read("> ")? {
                Typed::Line(line) => line,
                Typed::Interrupt if !std::mem::replace(&mut was_interrupted, true) => {
                    console::note("Press Ctrl-C again to leave.");
                    continue;
                }
                Typed::Interrupt | Typed::End => return Ok(()),
            };
            was_interrupted = false;
            self.terminal.remember(&line)?;
            match Line::of(&line) {
                Line::Command("exit" | "quit" | "bye", "") => return Ok(()),
                Line::Command(command, rest) => {
                    self.obey(command, rest).unwrap_or_else(|error| console::error(&error))
                }
                Line::Message(start) => {
                    let text = line::whole(start, &mut self.terminal)?;
                    text.filter(|text| !text.trim().is_empty())
                        .map_or(Ok(()), |text| self.answer(&self.turn(&text)))?;
                }
            }
        }
    }

    fn options(&self) -> Options {
        self.reply.options(self.fixed.clone())
    }

    fn turn(&self, text: &str) -> Turn {
        Turn::new("user", &format!("{}{text}", self.files), &self.images)
    }

    fn prompt_len(&self, turn: &Turn) -> Result<usize> {
        Ok(self.model.tokenize_with(&self.transcript.with(turn), &self.options())?.len())
    }

    /// Tells whether anything was attached.
    fn drop_attachments(&mut self) -> bool {
        let (images, files) = (std::mem::take(&mut self.images), std::mem::take(&mut self.files));
        !images.is_empty() || !files.is_empty()
    }

    fn answer(&mut self, turn: &Turn) -> Result<()> {
        loop {
            let catch = interrupt::catch();
            let outcome =
                self.model.stream(&self.transcript.with(turn), &self.options()).and_then(reply::stream);
            drop(catch);
            match outcome {
                Ok(reply) => {
                    reply::report(&reply, self.model.context());
                    if reply.finish_reason() == FinishReason::Context && self.offer_room(turn)? {
                        continue;
                    }
                    if !reply.text().is_empty() {
                        self.transcript
                            .turns
                            .extend([turn.clone(), Turn::new("assistant", reply.answer(), &[])]);
                        self.drop_attachments();
                    }
                }
                Err(error) if RECOVERABLE.contains(&error.kind()) => {
                    console::error(&error);
                    if error.kind() == ErrorKind::ContextLength && self.offer_room(turn)? {
                        continue;
                    }
                    if self.drop_attachments() {
                        console::note("The images and files of that message are dropped with it.");
                    }
                }
                Err(error) => return Err(error),
            }
            return Ok(());
        }
    }

    /// Offers to drop enough old turns to leave half the context free. Returns whether it did.
    fn offer_room(&mut self, turn: &Turn) -> Result<bool> {
        let whole = self.transcript.clone();
        let (turns, mut dropped) = (whole.rounds(), 0);
        while dropped < turns && (dropped == 0 || self.prompt_len(turn)? > self.model.context() / 2) {
            self.transcript.drop_oldest();
            dropped += 1;
        }
        let helps = dropped > 0 && self.prompt_len(turn)? <= self.model.context();
        let question = format!("Drop the oldest {dropped} of {turns} turns and answer again?");
        let agreed = helps && self.terminal.confirm(&question, true)?;
        if !agreed {
            self.transcript = whole;
        }
        Ok(agreed)
    }
}
