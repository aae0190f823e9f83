//! What every request shares.

use std::sync::Arc;
use std::time::Duration;

use crate::http::body::Budget;
use crate::metrics::Requests;
use crate::models::Models;
use crate::queue::Queue;
use crate::responses::Store;

pub type Router = axum::Router<Arc<App>>;

pub struct App {
    pub models: Arc<Models>,
    pub queue: Queue,
    pub budget: Budget,
    pub requests: Requests,
    pub responses: Arc<Store>,
    pub client_timeout: Duration,
}
