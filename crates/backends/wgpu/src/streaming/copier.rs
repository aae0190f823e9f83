//! Copies rows on a thread of its own. The device has one queue, so a step that follows their submission sees them.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use surefoot_core::streaming::{Copier, RowCopy};
use surefoot_core::{Error, Result};

use super::{Feeder, Rows, checked};
use crate::context::Context;
use crate::memory::Allocator;

pub(super) struct WgpuCopier {
    allocator: Arc<Allocator>,
    /// The thread ends when its sender is dropped.
    worker: Option<(Sender<Vec<Rows>>, JoinHandle<()>)>,
    results: Receiver<Result<()>>,
    /// Jobs whose result has not been received.
    pending: usize,
}

fn no_thread(why: impl ToString) -> Error {
    Error::internal("cannot copy rows in the background", why.to_string())
}

impl WgpuCopier {
    pub fn new(context: &Context, staging: u64) -> Result<Self> {
        let feeder = Feeder::new(context, staging)?;
        let ((jobs, queued), (done, results)) = (mpsc::channel::<Vec<Rows>>(), mpsc::channel());
        let work = move || queued.iter().for_each(|copies| drop(done.send(feeder.copy(&copies))));
        let thread = thread::Builder::new().name("surefoot-copier".into()).spawn(work).map_err(no_thread)?;
        Ok(Self {
            allocator: Arc::clone(&context.allocator),
            worker: Some((jobs, thread)),
            results,
            pending: 0,
        })
    }
}

impl Copier for WgpuCopier {
    fn start(&mut self, copies: &[RowCopy<'_>]) -> Result<()> {
        if let Some((jobs, _)) = &self.worker {
            jobs.send(checked(&self.allocator, copies)?).map_err(no_thread)?;
            self.pending += 1;
        }
        Ok(())
    }

    fn is_done(&mut self, wait: bool) -> Result<bool> {
        while self.pending > 0 {
            let result = match self.results.try_recv() {
                Err(TryRecvError::Empty) if !wait => return Ok(false),
                Err(_) => self.results.recv().map_err(no_thread)?,
                Ok(result) => result,
            };
            self.pending -= 1;
            result?;
        }
        Ok(true)
    }
}

impl Drop for WgpuCopier {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            drop(thread.join());
        }
    }
}
