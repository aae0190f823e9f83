//! Progress bars on standard error. They show only on a terminal, and only once work proves slow.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use surefoot::Progress;
use surefoot::tools::Download;

use crate::console::{self, BARS};

/// Work that ends sooner than this needs no bar.
const PATIENCE: Duration = Duration::from_millis(400);

/// One bar, which any thread may move. It leaves the screen when it is dropped.
pub struct Bar {
    template: &'static str,
    started: Instant,
    shown: Mutex<Option<ProgressBar>>,
}

impl Bar {
    /// A bar that counts bytes.
    pub fn bytes() -> Self {
        Self::new(
            "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left",
        )
    }

    /// A bar that counts anything else.
    pub fn count() -> Self {
        Self::new("{msg} {wide_bar} {human_pos} of {human_len}, {eta} left")
    }

    /// A bar that counts, with a line that [`Bar::describe`] sets.
    pub fn described() -> Self {
        Self::new("{msg} {wide_bar} {human_pos} of {human_len}, {prefix}, {eta} left")
    }

    pub fn describe(&self, state: String) {
        if let Some(bar) = &*self.shown.lock().unwrap_or_else(PoisonError::into_inner) {
            bar.set_prefix(state);
        }
    }

    fn new(template: &'static str) -> Self {
        Self { template, started: Instant::now(), shown: Mutex::new(None) }
    }

    /// Shows that `done` of `total` are done. A new label starts the bar afresh.
    pub fn set(&self, label: &str, done: u64, total: u64) {
        if self.started.elapsed() < PATIENCE {
            return;
        }
        let label = console::inert(label).into_owned();
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        let bar = shown.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(self.template);
            BARS.add(
                ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())),
            )
        });
        bar.set_length(total);
        bar.set_position(done);
        if bar.message() != label {
            bar.set_message(label);
            bar.reset_eta();
        }
    }

    pub fn download(&self, Download { file, done, total }: Download<'_>) {
        self.set(&format!("downloading {file}"), done, total);
    }

    /// Takes the bar off the screen until it is next set.
    pub fn hide(&self) {
        if let Some(bar) = self.shown.lock().unwrap_or_else(PoisonError::into_inner).take() {
            bar.finish_and_clear();
            BARS.remove(&bar);
        }
    }
}

/// Shows how the loading of a model goes, for as long as the result lives.
pub fn loading() -> impl Fn(Progress<'_>) + Send + Sync {
    let bar = Bar::bytes();
    move |progress| match (progress.download(), progress.done(), progress.total()) {
        (_, done, total) if done == total => bar.hide(),
        (Some(file), done, total) => bar.download(Download { file, done, total }),
        (None, done, total) => bar.set("loading", done, total),
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.hide();
    }
}
