//! Shows what the library logs: warnings by default, more by `LOG_LEVEL`, `RUST_LOG` and `PROFILE`.

use std::fmt::Debug;

use surefoot::{Error, ErrorKind, Result};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::console::{self, Stream, Style};

const PROFILE_TARGET: &str = "surefoot::profile";

pub fn start() -> Result<()> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let level = variable("LOG_LEVEL").map_or(Ok(LevelFilter::WARN), |name| level(&name))?;
    // Of two directives for one target the later wins, so RUST_LOG refines LOG_LEVEL.
    let directives = format!("{level},{PROFILE_TARGET}=info,{}", variable("RUST_LOG").unwrap_or_default());
    let filter = EnvFilter::builder().parse(directives).map_err(|error| {
        let fix = "Give a level such as debug, or targets such as surefoot_engine=trace.";
        Error::new(ErrorKind::Usage, "cannot use RUST_LOG", error.to_string(), fix)
    })?;
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(Lines))
        .map_err(|error| Error::internal("cannot start logging", error.to_string()))
}

fn level(name: &str) -> Result<LevelFilter> {
    match name.trim().to_ascii_lowercase().as_str() {
        // Python's names for the same levels.
        "warning" => Ok(LevelFilter::WARN),
        "critical" => Ok(LevelFilter::ERROR),
        other => other.parse().map_err(|_| {
            let fix = "Use off, error, warn, info, debug or trace.";
            Error::new(ErrorKind::Usage, "cannot use LOG_LEVEL", format!("{name:?} is not a level"), fix)
        }),
    }
}

/// Prints each event as one line on standard error.
struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => text += &format!(" {value:?}"),
            name => text += &format!(" {name}={value:?}"),
        });
        let (style, label) = match *event.metadata().level() {
            _ if event.metadata().target() == PROFILE_TARGET => (Style::Dim, "profile:"),
            Level::ERROR => (Style::Red, "error:"),
            Level::WARN => (Style::Yellow, "warning:"),
            Level::INFO => (Style::Dim, "info:"),
            Level::DEBUG => (Style::Dim, "debug:"),
            Level::TRACE => (Style::Dim, "trace:"),
        };
        console::eprintln(&format!("{}{}", Stream::Err.paint(style, label), console::inert(&text)));
    }
}
