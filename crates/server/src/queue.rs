//! Bounds the work that the server takes on, and keeps it off the threads that serve connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::http::StatusCode;
use surefoot::{Error, setting};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};

/// For every thread that works on a request, since templates and schemas are walked by recursion.
pub const STACK_BYTES: usize = 16 << 20;

/// Requests that are parsed or tokenized at once, which takes memory many times their size.
const PREPARING: usize = 8;

/// A request's places in the queue. Dropping it frees them.
pub type Places = OwnedSemaphorePermit;

pub struct Queue {
    length: u32,
    places: Arc<Semaphore>,
    preparing: Arc<Semaphore>,
}

impl Queue {
    pub fn new(length: usize) -> Self {
        let length = length.min(1 << 24) as u32;
        let [places, preparing] =
            [length as usize, PREPARING].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { length, places, preparing }
    }

    /// Takes a place for each reply, or refuses at once. A request for more than there are takes them all.
    pub fn enter(&self, replies: usize) -> Result<Places> {
        let places = replies.min(self.length as usize) as u32;
        Arc::clone(&self.places).try_acquire_many_owned(places).map_err(|_| {
            let (length, queue) = (self.length, setting("queue"));
            let message = format!("The queue of {length} replies is full. Try again, or raise {queue}.");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    /// Places that are taken.
    pub fn taken(&self) -> usize {
        self.length as usize - self.places.available_permits()
    }

    /// Runs short work on a blocking thread, when its turn comes.
    pub async fn prepare<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = Arc::clone(&self.preparing).acquire_owned().await;
        blocking(move |_| {
            let _turn = turn;
            work()
        })
        .await
    }
}

/// Runs `work` on a blocking thread. Its flag is set if nobody waits for the result any more.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce(&Arc<AtomicBool>) -> Result<T> + Send + 'static,
) -> Result<T> {
    struct Abandon(Arc<AtomicBool>);
    impl Drop for Abandon {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let abandon = Abandon(Arc::default());
    let flag = Arc::clone(&abandon.0);
    let done = tokio::task::spawn_blocking(move || work(&flag)).await;
    done.map_err(|error| Error::internal("cannot answer the request", error.to_string()))?
}
