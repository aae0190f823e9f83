//! Who may use the server: by its name, by the page that they come from, and by their key.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, HeaderMap, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use surefoot::{Error, ErrorKind, setting};
use tower::ServiceExt;
use tower_http::cors::{AllowHeaders, AllowOrigin, Cors};

use super::ignored;
use crate::config::Config;
use crate::error::{ApiError, Result, quoted};

/// How long a browser may remember the answer to a preflight request.
const PREFLIGHT_AGE: Duration = Duration::from_secs(600);

/// Refuses an unknown host or origin before any work. CORS alone would only hide the answer from the page.
pub async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Result<Response> {
    access.check_host(request.headers())?;
    if !access.check_origin(request.headers())? {
        return Ok(next.run(request).await);
    }
    let is_preflight = request.method() == Method::OPTIONS;
    let cors = Cors::new(next)
        .allow_origin(AllowOrigin::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .expose_headers([ignored::HEADER])
        .max_age(PREFLIGHT_AGE);
    let Ok(mut response) = cors.oneshot(request).await;
    if is_preflight {
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    Ok(response)
}

pub async fn require_key(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let header = request.headers().get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
    let bearer = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    // Anthropic's clients send their own header, or both.
    let own = request.headers().get("x-api-key").and_then(|it| it.to_str().ok());
    let mut tokens = bearer.map(|(_, token)| token).into_iter().chain(own);
    if access.key.is_none_or(|key| tokens.any(|token| Sha256::digest(token.trim())[..].ct_eq(&key).into())) {
        return Ok(next.run(request).await);
    }
    let message =
        "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

pub struct Access {
    /// Digests are compared, so that the time taken does not even tell the key's length.
    key: Option<[u8; 32]>,
    origins: Vec<String>,
    /// `None` where the server is open to other machines, which know it by names that it cannot guess.
    hosts: Option<Vec<String>>,
}

impl Access {
    pub fn new(config: &Config, is_loopback: bool) -> surefoot::Result<Self> {
        let usage = |what: &dyn Display, why: &str, fix| {
            Err(Error::new(ErrorKind::Usage, format!("cannot use {what}"), why, fix))
        };
        let key = config.api_key.as_deref().map(str::trim);
        if key.is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            let why = "it is empty, or has a space or a character that is not ASCII";
            return usage(&"the API key", why, "Give one of letters, digits and punctuation.");
        }
        let origins: Vec<_> =
            config.allow_origin.iter().map(|origin| origin.trim_end_matches('/').to_owned()).collect();
        let is_origin = |text: &str| {
            text == "*" || text.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']))
        };
        if let Some(other) = origins.iter().find(|origin| !is_origin(origin)) {
            let why = format!("{} is not an origin", quoted(other));
            return usage(&setting("allow_origin"), &why, "Give one such as http://localhost:3000, or *.");
        }
        let mut hosts = vec![config.host.clone()];
        for host in &config.allow_host {
            let Ok(authority) = host.parse::<Authority>() else {
                let why = format!("{} is not a host's name", quoted(host));
                return usage(&setting("allow_host"), &why, "Give one such as llm.example.com.");
            };
            hosts.push(authority.host().into());
        }
        let hosts = (is_loopback || !config.allow_host.is_empty()).then_some(hosts);
        Ok(Self { key: key.map(|key| Sha256::digest(key).into()), origins, hosts })
    }

    /// A page can reach loopback under a name of its own that it has pointed there. Host gives it away.
    fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        let Some(allowed) = &self.hosts else { return Ok(()) };
        let given = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        let is_known = |name: &str| {
            name.eq_ignore_ascii_case("localhost")
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
        };
        if given.parse::<Authority>().is_ok_and(|authority| is_known(authority.host())) {
            return Ok(());
        }
        let (given, allow) = (quoted(given), setting("allow_host"));
        let message = format!("This server does not answer to {given}. Allow that with {allow}.");
        Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message))
    }

    /// Refuses a request from another site's page, unless that is allowed, which is the result.
    fn check_origin(&self, headers: &HeaderMap) -> Result<bool> {
        let Some(origin) = headers.get(ORIGIN) else { return Ok(false) };
        let text = origin.to_str().unwrap_or_default();
        if self.origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(text)) {
            return Ok(true);
        }
        let site = text.strip_prefix("http://").or(text.strip_prefix("https://"));
        let host = headers.get(HOST).and_then(|host| host.to_str().ok());
        if site.zip(host).is_some_and(|(site, host)| host.eq_ignore_ascii_case(site)) {
            return Ok(false);
        }
        let (origin, allow) = (quoted(text), setting("allow_origin"));
        let message = format!("Pages from {origin} may not use this server. Allow that with {allow}.");
        Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))
    }
}
