//! Reads what the user types, with editing and a history.

use rustyline::error::ReadlineError;
use rustyline::history::{DefaultHistory, History};
use rustyline::{Behavior, Config, DefaultEditor};
use surefoot::{Error, ErrorKind, Result};

use crate::console;

pub enum Typed {
    Line(String),
    /// Ctrl-C.
    Interrupt,
    /// Ctrl-D.
    End,
}

#[derive(Default)]
pub struct Terminal {
    history: DefaultHistory,
}

impl Terminal {
    pub fn read(&mut self, prompt: &str) -> Result<Typed> {
        loop {
            return match self.read_line(prompt) {
                Ok(line) => Ok(Typed::Line(line)),
                Err(ReadlineError::Interrupted) => Ok(Typed::Interrupt),
                Err(ReadlineError::Eof) => Ok(Typed::End),
                Err(ReadlineError::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                    console::note("That line is not UTF-8. Check the terminal's encoding.");
                    continue;
                }
                Err(error) => Err(cannot_read(error)),
            };
        }
    }

    /// An editor takes Ctrl-C for itself as long as it lives, so each line gets its own.
    fn read_line(&mut self, prompt: &str) -> rustyline::Result<String> {
        let config = Config::builder().behavior(Behavior::PreferTerm).build();
        let mut editor = DefaultEditor::with_history(config, std::mem::take(&mut self.history))?;
        let line = editor.readline(prompt);
        self.history = std::mem::take(editor.history_mut());
        line
    }

    /// Lets the arrow keys bring `line` back.
    pub fn remember(&mut self, line: &str) -> Result<()> {
        self.history.add(line).map(drop).map_err(cannot_read)
    }

    /// Asks a question of yes or no. Enter alone gives the `usual` answer.
    pub fn confirm(&mut self, question: &str, usual: bool) -> Result<bool> {
        let Typed::Line(answer) =
            self.read(&format!("{question} {} ", if usual { "[Y/n]" } else { "[y/N]" }))?
        else {
            return Ok(false);
        };
        Ok(match answer.trim().to_lowercase().as_str() {
            "" => usual,
            word => ["y", "yes"].contains(&word),
        })
    }
}

fn cannot_read(error: ReadlineError) -> Error {
    let fix = "Give what it asks for as an argument.";
    Error::new(ErrorKind::Io, "cannot read the terminal", error.to_string(), fix)
}
