//! `surefoot pull`.

use serde_json::json;
use surefoot::Result;
use surefoot::tools::{self, Bytes};

use crate::args::JsonArg;
use crate::progress::Bar;
use crate::settings::Settings;
use crate::{console, json};

/// Less than this is not worth telling of.
const LEFTOVER_BYTES: u64 = 1_000_000;

/// Download a model from Hugging Face, or update it
#[derive(clap::Args)]
pub struct Pull {
    /// owner/name or owner/name:Q4_K_M, or a shorter name of one that is here
    model: String,

    #[command(flatten)]
    json: JsonArg,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        let bar = Bar::bytes();
        let (name, pulled) = tools::pull(&Settings::read()?.resolve(&self.model)?.0, &|it| bar.download(it))?;
        drop(bar);
        let left = pulled.replaced.and_then(|old| Some((tools::removal(&old).ok()?.0.bytes, old)));
        if let Some((bytes, old)) = left.filter(|it| it.0 >= LEFTOVER_BYTES) {
            let size = Bytes(bytes);
            console::note(format!(
                "The old revision is kept for programs that name it. This frees its {size}:\n  surefoot remove {old}"
            ));
        }
        if self.json.json {
            let path = pulled.location.path().to_string_lossy();
            return json::print(
                &json!({ "name": name, "revision": pulled.revision, "updated": pulled.updated, "path": path }),
            );
        }
        let state = if pulled.updated { "downloaded" } else { "up to date" };
        console::println(console::inert(&format!("{name}: {state}, at revision {:.7}", pulled.revision)))
    }
}
