//! What the lines that start with a slash do.

use std::path::{Path, PathBuf};

use clap::{Args, FromArgMatches};
use surefoot::tools::read_text;
use surefoot::{Error, ErrorKind, Image, Message, Result};

use super::transcript::{Transcript, Turn};
use super::{Chat, line};
use crate::args::ReplyArgs;
use crate::{console, pasted, piped};

const HELP: &str = "\
/system TEXT      Set the system message. Alone, show it; with \"\", remove it
/set NAME VALUE   Change a setting, such as temperature or think. Alone, show them
/file FILE        Send a text file with your next message
/image FILE       Show the model an image with your next message
/save FILE        Write the conversation as JSON
/load FILE        Go on with a conversation that was saved
/clear            Start afresh
/exit             Leave, as Ctrl-D does
\"\"\"               Start a message of several lines, and end it the same way";

const UNKNOWN: &str = "That is no command, and was not sent. /help lists them. \
    To send a line that starts with a slash, put a space first.";

fn usage(what: &str, why: impl Into<String>, fix: &str) -> Error {
    Error::new(ErrorKind::Usage, what, why, fix)
}

impl Chat {
    /// A command that fails changes nothing.
    pub(super) fn obey(&mut self, command: &str, rest: &str) -> Result<()> {
        match (command, rest) {
            ("help" | "?" | "", "") => console::note(HELP),
            ("clear", "") => {
                (self.transcript.turns, self.images, self.files) = Default::default();
                console::note("The conversation is cleared.");
            }
            ("system", "") => console::note(
                self.transcript
                    .system
                    .as_ref()
                    .map_or("There is no system message.", |it| it.message.content()),
            ),
            ("system", text) => self.set_system(text)?,
            ("set", "") => self.show_settings(),
            ("set", setting) => self.set(setting)?,
            ("file" | "image" | "save" | "load", "") => {
                console::note(format!("Name a file, as in /{command} FILE."))
            }
            ("file", names) => self.attach_texts(&pasted::paths(names))?,
            ("image", names) => self.attach_images(open_images(&pasted::paths(names))?)?,
            ("save", name) => self.save(&one_path(name)?)?,
            ("load", name) => self.load(&one_path(name)?)?,
            _ => console::note(UNKNOWN),
        }
        Ok(())
    }

    /// Takes `transcript` in place of its own, if the model's template does.
    fn adopt(&mut self, transcript: Transcript) -> Result<()> {
        self.model.tokenize_with(&transcript.with(&Turn::new("user", "?", &[])), &self.options())?;
        self.transcript = transcript;
        Ok(())
    }

    fn set_system(&mut self, text: &str) -> Result<()> {
        let Some(text) = line::whole(text, &mut self.terminal)? else { return Ok(()) };
        let system = (!["", "\"\""].contains(&text.trim())).then(|| Turn::new("system", &text, &[]));
        let verb = if system.is_some() { "set" } else { "removed" };
        self.adopt(Transcript { system, ..self.transcript.clone() })?;
        console::note(format!("The system message is {verb}."));
        Ok(())
    }

    fn show_settings(&self) {
        let serde_json::Value::Object(settings) = serde_json::json!(self.reply) else { return };
        for (name, value) in settings {
            let number = value.as_f64().filter(|_| value.is_f64()).map(|number| (number as f32).to_string());
            let value = number
                .unwrap_or_else(|| value.to_string().replace("null", "the model's own").replace('"', ""));
            console::note(format!("{name:18} {value}"));
        }
    }

    /// Takes the flags of [`ReplyArgs`] under their own names, and Ollama's `/set parameter NAME VALUE` too.
    fn set(&mut self, setting: &str) -> Result<()> {
        let words = Vec::from_iter(setting.split([' ', '\t', '=']).filter(|word| !word.is_empty()));
        let refusal = |why: &str| usage(&format!("cannot set {setting}"), why, "/set alone lists the names.");
        let (&[name, value] | &["parameter", name, value]) = &words[..] else {
            return Err(refusal("a name and a value are needed, as in /set temperature 0.7"));
        };
        let (flag, mut reply) = (name.trim_start_matches('-').replace('_', "-"), self.reply.clone());
        let parser = ReplyArgs::augment_args_for_update(clap::Command::new("set").disable_help_flag(true));
        let matches = parser.try_get_matches_from(["set".to_owned(), format!("--{flag}={value}")]);
        matches.and_then(|matches| reply.update_from_arg_matches(&matches)).map_err(|error| {
            match error.kind() {
                clap::error::ErrorKind::UnknownArgument => {
                    refusal("no such setting can change within a chat")
                }
                _ => refusal(
                    &error
                        .to_string()
                        .trim_start_matches("error: ")
                        .split("\n\n")
                        .next()
                        .unwrap_or_default()
                        .replace("\n ", ""),
                ),
            }
        })?;
        let options = reply.options(self.fixed.clone());
        options.check()?;
        self.model.tokenize_with(&[Message::user("?")], &options)?;
        self.reply = reply;
        console::note(format!("{name} is now {value}."));
        Ok(())
    }

    fn attach_texts(&mut self, paths: &[PathBuf]) -> Result<()> {
        if let Ok(images) = open_images(paths) {
            return self.attach_images(images);
        }
        let texts = paths
            .iter()
            .map(|path| read_text(path, piped::LIMIT, ErrorKind::Input))
            .collect::<Result<Vec<_>>>()?;
        for (path, text) in paths.iter().zip(texts) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            // Longer than any run in the text, which therefore cannot close it.
            let fence = "`".repeat(text.split(|it| it != '`').map(str::len).fold(2, usize::max) + 1);
            self.files += &format!("{name}:\n{fence}\n{}\n{fence}\n\n", text.trim_end_matches('\n'));
            console::note(format!("{name} goes with your next message."));
        }
        Ok(())
    }

    fn attach_images(&mut self, images: Vec<Image>) -> Result<()> {
        // Whatever is wrong with one should be said before a question is typed.
        for image in &images {
            self.model.tokenize_with(&[Message::user("?").with_image(image.clone())], &self.options())?;
            image.decode()?;
        }
        for image in images {
            let (width, height) = (image.width(), image.height());
            console::note(format!("An image of {width}x{height} pixels goes with your next message."));
            self.images.push(image);
        }
        Ok(())
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        if path.is_file()
            && !self.terminal.confirm(&console::inert(&format!("Replace {}?", path.display())), false)?
        {
            return Ok(());
        }
        self.transcript.save(path)?;
        console::note(format!("The conversation is in {}.", path.display()));
        Ok(())
    }

    fn load(&mut self, path: &Path) -> Result<()> {
        let transcript = Transcript::load(path)?;
        if self.transcript.turns.is_empty()
            || self.terminal.confirm("Drop this conversation for that one?", true)?
        {
            self.adopt(transcript)?;
            console::note(format!("The conversation has {} messages now.", self.transcript.turns.len()));
        }
        Ok(())
    }
}

fn open_images(paths: &[PathBuf]) -> Result<Vec<Image>> {
    paths.iter().map(Image::open).collect()
}

fn one_path(text: &str) -> Result<PathBuf> {
    let [path] = pasted::paths(text)
        .try_into()
        .map_err(|_| usage("cannot use several files", "one is needed", "Put its name in quotes."))?;
    Ok(path)
}
