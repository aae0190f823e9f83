//! What a request asked for and did not get.
//!
//! Agents send new fields with every release, and must not be locked out by them. So their routes accept what they do
//! not know, name it in a header, and warn of it once.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;

pub const HEADER: HeaderName = HeaderName::from_static("surefoot-ignored");

/// Names are a client's own text, and proxies refuse a long header.
const MOST_NAMES: usize = 32;
const LONGEST_NAME: usize = 80;
/// Stands for the names past the limit.
const MORE: &str = "...";

const MOST_WARNINGS: usize = 1_024;
static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// The names of what one request has had ignored. Clones share them.
#[derive(Clone, Default)]
pub struct Ignored(Arc<Mutex<BTreeSet<String>>>);

impl Ignored {
    /// `path` is such as `tools[3].type=web_search`. Its indexes are dropped, so a whole list gives one name.
    pub fn add(&self, path: &str) {
        let (mut name, mut is_index) = (String::new(), false);
        for character in path.chars() {
            is_index = character == '[' || is_index && character.is_ascii_digit();
            if name.len() == LONGEST_NAME {
                break;
            }
            match character {
                '0'..='9' if is_index => {}
                _ if character.is_ascii_alphanumeric() || "_-.[]=:".contains(character) => {
                    name.push(character)
                }
                _ => name.push('?'),
            }
        }
        let mut names = lock(&self.0);
        let has_room = names.len() < MOST_NAMES || names.contains(&name);
        names.insert(if has_room { name } else { MORE.into() });
    }
}

fn lock(names: &Mutex<BTreeSet<String>>) -> MutexGuard<'_, BTreeSet<String>> {
    names.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The layer of the routes that accept what they do not know.
pub async fn tolerate(mut request: Request, next: Next) -> Response {
    let ignored = Ignored::default();
    request.extensions_mut().insert(ignored.clone());
    let mut response = next.run(request).await;
    let names = Vec::from_iter(std::mem::take(&mut *lock(&ignored.0)));
    if names.is_empty() {
        return response;
    }
    let mut warned = lock(&WARNED);
    let is_new = |name: &&str| warned.len() < MOST_WARNINGS && warned.insert((*name).into());
    let new: Vec<_> = names.iter().map(String::as_str).filter(is_new).collect();
    drop(warned);
    if !new.is_empty() {
        tracing::warn!("a request has what this server does not support, and so ignores: {}", new.join(", "));
    }
    if let Ok(names) = HeaderValue::from_str(&names.join(", ")) {
        response.headers_mut().insert(HEADER, names);
    }
    response
}
