//! `surefoot remove`.

use std::io::{self, IsTerminal};

use serde_json::json;
use surefoot::tools::{self, Bytes};
use surefoot::{Error, ErrorKind, Result};

use crate::args::JsonArg;
use crate::settings::Settings;
use crate::terminal::Terminal;
use crate::{console, json};

/// Delete a model from the Hugging Face cache, which other programs may use too
#[derive(clap::Args)]
#[command(alias = "rm")]
pub struct Remove {
    /// owner/name for all of a repository, owner/name:Q4_K_M for one model of it, or a shorter name
    model: String,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    json: JsonArg,
}

impl Remove {
    pub fn run(self) -> Result<()> {
        let name = Settings::read()?.resolve(&self.model)?.0;
        let (removal, going) = tools::removal(&name)?;
        let (freed, kept) = (removal.bytes, |why: &str, fix| {
            Error::new(ErrorKind::Usage, format!("{name} is not removed"), why, fix)
        });
        if !self.yes {
            if !io::stdin().is_terminal() {
                return Err(kept("there is no terminal to ask on", "Add --yes."));
            }
            let all = if going.len() > 1 { going.join(", ") } else { name.clone() };
            let question = format!("Delete {} and free {}?", console::inert(&all), Bytes(freed));
            if !Terminal::default().confirm(&question, false)? {
                return Err(kept("the answer was not yes", "Answer y, or add --yes."));
            }
        }
        removal.carry_out()?;
        if self.json.json {
            return json::print(&json!({ "name": name, "freed": freed }));
        }
        console::println(console::inert(&format!("{name}: removed, {} freed", Bytes(freed))))
    }
}
