//! What every request shares.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::metrics::Requests;
use crate::models::Models;
use crate::queue::{Queue, blocking};

pub type Router = axum::Router<Arc<App>>;

pub struct App {
    pub models: Arc<Models>,
    pub queue: Queue,
    pub requests: Requests,
    pub client_timeout: Duration,
}

impl App {
    /// Runs `work` where it may wait for a driver or a lock.
    pub async fn inspect<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        blocking(move |_| work(&self)).await
    }
}
