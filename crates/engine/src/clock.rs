//! Elapsed time, on targets that have a clock.

use std::time::Duration;

/// Measures from its start. In a browser, where `std` has no clock, it always reads zero.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(Option<std::time::Instant>);

impl Stopwatch {
    pub fn start() -> Self {
        Self(cfg!(not(target_family = "wasm")).then(std::time::Instant::now))
    }

    pub fn elapsed(self) -> Duration {
        self.0.map_or(Duration::ZERO, |started| started.elapsed())
    }
}
