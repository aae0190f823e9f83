//! Every route, and the layers that a request passes on its way to one.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH, X_CONTENT_TYPE_OPTIONS};
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state, map_response_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tower_http::normalize_path::NormalizePath;

use crate::app::App;
use crate::error::{ApiError, quoted};
use crate::http::access::{self, Access};
use crate::http::response;
use crate::models::without_paths;
use crate::{anthropic, ollama, openai, page, responses, retrieval, status};

/// A layer covers the routes above it, so a request meets the layers from the last to the first.
pub fn router(app: Arc<App>, access: Arc<Access>) -> axum::Router {
    let routes = openai::routes()
        .merge(ollama::routes())
        .merge(retrieval::routes())
        .merge(responses::routes())
        .merge(anthropic::routes())
        .route_layer(from_fn_with_state(Arc::clone(&app), refresh))
        .route("/metrics", get(status::metrics))
        .route("/devices", get(status::devices))
        .route_layer(from_fn_with_state(Arc::clone(&access), access::require_key))
        .route("/health", get(status::health))
        .merge(page::routes())
        // A wrong method is told without a key.
        .method_not_allowed_fallback(StatusCode::METHOD_NOT_ALLOWED)
        .fallback(unknown)
        .layer(from_fn_with_state(access, access::guard))
        .layer(from_fn_with_state(Arc::clone(&app), record))
        .with_state(Arc::clone(&app));
    axum::Router::new()
        .fallback_service(NormalizePath::trim_trailing_slash(routes))
        .layer(map_response_with_state(app, explain))
}

async fn unknown(uri: Uri) -> ApiError {
    let message = format!("There is no {} here. OpenAI's routes start with /v1.", quoted(uri.path()));
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn refresh(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    app.models.refresh().await;
    next.run(request).await
}

/// Counts and logs a request by its route and never by its path, which is the client's own text.
async fn record(
    State(app): State<Arc<App>>,
    route: Option<MatchedPath>,
    request: Request,
    next: Next,
) -> impl IntoResponse {
    let route = route.as_ref().and_then(|route| route.as_str().split('{').next()).unwrap_or("other");
    let method = request.method().clone();
    let response = next.run(request).await;
    app.requests.count(route, response.status());
    tracing::info!("{method} {route}: {}", response.status());
    ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], response)
}

/// Writes every refusal in its API's shape, those that the router makes included.
async fn explain(State(app): State<Arc<App>>, uri: Uri, mut response: Response) -> Response {
    let own = response.extensions_mut().remove::<ApiError>();
    let refusal =
        match (own, response.status(), response.headers().get(ALLOW).map(|methods| methods.to_str())) {
            (Some(refusal), ..) => without_paths(refusal, &app.models.offers()),
            (_, status @ StatusCode::METHOD_NOT_ALLOWED, Some(Ok(methods))) => {
                let message =
                    format!("{} takes {} requests.", quoted(uri.path()), methods.replace(',', " or "));
                ApiError::new(status, "wrong_method", message)
            }
            _ => return response,
        };
    let (head, body) = response::json(refusal.json_for(uri.path())).into_parts();
    response.headers_mut().remove(CONTENT_LENGTH);
    (head.headers, response.map(|_| body)).into_response()
}
