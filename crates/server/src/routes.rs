//! Which request gets which answer.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::json;

use crate::error::{ApiError, Result, quoted};
use crate::http::body::{self, Response};
use crate::queue::blocking;
use crate::{App, encode, generate, metrics};

/// The page may load nothing but its own files, call nothing but this server, and be framed by nobody.
const PAGE_POLICY: &str =
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(Clone, Copy)]
enum Route {
    /// A file of the chat page, with its type.
    Page(&'static str, &'static str),
    Health,
    Metrics,
    Devices,
    Models,
    Model,
    Chat,
    Completions,
    Embeddings,
    Rerank,
}

const MODEL_PATH: &str = "/v1/models/";

const ROUTES: &[(&str, Method, Route)] = &[
    ("/", Method::GET, Route::Page("text/html; charset=utf-8", include_str!("../page/index.html"))),
    ("/page.css", Method::GET, Route::Page("text/css; charset=utf-8", include_str!("../page/page.css"))),
    ("/page.js", Method::GET, Route::Page("text/javascript; charset=utf-8", include_str!("../page/page.js"))),
    ("/health", Method::GET, Route::Health),
    ("/metrics", Method::GET, Route::Metrics),
    ("/devices", Method::GET, Route::Devices),
    ("/v1/models", Method::GET, Route::Models),
    (MODEL_PATH, Method::GET, Route::Model),
    ("/v1/chat/completions", Method::POST, Route::Chat),
    ("/v1/completions", Method::POST, Route::Completions),
    ("/v1/embeddings", Method::POST, Route::Embeddings),
    ("/v1/rerank", Method::POST, Route::Rerank),
];

pub async fn answer(app: &Arc<App>, request: Request<Incoming>) -> Response {
    let path = request.uri().path();
    let path = path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path);
    let found =
        ROUTES.iter().find(|(known, ..)| *known == path || *known == MODEL_PATH && path.starts_with(known));
    let (method, name) = (request.method().clone(), found.map_or("other", |(name, ..)| name));

    let origin =
        app.access.check_host(request.headers()).and_then(|()| app.access.check_origin(request.headers()));
    let allowed_origin = origin.as_ref().ok().cloned().flatten();
    let answered = match (origin, found) {
        (Err(refusal), _) => Err(refusal),
        (Ok(Some(_)), _) if method == Method::OPTIONS => Ok(preflight(request.headers())),
        (_, None) => {
            let message = format!("There is no {} here. OpenAI's routes start with /v1.", quoted(path));
            Err(ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message))
        }
        (_, Some((_, wanted, route)))
            if method == wanted || method == Method::HEAD && wanted == Method::GET =>
        {
            follow(app, *route, request).await
        }
        (_, Some((_, wanted, _))) => {
            let message = format!("{name} takes {wanted} requests.");
            let mut response =
                ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", message).response();
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(wanted.as_str()));
            Ok(response)
        }
    };
    let mut response = answered.unwrap_or_else(|error| error.response());
    app.requests.count(name, response.status());
    tracing::info!("{method} {name}: {}", response.status());

    let headers = response.headers_mut();
    headers.extend(allowed_origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn follow(app: &Arc<App>, route: Route, request: Request<Incoming>) -> Result<Response> {
    if !matches!(route, Route::Page(..) | Route::Health) {
        app.access.check_key(request.headers())?;
    }
    let (head, body) = request.into_parts();
    match route {
        Route::Page(content_type, file) => {
            let mut response = body::text(content_type, file);
            response
                .headers_mut()
                .insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(PAGE_POLICY));
            Ok(response)
        }
        Route::Health => {
            inspect(app, |app| app.models.check_health().map(|()| body::json(&json!({ "status": "ok" }))))
                .await
        }
        Route::Metrics => {
            inspect(app, |app| Ok(body::text("text/plain; version=0.0.4", metrics::text(app)))).await
        }
        Route::Devices => inspect(app, |app| Ok(body::json(&app.models.inventory()?))).await,
        Route::Models => {
            inspect(app, |app| {
                let data: Vec<_> = app.models.offers().iter().map(|offer| offer.json()).collect();
                Ok(body::json(&json!({ "object": "list", "data": data })))
            })
            .await
        }
        Route::Model => {
            let name = head.uri.path().strip_prefix(MODEL_PATH).unwrap_or_default();
            let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned();
            inspect(app, move |app| Ok(body::json(&app.models.named(&name)?.json()))).await
        }
        Route::Chat => generate::chat(app, body::read(app, body).await?).await,
        Route::Completions => generate::completions(app, body::read(app, body).await?).await,
        Route::Embeddings => encode::embeddings(app, body::read(app, body).await?).await,
        Route::Rerank => encode::rerank(app, body::read(app, body).await?).await,
    }
}

/// Runs `work` where it may wait for a driver or a lock.
async fn inspect(
    app: &Arc<App>,
    work: impl FnOnce(&App) -> Result<Response> + Send + 'static,
) -> Result<Response> {
    let app = Arc::clone(app);
    blocking(move |_| work(&app)).await
}

/// Tells a browser that a page from an allowed origin may send its request.
fn preflight(asked: &HeaderMap) -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    let wanted = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    headers.extend(wanted.map(|wanted| (header::ACCESS_CONTROL_ALLOW_HEADERS, wanted)));
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    response
}
