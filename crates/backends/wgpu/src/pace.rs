//! How much work one submission may hold. A system's watchdog resets a GPU that spends about two seconds on one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use surefoot_core::Result;

use crate::device::{Device, Submission};
use crate::lower::IS_NATIVE;
use crate::target::Tuning;

/// Until it is measured. A device that is ten times slower still ends its first submission in time.
const GUESSED_FLOPS_A_MICRO: u64 = 200_000;

/// A device's speed, in flops a microsecond, in the last submission that was timed.
#[derive(Debug)]
pub(crate) struct Pace(AtomicU64);

impl Default for Pace {
    fn default() -> Self {
        Self(AtomicU64::new(GUESSED_FLOPS_A_MICRO))
    }
}

impl Pace {
    fn in_allowed_time(&self, tuning: &Tuning) -> u64 {
        self.0.load(Relaxed).saturating_mul(tuning.submission_micros as u64)
    }

    /// The most flops of several launches in one submission. A browser cannot wait for one, and so times none.
    pub fn budget(&self, tuning: &Tuning) -> u64 {
        let most = (tuning.submission_megaflops as u64).saturating_mul(1_000_000);
        if IS_NATIVE { most.min(self.in_allowed_time(tuning)) } else { most }
    }

    /// The workgroups in each piece of a launch that is too long for one submission.
    #[cfg(not(target_family = "wasm"))]
    pub fn piece(&self, tuning: &Tuning, groups: usize, flops: u64) -> Option<usize> {
        /// In submissions' time. A shorter one stays whole, since pieces need a pipeline of their own.
        const LONGEST_LAUNCH: u64 = 5;
        const MOST_PIECES: u64 = 64;
        let allowed = self.in_allowed_time(tuning).max(1);
        let pieces = flops.div_ceil(allowed).min(MOST_PIECES) as usize;
        (flops / LONGEST_LAUNCH > allowed).then(|| groups.div_ceil(pieces))
    }

    /// Calls `submit`. If its `flops` will take so long that waiting costs next to nothing, waits and times them.
    pub fn time(
        &self,
        (device, tuning): (&Device, &Tuning),
        flops: u64,
        submit: impl FnOnce() -> Result<Submission>,
    ) -> Result<Submission> {
        if !IS_NATIVE || flops <= self.in_allowed_time(tuning) / 4 {
            return submit();
        }
        device.poll(Some(device.submit(device.encoder())?))?;
        let (start, submission) = (Instant::now(), submit()?);
        device.poll(Some(submission))?;
        self.0.store((flops / start.elapsed().as_micros().max(1) as u64).max(1), Relaxed);
        Ok(submission)
    }
}
